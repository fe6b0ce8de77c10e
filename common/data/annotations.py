"""What comes with the images in a folder: rows of tables such as metadata.csv, and x.txt beside x.png."""

import bisect
import functools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.config import ImageConfig
from common.data.base import Unreadable
from common.data.decoding import EXTENSIONS
from common.data.splits import Splits, kind_of
from common.data.tables import (
    CAPTION_COLUMNS,
    LABEL_COLUMNS,
    SUFFIXES,
    as_text,
    caption_in,
    label_in,
    plain,
    read_table,
)
from common.data.tree import Tree
from common.errors import UserError, notice

_TABLE = re.compile(r"(.*/)?((metadata|[^/]*labels?)\.(csv|tsv|jsonl)|dataset\.json)", re.IGNORECASE)
OTHER_TABLE = re.compile(r"(.*/)?(metadata|captions[^/]*|prompt|labels)\.(csv|tsv|jsonl?|parquet)", re.IGNORECASE)
_NAME_COLUMNS = (
    "file_name", "filename", "file", "image", "path", "file_path", "filepath", "image_path", "image_name", "image_id",
    "img", "id", "name",
)  # fmt: skip
_HEADER = "|".join(_NAME_COLUMNS) + "|(image|img|photo|picture)_?(file|file_?name|path|name)?|target"
_CONDITION = re.compile(r"(conditioning|condition|control|guide|hint|mask|source)(_image)?(_file_name|_path)?")


