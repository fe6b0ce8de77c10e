"""An exponential moving average of a model's weights."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from common.backend import scalar
from common.backend.sharding import is_sharded, local, sharded_like, whole

M = TypeVar("M", bound=nn.Module)


class EMA(Generic[M]):
    """`model` is a frozen copy that follows the original. Make it once the original is on its device.

    The decay at step t is min(limit, (1 - 1/t)^power). It starts at 0 and its horizon grows in proportion to the
    step, about t / power, so a short run never averages in its initial weights.

    If the original is sharded, so is the average, except from `gather` to the next `scatter`. `Run` calls those.
    """

    def __init__(self, model: M, decay: float, power: float = 17.0) -> None:
        frozen = getattr(model, "frozen", ())  # by `add_lora`: these are shared, and not averaged
        shared = {id(p): p for name, p in model.named_parameters() if name in frozen}
        self.model: M = copy.deepcopy(model, dict(shared)).eval().requires_grad_(False)
        self.decay, self.power, self.updates = decay, power, 0
        self._sources: list[Tensor] = [p for p in model.parameters() if id(p) not in shared]
        self._averages: list[Tensor] = [p for p in self.model.parameters() if id(p) not in shared]
        self._sharded = self._scattered = False
        stored = model.state_dict().keys()
        self._source, self._buffers = model, [name for name, _ in model.named_buffers() if name in stored]

    def decay_at(self, step: int) -> float:
        return min(self.decay, (1 - 1 / step) ** self.power)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Call after update number `step`, counted from 1."""
        self.updates += 1
        self.scatter()
        averages, sources = local(self._averages), local(self._sources)
        weight = scalar(1 - self.decay_at(step), self._sources[0].device)
        if isinstance(weight, float):
            torch._foreach_lerp_(averages, sources, weight)
        else:
            for average, source in zip(averages, sources, strict=True):
                average.add_((source - average) * weight)
        for name in self._buffers:
            self.model.get_buffer(name).copy_(self._source.get_buffer(name))

    def follow_shards(self) -> None:
        """Take up the original's new parameters, once it may have been sharded."""
        self._sources = list(self._source.parameters())
        self._sharded = any(map(is_sharded, self._sources))
        for module in self.model.modules() if self._sharded else ():  # for a loss that calls the average
            module.register_forward_pre_hook(lambda *_: self.gather())

    def scatter(self) -> None:
        if self._sharded and not self._scattered:
            self._scattered, weights = True, list(self.model.parameters())
            self._averages = [sharded_like(source, p.data) for source, p in zip(self._sources, weights, strict=True)]
            for p in weights:
                p.data = p.new_empty(0)

    def gather(self) -> None:
        if self._scattered:
            self._scattered = False
            for p, average in zip(self.model.parameters(), self._averages, strict=True):
                p.data = whole(average)
