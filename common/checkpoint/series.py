"""A run's series of checkpoints: finding the newest whole one, marking the best, and pruning."""

import contextlib
import fcntl
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from common import backend, files
from common.checkpoint.reading import Checkpoint, Damaged
from common.errors import notice

_READERS = "checkpoints/.readers"


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:07d}"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step_(\d{7,})", path.name) for path in (run / "checkpoints").glob("step_*"))
    return sorted(int(match[1]) for match in names if match)


def latest(run: Path, resuming: bool = False) -> Path | None:
    """A run's newest whole checkpoint, or else its best, or None if it has never saved. A reader's is pinned."""
    damaged: list[Path] = []
    while True:  # listed anew each time, since the run may be saving and pruning
        folders = [*(run / "checkpoints").glob("best"), *(step_folder(run, step) for step in saved_steps(run))]
        if not (untried := [folder for folder in folders if folder not in damaged]):
            break
        try:
            if not resuming:
                pin(untried[-1])
            Checkpoint(untried[-1]).verify(resuming)
            return untried[-1]
        except Damaged as error:
            if os.path.lexists(untried[-1]):
                notice(f"warning: passing over the damaged checkpoint {untried[-1]}: {error}")
                damaged.append(untried[-1])
    if damaged:
        remedy = f", or give another --output_dir and --init_from {run} if its weights are whole" * resuming
        raise Damaged(f"Every checkpoint in {run} is damaged or lacks files. Restore one from a backup{remedy}.")
    return None


def pin(folder: Path) -> None:
    """Keep a checkpoint from being pruned until this command ends, where the file system has locks."""
    _share(folder / "config.json", os.O_RDONLY)


def pin_all(run: Path) -> None:
    """The same for all of a run's checkpoints, with one open file."""
    _share(run / _READERS, os.O_RDONLY | os.O_CREAT)


def _share(file: Path, mode: int) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(file, mode, 0o666)
        backend.at_exit(lambda: os.close(descriptor))
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def _claim(file: Path, held: contextlib.ExitStack) -> bool:
    """Whether nobody has pinned that file. Then nobody can, until `held` closes."""
    try:
        fcntl.flock(held.enter_context(open(file, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)  # noqa: SIM115
    except BlockingIOError:
        return False
    except OSError:  # no such file, or no locks
        pass
    return True


def prune(run: Path, keep: int, kept: Collection[int], only_best: Collection[int] = ()) -> None:
    """Delete all but the `keep` newest and the steps in `kept`. One that is pinned waits for a later save.

    The steps in `only_best` are not counted, and stay only while they are the newest.
    """
    steps = saved_steps(run) if keep else []
    series = [step for step in steps if step not in only_best]
    for step in sorted({*steps[:-1]} - {*series[-keep:], *kept}):
        with contextlib.ExitStack() as held:
            if _claim(run / _READERS, held) and _claim(step_folder(run, step) / "config.json", held):
                files.discard(step_folder(run, step))


def link_folder(source: Path, target: Path) -> None:
    with files.atomic(target, replaces_folder=True) as partial:
        for file in source.rglob("*"):
            if file.is_file():
                files.link(file, partial / file.relative_to(source))


def mark_best(run: Path, best: Mapping[str, Any]) -> None:
    """Make checkpoints/best a copy of the checkpoint at `best["step"]`, unless it holds one that scored better."""
    source, target = step_folder(run, best["step"]), run / "checkpoints" / "best"
    if not source.is_dir():
        return
    with contextlib.suppress(Damaged):  # then there is none to protect
        old = Checkpoint(target)
        known = old.config["state"].get("best") or best
        if known["measure"] != best["measure"]:  # the two cannot be compared, so both stay
            link_folder(target, target.with_name(f"best_step_{old.step:07d}"))
        elif known["value"] < best["value"] or old.config == Checkpoint(source).config:
            return
    link_folder(source, target)
