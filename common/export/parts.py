"""The functions that a model is exported as, and the proof that together they give its own samples."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint.scripts import MODULE_PREFIX
from common.codecs import Latents
from common.data.base import encode_condition
from common.data.decoding import LABELS, coloured
from common.errors import UserError, brief, notice
from common.export.graphs import Graph, sample
from common.interfaces import Batch, Condition, Denoiser, FlowSampler, Point, Sampling, Space
from common.rng import Rng
from common.schedulers import DryRun

TOLERANCE = 2 / 255  # one gray level, in [-1, 1]
BATCH = 7  # the batch size of the example inputs. No other axis has that length
_MOST_STEPS = 250  # an exported step serves every number of steps up to this
_MOST_UNROLLED = 50  # steps that may be built into one graph


class Part(nn.Module):
    """One exported file: a function that uses the weights of `modules`. `inputs` has an example of each argument."""

    def __init__(self, function: Graph, output: str, modules: list[nn.Module], **inputs: Tensor) -> None:
        super().__init__()
        self.function = function
        self.output = output  # the name of its result
        self.inputs = inputs
        self.used = nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    @functools.cached_property
    def program(self) -> torch.export.ExportedProgram:
        inputs = tuple(self.inputs.values())
        any_batch_size = tuple({0: torch.export.Dim.AUTO} for _ in inputs)
        with symbolic_len():
            program = torch.export.export(self, inputs, dynamic_shapes=(any_batch_size,))
        program.example_inputs = None  # they would be pickled, and torch 2.9 makes guards from them that cannot run
        return program


class _SuppliedRng(Rng):
    """Gives a sampler the noise of its later steps from `sample_noise`. Other noise, such as GET's start, is fixed."""

    def __init__(self, sample_noise: Callable[[], Tensor], like: Tensor, fixed: dict[tuple[int, ...], Tensor]) -> None:
        super().__init__(0, "sample")
        self.sample_noise = sample_noise
        self.like = like
        self.fixed = fixed

    def normal(self, *shape: int) -> Tensor:
        if shape == self.like.shape[1:]:
            return self.sample_noise()
        if shape not in self.fixed:
            notice("This model's start state is random. The export has one fixed draw of it.")
            self.fixed[shape] = super().normal(*shape)
        return self.fixed[shape].expand(self.like.shape[0], *shape)


@runtime_checkable
class _HasConfig(Protocol):
    """A model that keeps its script's settings."""

    cfg: Any


@runtime_checkable
class _GuidesSomeChannels(Protocol):
    """Settings by which guidance applies only to the first channels, or with 0 to all."""

    guided_channels: int


@runtime_checkable
class _FewStepSampler(Protocol):
    """A student that takes a fixed number of steps."""

    nfe: int


