"""The data that a model records, opened again as the model needs it, or other data in its place."""

import dataclasses
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor

from common import backend, privacy
from common.config import DataConfig
from common.data import adopt_codec, held_out, open_data, open_held_out
from common.data.base import Data, LabelError
from common.data.conditions import ConditionImages, Conditions, require_captions
from common.errors import UserError, notice
from common.interfaces import Batch, Source, Space
from common.rng import Rng


def source_data(
    space: Space,
    data: str | None,
    flag: str = "--data",
    split: str | None = None,
    *,
    labels: bool = False,
    unchanged: bool = True,
    **typed: Any,
) -> Data:
    """The model's training data, or other `data`, opened as the model needs it and without augmentation.

    Other data may do without `labels`. The training data must be `unchanged` since the model learned from it.
    `typed` are data flags of the command, which win over the recorded ones unless they are unset.
    """
    cfg = _reading(space, data, flag, labels, **typed)
    source = space.source or Source(DataConfig())
    must_match = data is None and unchanged and source.fingerprint
    may_have_subset = split == "val" and source.held_out

    def read() -> tuple[Data | None, Data | None]:
        """The training split and the held-out one, each only if it is needed."""
        needs_training = split != "val" or must_match or may_have_subset
        training = open_data(cfg, train=False, flag=flag) if needs_training else None
        return training, open_held_out(cfg, flag) if split == "val" else None

    try:
        training, validation = read()
    except UserError as error:
        if data is None:
            raise UserError(f"The training data cannot be opened, so name it with {flag}. ({error})") from None
        if labels or not isinstance(error, LabelError):
            raise
        cfg.conditional = False
        training, validation = read()
    if training and must_match and not backend.on_main(lambda: held_out.is_source(training, source)):
        raise UserError(
            f"The files of {training.name} have changed since this model was trained on them. Name the data with "
            f"{flag}: where the old files are now, or to take today's, {flag} {shlex.quote(cfg.data)}."
        )
    if training and may_have_subset and (record := held_out.find_again(training, source)):
        validation = training.subset(record["rows"]).view(name=f"{training.name} (held out)")
    opened = validation if split == "val" else training
    if opened is None:
        raise UserError(f"--split val: {cfg.data} has no validation or test split, and the model held none of it out.")
    adopt_codec(opened, space.codec, flag)
    return opened


def _reading(space: Space, data: str | None, flag: str, labels: bool, **typed: Any) -> DataConfig:
    """The data flags of the model's training, or for other `data`, those of them that the model itself depends on."""
    cfg = space.source.flags if space.source else DataConfig()
    if data is not None:
        kept = ("kspace", "seq_len", "stride", "value_range", *["label_column"] * labels)
        cfg = DataConfig(data=data, **{name: getattr(cfg, name) for name in kept})
    cfg = dataclasses.replace(cfg, **{name: value for name, value in typed.items() if value not in (None, "")})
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


def refuse_unusable(condition_data: str | None, space: Space) -> None:
    if condition_data and not space.condition_shape:
        raise UserError("--condition_data: this model was trained without conditioning images. Leave it out.")


def source_conditions(
    space: Space,
    data: str | None = None,
    condition_data: str | None = None,
    flag: str = "--data",
    split: str | None = None,
    *,
    unchanged: bool = True,
    **typed: Any,
) -> Data:
    """`source_data`, with any conditions that the model needs. Unset, its conditioning images are those of training."""
    refuse_unusable(condition_data, space)
    if backend.is_resuming() or backend.job.run.new_data:
        unchanged = False  # the run compares it with its own record
    opened = source_data(space, data, flag, split, labels=bool(space.classes), unchanged=unchanged, **typed)
    space.real_data = _with_conditions(opened, space, condition_data, flag, split)
    return space.real_data


def held_out_data(space: Space, data: str | None) -> Data:
    """As a model in training needs it: the held-out split of its own data or of `data`, or else all of `data`."""
    flag = "--val_data" if data else "--data"
    cfg = _reading(space, data, flag, labels=bool(space.classes))
    cfg.conditional = bool(space.classes)
    split = open_held_out(cfg, flag)
    if not (opened := split or (open_data(cfg, train=False, flag=flag) if data else None)):
        raise UserError(f"{cfg.data} has no validation or test split.")
    adopt_codec(opened, space.codec, flag)
    return _with_conditions(opened, space, None, flag, "val" if split else None)


