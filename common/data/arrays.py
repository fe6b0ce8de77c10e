"""Images that are stored as one array: MNIST's IDX files, and .npz."""

import contextlib
import gzip
import math
import re
import shlex
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from common import files
from common.config import ImageConfig
from common.data import splits
from common.data.decoding import Source, refuse_fill
from common.data.images import Images, Scan, look_at
from common.data.tables import numbered
from common.errors import UserError, brief
from common.files import Fingerprint, digest

BUNDLED = Path(__file__).parent / "fashion_mnist"
FASHION_CLASSES = [
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
]  # fmt: skip
IDX_IMAGES = re.compile(r"images[-.]idx[34]-ubyte(\.gz)?$", re.IGNORECASE)
_USUAL_KEYS = {"image": ("arr_0", "images", "x"), "label": ("labels", "arr_1", "y")}  # in an .npz


class Arrays(Images):
    """Images in one array, which is in memory or mapped from a file."""

    key = label_key = ""  # which of an .npz's arrays hold the images and the labels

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
        self.name = name
        self.paths = paths
        if pixels.ndim == 4 and pixels.shape[1] in (1, 3, 4) and pixels.shape[3] not in (1, 3, 4):
            pixels = pixels.transpose(0, 2, 3, 1)
        if not are_images(pixels.dtype, pixels.shape) or pixels.shape[3:] not in ((), (1,), (3,), (4,)):
            raise UserError(
                f"{paths[0]} holds {pixels.dtype} {pixels.shape}. Images are N x H x W, with 1, 3 or 4 channels. "
                "Save other arrays as an .npy."
            )
        self.array = pixels if pixels.ndim == 4 else pixels[..., None]
        numbers, classes = (None, []) if labels is None or not cfg.conditional else self._classes(labels, cfg)
        self.open(len(pixels), numbers, classes, cfg, train)

    def _classes(self, labels: np.ndarray, cfg: ImageConfig) -> tuple[np.ndarray, list[str]]:
        """Return the class numbers and the classes, from labels that are whole numbers, words or one-hot rows."""
        if labels.ndim == 2 and labels.dtype.kind in "iufb" and labels.shape[1] > 1 and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)
        if labels.shape[1:] == (1,):
            labels = labels[:, 0]
        if labels.shape == self.array.shape[:1] and labels.dtype.kind in "US":
            return numbered([label.strip() or "?" for label in labels.astype(str).tolist()], cfg.known_classes)
        if labels.shape != self.array.shape[:1] or not ((labels >= 0) & (labels < 10**6) & (labels % 1 == 0)).all():
            raise UserError(
                f"{self.paths[-1]} must hold one class number for each of the {len(self.array)} images. "
                "To do without, add --no_conditional."
            )
        return labels.astype(np.int64), [str(label) for label in range(int(labels.max(initial=0)) + 1)]

    def source(self, index: int) -> tuple[Source, str]:
        return np.asarray(self.array[index]), f"{self.name}[{index}]"

    def files(self) -> Sequence[Path]:
        return self.paths

    def identify(self) -> Fingerprint:
        whole = super().identify()  # one file may hold several splits
        return whole._replace(contents={"samples": digest(whole.contents, self.key)})

    def _scan(self, cfg: ImageConfig) -> Scan:
        """All rows have one shape, so the first is enough, unless the scale of a high bit depth must be measured."""
        if not self.array.size:
            return Scan()
        measure = self.array.dtype != np.uint8 and not cfg.value_range
        return look_at(range(len(self.array) if measure else 1), self.source, measure)

    def _as_stored(self) -> np.ndarray | None:
        pixels = self.array.transpose(0, 3, 1, 2)
        return pixels if pixels.shape[1:] == self.decoder.shape and pixels.dtype == np.uint8 else None


def are_images(dtype: np.dtype, shape: Sequence[int]) -> bool:
    return dtype.kind in "iuf" and len(shape) in (3, 4)


# ------------------------------------------------------------------------------------------------------------ IDX files


def open_idx(paths: list[Path], split: str, cfg: ImageConfig, train: bool) -> Arrays | None:
    """Open one split of IDX files, as MNIST has them. `paths` hold the images, and their labels lie beside them."""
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
    is_known_by_numbers = data.space.classes == list(cfg.known_classes)  # a model keeps the classes that it has
    if labels is not None and data.space.num_classes == 10 and _is_fashion_mnist(labels) and not is_known_by_numbers:
        data.space.classes = list(FASHION_CLASSES)
    return data


def _is_fashion_mnist(labels: np.ndarray) -> bool:
    """Whether these labels begin with all of a bundled split's, as the whole set's do. IDX files name no classes."""
    bundled = map(_read_idx, BUNDLED.glob("*-labels-*"))
    return any(np.array_equal(labels[: len(own)], own) for own in bundled)


