"""From a path or a Hub id to a generator, denoiser or autoencoder that is ready to use."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from PIL import Image, ImageOps

from common import backend, files, generate
from common.backend import xla
from common.checkpoint import Checkpoint, Damaged, is_ours, latest, pin
from common.diffusers_models import UNetTeacher
from common.errors import UserError, notice
from common.interfaces import Autoencoder, Denoiser, Generator, Input, Space

Picture = str | Path | Image.Image | None


@dataclass
class Pretrained:
    """A loaded model, frozen and on its device, with the space that it works in."""

    model: Any  # what the script's `load` returned: an nn.Module that follows some of the protocols
    space: Space
    path: Path
    checkpoint: Checkpoint | None = None  # None for a diffusers model

    def images(
        self,
        num: int | None = None,
        *,
        seed: int = 0,
        labels: Sequence[int | str] = (),
        steps: int | None = None,
        guidance: float | None = None,
        sampler: str | None = None,
        data: str | Path | None = None,
        guidance_interval: tuple[float, float] | None = None,
        prompts: Sequence[str] = (),
        condition_data: Picture = None,
        init_image: Picture = None,
        strength: float | None = None,
        mask: Picture = None,
        cut_prompts: bool = False,
        noise: Any = None,
    ) -> list[Image.Image]:
        """The images that `python -m common.sample` gives for the same flags.

        `noise` is a tensor or an array of (num, *space.shape), in the place of the seed's. Without it, `num` is 16.
        """
        if noise is not None:
            noise = torch.as_tensor(noise).float()
            wanted = (num or len(noise), *self.space.shape)
            if noise.shape != wanted or init_image:
                raise UserError(f"noise must be {wanted} and go without init_image. It is {tuple(noise.shape)}.")
        num = num or (16 if noise is None else len(noise))
        flags = generate.ImageFlags(
            num=num, seed=seed, labels=tuple(labels), steps=steps, guidance=guidance, sampler=sampler,  # type: ignore[arg-type]
            guidance_interval=guidance_interval, prompts=(prompts,) if isinstance(prompts, str) else tuple(prompts),
            cut_prompts=cut_prompts, strength=strength,
        )  # fmt: skip
        with tempfile.TemporaryDirectory() as folder:
            given = {"data": data, "condition_data": condition_data, "init_image": init_image, "mask": mask}
            vars(flags).update({name: _as_path(picture, f"{folder}/{name}") for name, picture in given.items()})
            rounds = generate.image_batches(replace(flags.image_request(self.generator(), self.space), noise=noise))
            return [generate.to_pil(image) for images, _ in rounds for image in images]

    def generator(self) -> Generator:
        if not isinstance(self.model, Generator):
            raise UserError(f"{self.path} makes no samples. If it is a classifier, pass it as --features.")
        return self.model

    def fingerprint(self) -> str:
        """Follows the weights, wherever they are moved."""
        return files.digest_contents([self.checkpoint.weights_file] if self.checkpoint else self.model.weight_files)

    def architecture(self, folder: str = "teacher") -> dict[str, Path]:
        """The files from which `load_architecture` rebuilds this model, by path inside a student's checkpoint."""
        if self.checkpoint:
            return Checkpoint(self.checkpoint.path, weights=None).carried(folder)
        return {f"{folder}/{name}": path for name, path in self.model.config_files.items()}


def _as_path(picture: Picture, stem: str) -> str | None:
    if isinstance(picture, Image.Image):
        ImageOps.exif_transpose(picture).save(path := stem + (".tif" if picture.mode in ("CMYK", "F") else ".png"))
        return path
    return str(picture) if picture else None


@backend.scope()
def load(
    source: str | Path,
    *,
    weights: str = "ema",
    script: Sequence[str] = (),
    device: torch.device | str | None = None,
    flag: str = "SOURCE",
) -> Pretrained:
    """Load a run, a checkpoint or a diffusers UNet pipeline. `flag` names the argument in error messages."""
    if weights not in ("ema", "raw"):
        raise UserError(f"weights must be 'ema' or 'raw', not {weights!r}.")
    if xla.installed():
        xla.set_up()
    folder, device = newest(files.fetch(str(source), flag), flag), device or PartialState().device
    if is_ours(folder):
        checkpoint = Checkpoint(folder, weights, tuple(script), device)
        loaded = Pretrained(checkpoint.build(), checkpoint.space, folder, checkpoint)
    else:
        unet = UNetTeacher(folder, flag)
        loaded = Pretrained(unet, unet.space, folder)
    loaded.model.to(device).eval().requires_grad_(False)
    return loaded


