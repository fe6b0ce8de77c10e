"""What comes with the pictures in a folder: rows of metadata.jsonl or metadata.csv, and x.txt beside x.png."""

import csv
import functools
import io
import json
import posixpath
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from common import files
from common.errors import UserError, brief

_TABLES = ("/metadata.jsonl", "/metadata.csv")
_NAME_COLUMNS = ("file_name", "filename", "file", "image", "path")
_CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description", "txt")


def plain(column: str) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(column.lower().replace("-", " ").split())


def caption_in(notes: Mapping[str, Any], column: str = "") -> str | None:
    """The caption among a sample's notes, on one line, or None if it has none. Of several, the first is taken."""
    notes = {plain(name): value for name, value in notes.items()}
    for name in (plain(column),) if column else _CAPTION_COLUMNS:
        value = notes.get(name)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, str | int | float):
            return " ".join(str(value).split())
    return None


def _read_text(path: Path) -> str:
    try:
        return files.read_bytes(path).decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as UTF-8 text ({brief(error)}). Save it as that.") from None


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in _read_text(path).splitlines() if line.strip()]


def _json_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(_read_text(path), newline=None), 1):
        try:
            if line.strip():
                yield number, {plain(name): value for name, value in json.loads(line).items()}
        except (ValueError, AttributeError):
            raise UserError(f"{path}, line {number}, is not one JSON object: {line.strip()[:60]!r}.") from None


def _csv_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header is the first row that names the files' column and another, by whichever separator."""
    text = _read_text(path)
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


class FolderNotes:
    """`names` are all the files below `root`. A table's file names start from the table's own folder."""

    def __init__(self, root: Path, names: list[str]) -> None:
        self.root = root
        self._tables = [name for name in names if f"/{name}".lower().endswith(_TABLES)]
        self._texts = {name[:-4]: name for name in names if name[-4:].lower() == ".txt"}

    @functools.cached_property
    def _rows(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for table in self._tables:
            path = self.root / table
            for number, row in (_csv_rows if table.lower().endswith(".csv") else _json_rows)(path):
                if not (name := next((str(row[column]) for column in _NAME_COLUMNS if row.get(column)), "")):
                    raise UserError(f"{path}, line {number}, has no file_name.")
                name = posixpath.join(posixpath.dirname(table), name.strip().replace("\\", "/"))
                found.setdefault(unicodedata.normalize("NFC", posixpath.normpath(name)), row)
        return found

    def __call__(self, picture: str) -> dict[str, Any]:
        text = self._texts.get(posixpath.splitext(picture)[0]) or self._texts.get(picture)
        row = self._rows.get(unicodedata.normalize("NFC", picture), {})  # macOS stores accents apart from letters
        return row | ({"txt": _read_text(self.root / text)} if text else {})
