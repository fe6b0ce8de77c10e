"""The model card that a run's final checkpoint carries."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from common import privacy
from common.checkpoint.scripts import SHIPPED
from common.config import LAUNCH, RunConfig
from common.interfaces import Space
from common.run.changes import PLACES

Commands = list[list[str]] | None  # the flags of each launch that has shaped a run. None if they are not known


def _words(name: str, value: Any) -> list[str]:
    """A flag as one types it, with a path as the flag's name in capitals: `--data DATA`."""
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no_{name}"]
    values = privacy.public(name, list(value) if isinstance(value, list | tuple) else [value])
    return [f"--{name}", *(name.upper() if each == privacy.LOCAL else str(each) for each in values)]


def _typed(cfg: RunConfig, but: Iterable[str]) -> Commands:
    values = {name: getattr(cfg, name) for name in cfg.typed if name not in but}
    if cfg.repeats_run or not all(isinstance(each, int | float | str | tuple | None) for each in values.values()):
        return None
    return [[word for name, value in values.items() for word in _words(name, value)]]


def first(cfg: RunConfig) -> Commands:
    return _typed(cfg, but=LAUNCH - {"mixed_precision"})


def continued(earlier: Commands, step: int, before: RunConfig, cfg: RunConfig) -> Commands:
    """With one more, if this launch changes the settings that the run had `before`."""
    if not earlier or not (new := _typed(cfg, but=LAUNCH - {"new_data"} if cfg.new_data else LAUNCH | PLACES)):
        return None
    if not new[0]:
        return earlier
    pause = ["--stop_at", str(step)] * (step < before.max_steps)
    return [*earlier[:-1], earlier[-1] + pause, *new]


def _commands(script: str, settings: Mapping[str, Any], commands: Commands) -> str:
    if not commands:
        withheld = [name for name, value in settings.items() if value == privacy.LOCAL and name not in LAUNCH]
        paths = [word for name in withheld for word in (f"--{name}", name.upper())]
        commands = [["--config", "CHECKPOINT/config.json", "--output_dir", "runs/again", *paths]]
    return "\n".join(shlex.join(["accelerate", "launch", script, *words]) for words in commands)


def usage(space: Space, files: Iterable[str], reads_data: bool) -> str:
    """How to sample from a checkpoint that holds those files."""
    own = [f"CHECKPOINT/{name}" for name in files if name.endswith(".py") and PurePosixPath(name).name not in SHIPPED]
    words = ["python", "-m", "common.sample", "CHECKPOINT", *(["--script", *own] if own else [])]
    words += ["--prompts", "PROMPT"] * bool(space.text) + ["--condition_data", "IMAGES"] * bool(space.condition_shape)
    words += ["--data", "DATA"] * (reads_data and not space.conditioned)
    command = shlex.join([*words, "--out", "samples.png"])
    what = "this folder. `--script` runs a file of it, so read that first" if own else "this folder or its Hub id"
    return f"## Use\n\nWith generative-scripts installed, and CHECKPOINT as {what}:\n\n{_block(command)}"


def _block(commands: str) -> str:
    return f"{_fence(commands, 3)}bash\n{commands}\n{_fence(commands, 3)}\n"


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
    script: str, settings: Mapping[str, Any], step: int, state: Mapping[str, Any], usage: str, has_grid: bool
) -> str:
    def table(heading: str, values: Mapping[str, Any]) -> str:
        rows = (f"| {name} | {_cell(value)} |\n" for name, value in values.items() if value != "")
        return f"| {heading} | value |\n|---|---|\n" + "".join(rows)

    settings = privacy.public_settings(settings)
    sections = [
        "---\ntags:\n- generative-scripts\n- pytorch\n- safetensors\n---\n",
        f"# {_code(settings.get('model') or script)}\n\nTrained by {_code(script)} for {step:,} steps.\n",
        "![Samples from the EMA weights](samples.png)\n" if has_grid else "",
        "## Command\n\n" + _block(_commands(script, settings, state.get("commands"))),
        usage,
        licence_section(state["licences"]),
        "## Scores\n\n" + table("measure", state["scores"]),
        "## Settings\n\n" + table("flag", settings),
    ]  # fmt: skip
    return "\n".join(filter(None, sections))