@backend.scope()
def load_teacher(source: str, script: Sequence[str] = (), conditions: bool = False) -> Pretrained:
    """Load a diffusion model of images, or say why it cannot teach. With `conditions`, it may need some."""
    teacher = load(locate(source, "--teacher", kept=True), script=script, flag="--teacher")
    model = teacher.model
    if not isinstance(model, Denoiser):
        kind = "a one-step or few-step model" if isinstance(model, Generator) else "no generative model"
        kind = "an autoencoder" if isinstance(model, Autoencoder) else kind
        raise UserError(
            f"--teacher {source} is {kind}: it cannot denoise at a given noise level. Use a diffusion model."
        )
    if not teacher.generator().samplers:
        raise UserError(
            f"--teacher {source} names no sampler to learn from. In its script, give the model a "
            "`samplers` such as ('euler',), whose first entry is deterministic."
        )
    if teacher.space.conditioned and not conditions:
        raise UserError(
            f"--teacher {source} is conditioned on {'captions' if teacher.space.text else 'images'}, and "
            "this script gives it only noise and labels. Today's train_speedup.py can distil it."
        )
    if teacher.generator().reads_data:
        raise UserError(f"--teacher {source} needs real data to sample from, and a student has only noise and labels.")
    settings = "" if teacher.checkpoint else files.digest_contents(teacher.model.config_files.values())
    teacher.space.inputs.append(Input("teacher", teacher.fingerprint(), settings, source, teacher.path))
    return teacher


@backend.scope()
def load_student(source: str, space: Space, script: Sequence[str] = ()) -> Pretrained:
    """Load a generator of a fixed number of steps that works in `space`, or say why it cannot be trained on."""
    student = load(locate(source, "--student", kept=True), script=script, flag="--student")
    model, theirs = student.model, student.space
    if not isinstance(model, Generator) or isinstance(model, Denoiser) or model.reads_data or hasattr(model, "nfe"):
        raise UserError(f"--student {source} is no run of train_get.py. For one of this script, use --init_from.")
    if (theirs.codec.describe(), theirs.classes, False) != (space.codec.describe(), space.classes, space.conditioned):
        raise UserError(
            f"--student {source} differs from the teacher in its samples' shape or encoding, its classes or its "
            "conditions. Give --teacher the model that made its pairs."
        )
    space.inputs.append(Input("student", student.fingerprint(), name=source, folder=student.path))
    return student


def load_architecture(student: Checkpoint, name: str = "teacher") -> Any:
    """A new model without its weights, from the files that `Pretrained.architecture` put in a student's checkpoint."""
    if not is_ours(folder := student.path / name):
        return UNetTeacher(folder, "The teacher", with_weights=False)
    teacher = Checkpoint(folder, None, student.scripts, student.device)
    teacher.space = student.space  # the student carries the autoencoder for both
    return teacher.build()


def open_checkpoint(source: str, flag: str) -> Checkpoint:
    folder = locate(source, flag)
    if not is_ours(folder):
        raise UserError(
            f"{flag} {source} is not one of our runs or checkpoints. Convert a DiT with python -m common.convert. "
            "A diffusers UNet cannot be fine-tuned here, but train_speedup.py and train_get.py take it as --teacher."
        )
    return Checkpoint(folder)


def locate(source: str, flag: str, kept: bool = False) -> Path:
    """The folder of the model that a path or a Hub id stands for. Every process must call it, and all get the same.

    If a training run has `kept` a copy of one of ours, it goes on with that, even when the source has moved on.
    """
    if kept and (run := backend.job.run.past):
        copy = run / copy_name(flag.strip("-"), source)
        if backend.on_main(lambda: _stands_for(copy, source, flag)):
            return copy
    path = files.fetch(source, flag)  # each machine downloads its own
    return path / backend.on_main(lambda: newest(path, flag).relative_to(path))


def copy_name(flag: str, source: str) -> str:
    """Within a run's folder."""
    return f"inputs/{flag}_{files.digest(source)[:8]}"


def newest(folder: Path, flag: str) -> Path:
    """A run's latest checkpoint, and any other folder itself. It is not pruned until this command ends."""
    if not ((folder / "checkpoints").is_dir() or (folder / "log.jsonl").is_file()):
        pin(folder)
        return folder
    if not (found := latest(folder)):
        raise UserError(f"{flag} {folder} is a run that has not saved a checkpoint yet.")
    return found


def _stands_for(copy: Path, source: str, flag: str) -> bool:
    """Whether the run has done work with this copy, and `source` has not become another run since."""
    if not copy.is_dir() or not any((copy.parents[1] / name).is_dir() for name in ("checkpoints", "pairs")):
        return False
    try:
        own = Checkpoint(copy)
        own.verify()
    except Damaged as error:
        notice(f"warning: {error}")
        return False
    try:
        now = Checkpoint(newest(files.fetch(source, flag), flag)) if Path(source).expanduser().exists() else None
    except UserError:
        now = None
    if now and (not own.config["state"].get("id") or now.config["state"].get("id") != own.config["state"]["id"]):
        return False
    if not now or now.step != own.step:
        notice(f"{flag} {source}: going on with its step {own.step:,}, as this run began. The copy is {copy}.")
    return True
