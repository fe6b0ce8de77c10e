"""--condition_data: a folder with a conditioning image, here called its partner, for each picture."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from common.config import ImageConfig
from common.data import splits
from common.data.decoding.decoder import EXTENSIONS, Decoder, probe
from common.data.decoding.depth import Range, choose_range
from common.data.readers import tree
from common.data.readers.folder import ImageFolder
from common.data.readers.indexed import PROBES
from common.errors import UserError, notice
from common.interfaces import Data, Unreadable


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
        careful = isinstance(pictures, ImageFolder) and pictures.decoder.rules.checked_values
        own = {os.path.abspath(f"{pictures.root}/{name}") for name in pictures.parts} if pictures and careful else ()
        names = [
            name for name in names if name.lower().endswith(EXTENSIONS) and os.path.abspath(root / name) not in own
        ]
        if not names:
            raise UserError(f"--condition_data {folder} holds no pictures, other than any of --data itself.")
        self._suffix, suffix = _shared_suffix(own), _shared_suffix(names) if careful else ""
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

    def survey(self) -> tuple[int, Range | None]:
        """Their channels, and if they are deep, their scale."""
        try:
            spread = np.unique(np.linspace(0, len(self.paths) - 1, PROBES, dtype=int))
            headers = [probe(self.paths[index], os.path.basename(self.paths[index]), True, True) for index in spread]
            some = np.stack([Decoder((1, 64, 64))(self.paths[index], self.paths[index]) for index in spread[::8]])
        except Unreadable as error:
            raise UserError("--condition_data: {} is unreadable ({}).".format(*error.args)) from None
        seen = [each.extremes for each in headers if each.extremes is not None]
        if not seen and (some.max() < 40 or some.min() > 250):
            remedy = "Save label maps with a palette or in 16 bits, and white strokes on black, without transparency."
            notice(f"warning: images in {self.folder} are nearly {'black' if some.max() < 40 else 'blank'}. {remedy}")
        return max(each.channels for each in headers), choose_range(seen, str(self.folder), "") if seen else None
