"""diffusers' models behind our interfaces: its UNet pipelines as teachers, and its autoencoders as codecs."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files, privacy
from common.backend import job
from common.codecs import Latents, Pixels, size_text
from common.errors import UserError, brief, notice
from common.interfaces import Batch, Denoiser, Generator, Sampling, Space
from common.layers import per_sample
from common.rng import Rng
from common.schedulers import CLASSES, SAMPLERS, follow, make_scheduler, nearest_timestep, run_scheduler

_STEM = "diffusion_pytorch_model"


# ------------------------------------------------------------------------------------------------------- UNet pipelines


class UNetTeacher(nn.Module, Generator, Denoiser):
    """A `UNet2DModel` with its own noise schedule and prediction type. It samples as its own pipeline does."""

    signal: Tensor  # alphas_cumprod

    def __init__(self, folder: Path, flag: str, with_weights: bool = True) -> None:
        super().__init__()
        model_file = _first_file(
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

        schedule_file = _first_file(folder, "scheduler/scheduler_config.json", "scheduler_config.json")
        if not schedule_file:
            raise UserError(
                f"{flag} {folder} has no scheduler_config.json. Give the whole pipeline, not its UNet alone."
            )
        self.schedule = schedule = files.read_json(schedule_file)
        self.prediction = schedule.get("prediction_type", "epsilon")
        if "beta_schedule" not in schedule or self.prediction not in ("epsilon", "sample", "v_prediction"):
            raise UserError(f"{flag} {folder} uses {schedule.get('_class_name')}, which is no DDPM noise schedule.")
        self._choose_samplers()
        self.config_files = {"config.json": model_file, "scheduler_config.json": schedule_file}
        self.weight_files = weight_files(model_file.parent)

        from diffusers import DDPMScheduler, UNet2DModel

        self.unet: Any
        if with_weights:
            self.unet = load(kind, model_file.parent, flag)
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
        if isinstance(size, int):
            size = (size, size)
        shape = (config["in_channels"], *size)
        classes = [str(label) for label in range(config["num_class_embeds"] or 0)]
        self.space = Space(Pixels(shape), classes, licences=privacy.licences_of_card(folder))

    def _choose_samplers(self) -> None:
        """Sets the samplers, and among them the `_published` ones, which follow the scheduler's config as it is.

        diffusers' pipelines take a DDPM config for DDIM too. Another scheduler's config says only what the noise is.
        """
        kind = self.schedule.get("_class_name", CLASSES["ddpm"])
        self.samplers = SAMPLERS
        self.defaults = Sampling(steps=50, sampler="ddim")
        self._published: tuple[str, ...] = ()
        if kind in (CLASSES["ddpm"], CLASSES["ddim"]):
            self._published = SAMPLERS
            if self.schedule.get("timestep_spacing") == "linspace":  # DDIM is then refused at most step counts
                self.samplers = ("dpm", "ddim", "ddpm")
        elif kind == CLASSES["dpm"]:
            self._published = ("dpm",)
            self.defaults = Sampling(steps=50, sampler="dpm")

    def check_sampling(self, sampling: Sampling) -> None:
        """Refuses a number of DDIM steps that would leave noise in the samples.

        However far apart its timesteps lie, each step of diffusers' DDIM goes down by length // steps of them.
        """
        if sampling.sampler != "ddim" or "ddim" not in self._published:
            return
        timesteps = make_scheduler(sampling, self.schedule).timesteps
        stride = len(self.signal) // (sampling.steps or 1)
        gaps = len(timesteps) - 1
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
        if self.prediction == "v_prediction":
            return alpha * x - sigma * output
        return output

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        predict = functools.partial(self._predict, labels=batch.labels)
        if sampling.sampler in self._published:
            return follow(make_scheduler(sampling, self.schedule), predict, noise, rng, sampling)
        return run_scheduler(predict, noise, rng, sampling, self.schedule)


def _first_file(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


# --------------------------------------------------------------------------------------------------------- autoencoders


def diffusers_latents(folder: Path, image_shape: Sequence[int], device: torch.device | str = "cpu") -> Latents:
    """Returns the codec of the diffusers autoencoder in `folder`, for images of that shape."""
    kind = files.read_json(folder / "config.json").get("_class_name")
    if kind not in ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC"):
        raise UserError(f"--vae {folder} holds a {kind}. AutoencoderKL, AutoencoderTiny and AutoencoderDC are read.")
    vae = load(kind, folder, "--vae")
    weights = weight_files(folder)
    factor = 2 ** (len(vae.config.get("encoder_block_out_channels") or vae.config["block_out_channels"]) - 1)
    channels, height, width = image_shape
    if channels != vae.config["in_channels"] or height % factor or width % factor:
        raise UserError(
            f"--vae {folder} takes images with {vae.config['in_channels']} channels and sides that are multiples of "
            f"{factor}, and the data is {size_text(image_shape)}. Set --resolution and --channels to match."
        )
    model = _Standardised(vae)
    fingerprint = files.digest(files.digest_contents(weights), model.shift.tolist(), model.scale.tolist())
    carried = {f"autoencoder/{path.name}": path for path in (folder / "config.json", *weights)}
    return Latents(model.to(device), Pixels(image_shape), fingerprint, carried)


class _Standardised(nn.Module):
    """A diffusers autoencoder, with the shift and scale that its config asks for."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae
        config = vae.config
        shift = torch.tensor(config.get("latents_mean") or config.get("shift_factor") or 0.0)
        scale = config["scaling_factor"] / torch.tensor(config.get("latents_std") or 1.0)
        self.shift = nn.Buffer(shift.reshape(-1, 1, 1))
        self.scale = nn.Buffer(scale.reshape(-1, 1, 1))

    def _precision(self, x: Tensor) -> contextlib.AbstractContextManager[Any]:
        """Turns fp16 off for an autoencoder whose config says that it overflows. bf16 has the range of fp32."""
        overflows = self.vae.config.get("force_upcast") and job.precision == "fp16"
        return torch.autocast(x.device.type, enabled=False) if overflows else contextlib.nullcontext()

    def encode(self, x: Tensor) -> Tensor:
        return self.moments(x).chunk(2, dim=1)[0]

    def moments(self, x: Tensor) -> Tensor:
        """Returns the posterior's mean, and then its std as more channels. Only an AutoencoderKL's std is above 0."""
        with self._precision(x):
            output = self.vae.encode(x.float(), return_dict=False)[0]
        mean, std = (output, 0 * output) if isinstance(output, Tensor) else (output.mean, output.std)
        return torch.cat([(mean.float() - self.shift) * self.scale, std.float() * self.scale], dim=1)

    def decode(self, x: Tensor) -> Tensor:
        with self._precision(x):
            return self.vae.decode(x.float() / self.scale + self.shift, return_dict=False)[0]


