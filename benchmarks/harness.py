"""Timing a script's real loop beside a peer, and commands beside each other."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from common import backend
from common.run import Run

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Row:
    measure: str
    peer: str
    ours: list[float]  # seconds, in turns that alternated with the peer's
    theirs: list[float]
    note: str = ""

    def __str__(self) -> str:
        ratios = sorted(b / a for a, b in zip(self.ours, self.theirs, strict=True))
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        speed = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        return f"| {self.measure} | {self.peer} | {ours:.3g} | {theirs:.3g} | {speed} | {self.note} |"


def now() -> float:
    """The time once the device has finished its work."""
    backend.flush()
    if backend.on_xla():
        import torch_xla

        torch_xla.sync(wait=True)
    elif torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def race(
    script: ModuleType,
    flags: str,
    make_peer: Callable[[Run], Callable[[], None]],
    steps: int,
    turns: int,
    **patches: Any,
) -> tuple[list[float], list[float], Run]:
    """Seconds per step of a script's own `main`, and of a peer that takes `steps` steps after each `steps` of ours.

    The first turn of each is a warm-up. `patches` replace names in the script, to give it synthetic data.
    """
    ours: list[float] = []
    theirs: list[float] = []
    runs, original = [], Run.steps

    def alternate(run: Run) -> Iterator[int]:
        runs.append(run)
        peer, began = make_peer(run), now()
        for step in original(run):
            if step > 1 and (step - 1) % steps == 0:
                ours.append((now() - began) / steps)
                began = now()
                for _ in range(steps):
                    peer()
                theirs.append((now() - began) / steps)
                if len(ours) > turns:
                    return
                began = now()
            yield step

    with tempfile.TemporaryDirectory() as folder:
        argv = [
            "benchmark",
            *flags.split(),
            "--output_dir",
            folder,
            "--max_steps",
            "100000",
            "--sample_every",
            "0",
            "--save_every",
            "0",
        ]
        with (
            mock.patch.object(Run, "steps", alternate),
            mock.patch.object(sys, "argv", argv),
            mock.patch.dict(vars(script), patches),
        ):
            script.main()
    return ours[1:], theirs[1:], runs[0]


def python(*argv: object) -> str:
    """Run Python in the repository's root, and return what it printed."""
    result = subprocess.run([sys.executable, *map(str, argv)], cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def in_turns(turns: int, *jobs: Callable[[], object]) -> list[list[float]]:
    """Seconds that each job took in each turn."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(turns):
        for job, taken in zip(jobs, seconds, strict=True):
            began = now()
            job()
            taken.append(now() - began)
    return seconds
