"""The run folder: who may use it, clearing it for a start, and what it keeps of other runs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from common import backend, checkpoint, files, migration, pretrained, privacy
from common.checkpoint import Checkpoint, is_ours
from common.errors import UserError, brief
from common.interfaces import Input
from common.run.changes import training_settings

# What a run writes in its folder: its own records, and its copies of other models.
_WRITTEN = ("config.json", "checkpoints", "log.jsonl", "loss.png", "samples", privacy.PATHS)
_CARRIED = ("autoencoder", "teacher", "inputs", "text_encoder", "frozen")


def claim(folder: Path, script: str, settings: Mapping[str, Any]) -> Checkpoint | None:
    """Lock the folder for this job, and find the checkpoint that all its processes resume from."""
    backend.on_main(lambda: _refuse_foreign(folder, script))
    backend.on_main(lambda: backend.at_exit(files.lock(folder, "--output_dir")))
    backend.require_shared(folder, "--output_dir")
    newest = backend.on_main(lambda: checkpoint.latest(folder, resuming=True))
    if newest:
        return Checkpoint(folder / "checkpoints" / newest.name)
    backend.on_main(lambda: _refuse_other_log(folder, settings))
    return None


def _refuse_foreign(folder: Path, script: str) -> None:
    """Refuse a folder that is no run's, if it holds anything that a run would write over."""
    has_checkpoints = any(map(files.is_stored, folder.glob("checkpoints/*")))
    if has_checkpoints or (files.is_stored(folder) and not is_ours(folder)):  # a run's config.json, not a checkpoint's
        return
    for name in (*_WRITTEN, *_CARRIED, script):
        path = folder / name
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise UserError(
                f"--output_dir {folder} is not one of our runs, and a run would write over its {path.name}. "
                "Choose another folder."
            )


def _refuse_other_log(folder: Path, settings: Mapping[str, Any]) -> None:
    """Refuse to clear a log, as a start would, unless it is this very run's, which was killed before its first save."""
    logs = [path for path in (folder / "log.jsonl", folder / "scores.jsonl") if path.is_file() and path.stat().st_size]
    if not logs:
        return
    stored = migration.settings(files.read_json(folder / "config.json"))
    has_saved = logs[-1].name == "scores.jsonl" or (folder / "loss.png").exists()  # both come only after a save
    if has_saved or training_settings(stored) != training_settings(settings):
        raise UserError(
            f"--output_dir {folder} holds the log of another run, with no checkpoint to go on from. "
            "Choose another folder, or delete that one."
        )


def check_renaming(folder: Path) -> None:
    """Rename a folder now, so that a mount that cannot is found before the first save."""
    parent = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    first, second = (parent / f".partial-trial-{os.urandom(4).hex()}" for _ in range(2))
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
    """Keep a copy of each input that is one of our checkpoints, where `pretrained.locate` will look for it."""
    for given in inputs:
        folder = given.folder
        copy = run / pretrained.copy_name(given.flag, given.name)
        if not folder or folder == copy or not is_ours(folder):
            continue
        source = Checkpoint(folder)
        carried = [name for name in source.config["files"] if "/" in name or name.endswith(".py")]
        with files.atomic(copy, replaces_folder=True) as partial:
            files.write_json(partial / "config.json", source.config)  # with its paths, which its own run knew
            for name in (source.weights_file.name, *carried):
                if (folder / name).is_file():
                    files.copy(folder / name, partial / name)


def inherit(source: Path, folder: Path) -> None:
    """Give a branch its source's log, which is later cut at the branch's step, and links to its source's pairs."""
    if (source / "log.jsonl").is_file():
        files.stage(folder, {"log.jsonl": source / "log.jsonl"})
    if (source / "pairs/pairs.json").is_file() and not (folder / "pairs").exists():
        checkpoint.link_folder(source / "pairs", folder / "pairs")
