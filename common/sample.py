"""Make samples from a run, a checkpoint or a diffusers pipeline.

python -m common.sample runs/dit --out grid.png
accelerate launch -m common.sample runs/dit --out samples.npz --num 50000 --guidance 1.5
"""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from torch import Tensor

from common import backend, files, generate, pretrained
from common.config import Precision, parse
from common.errors import UserError, progress
from common.interfaces import Sampling
from common.logs import grid

_GRID_LIMIT = 4096


@dataclass
class SamplingConfig:
    source: tyro.conf.Positional[str]
    """A run, a checkpoint, a diffusers pipeline, or a Hub id."""
    seed: int = 0
    """Sample i of a seed is the same at any batch size or process count."""
    labels: tuple[str, ...] = ()
    """Classes to cycle through, by index or name."""
    steps: int | None = None
    """Sampler steps, or an equilibrium model's iterations. Unset, the model's default."""
    guidance: float | None = None
    """Classifier-free guidance; 1 is none."""
    guidance_interval: tyro.conf.DisallowNone[tuple[float, float] | None] = None
    """LOW HIGH: the noise levels, from 0 (clean) to 1, at which to guide. Unset, the model's default."""
    sampler: str | None = None
    """sde, shifted, multistep or euler for flow models; ddpm, ddim or dpm for the others."""
    batch_size: int = 64
    """Samples at a time on each process."""
    weights: Literal["ema", "raw"] = "ema"
    """Which of the checkpoint's weights to use."""
    data: str | None = None
    """Inputs for a model that needs some, such as an autoencoder. Unset, its training data."""
    script: tuple[str, ...] = ()
    """Files to rebuild the model from, in place of the scripts of the same names."""
    mixed_precision: Precision = "auto"
    """As in training."""
    threads: int | None = None
    """CPU threads per process. Unset, the processes share all cores."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.steps, self.guidance, self.sampler, self.guidance_interval)


@dataclass(kw_only=True)
class Config(SamplingConfig):
    out: str
    """x.png for a grid, x.npz for arrays, or a new folder for one file per sample."""
    num: int | None = None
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
            raw.seek(0)
            header = {
                "descr": "|u1",
                "fortran_order": False,
                "shape": (len(labels), *images.shape[2:], images.shape[1]),
            }
            with zipfile.ZipFile(partial, "w") as archive:
                with archive.open("arr_0.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    shutil.copyfileobj(raw, member)
                if num_classes:
                    with archive.open("labels.npy", "w") as member:
                        np.save(member, np.array(labels))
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
    out, num = Path(cfg.out).expanduser(), cfg.num or (1 if cfg.beatmap else 64)
    backend.on_main(lambda: check_output(out))
    if out.suffix.lower() == ".png" and num > _GRID_LIMIT:
        raise UserError(f"--num {num} is too many for a grid ({_GRID_LIMIT} at most). Write an .npz or a folder.")
    loaded = pretrained.load(cfg.source, weights=cfg.weights, script=cfg.script)
    generator, space = loaded.generator(), loaded.space
    sampling = generate.resolve(generator, space, cfg.sampling)
    labels = generate.choose_labels(space, cfg.labels, num)

    if cfg.beatmap or (len(space.shape) == 2 and out.suffix.lower() != ".png"):
        from common.beatmaps.sampling import sample_maps

        sample_maps(loaded, cfg.beatmap, out, num, cfg.seed, sampling, labels)
        return
    data = generate.source_data(space, cfg.data) if generator.reads_data else None
    total = min(num, data.size or num) if data else num

    def rounds() -> Iterator[tuple[Tensor, Tensor]]:
        options = {"seed": cfg.seed, "sampling": sampling, "labels": labels, "data": data, "batch_size": cfg.batch_size}
        with progress("sampling", total) as bar:
            for made in generate.pictures(generator, space, num, **options):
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
