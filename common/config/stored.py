"""A checkpoint's config.json, on its way from the disk and to a place where it may be published."""

import contextlib
import json
from pathlib import Path
from typing import Any

from common import files, migration, privacy

FORMAT_VERSION = 2


def read_config(path: Path) -> dict[str, Any]:
    """In today's format, and with its paths if it lies in its run's folder."""
    config = migration.checkpoint(files.read_json(path), path.parent)
    with contextlib.suppress(LookupError, TypeError, AttributeError):  # `Checkpoint` says what is out of shape
        return privacy.with_paths(config, path.parent)
    return config


def publishable(path: Path) -> Path | bytes:
    """A file of another model, to be carried inside a checkpoint: the file itself, or its text without any paths."""
    if not path.name.endswith(("config.json", "model_index.json")):
        return path
    if not files.read_json(path).keys() >= {"format_version", "script", "space"}:
        return privacy.without_origin(files.read_bytes(path))
    config = privacy.public_config(read_config(path))
    return json.dumps(config, indent=2).encode()
