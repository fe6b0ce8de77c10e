"""A run's means and grids, and where they go: log.jsonl, samples/, loss.png and the progress bar."""

import contextlib
import datetime
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from common import files
from common.backend import flush, gather, to_device
from common.errors import UserError, brief, notice, progress

_MAX_POINTS = 2000  # of a curve, so that a long log takes flat memory


class Logs:
    """Writes a run's log, grids and plot, on the main process. Opening it drops whatever was logged after `step`."""

    def __init__(self, folder: Path, step: int, total: int) -> None:
        self.folder = folder
        self.step = step
        self.total = total
        self._bar = tqdm(disable=True)
        self._times: list[float] = []  # at the ends of the first steps, until the rest has been estimated
        self._losses = Curve()
        self._val_losses = Curve()
        self._fids = Curve()
        path = folder / "log.jsonl"
        with files.atomic(path) as partial, open(partial, "wb") as kept, open(path, "a+b") as old:
            old.seek(0)
            for line in old:
                with contextlib.suppress(ValueError, KeyError, TypeError):  # a line cut short by a kill
                    record = json.loads(line)
                    if record["step"] <= step:
                        self._add_to_curves(record)
                        kept.write(line.rstrip() + b"\n")

    def _add_to_curves(self, record: dict[str, Any]) -> None:
        for name, curve in (("loss", self._losses), ("val_loss", self._val_losses), ("fid", self._fids)):
            if record.get(name) is not None:
                curve.add(record["step"], record[name])

    def open_bar(self) -> None:
        self._bar = progress("training", self.total, "steps", initial=self.step)
        self._times = [time.perf_counter()]

    def advance(self, is_last: bool) -> None:
        """Count a step. After the first few, say how long the rest will take.

        The bar's own estimate counts the first step, which may have been spent compiling. This one leaves it out.
        """
        self._bar.update()
        if not self._times:
            return
        self._times.append(time.perf_counter())
        durations = np.diff(self._times)
        if is_last or len(durations) == 10 or durations[1:].sum() > 30:
            per_step = np.median(durations[1:] if len(durations) > 1 else durations)
            seconds = min(per_step * (self.total - self.step), 1e13)  # a timedelta holds little more
            notice(f"Expected time: {datetime.timedelta(seconds=round(seconds))}, without previews and scores.")
            self._times = []

    def write(self, record: dict[str, Any]) -> None:
        self._add_to_curves(record)
        try:
            with open(self.folder / "log.jsonl", "a") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise UserError(
                f"Could not write {self.folder / 'log.jsonl'}: {brief(error)}. Free space and resume."
            ) from None
        loss = "not finite" if record.get("loss") is None else f"{record['loss']:.4g}"
        self._bar.set_postfix_str(f"loss {loss}, {record['samples_per_second']:.0f} samples/s", refresh=False)

    def write_grid(self, image: Image.Image, step: int) -> Path:
        path = self.folder / "samples" / f"step_{step:07d}.png"
        with files.atomic(path) as partial:
            image.save(partial, "PNG")
        return path

    def plot(self) -> None:
        """Draw loss.png, with the validation loss and FID if the run has them."""
        from matplotlib.figure import Figure

        points = self._losses.points
        figure = Figure(figsize=(6, 3.5))
        figure.subplots_adjust(left=0.15, bottom=0.15, right=0.88 if self._fids.points else 0.97, top=0.95)
        axes = figure.add_subplot(xlabel="step", ylabel="loss")
        if points:
            steps, losses = zip(*points, strict=True)
            axes.plot(steps, losses, marker="." if len(points) < 30 else None, label="training")
            if 0 < 10 * min(losses) < max(losses):
                axes.set_yscale("log")
        if self._val_losses.points:
            axes.plot(*zip(*self._val_losses.points, strict=True), "C2.-", label="held out")
            axes.legend()
        if self._fids.points:
            scores = axes.twinx()
            scores.plot(*zip(*self._fids.points, strict=True), "C1o-")
            scores.set_ylabel("FID", color="C1")
        with files.atomic(self.folder / "loss.png") as partial:
            figure.savefig(partial, format="png", dpi=100)

    def close(self) -> None:
        self._bar.close()


class Curve:
    """A line with a bounded number of points. Each is the mean of equally many, which doubles when the line is full."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []
        self._per_point = 1
        self._count = 0  # of the values in the next point so far
        self._sums = (0.0, 0.0)

    def add(self, x: float, y: float) -> None:
        self._count += 1
        self._sums = (self._sums[0] + x, self._sums[1] + y)
        if self._count == self._per_point:
            self.points.append((self._sums[0] / self._count, self._sums[1] / self._count))
            self._count = 0
            self._sums = (0.0, 0.0)
        if len(self.points) == _MAX_POINTS:
            self.points = np.reshape(self.points, (-1, 2, 2)).mean(axis=1).tolist()
            self._per_point *= 2


def grid(images: Tensor, columns: int) -> Image.Image:
    """Lay out uint8 (N, C, H, W) images as one."""
    from torchvision.utils import make_grid

    return Image.fromarray(make_grid(images, nrow=columns, padding=2, pad_value=128).permute(1, 2, 0).numpy())


# ---------------------------------------------------------------------------------------------------------------- means


class Meters:
    """Means over microbatches, processes and steps. Sums stay on the device until they are asked for."""

    def __init__(self, totals: dict[str, list[float]]) -> None:
        self.totals = totals  # name -> [sum, count], over all processes
        self._on_device: dict[str, Tensor] = {}

    def add(self, name: str, value: Tensor) -> None:
        """Add the mean of `value` to a sum, unless it is not finite."""
        value = value.detach().float().mean()
        finite = value.isfinite()
        if name not in self._on_device:
            self._on_device[name] = to_device(torch.zeros(2), value.device)
        self._on_device[name] = self._on_device[name] + torch.stack([torch.where(finite, value, 0.0), finite.float()])

    def has_finite(self, name: str) -> bool:
        """Say whether any of the collected values of that name was finite."""
        return name in self.totals and self.totals[name][1] > 0

    def collect(self, alone: bool = False) -> None:
        """Add the device's sums to `totals`. Every process must call it, or one `alone` for its own sums."""
        flush()
        local = {name: value.cpu().tolist() for name, value in self._on_device.items()}
        by_process = [local] if alone else gather(local)
        for sums in by_process:
            for name, (total, count) in sums.items():
                before = self.totals.get(name, [0.0, 0.0])
                self.totals[name] = [before[0] + total, before[1] + count]
        self._on_device = {}

    def pop_means(self) -> dict[str, float | None]:
        """Return the collected means, and start again. None stands for a value that was never finite."""
        means = {name: total / count if count else None for name, (total, count) in self.totals.items()}
        self.totals.clear()
        return means


def exact_mean(batches: Iterable[Tensor]) -> Tensor:
    """Return the float64 mean over the first dimension of all batches of all processes, however they are split."""
    total = np.zeros(())
    count = 0
    for values in batches:
        total = total + values.float().cpu().double().sum(dim=0).numpy()
        count += len(values)
    totals, counts = zip(*gather((total, count)), strict=True)
    return torch.tensor(sum(totals) / sum(counts) if sum(counts) else np.nan)
