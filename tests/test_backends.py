"""What every script must do on CPU processes. `helpers.CASES` lists the scripts."""

import functools
import os
import signal

import numpy as np
import psutil
import pytest
import torch

from common.backend import tune
from common.config import RunConfig

from helpers import (
    NANO,
    SHARDED,
    assert_identical,
    config,
    finish,
    last,
    launcher,
    log,
    refused,
    run,
    sample,
    spawn,
    steps_saved,
    tensors,
    wait_for,
)  # fmt: skip

RECORD_DTYPES = """
import sys, torch
seen = set()
def note(module, inputs, output):
    if isinstance(module, torch.nn.Linear) and output.requires_grad and output.dtype not in seen:
        seen.add(output.dtype)
        print("computed in", output.dtype, file=sys.stderr)
torch.nn.modules.module.register_module_forward_hook(note)
"""


def assert_same_losses(folder, unbroken):
    assert log(folder, "step") == list(range(1, 11))
    assert log(folder, "lr") == log(unbroken, "lr")
    assert log(folder, "loss") == pytest.approx(log(unbroken, "loss"), rel=1e-4, abs=1e-4)
    assert log(folder, "grad_norm") == pytest.approx(log(unbroken, "grad_norm"), rel=2e-3)


def test_a_run_stopped_in_its_second_epoch_ends_bit_identical(case, unbroken, tmp_path):
    """Previews and workers must not matter either."""
    run(*case, "--output_dir", tmp_path, "--stop_at", 7, "--sample_every", 7)
    assert steps_saved(tmp_path) == [7] and (tmp_path / "samples/step_0000007.png").exists()
    run(*case, "--output_dir", tmp_path, "--num_workers", 2)
    assert_identical(tmp_path, unbroken)
    assert log(tmp_path, "loss") == log(unbroken, "loss")


def test_ddp_sharding_and_accumulation_make_the_same_run_and_resume_each_other(case, unbroken, tmp_path):
    flags = (*case, "--output_dir", tmp_path)
    run(*flags, "--stop_at", 3, "--gradient_accumulation_steps", 2, processes=2)
    assert config(tmp_path)["num_processes"] == 2
    sharded = run(*flags, "--stop_at", 7, "--sample_every", 6, "--gradient_checkpointing", processes=2, env=SHARDED)
    assert "sharded" in sharded.err and (tmp_path / "samples/step_0000006.png").exists()
    run(*flags, "--gradient_accumulation_steps", 2, "--gradient_checkpointing")
    assert config(tmp_path)["num_processes"] == 1 and tensors(tmp_path).keys() == tensors(unbroken).keys()
    assert_same_losses(tmp_path, unbroken)
    ours, theirs = tensors(tmp_path), tensors(unbroken)
    errors = torch.cat([(ours[key] - theirs[key]).flatten() for key in ours if key.startswith("ema/")])
    assert errors.abs().mean() < 1e-5


def test_samples_do_not_depend_on_the_processes_or_the_batch_size(case, unbroken, tmp_path):
    flags = ("--num", 10, *(("--steps", 4) if case[0] == "train_dit.py" else ()))
    if "--seq_len" in case:  # images of beatmaps go to a grid
        from PIL import Image

        for processes in (1, 2):
            run(
                "common.sample",
                unbroken,
                "--out",
                tmp_path / f"{processes}.png",
                *flags,
                "--mixed_precision",
                "no",
                processes=processes,
            )
        one, two = (np.asarray(Image.open(tmp_path / f"{n}.png"), int) for n in (1, 2))
        assert (one != two).mean() < 1e-4
        return
    one, two = sample(unbroken, tmp_path, *flags), sample(unbroken, tmp_path, *flags, "--batch_size", 4, processes=2)
    assert len(two) == len(np.unique(two, axis=0)) == 10
    assert np.abs(one - two).max() <= 1


def test_bf16_computes_in_bf16_and_keeps_fp32_weights(case, unbroken, tmp_path):
    result = run(*case, "--output_dir", tmp_path, "--mixed_precision", "bf16", "--stop_at", 3, before=RECORD_DTYPES)
    assert "computed in torch.bfloat16" in result.err and "computed in torch.float32" not in result.err
    assert {value.dtype for value in tensors(tmp_path).values()} == {torch.float32}
    assert log(tmp_path, "loss") == pytest.approx(log(unbroken, "loss")[:3], rel=0.1)