# -------------------------------------------------------------------------------------------------------------- weights


def load(kind: str, folder: Path, flag: str) -> Any:
    """Loads the diffusers model of the class `kind` from its folder, with every tensor or not at all."""
    import diffusers

    weights = weight_files(folder)
    if not weights:
        how = "with its folder or Hub id as SOURCE, and then pass --vae vae"
        save = f"diffusers.{kind}.from_pretrained('SOURCE').save_pretrained('vae')"
        if kind == "UNet2DModel":
            how = "with the pipeline's folder or Hub id as SOURCE, and then give the folder pipeline"
            save = "diffusers.DiffusionPipeline.from_pretrained('SOURCE').save_pretrained('pipeline')"
        raise UserError(
            f"{flag} {folder} has no {_STEM}.safetensors. A .bin is a pickle, which can run code, and is never read. "
            f'If you trust it, convert it once, {how}:\n  python -c "import diffusers; {save}"'
        )
    try:
        with torch.random.fork_rng(devices=[]):  # loading must not shift the weights of a model made next
            model, report = getattr(diffusers, kind).from_pretrained(
                folder,
                variant="fp16" if ".fp16" in weights[-1].name else None,
                use_safetensors=True,
                low_cpu_mem_usage=False,
                output_loading_info=True,
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"{flag}: {weights[-1]} is damaged ({brief(error)}).") from None
    require_all(report, weights[-1])
    return model


def weight_files(folder: Path) -> list[Path]:
    """Returns one file, or shards and then their index. The fp16 variant counts only where there is nothing else."""
    for variant in ("", ".fp16"):
        if (whole := folder / f"{_STEM}{variant}.safetensors").is_file():
            return [whole]
        if (index := folder / f"{_STEM}.safetensors.index{variant}.json").is_file():
            return [*sorted(folder.glob(f"{_STEM}{variant}-*-of-*.safetensors")), index]
    return []


def require_all(report: dict[str, Any], source: Path) -> None:
    """Refuses a file that lacks tensors. diffusers only warns of them, and leaves them uninitialised."""
    if missing := sorted(report["missing_keys"]):
        other = f" It has others, such as {min(report['unexpected_keys'])}." if report["unexpected_keys"] else ""
        raise UserError(f"{source} lacks {len(missing)} of its model's tensors, such as {missing[0]}.{other}")
