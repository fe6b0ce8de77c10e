"""What a command may ask of a generator: its settings, labels, and the data or conditions that it needs."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import torch
from accelerate import PartialState
from torch import Tensor

from common import backend
from common.config import DataConfig, from_dict
from common.data import adopt_codec, open_data, open_held_out
from common.data.annotations.conditioning import Partners
from common.data.conditioned import Conditioned, Inputs, require_captions
from common.errors import UserError, notice
from common.interfaces import Batch, Data, Generator, Sampling, Space
from common.rng import Rng


def resolve(generator: Generator, space: Space, asked: Sampling) -> Sampling:
    """The generator's defaults, overridden by what was asked for, which must make sense for it."""
    defaults = generator.defaults
    if asked.guidance not in (None, 1):
        if not (space.classes or space.conditioned):
            raise UserError("--guidance contrasts a class with no class, and this model has no classes. Leave it out.")
        if defaults.guidance is None:
            raise UserError("--guidance needs a model trained with label dropout, and this one was not. Leave it out.")
    if asked.guidance_interval is not None:
        if defaults.guidance_interval is None:
            raise UserError("--guidance_interval: this model's script has no such setting. Leave it out.")
        if (defaults.guidance if asked.guidance is None else asked.guidance) in (None, 1):
            notice("--guidance_interval has no effect without --guidance.")
    if asked.steps is not None and (defaults.steps is None or asked.steps < 1):
        raise UserError("--steps must be at least 1." if defaults.steps else "This model has no --steps to set.")
    if asked.sampler is not None and asked.sampler not in generator.samplers:
        raise UserError(f"--sampler {asked.sampler}: this model has {', '.join(generator.samplers) or 'no choice'}.")
    return dataclasses.replace(defaults, **{name: value for name, value in vars(asked).items() if value is not None})


def choose_labels(space: Space, asked: Sequence[int | str], num: int) -> Tensor | None:
    """Cycle through the classes that were asked for, by name or index. None leaves the choice to `samples`."""
    if not asked:
        return None
    if not space.classes:
        raise UserError("--labels: this model has no classes. Leave it out.")
    indices = []
    for given in asked:  # text is a name if it can be, and a number is an index
        label = str(given)
        named = [i for i, name in enumerate(space.classes) if name == given]
        if label.isdecimal() and int(label) < space.num_classes:
            if named and named != [int(label)]:
                notice(f"--labels {label} is the class of that name, not '{space.classes[int(label)]}' at that index.")
            named = named or [int(label)]
        elif not isinstance(given, str):
            raise UserError(f"labels: {given} is no index from 0 to {space.num_classes - 1}. Give a name as a string.")
        named = named or [i for i, name in enumerate(space.classes) if PurePath(name).name in (label, f"{label}.osu")]
        synonyms = ([each.strip().casefold() for each in name.split(",")] for name in space.classes)
        named = named or [i for i, names in enumerate(synonyms) if label.strip().casefold() in names]
        if len(named) > 1:
            choices = " or ".join(f"{i} for {space.classes[i]!r}" for i in named[:10])
            raise UserError(f"--labels {label} names {len(named)} classes. Give an index: {choices}.")
        if not named:
            raise UserError(
                f"--labels {label} names 0 classes. Give an index from 0 to {space.num_classes - 1}, "
                f"or a name such as '{space.classes[0]}'."
            )
        indices += named
    return torch.tensor(list(itertools.islice(itertools.cycle(indices), num)))


def source_data(space: Space, data: str | None, flag: str = "--data", split: str | None = None) -> Data:
    """The model's training data, or other `data`, opened as the model needs it and without augmentation."""
    if data is None and space.source is None:
        raise UserError(f"This model does not record its training data. Name the data with {flag}.")
    cfg = from_dict(DataConfig, space.source or {})
    if data is not None:
        cfg = DataConfig(
            data=data, kspace=cfg.kspace, seq_len=cfg.seq_len, stride=cfg.stride, value_range=cfg.value_range
        )
        cfg.data_config = (space.source or {}).get("reference_config", "")
    cfg.metadata = (space.source or {}).get("reference_metadata", cfg.metadata)
    channels, height, width = space.codec.image_shape
    cfg.resolution, cfg.channels = f"{height}x{width}", channels
    try:
        opened = open_held_out(cfg, flag) if split == "val" else open_data(cfg, train=False, flag=flag)
    except UserError as error:
        if data is None:
            raise UserError(f"The training data cannot be opened, so name it with {flag}. ({error})") from None
        raise
    if opened is None:
        raise UserError(f"--split val: {cfg.data} has no validation or test split.")
    adopt_codec(opened, space.codec, flag)
    return opened


