"""Running a generator on all processes, so that sample i of a seed is the same at any batch size or process count."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import PartialState
from PIL import Image, ImageDraw
from torch import Tensor

from common import backend
from common.codecs import Latents, fields_of
from common.data.base import Data
from common.errors import UserError
from common.interfaces import Batch, Generator, Request, Sampling, Space
from common.rng import Between, Rng


def samples(request: Request, batch_size: int = 64, begin: int = 0) -> Iterator[tuple[Tensor, Batch] | None]:
    """In each round, this process's samples and the batch that they were made for, or None if it has no share."""
    generator = request.generator
    space = request.space
    device = backend.device_of(generator)
    data = request.inputs if generator.reads_data or space.conditioned else None
    rounds: Iterator[tuple[Sequence[int], Batch | None]]
    if data:
        rounds = data.shares(batch_size, request.num, request.spread or space.conditioned, begin=begin)
    else:
        shares = backend.shares(request.num, batch_size, begin)
        rounds = ((rows, space.blank(len(rows), device) if rows else None) for rows in shares)
    for rows, batch in rounds:
        if batch is None:
            yield None
            continue
        if data:
            batch = data.prepare(batch, device)
        if request.labels is not None:
            batch = batch._replace(labels=request.labels[list(rows)].to(device))
        elif not (data and data.space.classes == space.classes):
            batch = batch._replace(labels=(torch.tensor(rows) % max(1, space.num_classes)).to(device))
        rng = Rng(request.seed, "sample", positions=rows, device=device)
        if request.towards_next:
            rng = Between(rng, request.towards_next)
        noise = rng.normal(*batch.x.shape[1:])  # even if noise is given, so that the sampler's later noise is the same
        if request.noise is not None:
            noise = request.noise[list(rows)].to(device)
        with backend.inference():
            x = generator.generate(noise, batch, rng, request.sampling).float()
        backend.flush()
        yield x, batch


def _finite(x: Tensor) -> Tensor:
    count = len(x) - int(x.isfinite().flatten(1).all(dim=1).sum().cpu())
    if count:
        raise UserError(
            f"{count} of a batch of {len(x)} samples are not finite. Try --mixed_precision no, or less guidance."
        )
    return x


def to_uint8(space: Space, x: Tensor, batch: Batch) -> Tensor:
    """Samples as uint8 images on the host. Any that are not finite are refused."""
    codec = space.codec
    with backend.inference():
        if isinstance(codec, Latents):  # decoded before the check, since a decoder can overflow too
            x = codec.decode(x)
            codec = codec.outer
        return codec.to_uint8(_finite(x), batch.context)


def in_units(space: Space, x: Tensor, batch: Batch) -> Tensor:
    """Samples of a model of arrays, in the units of the user's data. It takes the place of `to_uint8`."""
    fields = fields_of(space.codec)
    assert fields
    with backend.inference():
        return torch.from_numpy(fields.to_user(_finite(space.codec.decode(x))))


def join(part: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """All processes' rows of each host tensor, in order. Every process must call it."""
    arrays = {name: value.numpy() for name, value in (part or {}).items()}
    parts = [gathered for gathered in backend.gather(arrays) if gathered]
    if not parts:
        return {}
    return {name: torch.cat([torch.from_numpy(gathered[name]) for gathered in parts]) for name in parts[0]}


def image_batches(request: Request, batch_size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
    """Each round's uint8 images and labels from all processes, in order."""
    for sampled in samples(request, batch_size):
        part = None
        if sampled:
            x, batch = sampled
            part = {"images": to_uint8(request.space, x, batch), "labels": batch.labels.cpu()}
        if joined := join(part):
            yield joined["images"], joined["labels"]


def to_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())


# ------------------------------------------------------------------------------------------------- previews in training


class _Originals(Generator):
    """Returns the real samples, to be shown beside what a model makes of them."""

    defaults = Sampling()
    reads_data = True

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return batch.x


def preview(
    generators: Sequence[Generator | tuple[Generator, Sampling]], space: Space, data: Data | None, batch_size: int
) -> tuple[Tensor, int]:
    """Images for a grid, and its number of columns. Each generator has a panel, after the originals if it has any."""
    small = max(space.codec.image_shape[1:]) <= 64
    if not small or space.condition_shape or space.kind == "arrays":  # their panels are wide, or many
        columns = 4
    else:
        columns = space.num_classes if 4 <= space.num_classes <= 16 else 8
    num = columns * (6 if small else 3)
    share = math.ceil(num / PartialState().num_processes)
    batch_size = math.ceil(share / math.ceil(share / batch_size))  # equal batches, so that no process waits for a round
    jobs = [job if isinstance(job, tuple) else (job, _quick(job)) for job in generators]
    if jobs[0][0].reads_data or space.condition_shape:
        jobs.insert(0, (_Originals(), Sampling()))
    panels = []
    for generator, sampling in jobs:
        rounds = image_batches(Request(generator, space, sampling, num, inputs=data, spread=True), batch_size)
        panels.append(torch.cat([images for images, _ in rounds]))
    if data and space.conditioned:
        local = [
            (batch.context.text, batch.context.partner.numpy()) if batch else None
            for _, batch in data.shares(batch_size, num, spread=True)
        ]
        shares = [share for round_ in zip(*backend.gather(local), strict=True) for share in round_ if share]
        captions, conditioning_images = (np.concatenate(arrays) for arrays in zip(*shares, strict=True))
        if space.condition_shape:
            panels = [panel.expand(-1, 3, -1, -1) for panel in (torch.from_numpy(conditioning_images), *panels)]
        if space.text:
            panels = [captioned(panel, captions.tolist()) for panel in panels]
    return side_by_side(panels, columns)


def captioned(images: Tensor, captions: Sequence[str]) -> Tensor:
    """uint8 (N, C, H, W) images with a caption under each. They are enlarged until it fits."""
    images = F.interpolate(images, scale_factor=math.ceil(96 / images.shape[3]))
    strips = []
    for caption in captions:
        strip = Image.new("L", (images.shape[3], 40), 255)
        lines = textwrap.wrap(caption, images.shape[3] // 6, max_lines=3, placeholder="...")
        ImageDraw.Draw(strip).multiline_text((2, 1), "\n".join(lines), fill=0, spacing=2)
        strips.append(np.asarray(strip))
    return torch.cat([images, torch.from_numpy(np.stack(strips))[:, None].expand(-1, images.shape[1], -1, -1)], dim=2)


def _quick(generator: Generator) -> Sampling:
    """The generator's default sampling, cut to 50 steps if its sampler takes more."""
    sampling = generator.defaults
    if sampling.steps and generator.samplers:
        return dataclasses.replace(sampling, steps=min(sampling.steps, 50))
    return sampling


def side_by_side(panels: Sequence[Tensor], columns: int) -> tuple[Tensor, int]:
    """The images of one grid that holds the panels from left to right with gray between, and its number of columns."""
    columns = min(columns, len(panels[0]))
    rows = [panel[: len(panel) // columns * columns].unflatten(0, (-1, columns)) for panel in panels]
    gap = torch.full_like(rows[0][:, :1], 128)
    joined = torch.cat([part for panel in rows for part in (gap, panel)][1:], dim=1)
    return joined.flatten(0, 1), joined.shape[1]
