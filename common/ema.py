"""An exponential moving average of a model's weights."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

from common.backend import scalar

M = TypeVar("M", bound=nn.Module)


class EMA(Generic[M]):
    """`model` is a frozen copy that follows the original. Make it once the original is on its device.

    The decay at step t is min(limit, (1 - 1/t)^power). It starts at 0 and its horizon grows in proportion to the
    step, about t / power, so a short run never averages in its initial weights.
    """

    def __init__(self, model: M, decay: float, power: float = 17.0) -> None:
        self.model: M = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay, self.power, self.updates = decay, power, 0
        self._sources, self._averages = list(model.parameters()), list(self.model.parameters())
        stored = model.state_dict().keys()
        self._source, self._buffers = model, [name for name, _ in model.named_buffers() if name in stored]

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Call after update number `step`, counted from 1."""
        self.updates += 1
        weight = scalar(1 - min(self.decay, (1 - 1 / step) ** self.power), self._sources[0].device)
        if isinstance(weight, float):
            torch._foreach_lerp_(list(self._averages), list(self._sources), weight)
        else:
            for average, source in zip(self._averages, self._sources, strict=True):
                average.add_((source - average) * weight)
        for name in self._buffers:
            self.model.get_buffer(name).copy_(self._source.get_buffer(name))
