"""A run's series of checkpoints: finding the newest whole one, marking the best, and pruning."""

import re
from pathlib import Path

from common import files
from common.checkpoint.reading import Checkpoint, Damaged
from common.errors import notice


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:07d}"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step_(\d{7,})", path.name) for path in (run / "checkpoints").glob("step_*"))
    return sorted(int(match[1]) for match in names if match)


def latest(run: Path) -> Path | None:
    """A run's newest whole checkpoint, or None if it has never saved."""
    steps = saved_steps(run)
    for step in reversed(steps):
        try:
            Checkpoint(step_folder(run, step)).verify()
            return step_folder(run, step)
        except Damaged as error:
            notice(f"warning: passing over the damaged checkpoint {step_folder(run, step)}: {error}")
    if steps:
        raise Damaged(f"Every checkpoint in {run} is damaged. Restore one from a backup, or use another folder.")
    return None


def mark_best(run: Path, step: int) -> None:
    """Make checkpoints/best a copy of a step's checkpoint, unless it is one already."""
    source, best = step_folder(run, step), run / "checkpoints" / "best"
    if not source.is_dir():
        return
    if (best / "config.json").is_file() and (best / "config.json").read_bytes() == (
        source / "config.json"
    ).read_bytes():
        return
    with files.atomic(best) as partial:
        for file in source.rglob("*"):
            if file.is_file():
                files.link(file, partial / file.relative_to(source))
        files.discard(best)


def prune(run: Path, keep: int, keep_every: int) -> None:
    for step in saved_steps(run)[:-keep] if keep else []:
        if not (keep_every and step % keep_every == 0):
            files.discard(step_folder(run, step))
