"""What earlier releases stored, brought up to date as it is read. No other module knows that there were any."""

import contextlib
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import files, privacy

# The digests of the released scripts. Today's scripts stand for them: to upgrade is not to edit.
_SCRIPTS = (
    "70ed76a3089a29e2ba50", "a8443ea641b0c22a7180", "f79a33b83b7c944eafe1", "c30db328338bf93fbac9",
    "1d251d150a7684a2e595", "4b29f01e23aa5e5ff4a1", "88360d4b9c6f17bdef58", "13345d6d9b339b402d4a",
    "6c6f5d75bc9e795da486", "8677e672e6686aa25dab", "d0caa23cd73d40d8a15f", "de7c3c9c4295ac30be38",
    "56193c2106047aad9117", "8f95f9193d5cd92f301e", "930a0e5b0a111a3c2b38", "4f0fe9fdf8eac83e48c4",
    "26359c4b69b0d7c1c6e9", "1c62c1710daf69851ee3", "12b9aca9be0d3e7b3be9",
)  # fmt: skip
_HELD_OUT_SEED = 77962246344318869

# What the code did before it had each setting. Each row is for the scripts that have the setting on its left.
_ADDED: dict[str, dict[str, Any]] = {
    "shuffle_buffer": {"value_range": None, "max_skipped": 1.0},
    "text_encoder": {"condition_kind": "picture"},
    "beta_schedule": {  # train_dit.py
        "network": "plain", "tokens": 0, "sampler": "sde", "guidance_interval": [], "momentum": 0.95,
        "adamw_factor": 1.0, "head_width": 0, "mixing": "hidden", "lora": 0, "posterior": False,
        "first_shape": [], "time_divisor": 127, "time_scale": 1000.0, "label_factor": 1.0,
        "augment": 0.0, "dropout": 0.0, "eval_every": 0, "held_out": 0, "decoder_width": 0,
    },
    "latent_dim": {"network": "plain", "loss": "mse", "latent_noise": 0.0, "held_out": 0},  # train_tae.py
    "teacher_steps": {"norm_eps": 1e-5},  # train_get.py
    "critic_steps": {  # train_speedup.py
        "method": "hsivi", "from_noise": False, "beta1": 0.9, "match": "", "max_internal_guidance": None,
    },
}  # fmt: skip


# ------------------------------------------------------------------------------------------------- settings and records


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, or the data flags in a space, with those that have been added since they were stored."""
    added = {name: value for known, row in _ADDED.items() if known in stored for name, value in row.items()}
    now = added | {name: value for name, value in stored.items() if name not in ("data_rules", "bf16_stream")}
    if now.get("augment") and "label_factor" in now:  # the augmentation's embedding had the classes' rate
        now.setdefault("augment_factor", now["label_factor"])
    if now.get("guidance_interval") == []:
        now["guidance_interval"] = _first_interval(now)
    return now


def _first_interval(settings: Mapping[str, Any]) -> list[float]:
    """The guidance interval before it had a flag: the shifted samplers guided the steps that ended at 0.6 or less."""
    if settings["sampler"] not in ("shifted", "sde") or settings.get("recipe") == "paper":
        return [0.0, 1.0]
    # They took 20 steps.
    odds = math.exp(0.6 if settings.get("time_shift") is None else settings["time_shift"])
    times = [odds * (20 - i) / (odds * (20 - i) + i) for i in range(21)]
    return [0.0, min(1.0, next(t for t, t_next in itertools.pairwise(times) if t_next <= 0.6) + 1e-6)]


def space(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The description of a space in a checkpoint, a folder of pairs or a converted model."""
    if not isinstance(source := stored.get("source"), dict):
        return dict(stored)
    return {**stored, "source": _without_new_labels(source, stored)}


def _without_new_labels(flags: Mapping[str, Any], space: Mapping[str, Any]) -> dict[str, Any]:
    """Today's readers find labels where earlier ones found none, and a model without classes cannot take them."""
    had_none = "conditional" in flags and "max_skipped" not in flags and not space.get("classes")
    return settings(flags) | ({"conditional": False} if had_none else {})


