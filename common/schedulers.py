"""Sampling a discrete-time diffusion model with diffusers' schedulers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from common.backend import flush
from common.errors import UserError
from common.interfaces import Sampling
from common.rng import Rng

SAMPLERS = ("ddim", "ddpm", "dpm")


def ddpm_betas(schedule: str) -> Tensor:
    """The 1,000 of the 'linear' or the 'cosine' schedule, in float64."""
    if schedule == "linear":
        return torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
    curve = torch.cos((torch.arange(1001, dtype=torch.float64) / 1000 + 0.008) / 1.008 * torch.pi / 2) ** 2
    return (1 - curve[1:] / curve[:-1]).clamp_max(0.999)


def nearest_timestep(signal: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
    """The timestep of a schedule whose noise level is closest to each (alpha, sigma)."""
    levels = ((1 - signal) / signal).log()
    return (levels - 2 * (sigma / alpha).log()[:, None]).abs().argmin(dim=1)


def run_scheduler(
    predict: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    rng: Rng,
    sampling: Sampling,
    config: Mapping[str, Any],
    respaced: bool = False,
) -> Tensor:
    """Denoise `x`. `predict(x, timesteps)` is the network, and `config` is a diffusers scheduler's."""
    import diffusers

    length = config.get("num_train_timesteps", 1000)
    if not sampling.steps or sampling.steps > length:
        raise UserError(f"--steps must be between 1 and {length}, the model's number of timesteps.")
    names = {"ddim": "DDIMScheduler", "ddpm": "DDPMScheduler", "dpm": "DPMSolverMultistepScheduler"}
    config, timesteps = {**config, "timestep_spacing": "trailing"}, torch.arange(length)
    if config.get("beta_schedule") in ("sigmoid", "laplace"):  # only DDPMScheduler knows these by name
        config["trained_betas"] = diffusers.DDPMScheduler.from_config(
            config, rescale_betas_zero_snr=False
        ).betas.tolist()
    if respaced and sampling.sampler != "dpm":  # a shorter chain, with the same noise levels at these timesteps
        timesteps = torch.linspace(length - 1, 0, sampling.steps, dtype=torch.float64).round().long().flip(0)
        signal = diffusers.DDPMScheduler.from_config(config).alphas_cumprod.double()[timesteps]
        betas = 1 - signal / torch.cat([signal.new_ones(1), signal[:-1]])
        config |= {
            "trained_betas": betas.tolist(),
            "num_train_timesteps": sampling.steps,
            "timestep_spacing": "leading",
        }
    elif config.get("beta_schedule") == "squaredcos_cap_v2" and config.get("prediction_type", "epsilon") == "epsilon":
        # Its last step has no signal left, so the noise there says nothing of x0.
        config |= {
            "lambda_min_clipped": -5.1,
            "timestep_spacing": "linspace" if sampling.sampler == "dpm" else "leading",
        }
    if sampling.sampler != "ddpm":  # told of a learned variance, DPM-Solver would keep just three channels
        config["variance_type"] = "fixed_small"
    scheduler = getattr(diffusers, names[str(sampling.sampler)]).from_config(config)
    if sampling.sampler == "dpm" and config.get("clip_sample"):  # it clips only by a quantile, which needs float64
        scheduler.register_to_config(thresholding=True)
        scheduler._threshold_sample = lambda clean: clean.clamp(-1, 1)
    scheduler.set_timesteps(sampling.steps)
    options: dict[str, Any] = {"generator": rng.generators()} if sampling.sampler == "ddpm" else {}
    if sampling.sampler == "ddim":
        options["use_clipped_model_output"] = bool(config.get("clip_sample"))
    for t in scheduler.timesteps[: sampling.steps]:
        output = predict(x, torch.full((len(x),), int(timesteps[t])).to(x.device)).float()
        if sampling.sampler != "ddpm":  # the only one that uses a learned variance
            output = output[:, : x.shape[1]]
        x = scheduler.step(output, t, x, **options).prev_sample
        flush()
    return x
