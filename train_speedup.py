"""Turn a diffusion model into a sampler of one step or a few.

A critic learns the score of the sampler's own samples at each noise level, and the sampler moves so that this score
agrees with the teacher's. Both start from the teacher's weights. SiD (Zhou et al., arXiv 2404.04057) matches the
finished samples, and HSIVI-SM (Yu et al., arXiv 2310.17153) each layer of a chain of noisy DDIM-like steps. Everything
works on x = alpha x0 + sigma noise with alpha^2 + sigma^2 = 1. Those two need no data. With --match, the sampler
learns instead to give real data's moments in a frozen network's features, which can pass the teacher.

    accelerate launch train_speedup.py --teacher runs/dit --nfe 1
    accelerate launch train_speedup.py --teacher runs/dit --nfe 1 --match timm/resnet18.a1_in1k
    accelerate launch train_speedup.py --teacher google/ddpm-cifar10-32 --nfe 10 --recipe paper
"""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import common  # first, for a Ctrl-C during the slow imports

# isort: split
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from common import EMA, Checkpoint, Pretrained, Rng, Run, layers, learning_rate, make_optimizer, nearest_timestep
from common.backend import add_up, autocast, command, flush, inference, start, tune
from common.config import NonNegativeFloat, PositiveInt, RunConfig, Schedule, parse
from common.errors import UserError, notice
from common.interfaces import Batch, Condition, Generator, Sampling, Space
from common.layers import per_sample

# ---------------------------------------------------------------------------------------------------------- settings


@dataclass
class Config(RunConfig):
    FIXED = ("method", "nfe", "grid", "eta", "noise_scale", "from_noise")

    teacher: str = "runs/dit"
    """A train_dit.py run, or a diffusers UNet2DModel pipeline: a folder or a Hub id."""
    script: tuple[str, ...] = ()
    """The files to rebuild the teacher and --student from, if their own scripts are gone."""
    guidance: float | None = None
    """The teacher's classifier-free guidance: unset, its own default. It is folded in, so the student needs none."""
    nfe: PositiveInt = 5
    """Network evaluations per sample."""
    grid: Literal["auto", "quadratic", "uniform"] = "uniform"
    """hsivi: spacing of the timesteps. 'auto' is uniform if the quadratic grid would start far from pure noise."""
    eta: float = 0.5
    """hsivi: noise in each layer, as in DDIM. Training needs some."""
    noise_scale: Literal["scalar", "pixel", "layer", "layer_pixel"] = "pixel"
    """hsivi: the learned factor on that noise: one number or one per pixel, shared or for each layer."""
    critic_steps: PositiveInt = 1
    """Critic updates per sampler update. A step is a critic update."""
    lr: float | None = None  # type: ignore[assignment]
    """The critic's peak learning rate: unset, a quarter of the teacher's own. With --match, the sampler's."""
    sampler_lr: NonNegativeFloat | None = None
    """The sampler's peak learning rate, on the same schedule. Unset, the teacher's or --student's over 12 or nfe^2."""

    max_steps: int = 600
    batch_size: int = 32
    optimizer: Literal["muon", "adamw", "amsgrad"] = "adamw"
    lr_schedule: Schedule = "linear"
    warmup_steps: int = 20
    beta1: float = field(default=0.0, kw_only=True)
    beta2: float = 0.999
    ema_decay: float = 0.999

    data: str | None = None
    """The pictures for --match, or a conditioned teacher's captions and conditioning images. Unset, the teacher's."""
    condition_data: str | None = None
    """Likewise, where its conditioning images are now."""

    method: Literal["sid", "hsivi"] = "sid"
    """The loss. --recipe paper has hsivi's."""
    student: str = ""
    """sid: a one-step model, such as a train_get.py run, to start from in place of the teacher's network."""
    from_noise: bool = True
    """hsivi: start a uniform grid from nearly pure noise at any --nfe. The published one does not below 4."""
    metadata: str = field(default="", kw_only=True)
    """Where the table of that data's labels, captions or conditioning images is now."""
    match: str = field(default="", kw_only=True)
    """Match real data in this network's features, in place of SiD's loss: a Hub vision model or a classifier run."""


RECIPES: dict[str, dict[str, Any]] = {
    "paper": dict(
        nfe=10, critic_steps=20, optimizer="amsgrad", lr=8e-5, sampler_lr=1.6e-5, beta2=0.999, warmup_steps=2500,
        lr_schedule="step", lr_period=3000, lr_factor=0.9, batch_size=128, max_steps=200_000, grid="auto", eta=0.2,
        from_noise=False, method="hsivi", beta1=0.9,
    ),
}  # fmt: skip

