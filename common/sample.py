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
Rounds = Iterator[tuple[Tensor, Tensor]]  # of samples and their labels


@dataclass(kw_only=True)
class SourceFlags:
    """The flags of every command that samples from a stored model."""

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

    def journal_keys(self, loaded: pretrained.Pretrained, request: Request) -> list[str]:
        """Digests of all that decides the samples, which the batch size and the process count do not.

        There are none if an input could change unnoticed, and then no journal is kept.
        """
        model_files = sorted(path for pattern in ("*.safetensors", "*.json") for path in loaded.path.rglob(pattern))
        script = files.digest_contents([loaded.checkpoint.script_file] if loaded.checkpoint else [])
        setup = (self.weights, backend.job.precision, loaded.space.shape)
        labels = False if request.labels is None else request.labels.tolist()
        asked = (request.sampling, request.seed, labels, request.num)
        inputs = [request.inputs] if request.inputs else []
        edit = None
        if isinstance(editor := request.generator, Editor):
            inputs.append(editor.originals)
            edit = (editor.strength, False if editor.mask is None else files.checksum({"mask": editor.mask}))

        def find() -> list[str]:
            data_keys = [data.cache_key() for data in inputs]
            if None in data_keys:
                return []
            key = files.digest(files.fingerprint("model", model_files), script, setup, asked, data_keys, edit)
            return migration.journal_keys(key, model_files, script, setup, asked, request, edit)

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
        """The suffix of --out, which is empty for a folder."""
        suffix = Path(self.out).suffix.lower()
        return suffix if suffix in _FILES else ""

    @property
    def is_figure(self) -> bool:
        return self.suffix in (".png", *ANIMATIONS)

    def rows(self, classes: int) -> list[generate.ImageFlags]:
        """The flags of each combination of --steps and --guidance. With several, or with frames, each is one row."""
        combinations = list(itertools.product(self.steps or [None], self.guidance or [None]))
        flags = from_dict(generate.ImageFlags, vars(self))
        if len(combinations) > 1 or self.has_frames:
            if not self.is_figure:
                raise UserError(
                    "--interpolate, --trajectory and several --steps or --guidance need a .png, .gif or .webp."
                )
            flags.num = self.num or self._row_length(classes)
        return [replace(flags, steps=steps, guidance=guidance) for steps, guidance in combinations]

    def _row_length(self, classes: int) -> int | None:
        """The samples in a row, if --num is unset. None stands for one for each input in a file or a folder."""
        if self.prompt_file or self.condition_data or os.path.isdir(self.init_image or ""):
            return None
        if self.prompts:
            return len(self.prompts)
        if self.columns and not self.has_frames:
            return self.columns
        return classes if has_class_columns(classes) else 8

    def check_flags(self) -> None:
        if self.suffix in ANIMATIONS and not self.has_frames:
            raise UserError(f"--out {self.out} is an animation, and needs --interpolate or --trajectory.")
        if self.columns and not self.is_figure:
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


def check_output(cfg: Config, output: files.Output, training_data: str = "") -> None:
    """Refuse an --out that would replace an input or another program's file, or mix with other samples."""
    if cfg.suffix:
        output.check([*files.inputs_of(cfg), training_data if os.path.isfile(training_data) else ""])
    else:
        files.check_new_folder(cfg.out, "--out", otherwise="end in .png, .gif, .webp or .npz, or ")


def hold_folder(cfg: Config, output: files.Output) -> None:
    """Lock an output folder until the command ends, so that the samples of two commands never mix."""

    def hold() -> None:
        backend.at_exit(files.lock(output.path, "--out"))
        backend.at_exit(lambda: files.remove(output.path / ".lock"))
        check_output(cfg, output)  # another may have filled it since

    if not cfg.suffix:
        backend.on_main(hold)


def write_npz(rounds: Rounds, output: files.Output, with_labels: bool) -> None:
    """The samples pass through a temporary file, so that they need not fit in memory."""
    with output.writing() as partial, tempfile.TemporaryFile(dir=output.path.parent) as raw:
        all_labels: list[int] = []
        for images, labels in rounds:
            array = (images.permute(0, 2, 3, 1) if images.dtype == torch.uint8 else images).numpy()
            raw.write(array.tobytes())
            all_labels += labels.tolist()
        raw.flush()
        pixels = np.memmap(raw, array.dtype, "r", shape=(len(all_labels), *array.shape[1:]))
        arrays: dict[str, Any] = {"labels": all_labels} if with_labels else {}
        with open(partial, "wb") as file:
            np.savez(file, pixels, **arrays)
        output.mark_zip(partial)


