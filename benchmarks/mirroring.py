"""Whether augmentation shows in samples: train on sets that face one way, and count the samples that do not.

python -m benchmarks.mirroring

Each set is learned from scratch, and by fine-tuning a model that has seen both ways. Each is done with the default
--augment, or for LoRA, whose default is none, with 0.2; and again with --augment 0. Finished runs are reused.
"""

import functools
import itertools
from pathlib import Path

import numpy as np
import tyro
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from benchmarks.curves import read_log
from benchmarks.harness import python
from common import open_data
from common.config import DataConfig
from common.pretrained import load

TURN = 15  # degrees. Augmentation turns an image by 14 on average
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


def letters() -> list[Image.Image]:
    """300 upright letters F."""
    random = np.random.default_rng(0)
    images = [Image.new("L", (28, 28)) for _ in range(300)]
    for image in images:
        mask = letter(*random.integers([12, 18, 2], [18, 26, 4]).tolist())
        corner = random.integers(1, 28 - np.array(mask.size)).tolist()
        image.paste(int(random.integers(130, 256)), corner, mask)
    return images


def outline(image: Image.Image) -> np.ndarray:
    """What is bright, at one size."""
    mask = image.convert("L").point(lambda value: 255 * (value > 70))
    return np.asarray(mask.crop(mask.getbbox()).resize((16, 16), Image.Resampling.BILINEAR)) / 255


def tilt(image: Image.Image) -> float:
    """Degrees by which its edges are off the horizontal and the vertical."""
    down, right = np.gradient(np.asarray(image.convert("L").filter(ImageFilter.GaussianBlur(1)), float))
    edges = right + 1j * down
    return abs(float(np.angle((edges**4 / (np.abs(edges) ** 2 + 1e-9)).sum(), deg=True))) / 4


@functools.cache
def poses() -> np.ndarray:
    """(8, letters, 16, 16): letters of many proportions, upright first, and then by quarter turns and mirrored."""
    sizes = itertools.product(range(12, 19, 2), range(18, 27, 2), range(2, 5))
    upright = np.stack([outline(letter(*size)) for size in sizes])
    return np.stack([np.rot90(each, turns, (1, 2)) for each in (upright, upright[..., ::-1]) for turns in range(4)])


def is_wrong_letter(image: Image.Image) -> bool:
    """Whether it is turned, or another pose clearly fits it better than the upright one."""
    errors = np.square(poses() - outline(image)).mean(axis=(2, 3)).min(axis=1)
    return tilt(image) > TURN / 2 or errors[1:].min() <= min(WORST_FIT, errors[0] / MARGIN)


def shaft_side(image: Image.Image) -> float:
    """From -1 to 1, as the top of a boot lies on the left or on the right."""
    left, right = (half.sum() for half in np.hsplit(np.asarray(image, float)[:12], 2))
    return (right - left) / (right + left + 1)


def boots() -> list[Image.Image]:
    """200 of Fashion-MNIST's ankle boots, with the toe on the left."""
    data = open_data(DataConfig(), train=False)
    images = (Image.fromarray(each.x[0]) for each in map(data.read, data.records()) if each.label == 9)
    return [image for image in images if shaft_side(image) > 0.6][:200]


def is_wrong_boot(image: Image.Image) -> bool:
    return shaft_side(image) < -0.3


SETS = {"boots": (boots, is_wrong_boot), "letters": (letters, is_wrong_letter)}


def main(out: Path = Path("runs/mirroring"), sets: tuple[str, ...] = tuple(SETS)) -> None:
    out = out.resolve()
    python("train_dit.py", "--flip", "--output_dir", out / "source")
    tuning = ("--init_from", out / "source")
    ways = {"scratch": ((), ()), "full": (tuning, ()), "lora": ((*tuning, "--lora", 8), ("--augment", 0.2))}
    for name in sets:
        make, is_wrong = SETS[name]
        real = make()
        np.savez(out / f"{name}.npz", np.array(real))
        mirrored = [ImageOps.mirror(image) for image in real]
        flagged = [np.mean([is_wrong(each) for each in images]) for images in (real, mirrored)]
        print(f"{name}: the test flags {flagged[0]:.1%} of the real ones, and {flagged[1]:.1%} of their mirror images")
        for way, (flags, augmenting) in ways.items():
            for label, augment in (("with", augmenting), ("without", ("--augment", 0))):
                run = out / f"{name}_{way}_{label}"
                python("train_dit.py", "--data", out / f"{name}.npz", *flags, *augment, "--output_dir", run)
                share = np.mean([is_wrong(image) for image in load(run).images(1000)])
                print(f"  {way}, {label}: {share:.1%} wrong, val_loss {read_log(run)[-1]['val_loss']:.4f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
