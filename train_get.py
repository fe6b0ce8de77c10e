"""Distil a diffusion model into a Generative Equilibrium Transformer (Geng, Pokle and Kolter, arXiv 2312.08639).

The teacher turns noise into samples once, offline, and a one-step student is regressed on those pairs. The student
injects the noise into a few blocks that are iterated as one function, so that it is deep with few parameters. Every
iteration is supervised (fixed-point correction).

    accelerate launch train_get.py --teacher runs/dit
    accelerate launch train_get.py --pairs cifar_pairs --model GET-T/2 --recipe paper
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import common  # first, for a Ctrl-C during the slow imports

# isort: split
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import EMA, Checkpoint, Data, Rng, Run, exact_mean, layers, learning_rate, make_optimizer, open_pairs
from common.backend import autocast, command, inference, start, tune
from common.config import NonNegativeInt, PositiveInt, RunConfig, parse
from common.errors import UserError, notice, require
from common.interfaces import Batch, Generator, Sampling, Space

# ---------------------------------------------------------------------------------------------------------- settings


@dataclass(kw_only=True)
class Config(RunConfig):
    FIXED = ("model", "start", "norm_eps")

    model: str = "GET-Mini"
    """GET-Nano, -Mini, -T, -M, -S, -B or GET-B/2+, or ViT-Mini, -S, -B, -L or -XL; then /2 or any patch size."""
    teacher: str = ""
    """A train_dit.py run or a diffusers UNet2DModel pipeline. Unset, runs/dit, or none with --pairs."""
    script: tuple[str, ...] = ()
    """The file to rebuild the teacher from, if its own script is gone."""
    guidance: float | None = None
    """The teacher's classifier-free guidance: unset, its own default. It is folded in, so the student needs none."""
    teacher_steps: PositiveInt | None = None
    """Steps of the teacher's deterministic sampler. Unset, the folder's own, or 8 for a default DiT, or 20 or 50."""
    pairs: str = ""
    """A folder of pairs to train on, or with --teacher to make them in. Unset, <output_dir>/pairs."""
    num_pairs: PositiveInt | None = None
    """Unset, all that the folder has, or 20,000 new ones."""

    loss: str = "l1"
    """l1, l2, lpips or dists; or a network that --features takes, for l1 plus a distance in its features."""
    iterations: PositiveInt = 2
    """How often the equilibrium blocks are applied, in training and by default in sampling."""
    start: Literal["injection", "noise"] = "injection"
    """The first state: the injection blocks' output, or unit noise."""
    correction: float = 0.8
    """Each iteration's loss is weighted by this, to the power of the iterations left."""
    solver: Literal["unroll", "least_residual", "fixed_point_iter", "anderson", "broyden"] = "unroll"
    """The last three are torchdeq's, with implicit gradients. Those read from the device at each iteration."""
    eval_every: NonNegativeInt = 500
    """Steps between measures of the error on held-out pairs."""

    norm_eps: float = 1e-5
    """The epsilon of each LayerNorm. The published weights have 1e-6."""

    max_steps: int = 2000
    lr: float = 3e-3


RECIPES: dict[str, dict[str, Any]] = {
    "paper": dict(
        optimizer="adamw", lr=1e-4, lr_schedule="constant", warmup_steps=0, beta2=0.999, max_grad_norm=0.0,
        batch_size=128, iterations=6, start="noise",
    ),
}  # fmt: skip

PRESETS = {  # injection depth, width, heads, equilibrium blocks, their MLP ratio
    "GET-Nano": (1, 32, 2, 1, 4),  # for smoke tests
    "GET-Mini": (1, 128, 4, 2, 4),
    "GET-T": (6, 256, 4, 3, 6),
    "GET-M": (6, 384, 6, 3, 6),
    "GET-S": (6, 512, 8, 3, 8),
    "GET-B": (1, 768, 12, 3, 12),
    "GET-B+": (6, 768, 12, 3, 8),  # written GET-B/2+
    "ViT-Mini": (4, 120, 4, 0, 0),  # GET-Mini's parameter count
    "ViT-S": (12, 384, 6, 0, 0),
    "ViT-B": (12, 768, 12, 0, 0),
    "ViT-L": (24, 1024, 16, 0, 0),
    "ViT-XL": (28, 1152, 16, 0, 0),
}


