"""A folder or zip of images, and their classes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.config import ImageConfig
from common.data import splits
from common.data.annotations import FolderMetadata
from common.data.base import LabelError
from common.data.decoding import Source
from common.data.images import Images
from common.data.tables import in_order, label_in, numbered
from common.data.tree import Tree, top_folders, unwrap
from common.errors import UserError, notice
from common.files import Fingerprint, digest

_STORAGE = re.compile(
    r"0\d+|\d{4,}|\d{4}[_-]\d\d([_-]\d\d)?|(part|batch|chunk|shard|folder|images?)[_ -]?\d+", re.IGNORECASE
)
_REPEATS = re.compile(r"[1-9]\d{0,2}_(?=[^\W\d_])")  # as kohya's folder 20_cat begins
_PROJECT = re.compile(rf"(img|images?)/{_REPEATS.pattern}[^/]*/")
_NO_LABELS = "Or add --label_column folders to take the classes from the folders, or --no_conditional for none."


class ImageFolder(Images):
    """One split of a folder or zip of images. `names` are its files below `root`, which is a folder of `tree`."""

    def __init__(
        self, tree: Tree, root: Path, names: list[str], metadata: FolderMetadata, cfg: ImageConfig, train: bool
    ) -> None:
        super().__init__()
        self.name = str(root)
        self.folder_metadata = metadata
        self._tree = tree
        root, names = unwrap(root, names)
        self.root = str(root)
        self._prefix = "".join(f"{folder}/" for folder in root.relative_to(tree.root).parts)
        self.max_skipped = cfg.max_skipped
        project = next(filter(None, map(_PROJECT.match, names)), None)
        if project and cfg.label_column != "folders" and project[1] not in cfg.known_classes:
            raise UserError(
                f"{root} looks like a kohya project, whose training images are in {project[1]}/. Name "
                f"{root / project[1]} instead, or add --label_column folders to take each top folder as a class."
            )
        self.parts, numbers, classes = self._with_classes(names, cfg) if cfg.conditional else (names, None, [])
        self.open(len(self.parts), numbers, classes, cfg, train)

    def _with_classes(self, names: list[str], cfg: ImageConfig) -> tuple[list[str], np.ndarray | None, list[str]]:
        """Return the images to use, their class numbers and the classes, from the tables or else from the folders."""
        labels = None if cfg.label_column == "folders" else self._table_labels(names, cfg)
        if labels:
            names = self._keep_labelled(names, labels, "they have no label")
            return names, *numbered(list(filter(None, labels)), cfg.known_classes)
        if not (folders := self._class_folders(names, cfg)):
            return names, None, []
        tops = [name.partition("/")[0] if "/" in name else None for name in names]
        names = self._keep_labelled(names, tops, "they lie in no class's folder")
        class_of = _class_names(folders, cfg)
        classes = in_order(class_of.values(), cfg.known_classes)
        number_of = {name: number for number, name in enumerate(classes)}
        return names, np.array([number_of[class_of[top]] for top in tops if top]), classes

    def _keep_labelled(self, names: list[str], labels: list[str | None], reason: str) -> list[str]:
        if lost := [name for name, label in zip(names, labels, strict=True) if not label]:
            why = f"Among them is {lost[0]}: {reason}. --no_conditional takes all images, without classes"
            self.refuse_losses(len(lost), len(names), why, LabelError)
            self.leave_out(lost, reason)
        return [name for name, label in zip(names, labels, strict=True) if label]

    def _table_labels(self, names: list[str], cfg: ImageConfig) -> list[str | None] | None:
        """Return each image's label in the tables, or None if they give none and need not."""
        column = cfg.label_column
        metadata = self.folder_metadata
        try:
            rows = metadata.rows
        except UserError as error:
            raise LabelError(f"{error} {_NO_LABELS}") from None
        labels = [label_in(rows.get(self._prefix + name, {}), column, name) for name in names] if rows else []
        if any(labels):
            return labels
        if any(label_in(row, column, name) for name, row in rows.items()) and self._prefix:
            return None  # a test split often has none
        columns = [*next(iter(rows.values()), {})]
        if column:
            has = f"Its rows have {columns}" if rows else f"Give --metadata one of {metadata.unread}"
            raise LabelError(f"--label_column {column} is in no table of {self.name}. {has}.")
        if not rows or "split" in columns:
            return None
        is_meant_for_labels = cfg.metadata or "label" in metadata.tables[0].lower().rpartition("/")[2]
        if is_meant_for_labels or not (metadata.has_conditions() or len(top_folders(names)) > 1):
            raise LabelError(
                f"{metadata.path(metadata.tables[0])} gives no label. Its rows have {columns}. "
                f"Name the column with --label_column. {_NO_LABELS}"
            )
        return None

    def _class_folders(self, names: list[str], cfg: ImageConfig) -> list[str]:
        """Return the top folders as classes, if there are several and they do more than group the files."""
        tops = in_order(top_folders(names) - {""}, cfg.known_classes)
        if len(tops) < 2:
            return []
        if cfg.label_column == "folders" or tops == list(cfg.known_classes) or not all(map(_STORAGE.fullmatch, tops)):
            return tops
        if not _hold_their_own_numbers(tops, [name for name in names if "/" in name]):
            raise LabelError(
                f"The folders of {self.root}, such as {tops[-1]}, could be classes or only storage. "
                "Add --label_column folders for classes, or --no_conditional for none."
            )
        notice(f"The folders of {self.root} only group its numbered files, so they are not taken as classes.")
        return []

    def source(self, index: int) -> tuple[Source, str]:
        return self._tree.source(f"{self._prefix}{self.parts[index]}"), f"{self.root}/{self.parts[index]}"

    def names(self, record: int) -> tuple[str, str]:
        name = str(self.parts[self.index_of(record)])
        return self._prefix + name, name

    def metadata(self, record: int) -> dict[str, Any]:
        return self.folder_metadata(self.names(record)[0])

    def files(self) -> list[str]:
        return [str(self._tree.root)] if self._tree.zipped else [f"{self.root}/{name}" for name in self.parts]

    def identify(self) -> Fingerprint:
        whole = super().identify()
        if not self._tree.zipped:
            return whole
        return whole._replace(contents={"samples": digest(whole.contents, self.parts)})  # a zip may hold several splits


