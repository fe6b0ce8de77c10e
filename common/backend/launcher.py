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
    script: Path | None = None  # None if it launches a module by its name
    is_this_process: bool = False  # as the TPU launcher is while it imports the script
    environment: dict[str, str] = {}  # as the user set it, before a launcher or a library added to it


@functools.cache
def asked() -> Launch:
    """What the launcher was asked for, if this process or its parent is one."""
    this_process = psutil.Process()
    with contextlib.suppress(psutil.Error):
        for process in filter(None, (this_process, this_process.parent())):
            words = _arguments(process.cmdline())
            if words is not None:
                device, script = _read(words)
                return Launch(device, script, process == this_process, process.environ())
    return Launch(environment=this_process.environ())


def _arguments(command: list[str]) -> list[str] | None:
    """The arguments of `accelerate launch`, or None if this is another program's command line."""
    for index, word in enumerate(command[:4]):
        if re.fullmatch(r"accelerate(-launch|\.commands\.launch)", os.path.basename(word)):
            return command[index + 1 :]
        if os.path.basename(word) in ("accelerate", "accelerate.commands.accelerate_cli"):
            return command[index + 2 :] if command[index + 1 : index + 2] == ["launch"] else None
    return None


def _read(words: list[str]) -> tuple[Literal["cpu", "gpu", "tpu"] | None, Path | None]:
    """The device and the script that the launcher's arguments and its config file name."""
    from accelerate.commands.config.config_args import load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    flags = launch_command_parser().parse_args(words)
    script = None if flags.module else Path(flags.training_script).resolve()
    config = {}
    with contextlib.suppress(OSError):  # there is no config file
        config = vars(load_config_from_file(flags.config_file))
    kind = config.get("distributed_type", "NO")
    if flags.cpu or config.get("use_cpu"):
        return "cpu", script
    if flags.tpu or kind == "XLA":
        return "tpu", script
    if flags.multi_gpu or flags.gpu_ids or config.get("gpu_ids") or kind in ("MULTI_GPU", "FSDP"):
        return "gpu", script
    return None, script


def prefer_named_script() -> None:
    """The TPU launcher imports a script by name, and looks in its folder last, so an installed copy would win.

    Start that launcher again with the folder first, as `python script.py` has it.
    """
    launch = asked()
    if not (launch.is_this_process and launch.script):
        return
    folder = launch.script.parent
    path = os.environ.get("PYTHONPATH", "")
    local = {launch.script.stem: launch.script, "common": folder / "common/__init__.py"}
    imported = {name: getattr(sys.modules.get(name), "__file__", None) for name in local}
    shadowed = any(local[name].is_file() and file and not local[name].samefile(file) for name, file in imported.items())
    if shadowed and not (sys.flags.safe_path and path.split(os.pathsep)[0] == str(folder)):
        path = os.pathsep.join(filter(None, (str(folder), path)))
        environment = launch.environment | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
