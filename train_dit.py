"""Train a Diffusion Transformer (Peebles and Xie, arXiv 2212.09748) on images, latents, beatmaps or k-space.

A transformer over patches learns to undo noise, and is told the noise level and the class through the shifts, scales
and gates of its blocks. The 'paper' recipe is DDPM with a learned variance. The 'modern' one is flow matching with
Muon, and its network learns only what a Gaussian fit to the data's patches gets wrong.

    accelerate launch train_dit.py
    accelerate launch train_dit.py --data imagenet --resolution 256 --vae stabilityai/sd-vae-ft-ema --model DiT-XL/2
"""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import common  # noqa: F401  (first, for a Ctrl-C during the slow imports)

# isort: split
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from common import layers
from common.backend import command, flush, inference, start, tune
from common.checkpoint import Checkpoint
from common.config import DataConfig, Fraction, NonNegativeFloat, NonNegativeInt, RunConfig, Schedule, parse
from common.data import Data, open_data
from common.data.latents import encode_data
from common.ema import EMA
from common.errors import UserError, notice
from common.evaluation.features import Features, load_features
from common.interfaces import Batch, Denoiser, Generator, Sampling, Space
from common.layers import per_sample
from common.optim import learning_rate, make_optimizer
from common.rng import Rng
from common.run import Run
from common.schedulers import SAMPLERS, nearest_timestep, run_scheduler

# ---------------------------------------------------------------------------------------------------------- settings


@dataclass
class Config(DataConfig, RunConfig):
    FIXED = ("model", "recipe", "network", "tokens", "qk_norm", "prediction", "beta_schedule")
    FORMER = {"network": "plain", "tokens": 0, "sampler": "sde", "guidance_interval": ()}

    model: str = "DiT-Mini"
    """DiT-Nano, -Mini, -S, -B, -L, -XL or -DEPTHxWIDTHxHEADS; then /2 or any patch size, or none to suit the data."""
    vae: str = ""
    """Train on the latents of this autoencoder: a train_tae.py run or a diffusers model."""
    script: tuple[str, ...] = ()
    """The file to rebuild that autoencoder from, if its own script is gone."""
    label_dropout: Fraction = 0.1
    """Share of labels replaced by the null class, which guidance needs."""
    loss: Literal["mse", "l1"] = "mse"
    """Distance between prediction and target."""
    prediction: Literal["auto", "velocity", "sample"] = "auto"
    """modern: what the network outputs. 'auto' is the clean sample if it is plain, and a patch is large for it."""
    time_shift: tyro.conf.DisallowNone[float | None] = None
    """modern: mean of the logit of training times. Higher trains on more noise, and samples more finely there.
    Unset, it suits the network and the size of a sample."""
    qk_norm: tyro.conf.DisallowNone[bool | None] = None
    """Normalise queries and keys, which keeps attention steady at high learning rates. Unset, on for modern."""
    beta_schedule: Literal["linear", "cosine"] = "linear"
    """paper: the DDPM noise schedule."""

    max_steps: int = 1800
    batch_size: int = 64
    lr: float = 1.2e-2
    lr_schedule: Schedule = "linear"

    network: Literal["auto", "whitened", "plain"] = "auto"
    """modern: 'whitened' adds the Gaussian fit, a convolution in each MLP and an early output. 'auto' takes it for
    pictures and latents."""
    tokens: NonNegativeInt = 0
    """If --model has no patch size, take one that gives about this many tokens. 0 is 16 or 64, for a laptop."""
    align: str = ""
    """Align the hidden tokens with this network's features (REPA): a Hub vision model or a classifier run."""
    align_weight: NonNegativeFloat = 0.1
    """Weight of that loss."""
    internal_guidance: float = 1.3
    """whitened: samples follow early + this * (final - early) of the network's two outputs. 1 is the final alone."""
    sampler: Literal["shifted", "sde", "multistep", "euler"] = "shifted"
    """modern: the sampler that previews and this run's checkpoints use unless they are told otherwise."""
    guidance_interval: tuple[float, ...] = (0.0, 1.0)
    """modern: likewise, the noise levels LOW HIGH at which --guidance applies."""