def split_name(model: str) -> tuple[str, int]:
    """The key in PRESETS and the patch size (0 if it is not given) of a name like GET-T, GET-T/2 or GET-B/2+."""
    name, slash, patch = model.removesuffix("+").partition("/")
    if model.endswith("+"):
        name += "+"
    if name not in PRESETS or (slash and not (patch.isdecimal() and int(patch) > 0)):
        raise UserError(f"--model {model} is unknown. Choose from {', '.join(PRESETS)}, as in GET-T or GET-T/2.")
    return name, int(patch or 0)


# ------------------------------------------------------------------------------------------------------------- model


class Block(nn.Module):
    """A pre-norm block whose queries, keys and values receive an injection."""

    def __init__(self, width: int, heads: int, ratio: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, eps)
        self.mlp_norm = nn.LayerNorm(width, eps)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = layers.MLP(width, ratio)

    def forward(self, z: Tensor, injection: Tensor | None) -> Tensor:
        qkv = self.qkv(self.norm(z))
        if injection is not None:
            qkv = qkv + injection
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        z = z + self.projection(layers.attention(q, k, v))
        return z + self.mlp(self.mlp_norm(z))


class GET(nn.Module, Generator):
    """With no equilibrium blocks, it is the ViT baseline."""

    def __init__(self, cfg: Config, space: Space) -> None:
        super().__init__()
        depth, width, heads, count, ratio = PRESETS[split_name(cfg.model)[0]]
        self.cfg = cfg
        self.shape = space.shape
        self.patch = patch_size(cfg, space)
        self.defaults = Sampling(steps=cfg.iterations if count else None)
        values = space.shape[0] * self.patch**2
        grid = layers.patch_grid(self.shape, self.patch)

        self.embedding = nn.Linear(values, width)
        self.positions = nn.Buffer(layers.sincos_positions(grid, width), persistent=False)
        self.label_embedding = nn.Embedding(space.num_classes, 3 * width) if space.classes else None
        self.injection_blocks = nn.ModuleList(Block(width, heads, 4, cfg.norm_eps) for _ in range(depth))
        self.injections = nn.ModuleList(nn.Linear(width, 3 * width, bias=False) for _ in range(count))
        self.equilibrium_blocks = nn.ModuleList(Block(width, heads, ratio, cfg.norm_eps) for _ in range(count))
        self.decoder = nn.Sequential(nn.LayerNorm(width, cfg.norm_eps), nn.Linear(width, values))
        layers.xavier(self)
        layers.zero(self.decoder[1])
        if self.label_embedding:
            nn.init.normal_(self.label_embedding.weight, std=0.02)

    @property
    def blocks(self) -> list[nn.Module]:
        """The parts that --compile and --gradient_checkpointing apply to."""
        return [*self.injection_blocks, *self.equilibrium_blocks, self.decoder]

    def inject(self, noise: Tensor, labels: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The injection blocks' output, and the function whose fixed point is the sample's state."""
        label = self.label_embedding(labels)[:, None] if self.label_embedding else None
        h = self.embedding(layers.patchify(noise, self.patch)) + self.positions  # (B, tokens, width)
        for block in self.injection_blocks:
            h = block(h, label)
        injections = [linear(h) if label is None else linear(h) + label for linear in self.injections]

        def function(z: Tensor) -> Tensor:
            for block, injection in zip(self.equilibrium_blocks, injections, strict=True):
                z = block(z, injection)
            return z

        return h, function

    def forward(self, noise: Tensor, labels: Tensor, start: Tensor | None, iterations: int) -> list[Tensor]:
        """The sample after each iteration in training, and after the last otherwise."""
        h, f = self.inject(noise, labels)
        states = [h]
        if self.equilibrium_blocks:
            states = self.iterate(f, h if start is None else start, iterations)
        return [layers.unpatchify(self.decoder(z).float(), self.patch, self.shape) for z in states]

    def iterate(self, f: Callable[[Tensor], Tensor], z: Tensor, iterations: int) -> list[Tensor]:
        """Approach the fixed point z* = f(z*), and return the states to decode."""
        solver = self.cfg.solver
        if solver not in ("unroll", "least_residual"):
            if solver == "anderson":  # it spends two iterations on starting, and until then returns its input
                iterations = max(3, iterations)
            options = dict(f_solver=solver, f_max_iter=iterations, b_solver=solver, b_max_iter=iterations, ift=True)
            deq = require("torchdeq", f"--solver {solver}").get_deq(**options)
            return deq(f, z.float())[0]  # in its training mode, so that sampling takes the same steps
        states = [z]
        for _ in range(iterations):
            states.append(f(states[-1]))
        if solver == "least_residual" and not self.training:  # as the paper's code samples: the least residual
            path = torch.stack(states, dim=1)
            best = path.diff(dim=1).flatten(2).norm(dim=2).argmin(dim=1)
            return [path.take_along_dim(best[:, None, None, None] + 1, dim=1)[:, 0]]
        return states[1:] if self.training else states[-1:]

    def sample_start(self, rng: Rng) -> Tensor | None:
        """The first state, or None to start from the injection."""
        if self.cfg.start == "noise" and self.equilibrium_blocks:
            return rng.normal(*self.positions.shape)
        return None

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return self(noise, batch.labels, self.sample_start(rng), sampling.steps or 1)[-1]


def load(checkpoint: Checkpoint) -> GET:
    """How `common.sample` and `common.eval_fid` rebuild this script's model."""
    return checkpoint.restore(GET(checkpoint.settings(Config), checkpoint.space))


# -------------------------------------------------------------------------------------------------------------- loss


class Perceptual:
    """A distance in a frozen network: piq's 'lpips' or 'dists', or any that --features takes. Latents are decoded."""

    def __init__(self, cfg: Config, space: Space, device: torch.device) -> None:
        self.codec = space.codec
        self.is_piq = cfg.loss in ("lpips", "dists")
        self.network: Any
        if not self.is_piq:
            self.network = common.load_features(cfg.loss, cfg.inception_file, flag="--loss")
            return
        piq = require("piq", f"--loss {cfg.loss}")
        try:
            self.network = (piq.LPIPS if cfg.loss == "lpips" else piq.DISTS)().to(device).eval()
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"--loss {cfg.loss}: its weights could not be downloaded ({error}). "
                "Offline, use l1, l2, or a local network such as a classifier run."
            ) from None

    def __call__(self, samples: Tensor, targets: Tensor) -> Tensor:
        with autocast():
            images = self.codec.decode(samples)
            wanted = self.codec.decode(targets)
            if self.is_piq:
                images, wanted = (F.interpolate((x + 1) / 2, (224, 224), mode="bilinear") for x in (images, wanted))
                return self.network(images, wanted).float()
            features = self.network(images)[0].float()
            wanted_features = self.network(wanted)[0].float()
        scale = wanted_features.abs().mean(dim=1) + 1e-6  # so that any network's units will do
        return ((features - wanted_features).abs().mean(dim=1) / scale).mean()


