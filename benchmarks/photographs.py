"""Today's default DiT run beside that of release fbf1690, on photographs, as judged by two networks.

python -m benchmarks.photographs --data CIFAR10 --features runs/judge
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
import tyro
from torch import Tensor

from benchmarks.harness import python
from benchmarks.quality import Point, plot, read_log
from common import backend, checkpoint, files, generate, pretrained
from common.config import DataConfig
from common.data import open_data, open_held_out
from common.evaluation.features import load_features
from common.evaluation.scoring import Scorer
from common.interfaces import Data, Request, Sampling

RIVALS = {  # the script, a quarter of its default steps, and the samplers of which it gets the best
    "release": ("tests/releases/fbf1690/train_dit.py", 500, ("shifted", "multistep", "euler", "sde")),
    "today": ("train_dit.py", 450, ("shifted",)),
}
DINO = "facebook/dinov2-small"


def stored(path: Path, images: Tensor | None = None) -> Data:
    """uint8 pictures as a data set, written first if they are given."""
    if images is not None:
        with files.atomic(path) as partial, open(partial, "wb") as file:
            np.savez(file, images.permute(0, 2, 3, 1).numpy())
    return open_data(DataConfig(data=str(path)), train=False)


def pixels(data: Data) -> Tensor:
    return torch.cat([batch.x for _, batch in data.shares(1000) if batch])


class Judges:
    """The classifier compares 1,000 samples with all test images, and DINOv2 every second with every fifth."""

    def __init__(self, data: str, features: str, folder: Path) -> None:
        self.folder, self.features, test = folder, features, open_held_out(DataConfig(data=data))
        assert test, f"{data} has no test split"
        fifths = folder / "test.npz"
        self.references = {features: test, DINO: stored(fifths, None if fifths.exists() else pixels(test)[::5])}
        self.scorer = cache(lambda name: Scorer(load_features(name), self.references[name], "test", 1000, 10))

    def samples(self, run: Path, step: int, sampler: str) -> Data:
        if (path := self.folder / f"{run.name}_{step}_{sampler}.npz").exists():
            return stored(path)
        loaded = pretrained.load(checkpoint.step_folder(run, step))
        sampling = generate.resolve(loaded.generator(), loaded.space, Sampling(sampler=sampler))
        labels = loaded.space.labels_at((torch.arange(1000) + 0.5) / 1000)
        rounds = generate.pictures(Request(loaded.generator(), loaded.space, sampling, 0, labels), 1000, batch_size=25)
        return stored(path, torch.cat([images for images, _ in rounds]))

    def distance(self, run: Path, step: int, sampler: str, dino: bool = False) -> float:
        path, key = self.folder / "distances.json", f"{run.name} {step} {sampler}{' DINOv2' * dino}"
        known = files.read_json(path) if path.exists() else {}
        if key not in known:
            samples = self.samples(run, step, sampler)
            samples = stored(self.folder / "half.npz", pixels(samples)[::2]) if dino else samples
            known[key] = self.scorer(DINO if dino else self.features).of_data(samples)["fid"]
            files.write_json(path, known)
        print(f"{key}: FD {known[key]:.2f}", flush=True)
        return known[key]


def race(data: str, features: str, seeds: int = 2, threads: int = 1, folder: Path = Path("runs/photographs")) -> None:
    """Whatever is already in `folder` is reused. Seed 0 picks the release's sampler, and is scored along the way."""
    backend.connect("no", threads)
    folder, curves, rows = folder.resolve(), {}, []
    judges = Judges(data, features, folder)
    for name, (script, quarter, samplers) in RIVALS.items():
        for seed in range(seeds):
            run, end = folder / f"{name}_{seed}", 4 * quarter
            if not checkpoint.step_folder(run, end).exists():
                flags = ("--seed", seed, "--threads", threads, "--keep_every", quarter)
                python(script, "--data", data, "--output_dir", run, *flags)
            seconds = {line["step"]: line["seconds"] for line in read_log(run)}
            if seed == 0:
                best = min(samplers, key=lambda sampler: judges.distance(run, end, sampler))
                steps = range(quarter, end + 1, quarter)
                curves[f"{name}, {best}"] = [Point(seconds[n], judges.distance(run, n, best), n) for n in steps]
            ours, dino = (judges.distance(run, end, best, dino) for dino in (False, True))
            rows.append(f"| {name} | {seed} | {seconds[end]:,.0f} | {best} | {ours:.2f} | {dino:.0f} |")
    print("\n| run | seed | seconds | sampler | FD | FD, DINOv2 |\n|---|---|---|---|---|---|", *rows, sep="\n")
    plot(curves, folder / "photographs.png")


if __name__ == "__main__":
    tyro.cli(race, use_underscores=True)
