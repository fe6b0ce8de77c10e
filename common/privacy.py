"""What may be published, and what stays in the run's folder.

A checkpoint has `LOCAL` in the place of every path and URL. The run's `paths.json` has them, and a checkpoint that is
read where the run left it gets them back. A URL's password and query are stored nowhere.

The licence of other people's weights holds for whatever is fine-tuned or distilled from them, so it is passed on.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from common import files
from common.errors import UserError, notice_once, redact
from common.files.places import hub_commits

LOCAL = "<local>"
PATHS = "paths.json"
_PLACES = {  # the flags that name a file. A script's own flag is taken for one if it holds an absolute path or a URL
    "output_dir", "config", "script", "init_from", "data", "val_data", "metadata", "condition_data", "partners", "vae",
    "text_encoder", "teacher", "student", "pairs", "align", "match", "perceptual", "loss", "features", "fid_ref",
    "inception_file", "branch_from",
}  # fmt: skip
_WORDS = {
    "loss": ("l1", "l2", "mse", "mse_l1", "spectral", "lpips", "dists"),
    "features": ("inception", "inception-clean", "inception-tf", "dinov2"),
    "val_data": ("none",),
}
DIT_LICENCE = (
    "DiT's released weights are by William Peebles and Saining Xie, under CC-BY-NC 4.0: not for commercial use."
)
UNKNOWN_LICENCE = (
    "Another project's weights were converted. They keep their own licence, which their file does not state."
)


def public(flag: str, value: Any) -> Any:
    """A setting's value, or `LOCAL` if it tells where something lies."""
    if isinstance(value, list | tuple):
        return [public(flag, each) for each in value]
    if not isinstance(value, str | Path) or not (text := str(value)):
        return value
    if os.path.isabs(text) or text.startswith("~") or "://" in text:
        return LOCAL
    if flag not in _PLACES or text.lower() in _WORDS.get(flag, ()) or text in files.hub_ids:
        return value
    is_own_loss = flag == "loss" and "/" not in text and not os.path.exists(text)  # a copy may name one
    return value if is_own_loss else LOCAL


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {flag: public(flag, value) for flag, value in settings.items()}


def public_space(space: Mapping[str, Any]) -> dict[str, Any]:
    return {**space, "source": space.get("source") and public_settings(space["source"])}


def public_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's. It lists which of its names are Hub ids, and their commits, so that no reader has to guess."""
    settings, space = public_settings(config["settings"]), public_space(config["space"])
    values = (*settings.values(), *(space["source"] or {}).values(), space.get("text", {}).get("hub_id"))
    hub_ids = sorted(files.hub_ids.intersection(value for value in values if isinstance(value, str)))
    commits = config.get("hub_commits", {name: hub_commits[name] for name in hub_ids if name in hub_commits})
    return {**config, "settings": settings, "space": space, "hub_ids": hub_ids, "hub_commits": commits}


def without_origin(content: bytes) -> bytes:
    """The JSON of a diffusers or transformers model, without its note of the folder that it was loaded from."""
    found = []

    def without(table: dict[str, Any]) -> dict[str, Any]:
        paths = [key for key, value in table.items() if key.endswith(("_path", "_file")) and isinstance(value, str)]
        found.extend(private := [key for key in paths if key.endswith("name_or_path") or os.path.isabs(table[key])])
        return {key: value for key, value in table.items() if key not in private}

    table = json.loads(content, object_hook=without)
    return json.dumps(table, indent=2).encode() if found else content


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For the user's own records, which keep paths."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        return redact(value) if isinstance(value, str) else value

    return {flag: cleaned(value) for flag, value in settings.items()}


def is_withheld(value: Any) -> bool:
    """Whether a stored setting cannot be used, since all or part of it was left out."""
    return isinstance(value, str) and (value == LOCAL or (files.is_url(value) and "***" in value))


def remember_paths(run: Path, run_id: str, settings: Mapping[str, Any], source: Mapping[str, Any] | None) -> None:
    record = {"settings": without_secrets(settings), "source": without_secrets(source or {})}
    files.write_json(run / PATHS, {"format_version": 1, "id": run_id, **record})


def with_paths(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config of the checkpoint in `folder`, with what its run knows in the place of each `LOCAL`."""
    path = folder.resolve().parent.parent / PATHS
    if not path.is_file():
        return config
    try:
        record = files.read_json(path)
    except UserError as error:
        notice_once(f"warning: {error} The run's checkpoints do not need it, but commands will ask where the data is.")
        return config
    if record.get("id") != config["state"].get("id"):
        return config
    for stored, known in ((config["settings"], record["settings"]), (config["space"]["source"], record["source"])):
        for flag in (stored or {}).keys() & known.keys():
            if LOCAL in (stored[flag] if isinstance(stored[flag], list) else [stored[flag]]):
                stored[flag] = known[flag]
    return config


def licences_of_card(folder: Path) -> list[str]:
    """What a model card's front matter says, as the Hub reads it."""
    if not (card := folder / "README.md").is_file() or b"license" not in files.read_bytes(card):
        return []
    from huggingface_hub import metadata_load

    try:
        metadata = metadata_load(card) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return ["The front matter of the source's README.md could not be read. Look there for its licence."]
    stated = [f"{key}: {metadata[key]}" for key in ("license", "license_name", "license_link") if metadata.get(key)]
    return [", ".join(stated)] if stated else []
