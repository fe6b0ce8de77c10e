"""The run folder: who may use it, and whether what is in it can be resumed."""

import dataclasses
import errno
import fcntl
import json
import os
from collections.abc import Mapping
from pathlib import Path

from common import backend, checkpoint, files
from common.checkpoint import Checkpoint
from common.config import RunConfig
from common.errors import UserError, brief, notice
from common.interfaces import Space


def claim(folder: Path) -> Checkpoint | None:
    """Lock the folder for this job, and find the checkpoint that all its processes resume from."""
    backend.on_main(lambda: _lock(folder))
    views = backend.gather(checkpoint.saved_steps(folder))
    if any(view != views[0] for view in views):
        raise UserError(
            f"The processes see different checkpoints in {folder}: steps {views}. "
            "Give --output_dir a folder that all machines share."
        )
    newest = backend.on_main(lambda: checkpoint.latest(folder))
    return Checkpoint(folder / "checkpoints" / newest.name) if newest else None


def _lock(folder: Path) -> None:
    """Hold the folder until the command ends. A POSIX lock dies with its process, workers or not."""
    config = folder / "config.json"
    if config.exists() and not (folder / "checkpoints").is_dir() and "num_processes" not in files.read_json(config):
        raise UserError(f"--output_dir {folder} holds a config.json that is not a run's. Choose another folder.")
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


def check_resumable(saved: Checkpoint, cfg: RunConfig, space: Space, identity: Mapping[str, str]) -> list[str]:
    """Refuse a change that would make the weights meaningless, and return the other changes in words."""
    before = json.loads(json.dumps(cfg.FORMER)) | saved.config["settings"]
    now = json.loads(json.dumps(dataclasses.asdict(cfg), default=str))
    changed = {
        name: f"--{name} {before[name]!r} -> {now[name]!r}" for name in now if before.get(name, now[name]) != now[name]
    }
    refused = [changed[name] for name in cfg.FIXED if name in changed]

    old, new = saved.config["space"], json.loads(json.dumps(checkpoint.describe_space(space)))
    if old["codec"] != new["codec"]:
        differences = [
            f"{key} {old['codec'].get(key)} -> {new['codec'].get(key)}"
            for key in sorted(old["codec"].keys() | new["codec"].keys())
            if old["codec"].get(key) != new["codec"].get(key)
        ]
        flags = [flag for flag in ("data", "resolution", "channels", "vae", "kspace", "seq_len") if flag in changed]
        refused.append(f"the data's shape or encoding ({', '.join(differences + [changed[flag] for flag in flags])})")
    if old["classes"] != new["classes"]:
        old_names, new_names = (f"{len(side['classes'])} {side['classes'][:4]}" for side in (old, new))
        refused.append(f"the classes, by --data or --conditional ({old_names} -> {new_names})")
    for flag, fingerprint in identity.items():
        if saved.config.get("identity", {}).get(flag, fingerprint) != fingerprint:
            refused.append(f"what --{flag} holds")
    if refused:
        raise refusal(saved, "; ".join(refused))
    return [text for name, text in changed.items() if name not in ("stop_at", "output_dir")]


def refusal(saved: Checkpoint, change: str) -> UserError:
    return UserError(
        f"Cannot resume {saved.path}, because this has changed: {change}. Nothing was touched. "
        "Undo the change, or start a new run with another --output_dir (and --init_from, to reuse the weights)."
    )


def tidy(folder: Path, step: int) -> None:
    """Clear what a kill left half-written, and set aside the damaged checkpoints after `step`."""
    for leftover in [*folder.glob(".partial-*"), *folder.glob("*/.partial-*")]:
        files.remove(leftover)
    for later in checkpoint.saved_steps(folder):
        if later > step:
            damaged = checkpoint.step_folder(folder, later)
            damaged.rename(damaged.with_name(f"damaged_{damaged.name}_{os.urandom(2).hex()}"))
