"""Converting the files that DiT, SiT, REPA, GET and TAE publish, or that their training loops save."""

import argparse
import itertools
import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal

import torch
from torch import Tensor

from common import checkpoint, layers, pretrained, privacy
from common.checkpoint.scripts import packaged
from common.codecs import Pixels
from common.convert import targets
from common.errors import UserError, brief
from common.interfaces import Space

Kind = Literal["dit", "sit", "repa", "get", "tae"]
Converted = tuple[str, dict[str, Any], Space]  # the script, its settings beyond the paper's, and the space
Weights = dict[str, Tensor]
_HEADS = {384: 6, 768: 12, 1024: 16, 1152: 16}  # the attention heads at each width, which no tensor's shape tells
# Each table maps patterns in their tensors' names to ours. _BLOCK applies to all the models.
_BLOCK = {
    r"\.attn\.qkv": ".qkv", r"\.attn\.proj": ".projection", r"\.fc1": ".up", r"\.fc2": ".down", r"\.norm1": ".norm",
    r"\.norm2": ".mlp_norm", r"\.adaLN_modulation\.1": ".modulation",
    r"^y_embedder\.embedding_table": "label_embedding",
}  # fmt: skip
_DIT = {r"^x_embedder\.proj": "embedding.linear", r"^t_embedder\.mlp": "time_embedding"}
_DIT |= {r"^final_layer\.linear": "output", r"^final_layer\.": ""}
_GET = {r"^x_embedder\.proj": "embedding", r"^blocks": "injection_blocks", r"^deq_blocks": "equilibrium_blocks"}
_GET |= {r"^final_layer\.norm_final": "decoder.0", r"^final_layer\.linear": "decoder.1"}
_TAE = {r"^patch_embed\.proj": "embedding", r"^dict_proj": "output", "pos_embed$": "positions"}
_TAE |= {r"^decoder_embed\.": "decoder_embedding.", r"^decoder_pred": "decoder_output"}
_TAE |= {r"^(?!decoder_)": "encoder.", r"^decoder_": "decoder."}
_LANDMARK = re.compile(r"(.*\.|)(x_embedder\.proj|dict_proj)\.weight")  # each of the five models has one of these
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
_HARMLESS: list[Any] = [argparse.Namespace] + [
    (pure, f"{module}.{name}")
    for module in ("pathlib", "pathlib._local")  # Python 3.13 has them in the second
    for pure, name in ((PurePosixPath, "PosixPath"), (PureWindowsPath, "WindowsPath"))
]
_SAVE_ONE = "Save the one to convert by itself, with torch.save(model.state_dict(), FILE)."


def convert(path: Path, out: Path, kind: Kind | None, vae: str, num_classes: int | None = None) -> None:
    """Make a checkpoint of ours in `out` from another project's file."""
    weights, args = read(path)
    possible = _possible_kinds(weights, args)
    if not possible:
        raise UserError(f"{path} is no DiT, SiT, REPA, GET or TAE. Its first tensor is {next(iter(weights))!r}.")
    if kind is None and len(possible) > 1:
        raise UserError(f"{path} could be a DiT or a SiT, whose tensors are alike. Give --kind dit or --kind sit.")
    kind = kind or possible[0]
    if kind not in possible:
        raise UserError(f"--kind {kind}: by its own contents, {path} is of the kind {possible[0]}.")
    if vae and kind in ("get", "tae"):
        raise UserError(f"--vae: {path} works on pixels. Leave it out.")
    if num_classes:
        rows = len(weights.get("y_embedder.embedding_table.weight", ()))
        if kind in ("get", "tae") or rows - num_classes not in (0, 1):
            raise UserError(f"--num_classes {num_classes}: {path} is a {kind} with {rows:,} label rows. Leave it out.")
        args["num_classes"] = num_classes
    try:
        if kind == "get":
            script, settings, space = _convert_get(weights, args)
        elif kind == "tae":
            script, settings, space = _convert_tae(weights)
        else:
            script, settings, space = _convert_diffusion(weights, args, kind, vae)
    except KeyError as error:
        raise UserError(f"{path} lacks the tensor {error}, which a published {kind} file has.") from None
    space.licences = [privacy.DIT_LICENCE if kind == "dit" else privacy.UNKNOWN_LICENCE]
    targets.write(out, script, targets.PAPERS[kind] | settings, space, weights)


