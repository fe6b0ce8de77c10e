"""Indexed sets of pictures, wherever their bytes come from."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from common import files
from common.backend import cores_per_process
from common.config import ImageConfig
from common.data import decoding
from common.data.decoding.decoder import Decoder, Header, Source, probe
from common.errors import UserError, notice, progress
from common.interfaces import Data, Example, Space, Unreadable, choose_size
from common.interfaces.codecs import Pixels

_SMALL_COUNT, _SMALL_BYTES, _SMALL_PIXELS = 10_000, 2**29, 3e9  # such a set is decoded at once, and loses its bad files
PROBES, _MEASURED = 256, 1024  # pictures whose headers stand for a large set; the most deep ones that are decoded
_PAGES = "only the first page or frame of a file is read. Save each as a file of its own"


def make_decoder(name: str, headers: Sequence[Header], cfg: ImageConfig, train: bool) -> Decoder:
    """Settle the shape and the scale from the flags, or else from some of the pictures. The scale goes into `cfg`."""
    size = choose_size(cfg.resolution, {(each.height, each.width) for each in headers}, train)
    if cfg.channels not in (None, 1, 3):
        raise UserError(f"--channels {cfg.channels}: pictures have 1 or 3.")
    channels = cfg.channels or max(each.channels for each in headers)
    if seen := [each.extremes for each in headers if each.extremes is not None]:
        cfg.value_range = decoding.depth.choose_range(seen, name)
    return Decoder((channels, *size), cfg.crop, cfg.flip, train, cfg.value_range, cfg.rules)


def survey(data: Data, source: Source, name: str, cfg: ImageConfig, measure: bool = True) -> Header:
    """A picture's header. Its further pages are counted as left out."""
    header = probe(source, name, measure and cfg.rules.one_scale and not cfg.value_range, hasty=True)
    if header.pages > 1:
        if _PAGES not in data.left_out:
            notice(f"warning: {name} has {header.pages - 1:,} more pages or frames: {_PAGES}.")
        data.left_out[_PAGES] += header.pages - 1
    return header


class Images(Data):
    """A subclass gives each picture's source and name, then calls `open`."""

    def source(self, index: int) -> tuple[Source, str]:
        raise NotImplementedError

    def listing(self) -> str:
        """A fingerprint of the files."""
        raise NotImplementedError

    def open(
        self, count: int, labels: np.ndarray | None, classes: Sequence[str], cfg: ImageConfig, train: bool
    ) -> None:
        if labels is None or not cfg.conditional:
            labels, classes = np.zeros(count, np.int64), []
        self._labels, self._kept = labels, np.arange(count)  # the index of each record's source
        self._pixels: np.ndarray | None = None
        headers = self._probe(count, cfg)
        if not headers:
            raise self.nothing_readable()
        self.decoder = make_decoder(self.name, headers, cfg, train)
        self._pixels = self._as_stored()
        small = count <= _SMALL_COUNT and count * np.prod(self.decoder.shape) <= _SMALL_BYTES
        small = small and count * np.mean([each.height * each.width for each in headers]) <= _SMALL_PIXELS
        if cfg.crop != "center" and train:
            self._pixels = None
        elif self._pixels is None and small:
            self._decode_all(count)
        reread = train and cfg.crop == "center" and self._pixels is None
        self._decoded = decoding.decoded.Decoded(self.decoder.shape) if reread else None
        self.size, self.in_memory = len(self._labels), self._pixels is not None
        counts = np.bincount(self._labels, minlength=len(classes)).tolist() if classes else []
        self.space = Space(Pixels(self.decoder.shape), list(classes), counts)

    def read(self, record: int, chance: np.ndarray | None = None) -> Example:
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

    def annotations(self, record: int) -> dict[str, Any]:
        return {"labels": int(self._labels[record])} if self.space.classes else {}

    def fingerprint(self) -> str:
        return files.digest(self.listing(), *self.decoder.describe(), *self._labels_digest())

    def _labels_digest(self) -> list[str]:
        """A table can change them, and leave the pictures as they are."""
        return [files.checksum({"labels": torch.from_numpy(self._labels)})] if self.decoder.rules.listed_labels else []

    def _as_stored(self) -> np.ndarray | None:
        """All pictures as (N, C, H, W), if they are stored just as the decoder would give them."""
        return None

    def _probe(self, count: int, cfg: ImageConfig) -> list[Header]:
        """Of every picture of a small set, and of an even spread of a large one."""
        headers, chosen = [], range(count) if count <= _SMALL_COUNT else np.linspace(0, count - 1, PROBES, dtype=int)
        for place, index in enumerate(chosen):
            try:
                headers.append(survey(self, *self.source(int(index)), cfg, place % (1 + len(chosen) // _MEASURED) == 0))
            except Unreadable as error:
                self.skip(*error.args)
        return headers

    def _decode_all(self, count: int) -> None:
        pixels, readable = np.empty((count, *self.decoder.shape), np.uint8), np.ones(count, bool)

        def decode(index: int) -> Unreadable | None:
            try:
                pixels[index] = self.decoder(*self.source(index))
            except Unreadable as error:
                return error
            return None

        bar = progress("decoding", count) if count > 1000 else None
        with ThreadPoolExecutor(cores_per_process()) as pool, bar if bar is not None else contextlib.nullcontext():
            for index, error in enumerate(pool.map(decode, range(count))):
                if error:
                    readable[index] = False
                    self.skip(*error.args)
                if bar is not None:
                    bar.update()
        if not readable.any():
            raise self.nothing_readable()
        self._pixels = pixels if readable.all() else pixels[readable]
        self._labels, self._kept = self._labels[readable], self._kept[readable]
