"""Samples laid out for the eye: grids, walks between seeds, and a sampler's way from noise to an image."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from common import backend
from common.config import PositiveInt
from common.errors import UserError, progress
from common.generate.editing import Editor
from common.generate.sampling import captioned, image_batches, join, samples, to_uint8
from common.interfaces import Request
from common.logs import grid

ANIMATIONS = (".gif", ".webp")
_MAX_IMAGES = 4096
_MAX_PIXELS = 2**30
_LONGEST_SIDE = {".gif": 65_535, ".webp": 16_383}  # in pixels


@dataclass(kw_only=True)
class FigureFlags:
    columns: PositiveInt | None = None
    """Columns of the grid. Unset, about as many as rows, and with up to 16 classes, each column shows one class."""
    scale: PositiveInt = 1
    """Enlarge each image this many times, with sharp pixels."""
    interpolate: PositiveInt | None = None
    """Walk in this many frames from each sample of --seed to that of the next seed: a strip, or a .gif or .webp."""
    trajectory: bool = False
    """Show the estimate of each sample at each step: a strip, or a .gif or .webp."""

    @property
    def has_frames(self) -> bool:
        return bool(self.interpolate or self.trajectory)

    def check(self, requests: Sequence[Request], classes: int, suffix: str) -> None:
        """Refuse a figure that cannot be made, before any sampling."""
        if self.interpolate and (self.trajectory or self.interpolate < 2):
            raise UserError("--interpolate takes at least 2 frames, and does not combine with --trajectory.")
        if self.interpolate and requests[0].sampling.sampler == "ddpm":  # diffusers samples its later noise itself
            raise UserError("--interpolate would not reach the next seed's samples by ddpm. Add --sampler ddim.")
        if self.trajectory and isinstance(requests[0].generator, Editor):
            raise UserError("--trajectory does not apply to --init_image. Leave it out.")
        frames = self.interpolate or 1
        if self.trajectory:
            frames = max(request.sampling.steps or 1 for request in requests)
        cells = len(requests) * requests[0].num
        total = frames * cells
        _, height, width = requests[0].space.codec.image_shape
        if total > _MAX_IMAGES:
            raise UserError(
                f"{total:,} images are too many for a grid ({_MAX_IMAGES} at most). Lower --num, or write an .npz "
                "or a folder."
            )
        if total * height * width * self.scale**2 > _MAX_PIXELS:
            raise UserError(f"A figure has at most {_MAX_PIXELS:,} pixels. Lower --scale or --num.")
        columns = min(cells, self._columns(len(requests), requests[0].num, classes))
        sides = (columns * (width * self.scale + 2), math.ceil(cells / columns) * (height * self.scale + 2))
        longest = _LONGEST_SIDE.get(suffix, math.inf)
        if max(sides) + 2 > longest:
            raise UserError(f"A {suffix} has sides of at most {longest:,} pixels. Lower --scale, --columns or --num.")

    def _columns(self, requests: int, num: int, classes: int) -> int:
        """The columns of a grid of that many requests, of `num` samples each. Several requests get a row each."""
        if self.columns or requests > 1:
            return self.columns or num
        if has_class_columns(classes):  # a multiple of the classes keeps each column to one of them
            return classes * max(1, round(num**0.5 / classes))
        return math.ceil(num**0.5)

    def frames(self, requests: Sequence[Request], batch_size: int) -> Tensor:
        """uint8 (requests, samples, frames, C, H, W). A trajectory that is shorter than another stays at its end."""
        make = _trajectory if self.trajectory else self._walk
        rows = []
        with progress("sampling", len(requests), "rows", delay=2) as bar:
            for request in requests:
                rows.append(make(request, batch_size))
                bar.update()
        indices = torch.arange(max(row.shape[1] for row in rows))
        return torch.stack([row[:, indices.clamp_max(row.shape[1] - 1)] for row in rows])

    def _walk(self, request: Request, batch_size: int) -> Tensor:
        """uint8 (samples, frames, C, H, W), from the seed's samples to the next's. With no walk, there is one frame."""
        frames = []
        for share in torch.linspace(0, 1, self.interpolate or 1, dtype=torch.float64).tolist():
            rounds = image_batches(dataclasses.replace(request, towards_next=share), batch_size)
            frames.append(torch.cat([images for images, _ in rounds]))
        return torch.stack(frames, dim=1)

    def enlarged(self, images: Tensor) -> Tensor:
        return images.repeat_interleave(self.scale, dim=-2).repeat_interleave(self.scale, dim=-1)

    def lay_out(self, frames: Tensor, classes: int, prompts: Sequence[str], animated: bool) -> list[Image.Image]:
        """A single grid, or one for each frame of an animation. The samples cycle through that many `classes`."""
        rows, num, count = frames.shape[:3]
        frames = self.enlarged(frames)
        if prompts:
            under_each = [prompt for _ in range(rows) for prompt in prompts for _ in range(count)]
            frames = captioned(frames.flatten(0, 2), under_each).unflatten(0, (rows, num, count))
        if count > 1 and not animated:
            return [grid(frames.flatten(0, 2), self.columns or count)]
        return [grid(frame.flatten(0, 1), self._columns(rows, num, classes)) for frame in frames.unbind(2)]


def prompts_of(request: Request) -> list[str]:
    """Each sample's prompt, if the model reads any."""
    if not request.space.text:
        return []
    chunk = list(enumerate(request.inputs.selection(request.num, spread=True)))
    return [example.context.text for examples in request.inputs.read_ahead([chunk], 0) for example in examples.values()]


def has_class_columns(classes: int) -> bool:
    return 2 <= classes <= 16


def _trajectory(request: Request, batch_size: int) -> Tensor:
    """The estimates of the clean image, as uint8 (samples, steps, C, H, W). The last is the sample itself."""
    rounds = []
    with backend.tracing() as estimates:
        for sampled in samples(request, batch_size):
            part = None
            if sampled:
                sample, batch = sampled
                steps = [to_uint8(request.space, x.float(), batch) for x in (*estimates[:-1], sample)]
                part = {"frames": torch.stack(steps, dim=1)}
            rounds.append(join(part)["frames"])
            estimates.clear()
    frames = torch.cat(rounds)
    if frames.shape[1] == 1:
        raise UserError(
            "--trajectory needs a sampler of several steps that shows its estimates. In a copy of a script, call "
            "common.backend.trace(estimate) in each step."
        )
    return frames
