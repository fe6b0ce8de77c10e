"""FSDP2: the Accelerator of a sharded run, and functions that work on sharded and plain tensors alike.

Each process holds some rows of every weight, as a DTensor.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, PartialState
from torch import Tensor, nn

from common.backend import xla
from common.errors import UserError, brief

CANNOT_SHARD = "This script cannot be sharded: {}. Launch it with accelerate_configs/multi_gpu.yaml."


class ShardingAccelerator(Accelerator):
    """`prepare` only records a model. `Run` shards it after the script has made its optimizer and EMA from it."""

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
            raise UserError(CANNOT_SHARD.format("it trains a model that was not prepared before Run(...)"))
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
                raise UserError(CANNOT_SHARD.format(brief(error).rstrip("."))) from None
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["params"] = [new.get(p, p) for p in group["params"]]


def can_shard(accelerator: object) -> TypeGuard[ShardingAccelerator]:
    return isinstance(accelerator, ShardingAccelerator)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor would slow every start


def local(tensors: Iterable[Any]) -> list[Tensor]:
    """This process's rows of each tensor. Under no_grad, writing to them changes the tensor."""
    return [tensor.to_local() if is_sharded(tensor) else tensor for tensor in tensors]


def whole(tensor: Any) -> Tensor:
    """A tensor with all of its rows. Every process must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@torch.no_grad()
def sharded_like(model: Any, value: Tensor) -> Tensor:
    """A whole `value`, laid out as the tensor `model` is."""
    if not is_sharded(model) or value.shape != model.shape:
        return value
    rows = math.ceil(len(value) / dist.get_world_size())
    result = torch.empty_like(model, dtype=value.dtype)
    local([result])[0].copy_(value[dist.get_rank() * rows :][:rows])
    return result


@torch.no_grad()
def total_norm(tensors: list[Tensor]) -> Tensor:
    """The L2 norm of all these tensors together, with the rows that other processes hold."""
    norm = nn.utils.get_total_norm([tensor for tensor in tensors if not is_sharded(tensor)])
    shards = local(filter(is_sharded, tensors))
    if not shards:
        return norm
    square = nn.utils.get_total_norm(shards).square()
    dist.all_reduce(square)
    return (square + norm.square()).sqrt()


def share_out(work: Callable[[Tensor], Tensor], stack: Tensor, model: Tensor) -> Tensor:
    """`work(stack)`, of which each process does a part. `work` treats each matrix by itself, and needs it whole.

    The matrices are laid out as `model` is: the same on every process, or only this one's rows.
    """
    processes = PartialState().num_processes if PartialState._shared_state else 1
    if processes == 1:
        return work(stack)
    count, local_rows, columns = stack.shape
    share = math.ceil(count / processes)  # matrices for each process
    if xla.active():
        return xla.share_out(work, stack, share)
    if not is_sharded(model):
        matrices = _padded(stack[PartialState().process_index * share :][:share], share, local_rows)
        done = work(matrices).contiguous()
        gathered = done.new_empty(processes, *done.shape)
        dist.all_gather(list(gathered), done)
        return gathered.flatten(0, 1)[:count]
    rows = math.ceil(len(model) / processes)
    pieces = _exchanged(_padded(stack, processes * share, rows))  # from each process, its rows of our matrices
    matrices = pieces.view(processes, share, rows, columns).transpose(0, 1).flatten(1, 2)[:, : len(model)]
    pieces = _padded(work(matrices), share, processes * rows).unflatten(1, (processes, rows)).transpose(0, 1)
    return _exchanged(pieces.flatten(0, 1))[:count, :local_rows]


def _padded(stack: Tensor, count: int, rows: int) -> Tensor:
    """The stack, padded with zeros to `count` matrices of `rows` rows."""
    lacking = (0, 0, 0, rows - stack.shape[1], 0, count - len(stack))
    return F.pad(stack, lacking) if any(lacking) else stack


def _exchanged(sent: Tensor) -> Tensor:
    """Part i of `sent` goes to process i."""
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent.contiguous())
    return received
