"""Sets of images that are read front to back, a shard at a time, and the index that one pass makes of them."""

import heapq
import itertools
import json
import operator
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState

from common import backend, files
from common.codecs import Pixels
from common.config import ImageConfig
from common.data.base import Data, Example, Unreadable, may_pass
from common.data.decoding import Source
from common.data.images import make_decoder, scan
from common.data.tables import UNLABELLED, numbered
from common.errors import UserError, notice, progress
from common.interfaces import Space
from common.rng import mix, priorities

FORMAT_VERSION = 1
KEPT = 4096  # records. A larger part takes another pass
Label = int | str | None
_ENOUGH = 2**31  # bytes of random shards that may stand for a larger stream
_BUFFER = 2**28  # bytes that a worker may hold to shuffle a sorted stream


class Record(NamedTuple):
    source: Source
    name: str
    label: Label
    path: str = ""  # within the data, if it has one
    notes: Mapping[str, Any] = {}


class Stream(Data):
    """A subclass sets `num_shards` and `is_local`, defines `read_shard`, and then calls `open`."""

    is_stream = True
    num_shards: int
    is_local: bool

    def read_shard(self, shard: int) -> Iterable[Record]:
        raise NotImplementedError

    def records(self) -> Iterable[Record]:
        return itertools.chain.from_iterable(map(self.read_shard, range(self.num_shards)))

    def _shuffled(self, *key: int | str) -> list[int]:
        return np.argsort(priorities("shards", *key).random_raw(self.num_shards)).tolist()

    def open(self, classes: Sequence[str], cfg: ImageConfig, train: bool) -> None:
        """Learn the size, the shape and the classes. `classes` are the names of the numbers, if the data has them."""
        self.max_skipped, self._train = cfg.max_skipped, train
        self._numbers: dict[str, int] = {}  # of classes that are named by words
        self._index = census = self._cached_index(cfg)
        for name, reason in census.skipped.items():
            self.skip(name, reason)
        if not census.total:
            raise self.nothing_readable()
        empty = sum(not count for count in census.counts.values()) if self.skipped else 0
        each = census.total / (len(census.counts) - empty)
        self.refuse_losses(round(empty * each), round(len(census.counts) * each))
        self.size = census.total if len(census.counts) == self.num_shards else None

        classes = self._choose_classes(classes, cfg) if cfg.conditional and census.is_labelled else []
        counts: Counter[int | None] = Counter()
        for label, count in census.labels.items() if classes else ():
            counts[self._number(label)] += count
        self.decoder = make_decoder(self, scan(self, census.total, cfg), cfg, train)
        self.space = Space(Pixels(self.decoder.shape), list(classes), [counts[i] for i in range(len(classes))])
        self._buffer = cfg.shuffle_buffer
        if train and census.is_sorted and census.total > self._buffer:
            self._buffer = max(self._buffer, min(census.total, _BUFFER * census.total // census.size))
            notice(f"{self.name} is sorted by class, so each reader shuffles {self._buffer:,} samples at a time.")

    def _cached_index(self, cfg: ImageConfig) -> "StreamIndex":
        asked = self.name, cfg.image_column, cfg.label_column, cfg.conditional, self._train
        key = backend.on_main(lambda: files.digest(FORMAT_VERSION, self.fingerprint(), asked))
        path = files.cache_folder("streams") / f"{key}.safetensors"
        if all(backend.gather(bool(census := StreamIndex.restore(path)))) and census:
            return census
        census = self._build_index(wants_labels=cfg.conditional or not self._train)
        if census.total > KEPT and not may_pass(census.skipped.values()):
            backend.on_main(lambda: census.store(path))
        return census

    def _build_index(self, wants_labels: bool) -> "StreamIndex":
        """Of all shards, if they are sorted by class, or have classes and lie on a disk. Else of enough random ones."""
        census, order, state = StreamIndex(), self._shuffled(), PartialState()
        with progress("counting", self.num_shards, "shards", delay=2) as bar:
            for first in range(0, len(order), state.num_processes):
                own = order[first : first + state.num_processes][state.process_index :][:1]
                for counted in backend.gather(self._count_shard(own[0], census.bound) if own else StreamIndex()):
                    if isinstance(counted, UserError):
                        raise counted
                    census.add(counted)
                    bar.update(len(counted.counts))
                    needs_all = census.is_sorted or (wants_labels and census.is_labelled and self.is_local)
                    if census.size >= _ENOUGH and not needs_all:
                        return census
        return census

    def _count_shard(self, shard: int, bound: int) -> "StreamIndex | UserError":
        """An error is handed to the other processes, which are waiting."""
        known = len(self.skipped)
        try:
            census = StreamIndex.of(shard, self.read_shard(shard), bound)
        except UserError as error:
            return error
        census.skipped = dict(itertools.islice(self.skipped.items(), known, None))
        return census

    def _choose_classes(self, classes: Sequence[str], cfg: ImageConfig) -> Sequence[str]:
        labels = [label for label in self._index.labels if label is not None]
        if self._train:
            self.refuse_losses(self._index.labels[None], self._index.total, UNLABELLED)
        if any(isinstance(label, str) for label in labels):
            classes = numbered(list(map(str, labels)), cfg.known_classes)[1]
            self._numbers = {name.casefold(): number for number, name in enumerate(classes)}
        if classes:
            return classes
        if (highest := max(map(int, labels))) > 10**6:
            raise UserError(f"{self.name} has the label {highest}. Number classes from 0, or pass --no_conditional.")
        return [str(label) for label in range(cfg.num_classes or highest + 1)]

    def _number(self, label: Label) -> int | None:
        """A word that the census did not see gets a number beyond the classes."""
        if label is None or (isinstance(label, int) and not self._numbers):
            return label
        return self._numbers.get(str(label).casefold(), 2**62)

    def random_subset(self, limit: int) -> Iterable[Record]:
        census = self._index
        if limit <= len(census.kept) or len(census.kept) == self.size:
            return [each.record for each in sorted(census.kept[:limit], key=lambda each: (each.shard, each.row))]
        return itertools.islice(self._large_part(census.highest_priority(min(limit, census.total))), limit)

    def _large_part(self, highest: int) -> Iterator[Record]:
        """Of the shards that were counted. Where those hold too few, the others follow."""
        for shard in sorted(self._index.counts):
            numbers = priorities(shard)
            yield from (record for record in self.read_shard(shard) if numbers.random_raw() <= highest)
        for shard in self._shuffled()[len(self._index.counts) :]:
            yield from self.read_shard(shard)

    def load(self, record: Record, chance: np.ndarray | None = None) -> Example:
        label = self._number(record.label) if self.space.classes else 0
        if not self._train and (label is None or label >= self.space.num_classes):
            label = 0  # scores need every image, and no labels
        if label is None:
            raise Unreadable(record.name, "it has no label")
        if label >= max(1, self.space.num_classes):
            raise UserError(
                f"{record.name} has the label {record.label}, beyond the {self.space.num_classes} classes found at the "
                "start. Number the classes from 0, and start a new run with --num_classes set to their count."
            )
        return Example(self.decoder(record.source, record.name, chance), label)

    def stored_image(self, record: Record) -> tuple[Source, str]:
        return record.source, record.name

    def names(self, record: Record) -> Sequence[str]:
        return [record.path] * 2 if record.path else ()

    def metadata(self, record: Record) -> Mapping[str, Any]:
        return record.notes

    def labels_digest(self) -> str:
        return files.digest([each.record.label for each in self._index.kept]) if self.space.classes else ""

    def endless(self, seed: int, reader: int, readers: int) -> Iterator[Record]:
        """Each reader goes through all shards in an order of its own, drawn anew for each pass, and shuffles those."""
        chooser = random.Random(mix(seed, "buffer", reader))
        buffer: list[Record] = []
        number = barren = 0
        while barren < 50:
            barren += 1
            for record in itertools.chain.from_iterable(map(self.read_shard, self._shuffled(seed, number, reader))):
                barren = 0
                if len(buffer) < self._buffer:
                    buffer.append(record)
                    continue
                slot = chooser.randrange(len(buffer))
                yield buffer[slot]
                buffer[slot] = record
            number += 1
        raise self.nothing_readable()


# ------------------------------------------------------------------------------------------------------------ the index


class Kept(NamedTuple):
    priority: int
    shard: int
    row: int
    record: Record


@dataclass
class StreamIndex:
    """Of some shards. Two of them add up."""

    counts: dict[int, int] = field(default_factory=dict)  # each shard's records
    labels: Counter[Label] = field(default_factory=Counter)
    repeats: int = 0  # records with the label of the one before
    size: int = 0  # bytes of the images
    kept: list[Kept] = field(default_factory=list)  # those with the lowest priorities, from the lowest
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, shard: int, records: Iterable[Record], bound: int) -> "StreamIndex":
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

    def add(self, other: "StreamIndex") -> None:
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
    def restore(cls, path: Path) -> "StreamIndex | None":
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
