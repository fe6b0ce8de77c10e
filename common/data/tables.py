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
Rows = Iterable[tuple[int, dict[str, Any]]]  # each with its line, or its place in a list
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
_LATER_ROW = re.compile(r"\n(.*[,;\t|])?\S+\.(png|jpe?g|webp|tiff?|bmp)([,;\t|]|\r?$)", re.IGNORECASE)


def read_table(path: Path, content: bytes, keys: str, least: int) -> Rows:
    """Each row's cells by their plain column. `keys` is a pattern for the columns of which a CSV must have one."""
    try:
        if (kind := path.suffix.lower()) == ".parquet":
            parquet = require("pyarrow.parquet", str(path), "pyarrow")
            rows: Rows = enumerate(parquet.read_table(io.BytesIO(content)).to_pylist(), 1)
        elif kind not in (".json", ".jsonl"):
            rows = _csv_rows(as_text(content, path), keys, least)
        else:  # ControlNet's prompt.json has lines too
            lines = re.match(r"\s*\{.*\}\s*\n\s*\{", text := as_text(content, path)) or kind == ".jsonl"
            rows = _json_lines(text) if lines else enumerate(_json_list(json.loads(text)), 1)
        rows = [(n, {plain(key): _meant(cell) for key, cell in row.items()}) for n, row in rows]
    except (ValueError, TypeError, LookupError, OSError, csv.Error, Unreadable) as error:
        raise UserError(f"{path} cannot be read as a table: {error.args[-1]}.") from None
    for column in LABEL_COLUMNS:
        if all(_is_one_hot(row.get(column)) for _, row in rows):  # among other lists, [0, 1] names two classes
            rows = [(n, row | {column: row[column].index(1)}) for n, row in rows]
    return rows


def read_prompts(path: Path) -> list[str | None]:
    """From a table's column, or from the lines of any other file."""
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


def _csv_rows(text: str, keys: str, least: int) -> Rows:
    """The header is the first line with `least` cells and one of `keys`, by whichever separator gives it the most."""
    lines = list(io.StringIO(text, newline=""))
    for skipped, line in enumerate(lines):  # noqa: B007
        cells = {each: [*map(plain, next(csv.reader([line], delimiter=each)))] for each in "\x1f,;\t|"}
        if fitting := [s for s, row in cells.items() if len(row) >= least and any(re.fullmatch(keys, c) for c in row)]:
            break
    else:
        raise ValueError("it has no header with " + ("file_name, or --image_column" if least > 1 else "prompt"))
    separator = max(fitting, key=lambda each: len(cells[each]))
    rows = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    header, number = [*map(plain, next(rows))], skipped + 2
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
            yield from [(number, json.loads(line) | {})] if line.strip() else []
        except (ValueError, TypeError):
            raise ValueError(f"line {number} is not one JSON object: {line.strip()[:60]!r}") from None


def _json_list(held: Any) -> list[dict[str, Any]]:
    if isinstance(held, list):
        return [{"text": each} if isinstance(each, str) else each | {} for each in held]
    if "labels" in held:  # StyleGAN's
        return [{"file_name": name, "label": label} for name, label in held.get("labels") or ()]
    if "annotations" not in held:
        raise ValueError("it is no list of rows, nor COCO's captions or StyleGAN's labels")
    names = {image["id"]: image["file_name"] for image in held["images"]}
    return [{"file_name": names[each["image_id"]], "text": each["caption"]} for each in held["annotations"]]


def _meant(cell: Any) -> Any:
    """pandas writes a gap as NaN, and a list as its text, which for an array has no commas."""
    if isinstance(cell, str) and cell.startswith(("['", '["', "[]")):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", cell))
    return None if cell != cell or cell in ("nan", "NaN") else cell


def _is_one_hot(cell: Any) -> bool:
    return isinstance(cell, list) and cell.count(1) == 1 and cell.count(0) == len(cell) - 1 > 0


# -------------------------------------------------------------------------------------------------- labels and captions


@functools.lru_cache(maxsize=1024)
def plain(column: str) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(column.lower().replace("-", " ").split())


def caption_in(notes: Mapping[str, Any], column: str = "") -> str | None:
    """The caption among a sample's notes, on one line, or None if it has none. Of several, the first is taken."""
    notes = {plain(name): value for name, value in notes.items()}
    for name in (plain(column),) if column else CAPTION_COLUMNS:
        value = notes.get(name)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, Unreadable):  # a shard's text, which matters only now
            raise value
        if isinstance(value, str | int | float):
            return " ".join(str(value).encode(errors="ignore").decode().split())  # JSON may hold half an emoji
    return None


def label_in(notes: Mapping[str, Any], column: str, where: str) -> str | None:
    """The label among a sample's notes, as text. A spreadsheet's 3.0 is 3."""
    notes = {plain(name): value for name, value in notes.items()}
    name = plain(column) if column else next((name for name in LABEL_COLUMNS if name in notes), "")
    value = notes.get(name)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, list | dict):
        raise UserError(f"'{name}' of {where} is not one class: {value!r:.60}. Set --label_column or --no_conditional.")
    text = "" if value is None else " ".join(unicodedata.normalize("NFKC", str(value)).split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) or None


def in_order(names: Iterable[str], known: Sequence[str]) -> list[str]:
    """That of a model which has just these classes. Or else by name, with numbers as numbers, so 9 is before 10."""

    def key(name: str) -> tuple[list[Any], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name

    names = set(names)
    return list(known) if names == set(known) and len(names) == len(known) else sorted(names, key=key)


def numbered(labels: Sequence[str | None], known: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each label's class, or -1 if it has none, and the classes. Spellings that differ only in case are one."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(filter(None, labels)).most_common():
        spellings.setdefault(label.casefold(), label)
    classes = in_order(spellings.values(), known)
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    return np.array([numbers[label.casefold()] if label else -1 for label in labels], np.int64), classes