class FolderMetadata:
    """The labels, captions, splits and conditioning images that a tree's tables and text files give its images.

    `others` are the tree's files that are not `images`. A table's file names start from its own folder.
    """

    def __init__(self, tree: Tree, images: list[str], others: list[str], cfg: ImageConfig) -> None:
        self._tree = tree
        self._images = set(images)
        self._cfg = cfg
        self._endings: dict[str, dict[str, list[str]]] = {}  # by the folder that is searched
        self._texts: dict[str, str] = {}  # each file of a caption, by its path without the suffix
        for kind in (".caption", ".txt"):
            self._texts |= {_composed(name[: -len(kind)]): name for name in others if name.lower().endswith(kind)}
        self.tables = [cfg.metadata] if cfg.metadata else list(filter(_TABLE.fullmatch, others))
        if not (self.tables or len(self._texts) > len(images) / 2):
            above = (str(path) for path in tree.root.absolute().parent.glob("metadata.*") if path.suffix in SUFFIXES)
            self.tables = list(filter(OTHER_TABLE.fullmatch, others)) or sorted(above)  # the latter are absolute paths
        self.unread = [name for name in others if name not in self.tables and name.count("/") < 2][:8]
        self.condition_paths: dict[
            str, str
        ] = {}  # the path of each image's conditioning image, once `rows` has read any

    def path(self, name: str) -> Path:
        return self._tree.root / name

    def _read(self, name: str) -> bytes:
        try:
            return (Tree(Path()) if os.path.isabs(name) else self._tree).read(name)
        except (OSError, Unreadable) as error:
            raise UserError(f"{self.path(name)} cannot be read ({error.args[-1]}).") from None

    @functools.cached_property
    def rows(self) -> dict[str, dict[str, Any]]:
        """The tables' rows, by the image that each names. Of several rows for one, the first gives its caption."""
        by_image: dict[str, dict[str, Any]] = {}
        keys = re.escape(plain(self._cfg.image_column)) or _HEADER
        for table in self.tables:
            path = self.path(table)
            rows = list(read_table(path, self._read(table), keys, min_columns=2))
            lost = []
            for number, row in rows:
                name = str(row.pop(self._name_column(row, table, number)))
                if not (image := self._find(name, table)):
                    lost.append(name)
                    continue
                earlier = by_image.get(image, {})
                if earlier and (what := self._conflict(earlier, row, name)):
                    raise UserError(f"{path}, line {number}, gives {name} a second {what}. Keep one.")
                by_image[image] = row | earlier
                for cell in _listed_conditions(row):
                    self.condition_paths.setdefault(
                        image, os.path.abspath(path.parent / cell.strip().replace("\\", "/"))
                    )
            if os.path.isabs(table) and not self._cfg.metadata:  # a table found above the tree may be of other images
                continue
            if len(lost) == len(rows) and (rows or self._cfg.metadata):
                example = f" Its first row has {lost[0]!r}, and one image is {min(self._images)!r}." if lost else ""
                raise UserError(f"{path} names none of the images in {self._tree.root}.{example}")
            if lost:
                notice(f"{len(lost):,} rows of {path} name no image, such as {lost[0]!r}.")
        return by_image

    def _conflict(self, earlier: dict[str, Any], later: dict[str, Any], name: str) -> str:
        """Name what two rows for one image disagree on, if the image can have only one of it."""
        rows = (earlier, later)
        pairs = {
            "label": [label_in(row, self._cfg.label_column, name) for row in rows] if self._cfg.conditional else [],
            "split": [kind_of(str(row.get("split"))) for row in rows],
            "conditioning image": [next(_listed_conditions(row), None) for row in rows],
        }
        return next((what for what, pair in pairs.items() if len({_loose(cell) for cell in pair if cell}) > 1), "")

    def has_conditions(self) -> bool:
        """Whether the tables give any caption or conditioning image."""
        return bool(self.condition_paths) or any(map(caption_in, self.rows.values()))

    def text_files(self) -> list[Path]:
        """List the files that captions are read from, except those within a zip."""
        if self._tree.zipped:
            return [self.path(name) for name in self.tables if os.path.isabs(name)]
        return [self.path(name) for name in (*self.tables, *sorted(self._texts.values()))]

    def _name_column(self, row: dict[str, Any], table: str, number: int) -> str:
        """Find the column that names a row's image. A cell with an image's extension is preferred."""
        if not self._cfg.image_column and _is_image(row.get("file_name")):  # as most rows have it
            return "file_name"
        if asked := plain(self._cfg.image_column):
            if asked in row:
                return asked
        else:
            filled = [key for key in (*_NAME_COLUMNS, *row) if row.get(key) not in (None, "")]
            filled = [key for key in filled if not _CONDITION.fullmatch(key)]
            if with_extension := [key for key in filled if _is_image(row[key])]:
                return with_extension[0]
            column = next((key for key in filled if key in _NAME_COLUMNS), "")
            # `id` may be a row number, so it counts only if no other cell names an image.
            rivals = {*filled} - {"id", *LABEL_COLUMNS, *CAPTION_COLUMNS, plain(self._cfg.label_column)}
            is_unsure = column == "id" and any(_loose(str(row[key])) in self._by_ending("") for key in rivals)
            if column and not is_unsure:
                return column
        where = f"{self.path(table)}, line {number}"
        raise UserError(f"{where}, has no sure file_name among {[*row]}. Name the column with --image_column.")

    @functools.cached_property
    def _rows_if_readable(self) -> dict[str, dict[str, Any]]:
        """A table that was not asked for, and whose labels and captions are not used, need not be readable."""
        try:
            return self.rows
        except UserError:
            if self._cfg.metadata:
                raise
            return {}

    def listed_conditions(self) -> set[str]:
        """Return the paths within the tree that the tables list only as conditioning images."""
        if not (rows := self._rows_if_readable):
            return set()
        return {os.path.relpath(path, self._tree.root) for path in self.condition_paths.values()} - rows.keys()

    def splits(self, images: list[str]) -> Splits:
        """Sort images into splits by the tables' `split` column. An image without one is training data."""
        if not (rows := self._rows_if_readable):
            return {}
        by_split = defaultdict(list)
        for image in images:
            split = str(rows.get(image, {}).get("split") or "train").strip()
            by_split[kind_of(split) or split].append(image)
        return by_split

    def _find(self, name: str, table: str) -> str | None:
        """Find the image that a table names: at that path, or there in another case or format, or else by its name."""
        if name in self._images and "/" not in table:  # as most rows have it
            return name
        name = name.strip().replace("\\", "/")
        folder = posixpath.dirname(table)
        is_outside = os.path.isabs(table)
        path = posixpath.normpath(posixpath.join(folder, name))
        if is_outside:
            path = os.path.relpath(path, self._tree.root)
        if path in self._images:
            return path
        if is_outside and not self._cfg.metadata:  # a table found above the tree may be of other images
            return None

        index = self._by_ending("" if is_outside or folder.endswith("annotations") else folder)
        matches = index.get(f"/{_loose(path)}", [])
        if not matches:  # then its folders must agree, as far as both paths go
            whole, *shorter = _endings(_loose(posixpath.normpath(name)))
            matches = [*index.get(whole, []), *(image for ending in shorter for image in index.get(f"/{ending}", []))]
            root = f"{self._tree.root.absolute()}/" if is_outside else ""
            matches = [image for image in dict.fromkeys(matches) if _same_folders(root + image, name)]
        if len(matches) > 1:
            raise UserError(f"{name!r} in {self.path(table)} could be {matches[0]} or {matches[1]}. Give its path.")
        if not matches and _is_image(name):  # it may have been converted to another format
            return self._find(name.rpartition(".")[0], table)
        return matches[0] if matches else None

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._images)

    def _by_ending(self, folder: str) -> dict[str, list[str]]:
        """Index the images below a folder by each ending of their paths, with and without the extension.

        A key that starts with / is a whole path.
        """
        if folder not in self._endings:
            index = self._endings.setdefault(folder, defaultdict(list))
            first, last = (bisect.bisect_left(self._sorted, folder + end) for end in "/0")  # 0 follows / in ASCII
            for image in self._sorted[first:last] if folder else self._sorted:
                for path in (_loose(image), _loose(image).rpartition(".")[0]):
                    for key in (f"/{path}", *_endings(path)):
                        index[key].append(image)
        return self._endings[folder]

    def __call__(self, image: str) -> dict[str, Any]:
        """Return an image's row, with the contents of its text file, if it has one, as `txt`."""
        row = self.rows.get(image, {})
        name = _composed(image)
        text = self._texts.get(posixpath.splitext(name)[0]) or self._texts.get(name)
        if not text:
            return row
        row = {key: cell for key, cell in row.items() if str(cell).strip()}
        return row | {"txt": as_text(self._read(text), self.path(text))}


def _is_image(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower().endswith(EXTENSIONS)


def _listed_conditions(row: dict[str, Any]) -> Iterator[str]:
    return (cell for key, cell in row.items() if _CONDITION.fullmatch(key) and _is_image(cell))


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from letters


def _loose(name: str) -> str:
    """Normalise a name, so that neither its case nor the encoding of its accents matters."""
    return _composed(name).casefold()


def _endings(path: str) -> list[str]:
    """List the endings of a path: a/b/c gives a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _same_folders(a: str, b: str) -> bool:
    """Whether two paths have the same folders, counting up from the file as far as the shorter one goes."""
    folders = (reversed(_loose(posixpath.normpath(path)).split("/")[:-1]) for path in (a, b))
    return all(x == y for x, y in zip(*folders, strict=False))
