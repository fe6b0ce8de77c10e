"""Prove a GPU in about ten minutes, with no network: its tests, DiT-XL/2 beside plain PyTorch, and a race at DiT-S.

python -m benchmarks.gpu --data CIFAR10

It writes report.md as it goes, with images and profiles beside it. Without a GPU it runs in miniature.
"""

import contextlib
import gc
import importlib
import math
import multiprocessing
import shlex
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import accelerate
import torch
import tyro

import train_dit
from benchmarks import plain_dit
from benchmarks.curves import read_log
from benchmarks.harness import ROOT, in_turns, now, peak_flops, race
from benchmarks.steps import Synthetic
from common import Rng, backend, eval_fid, pretrained
from common.data.recorded import held_out_data
from common.errors import UserError
from common.layers import per_sample

OURS = {"`train_dit.py`": "modern", "`train_dit.py --recipe paper`": "paper"}
BASELINE = "plain PyTorch, compiled"
# Each racer's flags, and the samplers of which it takes the best. The paper's own rate is for days of training.
RACERS: dict[str, tuple[str, list[tuple[str | None, int | None]]]] = {
    "default": ("", [(None, None)]),
    "paper": (
        "--recipe paper --lr 1e-3 --lr_schedule wsd --warmup_steps 100 --max_grad_norm 1 --no_flip",
        [("dpm", 20), ("ddpm", 50)],
    ),
}


@dataclass
class Options:
    """Nothing else should be using the GPU."""

    data: str = ""
    """Small images with classes and a held-out split, such as CIFAR-10. Unset, bundled Fashion-MNIST."""
    out: Path = Path("runs/gpu")
    """A new folder for the report and the runs."""
    seconds: float = 180
    """Of training steps, for each side of the race."""

    @property
    def data_flag(self) -> str:
        return shlex.join(["--data", self.data]) if self.data else ""


def new_process() -> ProcessPoolExecutor:
    """Without a GPU, which a fork could not use, processes share their imports."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(["benchmarks.gpu", "torch._dynamo", "torchvision", "matplotlib.figure"])
    return ProcessPoolExecutor(1, context)


# ------------------------------------------------------------------------------------------------------------- steps


class Speed(NamedTuple):
    seconds: float  # of a step
    flops: float  # of a sample, without the optimizer's
    memory_mb: float
    profile: str = ""
    kernels: str = ""


def time_step(contender: str, model: str, batch: int, steps: int) -> Speed:
    """The median of three turns of `steps`, after one to warm up."""
    device = backend.connect().device
    if contender in OURS:
        flags = f"--model {model} --recipe {OURS[contender]} --batch_size {batch}"
        timing = race(train_dit, flags, None, steps, 3, open_data=lambda _: Synthetic((4, 32, 32), 1000))
        seconds, flops, notes = timing.ours, timing.run._reporter.flops, (timing.profile, timing.kernels)
    else:
        step, flops = plain_dit.make_step(train_dit.dimensions(model), batch, device, compiled=device.type != "cpu")
        turns = in_turns(4, lambda: [step() for _ in range(steps)])[0]
        seconds, notes = [each / steps for each in turns[1:]], ("", "")
    return Speed(statistics.median(seconds), flops, backend.peak_memory_mb(device), *notes)


def warm_up(contender: str, model: str, batch: int) -> None:
    """Blocks share their compiled graph, so a few of them prepare this process for the whole model."""
    name = model.partition("/")[0]
    with mock.patch.dict(train_dit.PRESETS, {name: (3, *train_dit.PRESETS[name][1:])}):
        time_step(contender, model, batch, 1)
    release_memory()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def large_model(device: torch.device) -> tuple[str, int]:
    """And the largest batch that fits, as a power of two."""
    if device.type == "cpu":
        return "DiT-Nano/8", 2
    gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
    model, samples = ("DiT-XL/2", (gigabytes - 16) / 0.45) if gigabytes > 20 else ("DiT-B/2", (gigabytes - 4) / 0.13)
    return model, 2 ** int(math.log2(samples))


def steps_table(workers: dict[str, ProcessPoolExecutor], device: torch.device, out: Path) -> list[str]:
    """One contender at a time, each in a process of its own."""
    (model, batch), peak, speeds = large_model(device), peak_flops(device, bf16=device.type != "cpu"), {}
    for contender, worker in workers.items():
        with worker:
            speeds[contender] = worker.submit(time_step, contender, model, batch, 4).result()
    lines = [
        f"{model} at batch {batch}. The peak is {peak / 1e12:.3g} TFLOP/s, as measured on one large matrix product.\n",
        "| step | images a second | against the baseline | share of peak | memory, GB |\n|---|---|---|---|---|",
    ]
    for contender, speed in speeds.items():
        rate, ratio = batch / speed.seconds, speeds[BASELINE].seconds / speed.seconds
        figures = f"{rate:,.0f} | {ratio:.2f}× | {rate * speed.flops / peak:.0%} | {speed.memory_mb * 2**20 / 1e9:.1f}"
        lines.append(f"| {contender} | {figures} |")
    (out / "kernels.txt").write_text("\n".join(f"{name}\n{speeds[name].kernels}" for name in OURS))
    return [*lines, "", *(f"- {name}: {speeds[name].profile}." for name in OURS)]


# -------------------------------------------------------------------------------------------------------------- race


def run_script(module: str, flags: str, folder: Path) -> None:
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would for a user
    sys.argv = [module, *shlex.split(flags), "--output_dir", str(folder)]
    with open(folder.with_suffix(".txt"), "w") as file, contextlib.redirect_stderr(file):
        importlib.import_module(module).main()


def racer_flags(name: str, options: Options) -> str:
    model = "DiT-S/2 --batch_size 256" if torch.cuda.is_available() else "DiT-Nano --batch_size 4"
    return f"--model {model} {RACERS[name][0]} --eval_every 0 {options.data_flag}"


def racer_step(name: str, options: Options, steps: int) -> float:
    """Its seconds, on the real data."""
    multiprocessing.set_start_method(None, force=True)
    return min(race(train_dit, racer_flags(name, options), None, steps, 3).ours)


def warm_up_racer(name: str, options: Options) -> None:
    racer_step(name, options, 1)
    release_memory()


@backend.inference()
def held_out_error(folder: Path) -> float:
    """Of the estimate of the clean image, at even noise levels. The recipes' own losses do not compare."""
    loaded = pretrained.load(folder)
    batch = held_out_data(loaded.space, None).head(512, spread=True)
    rng = Rng(0, positions=range(len(batch.x)), device=batch.x.device)
    t = 0.05 + 0.9 * rng.uniform()
    alpha, sigma = (1 - t) / t.hypot(1 - t), t / t.hypot(1 - t)
    noisy = per_sample(alpha, batch.x) * batch.x + per_sample(sigma, batch.x) * rng.normal(*batch.x.shape[1:])
    return float((loaded.model.denoise(noisy, alpha, sigma, batch.labels) - batch.x).square().mean())


