"""FD against time."""

import itertools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple


def read_log(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


class Point(NamedTuple):
    seconds: float
    distance: float
    steps: int


def time_to_reach(goal: float, curve: list[Point]) -> float:
    """Along straight lines between the points, on logarithmic axes. NaN if the goal lies outside the curve."""
    for a, b in itertools.pairwise(curve):
        if a.distance > goal >= b.distance:
            return a.seconds * (b.seconds / a.seconds) ** math.log(goal / a.distance, b.distance / a.distance)
    return math.nan


def plot(curves: dict[str, list[Point]], path: Path, time: str = "CPU seconds") -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=time, ylabel="Fréchet distance", xscale="log", yscale="log")
    for name, points in curves.items():
        axes.plot([p.seconds for p in points], [p.distance for p in points], marker="o", label=name)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 1.2, 1.5, 2, 3, 5, 7)))
        axis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
