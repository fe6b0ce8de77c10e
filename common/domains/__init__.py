"""Kinds of data other than pictures. Each has a folder here, and the rest of `common/` knows only this table."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.config import DataConfig
from common.domains.beatmaps.codec import Playfield
from common.domains.beatmaps.sampling import sample_maps, score_maps
from common.domains.beatmaps.windows import Windows
from common.domains.mri.codec import KSpace
from common.domains.mri.slices import Slices
from common.interfaces import Codec, Data, Space


class Domain(NamedTuple):
    suffixes: tuple[str, ...]
    pictures_per_file: float  # a folder with more pictures than this for each such file is an image folder
    reader: Callable[[Path, list[str], DataConfig], Data]
    codec: Callable[[Sequence[int]], Codec]  # from a sample's shape
    write: Callable[..., None] | None = None  # for samples that are more than pictures
    score: Callable[..., dict[str, Any]] | None = None  # in place of FID


DOMAINS = {  # by the kind that the codec describes
    "beatmap": Domain(
        (".osu", ".osz", ".olz"), float("inf"), Windows, lambda s: Playfield(s[1]), sample_maps, score_maps
    ),
    "kspace": Domain((".h5", ".hdf5"), 10, Slices, lambda s: KSpace(s[1:])),
}


def domain_of(space: Space) -> Domain | None:
    return DOMAINS.get(space.codec.describe()["kind"])
