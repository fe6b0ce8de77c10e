"""The data that a run is measured on, and does not train on."""

import contextlib

import numpy as np

from common import backend, files
from common.config import RunConfig, ValidationConfig
from common.data import held_out
from common.data.base import Data, Unreadable
from common.data.recorded import held_out_data, known_rows
from common.errors import UserError, notice
from common.interfaces import HeldOut, Input, Source

_SEARCHED = 2048  # this many held-out samples are searched for those of the classes that training has


def hold_out(cfg: ValidationConfig, data: Data) -> tuple[Data, Data | None]:
    """Returns the data to train on, and the data to validate on or None, both in the same space.

    The second is --val_data, or else the data's held-out split, or else a subset that is taken out of `data`.
    """
    wanted = cfg.val_data.lower() != "none"
    validation = _open(cfg.val_data, data) if wanted and cfg.eval_every else None
    if validation:
        data.space.inputs.append(Input("val_data", backend.on_main(validation.digest)))

    record = _subset(cfg, data, needed=bool(cfg.eval_every) and not validation) if wanted else None
    rows = record["rows"] if record else []
    cfg.held_out = len(rows)
    if record and rows:
        notice(f"{len(rows)} of the {data.size:,} {data.noun} are held out to validate. --val_data none trains on all.")
        data.space.update_source(held_out=record)
        if not validation:
            validation = data.subset(rows)
            data.space.inputs.append(Input("val_data", files.digest(sorted(record["digests"]))))
        data = data.subset(np.delete(np.arange(data.size or 0), rows))

    cfg.only_with(cfg.eval_every or not wanted, "--eval_every", "val_data")
    cfg.only_with(validation or not cfg.eval_every, "data to validate on, which --val_data can name", "eval_every")
    return data, validation


def _subset(cfg: ValidationConfig, data: Data, needed: bool) -> HeldOut | None:
    """Decides which subset to hold out, if any. A run keeps the choice that it made at its start, even that of none."""
    if cfg.past_source is not None:
        past = Source.restore(cfg.past_source)
        if not (past and past.held_out):
            return None
        if record := held_out.find_again(data, past):
            return record
        if not past.held_out["digests"]:  # a new choice would take samples that were trained on
            notice("This run knows its held-out samples only by their positions, which have changed. It trains on all.")
            return None
        notice(f"None of the samples that were held out is found in {data.name}, so it counts as other data.")
    is_paper = isinstance(cfg, RunConfig) and cfg.recipe == "paper"  # the papers train on everything
    are_independent = data.space.kind in ("pictures", "arrays")  # a beatmap's windows or a scan's slices are too alike
    if not needed or is_paper or not are_independent or data.is_stream or (data.size or 0) < held_out.FEWEST:
        return None
    record = held_out.choose(data)
    if not record["rows"]:
        notice(f"Nothing is held out to validate: {data.name} has too few different {data.noun}, in all or in a class.")
    return record


def _open(val_data: str, training: Data) -> Data | None:
    """Opens --val_data, or else the held-out split. An unusable split is only reported, since nobody asked for it."""
    if not (val_data or {"val", "test"} & set(training.other_splits)):
        return None
    try:
        data = held_out_data(training.space, val_data or None)
        if held_out.is_largely_in(data, training):
            raise UserError(f"Most of {data.name} is in the training data too. Give --val_data other data, or 'none'.")
        return _with_classes_of(training, data)
    except UserError as error:
        if val_data:
            raise
        notice(f"The held-out split cannot serve to validate. {error}")
        return None


def _with_classes_of(training: Data, data: Data) -> Data:
    """Returns `data` with the model's class numbers, and without the classes that the model lacks."""
    classes = training.space.classes
    if not classes or data.space.classes == classes:
        return data
    if not data.space.classes:
        notice(f"{data.name} has no classes, so val_loss measures the model without them.")
        return data.view(class_numbers=[len(classes)])  # the null class

    numbers = known_rows(data.space.classes, classes)
    if None in numbers:
        unknown = data.space.classes[numbers.index(None)]
        lacking = f"{numbers.count(None):,} of the classes of {data.name} are not trained on, such as {unknown!r}"
        rows = []
        if not data.is_stream:  # a stream has no subsets
            for row in data.random_subset(_SEARCHED):
                with contextlib.suppress(Unreadable):
                    if numbers[data.read(row).label] is not None:
                        rows.append(row)
        if not rows:
            raise UserError(f"{lacking}. Give --val_data the training data's classes, or 'none'.")
        notice(f"{lacking}. Validation leaves them out.")
        data = data.subset(rows)
    return data.view(class_numbers=numbers)