def test_fp16_skips_overflows_and_resumes_its_loss_scale(images, tmp_path):
    huge = "import torch, functools; torch.amp.GradScaler = functools.partial(torch.amp.GradScaler, init_scale=2.0**26)"
    flags = (*NANO, "--data", images, "--mixed_precision", "fp16", "--max_steps", 16, "--log_every", 1)
    assert "computed in torch.float16" in run(*flags, "--output_dir", tmp_path / "a", before=RECORD_DTYPES + huge).err
    skipped = sum(log(tmp_path / "a", "skipped_updates"))
    assert 0 < skipped < 16 and config(last(tmp_path / "a"))["state"]["scaler"]["scale"] == 2.0 ** (26 - skipped)
    run(*flags, "--output_dir", tmp_path / "b", "--stop_at", 3, before=huge)
    run(*flags, "--output_dir", tmp_path / "b", before=huge)
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_accumulation_reduces_gradients_once_per_update(images, tmp_path):
    count = """
import sys
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP
def hook(state, bucket):
    print("reduced", file=sys.stderr)
    return allreduce_hook(state, bucket)
def init(self, *args, original=DDP.__init__, **options):
    original(self, *args, **options)
    self.register_comm_hook(None, hook)
DDP.__init__ = init
"""
    flags = (*NANO, "--data", images, "--output_dir", tmp_path, "--max_steps", 3, "--batch_size", 8)
    result = run(*flags, processes=2, before=count, env={"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"})
    assert config(tmp_path)["gradient_accumulation_steps"] == 4 and result.err.count("reduced") == 3


def test_the_job_fails_and_does_not_hang_when_a_process_dies(images, tmp_path):
    import psutil

    job = launcher(
        "multi_cpu",
        *NANO,
        "--data",
        images,
        "--output_dir",
        tmp_path,
        "--max_steps",
        10**6,
        "--save_every",
        5,
        env={"ACCELERATE_USE_CPU": "true" if torch.cuda.is_available() else "false"},
    )
    try:
        wait_for(lambda: steps_saved(tmp_path), 120)
        next(child for child in psutil.Process(job.pid).children() if child.environ().get("RANK") == "1").kill()
    except BaseException:
        job.terminate()
        raise
    assert finish(job, 60).code != 0 and config(tmp_path)["num_processes"] == 2


def poison(steps):
    """Makes the loss NaN on the last process, in those steps."""
    return f"""
import os, accelerate
calls = [0]
def backward(self, loss, original=accelerate.Accelerator.backward):
    calls[0] += 1
    bad = calls[0] in {steps!r} and self.is_last_process
    original(self, loss * float("nan") if bad else loss)
accelerate.Accelerator.backward = backward
"""


def test_one_nan_on_one_process_is_skipped_by_all(images, tmp_path):
    flags = (*NANO, "--data", images, "--output_dir", tmp_path, "--max_steps", 6, "--save_every", 1, "--keep", 0)
    assert "skipped 1 non-finite" in run(*flags, processes=2, before=poison([4])).err
    before, after, end = (tensors(tmp_path / f"checkpoints/step_000000{step}") for step in (3, 4, 6))
    assert all(torch.equal(before[key], after[key]) for key in before if not key.startswith("ema/"))
    assert not torch.equal(after["model/output.weight"], end["model/output.weight"])
    assert all(value.isfinite().all() for value in end.values()) and log(tmp_path, "skipped_updates") == [1]


@pytest.mark.parametrize("max_steps", [10, 1000])
def test_lasting_nan_ends_the_job_and_keeps_the_last_good_checkpoint(images, tmp_path, max_steps):
    flags = (
        *NANO,
        "--data",
        images,
        "--output_dir",
        tmp_path,
        "--max_steps",
        max_steps,
        "--save_every",
        4,
        "--keep",
        1,
    )
    assert "NaN" in refused(*flags, processes=2, before=poison(range(5, 2000)))
    assert steps_saved(tmp_path)[0] == 4 and steps_saved(tmp_path)[-1] < 30
    assert all(value.isfinite().all() for value in tensors(tmp_path).values())