class Export:
    """A generator of images as `parts`, with the `metadata` that `graphs.sample` needs beside them.

    A diffusion model is a denoiser and one step of its sampler, which serve any number of steps and any guidance. If
    those do not give what its `generate` gives, and for any other model, a part has the whole of `generate`.
    """

    def __init__(self, model: Any, space: Space) -> None:
        self.model = model
        self.space = space
        self.rng = Rng(0, "export", positions=range(BATCH))
        self._autoencoder = [space.codec.model] if isinstance(space.codec, Latents) else []
        self._fixed: dict[tuple[int, ...], Tensor] = {}
        self.parts: dict[str, Part] = {}
        self.metadata: dict[str, Any] = {"format_version": 1, "shape": list(space.shape), "classes": space.classes}
        self.noise = self.rng.normal(*space.shape)
        self.conditions = {"labels": torch.arange(BATCH) % max(1, space.num_classes)}
        self._add_conditions()
        self.sampling: Sampling = model.defaults
        if isinstance(model, Denoiser):
            self._add_denoiser()
            why = self._add_step()
            if why:
                notice(
                    f"One step of its sampler cannot be exported alone ({why}), so its default settings are built in."
                )
        if "step" not in self.parts:
            self._add_generate()
        self.metadata |= {"steps": self.sampling.steps or 1, "guidance": self.sampling.guidance or 1.0}

    # -------------------------------------------------------------------------------------------------------- the parts

    def _add_conditions(self) -> None:
        """Add the encoders of captions and conditioning images, and an example of what each gives."""
        space = self.space
        text = space.text
        self.metadata |= {"caption_length": text.length if text else 0, "image_shape": list(space.condition_shape)}
        if text:
            ids = self.rng.integers(4, text.length)
            counts = torch.arange(BATCH).flip(0) % (text.length + 1)
            self.parts["text"] = Part(text.of_tokens, "text", [text.model], ids=ids, counts=counts)
            self.conditions["text"] = text.of_tokens(ids, counts)
        if space.condition_shape:
            without_text = dataclasses.replace(space, text=None)

            def encode(pixels: Tensor) -> Tensor:
                return encode_condition(Condition(None, pixels, pixels), without_text, pixels.device).partner

            pixels = self.rng.integers(256, *space.condition_shape).to(torch.uint8)
            self.parts["image"] = Part(encode, "image", self._autoencoder, pixels=pixels)
            self.conditions["image"] = encode(pixels)
            kind = space.source.condition_kind if space.source else "picture"
            self.metadata["image_kind"] = kind
            if kind == "labels":
                self.metadata["palette"] = coloured(np.arange(LABELS)).tolist()

    def _batch(self, like: Tensor, labels: Tensor, *given: Tensor) -> Batch:
        """A Batch from a graph's flat inputs. `given` has the encoded text and conditioning image, if there are any."""
        nothing = like.new_zeros(like.shape[0], 0)
        if not given:
            return Batch(like, labels, nothing)
        text = given[0] if self.space.text else nothing
        image = given[-1] if self.space.condition_shape else nothing
        return Batch(like, labels, Condition(text, image, nothing))

    def _decode(self, x: Tensor) -> Tensor:
        return self.space.codec.decode(x).clamp(-1, 1)

    def _add_denoiser(self) -> None:
        def denoise(x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, *given: Tensor) -> Tensor:
            context = {"context": self._batch(x, labels, *given).context} if given else {}
            return self.model.denoise(x, alpha, sigma, labels, **context)

        timesteps = torch.linspace(0, len(self.model.signal) * 0.8, BATCH).long()
        alphas_cumprod = self.model.signal[timesteps]
        alpha, sigma = alphas_cumprod.sqrt(), (1 - alphas_cumprod).sqrt()
        inputs = {"x": self.noise, "alpha": alpha, "sigma": sigma, **self.conditions}
        self.parts["denoiser"] = Part(denoise, "clean", [self.model], **inputs)
        if self._autoencoder:
            self.parts["decoder"] = Part(self._decode, "images", self._autoencoder, latents=self.noise)

    def _add_step(self) -> str:
        """Add one step of the model's sampler as a part, and return ''. If that cannot be done, return the reason."""
        model = self.model
        counts = range(1, max(_MOST_STEPS, model.defaults.steps or 1) + 1)
        if isinstance(model, FlowSampler):
            sampling = model.defaults
            times = {str(count): model.times(dataclasses.replace(sampling, steps=count)) for count in counts}
            advance = functools.partial(_flow_step, model)
        elif "ddim" in model.samplers:
            sampling = dataclasses.replace(model.defaults, sampler="ddim", steps=50)
            schedulers = {count: self._scheduler(dataclasses.replace(sampling, steps=count)) for count in counts}
            times = {
                str(count): _times_of(scheduler)
                for count, scheduler in schedulers.items()
                if scheduler and _is_even(scheduler)
            }
            clip = schedulers[50].config.clip_sample if schedulers[50] else False
            advance = functools.partial(_ddim_step, clip=clip)
        else:
            return "its script has no `advance`"

        draws_noise = False

        def step(
            z: Tensor,
            v: Tensor,
            t: Tensor,
            z_before: Tensor,
            v_before: Tensor,
            t_before: Tensor,
            t_next: Tensor,
            noise: Tensor,
        ) -> Tensor:
            now = Point(z, t[0], v)  # type: ignore[arg-type]
            before = Point(z_before, t_before[0], v_before)  # type: ignore[arg-type]

            def sample_noise() -> Tensor:
                nonlocal draws_noise
                draws_noise = True
                return noise

            rng = _SuppliedRng(sample_noise, z, {})
            first = advance(now, None, t_next[0], rng)
            later = advance(now, before, t_next[0], rng)
            return torch.where(t_before[0] < 0, first, later)

        t = torch.full((BATCH,), 0.5)
        z, v, z_before, v_before, noise = (self.rng.normal(*self.space.shape) for _ in range(5))
        inputs = dict(
            z=z, v=v, t=t, z_before=z_before, v_before=v_before, t_before=t + 0.2, t_next=t - 0.2, noise=noise
        )
        part = Part(step, "z_next", [], **inputs)
        has_null = bool(self.space.classes or self.space.conditioned) and sampling.guidance is not None
        metadata = {
            "times": times,
            "can_guide": has_null,
            "guidance_interval": list(sampling.guidance_interval or (0, 1)),
            "guided_channels": 0,
        }
        if isinstance(model, _HasConfig) and isinstance(model.cfg, _GuidesSomeChannels):
            metadata["guided_channels"] = model.cfg.guided_channels
        try:
            graphs = {**self.parts, "step": part.program.module()}
            metadata["draws_noise"] = draws_noise
            error = self.error(graphs, self.metadata | metadata, sampling)
        except Exception as failure:  # an edited step can do anything, and torch's tracer raises unrelated types
            return brief(failure)
        if not error <= TOLERANCE:
            return f"it would be {error * 127.5:.0f} gray levels from the model's own `generate`"
        self.parts["step"] = part
        self.sampling = sampling
        self.metadata |= metadata
        return ""

    def _scheduler(self, sampling: Sampling) -> Any:
        """The scheduler that the model would follow, if it follows one."""
        dry_run = DryRun(**vars(sampling))
        with contextlib.suppress(UserError, IndexError):
            self.model.generate(self.noise, self._batch(self.noise, *self.conditions.values()), self.rng, dry_run)
        return dry_run.schedulers[-1] if dry_run.schedulers else None

    def _add_generate(self) -> None:
        """Add the whole of the model's `generate` as one part, with its default settings built in."""
        if (self.sampling.steps or 1) > _MOST_UNROLLED:
            raise UserError(f"Its {self.sampling.steps} steps are too many to build in: {_MOST_UNROLLED} at most.")
        noises: list[Tensor] = []

        def record_noise() -> Tensor:
            noises.append(self.rng.normal(*self.space.shape))
            return noises[-1]

        self._model_samples(record_noise, BATCH, self.sampling)
        if isinstance(self.model, _FewStepSampler):  # HSIVI samples noise after its last step too, and does not use it
            del noises[self.model.nfe :]
        later_noises = {f"noise_{step}": noise for step, noise in enumerate(noises[1:], 2)}
        count = len(self.conditions)

        def generate(noise: Tensor, *rest: Tensor) -> Tensor:
            batch = self._batch(noise, *rest[:count])
            next_noise = functools.partial(next, iter(rest[count:]), noise)
            rng = _SuppliedRng(next_noise, noise, self._fixed)
            return self._decode(self.model.generate(noise, batch, rng, self.sampling))

        inputs = {"noise": self.noise, **self.conditions, **later_noises}
        self.parts["generate"] = Part(generate, "images", [self.model, *self._autoencoder], **inputs)
        self.metadata["later_noises"] = len(later_noises)

    # -------------------------------------------------------------------------------------------------------- the proof

    def error(self, graphs: Mapping[str, Graph], metadata: Mapping[str, Any], sampling: Sampling) -> float:
        """The largest difference of `graphs.sample` from the model's own `generate`, for the same noise."""
        trials = [sampling]
        if "generate" not in graphs:
            if (sampling.steps or 1) > 20:  # a long default is tried in fewer steps
                trials = [dataclasses.replace(sampling, steps=10)]
            guidance = 2.0 if metadata["can_guide"] else sampling.guidance
            trials.append(dataclasses.replace(sampling, steps=4, guidance=guidance))
            if isinstance(self.model, FlowSampler):  # a copy's own last step differs most where that step is long
                trials += [dataclasses.replace(sampling, steps=steps) for steps in (1, 2)]

        def seeded_noise() -> Callable[[], Tensor]:
            return functools.partial(Rng(1, positions=range(2)).normal, *self.space.shape)

        conditions = [condition[:2] for condition in self.conditions.values()]
        errors = []
        for trial in trials:
            exported = sample(graphs, metadata, seeded_noise(), conditions, trial.steps or 1, trial.guidance or 1.0)
            expected = self._model_samples(seeded_noise(), 2, trial)
            errors.append((exported - expected).abs().max())
        return float(torch.stack(errors).max())

    def _model_samples(self, sample_noise: Callable[[], Tensor], count: int, sampling: Sampling) -> Tensor:
        """`count` images from the model's own `generate`."""
        noise = sample_noise()
        batch = self._batch(noise, *(condition[:count] for condition in self.conditions.values()))
        rng = _SuppliedRng(sample_noise, noise, self._fixed)
        return self._decode(self.model.generate(noise, batch, rng, sampling))


