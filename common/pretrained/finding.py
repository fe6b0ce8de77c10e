"""Which folder a source stands for, while the run that it names may still be saving and pruning."""

from pathlib import Path

from common import backend, files
from common.checkpoint import Checkpoint, Damaged, is_ours, latest, pin
from common.errors import UserError, notice


def locate(source: str, flag: str) -> Path:
    """The folder that a path or Hub id stands for. A run folder stands for its latest checkpoint."""
    path = files.locate(source, flag)
    if (path / "checkpoints").is_dir() or (path / "log.jsonl").is_file():
        if not (newest := latest(path)):
            raise UserError(f"{flag} {source} is a run that has not saved a checkpoint yet.")
        return newest
    pin(path)
    return path


def locate_together(source: str, flag: str) -> Path:
    """Every process must call it, and all get the same checkpoint."""
    path = files.locate(source, flag)  # each machine downloads its own
    return path / backend.on_main(lambda: locate(str(path), flag).relative_to(path))


def locate_input(source: str, flag: str) -> Path:
    """For a model that training uses. A run keeps a copy of one of ours, and goes on with it if the source moves on."""
    if not (run := backend.job.folder):
        return locate(source, flag)
    copy = run / "inputs" / f"{flag.strip('-')}_{files.digest(source)[:8]}"
    if backend.on_main(lambda: _stands_for(run, copy, source, flag)):
        return copy
    folder = locate_together(source, flag)
    if is_ours(folder):
        backend.job.inputs = {**backend.job.inputs, copy: folder}
    return folder


def _stands_for(run: Path, copy: Path, source: str, flag: str) -> bool:
    """Whether the run has done work with this copy, and `source` has not become another run since."""
    if not copy.is_dir() or not any((run / name).is_dir() for name in ("checkpoints", "pairs")):
        return False
    try:
        own = Checkpoint(copy)
        own.verify()
    except Damaged as error:
        notice(f"warning: {error}")
        return False
    try:
        now = Checkpoint(locate(source, flag)) if Path(source).expanduser().exists() else None
    except UserError:
        now = None
    if now and (not own.config["state"].get("id") or now.config["state"].get("id") != own.config["state"]["id"]):
        return False
    if not now or now.step != own.step:
        notice(f"{flag} {source}: going on with its step {own.step:,}, as this run began. The copy is {copy}.")
    return True
