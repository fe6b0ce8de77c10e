"""The tuned path on a real GPU: bf16 or fp16, TF32, fused optimizers and compiled blocks."""

import numpy as np
import pytest
import torch

from helpers import NANO, Process, config, finish, last, launcher, log, pictures, run, sample, tensors, write_folder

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


@pytest.mark.parametrize("precision, compiling", [("no", "--no_compile"), ("bf16", "--compile")])
def test_a_gpu_run_follows_the_cpu_run_and_resumes(case, tmp_path, precision, compiling):
    if precision == "bf16":  # at a batch of 4, Muon enlarges bf16's rounding until two runs part, on a CPU too
        case = (*case, "--optimizer", "adamw")
    if precision == "bf16" and "--guidance" in case:  # so do SiD's updates, which have no momentum, at its own rates
        case = (*case, "--lr", 3e-4, "--sampler_lr", 1e-4)
    run(*case, "--output_dir", tmp_path / "cpu")
    flags = (*case, "--output_dir", tmp_path / "gpu", "--mixed_precision", precision, compiling, "--sample_every", 10)
    assert "x cuda" in run(*flags, "--stop_at", 7, env=GPU).err
    run(*flags, env=GPU)
    tolerance = 0.01 if precision == "no" else 0.1
    assert log(tmp_path / "gpu", "loss") == pytest.approx(log(tmp_path / "cpu", "loss"), rel=tolerance)
    assert not [key for key in tensors(tmp_path / "gpu") if "_orig_mod" in key]


def test_fp16_scales_its_loss_and_nothing_is_read_back_between_log_steps(case, tmp_path):
    flags = ("--mixed_precision", "fp16", "--no_compile", "--max_steps", 60, "--log_every", 60)
    run(*case, "--output_dir", tmp_path, *flags, env=GPU, before=FORBID_READS)
    assert log(tmp_path, "step") == [60] and log(tmp_path, "grad_norm")[-1] is not None
    scaler = config(last(tmp_path))["state"]["scaler"]
    assert scaler["scale"] > 1 and scaler["_growth_tracker"] > 10  # updates in a row that it scaled without overflow


def assert_graphs_change_nothing_but_rounding(folder, *command):
    flags = (*command, "--sample_every", 5, "--output_dir")
    run(*flags, folder / "eager", "--no_compile", env=GPU)
    run(*flags, folder / "graphs", "--compile", env=GPU)
    assert log(folder / "graphs", "loss") == pytest.approx(log(folder / "eager", "loss"), rel=0.01)


def test_cuda_graphs_change_nothing_but_rounding(case, tmp_path):
    assert_graphs_change_nothing_but_rounding(tmp_path, *case)


def test_cuda_graphs_train_a_lora(teacher, images, tmp_path):
    flags = ("--data", images, "--init_from", teacher, "--lora", 2, "--max_steps", 10, "--log_every", 1)
    assert_graphs_change_nothing_but_rounding(tmp_path, *NANO, *flags)


def test_a_read_between_log_steps_would_be_noticed(images, tmp_path):
    reading = "common.run.Run.log = lambda self, loss: loss.item()\n"
    flags = (*NANO, "--data", images, "--no_compile", "--max_steps", 8, "--output_dir", tmp_path)
    assert "synchronizing CUDA operation" in Process(*flags, env=GPU, before=FORBID_READS + reading).wait().err


def test_gpu_samples_and_scores_are_the_cpu_s(teacher, classifier, tmp_path):
    assert np.abs(sample(teacher, tmp_path, env=GPU) - sample(teacher, tmp_path)).mean() < 1
    command = ("common.eval_fid", teacher, "--features", classifier, "--num", 64, "--mixed_precision", "no", "--json")
    on_gpu = run(*command, env=GPU | {"GENERATIVE_SCRIPTS_CACHE": str(tmp_path)}).json
    assert on_gpu["fid"] == pytest.approx(run(*command).json["fid"], rel=0.02)


def test_a_dit_trains_on_latents_and_edits(images, autoencoder, tmp_path):
    run(*NANO, "--data", images, "--vae", autoencoder, "--max_steps", 10, "--output_dir", tmp_path / "dit", env=GPU)
    flags = ("--init_image", write_folder(tmp_path / "originals", pictures(4)[0]), "--strength", 0.5)
    on_gpu, on_cpu = (sample(tmp_path / "dit", tmp_path, *flags, env=env) for env in (GPU, {}))
    assert np.abs(on_gpu - on_cpu).mean() < 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_follow_one(case, tmp_path):
    run(*case, "--no_compile", "--output_dir", tmp_path / "one", env=GPU)
    result = finish(
        launcher("multi_gpu", "--num_processes", 2, *case, "--no_compile", "--output_dir", tmp_path / "two", env=GPU)
    )
    assert result.code == 0 and config(tmp_path / "two")["num_processes"] == 2, result.out
    assert log(tmp_path / "two", "loss") == pytest.approx(log(tmp_path / "one", "loss"), rel=0.01)
