"""How much sooner the default DiT reaches the FD that each tuned baseline has after 6 minutes on one CPU core.

python -m benchmarks.race

Whatever is already in its folder is reused, so it can be stopped, and two of them can share the work by --only.
"""

import functools
import math
import resource
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from benchmarks.curves import Point, plot, time_to_reach
from benchmarks.harness import python
from benchmarks.judges import Judges, sample
from common import backend, files, open_data, pretrained
from common.config import DataConfig
from common.interfaces import Sampling

Name = Literal["default", "paper", "unet"]
NETWORKS = ("classifier", "DINOv2")
_QUIET = "--sample_every 0 --num_workers 0"


@dataclass
class Race:
    data: str = ""
    """Small images with classes. Unset, the bundled Fashion-MNIST, which the baselines' flags suit."""
    features: str = ""
    """A run of examples/train_classifier.py. Unset, one is trained."""
    paper: str = "--batch_size 32 --lr 2e-3 --lr_schedule wsd --warmup_steps 50 --max_grad_norm 1 --no_flip"
    """The tuned flags of train_dit.py --recipe paper."""
    unet: str = "--widths 32 64 64 --layers 1 --lr 2e-3 --warmup_steps 100"
    """Those of benchmarks.unet."""
    samplers: tuple[str, ...] = ("ddpm 100", "ddpm 50", "dpm 20")
    """A baseline's seed 0 tries these, and each network then takes the one that it scores best."""
    steps: tuple[int, ...] = (100, 200, 400, 800)
    """Lengths of our runs. Each is a whole run, with its own decay."""
    minutes: float = 6
    seeds: int = 2
    num: int = 1000
    only: tuple[Name, ...] = ()
    """Train and score just these, and print no summary."""
    folder: Path = Path("runs/race")

    def remembered(self, key: str, work: Callable[[], Any]) -> Any:
        if not (path := self.folder / f"{key}.json").exists():
            files.write_json(path, {"value": work()})
            print(f"{key}: {files.read_json(path)['value']}", flush=True)
        return files.read_json(path)["value"]

    def train(self, name: Name, run: str, steps: int, seed: int = 0) -> float:
        """The CPU seconds of the whole command, from its start."""
        command = {
            "default": f"train_dit.py {_QUIET}", "paper": f"train_dit.py {_QUIET} --recipe paper {self.paper}",
            "unet": f"-m benchmarks.unet {self.unet}",
        }[name]  # fmt: skip

        def work() -> float:
            shutil.rmtree(out := self.folder.resolve() / run, ignore_errors=True)  # a resume would be timed too short
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            flags = ("--data", self.data, "--output_dir", out, "--max_steps", steps, "--seed", seed, "--threads", 1)
            python(*command.split(), *flags)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

        return self.remembered(f"{run} seconds", work)

    @functools.cached_property
    def judges(self) -> Judges:
        classifier = self.features or str(self.folder.resolve() / "classifier")
        if not self.features:
            python("examples/train_classifier.py", "--data", self.data, "--output_dir", classifier)
        return Judges(classifier, open_data(DataConfig(data=self.data), train=False))

    def distance(self, run: str, network: str, sampler: str = "") -> float:
        def work() -> dict[str, float]:
            name, _, steps = sampler.partition(" ")
            asked = Sampling(int(steps), sampler=name) if name else Sampling()
            return self.judges(sample(pretrained.load(self.folder / run), self.num, asked))

        return self.remembered(f"{run} {sampler} FD", work)[network]

    def baseline(self, name: Name) -> dict[str, list[Point]]:
        """For each network, a point for each seed."""
        short, long = (self.train(name, f"{name}_pace_{steps}", steps) for steps in (10, 110))
        steps = 10 + math.ceil((60 * self.minutes - short) / max(long - short, 1) * 100)
        seconds = {f"{name}_{seed}": self.train(name, f"{name}_{seed}", steps, seed) for seed in range(self.seeds)}
        points = {}
        for network in NETWORKS:
            best = min(self.samplers, key=functools.partial(self.distance, f"{name}_0", network))
            points[network] = [Point(taken, self.distance(run, network, best), steps) for run, taken in seconds.items()]
        return points

    def ours(self) -> dict[str, list[list[Point]]]:
        """For each network, a curve for each seed."""

        def point(network: str, seed: int, steps: int) -> Point:
            run = f"default_{steps}_{seed}"
            return Point(self.train("default", run, steps, seed), self.distance(run, network), steps)

        return {
            network: [[point(network, seed, steps) for steps in self.steps] for seed in range(self.seeds)]
            for network in NETWORKS
        }


@backend.command
def main() -> None:
    race = tyro.cli(Race, use_underscores=True, description=__doc__)
    backend.connect(threads=1)
    names = race.only or ("default", "paper", "unet")
    results: dict[str, Any] = {name: race.ours() if name == "default" else race.baseline(name) for name in names}
    if race.only:
        return
    ours = results.pop("default")
    print("\n| baseline | features | its seconds | its FD | our seconds to that FD | sooner |\n" + "|---" * 6 + "|")
    for network, curves in ours.items():
        for name, found in results.items():
            reached = [time_to_reach(goal.distance, curve) for goal, curve in zip(found[network], curves, strict=True)]
            columns = [[f"{goal.seconds:,.0f}" for goal in found[network]]]
            columns += [[f"{goal.distance:.1f}" for goal in found[network]], [f"{each:,.0f}" for each in reached]]
            sooner = statistics.mean(goal.seconds for goal in found[network]) / statistics.mean(reached)
            print(f"| {name} | {network} | {' | '.join(map('; '.join, columns))} | {sooner:.1f}× |")
    lines = {f"default, seed {seed}": curve for seed, curve in enumerate(ours["classifier"])}
    plot(lines | {name: found["classifier"] for name, found in results.items()}, race.folder / "race.png")


if __name__ == "__main__":
    main()
