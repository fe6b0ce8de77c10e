"""Finding a model's weights in a file of `torch.save`, wherever a training loop put them."""

import argparse
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError, brief

Weights = dict[str, Tensor]

_LANDMARK = re.compile(r"(.*\.|)(x_embedder\.proj|dict_proj)\.weight")  # each of the five models has one of these
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
_HARMLESS: list[Any] = [argparse.Namespace] + [
    (pure, f"{module}.{name}")
    for module in ("pathlib", "pathlib._local")  # Python 3.13 has them in the second
    for pure, name in ((PurePosixPath, "PosixPath"), (PureWindowsPath, "WindowsPath"))
]
_SAVE_ONE = "Save the one to convert by itself, with torch.save(model.state_dict(), FILE)."


def _damaged_record(path: Path) -> str | None:
    """torch.load does not look at the checksums. They are all zero if the writer turned them off."""
    with zipfile.ZipFile(path) as archive:
        return archive.testzip() if any(record.CRC for record in archive.infolist()) else None


def _load(path: Path) -> Any:
    try:
        zipped = zipfile.is_zipfile(path)
        if zipped and (record := _damaged_record(path)):
            raise zipfile.BadZipFile(f"{record} fails its checksum")
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # the restricted unpickler raises many unrelated types
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{path} holds a {named[1]}, which could run code. Only tensors and args are read."
            ) from None
        raise UserError(f"{path} is truncated, damaged or no PyTorch file ({brief(error)}). Fetch it again.") from None


def _tensors(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Each with its keys joined by dots, less what torch.compile adds to a name."""
    if isinstance(content, Tensor):
        yield ".".join(path).replace("_orig_mod.", ""), content
    elif isinstance(content, Mapping | list | tuple):
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(value, (*path, str(key)))


def _is_average(name: str) -> bool:
    """ema-pytorch keeps the raw weights beside its own as online_model, and Adam calls its moments exp_avg."""
    return bool(_AVERAGE.search(name)) and "online" not in name and "exp_avg" not in name


def _choose(path: Path, tensors: Weights) -> str:
    """The prefix of the model's names: of the averaged model, if there is one."""
    prefixes = [found[1] for name in tensors if (found := _LANDMARK.fullmatch(name))]
    if not prefixes:
        first = f"Its first tensor is {next(iter(tensors))!r}." if tensors else "It holds no state dict."
        raise UserError(f"{path} is no DiT, SiT, REPA, GET or TAE. {first}")
    averages = ["ema."] if "ema." in prefixes else list(filter(_is_average, prefixes))
    if not averages and (unnamed := [name for name, value in tensors.items() if _is_average(name) and value.ndim > 1]):
        raise UserError(
            f"{path} has averaged weights without the model's names, such as {unnamed[0]!r}. Copy them into the "
            f"model with the code that trained it. {_SAVE_ONE}"
        )
    if len(choices := averages or prefixes) > 1:
        raise UserError(f"{path} has several models, under {', '.join(map(repr, choices))}. {_SAVE_ONE}")
    return choices[0]


def read(path: Path) -> tuple[Weights, dict[str, Any]]:
    """The weights, mapped into memory; and the training's arguments, if the file has them."""
    content = _load(path)
    tensors = dict(_tensors(content))
    prefix = _choose(path, tensors)
    print(f"Read the weights under {prefix[:-1]!r}." if prefix else "Read a bare state dict.")
    weights = {name.removeprefix(prefix): value.float() for name, value in tensors.items() if name.startswith(prefix)}
    args = content.get("args") if isinstance(content, Mapping) else None
    return weights, vars(args) if isinstance(args, argparse.Namespace) else args if isinstance(args, dict) else {}
