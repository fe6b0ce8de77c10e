"""How far a script has come within a step, and so whether its weights can be saved if the step breaks off.

A step trains, and then it may report: validate, preview and score. `Run` sees only calls, so it takes the first `due`
or `save_due` that follows a change of the weights as the end of training.
"""

from collections.abc import Iterable
from typing import Any

import torch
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
                stored = part.state_dict().keys()
                self._buffers += [buffer for name, buffer in part.named_buffers() if name in stored]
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
