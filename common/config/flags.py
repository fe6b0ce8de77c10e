"""The flags that the scripts share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    typed: Sequence[str] = ()  # no flag: those to which the user has given another value than they would have had

    def only_with(self, applies: object, what: str, *names: str) -> None:
        """Unless `applies`, say that each of those flags was typed in vain. `what` is what they need, in words."""
        for name in names:
            if not applies and name in self.typed:
                notice(f"--{name} is ignored without {what}.")
                self.typed = [other for other in self.typed if other != name]


@dataclass(kw_only=True)
class RunConfig(Flags):
    """Flags of every training script. An interval of 0 means never."""

    FIXED: ClassVar[tuple[str, ...]] = ()  # settings that give the weights their meaning: a resume cannot change them
    FORMER: ClassVar[dict[str, Any]] = {}  # in a copy of a script: what its earlier runs did without each new setting

    repeats_run = False  # no flag: --config has named a run, whose settings stand in for typed ones

    output_dir: str = ""
    """The run's folder, by default runs/<script name without train_>. A run found there is resumed."""
    config: str = ""
    """A run's config.json, to repeat it, or a YAML file of flags. The flags that you type win."""
    recipe: Literal["modern", "paper"] = "modern"
    """'paper' is the published method and settings; 'modern' is the best we measure. Your flags win over either."""
    max_steps: PositiveInt = 1000
    """Optimizer updates in the whole run."""
    stop_at: NonNegativeInt = 0
    """Pause at this step, with the schedule unchanged."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the data order and all noise."""
    init_from: str = ""
    """Start a new run from this checkpoint's EMA weights."""
    branch_from: str = ""
    """Start a new run that goes on from this checkpoint: its weights, optimizer, step and settings, then your flags."""
    new_data: bool = False
    """Resume although the data or its annotations have changed, as by growing or repacking."""
    chosen: tuple[str, ...] = ()
    """The settings that the run has chosen by its length and its data."""

    batch_size: PositiveInt = 64
    """Samples per update, over all processes and accumulation."""
    gradient_accumulation_steps: PositiveInt | None = None
    """Microbatches per update on each process. Unset, it follows the launcher."""
    optimizer: Literal["muon", "adamw", "amsgrad"] = "muon"
    """'muon' is Muon for the blocks' matrices and AdamW for the rest."""
    lr: NonNegativeFloat = 2e-3
    """Peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """Where decay ends."""
    lr_schedule: Schedule = "wsd"
    """'restarts' is a cosine every --lr_period; 'step' multiplies by --lr_factor then; 'wsd' is plateau, then decay."""
    lr_period: NonNegativeInt = 0
    """Steps between restarts or drops; 0 is a third of the run."""
    lr_factor: NonNegativeFloat = 0.1
    """Size of each drop of the 'step' schedule."""
    warmup_steps: NonNegativeInt = 50
    """Steps of linear warm-up."""
    warm_again: tuple[float, ...] = ()
    """The step at which the run was last extended and its rate then, from which it warms up again."""
    beta1: Fraction = 0.9
    """Adam's decay of gradients."""
    beta2: Fraction = 0.95
    """Adam's decay of squared gradients."""
    momentum: Fraction = 0.95
    """Muon's decay of gradients."""
    adamw_factor: NonNegativeFloat = 1.0
    """Beside Muon, AdamW takes this share of the learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, on matrices only."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 does not clip."""
    ema_decay: Fraction = 0.9999
    """Upper limit of the EMA's decay, whose horizon grows with the step until it gets there."""

    mixed_precision: Precision = "auto"
    """'auto' takes the launcher's fp16 or bf16, and otherwise bf16 where the hardware has it."""
    compile: tyro.conf.DisallowNone[bool | None] = None
    """Compile each block. Unset, it is on for GPUs."""
    gradient_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    num_workers: NonNegativeInt | None = None
    """Data-loading workers per process. Unset, it suits the data and the machine."""
    threads: PositiveInt | None = None
    """CPU threads per process. Unset, your OMP_NUM_THREADS, or else the processes share all cores."""

    log_every: NonNegativeInt = 50
    """Steps between lines of log.jsonl."""
    sample_every: NonNegativeInt = 500
    """Steps between sample grids. With 0, there is only the one for the card."""
    save_every: NonNegativeInt = 500
    """Steps between checkpoints."""
    keep: NonNegativeInt = 3
    """Keep this many of the newest checkpoints; 0 keeps all."""
    keep_every: NonNegativeInt = 0
    """Also keep, for good, a checkpoint at every multiple of this step."""
    fid_every: NonNegativeInt = 0
    """Steps between FID scores. The best checkpoint is kept as checkpoints/best."""
    fid_num: PositiveInt | None = None
    """Samples per score. Unset, 50,000 on an accelerator and 1,000 on a CPU."""
    fid_ref: str | None = None
    """Reference data or statistics. Unset, the training data."""
    features: str = "inception"
    """Network behind the score: inception, inception-clean, inception-tf, dinov2, a Hub model or a classifier run."""
    inception_file: str = ""
    """A local copy of inception-2015-12-05.pt."""
    log_with: tuple[str, ...] = ()
    """Accelerate's trackers, such as tensorboard and wandb."""

    def choose(self, name: str, value: Any) -> None:
        """Set a setting that was left at None. It is chosen again if the run is repeated, or gets another length."""
        if getattr(self, name) is None:
            setattr(self, name, value)
            self.chosen += (name,)

    def check_flags(self) -> None:
        self.only_with(self.optimizer == "muon", "--optimizer muon", "momentum", "adamw_factor")
        self.only_with(self.lr_schedule != "constant", "an --lr_schedule that decays", "min_lr")
        self.only_with(self.lr_schedule in ("restarts", "step"), "--lr_schedule restarts or step", "lr_period")
        self.only_with(self.lr_schedule == "step", "--lr_schedule step", "lr_factor")
        self.only_with(self.fid_every, "--fid_every", "fid_num", "fid_ref", "features")
        uses_inception = (self.fid_every and "inception" in self.features) or "inception" in getattr(self, "loss", "")
        self.only_with(uses_inception, "--fid_every and Inception's --features", "inception_file")
        if "max_steps" in self.typed and vars(self).get("epochs"):
            raise UserError("--max_steps and --epochs both set the run's length. Give one.")
        if records := [name for name in ("warm_again", "chosen", "held_out") if name in self.typed]:
            raise UserError(f"--{records[0]} is a run's own record, and cannot be set. Leave it out.")
        if "steps" in self.typed:
            raise UserError("The run's length is --max_steps. A sampler's --steps are a flag of common.sample.")


