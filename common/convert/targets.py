"""What a converted model becomes: a script's settings, the keys of its network, and a checkpoint."""

import dataclasses
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import checkpoint
from common.checkpoint import scripts
from common.checkpoint.reading import mismatch
from common.checkpoint.scripts import packaged
from common.errors import UserError
from common.interfaces import Space
from common.run.card import licence_section

NETWORKS = {"train_dit.py": "DiT", "train_get.py": "GET", "train_tae.py": "TAE"}
_ON_LATENTS = dict(time_divisor=128, qk_norm=False, prediction="velocity", steps=250, guidance=1.5, guided_channels=3)
_FLOW = _ON_LATENTS | dict(recipe="modern", network="paper", time_scale=1.0, time_shift=0.0, sampler="sde", flip=True)
_FLOW |= dict(lr=1e-4)  # a student's learning rates are shares of this
PAPERS: dict[str, dict[str, Any]] = {  # how each was trained, and sampled for its published figure
    "dit": _ON_LATENTS | dict(recipe="paper", spacing="linspace"),
    "sit": _FLOW,
    "repa": _FLOW | dict(guidance=1.8, guided_channels=0, guidance_interval=(0.0, 0.7)),
    "get": dict(recipe="paper", norm_eps=1e-6, solver="least_residual"),
    "tae": dict(recipe="paper"),
}


def dit_name(depth: int, width: int, heads: int, patch: int) -> str:
    """The --model of these dimensions: a preset's name, such as DiT-XL/2, or else one that spells them out."""
    presets = {size: name for name, size in packaged("train_dit.py").PRESETS.items()}
    return f"{presets.get((depth, width, heads), f'DiT-{depth}x{width}x{heads}')}/{patch}"


def class_names(count: int) -> list[str]:
    """Names for a converted model's classes, which no file holds. A model of 1,000 is taken to be ImageNet's."""
    from torchvision.models import ResNet50_Weights

    return list(ResNet50_Weights.IMAGENET1K_V1.meta["categories"] if count == 1000 else map(str, range(count)))


def empty_network(script: str, settings: Mapping[str, Any], space: Space) -> tuple[Any, Any]:
    """The script's full settings, and its network without any values."""
    module = packaged(script)
    cfg = module.Config(**{**module.RECIPES.get(settings["recipe"], {}), **settings})
    if script == "train_dit.py":
        module.resolve_settings(cfg, space)
    with torch.device("meta"):
        return cfg, getattr(module, NETWORKS[script])(cfg, space)


def write(out: Path, script: str, settings: Mapping[str, Any], space: Space, weights: dict[str, Tensor]) -> None:
    """Write a checkpoint of `script` with these weights, if they fit its network."""
    cfg, network = empty_network(script, settings, space)
    if difference := mismatch(network, weights):
        raise UserError(f"This is no {cfg.model} as published: {difference}. Nothing was written.")
    text = Path(str(packaged(script).__file__)).read_bytes()
    config = {
        "script": script, "script_digest": scripts.fingerprint(text), "step": 0, "settings": dataclasses.asdict(cfg),
        "space": checkpoint.describe_space(space), "state": {"licences": space.licences},
    }  # fmt: skip
    card = f"# {cfg.model}\n\nConverted by generative-scripts.\n\n{licence_section(space.licences)}"
    extras: dict[str, Path | bytes] = {script: text, "README.md": card.encode(), **space.codec.files()}
    checkpoint.write(out, config, {"model": weights, "ema": weights}, extras)
    print(f"It is a --model {cfg.model} of {script}. To fine-tune it there, pass --init_from {shlex.quote(str(out))}.")
