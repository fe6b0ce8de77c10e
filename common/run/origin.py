"""What a run is made from, as its checkpoints record it. `changes.py` compares that with an earlier record."""

import dataclasses
from typing import Any

from common import backend, checkpoint, files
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
        self.described: dict[str, Any] = {"identity": fingerprints}
        if self.data:
            contents = backend.on_main(self.data.annotated).contents
            self.described["data"] = {"size": self.data.size, "fingerprint": contents}
            if source := self.data.space.source:  # a student's may be other data than its teacher's
                self.space = dataclasses.replace(space, source=source | {"fingerprint": contents.get("samples")})
        self.described["space"] = checkpoint.describe_space(self.space)


def _fingerprint(declared: str | Data) -> str:
    return declared if isinstance(declared, str) else files.digest(declared.annotated().contents)
