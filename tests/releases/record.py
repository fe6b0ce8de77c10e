"""Stores a run of each kind that a release added, and what that release makes of it, for test_release.py.

Edit the tables for the new release, check it out, and run this once:

    python tests/releases/record.py CHECKOUT tests/releases/COMMIT
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

LAUNCH = "--threads 1 --mixed_precision no --log_every 1 --sample_every 0"
DIT = "train_dit.py --model DiT-1x16x2"
MODELS = {"teacher": f"{DIT} --data images --max_steps 300"}  # that the runs below learn from
RUNS = {  # they leave the rate, the batch, the length and the rest to the release's defaults
    "dit": f"{DIT} --data spare.npz --eval_every 8",
    "tuned": "train_dit.py --init_from teacher --data images --augment 0",
    "tae": "train_tae.py --model tae_nano --data spare.npz",
    "sid": "train_speedup.py --teacher teacher --nfe 1",
}
PAUSE, END = 20, 24
SAMPLINGS = [*RUNS, "dit --guidance 3"]


def write_inputs(work):
    import helpers

    shutil.copytree(checkout / "tests/fixtures/format_1/images", work / "images")
    images, labels = helpers.pictures(60)
    np.savez_compressed(work / "spare.npz", np.tile(images, (2, 1, 1, 1)), labels=np.tile(labels, 2))  # each twice


def python(command, cwd):
    first, *rest = command.split()
    words = [checkout / first] if first.endswith(".py") else ["-m", first]
    environment = {"PYTHONPATH": str(checkout), "GENERATIVE_SCRIPTS_CACHE": str(cwd / ".cache")}
    return subprocess.check_output([sys.executable, *words, *rest], cwd=cwd, env=environment, text=True)


if __name__ == "__main__":
    checkout, folder = (Path(arg).resolve() for arg in sys.argv[1:])
    sys.path[:0] = [str(checkout), str(checkout / "tests")]
    stored, work = folder / "stored", folder / "work"
    write_inputs(work)
    for name, command in MODELS.items():
        python(f"{command} --output_dir made {LAUNCH}", work)
        unused = shutil.ignore_patterns("model.*", "optimizer.*", "README.md")
        shutil.copytree(max(work.glob("made/checkpoints/step_*")), work / name, ignore=unused)
        shutil.rmtree(work / "made")
    commands = {name: f"{command} --output_dir {name} {LAUNCH}" for name, command in RUNS.items()}
    for command in commands.values():
        python(f"{command} --stop_at {PAUSE}", work)
    unused = shutil.ignore_patterns("*.py", "loss.png", ".lock", "log.jsonl", ".cache")
    shutil.copytree(work, stored, ignore=unused)
    for file in stored.rglob("*.json"):
        file.write_text(file.read_text().replace(f"{work}/", ""))

    pictures, losses = {}, {}
    for sampling in SAMPLINGS:
        python(f"common.sample {sampling} --num 3 --mixed_precision no --out made.npz", work)
        pictures[sampling] = np.load(work / "made.npz")["arr_0"]
    for name, command in commands.items():
        python(f"{command} --stop_at {END}", work)
        losses[name] = [json.loads(line)["loss"] for line in (work / name / "log.jsonl").open()][PAUSE:]
    shutil.rmtree(work)
    np.savez_compressed(folder / "pictures.npz", **pictures)
    record = {"commands": commands, "end": END, "losses": losses}
    (folder / "release.json").write_text(json.dumps(record, indent=1) + "\n")
