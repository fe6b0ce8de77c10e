"""Compare runs: the settings in which they differ, their best scores, and their curves.

python -m common.compare runs/a runs/b --out curves.png
"""

import contextlib
import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from common import backend, files
from common.config import parse
from common.errors import UserError
from common.logs import Curve

_BEST = {"fid": min, "val_mse": min, "val_psnr": max, "held_out_l1": min}  # of the scores in a log
_TASK = ("protocol", "resolution", "labels", "prompts", "prompt_file", "data", "condition_data")  # flags of a score


@dataclass
class Config:
    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders."""
    out: str = ""
    """x.png: loss and FID against steps and against time."""


def _records(path: Path) -> Iterator[dict[str, Any]]:
    if path.is_file():
        with open(path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a line that is being written, or was cut short
                    yield json.loads(line)


class History:
    """A run's settings, and each of its measures as (step, value). Scores of different methods are kept apart."""

    def __init__(self, name: str) -> None:
        folder = Path(name).expanduser()
        if not (folder / "log.jsonl").is_file():
            raise UserError(f"{name} is no run: it has no log.jsonl. Give a script's --output_dir.")
        self.name, self.settings = name, files.read_json(folder / "config.json")
        self.loss = {"step": Curve(), "seconds": Curve()}
        self.seconds: dict[int, float] = {}
        self.scores: dict[str, list[tuple[int, float]]] = {}
        for record in _records(folder / "log.jsonl"):
            self.seconds[record["step"]] = record["seconds"]
            for axis, curve in self.loss.items() if record.get("loss") is not None else ():
                curve.add(record[axis], record["loss"])
            for key in _BEST:
                self._add(self._in_training(key), record["step"], record.get(key))
        for score in _records(folder / "scores.jsonl"):
            self._add(self._of_score(score), score["step"], score.get("fid"))

    def _in_training(self, key: str) -> str:
        flags = self.settings
        data = flags.get("data") or flags.get("pairs") or flags.get("teacher") or "the bundled data"
        where = f"{flags.get('fid_ref' if key == 'fid' else 'val_data') or data}"
        where += f" at {flags['resolution']} px" if flags.get("resolution") else ""
        guidance = f", guidance {flags['guidance']:g}" if flags.get("guidance") not in (None, 1) else ""
        if key != "fid":
            return f"{key} on {where}{guidance}"
        count = flags.get("fid_num") or "the usual count"
        return f"fid in training, of {count} against {where} in {flags.get('features')}{guidance}"

    def _of_score(self, score: dict[str, Any]) -> str:
        """All that decides a score but the model and the seed."""
        flags = score.get("flags", {})
        guidance = score.get("guidance") or self.settings.get("guidance", 1)  # a student has it folded in
        task = {name: score.get(name) for name in ("sampler", "steps")} | {name: flags.get(name) for name in _TASK}
        task |= {"guidance": guidance != 1 and guidance, "weights": score.get("weights") == "raw" and "raw"}
        if guidance != 1 and score.get("guidance_interval") not in (None, [], [0, 1]):
            task["guidance_interval"] = score["guidance_interval"]
        method = f"fid of {score.get('num_samples')} against {score.get('reference')} in {score.get('features')}"
        method += "".join(f", {name} {value}" for name, value in task.items() if value)
        return f"{method} #{score.get('measure', '')}"

    def _add(self, measure: str, step: int, value: float | None) -> None:
        if value is not None:
            self.scores.setdefault(measure, []).append((step, value))

    def best(self, measure: str) -> str:
        if measure not in self.scores:
            return ""
        step, value = _BEST[measure.split()[0]](self.scores[measure], key=lambda point: point[1])
        return f"{value:.4g} at {step:,}"


def _tell_apart(runs: list[History]) -> None:
    """A score's name keeps the digest of its network and its reference only where one name has stood for several."""
    digests = Counter(name.rpartition(" #")[0] for name in {name for run in runs for name in run.scores})
    for run in runs:
        short = {name: stem for name in run.scores if (stem := name.rpartition(" #")[0]) and digests[stem] == 1}
        run.scores = {short.get(name, name): points for name, points in run.scores.items()}


def table(runs: list[History]) -> str:
    rows = [["", *(run.name for run in runs)]]
    for name in dict.fromkeys(name for run in runs for name in run.settings if name != "output_dir"):
        if len(set(values := [str(run.settings.get(name, "")) for run in runs])) > 1:
            rows.append([f"--{name}", *values])
    rows.append(["steps", *(f"{max(run.seconds, default=0):,}" for run in runs)])
    rows.append(["seconds", *(f"{max(run.seconds.values(), default=0):,.0f}" for run in runs)])
    for measure in dict.fromkeys(measure for run in runs for measure in run.scores):
        rows.append([f"best {measure}", *(run.best(measure) for run in runs)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def plot(runs: list[History], output: files.Output) -> None:
    """A run has a colour, and a method of scoring a marker. Of several scores at one step, the best is drawn."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    methods = list(dict.fromkeys(measure for run in runs for measure in run.scores if measure.startswith("fid")))
    with rc_context({"text.parse_math": False}):  # a folder's name is not TeX
        figure = Figure(figsize=(10, 7 if methods else 3.5), layout="constrained")
        axes = figure.subplots(1 + bool(methods), 2, sharex="col", squeeze=False)
        for column, axis in enumerate(("step", "seconds")):
            for number, run in enumerate(runs):
                points = run.loss[axis].points
                axes[0, column].plot([x for x, _ in points], [y for _, y in points], f"C{number}", label=f" {run.name}")
                for kind, method in enumerate(methods):
                    lowest = dict(sorted(run.scores.get(method, ()), reverse=True))
                    steps = [step for step in sorted(lowest) if axis == "step" or step in run.seconds]
                    x = steps if axis == "step" else [run.seconds[step] for step in steps]
                    label = f" {run.name}: {textwrap.fill(method, 70)}" if steps and not column else None
                    style = {"color": f"C{number}", "marker": "osD^v"[kind % 5], "label": label}
                    axes[1, column].plot(x, [lowest[step] for step in steps], **style)
            axes[-1, column].set_xlabel(axis)
        for row, name in zip(axes, ("loss", "FID"), strict=False):
            row[0].set_ylabel(name)
            row[0].legend(fontsize="x-small")
        with output.writing() as partial:
            figure.savefig(partial, format="png", dpi=100, metadata={"Software": output.mark})


@backend.command
def main() -> None:
    cfg = parse(Config)
    if not cfg.runs or (cfg.out and not cfg.out.lower().endswith(".png")):
        raise UserError("Give one run folder or more, and for a plot, an --out that ends in .png.")
    output = files.Output(Path(cfg.out), "compare")
    if cfg.out:
        output.check()
    runs = [History(name) for name in cfg.runs]
    _tell_apart(runs)
    print(table(runs))
    if cfg.out:
        plot(runs, output)


if __name__ == "__main__":
    main()
