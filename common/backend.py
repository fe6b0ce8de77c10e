"""Everything that differs between CPUs, GPUs and TPUs, and between one process and many."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import DistributedDataParallelKwargs, convert_outputs_to_fp32, is_torch_xla_available
from torch import Tensor, nn

from common.config import RunConfig
from common.errors import UserError, notice

T = TypeVar("T")
_job = threading.local()  # XLA replicas can be threads of one process


def command(main: Callable[[], None]) -> Callable[[], None]:
    """Decorates a `main`: a user's mistake ends in one message and status 1, and everything opened is closed."""

    @functools.wraps(main)
    def wrapped() -> None:
        _job.cleanup = contextlib.ExitStack()
        try:
            with _job.cleanup:
                main()
        except UserError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            raise SystemExit(1) from None
        finally:
            for worker in multiprocessing.active_children():  # loader workers ignore SIGTERM
                worker.kill()
        if dist.is_available() and dist.is_initialized():
            gather(None)
            dist.destroy_process_group()

    return wrapped


def at_exit(close: Callable[[], Any]) -> None:
    """Run `close` when the command ends, however it ends."""
    if hasattr(_job, "cleanup"):
        _job.cleanup.callback(close)


class _XLAAccelerator(Accelerator):
    """Accelerate's bf16 would store the weights and the EMA in bf16 on a TPU. This one only autocasts."""

    bf16 = False

    def autocast(self, autocast_handler: Any = None) -> Any:
        return torch.autocast("xla", torch.bfloat16, enabled=self.bf16)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        model.to(self.device)
        model.forward = convert_outputs_to_fp32(self.autocast()(model.forward))
        return model


def connect(mixed_precision: str = "auto", threads: int | None = None, **options: Any) -> Accelerator:
    """Join the launcher's processes, and choose the precision and the thread count."""
    if os.environ.get("ACCELERATE_USE_FSDP") == "true" or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UserError("FSDP and DeepSpeed are not supported. Launch with a file from accelerate_configs/.")
    # Accelerate connects CPU processes only when it is told that they are CPU processes.
    has_device = torch.cuda.is_available() or torch.xpu.is_available() or is_torch_xla_available()
    cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    cpu = cpu or (dist.is_available() and dist.is_torchelastic_launched() and not has_device)
    device = PartialState(cpu=cpu).device
    precision = _choose_precision(mixed_precision, device)

    accelerator: Accelerator
    if device.type == "xla":
        if precision == "fp16":
            raise UserError("TPUs have no fp16. Use --mixed_precision bf16.")
        accelerator = _XLAAccelerator(mixed_precision="no", **options)
        accelerator.bf16 = precision == "bf16"
    else:
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        accelerator = Accelerator(cpu=cpu, mixed_precision=precision, kwargs_handlers=[ddp], **options)
        if precision == "fp16" and device.type == "cpu":  # left alone, Accelerate would compute in fp32
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
    if device.type == "cpu":
        _keep_freed_memory()
    if threads or device.type == "cpu":  # the launcher would leave each process one thread
        torch.set_num_threads(threads or cores_per_process())
    _job.accelerator, _job.precision = accelerator, precision
    return accelerator


def start(cfg: RunConfig) -> Accelerator:
    """Set up a training process, and resolve the settings that depend on the machine in `cfg` itself."""
    accelerator = connect(cfg.mixed_precision, cfg.threads)
    cfg.mixed_precision = _job.precision
    accumulation = cfg.gradient_accumulation_steps or accelerator.gradient_accumulation_steps
    cfg.gradient_accumulation_steps = accelerator.gradient_accumulation_steps = accumulation
    parts = accelerator.num_processes * accumulation
    if cfg.batch_size % parts:
        lower = cfg.batch_size // parts * parts
        sizes = " or ".join(str(size) for size in (lower, lower + parts) if size)
        raise UserError(
            f"--batch_size {cfg.batch_size} does not divide among {accelerator.num_processes} process(es) x "
            f"{accumulation} accumulation step(s). Use a multiple of {parts}, such as {sizes}."
        )
    cfg.compile = _choose_compile(cfg.compile, accelerator.device)
    torch.manual_seed(cfg.seed)
    return accelerator


