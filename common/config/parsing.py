"""From the command line to a script's dataclass.

Each source of settings is a dict, and later ones win: the dataclass's defaults, the preset, the recipe, the stored
settings of the run that is being resumed or branched from, --config, and the flags that the user typed.
"""

import contextlib
import dataclasses
import difflib
import inspect
import io
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import tyro
import yaml

from common import files, migration, privacy
from common.config.flags import ImageConfig, Range, RunConfig, ValidationConfig, flag_names
from common.config.stored import as_stored, check_stored, for_fine_tuning, read_config, settings_in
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
_LENGTH = ("max_steps", "epochs", "batch_size")  # the flags that decide how long a run is
_HELP = {"-h", "--help"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_OUTPUTS = ("output_dir", "pairs", "out", "nearest", "save_ref")  # the flags that name a place to write to


def parse(
    cls: type[C],
    recipes: Mapping[str, Settings] | None = None,
    preset: Preset | None = None,
    *,
    fine_tuning: Preset | None = None,
    words: list[str] | None = None,
) -> C:
    """Read the command line, or `words`.

    `recipes` has the settings of each --recipe, and `preset` gives those of a --model. In a script that has no
    --model, `preset` receives all that was typed or stored instead. With --init_from, `fine_tuning` gives settings
    in place of the preset's. It receives those, and the ones that are inherited.
    """
    words = sys.argv[1:] if words is None else words
    if not issubclass(cls, RunConfig):
        return _checked(_read_flags(cls, _positionals_first(words)))
    typed = _typed(cls, [word for word in words if word not in _HELP])
    if _HELP & set(words):
        from common.config.help import help_text

        print(help_text(cls, _defaults(cls, typed, recipes or {}, preset)))
        raise SystemExit(0)
    cfg: Any = _checked(_merge(cls, typed, recipes or {}, preset, fine_tuning))
    cfg.check_flags()
    return cfg


def _positionals_first(words: list[str]) -> list[str]:
    """Put the sources before the flags. --steps and --guidance take any number of values, and would swallow one."""
    sources: list[str] = []
    rest: list[str] = []
    flag = ""
    for word in words:
        if word.startswith("--"):
            flag = word
        is_number = re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|nan|inf", word, re.IGNORECASE)
        precedes_flags = not flag and word != "-h"
        follows_a_value = flag in ("--steps", "--guidance") and word != flag and rest[-1] != flag
        if precedes_flags or (follows_a_value and not is_number):
            sources.append(word)
        else:
            rest.append(word)
    return [*sources, *rest]


def _read_flags(cls: Any, words: list[str]) -> Any:
    """Parse with tyro, and keep any URL's password out of its error message."""
    complaint = io.StringIO()  # it quotes the words that it does not understand
    try:
        with _parsing, contextlib.redirect_stderr(complaint):
            return tyro.cli(cls, args=words, description=inspect.getdoc(inspect.getmodule(cls)), use_underscores=True)
    except SystemExit as end:
        if end.code and any(redact(word) != word for word in words):  # its lines break anywhere, even in a password
            complaint = io.StringIO()
            _read_flags(cls, list(map(redact, words)))
        raise
    finally:
        sys.stderr.write(complaint.getvalue())


def _typed(cls: Any, words: list[str]) -> dict[str, Any]:
    """The settings that these words name."""
    flags = {word[2:].partition("=")[0].partition(".")[0].replace("-", "_") for word in words if word.startswith("--")}
    typed = {name: value for name, value in vars(_read_flags(cls, words)).items() if {name, f"no_{name}"} & flags}
    if "max_steps" in typed and "epochs" in flag_names(cls):
        return {"epochs": 0} | typed  # or else a recipe's or a stored run's epochs would win
    return typed


def _defaults(cls: Any, given: Settings, recipes: Mapping[str, Settings], preset: Preset | None) -> dict[str, Any]:
    """The dataclass's defaults under those of the preset and the recipe that the `given` settings choose."""
    fields = dataclasses.fields(cls)
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    defaults["output_dir"] = _default_folder(cls)
    given = {"recipe": cls.recipe, **given}
    of_preset: dict[str, Any] = {}
    if preset:
        of_preset = dict(preset(given.get("model", cls.model) if "model" in defaults else given))
    recipe = dict(recipes.get(given["recipe"], {}))
    if given["recipe"] != "paper":
        return defaults | of_preset | recipe
    # The paper's method stands. A preset only gives the images' size, and how often a model of its size reports.
    sizes = {name: value for name, value in of_preset.items() if name in ("resolution", "channels")}
    intervals = {name: value for name, value in of_preset.items() if name.endswith("_every")}
    return defaults | sizes | recipe | intervals


def _default_folder(cls: Any) -> str:
    return cls.output_dir or os.path.join("runs", Path(inspect.getfile(cls)).stem.removeprefix("train_"))


def _merge(
    cls: Any, typed: Settings, recipes: Mapping[str, Settings], preset: Preset | None, fine_tuning: Preset | None
) -> RunConfig:
    """A run's settings from all of their sources, in the order that this module's docstring gives."""
    repeated, written = _read_file(cls, typed)
    typed = {**written, **typed}
    resumed, space, source = _run_to_resume(cls, typed, repeated)
    stored = _to_choose_again(resumed | repeated, typed, is_repeat=bool(repeated))
    is_fine_tune = not stored and typed.get("init_from") and "model" in cls.FIXED
    if is_fine_tune:
        source = files.fetch(typed["init_from"], "--init_from")
        stored, space = for_fine_tuning(source, cls, Path(inspect.getfile(cls)))

    given = {**stored, **typed}
    defaults = _defaults(cls, given, recipes, preset)
    if is_fine_tune and fine_tuning and given.get("recipe", cls.recipe) != "paper":
        defaults |= fine_tuning(defaults | {name: given[name] for name in stored})
    # Only plain values are inherited, since JSON would not give a Path or a class back.
    plain = {name for name, default in defaults.items() if isinstance(default, int | float | str | tuple | None)}
    inherited = {name: value for name, value in stored.items() if name in plain and name not in LAUNCH}
    untyped = defaults | inherited
    cfg = cls(**untyped | typed)
    cfg.typed = [name for name, value in typed.items() if value != untyped.get(name)]
    cfg.repeats_run = bool(repeated)
    if isinstance(cfg, ImageConfig) and isinstance(space.get("classes"), list):
        cfg.known_classes = space["classes"]
    if isinstance(cfg, ValidationConfig) and resumed:
        cfg.past_source = space.get("source") or {}

    # None and 'auto' stand for "work it out", and the run has done so.
    flags = [name for name in inherited if name not in (*typed, "chosen")]
    kept = [name for name in flags if defaults[name] not in (inherited[name], None, "auto")]
    if kept:
        told = ", ".join(f"--{name} {inherited[name]!r} (the default is {defaults[name]!r})" for name in kept)
        notice(f"Kept from {typed['config'] if repeated else source}: {told}.")
    withheld = [name for name, value in vars(cfg).items() if privacy.is_withheld(value)]
    if resumed:  # it no longer needs the checkpoint that it began from
        withheld = [name for name in withheld if name not in ("init_from", "branch_from")]
    if withheld:
        names = " and ".join(f"--{name}" for name in withheld)
        raise UserError(f"Type {names} again. A checkpoint holds no paths, and a run no URL's password or query.")
    return cfg


def _run_to_resume(cls: Any, typed: Settings, repeated: Settings) -> tuple[dict[str, Any], dict[str, Any], Path]:
    """The settings, space and folder of the run in --output_dir, or else of --branch_from. A new run has none."""
    script = Path(inspect.getfile(cls))
    folder = Path(files.output_path(typed.get("output_dir", _default_folder(cls)), "--output_dir"))
    settings: dict[str, Any] = {}
    space: dict[str, Any] = {}
    if (folder / "checkpoints").is_dir():
        settings, space, _ = settings_in(folder, cls, script)
    branch = {**repeated, **typed}.get("branch_from")
    if not settings and branch and not privacy.is_withheld(branch):
        folder = files.fetch(branch, "--branch_from")
        settings, space, _ = settings_in(folder, cls, script)
        if not settings:
            raise UserError(f"--branch_from {branch} is no checkpoint of this script, nor a run that has saved one.")
        settings["branch_from"] = branch
    return settings, space, folder


def _to_choose_again(stored: Settings, typed: Settings, is_repeat: bool) -> dict[str, Any]:
    """`stored`, without the values that the run chose for itself if its length or its data may have changed."""
    if not stored.get("chosen"):
        return dict(stored)
    has_new_length = any(name in typed and typed[name] != stored.get(name) for name in _LENGTH)
    if is_repeat or has_new_length or typed.get("new_data"):
        return {name: value for name, value in stored.items() if name not in ("chosen", *stored["chosen"])}
    return {**stored, "chosen": tuple(name for name in stored["chosen"] if name not in typed)}


def _checked(cfg: Any) -> Any:
    """Refuse numbers that are out of range, and expand `~` in the paths that will be written to."""
    ranges = dict(_ranges(type(cfg)))
    for name, value in vars(cfg).items():
        values = value if isinstance(value, tuple) else (value,)
        if any(isinstance(item, float) and not math.isfinite(item) for item in values):
            raise UserError(f"--{name} must be a finite number, not {value}.")
        if isinstance(cfg, RunConfig) and isinstance(value, int) and value >= (2**64 if name == "seed" else 2**63):
            raise UserError(f"--{name} {value} is too large. Use a number of at most 18 digits.")
        if name in _OUTPUTS and isinstance(value, str):
            setattr(cfg, name, files.output_path(value, f"--{name}"))
        valid = ranges.get(name)
        if valid and any(isinstance(item, int | float) and not valid.least <= item < valid.below for item in values):
            raise UserError(f"--{name} {valid.rule}, and is {value}.")
    return cfg


def _ranges(cls: type) -> Iterator[tuple[str, Range]]:
    """Each flag's `Range`, from the annotations of a dataclass's bases and then from its own."""
    for base in reversed(cls.__mro__):
        for name, kind in inspect.get_annotations(base).items():
            for option in (kind, *get_args(kind)):  # as in `PositiveInt | None`
                yield from ((name, tag) for tag in getattr(option, "__metadata__", ()) if isinstance(tag, Range))


# -------------------------------------------------------------------------------------------------------- --config FILE


def _read_file(cls: Any, typed: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read --config as (the settings of a run to repeat, the flags that a person wrote). One of them is empty."""
    if not typed.get("config"):
        return {}, {}

    path = Path(typed["config"]).expanduser()
    if path.is_dir():
        path = path / "config.json"
    stored = files.read_json(path) if path.suffix.lower() == ".json" else {}
    if not stored.keys() & {"format_version", "num_processes"}:
        return {}, _typed(cls, _as_flags(path, cls, typed))
    recorded = read_config(path)["settings"] if "settings" in stored else migration.settings(stored)
    written = stored.get("settings", stored)
    _refuse_unknown([name for name in written if name in recorded and name != "num_processes"], cls, path)
    if "output_dir" not in typed and path.resolve().is_relative_to(Path(_default_folder(cls)).resolve()):
        raise UserError(f"--config {typed['config']} is in the run that this would write to. Give an --output_dir.")
    check_stored(cls, recorded, path)
    return as_stored(cls, recorded), {}


def _as_flags(path: Path, cls: Any, typed: Mapping[str, Any]) -> list[str]:
    """The command line that a YAML file stands for, without the flags that were also typed."""
    try:
        given = yaml.load(files.read_bytes(path), yaml.BaseLoader) or {}  # all text: `no` and `1e-4` stay as typed
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} cannot be read: {' '.join(str(error).split())}.") from None
    if not isinstance(given, dict):
        raise UserError(f"--config {path} must have lines such as `lr: 1e-4`.")
    given = {name.lstrip("-").replace("-", "_").lower(): value for name, value in given.items()}
    _refuse_unknown(given, cls, path)
    kinds = {field.name: str(field.type) for field in dataclasses.fields(cls)}
    words = []
    for name, value in given.items():
        kind = kinds[name]
        unset = str(value).lower() in ("null", "~", "")
        wrong_shape = isinstance(value, dict) or (isinstance(value, list) and len(value) > 1 and "tuple" not in kind)
        wrong_bool = "bool" in kind and not unset and str(value).lower() not in _TRUTH
        if name in ("script", "config") or wrong_shape or wrong_bool:
            raise UserError(f"--config {path}: {name} cannot be {value!r} in a file. Type it, or see --help.")
        if name in typed or unset or (name == "max_steps" and typed.get("epochs")):
            continue
        if re.search(r"\bint\b", kind) and re.fullmatch(r"\d+(\.\d*)?e\+?\d\d?|\d+\.0+", str(value), re.IGNORECASE):
            value = f"{float(value):f}".removesuffix(".000000")  # 1e5 steps
        if "bool" in kind:
            words.append(f"--{name}" if _TRUTH[value.lower()] else f"--no_{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={value}")
    return words


def _refuse_unknown(given: Collection[str], cls: Any, path: Path) -> None:
    names = flag_names(cls)
    for name in given:
        if name not in names:
            nearest = difflib.get_close_matches(name, names, 1, cutoff=0)[0]
            raise UserError(f"--config {path}: this script has no setting '{name}'. The nearest is '{nearest}'.")
