"""What a feature network offers, and the two kinds that can be any model: a classifier run, and a Hub vision model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from accelerate import PartialState
from torch import Tensor, nn

from common import files, pretrained
from common.backend import resizing_on_device
from common.errors import UserError, brief, require


class Features(nn.Module):
    """Maps pictures in [-1, 1], of any size, gray or colour, to features and class logits if there are any.

    `forward` passes gradients, so that it can serve in a loss. `measure` takes uint8 pictures, for scores.
    """

    name: str
    fingerprint: str  # follows the weights and the preprocessing
    weights: str  # follows the weights alone
    classes: tuple[str, ...] = ()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def measure(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        return self(images.to(PartialState().device) / 127.5 - 1)

    def refuse_among(self, trained_against: list[str]) -> None:
        if self.weights in trained_against:
            raise UserError(
                f"--features {self.name} is the network that this model's loss uses, so the score would flatter it. "
                "Choose another."
            )

    def patches(self, images: Tensor) -> Tensor:
        """The last features that still have a place in the picture: (B, features, rows, columns)."""
        raise UserError(f"{self.name} has no features for each patch. Use a Hub vision model or a classifier run.")

    def stages(self, images: Tensor) -> list[Tensor]:
        """As `patches`, at up to four depths from the last, of pictures that have the `stage_size`."""
        return [self.patches(images)]

    def stage_size(self, size: Sequence[int]) -> Sequence[int]:
        """The height and width that `stages` should be given, for pictures of that size."""
        return size


def _resized(images: Tensor, size: Sequence[int]) -> Tensor:
    with resizing_on_device():
        return F.interpolate(images, size, mode="bicubic", antialias=True)


def _run(network: nn.Module, pixels: Tensor, **options: Any) -> Any:
    with resizing_on_device():  # a ViT resizes its table of positions
        return network(pixel_values=pixels, **options)


def _on_a_grid(features: Tensor) -> Tensor:
    """A convolutional network's features as they are, and a ViT's without the class and register tokens in front."""
    if features.ndim == 4:
        return features
    side = math.isqrt(features.shape[1])
    return features[:, -(side**2) :].mT.unflatten(2, (side, side))


def _four_of(states: Sequence[Tensor]) -> list[Tensor]:
    """Evenly spaced, from the last."""
    return [_on_a_grid(state).float() for state in states[:: -max(1, len(states) // 4)][:4]]


class Classifier(Features):
    def __init__(self, folder: Path, flag: str) -> None:
        super().__init__()
        loaded = pretrained.load(folder, flag=flag)
        if not hasattr(loaded.model, "features"):
            raise UserError(f"{flag} {folder} is no classifier. Give a run of examples/train_classifier.py.")
        self.network, self.shape, self.classes = loaded.model, loaded.space.shape, tuple(loaded.space.classes)
        self.fingerprint = self.weights = loaded.fingerprint()

    def _pixels(self, images: Tensor) -> Tensor:
        if images.shape[1] > self.shape[0]:
            images = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
        if images.shape[2:] != self.shape[1:]:
            images = _resized(images, self.shape[1:]).clamp(-1, 1)
        return images.expand(-1, self.shape[0], -1, -1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        features = self.network.features(self._pixels(images))
        return features, self.network.class_head(features)

    def patches(self, images: Tensor) -> Tensor:
        return _on_a_grid(self._states(images)[-1])

    def stages(self, images: Tensor) -> list[Tensor]:
        return _four_of(self._states(images))

    def stage_size(self, size: Sequence[int]) -> Sequence[int]:
        return self.shape[1:]

    def _states(self, images: Tensor) -> list[Tensor]:
        if not (hasattr(self.network, "stem") and hasattr(self.network, "blocks")):
            return [super().patches(images)]
        states = [self.network.stem(self._pixels(images))]
        for block in self.network.blocks:
            states.append(block(states[-1]))
        return states


class VisionModel(Features):
    """A transformers or timm model. Whole pictures are resized to its input size, bicubically and without a crop."""

    mean: Tensor
    deviation: Tensor
    clamps = True  # a bicubic filter overshoots black and white

    def __init__(self, folder: Path, flag: str) -> None:
        super().__init__()
        transformers = require("transformers", f"{flag} with a vision model")
        weights = sorted(folder.glob("*.safetensors"))
        config = files.read_json(folder / "config.json") if weights else {}
        options: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False, "dtype": torch.float32}
        if timm := config.get("pretrained_cfg"):
            # transformers gives a timm model `num_classes`, and fails on a second
            options["model_args"] = {k: v for k, v in config.get("model_args", {}).items() if k != "num_classes"}
            processor = {"size": timm["input_size"][-1], "image_mean": timm["mean"], "image_std": timm["std"]}
        elif weights and (folder / "preprocessor_config.json").is_file():
            processor = files.read_json(folder / "preprocessor_config.json")
        else:
            raise UserError(f"{flag} {folder} is no vision model: it needs safetensors and a preprocessor_config.json.")
        self.classifies = (config.get("architectures") or [""])[0].endswith("ForImageClassification")
        loader = transformers.AutoModelForImageClassification if self.classifies else transformers.AutoModel
        try:
            model = loader.from_pretrained(folder, **options)
        except Exception as error:  # transformers and safetensors raise unrelated types
            raise UserError(f"{flag}: {weights[0]} cannot be loaded ({brief(error)}). Fetch it again.") from None
        self.network: Any = getattr(model, "vision_model", model)
        size = processor.get("crop_size") or processor.get("size") or 224
        self.size = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
        self.any_size = not (timm.get("fixed_input_size") if timm else hasattr(self.network.config, "patch_size"))
        self.register_buffer("mean", torch.tensor(processor.get("image_mean", [0.5])).reshape(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(processor.get("image_std", [0.5])).reshape(-1, 1, 1))
        self.weights = files.digest_contents(weights)
        self.fingerprint = files.digest(self.weights, processor)

    def follow_edm2(self) -> None:
        """FD-DINOv2 as published: no clamp, and Meta's way of shrinking the position table, not transformers'."""
        embeddings, side = self.network.embeddings, self.size // self.network.config.patch_size
        first, grid = embeddings.position_embeddings[:, :1], _on_a_grid(embeddings.position_embeddings)
        if grid.shape[2] != side:
            grid = F.interpolate(grid, scale_factor=(side + 0.1) / grid.shape[2], mode="bicubic")
        embeddings.position_embeddings.data = torch.cat([first, grid.flatten(2).mT], dim=1)
        self.clamps, self.fingerprint = False, files.digest(self.fingerprint, "edm2")

    def _pixels(self, images: Tensor) -> Tensor:
        images = _resized(images, (self.size, self.size))
        return self._normalised(images.clamp(-1, 1) if self.clamps else images)

    def _normalised(self, images: Tensor) -> Tensor:
        return ((images.expand(-1, 3, -1, -1) + 1) / 2 - self.mean) / self.deviation

    def patches(self, images: Tensor) -> Tensor:
        body = self.network.base_model if self.classifies else self.network
        return _on_a_grid(_run(body, self._pixels(images)).last_hidden_state)

    def stage_size(self, size: Sequence[int]) -> Sequence[int]:
        """A convolutional network sees enough of a small picture at twice its size, for far less work."""
        return [min(self.size, max(64, 2 * max(size))) if self.any_size else self.size] * 2

    def stages(self, images: Tensor) -> list[Tensor]:
        pixels = self._normalised(images).contiguous(memory_format=torch.channels_last)
        return _four_of(_run(self.network, pixels, output_hidden_states=True).hidden_states)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        pixels = self._pixels(images)
        if not self.classifies:
            output = _run(self.network, pixels)
            pooled = getattr(output, "pooler_output", None)
            return (output.last_hidden_state.mean(dim=1) if pooled is None else pooled.flatten(1)), None
        seen: list[Tensor] = []  # the features are what the last linear layer receives
        head = [module for module in self.network.modules() if isinstance(module, nn.Linear)][-1]
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = _run(self.network, pixels).logits
        return seen[0].flatten(1), logits


def is_dinov2(features: Features) -> TypeGuard[VisionModel]:
    return (
        isinstance(features, VisionModel) and features.network.config.model_type == "dinov2" and not features.classifies
    )
