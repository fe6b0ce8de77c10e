"""Writing a checkpoint, and keeping a run's series of them: the newest whole one, the best, and pruning."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from common import backend, files, privacy
from common.backend.sharding import whole
from common.checkpoint.reading import Checkpoint, Damaged
from common.config import publishable
from common.config.stored import FORMAT_VERSION
from common.errors import UserError, notice

_READERS = "checkpoints/.readers"  # a lock on this file pins all of a run's checkpoints


@dataclass
class Snapshot:
    """All that a checkpoint will hold. It keeps copies on the host, so training may go on while it is written."""

    config: dict[str, Any]
    tensors: Mapping[str, Mapping[str, Tensor]]  # each entry becomes <name>.safetensors
    extras: Mapping[str, Path | bytes]  # the other files: each is linked to, or written from its bytes

    def __post_init__(self) -> None:
        self.config = json.loads(json.dumps(privacy.public_config(self.config), default=str))
        self.tensors = {
            name: {key: whole(value.detach()).to("cpu", copy=True).contiguous() for key, value in values.items()}
            for name, values in self.tensors.items()
        }

    def write(self, folder: Path, replaces_folder: bool = True) -> None:
        """Write the checkpoint to `folder`, which appears whole or not at all."""
        with files.atomic(folder, replaces_folder) as partial:
            partial.mkdir()
            self._write_tensors(partial, folder)
            for name, content in self.extras.items():
                if isinstance(content, bytes):
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    (partial / name).write_bytes(content)
                else:
                    files.link(content, partial / name)
            written = [path for path in sorted(partial.rglob("*")) if path.is_file()]
            sizes = {path.relative_to(partial).as_posix(): path.stat().st_size for path in written}
            checksums = {f"{name}.safetensors": files.checksum(values) for name, values in self.tensors.items()}
            config = {"format_version": FORMAT_VERSION, **self.config, "files": sizes, "checksums": checksums}
            (partial / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _write_tensors(self, partial: Path, folder: Path) -> None:
        """Write each part's file in `partial`. Parts that are one and the same mapping share a file."""
        written: dict[int, Path] = {}
        for name, values in self.tensors.items():
            file = partial / f"{name}.safetensors"
            if id(values) in written:
                files.link(written[id(values)], file)
                continue
            for key, value in values.items():
                if value.is_floating_point() and not _is_finite(value):
                    raise UserError(
                        f"'{key}' in {name} is not finite, so {folder} was not written. "
                        "Earlier checkpoints are intact: resume with a lower --lr."
                    )
            save_file(dict(values), file, metadata={"format": "pt"})
            file.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
            written[id(values)] = file

    def write_detached(self, folder: Path) -> None:
        """Write in a process of its own, which goes on if a launcher loses patience and kills this one."""
        try:
            child = os.fork()
        except OSError:  # too little memory
            return self.write(folder)
        if child == 0:
            try:
                os.setsid()
                torch.set_num_threads(1)  # a fork has lost the others
                self.write(folder)
                os._exit(0)
            finally:
                os._exit(1)
        _, status = os.waitpid(child, 0)
        if status != 0:
            self.write(folder)  # to learn why it failed


def write(
    folder: Path,
    config: dict[str, Any],
    tensors: Mapping[str, Mapping[str, Tensor]],
    extras: Mapping[str, Path | bytes],
) -> None:
    """Write a checkpoint that no run made, such as a converted one. Its tensors stand still, and are not copied."""
    carried = {name: publishable(file) if isinstance(file, Path) else file for name, file in extras.items()}
    snapshot = Snapshot(config, {}, carried)
    packed = {id(part): {key: value.contiguous() for key, value in part.items()} for part in tensors.values()}
    snapshot.tensors = {name: packed[id(part)] for name, part in tensors.items()}
    snapshot.write(folder, replaces_folder=False)


def _is_finite(value: Tensor) -> bool:
    """Check with NumPy. In the writing thread, torch would start a second OpenMP team, which slows later CPU steps."""
    if value.dtype == torch.bfloat16:  # which NumPy lacks
        value = value.float()
    return bool(np.isfinite(value.numpy()).all())


