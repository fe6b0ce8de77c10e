"""A diffusers pipeline for a model of generative-scripts.

A pipeline's folder holds a copy of this file, so it imports nothing of ours.
"""

import contextlib
import io
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import numpy as np
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image, ImageCms, ImageOps
from torch import Tensor


class GraphPipeline(DiffusionPipeline):
    """Samples with exported graphs, and takes the arguments of diffusers' own pipelines."""

    model_cpu_offload_seq = "graphs"

    def __init__(self, graphs: Any) -> None:
        super().__init__()
        self.register_modules(graphs=graphs)

    @torch.no_grad()
    def __call__(
        self,
        class_labels: int | str | Sequence[int | str] | Tensor | None = None,
        guidance_scale: float | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        num_inference_steps: int | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        *,
        prompt: str | Sequence[str] | None = None,
        image: Image.Image | Sequence[Image.Image] | None = None,
        num_images_per_prompt: int = 1,
        batch_size: int | None = None,
        latents: Tensor | None = None,
    ) -> ImagePipelineOutput | tuple[Any]:
        """`num_images_per_prompt` images for each of `class_labels`, `prompt` or `image`, or for `batch_size` of one.

        Unset, `guidance_scale` and `num_inference_steps` are the model's own. `latents` is the noise to start from.
        """
        metadata = self.graphs.metadata
        steps = metadata["steps"] if num_inference_steps is None else num_inference_steps
        guidance = metadata["guidance"] if guidance_scale is None else max(1, guidance_scale)  # as in diffusers
        if steps != metadata["steps"] and str(steps) not in metadata.get("times", ()):
            raise ValueError(f"num_inference_steps cannot be {steps} for this model. Its own is {metadata['steps']}.")
        if guidance != metadata["guidance"] and not metadata.get("can_guide"):
            raise ValueError(f"This model takes no other guidance_scale than its own, {metadata['guidance']}.")
        if output_type not in ("pil", "np", "pt"):
            raise ValueError(f"output_type is 'pil', 'np' or 'pt', not {output_type!r}.")
        if latents is not None and list(latents.shape[1:]) != metadata["shape"]:
            raise ValueError(f"latents must be a batch of the shape {metadata['shape']}, not {list(latents.shape)}.")
        if bool(metadata["caption_length"]) != (prompt is not None):
            raise ValueError("This model needs prompt=." if prompt is None else "This model cannot read a prompt.")
        if bool(metadata["image_shape"]) != (image is not None):
            raise ValueError("This model needs image=." if image is None else "This model takes no image.")

        conditions = _lists(class_labels=class_labels, prompt=prompt, image=image)
        noises = _lists(generator=generator)
        if latents is not None:
            noises["latents"] = list(latents)
        count = _count_images(conditions, noises, batch_size, num_images_per_prompt)
        labels = self._labels(conditions.get("class_labels"), count // num_images_per_prompt)
        labels = labels.repeat_interleave(count // len(labels))
        inputs = {}
        if prompt is not None:
            inputs["text"] = self._tokens(conditions["prompt"])
        if image is not None:
            inputs["image"] = [torch.stack([_pixels(item, metadata) for item in conditions["image"]])]

        device = self._execution_device
        shape = (count, *metadata["shape"])
        given = [] if latents is None else [latents.to(device, torch.float32).expand(shape)]

        def sample_noise() -> Tensor:
            return given.pop() if given else randn_tensor(shape, noises.get("generator"), device, torch.float32)

        images: Any = self.graphs(sample_noise, labels, inputs, steps, guidance, self.progress_bar) / 2 + 0.5
        self.maybe_free_model_hooks()
        if output_type != "pt":
            images = images.permute(0, 2, 3, 1).cpu().numpy()
        if output_type == "pil":
            images = self.numpy_to_pil(images)
        return ImagePipelineOutput(images) if return_dict else (images,)

    # ------------------------------------------------------------------------------------------------------- conditions

    @property
    def labels(self) -> dict[str, int]:
        """Each class's number, by its name and, as in DiTPipeline, by the parts of that between commas."""
        classes = list(enumerate(self.graphs.metadata["classes"]))
        by_part = {part.strip(): number for number, name in classes for part in name.split(",")}
        return by_part | {name: number for number, name in classes}

    def get_label_ids(self, label: str | Sequence[str]) -> list[int]:
        """The numbers of the classes of those names."""
        names = [label] if isinstance(label, str) else label
        known = self.labels
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"{unknown[0]!r} is none of this model's class_labels, which begin {list(known)[:10]}.")
        return [known[name] for name in names]

    def _labels(self, given: list[Any] | None, count: int) -> Tensor:
        """The given labels as numbers, or else `count` that cycle through the classes. Without classes, all are 0."""
        classes = max(1, len(self.graphs.metadata["classes"]))
        if given is None:
            return torch.arange(count) % classes
        labels = torch.tensor([self.get_label_ids(label)[0] if isinstance(label, str) else label for label in given])
        if labels.ndim > 1 or labels.is_floating_point() or labels.min() < 0 or labels.max() >= classes:
            raise ValueError(f"class_labels must be a list of names, or of whole numbers from 0 to {classes - 1}.")
        return labels.long()

    def _tokens(self, prompts: list[str]) -> list[Tensor]:
        """The prompts' padded token ids, and how many tokens each prompt has."""
        length = self.graphs.metadata["caption_length"]
        prompts = [" ".join(prompt.split()) for prompt in prompts]
        tokens: list[list[int]] = [self.graphs.tokenizer(prompt)["input_ids"] if prompt else [] for prompt in prompts]
        counts = [len(ids) for ids in tokens]
        if max(counts) > length:
            raise ValueError(f"A prompt has {max(counts)} tokens, and this model reads {length}. Shorten it.")
        return [torch.tensor([ids + [0] * (length - len(ids)) for ids in tokens]), torch.tensor(counts)]

    # ----------------------------------------------------------------------------------------------------------- saving

    def save_pretrained(
        self,
        save_directory: str | Path,
        safe_serialization: bool = True,
        variant: str | None = None,
        max_shard_size: int | str | None = None,
        push_to_hub: bool = False,
        **hub_options: Any,
    ) -> None:
        """Write the files that it was loaded from. They hold no pickle, whatever `safe_serialization` says.

        diffusers' own method would leave out this file.
        """
        unusable = {"variant": variant, "max_shard_size": max_shard_size}
        if not push_to_hub:
            unusable |= hub_options
        if names := [name for name, value in unusable.items() if value]:
            raise ValueError(f"This pipeline's files are saved as they were exported, so it takes no {names[0]}.")
        for name, content in self.graphs.files.items():
            path = Path(save_directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.partial")  # a full disk must not cost the file that is there
            partial.write_bytes(content)
            partial.replace(path)
        if push_to_hub:
            hub_options.setdefault("repo_id", Path(save_directory).resolve().name)
            self.push_to_hub(**hub_options)

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        create_pr: bool = False,
        safe_serialization: bool = True,
        variant: str | None = None,
        subfolder: str | None = None,
    ) -> Any:
        """Upload the files that it was loaded from. diffusers' own method would push a blank card in place of ours."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, safe_serialization, variant)
            repo_id = huggingface_hub.create_repo(repo_id, private=private, token=token, exist_ok=True).repo_id
            return huggingface_hub.upload_folder(
                repo_id=repo_id, folder_path=folder, path_in_repo=subfolder, commit_message=commit_message,
                token=token, create_pr=create_pr,
            )  # fmt: skip

    # ------------------------------------------------------------------------------------------------ what it cannot do

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "scheduler":
            raise ValueError("This pipeline takes no scheduler: its model's own sampler is one of its graphs.")
        super().__setattr__(name, value)

    def enable_sequential_cpu_offload(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("enable_sequential_cpu_offload needs layers, not graphs. Use enable_model_cpu_offload.")

    def enable_group_offload(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("enable_group_offload needs layers, not graphs. Use enable_model_cpu_offload.")


# ------------------------------------------------------------------------------------------------ reading the arguments


def _lists(**arguments: Any) -> dict[str, list[Any]]:
    """The arguments that are not None, each as a list."""
    lists = {}
    for name, value in arguments.items():
        if name == "class_labels" and isinstance(value, Tensor | np.ndarray):
            value = value.flatten().tolist()
        if value is not None:
            lists[name] = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return lists


def _count_images(
    conditions: Mapping[str, list[Any]], noises: Mapping[str, list[Any]], batch_size: int | None, per_prompt: int
) -> int:
    """How many images the arguments ask for. A list of one serves all, and the others must agree."""
    if per_prompt < 1:
        raise ValueError("num_images_per_prompt must be at least 1.")
    counts = {name: len(values) * per_prompt for name, values in conditions.items() if len(values) != 1}
    if batch_size is not None:
        counts["batch_size"] = batch_size * per_prompt
    if per_prompt > 1 and not counts:
        counts["num_images_per_prompt"] = per_prompt
    counts |= {name: len(values) for name, values in noises.items() if len(values) != 1}
    if per_prompt > 1 and "latents" in noises:  # one for all would make a prompt's images alike
        counts["latents"] = len(noises["latents"])
    count = max(counts.values(), default=1)
    if count < 1 or any(number != count for number in counts.values()):
        asked = ", ".join(f"{name} for {number}" for name, number in counts.items())
        raise ValueError(f"The arguments must ask for one number of images, of at least 1. They ask: {asked}.")
    return count


def _pixels(image: Any, metadata: Mapping[str, Any]) -> Tensor:
    """A conditioning image as uint8 (C, H, W), read as in training. A map's colours are not blended."""
    if not isinstance(image, Image.Image):
        raise ValueError(f"image must be a PIL image or a list of them, not a {type(image).__name__}.")
    channels, height, width = metadata["image_shape"]
    kind = metadata["image_kind"]
    image = ImageOps.exif_transpose(image)
    if kind == "labels":
        image = _coloured(image, metadata["palette"])
    elif image.mode[0] in "IF":
        raise ValueError("image must have 8 bits for each colour.")
    image = _plain(image, image.info.get("icc_profile") if kind == "picture" else None)
    image = image.convert("L" if channels == 1 else "RGB")
    blending = Image.Resampling.BICUBIC if kind == "picture" else Image.Resampling.NEAREST
    image = image.resize((width, height), blending, _centre_crop(image, height, width))
    return torch.tensor(np.asarray(image)).reshape(height, width, channels).permute(2, 0, 1)


def _plain(image: Image.Image, profile: bytes | None = None) -> Image.Image:
    """The image in sRGB, with any transparent parts over white."""
    if image.has_transparency_data:
        mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(mode)
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    with contextlib.suppress(ImageCms.PyCMSError, OSError):  # training passes over a damaged profile too
        if profile:
            source = ImageCms.getOpenProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                image = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB").apply(image)
    return image.convert("RGB")


def _coloured(image: Image.Image, palette: list[list[int]]) -> Image.Image:
    """A map of labels as an RGB image, in the colour that training gave each label."""
    values = np.atleast_3d(np.asarray(image if image.mode[0] in "IF" else _plain(image)))
    labels = values[..., 0]
    is_gray = (values == values[..., :1]).all()
    if not is_gray or image.mode == "F" or labels.min() < 0 or labels.max() >= len(palette):
        raise ValueError(f"image must be a gray map of labels, which are whole numbers from 0 to {len(palette) - 1}.")
    return Image.fromarray(np.array(palette, np.uint8)[labels])


def _centre_crop(image: Image.Image, height: int, width: int) -> tuple[float, float, float, float]:
    """(left, top, right, bottom): the image is scaled until it just covers that size, and cut at whole pixels."""
    rows = max(height, image.height * width // image.width)
    columns = max(width, image.width * height // image.height)
    left = round((columns - width) / 2)
    top = round((rows - height) / 2)
    return (
        left * image.width / columns,
        top * image.height / rows,
        (left + width) * image.width / columns,
        (top + height) * image.height / rows,
    )
