"""The one image decoder, for training and evaluation: any image, upright, in true colours and at 8 bits."""

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageSequence

from common import files
from common.data.base import Unreadable, reason_for
from common.errors import UserError, notice

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif")
Size = tuple[int, int]
Source = str | bytes | np.ndarray  # a path, a file's contents, or pixels as (H, W) or (H, W, C)
PIXEL_LIMIT = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")  # never those that run another program
_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")
_SUBFILE = 254  # a TIFF's tag, whose first bit marks a preview
_GRAY = ("1", "L", "LA", "La", "I", "I;16", "I;16L", "I;16B", "I;16N", "F")
_T = Image.Transpose
_UPRIGHT = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE, 6: _T.ROTATE_270,
            7: _T.TRANSVERSE, 8: _T.ROTATE_90}  # fmt: skip
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # PIXEL_LIMIT replaces it
warnings.filterwarnings("ignore", message=".*EXIF.*", module="PIL")
Range = tuple[float, float]  # the values that are black and white
_USUAL: list[Range] = [(0, 1), (-1, 1), *((0, 2**bits - 1) for bits in range(8, 17, 2)), (-32768, 32767)]
LABELS = 4096  # in a map of them
NOT_FINITE = "it holds NaN or infinity"
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B"}


@dataclass
class Decoder:
    shape: tuple[int, int, int]
    crop: str = "center"
    flip: bool = False
    quick: bool = False  # let a large JPEG decode at a reduced size; never for evaluation
    value_range: tuple[float, float] | None = None
    only_gray: bool = False  # the set was taken for gray, so an image in colour is not made gray unasked
    kind: str = "picture"  # or a map of 'labels' or 'colours', as --condition_kind has them

    def __call__(
        self, source: Source, name: str, chance: np.ndarray | None = None, frame: Size | None = None
    ) -> np.ndarray:
        """uint8 (C, H, W): upright, over white, cropped and resized with an antialiased bicubic filter.

        With a `frame`, the crop covers the same part of this image as it would of one of that height and width.
        """
        if isinstance(source, str):
            return files.retried(_decode, name, self, source, name, chance, frame)
        return _decode(self, source, name, chance, frame)

    def describe(self) -> list[object]:
        """What decides its output, for the keys of caches."""
        return [self.shape, self.quick, self.value_range]

    def mirror(self, pixels: np.ndarray, chance: np.ndarray | None) -> np.ndarray:
        return pixels[..., ::-1] if self.flip and chance is not None and chance[0] < 0.5 else pixels

    def box(self, height: int, width: int, chance: np.ndarray | None) -> tuple[float, ...]:
        """(left, top, right, bottom) in the upright image."""
        _, out_height, out_width = self.shape
        if self.crop == "resized" and chance is not None:
            area = height * width * (0.2 + 0.8 * float(chance[3]))
            aspect = out_width / out_height * (4 / 3) ** (2 * float(chance[4]) - 1)
            w, h = min(width, math.sqrt(area * aspect)), min(height, math.sqrt(area / aspect))
            left, top = float(chance[1]) * (width - w), float(chance[2]) * (height - h)
            return left, top, left + w, top + h
        # Scale until the image just covers the output, and take whole pixels of that.
        rows, columns = max(out_height, height * out_width // width), max(out_width, width * out_height // height)
        left, top = round((columns - out_width) / 2), round((rows - out_height) / 2)
        if self.crop == "random" and chance is not None:
            left = int(float(chance[1]) * (columns - out_width + 1))
            top = int(float(chance[2]) * (rows - out_height + 1))
        return (
            left * width / columns,
            top * height / rows,
            (left + out_width) * width / columns,
            (top + out_height) * height / rows,
        )


def _decode(how: Decoder, source: Source, name: str, chance: np.ndarray | None, frame: Size | None) -> np.ndarray:
    channels, height, width = how.shape
    try:
        if isinstance(source, np.ndarray) and source.dtype != np.uint8:
            source = to_bytes(source, how.value_range)
        with _open(source) as opened:
            image, profile = opened, opened.info.get("icc_profile") if how.kind == "picture" else None
            if _pages(opened) > 1:
                raise ValueError("it is a stack of pages. Save each as a file of its own")
            if how.only_gray and not _is_gray(opened):
                raise ValueError("it is in colour, and the others are gray. Set --channels")
            if how.kind == "labels":
                if (labels := stored_values(source, name)[0]).ndim > 2:
                    raise ValueError("it is in colour, and a map of labels has one number for each pixel")
                image = Image.fromarray(coloured(labels))
            elif has_high_bit_depth(opened):
                image = Image.fromarray(to_bytes(_deep_values(source, opened), how.value_range))
            turn = _turn(opened)
            full_height, full_width = _upright_size(image, turn)
            box = how.box(*(frame or (full_height, full_width)), chance)
            if frame:
                box = tuple(np.multiply(box, [full_width / frame[1], full_height / frame[0]] * 2).tolist())
            shrink = min((box[2] - box[0]) / width, (box[3] - box[1]) / height)
            if how.quick and shrink >= 2:
                before = image.width
                if drafted := image.draft(None, (math.ceil(image.width / shrink), math.ceil(image.height / shrink))):
                    box = tuple(edge * drafted[1][2] / before for edge in box)
            plain = _plain(image, "L" if channels == 1 else "RGB", profile)
            plain = plain if turn is None else plain.transpose(turn)
            edges = (box[0], box[1], min(box[2], plain.width), min(box[3], plain.height))
            blending = Image.Resampling.BICUBIC if how.kind == "picture" else Image.Resampling.NEAREST
            pixels = np.asarray(plain.resize((width, height), blending, edges))
    except Exception as error:
        raise Unreadable(name, reason_for(error)) from None
    return how.mirror(pixels.reshape(height, width, channels).transpose(2, 0, 1), chance)


def stored_values(source: Source, name: str) -> tuple[np.ndarray, bool]:
    """An image's own values, as (H, W) if they are gray, and whether it has a palette. Transparency is over white."""
    try:
        with _open(source) as image:
            if has_high_bit_depth(image):
                return _deep_values(source, image), False
            values = np.asarray(_plain(image, "RGB", None))
            return values[..., 0] if (values == values[..., :1]).all() else values, image.mode == "P"
    except Exception as error:
        raise Unreadable(name, reason_for(error)) from None


def _open(source: Source) -> Image.Image:
    """The image, not yet decoded."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    try:
        image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)
        if image.width * image.height > PIXEL_LIMIT:
            image.close()
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise ValueError(f"larger than the limit of {PIXEL_LIMIT:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError("not an image, or of a kind that Pillow cannot decode") from None
    return image


def _plain(image: Image.Image, mode: str, profile: bytes | None) -> Image.Image:
    """8 bits of sRGB or gray, over white."""
    if image.has_transparency_data:
        gray = image.mode in _GRAY
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if gray else "RGB")
    image = image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    return image if image.mode == mode else image.convert("RGB").convert(mode)


@functools.lru_cache(maxsize=64)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the colours are sRGB already, or the profile is damaged or is not for this kind of image."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(own):
            return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def coloured(labels: np.ndarray) -> np.ndarray:
    """A colour for each number up to 4,095, as (H, W, 3). The lowest bits decide the most, so neighbours differ."""
    if labels.dtype.kind == "f" or not 0 <= labels.min() <= labels.max() < LABELS:
        raise ValueError("it is no map of labels, which are whole numbers from 0 to 4,095")
    bits = np.arange(LABELS)[:, None, None] >> np.arange(12).reshape(4, 3) & 1
    return (17 * np.array([8, 4, 2, 1]) @ bits).astype(np.uint8)[labels.astype(np.int64)]


# -------------------------------------------------------------------------------------------------------------- headers


class Header(NamedTuple):
    channels: int
    height: int
    width: int
    pages: int = 1  # of a TIFF
    extremes: np.ndarray | None = None  # of a deep image's values, if they were asked for


def probe(source: Source, name: str, measure: bool = False, hasty: bool = False) -> Header:
    """With `measure`, a deep image is decoded. If `hasty`, a large PNG may have its height and width swapped."""
    if not isinstance(source, np.ndarray):
        return files.retried(_probe_file, name, source, name, measure, hasty)
    extremes = extremes_of(source) if measure and source.dtype != np.uint8 else None
    return Header(3 if source.shape[2:] >= (3,) else 1, source.shape[0], source.shape[1], 1, extremes)


def _probe_file(source: Source, name: str, measure: bool, hasty: bool) -> Header:
    try:
        with _open(source) as image:
            gray, pages = _is_gray(image), _pages(image)
            extremes = extremes_of(_deep_values(source, image)) if measure and has_high_bit_depth(image) else None
            turn = _turn(image, image.width == image.height or (hasty and max(image.size) > 256))
            return Header(1 if gray else 3, *_upright_size(image, turn), pages, extremes)
    except Exception as error:  # Pillow raises many unrelated types on damaged files
        raise Unreadable(name, reason_for(error)) from None


def _turn(image: Image.Image, from_header: bool = False) -> Image.Transpose | None:
    """What makes it upright. A PNG may record that after its pixels, so unless `from_header`, it is decoded."""
    if image.format != "TIFF" and not (from_header and image.format == "PNG" and "exif" not in image.info):
        with contextlib.suppress(Exception):  # damaged EXIF leaves the pixels usable
            return _UPRIGHT.get(image.getexif().get(0x0112, 1))
    return None  # Pillow turns a TIFF by itself


def _upright_size(image: Image.Image, turn: Image.Transpose | None) -> tuple[int, int]:
    sideways = turn in (_T.TRANSPOSE, _T.ROTATE_270, _T.TRANSVERSE, _T.ROTATE_90)
    return (image.width, image.height) if sideways else (image.height, image.width)


def _is_gray(image: Image.Image) -> bool:
    palette = (image.getpalette() or []) if image.mode == "P" else None
    return image.mode in _GRAY if palette is None else palette[0::3] == palette[1::3] == palette[2::3]


def _pages(image: Any) -> int:
    """Of a TIFF, without its smaller previews. An animation is no image."""
    if image.format in _ANIMATED and getattr(image, "is_animated", False):
        raise ValueError("it is an animation. Save its frames as files of their own")
    if image.format != "TIFF" or not image.is_animated:
        return 1
    size, count = image.size, sum(not page.getexif().get(_SUBFILE, 0) & 1 for page in ImageSequence.Iterator(image))
    smaller = image.width < size[0] and image.height < size[1]  # the last level of a pyramid
    image.seek(0)
    return 1 if smaller else count


# ------------------------------------------------------------------------------------------------------- high bit depth


def has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or any(_raw_mode(tile)[:-1] == "RGB;16" for tile in getattr(image, "tile", ()))


def _raw_mode(tile: tuple[object, ...]) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def _deep_values(source: Source, image: Image.Image) -> np.ndarray:
    """(H, W) or (H, W, 3). Pillow keeps the high byte of 16-bit colour, so it is asked for the low one too."""
    if image.mode != "RGB":
        return np.asarray(image)
    low: Any
    with _open(source) as low:
        mode = "RGB;16" + _OTHER_BYTE[_raw_mode(low.tile[0])[-1]]
        low.tile = [t._replace(args=(mode, *t.args[1:]) if isinstance(t.args, tuple) else mode) for t in low.tile]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)


def extremes_of(array: np.ndarray) -> np.ndarray:
    """The least and the greatest value, and the same without the outermost thousandth, in the array's type."""
    if not np.isfinite(array).all():
        raise ValueError(NOT_FINITE)
    some = np.sort(array.flat[:: 1 + array.size // 16_411])
    outliers = math.ceil(len(some) / 1000) if len(some) > 2 else 0
    return np.array([array.min(), array.max(), some[outliers], some[-1 - outliers]], array.dtype)


def choose_range(seen: Sequence[float], kinds: Sequence[str], name: str, stretch: bool) -> Range | None:
    """From a set's `extremes`: a usual range that the values nearly fill, or with `stretch` their own.

    Images that are scored are not stretched, since the other side's would not be alike. None goes by each one's type.
    """
    low, high, usual_low, usual_high = seen
    if len(kinds) > 1:
        return None
    found = f"{name}: its deep images have values from {low:g} to {high:g}"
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


def _range_of_type(floats: bool, low: float, high: float) -> Range | None:
    """0 to 1 for floats and to 65,535 for integers, if the values are plainly on that scale."""
    white = 1 if floats else 65535
    return (0, white) if 0 <= low <= high <= white and (floats or high > 4095 or not high) else None


def to_bytes(array: np.ndarray, scale: Range | None) -> np.ndarray:
    low, high = extremes_of(array)[:2].tolist()
    if not (scale := scale or _range_of_type(array.dtype.kind == "f", low, high)):
        raise ValueError(f"it has values from {low:g} to {high:g}, unlike the others. Set --value_range")
    return ((array.astype(np.float64) - scale[0]) * (255 / (scale[1] - scale[0]))).round().clip(0, 255).astype(np.uint8)


def refuse_fill(array: np.ndarray, where: str) -> None:
    """A usual mark for missing data, far from all other values, would flatten them on any scale."""
    for value in (float(array.min()), float(array.max())):
        if (abs(value) >= 1e19 or int(abs(value)) in (999, 9999, 99999, 32767, 32768)) and (array != value).any():
            others = array[array != value]
            low, high = float(others.min()), float(others.max())
            if low < high and min(abs(value - low), abs(value - high)) > 10 * (high - low):
                raise UserError(f"{where} holds {value:g}, which looks like a fill value. Replace it, as by the mean.")
