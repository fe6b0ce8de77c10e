"""Compare runs: their settings, scripts and scores in a table, or their curves in a plot.

python -m common.compare runs/a runs/b --out table.tex
python -m common.compare runs/a runs/b --out curves.png --y loss val_loss
python -m common.compare runs/a runs/b --out guidance.png --x guidance
"""

import contextlib
import difflib
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from common import backend, files, migration, tables
from common.config import LAUNCH, parse
from common.errors import UserError, notice, printable
from common.logs import Curve

Axis = Literal["step", "seconds", "guidance", "steps"]
_BEST = {"val_loss": min, "val_mse": min, "val_psnr": max, "held_out_l1": min, "fid": min}  # of a log's scores
# Beside the sampling settings, these flags and these fields of a line in scores.jsonl decide a score.
_SCORE_FLAGS = ("protocol", "resolution", "labels", "prompts", "prompt_file", "data", "condition_data")
_SCORE_FIELDS = ("weights", "seed", "num_samples", "reference", "features", "measure", "edited_script")
_NO_COLUMN = {*LAUNCH, "warm_again", "chosen"} - {"mixed_precision"}  # settings that do not change a run's result
_FIGURES = ("fid", "fid_spread", "kid", "precision", "recall", "copy_rate")


@dataclass
class Config:
    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders."""
    out: str = ""
    """x.md, x.csv or x.tex for the table, or x.png for a plot."""
    x: tuple[Axis, ...] = ("step", "seconds")
    """What to plot against, a column each. 'guidance' and 'steps' are the sampler's, in the run's last scored step."""
    y: tuple[str, ...] = ()
    """What to plot, a row each: any value of log.jsonl or scores.jsonl. Unset, the loss and the FID."""


def _records(path: Path) -> Iterator[dict[str, Any]]:
    if path.is_file():
        with open(path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a line that is being written, or was cut short
                    yield json.loads(line)


def _words(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in setting.items() if value is not None)


class History:
    """What a run's folder records."""

    def __init__(self, name: str) -> None:
        folder = Path(name).expanduser()
        if not (folder / "log.jsonl").is_file():
            raise UserError(f"{name} is no run: it has no log.jsonl. Give a script's --output_dir.")
        self.name = name
        self.settings = migration.settings(files.read_json(folder / "config.json"))
        self.log = list(_records(folder / "log.jsonl"))
        self.scores = list(_records(folder / "scores.jsonl"))
        script = max(folder.glob("*.py"), key=lambda path: path.stat().st_mtime, default=None)
        self.script_name = script.name if script else ""
        self.script = files.read_bytes(script).decode(errors="replace").splitlines() if script else []

    def setting(self, score: Mapping[str, Any]) -> dict[str, Any]:
        """All that decides a score, except the model. Its `measure` is a digest of the features and the reference."""
        flags = score.get("flags", {})
        guidance = score.get("guidance") or self.settings.get("guidance") or 1.0  # a student's is fixed in training
        is_partial = guidance != 1 and score.get("guidance_interval") not in (None, [], [0, 1])
        return {
            "sampler": score.get("sampler"), "steps": score.get("steps"), "guidance": guidance,
            "guidance_interval": score["guidance_interval"] if is_partial else None,
            **{name: flags.get(name) or None for name in _SCORE_FLAGS},
            **{name: score.get(name) for name in _SCORE_FIELDS},
        }  # fmt: skip

    def grouped(self, but: str = "") -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
        """The scores grouped by setting, in which `but` may vary. Of a score that was repeated, the last one counts."""
        settings = {}
        groups: dict[str, dict[Any, Any]] = defaultdict(dict)
        for score in self.scores:
            setting = self.setting(score)
            value = setting.pop(but, None)
            settings[_words(setting)] = setting
            groups[_words(setting)][score["step"], value] = score | {but: value}
        return [(settings[words], list(scores.values())) for words, scores in groups.items()]


def table(runs: list[History]) -> tables.Table:
    """A row for each run and setting of a score, with the checkpoint that did best in it."""
    names = dict.fromkeys(name for run in runs for name in run.settings if name not in _NO_COLUMN)
    differing = [name for name in names if len({str(run.settings.get(name)) for run in runs}) > 1]
    same_script = all(run.script == runs[0].script for run in runs)
    rows = []
    for run in runs:
        last = run.log[-1] if run.log else {}
        row: dict[str, Any] = {"run": run.name, "script": None if same_script else run.script_name}
        row |= {f"--{name}": run.settings.get(name) for name in differing}
        is_finished = last.get("step") == run.settings.get("max_steps")
        row |= {"paused at": None if is_finished else last.get("step"), "seconds": round(last.get("seconds", 0))}
        for name, best_of in _BEST.items():
            logged = [line[name] for line in run.log if line.get(name) is not None]
            row["fid in training" if name == "fid" else name] = best_of(logged, default=None)
        for setting, scores in run.grouped() or [({}, [{}])]:
            best = min(scores, key=lambda score: score.get("fid") or 0)
            rows.append(row | setting | {"at step": best.get("step")} | {name: best.get(name) for name in _FIGURES})
    return tables.Table.of(rows, always=("run", "fid in training", *_BEST, *_FIGURES))


