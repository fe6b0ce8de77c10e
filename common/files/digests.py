"""Fingerprints of values and files, and safetensors files that hold their own checksum."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from common.files.disk import atomic, retried

# Checkpoints store fingerprints, so these two cannot change.
_BLOCK = 1 << 16  # bytes in a block
_BLOCKS = 4096  # blocks in a fingerprint


def digest(*values: Any) -> str:
    """A short hash of values that JSON can hold. Any other value counts by its `str`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:20]


def digest_contents(paths: Iterable[Path]) -> str:
    """A short hash of the files' bytes, which does not depend on where they lie."""

    def extend(hasher: Any, path: Path) -> Any:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, hasher.copy)

    hasher = hashlib.sha256()
    for path in paths:
        hasher = retried(extend, path, hasher, path)
    return hasher.hexdigest()[:20]


class Fingerprint(NamedTuple):
    """Hashes that tell a data set from any other."""

    contents: dict[str, str]  # a hash for each kind, such as 'samples' or 'labels'. Copying the data keeps them
    times: str | None = ""  # changes whenever a file is written. None if that cannot be known

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        unknown = self.times is None or other.times is None
        return Fingerprint(self.contents | other.contents, None if unknown else f"{self.times}{other.times}")


def fingerprint(kind: str, paths: Sequence[str | Path]) -> Fingerprint:
    """Hash every file's name and size, in order, and 4,096 evenly spaced blocks of their bytes, or all if fewer."""
    names = list(map(str, paths))
    sizes, times = np.array([_size_and_time(name) for name in names], np.int64).reshape(-1, 2).T
    shared = len(os.path.commonprefix(names))
    hasher = xxhash.xxh3_64(os.fsencode("\0".join(name[shared:] for name in names)) + sizes.tobytes())
    starts = np.cumsum([0, *-(-sizes // _BLOCK)])  # each file's first block
    count = min(_BLOCKS, int(starts[-1]))
    blocks = np.arange(count) * starts[-1] // max(1, count)
    file_indices = np.searchsorted(starts, blocks, "right") - 1
    for block, index in zip(blocks.tolist(), file_indices.tolist(), strict=True):
        with contextlib.suppress(OSError):  # the reader reports a file that cannot be opened
            hasher.update(retried(_read_block, names[index], names[index], block - int(starts[index])))
    return Fingerprint({kind: hasher.hexdigest()}, xxhash.xxh3_64_hexdigest(times.tobytes()))


def _size_and_time(path: str) -> tuple[int, int]:
    try:
        info = retried(os.stat, path, path)
    except OSError:
        return 0, 0
    return info.st_size, info.st_mtime_ns


def _read_block(path: str, block: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), _BLOCK, block * _BLOCK)


# ---------------------------------------------------------------------------------------------- tensors with a checksum


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """XXH3 of the names, types, shapes and bytes of tensors on the host."""
    hasher = xxhash.xxh3_64()
    for name, value in sorted(tensors.items()):
        hasher.update(f"{name} {value.dtype} {list(value.shape)}".encode())
        hasher.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
    with atomic(path) as partial:
        save_file(tensors, partial, metadata | {"checksum": checksum(tensors)})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]] | None:
    """The tensors and metadata, or None if the file is absent or damaged. One without a checksum is trusted."""
    try:
        file = retried(safe_open, path, path, "pt")
    except (OSError, SafetensorError):
        return None
    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    metadata = file.metadata() or {}
    if "checksum" in metadata and metadata["checksum"] != checksum(tensors):
        return None
    return tensors, metadata
