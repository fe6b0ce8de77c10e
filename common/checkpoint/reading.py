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
_KEYS: dict[str, Any] = {"script": str, "step": int, "settings": dict, "space": dict, "state": dict}
_KEYS |= {"files": dict[str, int], "checksums": dict[str, str], "identity": dict[str, str]}
_ARCHITECTURES = ("teacher/", "student/")  # the folders from which a distilled model is rebuilt
_SPACE_KEYS = {"codec": dict, "classes": list[str], "class_counts": list[int], "source": dict | None}


class Damaged(UserError):
    """A checkpoint with a file that is missing, or is not as it was written."""


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise Damaged(str(error)) from None


class Checkpoint:
    """One checkpoint folder. A script's `load` function receives it."""

    def __init__(
        self, path: Path, weights: str | None = "ema", scripts: tuple[str, ...] = (), device: torch.device | str = "cpu"
    ) -> None:
        self.path, self.weights, self.scripts, self.device = path, weights, scripts, device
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
        """The run's settings, as the script's own dataclass."""
        check_stored(cls, self.config["settings"], self.path / "config.json")
        cfg = from_dict(cls, self.config["settings"])
        for name in self.lacking(cls) if self.is_edited else ():
            notice(
                f"warning: {self.path} was made before its script had --{name}, and takes the default, "
                f"{getattr(cfg, name)!r}. If it ran with another value, put that in Config.FORMER."
            )
        return cfg

    def lacking(self, cls: type) -> list[str]:
        """The settings of a script's own that are newer than this checkpoint, and have no FORMER value."""
        known = former(cls) | self.config["settings"]
        own = {} if cls.__module__.startswith("common.") else inspect.get_annotations(cls)
        return [field.name for field in dataclasses.fields(cls) if field.name in own and field.name not in known]

    @functools.cached_property
    def space(self) -> Space:
        space = restore_space(self.config["space"], self.path, self.scripts, self.device)
        space.trained_against, space.licences = self.trained_against, self.licences
        return space

    @property
    def licences(self) -> list[str]:
        """Those that it has inherited, and any that its card has been given."""
        return sorted({*self.config["state"].get("licences", []), *privacy.licences_of_card(self.path)})

    @property
    def weights_file(self) -> Path:
        averaged = self.weights == "ema" and "ema.safetensors" in self.config["files"]
        return self.path / ("ema.safetensors" if averaged else "model.safetensors")

    def restore(self, model: M) -> M:
        """Load the EMA or raw weights, whichever were asked for, strictly into `model`."""
        if self.weights is not None:
            weights = self.read_weights()
            if difference := mismatch(model, weights):
                raise UserError(f"{self.weights_file} does not fit the script's model: {difference}.")
            model.load_state_dict(weights)
        return model

    def build(self) -> Any:
        """What the `load` function of the checkpoint's script makes of it."""
        script, hint = find_script(self.path, self.config, self.scripts)
        self.script_file = Path(str(script.__file__))
        self.is_edited = edited_since(self.config, self.script_file)
        try:
            with torch.random.fork_rng(devices=[]):  # loading must not shift the weights of a model made next
                return script.load(self)
        except UserError as error:
            raise UserError(f"{error} {hint}".strip()) from None

    def read_weights(self) -> dict[str, Tensor]:
        """Those that were asked for, with any adapters merged in."""
        weights = self.read(self.weights_file.name)
        if FROZEN not in self.config["files"]:
            return weights
        from common.lora import merged

        return merged(self.read_frozen() | weights)

    def read_frozen(self) -> dict[str, Tensor]:
        if not (found := files.read_tensors(self.path / FROZEN)):
            raise Damaged(f"{self.path / FROZEN} is missing or damaged. Restore it from a copy.")
        return found[0]

    def read(self, name: str) -> dict[str, Tensor]:
        """The tensors in one of its files, which must match the checksum, if one was stored."""
        file, remedy = self.path / name, "Use another checkpoint or copy."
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
        sizes, final = self.config["files"], self.step == self.config["settings"].get("max_steps")
        for name, size in sizes.items():
            file = self.path / name
            if "/" in name or file.suffix not in (".safetensors", ".json"):
                continue
            is_optimizer = f"{file.stem}.json" in sizes
            spare = (is_optimizer and final) if resuming else file != self.weights_file  # it may be deleted for space
            if (is_optimizer and not resuming) or (spare and not file.exists()):
                continue
            if not file.is_file() or file.stat().st_size != size:
                raise Damaged(f"{file} is missing or truncated.")
            if file.suffix == ".safetensors":
                self.read(name)
            else:
                with _as_damage():
                    files.read_json(file)

    def carried(self, folder: str) -> dict[str, Path]:
        """The files that another checkpoint needs to hold this one inside its `folder`."""
        inner = [name for name in self.config["files"] if name.endswith(".py") or name.startswith(_ARCHITECTURES)]
        names = ["config.json", *inner] + ([self.weights_file.name] if self.weights else [])
        return {f"{folder}/{name}": self.path / name for name in names if (self.path / name).is_file()}


