"""safetensors files that hold their own checksum: shards of pairs, and caches."""

from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from common.files.reading import retried
from common.files.writing import atomic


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
    tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    return None if "checksum" in metadata and metadata["checksum"] != checksum(tensors) else (tensors, metadata)
