"""What a step needs from its device, in the same words on CPUs, GPUs and TPUs."""

import contextlib
import functools
import random
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from accelerate import PartialState
from torch import Tensor, nn

from common.backend import xla
from common.backend.processes import job
from common.backend.sharding import can_shard
from common.config import RunConfig

_estimates: ContextVar[list[Tensor] | None] = ContextVar("estimates", default=None)


def tune(blocks: Iterable[nn.Module], cfg: RunConfig, *, whole: nn.Module | None = None) -> None:
    """Apply --compile, --gradient_checkpointing and sharding to each block. Copy the model for the EMA first.

    `whole` is their model, if a step calls it just once. Where that pays, it is compiled in one piece instead.
    """
    if (
        whole
        and uses_cuda_graphs(whole, cfg)
        and cfg.gradient_accumulation_steps == 1
        and not cfg.gradient_checkpointing
    ):
        whole.forward = compiled(whole.forward, graphs=True)
        return
    blocks = list(blocks)
    recompute: Any = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    if xla.active():
        recompute = xla.recompute
    if can_shard(job.accelerator):
        job.accelerator.blocks += blocks
    if cfg.compile:  # a UNet's blocks all differ, and those beyond torch's limit would run eagerly
        torch._dynamo.config.recompile_limit += 4 * len(blocks)
        torch._dynamo.config.accumulated_recompile_limit += 4 * len(blocks)

    def checkpointed(forward: Callable[..., Any], *args: Any) -> Any:
        needed = torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        return recompute(forward, *args) if needed else forward(*args)

    for block in blocks:
        if cfg.compile:  # blocks share one compiled graph, so depth adds no compile time
            block.forward = compiled(block.forward)
        if cfg.gradient_checkpointing:
            block.forward = functools.partial(checkpointed, block.forward)


def has_own_compiler(device: torch.device) -> bool:
    """Whether torch.compile has a backend named for the device, as TorchTPU registers."""
    return device.type in torch.compiler.list_backends(exclude_tags=())


def compiled(function: Callable[..., Any], graphs: bool = False) -> Callable[..., Any]:
    """torch.compile for fixed shapes. With `graphs`, the kernels are replayed as a CUDA graph."""
    if PartialState._shared_state and has_own_compiler(PartialState().device):
        return torch.compile(function, dynamic=False, backend=PartialState().device.type)
    return torch.compile(function, dynamic=False, mode="reduce-overhead" if graphs else None)


def uses_cuda_graphs(model: nn.Module, cfg: RunConfig) -> bool:
    """Whether to replay a model's kernels as CUDA graphs. On a small one, a GPU would wait for each launch."""
    on_one_gpu = cfg.compile and device_of(model).type == "cuda" and PartialState().num_processes == 1
    return bool(on_one_gpu) and sum(p.numel() for p in model.parameters()) < 5e7


def autocast() -> contextlib.AbstractContextManager[Any]:
    """The job's mixed precision, for models that did not go through `accelerator.prepare`."""
    return job.accelerator.autocast() if job.accelerator else contextlib.nullcontext()


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """The job's mixed precision, without gradients."""
    with torch.no_grad(), autocast():
        yield


@contextlib.contextmanager
def in_full_precision() -> Iterator[None]:
    """Turn off a GPU's TF32, which keeps 10 bits of each number. That is enough to train, but it shifts a score."""
    matmul_precision = torch.get_float32_matmul_precision()
    cudnn_tf32 = torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        torch.backends.cudnn.allow_tf32 = cudnn_tf32


def resizing_on_device() -> contextlib.AbstractContextManager[Any]:
    """Put this around code that resizes bicubically or warps, which XLA would otherwise do on the host."""
    return xla.ResizingByProducts() if xla.active() else contextlib.nullcontext()


def flush() -> None:
    """End the graph that a lazy backend has traced so far. Call it once in each step of a sampler."""
    if xla.active():
        xla.sync()


def trace(estimate: Tensor) -> None:
    """Record a sampler's estimate of the clean samples, for --trajectory. Call it once in each step."""
    if (estimates := _estimates.get()) is not None:
        estimates.append(estimate)


@contextlib.contextmanager
def tracing() -> Iterator[list[Tensor]]:
    """Yield the list to which `trace` adds within this block."""
    estimates: list[Tensor] = []
    token = _estimates.set(estimates)
    try:
        yield estimates
    finally:
        _estimates.reset(token)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" and tensor.device.type == "cpu" else tensor.to(device)


def scalar(value: float, device: torch.device) -> Any:
    """A number that changes from step to step. XLA would recompile for some Python floats, so there it is data."""
    return torch.tensor([value, 0.5]).to(device)[0] if device.type == "xla" else value


def reseed(seed: int, device: torch.device) -> None:
    """Seed the global generators, for code that draws from them, such as dropout."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "xla":
        xla.reseed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def peak_memory_mb(device: torch.device) -> float:
    """The peak memory of the GPU or TPU if there is one, or else of the process."""
    if device.type == "xla" and (peak := xla.peak_bytes(device)):
        return peak / 2**20
    if device.type not in ("cpu", "xla"):
        with contextlib.suppress(RuntimeError):  # not every device keeps count
            return torch.accelerator.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def device_name(device: torch.device) -> str:
    """The device's type, and the hardware behind it, as in 'cuda (NVIDIA H100)'."""
    if device.type == "xla":
        return f"xla ({'the host CPU' if xla.hardware() == 'CPU' else xla.hardware()})"
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device.type} ({name(device)})" if name else device.type


def device_of(model: Any) -> torch.device:
    return next(model.parameters()).device if isinstance(model, nn.Module) else PartialState().device
