"""Make samples from a run, a checkpoint or a diffusers pipeline.

python -m common.sample runs/dit --out grid.png
python -m common.sample runs/dit --out guidance.png --guidance 1 2 4 --scale 3
python -m common.sample runs/dit --out walk.gif --interpolate 16
accelerate launch -m common.sample runs/dit --out samples.npz --num 50000 --guidance 1.5
"""

import itertools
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
from common.config import PositiveInt, Precision, from_dict, parse
from common.data.base import choose_size
from common.domains import domain
from common.errors import UserError, is_main_process, notice, progress
from common.generate.editing import Editor
from common.generate.figures import ANIMATIONS, FigureFlags, has_class_columns, prompts_of
from common.generate.journal import Journal, Round, resumable
from common.interfaces import Request, takes_any_size

_FILES = (".png", ".npz", *ANIMATIONS)  # any other --out is a folder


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
            return migration.journal_keys(key, stored, script, how, asked, request.inputs, edit)

        return backend.on_main(find)


@dataclass(kw_only=True)
class Config(FigureFlags, generate.ImageFlags, SourceFlags):
    out: str
    """x.png for a grid, x.gif or x.webp for an animation, x.npz for arrays, or a new folder for one file each."""
    steps: tuple[PositiveInt, ...] = ()  # type: ignore[assignment]
    """Sampler steps, or an equilibrium model's iterations. Unset, the model's default. Several give a row each."""
    guidance: tuple[float, ...] = ()  # type: ignore[assignment]
    """Classifier-free guidance, of which 1 is none. Several values give a row each."""
    beatmap: str = ""
    """For a beatmap model: the .osu file whose objects get new positions."""
    resolution: str = ""
    """For an autoencoder: N or HxW to work at. Unset, the size that it was trained on."""

    @property
    def suffix(self) -> str:
        """Nothing for a folder."""
        return suffix if (suffix := Path(self.out).suffix.lower()) in _FILES else ""

    def rows(self, classes: int) -> list[generate.ImageFlags]:
        """The flags of each combination of --steps and --guidance. A figure of several, or of frames, is one wide."""
        combinations = list(itertools.product(self.steps or [None], self.guidance or [None]))
        flags = from_dict(generate.ImageFlags, vars(self))
        if len(combinations) > 1 or self.has_frames:
            if self.suffix in ("", ".npz"):
                raise UserError(
                    "--interpolate, --trajectory and several --steps or --guidance need a .png, .gif or .webp."
                )
            across = (
                self.columns if self.columns and not self.has_frames else classes if has_class_columns(classes) else 8
            )
            is_one_each = self.prompt_file or self.condition_data or os.path.isdir(self.init_image or "")
            flags.num = self.num or (None if is_one_each else len(self.prompts) or across)
        return [replace(flags, steps=steps, guidance=guidance) for steps, guidance in combinations]

    def check_flags(self) -> None:
        if self.suffix in ANIMATIONS and not self.has_frames:
            raise UserError(f"--out {self.out} is an animation, and needs --interpolate or --trajectory.")
        if self.columns and self.suffix in ("", ".npz"):
            notice("--columns is ignored without a grid.")
        if self.scale > 1 and self.suffix == ".npz":
            notice("--scale is ignored for an .npz.")


def at_resolution(loaded: pretrained.Pretrained, resolution: str) -> pretrained.Pretrained:
    """An autoencoder, set to work on images of another size."""
    if not resolution:
        return loaded
    if not (takes_any_size(loaded.model) and isinstance(loaded.space.codec, Pixels)):
        raise UserError(f"--resolution is for autoencoders of images. {loaded.path} has one size only.")
    channels, height, width = loaded.space.shape
    codec = Pixels((channels, *choose_size(resolution, {(height, width)}, train=False)))
    return replace(loaded, space=replace(loaded.space, codec=codec))


def check_output(cfg: Config, output: files.Output, source: str = "") -> None:
    """`source` is the model's training data."""
    if cfg.suffix:
        output.check([*files.inputs_of(cfg), source if os.path.isfile(source) else ""])
    else:
        files.check_new_folder(cfg.out, "--out", otherwise="end in .png, .gif, .webp or .npz, or ")


def hold_folder(cfg: Config, output: files.Output) -> None:
    """Until the command ends, so that two samplings never mix."""

    def hold() -> None:
        backend.at_exit(files.lock(output.path, "--out"))
        backend.at_exit(lambda: files.remove(output.path / ".lock"))
        check_output(cfg, output)  # another may have filled it since

    if not cfg.suffix:
        backend.on_main(hold)


