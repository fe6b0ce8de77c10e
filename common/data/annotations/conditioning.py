"""--condition_data: a folder with a conditioning image for each picture, and whether those are maps of labels."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from common.config import ImageConfig
from common.data import splits
from common.data.base import Data, Unreadable
from common.data.decoding.decoder import EXTENSIONS, stored_values
from common.data.decoding.depth import LABELS, Range, choose_range
from common.data.decoding.survey import survey
from common.data.readers import tree
from common.data.readers.folder import ImageFolder
from common.errors import UserError, notice
from common.rng import part


def _shared_suffix(names: Collection[str]) -> str:
    """As `_mask` or `x4`, if all have one."""
    ending = os.path.commonprefix([posixpath.splitext(name)[0][::-1] for name in names])[::-1]
    return found[0] if (found := re.search(r"([-_. ]|x\d)[^/]*$", ending)) and len(names) > 1 else ""


class ConditionImages:
    """`paths` are in name order: those of `split`, if the folder has it, and else all. None is one of `pictures`."""

    def __init__(self, folder: str, split: str = "", pictures: Data | None = None) -> None:
        self.folder = root = Path(folder).expanduser()
        if not root.exists():
            raise UserError(f"--condition_data {folder} does not exist. Give a folder of pictures.")
        root, names = (root, tree.walk(root)) if root.is_dir() else (root.parent, [root.name])
        own = set(map(os.path.abspath, pictures.files())) if isinstance(pictures, ImageFolder) else set()
        names = [
            name for name in names if name.lower().endswith(EXTENSIONS) and os.path.abspath(root / name) not in own
        ]
        if not names:
            raise UserError(f"--condition_data {folder} holds no pictures, other than any of --data itself.")
        self._suffix, suffix = _shared_suffix(own), _shared_suffix(names)
        inner, chosen = tree.unwrap(root, names)
        found = splits.of_pictures(chosen, ImageConfig(data=folder)) if split else {}
        if kind := next((kind for kind in (("val", "test") if split == "val" else (split,)) if kind in found), None):
            inner, chosen = tree.unwrap(inner, found[kind])
        self.paths = [f"{inner}/{name}" for name in chosen]
        self._by_stem: list[dict[str, list[str]]] = []  # as `Data.names` has them: in full, and unwrapped
        for base, some in ((root, names), (inner, chosen)):
            self._by_stem.append(defaultdict(list))
            for name in some:
                for stem in {whole := posixpath.splitext(name)[0], whole.removesuffix(suffix)}:
                    self._by_stem[-1][stem].append(f"{base}/{name}")

    def find(self, names: Sequence[str]) -> str | None:
        """The path of the conditioning image of a picture with those names."""
        for name, by_stem in zip(names, self._by_stem, strict=True):
            stem, extension = posixpath.splitext(name)
            if found := (every := by_stem.get(stem) or by_stem.get(stem.removesuffix(self._suffix), [])):
                if len(found) > 1 and not (found := [path for path in found if path.endswith(extension)]):
                    raise UserError(f"{name} has several conditioning images: {', '.join(every)}. Keep one.")
                return found[0]
        return None

    def survey(self, kind: str) -> tuple[str, int, Range | None]:
        """Their --condition_kind, their channels, and if they are deep, their scale."""
        images = _Images(str(self.folder), self.paths)
        found = survey(images, len(self.paths), ImageConfig())
        images.skipped = found.skipped  # training names each one that it meets
        if not found.channels:
            raise images.nothing_readable()
        if kind == "auto":
            readable = [path for path in self.paths if path not in found.skipped]
            kind = condition_kind([readable[index] for index in part(len(readable), 32)], self.folder)
        if kind != "picture":
            notice(f"The conditioning images are read as maps of {kind}. --condition_kind picture would blend them.")
            return kind, 3, None
        whole = found.extremes[:2] * 2  # no flag sets their scale, so a hot pixel counts as any other
        return kind, found.channels, choose_range(whole, found.kinds, images.name, stretch=True) if whole else None


class _Images(Data):
    """Enough of a data set to be surveyed."""

    def __init__(self, name: str, paths: list[str]) -> None:
        super().__init__()
        self.name, self.paths, self.size = name, paths, len(paths)

    def files(self) -> list[str]:
        return self.paths

    def picture(self, record: int) -> tuple[str, str]:
        return self.paths[record], self.paths[record]


_BLACK_AND_WHITE = ({0, 255}, {0, 65535})  # a mask or a drawing, whose edges may blend


def condition_kind(paths: Sequence[str], folder: object) -> str:
    """The --condition_kind of a set that these images stand for."""
    try:
        images, have_palettes = zip(*(stored_values(path, path) for path in paths), strict=True)
    except Unreadable as error:
        raise UserError("--condition_data: {} is unreadable ({}).".format(*error.args)) from None
    values = [np.unique(image if image.ndim == 2 else image @ [1 << 16, 1 << 8, 1]) for image in images]
    every = set(np.concatenate(values).tolist())
    if len(every) > 1 and every not in _BLACK_AND_WHITE and _have_few_flat_areas(images, values):
        are_numbers = all(image.ndim == 2 and image.dtype.kind != "f" for image in images)
        if are_numbers and min(every) >= 0 and max(every) < LABELS:
            return "labels"
        if all(have_palettes):
            return "colours"

    shades = np.concatenate([np.unique(image) for image in images])
    if len(every) > 2:
        shades = shades[shades < 255]  # which often stands for no label
    if shades.dtype == np.uint8 and len(shades) and np.ptp(shades) < 40:
        raise UserError(
            f"The images in --condition_data {folder} have nearly one shade, from {shades.min()} to {shades.max()}. "
            "If they are maps of class numbers, add --condition_kind labels. White strokes need a black ground, not "
            "a clear one. To use them as they are, add --condition_kind picture."
        )
    return "picture"


def _have_few_flat_areas(images: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> bool:
    few = [len(own) <= np.clip(image.size / 16, 4, 64) for image, own in zip(images, values, strict=True)]
    flat = [(image[:, 1:] == image[:, :-1]).mean() if image.shape[1] > 1 else 0 for image in images]
    return bool(np.mean(few) >= 0.9 and np.mean(flat) > 0.4)
