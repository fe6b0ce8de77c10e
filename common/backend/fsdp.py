"""The Accelerator of a sharded run."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from common.backend.sharding import CANNOT
from common.errors import UserError, brief


class ShardingAccelerator(Accelerator):
    """`prepare` only notes a model. `Run` shards it, once the script has made its optimizer and EMA from the whole."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.blocks: list[nn.Module] = []  # each is gathered when it runs, and the rest with its model
        self._whole: list[nn.Module] = []

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        if not evaluation_mode and any(p.requires_grad for p in model.parameters()):
            self._whole.append(model)
        return super().prepare_model(model, device_placement, evaluation_mode=True)  # which leaves out DDP

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self._whole:
            raise UserError(CANNOT.format("it trains a model that was not prepared before Run(...)"))
        super().backward(loss, **options)

    def shard(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Shard the prepared models in place, and give the optimizers the new parameters."""
        from torch.distributed.fsdp import fully_shard

        warnings.filterwarnings("ignore", "FSDP2-wrapped module.*returned a view")  # a risk only if changed in place
        mesh = dist.device_mesh.init_device_mesh(self.device.type, (self.num_processes,))
        new: dict[Tensor, Tensor] = {}
        while self._whole:
            model = self._whole.pop()
            old = list(model.parameters())
            blocks = [module for module in model.modules() if module in self.blocks and module is not model]
            try:
                for module in (*reversed(blocks), model):
                    fully_shard(module, mesh=mesh, reshard_after_forward=True)
                new |= dict(zip(old, model.parameters(), strict=True))
            except (ValueError, NotImplementedError, AssertionError) as error:
                raise UserError(CANNOT.format(brief(error).rstrip("."))) from None
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [new.get(p, p) for p in group["params"]]