def script_changes(runs: list[History]) -> Iterator[str]:
    """The lines of a diff from the first run's script to each other's, unless that is another method altogether."""
    first = runs[0]
    seen = [first.script]
    for run in runs[1:]:
        old, new = f"{first.name}/{first.script_name}", f"{run.name}/{run.script_name}"
        if run.script not in seen and difflib.SequenceMatcher(None, first.script, run.script).quick_ratio() > 0.5:
            seen.append(run.script)
            lines = difflib.unified_diff(first.script, run.script, old, new, n=1, lineterm="")
            yield from map(printable, ["", *lines])


def curves(run: History, x: str, y: str) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    """A run's lines in a plot, as (setting, points): one from its log, and one for each setting of its scores."""
    if x in ("guidance", "steps"):
        for setting, scores in run.grouped(but=x):
            last = max(score["step"] for score in scores)
            points = [(score[x], score.get(y)) for score in scores if score["step"] == last]
            yield setting | {"at step": last}, sorted(point for point in points if None not in point)
        return
    logged = Curve()
    for line in run.log:
        if isinstance(line.get(y), int | float):
            logged.add(line[x], line[y])
    yield {}, logged.points
    x_at = {line["step"]: line[x] for line in run.log}
    for setting, scores in run.grouped():
        points = [(score["step"] if x == "step" else x_at.get(score["step"]), score.get(y)) for score in scores]
        yield setting, sorted(point for point in points if None not in point)


def _draw(axes: Any, runs: list[History], x: str, y: str, legend: bool) -> None:
    """A run has a colour, and a setting a marker. A label names only what tells its line from the others."""
    lines = [(n, run, *curve) for n, run in enumerate(runs) for curve in curves(run, x, y) if curve[1]]
    settings = [setting for _, _, setting, _ in lines if setting]
    varying = {name for setting in settings for name in setting if setting[name] != settings[0][name]}
    markers: dict[str, str] = defaultdict(lambda: "osD^v<>P"[len(markers) % 8])
    for number, run, setting, points in lines:
        words = _words({name: value for name, value in setting.items() if name in varying})
        if settings and not setting:
            words = "in training"
        label = textwrap.fill(f" {run.name}: {words}" if words else f" {run.name}", 70)
        marker = markers[words] if setting or len(points) < 2 else None
        axes.plot(*zip(*points, strict=True), color=f"C{number}", marker=marker, label=label)
    axes.set(xlabel="sampling steps" if x == "steps" else x, ylabel=y)
    if legend and lines:
        axes.legend(fontsize="small")


def plot(runs: list[History], cfg: Config, output: files.Output) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    lines = (line for run in runs for line in (*run.log, *run.scores))
    numeric = dict.fromkeys(name for line in lines for name, value in line.items() if isinstance(value, int | float))
    known = [y for y in numeric if any(points for run in runs for x in cfg.x for _, points in curves(run, x, y))]
    wanted = cfg.y or [y for y in ("loss", "fid") if y in known] or ["fid"]
    if missing := [y for y in wanted if y not in known]:
        others = f"They have: {', '.join(known)}." if known else "Score them with common.eval_fid first."
        raise UserError(f"--y {missing[0]}: these runs have no such values against --x {' '.join(cfg.x)}. {others}")
    with rc_context({"text.parse_math": False}):  # a folder's name is not TeX
        figure = Figure(figsize=(5 * len(cfg.x), 3.5 * len(wanted)), layout="constrained")
        for y, row in zip(wanted, figure.subplots(len(wanted), len(cfg.x), sharex="col", squeeze=False), strict=True):
            for x, axes in zip(cfg.x, row, strict=True):
                _draw(axes, runs, x, y, legend=x == cfg.x[0] or x in ("guidance", "steps"))
        with output.writing() as partial:
            figure.savefig(partial, format="png", dpi=150, metadata={"Software": output.mark})


@backend.command
def main() -> None:
    cfg = parse(Config)
    output = files.Output(Path(cfg.out), "compare")
    suffix = output.path.suffix.lower()
    if not cfg.runs or not cfg.x or (cfg.out and suffix not in (".png", *tables.SUFFIXES)):
        raise UserError("Give one run folder or more, and any --out a name that ends in .png, .md, .csv or .tex.")
    if suffix != ".png" and (cfg.y or cfg.x != Config.x):
        notice("--x and --y are ignored without an --out that ends in .png.")
    if cfg.out:
        output.check()
    runs = [History(name) for name in cfg.runs]
    print(table(runs), *script_changes(runs), sep="\n")
    if suffix == ".png":
        plot(runs, cfg, output)
    elif cfg.out:
        with output.writing() as partial:
            partial.write_text(table(runs).as_file(suffix, output.mark), "utf-8", newline="")


if __name__ == "__main__":
    main()