def _bare(names: Sequence[str]) -> Sequence[str]:
    """Strip the count of repeats or the split's word, if every name has one and the rest still tells them apart."""
    if all(map(_REPEATS.match, names)):
        bare = [name.partition("_")[2] for name in names]
    else:
        bare = [splits.without_kind(name) for name in names if splits.kind_of(name)]
    return bare if len(set(bare) - {""}) == len(names) else names


def _class_names(folders: list[str], cfg: ImageConfig) -> dict[str, str]:
    """Map each folder to its class's name. A class that the model has already keeps the model's name for it."""
    bare = _bare(folders)
    has_repeats = bare != folders and all(map(_REPEATS.match, folders))
    if has_repeats and cfg.label_column == "folders":
        bare = folders
    elif has_repeats and folders[0] not in cfg.known_classes:
        notice(
            f"The number in a folder such as {folders[0]} is taken for kohya's repeats, which are not applied. "
            "--label_column folders keeps it in the class's name."
        )
    new_names = bare if has_repeats or cfg.data_config else folders  # toy_train/ and bullet_train/ name no split
    known = dict(zip(_bare(cfg.known_classes), cfg.known_classes, strict=True))
    return {
        folder: folder if folder == stripped or folder in cfg.known_classes else known.get(stripped, new_name)
        for folder, stripped, new_name in zip(folders, bare, new_names, strict=True)
    }


def _hold_their_own_numbers(tops: list[str], names: list[str]) -> bool:
    """Whether each folder is named for the numbers of its files.

    In FFHQ, 01000/ holds the files from 01000 on, and in StyleGAN's copies, 00001/ does.
    """
    if not all(top.isdecimal() for top in tops):
        return False
    for name in names:
        number = re.fullmatch(r"(\d+)/[a-z_]*(\d+)\.\w+", name)
        if not number or int(number[2]) // 1000 not in (int(number[1]), int(number[1]) / 1000):
            return False
    return True
