"""A folder of safetensors shards that all processes fill together, and that survives being interrupted."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from common import backend, files
from common.errors import UserError, brief, progress

_SHARD_BYTES = 1 << 26


def rows_per_shard(floats_per_row: int) -> int:
    return max(16, min(512, _SHARD_BYTES // (4 * floats_per_row)))


class Store:
    """`count` rows, `per_shard` to a file. Every shard has the tensor 'labels', and any others."""

    def __init__(self, folder: Path, count: int, per_shard: int) -> None:
        self.folder, self.count, self.per_shard = folder, count, per_shard

    def path(self, shard: int) -> Path:
        return self.folder / f"shard_{shard:06d}.safetensors"

    def rows(self, shard: int) -> range:
        return range(shard * self.per_shard, min(self.count, (shard + 1) * self.per_shard))

    def missing(self) -> Iterator[int]:
        """Shards that are absent, damaged or too short."""
        for shard in range(math.ceil(self.count / self.per_shard)):
            try:
                if safe_open(self.path(shard), "np").get_slice("labels").get_shape()[0] < len(self.rows(shard)):
                    yield shard
            except (OSError, SafetensorError):
                yield shard

    def fill(self, make: Callable[[range], dict[str, Tensor]], what: str) -> None:
        """Write the missing shards. `make` gives the tensors of a range of rows."""
        state = PartialState()
        if todo := backend.on_main(lambda: list(self.missing())):
            done = self.count - sum(len(self.rows(shard)) for shard in todo)
            with progress(what, self.count, "samples", initial=done) as bar:
                for first in range(0, len(todo), state.num_processes):
                    turn = todo[first : first + state.num_processes]
                    for shard in turn[state.process_index :][:1]:
                        tensors = {name: value.cpu().contiguous() for name, value in make(self.rows(shard)).items()}
                        with files.atomic(self.path(shard)) as partial:
                            save_file(tensors, partial)
                    backend.gather(None)
                    bar.update(sum(len(self.rows(shard)) for shard in turn))
        _handle.cache_clear()
        if state.num_processes > 1 and any(backend.gather(any(True for _ in self.missing()))):
            raise UserError(f"Not every machine sees all of {self.folder}. It must be a folder that they share.")

    def read(self, name: str, row: int) -> np.ndarray:
        shard, place = divmod(row, self.per_shard)
        try:
            return _handle(self.path(shard)).get_slice(name)[place : place + 1][0]
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.path(shard)} is missing or damaged ({brief(error)}).") from None


@functools.lru_cache(maxsize=32)  # a bounded number of mapped files, so that memory does not grow with the store
def _handle(path: Path) -> Any:
    return safe_open(path, "np")
