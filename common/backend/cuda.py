"""An optimizer's update as one CUDA graph. For a small model, launching its kernels takes longer than running them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_STEADY = 3  # updates before a recording, by when all state exists and a resume has restored it


class Replayed:
    """Stands in for `update(divisor, finite)`. A graph holds every setting but the rates, so if one changes, or other
    weights have gradients, the update runs as usual until they are steady again."""

    def __init__(self, optimizer: Optimizer, update: Callable[[Tensor, Tensor], None]) -> None:
        self.optimizer, self.update = optimizer, update
        self._settings: Any = None
        self._steady = 0

    def __call__(self, divisor: Tensor, finite: Tensor) -> None:
        groups = self.optimizer.param_groups
        weights = [p for group in groups for p in group["params"] if p.grad is not None]
        settings = [*map(id, weights), *(group | {"params": None, "lr": None} for group in groups)]
        self._steady, self._settings = self._steady + 1 if settings == self._settings else 0, settings
        if self._steady < _STEADY:
            return self.update(divisor, finite)
        inputs = [divisor, *(p.grad for p in weights)]
        if self._steady == _STEADY:
            self._record(weights, inputs, finite)
        torch._foreach_copy_(self._inputs, inputs)
        self._finite.copy_(finite)
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        self._graph.replay()

    def _record(self, weights: list[Tensor], inputs: list[Tensor], finite: Tensor) -> None:
        """A graph reads from fixed addresses, so the optimizer is shown the tensors that each replay will fill."""
        groups = self.optimizer.param_groups
        self._inputs, self._finite = [each.clone() for each in inputs], finite.clone()
        self._rates, rates = [inputs[0].clone() for _ in groups], [group["lr"] for group in groups]
        for weight, gradient in zip(weights, self._inputs[1:], strict=True):
            weight.grad = gradient
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):  # the loader's thread pins memory
            self.update(self._inputs[0], self._finite)
        for group, number in zip(groups, rates, strict=True):
            group["lr"] = number
