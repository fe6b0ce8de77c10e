"""Compare runs: their settings, scripts and scores in a table, or their curves in a plot.

python -m common.compare runs/a runs/b --out table.tex
python -m common.compare runs/a runs/b --out curves.png --y loss val_loss
python -m common.compare runs/ablation/* --mean_over seed --x guidance --out guidance.pdf
"""

import contextlib
import difflib
import json
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import tyro

from common import backend, files, migration, privacy
from common.config import LAUNCH, parse
from common.errors import UserError, notice, printable
from common.logs import Curve
from common.tables import SUFFIXES, Mean, Table, rounded

Row = dict[str, Any]
_PLOTS = (".png", ".pdf")
_TRAINING_AXES = ("step", "seconds")
_SAMPLING_AXES = ("guidance", "steps", "num_samples")
_BEST = {"val_loss": min, "val_mse": min, "val_psnr": max, "held_out_l1": min, "fid": min}  # of a log's scores
_FIGURES = ("fid", "fid_spread", "kid", "precision", "recall", "copy_rate")  # of the scores in scores.jsonl
_SCORES = ("fid in training", *_BEST, *_FIGURES)  # the columns that hold scores
# Beside the sampling settings, these flags and these fields of a line in scores.jsonl decide a score.
_SCORE_FLAGS = ("protocol", "resolution", "labels", "prompts", "prompt_file", "data", "condition_data")
_SCORE_FIELDS = ("weights", "seed", "num_samples", "reference", "features", "measure", "edited_script")
_SETTING = ("sampler", "steps", "guidance", "guidance_interval", *_SCORE_FLAGS, *_SCORE_FIELDS)
_NO_COLUMN = {*LAUNCH, "warm_again", "chosen"} - {"mixed_precision"}  # settings that do not tell variants apart


@dataclass
class Config:
    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders."""
    out: str = ""
    """x.md, x.csv or x.tex for the table, or x.png or x.pdf for a plot."""
    mean_over: str = ""
    """A training flag, such as seed. Runs that differ only in it give one mean, with its sample std and their count."""
    x: tuple[str, ...] = _TRAINING_AXES
    """What to plot against: step or seconds; a score's guidance, steps or num_samples; or any numeric training flag."""
    y: tuple[str, ...] = ()
    """A table's scores, or a plot's values from log.jsonl or scores.jsonl. Unset, all scores, or the loss and FID."""