@dataclass(kw_only=True)
class ImageConfig(Flags):
    """Flags of the scripts that read images."""

    known_classes = cast(Sequence[str], ())  # no flag: those of the model that will read the data, if it has been made

    data: str = ""
    """An image folder or zip, a `datasets` id, Parquet, shards, IDX, .npz or .npy. Unset, bundled Fashion-MNIST."""
    resolution: str = ""
    """N or HxW. Unset, the images' own size if they share one of at most 256, else 64; 'own' stops in that case."""
    channels: PositiveInt | None = None
    """1 or 3; unset, 1 if the images are gray. For an array, the length of the axis that holds its channels."""
    epochs: NonNegativeFloat = 0
    """Passes over the data, in place of --max_steps."""
    crop: Literal["center", "random", "resized"] = "center"
    """'random' slides the crop; 'resized' takes 20-100% of the area."""
    flip: bool = False
    """Mirror half of the images."""
    conditional: bool = True
    """Use the data's labels, if it has any."""
    num_classes: NonNegativeInt = 0
    """For streams: the class count, when a stream is too large to be counted."""
    image_column: str = ""
    """The column or array that holds the images, or in a table their names. Unset, it is found by its name or type."""
    label_column: str = ""
    """The column, array or JSON key that holds the labels, or 'folders'. Unset, it is found by its name or type."""
    streaming: bool = False
    """For `datasets`: read as a stream, without a local copy."""
    shuffle_buffer: PositiveInt = 2000
    """For streams: samples that each worker holds for shuffling."""
    value_range: tyro.conf.DisallowNone[tuple[float, float] | None] = None
    """LOW HIGH: black and white in images of more than 8 bits. Unset, it is found from the whole set."""
    data_config: str = ""
    """Which configuration to read, where a Hub data set or a folder has several."""
    max_skipped: Share = 0.05
    """The share of the samples that may be unreadable, or lack their label or caption, before the data is refused."""
    metadata: str = ""
    """The table of a folder's labels, captions or conditioning images: CSV, JSON or Parquet. Unset, one in it."""


