"""The one reader of tables, for labels, captions, conditioning images and prompts: CSV, JSON, JSON lines or Parquet."""

import ast
import contextlib
import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import webencodings

from common import files
from common.data.annotations.columns import CAPTION_COLUMNS, LABEL_COLUMNS, caption_in, plain
from common.data.base import Unreadable
from common.errors import UserError, brief, require

Rows = Iterable[tuple[int, dict[str, Any]]]  # each with its line, or its place in a list
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
_LATER_ROW = re.compile(r"\n(.*[,;\t|])?\S+\.(png|jpe?g|webp|tiff?|bmp)([,;\t|]|\r?$)", re.IGNORECASE)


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
