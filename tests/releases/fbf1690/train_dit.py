"""Train a Diffusion Transformer (Peebles and Xie, arXiv 2212.09748) on images, latents, beatmaps or k-space.

A transformer over patches learns to undo noise, and is told the noise level and the class through the shifts, scales
and gates of its blocks. The 'paper' recipe is DDPM with a learned variance. The 'modern' one is flow matching, with
RMSNorm, SwiGLU, rotary positions and Muon.

    accelerate launch train_dit.py
    accelerate launch train_dit.py --data imagenet --resolution 256 --vae stabilityai/sd-vae-ft-ema --model DiT-XL/2
"""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import layers
from common.backend import command, flush, start, tune
from common.checkpoint import Checkpoint
from common.config import DataConfig, RunConfig, parse
from common.data import open_data
from common.data.latents import encode_data
from common.ema import EMA
from common.errors import UserError
from common.interfaces import Batch, Denoiser, Generator, Sampling, Space
from common.layers import per_sample
from common.optim import learning_rate, make_optimizer
from common.rng import Rng
from common.run import Run
from common.schedulers import SAMPLERS, nearest_timestep, run_scheduler

# ---------------------------------------------------------------------------------------------------------- settings


@dataclass
class Config(DataConfig, RunConfig):
    FIXED = ("model", "recipe", "qk_norm", "prediction", "beta_schedule")

    model: str = "DiT-Mini"
    """DiT-Nano, -Mini, -S, -B, -L, -XL or -DEPTHxWIDTHxHEADS; then /2 or any patch size, or none to suit the data."""
    vae: str = ""
    """Train on the latents of this autoencoder: a train_tae.py run or a diffusers model."""
    script: tuple[str, ...] = ()
    """The file to rebuild that autoencoder from, if its own script is gone."""
    label_dropout: float = 0.1
    """Share of labels replaced by the null class, which guidance needs."""
    loss: Literal["mse", "l1"] = "mse"
    """Distance between prediction and target."""
    prediction: Literal["auto", "velocity", "sample"] = "auto"
    """modern: what the network outputs. 'auto' is the clean sample when a patch is large for the model's width."""
    time_shift: float = 0.6
    """modern: mean of the logit of training times. Higher trains on more noise, and samples more finely there."""
    qk_norm: bool = False
    """modern: normalise queries and keys, which steadies large models at high learning rates."""
    beta_schedule: Literal["linear", "cosine"] = "linear"
    """paper: the DDPM noise schedule."""

    max_steps: int = 2000
    batch_size: int = 64
    lr: float = 5e-3


RECIPES: dict[str, dict[str, Any]] = {
    "paper": dict(
        optimizer="adamw", lr=1e-4, lr_schedule="constant", warmup_steps=0, beta2=0.999, max_grad_norm=0.0, flip=True
    ),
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


# ------------------------------------------------------------------------------------------------------------- model


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, x, 1 + scale)


def make_norm(width: int, modern: bool) -> nn.Module:
    return layers.RMSNorm(width) if modern else nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)


class Block(nn.Module):
    """Attention and an MLP, each shifted, scaled and gated by the condition (adaLN-Zero)."""

    def __init__(self, width: int, heads: int, window: int, cfg: Config) -> None:
        super().__init__()
        modern = cfg.recipe == "modern"
        self.heads, self.window = heads, window
        self.norm = make_norm(width, modern)
        self.qk_norm = make_norm(width // heads, modern) if cfg.qk_norm else nn.Identity()
        self.qkv, self.projection = (
            nn.Linear(width, 3 * width, bias=not modern),
            nn.Linear(width, width, bias=not modern),
        )
        self.mlp = layers.SwiGLU(width) if modern else layers.MLP(width, approximate="tanh")
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x: Tensor, condition: Tensor, rotary: Tensor | None) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)[:, None].chunk(6, dim=-1)
        qkv = self.qkv(modulate(self.norm(x), shift, scale))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)  # each (B, tokens, heads, head width)
        q, k = self.qk_norm(q), self.qk_norm(k)
        if rotary is not None:
            q, k = layers.rotate(q, rotary), layers.rotate(k, rotary)
        x = torch.addcmul(x, gate, self.projection(layers.attention(q, k, v, self.window)))
        return torch.addcmul(x, mlp_gate, self.mlp(modulate(self.norm(x), mlp_shift, mlp_scale)))


class PatchEmbedding(nn.Module):
    """(B, C, H, W) <-> a token for each patch."""

    positions: Tensor

    def __init__(self, shape: tuple[int, ...], patch: int, width: int) -> None:
        super().__init__()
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
        self.values, self.grid, self.modern = 2, shape[1:], modern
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


