"""What a run is told of its inputs by whatever opens them."""

from pathlib import Path
from typing import Any

from common import files
from common.backend.processes import job
from common.errors import notice


def declare(name: str, identity: Any) -> None:
    """Say that a run depends on what a flag names: `identity` is its fingerprint, or the `Data` itself.

    Whatever opens an input calls this, and `run/changes.py` compares them all. `name` is the flag, and after a space,
    which side of it, if it has several.
    """
    job.identities = {**job.identities, name: identity}


def kept_copy(flag: str, source: str, name: str) -> str:
    """`source`, or if that path is gone, the copy that the run has made of it in its folder `name`."""
    if not job.folder or Path(source).expanduser().exists() or not (copy := job.folder / name).is_dir():
        return source
    if files.read_json(job.folder / "config.json").get(flag) != source:
        return source
    notice(f"--{flag} {source} is no folder here, so the run goes on with its copy, {copy}.")
    return str(copy.absolute())


def is_resuming() -> bool:
    """Whether this command trains on in a folder that has checkpoints."""
    return bool(job.folder and any(job.folder.glob("checkpoints/*/config.json")))