def _possible_kinds(weights: Weights, args: dict[str, Any]) -> tuple[Kind, ...]:
    """The projects that a file could come from, by its tensors' names and its training arguments."""
    if "dict_proj.weight" in weights:
        return ("tae",)
    if "t_embedder.mlp.0.weight" not in weights:
        return ("get",) if "final_layer.norm_final.weight" in weights else ()
    if any(name.startswith("projectors.") for name in weights) or "enc_type" in args:
        return ("repa",)
    if str(args.get("model")).startswith("DiT"):
        return ("dit",)
    if str(args.get("model")).startswith("SiT"):
        return ("sit",)
    return "dit", "sit", "repa"


def _convert_diffusion(weights: Weights, args: dict[str, Any], kind: Kind, vae: str) -> Converted:
    """Turn the `weights` of a DiT, a SiT or a REPA into those of train_dit.py, in place."""
    path = str(args.get("path_type", "linear"))
    prediction = str(args.get("prediction", "velocity"))
    if path.lower() != "linear" or prediction not in ("velocity", "v"):
        raise UserError(f"It predicts the {prediction} on the {path} path. Only the linear path's velocity is read.")
    width, channels, patch, side = _sizes(weights, "x_embedder")
    encoder_depth = _depth(weights, "blocks")
    if width not in _HEADS:
        raise UserError(f"No file tells a model's heads, and its width of {width} is none of {list(_HEADS)}.")
    depth = encoder_depth + _depth(weights, "decoder_blocks")
    _drop_fixed_positions(weights)
    for name in list(weights):
        if later := re.fullmatch(r"decoder_blocks\.(\d+)(\..*)", name):
            weights[f"blocks.{encoder_depth + int(later[1])}{later[2]}"] = weights.pop(name)
        elif name.startswith("projectors."):  # only REPA's loss uses them
            del weights[name]
    _rename(weights, _DIT)

    if kind != "dit":  # a flow has no variance
        for name in ("output.weight", "output.bias"):
            velocity = weights[name].unflatten(0, (patch**2, -1))[:, :channels].flatten(0, 1)
            weights[name] = -velocity if kind == "sit" else velocity
    if kind == "sit":  # its time is 1 - ours. The sinusoid of that is a rotation of ours, which the next layer can make
        cos, sin = layers.sinusoid(torch.ones(()), 256, 128).chunk(2)
        a, b = weights["time_embedding.0.weight"].chunk(2, dim=1)
        weights["time_embedding.0.weight"] = torch.cat([a * cos + b * sin, a * sin - b * cos], dim=1)

    settings: dict[str, Any] = {"model": targets.dit_name(depth, width, _HEADS[width], patch)}
    table = weights["label_embedding.weight"]
    if args.get("num_classes", 1000) == len(table):  # it has no null class
        weights["label_embedding.weight"] = torch.cat([table, table.mean(dim=0, keepdim=True)])
        settings["label_dropout"] = 0.0
        print(f"Its {len(table):,} label rows are taken as classes, with no null class, so it is not guided.")
    else:
        print(f"Its {len(table):,} label rows are taken as {len(table) - 1:,} classes and the null class.")
    if "num_classes" not in args:
        print("If that is wrong, give --num_classes.")
    classes = targets.class_names(len(weights["label_embedding.weight"]) - 1)
    if channels in (1, 3) and not vae:
        print(f"It has {channels} channels and no --vae, so it is taken to work on pixels.")
        return "train_dit.py", settings, Space(Pixels((channels, side, side)), classes)
    variant = "mse" if args.get("vae") == "mse" else "ema"
    folder = pretrained.locate(vae or f"stabilityai/sd-vae-ft-{variant}", "--vae")
    codec = checkpoint.open_autoencoder(folder, (3, 8 * side, 8 * side))
    pixels = 8 * side * side // codec.shape[1]
    if pixels != 8 * side:  # this autoencoder does not downsample by 8
        codec = checkpoint.open_autoencoder(folder, (3, pixels, pixels))
    if codec.shape != (channels, side, side):
        raise UserError(f"--vae {vae} gives latents of {codec.shape}, and the model takes {(channels, side, side)}.")
    del codec.model  # only its files are needed, and memory is short
    return "train_dit.py", settings, Space(codec, classes)


