"""FSDP2 on CPU processes. test_backends.py takes every script through it."""

import os
import re
import shutil
import signal

import psutil
import pytest

from helpers import (
    NANO,
    QUIET,
    ROOT,
    SHARDED,
    assert_identical,
    config,
    finish,
    free_port,
    last,
    launcher,
    log,
    put,
    refused,
    run,
    spawn,
    steps_saved,
    wait_for,
)

TWO = {"processes": 2, "env": SHARDED}
HELD = """
import sys, common.run
from benchmarks.large import bytes_held
def update(self, *args, original=common.run.Run.update, **options):
    if self.step == 3:
        print("held", bytes_held(), file=sys.stderr)
    original(self, *args, **options)
common.run.Run.update = update
"""


@pytest.mark.parametrize("case", ["dit"], indirect=True)
def test_the_launch_file_shards_over_three_processes_that_divide_no_matrix(case, tmp_path):
    flags = (*case, "--batch_size", 6, "--weight_decay", 0.1, "--output_dir")
    run(*flags, tmp_path / "one")
    run(*flags, tmp_path / "three", "--stop_at", 3)
    result = finish(
        launcher("fsdp", "--num_processes", 3, "--main_process_port", free_port(), *flags, tmp_path / "three")
    )
    assert result.code == 0 and "3 x cpu, sharded" in result.out, result.out
    assert log(tmp_path / "three", "loss") == pytest.approx(log(tmp_path / "one", "loss"), rel=1e-4)


def test_each_of_two_processes_holds_half_the_state_even_after_a_preview(images, tmp_path):
    flags = (*NANO, "--model", "DiT-2x128x2", "--data", images, "--max_steps", 3, "--sample_every", 2, "--output_dir")
    whole, shard = (
        int(run(*flags, tmp_path / str(len(env)), processes=2, env=env, before=HELD).err.split("held ")[1].split()[0])
        for env in ({}, SHARDED)
    )
    assert 0.4 < shard / whole < 0.55


@pytest.mark.parametrize("how", ["SIGTERM", "a worker dies"])
def test_a_sharded_run_that_is_stopped_saves_and_resumes_exactly(images, tmp_path, how):
    flags = (*NANO, "--data", images, "--max_steps", 10**6, "--log_every", 1, "--save_every", 0, "--num_workers", 1)
    job = spawn(*flags, "--output_dir", tmp_path / "a", **TWO)
    wait_for(lambda: (tmp_path / "a/log.jsonl").exists() and (tmp_path / "a/log.jsonl").stat().st_size)
    if how == "SIGTERM":
        os.kill(job[1].process.pid, signal.SIGTERM)
    else:
        psutil.Process(job[1].process.pid).children()[0].kill()
    assert [process.wait(60).code for process in job] == [143 if how == "SIGTERM" else 1] * 2
    (step,) = steps_saved(tmp_path / "a")
    for name in "ab":
        run(*flags, "--output_dir", tmp_path / name, "--stop_at", step + 2, **TWO)
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_an_fp16_overflow_on_one_process_is_skipped_by_all(images, tmp_path):
    huge = "import torch, functools; torch.amp.GradScaler = functools.partial(torch.amp.GradScaler, init_scale=2.0**26)"
    flags = (*NANO, "--data", images, "--mixed_precision", "fp16", "--max_steps", 16, "--log_every", 1, "--output_dir")
    for name, env in (("whole", {}), ("shards", SHARDED)):
        run(*flags, tmp_path / name, processes=2, env=env, before=huge)
    assert 0 < sum(log(tmp_path / "shards", "skipped_updates")) == sum(log(tmp_path / "whole", "skipped_updates")) < 16
    assert config(last(tmp_path / "shards"))["state"]["scaler"] == config(last(tmp_path / "whole"))["state"]["scaler"]


@pytest.mark.parametrize("case", ["get"], indirect=True)
def test_a_fixed_point_solver_gives_the_same_losses(case, tmp_path):
    flags = (*case, "--solver", "anderson", "--max_steps", 3, "--output_dir")
    run(*flags, tmp_path / "whole", processes=2)
    run(*flags, tmp_path / "shards", **TWO)
    assert log(tmp_path / "shards", "loss") == pytest.approx(log(tmp_path / "whole", "loss"), rel=1e-4)


def test_a_copy_with_torch_s_optimizer_is_sharded_and_one_that_cannot_be_says_so(images, tmp_path):
    text = (ROOT / "train_tae.py").read_text()
    flags = ("--model", "tae_nano", *QUIET, "--data", images, "--max_steps", 4, "--log_every", 1, "--output_dir")

    def edited(old, new):
        assert text.count(old) == 1
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return (put(tmp_path / "copy.py", text.replace(old, new).encode()), *flags, tmp_path / "run")

    own_optimizer = (re.search(r"make_optimizer\(tae, .*", text)[0], "torch.optim.RMSprop(tae.parameters())")
    run(*edited(*own_optimizer))
    expected, command = log(tmp_path / "run", "loss"), edited(*own_optimizer)
    run(*command, "--stop_at", 2)
    run(*command, **TWO)
    assert log(tmp_path / "run", "loss") == pytest.approx(expected, rel=1e-3)
    message = refused(*edited("model(x, noise)", "tae.to_images(tae.to_latents(x))"), **TWO)
    assert "cannot be sharded" in message and "multi_gpu.yaml" in message