_HSIVI_FLAGS = ("grid", "eta", "noise_scale", "from_noise")


def preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that suit the method, from those that were typed or stored. The dataclass's own suit SiD."""
    implied = [] if "method" in given else [flag for flag in _HSIVI_FLAGS if flag in given]
    if implied and given.get("recipe") != "paper":
        notice(f"--{implied[0]} is a setting of HSIVI, so this run takes --method hsivi in place of the default, sid.")
    if implied or given.get("method") == "hsivi":
        return dict(
            method="hsivi", critic_steps=10, lr=3e-4, sampler_lr=2e-5, max_steps=2000, lr_schedule="wsd", beta1=0.9,
            beta2=0.95,
        )  # fmt: skip
    nfe = 1 if given.get("student") else Config.nfe
    if given.get("match"):
        return dict(nfe=nfe, max_steps=2500, optimizer="muon", momentum=0.5, adamw_factor=0.5, beta1=0.5, beta2=0.99)
    far = str(given.get("nfe", nfe)) in ("1", "2")  # from the teacher: a longer chain has less to learn
    return dict(nfe=nfe, max_steps=1500 if far else Config.max_steps)


def trained_at(model: Pretrained) -> float:
    """A diffusers pipeline does not record its learning rate, so it is taken to be DDPM's."""
    return model.checkpoint.settings(RunConfig).lr if model.checkpoint else 2e-4


def settle(cfg: Config, teacher: Pretrained, origin: Pretrained) -> tuple[float, float]:
    """Refuse settings that do not fit together, and work out the two rates, in `cfg` too."""
    if cfg.method == "hsivi" and cfg.student:
        raise UserError("--student needs --method sid, with --recipe modern.")
    if cfg.method == "sid" and (unused := [f for f in _HSIVI_FLAGS if getattr(cfg, f) != getattr(Config, f)]):
        raise UserError(f"--{unused[0]} is a setting of --method hsivi, as are those of --recipe paper.")
    if cfg.student and cfg.nfe != 1:
        raise UserError(f"--student takes one step, so leave out --nfe {cfg.nfe}.")
    if not 0 < cfg.eta <= 1:
        raise UserError(f"--eta {cfg.eta} must be at most 1, and above 0: the losses divide by each layer's noise.")
    if cfg.match:
        if (
            cfg.method == "hsivi"
            or cfg.guidance not in (None, 1)
            or cfg.critic_steps != 1
            or cfg.sampler_lr is not None
        ):
            raise UserError("--match has one --lr, and no critic. It takes no --guidance, --sampler_lr or HSIVI.")
        cfg.lr = trained_at(origin) / max(8, cfg.nfe**2) if cfg.lr is None else cfg.lr
        return 0.0, cfg.lr
    if cfg.max_steps < cfg.critic_steps:
        raise UserError(f"--max_steps is below --critic_steps {cfg.critic_steps}, so the sampler would never learn.")
    cfg.lr = trained_at(teacher) / 4 if cfg.lr is None else cfg.lr
    # The gradient passes through the whole chain, and a long one takes less.
    cfg.sampler_lr = trained_at(origin) / max(12, cfg.nfe**2) if cfg.sampler_lr is None else cfg.sampler_lr
    if cfg.guidance is None:
        cfg.guidance = 1.0 if teacher.model.defaults.guidance is None else teacher.model.defaults.guidance
    rates = f"--lr {cfg.lr:.3g} and --sampler_lr {cfg.sampler_lr:.3g}"
    notice(f"{cfg.method} for --nfe {cfg.nfe} at --guidance {cfg.guidance:g}, with {rates}.")
    return cfg.lr, cfg.sampler_lr


# ------------------------------------------------------------------------------------------------------------- model