def is_ours(folder: Path) -> bool:
    if (folder / "ema.safetensors").exists():
        return True
    return (folder / "config.json").is_file() and "format_version" in files.read_json(folder / "config.json")


def describe_space(space: Space) -> dict[str, Any]:
    source = space.source and privacy.without_secrets(space.source.describe())
    described = {"codec": space.codec.describe(), "classes": space.classes, "class_counts": space.class_counts}
    optional = {"text": space.text and space.text.describe(), "partner": list(space.condition_shape)}
    return described | {"source": source} | {name: value for name, value in optional.items() if value}


def check_space(stored: Mapping[str, Any], where: Path) -> None:
    files.check_keys(stored, _SPACE_KEYS, where)
    files.check_keys(stored["codec"], {"kind": str, "shape": list[int]}, where)


def restore_space(stored: Mapping[str, Any], folder: Path, scripts: Sequence[str], device: torch.device | str) -> Space:
    """The space that `describe_space` described, with its codec's files in `folder`."""
    kind, shape = stored["codec"]["kind"], stored["codec"]["shape"]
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
    """The codec of one of our checkpoints, or of a diffusers autoencoder, for images of that shape."""
    if not is_ours(folder):
        from common.diffusers_models import diffusers_latents

        return diffusers_latents(folder / "vae" if (folder / "vae").is_dir() else folder, shape, device)
    source = Checkpoint(folder, "ema", tuple(scripts), device)
    model = source.build()
    is_autoencoder = isinstance(model, Autoencoder)
    if not is_autoencoder:
        raise UserError(f"--vae {folder} is no autoencoder. Give a train_tae.py run or a diffusers autoencoder.")
    outer: Any = source.space.codec
    if outer.shape != tuple(shape):
        any_size = takes_any_size(model)
        if not any_size or outer.shape[0] != shape[0]:
            raise UserError(
                f"--vae {folder} takes images of {size_text(outer.shape)}, and the data is {size_text(shape)}. "
                f"Set {'' if any_size else '--resolution and '}--channels to match, or use another autoencoder."
            )
        outer.shape = outer.image_shape = tuple(shape)
        model.decode = functools.partial(model.decode, size=outer.shape)
    codec = Latents(
        model.to(device), outer, files.digest_contents([source.weights_file]), source.carried("autoencoder")
    )
    codec.trained_against = source.trained_against
    return codec


def mismatch(model: nn.Module, weights: Mapping[str, Tensor]) -> str:
    """The first difference in names or shapes, or nothing."""
    own = model.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        stored, wanted = (tuple(side[name].shape) if name in side else "absent" for side in (weights, own))
        if stored != wanted:
            return f"'{name}' is {stored} in the file and {wanted} in the model"
    return ""
