"""How start-up and memory grow with the data, the step, GET's iterations and the number of images scored.

python -m benchmarks.scale
"""

import io
import json
import os
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from PIL import Image

from benchmarks.harness import python

_STEPS = """
import os, runpy, sys, time
import common.run
def finish(self):
    seen.append(time.time())
    if len(seen) == steps:
        print(seen[0], open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
        os._exit(0)
seen, steps, common.run.Run._finish_step = [], int(sys.argv[1]), finish
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_SCORE = """
import torch
from common.evaluation import metrics
def statistics(count):
    accumulator = metrics.Accumulator()
    for _ in range(count // 1000):
        accumulator.add(torch.rand(1000, 2048))
    return accumulator.result()
a, b = statistics(50_000), statistics(1_000_000)
metrics.frechet_distance(a, b), metrics.kernel_distance(a.kept, b.kept), metrics.precision_recall(a.kept, b.kept)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def _first_steps(steps: int, *argv: object) -> tuple[float, float]:
    """Seconds to the end of the first step, and peak memory in MB after `steps`. It reads Linux's /proc."""
    began = time.time()
    first, peak = python("-c", _STEPS, steps, *argv).split()
    return float(first) - began, int(peak) / 1024


def _write(root: Path, count: int) -> None:
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)).save(buffer, "JPEG")
    content, folder, shards = buffer.getvalue(), root / "folder", root / "shards"
    shards.mkdir(parents=True)
    with tarfile.open(shards / "0.tar", "w") as archive:
        for i in range(2000):
            for name, data in ((f"{i}.jpg", content), (f"{i}.cls", b"%d" % (i % 10))):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    for shard in range(1, count // 2000):
        os.link(shards / "0.tar", shards / f"{shard}.tar")
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
        (folder / f"{label}/0.jpg").write_bytes(content)
        for i in range(1, count // 10):
            os.link(folder / f"{label}/0.jpg", folder / f"{label}/{i}.jpg")


def data(root: Path) -> None:
    print("| layout | images | fresh start, s | resume at step 1,000,000, s | peak memory, MB |\n|---|---|---|---|---|")
    for count in (20_000, 200_000):
        _write(root / str(count), count)
        for layout in ("folder", "shards"):
            run = root / f"run_{layout}_{count}"
            flags = ("train_dit.py", "--model", "DiT-Nano", "--data", root / str(count) / layout, "--output_dir", run)
            flags += ("--max_steps", 2_000_000, "--num_workers", 0, "--no_compile")  # type: ignore[assignment]
            fresh, peak = _first_steps(100, *flags)
            python(*flags, "--stop_at", 1)
            late = (run / "checkpoints/step_0000001").rename(run / "checkpoints/step_1000000") / "config.json"
            late.write_text(json.dumps(json.loads(late.read_text()) | {"step": 1_000_000}))
            print(f"| {layout} | {count:,} | {fresh:.1f} | {_first_steps(1, *flags)[0]:.1f} | {peak:.0f} |", flush=True)


def get(root: Path) -> None:
    for side in ("latent", "image"):
        (root / side).mkdir()
        torch.save(torch.randn(64, 3, 32, 32), root / side / "0.pkl")
    flags = (
        "train_get.py",
        "--model",
        "GET-T/2",
        "--pairs",
        root,
        "--batch_size",
        16,
        "--gradient_checkpointing",
        "--output_dir",
        root / "run",
    )
    few, many = (_first_steps(1, *flags, "--iterations", iterations)[1] for iterations in (3, 12))
    print(
        f"GET-T/2 at batch 16 with checkpointing: {few:.0f} MB at 3 iterations, "
        f"{many:.0f} MB at 12 ({many / few:.2f} times)"
    )


def score(root: Path) -> None:
    print(f"Scoring 50,000 against 1,000,000 vectors of 2,048 features: {int(python('-c', _SCORE)) / 1024:.0f} MB")


def main(only: tuple[Literal["data", "get", "score"], ...] = ("data", "get", "score")) -> None:
    """Memory is the process's peak resident size, so run it on a CPU."""
    for name in only:
        with tempfile.TemporaryDirectory() as folder:
            {"data": data, "get": get, "score": score}[name](Path(folder))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
