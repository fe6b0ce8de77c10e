"""The subset that a run holds out of its training data. It is chosen by each sample's bytes, and not by its position.

So exact copies fall on one side, and a run can know the samples again in changed data.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from common import backend
from common.data.base import Data, Unreadable
from common.errors import progress
from common.interfaces import HeldOut, Source

FEWEST = 100  # a set needs this many different samples to spare some
_COMPARED = 4096  # the overlap of two sets is estimated from this many samples of each


def choose(data: Data) -> HeldOut:
    """Chooses a sixteenth of the different samples to hold out: at least 8, and at most 256."""

    def take_lowest() -> HeldOut:
        copies = _copies(data)
        count = min(256, max(8, len(copies) // 16)) if len(copies) >= FEWEST else 0
        return _take(data, copies, sorted(copies), count)  # the order of digests is a random one

    return backend.on_main(take_lowest)


def find_again(data: Data, source: Source) -> HeldOut | None:
    """Finds the samples that a run has held out in `data` as it is now, if any. `source` is that of the run's space."""
    if not (record := source.held_out):
        return None

    def find() -> HeldOut | None:
        if is_source(data, source) and data.size == record["size"]:
            digests = record["digests"] or list(_digests(data, record["rows"], None).values())
            return HeldOut(digests=digests, rows=record["rows"], size=record["size"])
        if data.is_stream or not record["digests"]:
            return None
        copies = _copies(data)
        present = [digest for digest in record["digests"] if digest in copies]
        return _take(data, copies, present, len(present)) if present else None

    return backend.on_main(find)


def is_source(data: Data, source: Source) -> bool:
    """Whether `data` has just the files that a model was trained on."""
    return data.fingerprint().contents.get("samples", "") == source.fingerprint


def is_largely_in(data: Data, training: Data) -> bool:
    """Whether over half of `data` is exact copies of samples of `training`. Large sets are compared by subsets."""

    def compare() -> bool:
        digests = _digests(data, data.random_subset(_COMPARED), None).values()
        trained_on = set(_digests(training, training.random_subset(_COMPARED), None).values())
        searched = min(1.0, _COMPARED / (training.size or _COMPARED))  # the chance that a copy is found
        copies = sum(digest in trained_on for digest in digests)
        return copies > searched * len(digests) / 2 and (searched == 1 or copies > 2)  # one or two may be luck

    return backend.on_main(compare)


def _digests(data: Data, indices: Iterable[Any], total: int | None) -> dict[int, str]:
    """Returns the digest of each readable sample, by its position in `indices`."""
    digests = {}
    with progress("looking for copies", total, delay=2) as bar:
        for position, index in enumerate(indices):
            with contextlib.suppress(Unreadable, OSError):  # training names what it cannot read
                digests[position] = xxhash.xxh3_64_hexdigest(data.content(data.record(index)))
            bar.update()
    return digests


def _copies(data: Data) -> dict[str, list[int]]:
    """Returns the rows that hold each digest. Several rows with one digest are exact copies."""
    rows = defaultdict(list)
    for row, digest in _digests(data, data.records(), data.size).items():
        rows[digest].append(row)
    return rows


def _take(data: Data, copies: Mapping[str, list[int]], candidates: Iterable[str], count: int) -> HeldOut:
    """Holds out the first `count` candidates that can be read, and that leave every class a training image."""
    left = Counter(dict(enumerate(data.space.class_counts)))
    taken: list[str] = []
    for digest in candidates:
        if len(taken) == count:
            break
        with contextlib.suppress(Unreadable):
            labels = Counter(int(data.read(row).label) for row in copies[digest])
            if not data.space.classes or all(left[label] > labels[label] for label in labels):
                left -= labels
                taken.append(digest)
    rows = sorted(row for digest in taken for row in copies[digest])
    return HeldOut(digests=taken, rows=rows, size=data.size or 0)
