"""How far a script has come within a step, and so whether its weights can be saved if the step breaks off.

A step trains, and then it may report: validate, preview and score. `Run` sees only calls, so it takes the first `due`
or `saving` that follows a change of the weights as the end of training.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from common.ema import EMA
from common.run.parts import bare


class Phase:
    def __init__(self, parts: Iterable[nn.Module | EMA | Optimizer]) -> None:
        self.reports_last = True  # until the script is seen to change weights after a `due`
        self._updates = 0
        self._emas: list[EMA] = []
        self._buffers: list[Tensor] = []
        for part in parts:
            if isinstance(part, EMA):
                self._emas.append(part)
            elif isinstance(part, Optimizer):
                bare(part).register_step_pre_hook(self._count)
            else:
                self._buffers += part.buffers()
        self.begin()

    def _count(self, *_: Any) -> None:
        self._updates += 1

    def _changes(self) -> int:
        """Updates of optimizers and EMAs that have at least begun."""
        return self._updates + sum(ema.updates for ema in self._emas)

    def _buffer_writes(self) -> int:
        return sum(buffer._version for buffer in self._buffers)

    def begin(self) -> None:
        self._at_start = self._changes(), self._buffer_writes()
        self._when_trained: int | None = None
        self._ended = False

    def mark_trained(self) -> None:
        if self._when_trained is None and self._changes() != self._at_start[0]:
            self._when_trained = self._changes()

    def end(self) -> None:
        """The loop's body is over."""
        self.reports_last &= self._when_trained in (None, self._changes())
        self._ended = True

    @property
    def untouched(self) -> bool:
        """The weights are still those of the step before."""
        return self._at_start == (self._changes(), self._buffer_writes())

    @property
    def trained(self) -> bool:
        """The weights are those that this step ends with."""
        return self._ended or (self.reports_last and self._when_trained == self._changes())
