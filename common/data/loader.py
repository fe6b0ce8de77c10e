"""The order of training batches, and the workers that read them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from accelerate import PartialState
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from common.backend import loader_workers
from common.config import RunConfig
from common.errors import UserError
from common.interfaces import Batch, Data, Example, Unreadable, collate
from common.interfaces.workers import Workers
from common.rng import Rng, mix

_PATIENCE = 1000  # unreadable samples in a row that end a run


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.argsort(np.random.PCG64(mix(seed, "order", epoch)).random_raw(size))


def indices(seed: int, size: int, first: int, count: int) -> list[int]:
    """Samples `first` to `first + count` of the endless sequence of shuffled epochs."""
    epochs, places = np.divmod(np.arange(first, first + count), size)
    pieces = [_permutation(seed, int(epoch), size)[places[epochs == epoch]] for epoch in np.unique(epochs)]
    return np.concatenate(pieces).tolist()


def _first_readable(data: Data, records: Iterator[Any], chance: np.ndarray) -> Example:
    for record in itertools.islice(records, _PATIENCE):
        try:
            return data.read(record, chance)
        except Unreadable as error:
            data.skip(*error.args)
    raise UserError(f"{data.name}: {_PATIENCE} samples in a row could not be read. Is the data still there?")


class _Steps(Dataset[Any]):
    """Item `step` is one process's share of that step's batch, and the files newly skipped for it."""

    def __init__(self, data: Data, seed: int, batch_size: int, rank: int, processes: int) -> None:
        self.data, self.seed, self.batch_size, self.rank, self.processes = data, seed, batch_size, rank, processes
        self.positions = range(rank * batch_size // processes, (rank + 1) * batch_size // processes)

    def __getitem__(self, step: int) -> Any:
        size = self.data.size or 0
        chosen = indices(self.seed, size, (step - 1) * self.batch_size + self.positions.start, len(self.positions))
        return self.read(step, [self._with_stand_ins(index, step, size) for index in chosen])

    def _with_stand_ins(self, index: int, step: int, size: int) -> Iterator[int]:
        yield index
        yield from (mix(self.seed, step, index, attempt) % size for attempt in itertools.count())

    def read(self, step: int, sources: list[Iterator[Any]]) -> Any:
        chances = Rng(self.seed, "augment", step, positions=self.positions).uniform(5).numpy()
        known = len(self.data.skipped)
        try:
            examples = [_first_readable(self.data, *pair) for pair in zip(sources, chances, strict=True)]
        except UserError as error:
            return str(error)
        return collate(examples), list(itertools.islice(self.data.skipped.items(), known, None))


class _Stream(IterableDataset[Any]):
    def __init__(self, steps: _Steps, first: int) -> None:
        self.steps, self.first = steps, first

    def __iter__(self) -> Iterator[Any]:
        steps, info = self.steps, get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        records = steps.data.endless(
            mix(steps.seed, self.first), steps.rank * workers + worker, steps.processes * workers
        )
        for step in itertools.count(self.first + worker, workers):
            yield steps.read(step, [records] * len(steps.positions))


class Loader:
    """This process's share of each of `steps`, read ahead."""

    def __init__(self, data: Data, cfg: RunConfig, steps: range) -> None:
        state = PartialState()
        count = 0 if data.in_memory and cfg.num_workers is None else loader_workers()
        items = _Steps(data, cfg.seed, cfg.batch_size, state.process_index, state.num_processes)
        source, keys = (_Stream(items, steps.start), None) if data.is_stream else (items, steps)
        self._workers = Workers(source, keys, count, data.name, pin=state.device.type == "cuda")
        self._data, self._step = data, steps.start - 1  # the last that was read
        self._shares: dict[int, Batch] = {}

    def share(self, step: int) -> Batch:
        """Steps come in order, though the last two may be asked for again."""
        while self._step < step:
            self._shares[self._step + 1] = self._next()
            self._shares.pop(self._step - 1, None)
            self._step += 1
        return self._shares[step]

    def _next(self) -> Batch:
        batch, skipped = next(self._workers)
        for name, reason in skipped:
            self._data.skip(name, reason)
        self._data.count_flaws(batch)
        return batch

    def close(self) -> None:
        self._workers.close()
