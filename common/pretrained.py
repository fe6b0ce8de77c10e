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
from common.interfaces import Autoencoder, Denoiser, FewStepGenerator, Generator, Input, Space

GivenImage = str | Path | Image.Image | None


@dataclass
class Pretrained:
    """Holds a loaded model, frozen and on its device, with the space that it works in."""

    model: Any
    """Is what the script's `load` returned: an nn.Module that follows some of the protocols."""
    space: Space
    """Describes the model's samples."""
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
        condition_data: GivenImage = None,
        init_image: GivenImage = None,
        strength: float | None = None,
        mask: GivenImage = None,
        cut_prompts: bool = False,
        noise: Any = None,
    ) -> list[Image.Image]:
        """Returns the PIL images that `python -m common.sample` gives for the same flags.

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
            vars(flags).update({name: _as_path(image, f"{folder}/{name}") for name, image in given.items()})
            request = replace(flags.image_request(self.generator(), self.space), noise=noise)
            return [generate.to_pil(image) for images, _ in generate.image_batches(request) for image in images]

    def generator(self) -> Generator:
        """Returns the model, or refuses one that makes no samples."""
        if not isinstance(self.model, Generator):
            raise UserError(f"{self.path} makes no samples. If it is a classifier, pass it as --features.")
        return self.model

    def fingerprint(self) -> str:
        """Returns a digest of the weights, which does not depend on where they lie."""
        return files.digest_contents([self.checkpoint.weights_file] if self.checkpoint else self.model.weight_files)

    def architecture(self, folder: str = "teacher") -> dict[str, Path]:
        """Returns the files from which `load_architecture` rebuilds this model, by path in a student's checkpoint."""
        if self.checkpoint:
            return Checkpoint(self.checkpoint.path, weights=None).carried(folder)
        return {f"{folder}/{name}": path for name, path in self.model.config_files.items()}


def _as_path(image: GivenImage, stem: str) -> str | None:
    """Returns an image's path. A PIL image is first saved under `stem`."""
    if not isinstance(image, Image.Image):
        return str(image) if image else None
    path = stem + (".tif" if image.mode in ("CMYK", "F") else ".png")
    ImageOps.exif_transpose(image).save(path)
    return path


@backend.scope()
def load(
    source: str | Path,
    *,
    weights: str = "ema",
    script: Sequence[str] = (),
    device: torch.device | str | None = None,
    flag: str = "SOURCE",
) -> Pretrained:
    """Loads a run, a checkpoint or a diffusers UNet pipeline, from a path or a Hub id.

    `weights` is "ema" or "raw". `script` lists scripts of your own that may rebuild the model. `flag` names the
    argument in error messages.
    """
    if weights not in ("ema", "raw"):
        raise UserError(f"weights must be 'ema' or 'raw', not {weights!r}.")
    if xla.installed():
        xla.set_up()
    folder = newest(files.fetch(str(source), flag), flag)
    device = device or PartialState().device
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
    """Loads a diffusion model to distil, or says why it cannot teach. Only with `conditions` may it be conditioned."""
    teacher = load(locate(source, "--teacher", kept=True), script=script, flag="--teacher")
    model = teacher.model
    if not isinstance(model, Denoiser):
        if isinstance(model, Autoencoder):
            kind = "an autoencoder"
        elif isinstance(model, Generator):
            kind = "a one-step or few-step model"
        else:
            kind = "no generative model"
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
            "this script gives it only noise and labels. The project's train_speedup.py can distil it."
        )
    if teacher.generator().reads_data:
        raise UserError(f"--teacher {source} needs real data to sample from, and a student has only noise and labels.")
    settings = "" if teacher.checkpoint else files.digest_contents(teacher.model.config_files.values())
    teacher.space.inputs.append(Input("teacher", teacher.fingerprint(), settings, source, teacher.path))
    return teacher


