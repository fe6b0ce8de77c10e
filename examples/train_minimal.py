"""A whole flow-matching DiT: a network, an Euler sampler, a loss and the loop. Copy it to start a new kind of model.

The line z = (1 - t) x + t noise joins an image x, at t = 0, to Gaussian noise, at t = 1. The network predicts x from z,
which gives the velocity dz/dt = (z - x) / t. Sampling starts from noise, and follows that velocity back to t = 0.

    python examples/train_minimal.py
    python -m common.sample runs/minimal --guidance 2 --out samples.png
"""

import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parent.parent))  # so that it runs from a clone, uninstalled

from common import EMA, Checkpoint, Rng, Run, ddpm_betas, layers, learning_rate, make_optimizer, open_data
from common.backend import command, flush, start, trace, tune
from common.config import ImageConfig, PositiveInt, RunConfig, Schedule, parse
from common.interfaces import Batch, Denoiser, Generator, Point, Sampling, Space
from common.layers import modulate, normalize, per_sample


@dataclass(kw_only=True)
class Config(ImageConfig, RunConfig):  # each field is a flag, and --help lists the inherited ones too
    FIXED = ("depth", "heads", "patch_size")  # a resumed run cannot change these

    depth: PositiveInt = 4
    """Transformer blocks."""
    heads: PositiveInt = 4
    """Attention heads. The network's width is 32 times this."""
    patch_size: PositiveInt = 7
    """Each square of this many pixels a side becomes a token."""
    max_steps: int = 2200
    lr: float = 1e-2
    lr_schedule: Schedule = "linear"
    adamw_factor: float = 0.3


class Block(nn.Module):
    """Attention and an MLP, each shifted, scaled and gated by the time and the class (adaLN-Zero)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.mlp = layers.SwiGLU(width)
        self.modulation = nn.Linear(width, 6 * width)
        layers.zero(self.modulation)  # so that the block starts as the identity

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)[:, None].chunk(6, dim=-1)
        qkv = self.qkv(modulate(normalize(h), shift, scale))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)  # each (B, tokens, heads, 32)
        h = h + gate * self.projection(layers.attention(normalize(q), normalize(k), v))
        return h + mlp_gate * self.mlp(modulate(normalize(h), mlp_shift, mlp_scale))


class DiT(nn.Module, Generator, Denoiser):
    """A transformer over patches (arXiv 2212.09748). A Generator can be sampled and scored; a Denoiser can teach."""

    defaults = Sampling(steps=20, guidance=1.0, sampler="euler")
    samplers = ("euler",)

    def __init__(self, cfg: Config, space: Space) -> None:
        super().__init__()
        width = 32 * cfg.heads
        patch_values = space.shape[0] * cfg.patch_size**2
        self.patch_size = cfg.patch_size
        self.null_label = space.num_classes  # one more label, which means "no class"
        self.patch_embedding = nn.Linear(patch_values, width)
        self.positions = nn.Buffer(layers.sincos_positions(layers.patch_grid(space.shape, cfg.patch_size), width))
        self.time_embedding = nn.Linear(256, width)
        self.label_embedding = nn.Embedding(space.num_classes + 1, width)
        self.blocks = nn.ModuleList(Block(width, cfg.heads) for _ in range(cfg.depth))
        self.output = nn.Linear(width, patch_values)
        layers.zero(self.output)
        self.signal = nn.Buffer((1 - ddpm_betas("linear")).cumprod(0).float())  # DDPM's alpha^2, for students

    def forward(self, z: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        """The clean images that it predicts from z, (B, C, H, W), at the times t, (B,)."""
        time = normalize(self.time_embedding(layers.sinusoid(1000 * t, 256)))
        condition = nn.functional.silu(time + self.label_embedding(labels))
        h = self.patch_embedding(layers.patchify(z, self.patch_size)) + self.positions  # (B, tokens, width)
        for block in self.blocks:
            h = block(h, condition)
        return layers.unpatchify(self.output(normalize(h)).float(), self.patch_size, z.shape)

    def predict(self, z: Tensor, t: Tensor, labels: Tensor, guidance: float | None) -> Tensor:
        """Classifier-free guidance (arXiv 2207.12598): x(no class) + guidance (x(label) - x(no class))."""
        conditional = self(z, t, labels)
        if guidance is None or guidance == 1:
            return conditional
        unconditional = self(z, t, torch.full_like(labels, self.null_label))
        return unconditional + guidance * (conditional - unconditional)

    def denoise(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, guidance: float = 1.0) -> Tensor:
        """`predict` in DDPM's terms, for students and exports: x = alpha image + sigma noise = (alpha + sigma) z."""
        return self.predict(x / per_sample(alpha + sigma, x), sigma / (alpha + sigma), labels, guidance)

    def times(self, sampling: Sampling) -> list[float]:
        """Evenly spaced, from noise to the image. Exports build their own loop from this and `advance`."""
        return torch.linspace(1, 0, (sampling.steps or 1) + 1).tolist()

    def advance(self, now: Point, before: Point | None, t_next: float, rng: Rng, sampling: Sampling) -> Tensor:
        """Euler's step: z(t_next) = z(t) + (t_next - t) v."""
        return now.z + (t_next - now.t) * now.v

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        z = noise
        for t, t_next in pairwise(self.times(sampling)):
            x = self.predict(z, torch.full(z.shape[:1], t).to(z.device), batch.labels, sampling.guidance)
            z = self.advance(Point(z, t, v=(z - x) / t), None, t_next, rng, sampling)
            trace(x)  # for common.sample's --trajectory
            flush()  # ends the step's graph on a TPU
        return z


