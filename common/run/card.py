"""The model card that a run's final checkpoint carries, and the commands on it that repeat the run."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from common import privacy
from common.checkpoint.scripts import SHIPPED
from common.config import LAUNCH, RunConfig
from common.interfaces import Space
from common.run.changes import INPUT_FLAGS

Commands = list[list[str]] | None  # the flags of each launch that has shaped a run. None if they are not known


def model_card(
    script: str, settings: Mapping[str, Any], step: int, state: Mapping[str, Any], usage: str, has_grid: bool
) -> str:
    """Write the text of a checkpoint's README.md."""
    settings = privacy.public_settings(settings)
    sections = [
        "---\ntags:\n- generative-scripts\n- pytorch\n- safetensors\n---\n",
        f"# {_code(settings.get('model') or script)}\n\nTrained by {_code(script)} for {step:,} steps.\n",
        "![Samples from the EMA weights](samples.png)\n" if has_grid else "",
        _command_section(script, settings, state.get("commands")),
        usage,
        licence_section(state["licences"]),
        "## Scores\n\n" + _table("measure", state["scores"]),
        "## Settings\n\n" + _table("flag", settings),
    ]
    return "\n".join(filter(None, sections))


def _command_section(script: str, settings: Mapping[str, Any], commands: Commands) -> str:
    if not commands:  # the checkpoint's settings repeat the run too, once they are given its paths
        words = ["--config", "CHECKPOINT/config.json", "--output_dir", "runs/again"]
        for name, value in settings.items():
            if value == privacy.LOCAL and name not in LAUNCH:
                words += [f"--{name}", name.upper()]
        commands = [words]
    lines = [shlex.join(["accelerate", "launch", script, *words]) for words in commands]
    return "## Command\n\n" + _bash_block("\n".join(lines))


def usage_section(space: Space, files: Iterable[str], reads_data: bool) -> str:
    """Say how to sample from a checkpoint that holds those files."""
    custom_scripts = [name for name in files if name.endswith(".py") and PurePosixPath(name).name not in SHIPPED]
    words = ["python", "-m", "common.sample", "CHECKPOINT"]
    meaning = "this folder or its Hub id"
    if custom_scripts:
        words += ["--script", *(f"CHECKPOINT/{name}" for name in custom_scripts)]
        meaning = "this folder. `--script` runs a file of it, so read that first"
    if space.text:
        words += ["--prompts", "PROMPT"]
    if space.condition_shape:
        words += ["--condition_data", "IMAGES"]
    if reads_data and not space.conditioned:
        words += ["--data", "DATA"]
    command = shlex.join([*words, "--out", "samples.png"])
    return f"## Use\n\nWith generative-scripts installed, and CHECKPOINT as {meaning}:\n\n{_bash_block(command)}"


def licence_section(licences: Sequence[str]) -> str:
    if not licences:
        return ""
    lines = "".join(f"- {_code(licence)}\n" for licence in licences)
    return f"## Licence\n\nThis model derives from other weights, whose terms hold for it too:\n\n{lines}"


# --------------------------------------------------------------------------------------- the commands that repeat a run


def first_command(cfg: RunConfig) -> Commands:
    """Record the flags that a new run was started with."""
    words = _typed_words(cfg, omitted=LAUNCH - {"mixed_precision"})
    return None if words is None else [words]


def add_command(earlier: Commands, step: int, before: RunConfig, cfg: RunConfig) -> Commands:
    """Add this launch to the `earlier` ones, if it changes the settings that the run had `before`."""
    words = _typed_words(cfg, omitted=(LAUNCH - {"new_data"}) if cfg.new_data else (LAUNCH | INPUT_FLAGS))
    if not earlier or words is None:
        return None
    if not words:
        return earlier
    previous = earlier[-1]
    if step < before.max_steps:
        previous = [*previous, "--stop_at", str(step)]
    return [*earlier[:-1], previous, words]


def _typed_words(cfg: RunConfig, omitted: Collection[str]) -> list[str] | None:
    """Spell the flags that the user typed, or return None if they would not repeat the run."""
    values = {name: getattr(cfg, name) for name in cfg.typed if name not in omitted}
    if cfg.repeats_run or not all(isinstance(value, int | float | str | tuple | None) for value in values.values()):
        return None
    return [word for name, value in values.items() for word in _flag_words(name, value)]


def _flag_words(name: str, value: Any) -> list[str]:
    """Spell a flag as one types it. A path becomes the flag's name in capitals, as in `--data DATA`."""
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no_{name}"]
    items = privacy.public(name, value if isinstance(value, tuple) else [value])
    return [f"--{name}", *(name.upper() if item == privacy.LOCAL else str(item) for item in items)]


# ------------------------------------------------------------------------------------------------------------- Markdown


def _table(heading: str, values: Mapping[str, Any]) -> str:
    rows = [f"| {name} | {_cell(value)} |\n" for name, value in values.items() if value != ""]
    return f"| {heading} | value |\n|---|---|\n" + "".join(rows)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, int):
        return str(value)
    return _code(value).replace("|", "\\|")


def _code(value: Any) -> str:
    text = " ".join(str(value).splitlines())
    fence = _fence(text, least=1)
    return f"{fence} {text} {fence}"


def _bash_block(commands: str) -> str:
    fence = _fence(commands, least=3)
    return f"{fence}bash\n{commands}\n{fence}\n"


def _fence(text: str, least: int) -> str:
    """Return more backticks than `text` has in a row, so that nothing in it can end the code and be rendered."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)
