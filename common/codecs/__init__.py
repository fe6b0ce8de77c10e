"""The codecs of pictures and of an autoencoder's latents."""

import math
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.backend import device_of
from common.interfaces import Codec


def size_text(shape: Sequence[int]) -> str:
    return f"{shape[1]}x{shape[2]} with {shape[0]} channel{'s' * (shape[0] != 1)}"


class Pixels(Codec):
    bounded = True

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = self.image_shape = tuple(shape)

    def encode(self, x: Tensor) -> Tensor:
        return x

    def decode(self, x: Tensor) -> Tensor:
        return x

    def describe(self) -> dict[str, Any]:
        return {"kind": "pixels", "shape": list(self.shape)}


def fields_of(codec: Codec) -> Any:
    """The `Fields` that a codec's samples stand for, or None if they are not arrays."""
    codec = codec.outer if isinstance(codec, Latents) else codec
    return codec if getattr(codec, "kind", "") == "arrays" else None


def outer_codec(codec: Codec) -> Codec:
    """The codec of what this one decodes to."""
    return fields_of(codec) or Pixels(codec.image_shape)


class Latents(Codec):
    """An autoencoder's latents. `model` has `encode` and `decode`, and gives them about unit scale."""

    def __init__(self, model: Any, outer: Codec, fingerprint: str, carried: dict[str, Path]) -> None:
        self.model, self._fingerprint, self._carried = model.eval().requires_grad_(False), fingerprint, carried
        self.outer, self.kind, self.image_shape = outer, outer.kind, outer.shape  # `outer` is of what it decodes to
        self.trained_against: list[str] = []  # the feature networks in its loss
        self.shape = tuple(self.encode(torch.zeros(1, *outer.shape).to(device_of(model))).shape[1:])

    @torch.no_grad()
    def encode(self, x: Tensor) -> Tensor:
        return self.model.encode(x).float()

    def decode(self, x: Tensor) -> Tensor:
        return self.model.decode(x).float()

    def draw(self, x: Tensor, context: Tensor) -> Tensor:
        return self.outer.draw(self.decode(x), context)

    def describe(self) -> dict[str, Any]:
        shapes = {"shape": list(self.shape), "image_shape": list(self.image_shape)}
        return {"kind": "latents", **shapes, "autoencoder": self._fingerprint}

    def files(self) -> dict[str, Path]:
        return self._carried


# A loader worker that is spawned, and not forked, gets the codec without its autoencoder: it only reads files.
ForkingPickler.register(Latents, lambda codec: (object.__new__, (Latents,), vars(codec) | {"model": None}))


def psnr(mean_squared_error: float) -> float:
    """Of pictures in [-1, 1], in dB."""
    return 10 * math.log10(4 / max(mean_squared_error, 1e-12))
