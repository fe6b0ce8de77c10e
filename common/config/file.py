"""--config FILE: a run's config.json, or a YAML file of flags."""

import dataclasses
import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from common import files, migration
from common.config.stored import read_config
from common.errors import UserError

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def settings_of_run(path: Path, cls: Any) -> dict[str, Any] | None:
    """Those that a run or a checkpoint recorded in this file, or None if a person wrote it."""
    if path.suffix.lower() != ".json":
        return None
    stored = files.read_json(path)
    if not stored.keys() & {"format_version", "num_processes"}:
        return None
    written = stored.get("settings", stored)
    settings = read_config(path)["settings"] if "settings" in stored else migration.settings(stored)
    _refuse_unknown([name for name in written if name in settings and name != "num_processes"], cls, path)
    return settings


def as_flags(path: Path, cls: Any, typed: Mapping[str, Any]) -> list[str]:
    """The words that one would type in its place, less the flags that were typed."""
    try:
        given = yaml.load(files.read_bytes(path), yaml.BaseLoader) or {}  # all text: `no` and `1e-4` stay as typed
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} cannot be read: {' '.join(str(error).split())}.") from None
    if not isinstance(given, dict):
        raise UserError(f"--config {path} must have lines such as `lr: 1e-4`.")
    given = {name.lstrip("-").replace("-", "_").lower(): value for name, value in given.items()}
    _refuse_unknown(given, cls, path)
    kinds, words = {field.name: str(field.type) for field in dataclasses.fields(cls)}, []
    for name, value in given.items():
        kind, unset = kinds[name], str(value).lower() in ("null", "~", "")
        misfit = isinstance(value, dict) or (isinstance(value, list) and len(value) > 1 and "tuple" not in kind)
        no_switch = "bool" in kind and not unset and str(value).lower() not in _TRUTH
        if name in ("script", "config") or misfit or no_switch:
            raise UserError(f"--config {path}: {name} cannot be {value!r} in a file. Type it, or see --help.")
        if name in typed or unset or (name == "max_steps" and typed.get("epochs")):
            continue
        if re.search(r"\bint\b", kind) and re.fullmatch(r"\d+(\.\d*)?e\+?\d\d?|\d+\.0+", str(value), re.IGNORECASE):
            value = f"{float(value):f}".removesuffix(".000000")  # 1e5 steps
        if "bool" in kind:
            words.append(f"--{name}" if _TRUTH[value.lower()] else f"--no_{name}")
        else:
            words += [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={value}"]
    return words


def _refuse_unknown(given: Collection[str], cls: Any, path: Path) -> None:
    names = [field.name for field in dataclasses.fields(cls)]
    for name in given:
        if name not in names:
            nearest = difflib.get_close_matches(name, names, 1, cutoff=0)[0]
            raise UserError(f"--config {path}: this script has no setting '{name}'. The nearest is '{nearest}'.")
