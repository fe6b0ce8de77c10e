"""Timing a script's real loop beside a baseline, and commands beside each other."""

import itertools
import math
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from accelerate import PartialState
from torch.utils.flop_counter import FlopCounterMode

from common.backend import xla
from common.run import Run

ROOT = Path(__file__).resolve().parent.parent
_KINDS = {  # of operator or GPU kernel, by name
    "attention": "^(?!triton).*(attention|flash|sdpa|fmha)", "convolution": "^(?!triton).*(conv(?!ert)|dgrad|wgrad)",
    "matrix products": r"::(add|b|badd)?mm$|gemm|nvjet|cublas", "compiled kernels": "^triton",
    "optimizer and EMA": "adam|lerp|vector_norm|multi_tensor", "activation": "gelu|silu", "other": "",
}  # fmt: skip


@dataclass
class Row:
    measure: str
    baseline: str
    ours: list[float]  # seconds, in turns that alternated with the baseline's
    theirs: list[float]
    note: str = ""

    def __str__(self) -> str:
        ratios = sorted(b / a for a, b in zip(self.ours, self.theirs, strict=True))
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        speed = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        return f"| {self.measure} | {self.baseline} | {ours:.3g} | {theirs:.3g} | {speed} | {self.note} |"


def print_table(rows: Iterable[Row]) -> None:
    lines, device = list(map(str, rows)), PartialState().device
    hardware = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{device.type}, {torch.get_num_threads()} threads"
    )
    print(f"\ntorch {torch.__version__} on {hardware}. Speed is the baseline's time over ours: median (least-most).\n")
    print("| measure | baseline | ours, s | baseline, s | speed | note |\n|---|---|---|---|---|---|", *lines, sep="\n")


def now() -> float:
    """The time once the device has finished its work."""
    if xla.active():
        xla.sync(wait=True)
    elif torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class Timing(NamedTuple):
    ours: list[float]  # seconds per step, in each turn
    theirs: list[float]
    run: Run
    profile: str  # where our time goes
    kernels: str  # the same in full
    flops: int  # of a step, if they were counted


def _profile(profiler: torch.profiler.profile, steps: int, seconds: float) -> tuple[str, str]:
    """Each kind of operator's share of the time, and each one's own. On a GPU these are its kernels."""
    events = [event for event in profiler.key_averages() if not event.is_user_annotation]
    kernels = Counter({e.key: e.self_device_time_total for e in events if e.device_type.name != "CPU"})
    times, kinds = kernels or Counter({e.key: e.self_cpu_time_total for e in events}), Counter[str]()
    for name, time_taken in times.items():
        kinds[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))] += time_taken
    shares = ", ".join(f"{kind} {taken / times.total():.0%}" for kind, taken in kinds.most_common())
    busy = f"; the GPU is busy for {kernels.total() / 1e6 / steps / seconds:.0%} of a step" if kernels else ""
    rows = (f"{taken / 1000 / steps:9.2f} ms a step  {name[:200]}\n" for name, taken in times.most_common(50))
    return shares + busy, "".join(rows)


def _backward_flops(output: Any, _: Any, weight: Any, *rest: Any, **__: Any) -> int:
    """Of a convolution. torch's own count ignores its groups."""
    return 2 * math.prod(output) * math.prod(weight[1:]) * sum(rest[-1][:2])


def race(
    script: ModuleType,
    flags: str,
    make_baseline: Callable[[Run], Callable[[], None]] | None,
    steps: int,
    turns: int,
    count: bool = False,
    **patches: Any,
) -> Timing:
    """A script's own `main`, and any baseline, which takes `steps` steps after each `steps` of ours.

    A turn of warm-up comes first, and one of ours under the profiler last, or with `count`, a step that counts FLOPs.
    `patches` replace names in the script, to give it synthetic data.
    """
    timings, original = [], Run.steps

    def alternate(run: Run) -> Iterator[int]:
        baseline, numbers, ours, theirs = make_baseline(run) if make_baseline else lambda: None, original(run), [], []
        for _ in range(turns + 1):
            began = now()
            yield from itertools.islice(numbers, steps)
            ours.append((now() - began) / steps)
            began = now()
            for _ in range(steps):
                baseline()
            theirs.append((now() - began) / steps)
        with torch.profiler.profile() as profiler:
            yield from itertools.islice(numbers, steps)
            now()
        profile = ("", "") if xla.active() else _profile(profiler, steps, statistics.median(ours[1:]))
        counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: _backward_flops})
        if count:
            with counter:
                yield next(numbers)
        timings.append(Timing(ours[1:], theirs[1:], run, *profile, counter.get_total_flops()))
        run._saved_step = run.step  # nothing here is worth a checkpoint

    with tempfile.TemporaryDirectory() as folder:
        options = shlex.split(f"{flags} --max_steps 100000 --sample_every 0 --save_every 0")
        with (
            mock.patch.object(Run, "steps", alternate),
            mock.patch.object(sys, "argv", ["benchmark", *options, "--output_dir", folder]),
            mock.patch.dict(vars(script), patches),
        ):
            script.main()
    return timings.pop()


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


def peak_flops(device: torch.device, bf16: bool) -> float:
    """What the device really reaches on one large matrix product."""
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16 if bf16 else torch.float32, device=device)
    return 10 * 2 * side**3 / min(in_turns(3, lambda: [matrix @ matrix for _ in range(10)])[0])
