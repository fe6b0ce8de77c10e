"""What a command may ask of a generator: its settings, labels, and the data or conditions that it needs."""

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import torch
from accelerate import PartialState
from torch import Tensor

from common import backend, privacy
from common.classes import known_rows
from common.config import DataConfig, from_dict
from common.data import adopt_codec, open_data, open_held_out
from common.data.annotations.conditioning import Partners
from common.data.conditioned import Conditioned, Inputs, refuse_misread, require_captions
from common.errors import UserError, notice
from common.interfaces import Batch, Data, Generator, LabelError, Sampling, Space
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
    if steps := getattr(generator, "usual_steps", {}).get(asked.sampler):  # another sampler may need more
        defaults = dataclasses.replace(defaults, steps=steps)
    sampling = dataclasses.replace(defaults, **{name: v for name, v in vars(asked).items() if v is not None})
    if check := getattr(generator, "check_sampling", None):
        check(sampling)
    return sampling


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


def source_data(
    space: Space,
    data: str | None,
    flag: str = "--data",
    split: str | None = None,
    *,
    labels: bool = False,
    unchanged: bool = True,
) -> Data:
    """The model's training data, or other `data`, opened as the model needs it and without augmentation.

    Other data may do without `labels`. The training data must be `unchanged` since the model learned from it.
    """
    cfg = _reading(space, data, flag, labels)
    check = data is None and unchanged and (space.source or {}).get("fingerprint")

    def read(held_out: bool) -> Data | None:
        return open_held_out(cfg, flag) if held_out else open_data(cfg, train=False, flag=flag)

    try:
        opened = read(split == "val")
        trained_on = read(False) if check and split == "val" else opened
    except UserError as error:
        if data is None:
            raise UserError(f"The training data cannot be opened, so name it with {flag}. ({error})") from None
        if labels or not isinstance(error, LabelError):
            raise
        cfg.conditional = False
        opened = trained_on = read(split == "val")
    if opened is None or trained_on is None:
        raise UserError(f"--split val: {cfg.data} has no validation or test split.")
    if check and backend.on_main(trained_on.fingerprint).contents.get("samples") != check:
        raise UserError(
            f"The files of {trained_on.name} have changed since this model was trained on them. Name the data with "
            f"{flag}: where the old files are now, or to take today's, {flag} {shlex.quote(cfg.data)}."
        )
    adopt_codec(opened, space.codec, flag)
    return opened


def _reading(space: Space, data: str | None, flag: str, labels: bool) -> DataConfig:
    """The data flags of the model's training, or for other `data`, those of them that the model itself depends on."""
    source = space.source or {}
    cfg = from_dict(DataConfig, source)
    if data is not None:
        kept = ("kspace", "seq_len", "stride", "value_range", *["label_column"] * labels)
        cfg = DataConfig(data=data, **{name: getattr(cfg, name) for name in kept})
        cfg.data_config = source.get("reference_config", "")
    cfg.metadata = source.get("reference_metadata", cfg.metadata)
    cfg.max_skipped = source.get("reference_max_skipped", cfg.max_skipped)
    if data is None and not space.source:
        raise UserError(f"This model does not record its training data. Name the data with {flag}.")
    if privacy.is_withheld(cfg.data) or privacy.is_withheld(cfg.metadata):
        raise UserError(
            f"Name the training data with {flag}. Only the run's own folder knows where it lies, and of a URL, "
            "not its password or query."
        )
    channels, height, width = space.codec.image_shape
    cfg.resolution, cfg.channels, cfg.known_classes = f"{height}x{width}", channels, space.classes
    return cfg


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
    unchanged: bool = True,
) -> Data:
    """`source_data`, with any conditions that the model needs. Unset, the `partners` are those of its training."""
    source = (space.source or {}) | ({"reference_metadata": metadata} if metadata else {})
    _refuse_unusable(partners, space)
    unchanged = unchanged and not (backend.is_resuming() or backend.job.new_data)  # a run compares it with its own
    reading = dataclasses.replace(space, source=source)
    opened = source_data(reading, data, flag, split, labels=bool(space.classes), unchanged=unchanged)
    opened = _with_conditions(opened, reading, partners, flag, split)
    backend.declare("data", opened)
    return opened


def held_out_data(space: Space, data: str | None) -> Data:
    """As a model in training needs it: the held-out split of its own data or of `data`, or else all of `data`."""
    flag = "--val_data" if data else "--data"
    cfg = _reading(space, data, flag, labels=bool(space.classes))
    cfg.conditional = bool(space.classes)
    held_out = open_held_out(cfg, flag)
    if not (opened := held_out or (open_data(cfg, train=False, flag=flag) if data else None)):
        raise UserError(f"{cfg.data} has no validation or test split.")
    adopt_codec(opened, space.codec, flag)
    return _with_conditions(opened, space, None, flag, "val" if held_out else None)


