"""The one image decoder, for training and evaluation."""

import contextlib
import functools
import io
import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

from common import files
from common.data import depth
from common.errors import brief
from common.interfaces import Unreadable

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif")
PIXEL_LIMIT = 150_000_000
Size = tuple[int, int]
Source = str | bytes | np.ndarray  # a path, a file's contents, or pixels as (H, W) or (H, W, C)

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")  # never those that run another program
_PAGED = ("TIFF", "GIF", "WEBP", "PNG", "AVIF")
_GRAY = ("1", "L", "LA", "La", "I", "I;16", "I;16L", "I;16B", "I;16N", "F")
_T = Image.Transpose
_UPRIGHT = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE, 6: _T.ROTATE_270,
            7: _T.TRANSVERSE, 8: _T.ROTATE_90}  # fmt: skip
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # PIXEL_LIMIT replaces it
warnings.filterwarnings("ignore", message=".*EXIF.*", module="PIL")


class Header(NamedTuple):
    channels: int
    height: int
    width: int
    pages: int = 1  # or frames, of which only the first is read
    extremes: np.ndarray | None = None  # of a deep picture's values, if they were asked for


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


def _turn(image: Image.Image, from_header: bool = False) -> Image.Transpose | None:
    """What makes it upright. A PNG may record that after its pixels, so unless `from_header`, it is decoded."""
    if image.format != "TIFF" and not (from_header and image.format == "PNG" and "exif" not in image.info):
        with contextlib.suppress(Exception):  # damaged EXIF leaves the pixels usable
            return _UPRIGHT.get(image.getexif().get(0x0112, 1))
    return None  # Pillow turns a TIFF by itself


def _deep_values(source: Source, image: Image.Image) -> np.ndarray:
    return depth.values(image, lambda: _open(source))


def _upright_size(image: Image.Image, turn: Image.Transpose | None) -> tuple[int, int]:
    sideways = turn in (_T.TRANSPOSE, _T.ROTATE_270, _T.TRANSVERSE, _T.ROTATE_90)
    return (image.width, image.height) if sideways else (image.height, image.width)


def probe(source: Source, name: str, measure: bool = False, hasty: bool = False) -> Header:
    """With `measure`, a deep picture is decoded. If `hasty`, a large PNG may have its height and width swapped."""
    return files.retried(_probe, name, source, name, measure, hasty)


def _probe(source: Source, name: str, measure: bool, hasty: bool) -> Header:
    try:
        if isinstance(source, np.ndarray):
            extremes = depth.extremes(source) if measure and source.dtype != np.uint8 else None
            return Header(3 if source.shape[2:] >= (3,) else 1, source.shape[0], source.shape[1], 1, extremes)
        with _open(source) as image:
            gray, pages = image.mode in _GRAY, getattr(image, "n_frames", 1) if image.format in _PAGED else 1
            if image.mode == "P":
                palette = image.getpalette() or []
                gray = palette[0::3] == palette[1::3] == palette[2::3]
            extremes = depth.extremes(_deep_values(source, image)) if measure and depth.is_deep(image) else None
            turn = _turn(image, image.width == image.height or (hasty and max(image.size) > 256))
            return Header(1 if gray else 3, *_upright_size(image, turn), pages, extremes)
    except Exception as error:  # Pillow raises many unrelated types on damaged files
        raise Unreadable(name, brief(error)) from None


@functools.lru_cache(maxsize=64)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the colours are sRGB already, or the profile is damaged or is not for this kind of picture."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(own):
            return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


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


@dataclass
class Decoder:
    shape: tuple[int, int, int]
    crop: str = "center"
    flip: bool = False
    quick: bool = False  # let a large JPEG decode at a reduced size; never for evaluation
    value_range: depth.Range | None = None
    rules: int = 2  # 1 ignores colour profiles, the low byte of colour, and what a PNG records after its pixels

    def __call__(
        self, source: Source, name: str, chance: np.ndarray | None = None, frame: Size | None = None
    ) -> np.ndarray:
        """uint8 (C, H, W): upright, over white, cropped and resized with an antialiased bicubic filter.

        With a `frame`, the crop covers the same part of this picture as it would of one of that height and width.
        """
        if isinstance(source, str):
            return files.retried(self._decode, name, source, name, chance, frame)
        return self._decode(source, name, chance, frame)

    def _decode(self, source: Source, name: str, chance: np.ndarray | None, frame: Size | None) -> np.ndarray:
        channels, height, width = self.shape
        try:
            if isinstance(source, np.ndarray) and source.dtype != np.uint8:
                source = depth.to_bytes(source, self.value_range, self.rules)
            with _open(source) as opened:
                image, profile = opened, opened.info.get("icc_profile") if self.rules > 1 else None
                if depth.is_deep(opened) and (self.rules > 1 or opened.mode != "RGB"):
                    image = Image.fromarray(depth.to_bytes(_deep_values(source, opened), self.value_range, self.rules))
                turn = _turn(opened, from_header=self.rules == 1)
                full_height, full_width = _upright_size(image, turn)
                box = self._box(*(frame or (full_height, full_width)), chance)
                if frame:
                    box = tuple(np.multiply(box, [full_width / frame[1], full_height / frame[0]] * 2).tolist())
                shrink = min((box[2] - box[0]) / width, (box[3] - box[1]) / height)
                if self.quick and shrink >= 2:
                    before = image.width
                    if drafted := image.draft(
                        None, (math.ceil(image.width / shrink), math.ceil(image.height / shrink))
                    ):
                        box = tuple(edge * drafted[1][2] / before for edge in box)
                plain = _plain(image, "L" if channels == 1 else "RGB", profile)
                plain = plain if turn is None else plain.transpose(turn)
                edges = (box[0], box[1], min(box[2], plain.width), min(box[3], plain.height))
                pixels = np.asarray(plain.resize((width, height), Image.Resampling.BICUBIC, edges))
        except Exception as error:
            raise Unreadable(name, brief(error)) from None
        return self.mirror(pixels.reshape(height, width, channels).transpose(2, 0, 1), chance)

    def describe(self) -> list[object]:
        """What decides its output, for the keys of caches."""
        return [self.shape, self.quick, *([self.value_range, self.rules] if self.value_range or self.rules > 1 else [])]

    def mirror(self, pixels: np.ndarray, chance: np.ndarray | None) -> np.ndarray:
        return pixels[..., ::-1] if self.flip and chance is not None and chance[0] < 0.5 else pixels

    def _box(self, height: int, width: int, chance: np.ndarray | None) -> tuple[float, ...]:
        """(left, top, right, bottom) in the upright image."""
        _, out_height, out_width = self.shape
        if self.crop == "resized" and chance is not None:
            area = height * width * (0.2 + 0.8 * float(chance[3]))
            aspect = out_width / out_height * (4 / 3) ** (2 * float(chance[4]) - 1)
            w, h = min(width, math.sqrt(area * aspect)), min(height, math.sqrt(area / aspect))
            left, top = float(chance[1]) * (width - w), float(chance[2]) * (height - h)
            return left, top, left + w, top + h
        # Scale until the picture just covers the output, and take whole pixels of that.
        rows, columns = max(out_height, height * out_width // width), max(out_width, width * out_height // height)
        left, top = round((columns - out_width) / 2), round((rows - out_height) / 2)
        if self.crop == "random" and chance is not None:
            left, top = (
                int(float(chance[1]) * (columns - out_width + 1)),
                int(float(chance[2]) * (rows - out_height + 1)),
            )
        return (
            left * width / columns,
            top * height / rows,
            (left + out_width) * width / columns,
            (top + out_height) * height / rows,
        )
