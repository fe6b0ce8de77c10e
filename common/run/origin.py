"""What a run is made from, as its checkpoints record it. `changes.py` compares that with an earlier record."""

from typing import Any

from common import backend, checkpoint, files
from common.data import identity
from common.interfaces import Data, Space

REPORTED = ("val_data", "fid_ref", "features")  # these decide a run's scores, and not its weights


class Origin:
    """Gathers all that `backend.declare` was told. `described` goes into each checkpoint."""

    def __init__(self, space: Space) -> None:
        declared = dict(backend.job.identities)
        self.space, self.data = space, declared.pop("data", None)
        if space.text:
            declared["text_encoder settings"] = space.text.settings_digest()
        fingerprints = backend.on_main(lambda: {name: _fingerprint(each) for name, each in declared.items()})
        self.reported = {name: fingerprints.pop(name) for name in declared if name.split()[0] in REPORTED}
        self.described: dict[str, Any] = {"space": checkpoint.describe_space(space), "identity": fingerprints}
        if self.data:
            self.described["data"] = backend.on_main(lambda: identity.describe(self.data))
            if space.kind == "arrays":  # their own, though a resume goes on in the run's first units
                self.described["data"]["statistics"] = files.digest(space.codec.describe())


def _fingerprint(declared: str | Data) -> str:
    if isinstance(declared, str):
        return declared
    described = identity.describe(declared)
    return files.digest(described["size"], sorted(described["marks"].values()), described["summed"])