def _with_conditions(opened: Data, space: Space, partners: str | None, flag: str, split: str | None) -> Data:
    source = space.source or {}
    if space.conditioned:
        partners = os.path.abspath(os.path.expanduser(partners)) if partners else source["partners"]
        if privacy.is_withheld(partners):
            raise UserError("Name the conditioning images with --condition_data. Only a run's folder knows of them.")
        how = {name: source[name] for name in ("caption_column", "partner_range", "condition_kind") if name in source}
        opened.space.source = (opened.space.source or {}) | how | {"partners": partners, "conditional": False}
        folder = Partners(str(partners), split or "train", opened) if space.partner else None
        opened = Conditioned(opened, source["caption_column"], folder, strict=False)
        opened.settle(space.text, space.partner)
        if space.text:
            require_captions(opened, f"Name other data with {flag}.")
    return opened


def _class_numbers(data: Data, space: Space) -> Tensor | None:
    """The model's number for each class of `data`. Names that are only numbers or synsets are taken in their order."""
    ours, theirs = space.classes, data.space.classes
    if not ours:
        return None
    numbers = known_rows(theirs, ours)
    nameless = all(re.fullmatch(r"n\d{8}", name) for name in theirs) or any(map(_only_numbered, (ours, theirs)))
    if None in numbers and nameless and len(ours) == len(theirs):
        notice(f"The classes of {data.name} are taken for the model's, in order: {theirs[0]!r} for {ours[0]!r}.")
        numbers = list(range(len(ours)))
    if None in numbers:
        raise UserError(
            f"--match: {data.name} has the class {theirs[numbers.index(None)]!r}, and the model has none of that "
            f"name among its {len(ours)}, such as {ours[0]!r}. Give --data pictures of just the model's classes."
        )
    present = {number for number, count in zip(numbers, data.space.class_counts, strict=True) if count}
    drawn = (number for number, count in enumerate(space.class_counts or [1] * len(ours)) if count)
    if missing := [ours[number] for number in drawn if number not in present]:
        raise UserError(
            f"--match: {data.name} has no picture of {len(missing)} of the model's {len(ours)} classes, such as "
            f"{missing[0]!r}, so nothing would keep those samples to their class. Give --data that has every class."
        )
    return torch.tensor(numbers)


def _only_numbered(classes: list[str]) -> bool:
    return classes == list(map(str, range(len(classes))))


def real_pictures(data: Data, space: Space, count: int, seed: int) -> Iterator[tuple[Tensor, Batch, Rng]]:
    """This process's share of a random part of `data`: pictures in [-1, 1], and batches with `space`'s labels."""
    if space.kind == "arrays":
        raise UserError("--match needs a model of pictures, and this one is of arrays.")
    numbers, device = _class_numbers(data, space), PartialState().device

    def read() -> Iterator[tuple[Tensor, Batch, Rng]]:
        for rows, raw in data.shares(32, min(count, data.size or count), spread=True):
            if raw:
                batch = data.prepare(raw if numbers is None else raw._replace(labels=numbers[raw.labels]), device)
                images = raw.x.to(device) / 127.5 - 1 if data.holds_pictures else space.codec.decode(batch.x)
                yield images, batch, Rng(seed, "real", positions=rows, device=device)

    return read()


def choose_inputs(
    generator: Generator, space: Space, data: str | None, prompts: Sequence[str], partners: str | None, cut: bool
) -> Data | None:
    """What a command's samples are made for: its own prompts and partners, or else `data`, if the model needs any.

    With `cut`, a prompt that is too long for the model may be cut.
    """
    if prompts and not space.text:
        raise UserError("--prompts: this model was trained without --text_encoder, and cannot read them.")
    if broken := [prompt for prompt in prompts if re.search("[\ud800-\udfff]", prompt)]:
        raise UserError(f"--prompts {ascii(broken[0])} is not UTF-8. Set your terminal to that, or use --prompt_file.")
    _refuse_unusable(partners, space)
    if prompts or partners:
        if (space.text and not prompts) or (space.partner and not partners):
            raise UserError("This model takes both --prompts and --condition_data. Give both, or neither.")
        if space.text:
            refuse_misread(prompts, space.text, cut)
        return Inputs(space, prompts, Partners(partners).paths if partners else [])
    if not space.conditioned:
        return source_data(space, data, unchanged=False) if generator.reads_data else None
    try:
        opened = source_conditions(space, data, unchanged=False)
    except UserError as error:
        raise UserError(f"Give {'--prompts' if space.text else '--condition_data'}. Without that: {error}") from None
    return opened if data is None else with_readable_captions(opened, cut)


def with_readable_captions(data: Data, cut: bool) -> Data:
    """For data that the model was not trained on: all but a few of its captions must be read whole."""
    if isinstance(data, Conditioned) and data.space.text:
        refuse_misread(data.survey(), data.space.text, cut, share=0.05)
    return data
