"""What a run tells its user: log lines, scores, grids and trackers. All processes report, and the main one writes."""

import math
import shlex
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import filter_trackers
from PIL import Image
from torch import Tensor

from common import backend, checkpoint, logs
from common.config import RunConfig
from common.data.base import Data
from common.errors import UserError, brief, notice, redact, require
from common.run.saving import RunState

_PLOT_INTERVAL = 30  # the least number of seconds between two plots of the loss


class Reporter:
    """Keeps the means, scores and times of a run, and hands them to its logs and trackers.

    What must outlast a resume goes into `state`. `flops` is the work for one training sample.
    """

    def __init__(self, cfg: RunConfig, accelerator: Accelerator, state: RunState, step: int, flops: float) -> None:
        self.cfg = cfg
        self.accelerator = accelerator
        self.state = state
        self.flops = flops
        self.meters = logs.Meters(state["meters"])
        self.pending: dict[str, Any] = {}  # host values for this step's log line
        self.grid_file: Path | None = None  # the latest preview
        self.grid_is_public = False  # it shows nothing of the data
        self._collected_at = time.perf_counter()
        self._collected_step = step
        self._plotted_at = -math.inf
        self._logs: logs.Logs | None = None  # only the main process has these two
        self._trackers: Trackers | None = None

    def open(self, settings: dict[str, Any], step: int) -> None:
        """Open the log and the trackers, which go on from `step`."""

        def start_logs() -> None:
            self._logs = logs.Logs(Path(self.cfg.output_dir), step, self.cfg.max_steps)
            backend.at_exit(self._logs.close)
            if self.cfg.log_with:
                self._trackers = Trackers(self.accelerator, settings, self.state["id"], step)
                backend.at_exit(self._trackers.close)

        backend.on_main(start_logs)

    @property
    def _writer(self) -> logs.Logs:
        assert self._logs, "only the main process writes"
        return self._logs

    def start(self) -> None:
        """Start the clock and the progress bar."""
        self._collected_at = time.perf_counter()
        if self._logs:
            self._logs.open_bar()

    def advance(self, is_last: bool) -> None:
        if self._logs:
            self._logs.advance(is_last)

    def add_scores(self, step: int, scores: dict[str, float | None]) -> None:
        self.pending |= scores
        self.state["scores"] |= scores
        texts = [f"{name} {value:.4g}" for name, value in scores.items() if value is not None]
        notice(f"step {step}: {', '.join(texts)}")

    def add_grid(self, step: int, images: Tensor, columns: int, public: bool) -> None:
        self.grid_file = backend.on_main(lambda: self._writer.write_grid(logs.grid(images, columns), step))
        self.grid_is_public = public
        if self._trackers:
            self._trackers.write_grid(logs.grid(images, columns), step)

    def collect(self, step: int, alone: bool = False) -> float:
        """Bring the meters and the time up to this step, and return the steps per second since the last call.

        A run that breaks off collects `alone`, without the other processes.
        """
        self.meters.collect(alone)
        now = time.perf_counter()
        seconds = now - self._collected_at
        steps = step - self._collected_step
        self.state["seconds"] += seconds
        self._collected_at = now
        self._collected_step = step
        return steps / seconds

    def write_line(self, step: int, lr: float, steps_per_second: float, data: Data | None) -> None:
        """Write one line of log.jsonl, with the means since the last one."""
        cfg = self.cfg
        record: dict[str, Any] = {"step": step, "loss": None, **self.meters.pop_means(), "lr": lr}
        if data and data.size:
            record["epoch"] = step * cfg.batch_size / data.size
        record["samples_per_second"] = steps_per_second * cfg.batch_size
        if self.flops:
            record["flops_per_second"] = record["samples_per_second"] * self.flops
        record["seconds"] = self.state["seconds"]
        record["seconds_left"] = (cfg.max_steps - step) / steps_per_second
        record["peak_memory_mb"] = backend.peak_memory_mb(self.accelerator.device)
        if skipped := self.state.pop("skipped_updates", 0):
            record["skipped_updates"] = skipped
        if data:
            skips, tallies = zip(*backend.gather((set(data.skipped), data.tally)), strict=True)
            skipped_files = Counter(skipped_files=len(set().union(*skips)))
            record |= sum(tallies, skipped_files)  # a sum of Counters leaves out zeros
            data.tally.clear()
        record |= self.pending
        self.pending = {}
        self.state["scores"]["loss"] = record["loss"]
        backend.on_main(lambda: self._writer.write(record))
        if self._trackers:
            self._trackers.write(record)

    def plot(self) -> None:
        """Draw the loss again, unless that was done a moment ago."""
        if self._logs and time.monotonic() > self._plotted_at + _PLOT_INTERVAL:
            self._logs.plot()
            self._plotted_at = time.monotonic()

    def close(self, step: int, complete: bool, interrupted: bool) -> None:
        """Close the logs, and tell the user where the run is and what to do next."""
        if not self._logs:
            return
        self._logs.close()
        if self._trackers:
            self._trackers.close()
        self._logs.plot()
        folder = Path(self.cfg.output_dir)
        print(f"Step {step:,} of {self.cfg.max_steps:,} is in {checkpoint.step_folder(folder, step)}.")
        if self.grid_file:
            print(f"Images: {self.grid_file}")
        if not complete:
            print("To go on, run the same command again" + ("." if interrupted else " without --stop_at."))
        elif self.grid_file:
            print(f"Next: python -m common.sample {shlex.quote(str(folder))} --out samples.png")
            print(f"      python -m common.eval_fid {shlex.quote(str(folder))}")


