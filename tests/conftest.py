import os
import tempfile

_cache = tempfile.TemporaryDirectory()
os.environ |= {
    "GENERATIVE_SCRIPTS_CACHE": _cache.name,
    "HF_DATASETS_CACHE": _cache.name,
    "HF_MODULES_CACHE": f"{_cache.name}/modules",
    "HF_HUB_OFFLINE": "1",  # test_hub.py lifts it for its own commands
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "ACCELERATE_USE_CPU": "true",  # test_gpu.py and test_xla.py lift these
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # torch's own way of looking for a GPU spoils it for forked processes
    "OMP_NUM_THREADS": "1",  # beside another worker's, a command's threads would spin as they wait for a core
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "USE_TORCH_XLA": "0",
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
}

import numpy as np  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from helpers import (  # noqa: E402
    CASES,
    NANO,
    QUIET,
    osu_text,
    pictures,
    put,
    run,
    write_folder,
    write_h5,
    write_idx,
    write_text_encoder,
)

torch.set_num_threads(1)  # everything here is tiny

# `pytest -m quick` runs these files, which touch every script and command.
QUICK = (
    "afterwards api arrays beatmaps convert copies dit editing export fixtures get layout minimal mri optim readers "
    "readme runs sample settings tae"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in QUICK.split():
            item.add_marker("quick")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def images(shared):
    """20 training and 7 test images of 8x8, in 3 classes."""
    write_idx(shared / "images", *pictures(7, seed=1), prefix="t10k")
    return write_idx(shared / "images", *pictures(20))


@pytest.fixture(scope="session")
def maps(shared):
    for seed, name in enumerate(("train/a [Easy]", "train/b [Hard]", "val/c [Easy]")):
        put(shared / f"maps/{name}.osu", osu_text(seed=seed).encode())
    return shared / "maps"


@pytest.fixture(scope="session")
def scans(shared):
    write_h5(shared / "scans/a.h5", np.random.default_rng(0).normal(size=(20, 1, 16, 8)) * np.exp(1j * np.arange(8)))
    return shared / "scans"


@pytest.fixture(scope="session")
def captioned(shared):
    """21 images whose captions tell their brightness, their partners at half the size, and a text encoder."""
    folder, (images, labels) = shared / "captioned", pictures(21)
    for index, label in enumerate(labels):
        put(folder / f"images/{index:04d}.txt", f"a {('dark', 'gray', 'light')[label]} square".encode())
    write_folder(folder / "images", images)
    write_folder(folder / "partners", images[:, ::2, ::2])
    write_text_encoder(folder / "encoder")
    return folder


@pytest.fixture(scope="session")
def teacher(shared, images):
    run(
        *NANO,
        "--data",
        images,
        "--output_dir",
        shared / "teacher",
        "--max_steps",
        300,
        "--batch_size",
        16,
        "--sample_every",
        300,
    )
    return shared / "teacher"


@pytest.fixture(scope="session")
def autoencoder(shared, images):
    run("train_tae.py", "--model", "tae_nano", *QUIET, "--data", images, "--output_dir", shared / "tae",
        "--max_steps", 60, "--patch_size", 4, "--latent_dim", 5)  # fmt: skip
    return shared / "tae"


@pytest.fixture(scope="session")
def classifier(shared, images):
    run(
        "examples/train_classifier.py",
        *QUIET,
        "--data",
        images,
        "--output_dir",
        shared / "classifier",
        "--max_steps",
        80,
    )
    return shared / "classifier"


@pytest.fixture(scope="session", params=CASES)
def case(request, images, maps, scans, teacher, classifier, captioned):
    """The command of one script or kind of data: 10 steps of 4 samples, each logged."""
    paths = dict(images=images, maps=maps, scans=scans, teacher=teacher, classifier=classifier, captioned=captioned)
    words = [word.format(**paths) for word in CASES[request.param].split()]
    return (*words, *QUIET, "--max_steps", 10, "--log_every", 1)


@pytest.fixture(scope="session")
def unbroken(case, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(*case, "--output_dir", folder)
    return folder
