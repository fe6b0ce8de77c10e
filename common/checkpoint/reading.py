"""From a checkpoint's files to its settings, its space and its model."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from common import files
from common.checkpoint.scripts import find_script
from common.codecs import Latents, Pixels, diffusers_latents, size_text
from common.config import from_dict
from common.domains import DOMAINS
from common.errors import UserError, brief
from common.interfaces import Codec, Space

FORMAT_VERSION = 1
C = TypeVar("C")
M = TypeVar("M", bound=nn.Module)


class Damaged(UserError):
    """A checkpoint with a missing or truncated file."""


class Checkpoint:
    """One checkpoint folder. A script's `load` function receives it."""

    def __init__(
        self, path: Path, weights: str | None = "ema", scripts: tuple[str, ...] = (), device: torch.device | str = "cpu"
    ) -> None:
        self.path, self.weights, self.scripts, self.device = path, weights, scripts, device
        try:
            self.config = files.read_json(path / "config.json")
        except UserError as error:
            raise Damaged(str(error)) from None
        if missing := [key for key in ("format_version", "script", "settings", "space") if key not in self.config]:
            raise Damaged(f"{path / 'config.json'} is not a checkpoint's: it has no '{missing[0]}'.")
        files.check_version(self.config["format_version"], FORMAT_VERSION, path)
        self.step: int = self.config.get("step", 0)
        self.trained_against: list[str] = self.config.get("state", {}).get("trained_against", [])

    def settings(self, cls: type[C]) -> C:
        """The run's settings, as the script's own dataclass."""
        return from_dict(cls, self.config["settings"])

    @cached_property
    def space(self) -> Space:
        return restore_space(self.config["space"], self.path, self.scripts, self.device)

    @property
    def weights_file(self) -> Path:
        averaged = self.weights == "ema" and "ema.safetensors" in self.config["files"]
        return self.path / ("ema.safetensors" if averaged else "model.safetensors")

    def restore(self, model: M) -> M:
        """Load the EMA or raw weights, whichever were asked for, strictly into `model`."""
        if self.weights is not None:
            weights = read_tensors(self.weights_file)
            if difference := mismatch(model, weights):
                raise UserError(f"{self.weights_file} does not fit the script's model: {difference}.")
            model.load_state_dict(weights)
        return model

    def build(self) -> Any:
        """What the `load` function of the checkpoint's script makes of it."""
        script, hint = find_script(self.path, self.config, self.scripts)
        try:
            with torch.random.fork_rng(devices=[]):  # loading must not shift the weights of a model made next
                return script.load(self)
        except UserError as error:
            raise UserError(f"{error} {hint}".strip()) from None

    def verify(self) -> None:
        """Raise `Damaged` unless every file has the size that it was written with."""
        for name, size in self.config["files"].items():
            file = self.path / name
            if file.suffix not in (".safetensors", ".json"):  # the card, the grid and the script may be edited
                continue
            if not file.is_file() or file.stat().st_size != size:
                raise Damaged(f"{file} is missing or truncated.")
            if file.suffix == ".safetensors":
                try:
                    safe_open(file, "pt")
                except SafetensorError as error:
                    raise Damaged(f"{file} is damaged: {brief(error)}.") from None

    def carried(self, folder: str) -> dict[str, Path]:
        """The files that another checkpoint needs to hold this one inside its `folder`."""
        inner = [name for name in self.config["files"] if name.endswith(".py") or name.startswith("teacher/")]
        names = ["config.json", *inner] + ([self.weights_file.name] if self.weights else [])
        return {f"{folder}/{name}": self.path / name for name in names if (self.path / name).is_file()}


def is_ours(folder: Path) -> bool:
    if (folder / "ema.safetensors").exists():
        return True
    return (folder / "config.json").is_file() and "format_version" in files.read_json(folder / "config.json")


def describe_space(space: Space) -> dict[str, Any]:
    codec = space.codec.describe()
    return {"codec": codec, "classes": space.classes, "class_counts": space.class_counts, "source": space.source}


def restore_space(stored: Mapping[str, Any], folder: Path, scripts: Sequence[str], device: torch.device | str) -> Space:
    """The space that `describe_space` described, with its codec's files in `folder`."""
    kind, shape = stored["codec"]["kind"], stored["codec"]["shape"]
    codec: Codec
    if kind == "pixels":
        codec = Pixels(shape)
    elif kind == "latents":
        codec = open_autoencoder(folder / "autoencoder", stored["codec"]["image_shape"], scripts, device)
    elif kind in DOMAINS:
        codec = DOMAINS[kind].codec(shape)
    else:
        raise UserError(f"{folder} uses the codec '{kind}', which this release does not have. Upgrade to open it.")
    return Space(codec, stored["classes"], stored["class_counts"], stored["source"])


def open_autoencoder(folder: Path, shape: Sequence[int], scripts: Sequence[str], device: torch.device | str) -> Latents:
    """The codec of one of our checkpoints, or of a diffusers autoencoder, for pictures of that shape."""
    if not is_ours(folder):
        return diffusers_latents(folder / "vae" if (folder / "vae").is_dir() else folder, shape, device)
    source = Checkpoint(folder, "ema", tuple(scripts), device)
    if not hasattr(model := source.build(), "encode"):
        raise UserError(f"--vae {folder} is no autoencoder. Give a train_tae.py run or a diffusers autoencoder.")
    if source.space.shape != tuple(shape):
        raise UserError(
            f"--vae {folder} takes images of {size_text(source.space.shape)}, and the data is {size_text(shape)}. "
            "Set --resolution and --channels to match, or use another autoencoder."
        )
    return Latents(model.to(device), shape, files.digest_contents([source.weights_file]), source.carried("autoencoder"))


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise Damaged(f"{file} is missing or damaged ({brief(error)}). Use another checkpoint or copy.") from None


def mismatch(model: nn.Module, weights: Mapping[str, Tensor]) -> str:
    """The first difference in names or shapes, or nothing."""
    own = model.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        stored, wanted = (tuple(side[name].shape) if name in side else "absent" for side in (weights, own))
        if stored != wanted:
            return f"'{name}' is {stored} in the file and {wanted} in the model"
    return ""
