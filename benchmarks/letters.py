"""Whether augmentation leaks: train on upright letters F, and count the samples that are mirrored or turned.

python -m benchmarks.letters --out runs/letters
"""

from pathlib import Path

import numpy as np
import tyro
from PIL import Image, ImageDraw, ImageOps

from benchmarks.harness import python
from common.pretrained import load

TURN = 15  # degrees. A move turns a picture by 14 on average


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


def is_upright(picture: Image.Image) -> bool:
    """Whether the upright letter fits it better than any that is mirrored or turned."""
    upright = letter(60, 88, 14)
    poses = [
        each.rotate(angle, expand=True)
        for each in (upright, ImageOps.mirror(upright))
        for angle in (0, TURN, -TURN, 2 * TURN, -2 * TURN, 90, 180, 270)
    ]
    return bool(np.argmin([np.square(outline(picture) - outline(pose)).sum() for pose in poses]) == 0)


def main(out: Path = Path("runs/letters"), seed: int = 0, init_from: str = "", max_steps: int = 1350) -> None:
    write_letters(out / "data", 300)
    real = [Image.open(path) for path in (out / "data").iterdir()]
    flags = ("--seed", str(seed), "--max_steps", str(max_steps), "--init_from", init_from, "--sample_every", "0")
    python("train_dit.py", "--data", str(out / "data"), "--output_dir", str(out / "run"), *flags)
    for name, pictures in {
        "training pictures": real,
        "those, mirrored": list(map(ImageOps.mirror, real)),
        f"those, turned by {TURN} degrees": [each.rotate(TURN, Image.Resampling.BICUBIC) for each in real],
        "samples": load(out / "run").images(1000),
    }.items():
        print(f"{name}: {1 - np.mean(list(map(is_upright, pictures))):.1%} are mirrored or turned")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
