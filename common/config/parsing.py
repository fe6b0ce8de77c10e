"""From the command line to a script's dataclass.

Later sources win: the dataclass's defaults, the preset, the recipe, the stored settings of the run that is being
resumed, --config, and the flags that the user typed.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import tyro

from common import files, privacy
from common.config.flags import ImageConfig, Range, RunConfig
from common.config.stored import read_config
from common.errors import UserError, notice, redact

C = TypeVar("C")
Settings = Mapping[str, Any]
Preset = Callable[[Any], Settings]
_parsing = threading.Lock()  # tyro keeps global state, and XLA replicas can be threads

# These belong to one launch, and are never taken from a stored run. `script` names code to run: only the user may.
LAUNCH = {
    "stop_at", "output_dir", "mixed_precision", "compile", "gradient_accumulation_steps", "threads", "num_workers",
    "script", "config", "new_data",
}  # fmt: skip
_OUTPUTS = ("output_dir", "pairs", "out", "nearest", "save_ref")  # the flags that name a place to write to


def parse(
    cls: type[C],
    recipes: Mapping[str, Settings] | None = None,
    preset: Preset | None = None,
    *,
    fine_tuning: Callable[[Settings], Settings] | None = None,
    words: list[str] | None = None,
) -> C:
    """Read the command line, or `words`.

    `recipes` has the settings of each --recipe, and `preset` gives those of a --model. In a script that has no
    --model, `preset` receives all that was typed or stored instead. With --init_from, `fine_tuning` gives settings
    in place of the preset's. It receives those, and the ones that are inherited.
    """
    words = sys.argv[1:] if words is None else words
    cfg: Any
    if issubclass(cls, RunConfig):
        cfg = _parse_run(cls, recipes or {}, preset, fine_tuning, words)
    else:
        cfg = _read_flags(cls, {}, words)
    ranges = dict(_ranges(cls))
    for name, value in vars(cfg).items():
        values = value if isinstance(value, tuple) else (value,)
        if any(isinstance(each, float) and not math.isfinite(each) for each in values):
            raise UserError(f"--{name} must be a finite number, not {value}.")
        if isinstance(cfg, RunConfig) and isinstance(value, int) and value >= (2**64 if name == "seed" else 2**63):
            raise UserError(f"--{name} {value} is too large. Use a number of at most 18 digits.")
        if name in _OUTPUTS and isinstance(value, str):
            setattr(cfg, name, files.output_path(value, f"--{name}"))
        valid = ranges.get(name)
        if valid and any(isinstance(each, int | float) and not valid.least <= each < valid.below for each in values):
            raise UserError(f"--{name} {valid.rule}, and is {value}.")
    return cfg


def _ranges(cls: type) -> Iterator[tuple[str, Range]]:
    """Those in the annotations of a dataclass, after those of its bases."""
    for base in reversed(cls.__mro__):
        for name, kind in inspect.get_annotations(base).items():
            for option in (kind, *get_args(kind)):  # as in `PositiveInt | None`
                yield from ((name, note) for note in getattr(option, "__metadata__", ()) if isinstance(note, Range))


def from_dict(cls: type[C], values: Settings) -> C:
    """A dataclass from stored settings. Those that it no longer has are dropped."""
    return cls(**_as_stored(cls, values))


def check_stored(cls: Any, values: Settings, where: Path) -> None:
    """Refuse a stored setting that is not of its flag's type, where the type is one that JSON gives back."""
    values = _as_stored(cls, values)
    fields = [field for field in dataclasses.fields(cls) if field.name in values and _is_plain(field.type)]
    files.check_keys(values, {field.name: field.type for field in fields if values[field.name] != field.default}, where)


def _is_plain(kind: Any) -> bool:
    if get_origin(kind) is Annotated:
        return _is_plain(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType, tuple):
        return all(map(_is_plain, get_args(kind)))
    return get_origin(kind) is Literal or kind in (int, float, str, bool, NoneType, ...)


def former(cls: type) -> dict[str, Any]:
    """The FORMER of a dataclass and of its bases."""
    return {name: value for base in reversed(cls.__mro__) for name, value in vars(base).get("FORMER", {}).items()}


def _as_stored(cls: Any, values: Settings) -> dict[str, Any]:
    """A setting that was added after `values` were stored takes its `former` value."""
    names, values = {field.name for field in dataclasses.fields(cls)}, {**former(cls), **values}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if name in names}


def _read_flags(cls: Any, defaults: Settings, words: list[str]) -> Any:
    complaint = io.StringIO()  # it quotes the words that it does not understand
    try:
        with _parsing, contextlib.redirect_stderr(complaint):
            return tyro.cli(
                cls,
                args=words,
                default=cls(**defaults) if defaults else tyro.MISSING_NONPROP,
                description=inspect.getdoc(inspect.getmodule(cls)),
                use_underscores=True,
            )
    except SystemExit as end:
        if end.code and any(redact(word) != word for word in words):  # its lines break anywhere, even in a password
            complaint = io.StringIO()
            _read_flags(cls, defaults, list(map(redact, words)))
        raise
    finally:
        sys.stderr.write(complaint.getvalue())