class DiT(nn.Module):
    rotary: Tensor | None

    def __init__(self, cfg: Config, space: Space) -> None:
        super().__init__()
        depth, width, heads, patch = dimensions(cfg.model)
        modern, is_sequence = cfg.recipe == "modern", len(space.shape) == 2
        self.head_width = width // heads

        self.embedding: PatchEmbedding | PointEmbedding
        if is_sequence:
            self.embedding = PointEmbedding(space.shape, width, modern)
        else:
            self.embedding = PatchEmbedding(space.shape, patch or layers.suitable_patch(space.shape, width), width)
        if cfg.prediction == "auto":  # a narrow model cannot carry a large patch's noise through to its output
            cfg.prediction = "sample" if 4 * self.embedding.values >= width else "velocity"
        self.time_embedding = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.label_embedding = nn.Embedding(space.num_classes + 1, width)  # the last is the null class
        self.blocks = nn.ModuleList(Block(width, heads, space.shape[1] * is_sequence, cfg) for _ in range(depth))
        self.norm, self.modulation = make_norm(width, modern), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, self.embedding.values * (1 if modern else 2))  # paper: noise and variance
        rotary = layers.rotary_positions(self.embedding.grid, self.head_width) if modern else None
        self.register_buffer("rotary", rotary, persistent=False)

        layers.xavier(self)
        if not modern:  # embeddings this small make a short run slow to heed the class
            for matrix in (self.label_embedding.weight, *(p for p in self.time_embedding.parameters() if p.ndim == 2)):
                nn.init.normal_(matrix, std=0.02)
        layers.zero(self.output, *(module for name, module in self.named_modules() if name.endswith("modulation")))

    def forward(self, x: Tensor, t: Tensor, labels: Tensor, context: Tensor) -> Tensor:
        """x is (B, *shape), and t is (B,) from 0 (clean) to 1000 (noise)."""
        condition = F.silu(self.time_embedding(layers.sinusoid(t, 256)) + self.label_embedding(labels))
        tokens, rotary = self.embedding(x, context), self.rotary
        if rotary is not None and rotary.shape[1] != tokens.shape[1]:  # a whole beatmap, not a training window
            rotary = layers.rotary_positions(tokens.shape[1:2], self.head_width).to(x.device)
        for block in self.blocks:
            tokens = block(tokens, condition, rotary)
        shift, scale = self.modulation(condition)[:, None].chunk(2, dim=-1)
        return self.embedding.assemble(self.output(modulate(self.norm(tokens), shift, scale)))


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


class Flow(Diffusion):
    """The modern recipe: z = (1 - t) x + t noise moves with the velocity v = noise - x."""

    samplers = ("multistep", "euler", "shifted", "sde")

    def __init__(self, network: nn.Module, cfg: Config, space: Space) -> None:
        super().__init__(network, cfg, space)
        if abs(cfg.time_shift) > 10:
            raise UserError(f"--time_shift {cfg.time_shift} leaves only one noise level. Use -10 to 10.")
        self.defaults = Sampling(steps=20, guidance=self.default_guidance, sampler="sde")

    def velocity(self, z: Tensor, t: Tensor, batch: Batch, guidance: float | None = 1.0) -> Tensor:
        output = self.predict(z, 1000 * t, batch, guidance)
        if self.cfg.prediction == "sample":
            return (z - output) / per_sample(t, z)
        return output

    def loss(self, batch: Batch, rng: Rng) -> Tensor:
        x, noise = batch.x, rng.normal(*batch.x.shape[1:])
        t = torch.sigmoid(rng.normal() + self.cfg.time_shift)
        z = x + per_sample(t, x) * (noise - x)
        error = self.velocity(z, t, batch._replace(labels=self.drop_labels(batch.labels, rng))) - (noise - x)
        if self.cfg.prediction == "sample":  # dividing by a tiny t would let a few samples drown the rest
            error = error * per_sample(t / t.clamp_min(0.05), x)
        return self.distance(error).mean()

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        steps, shifted = sampling.steps or 1, sampling.sampler in ("shifted", "sde")
        odds = math.exp(self.cfg.time_shift) if shifted else 1  # short steps where training spent its time
        times = [odds * (steps - i) / (odds * (steps - i) + i) for i in range(steps + 1)]
        z = previous = noise
        for i, (t, after) in enumerate(itertools.pairwise(times)):
            guidance = 1.0 if shifted and after > 0.6 else sampling.guidance  # guiding in heavy noise costs variety
            v = slope = self.velocity(z, torch.full((len(z),), t).to(z.device), batch, guidance)
            if (shifted or sampling.sampler == "multistep") and 0 < i < steps - 1:  # Adams-Bashforth
                slope = v + (v - previous) * ((t - after) / (times[i - 1] - t) / 2)
            x, noise = z - t * slope, z + (1 - t) * slope
            if sampling.sampler == "sde":  # renew the share of the noise that DDPM's posterior does
                kept = after * (1 - t) / (t * (1 - after))
                noise = kept * noise + math.sqrt(1 - kept**2) * rng.normal(*z.shape[1:])
            z, previous = x + after * (noise - x), v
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
        self.defaults = Sampling(steps=250, guidance=self.default_guidance, sampler="ddpm")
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
        return run_scheduler(lambda x, t: self.predict(x, t, batch, sampling.guidance), noise, rng, sampling, config)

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


@command
def main() -> None:
    cfg = parse(Config, RECIPES)
    accelerator = start(cfg)
    data = open_data(cfg)
    if cfg.vae:
        data = encode_data(data, cfg.vae, cfg.script)
    space, device = data.space, accelerator.device

    model = DiT(cfg, space).to(device)
    ema, optimizer = EMA(model, cfg.ema_decay), make_optimizer(model, cfg)
    generator = make_process(ema.model, cfg, space).to(device)
    flops = 3 * layers.count_flops(lambda: generator.loss(space.blank(1, device), Rng(0, device=device)))
    tune(make_process(model, cfg, space).blocks, cfg)
    model = accelerator.prepare(model)
    process = make_process(model, cfg, space).to(device)
    run = Run(cfg, accelerator, data, flops=flops, model=model, ema=ema, optimizer=optimizer)  # resumes if it can

    for step in run.steps():
        for batch, rng in run.microbatches(data):
            with accelerator.accumulate(model):
                loss = process.loss(batch, rng)
                accelerator.backward(loss)
            run.log(loss=loss)
        run.update(optimizer, lr=learning_rate(step, cfg))
        ema.update(step)
        if run.due(cfg.sample_every):
            run.preview(generator)
        if run.due(cfg.fid_every):
            run.score(generator)


if __name__ == "__main__":
    main()
