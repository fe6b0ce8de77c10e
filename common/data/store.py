"""A folder of safetensors shards that all processes fill together, and that survives being interrupted."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common import backend, files
from common.errors import UserError, brief, notice, progress

_SHARD_BYTES = 1 << 26


def rows_per_shard(floats_per_row: int) -> int:
    return max(16, min(512, _SHARD_BYTES // (4 * floats_per_row)))


class Store:
    """Holds `count` rows, `per_shard` to a file. Every shard has the tensor 'labels', and may have others."""

    def __init__(self, folder: Path, count: int, per_shard: int) -> None:
        self.folder = folder
        self.count = count
        self.per_shard = per_shard
        self.shards = range(math.ceil(count / per_shard))
        _handle.cache_clear()  # shards may have been replaced
        self._scanned: dict[str, Any] = {}  # what `scan` gives, by a shard's `_state`

    def path(self, shard: int) -> Path:
        return self.folder / f"shard_{shard:06d}.safetensors"

    def rows(self, shard: int) -> range:
        return range(shard * self.per_shard, min(self.count, (shard + 1) * self.per_shard))

    def missing(self) -> list[int]:
        """Returns the shards that are absent, damaged or too short."""
        return [shard for shard in self.shards if self.scan(shard)[0] < len(self.rows(shard))]

    def scan(self, shard: int) -> tuple[int, list[int]]:
        """Returns how many rows a shard has (0 if it is damaged), and the positions in it with a negative label."""
        if not (state := self._state(shard)):
            return 0, []
        return self._scanned.get(state) or _scan(self.path(shard), state)

    def _state(self, shard: int) -> str:
        """Returns a text that any write to the shard changes. It is empty if there is no such file."""
        try:
            info = self.path(shard).stat()
        except OSError:
            return ""
        return f"{shard} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"

    def scan_together(self) -> None:
        """Reads through the shards that have changed since the last scan, on all processes. The folder remembers it."""
        checked = self.folder / "checked.json"

        def recall() -> tuple[dict[str, Any], dict[int, str]]:
            """Returns the remembered scans that still hold, and the state of each shard that has none."""
            states = {shard: self._state(shard) for shard in self.shards}
            known = {}
            with contextlib.suppress(UserError):
                known = files.read_json(checked)
            unchanged = {state: known[state] for state in states.values() if state in known}
            return unchanged, {shard: state for shard, state in states.items() if state and state not in known}

        self._scanned, changed = backend.on_main(recall)
        todo = list(changed.items())
        with progress("checking", len(todo), "shards", delay=2) as bar:
            for turn in backend.shares(len(todo), 1):
                scanned_here = {state: _scan(self.path(shard), state) for shard, state in todo[turn.start : turn.stop]}
                for scans in backend.gather(scanned_here):
                    self._scanned |= scans
                    bar.update(len(scans))
        if todo and PartialState().is_main_process:
            with contextlib.suppress(UserError):  # a cache that cannot be written is checked again
                files.write_json(checked, {state: scan for state, scan in self._scanned.items() if scan[0]})

    @staticmethod
    def share_of(shards: list[int]) -> list[int]:
        """Returns the shards among these that this process makes, in `fill`'s order."""
        return shards[PartialState().process_index :: PartialState().num_processes]

    def fill(self, todo: list[int], make: Callable[[range], dict[str, Tensor]], what: str) -> None:
        """Writes the shards in `todo`, on which all processes must agree. `make` gives the tensors of some rows."""
        if not todo:
            return
        processes = PartialState().num_processes
        done = self.count - sum(len(self.rows(shard)) for shard in todo)
        with progress(what, self.count, "samples", initial=done) as bar:
            for first in range(0, len(todo), processes):
                turn = todo[first : first + processes]
                for shard in self.share_of(turn):
                    files.write_tensors(self.path(shard), make(self.rows(shard)))
                backend.gather(None)  # waits for the other processes
                bar.update(sum(len(self.rows(shard)) for shard in turn))

    def check_shared(self) -> None:
        if not all(backend.gather(all(self.path(shard).exists() for shard in self.shards))):
            raise UserError(f"Not every machine sees all of {self.folder}. It must be a folder that they share.")

    def read(self, name: str, row: int) -> np.ndarray:
        shard, position = divmod(row, self.per_shard)
        try:
            return _handle(self.path(shard)).get_slice(name)[position : position + 1][0]
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.path(shard)} is missing or damaged ({brief(error)}).") from None


@functools.lru_cache(maxsize=32)  # a bounded number of mapped files, so that memory does not grow with the store
def _handle(path: Path) -> Any:
    return files.retried(safe_open, path, path, "np")


@functools.cache  # so that each state of a file is read through once
def _scan(path: Path, state: str) -> tuple[int, list[int]]:
    stored = files.read_tensors(path)
    if stored and "labels" in stored[0]:
        labels = stored[0]["labels"].numpy()
        return len(labels), np.flatnonzero(labels < 0).tolist()
    notice(f"warning: {path} is damaged.")
    return 0, []
