"""Time each script beside a baseline, on whatever device is here, and print a table.

python -m benchmarks
python -m benchmarks --only dit decode
"""

from typing import Literal

import tyro
from accelerate import PartialState

from benchmarks import commands, peers, steps
from benchmarks.harness import print_table

Measure = Literal[
    "dit", "tae", "get", "speedup", "overhead", "lora", "students", "startup", "decode", "batches", "checksums",
    "sampling", "scoring", "latents", "tables",
]  # fmt: skip
MEASURES = {
    "dit": steps.dit, "tae": steps.tae, "get": steps.get, "speedup": steps.speedup, "overhead": steps.overhead,
    "lora": steps.lora, "students": steps.students, "startup": commands.startup, "decode": commands.decode,
    "batches": commands.batches, "checksums": commands.checksums, "sampling": peers.sampling, "scoring": peers.scoring,
    "latents": peers.latents, "tables": peers.tables,
}  # fmt: skip


def main(only: tuple[Measure, ...] = (), turns: int = 7) -> None:
    """Nothing else should be running.

    Args:
        turns: How often ours and the baseline alternate.
    """
    on_cpu = PartialState().device.type == "cpu"
    print_table(row for name in only or MEASURES for row in MEASURES[name](on_cpu, turns))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
