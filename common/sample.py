"""Make samples from a run, a checkpoint or a diffusers pipeline.

python -m common.sample runs/dit --out grid.png
accelerate launch -m common.sample runs/dit --out samples.npz --num 50000 --guidance 1.5
"""

import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torch import Tensor

from common import backend, files, generate, migration, pretrained
from common.codecs import Pixels
from common.config import PositiveInt, Precision, parse
from common.data.base import choose_size
from common.domains import domain
from common.errors import UserError, progress
from common.generate.editing import Editor, edit
from common.generate.journal import Journal, Round, resumable
from common.interfaces import Request
from common.logs import grid

_GRID_LIMIT = 4096


@dataclass(kw_only=True)
class SourceFlags:
    """Of the commands that sample from a stored model."""

    source: tyro.conf.Positional[str]
    """A run, a checkpoint, a diffusers pipeline, or a Hub id."""
    weights: Literal["ema", "raw"] = "ema"
    """Which of the checkpoint's weights to use."""
    script: tuple[str, ...] = ()
    """Files to rebuild the model from, in place of the scripts of the same names."""
    batch_size: PositiveInt = 64
    """Samples at a time on each process."""
    mixed_precision: Precision = "auto"
    """As in training."""
    threads: PositiveInt | None = None
    """CPU threads per process. Unset, the processes share all cores."""

    def load(self) -> pretrained.Pretrained:
        return pretrained.load(pretrained.locate(self.source, "SOURCE"), weights=self.weights, script=self.script)

    def keys(self, loaded: pretrained.Pretrained, request: Request) -> list[str]:
        """A journal's. They follow all that decides the samples, which the batch size and the process count do not."""
        stored = sorted(path for pattern in ("*.safetensors", "*.json") for path in loaded.path.rglob(pattern))
        script = files.digest_contents([loaded.checkpoint.script_file] if loaded.checkpoint else [])
        how = self.weights, backend.job.precision, loaded.space.shape
        asked = request.sampling, request.seed, request.labels is not None and request.labels.tolist(), request.num
        given, edit = [request.inputs] if request.inputs else [], None
        if isinstance(editor := request.generator, Editor):
            edit = editor.originals, editor.strength, editor.mask is not None and files.checksum({"mask": editor.mask})
            given.append(editor.originals)

        def find() -> list[str]:
            if None in (known := [data.cache_key() for data in given]):
                return []
            key = files.digest(files.fingerprint("model", stored), script, how, asked, known, edit and edit[1:])
            return [key, *migration.journal_keys(stored, script, how, asked, request.inputs, edit)]

        return backend.on_main(find)


@dataclass(kw_only=True)
class Config(generate.PictureFlags, SourceFlags):
    out: str
    """x.png for a grid, x.npz for arrays, or a new folder for one file per sample."""
    beatmap: str = ""
    """For a beatmap model: the .osu file whose objects get new positions."""
    resolution: str = ""
    """For an autoencoder: N or HxW to work at. Unset, the size that it was trained on."""


def at_resolution(loaded: pretrained.Pretrained, resolution: str) -> pretrained.Pretrained:
    """An autoencoder, set to work on pictures of another size."""
    if not resolution:
        return loaded
    if not (getattr(loaded.model, "any_size", False) and isinstance(loaded.space.codec, Pixels)):
        raise UserError(f"--resolution is for autoencoders of pictures. {loaded.path} has one size only.")
    channels, height, width = loaded.space.shape
    codec = Pixels((channels, *choose_size(resolution, {(height, width)}, train=False)))
    return replace(loaded, space=replace(loaded.space, codec=codec))


def check_output(cfg: Config, output: files.Output, source: str = "") -> None:
    """`source` is the model's training data."""
    if output.path.suffix.lower() in (".png", ".npz"):
        output.check([*files.values_of(cfg, but="out"), source if os.path.isfile(source) else ""])
    else:
        files.check_new_folder(cfg.out, "--out", otherwise="end in .png or .npz, or ")


def hold_folder(cfg: Config, output: files.Output) -> None:
    """Until the command ends, so that two samplings never mix."""
    backend.at_exit(files.lock(output.path, "--out"))
    backend.at_exit(lambda: files.remove(output.path / ".lock"))
    check_output(cfg, output)  # another may have filled it since


