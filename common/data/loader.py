"""The order of training batches, and the workers that read them."""

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from accelerate import PartialState
from torch.utils.data import get_worker_info

from common.backend import loader_workers
from common.config import RunConfig
from common.data.base import Data, Example, Unreadable, collate
from common.data.workers import Workers
from common.errors import UserError
from common.interfaces import Batch
from common.rng import Rng, mix

_PATIENCE = 1000  # unreadable samples in a row that end a run


class Loader:
    """This process's share of each of `steps`, read ahead."""

    def __init__(self, data: Data, cfg: RunConfig, steps: range) -> None:
        count = 0 if data.in_memory and cfg.num_workers is None else loader_workers()
        pin = PartialState().device.type == "cuda"
        self._workers = Workers(data, _Steps(data, cfg, steps.start), steps, count, pin)
        self._data, self._step = data, steps.start - 1  # the last that was read
        self._shares: dict[int, Batch] = {}
        self._known, self._read = len(data.skipped), 0

    def share(self, step: int) -> Batch:
        """Steps come in order, though the last two may be asked for again."""
        while self._step < step:
            self._shares[self._step + 1] = batch = next(self._workers)
            if text := self._data.space.text:
                self._data.tally.update(filter(None, map(text.flaw, batch.context.text)))
            self._read += len(batch.x)
            lost = len(self._data.skipped) - self._known
            self._data.refuse_losses(lost, min(self._read + lost, self._data.size or sys.maxsize))
            self._shares.pop(self._step - 1, None)
            self._step += 1
        return self._shares[step]

    def close(self) -> None:
        self._workers.close()


class _Steps:
    """Reads this process's share of a step's batch."""

    def __init__(self, data: Data, cfg: RunConfig, first: int) -> None:
        self.data, self.seed, self.batch_size, self.first = data, cfg.seed, cfg.batch_size, first
        self.rank, self.processes = PartialState().process_index, PartialState().num_processes
        size = cfg.batch_size // self.processes
        self.positions = range(self.rank * size, (self.rank + 1) * size)

    def __call__(self, step: int) -> Batch:
        sources = [self._stream] * len(self.positions) if self.data.is_stream else self._indices(step)
        chances = Rng(self.seed, "augment", step, positions=self.positions).uniform(5).numpy()
        return collate([_first_readable(self.data, *pair) for pair in zip(sources, chances, strict=True)])

    def _indices(self, step: int) -> list[Iterator[int]]:
        """For each position, its sample and then others to stand in for it."""
        size, first = self.data.size or 0, (step - 1) * self.batch_size + self.positions.start

        def with_stand_ins(index: int) -> Iterator[int]:
            yield index
            yield from (mix(self.seed, step, index, attempt) % size for attempt in itertools.count())

        return list(map(with_stand_ins, indices(self.seed, size, first, len(self.positions))))

    @functools.cached_property
    def _stream(self) -> Iterator[Any]:
        """Each worker opens its own."""
        worker, workers = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        return self.data.endless(mix(self.seed, self.first), self.rank * workers + worker, self.processes * workers)


def indices(seed: int, size: int, first: int, count: int) -> list[int]:
    """Samples `first` to `first + count` of the endless sequence of shuffled epochs."""
    epochs, places = np.divmod(np.arange(first, first + count), size)
    pieces = [_permutation(seed, int(epoch), size)[places[epochs == epoch]] for epoch in np.unique(epochs)]
    return np.concatenate(pieces).tolist()


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.argsort(np.random.PCG64(mix(seed, "order", epoch)).random_raw(size))


def _first_readable(data: Data, records: Iterator[Any], chance: np.ndarray) -> Example:
    for record in itertools.islice(records, _PATIENCE):
        try:
            return data.read(record, chance)
        except Unreadable as error:
            data.skip(*error.args)
    raise UserError(f"{data.name}: {_PATIENCE} samples in a row could not be read. Is the data still there?")