def _choose_precision(asked: str, device: torch.device) -> str:
    if asked != "auto":
        return asked
    if (launcher := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("fp16", "bf16"):
        return launcher
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        fast = torch.cpu._is_avx512_bf16_supported()
    else:
        fast = device.type in ("xla", "xpu")
    return "bf16" if fast else "no"


def _choose_compile(asked: bool | None, device: torch.device) -> bool:
    if not (device.type == "cuda" if asked is None else asked):
        return False
    if device.type == "xla":
        notice("XLA compiles the whole step by itself, so --compile has no effect.")
        return False
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        able = has_triton() and any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))
    else:
        able = bool(shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")))
    if not able:
        notice("No compiler for torch.compile was found: running eagerly.")
    return able


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system when they are freed, and each step would fault them in again."""
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        libc.mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD, at its upper limit


def cores_per_process() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def tune(blocks: Iterable[nn.Module], cfg: RunConfig) -> None:
    """Apply --compile and --gradient_checkpointing to each block in place. Copy the model for the EMA first."""
    recompute: Any = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    if on_xla():
        from torch_xla.utils.checkpoint import checkpoint

        recompute = checkpoint  # it keeps XLA from merging the two passes

    def checkpointed(forward: Callable[..., Any], *args: Any) -> Any:
        needed = torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        return recompute(forward, *args) if needed else forward(*args)

    for block in blocks:
        if cfg.compile:  # blocks share one compiled graph, so depth adds no compile time
            block.forward = torch.compile(block.forward, dynamic=False)
        if cfg.gradient_checkpointing:
            block.forward = functools.partial(checkpointed, block.forward)


def on_xla() -> bool:
    return bool(PartialState._shared_state) and PartialState().distributed_type == DistributedType.XLA


def autocast() -> contextlib.AbstractContextManager[Any]:
    """The job's mixed precision, for models that did not go through `accelerator.prepare`."""
    return _job.accelerator.autocast() if hasattr(_job, "accelerator") else contextlib.nullcontext()


@contextlib.contextmanager
def inference() -> Iterator[None]:
    with torch.no_grad(), autocast():
        yield


def flush() -> None:
    """End the graph that a lazy backend has traced so far. Call it once per turn of a sampler's loop."""
    if on_xla():
        import torch_xla

        torch_xla.sync()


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
        import torch_xla.core.xla_model as xm

        xm.set_rng_state(seed % 2**31)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def gather(value: T) -> list[T]:
    """Every process's host value, in rank order. It is also a barrier."""
    state = PartialState()
    if state.num_processes == 1:
        return [value]
    if on_xla():
        import torch_xla.core.xla_model as xm

        return [pickle.loads(part) for part in xm.rendezvous("gather", pickle.dumps(value))]  # from our own replicas
    if not hasattr(_job, "host_group"):  # over gloo, so that a GPU is never made to wait
        _job.host_group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
    values: list[Any] = [None] * state.num_processes
    dist.all_gather_object(values, value, group=_job.host_group)
    return values


def on_main(work: Callable[[], T]) -> T:
    """Do `work` on the main process. Every process gets its result, or its UserError."""
    result: Any = None
    if PartialState().is_main_process:
        try:
            result = work()
        except UserError as error:
            result = error
    result = gather(result)[0]
    if isinstance(result, UserError):
        raise result
    return result


def broadcast_weights(module: nn.Module) -> None:
    """Give all replicas the first one's weights, where no DDP wrapper has done so."""
    if on_xla() and PartialState().num_processes > 1:
        import torch_xla.core.xla_model as xm

        xm.broadcast_master_param(module)


def average_gradients(gradients: list[Tensor]) -> None:
    """Average over replicas, where no DDP wrapper has done so."""
    if on_xla() and (replicas := PartialState().num_processes) > 1:
        import torch_xla.core.xla_model as xm

        xm.all_reduce("sum", gradients, scale=1 / replicas, pin_layout=False)


def peak_memory_mb(device: torch.device) -> float:
    """Of the GPU or TPU if there is one, else of the process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if device.type == "xla" and is_torch_xla_available(check_is_tpu=True):
        import torch_xla.core.xla_model as xm

        return xm.get_memory_info(device)["peak_bytes_used"] / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
