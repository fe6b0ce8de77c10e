"""--condition_data: a folder with a conditioning image, here called its partner, for each picture."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from common.config import ImageConfig
from common.data import decoding, splits
from common.data.decoding.decoder import EXTENSIONS
from common.data.decoding.depth import Range, choose_range
from common.data.decoding.survey import ALL, SOME, look_at
from common.data.readers import tree
from common.data.readers.folder import ImageFolder
from common.errors import UserError, notice
from common.interfaces import Data, Unreadable
from common.rng import part


def _shared_suffix(names: Collection[str]) -> str:
    """As `_mask` or `x4`, if all have one."""
    ending = os.path.commonprefix([posixpath.splitext(name)[0][::-1] for name in names])[::-1]
    return found[0] if (found := re.search(r"([-_. ]|x\d)[^/]*$", ending)) and len(names) > 1 else ""


class Partners:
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
        """The path of the partner of a picture with those names."""
        for name, by_stem in zip(names, self._by_stem, strict=True):
            stem, extension = posixpath.splitext(name)
            if found := (every := by_stem.get(stem) or by_stem.get(stem.removesuffix(self._suffix), [])):
                if len(found) > 1 and not (found := [path for path in found if path.endswith(extension)]):
                    raise UserError(f"{name} has several conditioning images: {', '.join(every)}. Keep one.")
                return found[0]
        return None

    def survey(self, kind: str) -> tuple[str, int, Range | None]:
        """Their --condition_kind, their channels, and if they are deep, their scale."""
        if kind == "auto":
            kind = self._kind()
        if kind != "picture":
            notice(f"The conditioning images are read as maps of {kind}. --condition_kind picture would blend them.")
            return kind, 3, None
        count = len(self.paths)
        found = look_at(part(count, count if count <= ALL else SOME), self._picture)
        if found.count < count and (found.extremes or found.channels == 1):  # any other could differ
            found = look_at(range(count), self._picture)
        for name, reason in found.skipped.items():
            raise UserError(f"--condition_data: {name} is unreadable ({reason}).")
        whole = found.extremes[:2] * 2  # no flag sets their scale, so a hot pixel counts as any other
        return kind, found.channels, choose_range(whole, found.kinds, str(self.folder), True) if whole else None

    def _picture(self, index: int) -> tuple[str, str]:
        return self.paths[index], self.paths[index]

    def _kind(self) -> str:
        """A map has a few values, in flat areas. Black and white alone are a mask or a drawing, which may blend."""
        try:
            stored = [decoding.pillow.stored_values(*self._picture(index)) for index in part(len(self.paths), 32)]
        except Unreadable as error:
            raise UserError("--condition_data: {} is unreadable ({}).".format(*error.args)) from None
        images = [image for image, _ in stored]
        values = [np.unique(image if image.ndim == 2 else image @ [1 << 16, 1 << 8, 1]) for image in images]
        few = np.mean([len(own) <= max(4, min(64, image.size / 16)) for own, image in zip(values, images, strict=True)])
        flat = np.mean([(image[:, 1:] == image[:, :-1]).mean() for image in images if image.shape[1] > 1] or [0])
        every = set(np.concatenate(values).tolist())
        if few >= 0.9 and flat > 0.4 and len(every) > 1 and every not in ({0, 255}, {0, 65535}):
            if (
                all(image.ndim == 2 and image.dtype.kind != "f" for image in images)
                and 0 <= min(every) <= max(every) < 4096
            ):
                return "labels"
            if all(has_palette for _, has_palette in stored):
                return "colours"
        shades = np.concatenate([np.unique(image) for image in images])
        shades = shades[shades < 255] if len(every) > 2 else shades  # 255 often stands for no label
        if shades.dtype == np.uint8 and len(shades) and np.ptp(shades) < 40:
            raise UserError(
                f"The images in --condition_data {self.folder} have nearly one shade, from {shades.min()} to "
                f"{shades.max()}. If they are maps of class numbers, add --condition_kind labels. White strokes need a "
                "black ground, not a clear one. To use them as they are, add --condition_kind picture."
            )
        return "picture"