def _refuse_unusable(partners: str | None, space: Space) -> None:
    if partners and not space.partner:
        raise UserError("--condition_data: this model was trained without conditioning images. Leave it out.")


def source_conditions(
    space: Space,
    data: str | None = None,
    partners: str | None = None,
    flag: str = "--data",
    split: str | None = None,
    *,
    metadata: str = "",
) -> Data:
    """`source_data`, with any conditions that the model needs. Unset, the `partners` are those of its training."""
    source = (space.source or {}) | ({"reference_metadata": metadata} if metadata else {})
    _refuse_unusable(partners, space)
    reader = source_data(dataclasses.replace(space, source=source), data, flag, split)
    backend.declare("data", reader)
    if not space.conditioned:
        return reader
    folder = Partners(partners or source["partners"], split or "train", reader) if space.partner else None
    opened = Conditioned(reader, source["caption_column"], folder, strict=False)
    opened.settle(space.text, space.partner, (space.source or {}).get("partner_range"))
    if space.text:
        require_captions(opened, f"Name other data with {flag}.")
    backend.declare("data", opened)
    return opened


def real_pictures(data: Data, space: Space, count: int, seed: int) -> Iterator[tuple[Tensor, Batch, Rng]]:
    """This process's share of an even spread of `data`: pictures in [-1, 1], and batches with `space`'s labels."""
    ours, theirs, device = space.classes, data.space.classes, PartialState().device
    if space.kind == "arrays":
        raise UserError("--match needs a model of pictures, and this one is of arrays.")
    if ours and len(ours) != len(theirs):
        notice(f"warning: {data.name} lacks the model's {len(ours)} classes, so nothing keeps a sample to its class.")
    elif set(ours) != set(theirs) and ours:
        notice(f"The classes of {data.name} are taken for the model's, in order: {theirs[0]!r} for {ours[0]!r}.")
    numbers = torch.tensor([ours.index(name) for name in theirs]) if ours and set(ours) == set(theirs) else None

    def read() -> Iterator[tuple[Tensor, Batch, Rng]]:
        for rows, raw in data.shares(32, count | 1, spread=True):  # an odd count keeps out of step with the classes
            if raw:
                batch = data.prepare(raw if numbers is None else raw._replace(labels=numbers[raw.labels]), device)
                images = raw.x.to(device) / 127.5 - 1 if data.holds_pictures else space.codec.decode(batch.x)
                yield images, batch, Rng(seed, "real", positions=rows, device=device)

    return read()


def choose_inputs(
    generator: Generator, space: Space, data: str | None, prompts: Sequence[str], partners: str | None
) -> Data | None:
    """What a command's samples are made for: its own prompts and partners, or else `data`, if the model needs any."""
    if prompts and not space.text:
        raise UserError("--prompts: this model was trained without --text_encoder, and cannot read them.")
    if broken := [prompt for prompt in prompts if re.search("[\ud800-\udfff]", prompt)]:
        raise UserError(f"--prompts {ascii(broken[0])} is not UTF-8. Set your terminal to that, or use --prompt_file.")
    _refuse_unusable(partners, space)
    if prompts or partners:
        if (space.text and not prompts) or (space.partner and not partners):
            raise UserError("This model takes both --prompts and --condition_data. Give both, or neither.")
        return Inputs(space, prompts, Partners(partners).paths if partners else [])
    if not space.conditioned:
        return source_data(space, data) if generator.reads_data else None
    try:
        return source_conditions(space, data)
    except UserError as error:
        raise UserError(f"Give {'--prompts' if space.text else '--condition_data'}. Without that: {error}") from None