def _with_conditions(opened: Data, space: Space, condition_data: str | None, flag: str, split: str | None) -> Data:
    if not space.conditioned:
        return opened
    source = space.source or Source(DataConfig())
    condition_data = os.path.abspath(os.path.expanduser(condition_data)) if condition_data else source.condition_data
    if privacy.is_withheld(condition_data):
        raise UserError("Name the conditioning images with --condition_data. Only a run's folder knows of them.")
    assert opened.space.source
    opened.space.source = dataclasses.replace(
        source,
        flags=dataclasses.replace(opened.space.source.flags, conditional=False),
        fingerprint=None,
        held_out=None,
        condition_data=condition_data,
    )
    split = split if opened.chosen is None else "train"  # a held-out subset lies in the training split
    folder = ConditionImages(condition_data, split or "train", opened) if space.condition_shape else None
    conditions = Conditions(opened, source.caption_column, folder, strict=False)
    if space.text:
        require_captions(conditions, f"Name other data with {flag}.")
    return conditions.attach(space.text, space.condition_shape)


def real_pictures(data: Data, space: Space, count: int, seed: int) -> Iterator[tuple[Tensor, Batch, Rng]]:
    """This process's share of a random part of `data`: images in [-1, 1], and batches with `space`'s labels."""
    if space.kind == "arrays":
        raise UserError("--match needs a model of images, and this one is of arrays.")
    numbers, device = _class_numbers(data, space), PartialState().device

    def read() -> Iterator[tuple[Tensor, Batch, Rng]]:
        for rows, raw in data.shares(32, min(count, data.size or count), spread=True):
            if raw:
                batch = data.prepare(raw if numbers is None else raw._replace(labels=numbers[raw.labels]), device)
                images = raw.x.to(device) / 127.5 - 1 if raw.x.dtype == torch.uint8 else space.codec.decode(batch.x)
                yield images, batch, Rng(seed, "real", positions=rows, device=device)

    return read()


def _class_numbers(data: Data, space: Space) -> Tensor | None:
    """The model's number for each class of `data`. Names that are only numbers or synsets are taken in their order."""
    ours, theirs = space.classes, data.space.classes
    if not ours:
        return None
    numbers = known_rows(theirs, ours)
    numbered = list(map(str, range(len(ours))))
    nameless = all(re.fullmatch(r"n\d{8}", name) for name in theirs) or numbered in (ours, theirs)
    if None in numbers and nameless and len(ours) == len(theirs):
        notice(f"The classes of {data.name} are taken for the model's, in order: {theirs[0]!r} for {ours[0]!r}.")
        numbers = list(range(len(ours)))
    if None in numbers:
        raise UserError(
            f"--match: {data.name} has the class {theirs[numbers.index(None)]!r}, and the model has none of that "
            f"name among its {len(ours)}, such as {ours[0]!r}. Give --data images of just the model's classes."
        )
    present = {number for number, count in zip(numbers, data.space.class_counts, strict=True) if count}
    drawn = (number for number, count in enumerate(space.class_counts or [1] * len(ours)) if count)
    if missing := [ours[number] for number in drawn if number not in present]:
        raise UserError(
            f"--match: {data.name} has no image of {len(missing)} of the model's {len(ours)} classes, such as "
            f"{missing[0]!r}, so nothing would keep those samples to their class. Give --data that has every class."
        )
    return torch.tensor(numbers)


def known_rows(classes: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Each class's index in `known`: by its name, or else by an alias or synset that only one of them has."""
    exact, by_name, by_alias = {name: row for row, name in enumerate(known)}, defaultdict(set), defaultdict(set)
    for row, (name, others) in enumerate(zip(known, _imagenet_names(known), strict=True)):
        by_name[_plain(name)].add(row)
        for alias in (*name.split(","), *others):
            by_alias[_plain(alias)].add(row)

    def find(name: str) -> int | None:
        aliases = (by_alias[_plain(alias)] for alias in name.split(","))
        rows = {exact[name]} if name in exact else by_name[_plain(name)] or set.intersection(*aliases)
        return min(rows) if len(rows) == 1 else None

    return list(map(find, classes))


def _imagenet_names(known: Sequence[str]) -> list[list[str]]:
    """Each class's synset and other names, if these are ImageNet's 1,000 in their usual order."""
    if len(known) == 1000:
        from timm.data import ImageNetInfo

        info = ImageNetInfo()
        names = [[info.index_to_label_name(i), *info.index_to_description(i).split(",")] for i in range(1000)]
        agree = sum(_plain(own.split(",")[0]) in map(_plain, each) for own, each in zip(known, names, strict=True))
        if agree > 900:  # lists of them differ in a few spellings
            return names
    return [[] for _ in known]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
