"""Pictures that are decoded once, when training first reads them, and then shared by a process and its workers."""

import contextlib
import math
import os
import shutil
import tempfile
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import psutil

from common.backend import replicas_here


def _budget() -> int:
    """The bytes that this process may keep: its share of a quarter of the memory, or of the temporary folder's room."""
    room = min(psutil.virtual_memory().available, shutil.disk_usage(tempfile.gettempdir()).free)
    return room // 4 // replicas_here()


class Decoded:
    """A nameless file, with a row for each picture that fits the budget: one byte that marks it as kept, then pixels.

    The system holds the file in memory, once for all workers. Unlike shared memory, it can give way if memory runs out.
    """

    def __init__(self, shape: tuple[int, ...], rows: int | None = None, descriptor: Any = None) -> None:
        self.shape, self.row_bytes = shape, 1 + math.prod(shape)
        self.rows = _budget() // self.row_bytes if rows is None else rows
        with open(descriptor.detach()) if descriptor else tempfile.TemporaryFile() as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)

    def get(self, index: int) -> np.ndarray | None:
        row = os.pread(self.descriptor, self.row_bytes, index * self.row_bytes)
        return np.ndarray(self.shape, np.uint8, row, offset=1) if row.startswith(b"\1") else None

    def put(self, index: int, pixels: np.ndarray) -> None:
        if index < self.rows:
            with contextlib.suppress(OSError):  # on a full disk, the picture is decoded again
                if os.pwrite(self.descriptor, pixels.tobytes(), index * self.row_bytes + 1) == pixels.size:
                    os.pwrite(self.descriptor, b"\1", index * self.row_bytes)  # last, so that no reader sees half a row


# A worker that is spawned, and not forked, is handed the same file.
ForkingPickler.register(Decoded, lambda kept: (Decoded, (kept.shape, kept.rows, DupFd(kept.descriptor))))
