"""The model card that a run's final checkpoint carries."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from common import privacy


def _fence(text: str, least: int) -> str:
    """More backticks than `text` has in a row, so that nothing in it can end the code and be rendered."""
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _code(value: Any) -> str:
    text = " ".join(str(value).splitlines())
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}"


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:.5g}" if isinstance(value, float) else str(value)
    return _code(value).replace("|", "\\|")


def licence_section(licences: Sequence[str]) -> str:
    lines = "".join(f"- {_code(each)}\n" for each in licences)
    return lines and f"## Licence\n\nThis model derives from other weights, whose terms hold for it too:\n\n{lines}"


def model_card(
    script: str, settings: Mapping[str, Any], step: int, state: Mapping[str, Any], generates: bool, has_grid: bool
) -> str:
    def table(heading: str, values: Mapping[str, Any]) -> str:
        rows = (f"| {name} | {_cell(value)} |\n" for name, value in values.items() if value != "")
        return f"| {heading} | value |\n|---|---|\n" + "".join(rows)

    command = shlex.join([script, *privacy.public_command(sys.argv[1:])])
    settings = privacy.public_settings(settings)
    sections = [
        "---\ntags:\n- generative-scripts\n- pytorch\n- safetensors\n---\n",
        f"# {_code(settings.get('model') or script)}\n\nTrained by {_code(script)} for {step:,} steps.\n",
        "![Samples from the EMA weights](samples.png)\n" if has_grid else "",
        f"## Command\n\n{_fence(command, 3)}bash\naccelerate launch {command}\n{_fence(command, 3)}\n",
        "## Use\n\nWith generative-scripts installed, this folder or its Hub id is a checkpoint:\n\n"
        "```bash\npython -m common.sample CHECKPOINT --out samples.png\n```\n" if generates else "",
        licence_section(state["licences"]),
        "## Scores\n\n" + table("measure", state["scores"]),
        "## Settings\n\n" + table("flag", settings),
    ]  # fmt: skip
    return "\n".join(filter(None, sections))
