"""The order of training batches, and the workers that read them."""

import functools
import itertools
import multiprocessing.connection
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from common.backend import cores_per_process
from common.config import RunConfig
from common.errors import UserError, brief
from common.interfaces import Batch, Data, Example, Unreadable, collate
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
        except UserError as error:  # as a value, or the DataLoader would put a traceback in its message
            return str(error), []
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


def _start_worker(_: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the trainer needs its workers until it has saved
        signal.signal(number, signal.SIG_IGN)


def _unchanged(item: Any) -> Any:
    return item


class Loader:
    """This process's share of each of `steps`, read ahead."""

    def __init__(self, data: Data, cfg: RunConfig, steps: range) -> None:
        state, workers = PartialState(), cfg.num_workers
        if workers is None:
            cores = cores_per_process()
            workers = 0 if data.in_memory else min(8, cores // 4 if state.device.type == "cpu" else cores)
        items = _Steps(data, cfg.seed, cfg.batch_size, state.process_index, state.num_processes)
        loader = DataLoader(
            _Stream(items, steps.start) if data.is_stream else items, sampler=None if data.is_stream else steps,
            batch_size=None, collate_fn=_unchanged, num_workers=workers, worker_init_fn=_start_worker,
            pin_memory=state.device.type == "cuda", generator=torch.Generator(),
        )  # fmt: skip
        self._data, self._step = data, steps.start - 1  # the last that was read
        self._shares: dict[int, Batch] = {}
        self._iterator: Iterator[Any] = iter(loader)
        self._workers = getattr(self._iterator, "_workers", [])
        if self._workers and threading.current_thread() is threading.main_thread():
            # torch's handler would raise wherever a worker's death finds us, even halfway through an update.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def share(self, step: int) -> Batch:
        """Steps come in order, though the last two may be asked for again."""
        while self._step < step:
            self._shares[self._step + 1] = self._next()
            self._shares.pop(self._step - 1, None)
            self._step += 1
        return self._shares[step]

    def _next(self) -> Batch:
        try:
            batch, skipped = next(self._iterator)
        except (RuntimeError, OSError, EOFError) as error:
            if not multiprocessing.connection.wait([worker.sentinel for worker in self._workers], timeout=1):
                raise
            raise UserError(
                f"A worker that reads {self._data.name} has died ({brief(error)}). "
                "That is most often for lack of memory: resume with fewer --num_workers."
            ) from None
        if isinstance(batch, str):
            raise UserError(batch)
        for name, reason in skipped:
            self._data.skip(name, reason)
        self._data.count_flaws(batch)
        return batch

    def close(self) -> None:
        for worker in self._workers:  # one that waits for a server would hold up the exit
            worker.kill()
        self._iterator = iter(())
