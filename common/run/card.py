"""The model card that a run's final checkpoint carries."""

import shlex
import sys
from collections.abc import Mapping
from typing import Any


def model_card(script: str, settings: Mapping[str, Any], step: int, scores: Mapping[str, Any], picture: bool) -> str:
    def table(heading: str, values: Mapping[str, Any]) -> str:
        cells = {name: f"{v:.5g}" if isinstance(v, float) else str(v).replace("|", "\\|") for name, v in values.items()}
        return f"| {heading} | value |\n|---|---|\n" + "".join(f"| {k} | {v} |\n" for k, v in cells.items() if v)

    sections = [
        "---\ntags:\n- generative-scripts\n- pytorch\n- safetensors\n---\n",
        f"# {settings.get('model') or script}\n\nTrained by `{script}` for {step:,} steps.\n",
        "![Samples from the EMA weights](samples.png)\n" if picture else "",
        f"## Command\n\n```bash\naccelerate launch {shlex.join([script, *sys.argv[1:]])}\n```\n",
        "## Use\n\nWith generative-scripts installed, this folder or its Hub id is a checkpoint:\n\n"
        "```bash\npython -m common.sample CHECKPOINT --out samples.png\n```\n" if picture else "",
        "## Scores\n\n" + table("measure", scores),
        "## Settings\n\n" + table("flag", settings),
    ]  # fmt: skip
    return "\n".join(filter(None, sections))
