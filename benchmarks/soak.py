"""Break runs of all four scripts in many ways, and check that each ends as an unbroken run does. Linux only.

python -m benchmarks.soak --faults 200
"""

import errno
import json
import multiprocessing
import os
import random
import resource
import runpy
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tyro
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
SMALL = "--batch_size 4 --threads 1 --mixed_precision no --no_compile --sample_every 0 --warmup_steps 2"
ENDLESS = "--max_steps 1000000 --log_every 1 --save_every 2 --keep 3"
RUNS = {
    "dit": "train_dit.py --model DiT-Nano --data images --vae autoencoder --flip",
    "tae": "train_tae.py --model tae_nano --data images --crop resized --sample_every 5 "
    "--val_data small --eval_every 3",
    "get": "train_get.py --model GET-Nano --teacher teacher --num_pairs 600 --teacher_steps 2 --eval_every 3",
    "speedup": "train_speedup.py --teacher teacher --nfe 2 --critic_steps 3 --sample_every 5",
    "captions": "train_dit.py --model DiT-Nano --data images --text_encoder encoder --condition_data small",
    "conditioned": "train_speedup.py --teacher conditioned_teacher --nfe 2",
}
FAULTS = ("SIGKILL", "damaged file", "full disk", "passing read error", "lasting read error", "SIGTERM or SIGHUP")
_server = multiprocessing.get_context("forkserver")  # so that the imports are paid for once


def _fail_reads(work: Path, lasting: bool, chance: random.Random) -> None:
    """From a random moment on, opening a file in `work` for reading gives EIO: always, or one time in four."""
    spared, sleep = [chance.randrange(150 if lasting else 10)], time.sleep
    time.sleep = lambda seconds: sleep(float(seconds) / 1000)  # the waits between tries

    def hook(event: str, details: Any) -> None:
        if event == "open" and details[1] in ("r", "rb") and os.path.abspath(str(details[0])).startswith(f"{work}/"):
            spared[0] -= 1
            if spared[0] < 0 and (lasting or chance.random() < 0.25):
                os.write(2, b"(read error)\n")
                raise OSError(errno.EIO, os.strerror(errno.EIO), details[0])

    sys.addaudithook(hook)


def _child(words: list[str], work: Path, fault: str, seed: float) -> None:
    os.chdir(work)
    os.environ["GENERATIVE_SCRIPTS_CACHE"] = str(work / "cache")
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    if "read error" in fault:
        _fail_reads(work, fault.startswith("lasting"), random.Random(seed))
    sys.argv = [str(ROOT / words[0]), *SMALL.split(), *words[1:]]
    runpy.run_path(sys.argv[0], run_name="__main__")


def launch(command: str, work: Path, fault: str = "", seed: float = 0) -> Any:
    process = _server.Process(target=_child, args=(command.split(), work, fault, seed))
    process.start()
    return process


def finish(process: Any, work: Path, *statuses: int) -> str:
    process.join(600)
    process.kill()
    output = (work / "output.txt").read_text()
    if process.exitcode not in (statuses or (0,)) or "Traceback" in output:
        sys.exit(f"Status {process.exitcode}, where one of {statuses or (0,)} was expected:\n{output}")
    return output


def newest(run: Path) -> int:
    return max((int(path.name[5:]) for path in run.glob("checkpoints/step_*")), default=0)


