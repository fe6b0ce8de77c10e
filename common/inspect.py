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
    """`count` is None for a stream, and so is that of a split, unless it is short enough to be counted."""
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


def draw(data: Data, output: files.Output) -> None:
    """A random part of the samples, with the crops and flips of training."""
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
    pictures, classes = data.space.codec.to_uint8(batch.x, batch.context), data.space.classes
    if data.space.condition_shape:  # on the left
        pictures = torch.cat([each.expand(-1, 3, -1, -1) for each in (raw.context.partner, pictures)], dim=3)
    if text := data.space.text:
        pictures = captioned(pictures, list(map(text.as_read, raw.context.text)))
    elif classes:
        pictures = captioned(pictures, [classes[label] for label in batch.labels])
    output.save_image(grid(pictures, 8))


def show(found: dict[str, Any]) -> None:
    def counted(count: int | None) -> str:
        return "a stream" if count is None else f"{count:,}"

    print(f"{found['kind']}: " + ", ".join(f"{name} {counted(count)}" for name, count in found["splits"].items()))
    for name, reason in found["unusable_splits"].items():
        print(f"  {printable(name)} cannot be used: {printable(reason)}")
    print("shape: " + " x ".join(map(str, found["shape"])))
    if found["kind"] == "images":
        print("black and white: {:g} and {:g}".format(*found["value_range"] or (0, 255)))
    print(f"classes: {len(found['classes']):,}")
    for index, name in enumerate(found["classes"]):
        share = f": {found['class_counts'][index]:,}" if found["class_counts"] else ""
        print(f"  {index:>4}  {printable(name)}{share}")
    print(f"skipped: {found['skipped']:,}")
    for reason, count in found["skipped_because"].items():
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
        draw(data, output)
    found = describe(data, cfg)
    if cfg.json:
        print(json.dumps(found))
    else:
        show(found)


if __name__ == "__main__":
    main()
