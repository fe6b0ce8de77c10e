"""Distances between samples in the features of a frozen network."""

import torch
import torch.nn.functional as F
from accelerate import PartialState
from torch import Tensor

from common.backend import autocast
from common.errors import UserError, brief, require
from common.evaluation.features import load_features
from common.interfaces import Space


class Perceptual:
    """piq's 'lpips' or 'dists', or any network that --features takes. Latents are decoded first."""

    def __init__(self, name: str, space: Space, inception_file: str = "") -> None:
        self.codec, self.piq, self.weights = space.codec, None, ""
        if name in ("lpips", "dists"):
            piq = require("piq", f"--loss {name}")
            try:
                self.piq = (piq.LPIPS if name == "lpips" else piq.DISTS)().to(PartialState().device).eval()
            except (OSError, RuntimeError) as error:
                raise UserError(
                    f"--loss {name}: its weights could not be downloaded ({brief(error)}). "
                    "Offline, use l1, l2, or a local network such as a classifier run."
                ) from None
        else:
            self.network = load_features(name, inception_file, flag="--loss")
            self.weights = self.network.weights

    def __call__(self, samples: Tensor, targets: Tensor) -> Tensor:
        with autocast():
            images = self.codec.decode(samples)
            with torch.no_grad():
                wanted = self.codec.decode(targets)
            if self.piq is not None:
                images, wanted = (F.interpolate((x + 1) / 2, (224, 224), mode="bilinear") for x in (images, wanted))
                return self.piq(images, wanted).float()
            with torch.no_grad():
                goal = self.network(wanted)[0].float()
            error = self.network(images)[0].float() - goal
        relative = error.abs().mean(dim=1) / (goal.abs().mean(dim=1) + 1e-6)  # so any network's scale will do
        return relative.mean()
