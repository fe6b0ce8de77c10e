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

Size = tuple[int, int]  # height and width
Source = str | bytes | np.ndarray  # a path, a file's contents, or pixels as (H, W) or (H, W, C)
Range = tuple[float, float]  # the values that are black and white

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif")
PIXEL_LIMIT = 150_000_000
LABELS = 4096  # the most that a map of labels can have
NOT_FINITE = "it holds NaN or infinity"
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")  # never those that run another program
_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")
_SUBFILE = 254  # a TIFF's tag, whose first bit marks a preview
_ORIENTATION = 0x0112  # EXIF's tag, whose values are the keys of `_UPRIGHT`
_GRAY = ("1", "L", "LA", "La", "I", "I;16", "I;16L", "I;16B", "I;16N", "F")
_T = Image.Transpose
_UPRIGHT = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE, 6: _T.ROTATE_270,
            7: _T.TRANSVERSE, 8: _T.ROTATE_90}  # fmt: skip
_USUAL_RANGES: list[Range] = [(0, 1), (-1, 1), *((0, 2**bits - 1) for bits in range(8, 17, 2)), (-32768, 32767)]
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B"}  # by the last letter of Pillow's raw mode

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # PIXEL_LIMIT replaces it
warnings.filterwarnings("ignore", message=".*EXIF.*", module="PIL")


