"""Records what a release offers and stores, for test_release.py. Run it once, with the release checked out:

python tests/releases/record.py CHECKOUT tests/releases/COMMIT
"""

import hashlib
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
COMMANDS = [*SCRIPTS, "examples/diffusers_convert.py", "common.sample", "common.eval_fid"]
LAUNCH = "--threads 1 --mixed_precision no --log_every 1 --sample_every 0"
RUNS = {  # they leave the rate, the batch, the length and the rest to the release's defaults
    "dit": "train_dit.py --model DiT-1x16x2 --data images",
    "paper": "train_dit.py --model DiT-1x16x2 --data images --recipe paper",
    "tae": "train_tae.py --model tae_nano --data images",
    "speedup": "train_speedup.py --teacher teacher",
    "get": "train_get.py --model GET-Nano --teacher teacher --num_pairs 20 --guidance 1.5",
}
PAUSE, END = 20, 24
SAMPLINGS = [*RUNS, "dit --guidance 3", "dit --guidance 3 --sampler euler", "paper --guidance 3 --sampler ddim"]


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
    sys.path.insert(0, str(checkout))
    for script in SCRIPTS:
        (folder / script).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkout / script, folder / script)
    flags = {
        name: sorted(set(re.findall(r"(?:│ |, )(--\w+)", python(f"{name} --help", checkout)))) for name in COMMANDS
    }

    stored, work = folder / "stored", folder / "work"
    for name in ("images", "teacher"):
        shutil.copytree(checkout / "tests/fixtures/format_1" / name, work / name)
    teacher = json.loads((work / "teacher/config.json").read_text())  # that fixture is older than the first release
    teacher["script_digest"] = hashlib.sha256((checkout / "train_dit.py").read_bytes()).hexdigest()[:20]
    (work / "teacher/config.json").write_text(json.dumps(teacher, indent=2) + "\n")
    commands = {name: f"{command} --output_dir {name} {LAUNCH}" for name, command in RUNS.items()}
    for command in commands.values():
        python(f"{command} --stop_at {PAUSE}", work)
    shutil.copytree(work, stored, ignore=shutil.ignore_patterns("*.py", "*.png", ".lock", "log.jsonl"))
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
