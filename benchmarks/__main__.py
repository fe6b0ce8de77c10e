"""Time each script beside a peer, on whatever device is here, and print a table.

python -m benchmarks
python -m benchmarks --only dit decode
python -m benchmarks --data FASHION_MNIST --features runs/classifier --runs runs/dit runs/speedup
"""

import sys
from pathlib import Path
from typing import Literal

import tyro
from accelerate import PartialState

from benchmarks import commands, quality, steps
from benchmarks.harness import print_table

MEASURES = {
    "dit": steps.dit, "tae": steps.tae, "get": steps.get, "speedup": steps.speedup, "overhead": steps.overhead,
    "startup": commands.startup, "decode": commands.decode, "checksums": commands.checksums,
}  # fmt: skip


def main(
    only: tuple[Literal["dit", "tae", "get", "speedup", "overhead", "startup", "decode", "checksums"], ...] = (),
    turns: int = 7,
    data: str = "",
    features: str = "",
    runs: tuple[Path, ...] = (),
) -> None:
    """Nothing else should be running.

    Args:
        turns: How often ours and the peer alternate.
        data: With --features, adds the time to quality on this data: about 90 minutes on a CPU.
        features: A classifier run, for distances.
        runs: With both of those, adds the sampling speed of students. The first run is their teacher.
    """
    if bool(data) != bool(features) or (runs and not data):
        sys.exit("error: --data and --features go together, and --runs needs both.")
    on_cpu = PartialState().device.type == "cpu"
    rows = [row for name in only or MEASURES for row in MEASURES[name](on_cpu, turns)]
    if runs:
        rows += quality.sampling(data, features, runs)
    if data:
        rows += quality.race(data, features, minutes=30 if on_cpu else 5)
    print_table(rows)


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
