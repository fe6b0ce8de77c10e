"""Turning SIGTERM, SIGHUP and Ctrl-C into a stop that all processes make after the same step."""

import functools
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from common import backend
from common.backend import xla
from common.errors import UserError

_GRACE = 1.5  # seconds that a wait may go on after a signal. Accelerate's launcher kills a lone process after 5.


class Stopped(SystemExit):
    """A signal has cut a wait short."""


class Signals:
    def __init__(self) -> None:
        self.agreed = 0  # the signal that all processes know of
        self.failed_together = False  # `stopping` has raised on every process
        self.quitting = False  # the user will not wait for a save
        self.heard = 0  # the signal that this process has had
        self._heard_time, self._polled = 0.0, 0
        self._waiting_since: float | None = None

    def catch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._handle(number, self._note)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
                self._handle(signal.SIGHUP, self._note)
            self._handle(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # `_note` borrows it
            backend.at_exit(lambda: self.heard and signal.setitimer(signal.ITIMER_REAL, 0))
        else:
            xla.listeners.append(self._hear)
            backend.at_exit(lambda: xla.listeners.remove(self._hear))

    def _hear(self, number: int) -> None:
        self.heard, self._heard_time = number, time.monotonic()

    @staticmethod
    def _handle(number: int, handler: Any) -> None:
        backend.at_exit(functools.partial(signal.signal, number, signal.signal(number, handler)))

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and self.heard and time.monotonic() > self._heard_time + 2:
            self.quitting = True
            raise KeyboardInterrupt  # a second Ctrl-C; the launcher's echo of the first comes sooner
        self._hear(number)
        signal.signal(signal.SIGALRM, self._end_long_wait)
        signal.setitimer(signal.ITIMER_REAL, _GRACE, 0.25)

    def _end_long_wait(self, *_: Any) -> None:
        if self._waiting_since is not None and time.monotonic() > self._waiting_since + _GRACE:
            self._waiting_since = None
            raise Stopped(128 + self.heard)

    def waiting(self, flag: bool) -> bool:
        """Say whether a signal may abandon the work that follows, as it changes no weight. Returns the last answer."""
        before, self._waiting_since = self._waiting_since is not None, time.monotonic() if flag else None
        return before

    def stopping(self, step: int, read_ahead: Callable[[], None]) -> bool:
        """Whether any process has had a signal. They ask each other at most once in a step.

        Each first reads its next batch, and if one cannot, all raise here. Otherwise the others would wait for its
        gradients, and a GPU that waits cannot save.
        """
        if self._polled != step:
            self._polled, failure, before = step, None, self.waiting(True)
            try:
                if not self.heard:
                    read_ahead()
            except (UserError, Stopped) as error:
                failure = error
            self.waiting(False)
            numbers, failures = zip(*backend.gather((self.heard, failure)), strict=True)
            self.agreed = max(numbers)
            if failure := next(filter(None, failures), None):
                self.failed_together = True
                raise failure
            self.waiting(before)
        return bool(self.agreed)
