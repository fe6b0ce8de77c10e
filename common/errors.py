"""Messages for the user: errors that are theirs to fix, notices and progress bars."""

import contextlib
import functools
import importlib
import os
import re
import sys
from types import ModuleType

from accelerate import PartialState
from tqdm import tqdm


class UserError(Exception):
    """A problem with a flag or a file. Commands print its message without a traceback."""

    def __str__(self) -> str:
        return redact(super().__str__())


def redact(text: str) -> str:
    """Hide the user, the password and the query of any URL in a text."""
    start = r"(\w\w://?)"  # a Path drops one of the slashes
    text = re.sub(start + r"(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/?]*)@", r"\1***@", text)
    return re.sub(start + r"""([^\s?]*)\?\S*?(?=['")\]:,.;]*(?:\s|$))""", r"\1\2?***", text)


def is_main_process() -> bool:
    if PartialState._shared_state:
        return PartialState().is_main_process
    return os.environ.get("RANK", "0") == "0"


def notice(message: str) -> None:
    """Print once per job, on standard error, without breaking a progress bar."""
    if is_main_process():
        with contextlib.suppress(OSError):  # a run must be able to save after its terminal has gone
            tqdm.write(redact(message), file=sys.stderr)


@functools.cache
def notice_once(message: str) -> None:
    """Print a notice only the first time that it is given."""
    notice(message)


def printable(text: str) -> str:
    """Make a user's text safe for a terminal, by spelling out its control characters and line breaks."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def progress(description: str, total: int | None, unit: str = "images", initial: int = 0, delay: float = 0) -> tqdm:
    """Show a bar on the main process, after `delay` seconds. It redraws rarely when standard error is a file."""
    interval = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        desc=description, total=total, initial=initial, unit=f" {unit}", disable=not is_main_process(),
        mininterval=interval, maxinterval=max(interval, 10), dynamic_ncols=True, smoothing=0.05, delay=delay,
    )  # fmt: skip


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {module} ({error}). Run: pip install {package or module}") from None


def brief(error: BaseException | None) -> str:
    """Return the first line of a library's error, to quote inside one of ours."""
    lines = redact(str(error)).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
