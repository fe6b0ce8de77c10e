"""Telling a map of labels from a picture, among conditioning images."""

from collections.abc import Sequence

import numpy as np

from common.data import decoding
from common.errors import UserError
from common.interfaces import Unreadable

_BLACK_AND_WHITE = ({0, 255}, {0, 65535})  # a mask or a drawing, whose edges may blend


def condition_kind(paths: Sequence[str], folder: object) -> str:
    """The --condition_kind of a set that these images stand for."""
    try:
        images, have_palettes = zip(*(decoding.pillow.stored_values(path, path) for path in paths), strict=True)
    except Unreadable as error:
        raise UserError("--condition_data: {} is unreadable ({}).".format(*error.args)) from None
    values = [np.unique(image if image.ndim == 2 else image @ [1 << 16, 1 << 8, 1]) for image in images]
    every = set(np.concatenate(values).tolist())
    if len(every) > 1 and every not in _BLACK_AND_WHITE and _have_few_flat_areas(images, values):
        are_numbers = all(image.ndim == 2 and image.dtype.kind != "f" for image in images)
        if are_numbers and min(every) >= 0 and max(every) < decoding.depth.LABELS:
            return "labels"
        if all(have_palettes):
            return "colours"

    shades = np.concatenate([np.unique(image) for image in images])
    if len(every) > 2:
        shades = shades[shades < 255]  # which often stands for no label
    if shades.dtype == np.uint8 and len(shades) and np.ptp(shades) < 40:
        raise UserError(
            f"The images in --condition_data {folder} have nearly one shade, from {shades.min()} to {shades.max()}. "
            "If they are maps of class numbers, add --condition_kind labels. White strokes need a black ground, not "
            "a clear one. To use them as they are, add --condition_kind picture."
        )
    return "picture"


def _have_few_flat_areas(images: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> bool:
    few = [len(own) <= np.clip(image.size / 16, 4, 64) for image, own in zip(images, values, strict=True)]
    flat = [(image[:, 1:] == image[:, :-1]).mean() if image.shape[1] > 1 else 0 for image in images]
    return bool(np.mean(few) >= 0.9 and np.mean(flat) > 0.4)