def checkpoint(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config.json in `folder`. One that has been edited out of shape is left for its reader to refuse."""
    config = {"state": {}, "identity": {}, **config}
    shaped = all(isinstance(config.get(key), dict) for key in ("settings", "space", "state", "identity"))
    if not shaped:
        return config
    if config.get("format_version") not in (1, 2):  # it may be of a copy of an earlier script
        return config | {"settings": settings(config["settings"])}
    if config.get("script_digest") in _SCRIPTS and re.fullmatch(r"(examples/)?train_\w+\.py", str(config["script"])):
        del config["script_digest"]
    with contextlib.suppress(UnicodeError, LookupError, TypeError, AttributeError):  # a zip's UTF-8 was read as cp437
        config["space"]["classes"] = [name.encode("cp437").decode() for name in config["space"]["classes"]]
    (_from_version_1 if config["format_version"] == 1 else _from_version_2)(config, folder)
    return config | {"format_version": 3}


def _from_version_2(config: dict[str, Any], folder: Path) -> None:
    config["settings"] = settings(config["settings"])
    source = config["space"].get("source") or {}
    # Any name that was not hidden as private was taken for a Hub id.
    names = (name for name in (*config["settings"].values(), *source.values()) if isinstance(name, str))
    config["hub_ids"] = [name for name in names if files.is_hub_id(name)]

    # That version held out random positions.
    count = config["settings"].get("held_out")
    if count and (trained := config.get("data", {}).get("size")):
        priorities = np.random.PCG64(_HELD_OUT_SEED).random_raw(trained + count)
        rows = sorted(np.argsort(priorities)[:count].tolist())
        source["held_out"] = {"digests": [], "rows": rows, "size": trained + count}

    # Its val_loss was the training loss, which does not compare with today's.
    best = config["state"].get("best")
    if best and best["measure"].startswith("val_loss"):
        best["measure"] = f"earlier {best['measure']}"


def _from_version_1(config: dict[str, Any], folder: Path) -> None:
    config |= {"settings": _without_new_labels(config["settings"], config["space"]), "space": space(config["space"])}
    if config.get("step") == 0:
        _mend_converted(config, folder)

    # These digests were made in other ways. A record that is absent is not compared.
    state = config["state"]
    config["data"] = {"size": config.get("data", {}).get("size")}
    config["identity"].pop("text_encoder settings", None)
    for flag in ("val_data", "fid_ref"):
        state.get("first_reported", {}).pop(flag, None)

    state.pop("unreported", None)
    # These two descriptions of a score held local paths.
    state.get("scores", {}).pop("fid_method", None)
    if best := state.get("best"):
        best["measure"] = re.sub(r"(?s) against .*", "", best["measure"])

    # A student did not inherit the networks in its teacher's loss, and a run on pairs did not record their teacher.
    for teacher in (*folder.glob("teacher/config.json"), *folder.parent.parent.glob("inputs/teacher_*/config.json")):
        inherited = files.read_json(teacher).get("state", {}).get("trained_against", [])
        state["trained_against"] = sorted({*state.get("trained_against", []), *inherited})
    pairs = Path(config["settings"].get("pairs") or folder.parent.parent / "pairs") / "pairs.json"
    if not config["identity"] and pairs.is_file():
        config["identity"] = {"teacher": files.read_json(pairs).get("teacher", "")}


def _mend_converted(config: dict[str, Any], folder: Path) -> None:
    """A converted model's licence was only in its card. A flow had DiT-Mini's learning rate, which students scale."""
    is_dit = (folder / "README.md").is_file() and privacy.DIT_LICENCE.encode() in files.read_bytes(folder / "README.md")
    config["state"]["licences"] = [privacy.DIT_LICENCE if is_dit else privacy.UNKNOWN_LICENCE]
    if config["settings"].get("network") == "paper":
        config["settings"]["lr"] = 1e-4


# -------------------------------------------------------------------------------------------------- the names of caches


def listing(paths: Iterable[str | Path]) -> str:
    """Caches were named for their files' absolute paths, sizes and times."""
    hasher = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError):
            info = os.stat(path)
            hasher.update(os.fsencode(os.path.abspath(path)) + f"/{info.st_size}/{info.st_mtime_ns}\n".encode())
    return hasher.hexdigest()[:20]


