"""Make a task, train train_dit.py on it, and check the result by program.

python -m benchmarks.conditions shapes
python -m benchmarks.conditions upscale --data CIFAR10 --features runs/classifier
python -m benchmarks.conditions fields
"""

import itertools
import json
import time
from pathlib import Path

import numpy as np
import tyro
from PIL import Image, ImageDraw

from benchmarks.harness import python
from common.config import DataConfig
from common.data import open_data, open_held_out

COLOURS = {
    "red": (220, 30, 30), "green": (30, 180, 30), "blue": (40, 60, 230), "yellow": (240, 220, 30),
    "purple": (160, 40, 200), "white": (240, 240, 240),
}  # fmt: skip
SHAPES = ("circle", "square", "triangle", "cross")
PLACES = {"top left": (8, 8), "top right": (24, 8), "bottom left": (8, 24), "bottom right": (24, 24)}


def train(folder: Path, *flags: object) -> Path:
    """A run that is already there is resumed, so its time is then not the whole."""
    began = time.perf_counter()
    python("train_dit.py", "--output_dir", folder / "run", *flags)
    print(f"Trained in {time.perf_counter() - began:.0f} s.")
    return folder / "run"


def sample(run: Path, *flags: object) -> np.ndarray:
    python("-m", "common.sample", run, "--out", run.parent / "samples.npz", *flags)
    return np.load(run.parent / "samples.npz")["arr_0"]


def outline(shape: str, x: int, y: int, radius: int) -> np.ndarray:
    draw = ImageDraw.Draw(image := Image.new("1", (32, 32)))
    left, top, right, bottom = box = (x - radius, y - radius, x + radius, y + radius)
    if shape == "triangle":
        draw.polygon([(x, top), (right, bottom), (left, bottom)], fill=1)
    elif shape == "cross":
        draw.rectangle((left, y - 1, right, y + 1), fill=1)
        draw.rectangle((x - 1, top, x + 1, bottom), fill=1)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)(box, fill=1)
    return np.asarray(image)


def shapes(folder: Path = Path("runs/shapes"), steps: int = 1000, guidance: float = 2, seed: int = 0) -> None:
    """Captions name a colour, a shape and a place. A sixth of the combinations are never trained on."""
    jitters = list(itertools.product((-1, 0, 1), (-1, 0, 1), (5, 6)))
    drawn = [
        (shape, place, outline(shape, x + dx, y + dy, radius))
        for shape, (place, (x, y)), (dx, dy, radius) in itertools.product(SHAPES, PLACES.items(), jitters)
    ]
    (folder / "data").mkdir(parents=True, exist_ok=True)
    unseen = set()
    for number, ((shape, place, mask), colour) in enumerate(itertools.product(drawn, COLOURS)):
        if (list(COLOURS).index(colour) + SHAPES.index(shape) + 2 * list(PLACES).index(place)) % 6 == 0:
            unseen.add((colour, shape, place))
        else:
            Image.fromarray(mask[..., None] * np.array(COLOURS[colour], np.uint8)).save(folder / f"data/{number}.png")
            (folder / f"data/{number}.txt").write_text(f"a {colour} {shape} at the {place}")
    flags = ("--data", folder / "data", "--text_encoder", "google/flan-t5-small", "--max_steps", steps, "--seed", seed)
    run, asked = train(folder, *flags), sorted(unseen)
    prompts = [f"a {colour} {shape} at the {place}" for colour, shape, place in asked]
    images, masks = (
        sample(run, "--prompts", *prompts, "--num", 160, "--guidance", guidance),
        np.stack([d[2] for d in drawn]),
    )

    def reading(image: np.ndarray) -> tuple[str, ...] | None:
        """What the best-fitting outline shows, if it fits well."""
        lit = image.max(axis=2) > 90
        overlaps = (masks & lit).sum(axis=(1, 2)) / (masks | lit).sum(axis=(1, 2))
        if overlaps.max() < 0.8:
            return None
        colour = min(COLOURS, key=lambda name: np.abs(image[lit].mean(axis=0) - COLOURS[name]).sum())
        return colour, *drawn[overlaps.argmax()][:2]

    right = [reading(image) == wanted for image, wanted in zip(images, itertools.cycle(asked))]
    print(f"{np.mean(right):.0%} of {len(right)} samples of {len(asked)} unseen combinations are right.")


