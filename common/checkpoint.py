"""The checkpoint format: finding, reading, writing and pruning. `docs/checkpoints.md` describes it."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common import files
from common.config import from_dict
from common.errors import UserError, brief, notice
from common.interfaces import Space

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
        from common.codecs import restore

        stored = self.config["space"]
        codec = restore(stored["codec"], self.path, self.scripts, self.device)
        return Space(codec, stored["classes"], stored["class_counts"], stored["source"])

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


def describe_space(space: Space) -> dict[str, Any]:
    codec = space.codec.describe()
    return {"codec": codec, "classes": space.classes, "class_counts": space.class_counts, "source": space.source}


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


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:07d}"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step_(\d{7,})", path.name) for path in (run / "checkpoints").glob("step_*"))
    return sorted(int(match[1]) for match in names if match)


def latest(run: Path) -> Path | None:
    """A run's newest whole checkpoint, or None if it has never saved."""
    steps = saved_steps(run)
    for step in reversed(steps):
        try:
            Checkpoint(step_folder(run, step)).verify()
            return step_folder(run, step)
        except Damaged as error:
            notice(f"warning: passing over the damaged checkpoint {step_folder(run, step)}: {error}")
    if steps:
        raise Damaged(f"Every checkpoint in {run} is damaged. Restore one from a backup, or use another folder.")
    return None


def write(
    folder: Path,
    config: dict[str, Any],
    tensors: Mapping[str, Mapping[str, Tensor]],
    extras: Mapping[str, Path | bytes],
) -> None:
    """Write `<name>.safetensors` for each entry of `tensors`, the extra files, and config.json, all or nothing."""
    with files.atomic(folder) as partial:
        partial.mkdir()
        for name, values in tensors.items():
            on_host = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in values.items()}
            for key, value in on_host.items():
                if value.is_floating_point() and not value.sum().isfinite() and not value.isfinite().all():
                    raise UserError(
                        f"'{key}' in {name} is not finite, so {folder} was not written. "
                        "Earlier checkpoints are intact: resume with a lower --lr."
                    )
            save_file(on_host, partial / f"{name}.safetensors", metadata={"format": "pt"})
            (partial / f"{name}.safetensors").chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
        for name, content in extras.items():
            if isinstance(content, bytes):
                (partial / name).write_bytes(content)
            else:
                files.link(content, partial / name)
        sizes = {p.relative_to(partial).as_posix(): p.stat().st_size for p in sorted(partial.rglob("*")) if p.is_file()}
        config = {"format_version": FORMAT_VERSION, **config, "files": sizes}
        (partial / "config.json").write_text(json.dumps(config, indent=2, default=str) + "\n")


def mark_best(run: Path, step: int) -> None:
    """Make checkpoints/best a copy of a step's checkpoint, unless it is one already."""
    source, best = step_folder(run, step), run / "checkpoints" / "best"
    if not source.is_dir():
        return
    if (best / "config.json").is_file() and (best / "config.json").read_bytes() == (
        source / "config.json"
    ).read_bytes():
        return
    with files.atomic(best) as partial:
        for file in source.rglob("*"):
            if file.is_file():
                files.link(file, partial / file.relative_to(source))
        files.discard(best)


def prune(run: Path, keep: int, keep_every: int) -> None:
    for step in saved_steps(run)[:-keep] if keep else []:
        if not (keep_every and step % keep_every == 0):
            files.discard(step_folder(run, step))
