"""A set's size, colour and scale, from as many of its pictures as it takes to be sure of them."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from common import files
from common.config import ImageConfig
from common.data.base import Data, Unreadable, choose_size, may_pass
from common.data.decoding import depth
from common.data.decoding.decoder import Decoder, Source, probe
from common.errors import UserError, progress

ALL, SOME = 10_000, 256  # of a set up to the first size, all headers are read. Of a larger one, a part comes first


@dataclass
class Survey:
    count: int = 0  # of the pictures that were looked at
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
                f"{name} is a stack of {header.pages:,} pages, and a file is read as one picture. Save each page as "
                "a file of its own, as `magick stack.tif page_%04d.tif` does, or all as one .npz."
            )
        self.pixels += header.height * header.width
        self.channels = max(self.channels, header.channels)
        if len(self.sizes) < 2 and [header.height, header.width] not in self.sizes:
            self.sizes.append([header.height, header.width])
        if header.extremes is not None:
            self.extremes = depth.widest(self.extremes, header.extremes)
            self.kinds = sorted({*self.kinds, "floats" if header.extremes.dtype.kind == "f" else "integers"})


def look_at(records: Iterable[Any], picture: Callable[[Any], tuple[Source, str]], measure: bool = True) -> Survey:
    found = Survey()
    for record in records:
        found.count += 1
        try:
            found.add(*picture(record), measure)
        except Unreadable as error:
            found.skipped[error.args[0]] = error.args[1]
    return found


def survey(data: Data, count: int, cfg: ImageConfig) -> Survey:
    """A part settles a large set of 8-bit colour. A gray or a deep one could have an exception in any file."""
    measure = not cfg.value_range
    found = look_at(data.selection(count if count <= ALL else SOME, spread=True), data.picture, measure)
    if found.count < count and (found.extremes or (found.channels == 1 and not cfg.channels)):
        path = files.cache_folder("surveys") / f"{files.digest(1, data.fingerprint(), count, measure)}.json"
        with contextlib.suppress(UserError, TypeError):
            return Survey(**files.read_json(path))
        with progress("surveying", count, delay=2) as bar:
            bar.iterable = data.selection(count, spread=True)
            found = look_at(bar, data.picture, measure)
        if not may_pass(found.skipped.values()):
            with contextlib.suppress(UserError):
                files.write_json(path, vars(found))
    return found


def make_decoder(data: Data, found: Survey, cfg: ImageConfig, train: bool) -> Decoder:
    """Settle the shape and the scale from the flags, or else from the survey. The scale goes into `cfg`."""
    for name, reason in found.skipped.items():
        data.skip(name, reason)
    if not found.channels:
        raise data.nothing_readable()
    data.refuse_losses(len(found.skipped), found.count)
    size = choose_size(cfg.resolution, {(height, width) for height, width in found.sizes}, train)
    if cfg.channels not in (None, 1, 3):
        raise UserError(f"--channels {cfg.channels}: pictures have 1 or 3.")
    if found.extremes:
        cfg.value_range = depth.choose_range(found.extremes, found.kinds, data.name, stretch=train)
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
            pixels = decoder(*data.picture(record))
            colour = pixels[:, :1, :1] if colour is None else colour
            if (pixels != colour).any():
                return False
    return colour is not None
