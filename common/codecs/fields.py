"""The codec of arrays that are not pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.interfaces import Codec


class Fields(Codec):
    """Arrays in any unit. The model sees (C, H, W) with each channel standardised, and nothing is clipped.

    `axes` names the axes of one of the user's samples, as in 'hwc'. Those that it lacks have length 1.
    """

    kind = "arrays"

    def __init__(self, shape: Sequence[int], axes: str, mean: Sequence[float], std: Sequence[float]) -> None:
        self.shape = self.image_shape = tuple(shape)
        self.axes = axes
        self.set_units(mean, std)

    def set_units(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = np.reshape(mean, (-1, 1, 1)), np.reshape(std, (-1, 1, 1))

    @staticmethod
    def arrange(samples: np.ndarray, axes: str) -> np.ndarray:
        """A view of the user's samples as (N, C, H, W)."""
        lacking = "".join(axis for axis in "chw" if axis not in axes)
        return np.einsum(f"n{axes}{lacking}->nchw", samples.reshape(*samples.shape, *[1] * len(lacking)))

    def standardise(self, samples: np.ndarray) -> np.ndarray:
        return ((samples - self.mean) / np.where(self.std > 0, self.std, 1)).astype(np.float32)

    def to_user(self, x: Tensor) -> np.ndarray:
        """float32, in the user's units and order of axes. A constant channel comes back constant."""
        return np.einsum(f"nchw->n{self.axes}", x.cpu().double().numpy() * self.std + self.mean).astype(np.float32)

    def encode(self, x: Tensor) -> Tensor:
        return x

    def decode(self, x: Tensor) -> Tensor:
        return x

    def draw(self, x: Tensor, context: Tensor) -> Tensor:
        """The first 8 channels in gray, black to white over 3 deviations each way: side by side, or rows as bands."""
        x = x[:, :8].float().cpu() / 3
        tiles = torch.cat(x.unbind(1), dim=2) if x.shape[2] > 1 else x[:, :, 0].repeat_interleave(8, dim=1)
        return super().draw(tiles[:, None], context)

    def describe(self) -> dict[str, Any]:
        moments = {"mean": self.mean.flatten().tolist(), "std": self.std.flatten().tolist()}
        return {"kind": "fields", "shape": list(self.shape), "axes": self.axes, **moments}
