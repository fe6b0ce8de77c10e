"""A diffusers pipeline for a model of generative-scripts.

A pipeline's folder holds a copy of this file, so it imports nothing of ours.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image, ImageOps
from torch import Tensor


class GraphPipeline(DiffusionPipeline):
    def __init__(self, graphs: Any) -> None:
        super().__init__()
        self.register_modules(graphs=graphs)

    def save_pretrained(self, save_directory: str | Path) -> None:
        """A copy of its folder. diffusers' own would leave out this file."""
        shutil.copytree(self.graphs.folder.parent, save_directory, dirs_exist_ok=True)

    def get_label_ids(self, label: str | Sequence[str]) -> list[int]:
        """The numbers of the classes of those names."""
        classes, names = self.graphs.notes["classes"], [label] if isinstance(label, str) else label
        if unknown := [name for name in names if name not in classes]:
            raise ValueError(f"{unknown[0]!r} is none of this model's classes, which begin with {classes[:10]}.")
        return list(map(classes.index, names))

    @torch.no_grad()
    def __call__(
        self,
        class_labels: Sequence[int] | None = None,
        guidance_scale: float | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        num_inference_steps: int | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        *,
        prompt: str | Sequence[str] | None = None,
        image: Image.Image | Sequence[Image.Image] | None = None,
        batch_size: int = 1,
        latents: Tensor | None = None,
    ) -> ImagePipelineOutput | tuple[Any]:
        """A picture for each of `class_labels`, `prompt` or `image`, or else `batch_size` of them.

        Unset, `guidance_scale` and `num_inference_steps` are the model's own. `latents` is the noise to start from.
        """
        notes, device = self.graphs.notes, self.graphs.device
        steps = notes["steps"] if num_inference_steps is None else num_inference_steps
        guidance = notes["guidance"] if guidance_scale is None else guidance_scale
        if steps != notes["steps"] and str(steps) not in notes.get("times", ()):
            raise ValueError(f"num_inference_steps cannot be {steps} for this model. Its own is {notes['steps']}.")
        if guidance != notes["guidance"] and not notes.get("can_guide"):
            raise ValueError(f"This model takes no other guidance_scale than its own, {notes['guidance']}.")
        if output_type not in ("pil", "np", "pt"):
            raise ValueError(f"output_type is 'pil', 'np' or 'pt', not {output_type!r}.")

        conditions = [*self._text(prompt), *self._image(image)]
        counted = [each for each in (class_labels, *conditions, latents) if each is not None]
        count = max(map(len, counted), default=batch_size)
        if any(len(each) not in (1, count) for each in counted):
            raise ValueError("class_labels, prompt, image and latents must be equally many, or one for all.")
        conditions = [each.expand(count, *each.shape[1:]) for each in (self._labels(class_labels, count), *conditions)]
        given = [] if latents is None else [latents.to(device, torch.float32).expand(count, *notes["shape"])]

        def draw() -> Tensor:
            return given.pop() if given else randn_tensor((count, *notes["shape"]), generator, device, torch.float32)

        images: Any = self.graphs(draw, conditions, steps, guidance) / 2 + 0.5
        if output_type != "pt":
            images = images.permute(0, 2, 3, 1).cpu().numpy()
            images = self.numpy_to_pil(images) if output_type == "pil" else images
        return ImagePipelineOutput(images) if return_dict else (images,)

    def _labels(self, given: Sequence[int] | None, count: int) -> Tensor:
        """Unset, they go through the classes. A model without any takes zeros."""
        classes = max(1, len(self.graphs.notes["classes"]))
        labels = torch.arange(count) % classes if given is None else torch.as_tensor(given).reshape(-1)
        if labels.is_floating_point() or labels.min() < 0 or labels.max() >= classes:
            raise ValueError(f"class_labels must be whole numbers from 0 to {classes - 1}.")
        return labels.long().to(self.graphs.device)

    def _text(self, prompt: str | Sequence[str] | None) -> list[Tensor]:
        length = self.graphs.notes["caption_length"]
        if bool(length) != (prompt is not None):
            raise ValueError("This model needs a prompt." if length else "This model cannot read a prompt.")
        if prompt is None:
            return []
        prompts = [" ".join(each.split()) for each in ([prompt] if isinstance(prompt, str) else prompt)]
        tokens: list[list[int]] = [self.graphs.tokenizer(each)["input_ids"] if each else [] for each in prompts]
        if max(map(len, tokens)) > length:
            raise ValueError(f"A prompt has {max(map(len, tokens))} tokens, and this model reads {length}. Shorten it.")
        ids = torch.tensor([each + [0] * (length - len(each)) for each in tokens], device=self.graphs.device)
        return [self.graphs.graphs()["text"](ids, torch.tensor(list(map(len, tokens)), device=ids.device))]

    def _image(self, image: Image.Image | Sequence[Image.Image] | None) -> list[Tensor]:
        shape = self.graphs.notes["image_shape"]
        if bool(shape) != (image is not None):
            raise ValueError("This model needs an image." if shape else "This model takes no image.")
        if image is None:
            return []
        pixels = np.stack([self._pixels(each) for each in ([image] if isinstance(image, Image.Image) else image)])
        return [self.graphs.graphs()["image"](torch.from_numpy(pixels).permute(0, 3, 1, 2).to(self.graphs.device))]

    def _pixels(self, image: Image.Image) -> np.ndarray:
        """uint8 (H, W, C): over white, and cropped about the centre. A map's colours are not blended."""
        notes, image = self.graphs.notes, ImageOps.exif_transpose(image)
        channels, height, width = notes["image_shape"]
        if image.mode[0] in "IF" and notes["image_kind"] != "labels":
            raise ValueError("image must have 8 bits for each colour.")
        if image.mode[0] != "I":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if channels == 1 or notes["image_kind"] == "labels" else "RGB")
        if notes["image_kind"] == "labels":
            image = Image.fromarray(np.array(notes["palette"], np.uint8)[np.asarray(image)])
        blending = Image.Resampling.BICUBIC if notes["image_kind"] == "picture" else Image.Resampling.NEAREST
        return np.asarray(ImageOps.fit(image, (width, height), blending)).reshape(height, width, channels)
