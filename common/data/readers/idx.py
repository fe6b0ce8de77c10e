"""IDX files, as MNIST has them."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from common import files
from common.config import ImageConfig
from common.data.readers.arrays import Arrays
from common.errors import UserError, brief

BUNDLED = Path(__file__).parents[1] / "fashion_mnist"
IMAGES = re.compile(r"images[-.]idx[34]-ubyte(\.gz)?$", re.IGNORECASE)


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
    held_out = [path for path in held_out if path not in training]
    chosen = training if split == "train" else held_out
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
    data = Arrays(name, [images, *label_files], _read_idx(images), labels, cfg, train)
    data.other_splits = ["test"] if held_out else []
    return data
