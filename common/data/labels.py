"""From each sample's label, as its source wrote it, to class names and numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from common.data.notes import plain
from common.errors import UserError

_COLUMNS = ("label", "labels", "cls", "class", "class_name", "class_id", "category", "target")


def in_order(names: Iterable[str], rules: int) -> list[str]:
    """Numbers within names count as numbers, so that 9 comes before 10."""

    def key(name: str) -> tuple[list[Any], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name

    return sorted(set(names), key=key if rules > 1 else None)


def label_in(notes: Mapping[str, Any], column: str, where: str) -> str | None:
    """The label among a sample's notes, as text. A spreadsheet's 3.0 is 3."""
    notes = {plain(name): value for name, value in notes.items()}
    name = plain(column) if column else next((name for name in _COLUMNS if name in notes), "")
    value = notes.get(name)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, list | dict):
        raise UserError(f"'{name}' of {where} is not one class: {value!r:.60}. Set --label_column or --no_conditional.")
    text = "" if value is None else " ".join(unicodedata.normalize("NFKC", str(value)).split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) or None


def numbered(labels: Sequence[str | None], rules: int) -> tuple[np.ndarray, list[str]]:
    """Each label's class, or -1 if it has none, and the classes. Spellings that differ only in case are one."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(filter(None, labels)).most_common():
        spellings.setdefault(label.casefold(), label)
    classes = in_order(spellings.values(), rules)
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    return np.array([numbers[label.casefold()] if label else -1 for label in labels], np.int64), classes
