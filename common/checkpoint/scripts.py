"""How a checkpoint names the script that made it, and finds it again without running anything unasked."""

import ast
import hashlib
import importlib.util
import shlex
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from common import files
from common.errors import UserError, brief, notice

PACKAGE = Path(__file__).resolve().parents[2]
SHIPPED = (
    "train_dit.py",
    "train_tae.py",
    "train_get.py",
    "train_speedup.py",
    "train_classifier.py",
    "train_minimal.py",
)
MODULE_PREFIX = "_script_"  # of a loaded script's name in sys.modules
_importing = threading.Lock()


def find_script(folder: Path, config: Mapping[str, Any], given: Sequence[str]) -> tuple[ModuleType, str]:
    """Import a checkpoint's script. If that is not the text that made it, also return a hint to add to any error."""
    name = PurePosixPath(str(config["script"]))
    if name.is_absolute() or ".." in name.parts or name.suffix != ".py" or "\\" in str(name):
        raise UserError(
            f"{folder} names the script '{name}', which is not a Python file within the working directory "
            "or the package. It is refused, and nothing was run."
        )
    saved_copy = shlex.quote(str(folder / name.name))
    hint = f"To use the copy saved with it, read that file and pass: --script {saved_copy}"
    chosen = [Path(path).expanduser() for path in given]
    if missing := [path for path in chosen if not path.is_file()]:
        raise UserError(f"--script {missing[0]} does not exist.")
    if named := [path for path in chosen if path.name == name.name]:
        return _import(named[0]), ""

    roots = [Path.cwd()]
    if str(name.parent) in (".", "examples"):
        roots.append(PACKAGE)
    for root in roots:
        path = (root / name).resolve()
        if path.is_file() and path.is_relative_to(root) and (_is_packaged(path) or not _is_stored(path)):
            module = _import(path)
            if edited_since(config, path):
                notice(f"{name} has been edited since it made {folder}. {hint}")
            is_same_text = fingerprint(path.read_bytes()) == config.get("script_digest")
            return module, "" if is_same_text else hint
    if len(chosen) == 1:  # the script under a new name
        return _import(chosen[0]), hint
    raise UserError(f"{folder} was made by {name}, which is not in the working directory or the package. {hint}")


def packaged(name: str) -> ModuleType:
    """Import one of the package's own scripts."""
    return _import(PACKAGE / name)


def recorded_name(script: Path) -> str:
    """Return the script's path within the package or the working directory, or else its bare name."""
    script = script.resolve()
    if _is_packaged(script):
        return script.relative_to(PACKAGE).as_posix()
    if script.is_relative_to(Path.cwd()) and not _is_stored(script):
        return script.relative_to(Path.cwd()).as_posix()
    return script.name


def fingerprint(text: bytes) -> str:
    """Hash a script's text, whichever line endings it has."""
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:20]


def edited_since(config: Mapping[str, Any], script: Path) -> bool:
    """Say whether a script is not the text that made a checkpoint, if that recorded one."""
    return config.get("script_digest") not in (None, fingerprint(files.read_bytes(script)))


def _is_packaged(path: Path) -> bool:
    return path.parent in (PACKAGE, PACKAGE / "examples")


def _is_stored(path: Path) -> bool:
    """Say whether a file lies inside a checkpoint or a run folder, which may have come from anyone."""
    for parent in path.parents:
        config = parent / "config.json"
        if config.is_file():
            text = files.read_bytes(config)
            if b"format_version" in text or b"num_processes" in text or any(parent.glob("*.safetensors")):
                return True
    return False


def _import(path: Path) -> ModuleType:
    """Import a file, once its text is seen to define `load(checkpoint)`."""
    try:
        text = path.read_bytes()
        tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} cannot be read as Python: {brief(error)}. Nothing was run.") from None
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if "load" not in functions or [arg.arg for arg in functions["load"].args.args] != ["checkpoint"]:
        raise UserError(f"{path} is no training script: it does not define `load(checkpoint)`. Nothing was run.")
    name = MODULE_PREFIX + fingerprint(text)
    with _importing:
        if name not in sys.modules:
            module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, origin=str(path)))
            module.__file__ = str(path)
            sys.modules[name] = module  # dataclasses look their module up while it loads
            try:
                exec(compile(tree, str(path), "exec"), vars(module))  # the very text that was checked
            except BaseException:
                del sys.modules[name]
                raise
    return sys.modules[name]
