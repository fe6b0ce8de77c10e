"""Run or launched in place of a script by test_xla.py: `xla_probe.py REPORT_FOLDER SCRIPT FLAGS...`.

It runs the script's `main`, and records XLA's counters at each step and each replica's final weights.
"""

import ctypes
import importlib
import json
import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.runtime as xr
from safetensors.torch import save_file

from common import backend
from common.backend.xla import runtime
from common.run import Run

REPLICAS = int(os.environ.get("CPU_NUM_DEVICES", 1))
_lock, _barrier, _setup = threading.Lock(), threading.Barrier(REPLICAS), {}
_mail = [None] * REPLICAS


def _let_threads_be_replicas():
    """On the CPU backend the replicas are threads, and a collective aborts unless they launch it in turn."""
    marker = torch_xla._XLAC._xla_step_marker

    def in_turn(*args, **options):
        with _lock:
            marker(*args, **options | {"wait": False})
        _barrier.wait(60)

    def rendezvous(tag, payload=b"", replicas=()):
        assert len(payload) < 100, "XLA's rendezvous is for small messages"
        _mail[xr.global_ordinal()] = payload
        _barrier.wait(60)
        parts = list(_mail)
        _barrier.wait(60)
        return parts

    torch_xla._XLAC._xla_step_marker, xm.rendezvous = in_turn, rendezvous


def _steps(self, original=Run.steps):
    counters, dtypes = {}, set()
    for module in self._parts.modules["model"].modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, output: dtypes.add(str(output.dtype)))
    for step in original(self):
        if step == 2 and os.environ.get("FAILING_REPLICA") == str(self.accelerator.process_index):
            runtime._PATIENCE = 1
            raise ZeroDivisionError("in one replica")
        if step == 1:
            metrics.clear_all()
        reads = metrics.metric_data("TransferFromDeviceTime")
        counters[step] = [
            metrics.counter_value("UncachedCompile") or 0,
            reads[0] if reads else 0,
            metrics.executed_fallback_ops(),
        ]
        yield step
    rank = self.accelerator.process_index
    report = {"counters": counters, "dtypes": sorted(dtypes), "device": self.accelerator.device.type}
    report |= {"products": torch_xla.backends.get_mat_mul_precision(), "replicas": backend.replicas_here()}
    (_setup["folder"] / f"{rank}.json").write_text(json.dumps(report))
    weights = {
        f"{part}/{k}": v.cpu().contiguous()
        for part, module in self._parts.modules.items()
        for k, v in module.state_dict().items()
    }
    save_file(weights, _setup["folder"] / f"{rank}.safetensors")


runtime.relay_signals()  # as the import of a script does


def main():
    with _lock:
        if not _setup:
            script = Path(sys.argv[2])
            sys.path.append(str(script.parent.resolve()))
            _setup.update(folder=Path(sys.argv[1]), script=importlib.import_module(script.stem))
            del sys.argv[:2]
            Run.steps = _steps
            if os.environ.get("LIKE_LIBTPU"):  # which makes SIGTERM fatal as it starts
                ctypes.CDLL(None).signal(signal.SIGTERM, None)
            if REPLICAS > 1:
                _let_threads_be_replicas()
    _setup["script"].main()


if __name__ == "__main__":
    main()
