"""Everything that differs between CPUs, GPUs and TPUs, and between one process and many."""

from common.backend.device import (
    autocast,
    compiled,
    device_name,
    device_of,
    flush,
    in_full_precision,
    inference,
    peak_memory_mb,
    reseed,
    resizing_on_device,
    scalar,
    takes_graphs,
    to_device,
    tune,
)
from common.backend.launch import connect, start
from common.backend.processes import (
    add_up,
    at_exit,
    average_gradients,
    broadcast_weights,
    command,
    cores_per_process,
    declare,
    gather,
    is_resuming,
    job,
    kept_copy,
    loader_workers,
    on_main,
    replicas_here,
    require_shared,
    scope,
    shares,
)
