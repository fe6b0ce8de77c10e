"""Pairs of noise and a teacher's sample: making them, and reading ours or GET's published layout."""

import dataclasses
import functools
import math
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from common import backend, files, generate, migration
from common.checkpoint import check_space, describe_space, restore_space
from common.codecs import Pixels
from common.config import publishable
from common.data.base import Data, Example
from common.data.store import Store, rows_per_shard
from common.errors import UserError, brief, notice
from common.interfaces import Input, Sampling, Space
from common.pretrained import Pretrained
from common.rng import Rng, random_subset

FORMAT_VERSION = 1
_DEFAULT_COUNT = 20_000
_ALL_LEVELS = (0.0, 1.0)  # where guidance applies, unless a folder says otherwise
_MANIFEST_TYPES: dict[str, Any] = {
    "teacher": str, "sampling": dict, "seed": int, "count": int, "space": dict, "rows_per_shard": int,
    "noise_check": list[float],
}  # fmt: skip


# --------------------------------------------------------------------------------------------------------- making pairs


def make_pairs(
    teacher: Pretrained, folder: Path, count: int | None, asked: Sampling, seed: int, usual: Sampling | None = None
) -> None:
    """Fills `folder` up to `count` pairs of noise and the teacher's sample from it.

    A pair's noise is not stored: it follows from the seed and the pair's number. A setting that was not `asked` for is
    as the folder began, or else `usual`, or else the teacher's own.
    """
    generator = teacher.generator()
    space = teacher.space
    device = PartialState().device
    wanted = check_pairs(teacher, folder, asked, usual)
    sampling = Sampling(**{"guidance_interval": _ALL_LEVELS} | wanted["sampling"])

    def write_manifest() -> dict[str, Any]:
        if (folder / "pairs.json").exists():
            manifest = _read_manifest(folder)
        else:
            files.stage(folder, {name: publishable(path) for name, path in space.codec.files().items()})
            manifest = {
                "format_version": FORMAT_VERSION,
                **wanted,
                "seed": seed,
                "count": 0,
                "space": describe_space(space),
                "rows_per_shard": rows_per_shard(math.prod(space.shape)),
                "noise_check": _noise(seed, range(1), [8])[0].tolist(),
                "held_out": [0, 2560, 10],  # the start, stop and step of a range of rows
                "trained_against": space.trained_against,
                "licences": space.licences,
            }
        before = manifest["count"]
        if count and count != before:  # only a count that was reached binds, so a mistyped one can be taken back
            if not Store(folder, before, manifest["rows_per_shard"]).missing():
                manifest["reached"] = before
            if count > before:
                manifest.setdefault("held_out", [0, _first_few(before), 1])
            manifest["count"] = max(count, manifest.get("reached", 0))
        manifest["count"] = manifest["count"] or _DEFAULT_COUNT
        files.write_json(folder / "pairs.json", manifest)
        return manifest

    manifest = backend.on_main(write_manifest)
    backend.require_shared(folder, "--pairs")
    seed = manifest["seed"]
    batch_size = max(1, min(128, 2**18 // math.prod(space.shape)))

    def make(rows: range) -> dict[str, Tensor]:
        labels = space.labels_at(Rng(seed, "pair label", positions=rows).uniform())
        samples = []
        for first in range(0, len(rows), batch_size):
            chunk = slice(first, first + batch_size)
            batch = space.blank(len(rows[chunk]), device)._replace(labels=labels[chunk].to(device))
            noise = _noise(seed, rows[chunk], space.shape).to(device)
            rng = Rng(seed, positions=rows[chunk], device=device)
            with backend.inference():
                samples.append(generator.generate(noise, batch, rng, sampling).cpu().half())
        if not all(sample.isfinite().all() for sample in samples):
            raise UserError("The teacher's samples are not finite. Try --mixed_precision no, or less --guidance.")
        x = torch.cat(samples)
        return {"samples": x.clamp(-1, 1) if space.codec.bounded else x, "labels": labels}

    # A shard that is already longer than this run needs is left alone.
    store = Store(folder, count or manifest["count"], manifest["rows_per_shard"])
    store.fill(backend.on_main(store.missing), make, "making pairs")
    store.check_shared()


def check_pairs(teacher: Pretrained, folder: Path, asked: Sampling, usual: Sampling | None = None) -> dict[str, Any]:
    """Refuses a folder that `make_pairs` could not add to, and returns the teacher's fingerprint and its sampling."""

    def check() -> dict[str, Any]:
        wanted = {"teacher": teacher.fingerprint(), "sampling": _choose_sampling(teacher, folder, asked, usual)}
        if (folder / "pairs.json").exists():
            manifest = _read_manifest(folder)
            for key, flags in (("teacher", "--teacher"), ("sampling", "--guidance or --teacher_steps")):
                if manifest[key] != wanted[key]:
                    raise UserError(
                        f"{folder} holds pairs made with another {flags} ({manifest[key]}, now {wanted[key]}), and "
                        f"pairs are never mixed. Give --pairs a new folder, or pass --pairs {folder} without --teacher."
                    )
        elif folder.is_file() or any(path.name[0] != "." and path.name != "autoencoder" for path in folder.glob("*")):
            raise UserError(
                f"{folder} holds other files. Give --pairs a new folder, or leave out --teacher to read it."
            )
        return wanted

    wanted = backend.on_main(check)
    teacher.space.inputs.append(Input("pairs", files.digest(wanted["sampling"])))
    return wanted


def _choose_sampling(teacher: Pretrained, folder: Path, asked: Sampling, usual: Sampling | None) -> dict[str, Any]:
    """Returns the settings that make the pairs, as pairs.json stores them."""
    generator = teacher.generator()
    usual = usual or dataclasses.replace(generator.defaults, sampler=generator.samplers[0])
    stored = _read_manifest(folder)["sampling"] if (folder / "pairs.json").exists() else {}
    if stored.get("sampler") in generator.samplers:
        usual = Sampling(**stored)
    guidance = next(scale for scale in (asked.guidance, usual.guidance, 1.0) if scale is not None)
    chosen: dict[str, Any] = {"steps": asked.steps or usual.steps, "guidance": guidance, "sampler": usual.sampler}
    generate.resolve(generator, teacher.space, Sampling(**chosen))  # refuses what the teacher cannot follow
    interval = list(usual.guidance_interval or _ALL_LEVELS)
    if guidance != 1 and interval != list(_ALL_LEVELS):
        chosen["guidance_interval"] = interval
    return chosen


def _noise(seed: int, rows: range, shape: Sequence[int]) -> Tensor:
    return Rng(seed, "pair", positions=rows).normal(*shape)


def _first_few(count: int) -> int:
    """Returns how many of the first pairs are held out, in a folder that does not say which."""
    return max(1, min(256, count // 10))


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / "pairs.json"
    manifest = files.read_json(path)
    files.check_version(manifest.get("format_version"), FORMAT_VERSION, folder)
    files.check_keys(manifest, _MANIFEST_TYPES, path)
    files.check_keys(manifest["sampling"], {"sampler": str, "steps": int}, path)
    check_space(manifest["space"], path)
    if not torch.allclose(_noise(manifest["seed"], range(1), [8])[0], torch.tensor(manifest["noise_check"]), atol=1e-4):
        raise UserError(f"The noise of the pairs in {folder} cannot be made again here: pairs.json's check fails.")
    return manifest | {"space": migration.space(manifest["space"])}


# -------------------------------------------------------------------------------------------------------- reading pairs


def open_pairs(
    folder: Path, count: int | None, script: Sequence[str] = (), space: Space | None = None
) -> tuple[Data, Data]:
    """Opens a folder of pairs, and returns those to train on and a few that are held out.

    In a batch, `x` is the teacher's sample and `noise` is what it was made from.
    """
    if (folder / "pairs.json").is_file():
        reader: _Ours | _Published = _Ours(folder, count, script, space)
    elif (folder / "latent").is_dir() and (folder / "image").is_dir():
        reader = _Published(folder)
    else:
        raise UserError(
            f"--pairs {folder} has neither pairs.json nor latent/ and image/. To make pairs there, add --teacher."
        )
    reader.space.inputs.append(Input("teacher", reader.teacher))
    if count and count > reader.count:
        raise UserError(
            f"--num_pairs {count} is more than the {reader.count} in {folder}. To make more, add --teacher."
        )
    count = count or reader.count
    held = [row for row in reader.held_out or range(_first_few(count)) if row < count]
    if len(held) == count:
        raise UserError(f"All {count} pairs that {folder} gives with this --num_pairs are held out. Ask for more.")
    if space:
        classes = space.num_classes or "no"
        notice(f"{folder}: {count:,} pairs of {space.shape}, {len(held)} held out, {classes} classes.")
    return reader.subset(np.delete(np.arange(count), held)), reader.subset(np.array(held))


class _Ours(Data):
    """Reads the shards that `make_pairs` wrote, and makes each pair's noise again."""

    noun = "pairs"
    holds_images = False

    def __init__(self, folder: Path, count: int | None, script: Sequence[str], space: Space | None) -> None:
        super().__init__()
        self.name = str(folder)
        manifest = _read_manifest(folder)
        self.space = space or restore_space(manifest["space"], folder, script, PartialState().device)
        self.space.trained_against = sorted({*self.space.trained_against, *manifest.get("trained_against", [])})
        self.space.licences = sorted({*self.space.licences, *manifest.get("licences", [])})
        self.seed = manifest["seed"]
        self.count = manifest["count"]
        self.shape = self.space.shape
        self.store = Store(folder, min(count or self.count, self.count), manifest["rows_per_shard"])
        self.teacher = manifest["teacher"]
        self.held_out = range(*manifest.get("held_out", [0]))
        self.space.inputs.append(Input("pairs", files.digest(manifest["sampling"])))
        if missing := self.store.missing():
            raise UserError(
                f"{self.store.path(missing[0])} is missing, damaged or unfinished. Add --teacher to make it, "
                f"or use the pairs before it with --num_pairs {missing[0] * self.store.per_shard}."
            )

    def load(self, row: int, chance: np.ndarray | None = None) -> Example:
        noise = _noise(self.seed, range(row, row + 1), self.shape)[0].numpy()
        return Example(self.store.read("samples", row).astype(np.float32), int(self.store.read("labels", row)), noise)


class _Published(Data):
    """Reads GET's layout: latent/N.pkl and image/N.pkl, matched by number. A file holds one sample, or a batch."""

    noun = "pairs"
    holds_images = False

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.name = str(folder)
        self.folder = folder
        self.digits: dict[str, int] = {}  # what each side's file names are padded to
        latents, images = (self._numbers(side) for side in ("latent", "image"))
        for lacking, having, unmatched in (
            ("image", "latent", np.setdiff1d(latents, images)),
            ("latent", "image", np.setdiff1d(images, latents)),
        ):
            if len(unmatched):
                raise UserError(
                    f"{self._path(having, unmatched[0])} has no match in {folder / lacking}. Add it, or remove this."
                )
        if not len(latents):
            raise UserError(f"--pairs {folder} has no numbered .pkl files in latent/ and image/.")
        self.numbers = latents
        self.held_out = range(0)
        self.teacher = files.digest_contents(self._paths(0))  # it is not named, so its first work stands for it
        noise, one_hot, _ = _load_pair(*self._paths(0))
        self.shape = noise.shape[1:]
        self.classes = one_hot.shape[1]
        if self.shape[0] not in (1, 3):
            raise UserError(
                f"{self._paths(0)[1]} has {self.shape[0]} channels. Images have 1 or 3, before height and width."
            )
        self.firsts = np.cumsum([0, *self._counts()])  # the row at which each file begins
        self.count = int(self.firsts[-1])
        self.space = Space(Pixels(self.shape), [str(label) for label in range(self.classes)])
        for row in random_subset(self.count, min(64, len(latents))):
            self.load(row)  # the rest are checked as they are read

    def _counts(self) -> list[int]:
        """Counts each file's samples. Where there are very many files, those of one size are taken to hold as many."""
        indices = range(len(self.numbers))
        kinds = [index if len(indices) <= 4096 else self._paths(index)[1].stat().st_size for index in indices]
        examples = dict(zip(kinds, indices, strict=True))
        counts = {kind: len(_load_pair(*self._paths(index))[0]) for kind, index in examples.items()}
        return [counts[kind] for kind in kinds]

    def _numbers(self, side: str) -> np.ndarray:
        """Returns the sorted numbers of the files in latent/ or image/, and notes how their names are padded."""
        numbers = []
        for entry in os.scandir(self.folder / side):
            stem = entry.name.removesuffix(".pkl")
            if entry.name.endswith(".pkl") and stem.isdecimal():
                self.digits[side] = min(self.digits.get(side, len(stem)), len(stem))
                numbers.append(int(stem))
        return np.sort(np.array(numbers, np.int64))

    def _path(self, side: str, number: int) -> Path:
        return self.folder / side / f"{number:0{self.digits[side]}d}.pkl"

    def _paths(self, index: int) -> tuple[Path, Path]:
        return self._path("latent", self.numbers[index]), self._path("image", self.numbers[index])

    def load(self, row: int, chance: np.ndarray | None = None) -> Example:
        index = int(np.searchsorted(self.firsts, row, side="right")) - 1
        position = row - int(self.firsts[index])
        paths = self._paths(index)
        noise, one_hot, images = _load_pair(*paths)
        uneven = len(noise) != self.firsts[index + 1] - self.firsts[index]
        if uneven or noise.shape[1:] != self.shape or one_hot.shape[1] != self.classes:
            raise UserError(
                f"{paths[0]} differs from the others in its shape, type or classes. Remove that pair of files."
            )
        label = int(one_hot[position].argmax()) if self.classes else 0
        return Example(images[position].float().numpy(), label, noise[position].float().numpy())


def _load_tensors(path: Path) -> list[Tensor]:
    try:
        value = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the restricted unpickler raises many unrelated types
        reason = "holds more than tensors" if "eights only" in str(error) else f"cannot be read ({brief(error)})"
        raise UserError(f"{path} {reason}. Nothing in it was run. Remove that pair of files.") from None
    items = value if isinstance(value, list | tuple) else [value]
    parts = [item for item in items if item is not None]
    if not 1 <= len(parts) <= 2 or not all(isinstance(part, Tensor) for part in parts):
        raise UserError(f"{path} must hold a tensor, or a list of noise and one-hot labels. Remove that pair of files.")
    return [part.detach() for part in parts]


@functools.lru_cache(maxsize=16)
def _load_pair(latent: Path, image: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the noise, one-hot labels and images of two files, each with a first dimension for the samples."""
    noise, *labels = files.retried(_load_tensors, latent, latent)
    images, *_ = files.retried(_load_tensors, image, image)
    if noise.shape != images.shape or noise.ndim not in (3, 4) or not images.is_floating_point():
        raise UserError(
            f"{latent} holds {tuple(noise.shape)} and {image} {images.dtype} {tuple(images.shape)}. "
            "They must be floats of one shape."
        )
    noise, images = (part.reshape(-1, *part.shape[-3:]) for part in (noise, images))
    if labels and (labels[0].numel() % len(noise) or labels[0].numel() == len(noise)):
        raise UserError(f"{latent} must have one row of one-hot labels for each of its {len(noise)} samples.")
    one_hot = labels[0].reshape(len(noise), -1) if labels else torch.zeros(len(noise), 0)
    return noise, one_hot, images