@dataclass(kw_only=True)
class DataConfig(ImageConfig):
    """Flags of the scripts that also read beatmaps and k-space."""

    kspace: bool = False
    """Train on the Fourier transform of gray images, as is done with MRI files."""
    seq_len: PositiveInt = 64
    """For beatmaps: points per window, and the reach of attention on each side."""
    stride: PositiveInt = 16
    """For beatmaps: points between the starts of windows."""
    tracks: str = ""
    """For beatmaps in TrackNNNNN folders: FIRST-LAST, both included."""


@dataclass(kw_only=True)
class ValidationConfig(Flags):
    """Flags of a script that measures itself on data that it does not train on."""

    past_source = cast(Mapping[str, Any] | None, None)  # no flag: the space's source in the checkpoint to go on from

    val_data: str = ""
    """Data to validate on, or 'none'. Unset, the held-out split, or else a small subset of a set of 100 or more."""
    eval_every: NonNegativeInt = 100
    """Steps between validations. Without --fid_every, the best checkpoint is kept as checkpoints/best."""
    held_out: NonNegativeInt | None = None
    """How many samples the run has held out."""


@dataclass(kw_only=True)
class ConditionConfig(Flags):
    """Flags of a script that can condition on more than a class. Either condition takes the place of the classes."""

    text_encoder: str = ""
    """Train on captions, through this frozen transformers model: a Hub id such as google/flan-t5-small, or a folder."""
    caption_column: str = ""
    """The column or JSON key of the captions. Unset, text, caption, prompt or the like, or else a .txt file."""
    caption_length: NonNegativeInt = 0
    """Tokens that every caption is padded or cut to. 0 suits the data, up to 128."""
    condition_data: str = ""
    """A folder with a conditioning image for each image, of the same relative name: a mask, a sketch, a small copy."""
    condition_kind: Literal["auto", "picture", "labels", "colours"] = "auto"
    """'labels' are maps of class numbers, and 'colours' maps of class colours. Resizing blends neither."""


@dataclass(kw_only=True)
class TransferConfig:
    """Flags of a diffusion model that may start from another's weights. `common.convert` and --init_from set most."""

    INHERITED: ClassVar[tuple[str, ...]] = ("guided_channels", "guidance", "steps", "spacing")  # beside the FIXED ones

    lora: NonNegativeInt = 0
    """With --init_from: train only adapters of this rank, and the classes' rows."""
    posterior: bool = True
    """Draw a diffusers autoencoder's latents from its posterior, in place of taking the mode."""
    first_shape: tuple[int, ...] = ()
    """The sample shape that decides the patch size. Unset, the data's; a fine-tune keeps its source's."""
    time_divisor: Literal[127, 128] = 127
    """Of the exponents of the time's frequencies. diffusers has 127, and the papers' own code 128."""
    time_scale: float = 1000.0
    """The time that the network is told at pure noise."""
    guided_channels: NonNegativeInt = 0
    """Guidance applies to this many of the first channels. 0 is all."""
    guidance: float = 1.0
    """The guidance that this run's checkpoints sample with, unless they are told otherwise."""
    steps: NonNegativeInt = 0
    """Likewise, their sampler's steps. 0 is the recipe's."""
    spacing: Literal["trailing", "linspace"] = "trailing"
    """paper: its timesteps. 'linspace' runs evenly from 999 to 0, as the papers' own code has it."""
