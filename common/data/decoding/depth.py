"""Pictures of more than 8 bits: their values, and one scale for a whole set."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from common.errors import UserError, notice

Range = tuple[float, float]  # the values that are black and white
_USUAL: list[Range] = [(0, 1), (-1, 1), *((0, 2**bits - 1) for bits in range(8, 17, 2)), (-32768, 32767)]
LABELS = 4096  # in a map of them
NOT_FINITE = "it holds NaN or infinity"
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B"}


def _raw_mode(tile: tuple[object, ...]) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or any(_raw_mode(tile)[:-1] == "RGB;16" for tile in getattr(image, "tile", ()))


def values(image: Image.Image, reopen: Callable[[], Image.Image]) -> np.ndarray:
    """(H, W) or (H, W, 3). Pillow keeps the high byte of 16-bit colour, so it is asked for the low one too."""
    if image.mode != "RGB":
        return np.asarray(image)
    with reopen() as low:
        mode = "RGB;16" + _OTHER_BYTE[_raw_mode(low.tile[0])[-1]]  # type: ignore[attr-defined]
        low.tile = [  # type: ignore[attr-defined]
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
            for tile in low.tile  # type: ignore[attr-defined]
        ]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)


def extremes(array: np.ndarray) -> np.ndarray:
    """The least and the greatest value, and the same without the outermost thousandth, in the array's type."""
    if not np.isfinite(array).all():
        raise ValueError(NOT_FINITE)
    some = np.sort(array.flat[:: 1 + array.size // 16_411])
    outliers = math.ceil(len(some) / 1000) if len(some) > 2 else 0
    return np.array([array.min(), array.max(), some[outliers], some[-1 - outliers]], array.dtype)


def widest(known: Sequence[float], more: np.ndarray) -> list[float]:
    """The `extremes` of some pictures and one more."""
    pairs = zip((min, max, min, max), known or more, more, strict=True)
    return [float(pick(a, b)) for pick, a, b in pairs]


def refuse_fill(array: np.ndarray, where: str) -> None:
    """A usual mark for missing data, far from all other values, would flatten them on any scale."""
    for value in (float(array.min()), float(array.max())):
        if (abs(value) >= 1e19 or int(abs(value)) in (999, 9999, 99999, 32767, 32768)) and (array != value).any():
            others = array[array != value]
            low, high = float(others.min()), float(others.max())
            if low < high and min(abs(value - low), abs(value - high)) > 10 * (high - low):
                raise UserError(f"{where} holds {value:g}, which looks like a fill value. Replace it, as by the mean.")


def _range_of_type(floats: bool, low: float, high: float) -> Range | None:
    """0 to 1 for floats and to 65,535 for integers, if the values are plainly on that scale."""
    white = 1 if floats else 65535
    return (0, white) if 0 <= low <= high <= white and (floats or high > 4095 or not high) else None


def choose_range(seen: Sequence[float], kinds: Sequence[str], name: str, stretch: bool) -> Range | None:
    """From a set's `extremes`: a usual range that the values nearly fill, or with `stretch` their own.

    Pictures that are scored are not stretched, since the other side's would not be alike. None goes by each one's type.
    """
    low, high, usual_low, usual_high = seen
    if len(kinds) > 1:
        return None
    found = f"{name}: its deep pictures have values from {low:g} to {high:g}"
    remedy = "Say what is black and white with --value_range LOW HIGH."
    if 0 < 8 * (usual_high - usual_low) < high - low:
        raise UserError(f"{found}, but nearly all lie from {usual_low:g} to {usual_high:g}. {remedy}")
    fitting = [
        each for each in _USUAL if each[0] <= low and high <= each[1] and high - low >= 0.8 * (each[1] - each[0])
    ]
    own = (low, high) if stretch and low < high else _range_of_type("floats" in kinds, low, high)
    if not (scale := fitting[0] if fitting else own):
        raise UserError(f"{found}, which is no usual scale. {remedy}")
    notice(f"{found}. In all of them, {scale[0]:g} is black and {scale[1]:g} white.")
    return float(scale[0]), float(scale[1])


def to_bytes(array: np.ndarray, scale: Range | None) -> np.ndarray:
    low, high = extremes(array)[:2].tolist()
    if not (scale := scale or _range_of_type(array.dtype.kind == "f", low, high)):
        raise ValueError(f"it has values from {low:g} to {high:g}, unlike the others. Set --value_range")
    return ((array.astype(np.float64) - scale[0]) * (255 / (scale[1] - scale[0]))).round().clip(0, 255).astype(np.uint8)


def coloured(labels: np.ndarray) -> np.ndarray:
    """A colour for each number up to 4,095, as (H, W, 3). The lowest bits decide the most, so neighbours differ."""
    if labels.dtype.kind == "f" or not 0 <= labels.min() <= labels.max() < LABELS:
        raise ValueError("it is no map of labels, which are whole numbers from 0 to 4,095")
    bits = np.arange(LABELS)[:, None, None] >> np.arange(12).reshape(4, 3) & 1
    return (17 * np.array([8, 4, 2, 1]) @ bits).astype(np.uint8)[labels.astype(np.int64)]
