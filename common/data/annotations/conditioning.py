"""--condition_data: a folder with a conditioning image, here called its partner, for each picture."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from common.config import ImageConfig
from common.data import splits
from common.data.annotations.label_maps import condition_kind
from common.data.decoding.decoder import EXTENSIONS
from common.data.decoding.depth import Range, choose_range
from common.data.decoding.survey import survey
from common.data.readers import tree
from common.data.readers.folder import ImageFolder
from common.errors import UserError, notice
from common.interfaces import Data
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
