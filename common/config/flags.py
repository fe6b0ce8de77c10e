"""The flags that the scripts share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal, cast

import tyro

from common.errors import UserError, notice


@dataclass(frozen=True)
class Range:
    """The values that a flag may take. A script that gives a shared flag another default keeps its range."""

    rule: str
    least: float
    below: float = math.inf


PositiveInt = Annotated[int, Range("must be at least 1", 1)]
NonNegativeInt = Annotated[int, Range("cannot be negative", 0)]
NonNegativeFloat = Annotated[float, Range("cannot be negative", 0)]
Fraction = Annotated[float, Range("must be at least 0 and below 1", 0, 1)]
Share = Annotated[float, Range("must be from 0 to 1", 0, math.nextafter(1, 2))]
Precision = Literal["auto", "no", "fp16", "bf16"]
Schedule = Literal["constant", "cosine", "linear", "restarts", "step", "wsd"]


class Flags:
    """The base of every dataclass of flags. An attribute without an annotation in such a dataclass is not a flag."""

    typed: Sequence[str] = ()  # the flags to which the user has given another value than they would have had

    def only_with(self, applies: object, what: str, *names: str) -> None:
        """Unless `applies`, tell the user that each of those flags is ignored. `what` is what they need, in words."""
        if applies:
            return
        for name in names:
            if name in self.typed:
                notice(f"--{name} is ignored without {what}.")
                self.typed = [other for other in self.typed if other != name]


@dataclass(kw_only=True)
class RunConfig(Flags):
    """Flags of every training script. An interval of 0 means never."""

    FIXED: ClassVar[tuple[str, ...]] = ()  # settings that give the weights their meaning: a resume cannot change them
    FORMER: ClassVar[dict[str, Any]] = {}  # in a copy of a script: what its earlier runs did without each new setting

    repeats_run = False  # whether --config has named a run, whose settings then stand in for typed ones

    output_dir: str = ""
    """The run is written to this folder, by default runs/<script name without train_>. A run there is resumed."""
    config: str = ""
    """Read flags from this YAML file, or repeat a run from its config.json. The flags that you type win."""
    recipe: Literal["modern", "paper"] = "modern"
    """'paper' is the published method and settings; 'modern' is the best we measure. Your flags win over either."""
    max_steps: PositiveInt = 1000
    """Train for this many optimizer steps in all."""
    stop_at: NonNegativeInt = 0
    """Pause at this step, without changing the learning rate schedule."""
    seed: NonNegativeInt = 0
    """This seed decides the initial weights, the data order and all noise."""
    init_from: str = ""
    """Start a new run from this checkpoint's EMA weights."""
    branch_from: str = ""
    """Start a new run from this checkpoint's weights, optimizer, step and settings. The flags that you type win."""
    new_data: bool = False
    """Resume although the data or its annotations have changed, for example by growing or being repacked."""
    chosen: tuple[str, ...] = ()
    """The run records here which settings it has chosen to suit its length and its data."""

    batch_size: PositiveInt = 64
    """Each optimizer step uses this many samples, over all processes and accumulation steps."""
    gradient_accumulation_steps: PositiveInt | None = None
    """Each process splits its share of a batch into this many microbatches. Unset, the launcher decides."""
    optimizer: Literal["muon", "adamw", "amsgrad"] = "muon"
    """'muon' trains the blocks' matrices with Muon, and the other weights with AdamW."""
    lr: NonNegativeFloat = 2e-3
    """The learning rate peaks at this value."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate decays to this value."""
    lr_schedule: Schedule = "wsd"
    """'wsd' is warm-up, stable, decay. Every --lr_period, 'restarts' begins a new cosine and 'step' drops."""
    lr_period: NonNegativeInt = 0
    """The learning rate restarts or drops after every this many steps. 0 means a third of the run."""
    lr_factor: NonNegativeFloat = 0.1
    """Each drop of the 'step' schedule multiplies the learning rate by this."""
    warmup_steps: NonNegativeInt = 50
    """The learning rate warms up linearly over this many steps."""
    warm_again: tuple[float, ...] = ()
    """The run records here the step and the learning rate at which it was last extended, to warm up from there."""
    beta1: Fraction = 0.9
    """Adam's moving average of gradients decays by this factor."""
    beta2: Fraction = 0.95
    """Adam's moving average of squared gradients decays by this factor."""
    momentum: Fraction = 0.95
    """Muon's moving average of gradients decays by this factor."""
    adamw_factor: NonNegativeFloat = 1.0
    """With --optimizer muon, AdamW's learning rate is this multiple of Muon's."""
    weight_decay: NonNegativeFloat = 0.0
    """Apply this much decoupled weight decay, to matrices only."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    ema_decay: Fraction = 0.9999
    """The EMA's decay grows with the step until it reaches this value."""

    mixed_precision: Precision = "auto"
    """'auto' takes the launcher's fp16 or bf16, and otherwise bf16 where the hardware has it."""
    compile: tyro.conf.DisallowNone[bool | None] = None
    """Compile each block with torch.compile. Unset, it is on for GPUs."""
    gradient_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    num_workers: NonNegativeInt | None = None
    """Each process loads data with this many workers. Unset, the number suits the data and the machine."""
    threads: PositiveInt | None = None
    """Each process uses this many CPU threads. Unset, OMP_NUM_THREADS decides, or the processes share all cores."""

    log_every: NonNegativeInt = 50
    """Write a line to log.jsonl every this many steps."""
    sample_every: NonNegativeInt = 500
    """Save a grid of samples every this many steps. With 0, only the model card gets one."""
    save_every: NonNegativeInt = 500
    """Save a checkpoint every this many steps."""
    keep: NonNegativeInt = 3
    """Keep this many of the newest checkpoints. 0 keeps all."""
    keep_every: NonNegativeInt = 0
    """Also keep, for good, a checkpoint at every multiple of this many steps."""
    fid_every: NonNegativeInt = 0
    """Compute the FID every this many steps. The best checkpoint is kept as checkpoints/best."""
    fid_num: PositiveInt | None = None
    """Compute each FID from this many samples. Unset, it is 50,000 on an accelerator and 1,000 on a CPU."""
    fid_ref: str | None = None
    """The FID compares with this reference data, or these statistics. Unset, it compares with the training data."""
    features: str = "inception"
    """The FID uses this network: inception, inception-clean, inception-tf, dinov2, a Hub model or a classifier run."""
    inception_file: str = ""
    """Read Inception's weights from this local copy of inception-2015-12-05.pt."""
    log_with: tuple[str, ...] = ()
    """Also log to these trackers of Accelerate's, such as tensorboard and wandb."""

    def choose(self, name: str, value: Any) -> None:
        """Set a setting that was left at None. It is chosen again if the run is repeated, or gets another length."""
        if getattr(self, name) is None:
            setattr(self, name, value)
            self.chosen += (name,)

    def check_flags(self) -> None:
        """Name the typed flags that have no effect, and refuse those that cannot be followed."""
        settings = vars(self)  # with those of the script, which may have a --loss or --epochs
        self.only_with(self.optimizer == "muon", "--optimizer muon", "momentum", "adamw_factor")
        self.only_with(self.lr_schedule != "constant", "an --lr_schedule that decays", "min_lr")
        self.only_with(self.lr_schedule in ("restarts", "step"), "--lr_schedule restarts or step", "lr_period")
        self.only_with(self.lr_schedule == "step", "--lr_schedule step", "lr_factor")
        self.only_with(self.fid_every, "--fid_every", "fid_num", "fid_ref", "features")
        uses_inception = (self.fid_every and "inception" in self.features) or "inception" in settings.get("loss", "")
        self.only_with(uses_inception, "--fid_every and Inception's --features", "inception_file")
        if "max_steps" in self.typed and settings.get("epochs"):
            raise UserError("--max_steps and --epochs both set the run's length. Give one.")
        if records := [name for name in ("warm_again", "chosen", "held_out") if name in self.typed]:
            raise UserError(f"--{records[0]} is a run's own record, and cannot be set. Leave it out.")
        if "steps" in self.typed:
            raise UserError("The run's length is --max_steps. A sampler's --steps are a flag of common.sample.")


