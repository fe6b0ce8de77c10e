"""Sets of pictures that are read front to back."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.config import ImageConfig
from common.data.annotations.columns import numbered
from common.data.decoding.decoder import Header, Source
from common.data.readers.indexed import PROBES, make_decoder, survey
from common.errors import UserError, notice
from common.interfaces import Data, Example, Space, Unreadable
from common.interfaces.codecs import Pixels
from common.rng import mix

LOOK_AHEAD = 8192  # samples read at the start, to find the shape and the classes


class Record(NamedTuple):
    source: Source
    name: str
    label: int | str | None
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
        headers: list[Header] = []
        counts: Counter[int | str | None] = Counter()
        for number, record in enumerate(first):
            counts[record.label] += 1
            if len(headers) < PROBES or number % 32 == 0:
                try:
                    headers.append(survey(self, record.source, record.name, cfg))
                except Unreadable as error:
                    self.skip(*error.args)
        if not headers:
            raise self.nothing_readable()
        self._numbers: dict[str, int] = {}  # of classes that are named by words
        if cfg.conditional and any(isinstance(label, str) for label in counts):
            classes = numbered([str(label) for label in counts if label is not None], cfg.rules)[1]
            self._numbers = {name.casefold(): number for number, name in enumerate(classes)}
        counts = Counter(map(self._number, counts.elements()))
        labels = [label for label in counts if isinstance(label, int)]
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
        self.decoder, self._buffer, self._train = (
            make_decoder(self.name, headers, cfg, train),
            cfg.shuffle_buffer,
            train,
        )
        whole = counts.total() < LOOK_AHEAD and self.size == counts.total()  # else the frequencies are not known
        frequencies = [counts[label] for label in range(len(classes))] if whole else []
        self.space = Space(Pixels(self.decoder.shape), list(classes), frequencies)
        return counts.total()

    def _number(self, label: int | str | None) -> int | None:
        """A word that was not seen at the start gets a number beyond the classes."""
        if label is None or (isinstance(label, int) and not self._numbers):
            return label
        return self._numbers.get(str(label).casefold(), 2**62)

    def read(self, record: Record, chance: np.ndarray | None = None) -> Example:
        label = self._number(record.label) if self.space.classes else 0
        if not self._train and (label is None or label >= self.space.num_classes):
            label = 0  # scores need every picture, and no labels
        if label is None:
            raise Unreadable(record.name, "it has no label")
        if label >= max(1, self.space.num_classes):
            raise UserError(
                f"{record.name} has the label {record.label}, beyond the {self.space.num_classes} classes found at the "
                "start. Number the classes from 0, and start a new run with --num_classes set to their count."
            )
        return Example(self.decoder(record.source, record.name, chance), label)

    def picture(self, record: Record) -> tuple[Source, str]:
        return record.source, record.name

    def names(self, record: Record) -> Sequence[str]:
        return [record.path] * 2 if record.path else ()

    def annotations(self, record: Record) -> dict[str, Any]:
        return {"labels": record.label} if self.space.classes else {}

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
