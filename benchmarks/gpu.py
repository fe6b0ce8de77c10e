"""Prove a GPU with one command and no network: its tests, large DiT steps beside plain PyTorch, and the whole chain.

python -m benchmarks.gpu --data CIFAR10

It writes report.md, with pictures and profiles beside it. Without a GPU it runs in miniature.
"""

import contextlib
import gc
import math
import multiprocessing
import runpy
import statistics
import subprocess
import sys
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import accelerate
import torch
import tyro

import train_dit
from benchmarks import plain_dit
from benchmarks.curves import read_log
from benchmarks.harness import ROOT, in_turns, now, race
from benchmarks.steps import Synthetic
from common import backend, eval_fid
from common.errors import UserError

OURS = {"`train_dit.py`": "modern", "`train_dit.py --recipe paper`": "paper"}
BASELINES = {"plain PyTorch, compiled": True, "plain PyTorch, eager": False}

SMALL = "--model DiT-8x256x4/4 --lr 5e-3 --weight_decay 0.05 --flip --batch_size 512"
STUDENTS = {"speedup": ["dit"], "speedup_match": ["dit", "classifier_matched"], "get": ["dit"]}  # what each waits for
CHAIN = {  # each run's flags on a GPU. Its script is the first word of its name
    "classifier": "--flip --max_steps 6000 --no_compile",
    "classifier_matched": "--flip --max_steps 6000 --no_compile --seed 1",  # the scorer must be in no loss
    "dit": f"{SMALL} --max_steps 2500",
    "dit_input_mixing": f"{SMALL} --max_steps 2500 --mixing input",
    "tae": "--patch_size 4 --latent_dim 4 --flip --batch_size 256 --max_steps 4000 --no_compile",
    "speedup": "--nfe 1 --batch_size 128 --max_steps 600",
    "speedup_match": "--nfe 1 --batch_size 128 --match {out}/classifier_matched",
    "get": "--batch_size 256 --max_steps 2000 --no_compile",
}
MINIATURE = {
    "classifier": "--max_steps 2",
    "classifier_matched": "--max_steps 2 --seed 1",
    "dit": "--model DiT-Nano --max_steps 2",
    "tae": "--model tae_nano --max_steps 2",
    "speedup": "--nfe 1 --max_steps 2",
    "speedup_match": "--nfe 1 --max_steps 2 --match {out}/classifier_matched",
    "get": "--model GET-Nano --num_pairs 64 --teacher_steps 2 --max_steps 2",
}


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
        compiled = BASELINES[contender] and device.type != "cpu"
        step, flops = plain_dit.make_step(train_dit.dimensions(model), batch, device, compiled)
        turns = in_turns(4, lambda: [step() for _ in range(steps)])[0]
        seconds, notes = [each / steps for each in turns[1:]], ("", "")
    return Speed(statistics.median(seconds), flops, backend.peak_memory_mb(device), *notes)


def warm_up(contender: str, model: str, batch: int) -> None:
    """Blocks share their compiled graph, so a few of them prepare this process for the whole model."""
    name = model.partition("/")[0]
    with mock.patch.dict(train_dit.PRESETS, {name: (3, *train_dit.PRESETS[name][1:])}):
        time_step(contender, model, batch, 1)
    gc.collect()
    torch.cuda.empty_cache()


def time_small(data: str) -> str:
    """On the real data, once the first epoch has decoded it."""
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would for a user
    timing = race(train_dit, f"{SMALL} --data {data}" if data else SMALL, None, 100, 3)
    return f"`train_dit.py {SMALL}` takes {1000 * statistics.median(timing.ours):.1f} ms a step: {timing.profile}."


