"""Time each script beside a peer, on whatever device is here, and print a table.

python -m benchmarks
python -m benchmarks --only dit decode
"""

from typing import Literal

import torch
import tyro
from accelerate import PartialState

from benchmarks import commands, steps

MEASURES = {
    "dit": steps.dit, "tae": steps.tae, "get": steps.get, "speedup": steps.speedup, "overhead": steps.overhead,
    "startup": commands.startup, "decode": commands.decode,
}  # fmt: skip


def main(
    only: tuple[Literal["dit", "tae", "get", "speedup", "overhead", "startup", "decode"], ...] = (), turns: int = 7
) -> None:
    """Ours and the peer alternate `turns` times. Nothing else should be running."""
    device = PartialState().device
    rows = [row for name in only or MEASURES for row in MEASURES[name](device.type == "cpu", turns)]
    hardware = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{device.type}, {torch.get_num_threads()} threads"
    )
    print(f"\ntorch {torch.__version__} on {hardware}. Speed is the peer's time over ours: median (least-most).\n")
    print("| measure | peer | ours, s | peer, s | speed | note |\n|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
