"""How a checkpoint names and recognises the script that made it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import files

PACKAGE = Path(__file__).resolve().parents[2]
_RELEASED = {  # fingerprints of the scripts of earlier releases, whose checkpoints today's scripts load unchanged
    "70ed76a3089a29e2ba50", "a8443ea641b0c22a7180", "f79a33b83b7c944eafe1", "c30db328338bf93fbac9",
    "1d251d150a7684a2e595", "4b29f01e23aa5e5ff4a1", "88360d4b9c6f17bdef58", "13345d6d9b339b402d4a",
    "6c6f5d75bc9e795da486", "8677e672e6686aa25dab",
}  # fmt: skip


def fingerprint(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:20]


def edited_since(config: Mapping[str, Any], script: Path) -> bool:
    """Whether a script is neither the text that made a checkpoint, nor a later release of that text."""
    made_by = config.get("script_digest")
    return fingerprint(files.read_bytes(script)) != made_by and not (
        made_by in _RELEASED and is_packaged(script.resolve())
    )


def recorded_name(script: Path) -> str:
    """The script's path within the package or the working directory, or else its bare name."""
    script = script.resolve()
    if is_packaged(script):
        return script.relative_to(PACKAGE).as_posix()
    if script.is_relative_to(Path.cwd()) and not is_stored(script):
        return script.relative_to(Path.cwd()).as_posix()
    return script.name


def is_packaged(path: Path) -> bool:
    return path.parent in (PACKAGE, PACKAGE / "examples")


def is_stored(path: Path) -> bool:
    """Whether a file lies inside a checkpoint or a run folder, which may have come from anyone."""
    for parent in path.parents:
        if (config := parent / "config.json").is_file():
            text = files.read_bytes(config)
            if b"format_version" in text or b"num_processes" in text or any(parent.glob("*.safetensors")):
                return True
    return False
