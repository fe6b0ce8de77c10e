"""Reading labels, captions and prompts from tables: CSV, JSON, JSON lines or Parquet."""

import ast
import contextlib
import csv
import functools
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import webencodings

from common import files
from common.data.base import Unreadable
from common.errors import UserError, brief, require

LABEL_COLUMNS = ("label", "labels", "cls", "class", "class_name", "class_id", "category", "target")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description", "txt")
UNLABELLED = "They have no label. --no_conditional takes all images, without classes"
Rows = Iterable[tuple[int, dict[str, Any]]]  # each with its line, or its position in a list
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
_LATER_ROW = re.compile(r"\n(.*[,;\t|])?\S+\.(png|jpe?g|webp|tiff?|bmp)([,;\t|]|\r?$)", re.IGNORECASE)


def read_table(path: Path, content: bytes, keys: str, min_columns: int) -> Rows:
    """Read a table's numbered rows, each with its cells under the `plain` names of their columns.

    The header of a CSV has at least `min_columns` columns, of which one matches the pattern `keys`.
    """
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            parquet = require("pyarrow.parquet", str(path), "pyarrow")
            rows: Rows = enumerate(parquet.read_table(io.BytesIO(content)).to_pylist(), 1)
        elif suffix in (".json", ".jsonl"):
            text = as_text(content, path)
            has_lines = suffix == ".jsonl" or re.match(r"\s*\{.*\}\s*\n\s*\{", text)  # as ControlNet's prompt.json has
            rows = _json_lines(text) if has_lines else enumerate(_json_list(json.loads(text)), 1)
        else:
            rows = _csv_rows(as_text(content, path), keys, min_columns)
        rows = [(number, {plain(key): _cell_value(cell) for key, cell in row.items()}) for number, row in rows]
    except (ValueError, TypeError, LookupError, OSError, csv.Error, Unreadable) as error:
        raise UserError(f"{path} cannot be read as a table: {error.args[-1]}.") from None
    for column in LABEL_COLUMNS:
        if all(_is_one_hot(row.get(column)) for _, row in rows):  # among other lists, [0, 1] names two classes
            rows = [(number, row | {column: row[column].index(1)}) for number, row in rows]
    return rows


def read_prompts(path: Path) -> list[str | None]:
    """Read prompts from a table's column of captions, or from the lines of any other file."""
    try:
        content = files.read_bytes(path)
        if path.suffix.lower() not in SUFFIXES:
            return [line.strip() for line in as_text(content, path).splitlines()]
    except (OSError, Unreadable) as error:
        raise UserError(f"--prompt_file {path}: {error.args[-1] if path.exists() else 'it does not exist'}.") from None
    return [caption_in(row) for _, row in read_table(path, content, "|".join(CAPTION_COLUMNS), 1)]


def as_text(content: bytes, name: object) -> str:
    try:
        return webencodings.decode(content, "utf-8", errors="strict")[0]  # it heeds a byte order mark
    except UnicodeDecodeError as error:
        raise Unreadable(str(name), f"it is not UTF-8 text ({brief(error)}). Save it as that") from None


def _csv_rows(text: str, keys: str, min_columns: int) -> Rows:
    """The header is the first line with enough cells and one of `keys`. The separator that gives it most cells wins."""

    def is_header(cells: list[str]) -> bool:
        return len(cells) >= min_columns and any(re.fullmatch(keys, cell) for cell in cells)

    lines = list(io.StringIO(text, newline=""))
    for skipped, line in enumerate(lines):  # noqa: B007
        cells = {mark: [*map(plain, next(csv.reader([line], delimiter=mark)))] for mark in "\x1f,;\t|"}
        if separators := [mark for mark in cells if is_header(cells[mark])]:
            break
    else:
        raise ValueError("it has no header with " + ("file_name, or --image_column" if min_columns > 1 else "prompt"))
    separator = max(separators, key=lambda mark: len(cells[mark]))
    rows = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    header = [*map(plain, next(rows))]
    number = skipped + 2  # of the line on which the next row starts
    try:
        for row in rows:
            if "".join(row[len(header) :]).strip() or any(map(_LATER_ROW.search, row)):
                raise csv.Error("it has more cells than the header, or a cell that holds later rows")
            if "".join(row).strip():
                yield number, dict(zip(header, row, strict=False))
            number = skipped + rows.line_num + 1
    except csv.Error as error:
        remedy = f"Put quotes around a cell with {separator!r} or a quote in it, and double that quote"
        raise ValueError(f"line {number}: {error}. {remedy}") from None