def _convert_get(weights: Weights, args: dict[str, Any]) -> Converted:
    """Turn a GET's `weights` into those of train_get.py, in place."""
    width, channels, patch, side = _sizes(weights, "x_embedder")
    deq_depth = _depth(weights, "deq_blocks")
    mlp_ratio = len(weights["deq_blocks.0.mlp.fc1.weight"]) // width if deq_depth else 0
    name = _preset("train_get.py", (_depth(weights, "blocks"), width, None, deq_depth, mlp_ratio))
    _drop_fixed_positions(weights)
    if deq_depth:
        for index, part in enumerate(weights.pop("qkv_inj.weight").chunk(deq_depth)):
            weights[f"injections.{index}.weight"] = part.clone()
    _rename(weights, _GET)
    settings = {
        "model": re.sub(r"(\+?)$", rf"/{patch}\1", name, count=1),
        "iterations": args.get("eval_f_max_iter") or 6,
    }
    classes = targets.class_names(len(weights.get("label_embedding.weight", ())))
    return "train_get.py", settings, Space(Pixels((channels, side, side)), classes)


def _convert_tae(weights: Weights) -> Converted:
    """Turn a TAE's `weights` into those of train_tae.py, in place."""
    width, channels, patch, side = _sizes(weights, "patch_embed")
    latent_dim = len(weights["dict_proj.weight"])
    sizes = (_depth(weights, "blocks"), width, None)
    name = _preset("train_tae.py", (*sizes, patch, latent_dim), (*sizes, None, None))
    _rename(weights, _TAE)
    weights |= {name: weights[name][0] for name in ("encoder.positions", "decoder.positions")}
    weights["latent_mean"] = torch.zeros(latent_dim)  # no file has the latents' statistics
    weights["latent_std"] = torch.ones(latent_dim)
    settings = {"model": name, "patch_size": patch, "latent_dim": latent_dim}
    return "train_tae.py", settings, Space(Pixels((channels, side, side)))


def _rename(weights: Weights, table: dict[str, str]) -> None:
    """Give the tensors our names, in place."""
    for name in list(weights):
        value = weights.pop(name)
        for pattern, ours in (_BLOCK | table).items():
            name = re.sub(pattern, ours, name)
        weights[name] = value.permute(0, 2, 3, 1).flatten(1) if value.ndim == 4 else value  # a patch's convolution


def _depth(weights: Weights, blocks: str) -> int:
    return sum(bool(re.fullmatch(rf"{blocks}\.\d+\.attn\.qkv\.weight", name)) for name in weights)


def _sizes(weights: Weights, embedding: str) -> tuple[int, int, int, int]:
    """The width, the channels, the patch size, and a sample's side."""
    width, channels, patch, _ = weights[f"{embedding}.proj.weight"].shape
    return width, channels, patch, patch * math.isqrt(weights["pos_embed"].shape[1])


