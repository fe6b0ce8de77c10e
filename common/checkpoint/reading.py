"""From a checkpoint's files to its settings, its space and its model."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from common import domains, files, privacy
from common.checkpoint.scripts import edited_since, find_script
from common.codecs import Fields, Latents, Pixels, size_text
from common.config import check_stored, former, from_dict, read_config
from common.config.stored import FORMAT_VERSION
from common.errors import UserError, brief, notice
from common.interfaces import Autoencoder, Codec, Source, Space, takes_any_size

FROZEN = "frozen/model.safetensors"  # with --lora, the weights that the other files leave out
C = TypeVar("C")
M = TypeVar("M", bound=nn.Module)
_ARCHITECTURES = ("teacher/", "student/")  # the folders from which a distilled model is rebuilt
# What a config.json and its space must hold, with the type of each.
_KEYS = {
    "script": str, "step": int, "settings": dict, "space": dict, "state": dict, "files": dict[str, int],
    "checksums": dict[str, str], "identity": dict[str, str],
}  # fmt: skip
_SPACE_KEYS = {"codec": dict, "classes": list[str], "class_counts": list[int], "source": dict | None}


class Damaged(UserError):
    """A checkpoint with a file that is missing, or is not as it was written."""


class Checkpoint:
    """One checkpoint folder. A script's `load` function receives it.

    `weights` is "ema" or "raw", or None for the model alone. `scripts` are the files that --script has allowed.
    """

    def __init__(
        self, path: Path, weights: str | None = "ema", scripts: tuple[str, ...] = (), device: torch.device | str = "cpu"
    ) -> None:
        self.path = path
        self.weights = weights
        self.scripts = scripts
        self.device = device
        file = path / "config.json"
        self.config: dict[str, Any] = {"step": 0, "state": {}, "checksums": {}, "identity": {}}  # these may be absent
        with _as_damage():
            self.config |= read_config(file)
            files.check_keys(self.config, {"format_version": Any}, file)
        files.check_version(self.config["format_version"], FORMAT_VERSION, path)
        with _as_damage():
            files.check_keys(self.config, _KEYS, file)
            check_space(self.config["space"], file)
        self.is_edited = False  # `build` has run a script that is not the text that made the checkpoint
        self.step: int = self.config["step"]
        self.trained_against: list[str] = self.config["state"].get("trained_against", [])

    def settings(self, cls: type[C]) -> C:
        """Return the run's settings as an instance of `cls`, the script's own dataclass."""
        check_stored(cls, self.config["settings"], self.path / "config.json")
        cfg = from_dict(cls, self.config["settings"])
        if self.is_edited:
            for name in self.lacking(cls):
                notice(
                    f"warning: {self.path} was made before its script had --{name}, and takes the default, "
                    f"{getattr(cfg, name)!r}. If it ran with another value, put that in Config.FORMER."
                )
        return cfg

    def lacking(self, cls: type) -> list[str]:
        """List the script's own settings that are newer than this checkpoint, and have no FORMER value."""
        if cls.__module__.startswith("common."):
            return []
        known = former(cls) | self.config["settings"]
        declared = inspect.get_annotations(cls)
        return [field.name for field in dataclasses.fields(cls) if field.name in declared and field.name not in known]

    @functools.cached_property
    def space(self) -> Space:
        """This is what the model works on: the shape and codec of its samples, its classes and its conditions."""
        space = restore_space(self.config["space"], self.path, self.scripts, self.device)
        space.trained_against = self.trained_against
        space.licences = self.licences
        return space

    @property
    def licences(self) -> list[str]:
        """These are the licences that the weights have inherited, and any that the model card has been given."""
        return sorted({*self.config["state"].get("licences", []), *privacy.licences_of_card(self.path)})

    @property
    def weights_file(self) -> Path:
        use_ema = self.weights == "ema" and "ema.safetensors" in self.config["files"]
        return self.path / ("ema.safetensors" if use_ema else "model.safetensors")

    def restore(self, model: M) -> M:
        """Load the EMA or raw weights, whichever were asked for, strictly into `model`, and return it."""
        if self.weights is not None:
            weights = self.read_weights()
            if difference := mismatch(model, weights):
                raise UserError(f"{self.weights_file} does not fit the script's model: {difference}.")
            model.load_state_dict(weights)
        return model

    def build(self) -> Any:
        """Find the checkpoint's script, and return what its `load` function makes of the checkpoint."""
        script, hint = find_script(self.path, self.config, self.scripts)
        self.script_file = Path(str(script.__file__))
        self.is_edited = edited_since(self.config, self.script_file)
        try:
            with torch.random.fork_rng(devices=[]):  # loading must not shift the weights of a model made next
                return script.load(self)
        except UserError as error:
            raise UserError(f"{error} {hint}".strip()) from None

    def read_weights(self) -> dict[str, Tensor]:
        """Read the weights that were asked for, with any adapters merged in."""
        weights = self.read(self.weights_file.name)
        if FROZEN not in self.config["files"]:
            return weights
        from common.lora import merged

        return merged(self.read_frozen() | weights)

    def read_frozen(self) -> dict[str, Tensor]:
        """Read the weights that --lora does not train."""
        stored = files.read_tensors(self.path / FROZEN)
        if not stored:
            raise Damaged(f"{self.path / FROZEN} is missing or damaged. Restore it from a copy.")
        tensors, _ = stored
        return tensors

    def read(self, name: str) -> dict[str, Tensor]:
        """Read the tensors in one of the checkpoint's files, which must match the checksum, if one was stored."""
        file = self.path / name
        remedy = "Use another checkpoint or copy."
        try:
            tensors = files.retried(load_file, file, file)
        except (OSError, SafetensorError, UserError) as error:
            raise Damaged(f"{file} is missing or damaged ({brief(error)}). {remedy}") from None
        if name in self.config["checksums"] and self.config["checksums"][name] != files.checksum(tensors):
            raise Damaged(f"{file} is damaged: it does not match its checksum in config.json. {remedy}")
        return tensors

    def verify(self, resuming: bool = False) -> None:
        """Raise `Damaged` unless the files that sampling needs, or a resume, are there and as they were written.

        What is carried in subfolders is checked when it is opened. The card, the grid and the script may be edited.
        """
        for name, size in self.config["files"].items():
            if not self._is_checked(name, resuming):
                continue
            file = self.path / name
            if not file.is_file() or file.stat().st_size != size:
                raise Damaged(f"{file} is missing or truncated.")
            if file.suffix == ".safetensors":
                self.read(name)
            else:
                with _as_damage():
                    files.read_json(file)

    def _is_checked(self, name: str, resuming: bool) -> bool:
        """Say whether `verify` reads a file. One that is not needed may have been deleted to save space."""
        file = self.path / name
        if "/" in name or file.suffix not in (".safetensors", ".json"):
            return False
        if f"{file.stem}.json" in self.config["files"]:  # an optimizer's
            is_final = self.step == self.config["settings"].get("max_steps")
            return resuming and (not is_final or file.exists())
        return resuming or file == self.weights_file or file.exists()

    def carried(self, folder: str) -> dict[str, Path]:
        """List the files that another checkpoint needs to hold this one inside its `folder`."""
        inner = [name for name in self.config["files"] if name.endswith(".py") or name.startswith(_ARCHITECTURES)]
        names = ["config.json", *inner]
        if self.weights:
            names.append(self.weights_file.name)
        return {f"{folder}/{name}": self.path / name for name in names if (self.path / name).is_file()}


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    """Turn a `UserError` into `Damaged`, on which an earlier checkpoint is tried."""
    try:
        yield
    except UserError as error:
        raise Damaged(str(error)) from None