# ------------------------------------------------------------------------------------------------------- a run's series


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:07d}"


def saved_steps(run: Path) -> list[int]:
    matches = (re.fullmatch(r"step_(\d{7,})", path.name) for path in (run / "checkpoints").glob("step_*"))
    return sorted(int(match[1]) for match in matches if match)


def latest(run: Path, resuming: bool = False) -> Path | None:
    """Find a run's newest whole checkpoint, or else its best, or None if it has never saved.

    Unless the run itself is `resuming`, the checkpoint is pinned.
    """
    damaged: list[Path] = []
    while True:  # the folders are listed anew each time, since the run may be saving and pruning
        folders = [*(run / "checkpoints").glob("best"), *(step_folder(run, step) for step in saved_steps(run))]
        untried = [folder for folder in folders if folder not in damaged]
        if not untried:
            break
        newest = untried[-1]
        try:
            if not resuming:
                pin(newest)
            Checkpoint(newest).verify(resuming)
            return newest
        except Damaged as error:
            if os.path.lexists(newest):  # otherwise it has just been pruned
                notice(f"warning: passing over the damaged checkpoint {newest}: {error}")
                damaged.append(newest)
    if not damaged:
        return None
    remedy = "Restore one from a backup"
    if resuming:
        remedy += f", or give another --output_dir and --init_from {run} if its weights are whole"
    raise Damaged(f"Every checkpoint in {run} is damaged or lacks files. {remedy}.")


def mark_best(run: Path, best: Mapping[str, Any] | None) -> None:
    """Make checkpoints/best a copy of the checkpoint at `best["step"]`, unless it holds one that scored better."""
    if not best or not step_folder(run, best["step"]).is_dir():
        return
    source = step_folder(run, best["step"])
    target = run / "checkpoints" / "best"
    with contextlib.suppress(Damaged):  # then there is none to protect
        old = Checkpoint(target)
        old_best = old.config["state"].get("best") or best
        if old_best["measure"] != best["measure"]:  # the two cannot be compared, so both stay
            link_folder(target, target.with_name(f"best_step_{old.step:07d}"))
        elif old_best["value"] < best["value"] or old.config == Checkpoint(source).config:
            return
    link_folder(source, target)


def link_folder(source: Path, target: Path) -> None:
    """Replace `target` by a folder of hard links to the files in `source`."""
    with files.atomic(target, replaces_folder=True) as partial:
        for file in source.rglob("*"):
            if file.is_file():
                files.link(file, partial / file.relative_to(source))


def prune(run: Path, keep: int, kept: Collection[int], only_best: Collection[int]) -> None:
    """Delete all but the `keep` newest and the steps in `kept`. One that is pinned waits for a later save.

    The steps in `only_best` are not counted, and stay only while they are the newest.
    """
    if not keep:  # --keep 0 keeps all
        return
    steps = saved_steps(run)
    series = [step for step in steps if step not in only_best]
    for step in sorted({*steps[:-1]} - {*series[-keep:], *kept}):
        folder = step_folder(run, step)
        with contextlib.ExitStack() as held:
            if _lock_exclusive(run / _READERS, held) and _lock_exclusive(folder / "config.json", held):
                files.discard(folder)


def pin(folder: Path) -> None:
    """Keep a checkpoint from being pruned until this command ends, where the file system has locks."""
    _lock_shared(folder / "config.json", os.O_RDONLY)


def pin_all(run: Path) -> None:
    """Pin all of a run's checkpoints, with one open file."""
    _lock_shared(run / _READERS, os.O_RDONLY | os.O_CREAT)


def _lock_shared(file: Path, mode: int) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(file, mode, 0o666)
        backend.at_exit(lambda: os.close(descriptor))
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def _lock_exclusive(file: Path, held: contextlib.ExitStack) -> bool:
    """Return False if that file is pinned. Otherwise, keep anyone from pinning it until `held` closes."""
    try:
        fcntl.flock(held.enter_context(open(file, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)  # noqa: SIM115
    except BlockingIOError:
        return False
    except OSError:  # no such file, or no locks
        pass
    return True
