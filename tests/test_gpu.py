"""The tuned path on a real GPU: bf16 or fp16, TF32, fused optimizers and compiled blocks."""

import numpy as np
import pytest
import torch

from helpers import NANO, config, finish, last, launcher, log, run, sample, tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = {"ACCELERATE_USE_CPU": "false"}

# Any wait for the device raises, from the end of step 3 to the start of the last step.
FORBID_READS = """
import torch, common.run
def steps(self, original=common.run.Run.steps):
    for step in original(self):
        torch.cuda.set_sync_debug_mode("error" if 3 < step < self.cfg.max_steps else "default")
        yield step
common.run.Run.steps = steps
"""


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_gpu_run_follows_the_cpu_run_and_resumes(case, tmp_path, precision):
    run(*case, "--output_dir", tmp_path / "cpu")
    flags = (*case, "--output_dir", tmp_path / "gpu", "--mixed_precision", precision, "--sample_every", 10)
    assert "x cuda" in run(*flags, "--stop_at", 7, env=GPU).err
    run(*flags, env=GPU)
    assert log(tmp_path / "gpu", "loss") == pytest.approx(
        log(tmp_path / "cpu", "loss"), rel=0.01 if precision == "no" else 0.1
    )
    assert not [key for key in tensors(tmp_path / "gpu") if "_orig_mod" in key]


def test_fp16_scales_its_loss(case, tmp_path):
    run(*case, "--output_dir", tmp_path, "--mixed_precision", "fp16", "--no_compile", "--max_steps", 60, env=GPU)
    assert config(last(tmp_path))["state"]["scaler"]["scale"] > 0 and log(tmp_path, "grad_norm")[-1] is not None


def test_nothing_is_read_back_between_log_steps(images, tmp_path):
    run(
        *NANO,
        "--data",
        images,
        "--output_dir",
        tmp_path,
        "--max_steps",
        10,
        "--mixed_precision",
        "auto",
        env=GPU,
        before=FORBID_READS,
    )
    assert log(tmp_path, "step") == [10]


def test_gpu_samples_are_the_cpu_samples(teacher, tmp_path):
    assert np.abs(sample(teacher, tmp_path, env=GPU) - sample(teacher, tmp_path)).mean() < 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_follow_one(case, tmp_path):
    run(*case, "--no_compile", "--output_dir", tmp_path / "one", env=GPU)
    result = finish(
        launcher("multi_gpu", "--num_processes", 2, *case, "--no_compile", "--output_dir", tmp_path / "two", env=GPU)
    )
    assert result.code == 0 and config(tmp_path / "two")["num_processes"] == 2, result.out
    assert log(tmp_path / "two", "loss") == pytest.approx(log(tmp_path / "one", "loss"), rel=0.01)
