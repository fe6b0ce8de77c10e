"""An .npz file of pictures, and perhaps their labels and splits."""

import contextlib
import math
import shlex
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from common.config import ImageConfig
from common.data import splits
from common.data.decoding.depth import refuse_fill
from common.data.readers.arrays import Arrays, are_pictures
from common.errors import UserError, brief

_USUAL = {"image": ("arr_0", "images", "x"), "label": ("labels", "arr_1", "y")}  # names of its arrays


def open_npz(path: Path, split: str, cfg: ImageConfig, train: bool) -> Arrays | None:
    """The pictures are unpacked to a temporary file and mapped, so that they need not fit in memory."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.NamedTemporaryFile(suffix=".npy") as unpacked:
            headers = {name[:-4]: _header(archive, name) for name in archive.namelist() if name.endswith(".npy")}
            pictures = [name for name, header in headers.items() if are_pictures(*header)]
            available = [] if cfg.image_column else sorted({splits.kind_of(name) or "train" for name in pictures})
            if not (chosen := splits.pick(available or ["train"], split)):
                return None
            kind = splits.kind_of(cfg.image_column) or chosen
            own = [name for name in headers if (splits.kind_of(name) or "train") == kind]
            if not (images := _choose(path, headers, [name for name in own if name in pictures], cfg, "image")):
                refuse_flat_rows([path])
                raise ValueError(f"it has no array of N x H x W pictures, only {', '.join(headers)}")
            shutil.copyfileobj(archive.open(f"{images}.npy"), unpacked)
            unpacked.flush()
            pixels = np.load(unpacked.name, mmap_mode="r", allow_pickle=False)
            beside = [name for name in own if name not in pictures and headers[name][1][:1] == pixels.shape[:1]]
            beside = [name for name in own if name == "labels"] or beside
            labels = _choose(path, headers, beside, cfg, "label") if cfg.conditional else None
            values = np.load(archive.open(f"{labels}.npy"), allow_pickle=False) if labels else None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read as images: {brief(error)}.") from None
    usual = images in _USUAL["image"][:2] and labels in (None, "labels")
    name = str(path) if usual else f"{path} ({' and '.join(filter(None, (images, labels)))})"
    if pixels.dtype != np.uint8:
        _check_values(pixels, name)
    data = Arrays(name, [path], pixels, values, cfg, train)
    data.other_splits = [name for name in available if name != chosen]
    data.key, data.label_key = images, labels or ""
    return data


def refuse_flat_rows(paths: Sequence[Path]) -> None:
    """The downsampled ImageNet has a row for each picture. Nothing in a file tells the order of its values."""
    with contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(paths[0]) as archive:
        (_, values), _ = _header(archive, "data.npy")[1], _header(archive, "labels.npy")
        if 3 * (side := math.isqrt(values // 3)) ** 2 != values:
            return
        program = (
            "import sys, numpy as np; "
            "x, y = (np.concatenate([np.load(f)[key] for f in sys.argv[1:]]) for key in ('data', 'labels')); "
            f"np.savez('pictures.npz', images=x.reshape(-1, 3, {side}, {side}), labels=y - y.min())"
        )
        training = [str(path) for path in paths if splits.kind_of(path.name) == splits.kind_of(paths[0].name)]
        raise UserError(
            f"{paths[0]} has a flat row for each picture. If the colours come one after another, as in ImageNet's, "
            f'reshape them, and pass --data pictures.npz:\n  python -c "{program}" {shlex.join(training)}'
        )


def _check_values(pixels: np.ndarray, name: str) -> None:
    """Measurements and latents are often saved as pictures are."""
    if broken := [index for index, sample in enumerate(pixels) if not np.isfinite(sample).all()]:
        raise UserError(
            f"{len(broken):,} of the {len(pixels):,} samples in {name} hold NaN or infinity, the first at index "
            f"{broken[0]}. Remove or mend them."
        )
    for index, sample in enumerate(pixels):
        refuse_fill(sample, f"{name}: sample {index}")
    if pixels.dtype.kind == "f" and pixels.ndim == 4 and min(pixels.shape[1::2]) == 4:
        raise UserError(f"The fourth channel of {name} would be taken as alpha. Save uint8, or arrays as an .npy.")


def _header(archive: zipfile.ZipFile, name: str) -> tuple[np.dtype, tuple[int, ...]]:
    with archive.open(name) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, _, kind = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    return kind, shape


def _choose(path: Path, names: Collection[str], fitting: list[str], cfg: ImageConfig, what: str) -> str | None:
    """The array of images or of labels: the one that its flag names, one with a usual name, or the only one."""
    if asked := getattr(cfg, f"{what}_column"):
        if asked not in names:
            raise UserError(f"--{what}_column {asked} is not in {path}, which has {list(names)}.")
        return asked
    fitting = [name for name in _USUAL[what] if name in fitting][:1] or fitting
    if len(fitting) > 1:
        raise UserError(f"{path} has several arrays that could be its {what}s: {fitting}. Set --{what}_column.")
    return fitting[0] if fitting else None