def _json_lines(text: str) -> Rows:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                yield number, json.loads(line) | {}  # anything but an object raises a TypeError
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not one JSON object: {line.strip()[:60]!r}") from None


def _json_list(document: Any) -> list[dict[str, Any]]:
    """Return the rows of a JSON list, of StyleGAN's labels, or of COCO's captions."""
    if isinstance(document, list):
        return [{"text": row} if isinstance(row, str) else row | {} for row in document]
    if "labels" in document:  # StyleGAN's
        return [{"file_name": name, "label": label} for name, label in document.get("labels") or ()]
    if "annotations" not in document:
        raise ValueError("it is no list of rows, nor COCO's captions or StyleGAN's labels")
    names = {image["id"]: image["file_name"] for image in document["images"]}
    return [{"file_name": names[row["image_id"]], "text": row["caption"]} for row in document["annotations"]]


def _cell_value(cell: Any) -> Any:
    """Undo what pandas does: it writes a gap as NaN, and a list as its text, which for an array has no commas."""
    if isinstance(cell, str) and cell.startswith(("['", '["', "[]")):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", cell))
    return None if cell != cell or cell in ("nan", "NaN") else cell


def _is_one_hot(cell: Any) -> bool:
    return isinstance(cell, list) and cell.count(1) == 1 and cell.count(0) == len(cell) - 1 > 0


# -------------------------------------------------------------------------------------------------- labels and captions


@functools.lru_cache(maxsize=1024)
def plain(column: str) -> str:
    """Normalise a column's name, so that its case and spacing do not matter."""
    return "_".join(column.lower().replace("-", " ").split())


def caption_in(metadata: Mapping[str, Any], column: str = "") -> str | None:
    """Return the caption in a sample's metadata, on one line, or None if it has none. Of several, take the first."""
    metadata = {plain(name): value for name, value in metadata.items()}
    for name in (plain(column),) if column else CAPTION_COLUMNS:
        value = metadata.get(name)
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, Unreadable):  # a shard's text, which matters only now
            raise value
        if isinstance(value, str | int | float):
            return " ".join(str(value).encode(errors="ignore").decode().split())  # JSON may hold half an emoji
    return None


def label_in(metadata: Mapping[str, Any], column: str, where: str) -> str | None:
    """Return the label in a sample's metadata as text, or None if it has none. A spreadsheet's 3.0 is 3."""
    metadata = {plain(name): value for name, value in metadata.items()}
    name = plain(column) if column else next((name for name in LABEL_COLUMNS if name in metadata), "")
    value = metadata.get(name)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise UserError(f"'{name}' of {where} is not one class: {value!r:.60}. Set --label_column or --no_conditional.")
    text = "" if value is None else " ".join(unicodedata.normalize("NFKC", str(value)).split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) or None


def in_order(names: Iterable[str], known: Sequence[str]) -> list[str]:
    """Sort class names, with numbers as numbers, so that 9 is before 10.

    If they are exactly a model's `known` classes, they keep that model's order.
    """

    def key(name: str) -> tuple[list[Any], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name

    names = set(names)
    return list(known) if names == set(known) and len(names) == len(known) else sorted(names, key=key)


def numbered(labels: Sequence[str | None], known: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return each label's class number, or -1 for none, and the classes. Labels that differ only in case are one."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(filter(None, labels)).most_common():
        spellings.setdefault(label.casefold(), label)
    classes = in_order(spellings.values(), known)
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    return np.array([numbers[label.casefold()] if label else -1 for label in labels], np.int64), classes
