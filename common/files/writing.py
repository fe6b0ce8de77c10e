"""Files and folders that appear whole or not at all."""

import contextlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from common.errors import UserError, brief
from common.files.reading import retried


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


def _hidden(path: Path) -> Path:
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name[-100:]}")


@contextlib.contextmanager
def atomic(path: Path, replaces_folder: bool = False) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder at, which takes the name `path` once it is whole.

    It replaces a file. A folder that holds anything by then is an error, unless `replaces_folder`.
    """
    partial, replaced = _hidden(path), _hidden(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for written in [*(partial.rglob("*") if partial.is_dir() else []), partial]:
            sync(written)
        if replaces_folder and path.is_dir():
            os.rename(path, replaced)
        os.replace(partial, path)
        remove(replaced)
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
        remove(folder.rename(_hidden(folder)))


def can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    retried(shutil.copyfile, source, source, target)


def link(source: Path, target: Path) -> None:
    """A hard link, or a copy where the file system has none."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)  # the Hub's cache holds relative symbolic links
    except OSError:
        copy(source, target)


def stage(folder: Path, carried: Mapping[str, Path | bytes]) -> dict[str, Path]:
    """Copy files into `folder` under the given names, since the originals may go while they are still needed."""
    for name, source in carried.items():
        with atomic(folder / name) as partial:
            if isinstance(source, bytes):
                partial.write_bytes(source)
            else:
                copy(source, partial)
    return {name: folder / name for name in carried}


def append_line(path: Path, line: str) -> None:
    """On a line of its own, even if the one before was cut short."""
    with open(path, "a+b") as file:
        file.seek(max(0, file.tell() - 1))
        start = b"" if file.read() in (b"", b"\n") else b"\n"
        file.write(start + line.encode() + b"\n")


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n")