def levels(signal: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The alpha and sigma of the teacher's timesteps that are closest to (1 - t) x0 + t noise."""
    signal = signal[nearest_timestep(signal, 1 - t, t)]
    return signal.sqrt(), (1 - signal).sqrt()


class NoisePredictor(nn.Module):
    """A denoiser in terms of the noise, which is the score times -sigma."""

    def __init__(self, denoiser: Any, guidance: float = 1.0) -> None:
        super().__init__()
        self.denoiser, self.guidance = denoiser, guidance

    def forward(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, context: Any = None) -> Tensor:
        return (x - per_sample(alpha, x) * self.clean(x, alpha, sigma, labels, context)) / per_sample(sigma, x)

    def clean(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, context: Any = None) -> Tensor:
        given = {"context": context} if isinstance(context, Condition) else {}
        guided = self.denoiser.denoise(x, alpha, sigma, labels, self.guidance, **given)
        if self.guidance == 1 or (interval := self.denoiser.defaults.guidance_interval) in (None, (), (0, 1)):
            return guided
        t = per_sample(sigma / (alpha + sigma), x)  # the teacher is guided at only some noise levels
        unguided = self.denoiser.denoise(x, alpha, sigma, labels, 1.0, **given)
        return torch.where((interval[0] <= t) & (t <= interval[1]), guided, unguided)


def check_steps(sampling: Sampling, nfe: int) -> None:
    if sampling.steps != nfe:
        raise UserError(f"--steps {sampling.steps}: this sampler was trained for {nfe}, and takes no other number.")


class Leaper(nn.Module, Generator):
    """SiD's sampler. It predicts the clean sample, noises that afresh to a lower level, and predicts again."""

    alpha: Tensor
    sigma: Tensor

    def __init__(self, denoiser: Any, cfg: Config) -> None:
        super().__init__()
        self.phi, self.nfe, self.defaults = NoisePredictor(denoiser), cfg.nfe, Sampling(steps=cfg.nfe)
        t = 0.75 * (1 - torch.arange(cfg.nfe) / cfg.nfe)  # from any higher, the first samples would be all alike
        for name, value in zip(("alpha", "sigma"), levels(denoiser.signal.cpu(), t), strict=True):
            self.register_buffer(name, value, persistent=False)

    def forward(self, noise: Tensor, batch: Batch, rng: Rng) -> Tensor:
        clean = torch.zeros_like(noise)
        for i, (alpha, sigma) in enumerate(zip(self.alpha, self.sigma, strict=True)):
            x = alpha * clean + sigma * (rng.normal(*noise.shape[1:]) if i else noise)
            clean = self.phi.clean(x, alpha.expand(len(x)), sigma.expand(len(x)), batch.labels, batch.context)
        return clean

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        check_steps(sampling, self.nfe)
        return self(noise, batch, rng)


# --------------------------------------------------------------------------------------------------------------- SiD


def draw_batch(space: Space, conditions: Any, rng: Rng) -> Batch:
    """Noise, with labels or with the conditions of random training samples."""
    context, noise = conditions.draw(rng) if conditions else None, rng.normal(*space.shape)
    return Batch(noise, space.labels_at(rng.uniform()), context or noise.new_zeros(len(noise), 0))


@dataclass
class SiD:
    """Score identity distillation. Its symbols are a flow's: t = sigma / (alpha + sigma)."""

    sampler: nn.Module  # outside its DDP wrapper
    teacher: NoisePredictor
    space: Space
    conditions: Any

    def draw(self, sampler: nn.Module, rng: Rng) -> tuple[Batch, Tensor, Tensor, Tensor]:
        """New samples with their labels and conditions, the same with noise, and its alpha and sigma."""
        batch = draw_batch(self.space, self.conditions, rng)
        batch = batch._replace(x=sampler(batch.x, batch, rng))
        alpha, sigma = levels(self.teacher.denoiser.signal, torch.sigmoid(0.69 + 1.6 * rng.normal()))
        noisy = per_sample(alpha, batch.x) * batch.x + per_sample(sigma, batch.x) * rng.normal(*self.space.shape)
        return batch, noisy, alpha, sigma

    @staticmethod
    def miss(network: nn.Module, batch: Batch, x: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
        """A network's estimate of the clean sample, minus the sample."""
        noise = network(x, alpha, sigma, batch.labels, batch.context)
        return (x - per_sample(sigma, x) * noise) / per_sample(alpha, x) - batch.x

    def critic_loss(self, critic: nn.Module, step: int, rng: Rng) -> Tensor:
        """Flow matching, on the sampler's own samples."""
        with inference():
            batch, x, alpha, sigma = self.draw(self.sampler, rng)
        t = sigma / (alpha + sigma)
        return (self.miss(critic, batch, x, alpha, sigma) / per_sample(t.clamp_min(0.05), x)).square().mean()

    def sampler_loss(self, sampler: nn.Module, critic: nn.Module, step: int, rng: Rng) -> Tensor:
        """SiD's loss at its alpha = 1. Gradients pass through the samples and the inputs of both networks.

        The Fisher divergence is the mean of (R - F)^2, and F moves with the samples. This loss gives that part of its
        gradient, and leaves out the part with F held still, which an imperfect critic spoils.
        """
        batch, x, alpha, sigma = self.draw(sampler, rng.at("sampler", step))
        R, F = (self.miss(network, batch, x, alpha, sigma) for network in (self.teacher, critic))
        weight = alpha / (alpha + sigma) / R.detach().abs().flatten(1).mean(dim=1).clamp_min(1e-5)
        return (per_sample(weight, x) * (R - F) * F).mean()


# ---------------------------------------------------------------------------------------------------------- training


def make_sampler(network: Any, cfg: Config, space: Space) -> "Leaper | Student | Sampler":
    if cfg.method == "hsivi":
        return Sampler(network, cfg, space)
    return Student(network) if cfg.student else Leaper(network, cfg)


def make_method(
    sampler: Any, critic: nn.Module, teacher: NoisePredictor, cfg: Config, space: Space, conditions: Any
) -> "tuple[SiD | HSIVI, float]":
    """The two losses, and the FLOPs for one sample in a step."""
    device = teacher.denoiser.signal.device
    blank, half = space.blank(1, device), torch.full((1,), 0.5**0.5).to(device)
    one_pass = layers.count_flops(lambda: critic(blank.x, half, half, blank.labels, blank.context))
    if cfg.method == "hsivi":  # a step is a rollout's share, the critic's 3 passes, and the sampler's share
        rollouts = Rollouts(sampler, space, cfg.critic_steps, conditions)
        return HSIVI(rollouts, teacher), one_pass * (4 + 7 / cfg.critic_steps)
    sampling = layers.count_flops(lambda: sampler(blank.x, blank, Rng(0, device=device)))
    flops = sampling + 3 * one_pass + (3 * sampling + 4 * one_pass) / cfg.critic_steps
    return SiD(sampler, teacher, space, conditions), flops


def load(checkpoint: Checkpoint) -> "Leaper | Student | Sampler":
    """How `common.sample` and `common.eval_fid` rebuild this script's model."""
    cfg = checkpoint.settings(Config)
    network = common.load_architecture(checkpoint, "student" if cfg.student else "teacher")
    return checkpoint.restore(make_sampler(network, cfg, checkpoint.space))


@command
def main() -> None:
    cfg = parse(Config, RECIPES, preset)
    accelerator = start(cfg)
    loaded = common.load_teacher(cfg.teacher, cfg.script, conditions=True)
    space, device = loaded.space, accelerator.device
    conditions = None
    if space.conditioned or cfg.match:
        conditions = common.source_conditions(space, cfg.data, cfg.condition_data, metadata=cfg.metadata)
    elif cfg.data or cfg.condition_data or cfg.metadata:
        raise UserError("--data, --condition_data and --metadata serve --match, or conditions: this teacher has none.")
    guided = common.resolve(loaded.model, space, Sampling(cfg.nfe, cfg.guidance, loaded.model.samplers[0]))
    origin = common.load_student(cfg.student, space, cfg.script) if cfg.student else loaded
    critic_lr, sampler_lr = settle(cfg, loaded, origin)
    network, role = copy.deepcopy(origin.model), "student" if cfg.student else "teacher"

    # All three stay in eval mode: dropout would add noise that the losses do not know of.
    sampler = make_sampler(network, cfg, space).to(device).requires_grad_()
    if cfg.match:
        return match_data(cfg, accelerator, sampler, conditions, loaded, origin)
    teacher = NoisePredictor(loaded.model, 1.0 if cfg.guidance is None else cfg.guidance)
    critic = NoisePredictor(copy.deepcopy(loaded.model)).requires_grad_()
    ema = EMA(sampler, cfg.ema_decay)
    optimizer, sampler_optimizer = make_optimizer(critic, cfg), make_optimizer(sampler, cfg)
    method, flops = make_method(sampler, critic, teacher, cfg, space, conditions)
    tune([*getattr(network, "blocks", ()), *critic.denoiser.blocks, *teacher.denoiser.blocks], cfg)
    model, critic_model = accelerator.prepare(sampler, critic)
    run = Run(
        cfg, accelerator, space, flops=flops, carry=origin.architecture(role),
        trained_against=origin.checkpoint.trained_against if cfg.student and origin.checkpoint else "",
        model=model, ema=ema, critic=critic_model, optimizer=optimizer, sampler_optimizer=sampler_optimizer,
    )  # fmt: skip

    for step in run.steps():
        lr = learning_rate(step, cfg)
        for rng in run.rngs():
            with accelerator.accumulate(critic_model):
                loss = method.critic_loss(critic_model, step, rng)
                accelerator.backward(loss)
            run.log(loss=loss)
        run.update(optimizer, lr=lr)

        if step % cfg.critic_steps == 0:
            critic.requires_grad_(False)  # and it is called outside its DDP wrapper, which would wait for gradients
            for rng in run.rngs():
                with accelerator.accumulate(model):
                    with accelerator.autocast():
                        loss = method.sampler_loss(model, critic, step, rng)
                    accelerator.backward(loss)
                run.log(sampler_loss=loss)
            critic.requires_grad_()
            run.update(sampler_optimizer, lr=lr * sampler_lr / critic_lr if critic_lr else sampler_lr)
            ema.update(step // cfg.critic_steps)

        if run.due(cfg.sample_every):
            run.preview((loaded.model, guided), ema.model, data=conditions)  # the teacher on the left, at the same NFE
        if run.due(cfg.fid_every):
            run.score(ema.model, conditions)


# ===================================================================================================================
# That is all of the default method. Below are --match, then SiD for --student, and HSIVI-SM.


class Moments(nn.Module):
    """One view of a network's features, (B, places, width): real data's moments, and the sampler's running errors.

    Each error is a mean over samples, so a small batch does not bias the gradient, as it does the Frechet distance's.
    """

    def __init__(self, width: int, facts: int) -> None:
        super().__init__()
        self.mean, self.mean_error = (nn.Buffer(torch.zeros(width)) for _ in range(2))
        self.slope, self.slope_error = (nn.Buffer(torch.zeros(facts, width)) for _ in range(2))  # for each class
        self.axes, self.covariance, self.covariance_error = (nn.Buffer(torch.zeros(width, width)) for _ in range(3))
        self.seen: list[Any] = []  # the `sums` of this step's microbatches

    def fit(self, mean: Tensor, slope: Tensor, square: Tensor) -> None:
        variance, axes = torch.linalg.eigh(square - mean.outer(mean) - slope.T @ slope)  # within a class
        scale = variance.clamp_min(0) + 0.5 * variance.mean().clamp_min(1e-6)
        fitted = dict(mean=mean, slope=slope, axes=axes / scale.sqrt(), covariance=(variance / scale).diag())
        self.load_state_dict({name: 0 * value for name, value in self.state_dict().items()} | fitted)

    def distance(self) -> Tensor:
        return sum(e.square().sum() for e in (self.mean_error, self.slope_error, self.covariance_error / 2)) ** 0.5

    def forward(self, features: Tensor, facts: Tensor) -> Tensor:
        """A loss with the distance's gradient. The errors are of earlier steps, so any split of a batch is alike."""
        r = (features - (self.mean + facts @ self.slope)[:, None]) @ self.axes  # whitened
        self.seen.append(sums(r.detach(), facts))
        push = (self.mean_error + facts @ self.slope_error)[:, None] + r.detach() @ self.covariance_error / 2
        return (r * push).sum(dim=2).mean() / (self.distance() + 1e-6)

    def follow(self, batch_size: int) -> Tensor:
        """Take in a step's samples. Training swings if the mean lags; a class's must rest on 64 samples or more."""
        mean, slope, square = add_up(torch.stack(parts).sum(0) / batch_size for parts in zip(*self.seen, strict=True))
        self.seen.clear()
        for error, new, weight in (
            (self.mean_error, mean, 0.3), (self.slope_error, slope, min(0.05, batch_size / (64 * len(slope)))),
            (self.covariance_error, square - self.covariance, 0.04),
        ):  # fmt: skip
            error.add_(torch.where(new.isfinite(), weight * (new - error), 0))
        return self.distance()


def sums(features: Tensor, facts: Tensor) -> list[Tensor]:
    pooled, every = features.mean(dim=1), features.flatten(0, 1)
    return [pooled.sum(dim=0), facts.T @ pooled, every.T @ every / features.shape[1]]


class Match(nn.Module):
    """The moments of each view, given a sample's facts: its class, or a few numbers for its condition."""

    def __init__(self, network: Any, classes: int, space: Space, device: torch.device) -> None:
        super().__init__()
        self.views, self.classes = network.views, classes  # a method, so that the network is not saved
        facts = self.facts(blank := space.blank(1, device)).shape[1]
        self.centre, self.axes = nn.Buffer(torch.zeros(facts)), nn.Buffer(torch.zeros(facts, facts))  # whiten those
        views = self.views(space.codec.decode(blank.x), Rng(0, device=device))
        self.moments: Any = nn.ModuleList(Moments(view.shape[2], facts) for view in views)

    def facts(self, batch: Batch) -> Tensor:
        if not (given := batch.condition):
            return (batch.labels[:, None] == torch.arange(self.classes, device=batch.x.device)).float()
        text = adaptive_avg_pool1d(given.text.mean(dim=1), 64) if given.text.ndim > 2 else given.text
        image = adaptive_avg_pool2d(given.partner, 4).flatten(1) if given.partner.ndim > 2 else given.partner
        return torch.cat([text, image], dim=1).float()

    @torch.no_grad()
    def fit(self, real: Iterable[tuple[Tensor, Batch, Rng]]) -> None:
        """From this process's share of the real pictures."""
        buffers = [self.centre, self.axes, *(b for m in self.moments for b in (m.mean, m.slope, m.covariance))]
        totals = [self.centre.new_zeros(()), *map(torch.zeros_like, buffers)]
        for images, batch, rng in real:
            parts: list[Any] = [len(facts := self.facts(batch)), facts.sum(dim=0), facts.T @ facts]
            parts += [part for view in self.views(images, rng) for part in sums(view, facts)]
            totals = [total + part for total, part in zip(totals, parts, strict=True)]
            flush()
        count, *totals = (total.cpu().double() for total in add_up(totals))
        centre, square, *means = (total / count for total in totals)
        variance, axes = torch.linalg.eigh(square - centre.outer(centre))
        axes = axes / (variance.clamp_min(0) + 4 / count).sqrt()  # a rare class is drawn towards the mean of all
        self.load_state_dict({"centre": centre, "axes": axes}, strict=False)
        for view, mean, slope, square in zip(self.moments, means[::3], means[1::3], means[2::3], strict=True):
            view.fit(mean, axes.T @ (slope - centre.outer(mean)), square)

    def forward(self, images: Tensor, batch: Batch, rng: Rng) -> Tensor:
        facts, views = (self.facts(batch) - self.centre) @ self.axes, self.views(images, rng)
        return torch.stack([moments(view, facts) for moments, view in zip(self.moments, views, strict=True)]).sum()


def match_data(
    cfg: Config, accelerator: Accelerator, sampler: Any, data: Any, teacher: Pretrained, origin: Pretrained
) -> None:
    space, device, network = teacher.space, accelerator.device, common.load_features(cfg.match, flag="--match")
    real = common.real_pictures(data, space, max(256, cfg.max_steps * cfg.batch_size // 4), cfg.seed)
    match = Match(network, max(1, space.num_classes), space, device).to(device)
    ema, optimizer = EMA(sampler, cfg.ema_decay), make_optimizer(sampler, cfg)
    tune(getattr(sampler.network if cfg.student else sampler.phi.denoiser, "blocks", ()), cfg)
    model, seen = accelerator.prepare(sampler), origin.checkpoint.trained_against if origin.checkpoint else []
    run = Run(
        cfg, accelerator, space, carry=origin.architecture("student" if cfg.student else "teacher"),
        trained_against=[network.weights, *seen], model=model, ema=ema, optimizer=optimizer, moments=match,
    )  # fmt: skip
    if run.data_is_new:  # otherwise the checkpoint has the real moments
        match.fit(real)

    for step in run.steps():
        for rng in run.rngs():
            with accelerator.accumulate(model):
                batch = draw_batch(space, data if space.conditioned else None, rng)
                with autocast():
                    images = space.codec.decode(model(batch.x, batch, rng))
                accelerator.backward(match(images.clamp(-1, 1), batch, rng))
        run.update(optimizer, lr=learning_rate(step, cfg))
        run.log(loss=torch.stack([moments.follow(cfg.batch_size) for moments in match.moments]).sum())
        ema.update(step)
        if run.due(cfg.sample_every):
            run.preview((teacher.model, replace(teacher.model.defaults, steps=cfg.nfe)), ema.model, data=data)
        if run.due(cfg.fid_every):
            run.score(ema.model, data)


class Student(nn.Module, Generator):
    """Any one-step model, in the place of a Leaper."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.defaults = network, network.defaults

    def forward(self, noise: Tensor, batch: Batch, rng: Rng) -> Tensor:
        return self.generate(noise, batch, rng, self.defaults)

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return self.network.generate(noise, batch, rng, sampling)


def timesteps(cfg: Config, signal: Tensor) -> Tensor:
    """nfe + 1 of the teacher's timesteps, from the noisiest down to 0."""
    length = len(signal)
    if cfg.grid == "uniform" or (cfg.grid == "auto" and signal[int(0.8 * length)] > 0.01):
        pure = min(length - 1, int((signal > 0.002).sum())) if cfg.from_noise else 0  # where little signal is left
        steps = torch.arange(cfg.nfe + 1) * max(length // (cfg.nfe + 1), pure // cfg.nfe)
    else:
        steps = torch.linspace(0, (0.8 * length) ** 0.5, cfg.nfe + 1, dtype=torch.float64).square().round().long()
    if len(steps.unique()) <= cfg.nfe:
        raise UserError(
            f"--nfe {cfg.nfe} would repeat a timestep of the teacher's {length}. Use fewer, or --grid uniform."
        )
    return steps.flip(0)


class Sampler(nn.Module, Generator):
    """HSIVI's chain. Layer i takes x from level i down to level i + 1."""

    alpha: Tensor
    sigma: Tensor

    def __init__(self, denoiser: Any, cfg: Config, space: Space) -> None:
        super().__init__()
        self.phi, self.nfe, self.eta = NoisePredictor(denoiser), cfg.nfe, cfg.eta
        self.defaults = Sampling(steps=cfg.nfe)
        signal = denoiser.signal.cpu().double()
        signal = signal[timesteps(cfg, signal)]
        self.register_buffer("alpha", signal.sqrt().float(), persistent=False)
        self.register_buffer("sigma", (1 - signal).sqrt().float(), persistent=False)
        shape = space.shape if "pixel" in cfg.noise_scale else [1] * len(space.shape)
        self.g = nn.Parameter(torch.zeros(cfg.nfe if "layer" in cfg.noise_scale else 1, *shape))

    def forward(self, x: Tensor, layer: Tensor, labels: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        """The mean and deviation of each sample's next x. `layer` is (B,)."""
        alpha, sigma = per_sample(self.alpha[layer], x), per_sample(self.sigma[layer], x)
        alpha_next, sigma_next = per_sample(self.alpha[layer + 1], x), per_sample(self.sigma[layer + 1], x)
        e = self.phi(x, self.alpha[layer], self.sigma[layer], labels, context)  # the noise in x
        c = self.eta * sigma_next / sigma * (1 - (alpha / alpha_next) ** 2).sqrt()  # DDIM's deviation
        signal = alpha_next * (x - sigma * e) / alpha  # the estimate of x0, at the next level
        kept_noise = (sigma_next**2 - c**2).clamp_min(0).sqrt() * e  # new noise makes up the rest of sigma_next
        g = self.g[layer] if len(self.g) > 1 else self.g  # the logarithm of a learned factor on the new noise
        return signal + kept_noise, c * g.exp()

    def roll_out(self, x: Tensor, labels: Tensor, rng: Rng, context: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """Every layer's input, mean and deviation, each as (B, nfe, ...)."""
        visited = []
        for i in range(self.nfe):
            mean, s = self(x, labels.new_full((len(x),), i), labels, context)
            visited.append((x, mean, s))
            x = mean + s * rng.normal(*x.shape[1:])
            flush()
        inputs, means, deviations = (torch.stack(parts, dim=1) for parts in zip(*visited, strict=True))
        return inputs, means, deviations

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        check_steps(sampling, self.nfe)
        return self.roll_out(noise, batch.labels, rng, batch.context)[1][:, -1]  # without the last layer's noise


@dataclass
class Visit:
    """One layer of each sample's chain."""

    layer: Tensor
    labels: Tensor
    x: Tensor  # the layer's input
    mean: Tensor  # of its output
    s: Tensor  # the deviation of its output
    alpha: Tensor  # at the level of its output
    sigma: Tensor
    context: Condition | None = None


@dataclass
class Chain:
    """One run of the sampler for each sample of a microbatch."""

    born: int  # the first step that it serves
    labels: Tensor
    turns: list[Tensor]  # for each step from then on, the layer that each sample visits
    states: tuple[Tensor, Tensor, Tensor]  # as `roll_out` returns them
    context: Condition | None


class Rollouts:
    """Chains shared among steps.

    The sampler stands still for a block of critic steps, and every layer of a chain is a valid sample. So one chain
    per position in the batch serves up to nfe steps, with another of its layers in each. A chain is keyed by the
    first step that it serves, which lets a resume make it again from any step of the block.
    """

    def __init__(self, sampler: Sampler, space: Space, critic_steps: int, conditions: Any = None) -> None:
        self.sampler, self.space, self.critic_steps, self.conditions = sampler, space, critic_steps, conditions
        self.chains: dict[int, Chain] = {}  # by the microbatch's first position

    def make_chain(self, born: int, rng: Rng) -> Chain:
        rng, nfe = rng.at("rollout", born), self.sampler.nfe
        labels = self.space.labels_at(rng.uniform())
        context = self.conditions.draw(rng) if self.conditions else None  # those of random training samples
        first = rng.integers(nfe)  # each sample starts at a layer of its own, and then takes them in turn
        with inference():
            states = self.sampler.roll_out(rng.normal(*self.space.shape), labels, rng, context)
        chain = Chain(born, labels, [(first + turn) % nfe for turn in range(nfe + 1)], states, context)
        flush()
        return chain

    def visit(self, step: int, rng: Rng, ahead: int = 0) -> Visit:
        """This step's layer of each chain, or the one `ahead` turns later."""
        sampler, microbatch = self.sampler, rng.positions[0]
        age = (step - 1) % self.critic_steps % sampler.nfe  # 0 after a sampler update, and once all layers are used
        if microbatch not in self.chains or self.chains[microbatch].born != step - age:
            self.chains[microbatch] = self.make_chain(step - age, rng)
        chain = self.chains[microbatch]
        rows, layer = torch.arange(len(rng), device=rng.device), chain.turns[age + ahead]
        x, mean, s = (state[rows, layer] for state in chain.states)
        return Visit(layer, chain.labels, x, mean, s, sampler.alpha[layer + 1], sampler.sigma[layer + 1], chain.context)


def weighted(values: Tensor, sigma: Tensor) -> Tensor:
    return (sigma**2 * values.flatten(1).sum(dim=1)).mean()


def perturb(mean: Tensor, s: Tensor, sigma: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
    """A layer's output x, and u: the score of N(mean, s^2) at x, times -sigma so that it compares with a noise."""
    n = rng.normal(*mean.shape[1:])
    return mean + s * n, per_sample(sigma, n) * n / s


def critic_loss(critic: nn.Module, at: Visit, rng: Rng) -> Tensor:
    """Denoising score matching. The mean of u, given x, is the score of the sampler's own samples."""
    x, u = perturb(at.mean, at.s, at.sigma, rng)
    return weighted((critic(x, at.alpha, at.sigma, at.labels, at.context) - u).square(), at.sigma)


def sampler_loss(sampler: nn.Module, critic: nn.Module, teacher: nn.Module, at: Visit, rng: Rng) -> Tensor:
    """The Fisher divergence from the teacher, when the critic is right. Gradients pass through both their inputs."""
    mean, s = sampler(at.x, at.layer, at.labels, at.context)  # the layer once more, now with gradients
    x, u = perturb(mean, s, at.sigma, rng)
    target = teacher(x, at.alpha, at.sigma, at.labels, at.context)
    f = critic(x, at.alpha, at.sigma, at.labels, at.context) - target  # the estimated gap between the two scores
    return weighted(2 * f * (u - target) - f.square(), at.sigma)  # its mean is |f|^2 if f is the true gap


@dataclass
class HSIVI:
    rollouts: Rollouts
    teacher: NoisePredictor

    def critic_loss(self, critic: nn.Module, step: int, rng: Rng) -> Tensor:
        return critic_loss(critic, self.rollouts.visit(step, rng), rng)

    def sampler_loss(self, sampler: nn.Module, critic: nn.Module, step: int, rng: Rng) -> Tensor:
        at = self.rollouts.visit(step, rng, ahead=1)
        return sampler_loss(sampler, critic, self.teacher, at, rng.at("sampler", step))


if __name__ == "__main__":
    main()
