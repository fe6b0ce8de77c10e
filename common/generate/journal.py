"""What a long job has finished, kept on disk so that the same command goes on from there."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from accelerate import PartialState
from torch import Tensor

from common import backend, files
from common.errors import UserError, notice
from common.generate.sampling import join

Round = dict[str, Tensor]  # what all processes made in one turn, with a row for each sample
_FORMAT_VERSION = 1
_SECONDS = 1.0  # between writes: the most work that is lost, beside the round in hand


class Journal(NamedTuple):
    """A chain of files, each named for the position at which it begins. Delete `folder` once the result is safe."""

    folder: Path
    keys: Sequence[str]  # digests, any of which stands for all that decides the rounds. New files get the first

    def _stored(self, first: int) -> tuple[list[Round], int] | None:
        tensors, notes = files.read_tensors(self.folder / f"{first}.safetensors") or ({}, {})
        if notes.get("key") not in self.keys or notes.get("format_version") != str(_FORMAT_VERSION):
            return None
        rounds: dict[int, Round] = defaultdict(dict)
        for name, value in tensors.items():
            rounds[int(name.split("/")[0])][name.split("/")[1]] = value
        return [rounds[index] for index in sorted(rounds)], int(notes["end"])

    def _store(self, rounds: list[Round], first: int, end: int) -> bool:
        tensors = {f"{index}/{name}": value for index, each in enumerate(rounds) for name, value in each.items()}
        notes = {"key": self.keys[0], "end": str(end), "format_version": str(_FORMAT_VERSION)}
        try:
            files.write_tensors(self.folder / f"{first}.safetensors", tensors, **notes)
        except UserError as error:
            notice(f"warning: if this command is stopped, it will lose its work from here on. {error}")
            return False
        return True


def resumable(
    work: Callable[[int], Iterator[Round | None]], batch_size: int, journal: Journal | None
) -> Iterator[Round]:
    """Every round in order, on the main process: those of the journal, and then new ones, which are added to it.

    `work(first)` gives this process's part of each round, or None, from the position `first` on.
    """
    state, first = PartialState(), 0
    while journal and state.is_main_process and (stored := journal._stored(first)):
        yield from stored[0]
        first = stored[1]
    if first := backend.gather(first)[0]:
        notice("Going on from the samples that an earlier command had finished.")
    end, written = first, time.monotonic()
    waiting: list[Round] = []
    for own in work(first):
        joined = join(own)
        end += batch_size * state.num_processes
        if not (joined and state.is_main_process):
            continue
        waiting += [joined] if journal else []
        if journal and time.monotonic() > written + _SECONDS:
            journal = journal if journal._store(waiting, first, end) else None
            first, written, waiting = end, time.monotonic(), []
        yield joined
