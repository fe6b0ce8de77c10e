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
_SOURCE_KEYS = {  # the key under which a checkpoint stores each field of a `Source`
    "fingerprint": "fingerprint", "held_out": "held_out", "caption_column": "caption_column",
    "condition_data": "partners", "condition_kind": "condition_kind", "condition_range": "partner_range",
}  # fmt: skip


# -------------------------------------------------------------------------------------------------------------- batches


class Condition(NamedTuple):
    """Holds a batch's captions and conditioning images, where the user has asked for either.

    `partner` is the conditioning image. A part that is not in use has the shape (B, 0).
    """

    text: Any  # (B, length, width) token states, with zeros for padding; until `Data.prepare`, the captions themselves
    partner: Tensor  # the conditioning image: (B, channels, H, W), on the sample's grid
    pixels: Tensor  # the uint8 images that latents stand for, if they are kept

    def dropped(self, where: Tensor) -> "Condition":
        """Returns a copy with no words and a blank image for the samples where the (B,) mask `where` is true."""
        text, image = (part * ~where.reshape(-1, *[1] * (part.ndim - 1)) for part in (self.text, self.partner))
        return self._replace(text=text, partner=image)


class Batch(NamedTuple):
    """Holds some samples, their labels and whatever else comes with them."""

    x: Tensor  # (B, *space.shape), as the model sees it
    labels: Tensor  # (B,), all zero when there are no classes
    context: Any  # what `condition`, `pixels` or `noise` names, or a beatmap's rhythm, or else (B, 0)

    @property
    def condition(self) -> Condition | None:
        """Returns the captions and conditioning images, or None if the space is not conditioned."""
        return self.context if isinstance(self.context, Condition) else None

    @property
    def pixels(self) -> Tensor:
        """Returns the uint8 images that latents stand for, after `encode_data(..., keep_pixels=True)`."""
        return self.condition.pixels if self.condition else self.context

    @property
    def noise(self) -> Tensor:
        """Returns the noise that the teacher made `x` from, in a batch of pairs."""
        return self.context

    def map(self, change: Callable[[Any], Any]) -> "Batch":
        """Returns the batch with `change` applied to each of its tensors."""
        context = Condition(*map(change, self.condition)) if self.condition else change(self.context)
        return Batch(change(self.x), change(self.labels), context)


# ------------------------------------------------------------------------------------------------------ a model's space


class Codec(Protocol):
    """Maps what the user sees to the tensors that the model sees, and back."""

    shape: tuple[int, ...]  # of one sample, as the model sees it
    image_shape: tuple[int, ...]  # the (C, H, W) of the image that shows a sample
    kind: Kind = "pictures"  # what the user sees, with or without an autoencoder in between
    bounded: bool = False  # samples lie in [-1, 1], and may be clipped to it
    context_shape: tuple[int, ...] = (0,)  # of what comes with each sample, as its rhythm does with a beatmap
    trained_against: Sequence[str] = ()  # the feature networks in an autoencoder's loss

    def encode(self, x: Tensor) -> Tensor:
        """Maps what the user sees, such as images in [-1, 1], to what the model sees. By default, they are the same."""
        return x

    def decode(self, x: Tensor) -> Tensor:
        """Maps what the model sees back to what the user sees."""
        return x

    def describe(self) -> dict[str, Any]:
        """Returns the JSON from which a checkpoint makes this codec again."""

    def to_uint8(self, x: Tensor, context: Tensor) -> Tensor:
        """Returns uint8 images of some samples, on the host."""
        return (self.decode(x).float().nan_to_num().clamp(-1, 1) * 127.5 + 127.5).round().to(torch.uint8).cpu()

    def files(self) -> dict[str, Path]:
        """Returns the files that a checkpoint must carry for this codec, by their path inside it."""
        return {}


