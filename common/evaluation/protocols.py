"""All that a published score depends on, for each of the field's evaluators."""

from dataclasses import dataclass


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
