"""The one image decoder, for training and evaluation."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from common import files
from common.data import decoding

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif")
Size = tuple[int, int]
Source = str | bytes | np.ndarray  # a path, a file's contents, or pixels as (H, W) or (H, W, C)


class Header(NamedTuple):
    channels: int
    height: int
    width: int
    pages: int = 1  # of a TIFF
    extremes: np.ndarray | None = None  # of a deep picture's values, if they were asked for


def probe(source: Source, name: str, measure: bool = False, hasty: bool = False) -> Header:
    """With `measure`, a deep picture is decoded. If `hasty`, a large PNG may have its height and width swapped."""
    if not isinstance(source, np.ndarray):
        return Header(*files.retried(decoding.pillow.probe, name, source, name, measure, hasty))
    extremes = decoding.depth.extremes(source) if measure and source.dtype != np.uint8 else None
    return Header(3 if source.shape[2:] >= (3,) else 1, source.shape[0], source.shape[1], 1, extremes)


@dataclass
class Decoder:
    shape: tuple[int, int, int]
    crop: str = "center"
    flip: bool = False
    quick: bool = False  # let a large JPEG decode at a reduced size; never for evaluation
    value_range: tuple[float, float] | None = None
    only_gray: bool = False  # the set was taken for gray, so a picture in colour is not made gray unasked
    kind: str = "picture"  # or a map of 'labels' or 'colours', as --condition_kind has them

    def __call__(
        self, source: Source, name: str, chance: np.ndarray | None = None, frame: Size | None = None
    ) -> np.ndarray:
        """uint8 (C, H, W): upright, over white, cropped and resized with an antialiased bicubic filter.

        With a `frame`, the crop covers the same part of this picture as it would of one of that height and width.
        """
        if isinstance(source, str):
            return files.retried(decoding.pillow.decode, name, self, source, name, chance, frame)
        return decoding.pillow.decode(self, source, name, chance, frame)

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
