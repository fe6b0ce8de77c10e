"""Telling whether a run's data is the data that it began on, wherever that is now and whatever was added to it."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash

from common import files
from common.interfaces import Data

_MARKS = 16


def _digests(data: Data, indices: Collection[int]) -> dict[int, str]:
    found = {}
    for index in indices:
        with contextlib.suppress(OSError):  # the reader reports a file that is gone
            found[index] = xxhash.xxh3_64_hexdigest(
                files.retried(data.peek, f"{data.name}: {data.parts[index]}", index)
            )
    return found


def _alias(name: str | int) -> str:
    """Checkpoints get published, and the names of files may be private."""
    return xxhash.xxh3_64_hexdigest(str(name).encode(errors="backslashreplace"))


def describe(data: Data) -> dict[str, Any]:
    """JSON for a checkpoint: the digests of an even spread of the data's parts, by name."""
    spread = set(np.linspace(0, len(data.parts) - 1, min(_MARKS, len(data.parts)), dtype=int).tolist())
    marks = {_alias(data.parts[index]): digest for index, digest in _digests(data, sorted(spread)).items()}
    return {"parts": len(data.parts), "size": data.size, "marks": marks}


def recognises(before: Mapping[str, Any], now: Mapping[str, Any], data: Data) -> bool:
    """Whether `data`, which `now` describes, has most parts marked `before`: by those names, or in those places."""
    wanted, found = set(before["marks"].values()), set(now["marks"].values())
    if not wanted or not found or wanted <= found:  # a copy's own reader may mark nothing
        return True
    named = [index for index, name in enumerate(data.parts) if _alias(name) in before["marks"]]
    return 2 * len(wanted & (found | set(_digests(data, named).values()))) > len(wanted)
