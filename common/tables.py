"""A table of results: for a terminal, or as Markdown, CSV or LaTeX in which every cell stays text."""

import csv
import io
import math
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.errors import printable

SUFFIXES = (".md", ".csv", ".tex")
_TEX = {
    "\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "-": "{-}", "±": r"$\pm$",
    **{c: f"\\{c}" for c in "&%$#_{}"},
}  # fmt: skip


@dataclass(frozen=True)
class Mean:
    """A score's mean over runs, and its sample std, which is NaN for a single run."""

    mean: float
    std: float = math.nan

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        mean = statistics.fmean(values)
        return cls(mean, statistics.stdev(values) if len(values) > 1 and math.isfinite(mean) else math.nan)

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" if math.isnan(self.std) else f"{self.mean:{spec}} ± {self.std:{spec}}"


def rounded(column: Sequence[Mean | float | None]) -> list[str | None]:
    """Scores with equally many decimals: enough for three digits of each, and for one of each std."""
    cells = [cell if isinstance(cell, Mean) else Mean(cell) for cell in column if cell is not None]
    wanted = [(abs(cell.mean), 3) for cell in cells if 0 < abs(cell.mean) < math.inf] or [(1.0, 3)]
    wanted += [(cell.std, 1) for cell in cells if cell.std > 0]
    decimals = max(0, *(digits - 1 - math.floor(math.log10(size)) for size, digits in wanted))
    return [None if cell is None else f"{cell:.{decimals}f}" for cell in column]


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.5g}"
    return "" if value is None else printable(str(value))


def _markdown(value: Any) -> str:
    """Escape Markdown's marks, and also what GitHub would link as an address or take for mathematics."""
    return re.sub(r"[\\`*_\[\]<>|&~$@:#!]|(?<=www)\.", r"\\\g<0>", _text(value))


def _tex(value: Any) -> str:
    return "".join(_TEX.get(character, character) for character in _text(value))


def _csv(value: Any) -> Any:
    """Put a ' before text that begins as a formula does, since a spreadsheet would run it."""
    return value if isinstance(value, int | float) else re.sub(r"^(?=\s*[=+@-])", "'", _text(value))


@dataclass
class Table:
    """Each row maps column names to values. What is `shared` holds for every row, and is printed once, under them."""

    rows: Sequence[Mapping[str, Any]]
    shared: Mapping[str, Any]

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]], always: Sequence[str]) -> "Table":
        """A table without empty columns. One that is the same in all rows is shared, unless it is `always` shown."""
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        columns = {name: column for name, column in columns.items() if any(map(_text, column))}
        shared = {
            name: column[0]
            for name, column in columns.items()
            if name not in always and column.count(column[0]) == len(column)
        }
        return cls([{name: row.get(name) for name in columns if name not in shared} for row in rows], shared)

    def _cells(self, escape: Callable[[Any], str]) -> list[list[str]]:
        """The header, and then each row."""
        return [list(map(escape, line)) for line in (self.rows[0], *(row.values() for row in self.rows))]

    def _note(self, escape: Callable[[Any], str]) -> str:
        facts = "; ".join(f"{escape(name)} {escape(value)}" for name, value in self.shared.items())
        return f"In every row: {facts}." if facts else ""

    def __str__(self) -> str:
        cells = self._cells(_text)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        return "\n".join([*lines, "", self._note(_text)]).rstrip()

    def as_file(self, suffix: str, mark: str) -> str:
        """The text of a file. Its `mark` goes in a comment, or in a CSV, which has none, heads a last, empty column."""
        if suffix == ".csv":
            text = io.StringIO()
            writer = csv.writer(text)
            writer.writerow([*map(_csv, [*self.rows[0], *self.shared]), mark])
            writer.writerows([*map(_csv, [*row.values(), *self.shared.values()]), ""] for row in self.rows)
            return text.getvalue()
        if suffix == ".md":
            header, *body = self._cells(_markdown)
            rows = "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))
            return f"<!-- {mark} -->\n\n{rows}\n{self._note(_markdown)}\n"
        header_line, *lines = (" & ".join(line) + r" \\" for line in self._cells(_tex))
        begin = r"\begin{tabular}{" + "l" * len(self.rows[0]) + "}"
        tabular = "\n".join([begin, r"\hline", header_line, r"\hline", *lines, r"\hline", r"\end{tabular}"])
        return f"% {mark}\n{tabular}\n\n{self._note(_tex)}\n"
