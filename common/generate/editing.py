"""Editing an image with any denoiser: SDEdit (Meng et al., arXiv 2108.01073), and inpainting.

Noise levels are a flow's times: z = (1 - t) x + t noise. Under a mask, the known part is put back into each estimate of
x. Each step is then taken several times, with noise added again in between, so that the repainted part comes to fit the
known one (RePaint, arXiv 2201.09865).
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

_REPEATS = 3  # how often each step is taken under a mask


class Editor(nn.Module, Generator):
    """Makes sample i from original i. It decodes its own samples, so that known pixels never pass through a codec."""

    def __init__(self, model: Any, space: Space, originals: Data, strength: float, mask: Tensor | None) -> None:
        super().__init__()
        self.model = model
        self.space = space
        self.originals = originals
        self.strength = strength
        self.mask = mask  # true where the image is repainted
        self.defaults = model.defaults

    def levels(self, sampling: Sampling) -> list[float]:
        """Noise levels from the strength down to 0: a flow's own, or even ones rounded to the model's timesteps."""
        if isinstance(self.model, FlowSampler):
            return [self.strength * t for t in self.model.times(sampling)]
        t = torch.linspace(min(self.strength, 0.99), 0, (sampling.steps or 1) + 1)[:-1]
        alphas_cumprod = self.model.signal.cpu()
        timesteps = nearest_timestep(alphas_cumprod, 1 - t, t).unique_consecutive()
        alpha, sigma = alphas_cumprod[timesteps].sqrt(), (1 - alphas_cumprod[timesteps]).sqrt()
        return [*(sigma / (alpha + sigma)).tolist(), 0.0]

    def advance(self, now: Point, before: Point | None, t_next: float, rng: Rng, sampling: Sampling) -> Tensor:
        """A flow's own step, or else DDIM's. The last goes to the estimate of the clean sample."""
        if isinstance(self.model, FlowSampler) and t_next > 0:
            return self.model.advance(now, before, t_next, rng, sampling)
        return now.z + (t_next - now.t) * now.v

    def estimate(self, z: Tensor, t: float, batch: Batch, sampling: Sampling) -> Tensor:
        """The model's estimate of the clean sample. A denoiser takes z at unit variance."""
        norm = math.hypot(1 - t, t)
        low, high = sampling.guidance_interval or (0, 1)
        alpha, sigma = (torch.full((len(z),), value / norm).to(z.device) for value in (1 - t, t))
        guidance = sampling.guidance if sampling.guidance is not None and low <= t <= high else 1.0
        options = {"context": batch.context} if batch.condition else {}
        x = self.model.denoise(z / norm, alpha, sigma, batch.labels, guidance, **options)
        return x.clamp(-1, 1) if self.space.codec.bounded else x

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        codec = self.space.codec
        originals = collate([self._read(position) for position in rng.positions]).x.to(noise.device)
        if originals.dtype == torch.uint8:
            originals = originals / 127.5 - 1
        if not self.strength:
            return originals
        mask = None if self.mask is None else self.mask.to(noise.device)
        rng = rng.at(*rng.key)  # start it again, since the given noise has the shape of images and not of latents
        noise = rng.normal(*codec.shape)
        if self.strength == 1 and mask is None:
            return codec.decode(self.model.generate(noise, batch, rng, sampling))

        known = codec.encode(originals)
        levels = self.levels(sampling)
        z = noise if self.strength == 1 else known + levels[0] * (noise - known)
        before = None
        for t, t_next in itertools.pairwise(levels):
            for repeat in range(_REPEATS if mask is not None and t_next else 1):
                if repeat:  # go back from t_next to t
                    scale = (1 - t) / (1 - t_next)
                    z = scale * z + math.sqrt(t**2 - (scale * t_next) ** 2) * rng.normal(*codec.shape)
                x = self.estimate(z, t, batch, sampling)
                noise = (z - (1 - t) * x) / t
                if mask is not None and isinstance(codec, Latents):  # a latent is repainted if any of its pixels is
                    x = torch.where(F.adaptive_max_pool2d(mask.float(), x.shape[2:]) > 0, x, known)
                elif mask is not None:
                    x = codec.encode(torch.where(mask, codec.decode(x), originals))
                now = Point(x + t * (noise - x), t, noise - x)
                z = self.advance(now, before, t_next, rng, sampling)
                before = now if mask is None else None  # going back breaks the path that a multistep sampler follows
                flush()
        return codec.decode(z) if mask is None else torch.where(mask, codec.decode(z), originals)

    def _read(self, position: int) -> Any:
        try:
            return self.originals.read(position % (self.originals.size or 1))
        except Unreadable as error:
            raise UserError(f"--init_image: {error.args[0]} is unreadable ({error.args[1]}).") from None


