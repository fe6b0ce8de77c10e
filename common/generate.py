"""Running a generator on all processes, so that sample i of a seed is the same at any batch size or process count."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import torch
from accelerate import PartialState
from PIL import Image
from torch import Tensor

from common import backend
from common.config import DataConfig, from_dict
from common.data import open_data, open_held_out
from common.errors import UserError, notice
from common.interfaces import Batch, Data, Generator, Request, Sampling, Space
from common.rng import Rng


def resolve(generator: Generator, space: Space, asked: Sampling) -> Sampling:
    """The generator's defaults, overridden by what was asked for, which must make sense for it."""
    defaults = generator.defaults
    if asked.guidance not in (None, 1):
        if not space.classes:
            raise UserError("--guidance contrasts a class with no class, and this model has no classes. Leave it out.")
        if defaults.guidance is None:
            raise UserError("--guidance needs a model trained with label dropout, and this one was not. Leave it out.")
    if (interval := asked.guidance_interval) is not None:
        if defaults.guidance_interval is None:
            raise UserError("--guidance_interval: this model's script has no such setting. Leave it out.")
        if len(interval) != 2 or not 0 <= interval[0] <= interval[1] <= 1:
            raise UserError("--guidance_interval takes LOW and HIGH, in that order, from 0 (clean) to 1 (noise).")
        if (defaults.guidance if asked.guidance is None else asked.guidance) in (None, 1):
            notice("--guidance_interval has no effect without --guidance.")
    if asked.steps is not None and (defaults.steps is None or asked.steps < 1):
        raise UserError("--steps must be at least 1." if defaults.steps else "This model has no --steps to set.")
    if asked.sampler is not None and asked.sampler not in generator.samplers:
        raise UserError(f"--sampler {asked.sampler}: this model has {', '.join(generator.samplers) or 'no choice'}.")
    return dataclasses.replace(defaults, **{name: value for name, value in vars(asked).items() if value is not None})


def choose_labels(space: Space, asked: Sequence[int | str], num: int) -> Tensor | None:
    """Cycle through the classes that were asked for, by index or name. None leaves the choice to `samples`."""
    if not asked:
        return None
    if not space.classes:
        raise UserError("--labels: this model has no classes. Leave it out.")
    indices = []
    for label in map(str, asked):
        if label.isdecimal() and int(label) < space.num_classes:
            indices.append(int(label))
            continue
        named = [i for i, name in enumerate(space.classes) if name == label]
        named = named or [i for i, name in enumerate(space.classes) if PurePath(name).name in (label, f"{label}.osu")]
        if len(named) != 1:
            raise UserError(
                f"--labels {label} names {len(named)} classes. Give an index from 0 to {space.num_classes - 1}, "
                f"or a name such as '{space.classes[named[0] if named else 0]}'."
            )
        indices += named
    return torch.tensor(list(itertools.islice(itertools.cycle(indices), num)))


def source_data(space: Space, data: str | None, flag: str = "--data", split: str | None = None) -> Data:
    """The model's training data, or other `data`, opened as the model needs it and without augmentation."""
    if data is None and space.source is None:
        raise UserError(f"This model does not record its training data. Name the data with {flag}.")
    cfg = from_dict(DataConfig, space.source or {})
    if data is not None:
        cfg = DataConfig(data=data, kspace=cfg.kspace, seq_len=cfg.seq_len, stride=cfg.stride)
    channels, height, width = space.codec.image_shape
    cfg.resolution, cfg.channels = f"{height}x{width}", 1 if channels == 1 else 3
    try:
        opened = open_held_out(cfg, flag) if split == "val" else open_data(cfg, train=False, flag=flag)
    except UserError as error:
        if data is None:
            raise UserError(f"The training data cannot be opened, so name it with {flag}. ({error})") from None
        raise
    if opened is None:
        raise UserError(f"--split val: {cfg.data} has no validation or test split.")
    if opened.space.codec.describe() != space.codec.describe():
        if not opened.holds_pictures:
            raise UserError(f"{flag} {cfg.data} is another kind of data than this model's.")
        opened.space = dataclasses.replace(opened.space, codec=space.codec)
    return opened


def samples(
    request: Request, num: int, data: Data | None = None, batch_size: int = 64, spread: bool = False
) -> Iterator[tuple[Tensor, Batch] | None]:
    """This process's (samples, batch they were made for) in each round, or None when a round has nothing for it."""
    generator, space, sampling, seed, labels = request
    device = backend.device_of(generator)
    rounds: Iterator[tuple[Sequence[int], Batch | None]]
    if generator.reads_data:
        assert data is not None
        rounds = data.shares(batch_size, num, spread)
    else:
        parts = backend.shares(num, batch_size)
        rounds = ((rows, space.blank(len(rows), device) if rows else None) for rows in parts)
    for rows, batch in rounds:
        if batch is None:
            yield None
            continue
        if generator.reads_data and data:
            batch = data.prepare(batch, device)
        if labels is not None:
            batch = batch._replace(labels=labels[list(rows)].to(device))
        elif not (generator.reads_data and data and data.space.classes == space.classes):
            batch = batch._replace(labels=(torch.tensor(rows) % max(1, space.num_classes)).to(device))
        rng = Rng(seed, "sample", positions=rows, device=device)
        with backend.inference():
            made = generator.generate(rng.normal(*batch.x.shape[1:]), batch, rng, sampling).float()
        backend.flush()
        yield made, batch


def draw(space: Space, x: Tensor, batch: Batch) -> Tensor:
    if not x.isfinite().all().cpu():
        raise UserError("The model's samples are not finite. Try --mixed_precision no, or less guidance.")
    with backend.inference():
        return space.codec.draw(x, batch.context)


def pictures(
    request: Request, num: int, data: Data | None = None, batch_size: int = 64, spread: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each round's uint8 pictures and labels from all processes, in order."""
    for made in samples(request, num, data, batch_size, spread):
        own = (draw(request.space, *made).numpy(), made[1].labels.cpu().numpy()) if made else None
        if parts := [part for part in backend.gather(own) if part]:
            images, labels = (torch.cat([torch.from_numpy(part[i]) for part in parts]) for i in (0, 1))
            yield images, labels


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
    num = columns * (6 if small else 3)
    batch_size = min(batch_size, math.ceil(num / PartialState().num_processes))
    jobs = [each if isinstance(each, tuple) else (each, _quick(each)) for each in generators]
    if jobs[0][0].reads_data:
        jobs.insert(0, (_Originals(), Sampling()))
    panels = []
    for generator, sampling in jobs:
        rounds = pictures(Request(generator, space, sampling), num, data, batch_size, spread=True)
        panels.append(torch.cat([images for images, _ in rounds]))
    return side_by_side(panels, columns)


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


def to_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
