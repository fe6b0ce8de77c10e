"""A table of results: for a terminal, or as Markdown, CSV or LaTeX in which every cell stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.errors import printable

SUFFIXES = (".md", ".csv", ".tex")
_TEX = {
    "\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "-": "{-}", **{c: f"\\{c}" for c in "&%$#_{}"},
}  # fmt: skip


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_text, value))
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else printable(str(value))


def _markdown(value: Any) -> str:
    """GitHub would also link what looks like an address, and take $ for mathematics."""
    return re.sub(r"[\\`*_\[\]<>|&~$@:#!]|(?<=www)\.", r"\\\g<0>", _text(value))


def _tex(value: Any) -> str:
    return "".join(_TEX.get(each, each) for each in _text(value))


def _csv(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    return value if isinstance(value, int | float) else re.sub(r"^(?=\s*[=+@-])", "'", _text(value))


@dataclass
class Table:
    """Each row by its columns' names. What `shared` says holds for every row, and stands once, under them."""

    rows: Sequence[Mapping[str, Any]]
    shared: Mapping[str, Any]

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]], always: Sequence[str]) -> "Table":
        """Without empty columns. Any that is the same in all rows is shared, except those that are `always` shown."""
        names = dict.fromkeys(name for row in rows for name in row)
        values = {name: [row.get(name) for row in rows] for name in names}
        values = {name: column for name, column in values.items() if any(map(_text, column))}
        same = {
            name: column[0]
            for name, column in values.items()
            if name not in always and column == column[:1] * len(rows)
        }
        return cls([{name: row.get(name) for name in values if name not in same} for row in rows], same)

    def _cells(self, escape: Any) -> list[list[str]]:
        return [list(map(escape, line)) for line in (self.rows[0], *(row.values() for row in self.rows))]

    def _note(self, escape: Any) -> str:
        facts = "; ".join(f"{escape(name)} {escape(value)}" for name, value in self.shared.items())
        return facts and f"In every row: {facts}."

    def __str__(self) -> str:
        cells = self._cells(_text)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        return "\n".join([*lines, "", self._note(_text)]).rstrip()

    def as_file(self, suffix: str, mark: str) -> str:
        """`mark` goes in a comment, or in a CSV, which has none, at the head of a last and empty column."""
        if suffix == ".csv":
            text = io.StringIO()
            lines = [[*self.rows[0], *self.shared], *([*row.values(), *self.shared.values()] for row in self.rows)]
            csv.writer(text).writerows([*map(_csv, line), mark * (not i)] for i, line in enumerate(lines))
            return text.getvalue()
        if suffix == ".md":
            header, *body = self._cells(_markdown)
            rows = "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))
            return f"<!-- {mark} -->\n\n{rows}\n{self._note(_markdown)}\n"
        header_line, *lines_below = (" & ".join(line) + r" \\" for line in self._cells(_tex))
        start, end = rf"\begin{{tabular}}{{{'l' * len(self.rows[0])}}}", r"\end{tabular}"
        tabular = "\n".join([start, r"\hline", header_line, r"\hline", *lines_below, r"\hline", end])
        return f"% {mark}\n{tabular}\n\n{self._note(_tex)}\n"