def write(
    rounds: Iterator[tuple[Tensor, Tensor]], cfg: Config, output: files.Output, classes: int, prompts: list[str]
) -> None:
    """Only a grid is held in memory. No file appears until all are whole."""
    out = output.path
    if cfg.suffix == ".png":
        images = torch.cat([images for images, _ in rounds])
        output.save_image(cfg.lay_out(images[None, :, None], classes, prompts, animated=False)[0])
    elif cfg.suffix == ".npz":
        with output.writing() as partial, tempfile.TemporaryFile(dir=out.parent) as raw:
            labels: list[int] = []
            for images, some_labels in rounds:
                array = (images.permute(0, 2, 3, 1) if images.dtype == torch.uint8 else images).numpy()
                raw.write(array.tobytes())
                labels += some_labels.tolist()
            raw.flush()
            pixels = np.memmap(raw, array.dtype, "r", shape=(len(labels), *array.shape[1:]))
            arrays: dict[str, Any] = {"labels": labels} if classes else {}
            with open(partial, "wb") as file:
                np.savez(file, pixels, **arrays)
            output.mark_zip(partial)
    else:
        try:
            files.remove(staged := out / ".partial")
            staged.mkdir(parents=True)
            for index, image in enumerate(image for images, _ in rounds for image in images):
                generate.to_pil(cfg.enlarged(image)).save(staged / f"{index:06d}.png")
            for path in list(staged.iterdir()):
                path.rename(out / path.name)
            staged.rmdir()
        except OSError as error:
            raise UserError(f"Could not write to --out {out}: {error}.") from None


def write_figure(requests: list[Request], cfg: Config, output: files.Output, classes: int) -> None:
    prompts = prompts_of(requests[0])
    frames = cfg.lay_out(cfg.frames(requests, cfg.batch_size), classes, prompts, animated=cfg.suffix in ANIMATIONS)

    def save() -> None:
        if cfg.suffix == ".png":
            output.save_image(frames[0])
        elif cfg.trajectory:  # in about two seconds, and then it rests
            output.save_animation(frames, [max(20, 2000 // len(frames))] * (len(frames) - 1) + [1500])
        else:  # there and back
            output.save_animation(frames + frames[-2:0:-1], [100] * (2 * len(frames) - 2))
        rows = "; ".join(f"steps {each.sampling.steps}, guidance {each.sampling.guidance or 1:g}" for each in requests)
        print(f"Wrote {output.path}." + f" From the top: {rows}." * (len(requests) > 1))

    backend.on_main(save)


def write_samples(request: Request, keys: list[str], cfg: Config, output: files.Output, classes: int) -> None:
    """If this is killed, the same command goes on from what it had finished."""
    finish = generate.in_units if request.space.kind == "arrays" and cfg.suffix == ".npz" else generate.to_uint8
    out = output.path.absolute()
    place = out.parent / f".unfinished-{out.name[-100:]}"

    def work(begin: int) -> Iterator[Round | None]:
        for made in generate.samples(request, cfg.batch_size, begin):
            yield {"images": finish(request.space, *made), "labels": made[1].labels.cpu()} if made else None

    def rounds() -> Iterator[tuple[Tensor, Tensor]]:
        with progress("sampling", request.num) as bar:
            for made in resumable(work, cfg.batch_size, Journal(place, keys) if keys else None):
                bar.update(len(made["images"]))
                yield made["images"], made["labels"]

    if is_main_process():
        write(rounds(), cfg, output, classes, prompts_of(request) if cfg.suffix == ".png" else [])
        files.remove(place)
        print(f"Wrote {request.num:,} samples to {output.path}.")
    else:
        for _ in rounds():
            pass


def write_beatmaps(loaded: pretrained.Pretrained, cfg: Config, output: files.Output) -> None:
    flags, *others = cfg.rows(0)
    if others or cfg.has_frames or cfg.columns or cfg.scale > 1 or cfg.init_image or cfg.mask or cfg.strength:
        raise UserError("--init_image, --mask and the flags of figures do not apply to a --beatmap. Leave them out.")
    flags.own_inputs(loaded.space)  # which refuses any
    request = flags.request(loaded.generator(), loaded.space, cfg.num or 1)
    hold_folder(cfg, output)
    domain("beatmap").sample_maps(request, cfg.beatmap, output)


@backend.command
def main() -> None:
    cfg = parse(Config)
    cfg.check_flags()
    backend.connect(cfg.mixed_precision, cfg.threads)
    output = files.Output(Path(cfg.out), "sample")
    backend.on_main(lambda: check_output(cfg, output))
    loaded = at_resolution(cfg.load(), cfg.resolution)
    space = loaded.space
    backend.on_main(lambda: check_output(cfg, output, space.source.flags.data if space.source else ""))
    if space.kind == "beatmaps" and (cfg.beatmap or cfg.suffix in ("", ".npz")):
        return write_beatmaps(loaded, cfg, output)
    if cfg.beatmap:
        raise UserError(f"--beatmap needs a model trained on beatmaps, and {loaded.path} makes images.")

    classes = len(cfg.labels) or space.num_classes
    requests = [flags.image_request(loaded.generator(), space) for flags in cfg.rows(classes)]
    if cfg.suffix not in ("", ".npz"):
        cfg.check(requests, classes, cfg.suffix)
    if len(requests) > 1 or cfg.has_frames:
        write_figure(requests, cfg, output, classes)
    else:
        hold_folder(cfg, output)
        write_samples(requests[0], cfg.keys(loaded, requests[0]), cfg, output, classes)


if __name__ == "__main__":
    main()