def _read_idx(path: Path) -> np.ndarray:
    try:
        raw = files.read_bytes(path)
        if raw[:2] == b"\x1f\x8b":
            raw = gzip.decompress(raw)
        if raw[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an IDX file of bytes does")
        shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
        return np.frombuffer(raw, np.uint8, math.prod(shape), 4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is truncated or damaged ({brief(error)}). Fetch it again.") from None


# ----------------------------------------------------------------------------------------------------------- .npz files


def open_npz(path: Path, split: str, cfg: ImageConfig, train: bool) -> Arrays | None:
    """Open one split of an .npz.

    The images are unpacked to a temporary file and mapped, so that they need not fit in memory.
    """
    try:
        with zipfile.ZipFile(path) as archive, tempfile.NamedTemporaryFile(suffix=".npy") as unpacked:
            headers = {name[:-4]: _header(archive, name) for name in archive.namelist() if name.endswith(".npy")}
            image_keys = [key for key, header in headers.items() if are_images(*header)]
            available = [] if cfg.image_column else sorted({splits.kind_of(key) or "train" for key in image_keys})
            if not (chosen := splits.pick(available or ["train"], split)):
                return None
            kind = splits.kind_of(cfg.image_column) or chosen
            split_keys = [key for key in headers if (splits.kind_of(key) or "train") == kind]

            candidates = [key for key in split_keys if key in image_keys]
            image_key = _choose_key(path, headers, candidates, cfg.image_column, "image")
            if not image_key:
                refuse_flat_rows([path])
                raise ValueError(f"it has no array of N x H x W images, only {', '.join(headers)}")
            shutil.copyfileobj(archive.open(f"{image_key}.npy"), unpacked)
            unpacked.flush()
            pixels = np.load(unpacked.name, mmap_mode="r", allow_pickle=False)

            other_keys = [key for key in split_keys if key not in image_keys]
            candidates = [key for key in other_keys if headers[key][1][:1] == pixels.shape[:1]]
            if "labels" in split_keys:
                candidates = ["labels"]
            label_key = _choose_key(path, headers, candidates, cfg.label_column, "label") if cfg.conditional else ""
            labels = np.load(archive.open(f"{label_key}.npy"), allow_pickle=False) if label_key else None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read as images: {brief(error)}.") from None

    has_usual_keys = image_key in _USUAL_KEYS["image"][:2] and label_key in ("", "labels")
    name = str(path) if has_usual_keys else f"{path} ({' and '.join(filter(None, (image_key, label_key)))})"
    if pixels.dtype != np.uint8:
        _check_values(pixels, name)
    data = Arrays(name, [path], pixels, labels, cfg, train)
    data.other_splits = [other for other in available if other != chosen]
    data.key, data.label_key = image_key, label_key
    return data


def _header(archive: zipfile.ZipFile, name: str) -> tuple[np.dtype, tuple[int, ...]]:
    """Read the type and the shape of an array, and none of its values."""
    with archive.open(name) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return dtype, shape


def _choose_key(path: Path, keys: Collection[str], candidates: list[str], asked: str, what: str) -> str:
    """Choose the array of images or of labels: the one that its flag `asked` for, a usual one, or the only one."""
    if asked:
        if asked not in keys:
            raise UserError(f"--{what}_column {asked} is not in {path}, which has {list(keys)}.")
        return asked
    for key in _USUAL_KEYS[what]:
        if key in candidates:
            return key
    if len(candidates) > 1:
        raise UserError(f"{path} has several arrays that could be its {what}s: {candidates}. Set --{what}_column.")
    return candidates[0] if candidates else ""


def _check_values(pixels: np.ndarray, name: str) -> None:
    """Refuse values that suggest measurements or latents, which are often saved as images are."""
    if broken := [index for index, sample in enumerate(pixels) if not np.isfinite(sample).all()]:
        raise UserError(
            f"{len(broken):,} of the {len(pixels):,} samples in {name} hold NaN or infinity, the first at index "
            f"{broken[0]}. Remove or mend them."
        )
    for index, sample in enumerate(pixels):
        refuse_fill(sample, f"{name}: sample {index}")
    if pixels.dtype.kind == "f" and pixels.ndim == 4 and min(pixels.shape[1::2]) == 4:
        raise UserError(f"The fourth channel of {name} would be taken as alpha. Save uint8, or arrays as an .npy.")


def refuse_flat_rows(paths: Sequence[Path]) -> None:
    """Refuse files with a flat row for each image, as the downsampled ImageNet has, and say how to reshape them.

    Nothing in such a file tells the order of its values.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(paths[0]) as archive:
        _, (_, row_length) = _header(archive, "data.npy")
        _header(archive, "labels.npy")  # the advice needs these too
        side = math.isqrt(row_length // 3)
        if 3 * side**2 != row_length:
            return
        program = (
            "import sys, numpy as np; "
            "x, y = (np.concatenate([np.load(f)[key] for f in sys.argv[1:]]) for key in ('data', 'labels')); "
            f"np.savez('images.npz', images=x.reshape(-1, 3, {side}, {side}), labels=y - y.min())"
        )
        training = [str(path) for path in paths if splits.kind_of(path.name) == splits.kind_of(paths[0].name)]
        raise UserError(
            f"{paths[0]} has a flat row for each image. If the colours come one after another, as in ImageNet's, "
            f'reshape them, and pass --data images.npz:\n  python -c "{program}" {shlex.join(training)}'
        )
