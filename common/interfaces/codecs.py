"""Codecs for pictures: plain pixels, and an autoencoder's latents."""

import contextlib
import math
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import files
from common.backend import device_of, job
from common.errors import UserError, brief
from common.interfaces.models import Codec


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


class Fields(Codec):
    """Arrays in any unit. The model sees (C, H, W) with each channel standardised, and nothing is clipped.

    `axes` names the axes of one of the user's samples, as in 'hwc'. Those that it lacks have length 1.
    """

    def __init__(self, shape: Sequence[int], axes: str, mean: Sequence[float], std: Sequence[float]) -> None:
        self.shape = self.image_shape = tuple(shape)
        self.axes, self.mean, self.std = axes, np.reshape(mean, (-1, 1, 1)), np.reshape(std, (-1, 1, 1))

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


def fields_of(codec: Codec) -> Fields | None:
    """The arrays that a codec's samples stand for, or None if they are pictures."""
    codec = codec.outer if isinstance(codec, Latents) else codec
    return codec if isinstance(codec, Fields) else None


def outer_codec(codec: Codec) -> Codec:
    """The codec of what this one decodes to."""
    return fields_of(codec) or Pixels(codec.image_shape)


class Latents(Codec):
    """An autoencoder's latents. `model` has `encode` and `decode`, and gives them about unit scale."""

    def __init__(self, model: Any, image_shape: Sequence[int], fingerprint: str, carried: dict[str, Path]) -> None:
        self._model, self._fingerprint, self._carried = model.eval().requires_grad_(False), fingerprint, carried
        self.image_shape = tuple(image_shape)
        self.outer: Codec = Pixels(image_shape)  # of what the autoencoder was trained on
        self.trained_against: list[str] = []  # the feature networks in its loss
        self.shape = tuple(self.encode(torch.zeros(1, *image_shape).to(device_of(model))).shape[1:])

    @torch.no_grad()
    def encode(self, x: Tensor) -> Tensor:
        return self._model.encode(x).float()

    def decode(self, x: Tensor) -> Tensor:
        return self._model.decode(x).float()

    def draw(self, x: Tensor, context: Tensor) -> Tensor:
        return self.outer.draw(self.decode(x), context)

    def describe(self) -> dict[str, Any]:
        shapes = {"shape": list(self.shape), "image_shape": list(self.image_shape)}
        return {"kind": "latents", **shapes, "autoencoder": self._fingerprint}

    def files(self) -> dict[str, Path]:
        return self._carried


# A loader worker that is spawned, and not forked, gets the codec without its autoencoder: it only reads files.
ForkingPickler.register(Latents, lambda codec: (object.__new__, (Latents,), vars(codec) | {"_model": None}))


class _Standardised(nn.Module):
    """A diffusers autoencoder, with the shift and scale that its config asks for."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        config, self.vae = vae.config, vae
        shift = torch.tensor(config.get("latents_mean") or config.get("shift_factor") or 0.0)
        scale = config["scaling_factor"] / torch.tensor(config.get("latents_std") or 1.0)
        self.shift, self.scale = nn.Buffer(shift.reshape(-1, 1, 1)), nn.Buffer(scale.reshape(-1, 1, 1))

    def _precision(self, x: Tensor) -> contextlib.AbstractContextManager[Any]:
        """Many overflow in fp16, and their config says so. bf16 has the range of fp32."""
        overflows = self.vae.config.get("force_upcast") and getattr(job, "precision", "") == "fp16"
        return torch.autocast(x.device.type, enabled=False) if overflows else contextlib.nullcontext()

    def encode(self, x: Tensor) -> Tensor:
        with self._precision(x):
            output = self.vae.encode(x.float(), return_dict=False)[0]
        return ((output if isinstance(output, Tensor) else output.mode()).float() - self.shift) * self.scale

    def decode(self, x: Tensor) -> Tensor:
        with self._precision(x):
            return self.vae.decode(x.float() / self.scale + self.shift, return_dict=False)[0]


def diffusers_latents(folder: Path, image_shape: Sequence[int], device: torch.device | str = "cpu") -> Latents:
    import diffusers

    weights = folder / "diffusion_pytorch_model.safetensors"
    kind = files.read_json(folder / "config.json").get("_class_name")
    if kind not in ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC"):
        raise UserError(f"--vae {folder} holds a {kind}. AutoencoderKL, AutoencoderTiny and AutoencoderDC are read.")
    if not weights.exists():
        raise UserError(
            f"--vae {folder} has no {weights.name}. A .bin is a pickle, which can run code, and is never read. If you "
            f"trust it, convert it once, with its folder or Hub id as SOURCE, and then pass --vae vae:\n"
            f"  python -c \"import diffusers; diffusers.{kind}.from_pretrained('SOURCE').save_pretrained('vae')\""
        )
    try:
        vae = getattr(diffusers, kind).from_pretrained(folder, use_safetensors=True, low_cpu_mem_usage=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"--vae: {weights} is damaged ({brief(error)}).") from None
    factor = 2 ** (len(vae.config.get("encoder_block_out_channels") or vae.config["block_out_channels"]) - 1)
    channels, height, width = image_shape
    if channels != vae.config["in_channels"] or height % factor or width % factor:
        raise UserError(
            f"--vae {folder} takes images with {vae.config['in_channels']} channels and sides that are multiples of "
            f"{factor}, and the data is {size_text(image_shape)}. Set --resolution and --channels to match."
        )
    model = _Standardised(vae)
    fingerprint = files.digest(files.digest_contents([weights]), model.shift.tolist(), model.scale.tolist())
    carried = {f"autoencoder/{path.name}": path for path in (folder / "config.json", weights)}
    return Latents(model.to(device), image_shape, fingerprint, carried)


def psnr(mean_squared_error: float) -> float:
    """Of pictures in [-1, 1], in dB."""
    return 10 * math.log10(4 / max(mean_squared_error, 1e-12))
