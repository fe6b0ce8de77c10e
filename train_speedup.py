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
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import common  # first, for a Ctrl-C during the slow imports

# isort: split
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import EMA, Checkpoint, Pretrained, Rng, Run, layers, learning_rate, make_optimizer, nearest_timestep
from common.backend import add_up, autocast, command, flush, in_full_precision, inference, start, trace, tune
from common.config import NonNegativeFloat, PositiveInt, RunConfig, Schedule, parse
from common.errors import UserError, notice
from common.interfaces import Batch, Condition, Generator, Sampling, Space
from common.layers import per_sample

# ---------------------------------------------------------------------------------------------------------- settings


@dataclass(kw_only=True)
class Config(RunConfig):
    FIXED = ("method", "nfe", "grid", "eta", "noise_scale", "from_noise")

    # What to learn from
    teacher: str = "runs/dit"
    """A train_dit.py run, or a diffusers UNet2DModel pipeline: a folder or a Hub id."""
    guidance: float | None = None
    """The teacher's classifier-free guidance: unset, its own default. It is folded in, so the student needs none."""
    student: str = ""
    """sid: a one-step model, such as a train_get.py run, to start from in place of the teacher's network."""
    script: tuple[str, ...] = ()
    """The files to rebuild the teacher and --student from, if their own scripts are gone."""
    data: str | None = None
    """The images for --match, or a conditioned teacher's captions and conditioning images. Unset, the teacher's."""
    condition_data: str | None = None
    """Likewise, where its conditioning images are now."""
    metadata: str = ""
    """Where the table of that data's labels, captions or conditioning images is now."""

    # The method
    nfe: PositiveInt = 5
    """Network evaluations per sample."""
    method: Literal["sid", "hsivi"] = "sid"
    """The loss. --recipe paper has hsivi's."""
    match: str = ""
    """Match real data in this network's features, in place of SiD's loss: a Hub vision model or a classifier run."""
    critic_steps: PositiveInt = 1
    """Critic updates per sampler update. A step is a critic update."""
    grid: Literal["auto", "quadratic", "uniform"] = "uniform"
    """hsivi: spacing of the timesteps. 'auto' is uniform if the quadratic grid would start far from pure noise."""
    from_noise: bool = True
    """hsivi: start a uniform grid from nearly pure noise at any --nfe. The published one does not below 4."""
    eta: float = 0.5
    """hsivi: noise in each layer, as in DDIM. Training needs some."""
    noise_scale: Literal["scalar", "pixel", "layer", "layer_pixel"] = "pixel"
    """hsivi: the learned factor on that noise: one number or one per pixel, shared or for each layer."""

    # The optimizers
    lr: float | None = None  # type: ignore[assignment]
    """The critic's peak learning rate: unset, a quarter of the teacher's own. With --match, the sampler's."""
    sampler_lr: NonNegativeFloat | None = None
    """The sampler's peak learning rate, on the same schedule. Unset, the teacher's or --student's over 12 or nfe^2."""
    max_steps: int = 600
    batch_size: int = 32
    optimizer: Literal["muon", "adamw", "amsgrad"] = "adamw"
    lr_schedule: Schedule = "linear"
    warmup_steps: int = 20
    beta1: float = 0.0
    beta2: float = 0.999
    ema_decay: float = 0.999


RECIPES: dict[str, dict[str, Any]] = {
    "paper": dict(
        nfe=10, critic_steps=20, optimizer="amsgrad", lr=8e-5, sampler_lr=1.6e-5, beta2=0.999, warmup_steps=2500,
        lr_schedule="step", lr_period=3000, lr_factor=0.9, batch_size=128, max_steps=200_000, grid="auto", eta=0.2,
        from_noise=False, method="hsivi", beta1=0.9,
    ),
}  # fmt: skip


def method_of(settings: Mapping[str, Any]) -> "type[SiD | Match | HSIVI]":
    return HSIVI if settings.get("method") == "hsivi" else Match if settings.get("match") else SiD


def preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that suit the method, from those that were typed or stored."""
    nfe = 1 if given.get("student") else Config.nfe
    return {"nfe": nfe} | method_of(given).defaults(given.get("nfe", nfe))


def check_flags(cfg: Config) -> None:
    cfg.only_with(cfg.method == "hsivi", "--method hsivi", "grid", "eta", "noise_scale", "from_noise")
    cfg.only_with(cfg.grid != "quadratic", "a uniform --grid", "from_noise")
    if cfg.student and cfg.method == "hsivi":
        raise UserError("--student needs --method sid, with --recipe modern.")
    if cfg.student and cfg.nfe != 1:
        raise UserError(f"--student takes one step, so leave out --nfe {cfg.nfe}.")
    if not 0 < cfg.eta <= 1:
        raise UserError(f"--eta {cfg.eta} must be at most 1, and above 0: the losses divide by each layer's noise.")
    if cfg.match and cfg.method == "hsivi":
        raise UserError("--match and HSIVI are two methods. Choose one.")
    cfg.only_with(not cfg.match, "a critic, which --match lacks", "critic_steps", "sampler_lr", "guidance")
    if cfg.match:
        cfg.critic_steps = 1
        cfg.guidance = None if cfg.guidance is None else 1.0
    if cfg.max_steps < cfg.critic_steps:
        raise UserError(f"--max_steps is below --critic_steps {cfg.critic_steps}, so the sampler would never learn.")


def trained_at(model: Pretrained) -> float:
    """A diffusers pipeline does not record its learning rate, so it is taken to be DDPM's."""
    return model.checkpoint.settings(RunConfig).lr if model.checkpoint else 2e-4


# ------------------------------------------------------------------------------------------------------------- model