def _records(path: Path) -> Iterator[Row]:
    if path.is_file():
        with open(path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a line that is being written, or was cut short
                    yield json.loads(line)


def _words(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in setting.items() if value is not None)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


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

    def setting(self, score: Mapping[str, Any]) -> Row:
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

    def grouped(self, but: str = "") -> list[tuple[Row, list[Row]]]:
        """The scores grouped by setting, in which `but` may vary. Of a score that was repeated, the last one counts."""
        settings = {}
        groups: dict[str, dict[Any, Any]] = defaultdict(dict)
        for score in self.scores:
            setting = self.setting(score)
            value = setting.pop(but, None)
            settings[_words(setting)] = setting
            groups[_words(setting)][score["step"], value] = score | {but: value}
        return [(settings[words], list(scores.values())) for words, scores in groups.items()]


def variants(runs: list[History], without: Iterable[str] = ()) -> list[Row]:
    """What tells each run from the others: its script, the flags that differ, and the step at which it is paused."""
    names = dict.fromkeys(name for run in runs for name in run.settings if name not in {*_NO_COLUMN, *without})
    differing = [name for name in names if len({str(run.settings.get(name)) for run in runs}) > 1]
    rows = []
    for run in runs:
        row: Row = {}
        if other_scripts := [other.script_name for other in runs if other.script != run.script]:
            row["script"] = run.script_name
            if run.script_name in other_scripts:  # it was edited between the runs
                row["script"] += f" {files.digest(run.script)[:6]}"
        row |= {f"--{name}": run.settings.get(name) for name in differing}
        step = run.log[-1].get("step") if run.log else None
        rows.append(row | {"paused at": None if step == run.settings.get("max_steps") else step})
    return rows


def check_mean_over(runs: list[History], flag: str) -> None:
    """Refuse a flag that the runs do not vary, and a run that would count twice in a mean."""
    values = [str(run.settings.get(flag)) for run in runs]
    if len(set(values)) < 2:
        flags = [name[2:] for name in variants(runs)[0] if name.startswith("--")]
        hint = f"They differ in: {', '.join(flags)}." if flags else "Give several runs that do."
        raise UserError(f"--mean_over {flag}: these runs do not differ in a training flag of that name. {hint}")
    seen: dict[tuple[str, str], History] = {}
    for run, variant, value in zip(runs, variants(runs, [flag]), values, strict=True):
        twin = seen.setdefault((_words(variant), value), run)
        if twin is not run:
            raise UserError(f"{twin.name} and {run.name} are one variant with the same --{flag}. Leave one out.")


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Each path's last part, or as many of its last parts as it takes to tell them all apart."""
    parts = {path: PurePath(path).parts for path in paths}
    count = 1
    while len({split[-count:] for split in parts.values()}) < len(set(parts.values())):
        count += 1
    return {path: str(PurePath(*split[-count:])) for path, split in parts.items()}


def for_paper(rows: list[Row]) -> list[Row]:
    """The rows as a paper would print them: with headings in words, and a short name in the place of each path."""
    rows = [dict(row) for row in rows]
    for name in {name for row in rows for name in row}:
        texts = [row[name] for row in rows if row.get(name) and isinstance(row[name], str)]
        is_private = any(privacy.public(name.lstrip("-"), text) != text for text in texts)
        if is_private or name in ("run", "reference", "prompt_file"):
            short = short_names(texts)
            for row in rows:
                if row.get(name) in texts:
                    row[name] = short[row[name]]
    return [{heading(name): value for name, value in row.items()} for row in rows]


def heading(name: str) -> str:
    """A name as a paper would print it: val_psnr becomes val PSNR, and --seed becomes training seed."""
    words = name.removeprefix("--").split("_")
    if name.startswith("--") and name[2:] in _SETTING:
        words.insert(0, "training")
    if name == "seed":
        words.insert(0, "sampling")
    return " ".join(word.upper() if word in ("fid", "kid", "mse", "psnr", "l1") else word for word in words)


# --------------------------------------------------------------------------------------------------------------- tables


def table_rows(runs: list[History], mean_over: str) -> list[Row]:
    """A row for each run, or with `mean_over` each variant, and each setting of a score, at its best checkpoint."""
    groups = defaultdict(list)
    for run, variant in zip(runs, variants(runs, [mean_over]), strict=True):
        label = variant if mean_over else {"run": run.name} | variant
        training: Row = {"seconds": round(run.log[-1].get("seconds", 0)) if run.log else 0}
        for name, best_of in _BEST.items():
            logged = [line[name] for line in run.log if line.get(name) is not None]
            training["fid in training" if name == "fid" else name] = best_of(logged, default=None)
        for setting, scores in run.grouped() or [({}, [{}])]:
            best = min(scores, key=lambda score: score.get("fid") or 0)
            figures = {"at step": best.get("step")} | {name: best.get(name) for name in _FIGURES}
            groups[_words(label), _words(setting)].append(label | {"n": None} | training | setting | figures)
    return [_mean_row(rows) if mean_over else rows[0] for rows in groups.values()]


def _mean_row(rows: list[Row]) -> Row:
    """The row of a variant. A score that any of its runs lacks stays empty, so that `n` is true of every cell."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    means = {name: None if None in values else Mean.of(values) for name, values in columns.items() if name in _SCORES}
    return rows[0] | means | {
        "n": len(rows),
        "seconds": round(Mean.of(columns["seconds"]).mean),
        "at step": sorted(set(columns["at step"])),
        "fid_spread": None,  # the std between runs takes its place
    }  # fmt: skip


def table(rows: list[Row], suffix: str, scores: tuple[str, ...]) -> Table:
    """The rows as a file of that suffix has them, or else the terminal. If `scores` names any, only those stay."""
    known = [name for name in dict.fromkeys(_SCORES) if any(row.get(name) is not None for row in rows)]
    if missing := [name for name in scores if name not in (*known, "seconds")]:
        others = f"They have: {', '.join(known)}." if known else "Score them with common.eval_fid first."
        raise UserError(f"--y {missing[0]}: these runs have no such score for a table. {others}")
    left_out = {*_SCORES, "seconds"} - set(scores) if scores else set()
    rows = [{name: value for name, value in row.items() if name not in left_out} for row in rows]
    always = ["run", "n", *known]
    if suffix == ".csv":
        return Table.of([dict(_with_std_columns(row)) for row in rows], always)
    for name in set(known) - left_out:
        column = [row.get(name) for row in rows]
        if suffix or any(isinstance(cell, Mean) for cell in column):
            for row, text in zip(rows, rounded(column), strict=True):
                row[name] = text
    if suffix:
        return Table.of(for_paper(rows), list(map(heading, always)))
    return Table.of(rows, always)


def _with_std_columns(row: Row) -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, Mean):
            yield name, value.mean
            yield f"{name}_std", None if math.isnan(value.std) else value.std
        else:
            yield name, value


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


# ---------------------------------------------------------------------------------------------------------------- plots


def points(run: History, x: str, y: str) -> Iterator[tuple[Row, Any, Any, Any]]:
    """A run's points as (setting, position, x, y), of which x or y may be None. The log's have an empty setting.

    Other runs' points are averaged with those of the same position. That is x itself, or else the step.
    """
    logged = [line for line in run.log if _is_number(line.get(y))]
    if x in _TRAINING_AXES:
        yield from (({}, line["step"], line[x], line[y]) for line in logged)
        x_at = {line["step"]: line[x] for line in run.log}
        for setting, scores in run.grouped():
            for score in scores:
                yield setting, score["step"], score["step"] if x == "step" else x_at.get(score["step"]), score.get(y)
    elif x in _SAMPLING_AXES:
        for setting, scores in run.grouped(but=x):
            last = max(score["step"] for score in scores)
            latest = [score for score in scores if score["step"] == last]
            yield from ((setting | {"at step": last}, score[x], score[x], score.get(y)) for score in latest)
    else:  # a training flag, against which a run has only its last values
        value = run.settings.get(x)
        yield from (({}, value, value, line[y]) for line in logged[-1:])
        for setting, scores in run.grouped():
            yield setting, value, value, max(scores, key=lambda score: score["step"]).get(y)


def line_names(runs: list[History], x: str, mean_over: str) -> list[str]:
    """Each run's name in a legend. Runs of the same name make one line."""
    if x not in (*_TRAINING_AXES, *_SAMPLING_AXES):  # a line joins runs that differ in that training flag
        return [_words(row) for row in for_paper(variants(runs, [mean_over, x]))]
    if mean_over:
        return [_words(row) for row in for_paper(variants(runs, [mean_over]))]
    short = short_names(run.name for run in runs)
    return [short[run.name] for run in runs]


def _draw(axes: Any, runs: list[History], x: str, y: str, mean_over: str) -> None:
    """A run or variant has a colour, and a setting a marker. A label names only what tells its line from the others."""
    names = line_names(runs, x, mean_over)
    drawn = [
        (name, setting, position, point)
        for name, run in zip(names, runs, strict=True)
        for setting, position, *point in points(run, x, y)
        if None not in point
    ]
    settings = [setting for _, setting, _, _ in drawn if setting]
    varying = {key for setting in settings for key in setting if setting[key] != settings[0][key]}
    lines: dict[tuple[str, str], dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for name, setting, position, point in drawn:
        words = _words({key: value for key, value in setting.items() if key in varying}) if setting else "in training"
        lines[name, words][position].append(point)

    markers: dict[str, str] = defaultdict(lambda: "osD^v<>P"[len(markers) % 8])
    for (name, words), line in lines.items():
        means, stds = Curve(), Curve()  # which thin a long log
        for position in sorted(line):
            across, value = (Mean.of(values) for values in zip(*line[position], strict=True))
            means.add(across.mean, value.mean)
            stds.add(across.mean, value.std)
        label = ": ".join(filter(None, [name, words if settings else ""]))
        if mean_over:
            label += f" (n = {' or '.join(map(str, sorted({len(group) for group in line.values()})))})"
        is_curve = words == "in training" and x in _TRAINING_AXES and len(line) > 1
        axes.errorbar(
            *zip(*means.points, strict=True),
            yerr=[std for _, std in stds.points] if mean_over else None,
            errorevery=math.ceil(len(stds.points) / 25),
            capsize=3,
            color=f"C{list(dict.fromkeys(names)).index(name)}",
            marker=None if is_curve else markers[words],
            label=textwrap.fill(f" {label}", 70),  # without the space, a name that begins with _ would be hidden
        )
    axes.set(xlabel="sampling steps" if x == "steps" else heading(x), ylabel=heading(y))


def plot(runs: list[History], cfg: Config, output: files.Output) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    flags = [name for name in runs[0].settings if all(_is_number(run.settings.get(name)) for run in runs)]
    for x in cfg.x:
        if x not in (*_TRAINING_AXES, *_SAMPLING_AXES, *flags):
            choices = ", ".join((*_TRAINING_AXES, *_SAMPLING_AXES))
            raise UserError(f"--x {x} is no numeric flag of all these runs. Give one, such as lr, or {choices}.")
        if x == cfg.mean_over:
            raise UserError(f"--x {x} cannot also be --mean_over, which averages it away.")
    lines = (line for run in runs for line in (*run.log, *run.scores))
    numeric = dict.fromkeys(name for line in lines for name, value in line.items() if _is_number(value))
    known = [y for y in numeric if any(None not in p for run in runs for x in cfg.x for p in points(run, x, y))]
    wanted = cfg.y or [y for y in ("loss", "fid") if y in known] or ["fid"]
    if missing := [y for y in wanted if y not in known]:
        others = f"They have: {', '.join(known)}." if known else "Score them with common.eval_fid first."
        raise UserError(f"--y {missing[0]}: these runs have no such values against --x {' '.join(cfg.x)}. {others}")

    # A folder's name is not TeX, and publishers refuse the Type 3 fonts that a PDF would have.
    with rc_context({"text.parse_math": False, "pdf.fonttype": 42}):
        figure = Figure(figsize=(5 * len(cfg.x), 3.5 * len(wanted)), layout="constrained")
        for y, row in zip(wanted, figure.subplots(len(wanted), len(cfg.x), sharex="col", squeeze=False), strict=True):
            for x, axes in zip(cfg.x, row, strict=True):
                _draw(axes, runs, x, y, cfg.mean_over)
                has_labels = any(label.strip() for label in axes.get_legend_handles_labels()[1])
                if has_labels and (x == cfg.x[0] or x not in _TRAINING_AXES):
                    axes.legend(fontsize="small")
        with output.writing() as partial, open(partial, "wb") as file:
            if output.path.suffix.lower() == ".pdf":
                figure.savefig(file, format="pdf", metadata={"CreationDate": None})
                file.write(f"%{output.mark}".encode())  # a comment, since its metadata lies at neither end
            else:
                figure.savefig(file, format="png", dpi=150, metadata={"Software": output.mark})


@backend.command
def main() -> None:
    cfg = parse(Config)
    output = files.Output(Path(cfg.out), "compare")
    suffix = output.path.suffix.lower()
    if not cfg.runs or not cfg.x or (cfg.out and suffix not in (*_PLOTS, *SUFFIXES)):
        raise UserError("Give one run folder or more, and any --out a name that ends in .png, .pdf, .md, .csv or .tex.")
    if suffix not in _PLOTS and cfg.x != Config.x:
        notice("--x is ignored without an --out that ends in .png or .pdf.")
    if cfg.out:
        output.check()
    runs = [History(name) for name in cfg.runs]
    if cfg.mean_over:
        check_mean_over(runs, cfg.mean_over)
    rows = table_rows(runs, cfg.mean_over)
    print(table(rows, "", () if suffix in _PLOTS else cfg.y), *script_changes(runs), sep="\n")
    if suffix in _PLOTS:
        plot(runs, cfg, output)
    elif cfg.out:
        with output.writing() as partial:
            partial.write_text(table(rows, suffix, cfg.y).as_file(suffix, output.mark), "utf-8", newline="")


if __name__ == "__main__":
    main()
