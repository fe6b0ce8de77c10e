"""Time to quality, and sampling speed at equal quality. Distances are in a classifier's features, to the test set.

python -m benchmarks.quality race --data FASHION_MNIST --features runs/classifier
python -m benchmarks.quality sampling --data FASHION_MNIST --features runs/classifier --runs runs/dit runs/speedup
"""

import json
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro

from benchmarks.harness import Row, in_turns, print_table, python
from common import backend, checkpoint, files, generate, pretrained
from common.interfaces import Request

# Beside its rate and decay, the peer gets the warm-up and clipping that a high rate needs, and loses its flips, which
# would turn shoes the wrong way.
_TUNED = "--recipe paper --warmup_steps 50 --max_grad_norm 1 --no_flip"
_QUICK = ("--sampler ddpm --steps 25",)  # for trials, and for points on the way
_PEER_SAMPLERS = ("--sampler ddpm --steps 250", "--sampler ddpm --steps 50", "--sampler dpm --steps 20")


def _distance(source: Path, data: str, features: str, num: int, flags: str = "") -> float:
    options = f"--split val --num {num} --batch_size 250 --json {flags}".split()
    return json.loads(python("-m", "common.eval_fid", source, "--ref", data, "--features", features, *options))["fid"]


def read_log(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


class Point(NamedTuple):
    seconds: float
    distance: float
    steps: int


@dataclass
class Track:
    """Trains and scores runs in one folder. What is already there is not done again."""

    folder: Path
    data: str
    features: str
    num: int
    model: str

    def log(self, name: str) -> list[dict[str, Any]]:
        return read_log(self.folder / name)

    def train(self, name: str, steps: int, flags: str) -> None:
        if (self.folder / name / "log.jsonl").exists() and self.log(name):
            steps = files.read_json(self.folder / name / "config.json")["max_steps"]
        if not checkpoint.step_folder(self.folder / name, steps).exists():
            options = f"--model {self.model} --max_steps {steps} --sample_every 0 --log_every 10 {flags}".split()
            python("train_dit.py", "--data", self.data, "--output_dir", self.folder / name, *options)

    def pace(self, name: str) -> float:
        """Median seconds per step, which leaves out compiling."""
        return float(np.median(np.diff([line["seconds"] for line in self.log(name)]))) / 10

    def score(self, name: str, samplers: tuple[str, ...] = ("",), step: int = 0) -> Point:
        """A run at `step`, or at its end, with the best of `samplers`."""
        line = next(line for line in reversed(self.log(name)) if step in (0, line["step"]))
        path = self.folder / "distances.json"
        known = files.read_json(path) if path.exists() else {}
        keys = {sampler: f"{name} {line['step']} {self.num} {sampler}" for sampler in samplers}
        for sampler, key in keys.items():
            if key not in known:
                source = checkpoint.step_folder(self.folder / name, line["step"])
                known[key] = _distance(source, self.data, self.features, self.num, sampler)
                files.write_json(path, known)
            print(f"| {name} | {line['step']:,} | {line['seconds']:.0f} | {sampler} | {known[key]:.2f} |", flush=True)
        return Point(line["seconds"], min(known[key] for key in keys.values()), line["step"])

    def curve(self, name: str, steps: int, flags: str, samplers: tuple[str, ...]) -> list[Point]:
        """One run after an eighth, a quarter, a half and all of its steps."""
        eighth = 10 * math.ceil(steps / 80)
        self.train(name, 8 * eighth, f"{flags} --keep_every {eighth}")
        eighth = self.log(name)[-1]["step"] // 8
        return [*(self.score(name, _QUICK, n * eighth) for n in (1, 2, 4)), self.score(name, samplers)]


def race(
    data: str,
    features: str,
    minutes: float = 30,
    rates: tuple[float, ...] = (1e-3, 2e-3, 4e-3, 8e-3),
    stock_share: float = 1,
    shares: tuple[float, ...] = (1 / 32, 1 / 16, 1 / 8, 1 / 6, 1 / 4, 1 / 2),
    seeds: int = 2,
    num: int = 2000,
    model: str = "DiT-Mini",
    modern: str = "",
    folder: Path = Path("runs/quality"),
) -> list[Row]:
    """How soon the default recipe is as good as the tuned paper recipe after `minutes` (use 5 on a GPU).

    Times are of the training loop. Run it again to go on after an interruption. Runs found in `folder` are reused as
    they are, so give other data, features, minutes or another model their own.

    Args:
        rates: The peer tries each for a twentieth of its time, and then the best with another decay.
        stock_share: The share of that time for the paper recipe's stock settings.
        shares: Ours gets these shares in turn, each with a schedule of that length, until all `seeds` are as good.
        modern: Flags for our runs.
    """
    track, budget = Track(folder.resolve(), data, features, num, model), 60 * minutes
    print("| run | steps | seconds | sampler | FD |\n|---|---|---|---|---|")
    track.train("pace", 60, _TUNED)
    trial_steps = math.ceil(budget / 20 / track.pace("pace"))

    def trial(rate: float, decay: str) -> float:
        track.train(f"trial_{rate:g}_{decay}", trial_steps, f"{_TUNED} --lr {rate} --lr_schedule {decay}")
        return track.score(f"trial_{rate:g}_{decay}", _QUICK).distance

    rate = min(rates, key=lambda rate: trial(rate, "wsd"))
    decay = min(("wsd", "cosine"), key=partial(trial, rate))
    steps, flags = math.ceil(budget / track.pace(f"trial_{rate:g}_{decay}")), f"--lr {rate} --lr_schedule {decay}"
    peer = track.curve(f"paper_{rate:g}_{decay}", steps, f"{_TUNED} {flags}", _PEER_SAMPLERS)
    goal = peer[-1]

    ours: list[list[Point]] = []
    track.train("pace_modern", 60, modern)
    pace = track.pace("pace_modern")
    for share in shares:
        ours.append([])
        for seed in range(seeds):
            name = f"modern_{share:.3g}_seed{seed}"
            track.train(name, math.ceil(share * goal.seconds / pace), f"{modern} --seed {seed}")
            ours[-1].append(track.score(name))
            pace = ours[-1][-1].seconds / ours[-1][-1].steps
            if ours[-1][-1].distance > goal.distance:
                break
        else:
            break

    stock = track.curve("stock", math.ceil(stock_share * goal.steps), "--recipe paper", _PEER_SAMPLERS[1:])
    curves = {"paper, stock": stock, "paper, tuned": peer, "modern, a run per point": [seeds[0] for seeds in ours]}
    plot(curves, folder / "quality.png")
    times, distances, _ = zip(*ours[-1], strict=True)
    note = f"FD {', '.join(f'{each:.2f}' for each in distances)} against {goal.distance:.2f}; {folder / 'quality.png'}"
    measure = "time to quality" if max(distances) <= goal.distance else "time to a WORSE quality"
    return [Row(measure, f"--recipe paper {flags}", list(times), [goal.seconds] * len(times), note)]


def plot(curves: dict[str, list[Point]], path: Path, time: str = "training time, s") -> None:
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


def sampling(data: str, features: str, runs: tuple[Path, ...], num: int = 2000, turns: int = 5) -> list[Row]:
    """Each run beside the first, which is the teacher, all at their default settings."""
    backend.connect()

    def make(loaded: pretrained.Pretrained) -> None:
        generator = loaded.generator()
        list(generate.pictures(Request(generator, loaded.space, generator.defaults), 500, batch_size=250))

    seconds = [taken[1:] for taken in in_turns(turns + 1, *(partial(make, pretrained.load(run)) for run in runs))]
    notes = [
        f"FD {_distance(run.resolve(), data, features, num):.2f} at {500 / np.median(taken):.0f} images/s"
        for run, taken in zip(runs, seconds, strict=True)
    ]
    return [
        Row(f"500 samples of {run}", str(runs[0]), taken, seconds[0], f"{note}, against {notes[0]}")
        for run, taken, note in zip(runs[1:], seconds[1:], notes[1:], strict=True)
    ]


if __name__ == "__main__":
    print_table(tyro.extras.subcommand_cli_from_dict({"race": race, "sampling": sampling}, use_underscores=True))
