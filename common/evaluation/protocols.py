"""The field's evaluators: all that a published score depends on, and where one of our scores departs from that."""

from dataclasses import dataclass

from common.data.base import Data
from common.errors import notice
from common.evaluation.features import Features, Inception, Spatial, is_dinov2, load_features
from common.evaluation.metrics import Statistics


@dataclass(frozen=True)
class Protocol:
    """Each takes `SAMPLES` samples, of classes drawn uniformly at random, against the whole training set."""

    name: str | None = None
    features: str = "inception"
    figures: tuple[str, ...] = ("kid", "precision", "inception_score")  # beside the FID. Recall goes with precision
    second: str = ""  # the figure that is a Fréchet distance in other features
    split: int | None = None  # samples in each of the Inception Score's shuffled splits


SAMPLES = 50_000
PROTOCOLS = {
    None: Protocol(),  # ours, which leaves the count and the classes free
    "adm": Protocol("adm", "inception-tf", ("precision", "inception_score"), "sfid", split=5000),
    "edm": Protocol("edm", "inception-tf", (), "fd_dinov2"),
    "clean": Protocol("clean", "inception", ("kid",)),
}


def load_network(name: str, inception_file: str, protocol: str | None) -> Features:
    network = load_features(name, inception_file)
    if protocol == "edm" and is_dinov2(network):
        network.follow_edm2()
    return network


def second_network(protocol: Protocol, features: Features, reference: Data | Statistics, name: str) -> Features | None:
    """That of the protocol's second Fréchet distance, if both sides can give it."""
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
    others = {"edm": ("dinov2", "facebook/dinov2-large"), "clean": ("inception-clean",)}
    allowed = (protocol.features, *others.get(str(protocol.name), ()))
    found = {
        f"--features {network}, not {protocol.features}": network not in allowed,
        f"--num {count}, not {SAMPLES}": count != SAMPLES,
        "a --ref that is not one of ADM's files": protocol.name == "adm" and not reference.has_images,
    }
    return [text for text, departs in found.items() if departs]
