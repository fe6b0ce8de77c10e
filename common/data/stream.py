"""Sets of pictures that are read front to back."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.codecs import Pixels
from common.config import ImageConfig
from common.data.decode import Source, probe
from common.data.images import PROBES, make_decoder
from common.errors import UserError, notice
from common.interfaces import Data, Example, Space, Unreadable
from common.rng import mix

LOOK_AHEAD = 8192  # samples read at the start, to find the shape and the classes


class Record(NamedTuple):
    source: Source
    name: str
    label: int | None
    path: str = ""  # within the data, if it has one
    notes: Mapping[str, Any] = {}


class Stream(Data):
    """A subclass defines `records` and `shuffled_pass`, then calls `open`."""

    is_stream = True

    def shuffled_pass(self, seed: int, number: int, reader: int, readers: int) -> Iterable[Record]:
        """Some records in an order that the arguments decide. The reader's buffer does the fine shuffling."""
        raise NotImplementedError

    def open(self, first: Iterable[Record], classes: Sequence[str], cfg: ImageConfig, train: bool) -> int:
        """Learn the shape and the classes from some records, and return their number."""
        shapes: list[tuple[int, int, int]] = []
        counts: Counter[int | None] = Counter()
        for number, record in enumerate(first):
            counts[record.label] += 1
            if len(shapes) < PROBES or number % 32 == 0:
                try:
                    shapes.append(probe(record.source, record.name))
                except Unreadable as error:
                    self.skip(*error.args)
        if not shapes:
            raise self.nothing_readable()
        labels = [label for label in counts if label is not None]
        if not cfg.conditional or not labels:
            classes = []
        elif counts[None] > counts.total() / 2:
            notice(f"Most samples in {self.name} have no label, so labels are not used.")
            classes = []
        elif not classes:
            if max(labels) > 10**6:
                raise UserError(
                    f"{self.name} has the label {max(labels)}. Number classes from 0, or pass --no_conditional."
                )
            classes = [str(label) for label in range(cfg.num_classes or max(labels) + 1)]
        self.decoder, self._buffer, self._train = make_decoder(shapes, cfg, train), cfg.shuffle_buffer, train
        whole = counts.total() < LOOK_AHEAD and self.size == counts.total()  # else the frequencies are not known
        frequencies = [counts[label] for label in range(len(classes))] if whole else []
        self.space = Space(Pixels(self.decoder.shape), list(classes), frequencies)
        return counts.total()

    def read(self, record: Record, chance: np.ndarray | None = None) -> Example:
        label = record.label if self.space.classes else 0
        if not self._train and (label is None or label >= self.space.num_classes):
            label = 0  # scores need every picture, and no labels
        if label is None:
            raise Unreadable(record.name, "it has no label")
        if label >= max(1, self.space.num_classes):
            raise UserError(
                f"{record.name} has the label {label}, beyond the {self.space.num_classes} classes found at the start. "
                "Start a new run with --num_classes set to the true count."
            )
        return Example(self.decoder(record.source, record.name, chance), label)

    def picture(self, record: Record) -> tuple[Source, str]:
        return record.source, record.name

    def names(self, record: Record) -> Sequence[str]:
        return [record.path] * 2 if record.path else ()

    def notes(self, record: Record) -> Mapping[str, Any]:
        return record.notes

    def endless(self, seed: int, reader: int, readers: int) -> Iterator[Record]:
        chooser = random.Random(mix(seed, "buffer", reader))
        buffer: list[Record] = []
        number = barren = 0
        while barren < 50:
            barren += 1
            for record in self.shuffled_pass(seed, number, reader, readers):
                barren = 0
                if len(buffer) < self._buffer:
                    buffer.append(record)
                    continue
                slot = chooser.randrange(len(buffer))
                yield buffer[slot]
                buffer[slot] = record
            number += 1
        raise self.nothing_readable()
