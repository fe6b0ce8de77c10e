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
MODELS = {  # that the runs below learn from
    "teacher": f"{DIT} --data images --max_steps 300",
    "paper": f"{DIT} --data images --recipe paper --lr 3e-3 --max_steps 100",
}
OTHERS = [
    "common.convert paper pipeline",
    "common.convert pipeline converted",
    "common.eval_fid images --features judge --save_ref reference.npz",
]
RUNS = {  # they leave the rate, the batch, the length and the rest to the release's defaults
    "dit": f"{DIT} --data images",
    "captions": f"{DIT} --data captioned --text_encoder encoder",
    "lora": "train_dit.py --init_from converted --data images --lora 2",
    "match": "train_speedup.py --teacher teacher --nfe 1 --match judge",
}
PAUSE, END = 20, 24
SAMPLINGS = [*RUNS, "converted --steps 5", "dit --guidance 3"]
SCORE = "common.eval_fid teacher --features judge --ref reference.npz --num 20 --mixed_precision no --json"


UNFINISHED = """
import os, runpy, common.generate.journal as journal
journal._SECONDS, store = 0, journal.Journal._store
journal.Journal._store = lambda *given: store(*given) and os._exit(0)
runpy.run_module("common.sample", run_name="__main__")
"""


def write_inputs(work):
    import torch
    import transformers

    import helpers

    shutil.copytree(checkout / "tests/fixtures/format_1/images", work / "images")
    images, labels = helpers.pictures(6)
    helpers.write_folder(work / "captioned", images)
    for index, label in enumerate(labels):
        (work / f"captioned/{index:04d}.txt").write_text(f"a {('dark', 'gray', 'light')[label]} square")
    helpers.write_text_encoder(work / "encoder", "BERT")
    torch.manual_seed(0)
    sizes = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetModel(sizes).save_pretrained(work / "judge")
    (work / "judge/preprocessor_config.json").write_text('{"size": 16}')


def python(command, cwd):
    first, *rest = command.split()
    words = [checkout / first] if first.endswith(".py") else ["-c", UNFINISHED] if first == "-c" else ["-m", first]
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
    for command in OTHERS:
        python(command, work)
    python("-c teacher --num 4 --batch_size 2 --mixed_precision no --out x.npz", work)
    commands = {name: f"{command} --output_dir {name} {LAUNCH}" for name, command in RUNS.items()}
    for command in commands.values():
        python(f"{command} --stop_at {PAUSE}", work)
    unused = shutil.ignore_patterns("*.py", "loss.png", ".lock", "log.jsonl", ".cache", "paper", "pipeline")
    shutil.copytree(work, stored, ignore=unused)
    for file in stored.rglob("*.json"):
        file.write_text(file.read_text().replace(f"{work}/", ""))

    pictures, losses = {}, {}
    for sampling in SAMPLINGS:
        python(f"common.sample {sampling} --num 3 --mixed_precision no --out made.npz", work)
        pictures[sampling] = np.load(work / "made.npz")["arr_0"]
    fid = json.loads(python(SCORE, work))["fid"]
    for name, command in commands.items():
        python(f"{command} --stop_at {END}", work)
        losses[name] = [json.loads(line)["loss"] for line in (work / name / "log.jsonl").open()][PAUSE:]
    shutil.rmtree(work)
    np.savez_compressed(folder / "pictures.npz", **pictures)
    record = {"commands": commands, "end": END, "losses": losses, "scores": {SCORE: fid}}
    (folder / "release.json").write_text(json.dumps(record, indent=1) + "\n")
