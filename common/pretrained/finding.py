"""Which folder a source stands for, while the run that it names may still be saving and pruning."""

from pathlib import Path

from common import backend, files
from common.checkpoint import Checkpoint, Damaged, is_ours, latest, pin
from common.errors import UserError, notice


def locate(source: str, flag: str, keep: bool = False) -> Path:
    """The folder of the model that a path or a Hub id stands for. Every process must call it, and all get the same.

    With `keep`, a training run keeps a copy of one of ours, and goes on with that if the source moves on.
    """
    name = f"inputs/{flag.strip('-')}_{files.digest(source)[:8]}"
    copy = backend.job.folder / name if keep and backend.job.folder else None
    folder = (backend.past_run() or Path()) / name
    if not (copy and backend.on_main(lambda: _stands_for(folder, source, flag))):
        path = files.fetch(source, flag)  # each machine downloads its own
        folder = path / backend.on_main(lambda: newest(path, flag).relative_to(path))
    if copy and copy != folder and is_ours(folder):
        backend.job.inputs = {**backend.job.inputs, copy: folder}
    return folder


def newest(folder: Path, flag: str) -> Path:
    """A run's latest checkpoint, and any other folder itself. It is not pruned until this command ends."""
    if not ((folder / "checkpoints").is_dir() or (folder / "log.jsonl").is_file()):
        pin(folder)
        return folder
    if not (found := latest(folder)):
        raise UserError(f"{flag} {folder} is a run that has not saved a checkpoint yet.")
    return found


def _stands_for(copy: Path, source: str, flag: str) -> bool:
    """Whether the run has done work with this copy, and `source` has not become another run since."""
    if not copy.is_dir() or not any((copy.parents[1] / name).is_dir() for name in ("checkpoints", "pairs")):
        return False
    try:
        own = Checkpoint(copy)
        own.verify()
    except Damaged as error:
        notice(f"warning: {error}")
        return False
    try:
        now = Checkpoint(newest(files.fetch(source, flag), flag)) if Path(source).expanduser().exists() else None
    except UserError:
        now = None
    if now and (not own.config["state"].get("id") or now.config["state"].get("id") != own.config["state"]["id"]):
        return False
    if not now or now.step != own.step:
        notice(f"{flag} {source}: going on with its step {own.step:,}, as this run began. The copy is {copy}.")
    return True
