"""A command's life on one process or many, and what the processes tell each other."""

import contextlib
import datetime
import errno
import functools
import gc
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common import files
from common.backend import launcher, xla
from common.backend.sharding import CANNOT_SHARD
from common.backend.watcher import Watcher
from common.config import Precision
from common.errors import UserError, brief, notice, redact

T = TypeVar("T")
_PATIENCE = datetime.timedelta(days=1)  # with a process that is slow, or works alone. `Watcher` notices a failure
_LOST_PEER = "Another process has ended, so this one does too. Its log has the cause."
_LAG = 5.0  # seconds for which a network file system may hide a new file from another machine


class RunFolder(NamedTuple):
    """Where a training process works. A loader that is given only a name looks here for the run's copy of a model."""

    path: Path | None = None  # --output_dir
    past: Path | None = None  # the run that it goes on from: its own folder, or at first that of --branch_from
    is_resuming: bool = False
    new_data: bool = False


class Job(threading.local):
    """The state of this process, or of this thread where XLA's replicas are threads. Only this package changes it."""

    accelerator: Accelerator | None = None
    host_group: Any = None
    precision: Precision = "no"
    sharded = False
    workers: int | None = None
    more_accumulation = 0  # the fewest accumulation steps that would at least halve a microbatch, or else 0
    run = RunFolder()
    cleanup: contextlib.ExitStack | None = None


job = Job()


def command(main: Callable[[], None]) -> Callable[[], None]:
    """Decorates a `main`: a user's mistake ends in one message and status 1, and everything opened is closed."""
    if xla.installed():
        launcher.prefer_named_script()
        xla.relay_signals()

    @functools.wraps(main)
    def wrapped() -> None:
        watcher = Watcher()
        try:
            with scope():
                main()
        except KeyboardInterrupt:
            notice("Interrupted. To go on, run the same command again.")
            raise SystemExit(130) from None
        except Exception as error:
            message = _explain(error)
            trace = traceback.format_exc()
            if message != _LOST_PEER:  # that only follows from another process's failure
                watcher.report(message or f"{type(error).__name__}: {brief(error)}")
            watcher.linger()
            if xla.active() and PartialState().num_processes > 1:  # their launcher shows no error until all have ended
                xla.end_the_others()
            elif not message and redact(trace) == trace:
                raise
            print(f"error: {message}" if message else redact(trace), file=sys.stderr, flush=True)
            raise SystemExit(1) from None
        finally:
            for worker in set(multiprocessing.active_children()) - {watcher}:  # loader workers ignore SIGTERM
                worker.kill()
        if dist.is_available() and dist.is_initialized():
            gather(None)
            if not xla.active():  # gloo's threads must let go of our last tensors before Python ends, or they abort it
                dist.barrier(job.host_group)
            dist.destroy_process_group()
            job.host_group = None
            gc.collect()  # a group's threads end only with its last reference

    return wrapped


def _explain(error: Exception) -> str:
    """Advice for an error that is no fault of the code's, or '' for any other."""
    if isinstance(error, UserError):
        return str(error)
    phrases = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED")
    says_out_of_memory = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or says_out_of_memory:
        if not job.more_accumulation:
            return f"Out of memory ({brief(error)}). Lower --batch_size, or add --gradient_checkpointing in training."
        return (
            f"Out of memory ({brief(error)}). Try --gradient_accumulation_steps {job.more_accumulation}, which keeps "
            "the same batch, or add --gradient_checkpointing."
        )
    if isinstance(error, RuntimeError) and "mixed torch.Tensor and DTensor" in str(error):
        return CANNOT_SHARD.format("it uses a model's weights outside that model's forward")
    if isinstance(error, RuntimeError) and "gloo" in str(error) and "by peer" in str(error):
        return _LOST_PEER
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return f"{error}. Check that disk and its free space, and run the command again."
    return ""


@contextlib.contextmanager
def scope(nested: bool = False) -> Iterator[None]:
    """Run the callbacks of `at_exit` when this block ends. Inside another scope, leave them to it unless `nested`."""
    outer = job.cleanup
    if outer and not nested:
        yield
        return
    try:
        with contextlib.ExitStack() as job.cleanup:
            yield
    finally:
        job.cleanup = outer


def at_exit(close: Callable[[], Any]) -> None:
    """Run `close` when the command ends, however it ends."""
    if job.cleanup:
        job.cleanup.callback(close)


