"""What large models need beside arithmetic: memory with and without sharding, Muon, saves, and the host's work.

python -m benchmarks.large
python -m benchmarks.large --only muon save host --peer PATH_OF_ANOTHER_CHECKOUT
"""

import gc
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from benchmarks.harness import ROOT

MODEL = "--model DiT-B/7 --resolution 28 --network plain"  # 130 million weights, and few tokens
_PROBE = """
import contextlib, json, os, runpy, sys, time
sys.path.insert(0, os.getcwd())
import common.optim, common.run
from torch.utils._python_dispatch import TorchDispatchMode
figures, run = {"muon": [], "save": [], "step": [], "operations": 0}, common.run.Run
def timed(owner, method, name, clock):
    def call(self, *args, original=getattr(owner, method), **options):
        began = clock()
        original(self, *args, **options)
        figures[name].append(clock() - began)
    setattr(owner, method, call)
timed(common.optim.MaskedOptimizer, "_muon", "muon", time.process_time)
timed(run, "_finish_step", "save", time.perf_counter)
class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), options=None):
        figures["operations"] += not operation.is_view
        return operation(*args, **options or {})
def steps(self, original=run.steps):
    for step in original(self):
        began = time.process_time()
        with Counting() if step == 20 else contextlib.nullcontext():
            yield step
        figures["step"].append(time.process_time() - began)
run.steps = steps
def update(self, *args, original=run.update, **options):
    if self.step == 2 and os.path.exists("benchmarks/large.py"):
        from benchmarks.large import bytes_held
        figures["held"] = bytes_held()
    if self.step == self.cfg.stop_at:
        if self.accelerator.is_main_process:
            print(json.dumps(figures), flush=True)
        self.accelerator.wait_for_everyone()
        os._exit(0)
    original(self, *args, **options)
run.update = update
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def bytes_held() -> int:
    """In all the host tensors that this process can reach, gradients too."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    storages = [getattr(each, "_local_tensor", each).untyped_storage() for each in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def probe(launch_file: str, processes: int, flags: str, checkout: Path = ROOT) -> dict[str, Any]:
    """The first process's figures for the steps before --stop_at."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "probe.py")).write_text(_PROBE)
        launch = ("--config_file", f"accelerate_configs/{launch_file}.yaml", "--num_processes", processes, script)
        training = f"train_dit.py {flags} --batch_size {processes} --threads 1 --sample_every 0 --output_dir".split()
        command = (sys.executable, "-m", "accelerate.commands.launch", *launch, *training, f"{folder}/run")
        result = subprocess.run(list(map(str, command)), cwd=checkout, capture_output=True, text=True)
    return json.loads(result.stdout) if result.stdout else sys.exit(result.stderr)


def memory(_: Path) -> None:
    whole, shard = (probe(name, 4, f"{MODEL} --stop_at 2")["held"] / 1e6 for name in ("multi_cpu", "fsdp"))
    print(f"Each of 4 processes holds {whole:.0f} MB under DDP and {shard:.0f} MB under FSDP: {shard / whole:.2f}.")


def muon(peer: Path) -> None:
    flags = "--model DiT-S/7 --resolution 28 --save_every 0 --stop_at 7"
    ours, theirs = (statistics.median(probe("multi_cpu", 2, flags, each)["muon"][1:]) for each in (ROOT, peer))
    print(f"Muon on each of 2 processes takes {ours:.2f} CPU s, and the peer's {theirs:.2f}: {ours / theirs:.2f}.")


def save(peer: Path) -> None:
    flags = "--model DiT-S/7 --resolution 28 --save_every 3 --stop_at 16"
    ours, theirs = (statistics.median(probe("cpu", 1, flags, each)["save"][2::3]) for each in (ROOT, peer))
    print(f"A save holds the loop for {ours:.2f} s, and the peer's for {theirs:.2f}: {ours / theirs:.2f}.")


def host(peer: Path) -> None:
    """A model with DiT-XL's depth and hardly any arithmetic, uncompiled."""
    flags = "--model DiT-28x16x2/14 --qk_norm --save_every 0 --stop_at 21"
    for name, figures in (("Ours", probe("cpu", 1, flags)), ("The peer's", probe("cpu", 1, flags, peer))):
        print(
            f"{name} step: {figures['operations']} operations, {1000 * statistics.median(figures['step']):.0f} CPU ms."
        )


def presets(_: Path) -> None:
    """The state is in float32: weights, gradients, the EMA, and one number for Muon or two for AdamW."""
    import train_dit
    import train_get
    import train_tae
    from common.codecs import Pixels
    from common.config import RunConfig
    from common.interfaces import Space
    from common.optim import make_optimizer

    latents, photographs = Space(Pixels((4, 32, 32)), list(map(str, range(1000)))), Space(Pixels((3, 256, 256)))
    with torch.device("meta"):
        models: dict[str, torch.nn.Module] = {
            **{
                name: train_dit.WhitenedDiT(train_dit.Config(model=name), latents)
                for name in ("DiT-B/2", "DiT-L/2", "DiT-XL/2")
            },
            **{name: train_get.GET(train_get.Config(model=name), latents) for name in ("GET-B/2+", "ViT-XL/2")},
            **{
                name: train_tae.TAE(train_tae.Config(model=name, network="local"), photographs)
                for name in list(train_tae.PRESETS)[4::3]
            },
        }
    print("| `--model` | weights, millions | DDP, GB | FSDP, GB | FSDP in a preview, GB |\n|---|---|---|---|---|")
    for name, model in models.items():
        groups = make_optimizer(model, RunConfig()).param_groups
        state = sum(p.nbytes * (4 if group["muon"] else 5) for group in groups for p in group["params"]) / 1e9
        count = sum(p.numel() for p in model.parameters())
        print(f"| `{name}` | {count / 1e6:,.0f} | {state:.1f} | {state / 8:.1f} | {state / 8 + 4 * count / 1e9:.1f} |")


def main(
    only: tuple[Literal["memory", "presets", "muon", "save", "host"], ...] = ("memory", "presets"), peer: Path = ROOT
) -> None:
    """Nothing else should be running.

    Args:
        peer: For muon, save and host, the checkout to compare with.
    """
    for name in only:
        {"memory": memory, "presets": presets, "muon": muon, "save": save, "host": host}[name](peer)


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
