"""The functions that a model is exported as, and the proof that together they give its own samples."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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
BATCH = 7  # of the examples. No other axis has that length
_MOST_STEPS, _MOST_UNROLLED = 250, 50


class Part(nn.Module):
    """One file: a function of some modules. `inputs` has an example of each argument, by name."""

    def __init__(self, function: Graph, output: str, modules: list[nn.Module], **inputs: Tensor) -> None:
        super().__init__()
        self.function, self.output, self.inputs, self.used = function, output, inputs, nn.ModuleList(modules)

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


class _Supplied(Rng):
    """Gives a sampler the noise of its later steps from `draw`. Other draws, as of GET's start, are fixed."""

    def __init__(self, draw: Callable[[], Tensor], like: Tensor, fixed: dict[tuple[int, ...], Tensor]) -> None:
        super().__init__(0, "sample")
        self.draw, self.like, self.fixed = draw, like, fixed

    def normal(self, *shape: int) -> Tensor:
        if shape == self.like.shape[1:]:
            return self.draw()
        if shape not in self.fixed:
            notice("This model's start state is random. The export has one fixed draw of it.")
            self.fixed[shape] = super().normal(*shape)
        return self.fixed[shape].expand(self.like.shape[0], *shape)


class Export:
    """A generator of images as `parts`, with the `notes` that `graphs.sample` needs beside them.

    A diffusion model is a denoiser and one step of its sampler, which serve any number of steps and any guidance. If
    those do not give what its `generate` gives, and for any other model, a part has the whole of `generate`.
    """

    def __init__(self, model: Any, space: Space) -> None:
        self.model, self.space, self.rng = model, space, Rng(0, "export", positions=range(BATCH))
        self._autoencoder = [space.codec.model] if isinstance(space.codec, Latents) else []
        self._fixed: dict[tuple[int, ...], Tensor] = {}
        self.parts: dict[str, Part] = {}
        self.notes: dict[str, Any] = {"format_version": 1, "shape": list(space.shape), "classes": space.classes}
        self.noise = self.rng.normal(*space.shape)
        self.conditions = {"labels": torch.arange(BATCH) % max(1, space.num_classes)}
        self._add_conditions()
        self.sampling: Sampling = model.defaults
        if isinstance(model, Denoiser):
            self._add_denoiser()
            if why := self._add_step():
                notice(
                    f"One step of its sampler cannot be exported alone ({why}), so its default settings are built in."
                )
        if "step" not in self.parts:
            self._add_generate()
        self.notes |= {"steps": self.sampling.steps or 1, "guidance": self.sampling.guidance or 1.0}

    # ---- the parts

    def _add_conditions(self) -> None:
        space, text = self.space, self.space.text
        kind = space.source.condition_kind if space.source else "picture"
        self.notes |= {"caption_length": text.length if text else 0, "image_shape": list(space.condition_shape)}
        if text:
            ids, counts = self.rng.integers(4, text.length), torch.arange(BATCH).flip(0) % (text.length + 1)
            self.parts["text"] = Part(text.of_tokens, "text", [text.model], ids=ids, counts=counts)
            self.conditions["text"] = text.of_tokens(ids, counts)
        if space.condition_shape:
            plain = dataclasses.replace(space, text=None)

            def encode(pixels: Tensor) -> Tensor:
                return encode_condition(Condition(None, pixels, pixels), plain, pixels.device).partner

            pixels = self.rng.integers(256, *space.condition_shape).to(torch.uint8)
            self.parts["image"] = Part(encode, "image", self._autoencoder, pixels=pixels)
            self.conditions["image"] = encode(pixels)
            self.notes["image_kind"] = kind
            self.notes |= {"palette": coloured(np.arange(LABELS)).tolist()} if kind == "labels" else {}

    def _batch(self, like: Tensor, labels: Tensor, *given: Tensor) -> Batch:
        nothing = like.new_zeros(like.shape[0], 0)
        text, image = given[0] if self.space.text else nothing, given[-1] if self.space.condition_shape else nothing
        return Batch(like, labels, Condition(text, image, nothing) if given else nothing)

    def _decode(self, x: Tensor) -> Tensor:
        return self.space.codec.decode(x).clamp(-1, 1)

    def _add_denoiser(self) -> None:
        def denoise(x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, *given: Tensor) -> Tensor:
            context = {"context": self._batch(x, labels, *given).context} if given else {}
            return self.model.denoise(x, alpha, sigma, labels, **context)

        signal = self.model.signal[torch.linspace(0, len(self.model.signal) * 0.8, BATCH).long()]
        inputs = {"x": self.noise, "alpha": signal.sqrt(), "sigma": (1 - signal).sqrt(), **self.conditions}
        self.parts["denoiser"] = Part(denoise, "clean", [self.model], **inputs)
        if self._autoencoder:
            self.parts["decoder"] = Part(self._decode, "images", self._autoencoder, latents=self.noise)

    def _add_step(self) -> str:
        """Or else say why not."""
        model, steps = self.model, range(1, max(_MOST_STEPS, self.model.defaults.steps or 1) + 1)
        if isinstance(model, FlowSampler):
            sampling = model.defaults
            times = {str(count): model.times(dataclasses.replace(sampling, steps=count)) for count in steps}
            advance = functools.partial(_flow_step, model)
        elif "ddim" in model.samplers:
            sampling = dataclasses.replace(model.defaults, sampler="ddim", steps=50)
            chains = {str(count): self._ddim_chain(dataclasses.replace(sampling, steps=count)) for count in steps}
            times = {count: _times_of(chain) for count, chain in chains.items() if chain and _is_even(chain)}
            advance = functools.partial(_ddim_step, clip=chains["50"].config.clip_sample if chains["50"] else False)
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

            def draw() -> Tensor:
                nonlocal draws_noise
                draws_noise = True
                return noise

            rng = _Supplied(draw, z, {})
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
        notes = {
            "times": times, "can_guide": has_null, "guidance_interval": list(sampling.guidance_interval or (0, 1)),
            "guided_channels": getattr(getattr(model, "cfg", None), "guided_channels", 0),
        }  # fmt: skip
        try:
            graphs = {**self.parts, "step": part.program.module()}
            notes["draws_noise"] = draws_noise
            error = self.error(graphs, self.notes | notes, sampling)
        except Exception as failure:  # an edited step can do anything, and torch's tracer raises unrelated types
            return brief(failure)
        if not error <= TOLERANCE:
            return f"it would be {error * 127.5:.0f} gray levels from the model's own `generate`"
        self.parts["step"], self.sampling = part, sampling
        self.notes |= notes
        return ""

    def _ddim_chain(self, sampling: Sampling) -> Any:
        """The scheduler that the model would follow, if it follows one."""
        dry_run = DryRun(**vars(sampling))
        with contextlib.suppress(UserError, IndexError):
            self.model.generate(self.noise, self._batch(self.noise, *self.conditions.values()), self.rng, dry_run)
        return dry_run.schedulers[-1] if dry_run.schedulers else None

    def _add_generate(self) -> None:
        if (self.sampling.steps or 1) > _MOST_UNROLLED:
            raise UserError(f"Its {self.sampling.steps} steps are too many to build in: {_MOST_UNROLLED} at most.")
        later: list[Tensor] = []
        self.own_samples(lambda: later.append(self.rng.normal(*self.space.shape)) or later[-1], BATCH, self.sampling)  # type: ignore[func-returns-value]
        later = later[1 : getattr(self.model, "nfe", None)]  # HSIVI's last draw follows its last step, and is not used
        count = len(self.conditions)

        def generate(noise: Tensor, *rest: Tensor) -> Tensor:
            draw = functools.partial(next, iter(rest[count:]), noise)
            batch, rng = self._batch(noise, *rest[:count]), _Supplied(draw, noise, self._fixed)
            return self._decode(self.model.generate(noise, batch, rng, self.sampling))

        inputs = {"noise": self.noise, **self.conditions, **{f"noise_{i}": each for i, each in enumerate(later, 2)}}
        self.parts["generate"] = Part(generate, "images", [self.model, *self._autoencoder], **inputs)
        self.notes["later_noises"] = len(later)

    # ---- the proof

    def own_samples(self, draw: Callable[[], Tensor], count: int, sampling: Sampling) -> Tensor:
        noise, conditions = draw(), (each[:count] for each in self.conditions.values())
        batch = self._batch(noise, *conditions)
        return self._decode(self.model.generate(noise, batch, _Supplied(draw, noise, self._fixed), sampling))

    def error(self, graphs: Mapping[str, Graph], notes: Mapping[str, Any], sampling: Sampling) -> float:
        """The largest difference of `graphs.sample` from the model's own `generate`, for the same noise."""
        trials = [sampling]
        if "generate" not in graphs:  # a long default is tried in fewer steps
            trials = [dataclasses.replace(sampling, steps=sampling.steps if (sampling.steps or 1) <= 20 else 10)]
            trials += [
                dataclasses.replace(sampling, steps=4, guidance=2.0 if notes["can_guide"] else sampling.guidance)
            ]
        errors, conditions = [], [each[:2] for each in self.conditions.values()]
        for trial in trials:
            ours, theirs = (functools.partial(Rng(1, positions=range(2)).normal, *self.space.shape) for _ in range(2))
            made = sample(graphs, notes, theirs, conditions, trial.steps or 1, trial.guidance or 1.0)
            errors.append((made - self.own_samples(ours, 2, trial)).abs().max())
        return float(torch.stack(errors).max())


