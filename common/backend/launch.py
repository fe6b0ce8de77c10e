"""Starting a process: joining the others, and choosing its precision, threads and compiler."""

import contextlib
import ctypes
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import DistributedDataParallelKwargs

from common.backend import xla
from common.backend.processes import cores_per_process, job
from common.config import RunConfig
from common.errors import UserError, notice


def connect(mixed_precision: str = "auto", threads: int | None = None, **options: Any) -> Accelerator:
    """Join the launcher's processes, and choose the precision and the thread count."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UserError("DeepSpeed is not supported. To shard a model, launch with accelerate_configs/fsdp.yaml.")
    if os.environ.pop("ACCELERATE_USE_FSDP", "") == "true":  # Accelerate's own would skip CPUs, the EMA and Muon
        job.sharded = True
    # Accelerate connects CPU processes only when it is told that they are CPU processes.
    has_device = torch.cuda.is_available() or torch.xpu.is_available() or xla.installed()
    cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    cpu = cpu or (dist.is_available() and dist.is_torchelastic_launched() and not has_device)
    if not cpu and xla.installed():
        xla.stand_alone()
    device = PartialState(cpu=cpu).device
    precision = _choose_precision(mixed_precision, device)

    accelerator: Accelerator
    if device.type == "xla":
        if precision == "fp16":
            raise UserError("TPUs have no fp16. Use --mixed_precision bf16.")
        accelerator = xla.AutocastAccelerator(mixed_precision="no", **options)
        accelerator.bf16 = precision == "bf16"
    else:
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        kind = Accelerator
        if job.sharded and PartialState().num_processes > 1:
            from common.backend.fsdp import ShardingAccelerator as kind
        accelerator = kind(cpu=cpu, mixed_precision=precision, kwargs_handlers=[ddp], **options)
        if precision == "fp16" and device.type == "cpu":  # left alone, Accelerate would compute in fp32
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
    if device.type == "cpu":
        _keep_freed_memory()
    if (threads := threads or _users_threads()) or device.type == "cpu":
        torch.set_num_threads(threads or cores_per_process())
    job.accelerator, job.precision = accelerator, precision
    return accelerator


def start(cfg: RunConfig) -> Accelerator:
    """Set up a training process, and resolve the settings that depend on the machine in `cfg` itself."""
    accelerator = connect(cfg.mixed_precision, cfg.threads)
    cfg.mixed_precision = job.precision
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
    job.workers, job.new_data = cfg.num_workers, cfg.new_data
    job.folder, job.inputs, job.identities = Path(cfg.output_dir), {}, {}
    torch.manual_seed(cfg.seed)
    return accelerator


def _users_threads() -> int | None:
    """OMP_NUM_THREADS as the user set it. A launcher sets it too, mostly to 1, so look at what that was given."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    asked = ""
    with contextlib.suppress(psutil.Error):
        asked = (psutil.Process(os.getppid()).environ() if launched else os.environ).get("OMP_NUM_THREADS", "")
    outermost = asked.partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


def _choose_precision(asked: Any, device: torch.device) -> Any:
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