def _drop_fixed_positions(weights: Weights) -> None:
    """Remove the stored position embedding, which must be the one that our networks compute."""
    (theirs,) = weights.pop("pos_embed")
    side = math.isqrt(len(theirs))
    if not torch.allclose(theirs, layers.sincos_positions((side, side), theirs.shape[1]), atol=1e-2):
        raise UserError("Its pos_embed is not the published table of sines and cosines, and ours is not stored.")


def _preset(script: str, *wanted: tuple[int | None, ...]) -> str:
    """The name of the script's preset that has the `wanted` sizes, which are tried in order. None matches any size."""
    for sizes, (name, preset) in itertools.product(wanted, packaged(script).PRESETS.items()):
        if all(size in (None, actual) for size, actual in zip(sizes, preset, strict=True)):
            return name
    raise UserError(f"No preset of {script} has the sizes {wanted[0]}. See PRESETS there.")


# ---------------------------------------------------------------------------------------- finding the weights in a file


def read(path: Path) -> tuple[Weights, dict[str, Any]]:
    """The weights, mapped into memory; and the training's arguments, if the file has them."""
    content = _load(path)
    tensors = dict(_tensors(content))
    prefix = _choose_prefix(path, tensors)
    print(f"Read the weights under {prefix[:-1]!r}." if prefix else "Read a bare state dict.")
    weights = {name.removeprefix(prefix): value.float() for name, value in tensors.items() if name.startswith(prefix)}
    args = content.get("args") if isinstance(content, Mapping) else None
    if isinstance(args, argparse.Namespace):
        args = vars(args)
    return weights, args if isinstance(args, dict) else {}


def _load(path: Path) -> Any:
    """torch.load, without running any code from the file."""
    try:
        zipped = zipfile.is_zipfile(path)
        if zipped:  # torch.load does not look at the checksums. They are all zero if the writer turned them off
            with zipfile.ZipFile(path) as archive:
                if any(record.CRC for record in archive.infolist()) and (damaged := archive.testzip()):
                    raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # the restricted unpickler raises many unrelated types
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{path} holds a {named[1]}, which could run code. Only tensors and args are read."
            ) from None
        raise UserError(f"{path} is truncated, damaged or no PyTorch file ({brief(error)}). Fetch it again.") from None


def _tensors(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested containers, named by its keys joined with dots, less what torch.compile adds."""
    if isinstance(content, Tensor):
        yield ".".join(path).replace("_orig_mod.", ""), content
    elif isinstance(content, Mapping | list | tuple):
        items = content.items() if isinstance(content, Mapping) else enumerate(content)
        for key, value in items:
            yield from _tensors(value, (*path, str(key)))


def _is_average(name: str) -> bool:
    """Whether a name is that of averaged weights.

    ema-pytorch keeps the raw weights beside its own as online_model, and Adam calls its moments exp_avg.
    """
    return bool(_AVERAGE.search(name)) and "online" not in name and "exp_avg" not in name


def _choose_prefix(path: Path, tensors: Weights) -> str:
    """The prefix of the tensors to convert. It is the averaged model's, if the file has one."""
    prefixes = [match[1] for name in tensors if (match := _LANDMARK.fullmatch(name))]
    if not prefixes:
        first = f"Its first tensor is {next(iter(tensors))!r}." if tensors else "It holds no state dict."
        raise UserError(f"{path} is no DiT, SiT, REPA, GET or TAE. {first}")
    averages = ["ema."] if "ema." in prefixes else list(filter(_is_average, prefixes))
    unnamed = [name for name, value in tensors.items() if _is_average(name) and value.ndim > 1]
    if unnamed and not averages:
        raise UserError(
            f"{path} has averaged weights without the model's names, such as {unnamed[0]!r}. Copy them into the "
            f"model with the code that trained it. {_SAVE_ONE}"
        )
    choices = averages or prefixes
    if len(choices) > 1:
        raise UserError(f"{path} has several models, under {', '.join(map(repr, choices))}. {_SAVE_ONE}")
    return choices[0]
