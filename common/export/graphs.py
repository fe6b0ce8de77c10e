"""A model's exported graphs, and the loop that samples with them.

A pipeline's folder holds a copy of this file, so it imports nothing of ours.
"""

import importlib
import itertools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from torch import Tensor
from torch.export.passes import move_to_device_pass

Graph = Callable[..., Tensor]


def sample(
    graphs: Mapping[str, Graph],
    notes: Mapping[str, Any],
    draw: Callable[[], Tensor],
    conditions: list[Tensor],
    steps: int,
    guidance: float,
) -> Tensor:
    """Pictures in [-1, 1]. `draw` gives noise, and `conditions` are the labels, and then any text and image."""
    if "generate" in graphs:
        return graphs["generate"](draw(), *conditions, *(draw() for _ in range(notes["later_noises"])))
    times = notes["times"][str(steps)]  # z = (1 - t) x + t noise
    low, high = notes["guidance_interval"]
    z = draw() * math.hypot(1 - times[0], times[0])

    def each(value: float) -> Tensor:
        return z.new_full((len(z),), value)

    before = z, z, each(-1)  # a time below 0 says that there is no step before
    for t, t_next in itertools.pairwise(times):
        norm = math.hypot(1 - t, t)
        place = z / norm, each((1 - t) / norm), each(t / norm)
        clean = graphs["denoiser"](*place, *conditions)
        if guidance != 1 and low <= t <= high:
            blank = torch.full_like(conditions[0], len(notes["classes"])), *map(torch.zeros_like, conditions[1:])
            free = graphs["denoiser"](*place, *blank)
            guided, count = free + guidance * (clean - free), notes["guided_channels"] or z.shape[1]
            clean = torch.cat([guided[:, :count], clean[:, count:]], dim=1)
        now = z, (z - clean) / t, each(t)
        z, before = graphs["step"](*now, *before, each(t_next), draw() if notes["draws_noise"] else z), now
    x = z / math.hypot(1 - times[-1], times[-1])
    return graphs["decoder"](x) if "decoder" in graphs else x.clamp(-1, 1)


class Graphs(ModelMixin):
    """The pipeline's one component. It computes in float32, on the device that it was last moved to."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__()
        self.folder = Path(folder)
        self.notes = json.loads((self.folder / "notes.json").read_text("utf-8"))
        self.place = torch.nn.Buffer(torch.zeros(()))
        self._loaded: dict[torch.device, dict[str, Any]] = {}
        self.tokenizer = None
        if self.notes["caption_length"]:
            self.tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(
                self.folder / "tokenizer"
            )

    @classmethod
    def from_pretrained(cls, folder: str | Path, **_: Any) -> "Graphs":
        return cls(folder)

    def graphs(self) -> dict[str, Graph]:
        if self.device not in self._loaded:
            programs = {path.stem: torch.export.load(path) for path in self.folder.glob("*.pt2")}
            moved = {name: move_to_device_pass(program, self.device).module() for name, program in programs.items()}
            self._loaded = {self.device: moved}
        return self._loaded[self.device]

    def forward(self, draw: Callable[[], Tensor], conditions: list[Tensor], steps: int, guidance: float) -> Tensor:
        return sample(self.graphs(), self.notes, draw, conditions, steps, guidance)
