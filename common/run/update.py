"""One optimizer update on any backend, which skips non-finite gradients without waiting for the device."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from common import backend
from common.backend.sharding import local, total_norm
from common.optim import MaskedOptimizer


class Updater:
    def __init__(self, optimizer: Optimizer, scaler: Any, max_norm: float) -> None:
        self.optimizer, self.scaler, self.max_norm = optimizer, scaler, max_norm
        self.count, self.lr = 0, 0.0  # of updates since this process started, and the rate of the last
        self._failures: Tensor | None = None  # on the device: [in a row, since they were last read]

    def step(self, lr: float) -> Tensor:
        """Average, unscale and clip the gradients, and apply them. Returns their norm."""
        optimizer = self.optimizer
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        backend.average_gradients(gradients)
        if self.scaler is not None:
            self.scaler.unscale_(optimizer)
            self.scaler.update()
        norm = total_norm(gradients)
        finite = norm.isfinite()
        divisor = (norm / self.max_norm).clamp_min(1) if self.max_norm else torch.ones_like(norm)
        for group in optimizer.param_groups:
            group["lr"] = lr
        if isinstance(optimizer, MaskedOptimizer):
            optimizer.step(divisor=divisor, finite=finite)
        elif finite:  # any other optimizer costs one read from the device per step
            torch._foreach_div_(local(gradients), divisor)
            optimizer.step()
        optimizer.zero_grad()

        in_a_row, total = (torch.zeros(2).to(norm.device) if self._failures is None else self._failures).unbind()
        self._failures = torch.stack([torch.where(finite, 0.0, in_a_row + 1), total + (~finite).float()])
        self.count, self.lr = self.count + 1, lr
        return norm

    def read_failures(self) -> tuple[int, int]:
        """How many of the latest updates in a row were skipped, and how many in all since the last call."""
        if self._failures is None:
            return 0, 0
        in_a_row, total = self._failures.cpu().tolist()
        self._failures = torch.tensor([in_a_row, 0.0]).to(self._failures.device)
        return int(in_a_row), int(total)
