"""The one image decoder, for training and evaluation."""

import contextlib
import io
import math
import warnings
from dataclasses import dataclass

import numpy as np
from PIL import Image

from common import files
from common.errors import brief
from common.interfaces import Unreadable

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif")
PIXEL_LIMIT = 150_000_000
Size = tuple[int, int]
Source = str | bytes | np.ndarray  # a path, a file's contents, or uint8 pixels as (H, W) or (H, W, C)

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")  # never those that run another program
_GRAY = ("1", "L", "LA", "La", "I", "I;16", "I;16L", "I;16B", "I;16N", "F")
_T = Image.Transpose
_UPRIGHT = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE, 6: _T.ROTATE_270,
            7: _T.TRANSVERSE, 8: _T.ROTATE_90}  # fmt: skip
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # PIXEL_LIMIT replaces it
warnings.filterwarnings("ignore", message=".*EXIF.*", module="PIL")


def _open(source: Source) -> tuple[Image.Image, Image.Transpose | None]:
    """The image, not yet decoded, and the turn that makes it upright."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source), None
    try:
        image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)
        if image.width * image.height > PIXEL_LIMIT:
            image.close()
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise ValueError(f"larger than the limit of {PIXEL_LIMIT:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError("not an image") from None
    if image.format != "TIFF" and ("exif" in image.info or image.format != "PNG"):  # Pillow turns a TIFF by itself
        with contextlib.suppress(Exception):  # damaged EXIF leaves the pixels usable
            return image, _UPRIGHT.get(image.getexif().get(0x0112, 1))
    return image, None


def _upright_size(image: Image.Image, turn: Image.Transpose | None) -> tuple[int, int]:
    sideways = turn in (_T.TRANSPOSE, _T.ROTATE_270, _T.TRANSVERSE, _T.ROTATE_90)
    return (image.width, image.height) if sideways else (image.height, image.width)


def probe(source: Source, name: str) -> tuple[int, int, int]:
    """(channels, height, width), from the header."""
    return files.retried(_probe, name, source, name)


def _probe(source: Source, name: str) -> tuple[int, int, int]:
    try:
        image, turn = _open(source)
        with image:
            gray = image.mode in _GRAY
            if image.mode == "P":
                palette = image.getpalette() or []
                gray = palette[0::3] == palette[1::3] == palette[2::3]
            return 1 if gray else 3, *_upright_size(image, turn)
    except Exception as error:  # Pillow raises many unrelated types on damaged files
        raise Unreadable(name, brief(error)) from None


def _eight_bits(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        image = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert("RGB").convert(mode)


@dataclass
class Decoder:
    shape: tuple[int, int, int]
    crop: str = "center"
    flip: bool = False
    quick: bool = False  # let a large JPEG decode at a reduced size; never for evaluation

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
            image, turn = _open(source)
            with image:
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
                plain = _eight_bits(image, "L" if channels == 1 else "RGB")
                plain = plain if turn is None else plain.transpose(turn)
                edges = (box[0], box[1], min(box[2], plain.width), min(box[3], plain.height))
                pixels = np.asarray(plain.resize((width, height), Image.Resampling.BICUBIC, edges))
        except Exception as error:
            raise Unreadable(name, brief(error)) from None
        return self.mirror(pixels.reshape(height, width, channels).transpose(2, 0, 1), chance)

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
