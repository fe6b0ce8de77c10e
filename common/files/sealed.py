"""safetensors files that hold their own checksum: shards of pairs, and caches."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from common.files.digests import checksum
from common.files.reading import retried
from common.files.writing import atomic


def write_sealed(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
    with atomic(path) as partial:
        save_file(tensors, partial, metadata | {"checksum": checksum(tensors)})


def read_sealed(path: Path) -> tuple[dict[str, Tensor], dict[str, str]] | None:
    """The tensors and metadata, or None if the file is absent or damaged. One without a checksum is trusted."""
    try:
        file = retried(safe_open, path, path, "pt")
    except (OSError, SafetensorError):
        return None
    tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    return None if "checksum" in metadata and metadata["checksum"] != checksum(tensors) else (tensors, metadata)
