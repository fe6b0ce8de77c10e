"""Fingerprints of values and files, and checksums of tensors."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from common.files.reading import retried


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


def digest_listing(paths: Iterable[str | Path]) -> str:
    """Follows the files' names, sizes and times of change, without reading them."""
    hasher = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError):  # the reader reports a file that is gone
            info = os.stat(path)
            hasher.update(os.fsencode(os.path.abspath(path)) + f"/{info.st_size}/{info.st_mtime_ns}\n".encode())
    return hasher.hexdigest()[:20]


def excerpt(path: str | Path) -> bytes:
    """A file's size, start, middle and end, which tell it from another in the same time at any size."""
    with open(path, "rb") as file:
        size, piece = os.fstat(file.fileno()).st_size, 1 << 16
        starts = (0, size // 2, max(0, size - piece))
        return str(size).encode() + b"".join(os.pread(file.fileno(), piece, start) for start in starts)


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """XXH3 of the names, types, shapes and bytes of tensors on the host."""
    hasher = xxhash.xxh3_64()
    for name, value in sorted(tensors.items()):
        hasher.update(f"{name} {value.dtype} {list(value.shape)}".encode())
        hasher.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
