"""The field's evaluators: all that a published score depends on, and where one of our scores departs from that."""

from dataclasses import dataclass

from common.data.base import Data
from common.errors import notice
from common.evaluation.features import Features, Inception, Spatial, is_dinov2, load_features
from common.evaluation.metrics import Statistics


@dataclass(frozen=True)
class Protocol:
    """How an evaluator scores. Each takes `SAMPLES` samples, of uniformly random classes, against all training data."""

    name: str | None = None
    features: str = "inception"
    figures: tuple[str, ...] = ("kid", "precision", "inception_score")  # beside the FID. Recall goes with precision
    second: str = ""  # the name of a second Fréchet distance, in other features
    split: int | None = None  # samples in each of the Inception Score's shuffled splits
    other_features: tuple[str, ...] = ()  # names of --features that keep to the protocol too


SAMPLES = 50_000
PROTOCOLS = {
    None: Protocol(),  # ours, which leaves the count and the classes free
    "adm": Protocol("adm", "inception-tf", ("precision", "inception_score"), "sfid", split=5000),
    "edm": Protocol("edm", "inception-tf", (), "fd_dinov2", other_features=("dinov2", "facebook/dinov2-large")),
    "clean": Protocol("clean", "inception", ("kid",), other_features=("inception-clean",)),
}


def load_network(name: str, inception_file: str, protocol: str | None) -> Features:
    """A feature network, which prepares its images as that protocol does."""
    network = load_features(name, inception_file)
    if protocol == "edm" and is_dinov2(network):
        network.follow_edm2()
    return network


def second_network(protocol: Protocol, features: Features, reference: Data | Statistics, name: str) -> Features | None:
    """The network of the protocol's second Fréchet distance, if both it and the reference, called `name`, allow one."""
    if not protocol.second or (protocol.name == "edm" and features.name != protocol.features):
        return None
    if isinstance(reference, Statistics) and protocol.second not in reference.others:
        notice(f"There is no {protocol.second}, since {name} has no statistics for it.")
        return None
    if protocol.second == "fd_dinov2":
        return load_network("dinov2", "", protocol.name)
    if isinstance(features, Inception) and hasattr(getattr(features.network.layers, "mixed_6", None), "conv"):
        return Spatial(features)
    notice(f"There is no sfid, since this --features {features.name} has no layer mixed_6/conv.")
    return None


def departures(protocol: Protocol, network: str, reference: Statistics, count: int) -> list[str]:
    """The ways in which a score of `count` samples does not keep to the protocol, in words."""
    differences = []
    if network not in (protocol.features, *protocol.other_features):
        differences.append(f"--features {network}, not {protocol.features}")
    if count != SAMPLES:
        differences.append(f"--num {count}, not {SAMPLES}")
    if protocol.name == "adm" and not reference.has_images:
        differences.append("a --ref that is not one of ADM's files")
    return differences