def levels(signal: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The alpha and sigma of the teacher's timesteps that are closest to (1 - t) x0 + t noise."""
    alpha_bar = signal[nearest_timestep(signal, 1 - t, t)]
    return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()


class Predictor(nn.Module):
    """A denoiser's estimate of x0, from x = alpha x0 + sigma noise."""

    def __init__(self, denoiser: Any, guidance: float = 1.0) -> None:
        super().__init__()
        self.denoiser, self.guidance = denoiser, guidance

    def forward(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, context: Any = None) -> Tensor:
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


class FewStepSampler(nn.Module, Generator):
    """It predicts the clean sample, noises that afresh to a lower level, and predicts again."""

    def __init__(self, denoiser: Any, cfg: Config) -> None:
        super().__init__()
        self.phi = Predictor(denoiser)
        self.nfe = cfg.nfe
        self.defaults = Sampling(steps=cfg.nfe)
        t = 0.75 * (1 - torch.arange(cfg.nfe) / cfg.nfe)  # from any higher, the first samples would be all alike
        alpha, sigma = levels(denoiser.signal.cpu(), t)
        self.alpha = nn.Buffer(alpha, persistent=False)
        self.sigma = nn.Buffer(sigma, persistent=False)

    def forward(self, noise: Tensor, batch: Batch, rng: Rng) -> Tensor:
        clean = torch.zeros_like(noise)
        for i, (alpha, sigma) in enumerate(zip(self.alpha, self.sigma, strict=True)):
            x = alpha * clean + sigma * (rng.normal(*noise.shape[1:]) if i else noise)
            clean = self.phi(x, alpha.expand(x.shape[0]), sigma.expand(x.shape[0]), batch.labels, batch.context)
            trace(clean)
        return clean

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        check_steps(sampling, self.nfe)
        return self(noise, batch, rng)


# --------------------------------------------------------------------------------------------------------------- SiD


@dataclass
class Method:
    """A way to train the sampler. Its models are outside their DDP wrappers, except where a loss is handed one."""

    cfg: Config
    space: Space
    sampler: Any
    teacher: Any  # its denoiser
    data: Any  # the teacher's, if the method or the conditions need it

    def __post_init__(self) -> None:
        self.critic: Predictor | None = None
        self.parts: dict[str, Any] = {}  # what else a checkpoint holds
        self.trained_against: list[Any] = []

    def draw_inputs(self, rng: Rng) -> Batch:
        """Noise, with labels or with the conditions of random training samples."""
        context = self.data.draw(rng) if self.space.conditioned else None
        noise = rng.normal(*self.space.shape)
        return Batch(noise, self.space.labels_at(rng.uniform()), context or noise.new_zeros(len(noise), 0))

    def before_training(self, run: Run) -> None:
        pass

    def after_update(self, run: Run) -> None:
        pass


class SiD(Method):
    """Score identity distillation. Its symbols are a flow's: t = sigma / (alpha + sigma)."""

    @staticmethod
    def defaults(nfe: int) -> dict[str, Any]:
        """Beside the dataclass's. A long chain starts near the teacher, and has less to learn."""
        return {"max_steps": 1500} if nfe <= 2 else {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cfg.guidance is None:
            self.cfg.guidance = 1.0 if self.teacher.defaults.guidance is None else self.teacher.defaults.guidance
        self.guided_teacher = Predictor(self.teacher, self.cfg.guidance)
        self.critic = Predictor(copy.deepcopy(self.teacher)).requires_grad_()

    def rates(self, teacher_lr: float, source_lr: float) -> tuple[float, float]:
        """The critic's and the sampler's. The gradient passes through the whole chain, and a long one takes less."""
        cfg = self.cfg
        cfg.lr = teacher_lr / 4 if cfg.lr is None else cfg.lr
        cfg.sampler_lr = source_lr / max(12, cfg.nfe**2) if cfg.sampler_lr is None else cfg.sampler_lr
        rates = f"--lr {cfg.lr:.3g} and --sampler_lr {cfg.sampler_lr:.3g}"
        notice(f"{cfg.method} for --nfe {cfg.nfe} at --guidance {cfg.guidance:g}, with {rates}.")
        return cfg.lr, cfg.sampler_lr

    def flops(self, blank: Batch, teacher_pass: int) -> float:
        """For one sample in a step."""
        sampling = layers.count_flops(lambda: self.sampler(blank.x, blank, Rng(0, device=blank.x.device)))
        return sampling + 3 * teacher_pass + (3 * sampling + 4 * teacher_pass) / self.cfg.critic_steps

    def draw(self, sampler: nn.Module, rng: Rng) -> tuple[Batch, Tensor, Tensor, Tensor]:
        """New samples with their labels and conditions, the same with noise, and its alpha and sigma."""
        batch = self.draw_inputs(rng)
        x0 = sampler(batch.x, batch, rng)
        alpha, sigma = levels(self.teacher.signal, torch.sigmoid(0.69 + 1.6 * rng.normal()))
        noisy = per_sample(alpha, x0) * x0 + per_sample(sigma, x0) * rng.normal(*self.space.shape)
        return batch._replace(x=x0), noisy, alpha, sigma

    def critic_loss(self, critic: nn.Module, step: int, rng: Rng) -> Tensor:
        """Flow matching on the sampler's own samples: E |(critic(x) - x0) / t|^2."""
        with inference():
            batch, x, alpha, sigma = self.draw(self.sampler, rng)
        t = sigma / (alpha + sigma)
        error = critic(x, alpha, sigma, batch.labels, batch.context) - batch.x
        return (error / per_sample(t.clamp_min(0.05), x)).square().mean()

    def sampler_loss(self, sampler: nn.Module, step: int, rng: Rng) -> Tensor:
        """SiD's loss at its alpha = 1: E w (1 - t) (real - fake) . (fake - x0), with w = 1 / mean |real - x0|.

        The Fisher divergence is the mean of (real - fake)^2, and `fake` moves with the samples. This loss gives that
        part of its gradient, and leaves out the part with `fake` held still, which an imperfect critic spoils.
        Gradients pass through the samples and the inputs of both networks.
        """
        assert self.critic
        with autocast():
            batch, x, alpha, sigma = self.draw(sampler, rng.at("sampler", step))
            real = self.guided_teacher(x, alpha, sigma, batch.labels, batch.context)
            fake = self.critic(x, alpha, sigma, batch.labels, batch.context)
        t = sigma / (alpha + sigma)
        w = 1 / (real - batch.x).detach().abs().flatten(1).mean(dim=1).clamp_min(1e-5)
        return (per_sample(w * (1 - t), x) * (real - fake) * (fake - batch.x)).mean()


# ---------------------------------------------------------------------------------------------------------- training


def make_sampler(network: Any, cfg: Config, space: Space) -> "FewStepSampler | Student | LayeredSampler":
    if cfg.method == "hsivi":
        return LayeredSampler(network, cfg, space)
    return Student(network) if cfg.student else FewStepSampler(network, cfg)


def load(checkpoint: Checkpoint) -> "FewStepSampler | Student | LayeredSampler":
    """How `common.sample` and `common.eval_fid` rebuild this script's model."""
    cfg = checkpoint.settings(Config)
    network = common.load_architecture(checkpoint, "student" if cfg.student else "teacher")
    return checkpoint.restore(make_sampler(network, cfg, checkpoint.space))


@command
def main() -> None:
    cfg = parse(Config, RECIPES, preset)
    accelerator = start(cfg)
    teacher = common.load_teacher(cfg.teacher, cfg.script, conditions=True)
    space, device = teacher.space, accelerator.device
    data = None
    if space.conditioned or cfg.match:
        data = common.source_conditions(space, cfg.data, cfg.condition_data, metadata=cfg.metadata)
    cfg.only_with(data, "--match or a conditioned teacher", "data", "condition_data", "metadata")
    at_equal_cost = common.resolve(teacher.model, space, Sampling(cfg.nfe, cfg.guidance, teacher.model.samplers[0]))
    source = common.load_student(cfg.student, space, cfg.script) if cfg.student else teacher  # of the first weights
    check_flags(cfg)

    # All networks stay in eval mode: dropout would add noise that the losses do not know of.
    network = copy.deepcopy(source.model)
    sampler = make_sampler(network, cfg, space).to(device).requires_grad_()
    method = method_of(vars(cfg))(cfg, space, sampler, teacher.model, data)
    critic_lr, sampler_lr = method.rates(trained_at(teacher), trained_at(source))
    blank, half = space.blank(1, device), torch.full((1,), 0.5**0.5).to(device)
    teacher_pass = layers.count_flops(lambda: Predictor(teacher.model)(blank.x, half, half, *blank[1:]))
    flops = method.flops(blank, teacher_pass)

    ema = EMA(sampler, cfg.ema_decay)
    sampler_optimizer = make_optimizer(sampler, cfg)
    critic_blocks = [*method.critic.denoiser.blocks, *teacher.model.blocks] if method.critic else []
    tune([*getattr(network, "blocks", ()), *critic_blocks], cfg)
    model = accelerator.prepare(sampler)
    parts: dict[str, Any] = {"optimizer": sampler_optimizer}
    if method.critic:
        critic_optimizer = make_optimizer(method.critic, cfg)
        critic = accelerator.prepare(method.critic)
        parts = dict(critic=critic, optimizer=critic_optimizer, sampler_optimizer=sampler_optimizer)
    run = Run(
        cfg, accelerator, space, flops=flops, carry=source.architecture("student" if cfg.student else "teacher"),
        trained_against=[*method.trained_against, *source.space.trained_against],
        model=model, ema=ema, **parts, **method.parts,
    )  # fmt: skip
    method.before_training(run)

    for step in run.steps():
        lr = learning_rate(step, cfg)
        if isinstance(method, SiD):  # as HSIVI is too
            critic.requires_grad_(True)
            for rng in run.rngs():
                with accelerator.accumulate(critic):
                    loss = method.critic_loss(critic, step, rng)
                    accelerator.backward(loss)
                run.log(loss=loss)
            run.update(critic_optimizer, lr=lr)
            critic.requires_grad_(False)
        if step % cfg.critic_steps == 0:
            for rng in run.rngs():
                with accelerator.accumulate(model):
                    loss = method.sampler_loss(model, step, rng)
                    accelerator.backward(loss)
                if method.critic:
                    run.log(sampler_loss=loss)
            run.update(sampler_optimizer, lr=lr * sampler_lr / critic_lr if critic_lr else sampler_lr)
            method.after_update(run)
            ema.update(step // cfg.critic_steps)
        if run.preview_due():
            run.preview((teacher.model, at_equal_cost), ema.model, data=data)  # the teacher on the left
        if run.due(cfg.fid_every):
            run.score(ema.model, data)


# ===================================================================================================================
# That is all of the default method. Below are --student, --match and HSIVI-SM.


class Student(nn.Module, Generator):
    """Any one-step model, in the place of a FewStepSampler."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.defaults = network, network.defaults

    def forward(self, noise: Tensor, batch: Batch, rng: Rng) -> Tensor:
        return self.generate(noise, batch, rng, self.defaults)

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return self.network.generate(noise, batch, rng, sampling)


# ----------------------------------------------------------------------------------------------------------- --match


class Views:
    """What the loss sees of an image, each as (B, places, width): a thumbnail, and each stage's places and their mean.

    A narrow stage adds their deviation, which tells of texture, and its quarters, which tell of layout. A trained
    network is nearly blind to brightness and grain, so the thumbnail and two stages of random filters see those.
    Its gradient would drown theirs, so theirs is amplified.
    """

    def __init__(self, network: "common.Features", channels: int, device: torch.device) -> None:
        self.network = network
        first = Rng(0, positions=range(32)).normal(channels, 3, 3)
        second = Rng(1, positions=range(64)).normal(32, 3, 3)
        first = first - 0.8 * first.mean((1, 2, 3), keepdim=True)  # a little of the mean is kept, to see brightness
        second = second - second.mean((1, 2, 3), keepdim=True)
        self.filters = [F.normalize(bank.flatten(1)).view_as(bank).to(device) for bank in (first, second)]

    def __call__(self, images: Tensor, rng: Rng) -> list[Tensor]:
        views = [thumbnail(amplified(images, 20), 8)]
        with autocast():  # noise hides what a network sees and an eye does not, such as specks on a flat background
            noisy = images + 0.1 * rng.uniform(1, 1, 1) * rng.normal(*images.shape[1:])
            stages = self.network.stages(jittered(noisy, self.network.stage_size(images.shape[2:]), rng))
        for stage in [*stages, *self.random_stages(amplified(images, 5))]:
            places = stage.flatten(2).mT
            mean = places.mean(dim=1, keepdim=True)
            if stage.shape[1] <= 256:
                deviation = ((places - mean).square().mean(dim=1, keepdim=True) + 1e-6).sqrt()
                views += [places, torch.cat([mean, deviation], dim=2), thumbnail(stage, 2)]
            else:
                views += [places, mean]
        return views

    def random_stages(self, images: Tensor) -> list[Tensor]:
        """The root makes a faint edge count nearly as a strong one does."""
        edges = (F.conv2d(images, self.filters[0], padding=1).square() + 1e-3) ** 0.25
        return [edges, F.conv2d(F.avg_pool2d(edges, 2), self.filters[1], padding=1).relu()]


def thumbnail(grid: Tensor, side: int) -> Tensor:
    """About that many rows and columns, as one place. A TPU has adaptive pooling only for sizes that divide."""
    return F.avg_pool2d(grid, [max(1, length // side) for length in grid.shape[2:]]).flatten(1)[:, None]


def amplified(images: Tensor, factor: float) -> Tensor:
    """The same values, with that many times the gradient."""
    return images.detach().float().lerp(images.float(), factor)


def jittered(images: Tensor, sizes: Sequence[int], rng: Rng) -> Tensor:
    """Resized, a little shrunk and moved at random. The edges are repeated: a crop would seldom show them."""
    for size in sizes:  # the rows, and then the columns. Any backend has these matrix products' gradients
        length, share = images.shape[2], 1 + 0.15 * rng.uniform(1, 1)
        new, old = (torch.arange(count, device=images.device) + 0.5 for count in (size, length))
        centres = length * ((1 - share) * rng.uniform(1, 1) + share * new[:, None] / size)
        weights = (1 - (centres.clamp(0.5, length - 0.5) - old).abs() / max(1, length / size)).relu()
        images = ((weights / weights.sum(dim=2, keepdim=True))[:, None] @ images).mT
    return images


def moment_sums(f: Tensor, c: Tensor) -> dict[str, Tensor]:
    """Over a batch, of features f (B, places, width) and covariates c (B, count): the sums of f, c f^T and f f^T."""
    pooled, every = f.mean(dim=1), f.flatten(0, 1)
    return {"f": pooled.sum(dim=0), "cf": c.T @ pooled, "ff": every.T @ every / f.shape[1]}


def total(a: dict[str, Tensor], b: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: a.get(name, 0) + value for name, value in b.items()}


def over_processes(sums: dict[str, Tensor]) -> dict[str, Tensor]:
    return dict(zip(sums, add_up(sums.values()), strict=True))


class ViewMoments(nn.Module):
    """Real data's features f in one view, as a linear model of the covariates c, and how the sampler's differ.

    With the whitened residual r = (f - mean - c slope) axes, the distance is the root of

        |E r|^2 + |E c r^T|^2 + |E r r^T - covariance|^2 / 4.

    Each error is a mean over samples, so a small batch does not bias the gradient, as it does the Frechet distance's.
    """

    def __init__(self, width: int, covariates: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(width))
        self.slope = nn.Buffer(torch.zeros(covariates, width))
        self.axes = nn.Buffer(torch.zeros(width, width))
        self.covariance = nn.Buffer(torch.zeros(width, width))
        self.mean_error = nn.Buffer(torch.zeros(width))  # running means of the three terms
        self.slope_error = nn.Buffer(torch.zeros(covariates, width))
        self.covariance_error = nn.Buffer(torch.zeros(width, width))
        self.sums: dict[str, Tensor] = {}  # of this step's microbatches

    def fit(self, mean: Tensor, slope: Tensor, second_moment: Tensor) -> None:
        variance, axes = torch.linalg.eigh(second_moment - mean.outer(mean) - slope.T @ slope)  # within a class
        scale = variance.clamp_min(0) + 0.5 * variance.mean().clamp_min(1e-6)  # a ridge
        self.mean.copy_(mean.float())
        self.slope.copy_(slope.float())
        self.axes.copy_((axes / scale.sqrt()).float())
        self.covariance.copy_((variance / scale).diag().float())
        for error in (self.mean_error, self.slope_error, self.covariance_error):
            error.zero_()

    def distance(self) -> Tensor:
        return sum(e.square().sum() for e in (self.mean_error, self.slope_error, self.covariance_error / 2)) ** 0.5

    def forward(self, f: Tensor, c: Tensor) -> Tensor:
        """A loss with the distance's gradient. The errors are of earlier steps, so any split of a batch is alike."""
        r = (f - (self.mean + c @ self.slope)[:, None]) @ self.axes
        self.sums = total(self.sums, moment_sums(r.detach(), c))
        gradient = (self.mean_error + c @ self.slope_error)[:, None] + r.detach() @ self.covariance_error / 2
        return (r * gradient).sum(dim=2).mean() / (self.distance() + 1e-6)

    def update(self, batch_size: int) -> Tensor:
        """Take in a step's samples. Training swings if the mean lags; a class's must rest on 64 samples or more."""
        new = over_processes({name: value / batch_size for name, value in self.sums.items()})
        self.sums = {}
        move_towards(self.mean_error, new["f"], 0.3)
        move_towards(self.slope_error, new["cf"], min(0.05, batch_size / (64 * len(self.slope))))
        move_towards(self.covariance_error, new["ff"] - self.covariance, 0.04)
        return self.distance()


def move_towards(average: Tensor, new: Tensor, weight: float) -> None:
    average.add_(torch.where(new.isfinite(), weight * (new - average), 0))


class Moments(nn.Module):
    """Those of every view, given a sample's covariates: its class, or a few numbers for its condition."""

    def __init__(self, views: Any, classes: int, space: Space, device: torch.device) -> None:
        super().__init__()
        self.views, self.classes = views, classes
        blank = space.blank(1, device)
        count = self.covariates(blank).shape[1]
        self.centre = nn.Buffer(torch.zeros(count))  # these two whiten the covariates
        self.axes = nn.Buffer(torch.zeros(count, count))
        widths = [view.shape[2] for view in views(space.codec.decode(blank.x), Rng(0, device=device))]
        self.moments: Any = nn.ModuleList(ViewMoments(width, count) for width in widths)

    def covariates(self, batch: Batch) -> Tensor:
        if not (given := batch.condition):
            return (batch.labels[:, None] == torch.arange(self.classes, device=batch.x.device)).float()
        text, image, _ = given  # one that is not in use is (B, 0)
        if text.ndim > 2:
            text = layers.binned(text.mean(dim=1), 64, dim=1)
        if image.ndim > 2:
            image = layers.binned(layers.binned(image, 4, dim=2), 4, dim=3).flatten(1)
        return torch.cat([text, image], dim=1).float()

    @torch.no_grad()
    @in_full_precision()  # a variance is a small difference of two large sums, which a GPU's TF32 would lose
    def fit(self, real: Iterable[tuple[Tensor, Batch, Rng]]) -> None:
        """From this process's share of the real images, which may be empty."""
        zeros = torch.zeros_like
        own = {"count": self.centre.new_zeros(()), "c": zeros(self.centre), "cc": zeros(self.axes)}
        of_views = [{"f": zeros(m.mean), "cf": zeros(m.slope), "ff": zeros(m.covariance)} for m in self.moments]
        for images, batch, rng in real:
            c = self.covariates(batch)
            own = total(own, {"count": c.new_tensor(len(c)), "c": c.sum(dim=0), "cc": c.T @ c})
            of_views = [
                total(sums, moment_sums(f, c)) for sums, f in zip(of_views, self.views(images, rng), strict=True)
            ]
            flush()
        own, *of_views = map(over_processes, (own, *of_views))
        count = own["count"].item()
        own, *of_views = (
            {name: value.cpu().double() / count for name, value in sums.items()} for sums in (own, *of_views)
        )

        variance, axes = torch.linalg.eigh(own["cc"] - own["c"].outer(own["c"]))
        axes = axes / (variance.clamp_min(0) + 4 / count).sqrt()  # a rare class is drawn towards the mean of all
        self.centre.copy_(own["c"].float())
        self.axes.copy_(axes.float())
        for view, means in zip(self.moments, of_views, strict=True):
            slope = axes.T @ (means["cf"] - own["c"].outer(means["f"]))
            view.fit(means["f"], slope, means["ff"])

    def forward(self, images: Tensor, batch: Batch, rng: Rng) -> Tensor:
        c = (self.covariates(batch) - self.centre) @ self.axes
        return torch.stack([view(f, c) for view, f in zip(self.moments, self.views(images, rng), strict=True)]).sum()

    def update(self, batch_size: int) -> Tensor:
        """Returns the distance."""
        return torch.stack([view.update(batch_size) for view in self.moments]).sum()


class Match(Method):
    """The sampler learns to give real data's moments. There is no critic, and the teacher is only the start."""

    @staticmethod
    def defaults(nfe: int) -> dict[str, Any]:
        return dict(max_steps=2500, optimizer="muon", momentum=0.5, adamw_factor=0.5, beta1=0.5, beta2=0.99)

    def __post_init__(self) -> None:
        super().__post_init__()
        cfg, space, device = self.cfg, self.space, self.teacher.signal.device
        network = common.load_features(cfg.match, flag="--match")
        self.real = common.real_pictures(self.data, space, max(256, cfg.max_steps * cfg.batch_size // 4), cfg.seed)
        views = Views(network, space.codec.image_shape[0], device)
        self.moments = self.parts["moments"] = Moments(views, max(1, space.num_classes), space, device).to(device)
        self.trained_against = [network.weights]

    def rates(self, teacher_lr: float, source_lr: float) -> tuple[float, float]:
        """--lr is the only one."""
        self.cfg.lr = source_lr / max(8, self.cfg.nfe**2) if self.cfg.lr is None else self.cfg.lr
        return self.cfg.lr, self.cfg.lr

    def flops(self, blank: Batch, teacher_pass: int) -> float:
        return 0  # the feature network's are not counted, so none are logged

    def before_training(self, run: Run) -> None:
        if run.data_is_new:  # otherwise the checkpoint has the real moments
            self.moments.fit(self.real)

    def sampler_loss(self, sampler: nn.Module, step: int, rng: Rng) -> Tensor:
        batch = self.draw_inputs(rng)
        with autocast():
            images = self.space.codec.decode(sampler(batch.x, batch, rng))
        return self.moments(images.clamp(-1, 1), batch, rng)

    def after_update(self, run: Run) -> None:
        run.log(loss=self.moments.update(self.cfg.batch_size))


# ---------------------------------------------------------------------------------------------------------- HSIVI-SM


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


def noise_in(x: Tensor, x0: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
    """By an estimate of x0. It is the score times -sigma."""
    return (x - per_sample(alpha, x) * x0) / per_sample(sigma, x)


class LayeredSampler(nn.Module, Generator):
    """HSIVI's chain. Layer i takes x from level i down to level i + 1."""

    def __init__(self, denoiser: Any, cfg: Config, space: Space) -> None:
        super().__init__()
        self.phi = Predictor(denoiser)
        self.nfe, self.eta = cfg.nfe, cfg.eta
        self.defaults = Sampling(steps=cfg.nfe)
        signal = denoiser.signal.cpu().double()
        alpha_bar = signal[timesteps(cfg, signal)]
        self.alpha = nn.Buffer(alpha_bar.sqrt().float(), persistent=False)
        self.sigma = nn.Buffer((1 - alpha_bar).sqrt().float(), persistent=False)
        shape = space.shape if "pixel" in cfg.noise_scale else [1] * len(space.shape)
        self.g = nn.Parameter(torch.zeros(cfg.nfe if "layer" in cfg.noise_scale else 1, *shape))

    def forward(self, x: Tensor, layer: Tensor, labels: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        """The mean and deviation of each sample's next x. `layer` is (B,)."""
        x0 = self.phi(x, self.alpha[layer], self.sigma[layer], labels, context)
        trace(x0)
        noise = noise_in(x, x0, self.alpha[layer], self.sigma[layer])
        alpha, sigma = per_sample(self.alpha[layer], x), per_sample(self.sigma[layer], x)
        alpha_next, sigma_next = per_sample(self.alpha[layer + 1], x), per_sample(self.sigma[layer + 1], x)
        c = self.eta * sigma_next / sigma * (1 - (alpha / alpha_next) ** 2).sqrt()  # DDIM's deviation
        kept_noise = (sigma_next**2 - c**2).clamp_min(0).sqrt() * noise  # new noise makes up the rest of sigma_next
        g = self.g[layer] if len(self.g) > 1 else self.g  # the logarithm of a learned factor on the new noise
        return alpha_next * x0 + kept_noise, c * g.exp()

    def roll_out(self, x: Tensor, labels: Tensor, rng: Rng, context: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """Every layer's input, mean and deviation, each as (B, nfe, ...)."""
        visited = []
        for i in range(self.nfe):
            mean, s = self(x, torch.full_like(labels, i), labels, context)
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
    context: Condition | None
    x: Tensor  # the layer's input
    mean: Tensor  # of its output
    s: Tensor  # the deviation of its output
    alpha: Tensor  # at the level of its output
    sigma: Tensor

    def perturb(self, rng: Rng) -> tuple[Tensor, Tensor]:
        """The layer's output x, and u: the score of N(mean, s^2) at x, times -sigma to compare with a noise."""
        n = rng.normal(*self.mean.shape[1:])
        return self.mean + self.s * n, per_sample(self.sigma, n) * n / self.s

    def noise_by(self, network: nn.Module, x: Tensor) -> Tensor:
        return noise_in(x, network(x, self.alpha, self.sigma, self.labels, self.context), self.alpha, self.sigma)

    def weighted(self, values: Tensor) -> Tensor:
        return (self.sigma**2 * values.flatten(1).sum(dim=1)).mean()


@dataclass
class Chain:
    """One run of the sampler for each sample of a microbatch."""

    first_step: int  # that it serves
    layers: list[Tensor]  # for each step from then on, the layer that each sample visits
    labels: Tensor
    context: Condition | None
    states: tuple[Tensor, Tensor, Tensor]  # as `roll_out` returns them


class HSIVI(SiD):
    """It has SiD's critic, and matches scores at each layer's output.

    The sampler stands still for a block of critic steps, and every layer of a chain is a valid sample. So one chain
    per position in the batch serves up to nfe steps, with another of its layers in each. A chain is keyed by the
    first step that it serves, which lets a resume make it again from any step of the block.
    """

    @staticmethod
    def defaults(nfe: int) -> dict[str, Any]:
        return dict(critic_steps=10, lr=3e-4, sampler_lr=2e-5, max_steps=2000, lr_schedule="wsd", beta1=0.9, beta2=0.95)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.chains: dict[int, Chain] = {}  # by the microbatch's first position

    def flops(self, blank: Batch, teacher_pass: int) -> float:
        """A step is a rollout's share, the critic's 3 passes, and the sampler's share."""
        return teacher_pass * (4 + 7 / self.cfg.critic_steps)

    def make_chain(self, first_step: int, rng: Rng) -> Chain:
        rng, nfe = rng.at("rollout", first_step), self.cfg.nfe
        labels = self.space.labels_at(rng.uniform())
        context = self.data.draw(rng) if self.space.conditioned else None  # those of random training samples
        first_layer = rng.integers(nfe)  # each sample starts at a layer of its own, and then takes them in turn
        with inference():
            states = self.sampler.roll_out(rng.normal(*self.space.shape), labels, rng, context)
        chain = Chain(first_step, [(first_layer + age) % nfe for age in range(nfe + 1)], labels, context, states)
        flush()
        return chain

    def visit(self, step: int, rng: Rng, ahead: int = 0) -> Visit:
        """This step's layer of each chain, or the one `ahead` steps later."""
        microbatch = rng.positions[0]
        age = (step - 1) % self.cfg.critic_steps % self.cfg.nfe  # 0 after a sampler update, and once all are used
        if microbatch not in self.chains or self.chains[microbatch].first_step != step - age:
            self.chains[microbatch] = self.make_chain(step - age, rng)
        chain = self.chains[microbatch]
        rows, layer = torch.arange(len(rng), device=rng.device), chain.layers[age + ahead]
        x, mean, s = (state[rows, layer] for state in chain.states)
        alpha, sigma = self.sampler.alpha[layer + 1], self.sampler.sigma[layer + 1]
        return Visit(layer, chain.labels, chain.context, x, mean, s, alpha, sigma)

    def critic_loss(self, critic: nn.Module, step: int, rng: Rng) -> Tensor:
        """Denoising score matching: E sigma^2 |critic(x) - u|^2. The mean of u, given x, is the sampler's own score."""
        at = self.visit(step, rng)
        x, u = at.perturb(rng)
        return at.weighted((at.noise_by(critic, x) - u).square())

    def sampler_loss(self, sampler: nn.Module, step: int, rng: Rng) -> Tensor:
        """E sigma^2 (2 f . (u - teacher(x)) - |f|^2), where f = critic(x) - teacher(x).

        It is the Fisher divergence from the teacher, when the critic is right. Gradients pass through both inputs.
        """
        assert self.critic
        with autocast():
            at = self.visit(step, rng, ahead=1)
            mean, s = sampler(at.x, at.layer, at.labels, at.context)  # the layer once more, now with gradients
            x, u = replace(at, mean=mean, s=s).perturb(rng.at("sampler", step))
            target = at.noise_by(self.guided_teacher, x)
            f = at.noise_by(self.critic, x) - target
        return at.weighted(2 * f * (u - target) - f.square())


if __name__ == "__main__":
    main()