RECIPES: dict[str, dict[str, Any]] = {
    "paper": dict(
        optimizer="adamw", lr=1e-4, lr_schedule="constant", warmup_steps=0, beta2=0.999, max_grad_norm=0.0, flip=True
    )
}

PRESETS = {  # depth, width, heads
    "DiT-Nano": (2, 32, 2),  # for smoke tests
    "DiT-Mini": (4, 128, 4),
    "DiT-S": (12, 384, 6),
    "DiT-B": (12, 768, 12),
    "DiT-L": (24, 1024, 16),
    "DiT-XL": (28, 1152, 16),
}


def dimensions(model: str) -> tuple[int, int, int, int]:
    """Depth, width, heads and patch size (0 if it is not given) of a name like DiT-S, DiT-S/2 or DiT-6x256x4/2."""
    match = re.fullmatch(r"(DiT-[A-Za-z]+|DiT-([1-9]\d*)x([1-9]\d*)x([1-9]\d*))(?:/([1-9]\d*))?", model)
    if not match or not (match[2] or match[1] in PRESETS):
        raise UserError(f"--model {model} is unknown. Choose from {', '.join(PRESETS)}, as in DiT-S or DiT-S/2.")
    depth, width, heads = PRESETS.get(match[1]) or map(int, match.group(2, 3, 4))
    if width % (4 * heads):
        raise UserError(f"--model {model}: the width must be a multiple of 4 times the number of heads.")
    return depth, width, heads, int(match[5] or 0)


def preset(model: str) -> dict[str, Any]:
    """The settings that suit a --model. The dataclass's own suit those that a laptop can train."""
    width = dimensions(model)[1]
    if width < 384:
        return {"lr": Config.lr * 128 / max(128, width)}
    return dict(
        lr=1e-3 if width < 768 else 5e-4 if width < 1024 else 3e-4, warmup_steps=1000, weight_decay=0.01,
        lr_schedule="wsd", batch_size=256, max_steps=200_000 if width < 768 else 400_000, save_every=5000,
        sample_every=5000, tokens=256, qk_norm=True, resolution="own",
    )  # fmt: skip


def settle(cfg: Config, space: Space) -> None:
    """Work out, in `cfg` itself, the settings that were left to the recipe and the data."""
    modern = cfg.recipe == "modern"
    can_whiten = modern and len(space.shape) == 3 and cfg.prediction != "sample"
    if cfg.network == "auto":  # the patches of k-space are too unlike each other for one Gaussian
        cfg.network = "whitened" if can_whiten and space.codec.describe()["kind"] != "kspace" else "plain"
    if cfg.network == "whitened" and not can_whiten:
        raise UserError("--network whitened does not combine with beatmaps, --recipe paper or --prediction sample.")
    if cfg.qk_norm is None:
        cfg.qk_norm = modern
    if cfg.time_shift is None:  # it takes more noise to drown a large sample
        cfg.time_shift = max(0.0 if cfg.network == "whitened" else 0.6, math.log(math.prod(space.shape) / 4096) / 2)


# ------------------------------------------------------------------------------------------------------------- model


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return x * (1 + scale) + shift


def make_norm(width: int, modern: bool) -> nn.Module:
    return layers.RMSNorm(width) if modern else nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)


class LocalSwiGLU(layers.SwiGLU):
    """Each token's gate also sees its eight neighbours, through a depthwise convolution."""

    def __init__(self, width: int, grid: tuple[int, ...]) -> None:
        super().__init__(width)
        hidden, self.grid = self.gate.out_features, grid
        self.convolution = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate(x).unflatten(1, self.grid).permute(0, 3, 1, 2)  # (B, hidden, rows, columns)
        gate = self.convolution(gate).permute(0, 2, 3, 1).flatten(1, 2)
        return self.down(F.silu(gate) * self.up(x))


def make_mlp(width: int, cfg: Config, grid: tuple[int, ...]) -> nn.Module:
    if cfg.recipe == "paper":
        return layers.MLP(width, approximate="tanh")
    return LocalSwiGLU(width, grid) if cfg.network == "whitened" else layers.SwiGLU(width)


