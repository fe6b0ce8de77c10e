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

ALL = 10_000  # in a set of up to this many images, all headers are read
SOME = 256  # in a larger set, this many are read first

# A set within all three limits is decoded at the start, and its bad files are dropped then.
_SMALL_COUNT = 10_000
_SMALL_BYTES = 2**29  # once decoded
_SMALL_PIXELS = 3e9  # as stored


class Images(Data):
    """A set of images that can be read in any order. A subclass defines `source`, and then calls `open`."""

    def source(self, index: int) -> tuple[Source, str]:
        """Return an image's path, bytes or pixels, and its name in messages."""
        raise NotImplementedError

    def open(
        self, count: int, labels: np.ndarray | None, classes: Sequence[str], cfg: ImageConfig, train: bool
    ) -> None:
        """Learn the images' shape and scale, and decode them all now if the set is small."""
        if labels is None or not cfg.conditional:
            labels = np.zeros(count, np.int64)
            classes = []
        self._labels = labels
        self._labels_digest = files.checksum({"labels": torch.from_numpy(labels)})
        self._kept = np.arange(count)  # the index of each record's source
        self.size = count
        self.max_skipped = cfg.max_skipped
        seen = self._scan(cfg)
        self.decoder = make_decoder(self, seen, cfg, train)

        is_small = (
            count <= _SMALL_COUNT
            and count * math.prod(self.decoder.shape) <= _SMALL_BYTES
            and count * seen.pixels / seen.count <= _SMALL_PIXELS
        )
        self._pixels: np.ndarray | None = None  # all the images, if they are held decoded
        self._decoded: Decoded | None = None
        if cfg.crop == "center" or not train:  # a random crop needs the whole image each time
            self._pixels = self._as_stored()
            if self._pixels is None and is_small:
                self._decode_all(count)
            elif self._pixels is None and train:
                self._decoded = Decoded(self.decoder.shape)

        self.size = len(self._labels)
        self.in_memory = self._pixels is not None
        counts = np.bincount(self._labels, minlength=len(classes)).tolist() if classes else []
        self.space = Space(Pixels(self.decoder.shape), list(classes), counts)

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        if self._pixels is not None:
            return Example(self.decoder.mirror(self._pixels[record], chance), self._labels[record])
        if not self._decoded or chance is None:  # a random crop, or one pass over the data
            return Example(self.decoder(*self.source(record), chance), self._labels[record])
        if (pixels := self._decoded.get(record)) is None:
            pixels = self.decoder(*self.source(record))
            self._decoded.put(record, pixels)
        return Example(self.decoder.mirror(pixels, chance), self._labels[record])

    def index_of(self, record: int) -> int:
        """Return the index of a record's source. The two differ once unreadable images have been dropped."""
        return int(self._kept[record])

    def stored_image(self, record: int) -> tuple[Source, str]:
        return self.source(self.index_of(record))

    def labels_digest(self) -> str:
        """The labels have their own digest, since a table can change them and leave the images as they are."""
        return self._labels_digest if self.space.classes else ""

    def _as_stored(self) -> np.ndarray | None:
        """Return all images as (N, C, H, W), if they are stored just as the decoder would give them."""
        return None

    def _scan(self, cfg: ImageConfig) -> "Scan":
        return scan(self, len(self._kept), cfg)

    def _decode_all(self, count: int) -> None:
        pixels = np.empty((count, *self.decoder.shape), np.uint8)
        readable = np.ones(count, bool)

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
        self._labels = self._labels[readable]
        self._kept = self._kept[readable]


# ------------------------------------------------------------------------------------------------------------- the scan


@dataclass
class Scan:
    """What some images' headers say of their size, colour and scale. The fields are the keys of a cached file."""

    count: int = 0  # of the images that were looked at
    pixels: int = 0  # of the readable ones together
    channels: int = 0
    sizes: list[list[int]] = field(default_factory=list)  # up to two, which tell whether all share one
    extremes: list[float] = field(default_factory=list)  # of those of high bit depth, as `extremes_of` has them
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
    """Scan as many of a set's `count` images as it takes to be sure of their size, colour and scale.

    A random subset settles a large set of 8-bit colour. One that is gray or of high bit depth could have an exception
    in any file, so all of it is scanned, and the result is cached.
    """
    measure = not cfg.value_range
    seen = look_at(data.selection(count if count <= ALL else SOME, spread=True), data.stored_image, measure)
    if seen.count < count and (seen.extremes or (seen.channels == 1 and not cfg.channels)):
        path = files.cache_folder("surveys") / f"{files.digest(1, data.fingerprint(), count, measure)}.json"
        with contextlib.suppress(UserError, TypeError):
            return Scan(**files.read_json(path))
        with progress("scanning", count, delay=2) as bar:
            bar.iterable = data.selection(count, spread=True)
            seen = look_at(bar, data.stored_image, measure)
        if not may_pass(seen.skipped.values()):
            with contextlib.suppress(UserError):
                files.write_json(path, vars(seen))
    return seen


def look_at(records: Iterable[Any], source_of: Callable[[Any], tuple[Source, str]], measure: bool = True) -> Scan:
    """Scan these records. With `measure`, those of high bit depth are decoded for their extremes."""
    seen = Scan()
    for record in records:
        seen.count += 1
        try:
            seen.add(*source_of(record), measure)
        except Unreadable as error:
            seen.skipped[error.args[0]] = error.args[1]
    return seen


def make_decoder(data: Data, seen: Scan, cfg: ImageConfig, train: bool) -> Decoder:
    """Settle the shape and the scale from the flags, or else from the scan. The scale goes into `cfg`."""
    for name, reason in seen.skipped.items():
        data.skip(name, reason)
    if not seen.channels:
        raise data.nothing_readable()
    data.refuse_losses(len(seen.skipped), seen.count)
    size = choose_size(cfg.resolution, {(height, width) for height, width in seen.sizes}, train)
    if cfg.channels not in (None, 1, 3):
        raise UserError(f"--channels {cfg.channels}: images have 1 or 3.")
    if seen.extremes:
        cfg.value_range = choose_range(seen.extremes, seen.kinds, data.name, stretch=train)
    shape = (cfg.channels or seen.channels, *size)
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
            if colour is None:
                colour = pixels[:, :1, :1]
            if (pixels != colour).any():
                return False
    return colour is not None


# ------------------------------------------------------------------------------------------ the cache of decoded images


class Decoded:
    """Images that are decoded once, when training first reads them, and then shared by a process and its workers.

    They are in a nameless file, with a row for each image that fits the budget: one byte that marks it as kept, then
    its pixels. The system holds the file in memory, once for all workers. Unlike shared memory, it can give way if
    memory runs out.
    """

    def __init__(self, shape: tuple[int, ...], rows: int | None = None, descriptor: Any = None) -> None:
        self.shape = shape
        self.row_bytes = 1 + math.prod(shape)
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
ForkingPickler.register(Decoded, lambda cache: (Decoded, (cache.shape, cache.rows, DupFd(cache.descriptor))))


def _budget() -> int:
    """The bytes that this process may keep: its share of a quarter of the memory, or of the temporary folder's room."""
    room = min(psutil.virtual_memory().available, shutil.disk_usage(tempfile.gettempdir()).free)
    return room // 4 // replicas_here()
