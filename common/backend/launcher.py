"""What `accelerate launch` was asked for. It tells its processes little, so this reads its command line."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from typing import Literal, NamedTuple

import psutil


class Launch(NamedTuple):
    device: Literal["cpu", "gpu", "tpu"] | None = None  # None leaves it to the machine
    script: Path | None = None  # unless it is a module's name
    is_this_process: bool = False  # as the TPU launcher is while it imports the script
    environment: dict[str, str] = {}  # as the user set it, before a launcher or a library added to it


@functools.cache
def asked() -> Launch:
    own = psutil.Process()
    with contextlib.suppress(psutil.Error):
        for process in filter(None, (own, own.parent())):
            if (words := _arguments(process.cmdline())) is not None:
                return Launch(*_read(words), process == own, process.environ())
    return Launch(environment=own.environ())


def _arguments(command: list[str]) -> list[str] | None:
    """The launcher's, if this is a command line of it."""
    for place, word in enumerate(command[:4]):
        if re.fullmatch(r"accelerate(-launch|\.commands\.launch)", os.path.basename(word)):
            return command[place + 1 :]
        if os.path.basename(word) in ("accelerate", "accelerate.commands.accelerate_cli"):
            return command[place + 2 :] if command[place + 1 : place + 2] == ["launch"] else None
    return None


def _read(words: list[str]) -> tuple[Literal["cpu", "gpu", "tpu"] | None, Path | None]:
    from accelerate.commands.config.config_args import load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    flags = launch_command_parser().parse_args(words)
    script, config = None if flags.module else Path(flags.training_script).resolve(), {}
    with contextlib.suppress(OSError):  # there is none
        config = vars(load_config_from_file(flags.config_file))
    kind = config.get("distributed_type", "NO")
    if flags.cpu or config.get("use_cpu"):
        return "cpu", script
    if flags.tpu or kind == "XLA":
        return "tpu", script
    gpus = flags.multi_gpu or flags.gpu_ids or config.get("gpu_ids") or kind in ("MULTI_GPU", "FSDP")
    return "gpu" if gpus else None, script


def prefer_named_script() -> None:
    """The TPU launcher imports a script by name, and looks in its folder last, so an installed copy would win.

    Start that launcher again with the folder first, as `python script.py` has it.
    """
    launch = asked()
    if not (launch.is_this_process and launch.script):
        return
    folder, path = launch.script.parent, os.environ.get("PYTHONPATH", "")
    own = {launch.script.stem: launch.script, "common": folder / "common/__init__.py"}
    found = {name: getattr(sys.modules.get(name), "__file__", None) for name in own}
    shadowed = any(own[name].is_file() and file and not own[name].samefile(file) for name, file in found.items())
    if shadowed and not (sys.flags.safe_path and path.split(os.pathsep)[0] == str(folder)):
        path = os.pathsep.join(filter(None, (str(folder), path)))
        environment = launch.environment | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