@dataclass
class Decoder:
    """Turns any image into uint8 pixels of one `shape`.

    Its methods take `chance`, five uniform numbers for the augmentation: one for the flip, two for the crop's position,
    and one each for its area and aspect. Without them, the crop is central and nothing is flipped.
    """

    shape: tuple[int, int, int]
    crop: str = "center"
    flip: bool = False
    quick: bool = False  # let a large JPEG decode at a reduced size; never for evaluation
    value_range: Range | None = None
    only_gray: bool = False  # the set was taken for gray, so an image in colour is not made gray unasked
    kind: str = "picture"  # as --condition_kind has it: an ordinary image, or a map of 'labels' or 'colours'

    def __call__(
        self, source: Source, name: str, chance: np.ndarray | None = None, frame: Size | None = None
    ) -> np.ndarray:
        """Decode to uint8 (C, H, W): upright, over white, cropped and resized with an antialiased bicubic filter.

        With a `frame`, the crop covers the same part of this image as it would of one of that height and width.
        """
        if isinstance(source, str):
            return files.retried(_decode, name, self, source, name, chance, frame)
        return _decode(self, source, name, chance, frame)

    def describe(self) -> list[object]:
        """List the settings that decide its output, for the keys of caches."""
        return [self.shape, self.quick, self.value_range]

    def mirror(self, pixels: np.ndarray, chance: np.ndarray | None) -> np.ndarray:
        return pixels[..., ::-1] if self.flip and chance is not None and chance[0] < 0.5 else pixels

    def box(self, height: int, width: int, chance: np.ndarray | None) -> tuple[float, ...]:
        """Return the crop as (left, top, right, bottom) in the upright image."""
        _, out_height, out_width = self.shape
        if self.crop == "resized" and chance is not None:
            area = height * width * (0.2 + 0.8 * float(chance[3]))
            aspect = out_width / out_height * (4 / 3) ** (2 * float(chance[4]) - 1)
            crop_width = min(width, math.sqrt(area * aspect))
            crop_height = min(height, math.sqrt(area / aspect))
            left = float(chance[1]) * (width - crop_width)
            top = float(chance[2]) * (height - crop_height)
            return left, top, left + crop_width, top + crop_height
        # Scale until the image just covers the output, and take whole pixels of that.
        rows = max(out_height, height * out_width // width)
        columns = max(out_width, width * out_height // height)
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


def _decode(decoder: Decoder, source: Source, name: str, chance: np.ndarray | None, frame: Size | None) -> np.ndarray:
    channels, height, width = decoder.shape
    try:
        if isinstance(source, np.ndarray) and source.dtype != np.uint8:
            source = to_uint8(source, decoder.value_range)
        with _open(source) as opened:
            is_map = decoder.kind != "picture"  # its values are neither converted by a profile nor blended
            image = opened
            profile = None if is_map else opened.info.get("icc_profile")
            if _pages(opened) > 1:
                raise ValueError("it is a stack of pages. Save each as a file of its own")
            if decoder.only_gray and not _is_gray(opened):
                raise ValueError("it is in colour, and the others are gray. Set --channels")
            if decoder.kind == "labels":
                labels, _ = stored_values(source, name)
                if labels.ndim > 2:
                    raise ValueError("it is in colour, and a map of labels has one number for each pixel")
                image = Image.fromarray(coloured(labels))
            elif has_high_bit_depth(opened):
                image = Image.fromarray(to_uint8(_high_depth_values(source, opened), decoder.value_range))

            turn = _orientation(opened)
            full_height, full_width = _upright_size(image, turn)
            box = decoder.box(*(frame or (full_height, full_width)), chance)
            if frame:
                box = tuple(np.multiply(box, [full_width / frame[1], full_height / frame[0]] * 2).tolist())
            shrink = min((box[2] - box[0]) / width, (box[3] - box[1]) / height)
            if decoder.quick and shrink >= 2:
                stored_width = image.width
                draft = image.draft(None, (math.ceil(image.width / shrink), math.ceil(image.height / shrink)))
                if draft:
                    box = tuple(edge * draft[1][2] / stored_width for edge in box)

            upright = _flatten(image, "L" if channels == 1 else "RGB", profile)
            if turn is not None:
                upright = upright.transpose(turn)
            edges = (box[0], box[1], min(box[2], upright.width), min(box[3], upright.height))
            resampling = Image.Resampling.NEAREST if is_map else Image.Resampling.BICUBIC
            pixels = np.asarray(upright.resize((width, height), resampling, edges))
    except Exception as error:
        raise Unreadable(name, reason_for(error)) from None
    return decoder.mirror(pixels.reshape(height, width, channels).transpose(2, 0, 1), chance)


def stored_values(source: Source, name: str) -> tuple[np.ndarray, bool]:
    """Return an image's values, as (H, W) if they are gray, and whether it has a palette. Transparency is white."""
    try:
        with _open(source) as image:
            if has_high_bit_depth(image):
                return _high_depth_values(source, image), False
            values = np.asarray(_flatten(image, "RGB", None))
            if (values == values[..., :1]).all():
                values = values[..., 0]
            return values, image.mode == "P"
    except Exception as error:
        raise Unreadable(name, reason_for(error)) from None


def _open(source: Source) -> Image.Image:
    """Open an image without decoding it yet."""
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


def _flatten(image: Image.Image, mode: str, profile: bytes | None) -> Image.Image:
    """Convert an image to 8 bits of sRGB or gray, with any transparency put over white."""
    if image.has_transparency_data:
        gray = image.mode in _GRAY
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if gray else "RGB")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    return image if image.mode == mode else image.convert("RGB").convert(mode)


@functools.lru_cache(maxsize=64)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform to sRGB. It is None if the profile is sRGB, is damaged, or is not for this `mode`."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(embedded):
            return ImageCms.buildTransform(embedded, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def coloured(labels: np.ndarray) -> np.ndarray:
    """Colour a map of labels up to 4,095, as (H, W, 3). The lowest bits decide the most, so close numbers differ."""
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
    extremes: np.ndarray | None = None  # `extremes_of` an image of high bit depth, if they were asked for


def probe(source: Source, name: str, measure: bool = False, hasty: bool = False) -> Header:
    """Read an image's header.

    With `measure`, an image of high bit depth is decoded for its extremes. With `hasty`, a large PNG is not decoded for
    its orientation, so its height and width may be swapped.
    """
    if not isinstance(source, np.ndarray):
        return files.retried(_probe_file, name, source, name, measure, hasty)
    extremes = extremes_of(source) if measure and source.dtype != np.uint8 else None
    channels = 3 if source.shape[2:] >= (3,) else 1
    return Header(channels, source.shape[0], source.shape[1], extremes=extremes)


def _probe_file(source: Source, name: str, measure: bool, hasty: bool) -> Header:
    try:
        with _open(source) as image:
            channels = 1 if _is_gray(image) else 3
            pages = _pages(image)
            extremes = None
            if measure and has_high_bit_depth(image):
                extremes = extremes_of(_high_depth_values(source, image))
            turn = _orientation(image, from_header=image.width == image.height or (hasty and max(image.size) > 256))
            return Header(channels, *_upright_size(image, turn), pages, extremes)
    except Exception as error:  # Pillow raises many unrelated types on damaged files
        raise Unreadable(name, reason_for(error)) from None


def _orientation(image: Image.Image, from_header: bool = False) -> Image.Transpose | None:
    """Return the turn that makes an image upright, if it needs one."""
    if image.format == "TIFF":  # Pillow turns it by itself
        return None
    if from_header and image.format == "PNG" and "exif" not in image.info:
        return None  # a PNG may have its EXIF after its pixels, so `getexif` would decode it
    with contextlib.suppress(Exception):  # damaged EXIF leaves the pixels usable
        return _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    return None


def _upright_size(image: Image.Image, turn: Image.Transpose | None) -> tuple[int, int]:
    sideways = turn in (_T.TRANSPOSE, _T.ROTATE_270, _T.TRANSVERSE, _T.ROTATE_90)
    return (image.width, image.height) if sideways else (image.height, image.width)


def _is_gray(image: Image.Image) -> bool:
    if image.mode != "P":
        return image.mode in _GRAY
    palette = image.getpalette() or []
    return palette[0::3] == palette[1::3] == palette[2::3]


def _pages(image: Any) -> int:
    """Count a TIFF's pages, without its smaller previews. Any other image has one, and an animation is refused."""
    if image.format in _ANIMATED and getattr(image, "is_animated", False):
        raise ValueError("it is an animation. Save its frames as files of their own")
    if image.format != "TIFF" or not image.is_animated:
        return 1
    first_width, first_height = image.size
    count = sum(not page.getexif().get(_SUBFILE, 0) & 1 for page in ImageSequence.Iterator(image))
    is_pyramid = image.width < first_width and image.height < first_height  # the image is now at its last page
    image.seek(0)
    return 1 if is_pyramid else count


# ------------------------------------------------------------------------------------------------------- high bit depth


def has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or any(_raw_mode(tile)[:-1] == "RGB;16" for tile in getattr(image, "tile", ()))


def _raw_mode(tile: tuple[object, ...]) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def _high_depth_values(source: Source, image: Image.Image) -> np.ndarray:
    """Return an image's full values, as (H, W) or (H, W, 3).

    Pillow keeps only the high byte of 16-bit colour, so the image is read again in the other byte order, for the low
    one.
    """
    if image.mode != "RGB":
        return np.asarray(image)
    low: Any
    with _open(source) as low:
        mode = "RGB;16" + _OTHER_BYTE_ORDER[_raw_mode(low.tile[0])[-1]]
        low.tile = [t._replace(args=(mode, *t.args[1:]) if isinstance(t.args, tuple) else mode) for t in low.tile]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)


def extremes_of(array: np.ndarray) -> np.ndarray:
    """Return the least and the greatest value, and the same without the outermost thousandth, in the array's type."""
    if not np.isfinite(array).all():
        raise ValueError(NOT_FINITE)
    subset = np.sort(array.flat[:: 1 + array.size // 16_411])
    outliers = math.ceil(len(subset) / 1000) if len(subset) > 2 else 0
    return np.array([array.min(), array.max(), subset[outliers], subset[-1 - outliers]], array.dtype)


def choose_range(extremes: Sequence[float], kinds: Sequence[str], name: str, stretch: bool) -> Range | None:
    """Choose a set's black and white: a usual range that its values nearly fill, or with `stretch` their own range.

    Images that are scored are not stretched, since the other side's would not be stretched alike. A set of both
    integers and floats gives None, and each of its images is then scaled by its type.
    """
    low, high, usual_low, usual_high = extremes
    if len(kinds) > 1:
        return None
    finding = f"{name}: its images of high bit depth have values from {low:g} to {high:g}"
    remedy = "Say what is black and white with --value_range LOW HIGH."
    if 0 < 8 * (usual_high - usual_low) < high - low:
        raise UserError(f"{finding}, but nearly all lie from {usual_low:g} to {usual_high:g}. {remedy}")
    scale: Range | None
    for black, white in _USUAL_RANGES:
        if black <= low and high <= white and high - low >= 0.8 * (white - black):
            scale = black, white
            break
    else:
        scale = (low, high) if stretch and low < high else _range_of_type("floats" in kinds, low, high)
    if not scale:
        raise UserError(f"{finding}, which is no usual scale. {remedy}")
    notice(f"{finding}. In all of them, {scale[0]:g} is black and {scale[1]:g} white.")
    return float(scale[0]), float(scale[1])


def _range_of_type(floats: bool, low: float, high: float) -> Range | None:
    """Return 0 to 1 for floats and 0 to 65,535 for integers, if the values are plainly on that scale."""
    white = 1 if floats else 65535
    return (0, white) if 0 <= low <= high <= white and (floats or high > 4095 or not high) else None


def to_uint8(array: np.ndarray, scale: Range | None) -> np.ndarray:
    low, high = extremes_of(array)[:2].tolist()
    scale = scale or _range_of_type(array.dtype.kind == "f", low, high)
    if not scale:
        raise ValueError(f"it has values from {low:g} to {high:g}, unlike the others. Set --value_range")
    black, white = scale
    return ((array.astype(np.float64) - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)


def refuse_fill(array: np.ndarray, where: str) -> None:
    """Refuse a usual mark for missing data that is far from all other values, since it would flatten them."""
    for value in (float(array.min()), float(array.max())):
        if (abs(value) >= 1e19 or int(abs(value)) in (999, 9999, 99999, 32767, 32768)) and (array != value).any():
            others = array[array != value]
            low, high = float(others.min()), float(others.max())
            if low < high and min(abs(value - low), abs(value - high)) > 10 * (high - low):
                raise UserError(f"{where} holds {value:g}, which looks like a fill value. Replace it, as by the mean.")
