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
# The flags that name a file. A script's own flag is taken for one if it holds an absolute path or a URL.
_PATH_FLAGS = {
    "output_dir", "config", "script", "init_from", "data", "val_data", "metadata", "condition_data", "partners", "vae",
    "text_encoder", "teacher", "student", "pairs", "align", "match", "perceptual", "loss", "features", "fid_ref",
    "inception_file", "branch_from",
}  # fmt: skip
# The values of those flags that are no paths.
_KEYWORDS = {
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


# ------------------------------------------------------------------------------------------------ what may be published


def public(flag: str, value: Any) -> Any:
    """Return a setting's value, or `LOCAL` if it tells where something lies."""
    if isinstance(value, list | tuple):
        return [public(flag, item) for item in value]
    if not isinstance(value, str | Path) or value == "":
        return value
    text = str(value)
    if os.path.isabs(text) or text.startswith("~") or "://" in text:
        return LOCAL
    if flag not in _PATH_FLAGS or text.lower() in _KEYWORDS.get(flag, ()) or text in files.hub_ids:
        return value
    # A copy of a script may have a loss of another name.
    is_loss_name = flag == "loss" and "/" not in text and not os.path.exists(text)
    return value if is_loss_name else LOCAL


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {flag: public(flag, value) for flag, value in settings.items()}


def public_space(space: Mapping[str, Any]) -> dict[str, Any]:
    source = space.get("source")
    if source:
        source = public_settings(source)
    return {**space, "source": source}


def public_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Hide the paths in a checkpoint's config. List its Hub ids and their commits, so that no reader has to guess."""
    settings = public_settings(config["settings"])
    space = public_space(config["space"])
    values = (*settings.values(), *(space["source"] or {}).values(), space.get("text", {}).get("hub_id"))
    hub_ids = sorted(files.hub_ids.intersection(value for value in values if isinstance(value, str)))
    commits = config.get("hub_commits", {name: hub_commits[name] for name in hub_ids if name in hub_commits})
    return {**config, "settings": settings, "space": space, "hub_ids": hub_ids, "hub_commits": commits}


def without_origin(content: bytes) -> bytes:
    """Drop the paths from the JSON of a diffusers or transformers model, such as the folder that it was loaded from."""
    dropped = []

    def drop_paths(table: dict[str, Any]) -> dict[str, Any]:
        paths = [key for key, value in table.items() if key.endswith(("_path", "_file")) and isinstance(value, str)]
        private = [key for key in paths if key.endswith("name_or_path") or os.path.isabs(table[key])]
        dropped.extend(private)
        return {key: value for key, value in table.items() if key not in private}

    cleaned = json.loads(content, object_hook=drop_paths)
    return json.dumps(cleaned, indent=2).encode() if dropped else content


def licences_of_card(folder: Path) -> list[str]:
    """Read the licence in a model card's front matter, as the Hub does."""
    card = folder / "README.md"
    if not card.is_file() or b"license" not in files.read_bytes(card):
        return []
    from huggingface_hub import metadata_load

    try:
        metadata = metadata_load(card) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return ["The front matter of the source's README.md could not be read. Look there for its licence."]
    stated = [f"{key}: {metadata[key]}" for key in ("license", "license_name", "license_link") if metadata.get(key)]
    return [", ".join(stated)] if stated else []


# --------------------------------------------------------------------------------------- what stays in the run's folder


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Hide the secrets in URLs, and leave the paths, for the user's own records."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        return redact(value) if isinstance(value, str) else value

    return {flag: cleaned(value) for flag, value in settings.items()}


def is_withheld(value: Any) -> bool:
    """Say whether a stored setting cannot be used, since all or part of it was left out."""
    return isinstance(value, str) and (value == LOCAL or (files.is_url(value) and "***" in value))


def remember_paths(run: Path, run_id: str, settings: Mapping[str, Any], source: Mapping[str, Any] | None) -> None:
    """Write the run's paths.json, with the settings and the data's source as they were given."""
    record = {"settings": without_secrets(settings), "source": without_secrets(source or {})}
    files.write_json(run / PATHS, {"format_version": 1, "id": run_id, **record})


def with_paths(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Put the paths back into the config of the checkpoint in `folder`, if it still lies in its run."""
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
    source = config["space"]["source"] or {}
    for stored, known in ((config["settings"], record["settings"]), (source, record["source"])):
        for flag in stored.keys() & known.keys():
            values = stored[flag] if isinstance(stored[flag], list) else [stored[flag]]
            if LOCAL in values:
                stored[flag] = known[flag]
    return config
