"""Time to quality, and sampling speed at equal quality. Distances are in a classifier's features, to the test set.

python -m benchmarks.quality race --data FASHION_MNIST --features runs/classifier
python -m benchmarks.quality sampling --data FASHION_MNIST --features runs/classifier --runs runs/dit runs/speedup
"""

import json
import math
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import tyro

from benchmarks.harness import in_turns, python
from common import backend, generate, pretrained

_PEER_SAMPLERS = (("ddpm", 50), ("dpm", 20))


def _distance(source: Path, data: str, features: str, num: int, *flags: object) -> float:
    scores = python(
        "-m",
        "common.eval_fid",
        source,
        "--ref",
        data,
        "--split",
        "val",
        "--features",
        features,
        "--num",
        num,
        "--batch_size",
        250,
        "--json",
        *flags,
    )
    return json.loads(scores)["fid"]


def _train(run: Path, data: str, *flags: object) -> list[dict[str, Any]]:
    python("train_dit.py", "--data", data, "--output_dir", run, "--sample_every", 0, *flags)
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def race(
    data: str,
    features: str,
    minutes: float = 30,
    rates: tuple[float, ...] = (1e-3, 2e-3, 4e-3),
    shares: tuple[float, ...] = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2),
    num: int = 2000,
    model: str = "DiT-Mini",
    folder: Path = Path("runs/quality"),
) -> None:
    """The paper recipe gets `minutes` (use 5 on a GPU), the best of `rates` in short trials, our warm-up and decay, no
    flips, and the better of two samplers. Ours gets growing `shares` of that time until it is as good. Every run has a
    schedule of its own length. Times are of the training loop. Run it again to go on after an interruption."""
    folder = folder.resolve()
    tuned = (
        "--model",
        model,
        "--recipe",
        "paper",
        "--lr_schedule",
        "wsd",
        "--warmup_steps",
        50,
        "--no_flip",
        "--max_grad_norm",
        1,
    )
    curves: dict[str, list[tuple[float, float]]] = {"paper, stock": [], "paper, tuned": [], "modern": []}

    def measure(curve: str, name: str, steps: int, *flags: object) -> float:
        records = _train(folder / name, data, "--max_steps", steps, *flags)
        samplers = (
            [("--sampler", sampler, "--steps", n) for sampler, n in _PEER_SAMPLERS] if curve != "modern" else [()]
        )
        point = (records[-1]["seconds"], min(_distance(folder / name, data, features, num, *each) for each in samplers))
        curves[curve].append(point)
        print(f"| {name} | {steps:,} | {point[0]:.0f} | {point[1]:.2f} |", flush=True)
        return point[0] / steps

    def pace(name: str, *flags: object) -> float:
        records = _train(folder / name, data, "--max_steps", 60, "--log_every", 10, *flags)
        return statistics.median(b["seconds"] - a["seconds"] for a, b in zip(records, records[1:], strict=False)) / 10

    print("| run | steps | seconds | FD |\n|---|---|---|---|")
    budget, peer_pace, our_pace = 60 * minutes, pace("pace_paper", *tuned), pace("pace_modern", "--model", model)
    trial = math.ceil(budget / 32 / peer_pace)
    measure("paper, stock", "stock", trial, "--model", model, "--recipe", "paper")
    for rate in rates:
        peer_pace = measure("paper, tuned", f"paper_{rate:g}_trial", trial, *tuned, "--lr", rate)
    rate, best = min(zip(rates, curves["paper, tuned"], strict=True), key=lambda pair: pair[1][1])
    curves["paper, tuned"] = [best]
    measure("paper, tuned", f"paper_{rate:g}", math.ceil(budget / peer_pace), *tuned, "--lr", rate)
    seconds, goal = curves["paper, tuned"][-1]
    for share in shares:
        our_pace = measure("modern", f"modern_{share:.3g}", math.ceil(share * seconds / our_pace), "--model", model)
        if curves["modern"][-1][1] <= goal:
            print(f"modern is as good {seconds / curves['modern'][-1][0]:.1f} times sooner.")
            break
    else:
        print("modern did not get there within the shares tried.")
    plot(curves, folder / "quality.png")


def plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="training time, s", ylabel="Fréchet distance", xscale="log", yscale="log")
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=110)


def sampling(data: str, features: str, runs: tuple[Path, ...], num: int = 2000, turns: int = 3) -> None:
    """Each run's distance and images per second at its default settings. The first is the teacher."""
    backend.connect()
    loaded = [pretrained.load(run) for run in runs]

    def make(each: pretrained.Pretrained) -> None:
        list(
            generate.pictures(
                each.generator(), each.space, 500, seed=0, sampling=each.generator().defaults, batch_size=250
            )
        )

    seconds = [statistics.median(taken[1:]) for taken in in_turns(turns + 1, *(partial(make, each) for each in loaded))]
    print("| run | FD | images per second | times the first |\n|---|---|---|---|")
    for run, taken in zip(runs, seconds, strict=True):
        print(
            f"| {run} | {_distance(run.resolve(), data, features, num):.2f} | {500 / taken:.0f} | "
            f"{seconds[0] / taken:.1f} |"
        )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"race": race, "sampling": sampling}, use_underscores=True)
