"""Train a transformer autoencoder (TAE; Emin Orhan, github.com/eminorhan/tae).

A ViT encodes each patch to a few numbers, and a second ViT decodes them. That trades tokens for channels, so that a
diffusion model can work on a grid as small as 4x4: `train_dit.py --vae` takes the checkpoint as it is. The `modern`
recipe lets neighbouring patches mix, and adds the absolute error to the squared one.

    accelerate launch train_tae.py
    accelerate launch train_tae.py --data 'shards/{0000..1023}.tar' --val_data val --model tae_patch16_vocab64_px256
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import common  # first, for a Ctrl-C during the slow imports

# isort: split
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import EMA, Checkpoint, Data, Rng, Run, layers, learning_rate, make_optimizer, open_data
from common.backend import autocast, command, inference, scalar, start, tune
from common.config import ImageConfig, NonNegativeFloat, PositiveInt, RunConfig, Schedule, ValidationConfig, parse
from common.errors import UserError
from common.interfaces import Batch, Generator, Sampling, Space

# ---------------------------------------------------------------------------------------------------------- settings


@dataclass(kw_only=True)
class Config(ValidationConfig, ImageConfig, RunConfig):
    FIXED = ("model", "recipe", "patch_size", "latent_dim", "network")

    model: str = "tae_mini"
    """tae_nano, tae_mini, or a published preset such as tae_patch16_vocab64_px256."""
    patch_size: PositiveInt | None = None
    """Unset, the preset's, or one that suits the data."""
    latent_dim: PositiveInt | None = None
    """Values per patch. Unset, the preset's, or a third of a patch's values, up to 32."""
    network: Literal["local", "plain"] = "local"
    """'local' has rotary positions, and a convolution in each gated MLP. The paper's is the 'plain' ViT."""

    loss: Literal["mse_l1", "spectral", "mse"] = "mse_l1"
    """'mse_l1' is MSE + L1 / 2. 'spectral' adds a loss on local spectra, from halfway. Arrays take 'mse'."""
    perceptual: str = ""
    """From halfway, match this frozen network's features: a Hub vision model or classifier run. It cannot score."""
    perceptual_weight: NonNegativeFloat = 2.0
    """Weight of that loss."""
    latent_noise: NonNegativeFloat = 0.0
    """Train the decoder on latents with noise of up to this times their size, so that it forgives a DiT's errors."""

    eval_every: int = 1000
    max_steps: int = 5000
    batch_size: int = 16
    lr: float = 5e-3
    lr_schedule: Schedule = "linear"
    conditional: bool = False


