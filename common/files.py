"""Files that appear whole or not at all, and fingerprints of files."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from common.errors import UserError, brief


def cache_folder(kind: str) -> Path:
    """Where things that can be made again are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "generative-scripts"
    return Path(os.environ.get("GENERATIVE_SCRIPTS_CACHE") or default) / kind


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name.split("/")[0]).exists()


def locate(source: str, flag: str) -> Path:
    """The folder that a path or a Hub id stands for."""
    path = Path(source).expanduser()
    if not source or not path.exists():
        if not is_hub_id(source) or source.startswith("runs/"):
            raise UserError(f"{flag} {source} does not exist. Give a run folder, a checkpoint or a Hub id.")
        path = _download(source, flag)
    if not path.is_dir():
        raise UserError(f"{flag} {source} is a file. Give the folder of a run, a checkpoint or a diffusers model.")
    return path


def _download(repository: str, flag: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            repository,
            allow_patterns=["*.json", "*.safetensors", "*.py"],
            ignore_patterns=["*optimizer.safetensors", "*.fp16.*", "*.non_ema.*"],
            etag_timeout=10,
        )
    except Exception as error:  # the Hub's client raises many unrelated types
        raise UserError(
            f"{flag} {repository} is not a folder here, and could not be fetched from the Hub ({brief(error)}). "
            "Check the name; offline, give a local folder."
        ) from None
    return Path(folder)


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder at, which takes the name `path` once it is whole."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name[-100:]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for written in [*(partial.rglob("*") if partial.is_dir() else []), partial]:
            sync(written)
        os.replace(partial, path)
        sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Could not write {path}: {brief(error)}. Earlier files are intact. "
            "Check the free space and permissions there, and run the command again."
        ) from None
    finally:
        remove(partial)


def discard(folder: Path) -> None:
    """Delete a folder without ever leaving half of it under its name."""
    if folder.exists():
        remove(folder.rename(folder.with_name(f".partial-{uuid.uuid4().hex[:8]}-{folder.name}")))


def link(source: Path, target: Path) -> None:
    """A hard link, or a copy where the file system has none."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def stage(folder: Path, carried: Mapping[str, Path]) -> dict[str, Path]:
    """Copy files into `folder` under the given names, since the originals may go while they are still needed."""
    for name, source in carried.items():
        with atomic(folder / name) as partial:
            shutil.copyfile(source, partial)
    return {name: folder / name for name in carried}


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {brief(error)}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return value


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n")


def check_version(found: Any, known: int, where: Path) -> None:
    if not isinstance(found, int) or not 1 <= found <= known:
        raise UserError(
            f"{where} has format version {found}, and this release reads up to {known}. Upgrade to open it."
        )


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:20]


def digest_contents(paths: Iterable[Path]) -> str:
    """Follows the files' bytes, wherever they are moved."""
    hasher = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest()[:20]


def digest_listing(paths: Iterable[str | Path]) -> str:
    """Follows the files' names, sizes and times of change, without reading them."""
    hasher = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError):  # the reader reports a file that is gone
            info = os.stat(path)
            hasher.update(os.fsencode(os.path.abspath(path)) + f"/{info.st_size}/{info.st_mtime_ns}\n".encode())
    return hasher.hexdigest()[:20]
