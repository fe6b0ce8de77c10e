"""What comes with the images in a folder: rows of tables such as metadata.csv, and x.txt beside x.png."""

import bisect
import contextlib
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
_PARTNER = re.compile(r"(conditioning|condition|control|guide|hint|mask|source)(_image)?(_file_name|_path)?")


class FolderMetadata:
    """`others` are the tree's files that are not `pictures`. A table's file names start from its own folder."""

    def __init__(self, tree: Tree, pictures: list[str], others: list[str], cfg: ImageConfig) -> None:
        self._tree, self._pictures, self._cfg = tree, set(pictures), cfg
        self._endings: dict[str, dict[str, list[str]]] = {}  # by the folder that is searched
        self._texts: dict[str, str] = {}
        for kind in (".caption", ".txt"):
            self._texts |= {_composed(name[: -len(kind)]): name for name in others if name.lower().endswith(kind)}
        self.tables = [cfg.metadata] if cfg.metadata else list(filter(_TABLE.fullmatch, others))
        if not (self.tables or len(self._texts) > len(pictures) / 2):
            above = (str(path) for path in tree.root.absolute().parent.glob("metadata.*") if path.suffix in SUFFIXES)
            self.tables = list(filter(OTHER_TABLE.fullmatch, others)) or sorted(above)  # outside the tree, in full
        self.unread = [name for name in others if name not in self.tables and name.count("/") < 2][:8]
        self.partners: dict[str, str] = {}  # the path of each image's conditioning image, once `rows` has read any

    def path(self, name: str) -> Path:
        return self._tree.root / name

    def _read(self, name: str) -> bytes:
        try:
            return (Tree(Path()) if os.path.isabs(name) else self._tree).read(name)
        except (OSError, Unreadable) as error:
            raise UserError(f"{self.path(name)} cannot be read ({error.args[-1]}).") from None

    @functools.cached_property
    def rows(self) -> dict[str, dict[str, Any]]:
        """By the image that each names. Of several rows for one, the first gives its caption."""
        found: dict[str, dict[str, Any]] = {}
        for table in self.tables:
            path, lost, keys = self.path(table), [], re.escape(plain(self._cfg.image_column)) or _HEADER
            rows = list(read_table(path, self._read(table), keys, 2))
            for number, row in rows:
                if not (picture := self._find(name := str(row.pop(self._name_column(row, table, number))), table)):
                    lost.append(name)
                    continue
                known = found.get(picture, {})
                if known and (what := self._conflict(known, row, name)):
                    raise UserError(f"{path}, line {number}, gives {name} a second {what}. Keep one.")
                found[picture] = row | known
                for cell in _listed_conditions(row):
                    self.partners.setdefault(picture, os.path.abspath(path.parent / cell.strip().replace("\\", "/")))
            if os.path.isabs(table) and not self._cfg.metadata:  # one that was not named may be of other images
                continue
            if len(lost) == len(rows) and (rows or self._cfg.metadata):
                example = f" Its first row has {lost[0]!r}, and one image is {min(self._pictures)!r}." if lost else ""
                raise UserError(f"{path} names none of the images in {self._tree.root}.{example}")
            if lost:
                notice(f"{len(lost):,} rows of {path} name no image, such as {lost[0]!r}.")
        return found

    def _conflict(self, known: dict[str, Any], row: dict[str, Any], name: str) -> str:
        """What two rows for one image disagree on, of which it can have only one."""
        cfg, both = self._cfg, (known, row)
        sides = {
            "label": [label_in(each, cfg.label_column, name) for each in both] if cfg.conditional else [],
            "split": [kind_of(str(each.get("split"))) for each in both],
            "conditioning image": [next(_listed_conditions(each), None) for each in both],
        }
        return next((what for what, pair in sides.items() if len({_loose(each) for each in pair if each}) > 1), "")

    def has_conditions(self) -> bool:
        return bool(self.partners) or any(map(caption_in, self.rows.values()))

    def text_files(self) -> list[Path]:
        """Those that captions are read from."""
        names = [name for name in self.tables if os.path.isabs(name) or not self._tree.zipped]
        return [self.path(name) for name in (*names, *(() if self._tree.zipped else sorted(self._texts.values())))]

    def _name_column(self, row: dict[str, Any], table: str, number: int) -> str:
        """A cell with an image's extension comes first. `id` may be a row number, so it must have no rival."""
        if not self._cfg.image_column and _is_image(row.get("file_name")):  # as most rows have it
            return "file_name"
        keys = [key for key in (*_NAME_COLUMNS, *row) if row.get(key) not in (None, "") and not _PARTNER.fullmatch(key)]
        usual, asked = [key for key in keys if key in _NAME_COLUMNS], plain(self._cfg.image_column)
        usual = [asked] * (asked in row) if asked else [key for key in keys if _is_image(row[key])] or usual
        rivals = {*keys} - {"id", *LABEL_COLUMNS, *CAPTION_COLUMNS, plain(self._cfg.label_column)}
        if usual[:1] == ["id"] and not (asked or _is_image(row["id"])):
            usual = [] if any(_loose(str(row[key])) in self._by_ending("") for key in rivals) else usual
        if not usual:
            where = f"{self.path(table)}, line {number}"
            raise UserError(f"{where}, has no sure file_name among {[*row]}. Name the column with --image_column.")
        return usual[0]

    @functools.cached_property
    def _rows_if_readable(self) -> dict[str, dict[str, Any]]:
        """A table that was not asked for, and whose labels and captions are not used, need not be readable."""
        with contextlib.suppress(*([] if self._cfg.metadata else [UserError])):
            return self.rows
        return {}

    def listed_conditions(self) -> set[str]:
        """Those among the images."""
        rows = self._rows_if_readable
        return {os.path.relpath(path, self._tree.root) for path in self.partners.values() if rows} - rows.keys()

    def splits(self, pictures: list[str]) -> Splits:
        """Where the tables have a `split` column. An image without one is training data."""
        found, rows = defaultdict(list), self._rows_if_readable
        for picture in pictures if rows else ():
            split = str(rows.get(picture, {}).get("split") or "train").strip()
            found[kind_of(split) or split].append(picture)
        return found

    def _find(self, name: str, table: str) -> str | None:
        """The image at that path; or at it in another case or format; or the only one of that name."""
        if name in self._pictures and "/" not in table:  # as most rows have it
            return name
        name, folder, outside = name.strip().replace("\\", "/"), posixpath.dirname(table), os.path.isabs(table)
        path = posixpath.normpath(posixpath.join(folder, name))
        path = os.path.relpath(path, self._tree.root) if outside else path
        if path in self._pictures or (outside and not self._cfg.metadata):  # one that was not named may be of others
            return path if path in self._pictures else None
        index = self._by_ending("" if outside or folder.endswith("annotations") else folder)
        if not (found := index.get(f"/{_loose(path)}", [])):  # then its folders must agree, as far as both go
            whole, *shorter = _endings(_loose(posixpath.normpath(name)))
            found = [*index.get(whole, []), *(each for ending in shorter for each in index.get(f"/{ending}", []))]
            root = f"{self._tree.root.absolute()}/" if outside else ""
            found = [each for each in dict.fromkeys(found) if _same_folders(root + each, name)]
        if len(found) > 1:
            raise UserError(f"{name!r} in {self.path(table)} could be {found[0]} or {found[1]}. Give its path.")
        if not found and _is_image(name):  # it has been converted since
            return self._find(name.rpartition(".")[0], table)
        return found[0] if found else None

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._pictures)

    def _by_ending(self, folder: str) -> dict[str, list[str]]:
        """The images below a folder by each ending of their paths, with or without the extension. / is the start."""
        if folder not in self._endings:
            found = self._endings.setdefault(folder, defaultdict(list))
            first, last = (bisect.bisect_left(self._sorted, folder + end) for end in "/0")  # 0 follows / in ASCII
            for picture in self._sorted[first:last] if folder else self._sorted:
                for path in (_loose(picture), _loose(picture).rpartition(".")[0]):
                    for key in (f"/{path}", *_endings(path)):
                        found[key].append(picture)
        return self._endings[folder]

    def __call__(self, picture: str) -> dict[str, Any]:
        row, name = self.rows.get(picture, {}), _composed(picture)
        if not (text := self._texts.get(posixpath.splitext(name)[0]) or self._texts.get(name)):
            return row
        row = {key: cell for key, cell in row.items() if str(cell).strip()}
        return row | {"txt": as_text(self._read(text), self.path(text))}


def _is_image(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower().endswith(EXTENSIONS)


def _listed_conditions(row: dict[str, Any]) -> Iterator[str]:
    return (cell for key, cell in row.items() if _PARTNER.fullmatch(key) and _is_image(cell))


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from letters


def _loose(name: str) -> str:
    return _composed(name).casefold()


def _endings(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _same_folders(a: str, b: str) -> bool:
    folders = (reversed(_loose(posixpath.normpath(path)).split("/")[:-1]) for path in (a, b))
    return all(x == y for x, y in zip(*folders, strict=False))
