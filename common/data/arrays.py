"""Pictures stored as arrays: IDX files, as MNIST has them, and .npz files of samples."""

import gzip
import math
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common import files
from common.config import ImageConfig
from common.data.decode import Source
from common.data.images import Images
from common.errors import UserError, brief

BUNDLED = Path(__file__).parent / "fashion_mnist"
IDX_IMAGES = re.compile(r"images[-.]idx[34]-ubyte(\.gz)?$", re.IGNORECASE)


class Arrays(Images):
    def __init__(
        self,
        name: str,
        paths: Sequence[Path],
        pixels: np.ndarray,
        labels: np.ndarray | None,
        cfg: ImageConfig,
        train: bool,
    ) -> None:
        super().__init__()
        self.name, self.paths = name, paths
        if pixels.dtype != np.uint8 or pixels.ndim not in (3, 4) or pixels.shape[3:] not in ((), (1,), (3,)):
            raise UserError(f"{paths[0]} holds {pixels.dtype} {pixels.shape}. Images are uint8, N x H x W x 1 or 3.")
        if labels is not None and (
            labels.shape != pixels.shape[:1] or labels.dtype.kind not in "iu" or (labels < 0).any()
        ):
            raise UserError(f"{paths[-1]} must hold one class number for each of the {len(pixels)} images.")
        self.array = pixels if pixels.ndim == 4 else pixels[..., None]
        self.parts = range(len(pixels))
        classes = [] if labels is None else [str(label) for label in range(int(labels.max(initial=0)) + 1)]
        self.open(len(pixels), None if labels is None else labels.astype(np.int64), classes, cfg, train)

    def source(self, index: int) -> tuple[Source, str]:
        return np.asarray(self.array[index]), f"{self.name}[{index}]"

    def peek(self, index: int) -> bytes:
        return self.array[index].tobytes()

    def listing(self) -> str:
        return files.digest_listing(self.paths)

    def _probe(self, count: int) -> list[tuple[int, int, int]]:
        return [(self.array.shape[3], self.array.shape[1], self.array.shape[2])] if self.array.size else []

    def _as_stored(self) -> np.ndarray | None:
        pixels = self.array.transpose(0, 3, 1, 2)
        return pixels if pixels.shape[1:] == self.decoder.shape else None


def _read_idx(path: Path) -> np.ndarray:
    try:
        raw = files.read_bytes(path)
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        if raw[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an IDX file of bytes does")
        shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
        return np.frombuffer(raw, np.uint8, math.prod(shape), 4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is truncated or damaged ({brief(error)}). Fetch it again.") from None


def open_idx(paths: list[Path], split: str, cfg: ImageConfig, train: bool) -> Arrays | None:
    """`paths` are the files of images. Their labels lie beside them."""
    held_out = [path for path in paths if re.search("t10k|test|val", path.name)]
    training = [path for path in paths if path not in held_out] or held_out
    chosen = training if split == "train" else [path for path in held_out if path not in training]
    if not chosen:
        return None
    if len({path.name.removesuffix(".gz") for path in chosen}) > 1:
        raise UserError(f"{chosen[0].parent} holds several sets. Name one file, such as {chosen[0]}.")
    images = chosen[0]
    stem = re.sub(r"images([-.])idx[34]", r"labels\1idx1", images.name.removesuffix(".gz"))
    label_files = [path for path in (images.with_name(stem), images.with_name(stem + ".gz")) if path.is_file()][:1]
    label_files = [path for path in label_files if path != images]
    labels = _read_idx(label_files[0]) if label_files else None
    name = f"bundled Fashion-MNIST ({split})" if images.parent == BUNDLED else str(images)
    return Arrays(name, [images, *label_files], _read_idx(images), labels, cfg, train)


def open_npz(path: Path, cfg: ImageConfig, train: bool) -> Arrays:
    """The pictures are unpacked to a temporary file and mapped, so that they need not fit in memory."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.NamedTemporaryFile(suffix=".npy") as unpacked:
            names = archive.namelist()
            member = next((name for name in ("arr_0.npy", "images.npy") if name in names), None)
            if member is None:
                raise ValueError(f"it has no arr_0, only {', '.join(names)}")
            shutil.copyfileobj(archive.open(member), unpacked)
            unpacked.flush()
            pixels = np.load(unpacked.name, mmap_mode="r", allow_pickle=False)
            labels = np.load(archive.open("labels.npy"), allow_pickle=False) if "labels.npy" in names else None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read as images: {brief(error)}.") from None
    return Arrays(str(path), [path], pixels, labels, cfg, train)
