"""Show what a script would make of some data. Nothing is trained.

python -m common.inspect photos --out grid.png
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro

from common import backend, files
from common.config import ConditionConfig, DataConfig, parse
from common.data import open_data, open_split
from common.data.base import Data, Unreadable, collate
from common.errors import UserError, printable
from common.generate.sampling import captioned
from common.logs import grid
from common.rng import Rng


@dataclass(kw_only=True)
class Config(ConditionConfig, DataConfig):
    data: tyro.conf.Positional[str] = ""
    """Anything that --data takes. Unset, bundled Fashion-MNIST."""
    json: bool = False
    """Print one JSON object on standard output."""
    out: str = ""
    """x.png: a grid of samples as the model would see them, with their classes, captions and conditioning images."""


def describe(data: Data, cfg: Config) -> dict[str, Any]:
    """What --json prints. A stream's `count` is None, and so is a split's size, unless it is short enough to count."""
    splits: dict[str, int | None] = {"train": data.size}
    unusable = {}
    for name in data.other_splits:
        try:
            other = open_split(dataclasses.replace(cfg, conditional=False), name)
        except UserError as error:
            other = None
            unusable[name] = str(error)
        splits[name] = other.size if other else 0
    reasons = data.reasons()
    return {
        "count": None if data.is_stream else data.size, "kind": data.noun,
        "shape": list(data.space.shape), "classes": list(data.space.classes),
        "class_counts": list(data.space.class_counts), "splits": splits, "value_range": cfg.value_range,
        "skipped": reasons.total(), "skipped_because": dict(reasons.most_common()), "unusable_splits": unusable,
    }  # fmt: skip


def write_grid(data: Data, output: files.Output) -> None:
    """Write a random subset of the samples, with the crops and flips of training."""
    chances = Rng(0, "inspect", positions=range(48)).uniform(5).numpy()
    examples = []
    for record, chance in zip(data.selection(len(chances), spread=True), chances, strict=False):
        try:
            examples.append(data.read(record, chance))
        except Unreadable as error:
            data.skip(*error.args)
    if not examples:
        raise data.nothing_readable()
    raw = collate(examples)
    batch = data.prepare(raw, torch.device("cpu"))
    space = data.space
    images = space.codec.to_uint8(batch.x, batch.context)
    if space.condition_shape:  # each conditioning image goes on the left of its sample
        images = torch.cat([side.expand(-1, 3, -1, -1) for side in (raw.context.partner, images)], dim=3)
    if space.text:
        images = captioned(images, [space.text.as_read(caption) for caption in raw.context.text])
    elif space.classes:
        images = captioned(images, [space.classes[label] for label in batch.labels])
    output.save_image(grid(images, 8))


def show(summary: dict[str, Any]) -> None:
    def counted(count: int | None) -> str:
        return "a stream" if count is None else f"{count:,}"

    print(f"{summary['kind']}: " + ", ".join(f"{name} {counted(count)}" for name, count in summary["splits"].items()))
    for name, reason in summary["unusable_splits"].items():
        print(f"  {printable(name)} cannot be used: {printable(reason)}")
    print("shape: " + " x ".join(map(str, summary["shape"])))
    if summary["kind"] == "images":
        print("black and white: {:g} and {:g}".format(*summary["value_range"] or (0, 255)))
    print(f"classes: {len(summary['classes']):,}")
    for index, name in enumerate(summary["classes"]):
        share = f": {summary['class_counts'][index]:,}" if summary["class_counts"] else ""
        print(f"  {index:>4}  {printable(name)}{share}")
    print(f"skipped: {summary['skipped']:,}")
    for reason, count in summary["skipped_because"].items():
        print(f"  {count:>4,}  {printable(reason)}")


@backend.command
def main() -> None:
    cfg = parse(Config)
    if cfg.out and not cfg.out.lower().endswith(".png"):
        raise UserError(f"--out {cfg.out} must end in .png.")
    output = files.Output(Path(cfg.out), "inspect")
    if cfg.out:
        output.check(files.inputs_of(cfg))
    data = open_data(cfg, flag="DATA")
    if cfg.out:
        write_grid(data, output)
    summary = describe(data, cfg)
    if cfg.json:
        print(json.dumps(summary))
    else:
        show(summary)


if __name__ == "__main__":
    main()