def cache_keys(data: Any, first_release: bool = False) -> list[str]:
    """What `data.cache_key()` gave in earlier releases.

    The `first_release` ignored colour profiles, so only its own runs may ask for its keys.
    """
    paths = data.files()
    reader = type(data).__name__
    if not paths or files.is_url(str(paths[0])) or data.chosen is not None:
        return []
    if reader == "Slices":
        return [files.digest(listing(path for path, _ in data.volumes), data._size)]
    named: list[Any] = [listing(paths)]
    if reader == "ImageFolder" and data._tree.zipped:
        named = [files.digest(*named, data._prefix, data.parts)]
    elif reader == "Arrays" and (data.key not in ("", "arr_0", "images") or data.label_key not in ("", "labels")):
        named = [files.digest(*named, [data.key, data.label_key or None])]
    elif reader == "_Table":
        named = [files.digest(*named, data.name, [data.image, data.label] if data.label else [data.image])]
    elif reader == "_Streamed":
        named += [data.name, data.image]
    elif reader not in ("ImageFolder", "Arrays", "Shards"):
        return []

    plain = [*named, data.decoder.shape, data.decoder.quick]
    if reader == "Arrays" and data.array.dtype == "uint8":
        return [files.digest(*plain)]
    labels = [] if data.is_stream else [files.checksum({"labels": torch.from_numpy(data._labels)})]
    keys = [files.digest(*plain, data.decoder.value_range, 2, *labels)]
    return [*keys, files.digest(*plain)] if first_release and not data.decoder.value_range else keys


def data_keys(key: str, data: Any) -> Iterator[str]:
    """Today's `key` of the data, and then its earlier ones. Those are slow to find, so they come only when asked."""
    yield key
    yield from cache_keys(data)


def may_lack_images(statistics: Mapping[str, Any], metadata: Mapping[str, str], size: int | None) -> bool:
    """Cached statistics from before there were checksums were also written when images had failed to open."""
    return "checksum" not in metadata and bool(statistics["count"] < (size or 0))


def latent_cache(manifest: Mapping[str, Any], images: Any, is_resuming: bool) -> str | None:
    """The name of an earlier cache of the same latents, if there is one."""
    names = (files.digest({**manifest, "data": key}) for key in cache_keys(images, first_release=is_resuming))
    return next((name for name in names if (files.cache_folder("latents") / name).is_dir()), None)


def parsed_beatmaps(names: list[str], paths: list[Path]) -> Any:
    """An earlier cache's tensors and metadata, unless its reader skipped maps that today's can read."""
    name = files.digest(1, names, listing(paths))
    stored = files.read_tensors(files.cache_folder("beatmaps") / f"{name}.safetensors")
    return stored if stored and (int(stored[1].get("rules", 0)) > 1 or stored[1]["skipped"] == "{}") else None


def journal_keys(
    key: str, model: list[Path], script: str, setup: Any, asked: Any, request: Any, edit: Any
) -> list[str]:
    """Today's `key` of unfinished samples, and their earlier ones.

    Samples that were made for a data set start afresh, since their earlier keys did not follow its changes.
    """
    given: Any = None
    if inputs := request.inputs:
        if type(inputs).__name__ != "Inputs":
            return [key]
        described = {"parts": 0, "size": inputs.size, "marks": {}, "annotations": {}, "summed": ""}
        given = (files.digest(inputs.prompts, listing(inputs.condition_paths)), described)
    if edit:
        given = (given, next(iter(cache_keys(request.generator.originals)), None), *edit)
    stored = listing(model)
    return [key, *(files.digest((stored, digest, *setup), asked, given) for digest in (script, *_SCRIPTS))]