@dataclass(kw_only=True)
class ImageConfig(Flags):
    """Flags of the scripts that read images."""

    known_classes = cast(Sequence[str], ())  # the classes of the model that will read the data, if it already exists

    data: str = ""
    """Read an image folder or zip, a `datasets` id, Parquet, shards, IDX, .npz or .npy. Unset, it is Fashion-MNIST."""
    resolution: str = ""
    """Resize to N or HxW. Unset, images keep a shared size of at most 256, or else get 64, which 'own' refuses."""
    channels: PositiveInt | None = None
    """Images get 1 or 3 channels; unset, gray ones get 1. For an array, give the length of its channel axis."""
    epochs: NonNegativeFloat = 0
    """Train for this many epochs, in place of --max_steps."""
    crop: Literal["center", "random", "resized"] = "center"
    """'random' crops at a random position, and 'resized' crops a random 20-100% of the area."""
    flip: bool = False
    """Flip half of the images horizontally, at random."""
    conditional: bool = True
    """Condition on the data's class labels, if it has any."""
    num_classes: NonNegativeInt = 0
    """Give the number of classes for a stream that is too large to be scanned for them."""
    image_column: str = ""
    """This column or array holds the images, or in a table their file names. Unset, it is found by name or type."""
    label_column: str = ""
    """This column, array or JSON key holds the labels; or give 'folders'. Unset, it is found by name or type."""
    streaming: bool = False
    """Read a `datasets` data set as a stream, without a local copy."""
    shuffle_buffer: PositiveInt = 2000
    """Each worker shuffles a stream in a buffer of this many samples."""
    value_range: tyro.conf.DisallowNone[tuple[float, float] | None] = None
    """LOW and HIGH are black and white in images of high bit depth. Unset, they are found from the whole set."""
    data_config: str = ""
    """Read this configuration, where a Hub data set or a folder has several."""
    max_skipped: Share = 0.05
    """Refuse the data if more than this share of its samples is unreadable, or lacks its label or caption."""
    metadata: str = ""
    """This CSV, JSON or Parquet table has a folder's labels, captions or conditioning images. Unset, it is found."""


