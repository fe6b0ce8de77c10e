"""The networks that --features can name: Inception, a classifier run, and a vision model from the Hub."""

import http.client
import itertools
import math
import tempfile
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeGuard

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import PartialState
from torch import Tensor, nn

from common import files, pretrained
from common.backend import resizing_on_device
from common.checkpoint import is_ours
from common.errors import UserError, brief, notice, require
from common.interfaces import Classifier, Input

_HUB_IDS = {"dinov2": "facebook/dinov2-large"}
_INCEPTION = "inception-2015-12-05.pt"
_OFFLINE = (
    f"Offline, pass a copy of {_INCEPTION} as --inception_file, or give --features a local vision model "
    "or a run of examples/train_classifier.py."
)


class Features(nn.Module):
    """Maps images in [-1, 1], of any size, gray or colour, to features and class logits if there are any.

    `forward` passes gradients, so that it can serve in a loss. `measure` takes uint8 images, for scores.
    """

    name: str
    fingerprint: str  # a digest of the weights and the preprocessing
    weights_digest: str  # a digest of the weights alone
    weights: Input  # both digests, and where the network came from. `Run` takes this as `trained_against`
    classes: tuple[str, ...] = ()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def measure(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        return self(images.to(PartialState().device) / 127.5 - 1)

    def refuse_among(self, trained_against: list[str]) -> None:
        """Refuse to score a model whose loss used this network."""
        if self.weights_digest in trained_against:
            raise UserError(
                f"--features {self.name} is the network that this model's loss uses, so the score would flatter it. "
                "Choose another."
            )

    def patches(self, images: Tensor) -> Tensor:
        """The last feature map, as (B, features, rows, columns)."""
        raise UserError(f"{self.name} has no features for each patch. Use a Hub vision model or a classifier run.")

    def stages(self, images: Tensor) -> list[Tensor]:
        """Feature maps from up to four depths, the last one first. The images must have the `stage_size`."""
        return [self.patches(images)]

    def stage_size(self, size: Sequence[int]) -> Sequence[int]:
        """The height and width that `stages` should be given, for images of that size."""
        return size


def load_features(name: str, inception_file: str = "", flag: str = "--features") -> Features:
    """The frozen network that `name` stands for, on this process's device. `flag` names it in messages."""
    network: Features
    folder = None
    if name in ("inception", "inception-clean", "inception-tf"):
        network = Inception(inception_file, clean=name != "inception-tf")
    else:
        try:
            folder = pretrained.locate(_HUB_IDS.get(name, name), flag, kept=True)
        except UserError as error:
            raise UserError(f"{error}\nThe named choices are inception, inception-tf and dinov2. {_OFFLINE}") from None
        network = ClassifierRun(folder, flag) if is_ours(folder) else VisionModel(folder, flag)
    network.name = name
    network.weights = Input(flag.strip("-"), network.weights_digest, network.fingerprint, name, folder)
    return network.to(PartialState().device).eval().requires_grad_(False)


def _resized(images: Tensor, size: Sequence[int]) -> Tensor:
    with resizing_on_device():
        return F.interpolate(images, size, mode="bicubic", antialias=True)


def _call(network: nn.Module, pixels: Tensor, **options: Any) -> Any:
    with resizing_on_device():  # a ViT resizes its table of positions
        return network(pixel_values=pixels, **options)


def _as_feature_map(features: Tensor) -> Tensor:
    """A ViT's tokens as a feature map, without the class and register tokens. A feature map stays as it is."""
    if features.ndim == 4:
        return features
    side = math.isqrt(features.shape[1])
    return features[:, -(side**2) :].mT.unflatten(2, (side, side))


def _four_feature_maps(states: Sequence[Tensor]) -> list[Tensor]:
    """Up to four evenly spaced hidden states, the last one first."""
    return [_as_feature_map(state).float() for state in states[:: -max(1, len(states) // 4)][:4]]


# -------------------------------------------------------------------------------- classifier runs and Hub vision models


class ClassifierRun(Features):
    """A checkpoint of examples/train_classifier.py, or of a copy of it."""

    def __init__(self, folder: Path, flag: str) -> None:
        super().__init__()
        loaded = pretrained.load(folder, flag=flag)
        has_layer = "features" in dict(loaded.model.named_children())  # from Python 3.12, a protocol overlooks one
        if not (has_layer or isinstance(loaded.model, Classifier)):
            raise UserError(f"{flag} {folder} is no classifier. Give a run of examples/train_classifier.py.")
        self.network: Any = loaded.model
        self.shape = loaded.space.shape
        self.classes = tuple(loaded.space.classes)
        self.fingerprint = self.weights_digest = loaded.fingerprint()

    def _pixels(self, images: Tensor) -> Tensor:
        if images.shape[1] > self.shape[0]:  # from colour to gray
            images = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
        if images.shape[2:] != self.shape[1:]:
            images = _resized(images, self.shape[1:]).clamp(-1, 1)
        return images.expand(-1, self.shape[0], -1, -1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        features = self.network.features(self._pixels(images))
        return features, self.network.class_head(features)

    def patches(self, images: Tensor) -> Tensor:
        return _as_feature_map(self._states(images)[-1])

    def stages(self, images: Tensor) -> list[Tensor]:
        return _four_feature_maps(self._states(images))

    def stage_size(self, size: Sequence[int]) -> Sequence[int]:
        return self.shape[1:]

    def _states(self, images: Tensor) -> list[Tensor]:
        """The hidden states after the stem and after each block. A copy of the script may have other layers."""
        if not {"stem", "blocks"} <= dict(self.network.named_children()).keys():
            return [super().patches(images)]  # which refuses
        states = [self.network.stem(self._pixels(images))]
        for block in self.network.blocks:
            states.append(block(states[-1]))
        return states


class VisionModel(Features):
    """A transformers or timm model. Whole images are resized to its input size, bicubically and without a crop."""

    mean: Tensor
    std: Tensor
    clamps = True  # whether resized images are clamped, since a bicubic filter overshoots black and white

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
        has_fixed_size = timm.get("fixed_input_size") if timm else hasattr(self.network.config, "patch_size")
        self.any_size = not has_fixed_size
        self.register_buffer("mean", torch.tensor(processor.get("image_mean", [0.5])).reshape(-1, 1, 1))
        self.register_buffer("std", torch.tensor(processor.get("image_std", [0.5])).reshape(-1, 1, 1))
        self.weights_digest = files.digest_contents(weights)
        self.fingerprint = files.digest(self.weights_digest, processor)

    def follow_edm2(self) -> None:
        """Give FD-DINOv2 as published: clamp nothing, and shrink the position table Meta's way, not transformers'."""
        embeddings = self.network.embeddings
        side = self.size // self.network.config.patch_size
        of_class_token = embeddings.position_embeddings[:, :1]
        grid = _as_feature_map(embeddings.position_embeddings)
        if grid.shape[2] != side:
            grid = F.interpolate(grid, scale_factor=(side + 0.1) / grid.shape[2], mode="bicubic")
        embeddings.position_embeddings.data = torch.cat([of_class_token, grid.flatten(2).mT], dim=1)
        self.clamps = False
        self.fingerprint = files.digest(self.fingerprint, "edm2")

    def _pixels(self, images: Tensor) -> Tensor:
        images = _resized(images, (self.size, self.size))
        return self._normalised(images.clamp(-1, 1) if self.clamps else images)

    def _normalised(self, images: Tensor) -> Tensor:
        return ((images.expand(-1, 3, -1, -1) + 1) / 2 - self.mean) / self.std

    def patches(self, images: Tensor) -> Tensor:
        body = self.network.base_model if self.classifies else self.network
        return _as_feature_map(_call(body, self._pixels(images)).last_hidden_state)

    def stage_size(self, size: Sequence[int]) -> Sequence[int]:
        """A convolutional network sees enough of a small image at twice its size, for far less work."""
        side = min(self.size, max(64, 2 * max(size))) if self.any_size else self.size
        return [side, side]

    def stages(self, images: Tensor) -> list[Tensor]:
        pixels = self._normalised(images).contiguous(memory_format=torch.channels_last)
        return _four_feature_maps(_call(self.network, pixels, output_hidden_states=True).hidden_states)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        pixels = self._pixels(images)
        if not self.classifies:
            output = _call(self.network, pixels)
            pooled = getattr(output, "pooler_output", None)
            features = output.last_hidden_state.mean(dim=1) if pooled is None else pooled.flatten(1)
            return features, None
        head_inputs: list[Tensor] = []  # the features are what the last linear layer receives
        head = [module for module in self.network.modules() if isinstance(module, nn.Linear)][-1]
        with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            logits = _call(self.network, pixels).logits
        return head_inputs[0].flatten(1), logits


def is_dinov2(features: Features) -> TypeGuard[VisionModel]:
    if not isinstance(features, VisionModel):
        return False
    return features.network.config.model_type == "dinov2" and not features.classifies


# ------------------------------------------------------------------------------------------------------------ Inception


class Inception(Features):
    """The network behind published FIDs. It resizes images as clean-fid does if `clean`, or else as TensorFlow did."""

    def __init__(self, file: str, clean: bool) -> None:
        super().__init__()
        wrapper = require("cleanfid.inception_torchscript", "--features inception", "clean-fid").InceptionV3W
        path = Path(file).expanduser() if file else _download_inception()
        if path.is_dir():
            path = path / _INCEPTION
        if not path.is_file():
            raise UserError(f"--inception_file {file} does not exist.")
        with tempfile.TemporaryDirectory() as folder:  # clean-fid insists on the file's name
            (Path(folder) / _INCEPTION).symlink_to(path.resolve())
            try:
                self.network = wrapper(folder, download=False, resize_inside=not clean)
            except (RuntimeError, ValueError, AttributeError) as error:
                raise UserError(f"{path} is truncated or is not Inception ({brief(error)}). Replace it.") from None
        self.clean = clean
        self.weights_digest = files.digest_contents([path])
        self.fingerprint = files.digest(self.weights_digest, clean)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` calls this. TorchScript's weights are plain tensors, which torch's own version cannot put on a TPU."""
        for module in self.network.modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                setattr(module, name, fn(tensor.detach()))
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.clean:
            images = F.interpolate(images, (299, 299), mode="bicubic", antialias=True).clamp(-1, 1)
        return self._run(images * 127.5 + 127.5)

    def measure(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.clean:
            from cleanfid.resize import build_resizer

            resize = build_resizer("clean")
            colour = images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
            images = torch.from_numpy(np.stack([resize(image) for image in colour])).permute(0, 3, 1, 2)
        return self._run(images.to(PartialState().device).float())

    def _run(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        features = self.network(images.expand(-1, 3, -1, -1).contiguous())
        head = getattr(self.network.base, "output", None)
        return features, None if head is None else F.linear(features, head.weight)  # the usual score omits the bias


def _download_inception() -> Path:
    from cleanfid import downloads_helper

    path = files.cache_folder("networks") / _INCEPTION
    if not path.exists():
        path = files.cache_or_scratch(path.parent) / _INCEPTION
        notice(f"Downloading Inception to {path}.")
        with files.atomic(path) as partial:
            try:
                with urllib.request.urlopen(downloads_helper.inception_url, timeout=10) as reply:
                    partial.write_bytes(reply.read())  # which raises if the download is cut short
            except (OSError, http.client.IncompleteRead) as error:
                raise UserError(f"Inception could not be downloaded ({brief(error)}). {_OFFLINE}") from None
    return path


class Spatial(Features):
    """sFID's features: the first 7 channels of `mixed_6/conv`, in TensorFlow's order."""

    def __init__(self, inception: Inception) -> None:
        super().__init__()
        layers = inception.network.layers
        before = itertools.takewhile(lambda child: child[0] != "mixed_6", layers.named_children())
        self.layers = nn.Sequential(*(layer for _, layer in before), layers.mixed_6.conv)  # TorchScript takes no hooks
        self.name = inception.name
        self.weights_digest = inception.weights_digest
        self.fingerprint = files.digest(self.weights_digest, "spatial")

    def measure(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        x = images.to(PartialState().device).float().expand(-1, 3, -1, -1)
        for axis in (2, 3):  # TensorFlow 1's bilinear resizing, which aligns the first pixels and not the centres
            positions = torch.arange(299, device=x.device) * x.shape[axis] / 299
            low, high = (x.index_select(axis, (positions.long() + i).clamp_max(x.shape[axis] - 1)) for i in (0, 1))
            x = low.lerp(high, positions.frac()[:, None] if axis == 2 else positions.frac())
        return self.layers((x - 128) / 128)[:, :7].permute(0, 2, 3, 1).flatten(1), None
