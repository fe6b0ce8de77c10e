"""--log_with: a run's numbers and pictures, sent to Accelerate's trackers too."""

import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import filter_trackers
from PIL import Image

from common.errors import UserError, brief, redact, require


def check_trackers(names: tuple[str, ...]) -> None:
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
    """The main process's. They go on from `step`."""

    def __init__(self, accelerator: Accelerator, settings: dict[str, Any], run_id: str, step: int) -> None:
        folder = Path(settings["output_dir"])
        accelerator.project_configuration.set_directories(str(folder))
        accelerator.log_with = filter_trackers(list(settings["log_with"]), str(folder))
        options = {
            "tensorboard": {"purge_step": step + 1},
            "wandb": {"id": run_id, "resume": "allow", "dir": str(folder), "name": folder.resolve().name},
        }
        plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()}
        with mock.patch.object(sys, "argv", list(map(redact, sys.argv))):  # W&B records the command
            accelerator.init_trackers("generative-scripts", plain, options)
        self._trackers = list(accelerator.trackers)
        for tracker in self._trackers:
            if tracker.name == "wandb":  # its own step cannot go back, so it would drop those that a resume takes again
                tracker.tracker.define_metric("*", step_metric="step")

    def write(self, record: dict[str, Any]) -> None:
        values = {k: v for k, v in record.items() if k != "step" and v is not None}
        for tracker in self._trackers:
            if tracker.name == "wandb":
                tracker.log(values | {"step": record["step"]})
            else:
                tracker.log(values, step=record["step"])

    def write_picture(self, picture: Image.Image, step: int) -> None:
        for tracker in self._trackers:
            if tracker.name == "tensorboard":
                tracker.log_images({"samples": np.array(picture)[None]}, step=step, dataformats="NHWC")
            elif tracker.name == "wandb":
                tracker.log({"samples": require("wandb", "--log_with wandb").Image(picture), "step": step})
            elif tracker.name == "swanlab":
                tracker.log_images({"samples": [picture]}, step=step)
            elif hasattr(tracker, "log_images"):
                tracker.log_images({"samples": picture}, step=step)

    def close(self) -> None:
        while self._trackers:
            self._trackers.pop().finish()