RECIPES: dict[str, dict[str, Any]] = {
    "paper": dict(
        network="plain", loss="mse", optimizer="adamw", lr=1e-4, min_lr=1e-5, lr_schedule="step", warmup_steps=0,
        weight_decay=0.05, max_grad_norm=0.0, crop="resized", flip=True, shuffle_buffer=10_000, batch_size=64,
        max_steps=2200, eval_every=500,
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


# ------------------------------------------------------------------------------------------------------------- model


def in_tiles(function: Callable[[Tensor, int, int], Tensor], x: Tensor, tile: tuple[int, int]) -> Tensor:
    """Apply function(tokens, rows, columns) to each tile of (B, rows, columns, width). The last may be smaller.

    Attention then never sees more of an image than it saw in training, and its cost grows only with the area.
    """

    def apply(tokens: Tensor) -> Tensor:
        rows, columns = tokens.shape[1:3]
        return function(tokens.flatten(1, 2), rows, columns).unflatten(1, (rows, columns))

    if x.shape[1:3] == tile:
        return apply(x)
    strips = []
    for strip in x.split(tile[0], dim=1):
        strips.append(torch.cat([apply(tokens) for tokens in strip.split(tile[1], dim=2)], dim=2))
    return torch.cat(strips, dim=1)


class LocalBlock(nn.Module):
    """Rotary attention, and a gated MLP whose gate sees a token's eight neighbours, on (B, rows, columns, width)."""

    def __init__(self, width: int, heads: int, tile: tuple[int, int]) -> None:
        super().__init__()
        self.heads = heads
        self.tile = tile
        hidden = 32 * round(width / 12)  # as many weights as a plain MLP of 4 times the width
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.convolution = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.down = nn.Linear(hidden, width, bias=False)
        rotary = layers.rotary_positions(tile, width // heads).unflatten(1, tile)
        self.rotary = nn.Buffer(rotary, persistent=False)

    def attend(self, qkv: Tensor, rows: int, columns: int) -> Tensor:
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        table = self.rotary[:, :rows, :columns].flatten(1, 2).to(q.dtype)
        return layers.attention(layers.rotate(q, table), layers.rotate(k, table), v)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.projection(in_tiles(self.attend, self.qkv(self.norm(x)), self.tile))
        h = self.mlp_norm(x)
        gate = self.convolution(self.gate(h).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x + self.down(F.silu(gate) * self.up(h))


class LocalViT(nn.Module):
    """One half of the modern autoencoder: (B, rows, columns, inputs) -> (B, rows, columns, outputs)."""

    def __init__(self, tile: tuple[int, int], inputs: int, outputs: int, preset: str, bias: bool) -> None:
        super().__init__()
        depth, width, heads, *_ = PRESETS[preset]
        self.embedding = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(LocalBlock(width, heads, tile) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.output = nn.Linear(width, outputs, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x).float()
        for block in self.blocks:
            x = block(x)
        return self.output(self.norm(x)).float()


class TAE(nn.Module, Generator):
    """Images are in [-1, 1], of any size. `encode` and `decode` use standardised (B, latent_dim, rows, columns)."""

    defaults = Sampling()
    reads_data = True
    any_size = True

    def __init__(self, cfg: Config, space: Space) -> None:
        super().__init__()
        self.shape = space.shape
        self.patch = patch_size(cfg, space)
        self.grid = layers.patch_grid(self.shape, self.patch)
        values = self.shape[0] * self.patch**2
        self.latent_dim = cfg.latent_dim or PRESETS[cfg.model][4] or max(1, min(32, values // 3))

        half: Any = LocalViT if cfg.network == "local" else ViT
        extent = self.grid if half is LocalViT else math.prod(self.grid)
        self.encoder = half(extent, values, self.latent_dim, cfg.model, bias=False)
        self.decoder = half(extent, self.latent_dim, values, cfg.model, bias=True)
        layers.xavier(self)
        if half is LocalViT:  # each block starts as the identity, and each image as gray
            layers.zero(self.decoder.output)
            for embedding in (self.encoder.embedding, self.decoder.embedding):
                nn.init.normal_(embedding.bias, std=0.5)  # or the first LayerNorm would lose each input's magnitude
            for block in (*self.encoder.blocks, *self.decoder.blocks):
                layers.zero(block.projection, block.down)

        self.bounded = space.codec.bounded  # images are; arrays come standardised
        mean = std = torch.full(self.shape[:1], 0.5)  # of pixels in [0, 1]: this changes nothing
        if cfg.recipe == "paper" and self.bounded:  # ImageNet's
            mean = torch.tensor([0.485, 0.456, 0.406])
            std = torch.tensor([0.229, 0.224, 0.225])
        mean, std = (x.reshape(self.shape[0], -1, 1).mean(1, keepdim=True) for x in (mean, std))  # gray averages them
        self.pixel_mean = nn.Buffer(2 * mean - 1, persistent=False)
        self.pixel_std = nn.Buffer(2 * std, persistent=False)
        self.latent_mean = nn.Buffer(torch.zeros(self.latent_dim))
        self.latent_std = nn.Buffer(torch.ones(self.latent_dim))

    @property
    def blocks(self) -> list[nn.Module]:
        """The parts that --compile and --gradient_checkpointing apply to."""
        return [*self.encoder.blocks, *self.decoder.blocks]

    def through(self, half: Any, tokens: Tensor, size: Sequence[int]) -> Tensor:
        """The encoder or the decoder, on the tokens of images of any size."""
        x = tokens.unflatten(1, layers.patch_grid(size, self.patch))
        return (half(x) if isinstance(half, LocalViT) else half.tiled(x, self.grid)).flatten(1, 2)

    def to_latents(self, images: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, tokens, latent_dim)"""
        patches = layers.patchify((images - self.pixel_mean) / self.pixel_std, self.patch)
        return self.through(self.encoder, patches, images.shape)

    def to_images(self, latents: Tensor, size: Sequence[int] = ()) -> Tensor:
        """`size` ends with the height and the width. Unset, they are those of training."""
        patches = self.through(self.decoder, latents, size or self.shape)
        return layers.unpatchify(patches, self.patch, size or self.shape) * self.pixel_std + self.pixel_mean

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        latents = self.to_latents(images)
        if noise is not None:  # in units of each image's latents, or the encoder would just outgrow it
            latents = latents + noise * (latents.square().mean(dim=(1, 2), keepdim=True) + 1e-12).sqrt()
        return self.to_images(latents, images.shape)

    def encode(self, images: Tensor) -> Tensor:
        z = (self.to_latents(images) - self.latent_mean) / self.latent_std
        return z.mT.unflatten(2, layers.patch_grid(images.shape, self.patch))

    def decode(self, latents: Tensor, size: Sequence[int] = ()) -> Tensor:
        """Unless `size` says otherwise, a grid other than that of training stands for whole patches."""
        if not size and latents.shape[2:] != self.grid:
            size = [side * self.patch for side in latents.shape[2:]]
        return self.to_images(latents.flatten(2).mT * self.latent_std + self.latent_mean, size)

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return self(batch.x)


def load(checkpoint: Checkpoint) -> TAE:
    """How `common.sample`, `common.eval_fid` and `--vae` rebuild this script's model."""
    return checkpoint.restore(TAE(checkpoint.settings(Config), checkpoint.space))


# -------------------------------------------------------------------------------------------------------------- loss


def feature_loss(network: "common.Features", images: Tensor, targets: Tensor) -> Tensor:
    """As in ViTok-v2: the mean over positions of 1 - cos(features of the image, features of the target)."""
    with autocast():
        features = network.patches(images)
        wanted = network.patches(targets)
    return 1 - F.cosine_similarity(features.float(), wanted.float(), dim=1).mean()


def detail_weight(step: int, cfg: Config) -> float:
    """The weight of the feature and spectral losses. It is 0 for half the run, so that the layout is learned first."""
    return min(1.0, max(0.0, (step - cfg.max_steps / 2) / 1000))


# ---------------------------------------------------------------------------------------------------------- training


def each_channel(images: Tensor, filters: Tensor, stride: int = 1) -> Tensor:
    """(B, C, H, W) and (filters, h, w) -> (B * C, filters, rows, columns)"""
    return F.conv2d(images.flatten(0, 1)[:, None], filters[:, None], stride=stride)


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """Each image's structural similarity (Wang et al., 2004), in Gaussian windows of 11 pixels."""
    side = min(11, *x.shape[2:])
    bell = torch.softmax(-((torch.arange(side, device=x.device) - (side - 1) / 2) ** 2) / (2 * 1.5**2), dim=0)
    x = (x + 1) / 2
    y = (y + 1) / 2
    with torch.autocast(x.device.type, enabled=False):  # a variance is a small difference of large numbers
        mx, my, squares, product = (each_channel(t, torch.outer(bell, bell)[None]) for t in (x, y, x**2 + y**2, x * y))
    brightness = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    structure = (2 * (product - mx * my) + 0.03**2) / (squares - mx**2 - my**2 + 0.03**2)
    return (brightness * structure).reshape(len(x), -1).mean(dim=1)


@inference()
def compare(tae: TAE, data: Data, batch_size: int) -> tuple[float, float]:
    """The mean squared error in [-1, 1] and the SSIM, with every image counted once at any process count."""

    def scores(x: Tensor) -> Tensor:
        y = tae(x)
        if tae.bounded:
            y = y.clamp(-1, 1)
        return torch.stack([(y - x).square().flatten(1).mean(dim=1), ssim(y, x)], dim=1)

    means = common.exact_mean(scores(batch.x) for batch in data.batches(batch_size))
    error, similarity = means.expand(2).tolist()
    return error, similarity


@inference()
def measure_latents(tae: TAE, data: Data, batch_size: int) -> tuple[Tensor, Tensor]:
    """Each channel's mean and std, over up to 2,048 images."""
    latents = (tae.to_latents(batch.x) for batch in data.batches(batch_size, 2048, spread=True))
    mean, square = common.exact_mean(torch.stack([z.mean(dim=1), z.square().mean(dim=1)], dim=1) for z in latents)
    return mean.float(), (square - mean**2).clamp_min(1e-8).sqrt().float()


@command
def main() -> None:
    cfg = parse(Config, RECIPES, preset)
    accelerator = start(cfg)
    data = open_data(cfg, arrays=True)
    data, validation = common.hold_out(cfg, data)
    space = data.space
    device = accelerator.device
    check_flags(cfg, space)
    network = common.load_features(cfg.perceptual, flag="--perceptual") if cfg.perceptual else None
    spectral = SpectralLoss(space.shape).to(device) if cfg.loss == "spectral" and space.codec.bounded else None

    tae = TAE(cfg, space).to(device)
    cfg.patch_size = tae.patch
    cfg.latent_dim = tae.latent_dim
    ema = EMA(tae, cfg.ema_decay)
    optimizer = make_optimizer(tae, cfg, muon=[p for block in tae.blocks for p in block.parameters() if p.ndim == 2])
    flops = 3 * layers.count_flops(lambda: ema.model(space.blank(1, device).x))
    tune(tae.blocks, cfg)
    model = accelerator.prepare(tae)
    run = Run(  # resumes if it can
        cfg, accelerator, data, flops=flops, model=model, ema=ema, optimizer=optimizer,
        trained_against=network.weights if network else (),
    )  # fmt: skip

    for step in run.steps():
        weight = detail_weight(step, cfg)
        detail = scalar(weight, device)
        for batch, rng in run.microbatches(data):
            with accelerator.accumulate(model):
                noise = None
                if cfg.latent_noise:
                    noise = cfg.latent_noise * rng.uniform(1, 1) * rng.normal(math.prod(tae.grid), tae.latent_dim)
                x = batch.x
                y = model(x, noise)
                loss = F.mse_loss(y / tae.pixel_std, x / tae.pixel_std)
                run.log(loss=loss)
                if cfg.loss == "mse_l1" and tae.bounded:
                    loss = loss + 0.5 * F.l1_loss(y, x)  # the squared error all but ignores faint textures
                if spectral and weight:
                    spectral_loss = spectral(y, x)
                    run.log(spectral_loss=spectral_loss)
                    loss = loss + detail * spectral_loss
                if network and weight:
                    perceptual_loss = feature_loss(network, y, x)
                    run.log(perceptual_loss=perceptual_loss)
                    loss = loss + detail * cfg.perceptual_weight * perceptual_loss
                accelerator.backward(loss)
        run.update(optimizer, lr=learning_rate(step, cfg))
        ema.update(step)
        if run.save_due() or run.due(cfg.eval_every):  # a validation may make this the best checkpoint
            mean, std = measure_latents(ema.model, data, run.inference_batch)
            for autoencoder in (tae, ema.model):
                autoencoder.latent_mean.copy_(mean)
                autoencoder.latent_std.copy_(std)
        if validation and run.due(cfg.eval_every):
            error, similarity = compare(ema.model, validation, run.inference_batch)
            if tae.bounded:  # the MSE of pixels in [0, 1]
                run.report("val_mse", val_mse=error / 4, val_psnr=common.psnr(error), val_ssim=similarity)
            else:  # a share of each channel's variance
                run.report("val_mse", val_mse=error)
        if run.due(cfg.sample_every):
            run.preview(ema.model, data=validation)
        if run.due(cfg.fid_every):
            run.score(ema.model)


# ===================================================================================================================
# That is all of the default method. Below are the settings that were left unset, the paper's ViT and the spectral loss.


def preset(model: str) -> dict[str, Any]:
    """The settings that suit a --model. Config's own defaults suit tae_mini."""
    if model not in PRESETS:
        raise UserError(f"--model {model} is unknown. Choose from {', '.join(PRESETS)}.")
    if model == "tae_nano":
        return dict(lr=3e-3, lr_schedule="wsd", batch_size=64, max_steps=2200, eval_every=500)
    if not model.endswith("px256"):
        return {}
    return dict(
        resolution="256", channels=3, lr=4e-4 if PRESETS[model][1] <= 1024 else 2e-4, lr_schedule="wsd",
        warmup_steps=2000, weight_decay=0.05, batch_size=256, max_steps=500_000, save_every=5000, sample_every=5000,
        eval_every=10_000,
    )  # fmt: skip


def patch_size(cfg: Config, space: Space) -> int:
    """By default, one that gives 16 tokens, or 64 if a token would hold more values than the network is wide."""
    _, width, _, of_preset, _ = PRESETS[cfg.model]
    patch = layers.suitable_patch(space.shape, width, tokens=16)
    if space.shape[0] * patch**2 > width:
        patch = layers.suitable_patch(space.shape, width, tokens=64)
    return cfg.patch_size or of_preset or patch


def check_flags(cfg: Config, space: Space) -> None:
    cfg.only_with(False, "a model that reads labels", "conditional")
    cfg.only_with(space.codec.bounded or cfg.loss == "mse", "images", "loss")
    cfg.only_with(cfg.perceptual, "--perceptual", "perceptual_weight")
    if cfg.perceptual and not space.codec.bounded:
        raise UserError("--perceptual compares images, and does not apply to arrays.")


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = layers.MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.projection(layers.attention(q, k, v))
        return x + self.mlp(self.mlp_norm(x))


class ViT(nn.Module):
    """One half of the paper's autoencoder: (B, tokens, inputs) -> (B, tokens, outputs)."""

    def __init__(self, tokens: int, inputs: int, outputs: int, preset: str, bias: bool) -> None:
        super().__init__()
        depth, width, heads, *_ = PRESETS[preset]
        self.embedding = nn.Linear(inputs, width)
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.output = nn.Linear(width, outputs, bias=bias)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        x = self.embedding(x) + (self.positions if positions is None else positions)
        for block in self.blocks:
            x = block(x)
        return self.output(self.norm(x)).float()

    def tiled(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        """On (B, rows, columns, inputs) of any size. Each tile of the training `grid` is an image of its own."""
        table = self.positions.unflatten(0, grid)
        return in_tiles(lambda tile, rows, columns: self(tile, table[:rows, :columns].flatten(0, 1)), x, grid)


class SpectralLoss(nn.Module):
    """Charbonnier's pixel loss, and the distance between the magnitudes of the spectra of overlapping 8x8 windows.

    Where the latents do not say how an edge or a texture lies, a pixel loss is lowest for a blur. Magnitudes ignore
    the phase, so they still ask for the right amount of detail.
    """

    waves: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.side = side = min(8, *shape[1:])
        taper = torch.sin(math.pi * (torch.arange(side) + 0.5) / side)
        window = torch.outer(taper, taper) / taper.square().sum()
        impulses = torch.eye(side**2).unflatten(1, (side, side))
        responses = torch.fft.rfft2((impulses - 1 / side**2) * window).flatten(1)  # less the window's mean brightness
        self.register_buffer("waves", torch.cat([responses.real, responses.imag], dim=1).T.unflatten(1, (side, side)))

    def magnitudes(self, images: Tensor) -> Tensor:
        """Their square roots, so that faint detail counts too."""
        real, imaginary = each_channel(images, self.waves, math.ceil(self.side / 2)).chunk(2, dim=1)
        return (real.square() + imaginary.square() + 1e-4).sqrt().sqrt()

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        pixels = ((images - targets).square() + 1e-4).sqrt().mean()
        return pixels + 5 * (self.magnitudes(images) - self.magnitudes(targets)).abs().mean()


if __name__ == "__main__":
    main()
