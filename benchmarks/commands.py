"""Start-up times, JPEG decoding, and checksums."""

import io
import itertools
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.harness import Row, in_turns, python
from common import backend, files, open_data
from common.checkpoint import Snapshot
from common.config import DataConfig, RunConfig
from common.data.decoding import Decoder
from common.data.loader import Loader

FIRST_STEP = """
import os, runpy, sys
import common.run
common.run.Run._finish_step = lambda self: os._exit(0)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def startup(on_cpu: bool, turns: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        python(
            "train_dit.py", "--max_steps", 1, "--sample_every", 0, "--no_compile", "--output_dir", f"{folder}/teacher"
        )
        teacher = ("--teacher", f"{folder}/teacher")
        for name, flags in {"dit": (), "tae": (), "speedup": teacher, "get": (*teacher, "--num_pairs", 10)}.items():
            script = f"train_{name}.py"
            imports, usage, first = in_turns(
                min(turns, 3), partial(python, "-c", "import torch, accelerate"), partial(python, script, "--help"),
                partial(python, "-c", FIRST_STEP, script, *flags, "--no_compile", "--output_dir", f"{folder}/{name}"),
            )  # fmt: skip
            for what, seconds in ((" --help", usage), (" to the end of step 1", first)):
                yield Row(
                    script + what,
                    "import torch, accelerate",
                    seconds,
                    imports,
                    f"{np.median(np.divide(seconds, imports)):.2f} times as long",
                )


def photo(seed: int) -> bytes:
    """A 500x375 JPEG with detail at every scale, of about the size of ImageNet's."""
    random = np.random.default_rng(seed)
    octaves = [
        Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize((500, 375), Image.Resampling.BICUBIC)
        for n in (4, 16, 64, 256)
    ]
    buffer = io.BytesIO()
    Image.fromarray(np.mean([np.asarray(octave) for octave in octaves], axis=0).astype(np.uint8)).save(
        buffer, "JPEG", quality=95
    )
    return buffer.getvalue()


def _decode_all(decoder: Decoder, paths: list[str]) -> list[np.ndarray]:
    return [np.ascontiguousarray(decoder(path, path)) for path in paths]


def decode(on_cpu: bool, turns: int) -> Iterator[Row]:
    from torchvision import datasets, transforms

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "a").mkdir()
        paths = [f"{folder}/a/{i}.jpg" for i in range(100)]
        for i, path in enumerate(paths):
            Path(path).write_bytes(photo(i))
        for size in (256, 64):
            crop = [
                transforms.Resize(size, transforms.InterpolationMode.BICUBIC),
                transforms.CenterCrop(size),
                transforms.PILToTensor(),
            ]
            baseline, decoder = (
                datasets.ImageFolder(folder, transforms.Compose(crop)),
                Decoder((3, size, size), quick=True),
            )
            ours, theirs = in_turns(turns, partial(_decode_all, decoder, paths), partial(list, baseline))
            yield Row(f"decode 100 JPEGs of 500x375 to {size} px, one core", "torchvision's ImageFolder", ours, theirs)


def batches(on_cpu: bool, turns: int) -> Iterator[Row]:
    """A second epoch of 50,000 JPEGs of 32 px, beside a first. The note has what all processes hold more after it."""

    def held() -> int:
        family = [psutil.Process(), *psutil.Process().children()]
        return sum(process.memory_full_info().pss for process in family) + os.fstat(kept.descriptor).st_blocks * 512

    def spent() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in (psutil.Process(), *psutil.Process().children()))

    with tempfile.TemporaryDirectory() as folder:
        Image.open(io.BytesIO(photo(0))).resize((32, 32)).save(first := Path(folder, "0.jpg"))
        for index in range(1, 50_000):
            os.link(first, Path(folder, f"{index}.jpg"))
        for backend.job.workers in (0, 2, 8):
            data: Any = open_data(DataConfig(data=folder))
            loader, kept = Loader(data, RunConfig(batch_size=512), range(1, 1000)), data._decoded
            loader.share(8)  # each worker has started
            memory, times = held(), [spent()]
            for step in (78, 118, 188):  # the middle stretch holds the end of the first epoch
                loader.share(step)
                times.append(spent())
            note = f"memory grew by {(held() - memory) / (50_000 * 3 * 32 * 32):.2f} of the pixels"
            loader.close()
            before, _, after = np.diff(times) / 70
            yield Row(
                f"CPU time for 512 images, {backend.job.workers} workers", "the first epoch", [after], [before], note
            )


def checksums(on_cpu: bool, turns: int) -> Iterator[Row]:
    """On as many values as DiT-S's weights, EMA and momentum, in the temporary folder's file system."""
    tensors = {part: {str(i): torch.randn(1536, 384) for i in range(56)} for part in ("model", "ema", "optimizer")}
    with tempfile.TemporaryDirectory() as folder:
        names = (Path(folder, str(number)) for number in itertools.count())
        ours, saves = in_turns(
            turns,
            lambda: list(map(files.checksum, tensors.values())),
            lambda: Snapshot({"settings": {}, "space": {}}, tensors, {}).write(next(names)),
        )
    yield Row("checksums of 400 MB", "the whole save", ours, saves, f"{np.median(np.divide(ours, saves)):.0%} of it")
