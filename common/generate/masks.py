"""--mask: which of a picture's pixels are repainted, however the mask was drawn."""

import os

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from common.data.decoding.decoder import Decoder, probe
from common.errors import UserError
from common.interfaces import Data, Unreadable


def _marked(image: Image.Image, name: str) -> np.ndarray:
    """(H, W) truths: what is transparent, or else what is not black."""
    colours = np.asarray(image)[..., None] if image.mode[0] in "IF" else np.asarray(image.convert("RGB"))
    value, alpha = colours.max(axis=2), np.asarray(image.convert("RGBA"))[..., 3]
    remedy = "Save it as white on black, without transparency."
    if (alpha < 128).any():
        if 0 < len(tones := np.unique(value[alpha > 0] // 32)) <= 2 and tones.max() > 2:
            raise UserError(f"--mask {name} has both light marks and transparency, and either could be meant. {remedy}")
        return alpha < 128
    top = value.max()
    marked = value > (0 if image.mode == "P" and len(np.unique(value)) <= 8 or top < 32 else top / 2)  # as in 0, 1, 2
    coloured, between = (colours.min(axis=2) < value - top / 4).any(), ((value > top / 5) & ~marked).mean()
    if coloured and (marked.all() or between > 0.1):
        raise UserError(f"--mask {name} has coloured marks on a ground that is not black. {remedy}")
    return marked


def read_mask(name: str, originals: Data, shape: tuple[int, ...]) -> Tensor:
    """(1, H, W), cropped as the originals are. A pixel is free if any of it is marked, so no thin stroke is lost."""
    try:
        probe(path := os.path.expanduser(name), name)
        sizes = {probe(*originals.picture(index))[1:3] for index in originals.records() if originals.holds_pictures}
        with Image.open(path) as image:
            marked = torch.from_numpy(_marked(ImageOps.exif_transpose(image), name))
    except (Unreadable, OSError) as error:
        raise UserError(f"--mask {name}, or a picture that it is for, cannot be read ({error.args[-1]}).") from None
    height, width = marked.shape
    if misfit := [f"{rows}x{columns}" for rows, columns in sizes if abs(rows * width / columns / height - 1) > 0.02]:
        raise UserError(f"--mask {name} is {height}x{width}, and --init_image {misfit[0]}. Give them one shape.")
    left, top, right, bottom = map(round, Decoder((1, shape[1], shape[2])).box(height, width, None))
    if not (free := F.adaptive_max_pool2d(marked[None, top:bottom, left:right].float(), shape[1:]) > 0).any():
        raise UserError(f"--mask {name} has no white within its centre crop, and white marks what is repainted.")
    return free
