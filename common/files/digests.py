"""Fingerprints of values and files."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from common.files.reading import retried

_BLOCK, _BLOCKS = 1 << 16, 4096  # a block's bytes, and the blocks in a fingerprint. Checkpoints store those


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:20]


def digest_contents(paths: Iterable[Path]) -> str:
    """Follows the files' bytes, wherever they are moved."""

    def extend(hasher: Any, path: Path) -> Any:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, hasher.copy)

    hasher = hashlib.sha256()
    for path in paths:
        hasher = retried(extend, path, hasher, path)
    return hasher.hexdigest()[:20]


class Fingerprint(NamedTuple):
    """What tells some data from any other."""

    contents: dict[str, str]  # by what it is of, as 'samples' or 'labels'. It stays the same when the data is copied
    times: str | None = ""  # changes whenever a file is written. None if that cannot be known

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        unknown = self.times is None or other.times is None
        return Fingerprint(self.contents | other.contents, None if unknown else f"{self.times}{other.times}")


def fingerprint(kind: str, paths: Sequence[str | Path]) -> Fingerprint:
    """Of every file's name and size, in order, and of 4,096 blocks of their bytes: all of them in a small set."""
    names = list(map(str, paths))
    states = np.array([_state(name) for name in names], np.int64).reshape(-1, 2)
    shared = len(os.path.commonprefix(names))
    hasher = xxhash.xxh3_64(os.fsencode("\0".join(name[shared:] for name in names)) + states[:, 0].tobytes())
    starts = np.cumsum([0, *-(-states[:, 0] // _BLOCK)])  # each file's first block
    count = min(_BLOCKS, int(starts[-1]))
    blocks = np.arange(count) * starts[-1] // max(1, count)
    for block, index in zip(blocks.tolist(), (np.searchsorted(starts, blocks, "right") - 1).tolist(), strict=True):
        with contextlib.suppress(OSError):  # the reader reports a file that cannot be opened
            hasher.update(retried(_read_block, names[index], names[index], block - int(starts[index])))
    return Fingerprint({kind: hasher.hexdigest()}, xxhash.xxh3_64_hexdigest(states[:, 1].tobytes()))


def _state(path: str) -> tuple[int, int]:
    try:
        info = retried(os.stat, path, path)
    except OSError:
        return 0, 0
    return info.st_size, info.st_mtime_ns


def _read_block(path: str, block: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), _BLOCK, block * _BLOCK)
