"""Where released scripts and examples look for these names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from common.checkpoint import (
    open_autoencoder as Latents,  # noqa: F401
    restore_space,
)
from common.interfaces.codecs import Codec, Pixels, fields_of, psnr  # noqa: F401
from common.interfaces.vae import diffusers_latents  # noqa: F401


def restore(description: Mapping[str, Any], folder: Path, scripts: Sequence[str], device: torch.device | str) -> Codec:
    """The codec that `describe` described, with its files in `folder`."""
    stored: dict[str, Any] = {"codec": description, "classes": [], "class_counts": [], "source": None}
    return restore_space(stored, folder, scripts, device).codec
