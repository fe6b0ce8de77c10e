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

Round = dict[str, Tensor]  # one batch from each process, joined, with a row for each sample
Work = Callable[[int], Iterator[Round | None]]  # from a position on: this process's part of each round, if it has one
_FORMAT_VERSION = 1
_SECONDS = 1.0  # between writes: the most work that is lost, beside the round in hand


class Journal(NamedTuple):
    """A chain of files, each named for the position at which it begins. Delete `folder` once the result is safe."""

    folder: Path
    keys: Sequence[str]  # digests, any of which stands for all that decides the rounds. New files get the first

    def read(self, first: int) -> tuple[list[Round], int] | None:
        """The rounds that begin at the position `first`, and the position after them, if the journal has any."""
        tensors, metadata = files.read_tensors(self.folder / f"{first}.safetensors") or ({}, {})
        if metadata.get("key") not in self.keys or metadata.get("format_version") != str(_FORMAT_VERSION):
            return None
        rounds: dict[int, Round] = defaultdict(dict)
        for stored_name, value in tensors.items():
            index, name = stored_name.split("/")
            rounds[int(index)][name] = value
        return [rounds[index] for index in sorted(rounds)], int(metadata["end"])

    def write(self, rounds: list[Round], first: int, end: int) -> bool:
        """Store the rounds between those positions, and return whether that worked."""
        tensors = {f"{index}/{name}": value for index, rows in enumerate(rounds) for name, value in rows.items()}
        metadata = {"key": self.keys[0], "end": str(end), "format_version": str(_FORMAT_VERSION)}
        try:
            files.write_tensors(self.folder / f"{first}.safetensors", tensors, **metadata)
        except UserError as error:
            notice(f"warning: if this command is stopped, it will lose its work from here on. {error}")
            return False
        return True


def resumable(work: Work, batch_size: int, journal: Journal | None) -> Iterator[Round]:
    """Every round in order, on the main process: those of the journal, and then new ones, which are added to it."""
    state = PartialState()
    first = 0
    if journal and state.is_main_process:
        while stored := journal.read(first):
            rounds, first = stored
            yield from rounds
    first = end = backend.gather(first)[0]
    if first:
        notice("Going on from the samples that an earlier command had finished.")

    unwritten: list[Round] = []
    last_write = time.monotonic()
    for part in work(first):
        joined = join(part)
        end += batch_size * state.num_processes
        if not (joined and state.is_main_process):
            continue
        if journal:
            unwritten.append(joined)
            if time.monotonic() > last_write + _SECONDS:
                if not journal.write(unwritten, first, end):
                    journal = None
                first = end
                unwritten = []
                last_write = time.monotonic()
        yield joined
