"""Starting a process: joining the others, and choosing its precision, threads and compiler."""

import contextlib
import ctypes
import os
import shutil
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import DistributedDataParallelKwargs, is_bf16_available
from torch import nn

from common import files
from common.backend import launcher, xla
from common.backend.device import has_own_compiler
from common.backend.processes import RunFolder, cores_per_process, gather, job
from common.backend.sharding import ShardingAccelerator
from common.config import RunConfig
from common.errors import UserError, notice


def start(cfg: RunConfig) -> Accelerator:
    """Set up a training process, and resolve the settings that depend on the machine in `cfg` itself."""
    accelerator = connect(cfg.mixed_precision, cfg.threads)
    cfg.mixed_precision = job.precision
    accumulation = cfg.gradient_accumulation_steps or accelerator.gradient_accumulation_steps
    cfg.gradient_accumulation_steps = accelerator.gradient_accumulation_steps = accumulation
    microbatches = accelerator.num_processes * accumulation
    if cfg.batch_size % microbatches:
        lower = cfg.batch_size // microbatches * microbatches
        sizes = " or ".join(str(size) for size in (lower, lower + microbatches) if size)
        raise UserError(
            f"--batch_size {cfg.batch_size} does not divide among {accelerator.num_processes} process(es) x "
            f"{accumulation} accumulation step(s). Use a multiple of {microbatches}, such as {sizes}."
        )
    cfg.compile = _choose_compile(cfg.compile, accelerator.device)
    share = cfg.batch_size // accelerator.num_processes
    job.more_accumulation = next((n for n in range(2 * accumulation, min(share, 10**5) + 1) if share % n == 0), 0)
    job.workers = cfg.num_workers
    job.run = _find_run(cfg)
    torch.manual_seed(cfg.seed)
    return accelerator


def connect(mixed_precision: str = "auto", threads: int | None = None, **options: Any) -> Accelerator:
    """Join the launcher's processes, and choose the precision and the thread count."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UserError("DeepSpeed is not supported. To shard a model, launch with accelerate_configs/fsdp.yaml.")
    if os.environ.pop("ACCELERATE_USE_FSDP", "") == "true":  # Accelerate's FSDP would skip CPUs, the EMA and Muon
        job.sharded = True
    launch = launcher.asked()
    environments = [dict(os.environ)]
    if launch.device:  # the launcher of a single process overwrites the user's variable
        environments.append(launch.environment)
    use_cpu = any(variables.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") for variables in environments)
    cpu = launch.device == "cpu" or use_cpu
    if xla.installed():
        xla.set_up()
    # Accelerate connects CPU processes only when it is told that they are CPU processes.
    joins_cpus = dist.is_available() and dist.is_torchelastic_launched() and not _has_accelerator()
    _refuse_other_device(cpu)
    cpu = cpu or joins_cpus
    device = PartialState(cpu=cpu).device
    precision = _choose_precision(mixed_precision, device)

    accelerator: Accelerator
    if precision == "fp16" and device.type in ("xla", "tpu"):
        raise UserError("TPUs have no fp16. Use --mixed_precision bf16.")
    if device.type == "xla":
        accelerator = xla.AutocastAccelerator(mixed_precision="no", **options)
        accelerator.bf16 = precision == "bf16"
    else:
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate lacks its successor
        warnings.filterwarnings("ignore", r"(?s)Grad strides.*sizes\(\) = \[\d+, 1,")  # of an axis of length 1
        kind = ShardingAccelerator if job.sharded and PartialState().num_processes > 1 else PatientAccelerator
        accelerator = kind(cpu=cpu, mixed_precision=precision, kwargs_handlers=[ddp], **options)
        if precision == "fp16" and device.type == "cpu":  # left alone, Accelerate would compute in fp32
            accelerator.native_amp = True
            accelerator.scaler = torch.amp.GradScaler("cpu")
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")  # a GPU's TF32, and no bf16
    if device.type == "cpu":
        _keep_freed_memory()
    torch.set_num_threads(threads or _users_threads() or cores_per_process())
    job.accelerator = accelerator
    job.precision = precision
    gather(None)  # once the hosts have joined, each notices when another ends
    return accelerator


class PatientAccelerator(Accelerator):
    """Waits for all processes before it wraps a model in DDP.

    DDP's constructor gives a machine that is still listing or fetching its data 10 minutes. `gather` waits a day.
    """

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        gather(None)
        return super().prepare_model(model, device_placement, evaluation_mode)


def _has_accelerator() -> bool:
    """Whether this machine has a kind of accelerator that several processes can share out."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return xla.installed() or (device is not None and device.type != "mps")