@backend.scope()
def load_student(source: str, space: Space, script: Sequence[str] = ()) -> Pretrained:
    """Loads a one-step generator that works in `space`, such as train_get.py's, or says why it cannot be trained on."""
    student = load(locate(source, "--student", kept=True), script=script, flag="--student")
    model = student.model
    if not isinstance(model, Generator) or isinstance(model, Denoiser | FewStepGenerator) or model.reads_data:
        raise UserError(f"--student {source} is no run of train_get.py. For one of this script, use --init_from.")
    same_codec = student.space.codec.describe() == space.codec.describe()
    if not same_codec or student.space.classes != space.classes or space.conditioned:
        raise UserError(
            f"--student {source} differs from the teacher in its samples' shape or encoding, its classes or its "
            "conditions. Give --teacher the model that made its pairs."
        )
    space.inputs.append(Input("student", student.fingerprint(), name=source, folder=student.path))
    return student


def load_architecture(student: Checkpoint, name: str = "teacher") -> Any:
    """Builds a teacher without its weights, from the files that `Pretrained.architecture` put in a checkpoint."""
    folder = student.path / name
    if not is_ours(folder):
        return UNetTeacher(folder, "The teacher", with_weights=False)
    teacher = Checkpoint(folder, None, student.scripts, student.device)
    teacher.space = student.space  # the student carries the autoencoder for both
    return teacher.build()


def open_checkpoint(source: str, flag: str) -> Checkpoint:
    """Opens one of our runs or checkpoints without building its model, and refuses any other source."""
    folder = locate(source, flag)
    if not is_ours(folder):
        raise UserError(
            f"{flag} {source} is not one of our runs or checkpoints. Convert a DiT with python -m common.convert. "
            "A diffusers UNet cannot be fine-tuned here, but train_speedup.py and train_get.py take it as --teacher."
        )
    return Checkpoint(folder)


# ------------------------------------------------------------------------------------- which folder a source stands for


def locate(source: str, flag: str, kept: bool = False) -> Path:
    """Returns the model's folder that a path or a Hub id stands for, the same on all processes. All must call it.

    The run that it names may still be saving and pruning. So if a training run has `kept` a copy of one of ours, it
    goes on with that copy, even when the source has trained further.
    """
    if kept and backend.job.run.past:
        copy = backend.job.run.past / copy_name(flag.strip("-"), source)
        if backend.on_main(lambda: _stands_for(copy, source, flag)):
            return copy
    path = files.fetch(source, flag)  # each machine downloads its own
    return path / backend.on_main(lambda: newest(path, flag).relative_to(path))


def copy_name(flag: str, source: str) -> str:
    """Returns the path, within a run's folder, of its copy of `source`."""
    return f"inputs/{flag}_{files.digest(source)[:8]}"


def newest(folder: Path, flag: str) -> Path:
    """Returns a run's latest checkpoint, or any other folder itself. It is not pruned until this command ends."""
    if not ((folder / "checkpoints").is_dir() or (folder / "log.jsonl").is_file()):
        pin(folder)
        return folder
    checkpoint = latest(folder)
    if not checkpoint:
        raise UserError(f"{flag} {folder} is a run that has not saved a checkpoint yet.")
    return checkpoint


def _stands_for(copy: Path, source: str, flag: str) -> bool:
    """Whether the run has done work with this copy, and `source` has not become another run since."""
    if not copy.is_dir() or not any((copy.parents[1] / name).is_dir() for name in ("checkpoints", "pairs")):
        return False
    try:
        kept = Checkpoint(copy)
        kept.verify()
    except Damaged as error:
        notice(f"warning: {error}")
        return False
    try:
        now = Checkpoint(newest(files.fetch(source, flag), flag)) if Path(source).expanduser().exists() else None
    except UserError:
        now = None
    if now:
        run_id = kept.config["state"].get("id")
        if not run_id or now.config["state"].get("id") != run_id:
            return False
    if not now or now.step != kept.step:
        notice(f"{flag} {source}: going on with its step {kept.step:,}, as this run began. The copy is {copy}.")
    return True
