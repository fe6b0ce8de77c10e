"""Finding the script that can rebuild a checkpoint's model, without running anything that the user did not choose."""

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

from torch import Tensor

from common import files
from common.errors import UserError, brief, notice

_PACKAGE = Path(__file__).resolve().parents[2]
_importing = threading.Lock()
_RELEASED = {  # fingerprints of the scripts of earlier releases, whose checkpoints today's scripts load unchanged
    "70ed76a3089a29e2ba50", "a8443ea641b0c22a7180", "f79a33b83b7c944eafe1", "c30db328338bf93fbac9",
    "1d251d150a7684a2e595", "4b29f01e23aa5e5ff4a1", "88360d4b9c6f17bdef58", "13345d6d9b339b402d4a",
    "6c6f5d75bc9e795da486", "8677e672e6686aa25dab",
}  # fmt: skip


def fingerprint(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:20]


def edited_since(config: Mapping[str, Any], script: Path) -> bool:
    """Whether a script is neither the text that made a checkpoint, nor a later release of that text."""
    made_by = config.get("script_digest")
    return fingerprint(files.read_bytes(script)) != made_by and not (
        made_by in _RELEASED and _is_packaged(script.resolve())
    )


def recorded_name(script: Path) -> str:
    """The script's path within the package or the working directory, or else its bare name."""
    script = script.resolve()
    if _is_packaged(script):
        return script.relative_to(_PACKAGE).as_posix()
    if script.is_relative_to(Path.cwd()) and not _is_stored(script):
        return script.relative_to(Path.cwd()).as_posix()
    return script.name


def find_script(folder: Path, config: Mapping[str, Any], given: Sequence[str]) -> tuple[ModuleType, str]:
    """The imported script, and a hint to add to any error if it is not the text that made the checkpoint."""
    name = PurePosixPath(str(config["script"]))
    if name.is_absolute() or ".." in name.parts or name.suffix != ".py" or "\\" in str(name):
        raise UserError(
            f"{folder} names the script '{name}', which is not a Python file within the working directory "
            "or the package. It is refused, and nothing was run."
        )
    saved = shlex.quote(str(folder / name.name))
    hint = f"To use the copy saved with it, read that file and pass: --script {saved}"
    chosen = [Path(path).expanduser() for path in given]
    if missing := [path for path in chosen if not path.is_file()]:
        raise UserError(f"--script {missing[0]} does not exist.")
    named = [path for path in chosen if path.name == name.name]
    if named:
        return _import(named[0]), ""

    places = [Path.cwd()] + ([_PACKAGE] if str(name.parent) in (".", "examples") else [])
    for place in places:
        path = (place / name).resolve()
        if path.is_file() and path.is_relative_to(place) and (_is_packaged(path) or not _is_stored(path)):
            module = _import(path)
            if edited_since(config, path):
                notice(f"{name} has been edited since it made {folder}. {hint}")
            return module, "" if fingerprint(path.read_bytes()) == config.get("script_digest") else hint
    if len(chosen) == 1:  # the script under a new name
        return _import(chosen[0]), hint
    raise UserError(f"{folder} was made by {name}, which is not in the working directory or the package. {hint}")


def _is_packaged(path: Path) -> bool:
    return path.parent in (_PACKAGE, _PACKAGE / "examples")


def _is_stored(path: Path) -> bool:
    """Whether a file lies inside a checkpoint or a run folder, which may have come from anyone."""
    for parent in path.parents:
        if (config := parent / "config.json").is_file():
            text = files.read_bytes(config)
            if b"format_version" in text or b"num_processes" in text or any(parent.glob("*.safetensors")):
                return True
    return False


def _length(x: Any) -> Any:
    """A loaded script's `len`. Python's own makes an int of a tensor's length, which fixes an export's batch size."""
    return x.shape[0] if isinstance(x, Tensor) else len(x)


def _import(path: Path) -> ModuleType:
    try:
        text = path.read_bytes()
        tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} cannot be read as Python: {brief(error)}. Nothing was run.") from None
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if "load" not in functions or [arg.arg for arg in functions["load"].args.args] != ["checkpoint"]:
        raise UserError(f"{path} is no training script: it does not define `load(checkpoint)`. Nothing was run.")
    name = f"_script_{fingerprint(text)}"
    with _importing:
        if name not in sys.modules:
            module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, origin=str(path)))
            vars(module).update(__file__=str(path), len=_length)
            sys.modules[name] = module  # dataclasses look their module up while it loads
            try:
                exec(compile(tree, str(path), "exec"), vars(module))  # the very text that was checked
            except BaseException:
                del sys.modules[name]
                raise
    return sys.modules[name]
