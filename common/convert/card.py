"""The model card of a converted pipeline. It shows nothing of the training data but the names of its classes."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torchvision.transforms.functional import pil_to_tensor

from common import files, logs
from common.interfaces import Space
from common.pretrained import Pretrained
from common.run.card import licence_section

_FRONT = "---\nlibrary_name: diffusers\ntags:\n- generative-scripts\n---\n"
_GRID_STEPS = 20  # at most, since a conversion runs on the CPU

DIT_PIPELINE_USAGE = """## Use

```python
from diffusers import DiTPipeline

pipeline = DiTPipeline.from_pretrained(".")  # this folder, or its Hub id
images = pipeline(class_labels=[0, 0], guidance_scale=1.0).images
```
"""
TRANSFORMER_USAGE = """## As diffusers' own Diffusion Transformer

```python
import torch
from diffusers import DDIMScheduler, DiTTransformer2DModel

folder = "."  # this folder, or its Hub id
model = DiTTransformer2DModel.from_pretrained(folder, subfolder="transformer")
scheduler = DDIMScheduler.from_pretrained(folder, subfolder="scheduler")
channels, size = model.config.in_channels, model.config.sample_size
labels = torch.zeros(4, dtype=torch.long)
images = torch.randn(len(labels), channels, size, size)
scheduler.set_timesteps(50)
with torch.no_grad():
    for t in scheduler.timesteps:
        noise = model(images, timestep=t.expand(len(labels)), class_labels=labels).sample[:, :channels]
        images = scheduler.step(noise, t, images).prev_sample
images = images.clamp(-1, 1)
```
"""


def write_card(loaded: Pretrained, folder: Path, usage: Sequence[str]) -> None:
    """Write README.md, with the `usage` sections on how to use the model, and samples.png."""
    space = loaded.space
    scores = loaded.checkpoint.config["state"].get("scores", {}) if loaded.checkpoint else {}
    sections = [_FRONT]
    if space.kind == "pictures" and not space.conditioned:  # a grid of any other would need the data's conditions
        sections.append(_write_grid(loaded, folder))
    sections += usage
    sections.append(_listing("Classes", enumerate(space.classes)))
    sections.append(_listing("Scores in training", scores.items()))
    sections.append(licence_section(space.licences))
    (folder / "README.md").write_text("\n".join(filter(None, sections)), "utf-8", errors="replace")


def _write_grid(loaded: Pretrained, folder: Path) -> str:
    """Write samples.png, and return the line of the card that shows it."""
    model = loaded.generator()
    is_small = max(loaded.space.codec.image_shape[1:]) <= 64
    steps = min(model.defaults.steps, _GRID_STEPS) if model.defaults.steps and model.samplers else None
    sampler = "ddim" if "ddim" in model.samplers else None
    images = loaded.images(16 if is_small else 4, steps=steps, sampler=sampler)
    grid = logs.grid(torch.stack([pil_to_tensor(image) for image in images]), columns=8)
    files.Output(folder / "samples.png", "convert", "OUT").save_image(grid)
    return "![Samples of this model](samples.png)\n"


def _listing(heading: str, rows: Iterable[tuple[int | str, object]]) -> str:
    """A section that lists `rows` as indented code, so that nothing in a name is rendered. Without rows it is ''."""
    lines = "".join(f"    {key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in rows)
    return f"## {heading}\n\n{lines}" if lines else ""


def graph_pipeline_usage(space: Space) -> str:
    """The card's section on how to call a pipeline of graphs, with the conditions that this model takes."""
    imports = ["from diffusers import DiffusionPipeline"]
    lines = ['pipeline = DiffusionPipeline.from_pretrained(".", trust_remote_code=True)  # this folder, or its Hub id']
    arguments = ["class_labels=[0]"] if space.classes else []
    if space.text:
        arguments.append('prompt=""' if space.text.cut(["a photo"]) else 'prompt="a photo"')
    if space.condition_shape:
        _, height, width = space.condition_shape
        imports.append("from PIL import Image")
        lines.append(f'image = Image.new("RGB", ({width}, {height}))  # put your conditioning image here')
        arguments.append("image=image")
    lines.append(f"images = pipeline({', '.join([*arguments, 'num_images_per_prompt=2'])}).images")
    code = "\n".join([*imports, "", *lines])
    needs = "torch, diffusers and transformers" if space.text else "torch and diffusers"
    return f"""## Use

This needs {needs}, and was written with torch {torch.__version__.partition("+")[0]}.
It runs `pipeline.py` and `graphs/graphs.py` of this folder.

```python
{code}
```
"""
