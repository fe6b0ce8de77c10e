"""Codecs for pictures: plain pixels, an autoencoder's latents, and k-space."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import files
from common.errors import UserError, brief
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


class KSpace(Codec):
    """The centred orthonormal 2-D Fourier transform, as real and imaginary channels. Magnitudes of 0 to 1 are
    black to white.

    A picture's mean would make the centre of k-space sqrt(H * W) times larger than a pixel, so pictures are shifted
    to [-1, 1] first, which changes only that one entry. The transform keeps white noise white, so diffusion here
    is diffusion on the complex image.
    """

    def __init__(self, size: Sequence[int]) -> None:
        self.shape, self.image_shape = (2, *size), (1, *size)

    def encode(self, x: Tensor) -> Tensor:
        """From (B, 1, H, W), real or complex. The transform runs on the host, since XLA and mps lack parts of it."""
        image = torch.fft.ifftshift(x[:, 0].cpu(), dim=(-2, -1))
        k = torch.fft.fftshift(torch.fft.fft2(image, norm="ortho"), dim=(-2, -1))
        return torch.stack([k.real, k.imag], dim=1).to(x.device)

    def decode(self, x: Tensor) -> Tensor:
        k = torch.complex(*x.float().cpu().unbind(1))
        image = torch.fft.fftshift(torch.fft.ifft2(torch.fft.ifftshift(k, dim=(-2, -1)), norm="ortho"), dim=(-2, -1))
        return ((image + 1).abs() - 1)[:, None].to(x.device)

    def describe(self) -> dict[str, Any]:
        return {"kind": "kspace", "shape": list(self.shape)}


class Latents(Codec):
    """One of our autoencoders, or one of diffusers', with latents of about unit scale."""

    def __init__(
        self, folder: Path, image_shape: Sequence[int], scripts: Sequence[str] = (), device: torch.device | str = "cpu"
    ) -> None:
        from common import pretrained

        self.image_shape, self._ours = tuple(image_shape), pretrained.is_ours(folder)
        self._model: Any
        if self._ours:
            loaded = pretrained.load(folder, script=scripts, device=device, flag="--vae")
            if not hasattr(loaded.model, "encode") or not loaded.checkpoint:
                raise UserError(
                    f"--vae {folder} is no autoencoder. Give a train_tae.py run or a diffusers autoencoder."
                )
            if loaded.space.shape != self.image_shape:
                raise UserError(
                    f"--vae {folder} takes images of {size_text(loaded.space.shape)}, and the data is "
                    f"{size_text(image_shape)}. Set --resolution and --channels to match, or use another autoencoder."
                )
            self._model, self._files = loaded.model, loaded.checkpoint.carried("autoencoder")
            self._fingerprint = loaded.fingerprint()
        else:
            self._load_diffusers(folder / "vae" if (folder / "vae").is_dir() else folder, device)
        self.shape = tuple(self.encode(torch.zeros(1, *image_shape).to(device)).shape[1:])

    def _load_diffusers(self, folder: Path, device: torch.device | str) -> None:
        import diffusers

        weights = folder / "diffusion_pytorch_model.safetensors"
        kind = files.read_json(folder / "config.json").get("_class_name")
        if kind not in ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC"):
            raise UserError(
                f"--vae {folder} holds a {kind}. AutoencoderKL, AutoencoderTiny and AutoencoderDC are read."
            )
        try:
            model = getattr(diffusers, kind).from_pretrained(folder, use_safetensors=True, low_cpu_mem_usage=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"--vae: {weights} is missing or damaged ({brief(error)}).") from None
        config = model.config
        factor = 2 ** (len(config.get("encoder_block_out_channels") or config["block_out_channels"]) - 1)
        channels, height, width = self.image_shape
        if channels != config["in_channels"] or height % factor or width % factor:
            raise UserError(
                f"--vae {folder} takes images with {config['in_channels']} channels and sides that are multiples of "
                f"{factor}, and the data is {size_text(self.image_shape)}. Set --resolution and --channels to match."
            )
        self._model = model.to(device).eval().requires_grad_(False)
        shift = torch.tensor(config.get("latents_mean") or config.get("shift_factor") or 0.0).reshape(-1, 1, 1)
        scale = config["scaling_factor"] / torch.tensor(config.get("latents_std") or 1.0).reshape(-1, 1, 1)
        self._shift, self._scale = shift.to(device), scale.to(device)
        self._files = {f"autoencoder/{path.name}": path for path in (folder / "config.json", weights)}
        self._fingerprint = files.digest(files.digest_contents([weights]), shift.tolist(), scale.tolist())

    def encode(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            if self._ours:
                return self._model.encode(x).float()
            output = self._model.encode(x, return_dict=False)[0]
            latents = output if isinstance(output, Tensor) else output.mode()
            return (latents.float() - self._shift) * self._scale

    def decode(self, x: Tensor) -> Tensor:
        if self._ours:
            return self._model.decode(x).float()
        return self._model.decode(x / self._scale + self._shift, return_dict=False)[0].float()

    def describe(self) -> dict[str, Any]:
        shapes = {"shape": list(self.shape), "image_shape": list(self.image_shape)}
        return {"kind": "latents", **shapes, "autoencoder": self._fingerprint}

    def files(self) -> dict[str, Path]:
        return self._files


def restore(description: dict[str, Any], folder: Path, scripts: Sequence[str], device: torch.device | str) -> Codec:
    """The codec that `describe` described, with its files in `folder`."""
    kind, shape = description["kind"], description["shape"]
    if kind == "pixels":
        return Pixels(shape)
    if kind == "kspace":
        return KSpace(shape[1:])
    if kind == "latents":
        return Latents(folder / "autoencoder", description["image_shape"], scripts, device)
    if kind == "beatmap":
        from common.beatmaps.codec import Playfield

        return Playfield(shape[1])
    raise UserError(f"{folder} uses the codec '{kind}', which this release does not have. Upgrade to open it.")


def psnr(mean_squared_error: float) -> float:
    """Of pictures in [-1, 1], in dB."""
    return 10 * math.log10(4 / max(mean_squared_error, 1e-12))
