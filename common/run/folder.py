"""The run folder: who may use it, and clearing it for a start."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from common import backend, checkpoint, files, migration, pretrained, privacy
from common.checkpoint import Checkpoint, is_ours
from common.errors import UserError, brief
from common.interfaces import Input
from common.run.changes import decisive

_WRITTEN = ("config.json", "checkpoints", "log.jsonl", "loss.png", "samples", privacy.PATHS)
_CARRIED = ("autoencoder", "teacher", "inputs", "text_encoder", "frozen")


def claim(folder: Path, script: str, settings: Mapping[str, Any]) -> Checkpoint | None:
    """Lock the folder for this job, and find the checkpoint that all its processes resume from."""
    backend.on_main(lambda: _refuse_foreign(folder, script))
    backend.on_main(lambda: backend.at_exit(files.lock(folder, "--output_dir")))
    backend.require_shared(folder, "--output_dir")
    newest = backend.on_main(lambda: checkpoint.latest(folder, resuming=True))
    if not newest:
        backend.on_main(lambda: _refuse_other_log(folder, settings))
    return Checkpoint(folder / "checkpoints" / newest.name) if newest else None


def _refuse_foreign(folder: Path, script: str) -> None:
    """A folder may hold other things, but unless it is a run's, none that a run would write over."""
    if any(map(files.is_stored, folder.glob("checkpoints/*"))) or (files.is_stored(folder) and not is_ours(folder)):
        return
    for path in (folder / name for name in (*_WRITTEN, *_CARRIED, script)):
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise UserError(
                f"--output_dir {folder} is not one of our runs, and a run would write over its {path.name}. "
                "Choose another folder."
            )


def _refuse_other_log(folder: Path, settings: Mapping[str, Any]) -> None:
    """With no checkpoint, a start clears the log. That is for the run itself to do, if it was killed before a save."""
    logs = [path for path in (folder / "log.jsonl", folder / "scores.jsonl") if path.is_file() and path.stat().st_size]
    if not logs:
        return
    same = decisive(migration.settings(files.read_json(folder / "config.json"))) == decisive(settings)
    saved_once = logs[-1].name == "scores.jsonl" or (folder / "loss.png").exists()  # that is drawn after a save
    if saved_once or not same:
        raise UserError(
            f"--output_dir {folder} holds the log of another run, with no checkpoint to go on from. "
            "Choose another folder, or delete that one."
        )


def check_renaming(folder: Path) -> None:
    """Try now what the first save will need."""
    place = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    first, second = (place / f".partial-trial-{os.urandom(4).hex()}" for _ in range(2))
    files.write_json(first / "trial.json", {})
    try:
        os.replace(first, second)
    except OSError as error:
        raise UserError(
            f"--output_dir {folder} is on a mount that cannot rename a folder ({brief(error)}), which a safe save "
            "needs. Choose another, or allow it in the mount's options."
        ) from None
    finally:
        files.remove(first)
        files.remove(second)


def tidy(folder: Path, resumed: Checkpoint | None) -> None:
    """Clear what a kill left half-written, and make `resumed` the last of the series: the later ones are damaged."""
    for leftover in [*folder.glob(".partial-*"), *folder.glob("*/.partial-*")]:
        files.remove(leftover)
    if not resumed:
        return
    from_best = resumed.path.name == "best"
    for step in checkpoint.saved_steps(folder):
        if step > resumed.step or from_best:
            damaged = checkpoint.step_folder(folder, step)
            damaged.rename(damaged.with_name(f"damaged_{damaged.name}_{os.urandom(2).hex()}"))
    if from_best:
        checkpoint.link_folder(resumed.path, checkpoint.step_folder(folder, resumed.step))


def copy_inputs(run: Path, inputs: Iterable[Input]) -> None:
    """Keep a copy of each that is one of our checkpoints, where `pretrained.locate` will look for it."""
    for each in inputs:
        folder = each.folder
        copy = run / pretrained.copy_name(each.flag, each.name)
        if not folder or folder == copy or not is_ours(folder):
            continue
        source = Checkpoint(folder)
        nested = [name for name in source.config["files"] if "/" in name or name.endswith(".py")]
        with files.atomic(copy, replaces_folder=True) as partial:
            files.write_json(partial / "config.json", source.config)  # with its paths, which its own run knew
            for name in (source.weights_file.name, *nested):
                if (folder / name).is_file():
                    files.copy(folder / name, partial / name)


def take_over(source: Path, folder: Path) -> None:
    """A branch begins with its source's log, which is then cut at its step, and shares its pairs."""
    if (source / "log.jsonl").is_file():
        files.stage(folder, {"log.jsonl": source / "log.jsonl"})
    if (source / "pairs/pairs.json").is_file() and not (folder / "pairs").exists():
        checkpoint.link_folder(source / "pairs", folder / "pairs")
