"""Train a transformer autoencoder (TAE; Emin Orhan, github.com/eminorhan/tae).

A ViT encodes each patch to a few numbers, and a second ViT decodes them, under a plain squared error. It trades
tokens for channels, so that a diffusion model can work on a grid as small as 4x4. The checkpoint carries the
latents' mean and deviation, and `train_dit.py --vae` takes it as it is.

    accelerate launch train_tae.py
    accelerate launch train_tae.py --data 'shards/{0000..1023}.tar' --val_data val --model tae_patch16_vocab64_px256
"""

import math
from dataclasses import dataclass
from typing import Any

import common  # noqa: F401  (first, for a Ctrl-C during the slow imports)

# isort: split
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import layers
from common.backend import command, inference, start, tune
from common.checkpoint import Checkpoint
from common.codecs import psnr
from common.config import ImageConfig, NonNegativeInt, PositiveInt, RunConfig, parse
from common.data import Data, open_data, open_validation
from common.ema import EMA
from common.errors import UserError
from common.interfaces import Batch, Generator, Sampling, Space
from common.logs import exact_mean
from common.optim import learning_rate, make_optimizer
from common.rng import Rng
from common.run import Run

# ---------------------------------------------------------------------------------------------------------- settings


@dataclass
class Config(ImageConfig, RunConfig):
    FIXED = ("model", "recipe", "patch_size", "latent_dim")

    model: str = "tae_mini"
    """tae_nano, tae_mini, or a published preset such as tae_patch16_vocab64_px256."""
    patch_size: PositiveInt | None = None
    """Unset, the preset's, or one that suits the data."""
    latent_dim: PositiveInt | None = None
    """Values per patch. Unset, the preset's, or a third of a patch's values, up to 32."""
    val_data: str = ""
    """Images to validate on. Unset, the held-out split of --data."""
    eval_every: NonNegativeInt = 500
    """Steps between validations. The best checkpoint is kept as checkpoints/best."""

    max_steps: int = 2200
    lr: float = 3e-3
    conditional: bool = False


RECIPES: dict[str, dict[str, Any]] = {
    "paper": dict(
        optimizer="adamw", lr=1e-4, min_lr=1e-5, lr_schedule="step", warmup_steps=0, weight_decay=0.05,
        max_grad_norm=0.0, crop="resized", flip=True, shuffle_buffer=10_000,
    ),
}  # fmt: skip

