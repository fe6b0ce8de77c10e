"""Plot FD against the time for each image: a teacher at several step counts, and its students.

python -m benchmarks.students --features runs/classifier --teacher runs/dit --students runs/speedup runs/get
"""

import statistics
from pathlib import Path

import tyro

from benchmarks.curves import Point, plot
from benchmarks.harness import in_turns
from common import backend, eval_fid, generate


def measure(run: Path, steps: int | None, features: str, num: int) -> Point:
    cfg = eval_fid.Config(source=str(run), steps=steps, features=features, split="val", num=num, batch_size=250)
    loaded = cfg.load()
    request, scores = cfg.request(loaded.generator(), loaded.space, 250), eval_fid.evaluate(cfg)
    turns = in_turns(6, lambda: list(generate.image_batches(request, batch_size=250)))[0]
    point = Point(statistics.median(turns[1:]) / 250, scores["fid"], scores["steps"])
    figures = f"{point.distance:.2f} | {scores['recall']:.3f} | {1000 * point.seconds:.2f}"
    print(f"| {run.name} | {point.steps} | {figures} |", flush=True)
    return point._replace(seconds=1000 * point.seconds)


def main(
    features: str,
    teacher: Path,
    students: tuple[Path, ...],
    steps: tuple[int, ...] = (2, 3, 5, 10, 20),
    num: int = 10_000,
    out: Path = Path("runs/students.png"),
) -> None:
    """Each is scored against its data's held-out split, and named by its folder. Nothing else should be running."""
    backend.connect()
    print("| run | steps | FD | recall | ms an image |\n|---|---|---|---|---|")
    name = f"teacher, {', '.join(map(str, steps))} steps"
    curves = {name: [measure(teacher, count, features, num) for count in steps]}
    curves |= {run.name: [measure(run, None, features, num)] for run in students}
    plot(curves, out, "milliseconds an image")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
