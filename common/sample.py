"""Make samples from a run, a checkpoint or a diffusers pipeline.

python -m common.sample runs/dit --out grid.png
accelerate launch -m common.sample runs/dit --out samples.npz --num 50000 --guidance 1.5
"""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torch import Tensor

from common import backend, files, generate, pretrained
from common.config import NonNegativeInt, PositiveInt, Precision, parse
from common.domains import domain_of
from common.errors import UserError, progress
from common.interfaces import Request, Sampling
from common.logs import grid

_GRID_LIMIT = 4096


@dataclass
class SamplingConfig:
    source: tyro.conf.Positional[str]
    """A run, a checkpoint, a diffusers pipeline, or a Hub id."""
    seed: NonNegativeInt = 0
    """Sample i of a seed is the same at any batch size or process count."""
    labels: tuple[str, ...] = ()
    """Classes to cycle through, by index or name."""
    steps: PositiveInt | None = None
    """Sampler steps, or an equilibrium model's iterations. Unset, the model's default."""
    guidance: float | None = None
    """Classifier-free guidance; 1 is none."""
    guidance_interval: tyro.conf.DisallowNone[tuple[float, float] | None] = None
    """LOW HIGH: the noise levels, from 0 (clean) to 1, at which to guide. Unset, the model's default."""
    sampler: str | None = None
    """shifted, sde, multistep or euler for flow models; ddpm, ddim or dpm for the others."""
    batch_size: PositiveInt = 64
    """Samples at a time on each process."""
    weights: Literal["ema", "raw"] = "ema"
    """Which of the checkpoint's weights to use."""
    data: str | None = None
    """Inputs for a model that needs some, such as an autoencoder. Unset, its training data."""
    script: tuple[str, ...] = ()
    """Files to rebuild the model from, in place of the scripts of the same names."""
    mixed_precision: Precision = "auto"
    """As in training."""
    threads: PositiveInt | None = None
    """CPU threads per process. Unset, the processes share all cores."""

    def load(self) -> pretrained.Pretrained:
        folder = pretrained.locate_together(self.source, "SOURCE")
        return pretrained.load(folder, weights=self.weights, script=self.script)

    def request(self, loaded: pretrained.Pretrained, num: int) -> Request:
        """What these flags ask of a model, which must make sense for it."""
        generator, space = loaded.generator(), loaded.space
        asked = Sampling(self.steps, self.guidance, self.sampler, self.guidance_interval)
        labels = generate.choose_labels(space, self.labels, num)
        return Request(generator, space, generate.resolve(generator, space, asked), self.seed, labels)


@dataclass(kw_only=True)
class Config(SamplingConfig):
    out: str
    """x.png for a grid, x.npz for arrays, or a new folder for one file per sample."""
    num: PositiveInt | None = None
    """How many samples. Unset, 64, or 1 with --beatmap."""
    beatmap: str = ""
    """For a beatmap model: the .osu file whose objects get new positions."""


def check_output(out: Path) -> None:
    if out.suffix.lower() in (".png", ".npz"):
        if out.is_dir():
            raise UserError(f"--out {out} is a folder. Choose another name.")
    elif out.is_file() or out.suffix.lower() in (".jpg", ".jpeg", ".npy", ".osu", ".pt", ".webp"):
        raise UserError(f"--out {out} must end in .png or .npz, or name a folder.")
    elif out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir()):
        raise UserError(
            f"--out {out} already holds files, which new samples would mix with. Empty it, or choose another."
        )


def write(rounds: Iterator[tuple[Tensor, Tensor]], out: Path, num_classes: int) -> None:
    """Only a grid is held in memory. A file appears once it is whole."""
    if out.suffix.lower() == ".png":
        images = torch.cat([images for images, _ in rounds])
        columns = num_classes if 4 <= num_classes <= 16 and len(images) <= 256 else math.ceil(math.sqrt(len(images)))
        with files.atomic(out) as partial:
            grid(images, columns).save(partial, "PNG")
    elif out.suffix.lower() == ".npz":
        with files.atomic(out) as partial, tempfile.TemporaryFile(dir=out.parent) as raw:
            labels: list[int] = []
            for images, some_labels in rounds:
                raw.write(images.permute(0, 2, 3, 1).numpy().tobytes())
                labels += some_labels.tolist()
            raw.flush()
            pixels = np.memmap(raw, np.uint8, "r", shape=(len(labels), *images.shape[2:], images.shape[1]))
            arrays: dict[str, Any] = {"labels": labels} if num_classes else {}
            with open(partial, "wb") as file:
                np.savez(file, pixels, **arrays)
    else:
        try:
            out.mkdir(parents=True, exist_ok=True)
            for index, image in enumerate(image for images, _ in rounds for image in images):
                generate.to_pil(image).save(out / f"{index:06d}.png")
        except OSError as error:
            raise UserError(f"Could not write to --out {out}: {error}.") from None


@backend.command
def main() -> None:
    cfg = parse(Config)
    accelerator = backend.connect(cfg.mixed_precision, cfg.threads)
    out, num = Path(cfg.out), cfg.num or (1 if cfg.beatmap else 64)
    backend.on_main(lambda: check_output(out))
    if out.suffix.lower() == ".png" and num > _GRID_LIMIT:
        raise UserError(f"--num {num} is too many for a grid ({_GRID_LIMIT} at most). Write an .npz or a folder.")
    loaded = cfg.load()
    request, space, domain = cfg.request(loaded, num), loaded.space, domain_of(loaded.space)
    if domain and domain.write and (cfg.beatmap or out.suffix.lower() != ".png"):
        domain.write(request, cfg.beatmap, out, num)
        return
    if cfg.beatmap:
        raise UserError(f"--beatmap needs a model trained on beatmaps, and {loaded.path} makes pictures.")
    data = generate.source_data(space, cfg.data) if request.generator.reads_data else None
    total = min(num, data.size or num) if data else num

    def rounds() -> Iterator[tuple[Tensor, Tensor]]:
        with progress("sampling", total) as bar:
            for made in generate.pictures(request, num, data, cfg.batch_size):
                bar.update(len(made[0]))
                yield made

    if accelerator.is_main_process:
        write(rounds(), out, space.num_classes)
        print(f"Wrote {total:,} samples to {out}.")
    else:
        for _ in rounds():
            pass


if __name__ == "__main__":
    main()