def write_folder(rounds: Rounds, cfg: Config, folder: Path) -> None:
    """Write a PNG for each sample. None of them appears until all are whole."""
    staged = folder / ".partial"
    try:
        files.remove(staged)
        staged.mkdir(parents=True)
        for index, image in enumerate(image for images, _ in rounds for image in images):
            generate.to_pil(cfg.enlarged(image)).save(staged / f"{index:06d}.png")
        for path in list(staged.iterdir()):
            path.rename(folder / path.name)
        staged.rmdir()
    except OSError as error:
        raise UserError(f"Could not write to --out {folder}: {error}.") from None


def write_figure(requests: list[Request], cfg: Config, output: files.Output, classes: int) -> None:
    """Write a figure of several settings, a walk or a trajectory."""
    prompts = prompts_of(requests[0])
    frames = cfg.lay_out(cfg.frames(requests, cfg.batch_size), classes, prompts, animated=cfg.suffix in ANIMATIONS)

    def save() -> None:
        if cfg.suffix == ".png":
            output.save_image(frames[0])
        elif cfg.trajectory:  # it plays in about two seconds, and then rests on the sample
            output.save_animation(frames, [max(20, 2000 // len(frames))] * (len(frames) - 1) + [1500])
        else:  # a walk goes there and back
            output.save_animation(frames + frames[-2:0:-1], [100] * (2 * len(frames) - 2))
        message = f"Wrote {output.path}."
        if len(requests) > 1:
            rows = (f"steps {row.sampling.steps}, guidance {row.sampling.guidance or 1:g}" for row in requests)
            message += f" From the top: {'; '.join(rows)}."
        print(message)

    backend.on_main(save)


def write_samples(request: Request, keys: list[str], cfg: Config, output: files.Output, classes: int) -> None:
    """Write a grid, an .npz or a folder. If this is killed, the same command goes on from what it had finished."""
    convert = generate.in_units if request.space.kind == "arrays" and cfg.suffix == ".npz" else generate.to_uint8
    out = output.path.absolute()
    unfinished = out.parent / f".unfinished-{out.name[-100:]}"

    def work(begin: int) -> Iterator[Round | None]:
        for sampled in generate.samples(request, cfg.batch_size, begin):
            if sampled is None:
                yield None
            else:
                x, batch = sampled
                yield {"images": convert(request.space, x, batch), "labels": batch.labels.cpu()}

    def rounds() -> Rounds:
        with progress("sampling", request.num) as bar:
            for rows in resumable(work, cfg.batch_size, Journal(unfinished, keys) if keys else None):
                bar.update(len(rows["images"]))
                yield rows["images"], rows["labels"]

    if not is_main_process():
        for _ in rounds():  # it makes its share, and the main process writes them all
            pass
        return
    if cfg.suffix == ".png":
        prompts = prompts_of(request)
        images = torch.cat([images for images, _ in rounds()])
        output.save_image(cfg.lay_out(images[None, :, None], classes, prompts, animated=False)[0])
    elif cfg.suffix == ".npz":
        write_npz(rounds(), output, with_labels=classes > 0)
    else:
        write_folder(rounds(), cfg, output.path)
    files.remove(unfinished)
    print(f"Wrote {request.num:,} samples to {output.path}.")


def write_beatmaps(loaded: pretrained.Pretrained, cfg: Config, output: files.Output) -> None:
    flags, *others = cfg.rows(0)
    if others or cfg.has_frames or cfg.columns or cfg.scale > 1 or cfg.init_image or cfg.mask or cfg.strength:
        raise UserError("--init_image, --mask and the flags of figures do not apply to a --beatmap. Leave them out.")
    flags.own_inputs(loaded.space)  # which refuses prompts and conditioning images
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
    if space.kind == "beatmaps" and (cfg.beatmap or not cfg.is_figure):
        return write_beatmaps(loaded, cfg, output)
    if cfg.beatmap:
        raise UserError(f"--beatmap needs a model trained on beatmaps, and {loaded.path} makes images.")

    classes = len(cfg.labels) or space.num_classes
    requests = [flags.image_request(loaded.generator(), space) for flags in cfg.rows(classes)]
    if cfg.is_figure:
        cfg.check(requests, classes, cfg.suffix)
    if len(requests) > 1 or cfg.has_frames:
        write_figure(requests, cfg, output, classes)
    else:
        hold_folder(cfg, output)
        write_samples(requests[0], cfg.journal_keys(loaded, requests[0]), cfg, output, classes)


if __name__ == "__main__":
    main()