def is_ours(folder: Path) -> bool:
    """Say whether a folder is one of our checkpoints, and not a run or another library's model."""
    if (folder / "ema.safetensors").exists():
        return True
    return (folder / "config.json").is_file() and "format_version" in files.read_json(folder / "config.json")


def mismatch(model: nn.Module, weights: Mapping[str, Tensor]) -> str:
    """Describe the first tensor whose name or shape differs between a model and some weights, if any does."""
    current = model.state_dict()
    for name in sorted(current.keys() | weights.keys()):
        stored, wanted = (tuple(side[name].shape) if name in side else "absent" for side in (weights, current))
        if stored != wanted:
            return f"'{name}' is {stored} in the file and {wanted} in the model"
    return ""


# ------------------------------------------------------------------------------------------------------------ the space


def describe_space(space: Space) -> dict[str, Any]:
    """Return the JSON that a checkpoint stores for a space."""
    described: dict[str, Any] = {
        "codec": space.codec.describe(),
        "classes": space.classes,
        "class_counts": space.class_counts,
        "source": privacy.without_secrets(space.source.describe()) if space.source else None,
    }
    if space.text:
        described["text"] = space.text.describe()
    if space.condition_shape:
        described["partner"] = list(space.condition_shape)
    return described


def check_space(stored: Mapping[str, Any], where: Path) -> None:
    """Refuse a stored space that has been edited out of shape."""
    files.check_keys(stored, _SPACE_KEYS, where)
    files.check_keys(stored["codec"], {"kind": str, "shape": list[int]}, where)