PRESETS = {  # depth of each half, width, heads, patch size, values per patch; 0 suits the data
    "tae_nano": (1, 32, 2, 0, 0),  # for smoke tests
    "tae_mini": (2, 128, 4, 0, 0),
    **{
        f"tae_patch{patch}_vocab{values}_px256": (depth, width, heads, patch, values)
        for patch, depth, width, heads in (
            (16, 15, 1024, 16),
            (32, 18, 2048, 32),
            (64, 21, 2560, 32),
            (128, 22, 2560, 32),
        )
        for values in (patch**2 // 16, patch**2 // 4, patch**2)
    },
}


def preset(model: str) -> dict[str, Any]:
    """The settings that suit a --model. The dataclass's own suit the small ones."""
    if not model.endswith("px256") or model not in PRESETS:
        return {}
    return dict(
        resolution="256", channels=3, lr=4e-4 if PRESETS[model][1] <= 1024 else 2e-4, warmup_steps=2000,
        weight_decay=0.05, batch_size=256, max_steps=500_000, save_every=5000, sample_every=5000, eval_every=10_000,
    )  # fmt: skip


# ------------------------------------------------------------------------------------------------------------- model


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.mlp_norm = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.qkv, self.projection, self.mlp = nn.Linear(width, 3 * width), nn.Linear(width, width), layers.MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.projection(layers.attention(q, k, v))
        return x + self.mlp(self.mlp_norm(x))


class ViT(nn.Module):
    """One half of the autoencoder: (B, tokens, inputs) -> (B, tokens, outputs)."""

    def __init__(self, tokens: int, inputs: int, outputs: int, preset: str, bias: bool) -> None:
        super().__init__()
        depth, width, heads, *_ = PRESETS[preset]
        self.embedding, self.positions = nn.Linear(inputs, width), nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm, self.output = nn.LayerNorm(width, eps=1e-6), nn.Linear(width, outputs, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.output(self.norm(x)).float()


class TAE(nn.Module, Generator):
    """Images are in [-1, 1]. `encode` and `decode` use standardised latents of (B, latent_dim, rows, columns)."""

    defaults, reads_data = Sampling(), True
    pixel_mean: Tensor
    pixel_std: Tensor
    latent_mean: Tensor
    latent_std: Tensor

    def __init__(self, cfg: Config, space: Space) -> None:
        super().__init__()
        _, width, _, patch, latent_dim = PRESETS[cfg.model]
        self.shape, self.patch = space.shape, cfg.patch_size or patch or layers.suitable_patch(space.shape, width)
        self.grid, values = layers.patch_grid(self.shape, self.patch), self.shape[0] * self.patch**2
        self.latent_dim = cfg.latent_dim or latent_dim or max(1, min(32, values // 3))
        tokens = self.grid[0] * self.grid[1]
        self.encoder = ViT(tokens, values, self.latent_dim, cfg.model, bias=False)
        self.decoder = ViT(tokens, self.latent_dim, values, cfg.model, bias=True)
        layers.xavier(self)

        self.bounded = space.codec.bounded  # pictures are; arrays come standardised
        mean = std = torch.full(self.shape[:1], 0.5)  # of pixels in [0, 1]: this changes nothing
        if cfg.recipe == "paper" and self.bounded:  # ImageNet's
            mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
        for name, value in (("pixel_mean", 2 * mean - 1), ("pixel_std", 2 * std)):
            self.register_buffer(name, value.reshape(self.shape[0], -1, 1).mean(1, keepdim=True), persistent=False)
        self.register_buffer("latent_mean", torch.zeros(self.latent_dim))
        self.register_buffer("latent_std", torch.ones(self.latent_dim))

    @property
    def blocks(self) -> list[nn.Module]:
        """The parts that --compile and --gradient_checkpointing apply to."""
        return [*self.encoder.blocks, *self.decoder.blocks]

    def to_latents(self, images: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, tokens, latent_dim)"""
        return self.encoder(layers.patchify((images - self.pixel_mean) / self.pixel_std, self.patch))

    def to_images(self, latents: Tensor) -> Tensor:
        return layers.unpatchify(self.decoder(latents), self.patch, self.shape) * self.pixel_std + self.pixel_mean

    def forward(self, images: Tensor) -> Tensor:
        return self.to_images(self.to_latents(images))

    def encode(self, images: Tensor) -> Tensor:
        return ((self.to_latents(images) - self.latent_mean) / self.latent_std).mT.unflatten(2, self.grid)

    def decode(self, latents: Tensor) -> Tensor:
        return self.to_images(latents.flatten(2).mT * self.latent_std + self.latent_mean)

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return self(batch.x)


def load(checkpoint: Checkpoint) -> TAE:
    """How `common.sample`, `common.eval_fid` and `--vae` rebuild this script's model."""
    return checkpoint.restore(TAE(checkpoint.settings(Config), checkpoint.space))


# ---------------------------------------------------------------------------------------------------------- training


@inference()
def validate(tae: TAE, data: Data, limit: int | None, batch_size: int) -> float:
    """The mean squared error in [-1, 1] over every image, each counted once at any process count."""
    top = 1 if tae.bounded else math.inf
    errors = (
        (tae(b.x).clamp(-top, top) - b.x).square().flatten(1).mean(dim=1)
        for b in data.batches(batch_size, limit, spread=True)
    )
    return float(exact_mean(errors))


@inference()
def measure_latents(tae: TAE, data: Data, batch_size: int) -> tuple[Tensor, Tensor]:
    """Each channel's mean and deviation, over up to 2,048 images."""
    latents = (tae.to_latents(batch.x) for batch in data.batches(batch_size, 2048, spread=True))
    mean, square = exact_mean(torch.stack([z.mean(dim=1), z.square().mean(dim=1)], dim=1) for z in latents)
    return mean.float(), (square - mean**2).clamp_min(1e-8).sqrt().float()


@command
def main() -> None:
    cfg = parse(Config, RECIPES, preset)
    if cfg.model not in PRESETS:
        raise UserError(f"--model {cfg.model} is unknown. Choose from {', '.join(PRESETS)}.")
    accelerator = start(cfg)
    data = open_data(cfg, arrays=True)
    validation, limit = open_validation(cfg, cfg.val_data, data)
    space, device = data.space, accelerator.device

    tae = TAE(cfg, space).to(device)
    cfg.patch_size, cfg.latent_dim = tae.patch, tae.latent_dim
    ema, optimizer = EMA(tae, cfg.ema_decay), make_optimizer(tae, cfg)
    flops = 3 * layers.count_flops(lambda: ema.model(space.blank(1, device).x))
    tune(tae.blocks, cfg)
    model = accelerator.prepare(tae)
    run = Run(cfg, accelerator, data, flops=flops, model=model, ema=ema, optimizer=optimizer)  # resumes if it can

    for step in run.steps():
        for batch, _ in run.microbatches(data):
            with accelerator.accumulate(model):
                loss = F.mse_loss(model(batch.x) / tae.pixel_std, batch.x / tae.pixel_std)
                accelerator.backward(loss)
            run.log(loss=loss)
        run.update(optimizer, lr=learning_rate(step, cfg))
        ema.update(step)
        if run.due(cfg.eval_every):
            error = validate(ema.model, validation, limit, run.inference_batch)
            # The MSE is of pixels in [0, 1], or of an array's channels as a share of their variance.
            scores = dict(val_mse=error / 4, val_psnr=psnr(error)) if tae.bounded else dict(val_mse=error)
            run.report("val_mse", **scores)
        if run.due(cfg.sample_every):
            run.preview(ema.model, data=validation)
        if run.due(cfg.fid_every):
            run.score(ema.model)
        if run.saving:
            mean, std = measure_latents(ema.model, data, run.inference_batch)
            for each in (tae, ema.model):
                each.latent_mean.copy_(mean)
                each.latent_std.copy_(std)


if __name__ == "__main__":
    main()
