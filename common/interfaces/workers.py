"""Processes that read ahead."""

import multiprocessing.connection
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from common.errors import UserError, brief


def _start(_: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the trainer needs its workers until it has saved
        signal.signal(number, signal.SIG_IGN)


def _unchanged(item: Any) -> Any:
    return item


class Workers(Iterator[Any]):
    """`items[key]` for each of `keys` in order, or without keys, whatever an IterableDataset yields.

    `name` is the data's. An item that is a string is raised as a UserError: in a worker, it would gain a traceback.
    """

    def __init__(self, items: Any, keys: Iterable[Any] | None, count: int, name: str, pin: bool = False) -> None:
        loader = DataLoader(
            items, sampler=keys, batch_size=None, collate_fn=_unchanged, num_workers=count, worker_init_fn=_start,
            pin_memory=pin, generator=torch.Generator(),
        )  # fmt: skip
        self._name = name
        self._iterator: Iterator[Any] = iter(loader)
        self._processes = getattr(self._iterator, "_workers", [])
        if self._processes and threading.current_thread() is threading.main_thread():
            # torch's handler would raise wherever a worker's death finds us, even halfway through an update.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def __next__(self) -> Any:
        try:
            item = next(self._iterator)
        except (RuntimeError, OSError, EOFError) as error:
            if not multiprocessing.connection.wait([process.sentinel for process in self._processes], timeout=1):
                raise
            raise UserError(
                f"A worker that reads {self._name} has died ({brief(error)}). "
                "That is most often for lack of memory: resume with fewer --num_workers."
            ) from None
        if isinstance(item, str):
            raise UserError(item)
        return item

    def close(self) -> None:
        for process in self._processes:  # one that waits for a server would hold up the exit
            process.kill()
        self._iterator = iter(())
