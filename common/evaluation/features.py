"""The networks that --features can name."""

from accelerate import PartialState

from common import backend, pretrained
from common.checkpoint import is_ours
from common.errors import UserError
from common.evaluation.inception import OFFLINE, Inception
from common.evaluation.networks import Classifier, Features, VisionModel

_NAMED = {"dinov2": "facebook/dinov2-large"}


def load_features(name: str, inception_file: str = "", flag: str = "--features") -> Features:
    network: Features
    if name in ("inception", "inception-clean", "inception-tf"):
        network = Inception(inception_file, clean=name != "inception-tf")
    else:
        try:
            folder = pretrained.locate(_NAMED.get(name, name), flag, keep=True)
        except UserError as error:
            raise UserError(f"{error}\nThe named choices are inception, inception-tf and dinov2. {OFFLINE}") from None
        network = Classifier(folder, flag) if is_ours(folder) else VisionModel(folder, flag)
    network.name = name
    backend.declare(flag.strip("-"), network.weights)
    backend.declare(f"{flag.strip('-')} settings", network.fingerprint)
    return network.to(PartialState().device).eval().requires_grad_(False)