def run_racer(name: str, options: Options) -> str:
    """Train for as many steps as fit the time, and return a row of the table."""
    on_gpu, folder = torch.cuda.is_available(), options.out / name
    steps = round(options.seconds / racer_step(name, options, 20)) if on_gpu else 2
    flags = f"{racer_flags(name, options)} --max_steps {steps} --sample_every {steps} --save_every 0"
    run_script("train_dit", flags, folder)
    scores = {}
    for sampler, sampling_steps in RACERS[name][1]:
        settings = eval_fid.Config(source=str(folder), features=str(options.out / "classifier"), split="val")
        settings.num, settings.batch_size = 5000 if on_gpu else 16, 500
        settings.sampler, settings.steps = sampler, sampling_steps
        result = eval_fid.evaluate(settings)
        scores[f"{result['sampler']}, {result['steps']}"] = result["fid"]
    best, seconds = min(scores, key=scores.__getitem__), read_log(folder)[-1]["seconds"]
    grid = f"![{name}]({max(folder.glob('samples/*.png')).relative_to(options.out)})"
    figures = f"{steps:,} | {seconds:.0f} | {held_out_error(folder):.4f} | {best} | {scores[best]:.2f}"
    return f"| {name} | {figures} | {grid} |"


def race_table(workers: dict[str, ProcessPoolExecutor], options: Options) -> list[str]:
    lines = [
        "FD is against the held-out split, in the features of a classifier trained here.\n",
        "| recipe | steps | seconds | held-out error | sampler | FD | samples |\n" + "|---" * 7 + "|",
    ]
    for name, worker in workers.items():
        with worker:
            lines.append(worker.submit(run_racer, name, options).result())
    return lines


# ------------------------------------------------------------------------------------------------------------ report


def run_tests(out: Path) -> tuple[bool, str]:
    workers = str(max(1, 3 * backend.cores_per_process() // 4))
    command = [sys.executable, "-m", "pytest", "-q", "-n", workers, "tests/test_gpu.py"]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    (out / "tests.txt").write_text(result.stdout)
    return result.returncode == 0, f"`tests/test_gpu.py`: {result.stdout.splitlines()[-1]}."


@backend.command
def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    began, device, out = time.perf_counter(), backend.connect().device, options.out
    on_gpu = device.type == "cuda"
    if (out / "report.md").exists():
        raise UserError(f"{out} holds a report already. Give another --out.")
    out.mkdir(parents=True, exist_ok=True)
    steppers = {contender: new_process() for contender in (*OURS, BASELINE)}
    racers = {name: new_process() for name in RACERS}
    sections: dict[str, list[str]] = {}

    def record(title: str, lines: list[str]) -> None:
        """A later failure loses none of this."""
        sections[title] = [f"\n## {title}\n", *lines]
        hardware = torch.cuda.get_device_name() if on_gpu else "a CPU, in miniature"
        versions = f"torch {torch.__version__} and accelerate {accelerate.__version__}"
        head = f"# Report on {hardware}\n\nWith {versions}, in {now() - began:.0f} seconds."
        (out / "report.md").write_text("\n".join([head, *(line for each in sections.values() for line in each), ""]))

    # Whatever is not timed comes first, and all at once: the tests, the classifier and compiling.
    with new_process() as process:
        flags = f"--flip --no_compile --max_steps {6000 if on_gpu else 2} {options.data_flag}"
        jobs = [process.submit(run_script, "examples.train_classifier", flags, out / "classifier")]
        if on_gpu:
            jobs += [worker.submit(warm_up, name, *large_model(device)) for name, worker in steppers.items()]
            jobs += [worker.submit(warm_up_racer, name, options) for name, worker in racers.items()]
        passed, summary = run_tests(out) if on_gpu else (True, "Not run: they need a GPU.")
        record("Tests", [summary])
        for job in jobs:
            job.result()
    record("Training steps", steps_table(steppers, device, out))
    record("The default against the paper's recipe", race_table(racers, options))
    print((out / "report.md").read_text())
    if not passed:
        raise UserError(f"Some tests failed. See {out / 'tests.txt'}.")


if __name__ == "__main__":
    main()
