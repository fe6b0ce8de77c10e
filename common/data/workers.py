"""Worker processes that read ahead, on torch's DataLoader."""

import contextlib
import gc
import itertools
import multiprocessing.connection
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader

from common.errors import UserError, brief

_SHARED_MEMORY = "/dev/shm"
_SPARE = 1 << 24  # bytes that are left there for other programs


class Workers(Iterator[Any]):
    """Yields `work(key)` for each key in order. Workers take the keys in turn, and `data` learns what they skip."""

    def __init__(
        self, data: Any, work: Callable[[Any], Any], keys: Iterable[Any], num_workers: int, pin_memory: bool = False
    ) -> None:
        self._data = data
        jobs: Any = _Jobs(data, work)
        loader = DataLoader(
            jobs, sampler=keys, batch_size=None, collate_fn=_unchanged, num_workers=num_workers,
            worker_init_fn=_start_worker, pin_memory=pin_memory, generator=torch.Generator(),
        )  # fmt: skip
        self._iterator: Iterator[Any] = iter(loader)
        self._processes = getattr(self._iterator, "_workers", [])
        if self._processes and threading.current_thread() is threading.main_thread():
            # torch's handler would raise wherever a worker's death finds us, even halfway through an update.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def __next__(self) -> Any:
        try:
            result, skipped = next(self._iterator)
        except (RuntimeError, OSError, EOFError) as error:
            dead = multiprocessing.connection.wait([process.sentinel for process in self._processes], timeout=1)
            if not dead:
                raise
            raise UserError(
                f"A worker that reads {self._data.name} has died ({brief(error)}). "
                "That is most often for lack of memory: resume with fewer --num_workers."
            ) from None
        if isinstance(result, UserError):
            raise result
        for name, reason in skipped:
            self._data.skip(name, reason)
        return result

    def close(self) -> None:
        for process in self._processes:  # one that waits for a server would hold up the exit
            process.kill()
        self._iterator = iter(())


class _Jobs:
    """Maps a key to the work's result and the files that were newly skipped for it.

    A `UserError` is returned as the result. Raised in a worker, it would gain a traceback.
    """

    def __init__(self, data: Any, work: Callable[[Any], Any]) -> None:
        self.data = data
        self.work = work

    def __getitem__(self, key: Any) -> tuple[Any, list[tuple[str, str]]]:
        skipped_before = len(self.data.skipped)
        try:
            result = self.work(key)
        except UserError as error:
            result = error
        return result, list(itertools.islice(self.data.skipped.items(), skipped_before, None))


def _start_worker(_: int) -> None:
    ForkingPickler.register(Tensor, _send)
    gc.freeze()  # a collection would write to every object that a fork shares, and so copy it
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the trainer needs its workers until it has saved
        signal.signal(number, signal.SIG_IGN)


def _send(tensor: Tensor) -> Any:
    """Pickles a tensor through shared memory if that has room, and else through the pipe.

    Without room, torch would lose the batch, and the trainer would wait for it.
    """
    with contextlib.suppress(RuntimeError):  # another worker has taken the room
        if not os.path.isdir(_SHARED_MEMORY) or shutil.disk_usage(_SHARED_MEMORY).free > 2 * tensor.nbytes + _SPARE:
            return reduce_tensor(tensor.share_memory_())
    return torch.from_numpy, (tensor.numpy(),)


def _unchanged(item: Any) -> Any:
    return item
