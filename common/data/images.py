"""Indexed sets of images, with a scan for their size, colour and scale, and a cache of their decoded pixels."""

import contextlib
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import psutil
import torch

from common import files
from common.backend import cores_per_process, replicas_here
from common.codecs import Pixels
from common.config import ImageConfig
from common.data.base import Data, Example, Unreadable, choose_size, may_pass
from common.data.decoding import Decoder, Source, choose_range, probe
from common.errors import UserError, progress
from common.interfaces import Space

ALL, SOME = 10_000, 256  # of a set up to the first size, all headers are read. Of a larger one, a part comes first
_SMALL_COUNT, _SMALL_BYTES, _SMALL_PIXELS = 10_000, 2**29, 3e9  # such a set is decoded at once, and loses its bad files


class Images(Data):
    """A subclass gives each image's source and name, then calls `open`."""

    def source(self, index: int) -> tuple[Source, str]:
        raise NotImplementedError

    def open(
        self, count: int, labels: np.ndarray | None, classes: Sequence[str], cfg: ImageConfig, train: bool
    ) -> None:
        if labels is None or not cfg.conditional:
            labels, classes = np.zeros(count, np.int64), []
        self._labels, self._kept = labels, np.arange(count)  # the index of each record's source
        self._labels_digest = files.checksum({"labels": torch.from_numpy(labels)})
        self.size, self.max_skipped = count, cfg.max_skipped
        found = self._scan(cfg)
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

    def stored_image(self, record: int) -> tuple[Source, str]:
        return self.source(self.index_of(record))

    def labels_digest(self) -> str:
        """A table can change them, and leave the images as they are."""
        return self._labels_digest if self.space.classes else ""

    def _as_stored(self) -> np.ndarray | None:
        """All images as (N, C, H, W), if they are stored just as the decoder would give them."""
        return None

    def _scan(self, cfg: ImageConfig) -> "Scan":
        return scan(self, len(self._kept), cfg)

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

        size = max(1, count // (16 * cores_per_process()))  # a task for each image would cost as much as a small one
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


# ------------------------------------------------------------------------------------------------------------- the scan


@dataclass
class Scan:
    count: int = 0  # of the images that were looked at
    pixels: int = 0  # of the readable ones together
    channels: int = 0
    sizes: list[list[int]] = field(default_factory=list)  # up to two, which tell whether all share one
    extremes: list[float] = field(default_factory=list)  # of the deep ones, as `depth.extremes` has them
    kinds: list[str] = field(default_factory=list)  # of those: 'integers', 'floats' or both
    skipped: dict[str, str] = field(default_factory=dict)

    def add(self, source: Source, name: str, measure: bool) -> None:
        header = probe(source, name, measure, hasty=True)
        if header.pages > 1:
            raise UserError(
                f"{name} is a stack of {header.pages:,} pages, and a file is read as one image. Save each page as "
                "a file of its own, as `magick stack.tif page_%04d.tif` does, or all as one .npz."
            )
        self.pixels += header.height * header.width
        self.channels = max(self.channels, header.channels)
        if len(self.sizes) < 2 and [header.height, header.width] not in self.sizes:
            self.sizes.append([header.height, header.width])
        if header.extremes is not None:
            pairs = zip((min, max, min, max), self.extremes or header.extremes, header.extremes, strict=True)
            self.extremes = [float(widest(known, new)) for widest, known, new in pairs]
            self.kinds = sorted({*self.kinds, "floats" if header.extremes.dtype.kind == "f" else "integers"})


def scan(data: Data, count: int, cfg: ImageConfig) -> Scan:
    """A part settles a large set of 8-bit colour. A gray or a deep one could have an exception in any file."""
    measure = not cfg.value_range
    found = look_at(data.selection(count if count <= ALL else SOME, spread=True), data.stored_image, measure)
    if found.count < count and (found.extremes or (found.channels == 1 and not cfg.channels)):
        path = files.cache_folder("surveys") / f"{files.digest(1, data.fingerprint(), count, measure)}.json"
        with contextlib.suppress(UserError, TypeError):
            return Scan(**files.read_json(path))
        with progress("surveying", count, delay=2) as bar:
            bar.iterable = data.selection(count, spread=True)
            found = look_at(bar, data.stored_image, measure)
        if not may_pass(found.skipped.values()):
            with contextlib.suppress(UserError):
                files.write_json(path, vars(found))
    return found


def look_at(records: Iterable[Any], picture: Callable[[Any], tuple[Source, str]], measure: bool = True) -> Scan:
    found = Scan()
    for record in records:
        found.count += 1
        try:
            found.add(*picture(record), measure)
        except Unreadable as error:
            found.skipped[error.args[0]] = error.args[1]
    return found


def make_decoder(data: Data, found: Scan, cfg: ImageConfig, train: bool) -> Decoder:
    """Settle the shape and the scale from the flags, or else from the survey. The scale goes into `cfg`."""
    for name, reason in found.skipped.items():
        data.skip(name, reason)
    if not found.channels:
        raise data.nothing_readable()
    data.refuse_losses(len(found.skipped), found.count)
    size = choose_size(cfg.resolution, {(height, width) for height, width in found.sizes}, train)
    if cfg.channels not in (None, 1, 3):
        raise UserError(f"--channels {cfg.channels}: images have 1 or 3.")
    if found.extremes:
        cfg.value_range = choose_range(found.extremes, found.kinds, data.name, stretch=train)
    shape = (cfg.channels or found.channels, *size)
    decoder = Decoder(shape, cfg.crop, cfg.flip, train, cfg.value_range, only_gray=shape[0] == 1 and not cfg.channels)
    if (train or data.size != 1) and _is_blank(data, decoder):  # one blank image may be a canvas to edit
        raise UserError(
            f"The images of {data.name} come out blank, all in one colour. Transparency is put over white, so white "
            "shapes need another background: `magick mogrify -path NEW -background black -alpha remove *.png`."
        )
    return decoder


def _is_blank(data: Data, decoder: Decoder) -> bool:
    """Whether a random subset has one colour throughout. The first image usually settles it."""
    colour = None
    for record in data.selection(SOME, spread=True):
        with contextlib.suppress(Unreadable):
            pixels = decoder(*data.stored_image(record))
            colour = pixels[:, :1, :1] if colour is None else colour
            if (pixels != colour).any():
                return False
    return colour is not None


# ------------------------------------------------------------------------------------------ the cache of decoded images


class Decoded:
    """A nameless file, with a row for each image that fits the budget: one byte that marks it as kept, then pixels.

    The system holds the file in memory, once for all workers. Unlike shared memory, it can give way if memory runs out.
    """

    def __init__(self, shape: tuple[int, ...], rows: int | None = None, descriptor: Any = None) -> None:
        self.shape, self.row_bytes = shape, 1 + math.prod(shape)
        self.rows = _budget() // self.row_bytes if rows is None else rows
        with open(descriptor.detach()) if descriptor else tempfile.TemporaryFile() as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)

    def get(self, index: int) -> np.ndarray | None:
        row = os.pread(self.descriptor, self.row_bytes, index * self.row_bytes)
        return np.ndarray(self.shape, np.uint8, row, offset=1) if row.startswith(b"\1") else None

    def put(self, index: int, pixels: np.ndarray) -> None:
        if index < self.rows:
            with contextlib.suppress(OSError):  # on a full disk, the image is decoded again
                if os.pwrite(self.descriptor, pixels.tobytes(), index * self.row_bytes + 1) == pixels.size:
                    os.pwrite(self.descriptor, b"\1", index * self.row_bytes)  # last, so that no reader sees half a row


# A worker that is spawned, and not forked, is handed the same file.
ForkingPickler.register(Decoded, lambda kept: (Decoded, (kept.shape, kept.rows, DupFd(kept.descriptor))))


def _budget() -> int:
    """The bytes that this process may keep: its share of a quarter of the memory, or of the temporary folder's room."""
    room = min(psutil.virtual_memory().available, shutil.disk_usage(tempfile.gettempdir()).free)
    return room // 4 // replicas_here()