def restore_space(stored: Mapping[str, Any], folder: Path, scripts: Sequence[str], device: torch.device | str) -> Space:
    """Rebuild the space that `describe_space` described, with its codec's files in `folder`."""
    kind = stored["codec"]["kind"]
    shape = stored["codec"]["shape"]
    codec: Codec
    if kind == "pixels":
        codec = Pixels(shape)
    elif kind == "fields":
        codec = Fields(shape, *(stored["codec"][key] for key in ("axes", "mean", "std")))
    elif kind == "latents":
        codec = open_autoencoder(folder / "autoencoder", stored["codec"]["image_shape"], scripts, device)
        if codec.describe()["autoencoder"] != stored["codec"]["autoencoder"]:
            raise Damaged(f"{folder / 'autoencoder'} is damaged, or is another autoencoder. Restore it from a copy.")
    elif kind in domains.PACKAGES:
        codec = domains.domain(kind).make_codec(shape)
    else:
        raise UserError(f"{folder} uses the codec '{kind}', which this release does not have. Upgrade to open it.")
    space = Space(codec, stored["classes"], stored["class_counts"], Source.restore(stored["source"]))
    if stored.get("text"):
        from common.text import TextEncoder

        space.text = TextEncoder.restore(stored["text"], folder)
    space.condition_shape = tuple(stored.get("partner", ()))
    return space


def open_autoencoder(
    folder: Path, shape: Sequence[int], scripts: Sequence[str] = (), device: torch.device | str = "cpu"
) -> Latents:
    """Open one of our checkpoints, or a diffusers autoencoder, as the codec for images of that shape."""
    if not is_ours(folder):
        from common.diffusers_models import diffusers_latents

        return diffusers_latents(folder / "vae" if (folder / "vae").is_dir() else folder, shape, device)
    source = Checkpoint(folder, "ema", tuple(scripts), device)
    model = source.build()
    is_autoencoder = isinstance(model, Autoencoder)  # apart from the `if`, so that mypy still takes it for a module
    if not is_autoencoder:
        raise UserError(f"--vae {folder} is no autoencoder. Give a train_tae.py run or a diffusers autoencoder.")
    outer: Any = source.space.codec
    if outer.shape != tuple(shape):
        any_size = takes_any_size(model)
        if not any_size or outer.shape[0] != shape[0]:
            flags = "--channels" if any_size else "--resolution and --channels"
            raise UserError(
                f"--vae {folder} takes images of {size_text(outer.shape)}, and the data is {size_text(shape)}. "
                f"Set {flags} to match, or use another autoencoder."
            )
        outer.shape = outer.image_shape = tuple(shape)
        model.decode = functools.partial(model.decode, size=outer.shape)
    digest = files.digest_contents([source.weights_file])
    codec = Latents(model.to(device), outer, digest, source.carried("autoencoder"))
    codec.trained_against = source.trained_against
    return codec
