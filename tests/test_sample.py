"""`python -m common.sample`, and loading a checkpoint from Python."""

import shutil

import numpy as np
import pytest
from PIL import Image

from common import pretrained

from helpers import NANO, last, refused, run, sample, snapshot


def test_a_grid_arrays_a_folder_and_python_give_the_same_pictures(teacher, tmp_path):
    for out in ("grid.png", "arrays.npz", "folder"):
        run("common.sample", teacher, "--out", tmp_path / out, "--num", 4, "--seed", 3, "--mixed_precision", "no")
    arrays = np.load(tmp_path / "arrays.npz")
    assert (arrays["arr_0"].dtype, arrays["arr_0"].shape, arrays["labels"].tolist()) == (
        np.uint8,
        (4, 8, 8, 1),
        [0, 1, 2, 0],
    )
    expected = arrays["arr_0"][..., 0]
    assert np.array_equal([Image.open(tmp_path / f"folder/00000{i}.png") for i in range(4)], expected)
    assert np.array_equal(np.asarray(Image.open(tmp_path / "grid.png"))[12:20, 2:10, 0], expected[3])  # three columns
    assert np.abs(np.array(pretrained.load(teacher).images(4, seed=3), int) - expected).max() <= 1


def test_labels_seed_guidance_and_weights_all_take_effect(teacher, tmp_path):
    plain = sample(teacher, tmp_path, "--num", 4, "--labels", 2, 0)
    assert plain.mean(axis=(1, 2, 3)) == pytest.approx([210, 40, 210, 40], abs=25)
    for flags in (("--seed", 1), ("--guidance", 3), ("--weights", "raw"), ("--sampler", "euler")):
        assert (sample(teacher, tmp_path, "--num", 4, "--labels", 2, 0, *flags) != plain).any()


@pytest.mark.parametrize(
    "flags, reason",
    [
        (("--labels", 7), "0 to 2"),
        (("--sampler", "ddim"), "euler"),
        (("--steps", 0), "--steps"),
        (("--guidance", 2, "--guidance_interval", 0.7, 0.2), "LOW and HIGH"),
        (("--guidance", 2, "--guidance_interval", 0, 700), "LOW and HIGH"),
        (("--num", 0), "--num"),
        (("--out", "x.jpg"), ".png"),
        (("--beatmap", "x.osu"), "trained on beatmaps"),
    ],
)
def test_a_flag_that_cannot_apply_is_explained(teacher, tmp_path, flags, reason):
    assert reason in refused("common.sample", teacher, "--out", "x.png", *flags, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_guidance_applies_only_inside_its_interval(teacher, tmp_path):
    plain, guided = (sample(teacher, tmp_path, "--num", 4, "--guidance", scale) for scale in (1, 3))
    never, partly = (
        sample(teacher, tmp_path, "--num", 4, "--guidance", 3, "--guidance_interval", 0, high) for high in (0, 0.5)
    )
    assert (never == plain).all() and (partly != plain).any() and (partly != guided).any()


def test_guidance_and_labels_need_classes(images, tmp_path):
    run(*NANO, "--data", images, "--no_conditional", "--max_steps", 1, "--output_dir", tmp_path)
    for flag in ("--guidance", "--labels"):
        assert "no classes" in refused("common.sample", tmp_path, "--out", tmp_path / "x.png", flag, 2)


def test_a_new_sampling_never_mixes_with_an_earlier_one(teacher, tmp_path):
    run("common.sample", teacher, "--out", tmp_path, "--num", 5)
    before = snapshot(tmp_path)
    assert "already holds" in refused("common.sample", teacher, "--out", tmp_path, "--num", 2, "--seed", 1)
    assert snapshot(tmp_path) == before


def test_truncated_weights_are_named(teacher, tmp_path):
    weights = shutil.copytree(last(teacher), tmp_path / "copy") / "ema.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    assert str(weights) in refused("common.sample", tmp_path / "copy", "--out", tmp_path / "x.png")
