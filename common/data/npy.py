"""An .npy file of samples in any unit and with any number of channels, read from disk as needed."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import files
from common.backend import autocast, to_device
from common.codecs import Fields, fields_of
from common.config import ImageConfig
from common.data.arrays import Arrays
from common.data.base import Data, Example, choose_size
from common.data.decoding import refuse_fill
from common.errors import UserError, brief, notice
from common.interfaces import Batch, Space

_SCANNED = 1 << 27  # values that are read at the start, for each channel's mean and std


def open_npy(path: Path, cfg: ImageConfig, train: bool) -> Data:
    """Open an .npy as images if it holds uint8 of one or three channels, and otherwise as a set of fields."""
    array = _map(path)
    if array.dtype.kind not in "fiub" or not 2 <= array.ndim <= 4 or not array.size:
        raise UserError(
            f"{path} holds {array.dtype} {array.shape}. Give real numbers: a first axis for the samples, one or two "
            "for their extent, and perhaps one for channels. Complex numbers become two channels."
        )
    if array.dtype == np.uint8 and array.ndim > 2:
        axes = _find_axes(path, array.shape[1:], None)
        if "h" in axes:
            pixels = Fields.arrange(array, axes)
            if pixels.shape[1] in (1, 3):
                return Arrays(str(path), [path], pixels.transpose(0, 2, 3, 1), None, cfg, train)
    return FieldSet(path, _find_axes(path, array.shape[1:], cfg.channels), cfg, train)


class FieldSet(Data):
    """Samples of real numbers, such as physical fields or signals.

    `load` standardises them by the mean and std in the space's codec, so a model's own units apply to other files too.
    """

    noun = "arrays"
    holds_images = False

    def __init__(self, path: Path, axes: str, cfg: ImageConfig, train: bool) -> None:
        super().__init__()
        self.name = str(path)
        self.path = path
        self.axes = axes
        self.flip = cfg.flip
        self.size, *shape = self.array.shape
        if cfg.resolution not in ("", "own") and list(choose_size(cfg.resolution, set(), train)) != shape[1:]:
            raise UserError(f"{path} is of {shape[1]}x{shape[2]}, not {cfg.resolution}. Arrays are not resized.")
        if train:
            notice(f"{path}: a sample's axes are taken as '{axes}'. If the channels are elsewhere, set --channels.")
        self.space = Space(Fields(shape, axes, *self._moments()))

    @functools.cached_property
    def array(self) -> np.ndarray:
        return Fields.arrange(_map(self.path), self.axes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "array"}  # a worker maps it again

    def _sample(self, row: int) -> np.ndarray:
        sample = np.array(self.array[row], np.float64)
        if not np.isfinite(sample).all():
            channel = np.argwhere(~np.isfinite(sample))[0, 0]
            count = sum(not np.isfinite(other).all() for other in self.array)
            raise UserError(f"{self.path}: sample {row} has NaN or inf in channel {channel}. Mend all {count:,} such.")
        for channel in sample:
            refuse_fill(channel, f"{self.path}: sample {row}")
        return sample

    def _moments(self) -> tuple[list[float], list[float]]:
        """Estimate each channel's mean and std on a random subset. They are rounded, so that all machines agree."""
        count = min(len(self.array), max(16, _SCANNED // self.array[0].size))
        origin = self._sample(0)[:, :1, :1]  # sums about a typical value lose no precision to a large mean
        sums = np.zeros((2, len(origin)))
        for row in self.selection(count, spread=True):
            sample = self._sample(row) - origin
            sums += sample.mean(axis=(1, 2)), np.square(sample).mean(axis=(1, 2))
        offset, square = sums / count
        mean = origin.flatten() + offset
        std = [float(f"{value:.4g}") for value in np.sqrt(np.maximum(square - offset**2, 0))]
        return [round(m / s, 4) * s if s else m for m, s in zip(mean.tolist(), std, strict=True)], std

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        units = fields_of(self.space.codec)
        assert units, "arrays are only put in a space of arrays"
        x = units.standardise(self._sample(record))
        return Example(x[..., ::-1] if self.flip and chance is not None and chance[0] < 0.5 else x)

    def content(self, record: int) -> bytes:
        return self._sample(record).tobytes()  # in its own units, which do not follow the rest of the set

    def prepare(self, batch: Batch, device: torch.device, rng: Any = None) -> Batch:
        batch = batch.map(lambda tensor: to_device(tensor, device))
        with autocast():
            return batch._replace(x=self.space.codec.encode(batch.x))

    def files(self) -> list[Path]:
        return [self.path]


def _map(path: Path) -> np.ndarray:
    try:
        return files.retried(lambda: np.load(path, mmap_mode="r", allow_pickle=False), path)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be read as an array of numbers: {brief(error)}.") from None


def _find_axes(path: Path, shape: tuple[int, ...], channels: int | None) -> str:
    """Guess the order of a sample's axes, such as 'chw': the likeliest one that has that many `channels`."""
    if len(shape) == 3:
        channels_last = shape[0] == shape[1] != shape[2] or (shape[1] != shape[2] and shape[2] < shape[0])
        choices = ["hwc", "chw"] if channels_last else ["chw", "hwc"]
    elif len(shape) == 2:
        as_signal = ["cw", "wc"] if shape[0] <= shape[1] else ["wc", "cw"]
        is_narrow = min(shape) <= 16 and max(shape) >= 4 * min(shape)
        choices = [*as_signal, "hw"] if is_narrow else ["hw", *as_signal]
    else:
        choices = ["w"]
    for axes in choices:
        if channels in (None, shape[axes.index("c")] if "c" in axes else 1):
            return axes
    raise UserError(f"--channels {channels}: the samples in {path} are {shape}, with no such axis.")