def flow_loss(model: nn.Module, batch: Batch, rng: Rng, null_label: int) -> Tensor:
    """Flow matching (arXiv 2210.02747): E |v - (noise - x)|^2, which is E |(model(z, t) - x) / t|^2."""
    x = batch.x
    noise = rng.normal(*x.shape[1:])  # rng draws a row for each image, the same on any number of devices
    t = torch.sigmoid(rng.normal() + 0.6)  # logit-normal times, shifted towards noise
    z = x + per_sample(t, x) * (noise - x)
    labels = torch.where(rng.uniform() < 0.1, null_label, batch.labels)  # guidance needs some without their class
    error = model(z, t, labels) - x
    return (error / per_sample(t, x).clamp_min(0.05)).square().mean()  # a tiny t would let one image drown the rest


def load(checkpoint: Checkpoint) -> DiT:
    """How `common.sample`, `common.eval_fid`, the exports and `--teacher` rebuild this script's model."""
    return checkpoint.restore(DiT(checkpoint.settings(Config), checkpoint.space))


@command
def main() -> None:
    cfg = parse(Config)
    cfg.only_with(False, "recipes, and this script has none", "recipe")  # warns if that inherited flag is typed
    accelerator = start(cfg)
    data = open_data(cfg)
    dit = DiT(cfg, data.space).to(accelerator.device)
    ema = EMA(dit, cfg.ema_decay)
    optimizer = make_optimizer(dit, cfg)  # Muon for the blocks' matrices, and AdamW for the rest
    tune(dit.blocks, cfg)  # applies --compile, --gradient_checkpointing and sharding
    model = accelerator.prepare(dit)
    run = Run(cfg, accelerator, data, model=model, ema=ema, optimizer=optimizer)  # resumes if it can

    for step in run.steps():  # logs and saves when that is due
        for batch, rng in run.microbatches(data):
            with accelerator.accumulate(model):
                loss = flow_loss(model, batch, rng, dit.null_label)
                accelerator.backward(loss)
            run.log(loss=loss)
        run.update(optimizer, lr=learning_rate(step, cfg))
        ema.update(step)
        if run.preview_due():
            run.preview(ema.model)
        if run.due(cfg.fid_every):
            run.score(ema.model)


if __name__ == "__main__":
    main()
