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
_ECHO = 2  # seconds within which a second Ctrl-C is taken for the launcher's echo of the first


class Stopped(SystemExit):
    """A signal has cut a wait short."""


class Signals:
    """Turns SIGTERM, SIGHUP and Ctrl-C into a stop that all processes make after the same step."""

    def __init__(self) -> None:
        self.heard = 0  # the signal that this process has had
        self.agreed = 0  # the signal that all processes know of
        self.failed_together = False  # `should_stop` has raised on every process
        self.quitting = False  # the user will not wait for a save
        self._heard_at = 0.0
        self._polled_step = 0
        self._interruptible_since: float | None = None

    def catch(self) -> None:
        """Listen for signals until the command ends."""
        if threading.current_thread() is not threading.main_thread():  # one of XLA's replicas
            xla.listeners.append(self._hear)
            backend.at_exit(lambda: xla.listeners.remove(self._hear))
            return
        _set_handler(signal.SIGTERM, self._on_signal)
        _set_handler(signal.SIGINT, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored
            _set_handler(signal.SIGHUP, self._on_signal)
        _set_handler(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # to get it back, since `_on_signal` borrows it
        backend.at_exit(self._stop_alarm)

    def set_interruptible(self, interruptible: bool) -> None:
        """Say whether a signal may abandon the work that follows, because that changes no weight."""
        self._interruptible_since = time.monotonic() if interruptible else None

    def should_stop(self, step: int, read_ahead: Callable[[], None]) -> bool:
        """Say whether any process has had a signal. They ask each other at most once in a step."""
        if self._polled_step != step:
            self._polled_step = step
            self._poll(read_ahead)
        return bool(self.agreed)

    def _poll(self, read_ahead: Callable[[], None]) -> None:
        """Tell all processes of any signal.

        Each first reads its next batch, and if one cannot, all raise here. Otherwise the others would wait for its
        gradients, and a GPU that waits cannot save.
        """
        was_interruptible = self._interruptible_since is not None
        failure = None
        self.set_interruptible(True)
        try:
            if not self.heard:
                read_ahead()
        except (UserError, Stopped) as error:
            failure = error
        self.set_interruptible(False)

        numbers, failures = zip(*backend.gather((self.heard, failure)), strict=True)
        self.agreed = max(numbers)
        if first_failure := next(filter(None, failures), None):
            self.failed_together = True
            raise first_failure
        self.set_interruptible(was_interruptible)

    def _hear(self, number: int) -> None:
        self.heard = number
        self._heard_at = time.monotonic()

    def _on_signal(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and self.heard and time.monotonic() > self._heard_at + _ECHO:
            self.quitting = True
            raise KeyboardInterrupt
        self._hear(number)
        signal.signal(signal.SIGALRM, self._on_alarm)
        signal.setitimer(signal.ITIMER_REAL, _GRACE, 0.25)

    def _on_alarm(self, *_: Any) -> None:
        """Cut interruptible work short once it has had its grace."""
        if self._interruptible_since is not None and time.monotonic() > self._interruptible_since + _GRACE:
            self._interruptible_since = None
            raise Stopped(128 + self.heard)

    def _stop_alarm(self) -> None:
        if self.heard:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _set_handler(number: int, handler: Any) -> None:
    """Handle a signal until the command ends, and then put the previous handler back."""
    previous = signal.signal(number, handler)
    backend.at_exit(functools.partial(signal.signal, number, previous))


class Phase:
    """How far a script has come within a step, and so whether its weights can be saved if the step breaks off.

    A step trains, and then it may report: validate, preview and score. `Run` sees only calls, so it takes the first
    `due` or `save_due` that follows a change of the weights as the end of training.
    """

    def __init__(self, parts: Parts) -> None:
        self._reports_last = True  # until the script is seen to change weights after a `due`
        self._emas = parts.emas
        self._optimizer_steps = 0
        for optimizer in parts.optimizers.values():
            optimizer.register_step_pre_hook(self._count_optimizer_step)
        self._buffers: list[Tensor] = []
        for model in parts.models:
            stored = model.state_dict().keys()
            self._buffers += [buffer for name, buffer in model.named_buffers() if name in stored]
        self.begin()

    def begin(self) -> None:
        """Note that the loop's body is about to run."""
        self._updates_at_start = self._updates
        self._buffers_at_start = [buffer.detach().clone() for buffer in self._buffers]
        self._updates_when_trained: int | None = None
        self._ended = False

    def mark_trained(self) -> None:
        """Note that the script has turned to reporting, if it has changed any weights in this step."""
        if self._updates_when_trained is None and not self.untouched:
            self._updates_when_trained = self._updates

    def end(self) -> None:
        """Note that the loop's body is over."""
        if self._updates_when_trained not in (None, self._updates):
            self._reports_last = False
        self._ended = True

    @property
    def trained(self) -> bool:
        """The weights are those that this step ends with."""
        return self._ended or (self._reports_last and self._updates_when_trained == self._updates)

    @property
    def untouched(self) -> bool:
        """No update has begun, so `rewind` gives the step before."""
        return self._updates_at_start == self._updates

    @torch.no_grad()
    def rewind(self) -> None:
        """Undo what forward passes wrote to buffers, as batch norm does."""
        for buffer, before in zip(self._buffers, self._buffers_at_start, strict=True):
            buffer.copy_(before)

    @property
    def _updates(self) -> int:
        """This many updates of optimizers and EMAs have at least begun."""
        return self._optimizer_steps + sum(ema.updates for ema in self._emas)

    def _count_optimizer_step(self, *_: Any) -> None:
        self._optimizer_steps += 1