@dataclass(kw_only=True)
class DataConfig(ImageConfig):
    """Flags of the scripts that also read beatmaps and k-space."""

    kspace: bool = False
    """Train on the Fourier transform of gray images, as is done with MRI files."""
    seq_len: PositiveInt = 64
    """A window of a beatmap has this many points, and attention reaches as far to each side."""
    stride: PositiveInt = 16
    """The windows of a beatmap start this many points apart."""
    tracks: str = ""
    """Of beatmaps in TrackNNNNN folders, read only the tracks FIRST-LAST, both included."""


@dataclass(kw_only=True)
class ValidationConfig(Flags):
    """Flags of a script that measures itself on data that it does not train on."""

    past_source = cast(Mapping[str, Any] | None, None)  # the data source in the checkpoint that is being resumed

    val_data: str = ""
    """Validate on this data, or 'none'. Unset, it is the held-out split, or a small subset of a set of 100 or more."""
    eval_every: NonNegativeInt = 100
    """Validate every this many steps. Without --fid_every, the best checkpoint is kept as checkpoints/best."""
    held_out: NonNegativeInt | None = None
    """The run records here how many samples it has held out."""


@dataclass(kw_only=True)
class ConditionConfig(Flags):
    """Flags of a script that can condition on more than a class. Either condition takes the place of the classes."""

    text_encoder: str = ""
    """Train on captions, through this frozen transformers model: a Hub id such as google/flan-t5-small, or a folder."""
    caption_column: str = ""
    """This column or JSON key holds the captions. Unset, it is text, caption, prompt or the like, or a .txt file."""
    caption_length: NonNegativeInt = 0
    """Pad or cut every caption to this many tokens. With 0, the number suits the data, up to 128."""
    condition_data: str = ""
    """This folder has each image's conditioning image, such as a mask or a sketch, under the same relative name."""
    condition_kind: Literal["auto", "picture", "labels", "colours"] = "auto"
    """'picture' is a plain image. 'labels' and 'colours' are segmentation maps, which resizing does not blend."""


@dataclass(kw_only=True)
class TransferConfig:
    """Flags of a diffusion model that may start from another's weights. `common.convert` and --init_from set most."""

    INHERITED: ClassVar[tuple[str, ...]] = ("guided_channels", "guidance", "steps", "spacing")  # beside the FIXED ones

    lora: NonNegativeInt = 0
    """With --init_from, train only LoRA adapters of this rank, and the class embeddings."""
    posterior: bool = True
    """Sample a diffusers autoencoder's latents from its posterior, in place of taking the mode."""
    first_shape: tuple[int, ...] = ()
    """This sample shape decides the patch size. Unset, it is the data's, and a fine-tune keeps its source's."""
    time_divisor: Literal[127, 128] = 127
    """The timestep embedding divides its frequencies' exponents by this: 127 in diffusers, 128 in the papers' code."""
    time_scale: float = 1000.0
    """The network is given this timestep at pure noise."""
    guided_channels: NonNegativeInt = 0
    """Guidance applies to this many of the first channels. 0 means all."""
    guidance: float = 1.0
    """This run's checkpoints sample with this guidance scale, unless they are told otherwise."""
    steps: NonNegativeInt = 0
    """This run's checkpoints sample in this many steps, unless they are told otherwise. 0 leaves it to the recipe."""
    spacing: Literal["trailing", "linspace"] = "trailing"
    """--recipe paper spaces its timesteps so. 'linspace' runs evenly from 999 to 0, as in the papers' code."""


def flag_names(cls: Any) -> list[str]:
    return [field.name for field in fields(cls)]
