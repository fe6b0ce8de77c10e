"""A model's exported graphs, and the loop that samples with them.

A pipeline's folder holds a copy of this file, so it imports nothing of ours.
"""

import gc
import importlib
import io
import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from torch import Tensor
from torch.export.passes import move_to_device_pass

Graph = Callable[..., Tensor]
Progress = Callable[[list[Any]], Iterable[Any]]
_FILES = (  # of a pipeline's folder. The second line is a `paper` DiT in diffusers' own classes
    "model_index.json", "pipeline.py", "README.md", "samples.png", "graphs/**/*",
    "generative_scripts.json", "transformer/*", "scheduler/*", "autoencoder/**/*",
)  # fmt: skip


def sample(
    graphs: Mapping[str, Graph],
    metadata: Mapping[str, Any],
    sample_noise: Callable[[], Tensor],
    conditions: list[Tensor],
    steps: int,
    guidance: float,
    progress: Progress = iter,
) -> Tensor:
    """Sample images in [-1, 1]. `conditions` are the labels, and then any encoded text and conditioning image."""
    if "generate" in graphs:
        noise = sample_noise()
        later_noises = [sample_noise() for _ in range(metadata["later_noises"])]
        return graphs["generate"](noise, *conditions, *later_noises)

    # The sampler follows z = (1 - t) x + t noise. The denoiser takes z at unit variance, with its alpha and sigma.
    times = metadata["times"][str(steps)]
    low, high = metadata["guidance_interval"]
    z = sample_noise() * math.hypot(1 - times[0], times[0])

    def per_sample(value: float) -> Tensor:
        return z.new_full((len(z),), value)

    before = (z, z, per_sample(-1))  # a time below 0 says that there is no step before
    for t, t_next in progress(list(itertools.pairwise(times))):
        norm = math.hypot(1 - t, t)
        noisy = (z / norm, per_sample((1 - t) / norm), per_sample(t / norm))
        clean = graphs["denoiser"](*noisy, *conditions)
        if guidance != 1 and low <= t <= high:
            null_labels = torch.full_like(conditions[0], len(metadata["classes"]))
            unconditional = graphs["denoiser"](*noisy, null_labels, *map(torch.zeros_like, conditions[1:]))
            guided = unconditional + guidance * (clean - unconditional)
            channels = metadata["guided_channels"] or z.shape[1]
            clean = torch.cat([guided[:, :channels], clean[:, channels:]], dim=1)
        now = (z, (z - clean) / t, per_sample(t))  # the sample, its velocity and the time
        noise = sample_noise() if metadata["draws_noise"] else z  # a step that adds no noise ignores it
        z = graphs["step"](*now, *before, per_sample(t_next), noise)
        before = now
    x = z / math.hypot(1 - times[-1], times[-1])
    return graphs["decoder"](x) if "decoder" in graphs else x.clamp(-1, 1)


def _on_device(program: torch.export.ExportedProgram, device: torch.device) -> torch.fx.GraphModule:
    """Put `program` itself on that device, and return it as a module."""
    module = move_to_device_pass(program, device).module()
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            part.recompile()  # the code of an inner graph, as of an autocast region, would still name the old device
    return module


class Graphs(ModelMixin):
    """The pipeline's one component. It computes in float32, and needs its folder no more once it is loaded."""

    sample = staticmethod(sample)  # diffusers runs every folder's graphs.py in one module, which rebinds that name

    def __init__(self, folder: Path) -> None:
        super().__init__()
        root = folder.parent
        paths = [path for pattern in _FILES for path in root.glob(pattern) if path.is_file()]
        self.files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}  # to be saved as they are
        self.metadata = json.loads(self.files["graphs/notes.json"])
        self.programs = {
            name: torch.export.load(io.BytesIO(self.files[f"graphs/{name}.pt2"])) for name in self.metadata["graphs"]
        }
        self.graphs = {name: program.module() for name, program in self.programs.items()}
        self.anchor = torch.nn.Parameter(torch.zeros(()), requires_grad=False)  # tells diffusers the device and dtype
        self.tokenizer = None
        if self.metadata["caption_length"]:
            transformers = importlib.import_module("transformers")  # or diffusers would ask every pipeline for it
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")

    @classmethod
    def from_pretrained(
        cls, folder: str | Path, torch_dtype: torch.dtype | None = None, device_map: str | None = None, **options: Any
    ) -> "Graphs":
        if options.get("quantization_config"):
            raise ValueError("This pipeline takes no quantization_config: its graphs were exported in float32.")
        return cls(Path(folder)).to(device_map, torch_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Graphs":
        """`to`, `cuda` and `half` all call this. A graph names devices in its code too, so it is made again."""
        wanted = fn(self.anchor.data)
        if wanted.dtype != torch.float32:
            warnings.warn(f"This pipeline cannot take the dtype {wanted.dtype}, and stays in float32.", stacklevel=2)
        if wanted.device != self.device:
            self.graphs = {name: _on_device(program, wanted.device) for name, program in self.programs.items()}
            self.anchor = torch.nn.Parameter(wanted.float(), requires_grad=False)
            gc.collect()  # the old graphs hold their weights in reference cycles
        return self

    def forward(
        self,
        sample_noise: Callable[[], Tensor],
        labels: Tensor,
        inputs: Mapping[str, list[Tensor]],
        steps: int,
        guidance: float,
        progress: Progress,
    ) -> Tensor:
        """An image for each label. `inputs` has the arguments of the 'text' and 'image' graphs, if there are any."""
        with torch.autocast(self.device.type, enabled=False):
            conditions = [labels.to(self.device)]
            for name, arguments in inputs.items():
                encoded = self.graphs[name](*(tensor.to(self.device) for tensor in arguments))
                conditions.append(encoded.repeat_interleave(len(labels) // len(encoded), dim=0))
            return self.sample(self.graphs, self.metadata, sample_noise, conditions, steps, guidance, progress)
