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
    """This process's (samples, batch they were made for) in each round, or None when a round has nothing for it."""
    generator, space, labels = request.generator, request.space, request.labels
    device = backend.device_of(generator)
    data = request.inputs if generator.reads_data or space.conditioned else None
    rounds: Iterator[tuple[Sequence[int], Batch | None]]
    if data:
        rounds = data.shares(batch_size, request.num, request.spread or space.conditioned, begin=begin)
    else:
        parts = backend.shares(request.num, batch_size, begin)
        rounds = ((rows, space.blank(len(rows), device) if rows else None) for rows in parts)
    for rows, batch in rounds:
        if batch is None:
            yield None
            continue
        if data:
            batch = data.prepare(batch, device)
        if labels is not None:
            batch = batch._replace(labels=labels[list(rows)].to(device))
        elif not (data and data.space.classes == space.classes):
            batch = batch._replace(labels=(torch.tensor(rows) % max(1, space.num_classes)).to(device))
        rng = Rng(request.seed, "sample", positions=rows, device=device)
        rng = Between(rng, request.towards_next) if request.towards_next else rng
        noise = rng.normal(*batch.x.shape[1:])  # even if it is given, so that later draws stay the same
        noise = noise if request.noise is None else request.noise[list(rows)].to(device)
        with backend.inference():
            made = generator.generate(noise, batch, rng, request.sampling).float()
        backend.flush()
        yield made, batch


def _finite(x: Tensor) -> Tensor:
    if count := len(x) - int(x.isfinite().flatten(1).all(dim=1).sum().cpu()):
        raise UserError(
            f"{count} of a batch of {len(x)} samples are not finite. Try --mixed_precision no, or less guidance."
        )
    return x


def to_uint8(space: Space, x: Tensor, batch: Batch) -> Tensor:
    with backend.inference():
        if isinstance(codec := space.codec, Latents):  # its decoder can overflow too
            x, codec = codec.decode(x), codec.outer
        return codec.to_uint8(_finite(x), batch.context)


def in_units(space: Space, x: Tensor, batch: Batch) -> Tensor:
    """In place of `draw`, for a model of arrays: samples as the user's own."""
    fields = fields_of(space.codec)
    assert fields
    with backend.inference():
        return torch.from_numpy(fields.to_user(_finite(space.codec.decode(x))))


def join(own: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """All processes' rows of each host tensor, in order. Every process must call it."""
    parts = list(filter(None, backend.gather({name: value.numpy() for name, value in (own or {}).items()})))
    return {name: torch.cat([torch.from_numpy(part[name]) for part in parts]) for name in parts[0]} if parts else {}


def image_batches(request: Request, batch_size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
    """Each round's uint8 images and labels from all processes, in order."""
    for made in samples(request, batch_size):
        if each := join(made and {"images": to_uint8(request.space, *made), "labels": made[1].labels.cpu()}):
            yield each["images"], each["labels"]


def to_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())


# ------------------------------------------------------------------------------------------------- previews in training


class _Originals(Generator):
    defaults, reads_data = Sampling(), True

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return batch.x


def preview(
    generators: Sequence[Generator | tuple[Generator, Sampling]], space: Space, data: Data | None, batch_size: int
) -> tuple[Tensor, int]:
    """Images for a grid, and its number of columns. Each generator has a panel, after the originals if it has any."""
    small = max(space.codec.image_shape[1:]) <= 64
    columns = space.num_classes if small and 4 <= space.num_classes <= 16 else 8 if small else 4
    columns = 4 if space.condition_shape or space.kind == "arrays" else columns  # their panels are many, or wide
    num = columns * (6 if small else 3)
    share = math.ceil(num / PartialState().num_processes)
    batch_size = math.ceil(share / math.ceil(share / batch_size))  # equal batches, so that no process waits for a round
    jobs = [each if isinstance(each, tuple) else (each, _quick(each)) for each in generators]
    if jobs[0][0].reads_data or space.condition_shape:
        jobs.insert(0, (_Originals(), Sampling()))
    panels = []
    for generator, sampling in jobs:
        rounds = image_batches(Request(generator, space, sampling, num, inputs=data, spread=True), batch_size)
        panels.append(torch.cat([images for images, _ in rounds]))
    if data and space.conditioned:
        own = [
            (batch.context.text, batch.context.partner.numpy()) if batch else None
            for _, batch in data.shares(batch_size, num, spread=True)
        ]
        shares = [share for round_ in zip(*backend.gather(own), strict=True) for share in round_ if share]
        captions, partners = (np.concatenate(side) for side in zip(*shares, strict=True))
        if space.condition_shape:
            panels = [panel.expand(-1, 3, -1, -1) for panel in (torch.from_numpy(partners), *panels)]
        if space.text:
            panels = [captioned(panel, captions.tolist()) for panel in panels]
    return side_by_side(panels, columns)


def captioned(images: Tensor, captions: Sequence[str]) -> Tensor:
    """uint8 (N, C, H, W), enlarged until a caption fits under each."""
    images = F.interpolate(images, scale_factor=math.ceil(96 / images.shape[3]))
    strips = []
    for caption in captions:
        strip = Image.new("L", (images.shape[3], 40), 255)
        lines = textwrap.wrap(caption, images.shape[3] // 6, max_lines=3, placeholder="...")
        ImageDraw.Draw(strip).multiline_text((2, 1), "\n".join(lines), fill=0, spacing=2)
        strips.append(np.asarray(strip))
    return torch.cat([images, torch.from_numpy(np.stack(strips))[:, None].expand(-1, images.shape[1], -1, -1)], dim=2)


def _quick(generator: Generator) -> Sampling:
    sampling = generator.defaults
    if sampling.steps and generator.samplers:
        return dataclasses.replace(sampling, steps=min(sampling.steps, 50))
    return sampling


def side_by_side(panels: Sequence[Tensor], columns: int) -> tuple[Tensor, int]:
    columns = min(columns, len(panels[0]))
    rows = [panel[: len(panel) // columns * columns].unflatten(0, (-1, columns)) for panel in panels]
    gap = torch.full_like(rows[0][:, :1], 128)
    joined = torch.cat([part for panel in rows for part in (gap, panel)][1:], dim=1)
    return joined.flatten(0, 1), joined.shape[1]