def is_resuming() -> bool:
    """Whether this command trains on from a checkpoint."""
    return job.run.is_resuming


def kept_copy(flag: str, source: str, name: str) -> str:
    """`source`, or if that path is gone, the copy that the run has made of it in its folder `name`."""
    run = job.run.past
    if not run or Path(source).expanduser().exists():
        return source
    copy = run / name
    if not copy.is_dir() or files.read_json(run / "config.json").get(flag) != source:
        return source
    notice(f"--{flag} {source} is no folder here, so the run goes on with its copy, {copy}.")
    return str(copy.absolute())


# ------------------------------------------------------------------------------------------------ between the processes


def gather(value: T) -> list[T]:
    """Every process's host value, in rank order. It is also a barrier."""
    state = PartialState()
    if state.num_processes == 1:
        return [value]
    if job.host_group is None:
        job.host_group = _join_hosts()
    if xla.active():
        return job.host_group.gather(value)
    values: list[Any] = [None] * state.num_processes
    dist.all_gather_object(values, value, group=job.host_group)
    return values


def _join_hosts() -> Any:
    """Connect the processes over gloo, so that their messages never make a device wait."""
    try:
        if xla.active():
            return xla.HostGroup(_PATIENCE)
        return dist.new_group(backend="gloo", timeout=_PATIENCE)
    except RuntimeError as error:
        raise UserError(
            f"The processes cannot reach each other over gloo ({brief(error)}). Each machine's host name must resolve "
            "to an address that the others can reach. Or set GLOO_SOCKET_IFNAME to their interface, as in eth0."
        ) from None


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


def require_shared(folder: Path, name: str) -> None:
    """Refuse a folder, which the main process can write to, unless all see the same one. `name` is what sets it."""
    if PartialState().num_processes == 1:
        return
    token = folder / on_main(lambda: f".partial-shared-{os.urandom(4).hex()}")
    on_main(lambda: files.write_json(token, {}))
    deadline = time.monotonic() + _LAG
    while True:
        seen = token.exists() or token in folder.glob(".partial-*")
        if seen or time.monotonic() >= deadline:
            break
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(gather(seen)) if not sees]
    on_main(lambda: files.remove(token))
    if blind:
        raise UserError(
            f"Process {blind[0]} does not see what process 0 writes in {folder}. Give {name} a shared folder."
        )


def broadcast_weights(module: nn.Module) -> None:
    """Give all replicas the first one's weights, where no DDP wrapper has done so."""
    if xla.active() and PartialState().num_processes > 1:
        xla.broadcast(module)


def between_updates(ddp: DistributedDataParallel) -> None:
    """Do the chores that DDP would do within the next forward pass, and could not within a JVP.

    All replicas get the first one's stored buffers, such as batch norm's. Once, the gradients' buckets are rearranged.
    """
    stored = ddp.state_dict().keys()
    for name, buffer in ddp.named_buffers():
        if name in stored:
            dist.broadcast(buffer, 0)
    ddp.reducer._rebuild_buckets()


def average_gradients(gradients: list[Tensor]) -> None:
    """Average over replicas, where no DDP wrapper has done so."""
    if xla.active() and PartialState().num_processes > 1:
        xla.average(gradients)


def add_up(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Sum each tensor over the processes, on the device and in place. Every process must call it."""
    tensors = list(tensors)
    if PartialState().num_processes > 1:
        all_reduce = xla.add_up if xla.active() else dist.all_reduce
        for tensor in tensors:
            all_reduce(tensor)
    return tensors


def shares(count: int, batch_size: int, begin: int = 0) -> Iterator[range]:
    """This process's indices in each round through range(begin, count). They may be empty in the last round."""
    state = PartialState()
    for start in range(begin, count, batch_size * state.num_processes):
        first = start + state.process_index * batch_size
        yield range(min(first, count), min(first + batch_size, count))


# --------------------------------------------------------------------------------------------------------- this machine


def replicas_here() -> int:
    """How many replicas share this machine. XLA's launcher has its own variable, and can put several in a process."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("PJRT_LOCAL_PROCESS_COUNT") or 1)
    return processes * (xla.replicas_in_process() if xla.active() else 1)


def cores_per_process() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return max(1, cores // replicas_here())


def loader_workers() -> int:
    """--num_workers, or else as many as the cores allow. A CPU needs most of its cores to compute."""
    if job.workers is not None:
        return job.workers
    return min(8, cores_per_process() // (4 if PartialState().device.type == "cpu" else 1))
