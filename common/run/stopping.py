"""Stopping a run without losing it: signals, and whether the weights can be saved when a step breaks off."""

import functools
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common import backend
from common.backend import xla
from common.errors import UserError
from common.run.parts import Parts

_GRACE = 1.5  # seconds that a wait may go on after a signal. Accelerate's launcher kills a lone process after 5.


class Stopped(SystemExit):
    """A signal has cut a wait short."""


class Signals:
    """Turns SIGTERM, SIGHUP and Ctrl-C into a stop that all processes make after the same step."""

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


class Phase:
    """How far a script has come within a step, and so whether its weights can be saved if the step breaks off.

    A step trains, and then it may report: validate, preview and score. `Run` sees only calls, so it takes the first
    `due` or `save_due` that follows a change of the weights as the end of training.
    """

    def __init__(self, parts: Parts) -> None:
        self.reports_last = True  # until the script is seen to change weights after a `due`
        self._updates = 0
        self._emas = parts.emas
        for optimizer in parts.optimizers.values():
            optimizer.register_step_pre_hook(self._count)
        self._buffers: list[Tensor] = []
        for model in parts.models:
            stored = model.state_dict().keys()
            self._buffers += [buffer for name, buffer in model.named_buffers() if name in stored]
        self.begin()

    def _count(self, *_: Any) -> None:
        self._updates += 1

    def _changes(self) -> int:
        """Updates of optimizers and EMAs that have at least begun."""
        return self._updates + sum(ema.updates for ema in self._emas)

    def begin(self) -> None:
        self._at_start, self._buffers_at_start = self._changes(), [buffer.detach().clone() for buffer in self._buffers]
        self._when_trained: int | None = None
        self._ended = False

    def mark_trained(self) -> None:
        if self._when_trained is None and self._changes() != self._at_start:
            self._when_trained = self._changes()

    def end(self) -> None:
        """The loop's body is over."""
        self.reports_last &= self._when_trained in (None, self._changes())
        self._ended = True

    @property
    def untouched(self) -> bool:
        """No update has begun, so `rewind` gives the step before."""
        return self._at_start == self._changes()

    @torch.no_grad()
    def rewind(self) -> None:
        """Undo what forward passes wrote to buffers, as batch norm does."""
        for buffer, before in zip(self._buffers, self._buffers_at_start, strict=True):
            buffer.copy_(before)

    @property
    def trained(self) -> bool:
        """The weights are those that this step ends with."""
        return self._ended or (self.reports_last and self._when_trained == self._changes())
