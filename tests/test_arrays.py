"""Arrays of any unit and channel count, in and out."""

import pickle

import numpy as np
import pytest

from common.config import DataConfig
from common.data import open_data
from common.errors import UserError

from helpers import NANO, QUIET, assert_identical, log, pictures, refused, run

SCALES, MEANS = np.array([1e-6, 1e-2, 1, 1e3, 1e5]), np.array([3e-6, -1, 0, 5e5, -2e5])


def fields(count=64, seed=0):
    """(count, 8, 8, 5): smooth, and with heavier tails than any clipping would leave."""
    noise = np.random.default_rng(seed).normal(size=(count, 8, 8, 5))
    smooth = sum(np.roll(noise, (i, j), axis=(1, 2)) for i in range(3) for j in range(3)) / 3
    return MEANS + SCALES * smooth


def saved(path, array):
    np.save(path, array)
    return path


def made(source, tmp_path, *flags):
    run("common.sample", source, "--out", tmp_path / "x.npz", "--mixed_precision", "no", *flags)
    return np.load(tmp_path / "x.npz")["arr_0"]


@pytest.mark.parametrize(
    "shape, channels, seen",
    [
        ((8, 8, 12), None, (12, 8, 8)), ((12, 8, 8), None, (12, 8, 8)), ((2, 6, 9), None, (2, 6, 9)),
        ((6, 9, 2), None, (2, 6, 9)), ((6, 9, 12), 12, (12, 6, 9)), ((8, 9), None, (1, 8, 9)),
        ((3, 40), None, (3, 1, 40)), ((40, 3), None, (3, 1, 40)), ((3, 40), 1, (1, 3, 40)), ((40,), None, (1, 1, 40)),
    ],
)  # fmt: skip
@pytest.mark.parametrize("dtype", [">f8", "int16"])
def test_any_layout_is_standardised_and_comes_back_as_it_was(shape, channels, seen, dtype, tmp_path):
    array = np.asfortranarray(np.random.default_rng(0).normal(500, 100, (30, *shape)).astype(dtype))
    data = open_data(DataConfig(data=str(saved(tmp_path / "a.npy", array)), channels=channels))
    x = data.head(30).x
    assert x.shape[1:] == seen and x.mean(dim=(0, 2, 3)).abs().max() < 1e-3
    assert x.std(dim=(0, 2, 3), correction=0) == pytest.approx(1, abs=1e-3)
    assert data.space.codec.to_user(x) == pytest.approx(array.astype(float), rel=1e-5)


def test_a_worker_gets_the_path_and_not_the_data_and_bytes_are_pictures(tmp_path):
    data = open_data(DataConfig(data=str(saved(tmp_path / "a.npy", fields()))))
    assert len(pickle.dumps(data)) < 5000 and np.array_equal(pickle.loads(pickle.dumps(data)).read(3).x, data.read(3).x)
    images = pictures(4, channels=3)[0].transpose(0, 3, 1, 2)
    assert np.array_equal(open_data(DataConfig(data=str(saved(tmp_path / "b.npy", images)))).read(1).x, images[1])


def test_a_nan_names_its_sample_and_other_contents_are_refused(tmp_path):
    array = fields()
    array[37, 2, 3, 4] = np.nan
    for content, message in [(array, "sample 37 .* channel 4"), (array * 1j, "complex"), (np.array([[{}]]), "numbers")]:
        with pytest.raises(UserError, match=message):
            open_data(DataConfig(data=str(saved(tmp_path / "a.npy", content))))


def test_a_dit_gives_each_channel_back_in_its_own_unit_and_as_smooth(tmp_path):
    real = fields(256)
    real[..., 2] = 7  # a constant channel
    flags = (*NANO, "--data", saved(tmp_path / "a.npy", real), "--max_steps", 30, "--batch_size", 16)
    flags += ("--model", "DiT-Nano/8", "--output_dir")  # one patch, so that the Gaussian fit can hold all there is
    run(*flags, tmp_path / "a", "--sample_every", 30)
    run(*flags, tmp_path / "b", "--stop_at", 2)
    run(*flags, tmp_path / "b", "--num_workers", 1)
    assert_identical(tmp_path / "a", tmp_path / "b")
    samples = made(tmp_path / "a", tmp_path, "--num", 128)
    assert samples.dtype == np.float32 and samples.shape == (128, 8, 8, 5) and (samples[..., 2] == 7).all()
    x = ((samples - MEANS) / SCALES)[..., [0, 1, 3, 4]].reshape(128, 8, 8, 4)
    mean, std = x.mean(axis=(0, 1, 2)), x.std(axis=(0, 1, 2))
    assert np.abs(mean).max() < 0.2 and np.abs(std - 1).max() < 0.2 and x.max() > 3
    assert (x[:, 1:] * x[:, :-1]).mean(axis=(0, 1, 2)) / std**2 == pytest.approx(2 / 3, abs=0.1)
    scores = run("common.eval_fid", tmp_path / "a", "--num", 128, "--json", "--mixed_precision", "no").json
    assert scores["deviation_error"] == pytest.approx(np.abs(std - 1).max(), abs=0.03)


def test_an_autoencoder_of_arrays_validates_in_its_own_units_and_serves_a_dit(images, tmp_path):
    data, shifted = saved(tmp_path / "a.npy", fields()), saved(tmp_path / "b.npy", fields() + 100 * SCALES)
    flags = ("train_tae.py", "--model", "tae_nano", *QUIET, "--data", data, "--max_steps", 150, "--latent_dim", 20)
    nearly = saved(tmp_path / "c.npy", fields() + 1e-3 * SCALES)  # exact copies would be refused
    run(*flags, "--output_dir", tmp_path / "tae", "--val_data", nearly, "--sample_every", 150, "--lr", 0.01)
    error = np.square((made(tmp_path / "tae", tmp_path) - fields()) / SCALES).mean()
    assert error < 0.2 and log(tmp_path / "tae", "val_mse") == pytest.approx([error], rel=0.1)
    run(*flags, "--output_dir", tmp_path / "off", "--val_data", shifted, "--max_steps", 1)
    assert log(tmp_path / "off", "val_mse")[0] > 5000

    latent = (*NANO, "--vae", tmp_path / "tae", "--max_steps", 20, "--sample_every", 20)
    run(*latent, "--data", data, "--output_dir", tmp_path / "dit")
    assert np.abs((made(tmp_path / "dit", tmp_path).mean(axis=(0, 1, 2)) - MEANS) / SCALES).max() < 0.5
    assert "takes images" in refused("examples/train_classifier.py", "--data", data, "--output_dir", tmp_path / "x")