def write(rounds: Iterator[tuple[Tensor, Tensor]], output: files.Output, num_classes: int) -> None:
    """Only a grid is held in memory. No file appears until all are whole."""
    out = output.path
    if out.suffix.lower() == ".png":
        images = torch.cat([images for images, _ in rounds])
        columns = num_classes if 4 <= num_classes <= 16 and len(images) <= 256 else math.ceil(math.sqrt(len(images)))
        output.save_picture(grid(images, columns))
    elif out.suffix.lower() == ".npz":
        with output.writing() as partial, tempfile.TemporaryFile(dir=out.parent) as raw:
            labels: list[int] = []
            for images, some_labels in rounds:
                array = (images.permute(0, 2, 3, 1) if images.dtype == torch.uint8 else images).numpy()
                raw.write(array.tobytes())
                labels += some_labels.tolist()
            raw.flush()
            pixels = np.memmap(raw, array.dtype, "r", shape=(len(labels), *array.shape[1:]))
            arrays: dict[str, Any] = {"labels": labels} if num_classes else {}
            with open(partial, "wb") as file:
                np.savez(file, pixels, **arrays)
            output.mark_zip(partial)
    else:
        try:
            files.remove(staged := out / ".partial")
            staged.mkdir(parents=True)
            for index, image in enumerate(image for images, _ in rounds for image in images):
                generate.to_pil(image).save(staged / f"{index:06d}.png")
            for path in list(staged.iterdir()):
                path.rename(out / path.name)
            staged.rmdir()
        except OSError as error:
            raise UserError(f"Could not write to --out {out}: {error}.") from None


@backend.command
def main() -> None:
    cfg = parse(Config)
    accelerator = backend.connect(cfg.mixed_precision, cfg.threads)
    output = files.Output(out := Path(cfg.out), "sample")
    backend.on_main(lambda: check_output(cfg, output))
    loaded = at_resolution(cfg.load(), cfg.resolution)
    space = loaded.space
    backend.on_main(lambda: check_output(cfg, output, (space.source or {}).get("data", "")))
    write_own = space.kind == "beatmaps" and (cfg.beatmap or out.suffix.lower() != ".png")
    if cfg.beatmap and not write_own:
        raise UserError(f"--beatmap needs a model trained on beatmaps, and {loaded.path} makes pictures.")
    if write_own:
        cfg.own_inputs(space)  # which refuses any
        request = cfg.request(loaded.generator(), space, cfg.num or 1)
        request = edit(request, cfg.init_image, cfg.strength, cfg.mask)  # likewise
    else:
        request = cfg.pictures(loaded.generator(), space)
    total = request.num
    if out.suffix.lower() not in (".png", ".npz"):
        backend.on_main(lambda: hold_folder(cfg, output))
    if write_own:
        domain("beatmap").write(request, cfg.beatmap, output)
        return
    if out.suffix.lower() == ".png" and total > _GRID_LIMIT:
        raise UserError(f"--num {total} is too many for a grid ({_GRID_LIMIT} at most). Write an .npz or a folder.")
    finish = generate.in_units if space.kind == "arrays" and out.suffix.lower() == ".npz" else generate.draw
    place = out.absolute().parent / f".unfinished-{out.absolute().name[-100:]}"
    journal = Journal(place, keys) if (keys := cfg.keys(loaded, request)) else None

    def work(begin: int) -> Iterator[Round | None]:
        for made in generate.samples(request, cfg.batch_size, begin):
            yield {"images": finish(request.space, *made), "labels": made[1].labels.cpu()} if made else None

    def rounds() -> Iterator[tuple[Tensor, Tensor]]:
        with progress("sampling", total) as bar:
            for made in resumable(work, cfg.batch_size, journal):
                bar.update(len(made["images"]))
                yield made["images"], made["labels"]

    if accelerator.is_main_process:
        write(rounds(), output, space.num_classes)
        files.remove(place)
        print(f"Wrote {total:,} samples to {out}.")
    else:
        for _ in rounds():
            pass


if __name__ == "__main__":
    main()
