"""Turn a diffusion model into a sampler of one step or a few.

A fake score network, or critic, learns the score of the sampler's own samples at each noise level. The sampler is then
trained so that this score agrees with the teacher's. Both start from the teacher's weights, and neither needs data.
SiD (Zhou et al., arXiv 2404.04057) compares the scores of finished samples, and HSIVI-SM (Yu et al., arXiv 2310.17153)
those at each layer of a chain of noisy DDIM-like steps. With --match, the sampler learns instead to give real data's
moments in a frozen network's features. Throughout, x = alpha x0 + sigma noise with alpha^2 + sigma^2 = 1.

    accelerate launch train_speedup.py --teacher runs/dit --nfe 1
    accelerate launch train_speedup.py --teacher runs/dit --nfe 1 --match timm/resnet18.a1_in1k
    accelerate launch train_speedup.py --teacher google/ddpm-cifar10-32 --nfe 10 --recipe paper
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import common  # first, for a Ctrl-C during the slow imports

# isort: split
import torch
import torch.nn.functional as F
from accelerate import Accelerator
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
    max_internal_guidance: float | None = 1.3
    """Both scores take at most this much of the teacher's internal guidance, since a student exaggerates it."""
    student: str = ""
    """sid: a one-step model, such as a train_get.py run, to start from in place of the teacher's network."""
    script: tuple[str, ...] = ()
    """The files to rebuild the teacher and --student from, if their own scripts are gone."""
    data: str | None = None
    """The images for --match, or a conditioned teacher's captions and conditioning images. Unset, the teacher's."""
    condition_data: str | None = None
    """The folder of that data's conditioning images. Unset, the teacher's."""
    metadata: str = ""
    """The table of that data's labels, captions or conditioning images. Unset, the teacher's."""

    # The method
    nfe: PositiveInt = 5
    """Network evaluations per sample."""
    method: Literal["sid", "hsivi"] = "sid"
    """The loss. --recipe paper has hsivi's."""
    match: str = ""
    """Match real data in this network's features, in place of SiD's loss: a Hub vision model or a classifier run."""
    critic_steps: PositiveInt = 1
    """Updates of the fake score network for each update of the sampler. --max_steps counts the former."""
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
    """The fake score network's peak learning rate: unset, a quarter of the teacher's. With --match, the sampler's."""
    sampler_lr: NonNegativeFloat | None = None
    """The sampler's peak learning rate. Unset, the teacher's or --student's, divided by max(12, nfe^2)."""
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


# ------------------------------------------------------------------------------------------------------------- model