class HeldOut(TypedDict):
    """The samples that a run holds out of its training data."""

    digests: list[str]  # of their bytes, by which they are known again in changed data
    rows: list[int]  # their positions among `size` samples, which spare reading unchanged data again
    size: int


@dataclass(frozen=True)
class Source:
    """Says how to open a model's training data again."""

    flags: DataConfig
    fingerprint: str | None = None  # of its samples
    held_out: HeldOut | None = None
    caption_column: str = ""
    condition_data: str = ""  # the folder of conditioning images
    condition_kind: str = "picture"
    condition_range: tuple[float, float] | None = None  # their black and white, if they have a high bit depth

    def describe(self) -> dict[str, Any]:
        """Returns the JSON that a checkpoint stores."""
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
    """Describes what a model works on: the shape and encoding of its samples, its classes and its conditions.

    Checkpoints store it, and students inherit their teacher's.
    """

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
        """Says what the samples are, with or without an autoencoder: "pictures" (images), or another `Kind`."""
        return self.codec.kind

    @property
    def conditioned(self) -> bool:
        """Says whether a batch's context is a `Condition`."""
        return bool(self.text or self.condition_shape)

    @property
    def encoded_condition_shape(self) -> tuple[int, ...]:
        """Returns a conditioning image's shape as the model sees it. Every codec but that of pixels encodes it too."""
        if not self.condition_shape:
            return (0,)
        return self.condition_shape if self.codec.bounded else self.shape

    def files(self) -> dict[str, Path]:
        """Returns the files that a checkpoint must carry for this space, by their path inside it."""
        return self.codec.files() | (self.text.files() if self.text else {})

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of one sample, as the model sees it."""
        return self.codec.shape

    @property
    def num_classes(self) -> int:
        """Counts the classes, without the null class of guidance."""
        return len(self.classes)

    def update_source(self, **changes: Any) -> None:
        if self.source:
            self.source = replace(self.source, **changes)

    def labels_at(self, quantiles: Tensor) -> Tensor:
        """Maps uniform numbers in (0, 1) to labels that follow the training set's class frequencies."""
        counts = torch.tensor(self.class_counts or [1] * max(1, self.num_classes), dtype=torch.float64)
        edges = to_device((counts.cumsum(0) / counts.sum())[:-1].float(), quantiles.device)
        chunks = quantiles.split(256)  # so that memory does not grow with samples times classes
        return torch.cat([(chunk[:, None] >= edges).sum(dim=1) for chunk in chunks])

    def blank(self, count: int, device: torch.device) -> Batch:
        """Returns a batch of `count` samples that is zeros throughout."""
        context: Any = torch.zeros(count, *self.codec.context_shape)
        if self.conditioned:
            text = torch.zeros(count, self.text.length, self.text.width) if self.text else context
            context = Condition(text, torch.zeros(count, *self.encoded_condition_shape), context)
        batch = Batch(torch.zeros(count, *self.shape), torch.zeros(count, dtype=torch.long), context)
        return batch.map(lambda part: part.to(device))


# ----------------------------------------------------------------------------------------------- what a model may offer


@dataclass(frozen=True)
class Sampling:
    """Holds the settings of a sampler. In a generator's `defaults`, None marks a setting that it does not have."""

    steps: int | None = None
    guidance: float | None = None
    sampler: str | None = None
    guidance_interval: tuple[float, ...] | None = None  # the noise levels (low, high) at which guidance applies

    def __post_init__(self) -> None:
        if (levels := self.guidance_interval) and not (len(levels) == 2 and 0 <= levels[0] <= levels[1] <= 1):
            raise UserError("--guidance_interval takes LOW and HIGH, in that order, from 0 (clean) to 1 (noise).")


