"""The data that a run is measured on, and does not train on."""

import numpy as np

from common import backend
from common.classes import known_rows
from common.config import ValidationConfig
from common.data.base import Data
from common.data.recorded import held_out_data
from common.errors import UserError, notice
from common.rng import part

_FEWEST = 100  # samples of a set that can spare some


def hold_out(cfg: ValidationConfig, data: Data) -> tuple[Data, Data | None]:
    """The data to train on, and in the same space --val_data, or the held-out split, or a fixed part of `data`."""
    data, other = _split(cfg, data)
    cfg.only_with(cfg.eval_every, "--eval_every", "val_data")
    cfg.only_with(other or not cfg.eval_every, "data to validate on: --val_data, or a set of 100 or more", "eval_every")
    return data, other


def _split(cfg: ValidationConfig, data: Data) -> tuple[Data, Data | None]:
    if cfg.val_data.lower() == "none" or not (cfg.eval_every or cfg.held_out):
        cfg.held_out = 0
        return data, None
    other = _open(cfg.val_data, data)
    if cfg.held_out is None:  # the windows of a beatmap, and the slices of a scan, are too like their neighbours
        can_spare = not data.is_stream and data.space.kind in ("pictures", "arrays") and (data.size or 0) >= _FEWEST
        cfg.held_out = min(256, max(8, (data.size or 0) // 16)) if can_spare and not other else 0
    if other:
        backend.declare("val_data", other)
    if cfg.held_out:
        rows = part(data.size or 0, cfg.held_out)
        notice(f"{len(rows)} of the {data.size:,} {data.noun} are held out to validate. --val_data none trains on all.")
        data, other = data.subset(np.delete(np.arange(data.size or 0), rows)), other or data.subset(np.array(rows))
    return data, other


def _open(val_data: str, like: Data) -> Data | None:
    space = like.space
    if not (val_data or {"val", "test"} & set(like.other_splits)):
        return None
    try:
        data = held_out_data(space, val_data or None)
    except UserError as error:
        if val_data:
            raise
        notice(f"The held-out split cannot serve to validate. {error}")
        return None
    if space.classes and data.space.classes != space.classes:  # any other class is measured as the null class
        numbers = [space.num_classes if row is None else row for row in known_rows(data.space.classes, space.classes)]
        data = data.view(class_numbers=numbers or [space.num_classes])
    return data