class Block(nn.Module):
    """Attention and an MLP, each shifted, scaled and gated by the condition (adaLN-Zero)."""

    def __init__(self, width: int, heads: int, window: int, cfg: Config, grid: tuple[int, ...] = ()) -> None:
        super().__init__()
        modern = cfg.recipe == "modern"
        rms = modern and cfg.network != "whitened"
        self.heads, self.window = heads, window
        self.norm = make_norm(width, rms)
        self.qk_norm = make_norm(width // heads, rms) if cfg.qk_norm else nn.Identity()
        self.qkv = nn.Linear(width, 3 * width, bias=not modern)
        self.projection = nn.Linear(width, width, bias=not modern)
        self.mlp = make_mlp(width, cfg, grid)
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x: Tensor, condition: Tensor, rotary: Tensor | None) -> Tensor:
        modulation = self.modulation(condition).to(x.dtype)  # arithmetic on mixed types is slow on a CPU
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation[:, None].chunk(6, dim=-1)
        qkv = self.qkv(modulate(self.norm(x), shift, scale))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)  # each (B, tokens, heads, head width)
        q, k = self.qk_norm(q), self.qk_norm(k)
        if rotary is not None:
            q, k = layers.rotate(q, rotary), layers.rotate(k, rotary)
        x = x + gate * self.projection(layers.attention(q, k, v, self.window)).to(x.dtype)
        return x + mlp_gate * self.mlp(modulate(self.norm(x), mlp_shift, mlp_scale)).to(x.dtype)


class PatchEmbedding(nn.Module):
    """(B, C, H, W) <-> a token for each patch."""

    positions: Tensor

    def __init__(self, shape: tuple[int, ...], patch: int, width: int) -> None:
        super().__init__()
        self.window = 0  # how far attention reaches; 0 is everywhere
        self.shape, self.patch, self.values = shape, patch, shape[0] * patch**2
        self.grid: tuple[int, ...] = layers.patch_grid(shape, patch)
        self.linear = nn.Linear(self.values, width)
        self.register_buffer(
            "positions", layers.sincos_positions(layers.patch_grid(shape, patch), width), persistent=False
        )

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.linear(layers.patchify(x, self.patch)) + self.positions

    def assemble(self, tokens: Tensor) -> Tensor:
        return layers.unpatchify(tokens, self.patch, self.shape)