def upscale(data: str, features: str, folder: Path = Path("runs/upscale"), steps: int = 1000, num: int = 1000) -> None:
    """Four times the size, against bicubic enlargement, on the first `num` test images."""

    def shrink(image: Image.Image) -> Image.Image:
        return image.resize((image.width // 4, image.height // 4), Image.Resampling.BICUBIC)

    cfg = DataConfig(data=data)
    for split, dataset in (("train", open_data(cfg)), ("test", open_held_out(cfg))):
        assert dataset and dataset.size, f"{data} needs a test split"
        for row in range(dataset.size if split == "train" else num):
            large = Image.fromarray(dataset.read(row).x.transpose(1, 2, 0))
            versions = {f"large/{split}": large, f"small/{split}": shrink(large)}
            if split == "test":
                versions["bicubic"] = shrink(large).resize(large.size, Image.Resampling.BICUBIC)
            for place, image in versions.items():
                (folder / place).mkdir(parents=True, exist_ok=True)
                image.save(folder / place / f"{row:06d}.png")
    run = train(
        folder, "--data", folder / "large", "--condition_data", folder / "small", "--flip", "--max_steps", steps
    )
    made = sample(run, "--condition_data", folder / "small/test")
    inputs = np.stack([np.asarray(Image.open(path)) for path in sorted((folder / "small/test").iterdir())]).astype(
        float
    )
    error = np.square(np.stack([np.asarray(shrink(Image.fromarray(image))) for image in made]) - inputs).mean()
    print(f"Outputs shrink back to their inputs within {10 * np.log10(255**2 / error):.1f} dB.")
    for name in ("samples.npz", "bicubic"):
        flags = ("--ref", folder / "large/test", "--features", features, "--json")
        print(f"FD of {name}: {json.loads(python('-m', 'common.eval_fid', folder / name, *flags))['fid']:.2f}")


def fields(folder: Path = Path("runs/fields"), steps: int = 400) -> None:
    """Five channels of 32x32, with scales from 1e-6 to 1e5, each blurred by another amount. The last is skewed."""
    frequencies = np.hypot(*np.meshgrid(*[np.fft.fftfreq(32)] * 2))[..., None]
    blur = np.exp(-2 * (np.pi * frequencies * [0.5, 1, 1.5, 2, 4]) ** 2)
    noise = np.random.default_rng(0).normal(size=(2000, 32, 32, 5))
    real = np.fft.ifft2(np.fft.fft2(noise, axes=(1, 2)) * blur, axes=(1, 2)).real
    real /= real.std(axis=(0, 1, 2))
    real[..., 4] = np.exp(real[..., 4] / 2)
    real = (real + [3, -1, 0, 50, 0]) * [1e-6, 1e-3, 1, 1e2, 1e5]
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "fields.npy", real)
    made = sample(train(folder, "--data", folder / "fields.npy", "--max_steps", steps), "--num", 256).astype(float)
    print("| channel | mean | of samples | deviation | of samples | correlation | of samples |\n" + "|---" * 7 + "|")
    for channel in range(5):
        sides = (real[..., channel], made[..., channel])
        rows = [(x.mean(), x.std(), np.corrcoef(x[:, 1:].ravel(), x[:, :-1].ravel())[0, 1]) for x in sides]
        print(
            f"| {channel} | " + " | ".join(f"{value:.3g}" for pair in zip(*rows, strict=True) for value in pair) + " |"
        )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"shapes": shapes, "upscale": upscale, "fields": fields}, use_underscores=True)