def pair_loss(outputs: list[Tensor], target: Tensor, cfg: Config, perceptual: Perceptual | None) -> Tensor:
    """Fixed-point correction: sum_k w_k d(output_k, target) / sum_k w_k, with w_k = correction^(iterations left)."""
    distance: Any = F.mse_loss if cfg.loss == "l2" else F.l1_loss
    if perceptual and perceptual.is_piq:
        distance = perceptual
    weights = [cfg.correction**left for left in reversed(range(len(outputs)))]
    terms = [weight * distance(output, target) for weight, output in zip(weights, outputs, strict=True)]
    loss = torch.stack(terms).sum() / sum(weights)
    if perceptual and not perceptual.is_piq:  # on the last iteration alone, since it is costly
        loss = loss + 0.1 * perceptual(outputs[-1], target)
    return loss


# ---------------------------------------------------------------------------------------------------------- training


def teacher_sampling(teacher: Generator) -> Sampling:
    """How new pairs are made: by a deterministic sampler, so that a sample is a function of its noise."""
    for sampler, steps in (("whitened", 8), ("shifted", 20)):  # whatever its own default: a converted SiT's is 250
        if sampler in teacher.samplers:
            return replace(teacher.defaults, sampler=sampler, steps=steps)
    return replace(teacher.defaults, sampler=teacher.samplers[0], steps=50)


@inference()
def imitate(model: GET, batch: Batch, positions: Sequence[int]) -> Tensor:
    """The student's samples from the noise of some pairs."""
    rng = Rng(0, "held out", positions=positions, device=batch.x.device)
    return model.generate(batch.noise, batch, rng, model.defaults)


def held_out_error(model: GET, pairs: Data, batch_size: int, device: torch.device) -> float:
    """The mean absolute difference from the teacher's samples."""
    errors = []
    for positions, raw in pairs.shares(batch_size):
        if raw:
            batch = pairs.prepare(raw, device)
            errors.append((imitate(model, batch, positions) - batch.x).abs().flatten(1).mean(dim=1))
    return float(exact_mean(errors))