# ------------------------------------------------------------------------------------------------------------- trackers


def check_trackers(names: tuple[str, ...]) -> None:
    """Refuse a --log_with that names an unknown tracker, or one that is not installed."""
    for name in names:
        if name in ("tensorboard", "wandb"):
            require(name, f"--log_with {name}")
        try:
            available = filter_trackers([name], logging_dir=".")
        except ValueError as error:
            raise UserError(f"--log_with {name}: {brief(error)}") from None
        if not available:
            raise UserError(f"--log_with {name}: that tracker is not installed. Run: pip install {name}")


class Trackers:
    """Sends a run's numbers and grids to the trackers of --log_with, which go on from `step`."""

    def __init__(self, accelerator: Accelerator, settings: dict[str, Any], run_id: str, step: int) -> None:
        folder = Path(settings["output_dir"])
        accelerator.project_configuration.set_directories(str(folder))
        accelerator.log_with = filter_trackers(list(settings["log_with"]), str(folder))
        options = {
            "tensorboard": {"purge_step": step + 1},
            "wandb": {"id": run_id, "resume": "allow", "dir": str(folder), "name": folder.resolve().name},
        }
        scalars = {
            name: value if isinstance(value, int | float | str) else str(value) for name, value in settings.items()
        }
        with mock.patch.object(sys, "argv", list(map(redact, sys.argv))):  # W&B records the command
            accelerator.init_trackers("generative-scripts", scalars, options)
        self._trackers = list(accelerator.trackers)
        for tracker in self._trackers:
            if tracker.name == "wandb":  # its own step cannot go back, so it would drop those that a resume takes again
                tracker.tracker.define_metric("*", step_metric="step")

    def write(self, record: dict[str, Any]) -> None:
        values = {name: value for name, value in record.items() if name != "step" and value is not None}
        for tracker in self._trackers:
            if tracker.name == "wandb":
                tracker.log(values | {"step": record["step"]})
            else:
                tracker.log(values, step=record["step"])

    def write_grid(self, grid: Image.Image, step: int) -> None:
        for tracker in self._trackers:
            if tracker.name == "tensorboard":
                tracker.log_images({"samples": np.array(grid)[None]}, step=step, dataformats="NHWC")
            elif tracker.name == "wandb":
                tracker.log({"samples": require("wandb", "--log_with wandb").Image(grid), "step": step})
            elif tracker.name == "swanlab":
                tracker.log_images({"samples": [grid]}, step=step)
            elif hasattr(tracker, "log_images"):
                tracker.log_images({"samples": grid}, step=step)

    def close(self) -> None:
        while self._trackers:
            self._trackers.pop().finish()
