"""The Inception network behind published FIDs, through clean-fid."""

import itertools
import shutil
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import PartialState
from torch import Tensor, nn

from common import files
from common.errors import UserError, brief, notice, require
from common.evaluation.networks import Features

_INCEPTION = "inception-2015-12-05.pt"
OFFLINE = (
    f"Offline, pass a copy of {_INCEPTION} as --inception_file, or give --features a local vision model "
    "or a run of examples/train_classifier.py."
)


class Inception(Features):
    def __init__(self, file: str, clean: bool) -> None:
        super().__init__()
        wrapper = require("cleanfid.inception_torchscript", "--features inception", "clean-fid").InceptionV3W
        path = Path(file).expanduser() if file else _download_inception()
        path = path / _INCEPTION if path.is_dir() else path
        if not path.is_file():
            raise UserError(f"--inception_file {file} does not exist.")
        with tempfile.TemporaryDirectory() as folder:  # clean-fid insists on the file's name
            (Path(folder) / _INCEPTION).symlink_to(path.resolve())
            try:
                self.network = wrapper(folder, download=False, resize_inside=not clean)
            except (RuntimeError, ValueError, AttributeError) as error:
                raise UserError(f"{path} is truncated or is not Inception ({brief(error)}). Replace it.") from None
        self.clean, self.weights = clean, files.digest_contents([path])
        self.fingerprint = files.digest(self.weights, clean)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to` calls. TorchScript's weights are plain tensors, which torch's own way cannot move to a TPU."""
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

            resize, colour = build_resizer("clean"), images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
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
                with (
                    urllib.request.urlopen(downloads_helper.inception_url, timeout=10) as reply,
                    open(partial, "wb") as file,
                ):
                    shutil.copyfileobj(reply, file)
                    if file.tell() != int(reply.headers.get("Content-Length", file.tell())):
                        raise OSError("the download was cut short")
            except OSError as error:
                raise UserError(f"Inception could not be downloaded ({brief(error)}). {OFFLINE}") from None
    return path


class Spatial(Features):
    """sFID's features: the first 7 channels of `mixed_6/conv`, in TensorFlow's order."""

    def __init__(self, inception: Inception) -> None:
        super().__init__()
        layers = inception.network.layers
        before = itertools.takewhile(lambda each: each[0] != "mixed_6", layers.named_children())
        self.layers = nn.Sequential(*(layer for _, layer in before), layers.mixed_6.conv)  # TorchScript takes no hooks
        self.name, self.weights = inception.name, inception.weights
        self.fingerprint = files.digest(self.weights, "spatial")

    @classmethod
    def of(cls, network: Features) -> "Spatial | None":
        able = isinstance(network, Inception) and hasattr(getattr(network.network.layers, "mixed_6", None), "conv")
        return cls(network) if able else None  # type: ignore[arg-type]

    def measure(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        x = images.to(PartialState().device).float().expand(-1, 3, -1, -1)
        for axis in (2, 3):  # TensorFlow 1's bilinear resizing, which aligns the first pixels and not the centres
            places = torch.arange(299, device=x.device) * x.shape[axis] / 299
            low, high = (x.index_select(axis, (places.long() + i).clamp_max(x.shape[axis] - 1)) for i in (0, 1))
            x = low.lerp(high, places.frac()[:, None] if axis == 2 else places.frac())
        return self.layers((x - 128) / 128)[:, :7].permute(0, 2, 3, 1).flatten(1), None