def halves(model: Any, space: Space) -> dict[str, Part]:
    """An autoencoder's encoder and decoder, as parts."""
    images = Rng(0, "export", positions=range(BATCH)).normal(*space.shape).tanh()
    decoder = Part(lambda z: model.decode(z).clamp(-1, 1), "images", [model], latents=model.encode(images))
    return {"encoder": Part(model.encode, "latents", [model], images=images), "decoder": decoder}


# -------------------------------------------------------------------------------------------------------- sampler steps


def _flow_step(model: Any, now: Point, before: Point | None, t_next: Any, rng: Rng) -> Tensor:
    """The model's `advance`, or in the last step its estimate. `t_next` is a tensor, so the graph holds both."""
    return torch.where(t_next > 0, model.advance(now, before, t_next, rng, model.defaults), now.estimate)


def _ddim_step(now: Point, before: Point | None, t_next: Any, rng: Rng, clip: bool) -> Tensor:
    """DDIM's step in a flow's terms: mix the estimates of the clean sample and of the noise anew, for `t_next`."""
    clean = now.estimate
    noise = now.z + (1 - now.t) * now.v
    if clip:
        clean = clean.clamp(-1, 1)
    return (1 - t_next) * clean + t_next * noise


def _times_of(scheduler: Any) -> list[float]:
    """A diffusers scheduler's noise levels as a flow's times: t = sigma / (alpha + sigma)."""
    alphas_cumprod = [*scheduler.alphas_cumprod[scheduler.timesteps].tolist(), float(scheduler.final_alpha_cumprod)]
    return [math.sqrt(1 - a) / (math.sqrt(a) + math.sqrt(1 - a)) for a in alphas_cumprod]


def _is_even(scheduler: Any) -> bool:
    """Whether each of diffusers' DDIM steps ends where the next begins."""
    stride = scheduler.config.num_train_timesteps // scheduler.num_inference_steps
    return bool((scheduler.timesteps.diff() == -stride).all() and scheduler.timesteps[-1] < stride)


@contextlib.contextmanager
def symbolic_len() -> Iterator[None]:
    """Within it, a loaded script's `len(x)` is `x.shape[0]`. Python's own gives an int, which fixes the batch size.

    Only a user's copy of a script needs this.
    """
    scripts = [vars(module) for name, module in sys.modules.items() if name.startswith(MODULE_PREFIX)]
    scripts = [names for names in scripts if "len" not in names]
    for names in scripts:
        names["len"] = lambda x: x.shape[0] if isinstance(x, Tensor) else len(x)
    try:
        yield
    finally:
        for names in scripts:
            del names["len"]
