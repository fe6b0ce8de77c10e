"""Records what a release offers and stores, for test_release.py. Run it once, with the release checked out:

python tests/releases/record.py CHECKOUT tests/releases/COMMIT
"""

import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

SCRIPTS = ["train_dit.py", "train_tae.py", "train_get.py", "train_speedup.py", "examples/train_classifier.py"]
EXAMPLES = ["examples/diffusers_convert.py"]
COMMANDS = [*SCRIPTS, *EXAMPLES, *(f"common.{name}" for name in ("sample", "eval_fid", "inspect", "compare", "export"))]
LAUNCH = "--threads 1 --mixed_precision no --log_every 1 --sample_every 0"
DIT = "train_dit.py --model DiT-1x16x2"
MODELS = {  # that the runs below learn from
    "teacher": f"{DIT} --data images --max_steps 300",
    "student": "train_get.py --model GET-Nano --teacher teacher --num_pairs 20 --max_steps 50",
}
RUNS = {  # they leave the rate, the batch, the length and the rest to the release's defaults
    "dit": f"{DIT} --data images",
    "plain": f"{DIT} --data images --network plain",
    "paper": f"{DIT} --data images --recipe paper",
    "captions": f"{DIT} --data captioned --text_encoder encoder",
    "partners": f"{DIT} --data captioned --condition_data small",
    "arrays": f"{DIT} --data fields.npy --channels 2",
    "tae": "train_tae.py --model tae_nano --data images",
    "speedup": "train_speedup.py --teacher teacher",
    "hsivi": "train_speedup.py --teacher teacher --eta 0.4",
    "get": "train_get.py --model GET-Nano --teacher teacher --num_pairs 20 --guidance 1.5",
    "second_stage": "train_speedup.py --teacher teacher --student student",
}
PAUSE, END = 20, 24
SAMPLINGS = [*RUNS, "dit --guidance 3", "dit --guidance 3 --sampler euler", "paper --guidance 3 --sampler ddim"]
SAMPLINGS += ["captions --prompts dark light --guidance 2"]


def write_inputs(work):
    import helpers

    shutil.copytree(checkout / "tests/fixtures/format_1/images", work / "images")
    images, labels = helpers.pictures(6)
    helpers.write_folder(work / "captioned", images)
    helpers.write_folder(work / "small", images[:, ::2, ::2])
    for index, label in enumerate(labels):
        (work / f"captioned/{index:04d}.txt").write_text(f"a {('dark', 'gray', 'light')[label]} square")
    helpers.write_text_encoder(work / "encoder", "BERT")
    np.save(work / "fields.npy", np.random.default_rng(0).normal(5, 30, (12, 2, 8, 8)).astype(np.float32))


def python(command, cwd):
    first, *rest = command.split()
    words = [checkout / first] if first.endswith(".py") else ["-m", first]
    environment = {"PYTHONPATH": str(checkout), "COLUMNS": "400"}
    return subprocess.check_output([sys.executable, *words, *rest], cwd=cwd, env=environment, text=True)


def parameters(thing):
    return list(inspect.signature(thing).parameters) if inspect.isfunction(thing) else None


def public_names():
    """'module:name' or 'module:Class.member' -> a function's parameters, for docs/api.md and the scripts."""
    manual = (checkout / "docs/api.md").read_text()
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", manual, re.DOTALL)))) | {"images"}
    whole = ["common.layers", *(script[:-3].replace("/", ".") for script in SCRIPTS)]
    rows = {name: "" for name in whole}
    for modules, listed in re.findall(r"^\| (`common.*?) \| (.*?) \|", manual, re.MULTILINE):
        rows |= dict.fromkeys(re.findall(r"[\w.]+", modules), listed)
    names = {}
    for module, listed in rows.items():
        for name, thing in vars(importlib.import_module(module)).items():
            own = getattr(thing, "__module__", module if name.isupper() else "") == module and name != "F"
            if name[0] == "_" or not (own if module in whole else f"`{name}`" in listed):
                continue
            names[f"{module}:{name}"] = parameters(thing)
            for member, value in vars(thing).items() if inspect.isclass(thing) else ():
                if member == "__init__" or (member[0] != "_" and (module in whole or member in mentioned)):
                    names[f"{module}:{name}.{member}"] = parameters(value)
    return {name: value for name, value in names.items() if value != ["self", "args", "kwargs"]}


if __name__ == "__main__":
    checkout, folder = (Path(arg).resolve() for arg in sys.argv[1:])
    sys.path[:0] = [str(checkout), str(checkout / "tests")]
    for script in SCRIPTS + EXAMPLES:
        (folder / script).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkout / script, folder / script)
    flags = {
        name: sorted(set(re.findall(r"(?:│ |, )(--\w+)", python(f"{name} --help", checkout)))) for name in COMMANDS
    }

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
    shutil.copytree(work, stored, ignore=shutil.ignore_patterns("*.py", "loss.png", ".lock", "log.jsonl"))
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
    record = {"commands": commands, "end": END, "losses": losses, "flags": flags, "names": public_names()}
    (folder / "release.json").write_text(json.dumps(record, indent=1) + "\n")