class PointEmbedding(nn.Module):
    """A beatmap's (B, 2, points) <-> a token for each point. The context is its time, distance and one-hot type."""

    def __init__(self, shape: tuple[int, ...], width: int, modern: bool) -> None:
        super().__init__()
        self.values, self.grid, self.window, self.modern = 2, shape[1:], shape[1], modern
        self.linear = nn.Linear(4 * 128 + 16 + 3 * modern, width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        time, distance, kind = context[..., 0], context[..., 1], context[..., 2:]
        numbers = torch.stack([x[:, 0] * 256, x[:, 1] * 192, time / 10, distance], dim=-1)  # x and y in pixels
        features = [layers.sinusoid(numbers, 128).flatten(2), kind]
        if self.modern:  # plain values too: distances are easier to work out from them than from sinusoids
            features = [features[0] / 8, kind * 4, x.mT * 8, distance[..., None] / 32]
        return self.linear(torch.cat(features, dim=-1))

    def assemble(self, tokens: Tensor) -> Tensor:
        return tokens.mT


def make_embedding(cfg: Config, space: Space) -> PatchEmbedding | PointEmbedding:
    """All that the network knows of the kind of data."""
    _, width, _, patch = dimensions(cfg.model)
    if len(space.shape) == 2:
        return PointEmbedding(space.shape, width, cfg.recipe == "modern")
    return PatchEmbedding(space.shape, patch or layers.suitable_patch(space.shape, width, cfg.tokens), width)


class Gaussian(nn.Module):
    """A Gaussian fit to the data's patches. Its flow has a closed form, so the network learns only the correction.

    Along each principal axis, the data x has some variance s, and z = (1 - t) x + t noise has (1 - t)^2 s + t^2. This
    is EDM's preconditioning for each axis apart, since a photograph's axes differ in variance a hundred thousandfold.
    """

    axes: Tensor
    variance: Tensor

    def __init__(self, values: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.eye(values))
        self.register_buffer("variance", torch.ones(values))

    def fit(self, patches: Tensor) -> None:
        patches = patches.flatten(0, 1).cpu().double()
        variance, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        self.axes.copy_(axes.float())
        self.variance.copy_(variance.clamp_min(1e-4).float())

    def forward(self, patches: Tensor, t: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The network's input, and the function that turns its output into a velocity. All are (B, tokens, values)."""
        t, s = per_sample(t, patches), self.variance
        total = (1 - t) ** 2 * s + t**2
        z = in_float32(patches, self.axes)
        expected = (t - (1 - t) * s) / total * z  # the velocity's mean, given z
        deviation = (s / total).sqrt()  # and how far it strays from that
        estimate = (1 - t) * s.sqrt() / total * z  # the mean of x / sqrt(s): what noise has drowned is left out
        return estimate, lambda output: in_float32(expected + deviation * output.float(), self.axes.T)


def in_float32(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrix. In bf16, the rounding of the strong axes would drown the faint ones."""
    with torch.autocast(x.device.type, enabled=False):
        return x.float() @ matrix


class DiT(nn.Module):
    """One of three networks: the paper's, modern's plain one with RMSNorm and rotary positions, or the whitened one."""

    rotary: Tensor | None

    def __init__(self, cfg: Config, space: Space) -> None:
        super().__init__()
        settle(cfg, space)
        depth, width, heads, _ = dimensions(cfg.model)
        paper, whitened = cfg.recipe == "paper", cfg.network == "whitened"
        plain = not paper and not whitened
        self.cfg, self.head_width = cfg, width // heads

        self.embedding = make_embedding(cfg, space)
        values, grid, window = self.embedding.values, self.embedding.grid, self.embedding.window
        if cfg.prediction == "auto":  # a narrow plain network cannot carry a large patch's noise through to its output
            cfg.prediction = "sample" if 4 * values >= width and not whitened else "velocity"
        self.time_embedding = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.label_embedding = nn.Embedding(space.num_classes + 1, width)  # the last is the null class
        rotary = layers.rotary_positions(grid, self.head_width) if plain else None
        self.register_buffer("rotary", rotary, persistent=False)

        self.blocks = nn.ModuleList(Block(width, heads, window, cfg, grid) for _ in range(depth))
        self.norm, self.modulation = make_norm(width, plain), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, 2 * values if paper else values)  # paper: noise and variance
        if whitened:
            self.gaussian = Gaussian(values)
            self.early_depth = max(1, round(0.3 * depth))
            self.early_modulation, self.early_output = nn.Linear(width, 2 * width), nn.Linear(width, values)

        layers.xavier(self)
        if paper:  # embeddings this small make a short run slow to heed the class
            for matrix in (self.label_embedding.weight, *(p for p in self.time_embedding.parameters() if p.ndim == 2)):
                nn.init.normal_(matrix, std=0.02)
        layers.zero(*(module for name, module in self.named_modules() if name.endswith(("modulation", "output"))))

    def head(self, tokens: Tensor, condition: Tensor, modulation: nn.Module, output: nn.Module) -> Tensor:
        shift, scale = modulation(condition).to(tokens.dtype)[:, None].chunk(2, dim=-1)
        return output(modulate(self.norm(tokens), shift, scale))

    def forward(self, x: Tensor, t: Tensor, labels: Tensor, context: Tensor) -> Tensor:
        """x is (B, *shape), and t is (B,) from 0 (clean) to 1000 (noise)."""
        time = self.time_embedding(layers.sinusoid(t, 256))
        if self.cfg.network == "whitened":  # unless the time is normalised, it outgrows the label and drowns it
            return self.whitened(x, t / 1000, F.silu(self.norm(time) + self.label_embedding(labels)))
        condition = F.silu(time + self.label_embedding(labels))
        tokens, rotary = self.embedding(x, context), self.rotary
        if rotary is not None and rotary.shape[1] != tokens.shape[1]:  # a whole beatmap, not a training window
            rotary = layers.rotary_positions(tokens.shape[1:2], self.head_width).to(x.device)
        for block in self.blocks:
            tokens = block(tokens, condition, rotary)
        return self.embedding.assemble(self.head(tokens, condition, self.modulation, self.output))

    def whitened(self, z: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        """The velocity. In training, the early output's follows as more channels; otherwise it guides the final one."""
        assert isinstance(self.embedding, PatchEmbedding)
        estimate, to_velocity = self.gaussian(layers.patchify(z, self.embedding.patch), t)
        tokens = self.embedding.linear(estimate) + self.embedding.positions
        for depth, block in enumerate(self.blocks, 1):
            tokens = block(tokens, condition, None)
            if depth == self.early_depth:
                early = self.head(tokens, condition, self.early_modulation, self.early_output).float()
        final = self.head(tokens, condition, self.modulation, self.output).float()
        outputs = [final, early] if self.training else [early + self.cfg.internal_guidance * (final - early)]
        return torch.cat([self.embedding.assemble(to_velocity(output)) for output in outputs], dim=1)


# ------------------------------------------------------------------------------------------------- the two processes


class Diffusion(nn.Module, Generator, Denoiser):
    """What the two recipes share: a network, label dropout, guidance, and a table of DDPM noise levels."""

    signal: Tensor

    def __init__(self, network: nn.Module, cfg: Config, space: Space) -> None:
        super().__init__()
        self.network, self.cfg, self.bounded = network, cfg, space.codec.bounded
        self.null, self.reads_data = space.num_classes, len(space.shape) == 2
        self.default_guidance = 1.0 if cfg.label_dropout else None
        self.betas = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
        if cfg.beta_schedule == "cosine":
            curve = torch.cos((torch.arange(1001, dtype=torch.float64) / 1000 + 0.008) / 1.008 * math.pi / 2) ** 2
            self.betas = (1 - curve[1:] / curve[:-1]).clamp_max(0.999)
        self.register_buffer("signal", (1 - self.betas).cumprod(0).float(), persistent=False)

    @property
    def blocks(self) -> list[nn.Module]:
        """The parts that --compile and --gradient_checkpointing apply to."""
        return [module for module in self.network.modules() if isinstance(module, Block)]

    def drop_labels(self, labels: Tensor, rng: Rng) -> Tensor:
        return torch.where(rng.uniform() < self.cfg.label_dropout, self.null, labels)

    def distance(self, error: Tensor) -> Tensor:
        """(B, ...) -> (B,)"""
        return (error.square() if self.cfg.loss == "mse" else error.abs()).flatten(1).mean(dim=1)

    def predict(self, x: Tensor, t: Tensor, batch: Batch, guidance: float | None = 1.0) -> Tensor:
        """The network's output, with classifier-free guidance on every channel but those of the variance."""
        if guidance is None or guidance == 1:
            return self.network(x, t, batch.labels, batch.context).float()
        labels = torch.cat([batch.labels, torch.full_like(batch.labels, self.null)])
        x2, t2, context2 = (torch.cat([part, part]) for part in (x, t, batch.context))
        wanted, free = self.network(x2, t2, labels, context2).float().chunk(2)
        channels = x.shape[1]
        return torch.cat([(free + guidance * (wanted - free))[:, :channels], wanted[:, channels:]], dim=1)


SHIFTED, SECOND_ORDER = ("shifted", "sde"), ("multistep", "shifted", "sde")  # among the flow's samplers


def guidance_at(t: float, t_next: float, sampling: Sampling) -> float | None:
    if sampling.guidance_interval:
        guided = sampling.guidance_interval[0] <= t <= sampling.guidance_interval[1]
    else:  # the rule of checkpoints that store no interval
        guided = t_next <= 0.6 or sampling.sampler not in SHIFTED
    return sampling.guidance if guided else 1.0


def renew(noise: Tensor, t: float, t_next: float, rng: Rng) -> Tensor:
    """Replace as much of the noise as DDPM's posterior does between these two times."""
    kept = t_next * (1 - t) / (t * (1 - t_next))
    return kept * noise + math.sqrt(1 - kept**2) * rng.normal(*noise.shape[1:])


class Flow(Diffusion):
    """The modern recipe: z = (1 - t) x + t noise moves with the velocity v = noise - x."""

    samplers = ("multistep", "euler", "shifted", "sde")

    def __init__(self, network: nn.Module, cfg: Config, space: Space) -> None:
        super().__init__(network, cfg, space)
        self.shift = 0.6 if cfg.time_shift is None else cfg.time_shift  # a network other than DiT leaves it unset
        if abs(self.shift) > 10:
            raise UserError(f"--time_shift {cfg.time_shift} leaves only one noise level. Use -10 to 10.")
        interval = cfg.guidance_interval
        if interval and not (len(interval) == 2 and 0 <= interval[0] <= interval[1] <= 1):
            raise UserError("--guidance_interval takes LOW and HIGH, in that order, from 0 (clean) to 1 (noise).")
        self.defaults = Sampling(20, self.default_guidance, cfg.sampler, interval)

    def velocity(self, z: Tensor, t: Tensor, batch: Batch, guidance: float | None = 1.0) -> Tensor:
        output = self.predict(z, 1000 * t, batch, guidance)
        if self.cfg.prediction == "sample":
            return (z - output) / per_sample(t, z)
        return output

    def loss(self, batch: Batch, rng: Rng) -> Tensor:
        x, noise = batch.x, rng.normal(*batch.x.shape[1:])
        t = torch.sigmoid(rng.normal() + self.shift)
        z = x + per_sample(t, x) * (noise - x)
        output = self.velocity(z, t, batch._replace(labels=self.drop_labels(batch.labels, rng)))
        error = output.unflatten(1, (-1, x.shape[1])) - (noise - x)[:, None]
        if self.cfg.prediction == "sample":  # dividing by a tiny t would let a few samples drown the rest
            error = error * per_sample(t / t.clamp_min(0.05), error)
        final, *early = (self.distance(each) for each in error.unbind(1))  # a whitened network has two outputs
        return (final + 0.5 * sum(early)).mean()

    def times(self, sampling: Sampling) -> list[float]:
        """From 1 down to 0. The shifted samplers take short steps where training spent its time."""
        steps, odds = sampling.steps or 1, math.exp(self.shift) if sampling.sampler in SHIFTED else 1
        return [odds * (steps - i) / (odds * (steps - i) + i) for i in range(steps + 1)]

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        z, t_before, v_before = noise, 1.0, noise
        for t, t_next in itertools.pairwise(self.times(sampling)):
            v = self.velocity(z, torch.full((len(z),), t).to(z.device), batch, guidance_at(t, t_next, sampling))
            slope = v  # Euler's
            if sampling.sampler in SECOND_ORDER and t < 1 and t_next > 0:  # Adams-Bashforth: v as it will be mid-step
                slope = v + (v - v_before) * ((t - t_next) / (t_before - t) / 2)
            x, noise = z - t * slope, z + (1 - t) * slope  # the two ends of the line through z
            if sampling.sampler == "sde":
                noise = renew(noise, t, t_next, rng)
            z, t_before, v_before = x + t_next * (noise - x), t, v
            flush()
        return z

    def denoise(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, guidance: float = 1.0) -> Tensor:
        t, z = sigma / (alpha + sigma), x / per_sample(alpha + sigma, x)
        return z - per_sample(t, z) * self.velocity(z, t, Batch(x, labels, x.new_zeros(len(x), 0)), guidance)


class DDPM(Diffusion):
    """The paper's recipe: x_t = sqrt(signal) x + sqrt(1 - signal) noise, with Nichol and Dhariwal's variance."""

    samplers = SAMPLERS
    posterior: Tensor

    def __init__(self, network: nn.Module, cfg: Config, space: Space) -> None:
        super().__init__(network, cfg, space)
        self.defaults = Sampling(250, self.default_guidance, "ddpm", (0.0, 1.0))
        signal = (1 - self.betas).cumprod(0)
        variance = self.betas * (1 - F.pad(signal[:-1], (1, 0), value=1.0)) / (1 - signal)  # of q(x_{t-1} | x_t, x)
        variance[0] = variance[1]  # it is 0, which has no logarithm
        slope = self.betas / ((1 - self.betas) * (1 - signal)).sqrt()  # how that mean moves with the noise
        table = torch.stack([variance.log(), self.betas.log(), slope], dim=1)
        self.register_buffer("posterior", table.float(), persistent=False)

    def loss(self, batch: Batch, rng: Rng) -> Tensor:
        x, noise, t = batch.x, rng.normal(*batch.x.shape[1:]), rng.integers(1000)
        signal = per_sample(self.signal[t], x)
        x_t = signal.sqrt() * x + (1 - signal).sqrt() * noise
        batch = batch._replace(labels=self.drop_labels(batch.labels, rng))
        predicted, v = self.predict(x_t, t, batch).chunk(2, dim=1)
        return (self.distance(predicted - noise) + self.bound(x, t, predicted.detach() - noise, v)).mean()

    def bound(self, x: Tensor, t: Tensor, noise_error: Tensor, v: Tensor) -> Tensor:
        """One term of the variational bound, in bits per value. It trains only v, the variance's place in its range."""
        low, high, slope = (per_sample(column, x) for column in self.posterior[t].unbind(1))
        log_variance = low + (v + 1) / 2 * (high - low)
        miss = slope * noise_error  # the true mean of x_{t-1} minus the model's
        kl = (log_variance - low - 1 + (low - log_variance).exp() + miss.square() * (-log_variance).exp()) / 2
        if self.bounded:  # at t = 0: the chance of the pixel's own one of 256 bins
            above, below = (
                (1 + torch.erf((miss + edge) * (-log_variance / 2).exp() / 2**0.5)) / 2 for edge in (1 / 255, -1 / 255)
            )
            chance = torch.where(x > 0.999, 1.0, above) - torch.where(x < -0.999, 0.0, below)
            last = -chance.clamp_min(1e-12).log()
        else:  # a density, over a bin of that width
            last = (log_variance + miss.square() * (-log_variance).exp() + math.log(2 * math.pi)) / 2 + math.log(127.5)
        return torch.where(per_sample(t, x) == 0, last, kl).flatten(1).mean(dim=1) / math.log(2)

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        config = {
            "beta_schedule": {"linear": "linear", "cosine": "squaredcos_cap_v2"}[self.cfg.beta_schedule],
            "variance_type": "learned_range",
            "clip_sample": self.bounded and sampling.sampler != "ddim",
        }
        low, high = sampling.guidance_interval or (0, 1)
        alpha, sigma = self.signal.sqrt(), (1 - self.signal).sqrt()
        levels = sigma / (alpha + sigma)  # the time at which a flow has as much noise

        def predict(x: Tensor, t: Tensor) -> Tensor:
            guided = (low, high) == (0, 1) or low <= levels[t[0]] <= high
            return self.predict(x, t, batch, sampling.guidance if guided else 1.0)

        return run_scheduler(predict, noise, rng, sampling, config)

    def denoise(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, guidance: float = 1.0) -> Tensor:
        t = nearest_timestep(self.signal, alpha, sigma)
        noise = self.predict(x, t, Batch(x, labels, x.new_zeros(len(x), 0)), guidance)[:, : x.shape[1]]
        return (x - per_sample(sigma, x) * noise) / per_sample(alpha, x)


def make_process(network: nn.Module, cfg: Config, space: Space) -> Flow | DDPM:
    return (Flow if cfg.recipe == "modern" else DDPM)(network, cfg, space)


def load(checkpoint: Checkpoint) -> Flow | DDPM:
    """How `common.sample`, `common.eval_fid` and `--teacher` rebuild this script's model."""
    cfg = checkpoint.settings(Config)
    return make_process(checkpoint.restore(DiT(cfg, checkpoint.space)), cfg, checkpoint.space)


# ---------------------------------------------------------------------------------------------------------- training


class Alignment(nn.Module):
    """REPA (Yu et al., arXiv 2410.06940): partway up, the tokens predict an encoder's view of the clean picture."""

    def __init__(self, model: DiT, encoder: Features, space: Space) -> None:
        super().__init__()
        if len(space.shape) != 3:
            raise UserError("--align compares pictures, and does not apply to beatmaps.")
        self.encode, self.grid = inference()(encoder.patches), model.embedding.grid
        features = self.encode(torch.zeros(1, *space.codec.image_shape).to(model.output.weight.device)).shape[1]
        self.projector = nn.Conv2d(model.output.in_features, features, 3, padding=1)
        self.tokens: list[Tensor] = []
        block = model.blocks[min(8, math.ceil(len(model.blocks) / 3)) - 1]
        block.register_forward_hook(lambda _, __, tokens: self.tokens.append(tokens))

    def forward(self, pictures: Tensor) -> Tensor:
        """The loss for the model's last forward pass, which was on `pictures` with noise."""
        y = F.interpolate(self.encode(pictures).float(), self.grid, mode="bilinear")  # (B, features, rows, columns)
        mean, variance = y.mean(dim=(2, 3), keepdim=True), y.var(dim=(2, 3), keepdim=True, correction=0)
        y = (y - 0.6 * mean) / (variance.sqrt() + 1e-6)  # what tells places apart matters most (iREPA)
        predicted = self.projector(self.tokens.pop().mT.unflatten(2, self.grid))
        return 1 - F.cosine_similarity(predicted.float(), y, dim=1).mean()


def make_model(cfg: Config, data: Data, device: torch.device) -> DiT:
    model = DiT(cfg, data.space).to(device)
    if isinstance(model.embedding, PatchEmbedding):
        patch, (rows, columns) = model.embedding.patch, model.embedding.grid
        notice(f"{cfg.model}: patch size {patch}, {rows * columns} tokens, {cfg.network} network.")
    if cfg.network == "whitened":
        count = max(16, min(1024, 2**24 // math.prod(data.space.codec.image_shape)))
        model.gaussian.fit(layers.patchify(data.head(count, spread=True).x, patch))
    return model


@command
def main() -> None:
    cfg = parse(Config, RECIPES, preset)
    accelerator = start(cfg)
    data = open_data(cfg)
    encoder = load_features(cfg.align, flag="--align") if cfg.align else None
    if cfg.vae:
        data = encode_data(data, cfg.vae, cfg.script, keep_pixels=bool(encoder))
    space, device = data.space, accelerator.device

    model = make_model(cfg, data, device)
    ema = EMA(model, cfg.ema_decay)
    generator = make_process(ema.model, cfg, space).to(device)
    flops = 3 * layers.count_flops(lambda: generator.loss(space.blank(1, device), Rng(0, device=device)))
    tune(make_process(model, cfg, space).blocks, cfg)
    trained: dict[str, Any] = {"model": model}
    if encoder:
        trained["alignment"] = Alignment(model, encoder, space).to(device)
    optimizer = make_optimizer(nn.ModuleDict(trained), cfg)
    trained = {name: accelerator.prepare(module) for name, module in trained.items()}
    process = make_process(trained["model"], cfg, space).to(device)
    run = Run(  # resumes if it can
        cfg, accelerator, data, flops=flops, ema=ema, optimizer=optimizer, **trained,
        trained_against=encoder.weights if encoder else "", identity={"align": encoder.weights} if encoder else {},
    )  # fmt: skip

    for step in run.steps():
        for batch, rng in run.microbatches(data):
            with accelerator.accumulate(*trained.values()):
                loss = process.loss(batch, rng)
                run.log(loss=loss)
                if encoder:  # beside latents, the context holds their pictures
                    pictures = batch.context / 127.5 - 1 if cfg.vae else space.codec.decode(batch.x)
                    align_loss = trained["alignment"](pictures)
                    run.log(align_loss=align_loss)
                    loss = loss + cfg.align_weight * align_loss
                accelerator.backward(loss)
        run.update(optimizer, lr=learning_rate(step, cfg))
        ema.update(step)
        if run.due(cfg.sample_every):
            run.preview(generator)
        if run.due(cfg.fid_every):
            run.score(generator)


if __name__ == "__main__":
    main()
