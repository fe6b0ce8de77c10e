"""Batches, the space that a model works in, and the protocols that join the scripts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypedDict, runtime_checkable

import torch
from torch import Tensor

from common.backend import to_device
from common.config import DataConfig, from_dict
from common.errors import UserError
from common.rng import Rng

if TYPE_CHECKING:
    from common.text import TextEncoder

Kind = Literal["pictures", "arrays", "kspace", "beatmaps"]
_SOURCE_KEYS = {
    "fingerprint": "fingerprint", "held_out": "held_out", "caption_column": "caption_column",
    "condition_data": "partners", "condition_kind": "condition_kind", "condition_range": "partner_range",
}  # fmt: skip


class Condition(NamedTuple):
    """A batch's context, where the user has asked for one. A part that is not in use is (B, 0)."""

    text: Any  # (B, length, width) token states, with zeros for padding; until `Data.prepare`, the captions themselves
    partner: Tensor  # the conditioning image: (B, channels, H, W), on the sample's grid
    pixels: Tensor  # the uint8 images that latents stand for, if they are kept

    def dropped(self, where: Tensor) -> "Condition":
        """With no words and a blank image, for the samples where `where` is true."""
        text, partner = (part * ~where.reshape(-1, *[1] * (part.ndim - 1)) for part in self[:2])
        return self._replace(text=text, partner=partner)


class Batch(NamedTuple):
    x: Tensor  # (B, *space.shape), as the model sees it
    labels: Tensor  # (B,), all zero when there are no classes
    context: Any  # whichever of the three below the data has, or a beatmap's rhythm, or else (B, 0)

    @property
    def condition(self) -> Condition | None:
        """Captions and conditioning images, if the space is conditioned."""
        return self.context if isinstance(self.context, Condition) else None

    @property
    def pixels(self) -> Tensor:
        """The uint8 images that latents stand for, after `encode_data(..., keep_pixels=True)`."""
        return self.condition.pixels if self.condition else self.context

    @property
    def noise(self) -> Tensor:
        """Of pairs: what the teacher made `x` from."""
        return self.context

    def map(self, change: Callable[[Any], Any]) -> "Batch":
        context = Condition(*map(change, self.condition)) if self.condition else change(self.context)
        return Batch(change(self.x), change(self.labels), context)


class Codec(Protocol):
    """Maps what the user sees to the tensors that the model sees, and back."""

    shape: tuple[int, ...]  # of one sample, for the model
    image_shape: tuple[int, ...]  # (C, H, W) of its image
    kind: Kind = "pictures"  # what the user sees, with or without an autoencoder in between
    bounded: bool = False  # samples lie in [-1, 1], and may be clipped to it
    context_shape: tuple[int, ...] = (0,)  # of what comes with each sample, as its rhythm does with a beatmap
    trained_against: Sequence[str] = ()  # the feature networks in an autoencoder's loss

    def encode(self, x: Tensor) -> Tensor:
        """From the user's side, where images are floats in [-1, 1]."""
        return x

    def decode(self, x: Tensor) -> Tensor:
        return x

    def describe(self) -> dict[str, Any]:
        """JSON from which a checkpoint makes this codec again."""

    def to_uint8(self, x: Tensor, context: Tensor) -> Tensor:
        """uint8 images of samples, on the host."""
        return (self.decode(x).float().nan_to_num().clamp(-1, 1) * 127.5 + 127.5).round().to(torch.uint8).cpu()

    def files(self) -> dict[str, Path]:
        """What a checkpoint must carry for this codec, by path inside the checkpoint."""
        return {}


class HeldOut(TypedDict):
    """The samples that a run holds out of its training data."""

    digests: list[str]  # of their bytes, by which they are known again in changed data
    rows: list[int]  # their positions among `size` samples, which spare reading unchanged data again
    size: int


@dataclass(frozen=True)
class Source:
    """How to open a model's training data again."""

    flags: DataConfig
    fingerprint: str | None = None  # of its samples
    held_out: HeldOut | None = None
    caption_column: str = ""
    condition_data: str = ""  # the folder of conditioning images
    condition_kind: str = "picture"
    condition_range: tuple[float, float] | None = None  # their black and white, if they have over 8 bits

    def describe(self) -> dict[str, Any]:
        """The JSON that a checkpoint stores."""
        stored = {key: vars(self)[name] for name, key in _SOURCE_KEYS.items()}
        return asdict(self.flags) | {key: value for key, value in stored.items() if value is not None}

    @classmethod
    def restore(cls, stored: Mapping[str, Any] | None) -> "Source | None":
        if not stored:
            return None
        others = {name: stored[key] for name, key in _SOURCE_KEYS.items() if key in stored}
        return cls(from_dict(DataConfig, stored), **others)


@dataclass(frozen=True)
class Input:
    """Something that a run is made from, such as its teacher. A resume must find it unchanged."""

    flag: str  # that names it, without the dashes
    fingerprint: str = ""  # of its weights or its samples
    settings: str = ""  # the fingerprint of whatever else decides what it gives
    name: str = ""  # as it was typed
    folder: Path | None = None  # where it was found. If that is one of our checkpoints, the run keeps a copy


