"""Reads that are retried after a transient fault of a disk or a network, checks on stored JSON, and atomic writes."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tenacity
import typeguard
from safetensors import SafetensorError

from common.errors import UserError, brief, notice

T = TypeVar("T")
ATTEMPTS = 9  # the second follows at once. The waits between the others double from 1/4 s, and come to 32 s
_TRANSIENT = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH)
_CUT_OFF = ("ClientPayloadError", "ServerDisconnectedError", "ClientConnectorError", "IncompleteRead")  # over HTTP


class ReadError(UserError):
    """A read has failed in every attempt."""


def retried(read: Callable[..., T], name: object, *arguments: Any) -> T:
    """`read(*arguments)`, tried again with growing waits. `name` is what it reads."""
    try:  # tenacity takes longer than a small file's read
        return read(*arguments)
    except Exception as error:
        if not (fault := _transient_fault(error)):
            raise
        notice(f"warning: {name} could not be read ({brief(fault)}). Trying again.")

    def give_up(state: Any) -> None:
        failure = f"{name} could not be read ({brief(_transient_fault(state.outcome.exception()))})"
        raise ReadError(f"{failure} in {ATTEMPTS} tries. Check that disk or server, and run the command again.")

    def is_transient(error: BaseException) -> bool:
        return isinstance(error, Exception) and bool(_transient_fault(error))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(ATTEMPTS - 1),
        wait=tenacity.wait_exponential(1 / 4),
        retry_error_callback=give_up,
    )
    return retrying(read, *arguments)


def _transient_fault(error: BaseException | None) -> BaseException | None:
    """The error, or the one behind it, if it says nothing against the file and may not happen again."""
    while error and not isinstance(error, ReadError):
        status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):  # an HTTP server's answer, by aiohttp or by the Hub's client
            return error if status >= 500 or status in (408, 429) else None
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror) or type(error).__name__ in _CUT_OFF:
            return error
        # Libraries written in Rust or C++ give the system's words without its number.
        if isinstance(error, OSError) and any(error.errno == n or os.strerror(n) in str(error) for n in _TRANSIENT):
            return error
        error = error.__cause__ or error.__context__
    return None


def resumed(records: Callable[[], Iterable[T]], name: object) -> Iterator[T]:
    """Yield each of `records()` once. After a transient fault, open them again and skip those already given."""
    source: Iterator[T] | None = None

    def read_one(done: int) -> list[T]:
        nonlocal source
        opened = source or itertools.islice(records(), done, None)
        source = None  # so that a failure on the next line has them opened again
        record = list(itertools.islice(opened, 1))
        source = opened
        return record

    for done in itertools.count():
        record = retried(read_one, name, done)
        if not record:
            return
        yield record[0]


def read_bytes(path: Path) -> bytes:
    return retried(path.read_bytes, path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_bytes(path))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {brief(error)}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return value


def check_keys(stored: Any, kinds: Mapping[str, Any], where: Path) -> None:
    """Refuse JSON that has been edited out of shape."""
    remedy = "If the file was edited, undo that."
    all_items = typeguard.CollectionCheckStrategy.ALL_ITEMS
    for key, kind in kinds.items():
        if key not in stored:
            raise UserError(f"{where} has no '{key}'. {remedy}")
        try:
            typeguard.check_type(stored[key], kind, collection_check_strategy=all_items)
        except typeguard.TypeCheckError as error:
            raise UserError(f"{where}: '{key}' cannot be {stored[key]!r:.80} ({brief(error)}). {remedy}") from None


def check_version(version: Any, known: int, where: Path) -> None:
    if not isinstance(version, int) or not 1 <= version <= known:
        raise UserError(
            f"{where} has format version {version}, and this release reads up to {known}. Upgrade to open it."
        )


# -------------------------------------------------------------------------------------------------------------- writing


@contextlib.contextmanager
def atomic(path: Path, replaces_folder: bool = False) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder at, which takes the name `path` once it is whole.

    It replaces a file. A folder that holds anything by then is an error, unless `replaces_folder`.
    """
    partial = _hidden(path)
    replaced = _hidden(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if partial.is_dir():
            for written in partial.rglob("*"):
                sync(written)
        sync(partial)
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


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n")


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
    """Delete a file or a folder, and ignore any failure."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def _hidden(path: Path) -> Path:
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name[-100:]}")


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
    """Make a hard link, or a copy where the file system has none."""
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
    """Append `line` on a line of its own, even if the one before was cut short."""
    with open(path, "a+b") as file:
        file.seek(max(0, file.tell() - 1))
        start = b"" if file.read() in (b"", b"\n") else b"\n"
        file.write(start + line.encode() + b"\n")