@runtime_checkable
class Generator(Protocol):
    """Makes samples from noise and labels."""

    defaults: Sampling
    samplers: tuple[str, ...] = ()  # the first is deterministic, and the one that students learn from
    usual_steps: Mapping[str, int] = {}  # the default steps of each sampler whose number differs from `defaults`
    internal_guidance: float = 1.0  # the factor by which it extrapolates away from a weaker prediction of its own
    reads_data: bool = False  # `batch` must hold real samples, as for reconstruction or inpainting

    def generate(self, noise: Tensor, batch: Batch, rng: Rng, sampling: Sampling) -> Tensor:
        """Returns samples in the model's space, from unit `noise` of their shape. `rng` serves any further noise."""

    def check_sampling(self, sampling: Sampling) -> None:
        """Refuses settings that this generator cannot follow."""
        return None


@runtime_checkable
class FewStepGenerator(Generator, Protocol):
    """A generator that was distilled for one number of network evaluations, and takes no other."""

    nfe: int


@runtime_checkable
class Denoiser(Protocol):
    """Predicts the clean sample at a given noise level, whatever it was trained to predict."""

    signal: Tensor  # diffusers' alphas_cumprod: alpha^2 at each of the model's discrete timesteps

    def denoise(self, x: Tensor, alpha: Tensor, sigma: Tensor, labels: Tensor, guidance: float = 1.0) -> Tensor:
        """Estimates x0 from x = alpha * x0 + sigma * noise, where alpha and sigma are (B,) and alpha^2 + sigma^2 = 1.

        In a conditioned space, it also takes the `Condition` as `context=`.
        """


class Point(NamedTuple):
    """Holds a sample z = (1 - t) x + t noise of a flow, its time t, and its velocity v there."""

    z: Tensor
    t: float
    v: Tensor

    @property
    def estimate(self) -> Tensor:
        """Returns the estimate of the clean sample, z - t v."""
        return self.z - self.t * self.v


@runtime_checkable
class FlowSampler(Protocol):
    """Offers a flow's sampler one step at a time, so that editing and exports can take its steps."""

    defaults: Sampling

    def times(self, sampling: Sampling) -> list[float]:
        """Returns the times that the sampler visits, from 1 down to 0."""

    def advance(self, now: Point, before: Point | None, t_next: float, rng: Rng, sampling: Sampling) -> Tensor:
        """Returns z at `t_next`. It is called for every step but the last, which goes to `now.estimate`."""


@runtime_checkable
class Autoencoder(Protocol):
    """Maps images in [-1, 1] to latents of about unit scale, and back."""

    def encode(self, images: Tensor) -> Tensor:
        """Returns the latents of (B, C, H, W) images."""

    def decode(self, latents: Tensor) -> Tensor:
        """Returns the images that some latents stand for."""


@runtime_checkable
class VariationalAutoencoder(Autoencoder, Protocol):
    """An autoencoder with a Gaussian posterior, from which training can sample latents."""

    def moments(self, images: Tensor) -> Tensor:
        """Returns the posterior's mean, and then its std as more channels."""


@runtime_checkable
class ResizableAutoencoder(Autoencoder, Protocol):
    """An autoencoder that takes images of other sizes if `any_size` is set. `decode` then takes a shape as `size=`."""

    any_size: bool


def takes_any_size(model: object) -> bool:
    return isinstance(model, ResizableAutoencoder) and model.any_size


@runtime_checkable
class Classifier(Protocol):
    """Serves as a feature network for --features. Its module `class_head` turns the features into logits."""

    def features(self, images: Tensor) -> Tensor:
        """Returns one vector of features for each image."""


@dataclass(frozen=True)
class Request:
    """Holds all that decides which samples are made."""

    generator: Generator
    space: Space
    sampling: Sampling
    num: int
    seed: int = 0
    labels: Tensor | None = None  # of each sample; None cycles through the classes
    inputs: Any = None  # the `Data` of a generator that reads some, or that has conditions
    spread: bool = False  # take a random subset of the inputs, and not the first
    noise: Tensor | None = None  # of each sample, in the place of the seed's
    towards_next: float = 0.0  # how far the noise has turned from the seed's to the next seed's, from 0 to 1