@dataclass
class Space:
    """What a model works on. Checkpoints store it, and students inherit their teacher's."""

    codec: Codec
    classes: list[str] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)
    source: Source | None = None
    text: "TextEncoder | None" = None
    condition_shape: tuple[int, ...] = ()  # the (C, H, W) that conditioning images are decoded to, if there are any
    trained_against: list[str] = field(default_factory=list)  # feature networks in the loss of the model that has it
    licences: list[str] = field(default_factory=list)  # of the weights that the model derives from
    inputs: list[Input] = field(default_factory=list)  # for `Run`: what it was made from, or has been given since
    real_data: Any = None  # for `Run`: the `Data` that a student reads, if it reads any

    @property
    def kind(self) -> Kind:
        return self.codec.kind

    @property
    def conditioned(self) -> bool:
        """Whether a batch's context is a Condition."""
        return bool(self.text or self.condition_shape)

    @property
    def encoded_condition_shape(self) -> tuple[int, ...]:
        """As the model sees it: pixels stay pixels, and any other codec encodes conditioning images too."""
        if not self.condition_shape:
            return (0,)
        return self.condition_shape if self.codec.bounded else self.shape

    def files(self) -> dict[str, Path]:
        """What a checkpoint must carry for this space, by path inside the checkpoint."""
        return self.codec.files() | (self.text.files() if self.text else {})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codec.shape

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def update_source(self, **changes: Any) -> None:
        if self.source:
            self.source = replace(self.source, **changes)

    def labels_at(self, quantiles: Tensor) -> Tensor:
        """Labels that follow the training set's class frequencies, from numbers in (0, 1)."""
        counts = torch.tensor(self.class_counts or [1] * max(1, self.num_classes), dtype=torch.float64)
        edges = to_device((counts.cumsum(0) / counts.sum())[:-1].float(), quantiles.device)
        return torch.cat([(part[:, None] >= edges).sum(dim=1) for part in quantiles.split(256)])  # in flat memory

    def blank(self, count: int, device: torch.device) -> Batch:
        """A batch of zeros."""
        context: Any = torch.zeros(count, *self.codec.context_shape)
        if self.conditioned:
            text = torch.zeros(count, self.text.length, self.text.width) if self.text else context
            context = Condition(text, torch.zeros(count, *self.encoded_condition_shape), context)
        batch = Batch(torch.zeros(count, *self.shape), torch.zeros(count, dtype=torch.long), context)
        return batch.map(lambda part: part.to(device))


@dataclass(frozen=True)
class Sampling:
    """How to sample. In a generator's `defaults`, None marks a setting that it does not have."""

    steps: int | None = None
    guidance: float | None = None
    sampler: str | None = None
    guidance_interval: tuple[float, ...] | None = None  # the noise levels (low, high) at which guidance applies

    def __post_init__(self) -> None:
        if (levels := self.guidance_interval) and not (len(levels) == 2 and 0 <= levels[0] <= levels[1] <= 1):
            raise UserError("--guidance_interval takes LOW and HIGH, in that order, from 0 (clean) to 1 (noise).")


@runtime_checkable
class Generator(Protocol):
    """Makes samples from seeds and labels."""

    defaults: Sampling
    samplers: tuple[str, ...] = ()  # the first is deterministic, and the one that students learn from
    usual_steps: Mapping[str, int] = {}  # of each sampler that has its own number
    reads_data: bool = False  # `batch` must hold real samples, as for reconstruction or inpainting

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        """Samples in the model's space, from unit `noise` of their shape. `rng` serves any further noise."""

    def check_sampling(self, sampling: Sampling) -> None:
        """Refuse settings that this generator cannot follow."""
        return None


@runtime_checkable
class Denoiser(Protocol):
    """Predicts the clean sample at a given noise level, whatever it was trained to predict."""

    signal: Tensor  # diffusers' alphas_cumprod: alpha^2 at each of the model's discrete timesteps

    def denoise(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, guidance: float = 1.0) -> Tensor:
        """x0 from x = alpha * x0 + sigma * noise, where alpha and sigma are (B,) and alpha^2 + sigma^2 = 1.

        In a conditioned space, it also takes the Condition as `context=`.
        """


class Point(NamedTuple):
    """Where a sample z = (1 - t) x + t noise is at the time t, and its velocity there."""

    z: Tensor
    t: float
    v: Tensor

    @property
    def estimate(self) -> Tensor:
        """Of the clean sample."""
        return self.z - self.t * self.v


@runtime_checkable
class FlowSampler(Protocol):
    """A flow that offers its sampler one step at a time, which editing and exports then take."""

    defaults: Sampling

    def times(self, sampling: Sampling) -> list[float]:
        """From 1 down to 0."""

    def advance(self, now: Point, before: Point | None, t_next: float, rng: Rng, sampling: Sampling) -> Tensor:
        """z at `t_next`, for any step but the last, which goes to `now.estimate`."""


@runtime_checkable
class Autoencoder(Protocol):
    """Maps images in [-1, 1] to latents of about unit scale, and back."""

    def encode(self, images: Tensor) -> Tensor: ...

    def decode(self, latents: Tensor) -> Tensor: ...


@runtime_checkable
class ResizableAutoencoder(Autoencoder, Protocol):
    """With `any_size` set, it also takes images of other sizes, and its `decode` takes their shape as `size=`."""

    any_size: bool


def takes_any_size(model: object) -> bool:
    return isinstance(model, ResizableAutoencoder) and model.any_size


@runtime_checkable
class Classifier(Protocol):
    """Serves as --features. Its module `class_head` turns those into logits."""

    def features(self, images: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Request:
    """All that decides some samples."""

    generator: Generator
    space: Space
    sampling: Sampling
    num: int
    seed: int = 0
    labels: Tensor | None = None  # of each sample; None cycles through the classes
    inputs: Any = None  # the `Data` of a generator that reads some, or that has conditions
    spread: bool = False  # take a random part of the inputs, and not the first
    noise: Tensor | None = None  # of each sample, in the place of the seed's
    towards_next: float = 0.0  # how far the noise has turned from the seed's to the next seed's, from 0 to 1