def peak_flops(device: torch.device) -> float:
    """What the device really reaches on one large matrix product."""
    side, kind = (256, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(side, side, dtype=kind, device=device)
    return 10 * 2 * side**3 / min(in_turns(3, lambda: [matrix @ matrix for _ in range(10)])[0])


def sizes(device: torch.device) -> dict[str, int]:
    """Each model's batch: the largest power of two at which the eager baseline fits."""
    if device.type == "cpu":
        return {"DiT-Nano/8": 2}
    gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
    room = {"DiT-B/2": min(256, (gigabytes - 4) / 0.13), "DiT-XL/2": (gigabytes - 16) / 0.45}
    return {model: 2 ** int(math.log2(samples)) for model, samples in room.items() if samples >= 1}


def steps_table(workers: dict[tuple[str, str, int], ProcessPoolExecutor], device: torch.device, out: Path) -> list[str]:
    """One contender at a time, each in a process of its own."""
    peak, speeds = peak_flops(device), {}
    for key, worker in workers.items():
        with worker:
            speeds[key] = worker.submit(time_step, *key, 4).result()
        print(*key, f"{speeds[key].seconds:.3f} s a step", sep=", ", flush=True)
    lines = [
        f"The peak is {peak / 1e12:.3g} TFLOP/s, as measured on one large matrix product.\n",
        "| model | batch | step | images a second | against eager | share of peak | memory, GB |\n" + "|---" * 7 + "|",
    ]
    for (contender, model, batch), speed in speeds.items():
        rate, ratio = batch / speed.seconds, speeds["plain PyTorch, eager", model, batch].seconds / speed.seconds
        figures = f"{rate:,.0f} | {ratio:.2f}× | {rate * speed.flops / peak:.0%} | {speed.memory_mb * 2**20 / 1e9:.1f}"
        lines.append(f"| {model} | {batch} | {contender} | {figures} |")
    profiled = {f"{key[1]}, {key[0]}": speed for key, speed in speeds.items() if speed.profile}
    (out / "kernels.txt").write_text("\n".join(f"{name}\n{speed.kernels}" for name, speed in profiled.items()))
    return [*lines, "", *(f"- {name}: {speed.profile}." for name, speed in profiled.items())]


# ------------------------------------------------------------------------------------------------------------- chain


def run_script(log: Path, *argv: object) -> None:
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would for a user
    sys.argv = [str(word) for word in argv]
    with open(log, "w") as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        runpy.run_path(sys.argv[0], run_name="__main__")


def train_chain(data: str, flags: dict[str, str], out: Path) -> None:
    """All at once, but that the students wait for their teacher."""

    def train(name: str, *after: Future[None]) -> None:
        for job in after:
            job.result()
        script = "examples/train_classifier.py" if "classifier" in name else f"train_{name.split('_')[0]}.py"
        source = ("--teacher", out / "dit") if after else ("--data", data)
        rarely = ("--sample_every", 10**6, "--save_every", 0, "--threads", 2)  # a run's end has a preview and a save
        own = [word.format(out=out) for word in flags[name].split()]
        command, log = (ROOT / script, *source, *own, *rarely), out / f"{name}.txt"
        with new_process() as process:
            if error := process.submit(run_script, log, *command, "--output_dir", out / name).exception():
                raise UserError(f"{script} failed ({error!r}). See {log}.")

    with ThreadPoolExecutor(len(flags)) as pool:
        jobs = {name: pool.submit(train, name) for name in flags if name not in STUDENTS}
        jobs |= {name: pool.submit(train, name, *(jobs[need] for need in needs)) for name, needs in STUDENTS.items()}
    for job in jobs.values():
        job.result()


def chain_table(flags: dict[str, str], num: int, out: Path) -> list[str]:
    lines = [
        f"FD is of {num:,} samples against the held-out split, in the features of a classifier trained here. "
        "The runs shared the device with each other and with the tests.\n",
        "| script | flags | seconds | FD | recall |\n|---|---|---|---|---|",
    ]
    pictures = []
    for name in (name for name in flags if "classifier" not in name):
        settings = eval_fid.Config(str(out / name), features=str(out / "classifier"), split="val", num=num)
        settings.batch_size = 500
        scores, seconds = eval_fid.evaluate(settings), read_log(out / name)[-1]["seconds"]
        figures = f"{seconds:.0f} | {scores['fid']:.2f} | {scores['recall']:.2f}"
        lines.append(f"| `train_{name.split('_')[0]}.py` | `{flags[name]}` | {figures} |")
        pictures.append(f"![{name}]({max((out / name).glob('samples/*.png')).relative_to(out)})")
    return [*lines, "", *pictures]


# ------------------------------------------------------------------------------------------------------------ report


def run_tests(out: Path) -> tuple[bool, str]:
    workers = str(backend.cores_per_process() // 2)
    command = [sys.executable, "-m", "pytest", "-q", "-n", workers, "tests/test_gpu.py"]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    (out / "tests.txt").write_text(result.stdout)
    return result.returncode == 0, f"`tests/test_gpu.py`: {result.stdout.splitlines()[-1]}."


@backend.command
def main() -> None:
    data, out = tyro.cli(options, use_underscores=True)
    began, device = time.perf_counter(), backend.connect().device
    on_gpu = device.type == "cuda"
    flags = CHAIN if on_gpu else MINIATURE
    keys = [(contender, model, batch) for model, batch in sizes(device).items() for contender in OURS | BASELINES]
    workers = {key: new_process() for key in keys}
    sections: dict[str, list[str]] = {}

    def record(title: str, lines: list[str]) -> None:
        """A later failure loses none of this."""
        sections[title] = [f"\n## {title}\n", *lines]
        hardware = torch.cuda.get_device_name() if on_gpu else "a CPU, in miniature"
        versions = f"torch {torch.__version__} and accelerate {accelerate.__version__}"
        head = f"# Report on {hardware}\n\nWith {versions}, in {now() - began:.0f} seconds."
        (out / "report.md").write_text("\n".join([head, *(line for each in sections.values() for line in each), ""]))

    # Whatever is not timed comes first, and all at once.
    with ThreadPoolExecutor() as pool:
        warming = [worker.submit(warm_up, *key) for key, worker in workers.items() if on_gpu]
        chain = pool.submit(train_chain, data, flags, out)
        passed, summary = run_tests(out) if on_gpu else (True, "Not run: they need a GPU.")
        record("Tests", [summary])
    for job in warming:
        job.result()
    record("Training steps", steps_table(workers, device, out))
    chain.result()
    if on_gpu:
        with new_process() as process:
            record("A small model's step", [process.submit(time_small, data).result()])
    record("The chain", chain_table(flags, 10_000 if on_gpu else 16, out))
    print((out / "report.md").read_text())
    if not passed:
        raise UserError(f"Some tests failed. See {out / 'tests.txt'}.")


def options(data: str = "", out: Path = Path("runs/gpu")) -> tuple[str, Path]:
    """Nothing else should be using the GPU.

    Args:
        data: Small pictures with classes and a held-out split, such as CIFAR-10. Unset, bundled Fashion-MNIST.
        out: A folder for the report and the runs. Runs that it already holds are resumed.
    """
    out.mkdir(parents=True, exist_ok=True)
    return str(Path(data).resolve()) if data and Path(data).exists() else data, out.resolve()


if __name__ == "__main__":
    main()
