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

_PATIENCE = 1000  # this many unreadable samples in a row end a run


class Loader:
    """Reads ahead this process's share of the batch of each of `steps`."""

    def __init__(self, data: Data, cfg: RunConfig, steps: range) -> None:
        num_workers = 0 if data.in_memory and cfg.num_workers is None else loader_workers()
        pin_memory = PartialState().device.type == "cuda"
        self._workers = Workers(data, _StepReader(data, cfg, steps.start), steps, num_workers, pin_memory)
        self._data = data
        self._step = steps.start - 1  # the last that was read
        self._shares: dict[int, Batch] = {}
        self._skipped_before = len(data.skipped)
        self._samples_read = 0

    def share(self, step: int) -> Batch:
        """Returns a step's batch, on the host. Steps come in order, though the last two may be asked for again."""
        data = self._data
        while self._step < step:
            batch = next(self._workers)
            self._shares[self._step + 1] = batch
            if encoder := data.space.text:
                data.tally.update(filter(None, map(encoder.flaw, batch.context.text)))
            self._samples_read += len(batch.x)
            lost = len(data.skipped) - self._skipped_before
            data.refuse_losses(lost, min(self._samples_read + lost, data.size or sys.maxsize))
            self._shares.pop(self._step - 1, None)
            self._step += 1
        return self._shares[step]

    def close(self) -> None:
        self._workers.close()


class _StepReader:
    """Reads this process's share of one step's batch. Each worker has a copy."""

    def __init__(self, data: Data, cfg: RunConfig, first_step: int) -> None:
        self.data = data
        self.seed = cfg.seed
        self.batch_size = cfg.batch_size
        self.first_step = first_step
        self.rank = PartialState().process_index
        self.processes = PartialState().num_processes
        size = cfg.batch_size // self.processes
        self.positions = range(self.rank * size, (self.rank + 1) * size)

    def __call__(self, step: int) -> Batch:
        sources = [self._stream] * len(self.positions) if self.data.is_stream else self._indices(step)
        chances = Rng(self.seed, "augment", step, positions=self.positions).uniform(5).numpy()
        return collate([_first_readable(self.data, *pair) for pair in zip(sources, chances, strict=True)])

    def _indices(self, step: int) -> list[Iterator[int]]:
        """Returns, for each position, the index of its sample and then others to stand in if that is unreadable."""
        size = self.data.size or 0
        first = (step - 1) * self.batch_size + self.positions.start

        def with_stand_ins(index: int) -> Iterator[int]:
            yield index
            yield from (mix(self.seed, step, index, attempt) % size for attempt in itertools.count())

        return list(map(with_stand_ins, indices(self.seed, size, first, len(self.positions))))

    @functools.cached_property
    def _stream(self) -> Iterator[Any]:
        """The stream's records for this worker. It is opened on first use, so that each worker has its own."""
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        seed = mix(self.seed, self.first_step)
        return self.data.endless(seed, self.rank * workers + worker, self.processes * workers)


def indices(seed: int, size: int, first: int, count: int) -> list[int]:
    """Returns `count` indices, from the `first` on, of the endless sequence of shuffled epochs."""
    epochs, positions = np.divmod(np.arange(first, first + count), size)
    pieces = [_permutation(seed, int(epoch), size)[positions[epochs == epoch]] for epoch in np.unique(epochs)]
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