@command
def main() -> None:
    cfg = parse(Config, RECIPES, preset)
    check_flags(cfg)
    accelerator = start(cfg)
    device = accelerator.device
    folder = Path(cfg.pairs or f"{cfg.output_dir}/pairs")

    # Whatever can be refused comes before the pairs are made, which can take hours.
    teacher = None
    if cfg.pairs and not cfg.teacher:
        space = open_pairs(folder, cfg.num_pairs, cfg.script)[0].space
    else:
        teacher = common.load_teacher(cfg.teacher or "runs/dit", cfg.script)
        space = teacher.space
        asked = Sampling(cfg.teacher_steps, cfg.guidance)
        usual = teacher_sampling(teacher.model)
        cfg.guidance = common.check_pairs(teacher, folder, asked, usual)["sampling"]["guidance"]
        notice(f"The teacher's guidance is {cfg.guidance:g}.")

    get = GET(cfg, space).to(device)
    perceptual = None if cfg.loss in ("l1", "l2") else Perceptual(cfg, space, device)
    ema = EMA(get, cfg.ema_decay)
    hidden = [*get.injection_blocks, *get.injections, *get.equilibrium_blocks]
    optimizer = make_optimizer(get, cfg, muon=[p for layer in hidden for p in layer.parameters() if p.ndim == 2])
    blank = space.blank(1, device)
    flops = layers.count_flops(lambda: ema.model(blank.x, blank.labels, None, cfg.iterations))
    notice(f"{cfg.model}: {flops // 2:,} multiply-adds per sample.")
    tune(get.blocks, cfg)
    model = accelerator.prepare(get)
    against = perceptual.network.weights if perceptual and not perceptual.is_piq else ()  # it may then not score
    run = Run(
        cfg, accelerator, space, flops=3 * flops, trained_against=against, model=model, ema=ema, optimizer=optimizer
    )
    if teacher:
        common.make_pairs(teacher, folder, cfg.num_pairs, asked, cfg.seed, usual)
        del teacher
    data, held_out = open_pairs(folder, cfg.num_pairs, space=space)

    for step in run.steps():
        for batch, rng in run.microbatches(data):  # batch.x is the teacher's sample
            with accelerator.accumulate(model):
                outputs = model(batch.noise, batch.labels, get.sample_start(rng), cfg.iterations)
                loss = pair_loss(outputs, batch.x, cfg, perceptual)
                accelerator.backward(loss)
            run.log(loss=loss)
        run.update(optimizer, lr=learning_rate(step, cfg))
        ema.update(step)
        if run.due(cfg.eval_every):
            run.report(held_out_l1=held_out_error(ema.model, held_out, run.inference_batch, device))
        if run.preview_due():
            shown = held_out.head(40)
            run.log_panels(shown.x, imitate(ema.model, shown, range(len(shown.x))))  # the teacher on the left
        if run.due(cfg.fid_every):
            run.score(ema.model)


# ===================================================================================================================
# That is all of the method. Below is how its settings follow from the model's size and from the data.


def preset(model: str) -> dict[str, Any]:
    """The settings that suit a --model. Config's own defaults suit the small ones."""
    width = PRESETS[split_name(model)[0]][1]
    if width <= 128:
        return {}
    lr = 1e-3
    if width > 384:
        lr = 5e-4 if width <= 768 else 3e-4
    return dict(
        lr=lr, warmup_steps=1000, batch_size=128, iterations=6,
        max_steps=800_000, save_every=10_000, sample_every=10_000, eval_every=10_000,
    )  # fmt: skip


def patch_size(cfg: Config, space: Space) -> int:
    """By default, one that gives 16 tokens, or 64 if a token would hold more values than the network is wide."""
    name, given = split_name(cfg.model)
    width = PRESETS[name][1]
    patch = layers.suitable_patch(space.shape, width, tokens=16)
    if space.shape[0] * patch**2 > width:
        patch = layers.suitable_patch(space.shape, width, tokens=64)
    return given or patch


def check_flags(cfg: Config) -> None:
    iterates = PRESETS[split_name(cfg.model)[0]][3] > 0
    unrolled = cfg.solver in ("unroll", "least_residual")
    cfg.only_with(cfg.teacher or not cfg.pairs, "--teacher", "guidance", "teacher_steps")
    cfg.only_with(iterates, "equilibrium blocks", "iterations", "start", "correction", "solver")
    cfg.only_with(unrolled and cfg.iterations > 1, "several unrolled --iterations", "correction")


if __name__ == "__main__":
    main()
