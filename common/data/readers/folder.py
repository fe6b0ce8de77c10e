"""A folder or zip of pictures, and their classes."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.config import ImageConfig, Rules
from common.data.annotations import columns
from common.data.annotations.folder import FolderNotes
from common.data.decoding.decoder import Source
from common.data.readers.indexed import Images
from common.data.readers.tree import Tree, top_folders, unwrap
from common.errors import UserError, notice

_STORAGE = re.compile(
    r"0\d+|\d{4,}|\d{4}[_-]\d\d([_-]\d\d)?|(part|batch|chunk|shard|folder|images?)[_ -]?\d+", re.IGNORECASE
)
_OF_LABELS = re.compile(r"(labels?|dataset)\.\w+$", re.IGNORECASE)  # other tables may well hold none


class ImageFolder(Images):
    """`names` are one split's pictures below `root`, which is a folder of `tree`."""

    def __init__(
        self, tree: Tree, root: Path, names: list[str], notes: FolderNotes, cfg: ImageConfig, train: bool
    ) -> None:
        super().__init__()
        self.name, self._tree, self.folder_notes = str(root), tree, notes
        root, names = unwrap(root, names)
        self.root, self._prefix = str(root), "".join(f"{folder}/" for folder in root.relative_to(tree.root).parts)
        numbers: np.ndarray | None = None
        classes: list[str] = []
        if cfg.conditional and cfg.rules.listed_labels and (listed := self._listed(names, cfg)):
            self.leave_out([name for name, label in zip(names, listed, strict=True) if not label], "they have no label")
            names = [name for name, label in zip(names, listed, strict=True) if label]
            numbers, classes = columns.numbered(list(filter(None, listed)), cfg.rules)
        elif cfg.conditional and (classes := self._folders(names, cfg.rules)):
            by_name = {name: number for number, name in enumerate(classes)}
            numbers = np.array([by_name[name.partition("/")[0]] for name in names])
        self.parts = names
        self.open(len(names), numbers, classes, cfg, train)

    def _listed(self, names: list[str], cfg: ImageConfig) -> list[str | None] | None:
        """Each picture's label in the tables, if they give any."""
        column, notes = cfg.label_column, self.folder_notes
        try:
            rows = notes.rows
        except UserError as error:
            if column or cfg.metadata or any(map(_OF_LABELS.search, notes.tables)):
                raise
            notice(f"warning: no labels are taken from the table. {error}")
            return None
        found = [columns.label_in(rows.get(self._prefix + name, {}), column, name) for name in names] if rows else []
        if column and not any(columns.label_in(row, column, name) for name, row in rows.items()):
            has = f"Its rows have {[*next(iter(rows.values()))]}" if rows else f"Give --metadata one of {notes.unread}"
            raise UserError(f"--label_column {column} is in no table of {self.name}. {has}.")
        if not any(found) and (table := next((name for name in notes.tables if "label" in name.lower()), None)):
            notice(f"warning: {table} gives no label for {self.name}. If it has some, set --label_column.")
        return found if any(found) else None

    def _folders(self, names: list[str], rules: Rules) -> list[str]:
        """Each top folder is a class, if no picture lies beside them and they are more than storage."""
        tops = columns.in_order(top_folders(names), rules)
        if "" in tops:
            if len(tops) > 1:
                notice(f"{self.root} has images beside its folders, so the folders are not taken as classes.")
            return []
        if rules.storage_folders and all(map(_STORAGE.fullmatch, tops)):
            if _hold_their_own_numbers(tops, names):
                notice(f"The folders of {self.root} only group its numbered files, so they are not taken as classes.")
                return []
            notice(
                f"warning: the folders of {self.root}, such as {tops[-1]}, are taken as classes. If they are only "
                "storage, add --no_conditional."
            )
        return tops

    def source(self, index: int) -> tuple[Source, str]:
        return self._tree.source(f"{self._prefix}{self.parts[index]}"), f"{self.root}/{self.parts[index]}"

    def peek(self, index: int) -> bytes:
        return self._tree.read(f"{self._prefix}{self.parts[index]}") if self._tree.zipped else super().peek(index)

    def names(self, record: int) -> tuple[str, str]:
        name = str(self.parts[self.index_of(record)])
        return self._prefix + name, name

    def notes(self, record: int) -> dict[str, Any]:
        return self.folder_notes(self.names(record)[0])

    def listing(self) -> str:
        if self._tree.zipped:
            return files.digest(files.digest_listing([self._tree.root]), self._prefix, self.parts)
        return files.digest_listing(f"{self.root}/{name}" for name in self.parts)


def _hold_their_own_numbers(tops: list[str], names: list[str]) -> bool:
    """As in FFHQ, where 01000/ holds the files from 01000 on, and in StyleGAN's copies, where 00001/ does."""
    if not all(top.isdecimal() for top in tops):
        return False
    for name in names:
        number = re.fullmatch(r"(\d+)/[a-z_]*(\d+)\.\w+", name)
        if not number or int(number[2]) // 1000 not in (int(number[1]), int(number[1]) / 1000):
            return False
    return True
