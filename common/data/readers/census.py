"""One pass over a stream, for what an index would tell: its size, its labels, and a random part of its records."""

import heapq
import itertools
import json
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from common import files
from common.data.base import Unreadable
from common.data.decoding.decoder import Source
from common.errors import UserError, notice
from common.rng import priorities

FORMAT_VERSION = 1
KEPT = 4096  # records. A larger part takes another pass
Label = int | str | None


class Record(NamedTuple):
    source: Source
    name: str
    label: Label
    path: str = ""  # within the data, if it has one
    notes: Mapping[str, Any] = {}


class Kept(NamedTuple):
    priority: int
    shard: int
    row: int
    record: Record


@dataclass
class Census:
    """Of some shards. Two of them add up."""

    counts: dict[int, int] = field(default_factory=dict)  # each shard's records
    labels: Counter[Label] = field(default_factory=Counter)
    repeats: int = 0  # records with the label of the one before
    size: int = 0  # bytes of the pictures
    kept: list[Kept] = field(default_factory=list)  # those with the lowest priorities, from the lowest
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, shard: int, records: Iterable[Record], bound: int) -> "Census":
        """A record with a priority above `bound` would not be kept."""
        census, numbers = cls({shard: 0}), priorities(shard)
        before: Label = None
        for row, record in enumerate(records):
            census.counts[shard] += 1
            census.labels[record.label] += 1
            census.repeats += row > 0 and record.label == before
            census.size += len(record.source)
            before = record.label
            if (priority := int(numbers.random_raw())) <= bound:
                census.kept.append(Kept(priority, shard, row, record))
            if len(census.kept) == 2 * KEPT:
                census.kept = _lowest(census.kept)
        return census

    def add(self, other: "Census") -> None:
        self.counts |= other.counts
        self.labels += other.labels
        self.repeats += other.repeats
        self.size += other.size
        self.kept = _lowest(self.kept + other.kept)
        self.skipped |= other.skipped

    @property
    def bound(self) -> int:
        return self.kept[-1].priority if len(self.kept) == KEPT else 2**64

    @property
    def total(self) -> int:
        return self.labels.total()

    @property
    def is_labelled(self) -> bool:
        return self.labels[None] < self.total

    @property
    def is_sorted(self) -> bool:
        """Whether a class's records lie together: the label changes less than half as often as it would by chance."""
        neighbours = self.total - len(self.counts)
        by_chance = 1 - sum((count / self.total) ** 2 for count in self.labels.values())
        return self.is_labelled and neighbours - self.repeats <= neighbours * by_chance / 2

    def store(self, path: Path) -> None:
        pictures = [each.record.source for each in self.kept]
        kept = [(*each[:3], len(each.record.source), *each.record[1:]) for each in self.kept]
        if not all(isinstance(picture, bytes) for picture in pictures):  # the paths of files that lie elsewhere
            return
        held = vars(self) | {"counts": [*self.counts.items()], "labels": [*self.labels.items()], "kept": kept}
        text = json.dumps(held, default=lambda error: {"unreadable text": error.args})
        blobs = {"pictures": b"".join(pictures), "census": text.encode()}  # type: ignore[arg-type]
        try:
            files.write_tensors(
                path, {name: torch.frombuffer(bytearray(b), dtype=torch.uint8) for name, b in blobs.items()}
            )
        except UserError as error:
            notice(f"warning: the stream will be counted again at each start. {error}")

    @classmethod
    def restore(cls, path: Path) -> "Census | None":
        if not (stored := files.read_tensors(path)):
            return None
        pictures, text = (stored[0][name].numpy() for name in ("pictures", "census"))
        held = json.loads(text.tobytes(), object_hook=_note)
        ends = itertools.accumulate(each[3] for each in held["kept"])
        kept = [
            Kept(priority, shard, row, Record(pictures[end - size : end].tobytes(), *rest))
            for (priority, shard, row, size, *rest), end in zip(held["kept"], ends, strict=True)
        ]
        return cls(**held | {"counts": dict(held["counts"]), "labels": Counter(dict(held["labels"])), "kept": kept})

    def highest_priority(self, count: int) -> int:
        """In the random part of that many."""
        every = np.concatenate([priorities(shard).random_raw(rows) for shard, rows in self.counts.items()])
        return int(np.partition(every, count - 1)[count - 1])


def _lowest(kept: list[Kept]) -> list[Kept]:
    return heapq.nsmallest(KEPT, kept, key=operator.attrgetter("priority"))


def _note(held: dict[str, Any]) -> Any:
    return Unreadable(*held["unreadable text"]) if "unreadable text" in held else held
