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
KEPT = 4096  # records that the index holds. A larger random subset takes another pass
Label = int | str | None
_ENOUGH = 2**31  # bytes of random shards that may stand for a larger stream
_BUFFER = 2**28  # bytes that a worker may hold to shuffle a sorted stream


class Record(NamedTuple):
    """One sample of a stream, not yet decoded."""

    source: Source
    name: str
    label: Label
    path: str = ""  # within the data, if it has one
    metadata: Mapping[str, Any] = {}


class Stream(Data):
    """A set of images that are read a shard at a time.

    A subclass sets `num_shards` and `is_local`, defines `read_shard`, and then calls `open`.
    """

    is_stream = True
    num_shards: int
    is_local: bool

    def read_shard(self, shard: int) -> Iterable[Record]:
        raise NotImplementedError

    def records(self) -> Iterable[Record]:
        return itertools.chain.from_iterable(map(self.read_shard, range(self.num_shards)))

    def _shard_order(self, *key: int | str) -> list[int]:
        return np.argsort(priorities("shards", *key).random_raw(self.num_shards)).tolist()

    def open(self, classes: Sequence[str], cfg: ImageConfig, train: bool) -> None:
        """Learn the size, the shape and the classes. `classes` are the names of the numbers, if the data has them."""
        self.max_skipped = cfg.max_skipped
        self._train = train
        self._numbers: dict[str, int] = {}  # of classes that are named by words
        self._index = index = self._cached_index(cfg)
        for name, reason in index.skipped.items():
            self.skip(name, reason)
        if not index.total:
            raise self.nothing_readable()
        # A shard that could not be read at all counts as the loss of an average one.
        empty = sum(not count for count in index.counts.values()) if self.skipped else 0
        per_shard = index.total / (len(index.counts) - empty)
        self.refuse_losses(round(empty * per_shard), round(len(index.counts) * per_shard))
        self.size = index.total if len(index.counts) == self.num_shards else None

        classes = self._choose_classes(classes, cfg) if cfg.conditional and index.is_labelled else []
        counts: Counter[int | None] = Counter()
        if classes:
            for label, count in index.labels.items():
                counts[self._number(label)] += count
        self.decoder = make_decoder(self, scan(self, index.total, cfg), cfg, train)
        self.space = Space(Pixels(self.decoder.shape), list(classes), [counts[i] for i in range(len(classes))])
        self._buffer = cfg.shuffle_buffer
        if train and index.is_sorted and index.total > self._buffer:
            self._buffer = max(self._buffer, min(index.total, _BUFFER * index.total // index.size))
            notice(f"{self.name} is sorted by class, so each reader shuffles {self._buffer:,} samples at a time.")

    def _cached_index(self, cfg: ImageConfig) -> "StreamIndex":
        asked = self.name, cfg.image_column, cfg.label_column, cfg.conditional, self._train
        key = backend.on_main(lambda: files.digest(FORMAT_VERSION, self.fingerprint(), asked))
        path = files.cache_folder("streams") / f"{key}.safetensors"
        cached = StreamIndex.restore(path)
        if all(backend.gather(bool(cached))) and cached:  # all processes count, or none does
            return cached
        index = self._build_index(wants_labels=cfg.conditional or not self._train)
        if index.total > KEPT and not may_pass(index.skipped.values()):
            backend.on_main(lambda: index.store(path))
        return index

    def _build_index(self, wants_labels: bool) -> "StreamIndex":
        """Count random shards, one to a process, until they are enough to stand for the stream.

        All are counted if the stream is sorted by class, or if it has classes and lies on a disk.
        """
        index = StreamIndex()
        order = self._shard_order()
        state = PartialState()
        with progress("counting", self.num_shards, "shards", delay=2) as bar:
            for first in range(0, len(order), state.num_processes):
                position = first + state.process_index
                share = self._count_shard(order[position], index.bound) if position < len(order) else StreamIndex()
                for counted in backend.gather(share):
                    if isinstance(counted, UserError):
                        raise counted
                    index.add(counted)
                    bar.update(len(counted.counts))
                    needs_all = index.is_sorted or (wants_labels and index.is_labelled and self.is_local)
                    if index.size >= _ENOUGH and not needs_all:
                        return index
        return index

    def _count_shard(self, shard: int, bound: int) -> "StreamIndex | UserError":
        """Index one shard. An error is returned, so that it reaches the other processes, which are waiting."""
        known = len(self.skipped)
        try:
            index = StreamIndex.of(shard, self.read_shard(shard), bound)
        except UserError as error:
            return error
        index.skipped = dict(itertools.islice(self.skipped.items(), known, None))
        return index

    def _choose_classes(self, classes: Sequence[str], cfg: ImageConfig) -> Sequence[str]:
        labels = [label for label in self._index.labels if label is not None]
        if self._train:
            self.refuse_losses(self._index.labels[None], self._index.total, UNLABELLED)
        if any(isinstance(label, str) for label in labels):
            classes = numbered(list(map(str, labels)), cfg.known_classes)[1]
            self._numbers = {name.casefold(): number for number, name in enumerate(classes)}
        if classes:
            return classes
        highest = max(map(int, labels))
        if highest > 10**6:
            raise UserError(f"{self.name} has the label {highest}. Number classes from 0, or pass --no_conditional.")
        return [str(label) for label in range(cfg.num_classes or highest + 1)]

    def _number(self, label: Label) -> int | None:
        """Return a label's class number. A word that the index did not see gets a number beyond the classes."""
        if label is None or (isinstance(label, int) and not self._numbers):
            return label
        return self._numbers.get(str(label).casefold(), 2**62)

    def random_subset(self, limit: int) -> Iterable[Record]:
        index = self._index
        if limit <= len(index.kept) or len(index.kept) == self.size:
            return [kept.record for kept in sorted(index.kept[:limit], key=lambda kept: (kept.shard, kept.row))]
        return itertools.islice(self._large_subset(index.highest_priority(min(limit, index.total))), limit)

    def _large_subset(self, highest: int) -> Iterator[Record]:
        """Yield the records up to that priority in the counted shards, and then, if those are too few, the others."""
        for shard in sorted(self._index.counts):
            numbers = priorities(shard)
            yield from (record for record in self.read_shard(shard) if numbers.random_raw() <= highest)
        for shard in self._shard_order()[len(self._index.counts) :]:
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
        return record.metadata

    def labels_digest(self) -> str:
        return files.digest([kept.record.label for kept in self._index.kept]) if self.space.classes else ""

    def endless(self, seed: int, reader: int, readers: int) -> Iterator[Record]:
        """Each reader goes through all shards in an order of its own, new in each epoch, with a shuffle buffer."""
        chooser = random.Random(mix(seed, "buffer", reader))
        buffer: list[Record] = []
        epoch = 0
        empty_epochs = 0  # in a row
        while empty_epochs < 50:
            empty_epochs += 1
            for record in itertools.chain.from_iterable(map(self.read_shard, self._shard_order(seed, epoch, reader))):
                empty_epochs = 0
                if len(buffer) < self._buffer:
                    buffer.append(record)
                    continue
                slot = chooser.randrange(len(buffer))
                yield buffer[slot]
                buffer[slot] = record
            epoch += 1
        raise self.nothing_readable()


# ------------------------------------------------------------------------------------------------------------ the index


class Kept(NamedTuple):
    """A record of the random subset. Each record of a stream has a random priority, and the lowest are kept."""

    priority: int
    shard: int
    row: int
    record: Record


@dataclass
class StreamIndex:
    """What one pass tells of some shards: their size, their labels, and a random subset of their records.

    The indices of different shards add up. The fields are the keys of a cached file.
    """

    counts: dict[int, int] = field(default_factory=dict)  # each shard's records
    labels: Counter[Label] = field(default_factory=Counter)
    repeats: int = 0  # records with the label of the one before
    size: int = 0  # bytes of the images
    kept: list[Kept] = field(default_factory=list)  # those with the lowest priorities, from the lowest
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, shard: int, records: Iterable[Record], bound: int) -> "StreamIndex":
        """Index one shard. A record with a priority above `bound` would not be kept."""
        index = cls({shard: 0})
        numbers = priorities(shard)
        previous: Label = None
        for row, record in enumerate(records):
            index.counts[shard] += 1
            index.labels[record.label] += 1
            index.repeats += row > 0 and record.label == previous
            index.size += len(record.source)
            previous = record.label
            priority = int(numbers.random_raw())
            if priority <= bound:
                index.kept.append(Kept(priority, shard, row, record))
            if len(index.kept) == 2 * KEPT:
                index.kept = _lowest(index.kept)
        return index

    def add(self, other: "StreamIndex") -> None:
        self.counts |= other.counts
        self.labels += other.labels
        self.repeats += other.repeats
        self.size += other.size
        self.kept = _lowest(self.kept + other.kept)
        self.skipped |= other.skipped

    @property
    def bound(self) -> int:
        """The highest priority that a further record could have and still be kept."""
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
        """Write the kept images end to end, and all the rest as JSON, in which each image's length stands for it."""
        images = [kept.record.source for kept in self.kept]
        if not all(isinstance(image, bytes) for image in images):  # they are the paths of files that lie elsewhere
            return
        rows = [(*kept[:3], len(kept.record.source), *kept.record[1:]) for kept in self.kept]
        fields = vars(self) | {"counts": [*self.counts.items()], "labels": [*self.labels.items()], "kept": rows}
        text = json.dumps(fields, default=lambda error: {"unreadable text": error.args})
        blobs = {"pictures": b"".join(images), "census": text.encode()}  # type: ignore[arg-type]
        tensors = {name: torch.frombuffer(bytearray(blob), dtype=torch.uint8) for name, blob in blobs.items()}
        try:
            files.write_tensors(path, tensors)
        except UserError as error:
            notice(f"warning: the stream will be counted again at each start. {error}")

    @classmethod
    def restore(cls, path: Path) -> "StreamIndex | None":
        if not (stored := files.read_tensors(path)):
            return None
        tensors, _ = stored
        images = tensors["pictures"].numpy()
        fields = json.loads(tensors["census"].numpy().tobytes(), object_hook=_restore_error)
        ends = itertools.accumulate(row[3] for row in fields["kept"])
        fields["kept"] = [
            Kept(priority, shard, row, Record(images[end - size : end].tobytes(), *rest))
            for (priority, shard, row, size, *rest), end in zip(fields["kept"], ends, strict=True)
        ]
        fields["counts"] = dict(fields["counts"])
        fields["labels"] = Counter(dict(fields["labels"]))
        return cls(**fields)

    def highest_priority(self, count: int) -> int:
        """Return the highest priority in the random subset of `count` records."""
        every = np.concatenate([priorities(shard).random_raw(rows) for shard, rows in self.counts.items()])
        return int(np.partition(every, count - 1)[count - 1])


def _lowest(kept: list[Kept]) -> list[Kept]:
    return heapq.nsmallest(KEPT, kept, key=operator.attrgetter("priority"))


def _restore_error(value: dict[str, Any]) -> Any:
    return Unreadable(*value["unreadable text"]) if "unreadable text" in value else value