@pytest.mark.parametrize("number, processes", [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_a_signal_to_one_process_saves_and_stops_all(images, tmp_path, number, processes):
    import psutil

    flags = (*NANO, "--data", images, "--max_steps", 10**6, "--log_every", 1, "--save_every", 0, "--num_workers", 1)
    job = spawn(*flags, "--output_dir", tmp_path / "a", processes=processes)
    wait_for(lambda: (tmp_path / "a/log.jsonl").exists() and (tmp_path / "a/log.jsonl").stat().st_size)
    for target in (*psutil.Process(job[-1].process.pid).children(), job[-1].process):  # a terminal signals workers too
        os.kill(target.pid, number)
    assert [process.wait(30).code for process in job] == [128 + number] * processes
    (step,) = steps_saved(tmp_path / "a")
    run(*flags, "--output_dir", tmp_path / "b", "--stop_at", step, processes=processes)
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_machines_that_see_different_checkpoints_all_stop(images, teacher, tmp_path):
    import shutil

    shutil.copytree(teacher, tmp_path / "0/run")
    (tmp_path / "1").mkdir()
    elsewhere = "import os; os.chdir(os.environ['RANK'])"
    assert "share" in refused(
        *NANO, "--data", images, "--output_dir", "run", processes=2, cwd=tmp_path, before=elsewhere
    )


def test_a_batch_that_does_not_divide_names_sizes_that_do(images, tmp_path):
    assert "4 or 8" in refused(
        *NANO,
        "--data",
        images,
        "--output_dir",
        tmp_path,
        "--batch_size",
        6,
        "--gradient_accumulation_steps",
        2,
        processes=2,
    )


def test_a_side_group_that_cannot_form_names_the_remedy(images, tmp_path):
    as_on_gpus = """
import os, torch.distributed as dist
def new_group(original=dist.new_group, **options):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    return original(**options)
dist.get_backend, dist.new_group = lambda *_: "nccl", new_group
"""
    message = refused(*NANO, "--data", images, "--output_dir", tmp_path, processes=2, before=as_on_gpus)
    assert "set GLOO_SOCKET_IFNAME" in message


def test_blocks_of_many_shapes_are_all_compiled(monkeypatch):
    class Block(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    graphs, blocks = [], [Block(width, 1) for width in range(2, 14)]
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    tune(blocks, RunConfig(compile=True))
    for block in blocks:
        block(torch.ones(1, block.in_features))
    assert len(graphs) == 12


COMPILE_WITHOUT_C = """
import functools, sys, torch
def backend(graph, inputs):
    print("compiled a graph", file=sys.stderr)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
torch.compile = functools.partial(torch.compile, backend=backend)
import common.backend.launch
common.backend.launch._lacking_to_compile = lambda device: ""
"""


@pytest.mark.parametrize("case", ["dit"], indirect=True)
@pytest.mark.parametrize("env", [{}, SHARDED], ids=["ddp", "fsdp"])
def test_compiled_blocks_on_two_processes_give_the_eager_losses(case, unbroken, env, tmp_path):
    """Both passes are traced as on a GPU. Only the generation of kernels is left out."""
    message = run(*case, "--compile", "--output_dir", tmp_path, processes=2, env=env, before=COMPILE_WITHOUT_C).err
    assert "compiled a graph" in message and "2 x cpu" in message and ("sharded" in message) == bool(env)
    assert_same_losses(tmp_path, unbroken)


@pytest.mark.parametrize("launched", [False, True])
@pytest.mark.parametrize("asked", [None, 1])
def test_the_user_s_thread_count_is_obeyed_and_the_launcher_s_is_not(images, launched, asked, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    flags = ("train_dit.py", "--model", "DiT-Nano", "--data", images, "--max_steps", 1, "--output_dir", tmp_path)
    env = {"OMP_NUM_THREADS": str(asked)} if asked else {}
    result = finish(launcher("gpu", *flags, env=env)) if launched else run(*flags, env=env)  # that file leaves it at 1
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    assert f" {asked or cores} CPU thread(s)" in result.err, result.err