def _parse_run(
    cls: Any, recipes: Mapping[str, Settings], preset: Preset | None, fine_tuning: Preset | None, words: list[str]
) -> RunConfig:
    script = Path(inspect.getfile(cls))
    defaults = {"output_dir": cls.output_dir or os.path.join("runs", script.stem.removeprefix("train_"))}
    repeated: Settings = {}
    if named := _peek(words, "config").get("config"):
        from common.config import file

        path = Path(named).expanduser()
        path = path / "config.json" if path.is_dir() else path
        if (recorded := file.settings_of_run(path, cls)) is None:
            words = [*file.as_flags(path, cls, _typed(words)), *words]
        elif "output_dir" not in _typed(words) and path.resolve().is_relative_to(
            Path(defaults["output_dir"]).resolve()
        ):
            raise UserError(f"--config {named} is in the run that this would write to. Give an --output_dir.")
        else:
            check_stored(cls, recorded, path)
            repeated = _as_stored(cls, recorded)
    early = _peek(words, *(field.name for field in dataclasses.fields(cls)))  # some decide where the others come from

    source = Path(files.output_path(early.get("output_dir", defaults["output_dir"]), "--output_dir"))
    resumed, space, _ = _settings_in(source / "checkpoints", cls, script)
    stored = resumed | dict(repeated)
    if adapting := not stored and early.get("init_from") and "model" in cls.FIXED:
        source = files.locate(early["init_from"], "--init_from")
        stored, space = _for_fine_tuning(source, cls, script)

    chosen = {"recipe": cls.recipe} | stored | early
    suited = dict(preset(chosen.get("model", cls.model) if hasattr(cls, "model") else chosen)) if preset else {}
    if chosen["recipe"] == "paper":  # the paper's settings stand: a preset only says what size the pictures are
        suited = {name: value for name, value in suited.items() if name in ("resolution", "channels")}
    elif adapting and fine_tuning:
        suited |= fine_tuning(suited | stored | {name: early[name] for name in early.keys() & stored.keys()})
    cfg = _read_flags(cls, defaults | suited | dict(recipes.get(chosen["recipe"], {})), words)
    if kept := _inherit(cfg, stored, words):
        notice(f"Kept from {named if repeated else source}: {', '.join(kept)}.")
    withheld = [name for name, value in vars(cfg).items() if privacy.is_withheld(value)]
    if withheld := [f"--{name}" for name in withheld if not (resumed and name == "init_from")]:
        raise UserError(
            f"Type {' and '.join(withheld)} again. A checkpoint holds no paths, and a run no URL's password or query."
        )
    if isinstance(cfg, ImageConfig) and isinstance(space.get("classes"), list):
        cfg.known_classes = space["classes"]
    return cfg


def _peek(words: list[str], *names: str) -> dict[str, str]:
    """The values that the user typed for some flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, nargs="?")
    return {name: value for name, value in vars(parser.parse_known_args(words)[0]).items() if value is not None}


def _settings_in(folder: Path, cls: Any, script: Path) -> tuple[dict[str, Any], dict[str, Any], Path]:
    """The settings, space and file of a checkpoint, or of a folder's newest, if this kind of script wrote it."""
    newest_first = sorted(folder.glob("step_*/config.json"), key=lambda path: (len(str(path)), path), reverse=True)
    for path in [*newest_first, folder / "best/config.json", folder / "config.json"]:
        try:
            config = read_config(path)
            settings, name = _as_stored(cls, config["settings"]), Path(config["script"]).name
        except (UserError, KeyError, TypeError):  # opening the checkpoint will say what is wrong with it
            continue
        if name != script.name and not settings.keys() >= set(cls.FIXED):
            break
        check_stored(cls, settings, path)
        return settings, config["space"] if isinstance(config.get("space"), dict) else {}, path
    return {}, {}, folder


def _for_fine_tuning(source: Path, cls: Any, script: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The source's settings and space. A fine-tune keeps the model and what its samples are, and no training."""
    folder = source / "checkpoints" if (source / "checkpoints").is_dir() else source
    found, space, path = _settings_in(folder, cls, script)
    kept = {name: value for name, value in found.items() if name in (*cls.FIXED, *getattr(cls, "INHERITED", ()))}
    codec = space.get("codec", {})
    kept |= {"lora": 0, "first_shape": found.get("first_shape") or tuple(codec.get("shape", ()))}
    if codec.get("kind") in ("pixels", "latents"):
        channels, height, width = codec.get("image_shape", codec["shape"])
        kept["resolution"] = f"{height}x{width}"
        if channels > 1:  # gray data loses nothing in colour, and colour data would in gray
            kept["channels"] = channels
    if codec.get("kind") == "latents":
        kept["vae"] = str(path.with_name("autoencoder"))
    return {name: value for name, value in kept.items() if name in found}, space


def _typed(words: list[str]) -> set[str]:
    flags = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    return flags | {flag.removeprefix("no_") for flag in flags}


def _inherit(cfg: RunConfig, stored: Settings, words: list[str]) -> list[str]:
    """Give `cfg` each stored setting that the user did not type, and describe those that differ from the default."""
    typed = _typed(words)
    if "max_steps" in typed:
        typed.add("epochs")  # or the stored epochs would overrule it
    kept = []
    for name, value in stored.items():
        default = getattr(cfg, name)
        plain = isinstance(default, int | float | str | tuple | None)  # JSON would not give a Path or a class back
        if plain and value != default and name not in typed | LAUNCH:
            setattr(cfg, name, value)
            if default not in (None, "auto"):  # those stand for "work it out", and the run has done so
                kept.append(f"--{name} {value!r} (the default is {default!r})")
    return kept
