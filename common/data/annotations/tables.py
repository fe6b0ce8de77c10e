"""What comes with the pictures in a folder: rows of tables such as metadata.csv, and x.txt beside x.png."""

import contextlib
import csv
import functools
import io
import json
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.data.annotations.columns import plain
from common.data.readers.tree import Tree
from common.data.splits import Splits, kind_of
from common.errors import UserError, brief, notice
from common.interfaces import Unreadable

_TABLE = re.compile(r"(.*/)?((metadata|[^/]*labels?)\.(csv|tsv|jsonl)|dataset\.json)", re.IGNORECASE)
_NAME_COLUMNS = (
    "file_name", "filename", "file", "image", "path", "file_path", "filepath", "image_path", "image_name", "image_id",
    "img", "id", "name",
)  # fmt: skip


def _read_text(tree: Tree, name: str) -> str:
    try:
        return tree.read(name).decode("utf-8-sig")
    except (OSError, UnicodeDecodeError, Unreadable) as error:
        raise UserError(f"{tree.root / name} cannot be read as UTF-8 text ({brief(error)}). Save it as that.") from None


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in _read_text(Tree(path.parent), path.name).splitlines() if line.strip()]


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                yield number, {plain(name): value for name, value in json.loads(line).items()}
        except (ValueError, AttributeError):
            raise UserError(f"{path}, line {number}, is not one JSON object: {line.strip()[:60]!r}.") from None


def _csv_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header is the first row that names the files' column and another, by whichever separator."""
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            headers = ([plain(cell) for cell in row] for row in rows)
            if not (header := next((row for row in headers if len(row) > 1 and set(row) & {*_NAME_COLUMNS}), None)):
                continue
            for row in filter(lambda row: "".join(row).strip(), rows):
                if "".join(row[len(header) :]).strip():
                    raise csv.Error(f"it has more cells than the header. Put quotes around a cell with {separator!r}")
                yield rows.line_num, dict(zip(header, row, strict=False))
        except csv.Error as error:
            raise UserError(f"{path}, line {rows.line_num}: {error}.") from None
        return
    raise UserError(f"{path} has no header with file_name and another column.")


def _stylegan_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        listed = json.loads(text)
        for name, label in (listed.get("labels") or ()) if isinstance(listed, dict) else ():
            yield 1, {"file_name": name, "label": label}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} does not list labels as [[file, label], ...] ({brief(error)}).") from None


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()  # macOS stores accents apart from letters


class FolderNotes:
    """`others` are the tree's files that are not `pictures`. A table's file names start from its own folder."""

    def __init__(self, tree: Tree, pictures: list[str], others: list[str]) -> None:
        self._tree, self._pictures = tree, pictures
        self.tables = list(filter(_TABLE.fullmatch, others))
        self._texts = {name[:-4]: name for name in others if name[-4:].lower() == ".txt"}

    @functools.cached_property
    def rows(self) -> dict[str, dict[str, Any]]:
        """By the picture that each names. Of several rows for one, the first gives each column, but for labels."""
        found: dict[str, dict[str, Any]] = {}
        for table in self.tables:
            path, lost = self._tree.root / table, []
            read = {".json": _stylegan_rows, ".jsonl": _json_rows}.get(path.suffix.lower(), _csv_rows)
            for number, row in read(path, _read_text(self._tree, table)):
                if not (name := next((str(row[key]) for key in _NAME_COLUMNS if row.get(key) not in (None, "")), "")):
                    raise UserError(f"{path}, line {number}, has no file_name.")
                if not (picture := self._find(name.strip().replace("\\", "/"), table)):
                    lost.append(name)
                    continue
                known = found.get(picture, {})
                if "label" in known.keys() & row.keys() and _loose(str(known["label"])) != _loose(str(row["label"])):
                    raise UserError(f"{path}, line {number}, gives {name} a second label. Keep one.")
                found[picture] = row | known
            if lost:
                notice(f"warning: {len(lost):,} rows of {path} name no picture, such as {lost[0]!r}.")
        return found

    def splits(self, pictures: list[str]) -> Splits:
        """Where the tables have a `split` column. A picture without one is training data."""
        found = defaultdict(list)
        with contextlib.suppress(UserError):  # a table that is not used need not be readable
            for picture in pictures if self.tables else ():
                split = str(self.rows.get(picture, {}).get("split") or "train").strip()
                found[kind_of(split) or split].append(picture)
        return found

    def _find(self, name: str, table: str) -> str | None:
        """The picture at that path; or at it in another case or with an extension; or the only one of that name."""
        folder = posixpath.dirname(table)
        if (path := posixpath.normpath(posixpath.join(folder, name))) in self._exact:
            return path
        found = self._by_ending.get(f"/{_loose(path)}") or self._by_ending.get(_loose(posixpath.basename(name)), [])
        found = [each for each in found if each.startswith(f"{folder}/".lstrip("/"))]
        if "/" in name:  # the folders that it names must agree, as far as both go
            found = [each for each in found if _same_folders(each, name)]
        if len(found) > 1:
            raise UserError(f"{name!r} in {self._tree.root / table} could be {found[0]} or {found[1]}. Give its path.")
        return found[0] if found else None

    @functools.cached_property
    def _exact(self) -> set[str]:
        return set(self._pictures)

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for picture in self._pictures:
            for path in (_loose(picture), _loose(picture).rpartition(".")[0]):
                for key in (f"/{path}", posixpath.basename(path)):
                    found[key].append(picture)
        return found

    def __call__(self, picture: str) -> dict[str, Any]:
        text = self._texts.get(posixpath.splitext(picture)[0]) or self._texts.get(picture)
        return self.rows.get(picture, {}) | ({"txt": _read_text(self._tree, text)} if text else {})


def _same_folders(a: str, b: str) -> bool:
    folders = (reversed(_loose(posixpath.normpath(path)).split("/")[:-1]) for path in (a, b))
    return all(x == y for x, y in zip(*folders, strict=False))
