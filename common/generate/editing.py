"""Editing an image with any denoiser: SDEdit (Meng et al., arXiv 2108.01073), and inpainting.

Levels are a flow's times: z = (1 - t) x + t noise. Under a mask, each estimate of x gets the known part put back, and
each step is taken several times, going back in between, so that the rest comes to fit it (RePaint, arXiv 2201.09865).
"""

import dataclasses
import itertools
import math
import os
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from common.backend import flush
from common.codecs import Latents, outer_codec
from common.data.base import Data, Unreadable, collate
from common.data.decoding import Decoder, probe
from common.data.recorded import source_data
from common.errors import UserError
from common.interfaces import Batch, Denoiser, FlowSampler, Generator, Point, Request, Sampling, Space
from common.rng import Rng
from common.schedulers import nearest_timestep

_TAKES = 3  # of each step, under a mask


class Editor(nn.Module, Generator):
    """Sample i starts from original i, and is decoded already, so that known pixels never pass through a codec."""

    def __init__(self, model: Any, space: Space, originals: Data, strength: float, mask: Tensor | None) -> None:
        super().__init__()
        self.model, self.space, self.originals, self.strength, self.mask = model, space, originals, strength, mask
        self.defaults = model.defaults

    def levels(self, sampling: Sampling) -> list[float]:
        """From the strength down to 0: as a flow spaces its own, or else evenly, moved to the model's timesteps."""
        if isinstance(self.model, FlowSampler):
            return [self.strength * t for t in self.model.times(sampling)]
        steps = sampling.steps or 1
        signal, t = self.model.signal.cpu(), torch.linspace(min(self.strength, 0.99), 0, steps + 1)[:-1]
        signal = signal[nearest_timestep(signal, 1 - t, t).unique_consecutive()]
        return [*((1 - signal).sqrt() / (signal.sqrt() + (1 - signal).sqrt())).tolist(), 0.0]

    def advance(self, now: Point, before: Point | None, t_next: float, rng: Rng, sampling: Sampling) -> Tensor:
        """A flow's own step, or else DDIM's. The last goes to the estimate of the clean sample."""
        if isinstance(self.model, FlowSampler) and t_next > 0:
            return self.model.advance(now, before, t_next, rng, sampling)
        return now.z + (t_next - now.t) * now.v

    def estimate(self, z: Tensor, t: float, batch: Batch, sampling: Sampling) -> Tensor:
        norm, (low, high) = math.hypot(1 - t, t), sampling.guidance_interval or (0, 1)
        alpha, sigma = (torch.full((len(z),), value / norm).to(z.device) for value in (1 - t, t))
        guidance = sampling.guidance if sampling.guidance is not None and low <= t <= high else 1.0
        options = {"context": batch.context} if batch.condition else {}
        x = self.model.denoise(z / norm, alpha, sigma, batch.labels, guidance, **options)
        return x.clamp(-1, 1) if self.space.codec.bounded else x

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        codec, rng = self.space.codec, rng.at(*rng.key)  # from the start: `noise` need not have the model's shape
        given = collate([self._read(position) for position in rng.positions]).x.to(noise.device)
        given = given / 127.5 - 1 if given.dtype == torch.uint8 else given
        if not self.strength:
            return given
        mask, noise = None if self.mask is None else self.mask.to(noise.device), rng.normal(*codec.shape)
        if self.strength == 1 and mask is None:
            return codec.decode(self.model.generate(noise, batch, rng, sampling))

        known, levels = codec.encode(given), self.levels(sampling)
        z = noise if self.strength == 1 else known + levels[0] * (noise - known)
        before = None
        for t, t_next in itertools.pairwise(levels):
            for take in range(_TAKES if mask is not None and t_next else 1):
                if take:
                    kept = (1 - t) / (1 - t_next)
                    z = kept * z + math.sqrt(t**2 - (kept * t_next) ** 2) * rng.normal(*codec.shape)
                x = self.estimate(z, t, batch, sampling)
                noise = (z - (1 - t) * x) / t
                if mask is not None and isinstance(codec, Latents):  # a latent is free if any of its pixels is
                    x = torch.where(F.adaptive_max_pool2d(mask.float(), x.shape[2:]) > 0, x, known)
                elif mask is not None:
                    x = codec.encode(torch.where(mask, codec.decode(x), given))
                now = Point(x + t * (noise - x), t, noise - x)
                z = self.advance(now, before, t_next, rng, sampling)
                before = now if mask is None else None  # going back breaks the path
                flush()
        return codec.decode(z) if mask is None else torch.where(mask, codec.decode(z), given)

    def _read(self, position: int) -> Any:
        try:
            return self.originals.read(position % (self.originals.size or 1))
        except Unreadable as error:
            raise UserError(f"--init_image: {error.args[0]} is unreadable ({error.args[1]}).") from None


def edit(request: Request, image: str | None, strength: float | None, mask: str | None) -> Request:
    """The request that these flags make of `request`. Without an `image`, it stays as it is."""
    if not image:
        if strength is not None or mask:
            raise UserError("--strength and --mask apply to an image that is edited. Name it with --init_image.")
        return request
    model, space = request.generator, request.space
    if not isinstance(model, Denoiser) or model.reads_data:
        raise UserError("--init_image needs a diffusion model of images. For a student, use its teacher.")
    strength = (1.0 if mask else 0.6) if strength is None else strength
    if not 0 <= strength <= 1:
        raise UserError(f"--strength {strength} must be from 0, which returns the image, to 1, which ignores it.")
    if request.sampling.sampler != model.defaults.sampler:
        raise UserError("--sampler does not apply to --init_image, which takes the model's own. Leave it out.")
    originals = source_data(space, image, "--init_image")
    if originals.is_stream or not (originals.holds_images or space.kind == "arrays"):
        raise UserError(f"--init_image {image} must be an image, or a folder of them.")
    free = read_mask(mask, originals, space.codec.image_shape) if mask else None
    outer = dataclasses.replace(space, codec=outer_codec(space.codec))
    return dataclasses.replace(request, generator=Editor(model, space, originals, strength, free), space=outer)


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
        sizes = {probe(*originals.stored_image(index))[1:3] for index in originals.records() if originals.holds_images}
        with Image.open(path) as image:
            marked = torch.from_numpy(_marked(ImageOps.exif_transpose(image), name))
    except (Unreadable, OSError) as error:
        raise UserError(f"--mask {name}, or an image that it is for, cannot be read ({error.args[-1]}).") from None
    height, width = marked.shape
    if misfit := [f"{rows}x{columns}" for rows, columns in sizes if abs(rows * width / columns / height - 1) > 0.02]:
        raise UserError(f"--mask {name} is {height}x{width}, and --init_image {misfit[0]}. Give them one shape.")
    left, top, right, bottom = map(round, Decoder((1, shape[1], shape[2])).box(height, width, None))
    if not (free := F.adaptive_max_pool2d(marked[None, top:bottom, left:right].float(), shape[1:]) > 0).any():
        raise UserError(f"--mask {name} has no white within its centre crop, and white marks what is repainted.")
    return free
