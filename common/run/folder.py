"""The run folder: who may use it, and clearing it for a start."""

import contextlib
import errno
import fcntl
import os
from pathlib import Path

from common import backend, checkpoint, files
from common.checkpoint import Checkpoint
from common.errors import UserError, brief, notice

_WRITTEN = ("config.json", "checkpoints", "log.jsonl", "loss.png", "samples")
_CARRIED = ("autoencoder", "teacher", "inputs", "text_encoder", "frozen")


def claim(folder: Path, script: str) -> Checkpoint | None:
    """Lock the folder for this job, and find the checkpoint that all its processes resume from."""
    backend.on_main(lambda: _refuse_foreign(folder, script))
    backend.on_main(lambda: _lock(folder))
    views = backend.gather(checkpoint.saved_steps(folder))
    if any(view != views[0] for view in views):
        raise UserError(
            f"The processes see different checkpoints in {folder}: steps {views}. "
            "Give --output_dir a folder that all machines share."
        )
    newest = backend.on_main(lambda: checkpoint.latest(folder, resuming=True))
    return Checkpoint(folder / "checkpoints" / newest.name) if newest else None


def _refuse_foreign(folder: Path, script: str) -> None:
    """A folder may hold other things, but unless it is a run's, none that a run would write over."""
    for config in folder.glob("checkpoints/*/config.json"):
        with contextlib.suppress(UserError):
            if {"format_version", "script", "space"} <= files.read_json(config).keys():
                return
    with contextlib.suppress(UserError):
        if {"num_processes", "stop_at", "keep_every"} <= files.read_json(folder / "config.json").keys():
            return
    for path in (folder / name for name in (*_WRITTEN, *_CARRIED, script)):
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise UserError(
                f"--output_dir {folder} is not one of our runs, and a run would write over its {path.name}. "
                "Choose another folder."
            )


def _lock(folder: Path) -> None:
    """Hold the folder until the command ends. A POSIX lock dies with its process, workers or not."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"--output_dir {folder} cannot be written: {brief(error)}. Choose another folder.") from None
    backend.at_exit(lambda: os.close(descriptor))
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise UserError(f"{folder} is in use by another run. Stop it, or choose another --output_dir.") from None
        notice(f"warning: {folder} is on a file system without locks. Do not start a second run in it.")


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


def copy_inputs() -> None:
    """Make the copies that `pretrained.locate_input` will look for."""
    for copy, folder in backend.job.inputs.items():
        source = Checkpoint(folder)
        nested = [name for name in source.config["files"] if "/" in name or name.endswith(".py")]
        with files.atomic(copy) as partial:
            for name in ("config.json", source.weights_file.name, *nested):
                if (folder / name).is_file():
                    files.copy(folder / name, partial / name)
