"""All that is particular to torch-xla. Its launcher runs each replica's `main` in a thread of a process of its own."""

import datetime
import functools
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import convert_outputs_to_fp32, is_torch_xla_available
from torch import Tensor, nn

_PATIENCE = 10.0  # seconds for which a failed replica lets the others end by themselves
_ONE_CHIP = {"TPU_VISIBLE_CHIPS": "0", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
listeners: list[Callable[[int], None]] = []  # this process's replicas hear of a signal through these
_relayed: dict[int, Any] = {}  # the handler that `relay_signals` has set for each signal


def _xm() -> Any:
    import torch_xla.core.xla_model

    return torch_xla.core.xla_model


# ------------------------------------------------------------------------------------------------------- one device


class AutocastAccelerator(Accelerator):
    """Accelerate's bf16 would store the weights and the EMA in bf16 on a TPU. This one only autocasts."""

    bf16 = False

    def autocast(self, autocast_handler: Any = None) -> Any:
        return torch.autocast("xla", torch.bfloat16, enabled=self.bf16)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        model.to(self.device)
        model.forward = convert_outputs_to_fp32(self.autocast()(model.forward))
        return model


def hardware() -> str:
    import torch_xla.runtime

    return str(torch_xla.runtime.device_type())


def set_up() -> None:
    """Configure torch-xla. Call it before a replica makes its first tensor."""
    import torch_xla.backends

    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):  # by which the launcher's bf16 would round the weights too
        os.environ.pop(name, None)
    if torch_xla.backends.get_mat_mul_precision() != "highest":  # or a TPU multiplies float32 as bf16
        torch_xla.backends.logger.disabled = True  # it warns against setting this twice, even the first time
        torch_xla.backends.set_mat_mul_precision("highest")
    if _relayed and threading.current_thread() is not threading.main_thread():
        # libtpu has started by now, and may have taken SIGTERM. Only the main thread can take it back
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
    _stand_alone()


def _stand_alone() -> None:
    """Without a launcher, take one device. Accelerate would count every chip as a replica, and wait for them."""
    launched = threading.current_thread() is not threading.main_thread() or dist.is_torchelastic_launched()
    if launched or PartialState._shared_state:
        return
    for name, value in _ONE_CHIP.items():
        os.environ.setdefault(name, value)
    state = PartialState()
    if state.distributed_type == DistributedType.XLA:  # a chip can have two devices
        _xm().set_replication(state.device, [])
        state.num_processes = 1


class ResizingByProducts(torch.overrides.TorchFunctionMode):
    """A bicubic filter is linear along each side, so it is two matrix products. A warp is torch's own gathers."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is F.grid_sample:
            mode = ("bilinear", "nearest", "bicubic").index(options["mode"])
            padding = ("zeros", "border", "reflection").index(options["padding_mode"])
            return torch._decomp.decompositions.grid_sampler_2d(*args, mode, padding, bool(options["align_corners"]))
        if function is not F.interpolate or options["mode"] != "bicubic" or not options["size"]:
            return function(*args, **options)
        x = args[0]
        sizes = np.broadcast_to(options["size"], 2).tolist()
        with torch.autocast("xla", enabled=False):
            for size in sizes:  # the rows, and then the columns
                identity = torch.eye(x.shape[2])[None, None]
                matrix = F.interpolate(identity, **options | {"size": (size, x.shape[2])})[0, 0]
                x = (matrix.to(x.device) @ x.float()).mT
        return x.to(args[0].dtype)


def sync(wait: bool = False) -> None:
    import torch_xla

    torch_xla.sync(wait=wait)


def recompute(function: Callable[..., Any], *args: Any) -> Any:
    """Gradient checkpointing that keeps XLA from merging the two passes."""
    from torch_xla.utils.checkpoint import checkpoint

    return checkpoint(function, *args)


def reseed(seed: int) -> None:
    _xm().set_rng_state(seed % 2**31)


def peak_bytes(device: torch.device) -> int | None:
    return _xm().get_memory_info(device)["peak_bytes_used"] if is_torch_xla_available(check_is_tpu=True) else None


# --------------------------------------------------------------------------------------------------------- replicas


def replicas_in_process() -> int:
    import torch_xla.runtime

    return min(PartialState().num_processes, torch_xla.runtime.addressable_device_count())


def broadcast(module: nn.Module) -> None:
    _xm().broadcast_master_param(module)


def average(tensors: list[Tensor]) -> None:
    _xm().all_reduce("sum", tensors, scale=1 / PartialState().num_processes, pin_layout=False)


def add_up(tensor: Tensor) -> None:
    _xm().all_reduce("sum", [tensor], pin_layout=False)


def share_out(work: Callable[[Tensor], Tensor], stack: Tensor, share: int) -> Tensor:
    """Each replica works on `share` matrices. Their indices are data and not a slice, so that all run one graph."""
    indices = (torch.arange(share) + PartialState().process_index * share).clamp_max(len(stack) - 1)
    return _xm().all_gather(work(stack.index_select(0, indices.to(stack.device))), pin_layout=False)[: len(stack)]


class HostGroup:
    """The replicas, joined by gloo. XLA's own rendezvous waits for the device, and compiles for each message size."""

    def __init__(self, patience: datetime.timedelta) -> None:
        rank = PartialState().process_index
        self.size = PartialState().num_processes
        hosts = [name.decode() for name in _xm().rendezvous("hosts", socket.gethostname().encode())]
        host = "127.0.0.1" if len(set(hosts)) == 1 else hosts[0]
        server = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False) if rank == 0 else None
        port = int(_xm().rendezvous("port", b"%d" % (server.port if server else 0))[0])
        self.group: Any = dist.ProcessGroupGloo(server or dist.TCPStore(host, port), rank, self.size, patience)

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self.group.allgather([parts], [tensor]).wait()
        return parts

    def gather(self, value: Any) -> list[Any]:
        message = pickle.dumps(value)
        longest = max(map(int, self._gather(torch.tensor([len(message)]))))
        parts = self._gather(torch.frombuffer(bytearray(message.ljust(longest)), dtype=torch.uint8))
        return [pickle.loads(part.numpy().data) for part in parts]  # from our own replicas


def relay_signals() -> None:
    """Hand signals from the launcher to its processes, and from each to its `listeners`.

    Only a main thread can catch them. The launcher and its processes import the script in theirs, so call it then.
    With nobody to hand it to, a signal does what it usually does.
    """
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if (usual := signal.getsignal(number)) in (signal.SIG_DFL, signal.default_int_handler):
                _relayed[number] = functools.partial(_relay, usual)
        signal.signal(signal.SIGUSR2, _install)
        _install()


def _install(*_: Any) -> None:
    for number, handler in _relayed.items():
        signal.signal(number, handler)


def _relay(usual: Any, number: int, _: Any) -> None:
    launched = [child.pid for child in multiprocessing.active_children() if child.pid and not child.daemon]
    for pid in launched:
        os.kill(pid, number)
    for listener in listeners:
        listener(number)
    if not (launched or listeners):
        signal.signal(number, usual)
        signal.raise_signal(number)


def end_the_others() -> None:
    """Stop the other replicas after this one has failed. They may wait inside the device, where no error arrives."""

    def kill() -> None:
        print("error: one replica has failed, so the others on its host are stopped.", file=sys.stderr, flush=True)
        launcher = multiprocessing.parent_process()
        for sibling in psutil.Process(launcher.pid).children() if launcher else ():
            if sibling.pid != os.getpid():
                sibling.kill()
        os._exit(1)

    timer = threading.Timer(_PATIENCE, kill)
    timer.daemon = True
    timer.start()
