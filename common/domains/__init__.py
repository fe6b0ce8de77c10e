"""Kinds of data other than images and arrays. The rest of `common/` knows only these two tables.

Each has a module with a `Reader` of its files and `make_codec(shape)`. Beatmaps also have `sample_maps` and
`score_maps`, in place of grids and FID.
"""

import importlib
import math
from types import ModuleType

PACKAGES = {"beatmap": "beatmaps", "kspace": "mri"}  # by the kind that the codec describes
FILES = {  # their suffixes, and the images for each such file beyond which a folder is an image folder
    "beatmap": ((".osu", ".osz", ".olz"), math.inf),
    "kspace": ((".h5", ".hdf5"), 10),
}


def domain(kind: str) -> ModuleType:
    return importlib.import_module(f"common.domains.{PACKAGES[kind]}")
