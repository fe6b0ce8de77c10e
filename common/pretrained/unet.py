"""diffusers' UNet pipelines, behind our generator and denoiser interfaces."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import diffusers_models, files, licences
from common.codecs import Pixels
from common.errors import UserError, notice
from common.interfaces import Batch, Denoiser, Generator, Sampling, Space
from common.layers import per_sample
from common.rng import Rng
from common.schedulers import CLASSES, SAMPLERS, follow, make_scheduler, nearest_timestep, run_scheduler


def _first(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


class UNetTeacher(nn.Module, Generator, Denoiser):
    """A `UNet2DModel` with its own noise schedule and prediction type. It samples as its own pipeline does."""

    signal: Tensor

    def __init__(self, folder: Path, flag: str, with_weights: bool = True) -> None:
        super().__init__()
        model_file = _first(
            folder, "unet_ema/config.json", "unet/config.json", "config.json", "transformer/config.json"
        )
        if not model_file:
            raise UserError(
                f"{flag} {folder} is not a run, a checkpoint or a diffusers pipeline: it has no config.json."
            )
        config = files.read_json(model_file)
        kind = config.get("_class_name", "model of no diffusers class")
        if kind != "UNet2DModel":
            reason = "only UNet2DModel pipelines are read"
            if "Condition" in kind:
                reason = "it is conditioned on text, and we have only noise and class labels to give it"
            elif "Autoencoder" in kind or "VQ" in kind:
                reason = "it is an autoencoder, which belongs in --vae"
            elif kind == "DiTTransformer2DModel":
                reason = "convert it first, with python -m common.convert"
            raise UserError(f"{flag} {folder} holds a {kind}: {reason}.")
        if any((folder / name).is_dir() for name in ("vqvae", "vae")):
            raise UserError(f"{flag} {folder} is a latent UNet pipeline. Only UNets that work on pixels are read.")
        schedule_file = _first(folder, "scheduler/scheduler_config.json", "scheduler_config.json")
        if not schedule_file:
            raise UserError(
                f"{flag} {folder} has no scheduler_config.json. Give the whole pipeline, not its UNet alone."
            )
        schedule = files.read_json(schedule_file)
        self.prediction = schedule.get("prediction_type", "epsilon")
        if "beta_schedule" not in schedule or self.prediction not in ("epsilon", "sample", "v_prediction"):
            raise UserError(f"{flag} {folder} uses {schedule.get('_class_name')}, which is no DDPM noise schedule.")
        self.schedule = schedule
        self._choose_samplers()
        self.config_files = {"config.json": model_file, "scheduler_config.json": schedule_file}
        self.weight_files = diffusers_models.weight_files(model_file.parent)

        from diffusers import DDPMScheduler, UNet2DModel

        self.unet: Any
        if with_weights:
            self.unet = diffusers_models.load(kind, model_file.parent, flag)
            if model_file.parent != folder and model_file.parent.name == "unet_ema":
                notice(f"Read the averaged weights in {model_file.parent}.")
        else:
            with torch.random.fork_rng(devices=[]):  # this must not shift the weights of a model made next
                self.unet = UNet2DModel.from_config(config)
        scheduler: Any = DDPMScheduler.from_config(self.schedule)
        self.register_buffer("signal", scheduler.alphas_cumprod.clamp_min(2.0**-24), persistent=False)

        config = self.unet.config
        size = config["sample_size"]
        if not size or config["in_channels"] not in (1, 3) or config["class_embed_type"]:
            raise UserError(
                f"{flag} {folder}: the UNet must have a sample_size, 1 or 3 channels, and plain labels if any."
            )
        shape = (config["in_channels"], *((size, size) if isinstance(size, int) else size))
        classes = [str(label) for label in range(config["num_class_embeds"] or 0)]
        self.space = Space(Pixels(shape), classes, licences=licences.of_card(folder))

    def _choose_samplers(self) -> None:
        """diffusers' pipelines take a DDPM config for DDIM too. Another scheduler's says only what the noise is."""
        kind = self.schedule.get("_class_name", CLASSES["ddpm"])
        is_dpm, is_ddpm = kind == CLASSES["dpm"], kind in (CLASSES["ddpm"], CLASSES["ddim"])
        self._published = SAMPLERS if is_ddpm else ("dpm",) if is_dpm else ()
        self.defaults = Sampling(steps=50, sampler="dpm" if is_dpm else "ddim")
        uneven = is_ddpm and self.schedule.get("timestep_spacing") == "linspace"  # DDIM is refused at most step counts
        self.samplers = ("dpm", "ddim", "ddpm") if uneven else SAMPLERS

    def check_sampling(self, sampling: Sampling) -> None:
        """Wherever its timesteps lie, diffusers' DDIM goes down by length // steps of them, and leaves the rest."""
        if sampling.sampler != "ddim" or "ddim" not in self._published:
            return
        timesteps = make_scheduler(sampling, self.schedule).timesteps
        stride, gaps = len(self.signal) // (sampling.steps or 1), len(timesteps) - 1
        if len(timesteps) != sampling.steps or timesteps[0] - timesteps[-1] > 1.025 * stride * gaps:
            raise UserError(
                f"In {sampling.steps} steps with this UNet's timestep_spacing, DDIM would leave noise in the samples. "
                f"Take 50, or another number that divides {len(self.signal):,}, or use --sampler dpm or ddpm."
            )

    @property
    def blocks(self) -> list[nn.Module]:
        """The parts that --compile and --gradient_checkpointing apply to."""
        return [module for module in self.unet.modules() if type(module).__name__ == "ResnetBlock2D"]

    def _predict(self, x: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        return self.unet(x, timesteps, labels if self.space.classes else None).sample.float()

    def denoise(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, guidance: float = 1.0) -> Tensor:
        output = self._predict(x, nearest_timestep(self.signal, alpha, sigma), labels)[:, : x.shape[1]]
        alpha, sigma = per_sample(alpha, x), per_sample(sigma, x)
        if self.prediction == "epsilon":
            return (x - sigma * output) / alpha
        return alpha * x - sigma * output if self.prediction == "v_prediction" else output

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        predict = functools.partial(self._predict, labels=batch.labels)
        if sampling.sampler in self._published:
            return follow(make_scheduler(sampling, self.schedule), predict, noise, rng, sampling)
        return run_scheduler(predict, noise, rng, sampling, self.schedule)
