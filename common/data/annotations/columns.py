"""A sample's label and caption among its columns, and from labels to class names and numbers."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from common.data.base import Unreadable
from common.errors import UserError

LABEL_COLUMNS = ("label", "labels", "cls", "class", "class_name", "class_id", "category", "target")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description", "txt")
UNLABELLED = "They have no label. --no_conditional takes all pictures, without classes"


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


def in_order(names: Iterable[str], known: Sequence[str]) -> list[str]:
    """That of a model which has just these classes. Or else by name, with numbers as numbers, so 9 is before 10."""

    def key(name: str) -> tuple[list[Any], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name

    names = set(names)
    return list(known) if names == set(known) and len(names) == len(known) else sorted(names, key=key)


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


def numbered(labels: Sequence[str | None], known: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each label's class, or -1 if it has none, and the classes. Spellings that differ only in case are one."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(filter(None, labels)).most_common():
        spellings.setdefault(label.casefold(), label)
    classes = in_order(spellings.values(), known)
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    return np.array([numbers[label.casefold()] if label else -1 for label in labels], np.int64), classes
