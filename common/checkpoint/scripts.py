"""How a checkpoint names and recognises the script that made it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import files

PACKAGE = Path(__file__).resolve().parents[2]


def fingerprint(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:20]


def edited_since(config: Mapping[str, Any], script: Path) -> bool:
    """Whether a script is not the text that made a checkpoint, if that recorded one."""
    return config.get("script_digest") not in (None, fingerprint(files.read_bytes(script)))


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
