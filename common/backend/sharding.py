"""FSDP2: each process holds some rows of every weight, as a DTensor. On plain tensors these functions do the usual."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import PartialState
from torch import Tensor, nn

from common.backend import xla

CANNOT = "This script cannot be sharded: {}. Launch it with accelerate_configs/multi_gpu.yaml."


def can_shard(accelerator: object) -> TypeGuard[Any]:
    """Whether it is `fsdp`'s, without loading that."""
    return hasattr(accelerator, "shard")


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor would slow every start


def local(tensors: Iterable[Any]) -> list[Tensor]:
    """This process's rows of each. Under no_grad, writing to them changes the tensor."""
    return [tensor.to_local() if is_sharded(tensor) else tensor for tensor in tensors]


def whole(tensor: Any) -> Tensor:
    """Every process must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@torch.no_grad()
def sharded_like(model: Any, value: Tensor) -> Tensor:
    """A whole `value`, laid out as the tensor `model` is."""
    if not is_sharded(model) or value.shape != model.shape:
        return value
    rows, result = math.ceil(len(value) / dist.get_world_size()), torch.empty_like(model, dtype=value.dtype)
    local([result])[0].copy_(value[dist.get_rank() * rows :][:rows])
    return result


@torch.no_grad()
def total_norm(tensors: list[Tensor]) -> Tensor:
    norm = nn.utils.get_total_norm([tensor for tensor in tensors if not is_sharded(tensor)])
    if not (shards := local(filter(is_sharded, tensors))):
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
    count, own_rows, columns = stack.shape
    each = math.ceil(count / processes)
    if xla.active():
        return xla.share_out(work, stack, each)
    if not is_sharded(model):
        own = _padded(stack[PartialState().process_index * each :][:each], each, own_rows)
        return _concatenated(work(own).contiguous())[:count]
    rows = math.ceil(len(model) / processes)
    pieces = _exchanged(_padded(stack, processes * each, rows))  # from each process, its rows of our matrices
    own = pieces.view(processes, each, rows, columns).transpose(0, 1).flatten(1, 2)[:, : len(model)]
    pieces = _padded(work(own), each, processes * rows).unflatten(1, (processes, rows)).transpose(0, 1)
    return _exchanged(pieces.flatten(0, 1))[:count, :own_rows]


def _padded(stack: Tensor, count: int, rows: int) -> Tensor:
    lacking = (0, 0, 0, rows - stack.shape[1], 0, count - len(stack))
    return F.pad(stack, lacking) if any(lacking) else stack


def _concatenated(own: Tensor) -> Tensor:
    result = own.new_empty(dist.get_world_size(), *own.shape)
    dist.all_gather(list(result), own)
    return result.flatten(0, 1)


def _exchanged(sent: Tensor) -> Tensor:
    """Part i of `sent` goes to process i."""
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent.contiguous())
    return received
