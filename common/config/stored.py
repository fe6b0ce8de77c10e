"""A checkpoint's config.json: the settings that it gives back, and its form where it may be published."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from common import files, migration, privacy
from common.config.flags import TransferConfig, flag_names
from common.errors import UserError
from common.files.places import hub_commits

FORMAT_VERSION = 3
C = TypeVar("C")


def read_config(path: Path) -> dict[str, Any]:
    """A checkpoint's config.json in the current format, with its paths restored if it lies in its run's folder."""
    config = migration.checkpoint(files.read_json(path), path.parent)
    with contextlib.suppress(LookupError, TypeError, AttributeError):  # `Checkpoint` says what is out of shape
        files.hub_ids.update(config.get("hub_ids", ()))
        return privacy.with_paths(config, path.parent)
    return config


def publishable(path: Path) -> Path | bytes:
    """Another model's file as a checkpoint may carry it: the file itself, or a config's text without any paths."""
    if not path.name.endswith(("config.json", "model_index.json")):
        return path
    if not files.read_json(path).keys() >= {"format_version", "script", "space"}:
        return privacy.without_origin(files.read_bytes(path))
    config = privacy.public_config(read_config(path))
    return json.dumps(config, indent=2).encode()


def from_dict(cls: type[C], values: Mapping[str, Any]) -> C:
    """A dataclass from stored settings. Those that it no longer has are dropped."""
    return cls(**as_stored(cls, values))


def check_stored(cls: Any, values: Mapping[str, Any], where: Path) -> None:
    """Refuse a stored setting that is not of its flag's type, where the type is one that JSON gives back."""
    values = as_stored(cls, values)
    fields = [field for field in dataclasses.fields(cls) if field.name in values and _is_plain(field.type)]
    files.check_keys(values, {field.name: field.type for field in fields if values[field.name] != field.default}, where)


def _is_plain(kind: Any) -> bool:
    """Whether JSON gives back a value of this type as it was stored."""
    if get_origin(kind) is Annotated:
        return _is_plain(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType, tuple):
        return all(map(_is_plain, get_args(kind)))
    return get_origin(kind) is Literal or kind in (int, float, str, bool, NoneType, ...)


def former(cls: type) -> dict[str, Any]:
    """The FORMER values of a dataclass and of its bases, which stand in for settings that a stored run lacks."""
    return {name: value for base in reversed(cls.__mro__) for name, value in vars(base).get("FORMER", {}).items()}


def as_stored(cls: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `cls` among `values`. One that was added after those were stored takes its `former` value."""
    names = flag_names(cls)
    known = {name: value for name, value in {**former(cls), **values}.items() if name in names}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}


def settings_in(folder: Path, cls: Any, script: Path) -> tuple[dict[str, Any], dict[str, Any], Path]:
    """The settings, space and file of a checkpoint, or of a run's newest, if this kind of script wrote it.

    From then on, each Hub id among those settings stands for the commit that the checkpoint was made with.
    """
    if (folder / "checkpoints").is_dir():
        folder = folder / "checkpoints"
    newest_first = sorted(folder.glob("step_*/config.json"), key=lambda path: (len(str(path)), path), reverse=True)
    for path in [*newest_first, folder / "best/config.json", folder / "config.json"]:
        try:
            config = read_config(path)
            settings = as_stored(cls, config["settings"])
            script_name = Path(config["script"]).name
            commits = config.get("hub_commits", {}) | hub_commits  # a checkpoint may come from a later commit of one
        except (UserError, KeyError, TypeError):  # opening the checkpoint will say what is wrong with it
            continue
        if script_name != script.name and not _is_same_kind(config["settings"], cls):
            break
        check_stored(cls, settings, path)
        hub_commits.update(commits)
        space = config["space"] if isinstance(config.get("space"), dict) else {}
        return settings, space, path
    return {}, {}, folder


def _is_same_kind(stored: Mapping[str, Any], cls: Any) -> bool:
    """Whether a script of another name wrote these settings for the same model, as a copy and its original do."""
    known = [name in stored or name in former(cls) for name in cls.FIXED]
    has_added_flags = stored.keys() <= set(flag_names(cls))
    return all(known) or (has_added_flags and 2 * sum(known) >= len(known))


def for_fine_tuning(source: Path, cls: Any, script: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that a fine-tune inherits, and its source's space. They describe the model, and not its training."""
    settings, space, path = settings_in(source, cls, script)
    inherited = (*cls.FIXED, *cls.INHERITED) if issubclass(cls, TransferConfig) else cls.FIXED
    kept = {name: value for name, value in settings.items() if name in inherited}
    codec = space.get("codec", {})
    kept |= {"lora": 0, "first_shape": settings.get("first_shape") or tuple(codec.get("shape", ()))}
    if codec.get("kind") in ("pixels", "latents"):
        channels, height, width = codec.get("image_shape", codec["shape"])
        kept["resolution"] = f"{height}x{width}"
        if channels > 1:  # gray data loses nothing in colour, and colour data would in gray
            kept["channels"] = channels
    if codec.get("kind") == "latents":
        kept["vae"] = str(path.with_name("autoencoder"))
    return {name: value for name, value in kept.items() if name in settings}, space
