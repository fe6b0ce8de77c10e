"""--condition_data: a folder with a conditioning image, here called its partner, for each picture."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.config import ImageConfig
from common.data import splits
from common.data.decoding.decoder import EXTENSIONS, probe
from common.data.decoding.depth import Range, choose_range
from common.data.readers import tree
from common.data.readers.indexed import PROBES
from common.errors import UserError
from common.interfaces import Unreadable


class Partners:
    """`paths` are in name order: those of `split`, if the folder has it, and else all."""

    def __init__(self, folder: str, split: str = "") -> None:
        self.folder = root = Path(folder).expanduser()
        if not root.exists():
            raise UserError(f"--condition_data {folder} does not exist. Give a folder of pictures.")
        root, names = (root, tree.walk(root)) if root.is_dir() else (root.parent, [root.name])
        if not (names := [name for name in names if name.lower().endswith(EXTENSIONS)]):
            raise UserError(f"--condition_data {folder} holds no pictures.")
        inner, chosen = tree.unwrap(root, names)
        found = splits.of_pictures(chosen, ImageConfig(data=folder)) if split else {}
        if kind := next((kind for kind in (("val", "test") if split == "val" else (split,)) if kind in found), None):
            inner, chosen = tree.unwrap(inner, found[kind])
        self.paths = [f"{inner}/{name}" for name in chosen]
        self._by_stem: list[dict[str, list[str]]] = []  # as `Data.names` has them: in full, and unwrapped
        for base, some in ((root, names), (inner, chosen)):
            self._by_stem.append(defaultdict(list))
            for name in some:
                self._by_stem[-1][posixpath.splitext(name)[0]].append(f"{base}/{name}")

    def find(self, names: Sequence[str]) -> str | None:
        """The path of the partner of a picture with those names."""
        for name, by_stem in zip(names, self._by_stem, strict=True):
            stem, extension = posixpath.splitext(name)
            if found := by_stem.get(stem):
                if len(found) > 1 and not (found := [path for path in found if path.endswith(extension)]):
                    raise UserError(f"{name} has several conditioning images: {', '.join(by_stem[stem])}. Keep one.")
                return found[0]
        return None

    def survey(self) -> tuple[int, Range | None]:
        """Their channels, and if they are deep, their scale."""
        try:
            spread = np.unique(np.linspace(0, len(self.paths) - 1, PROBES, dtype=int))
            headers = [probe(self.paths[index], os.path.basename(self.paths[index]), True, True) for index in spread]
        except Unreadable as error:
            raise UserError(
                f"--condition_data {self.folder}: {error.args[0]} is unreadable ({error.args[1]})."
            ) from None
        seen = [each.extremes for each in headers if each.extremes is not None]
        return max(each.channels for each in headers), choose_range(seen, str(self.folder), "") if seen else None
