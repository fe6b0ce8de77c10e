"""Where a run's numbers and images go: log.jsonl, loss.png and the progress bar."""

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


class Meters:
    """Means over microbatches, processes and steps. Sums stay on the device until they are asked for."""

    def __init__(self, totals: dict[str, list[float]]) -> None:
        self.totals = totals  # name -> [sum, count], over all processes
        self._on_device: dict[str, Tensor] = {}

    def add(self, name: str, value: Tensor) -> None:
        value = value.detach().float().mean()
        finite = value.isfinite()
        if name not in self._on_device:
            self._on_device[name] = to_device(torch.zeros(2), value.device)
        self._on_device[name] = self._on_device[name] + torch.stack([torch.where(finite, value, 0.0), finite.float()])

    def collect(self, alone: bool = False) -> None:
        """Move the sums into `totals`. Every process must call it, or one `alone` for its own sums."""
        flush()
        own = {name: value.cpu().tolist() for name, value in self._on_device.items()}
        for sums in [own] if alone else gather(own):
            for name, (total, count) in sums.items():
                before = self.totals.get(name, [0.0, 0.0])
                self.totals[name] = [before[0] + total, before[1] + count]
        self._on_device = {}

    def pop_means(self) -> dict[str, float | None]:
        """None stands for a value that was never finite."""
        means = {name: total / count if count else None for name, (total, count) in self.totals.items()}
        self.totals.clear()
        return means


def exact_mean(batches: Iterable[Tensor]) -> Tensor:
    """The float64 mean over the first dimension of all batches of all processes, however they are split."""
    total, count = np.zeros(()), 0
    for values in batches:
        total, count = total + values.float().cpu().double().sum(dim=0).numpy(), count + len(values)
    totals, counts = zip(*gather((total, count)), strict=True)
    return torch.tensor(sum(totals) / sum(counts) if sum(counts) else np.nan)


def grid(images: Tensor, columns: int) -> Image.Image:
    """uint8 (N, C, H, W) as one image."""
    from torchvision.utils import make_grid

    return Image.fromarray(make_grid(images, nrow=columns, padding=2, pad_value=128).permute(1, 2, 0).numpy())


class Curve:
    """A line of at most 2,000 points. Each is the mean of equally many, and that number doubles when needed."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []
        self._each, self._count, self._sums = 1, 0, (0.0, 0.0)

    def add(self, x: float, y: float) -> None:
        self._count, self._sums = self._count + 1, (self._sums[0] + x, self._sums[1] + y)
        if self._count == self._each:
            self.points.append((self._sums[0] / self._each, self._sums[1] / self._each))
            self._count, self._sums = 0, (0.0, 0.0)
        if len(self.points) == 2000:
            self.points, self._each = np.reshape(self.points, (-1, 2, 2)).mean(axis=1).tolist(), 2 * self._each


class Logs:
    """The main process's writers. Opening them drops whatever was logged after `step`."""

    def __init__(self, folder: Path, step: int, total: int) -> None:
        self.folder, self.step, self.total = folder, step, total
        self._bar = tqdm(disable=True)
        self._times: list[float] = []  # at the ends of the first steps
        self._losses, self._val_losses, self._fids = Curve(), Curve(), Curve()
        path = folder / "log.jsonl"
        with files.atomic(path) as partial, open(partial, "wb") as kept, open(path, "a+b") as old:
            old.seek(0)
            for line in old:
                with contextlib.suppress(ValueError, KeyError, TypeError):  # a line cut short by a kill
                    if (record := json.loads(line))["step"] <= step:
                        self._note(record)
                        kept.write(line.rstrip() + b"\n")

    def _note(self, record: dict[str, Any]) -> None:
        for name, curve in (("loss", self._losses), ("val_loss", self._val_losses), ("fid", self._fids)):
            if record.get(name) is not None:
                curve.add(record["step"], record[name])

    def open_bar(self) -> None:
        self._bar = progress("training", self.total, "steps", initial=self.step)
        self._times = [time.perf_counter()]

    def advance(self, last: bool) -> None:
        """Count a step. After the first few, say how long the rest will take."""
        self._bar.update()
        if not self._times:
            return
        self._times.append(time.perf_counter())
        seconds = np.diff(self._times)
        if last or len(seconds) == 10 or seconds[1:].sum() > 30:  # the first step may have been spent compiling
            expected = np.median(seconds[1:] if len(seconds) > 1 else seconds) * (self.total - self.step)
            notice(
                f"Expected time: {datetime.timedelta(seconds=round(min(expected, 1e13)))}, without previews and scores."
            )
            self._times = []

    def write(self, record: dict[str, Any]) -> None:
        self._note(record)
        try:
            with open(self.folder / "log.jsonl", "a") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise UserError(
                f"Could not write {self.folder / 'log.jsonl'}: {brief(error)}. Free space and resume."
            ) from None
        loss = "not finite" if record.get("loss") is None else f"{record['loss']:.4g}"
        self._bar.set_postfix_str(f"loss {loss}, {record['samples_per_second']:.0f} samples/s", refresh=False)

    def write_grid(self, picture: Image.Image, step: int) -> Path:
        path = self.folder / "samples" / f"step_{step:07d}.png"
        with files.atomic(path) as partial:
            picture.save(partial, "PNG")
        return path

    def plot(self) -> None:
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
