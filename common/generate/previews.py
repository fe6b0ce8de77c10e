"""The grid that a run shows of itself."""

import dataclasses
import math
import textwrap
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import PartialState
from PIL import Image, ImageDraw
from torch import Tensor

from common import backend
from common.data.base import Data
from common.generate.sampling import pictures
from common.interfaces import Batch, Generator, Request, Sampling, Space
from common.rng import Rng


class _Originals(Generator):
    defaults, reads_data = Sampling(), True

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return batch.x


def preview(
    generators: Sequence[Generator | tuple[Generator, Sampling]], space: Space, data: Data | None, batch_size: int
) -> tuple[Tensor, int]:
    """Pictures for a grid, and its number of columns. Each generator has a panel, after the originals if it has any."""
    small = max(space.codec.image_shape[1:]) <= 64
    columns = space.num_classes if small and 4 <= space.num_classes <= 16 else 8 if small else 4
    columns = 4 if space.partner or space.kind == "arrays" else columns  # their panels are many, or wide
    num = columns * (6 if small else 3)
    share = math.ceil(num / PartialState().num_processes)
    batch_size = math.ceil(share / math.ceil(share / batch_size))  # equal batches, so that no process waits for a round
    jobs = [each if isinstance(each, tuple) else (each, _quick(each)) for each in generators]
    if jobs[0][0].reads_data or space.partner:
        jobs.insert(0, (_Originals(), Sampling()))
    panels = []
    for generator, sampling in jobs:
        rounds = pictures(Request(generator, space, sampling, num, inputs=data, spread=True), batch_size)
        panels.append(torch.cat([images for images, _ in rounds]))
    if data and space.conditioned:
        own = [
            (batch.context.text, batch.context.partner.numpy()) if batch else None
            for _, batch in data.shares(batch_size, num, spread=True)
        ]
        shares = [share for round_ in zip(*backend.gather(own), strict=True) for share in round_ if share]
        captions, partners = (np.concatenate(side) for side in zip(*shares, strict=True))
        if space.partner:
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