def _refuse_other_device(cpu: bool) -> None:
    """Refuse a launch for GPUs or a TPU that has none. Accelerate would let it crawl on the host."""
    launch = launcher.asked()
    if xla.installed():
        if cpu:
            raise UserError(
                "Accelerate always takes torch-xla where it is installed. For the CPU, set USE_TORCH_XLA=0."
            )
        if xla.hardware() == "CPU" and launch.environment.get("PJRT_DEVICE") != "CPU":
            raise UserError(
                "torch-xla has found no TPU, and would compute on the host. On a TPU machine, install libtpu with: "
                "pip install -r requirements-tpu.txt. Elsewhere, set USE_TORCH_XLA=0, or PJRT_DEVICE=CPU to try XLA."
            )
    elif launch.device == "tpu":
        raise UserError("The launch asks for a TPU, and USE_TORCH_XLA turns torch-xla off. Unset that variable.")
    elif launch.device == "gpu" and not (torch.accelerator.is_available() or cpu):
        cuda = torch.version.cuda
        why = "is built without CUDA"
        if cuda:
            why = f"finds none. It needs a driver for CUDA {cuda}: see nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise UserError(
            f"The launch asks for GPUs, and torch {torch.__version__} {why}. To use CPUs, launch with "
            "accelerate_configs/cpu.yaml or multi_cpu.yaml, or set ACCELERATE_USE_CPU=true."
        )


def _find_run(cfg: RunConfig) -> RunFolder:
    """Find out whether this run is new, resumed or branched. All processes must agree."""
    folder = Path(cfg.output_dir)
    saved = gather(sorted(path.name for path in folder.glob("checkpoints/step_*")))
    if any(names != saved[0] for names in saved):  # they would go on with different settings, and wait for each other
        raise UserError(
            f"The processes see different checkpoints in {folder}: {saved}. "
            "Give --output_dir a folder that all machines share."
        )
    has_saved = gather(any(folder.glob("checkpoints/*/config.json")))[0]
    if has_saved or not cfg.branch_from:
        return RunFolder(folder, folder, has_saved, cfg.new_data)
    source = files.fetch(cfg.branch_from, "--branch_from").absolute()
    past = source.parents[1] if source.parent.name == "checkpoints" else source
    return RunFolder(folder, past, True, cfg.new_data)


def _users_threads() -> int | None:
    """OMP_NUM_THREADS as the user set it. A launcher sets it too, mostly to 1, so look at what that was given."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    asked = ""
    with contextlib.suppress(psutil.Error):
        environment = psutil.Process(os.getppid()).environ() if launched else os.environ
        asked = environment.get("OMP_NUM_THREADS", "")
    outermost = asked.partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


def _choose_precision(asked: Any, device: torch.device) -> Any:
    if asked != "auto":
        return asked
    from_launcher = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if from_launcher in ("fp16", "bf16"):
        return from_launcher
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        has_bf16 = torch.cpu._is_avx512_bf16_supported()
    else:
        has_bf16 = is_bf16_available()
    return "bf16" if has_bf16 else "no"


def _choose_compile(asked: bool | None, device: torch.device) -> bool:
    """Whether to compile. Unless asked, it is on for a device that brings its own compiler, or that Triton serves."""
    if asked is False or (asked is None and device.type in ("cpu", "mps", "xla")):
        return False
    if device.type == "xla":
        notice("XLA compiles the whole step by itself, so --compile has no effect.")
        return False
    if has_own_compiler(device):
        return True
    if lacking := _lacking_to_compile(device):
        notice(f"torch.compile needs {lacking}, which was not found: running eagerly.")
    return not lacking


def _lacking_to_compile(device: torch.device) -> str:
    """Name what torch.compile needs and this machine lacks, or return '' if it has everything."""
    from torch.utils._triton import has_triton

    if device.type in ("cpu", "mps"):
        compilers = [os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")]
    elif has_triton():
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    else:
        return "Triton for this device"
    if not any(map(shutil.which, compilers)):
        return f"the compiler {compilers[0]}"
    return "" if Path(sysconfig.get_path("include"), "Python.h").is_file() else "Python.h, as python3-dev has it"


def _keep_freed_memory() -> None:
    """Stop glibc from handing freed blocks back to the system, since each step would fault them in again."""
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        libc.mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD, at its upper limit
