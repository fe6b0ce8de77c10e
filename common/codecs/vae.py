"""diffusers' autoencoders, as codecs."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import diffusers_models, files
from common.backend import job
from common.codecs import Latents, Pixels, size_text
from common.errors import UserError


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
        overflows = self.vae.config.get("force_upcast") and job.precision == "fp16"
        return torch.autocast(x.device.type, enabled=False) if overflows else contextlib.nullcontext()

    def encode(self, x: Tensor) -> Tensor:
        return self.moments(x).chunk(2, dim=1)[0]

    def moments(self, x: Tensor) -> Tensor:
        """The posterior's mean, and then its deviation as more channels. Only an AutoencoderKL's is above zero."""
        with self._precision(x):
            output = self.vae.encode(x.float(), return_dict=False)[0]
        mean, std = (output, 0 * output) if isinstance(output, Tensor) else (output.mean, output.std)
        return torch.cat([(mean.float() - self.shift) * self.scale, std.float() * self.scale], dim=1)

    def decode(self, x: Tensor) -> Tensor:
        with self._precision(x):
            return self.vae.decode(x.float() / self.scale + self.shift, return_dict=False)[0]


def diffusers_latents(folder: Path, image_shape: Sequence[int], device: torch.device | str = "cpu") -> Latents:
    kind = files.read_json(folder / "config.json").get("_class_name")
    if kind not in ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC"):
        raise UserError(f"--vae {folder} holds a {kind}. AutoencoderKL, AutoencoderTiny and AutoencoderDC are read.")
    vae, weights = diffusers_models.load(kind, folder, "--vae"), diffusers_models.weight_files(folder)
    factor = 2 ** (len(vae.config.get("encoder_block_out_channels") or vae.config["block_out_channels"]) - 1)
    channels, height, width = image_shape
    if channels != vae.config["in_channels"] or height % factor or width % factor:
        raise UserError(
            f"--vae {folder} takes images with {vae.config['in_channels']} channels and sides that are multiples of "
            f"{factor}, and the data is {size_text(image_shape)}. Set --resolution and --channels to match."
        )
    model = _Standardised(vae)
    fingerprint = files.digest(files.digest_contents(weights), model.shift.tolist(), model.scale.tolist())
    carried = {f"autoencoder/{path.name}": path for path in (folder / "config.json", *weights)}
    return Latents(model.to(device), Pixels(image_shape), fingerprint, carried)