def levels(alphas_cumprod: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The alpha and sigma of the teacher's timesteps that are closest to (1 - t) x0 + t noise."""
    alpha_bar = alphas_cumprod[nearest_timestep(alphas_cumprod, 1 - t, t)]
    return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()


class Predictor(nn.Module):
    """A denoiser's estimate of x0, from x = alpha x0 + sigma noise."""

    def __init__(self, denoiser: Any, guidance: float = 1.0) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.guidance = guidance

    def forward(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, context: Any = None) -> Tensor:
        given = {"context": context} if isinstance(context, Condition) else {}
        guided = self.denoiser.denoise(x, alpha, sigma, labels, self.guidance, **given)
        if self.guidance == 1:
            return guided
        low, high = self.denoiser.defaults.guidance_interval or (0, 1)
        if (low, high) == (0, 1):
            return guided
        t = per_sample(sigma / (alpha + sigma), x)  # the teacher is guided at only some noise levels
        unguided = self.denoiser.denoise(x, alpha, sigma, labels, 1.0, **given)
        return torch.where((low <= t) & (t <= high), guided, unguided)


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
            if i > 0:
                noise = rng.normal(*noise.shape[1:])
            x = alpha * clean + sigma * noise
            clean = self.phi(x, alpha.expand(x.shape[0]), sigma.expand(x.shape[0]), batch.labels, batch.context)
            trace(clean)
        return clean

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        check_steps(sampling, self.nfe)
        return self(noise, batch, rng)


# --------------------------------------------------------------------------------------------------------------- SiD


def random_inputs(space: Space, data: Any, rng: Rng) -> Batch:
    """Noise, with random labels or with the conditions of random training samples."""
    context = data.draw(rng) if space.conditioned else None
    noise = rng.normal(*space.shape)
    labels = space.labels_at(rng.uniform())
    return Batch(noise, labels, context or noise.new_zeros(len(noise), 0))


class ScoreDistillation:
    """What SiD and HSIVI share: the teacher's real score, and a fake score network that follows the sampler.

    Both are written as estimates of x0. The models here are outside their DDP wrappers, and each loss is handed the
    wrapped model that it trains.
    """

    def __init__(self, cfg: Config, space: Space, sampler: Any, teacher: Any, data: Any) -> None:
        self.cfg = cfg
        self.space = space
        self.sampler = sampler
        self.data = data
        self.real_score = Predictor(teacher, 1.0 if cfg.guidance is None else cfg.guidance)
        self.fake_score = Predictor(copy.deepcopy(teacher)).requires_grad_()

    def fake_score_loss(self, fake_score: nn.Module, step: int, rng: Rng) -> Tensor:
        raise NotImplementedError

    def sampler_loss(self, sampler: nn.Module, step: int, rng: Rng) -> Tensor:
        raise NotImplementedError

    def flops(self, blank: Batch, teacher_pass: int) -> float:
        """The work for one sample in a step."""
        raise NotImplementedError


class SiD(ScoreDistillation):
    """Score identity distillation. Its times are a flow's: t = sigma / (alpha + sigma)."""

    def noisy_samples(self, sampler: nn.Module, rng: Rng) -> tuple[Batch, Tensor, Tensor, Tensor]:
        """A batch of new samples x0, and x, alpha and sigma at a random noise level."""
        batch = random_inputs(self.space, self.data, rng)
        x0 = sampler(batch.x, batch, rng)
        t = torch.sigmoid(0.69 + 1.6 * rng.normal())
        alpha, sigma = levels(self.real_score.denoiser.signal, t)
        x = per_sample(alpha, x0) * x0 + per_sample(sigma, x0) * rng.normal(*self.space.shape)
        return batch._replace(x=x0), x, alpha, sigma

    def fake_score_loss(self, fake_score: nn.Module, step: int, rng: Rng) -> Tensor:
        """Flow matching on the sampler's own samples: E |(fake(x) - x0) / t|^2."""
        with inference():
            batch, x, alpha, sigma = self.noisy_samples(self.sampler, rng)
        t = sigma / (alpha + sigma)
        error = fake_score(x, alpha, sigma, batch.labels, batch.context) - batch.x
        return (error / per_sample(t.clamp_min(0.05), x)).square().mean()

    def sampler_loss(self, sampler: nn.Module, step: int, rng: Rng) -> Tensor:
        """SiD's loss at its alpha = 1: E w (1 - t) (real - fake) . (fake - x0), with w = 1 / mean |real - x0|.

        The Fisher divergence is the mean of (real - fake)^2, where `fake` itself depends on the sampler. This loss
        gives that part of its gradient, and leaves out the part with `fake` held still, which an imperfect fake score
        spoils. Gradients pass through the samples and through the inputs of both networks.
        """
        with autocast():
            batch, x, alpha, sigma = self.noisy_samples(sampler, rng.at("sampler", step))
            real = self.real_score(x, alpha, sigma, batch.labels, batch.context)
            fake = self.fake_score(x, alpha, sigma, batch.labels, batch.context)
        t = sigma / (alpha + sigma)
        w = 1 / (real - batch.x).detach().abs().flatten(1).mean(dim=1).clamp_min(1e-5)
        return (per_sample(w * (1 - t), x) * (real - fake) * (fake - batch.x)).mean()

    def flops(self, blank: Batch, teacher_pass: int) -> float:
        sampling = layers.count_flops(lambda: self.sampler(blank.x, blank, Rng(0, device=blank.x.device)))
        return sampling + 3 * teacher_pass + (3 * sampling + 4 * teacher_pass) / self.cfg.critic_steps


# ------------------------------------------------------------------------------------------------------------- training


def make_sampler(network: Any, cfg: Config, space: Space) -> "FewStepSampler | Student | LayeredSampler":
    if cfg.method == "hsivi":
        return LayeredSampler(network, cfg, space)
    return Student(network) if cfg.student else FewStepSampler(network, cfg)


def load(checkpoint: Checkpoint) -> "FewStepSampler | Student | LayeredSampler":
    """How `common.sample` and `common.eval_fid` rebuild this script's model."""
    cfg = checkpoint.settings(Config)
    network = common.load_architecture(checkpoint, "student" if cfg.student else "teacher")
    return checkpoint.restore(make_sampler(network, cfg, checkpoint.space))


class Setup:
    """What every method starts from: the teacher, its data if that is needed, and the sampler with its EMA.

    All networks stay in eval mode, since dropout would add noise that the losses do not know of.
    """

    def __init__(self, cfg: Config, accelerator: Accelerator) -> None:
        self.cfg = cfg
        self.accelerator = accelerator
        self.teacher = common.load_teacher(cfg.teacher, cfg.script, conditions=True)
        self.space = space = self.teacher.space
        self.data: Any = None
        if space.conditioned or cfg.match:
            self.data = common.source_conditions(space, cfg.data, cfg.condition_data, metadata=cfg.metadata)
        cfg.only_with(self.data, "--match or a conditioned teacher", "data", "condition_data", "metadata")
        at_equal_cost = Sampling(cfg.nfe, cfg.guidance, self.teacher.model.samplers[0])
        self.teacher_preview = (self.teacher.model, common.resolve(self.teacher.model, space, at_equal_cost))

        self.source = common.load_student(cfg.student, space, cfg.script) if cfg.student else self.teacher
        check_flags(cfg)
        self.network = copy.deepcopy(self.source.model)
        self.sampler = make_sampler(self.network, cfg, space).to(accelerator.device).requires_grad_()
        self.ema = EMA(self.sampler, cfg.ema_decay)

    def make_run(self, model: nn.Module, flops: float = 0, trained_against: Sequence[Any] = (), **parts: Any) -> Run:
        """Its checkpoints carry the source's architecture, so that they sample without the teacher."""
        carry = self.source.architecture("student" if self.cfg.student else "teacher")
        against = [*trained_against, *self.source.space.trained_against]
        return Run(
            self.cfg, self.accelerator, self.space, flops=flops, carry=carry, trained_against=against,
            model=model, ema=self.ema, **parts,
        )  # fmt: skip

    def report(self, run: Run) -> None:
        if run.preview_due():
            run.preview(self.teacher_preview, self.ema.model, data=self.data)  # the teacher is on the left
        if run.due(self.cfg.fid_every):
            run.score(self.ema.model, self.data)


def with_limited_guidance(teacher: Any, limit: float | None) -> Any:
    limited = copy.copy(teacher)  # which shares the weights
    if limit is not None:
        limited.internal_guidance = min(teacher.internal_guidance, limit)
    return limited


def distil_scores(cfg: Config, accelerator: Accelerator, setup: Setup) -> None:
    teacher = with_limited_guidance(setup.teacher.model, cfg.max_internal_guidance)
    lr_of_sampler = resolve_settings(cfg, setup.teacher, setup.source)
    kind = HSIVI if cfg.method == "hsivi" else SiD
    method = kind(cfg, setup.space, setup.sampler, teacher, setup.data)

    blank = setup.space.blank(1, accelerator.device)
    level = torch.full((1,), 0.5**0.5).to(accelerator.device)
    teacher_pass = layers.count_flops(lambda: Predictor(teacher)(blank.x, level, level, blank.labels, blank.context))
    flops = method.flops(blank, teacher_pass)

    sampler_optimizer = make_optimizer(setup.sampler, cfg)
    optimizer = make_optimizer(method.fake_score, cfg)
    tune([*setup.network.blocks, *method.fake_score.denoiser.blocks, *teacher.blocks], cfg)
    sampler = accelerator.prepare(setup.sampler)
    fake_score = accelerator.prepare(method.fake_score)
    run = setup.make_run(sampler, flops, critic=fake_score, optimizer=optimizer, sampler_optimizer=sampler_optimizer)

    for step in run.steps():
        lr = learning_rate(step, cfg)
        fake_score.requires_grad_(True)
        for rng in run.rngs():
            with accelerator.accumulate(fake_score):
                loss = method.fake_score_loss(fake_score, step, rng)
                accelerator.backward(loss)
            run.log(loss=loss)
        run.update(optimizer, lr=lr)
        fake_score.requires_grad_(False)

        if step % cfg.critic_steps == 0:
            for rng in run.rngs():
                with accelerator.accumulate(sampler):
                    loss = method.sampler_loss(sampler, step, rng)
                    accelerator.backward(loss)
                run.log(sampler_loss=loss)
            run.update(sampler_optimizer, lr=lr * lr_of_sampler / cfg.lr if cfg.lr else lr_of_sampler)
            setup.ema.update(step // cfg.critic_steps)
        setup.report(run)


@command
def main() -> None:
    cfg = parse(Config, RECIPES, preset)
    accelerator = start(cfg)
    setup = Setup(cfg, accelerator)
    if cfg.match:
        match_moments(cfg, accelerator, setup)
    else:
        distil_scores(cfg, accelerator, setup)


# ===================================================================================================================
# That is all of the default method. Below are the settings that depend on the method, --student, --match and HSIVI-SM.

# -------------------------------------------------------------------------------------------------- settings left unset


def preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that suit the method, from those that were typed or stored."""
    settings: dict[str, Any] = {"nfe": 1 if given.get("student") else Config.nfe}
    if given.get("method") == "hsivi":
        settings.update(critic_steps=10, lr=3e-4, sampler_lr=2e-5, max_steps=2000, lr_schedule="wsd")
        settings.update(beta1=0.9, beta2=0.95)
    elif given.get("match"):
        settings.update(max_steps=2500, optimizer="muon", momentum=0.5, adamw_factor=0.5, beta1=0.5, beta2=0.99)
    elif given.get("nfe", settings["nfe"]) <= 2:  # a longer chain starts near the teacher, and has less to learn
        settings.update(max_steps=1500, max_internal_guidance=None)
    return settings


def trained_at(model: Pretrained) -> float:
    """A model's learning rate. A diffusers pipeline does not record it, so there it is taken to be DDPM's."""
    return model.checkpoint.settings(RunConfig).lr if model.checkpoint else 2e-4


def resolve_settings(cfg: Config, teacher: Pretrained, source: Pretrained) -> float:
    """Fill in, in `cfg` itself, the settings that were left to the teacher. Returns the sampler's learning rate."""
    if cfg.guidance is None:
        default = teacher.model.defaults.guidance
        cfg.guidance = 1.0 if default is None else default
    if cfg.lr is None:
        cfg.lr = trained_at(teacher) / 4
    if cfg.sampler_lr is None:  # the gradient passes through the whole chain, so a long one needs a lower rate
        cfg.sampler_lr = trained_at(source) / max(12, cfg.nfe**2)
    rates = f"--lr {cfg.lr:.3g} and --sampler_lr {cfg.sampler_lr:.3g}"
    notice(f"{cfg.method} for --nfe {cfg.nfe} at --guidance {cfg.guidance:g}, with {rates}.")
    return cfg.sampler_lr


def check_flags(cfg: Config) -> None:
    """Refuse flags that contradict each other, and name each that has no effect in this run."""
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
    of_scores = ("critic_steps", "sampler_lr", "guidance", "max_internal_guidance")
    cfg.only_with(not cfg.match, "a fake score network, which --match lacks", *of_scores)
    if cfg.match:
        cfg.critic_steps = 1
        cfg.guidance = None if cfg.guidance is None else 1.0
    if cfg.max_steps < cfg.critic_steps:
        raise UserError(f"--max_steps is below --critic_steps {cfg.critic_steps}, so the sampler would never learn.")


# ------------------------------------------------------------------------------------------------------------ --student


class Student(nn.Module, Generator):
    """Any one-step model, in the place of a FewStepSampler."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.defaults = network.defaults

    def forward(self, noise: Tensor, batch: Batch, rng: Rng) -> Tensor:
        return self.generate(noise, batch, rng, self.defaults)

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        return self.network.generate(noise, batch, rng, sampling)


# ----------------------------------------------------------------------------------------------------------- --match


class FeatureMaps:
    """What the loss sees of an image, each as (B, positions, width).

    These are a thumbnail, and each stage of the network with its mean. A narrow stage adds its std, which tells of
    texture, and its quarters, which tell of layout. A trained network is nearly blind to brightness and grain, so the
    thumbnail and two stages of random filters see those. Its gradient would drown theirs, so theirs is amplified.
    """

    def __init__(self, network: "common.Features", channels: int, device: torch.device) -> None:
        self.network = network
        first = Rng(0, positions=range(32)).normal(channels, 3, 3)
        second = Rng(1, positions=range(64)).normal(32, 3, 3)
        first = first - 0.8 * first.mean((1, 2, 3), keepdim=True)  # a little of the mean is kept, to see brightness
        second = second - second.mean((1, 2, 3), keepdim=True)
        self.filters = [F.normalize(bank.flatten(1)).view_as(bank).to(device) for bank in (first, second)]

    def __call__(self, images: Tensor, rng: Rng) -> list[Tensor]:
        maps = [thumbnail(amplified(images, 20), 8)]
        with autocast():  # noise hides what a network sees and an eye does not, such as specks on a flat background
            noisy = images + 0.1 * rng.uniform(1, 1, 1) * rng.normal(*images.shape[1:])
            stages = self.network.stages(jittered(noisy, self.network.stage_size(images.shape[2:]), rng))
        for stage in [*stages, *self.random_stages(amplified(images, 5))]:
            features = stage.flatten(2).mT
            mean = features.mean(dim=1, keepdim=True)
            if stage.shape[1] <= 256:
                std = ((features - mean).square().mean(dim=1, keepdim=True) + 1e-6).sqrt()
                maps += [features, torch.cat([mean, std], dim=2), thumbnail(stage, 2)]
            else:
                maps += [features, mean]
        return maps

    def random_stages(self, images: Tensor) -> list[Tensor]:
        """The root makes a faint edge count nearly as a strong one does."""
        edges = (F.conv2d(images, self.filters[0], padding=1).square() + 1e-3) ** 0.25
        return [edges, F.conv2d(F.avg_pool2d(edges, 2), self.filters[1], padding=1).relu()]


def thumbnail(grid: Tensor, side: int) -> Tensor:
    """Pool to about `side` rows and columns, as one position. A TPU's adaptive pooling needs sizes that divide."""
    return F.avg_pool2d(grid, [max(1, length // side) for length in grid.shape[2:]]).flatten(1)[:, None]


def amplified(images: Tensor, factor: float) -> Tensor:
    """The same values, with that many times the gradient."""
    return images.detach().float().lerp(images.float(), factor)


def jittered(images: Tensor, sizes: Sequence[int], rng: Rng) -> Tensor:
    """Resize, shrink a little and shift at random. The edges are repeated, since a crop would seldom show them."""
    for size in sizes:  # the rows, and then the columns, by matrix products, whose gradients any backend has
        length = images.shape[2]
        zoom = 1 + 0.15 * rng.uniform(1, 1)
        new = torch.arange(size, device=images.device) + 0.5
        old = torch.arange(length, device=images.device) + 0.5
        centres = length * ((1 - zoom) * rng.uniform(1, 1) + zoom * new[:, None] / size)
        weights = (1 - (centres.clamp(0.5, length - 0.5) - old).abs() / max(1, length / size)).relu()
        images = ((weights / weights.sum(dim=2, keepdim=True))[:, None] @ images).mT
    return images


class Sums(NamedTuple):
    """Sums over samples, of their features f and their covariates c."""

    features: Tensor  # f: (width,)
    cross: Tensor  # c f^T: (covariates, width)
    outer: Tensor  # f f^T: (width, width)

    @staticmethod
    def of(features: Tensor, covariates: Tensor) -> "Sums":
        """From (B, positions, width) and (B, covariates). Each sample counts as the mean over its positions."""
        pooled = features.mean(dim=1)
        flat = features.flatten(0, 1)
        return Sums(pooled.sum(dim=0), covariates.T @ pooled, flat.T @ flat / features.shape[1])

    @staticmethod
    def zero(like: Tensor) -> "Sums":
        """For the sizes and the device of `like`, (covariates, width)."""
        width = like.shape[1]
        return Sums(like.new_zeros(width), torch.zeros_like(like), like.new_zeros(width, width))

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*(a + b for a, b in zip(self, other, strict=True)))

    def means(self, count: float) -> "Sums":
        """Over the `count` samples of all processes, in float64 on the host."""
        return Sums(*(total.cpu().double() / count for total in add_up(self)))


class MapMoments(nn.Module):
    """Real data's features f in one map, as a linear model of the covariates c, and how the sampler's differ from it.

    With the whitened residual r = (f - mean - c slope) axes, the distance D is given by

        D^2 = |E r|^2 + |E c r^T|^2 + |E r r^T - covariance|^2 / 4.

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
        self.step_sums: Sums | None = None  # of the residuals in this step's microbatches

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
        errors = (self.mean_error, self.slope_error, self.covariance_error / 2)
        return sum(error.square().sum() for error in errors) ** 0.5

    def forward(self, features: Tensor, covariates: Tensor) -> Tensor:
        """D, with the gradient dD/dr = (mean_error + c slope_error + r covariance_error / 2) / D for each sample.

        The errors are those of earlier steps, so the gradient does not depend on how a batch is split.
        """
        r = (features - (self.mean + covariates @ self.slope)[:, None]) @ self.axes
        sums = Sums.of(r.detach(), covariates)
        self.step_sums = self.step_sums.plus(sums) if self.step_sums else sums
        gradient = (self.mean_error + covariates @ self.slope_error)[:, None] + r.detach() @ self.covariance_error / 2
        distance = self.distance()
        linearised = (r * gradient).sum(dim=2).mean() / (distance + 1e-6)
        return distance + (linearised - linearised.detach())

    def update(self, batch_size: int) -> Tensor:
        """Take a step's samples into the running errors, and return the new distance.

        Training swings if the mean lags, so that follows quickly. A class's mean must rest on 64 samples or more.
        """
        assert self.step_sums
        new = Sums(*add_up(total / batch_size for total in self.step_sums))
        self.step_sums = None
        update_average(self.mean_error, new.features, 0.3)
        update_average(self.slope_error, new.cross, min(0.05, batch_size / (64 * len(self.slope))))
        update_average(self.covariance_error, new.outer - self.covariance, 0.04)
        return self.distance()


def update_average(average: Tensor, new: Tensor, weight: float) -> None:
    average.add_(torch.where(new.isfinite(), weight * (new - average), 0))


class Moments(nn.Module):
    """The moments of every feature map, given a sample's covariates: its class, or a few numbers for its condition."""

    def __init__(self, feature_maps: Any, classes: int, space: Space, device: torch.device) -> None:
        super().__init__()
        self.feature_maps = feature_maps
        self.classes = classes
        blank = space.blank(1, device)
        count = self.covariates(blank).shape[1]
        self.centre = nn.Buffer(torch.zeros(count))  # these two whiten the covariates
        self.axes = nn.Buffer(torch.zeros(count, count))
        examples = feature_maps(space.codec.decode(blank.x), Rng(0, device=device))
        self.moments: Any = nn.ModuleList(MapMoments(features.shape[2], count) for features in examples)

    def covariates(self, batch: Batch) -> Tensor:
        if not batch.condition:
            return (batch.labels[:, None] == torch.arange(self.classes, device=batch.x.device)).float()
        text, image, _ = batch.condition  # one that is not in use is (B, 0)
        if text.ndim > 2:
            text = layers.binned(text.mean(dim=1), 64, dim=1)
        if image.ndim > 2:
            image = layers.binned(layers.binned(image, 4, dim=2), 4, dim=3).flatten(1)
        return torch.cat([text, image], dim=1).float()

    @torch.no_grad()
    @in_full_precision()  # a variance is a small difference of two large sums, which a GPU's TF32 would lose
    def fit(self, real: Iterable[tuple[Tensor, Batch, Rng]]) -> None:
        """Measure the real moments, from this process's share of the real images, which may be empty."""
        seen = self.centre.new_zeros(())
        covariate_sums = Sums.zero(self.axes)  # with the covariates in the place of the features
        map_sums = [Sums.zero(moments.slope) for moments in self.moments]
        for images, batch, rng in real:
            covariates = self.covariates(batch)
            seen = seen + covariates.new_tensor(len(covariates))
            covariate_sums = covariate_sums.plus(Sums.of(covariates[:, None], covariates))
            for i, features in enumerate(self.feature_maps(images, rng)):
                map_sums[i] = map_sums[i].plus(Sums.of(features, covariates))
            flush()
        count = add_up([seen])[0].item()

        centre, second_moment, _ = covariate_sums.means(count)
        variance, axes = torch.linalg.eigh(second_moment - centre.outer(centre))
        axes = axes / (variance.clamp_min(0) + 4 / count).sqrt()  # a rare class is pulled towards the mean of all
        self.centre.copy_(centre.float())
        self.axes.copy_(axes.float())
        for moments, sums in zip(self.moments, map_sums, strict=True):
            means = sums.means(count)
            slope = axes.T @ (means.cross - centre.outer(means.features))
            moments.fit(means.features, slope, means.outer)

    def forward(self, images: Tensor, batch: Batch, rng: Rng) -> Tensor:
        """The sum of the maps' distances."""
        covariates = (self.covariates(batch) - self.centre) @ self.axes
        pairs = zip(self.moments, self.feature_maps(images, rng), strict=True)
        return torch.stack([moments(features, covariates) for moments, features in pairs]).sum()

    def update(self, batch_size: int) -> Tensor:
        return torch.stack([moments.update(batch_size) for moments in self.moments]).sum()


def match_moments(cfg: Config, accelerator: Accelerator, setup: Setup) -> None:
    """Train the sampler to give real data's moments. The teacher is only its start, so it can pass the teacher."""
    space = setup.space
    device = accelerator.device
    if cfg.lr is None:
        cfg.lr = trained_at(setup.source) / max(8, cfg.nfe**2)
    network = common.load_features(cfg.match, flag="--match")
    real = common.real_pictures(setup.data, space, max(256, cfg.max_steps * cfg.batch_size // 4), cfg.seed)
    feature_maps = FeatureMaps(network, space.codec.image_shape[0], device)
    moments = Moments(feature_maps, max(1, space.num_classes), space, device).to(device)

    optimizer = make_optimizer(setup.sampler, cfg)
    tune(setup.network.blocks, cfg)
    sampler = accelerator.prepare(setup.sampler)
    run = setup.make_run(sampler, trained_against=[network.weights], optimizer=optimizer, moments=moments)
    if run.data_is_new:  # otherwise the checkpoint has the real moments
        moments.fit(real)

    for step in run.steps():
        for rng in run.rngs():
            with accelerator.accumulate(sampler):
                batch = random_inputs(space, setup.data, rng)
                with autocast():
                    images = space.codec.decode(sampler(batch.x, batch, rng))
                accelerator.backward(moments(images.clamp(-1, 1), batch, rng))
        run.update(optimizer, lr=learning_rate(step, cfg))
        run.log(loss=moments.update(cfg.batch_size))
        setup.ema.update(step)
        setup.report(run)


# ---------------------------------------------------------------------------------------------------------- HSIVI-SM


def timesteps(cfg: Config, alphas_cumprod: Tensor) -> Tensor:
    """nfe + 1 of the teacher's timesteps, from the noisiest down to 0."""
    length = len(alphas_cumprod)
    quadratic_starts_late = alphas_cumprod[int(0.8 * length)] > 0.01
    if cfg.grid == "uniform" or (cfg.grid == "auto" and quadratic_starts_late):
        stride = length // (cfg.nfe + 1)
        if cfg.from_noise:
            nearly_noise = min(length - 1, int((alphas_cumprod > 0.002).sum()))
            stride = max(stride, nearly_noise // cfg.nfe)
        steps = torch.arange(cfg.nfe + 1) * stride
    else:
        steps = torch.linspace(0, (0.8 * length) ** 0.5, cfg.nfe + 1, dtype=torch.float64).square().round().long()
    if len(steps.unique()) <= cfg.nfe:
        raise UserError(
            f"--nfe {cfg.nfe} would repeat a timestep of the teacher's {length}. Use fewer, or --grid uniform."
        )
    return steps.flip(0)


def noise_in(x: Tensor, x0: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
    """The noise that an estimate of x0 implies. It is the score times -sigma."""
    return (x - per_sample(alpha, x) * x0) / per_sample(sigma, x)


class LayeredSampler(nn.Module, Generator):
    """HSIVI's chain. Layer i takes x from level i down to level i + 1."""

    def __init__(self, denoiser: Any, cfg: Config, space: Space) -> None:
        super().__init__()
        self.phi = Predictor(denoiser)
        self.nfe = cfg.nfe
        self.eta = cfg.eta
        self.defaults = Sampling(steps=cfg.nfe)
        alphas_cumprod = denoiser.signal.cpu().double()
        alpha_bar = alphas_cumprod[timesteps(cfg, alphas_cumprod)]
        self.alpha = nn.Buffer(alpha_bar.sqrt().float(), persistent=False)
        self.sigma = nn.Buffer((1 - alpha_bar).sqrt().float(), persistent=False)
        shape = space.shape if "pixel" in cfg.noise_scale else [1] * len(space.shape)
        self.g = nn.Parameter(torch.zeros(cfg.nfe if "layer" in cfg.noise_scale else 1, *shape))

    def forward(self, x: Tensor, layer: Tensor, labels: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        """The mean and std of each sample's next x, where `layer` is (B,).

        As in DDIM, x' = alpha' x0 + sqrt(sigma'^2 - c^2) noise + c e^g new, but with a learned g.
        """
        x0 = self.phi(x, self.alpha[layer], self.sigma[layer], labels, context)
        trace(x0)
        noise = noise_in(x, x0, self.alpha[layer], self.sigma[layer])
        alpha = per_sample(self.alpha[layer], x)
        sigma = per_sample(self.sigma[layer], x)
        alpha_next = per_sample(self.alpha[layer + 1], x)
        sigma_next = per_sample(self.sigma[layer + 1], x)
        c = self.eta * sigma_next / sigma * (1 - (alpha / alpha_next) ** 2).sqrt()
        kept_noise = (sigma_next**2 - c**2).clamp_min(0).sqrt() * noise
        g = self.g[layer] if len(self.g) > 1 else self.g
        return alpha_next * x0 + kept_noise, c * g.exp()

    def roll_out(self, x: Tensor, labels: Tensor, rng: Rng, context: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """Every layer's input, and its output's mean and std, each as (B, nfe, ...)."""
        visited = []
        for i in range(self.nfe):
            mean, std = self(x, torch.full_like(labels, i), labels, context)
            visited.append((x, mean, std))
            x = mean + std * rng.normal(*x.shape[1:])
            flush()
        inputs, means, stds = (torch.stack(tensors, dim=1) for tensors in zip(*visited, strict=True))
        return inputs, means, stds

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        check_steps(sampling, self.nfe)
        _, means, _ = self.roll_out(noise, batch.labels, rng, batch.context)
        return means[:, -1]  # without the last layer's noise


@dataclass
class Visit:
    """One layer of each sample's chain."""

    layer: Tensor
    labels: Tensor
    context: Condition | None
    x: Tensor  # the layer's input
    mean: Tensor  # of its output
    std: Tensor
    alpha: Tensor  # at the noise level of its output
    sigma: Tensor

    def perturb(self, rng: Rng) -> tuple[Tensor, Tensor]:
        """The layer's output x, and u: the score of N(mean, std^2) at x, times -sigma to compare with a noise."""
        n = rng.normal(*self.mean.shape[1:])
        x = self.mean + self.std * n
        return x, per_sample(self.sigma, n) * n / self.std

    def noise_by(self, network: nn.Module, x: Tensor) -> Tensor:
        x0 = network(x, self.alpha, self.sigma, self.labels, self.context)
        return noise_in(x, x0, self.alpha, self.sigma)

    def weighted(self, values: Tensor) -> Tensor:
        return (self.sigma**2 * values.flatten(1).sum(dim=1)).mean()


class Chain:
    """One run of the sampler for each sample of a microbatch. It serves up to nfe steps, from `first_step` on.

    Each sample starts at a random layer, and takes the next one in each step.
    """

    def __init__(self, sampler: LayeredSampler, space: Space, data: Any, first_step: int, rng: Rng) -> None:
        self.sampler = sampler
        self.first_step = first_step
        rng = rng.at("rollout", first_step)
        self.labels = space.labels_at(rng.uniform())
        self.context = data.draw(rng) if space.conditioned else None
        first_layer = rng.integers(sampler.nfe)
        with inference():
            self.states = sampler.roll_out(rng.normal(*space.shape), self.labels, rng, self.context)
        self.layer_at_step = {first_step + i: (first_layer + i) % sampler.nfe for i in range(sampler.nfe + 1)}
        flush()

    def visit(self, step: int) -> Visit:
        layer = self.layer_at_step[step]
        rows = torch.arange(len(layer), device=layer.device)
        x, mean, std = (state[rows, layer] for state in self.states)
        alpha = self.sampler.alpha[layer + 1]
        sigma = self.sampler.sigma[layer + 1]
        return Visit(layer, self.labels, self.context, x, mean, std, alpha, sigma)


class HSIVI(ScoreDistillation):
    """Score matching at the output of each of the sampler's layers.

    The sampler stands still for --critic_steps steps, and every layer of a chain is a valid sample. So a chain is run
    once and used for several steps. Its noise follows from its first step, so a resume can make it again.
    """

    def __init__(self, cfg: Config, space: Space, sampler: Any, teacher: Any, data: Any) -> None:
        super().__init__(cfg, space, sampler, teacher, data)
        self.chains: dict[int, Chain] = {}  # the latest of each microbatch, by its first position in the batch

    def chain(self, step: int, rng: Rng) -> Chain:
        """The chain that serves this step. A new one starts after each update of the sampler, and every nfe steps."""
        steps_since_update = (step - 1) % self.cfg.critic_steps
        first_step = step - steps_since_update % self.cfg.nfe
        microbatch = rng.positions[0]
        if microbatch not in self.chains or self.chains[microbatch].first_step != first_step:
            self.chains[microbatch] = Chain(self.sampler, self.space, self.data, first_step, rng)
        return self.chains[microbatch]

    def fake_score_loss(self, fake_score: nn.Module, step: int, rng: Rng) -> Tensor:
        """Denoising score matching: E sigma^2 |fake(x) - u|^2. The mean of u, given x, is the sampler's own score."""
        at = self.chain(step, rng).visit(step)
        x, u = at.perturb(rng)
        return at.weighted((at.noise_by(fake_score, x) - u).square())

    def sampler_loss(self, sampler: nn.Module, step: int, rng: Rng) -> Tensor:
        """E sigma^2 (2 f . (u - real(x)) - |f|^2), where f = fake(x) - real(x).

        It is the Fisher divergence from the teacher, when the fake score is right. Gradients pass through both inputs.
        """
        with autocast():
            at = self.chain(step, rng).visit(step + 1)  # a layer that the fake score has not just been trained on
            mean, std = sampler(at.x, at.layer, at.labels, at.context)  # the layer once more, now with gradients
            x, u = replace(at, mean=mean, std=std).perturb(rng.at("sampler", step))
            real = at.noise_by(self.real_score, x)
            f = at.noise_by(self.fake_score, x) - real
        return at.weighted(2 * f * (u - real) - f.square())

    def flops(self, blank: Batch, teacher_pass: int) -> float:
        """A share of a chain, the fake score's three passes, and a share of the sampler's update."""
        return teacher_pass * (4 + 7 / self.cfg.critic_steps)


if __name__ == "__main__":
    main()
