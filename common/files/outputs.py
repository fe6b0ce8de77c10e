"""Where a command writes. It replaces only a file that it wrote itself, which it knows by a mark inside it."""

import contextlib
import errno
import fcntl
import fnmatch
import functools
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from common.errors import UserError, brief, notice
from common.files.disk import atomic

MARK = "generative-scripts ("  # how every mark begins
IMAGES = (".png", ".gif", ".webp")  # the kinds of image that commands write
_EXTENSION = re.compile(r"\.([a-z]{2,}\d?|h5|7z)", re.IGNORECASE)  # the ends of cfg1.5 and samples.v2 are none
_INPUTS = (  # the flags that name something to read
    "source", "script", "data", "ref", "metadata", "condition_data", "prompt_file", "init_image", "mask", "beatmap",
    "features", "inception_file", "text_encoder",
)  # fmt: skip


@dataclass(frozen=True)
class Output:
    """The file that `flag` of `command` names."""

    path: Path
    command: str
    flag: str = "--out"

    @property
    def mark(self) -> str:
        """The text by which the command knows its own file. It must lie at the file's start or at its end."""
        return f"{MARK}{self.command} {self.flag})"

    def check(self, inputs: Iterable[Any] = ()) -> None:
        """Refuse a file that is not this command's own, or that one of `inputs` names."""
        if not os.path.lexists(self.path):
            return
        if self.path.is_dir():
            raise UserError(f"{self.flag} {self.path} is a folder. Choose another name.")
        for name in inputs:
            if isinstance(name, str) and name and _reads(os.path.expanduser(name), self.path):
                raise UserError(f"{self.flag} {self.path} would replace an input, of {name}. Choose another name.")
        if not self._is_marked():
            raise UserError(
                f"{self.flag} {self.path} exists, and was not written by {self.flag} of common.{self.command}. "
                "Choose another name, or delete that file."
            )

    def _is_marked(self) -> bool:
        if not self.path.is_file():
            return False
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            start = file.read(1024)  # a GIF's palette comes first
            if self.path.suffix.lower() == ".csv":  # and a table's whole header
                start += file.readline()
            file.seek(max(0, self.path.stat().st_size - len(self.mark)))
            at_start = self.mark.encode() in start and not start.startswith(b"PK")  # a zip's mark is its comment
            return at_start or file.read() == self.mark.encode()
        return False

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a hidden path to write at, which then replaces the file if that is still this command's own."""
        with atomic(self.path) as partial:
            yield partial
            self.check()  # the work may have taken hours

    def save_image(self, image: Image.Image) -> None:
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("Software", self.mark)
        with self.writing() as partial:
            image.save(partial, "PNG", pnginfo=metadata)

    def save_animation(self, frames: Sequence[Image.Image], milliseconds: Sequence[int]) -> None:
        """Save a .gif or a lossless .webp, which loops."""
        mark = self.mark.encode()
        options: dict[str, Any] = {"format": "GIF", "comment": mark}
        if self.path.suffix.lower() == ".webp":  # a chunk of odd length would be padded, and the mark not end the file
            options = {"format": "WEBP", "lossless": True, "xmp": b" " * (len(mark) % 2) + mark}
        with self.writing() as partial:
            frames[0].save(partial, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0, **options)

    def save_arrays(self, **arrays: Any) -> None:
        with self.writing() as partial:
            with open(partial, "wb") as file:
                np.savez(file, **arrays)
            self.mark_zip(partial)

    def mark_zip(self, path: Path) -> None:
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = self.mark.encode()


def _reads(name: str, file: Path) -> bool:
    """Whether a flag's value is that file, a pattern that matches it, or a folder of data that holds it."""
    if os.path.isfile(name):
        return file.exists() and os.path.samefile(name, file)
    if file.suffix.lower() in IMAGES:  # the readers pass over one that has a mark, and any other is spared anyway
        return False
    if os.path.isdir(name):
        return file.resolve().is_relative_to(os.path.realpath(name)) and not os.path.exists(f"{name}/config.json")
    return fnmatch.fnmatchcase(os.path.abspath(file), os.path.abspath(name))


def inputs_of(cfg: Any) -> list[Any]:
    """The values of a command's flags that name something to read."""
    inputs: list[Any] = []
    for flag in _INPUTS:
        value = getattr(cfg, flag, "")
        inputs += value if isinstance(value, tuple) else [value]
    return inputs


def check_new_folder(typed: str, flag: str, otherwise: str = "") -> None:
    """Refuse a folder that holds anything, and a name that was meant for a file. `otherwise` is what else would do."""
    path = Path(typed)
    if path.is_dir():
        if any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise UserError(f"{flag} {typed} already holds files. Empty it, or choose another.")
    elif os.path.lexists(path):
        raise UserError(f"{flag} {typed} is a file. It must {otherwise}name a new folder.")
    elif _EXTENSION.fullmatch(path.suffix) and not typed.endswith("/"):
        raise UserError(f"{flag} {typed} must {otherwise}name a folder. For a folder of that name, end it with a /.")


def lock(folder: Path, flag: str) -> Callable[[], None]:
    """Make a folder, and hold it until the result is called. A POSIX lock dies with its process, workers or not."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"{flag} {folder} cannot be written: {brief(error)}. Choose another folder.") from None
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            os.close(descriptor)
            raise UserError(f"{folder} is in use by another command. Stop it, or choose another {flag}.") from None
        notice(f"warning: {folder} is on a file system without locks. Do not start a second command in it.")
    return functools.partial(os.close, descriptor)
