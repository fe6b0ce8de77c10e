"""The codecs of images, of arrays in any unit, and of an autoencoder's latents."""

import math
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.backend import device_of
from common.interfaces import Codec


class Pixels(Codec):
    """The codec of images that the model sees as they are, in [-1, 1]."""

    bounded = True

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = self.image_shape = tuple(shape)

    def describe(self) -> dict[str, Any]:
        return {"kind": "pixels", "shape": list(self.shape)}


class Latents(Codec):
    """The codec of an autoencoder's latents. `outer` is the codec of what the autoencoder decodes to."""

    def __init__(self, model: Any, outer: Codec, fingerprint: str, carried: dict[str, Path]) -> None:
        self.model = model.eval().requires_grad_(False)  # an `Autoencoder`
        self.outer = outer
        self.kind = outer.kind
        self.image_shape = outer.shape
        self._fingerprint = fingerprint
        self._carried = carried
        self.shape = tuple(self.encode(torch.zeros(1, *outer.shape).to(device_of(model))).shape[1:])

    @torch.no_grad()
    def encode(self, x: Tensor) -> Tensor:
        return self.model.encode(x).float()

    def decode(self, x: Tensor) -> Tensor:
        return self.model.decode(x).float()

    def to_uint8(self, x: Tensor, context: Tensor) -> Tensor:
        return self.outer.to_uint8(self.decode(x), context)

    def describe(self) -> dict[str, Any]:
        shapes = {"shape": list(self.shape), "image_shape": list(self.image_shape)}
        return {"kind": "latents", **shapes, "autoencoder": self._fingerprint}

    def files(self) -> dict[str, Path]:
        return self._carried


# A loader worker that is spawned, and not forked, gets the codec without its autoencoder: it only reads files.
ForkingPickler.register(Latents, lambda codec: (object.__new__, (Latents,), vars(codec) | {"model": None}))


class Fields(Codec):
    """The codec of arrays in any unit. The model sees (C, H, W) with each channel standardised, and nothing clipped.

    `axes` names the axes of one of the user's samples, as in 'hwc'. Those that it lacks have length 1.
    """

    kind = "arrays"

    def __init__(self, shape: Sequence[int], axes: str, mean: Sequence[float], std: Sequence[float]) -> None:
        self.shape = self.image_shape = tuple(shape)
        self.axes = axes
        self.set_units(mean, std)

    def set_units(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean = np.reshape(mean, (-1, 1, 1))
        self.std = np.reshape(std, (-1, 1, 1))

    @staticmethod
    def arrange(samples: np.ndarray, axes: str) -> np.ndarray:
        """Returns a view of the user's samples as (N, C, H, W)."""
        lacking = "".join(axis for axis in "chw" if axis not in axes)
        return np.einsum(f"n{axes}{lacking}->nchw", samples.reshape(*samples.shape, *[1] * len(lacking)))

    def standardise(self, samples: np.ndarray) -> np.ndarray:
        return ((samples - self.mean) / np.where(self.std > 0, self.std, 1)).astype(np.float32)

    def to_user(self, x: Tensor) -> np.ndarray:
        """Returns samples as float32, in the user's units and order of axes. A constant channel comes back constant."""
        return np.einsum(f"nchw->n{self.axes}", x.cpu().double().numpy() * self.std + self.mean).astype(np.float32)

    def to_uint8(self, x: Tensor, context: Tensor) -> Tensor:
        """Shows the first 8 channels in gray, black at -3 std and white at 3: side by side, or if 1-D, as bands."""
        x = x[:, :8].float().cpu() / 3
        tiles = torch.cat(x.unbind(1), dim=2) if x.shape[2] > 1 else x[:, :, 0].repeat_interleave(8, dim=1)
        return super().to_uint8(tiles[:, None], context)

    def describe(self) -> dict[str, Any]:
        moments = {"mean": self.mean.flatten().tolist(), "std": self.std.flatten().tolist()}
        return {"kind": "fields", "shape": list(self.shape), "axes": self.axes, **moments}


def fields_of(codec: Codec) -> Any:
    """Returns the `Fields` that a codec's samples stand for, or None if they are not arrays."""
    if isinstance(codec, Latents):
        codec = codec.outer
    return codec if codec.kind == "arrays" else None


def outer_codec(codec: Codec) -> Codec:
    """Returns the codec of what this one decodes to."""
    return fields_of(codec) or Pixels(codec.image_shape)


def size_text(shape: Sequence[int]) -> str:
    noun = "channel" if shape[0] == 1 else "channels"
    return f"{shape[1]}x{shape[2]} with {shape[0]} {noun}"


def psnr(mean_squared_error: float) -> float:
    """Returns the peak signal-to-noise ratio in dB, from the mean squared error of images in [-1, 1]."""
    return 10 * math.log10(4 / max(mean_squared_error, 1e-12))