def damage(run: Path, chance: random.Random) -> Path:
    """Zero the middle of, cut or delete a file of the newest checkpoint, or else spoil a shard or a copied input."""
    own = [path for path in run.glob(f"checkpoints/step_{newest(run):07d}/*.*") if path.suffix != ".py"]
    others = [*run.glob("pairs/shard_*"), *run.glob("inputs/*/ema.safetensors")]
    others += run.parent.glob("cache/latents/*/shard_*") if run.name == "dit" else []
    file = chance.choice(sorted(others if others and chance.random() < 0.4 else own))
    size, way = (
        file.stat().st_size,
        chance.choice(("zero", "zero", "cut", "delete") if file in own else ("zero", "cut")),
    )
    if way == "delete":
        file.unlink()
    elif way == "cut":
        os.truncate(file, chance.randrange(size - 2))
    else:
        file.write_bytes(file.read_bytes()[: size // 3] + bytes(size // 3) + file.read_bytes()[2 * (size // 3) :])
    return file


def inflict(fault: str, name: str, work: Path, chance: random.Random) -> bool:
    """One launch with one fault. Returns whether it struck: a random read error may come too late."""
    run, command = work / name, f"{RUNS[name]} {ENDLESS} --output_dir {name}"
    step = newest(run)
    if fault == "damaged file":
        file = damage(run, chance)
        if file.name not in (output := finish(launch(f"{command} --stop_at {step + 4}", work), work)):
            sys.exit(f"{file} was not named:\n{output}")
        return True
    if "read error" in fault:
        process = launch(f"{command} --stop_at {step + 10}", work, fault, chance.random())
        return "(read error)" in finish(process, work, *((0, 1) if fault.startswith("lasting") else (0,)))

    process = launch(command, work)
    while newest(run) < step + 2 and process.is_alive():
        time.sleep(0.005)
    time.sleep(chance.uniform(0, 0.2))
    if fault == "full disk":  # no file may grow past a size that is below any model's
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (chance.randrange(20_000, 60_000),) * 2)
        status = 1
    else:
        number = signal.SIGKILL if fault == "SIGKILL" else chance.choice((signal.SIGTERM, signal.SIGHUP))
        os.kill(process.pid, number)
        status = -number if fault == "SIGKILL" else 128 + number
    if f"Resuming from {name}/checkpoints/step_{step:07d}" not in (output := finish(process, work, status)):
        sys.exit(f"It did not resume from step {step}:\n{output}")
    return True


def prepare(work: Path) -> None:
    for folder in ("images", "small"):
        (work / folder).mkdir(parents=True)
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (24, 8, 8), np.uint8)):
        Image.fromarray(pixels).save(work / f"images/{index}.png")
        Image.fromarray(pixels[::2, ::2]).save(work / f"small/{index}.png")
        (work / f"images/{index}.txt").write_text(f"a {('dark', 'gray', 'light')[index % 3]} square")
    shutil.copytree(ROOT / "tests/releases/51438f1/stored/encoder", work / "encoder")  # a tiny BERT
    finish(launch(f"{RUNS['captions']} --max_steps 5 --output_dir conditioned_teacher", work), work)
    finish(launch("train_tae.py --model tae_nano --data images --max_steps 5 --output_dir autoencoder", work), work)
    finish(launch("train_dit.py --model DiT-Nano --data images --max_steps 5 --output_dir teacher", work), work)


def compare(name: str, work: Path) -> int:
    end = newest(work / name) + 3
    for folder in (name, f"unbroken_{name}"):
        finish(launch(f"{RUNS[name]} {ENDLESS} --output_dir {folder} --stop_at {end}", work), work)
    broken, unbroken = (work / folder / f"checkpoints/step_{end:07d}" for folder in (name, f"unbroken_{name}"))
    for file in unbroken.glob("*.safetensors"):
        if file.read_bytes() != (broken / file.name).read_bytes():
            sys.exit(f"{broken / file.name} differs from the unbroken run's.")
    ours, theirs = (
        [(record["step"], sorted(record)) for record in map(json.loads, (run / "log.jsonl").read_text().splitlines())]
        for run in (work / name, work / f"unbroken_{name}")
    )
    if ours != theirs:
        sys.exit(f"{name}/log.jsonl does not have the unbroken run's steps and scores.")
    return end


def soak(
    faults: Annotated[int, tyro.conf.arg(aliases=["--kills"])] = 200, seed: int = 0, folder: Path | None = None
) -> None:
    """The scripts take turns, and so do the kinds of fault. Signals and full disks come up to 0.2 s after a save."""
    slow = ["torch._dynamo", "torchvision", "matplotlib.figure", "transformers.models.bert.modeling_bert"]
    _server.set_forkserver_preload([*slow, "transformers.models.auto.tokenization_auto", "common.run"])
    chance, names = random.Random(seed), list(RUNS)[:faults]
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        work = (folder or Path(scratch)).resolve()
        prepare(work)
        for name in names:
            finish(launch(f"{RUNS[name]} {ENDLESS} --output_dir {name} --stop_at 6", work), work)
        for number in range(faults):
            turn, place = divmod(number, len(names))
            name, fault = names[place], FAULTS[(turn + place) % len(FAULTS)]
            while not inflict(fault, name, work, chance):
                pass
            counts[fault] += 1
            print(f"{number + 1}: {name}, {fault}; at step {newest(work / name)}", flush=True)
        for name in names:
            print(f"{name}: bit-identical at step {compare(name, work)}.")
    print(", ".join(f"{count} x {fault}" for fault, count in counts.items()))


if __name__ == "__main__":
    tyro.cli(soak, use_underscores=True)
