"""Opening a model's training data again, or other data in its place, and matching its classes to the model's."""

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
    """Opens the model's training data, or other `data`, as the model needs it and without augmentation.

    Other data may do without `labels`. The training data must be `unchanged` since the model learned from it.
    `typed` are data flags of the command, which win over the recorded ones unless they are unset.
    """
    cfg = _data_flags(space, data, flag, labels, **typed)
    source = space.source or Source(DataConfig())
    must_match = data is None and unchanged and source.fingerprint
    may_have_subset = split == "val" and source.held_out

    def read() -> tuple[Data | None, Data | None]:
        """Opens the training split and the held-out one, each only if it is needed."""
        needs_training = split != "val" or must_match or may_have_subset
        training = open_data(cfg, train=False, flag=flag) if needs_training else None
        validation = open_held_out(cfg, flag) if split == "val" else None
        return training, validation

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
    if training and may_have_subset:
        record = held_out.find_again(training, source)
        if record:
            validation = training.subset(record["rows"]).view(name=f"{training.name} (held out)")
    opened = validation if split == "val" else training
    if opened is None:
        raise UserError(f"--split val: {cfg.data} has no validation or test split, and the model held none of it out.")
    adopt_codec(opened, space.codec, flag)
    return opened


def _data_flags(space: Space, data: str | None, flag: str, labels: bool, **typed: Any) -> DataConfig:
    """Returns the data flags of the model's training, or for other `data`, just those that the model depends on."""
    cfg = space.source.flags if space.source else DataConfig()
    if data is not None:
        kept = ["kspace", "seq_len", "stride", "value_range"]
        if labels:
            kept.append("label_column")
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
    cfg.resolution = f"{height}x{width}"
    cfg.channels = channels
    cfg.known_classes = space.classes
    return cfg


def refuse_unusable(condition_data: str | None, space: Space) -> None:
    """Refuses --condition_data for a model that takes no conditioning images."""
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
    """Opens the data that a model was trained on, or other `data`, with the conditions that the model needs.

    Unless `condition_data` names others, the conditioning images are those of training. The other arguments are
    those of `source_data`.
    """
    refuse_unusable(condition_data, space)
    if backend.is_resuming() or backend.job.run.new_data:
        unchanged = False  # the run compares it with its own record
    opened = source_data(space, data, flag, split, labels=bool(space.classes), unchanged=unchanged, **typed)
    space.real_data = _with_conditions(opened, space, condition_data, flag, split)
    return space.real_data


def held_out_data(space: Space, data: str | None) -> Data:
    """Opens data to validate on: the held-out split of the model's own data or of `data`, or else all of `data`."""
    flag = "--val_data" if data else "--data"
    cfg = _data_flags(space, data, flag, labels=bool(space.classes))
    cfg.conditional = bool(space.classes)
    split = open_held_out(cfg, flag)
    if split:
        opened = split
    elif data:
        opened = open_data(cfg, train=False, flag=flag)
    else:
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
    if opened.chosen is not None:
        split = "train"  # a held-out subset lies in the training split
    folder = ConditionImages(condition_data, split or "train", opened) if space.condition_shape else None
    conditions = Conditions(opened, source.caption_column, folder, strict=False)
    if space.text:
        require_captions(conditions, f"Name other data with {flag}.")
    return conditions.attach(space.text, space.condition_shape)


def real_pictures(data: Data, space: Space, count: int, seed: int) -> Iterator[tuple[Tensor, Batch, Rng]]:
    """Yields this process's share of `count` random real images, as (images in [-1, 1], batch, rng).

    Each batch is in the model's space, and has the class numbers of `space`.
    """
    if space.kind == "arrays":
        raise UserError("--match needs a model of images, and this one is of arrays.")
    numbers = _class_numbers(data, space)
    device = PartialState().device

    def read() -> Iterator[tuple[Tensor, Batch, Rng]]:  # apart, so that the checks above do not wait for a first read
        for rows, raw in data.shares(32, min(count, data.size or count), spread=True):
            if raw is None:
                continue
            if numbers is not None:
                raw = raw._replace(labels=numbers[raw.labels])
            batch = data.prepare(raw, device)
            images = raw.x.to(device) / 127.5 - 1 if raw.x.dtype == torch.uint8 else space.codec.decode(batch.x)
            yield images, batch, Rng(seed, "real", positions=rows, device=device)

    return read()


def _class_numbers(data: Data, space: Space) -> Tensor | None:
    """Returns the model's number for each class of `data`. Mere numbers or synsets are matched by their order."""
    ours = space.classes
    theirs = data.space.classes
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
    sampled = (number for number, count in enumerate(space.class_counts or [1] * len(ours)) if count)
    if missing := [ours[number] for number in sampled if number not in present]:
        raise UserError(
            f"--match: {data.name} has no image of {len(missing)} of the model's {len(ours)} classes, such as "
            f"{missing[0]!r}, so nothing would keep those samples to their class. Give --data that has every class."
        )
    return torch.tensor(numbers)


def known_rows(classes: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Finds each class's index in `known`: by its name, or else by an alias or synset that only one of them has."""
    exact = {name: row for row, name in enumerate(known)}
    by_name = defaultdict(set)
    by_alias = defaultdict(set)
    for row, (name, others) in enumerate(zip(known, _imagenet_names(known), strict=True)):
        by_name[_plain(name)].add(row)
        for alias in (*name.split(","), *others):
            by_alias[_plain(alias)].add(row)

    def find(name: str) -> int | None:
        if name in exact:
            return exact[name]
        aliases = (by_alias[_plain(alias)] for alias in name.split(","))
        rows = by_name[_plain(name)] or set.intersection(*aliases)
        return min(rows) if len(rows) == 1 else None

    return list(map(find, classes))


def _imagenet_names(known: Sequence[str]) -> list[list[str]]:
    """Returns each class's synset and other names, if these are ImageNet's 1,000 in their usual order."""
    if len(known) == 1000:
        from timm.data import ImageNetInfo

        info = ImageNetInfo()
        names = [[info.index_to_label_name(i), *info.index_to_description(i).split(",")] for i in range(1000)]
        pairs = zip(known, names, strict=True)
        agree = sum(_plain(name.split(",")[0]) in map(_plain, aliases) for name, aliases in pairs)
        if agree > 900:  # lists of them differ in a few spellings
            return names
    return [[] for _ in known]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
