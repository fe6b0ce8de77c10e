"""Turning SIGTERM and Ctrl-C into a stop that all processes make after the same step."""

import functools
import signal
import threading
import time
from typing import Any

from accelerate import PartialState

from common import backend


class Signals:
    def __init__(self, log_every: int) -> None:
        self.agreed = 0  # the signal that all processes know of
        self._own, self._own_time, self._polled = 0, 0.0, 0
        costly = backend.on_xla() and PartialState().num_processes > 1  # there, agreeing waits for the device
        self._every = (log_every or 50) if costly else 1

    def catch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                previous = signal.signal(number, self._note)
                backend.at_exit(functools.partial(signal.signal, number, previous))

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and self._own and time.monotonic() > self._own_time + 2:
            raise KeyboardInterrupt  # a second Ctrl-C; the launcher's echo of the first comes sooner
        self._own, self._own_time = number, time.monotonic()

    def stopping(self, step: int) -> bool:
        """Whether any process has had a signal. They ask each other at most once in a step."""
        if self._polled != step and step % self._every == 0:
            self._polled, self.agreed = step, max(backend.gather(self._own))
        return bool(self.agreed)
