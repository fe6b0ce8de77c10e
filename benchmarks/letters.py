"""Whether augmentation leaks: train on upright letters F, and count the samples that are mirrored or turned.

python -m benchmarks.letters --out runs/letters
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tyro
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from benchmarks.harness import python
from common.pretrained import load

TURN = 15  # degrees. A move turns a picture by 14 on average
WORST_FIT = 0.1  # a mean squared error, above which a shape is no F
MARGIN = 3  # times better than the upright pose. At 1, a run with --augment 0 has 1.35% of turned letters


def letter(width: int, height: int, stroke: int) -> Image.Image:
    mask = Image.new("L", (width, height))
    for box in (
        (0, 0, stroke, height),
        (0, 0, width, stroke),
        (0, height // 2 - 1, 3 * width // 4, height // 2 - 1 + stroke),
    ):
        ImageDraw.Draw(mask).rectangle(box, fill=255)
    return mask


def write_letters(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        mask = letter(*random.integers([12, 18, 2], [18, 26, 4]).tolist())
        place = random.integers(1, 32 - np.array(mask.size)).tolist()
        picture = Image.new("RGB", (32, 32))
        picture.paste(tuple(random.integers(130, 256, 3).tolist()), place, mask)
        picture.save(folder / f"{index}.png")


def outline(picture: Image.Image) -> np.ndarray:
    """What is bright, at one size."""
    mask = picture.convert("L").point(lambda value: 255 * (value > 70))
    return np.asarray(mask.crop(mask.getbbox()).resize((16, 16), Image.Resampling.BILINEAR)) / 255


def tilt(picture: Image.Image) -> float:
    """Degrees by which its edges are off the horizontal and the vertical."""
    down, right = np.gradient(np.asarray(picture.convert("L").filter(ImageFilter.GaussianBlur(1)), float))
    edges = right + 1j * down
    return abs(float(np.angle((edges**4 / (np.abs(edges) ** 2 + 1e-9)).sum(), deg=True))) / 4


@functools.cache
def poses() -> np.ndarray:
    """(8, letters, 16, 16): letters of many proportions, upright first, and then by quarter turns and mirrored."""
    sizes = itertools.product(range(12, 19, 2), range(18, 27, 2), range(2, 5))
    upright = np.stack([outline(letter(*size)) for size in sizes])
    return np.stack([np.rot90(each, turns, (1, 2)) for each in (upright, upright[..., ::-1]) for turns in range(4)])


def reading(picture: Image.Image) -> str:
    """Any shape may be turned. Otherwise it goes by the pose that clearly fits best, if any does."""
    errors = np.square(poses() - outline(picture)).mean(axis=(2, 3)).min(axis=1)
    if tilt(picture) > TURN / 2 or errors[1:].min() <= min(WORST_FIT, errors[0] / MARGIN):
        return "mirrored or turned"
    return "upright" if errors[0] <= WORST_FIT else "malformed"


def main(out: Path = Path("runs/letters"), seed: int = 0, init_from: str = "", max_steps: int = 1350) -> None:
    write_letters(out / "data", 300)
    real = [Image.open(path) for path in (out / "data").iterdir()]
    flags = ("--seed", str(seed), "--max_steps", str(max_steps), "--init_from", init_from, "--sample_every", "0")
    python("train_dit.py", "--data", str(out / "data"), "--output_dir", str(out / "run"), *flags)
    sets: dict[str, Sequence[Image.Image]] = {
        "training pictures": real,
        "those, mirrored": list(map(ImageOps.mirror, real)),
        f"those, turned by {TURN} degrees": [each.rotate(TURN, Image.Resampling.BICUBIC) for each in real],
        "samples": (samples := load(out / "run").images(1000)),
        "samples, mirrored afterwards": list(map(ImageOps.mirror, samples)),
    }
    for name, pictures in sets.items():
        counts = Counter(map(reading, pictures))
        print(f"{name}:", ", ".join(f"{count / len(pictures):.1%} {kind}" for kind, count in counts.most_common()))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
