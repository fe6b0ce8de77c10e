"""Indexed sets of pictures, wherever their bytes come from."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from common import files
from common.backend import cores_per_process
from common.codecs import Pixels
from common.config import ImageConfig
from common.data.base import Data, Example, Unreadable
from common.data.decoding.cache import Decoded
from common.data.decoding.decoder import Source
from common.data.decoding.survey import Survey, make_decoder, survey
from common.errors import progress
from common.interfaces import Space

_SMALL_COUNT, _SMALL_BYTES, _SMALL_PIXELS = 10_000, 2**29, 3e9  # such a set is decoded at once, and loses its bad files


class Images(Data):
    """A subclass gives each picture's source and name, then calls `open`."""

    def source(self, index: int) -> tuple[Source, str]:
        raise NotImplementedError

    def open(
        self, count: int, labels: np.ndarray | None, classes: Sequence[str], cfg: ImageConfig, train: bool
    ) -> None:
        if labels is None or not cfg.conditional:
            labels, classes = np.zeros(count, np.int64), []
        self._labels, self._kept = labels, np.arange(count)  # the index of each record's source
        self._labels_digest = files.checksum({"labels": torch.from_numpy(labels)})
        self._pixels: np.ndarray | None = None
        self.size, self.max_skipped = count, cfg.max_skipped
        found = self._survey(cfg)
        self.decoder = make_decoder(self, found, cfg, train)
        self._pixels = self._as_stored()
        small = count <= _SMALL_COUNT and count * math.prod(self.decoder.shape) <= _SMALL_BYTES
        small = small and count * found.pixels / found.count <= _SMALL_PIXELS
        if cfg.crop != "center" and train:
            self._pixels = None
        elif self._pixels is None and small:
            self._decode_all(count)
        reread = train and cfg.crop == "center" and self._pixels is None
        self._decoded = Decoded(self.decoder.shape) if reread else None
        self.size, self.in_memory = len(self._labels), self._pixels is not None
        counts = np.bincount(self._labels, minlength=len(classes)).tolist() if classes else []
        self.space = Space(Pixels(self.decoder.shape), list(classes), counts)

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        if self._pixels is not None:
            return Example(self.decoder.mirror(self._pixels[record], chance), self._labels[record])
        if not self._decoded or chance is None:  # a crop that moves, or one pass over the data
            return Example(self.decoder(*self.source(record), chance), self._labels[record])
        if (pixels := self._decoded.get(record)) is None:
            self._decoded.put(record, pixels := self.decoder(*self.source(record)))
        return Example(self.decoder.mirror(pixels, chance), self._labels[record])

    def index_of(self, record: int) -> int:
        return int(self._kept[record])

    def picture(self, record: int) -> tuple[Source, str]:
        return self.source(self.index_of(record))

    def labels_digest(self) -> str:
        """A table can change them, and leave the pictures as they are."""
        return self._labels_digest if self.space.classes else ""

    def _as_stored(self) -> np.ndarray | None:
        """All pictures as (N, C, H, W), if they are stored just as the decoder would give them."""
        return None

    def _survey(self, cfg: ImageConfig) -> Survey:
        return survey(self, len(self._kept), cfg)

    def _decode_all(self, count: int) -> None:
        pixels, readable = np.empty((count, *self.decoder.shape), np.uint8), np.ones(count, bool)

        def decode(indices: range) -> dict[int, Unreadable]:
            errors = {}
            for index in indices:
                try:
                    pixels[index] = self.decoder(*self.source(index))
                except Unreadable as error:
                    errors[index] = error
            return errors

        size = max(1, count // (16 * cores_per_process()))  # a task for each picture would cost as much as a small one
        chunks = [range(count)[first : first + size] for first in range(0, count, size)]
        with ThreadPoolExecutor(cores_per_process()) as pool, progress("decoding", count, delay=2) as bar:
            for chunk, errors in zip(chunks, pool.map(decode, chunks), strict=True):
                for index, error in errors.items():
                    readable[index] = False
                    self.skip(*error.args)
                bar.update(len(chunk))
        if not readable.any():
            raise self.nothing_readable()
        self.refuse_losses(count - int(readable.sum()), count)
        self._pixels = pixels if readable.all() else pixels[readable]
        self._labels, self._kept = self._labels[readable], self._kept[readable]
