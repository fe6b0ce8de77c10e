"""A UNet samples as its own diffusers pipeline does, and our own DDIM is exact at any number of steps."""

import itertools

import diffusers
import numpy as np
import pytest
import torch

from common import load_teacher, resolve, run_scheduler
from common.errors import UserError
from common.interfaces import Sampling
from common.pretrained import load
from common.rng import Rng
from common.schedulers import ddpm_betas

from helpers import QUIET, pipeline_pictures, refused, run, write_unet

CHOICES = dict(
    prediction_type=["epsilon", "v_prediction", "sample"],
    beta_schedule=["linear", "scaled_linear", "squaredcos_cap_v2"],
    timestep_spacing=["leading", "trailing", "linspace"],
    num_train_timesteps=[1000, 1000, 120],
    rescale_betas_zero_snr=[False, False, True],
    steps_offset=[0, 1],
    thresholding=[False, False, True],
    clip_sample=[False, True],
    clip_sample_range=[1.0, 0.7],
    set_alpha_to_one=[False, True],
    variance_type=["fixed_small", "fixed_large", "fixed_small_log"],
    solver_order=[1, 2, 3],
    algorithm_type=["dpmsolver++", "sde-dpmsolver++"],
)
KINDS = {"ddim": "DDIMScheduler", "ddpm": "DDPMScheduler", "dpm": "DPMSolverMultistepScheduler"}


@pytest.mark.parametrize("own, sampler", [*itertools.product(["ddim", "ddpm"], KINDS), ("dpm", "dpm")])
def test_any_accepted_setting_gives_the_pictures_of_the_unet_s_own_pipeline(own, sampler, tmp_path):
    unet, random, compared = write_unet(tmp_path)[0], np.random.default_rng(len(own + sampler)), 0
    for _ in range(16):
        settings = {name: values[random.integers(len(values))] for name, values in CHOICES.items()}
        if settings["prediction_type"] == "epsilon":  # which says nothing where no signal is left
            settings |= {"rescale_betas_zero_snr": False, "beta_schedule": "linear"}
        scheduler, steps = getattr(diffusers, KINDS[own]).from_config(settings), int(random.choice([2, 4, 7, 11]))
        scheduler.save_pretrained(tmp_path / "scheduler")
        try:
            ours = np.stack(load(tmp_path).images(2, steps=steps, sampler=sampler))
        except UserError as error:
            assert sampler == "ddim" and settings["timestep_spacing"] != "leading" and "leave noise" in str(error)
            continue
        scheduler = getattr(diffusers, KINDS[sampler]).from_pretrained(tmp_path / "scheduler")
        assert np.abs(ours - pipeline_pictures(unet, scheduler, steps)).max() <= 1, (settings, steps)
        compared += 1
    assert compared >= 6


@pytest.mark.parametrize("spacing, steps", [("trailing", 600), ("trailing", 128), ("linspace", 4)])
def test_a_ddim_that_would_leave_noise_is_refused_and_the_advice_works(spacing, steps, tmp_path):
    write_unet(tmp_path / "unet")
    diffusers.DDIMScheduler(timestep_spacing=spacing).save_pretrained(tmp_path / "unet/scheduler")
    teacher = load_teacher(str(tmp_path / "unet"))
    with pytest.raises(UserError, match="leave noise"):
        teacher.images(1, steps=steps)
    for advised in (Sampling(50), Sampling(steps, sampler="dpm"), Sampling(steps, sampler="ddpm")):
        assert resolve(teacher.model, teacher.space, advised).steps == advised.steps
    command = ("train_get.py", *QUIET, "--model", "GET-Nano", "--teacher", tmp_path / "unet", "--num_pairs", 12)
    command += ("--max_steps", 1, "--output_dir", tmp_path / "get")
    if spacing == "trailing":
        assert "leave noise" in refused(*command, "--teacher_steps", steps)
    run(*command, "--teacher_steps", 4)


@pytest.mark.parametrize("steps", [7, 61, 300, 600])
def test_our_ddim_follows_the_closed_form_on_gaussian_data(steps):
    signal = (1 - ddpm_betas("linear")).cumprod(0)
    variance, visited = signal * 0.25 + 1 - signal, []

    def noise_in(x, t):
        visited.append(int(t[0]))
        return x * ((1 - signal[t[0]]).sqrt() / variance[t[0]]).float()

    config = {"beta_schedule": "linear", "clip_sample": False}
    result = run_scheduler(noise_in, torch.ones(1, 1, 1, 1), Rng(0), Sampling(steps, sampler="ddim"), config)
    levels = torch.cat([signal[visited], torch.ones(1)])
    now, then = levels[:-1], levels[1:]
    factors = ((now * then).sqrt() * 0.25 + ((1 - now) * (1 - then)).sqrt()) / variance[visited]
    assert (
        len(visited) == steps and visited[0] == 999 and result.item() == pytest.approx(factors.prod().item(), rel=2e-3)
    )
    assert steps < 300 or result.item() == pytest.approx(0.5, abs=0.006)
