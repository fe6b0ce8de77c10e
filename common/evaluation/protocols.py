"""Setting up a score as a protocol has it, and saying where one departs from that."""

from common.config import DataConfig
from common.data import open_data
from common.data.base import Data
from common.errors import notice
from common.evaluation.features import Features, Spatial, is_dinov2, load_features
from common.evaluation.metrics import Statistics
from common.evaluation.references import SAMPLES, Protocol
from common.evaluation.scoring import Scorer


def load_network(name: str, inception_file: str, protocol: str | None) -> Features:
    network = load_features(name, inception_file)
    if protocol == "edm" and is_dinov2(network):
        network.follow_edm2()
    return network


def _other_network(protocol: Protocol, features: Features, reference: Data | Statistics, name: str) -> Features | None:
    """That of the protocol's second Fréchet distance, if both sides can give it."""
    if not protocol.second or (protocol.name == "edm" and features.name != protocol.features):
        return None
    if isinstance(reference, Statistics) and protocol.second not in reference.others:
        notice(f"There is no {protocol.second}, since {name} has no statistics for it.")
        return None
    if protocol.second == "fd_dinov2":
        return load_network("dinov2", "", protocol.name)
    if not (spatial := Spatial.of(features)):
        notice(f"There is no sfid, since this --features {features.name} has no layer mixed_6/conv.")
    return spatial


def make_scorer(protocol: Protocol, features: Features, reference: Data | Statistics, name: str, batch: int) -> Scorer:
    other = _other_network(protocol, features, reference, name)
    scorer = Scorer(features, reference, name, SAMPLES, batch, protocol, {protocol.second: other} if other else {})
    if protocol.name == "adm" and scorer.reference.has_images:  # the reference of precision and recall
        pictures = open_data(DataConfig(data=name, conditional=False, image_column="arr_0"), train=False, flag="--ref")
        scorer.reference.kept = Scorer(features, pictures, name, SAMPLES, batch).reference.kept
    return scorer


def departures(scorer: Scorer, count: int) -> list[str]:
    protocol, network = scorer.protocol, scorer.features.name
    others = {"edm": ("dinov2", "facebook/dinov2-large"), "clean": ("inception-clean",)}
    allowed = (protocol.features, *others.get(str(protocol.name), ()))
    found = {
        f"--features {network}, not {protocol.features}": network not in allowed,
        f"--num {count}, not {SAMPLES}": count != SAMPLES,
        "a --ref that is not one of ADM's files": protocol.name == "adm" and not scorer.reference.has_images,
    }
    return [text for text, departs in found.items() if departs]
