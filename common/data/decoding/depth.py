"""Pictures of more than 8 bits: their values, and one scale for a whole set."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from common.config import Rules
from common.errors import UserError, notice

Range = tuple[float, float]  # the values that are black and white
_USUAL: list[Range] = [(0, 1), (-1, 1), *((0, 2**bits - 1) for bits in range(8, 17, 2)), (-32768, 32767)]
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
    """The least and the greatest finite value, in the array's type."""
    finite = array[np.isfinite(array)]
    return np.array([finite.min(), finite.max()] if finite.size else [0, 0], array.dtype)


def refuse_fill(array: np.ndarray, where: str) -> None:
    """A usual mark for missing data, far from all other values, would flatten them on any scale."""
    for value in map(float, extremes(array)):
        if abs(value) >= 1e19 or int(abs(value)) in (999, 9999, 99999, 32767, 32768):
            low, high = map(float, extremes(array[array != value]))
            if low < high and min(abs(value - low), abs(value - high)) > 10 * (high - low):
                raise UserError(f"{where} holds {value:g}, which looks like a fill value. Replace it, as by the mean.")


def choose_range(
    seen: Sequence[np.ndarray], name: str, remedy: str = " --value_range LOW HIGH sets another scale."
) -> Range | None:
    """From each picture's `extremes`. A usual range is taken if the values nearly fill it. None is by their type."""
    low, high = float(min(each[0] for each in seen)), float(max(each[1] for each in seen))
    if low == high or len({each.dtype.kind == "f" for each in seen}) > 1:
        notice(f"{name}: white is taken to be 65,535 in integers and 1 in floats.{remedy}")
        return None
    fitting = (
        each for each in _USUAL if each[0] <= low and high <= each[1] and high - low >= 0.8 * (each[1] - each[0])
    )
    black, white = next(fitting, (low, high))
    notice(
        f"{name}: {len(seen):,} deep pictures have values from {low:g} to {high:g}. In all of them, {black:g} is "
        f"black and {white:g} white.{remedy}"
    )
    return float(black), float(white)


def to_bytes(array: np.ndarray, scale: Range | None, rules: Rules) -> np.ndarray:
    floats, array = array.dtype.kind == "f", np.nan_to_num(array.astype(np.float64))
    by_type = (255 if not rules.one_scale and array.max() > 1 else 1) if floats else 65535
    black, white = scale or (0, by_type)
    return ((array - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