def edit(request: Request, image: str | None, strength: float | None, mask: str | None) -> Request:
    """Turn `request` into one that edits `image`. Without an image, it stays as it is."""
    if not image:
        if strength is not None or mask:
            raise UserError("--strength and --mask apply to an image that is edited. Name it with --init_image.")
        return request
    model = request.generator
    space = request.space
    if not isinstance(model, Denoiser) or model.reads_data:
        raise UserError("--init_image needs a diffusion model of images. For a student, use its teacher.")
    if strength is None:
        strength = 1.0 if mask else 0.6
    if not 0 <= strength <= 1:
        raise UserError(f"--strength {strength} must be from 0, which returns the image, to 1, which ignores it.")
    if request.sampling.sampler != model.defaults.sampler:
        raise UserError("--sampler does not apply to --init_image, which takes the model's own. Leave it out.")
    originals = source_data(space, image, "--init_image")
    if originals.is_stream or not (originals.holds_images or space.kind == "arrays"):
        raise UserError(f"--init_image {image} must be an image, or a folder of them.")
    repainted = read_mask(mask, originals, space.codec.image_shape) if mask else None
    editor = Editor(model, space, originals, strength, repainted)
    decoded_space = dataclasses.replace(space, codec=outer_codec(space.codec))
    return dataclasses.replace(request, generator=editor, space=decoded_space)


def read_mask(name: str, originals: Data, shape: tuple[int, ...]) -> Tensor:
    """The pixels to repaint, as (1, H, W), cropped as the originals are.

    A pixel is repainted if any of it is marked, so that no thin stroke is lost.
    """
    path = os.path.expanduser(name)
    try:
        probe(path, name)
        sizes = {probe(*originals.stored_image(index))[1:3] for index in originals.records() if originals.holds_images}
        with Image.open(path) as image:
            marked = torch.from_numpy(_marked(ImageOps.exif_transpose(image), name))
    except (Unreadable, OSError) as error:
        raise UserError(f"--mask {name}, or an image that it is for, cannot be read ({error.args[-1]}).") from None
    height, width = marked.shape
    for rows, columns in sizes:
        if abs(rows * width / columns / height - 1) > 0.02:
            raise UserError(
                f"--mask {name} is {height}x{width}, and --init_image {rows}x{columns}. Give them one shape."
            )
    left, top, right, bottom = map(round, Decoder((1, shape[1], shape[2])).box(height, width, None))
    repainted = F.adaptive_max_pool2d(marked[None, top:bottom, left:right].float(), shape[1:]) > 0
    if not repainted.any():
        raise UserError(f"--mask {name} has no white within its centre crop, and white marks what is repainted.")
    return repainted


def _marked(image: Image.Image, name: str) -> np.ndarray:
    """The marked pixels of a mask, as (H, W): those that are transparent, or else those that are not black."""
    has_high_bit_depth = image.mode[0] in "IF"
    colours = np.asarray(image)[..., None] if has_high_bit_depth else np.asarray(image.convert("RGB"))
    brightness = colours.max(axis=2)
    alpha = np.asarray(image.convert("RGBA"))[..., 3]
    remedy = "Save it as white on black, without transparency."
    if (alpha < 128).any():
        tones = np.unique(brightness[alpha > 0] // 32)
        if 0 < len(tones) <= 2 and tones.max() > 2:
            raise UserError(f"--mask {name} has both light marks and transparency, and either could be meant. {remedy}")
        return alpha < 128
    brightest = brightness.max()
    is_label_map = (image.mode == "P" and len(np.unique(brightness)) <= 8) or brightest < 32  # such as 0, 1 and 2
    marked = brightness > (0 if is_label_map else brightest / 2)
    is_coloured = (colours.min(axis=2) < brightness - brightest / 4).any()
    share_between = ((brightness > brightest / 5) & ~marked).mean()  # neither black nor marked
    if is_coloured and (marked.all() or share_between > 0.1):
        raise UserError(f"--mask {name} has coloured marks on a ground that is not black. {remedy}")
    return marked