def _flow_step(model: Any, now: Point, before: Point | None, t_next: Any, rng: Rng) -> Tensor:
    """The model's own, or at the last step its estimate. `t_next` is a tensor, so the graph holds both."""
    return torch.where(t_next > 0, model.advance(now, before, t_next, rng, model.defaults), now.estimate)


def _times_of(scheduler: Any) -> list[float]:
    """Its noise levels, as a flow's times."""
    signals = [*scheduler.alphas_cumprod[scheduler.timesteps].tolist(), float(scheduler.final_alpha_cumprod)]
    return [math.sqrt(1 - signal) / (math.sqrt(signal) + math.sqrt(1 - signal)) for signal in signals]


def _is_even(scheduler: Any) -> bool:
    """Whether each of diffusers' DDIM steps ends where the next begins."""
    stride = scheduler.config.num_train_timesteps // scheduler.num_inference_steps
    return bool((scheduler.timesteps.diff() == -stride).all() and scheduler.timesteps[-1] < stride)


def _ddim_step(now: Point, before: Point | None, t_next: Any, rng: Rng, clip: bool) -> Tensor:
    clean, noise = now.estimate, now.z + (1 - now.t) * now.v
    return (1 - t_next) * (clean.clamp(-1, 1) if clip else clean) + t_next * noise


def halves(model: Any, space: Space) -> dict[str, Part]:
    """An autoencoder's."""
    images = Rng(0, "export", positions=range(BATCH)).normal(*space.shape).tanh()
    decoder = Part(lambda z: model.decode(z).clamp(-1, 1), "images", [model], latents=model.encode(images))
    return {"encoder": Part(model.encode, "latents", [model], images=images), "decoder": decoder}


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
