"""The terms of other people's weights, which hold for whatever is fine-tuned or distilled from them."""

from pathlib import Path

import yaml

from common import files

DIT = "DiT's released weights are by William Peebles and Saining Xie, under CC-BY-NC 4.0: not for commercial use."
UNKNOWN = "Another project's weights were converted. They keep their own licence, which their file does not state."


def of_card(folder: Path) -> list[str]:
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
