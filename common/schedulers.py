"""Sampling a discrete-time diffusion model with diffusers' schedulers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from common.backend import flush, trace
from common.errors import UserError
from common.interfaces import Sampling
from common.rng import Rng

CLASSES = {"ddim": "DDIMScheduler", "ddpm": "DDPMScheduler", "dpm": "DPMSolverMultistepScheduler"}
SAMPLERS = tuple(CLASSES)
"""Names the samplers that `run_scheduler` takes."""
Predict = Callable[[Tensor, Tensor], Tensor]  # the network's output, from (x, timesteps)


@dataclass(frozen=True)
class DryRun(Sampling):
    """Asks which scheduler a model follows. `follow` adds it to `schedulers`, and takes no step."""

    schedulers: list[Any] = field(default_factory=list)


def ddpm_betas(schedule: str) -> Tensor:
    """Returns the 1,000 betas of the 'linear' or the 'cosine' schedule, in float64."""
    if schedule == "linear":
        return torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
    curve = torch.cos((torch.arange(1001, dtype=torch.float64) / 1000 + 0.008) / 1.008 * torch.pi / 2) ** 2
    return (1 - curve[1:] / curve[:-1]).clamp_max(0.999)


def nearest_timestep(signal: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
    """Returns the timestep whose noise level is closest to each (alpha, sigma). `signal` is `alphas_cumprod`."""
    levels = ((1 - signal) / signal).log()
    return (levels - 2 * (sigma / alpha).log()[:, None]).abs().argmin(dim=1)


def run_scheduler(
    predict: Predict, x: Tensor, rng: Rng, sampling: Sampling, config: Mapping[str, Any], respaced: bool = False
) -> Tensor:
    """Denoises `x` with one of diffusers' schedulers, in even steps from the last timestep.

    `predict(x, timesteps)` is the network, and `config` is a diffusers scheduler's, for the noise levels. If
    `respaced`, the last step starts from timestep 0.
    """
    config = {**config, "timestep_spacing": "trailing"}
    if _ends_without_signal(config):
        config["timestep_spacing"] = "linspace" if sampling.sampler == "dpm" else "leading"
    scheduler = make_scheduler(sampling, config)
    if sampling.sampler == "dpm":
        if config.get("clip_sample"):  # it clips only by a quantile, which needs float64
            scheduler.register_to_config(thresholding=True)
            scheduler._threshold_sample = lambda clean: clean.clamp(-1, 1)
        return follow(scheduler, predict, x, rng, sampling)

    # DDIM and DDPM follow a shorter chain with the same noise levels, in which every step ends where the next begins.
    if respaced:
        timesteps = torch.linspace(len(scheduler.betas) - 1, 0, sampling.steps or 1, dtype=torch.float64).round().long()
    else:
        timesteps = scheduler.timesteps[: sampling.steps]
    timesteps = timesteps.flip(0)
    scheduler = make_scheduler(sampling, config | _chain(scheduler.alphas_cumprod[timesteps]))
    return follow(scheduler, predict, x, rng, sampling, timesteps)


def make_scheduler(sampling: Sampling, config: Mapping[str, Any]) -> Any:
    """Returns diffusers' scheduler for this sampler, with its timesteps set."""
    import diffusers

    config = dict(config)
    length = config.get("num_train_timesteps", 1000)
    if not sampling.steps or sampling.steps > length:
        raise UserError(f"--steps must be between 1 and {length}, the model's number of timesteps.")
    if config.get("beta_schedule") in ("sigmoid", "laplace"):  # only DDPMScheduler knows these by name
        ddpm = diffusers.DDPMScheduler.from_config(config, rescale_betas_zero_snr=False)
        config["trained_betas"] = ddpm.betas.tolist()
    if _ends_without_signal(config):
        config.setdefault("lambda_min_clipped", -5.1)
    if sampling.sampler != "ddpm":  # told of a learned variance, DPM-Solver would keep just three channels
        config["variance_type"] = "fixed_small"
    scheduler = getattr(diffusers, CLASSES[str(sampling.sampler)]).from_config(config)
    scheduler.set_timesteps(sampling.steps)
    return scheduler


def follow(
    scheduler: Any, predict: Predict, x: Tensor, rng: Rng, sampling: Sampling, timesteps: Tensor | None = None
) -> Tensor:
    """Runs the loop of diffusers' pipelines. `timesteps` are the network's, if the scheduler's chain is shorter."""
    if isinstance(sampling, DryRun):
        sampling.schedulers.append(scheduler)
        return x
    options = {"generator": rng.generators()} if sampling.sampler != "ddim" else {}
    for t in scheduler.timesteps[: sampling.steps]:
        timestep = int(t if timesteps is None else timesteps[t])
        output = predict(x, torch.full((len(x),), timestep).to(x.device)).float()
        if sampling.sampler != "ddpm":  # only DDPM uses a learned variance
            output = output[:, : x.shape[1]]
        step = scheduler.step(output, t, x, **options)
        trace(scheduler.model_outputs[-1] if sampling.sampler == "dpm" else step.pred_original_sample)
        x = step.prev_sample
        flush()
    return x


def _ends_without_signal(config: Mapping[str, Any]) -> bool:
    """Whether a prediction of the noise says nothing of the sample at the last timestep."""
    return config.get("beta_schedule") == "squaredcos_cap_v2" and config.get("prediction_type", "epsilon") == "epsilon"


def _chain(alphas_cumprod: Tensor) -> dict[str, Any]:
    """Returns the config of a schedule that has just these noise levels."""
    betas = 1 - alphas_cumprod.double() / torch.cat([torch.ones(1), alphas_cumprod[:-1]])
    return {
        "trained_betas": betas.tolist(),
        "num_train_timesteps": len(alphas_cumprod),
        "timestep_spacing": "leading",
        "steps_offset": 0,
        "rescale_betas_zero_snr": False,
    }
