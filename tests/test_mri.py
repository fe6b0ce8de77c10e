"""k-space, against NumPy's transform."""

import h5py
import numpy as np
import pytest
import torch

from common.config import DataConfig
from common.data import open_data
from common.domains.mri import KSpace
from common.errors import UserError
from common.inspect import Config, describe, show

from helpers import NANO, centred_fft, pictures, run, sample, write_h5

ROW, COLUMN = np.mgrid[-100:100, -20:20]


def opened(path, **flags):
    return open_data(DataConfig(data=str(path), **flags))


def write_sampled(path, acquired, coils=(), **others):
    """Three slices of noise, of which only the entries `acquired` are kept."""
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["kspace"] = np.random.default_rng(0).normal(size=(3, *coils, *acquired.shape)) * (1 + 1j) * acquired
        file.update(others)
    return path


@pytest.mark.parametrize("size", [(8, 8), (9, 9), (7, 10)])
def test_the_transform_is_numpy_s_on_fastmri_files(size, tmp_path):
    random = np.random.default_rng(0)
    image = random.random((2, *size)) * np.exp(1j * random.random((2, *size)))
    image /= np.abs(image).max(axis=(1, 2), keepdims=True)
    data = opened(write_h5(tmp_path / "a.h5", image), resolution="{}x{}".format(*size), flip=True)
    x, expected = data.head(2).x, centred_fft(2 * image - 1)
    assert np.allclose(x[:, 0] + 1j * x[:, 1], expected, atol=1e-5)
    assert np.allclose((data.space.codec.decode(x)[:, 0] + 1) / 2, np.abs(image), atol=1e-5)
    assert np.array_equal(data.read(0, np.zeros(5)).x, x[0])  # never flipped


@pytest.mark.parametrize("resolution", [8, 9])
def test_any_coils_and_sizes_give_one_shape_at_order_one_with_the_centre_kept(resolution, tmp_path):
    for coils, height, width in ((0, 16, 16), (1, 33, 17), (4, 40, 21), (15, 7, 7)):
        image = np.zeros((1, *([coils] if coils else []), height, width))
        image[..., height // 2, width // 2] = 3 + coils
        write_h5(tmp_path / f"{coils}.h5", image)
    data = opened(tmp_path, resolution=str(resolution))
    x = data.head(9).x
    assert (
        x.shape == (4, 2, resolution, resolution)
        and ((rms := x.square().mean(dim=(1, 2, 3)).sqrt()) > 0.3).all()
        and (rms < 2).all()
    )
    assert data.space.codec.decode(x).flatten(1).argmax(dim=1).tolist() == [resolution // 2 * (resolution + 1)] * 4


def test_coils_are_combined_as_the_file_s_own_reconstruction(tmp_path):
    coils = np.random.default_rng(0).normal(size=(1, 4, 24, 14))
    rss = np.sqrt((coils**2).sum(axis=1))[:, 7:17, 2:12]
    data = opened(write_h5(tmp_path / "a.h5", coils, reconstruction_rss=rss))
    assert np.allclose((data.space.codec.decode(data.head(1).x)[:, 0] + 1) / 2, rss / rss.max(), atol=1e-5)


def test_bad_files_and_empty_slices_are_named(tmp_path):
    slices = np.random.default_rng(0).random((3, 8, 8))
    write_sampled(tmp_path / "masked.h5", COLUMN % 2 == 0)
    cut = write_h5(tmp_path / "cut.h5", slices)
    cut.write_bytes(cut.read_bytes()[:-500])
    h5py.File(tmp_path / "empty.h5", "w").close()
    with pytest.raises(UserError, match=str(tmp_path)):
        opened(tmp_path)
    write_h5(tmp_path / "good.h5", slices * np.array([1, 0, 1])[:, None, None])
    data = opened(tmp_path, max_skipped=1)
    assert next(data.batches(9)).x.shape == (2, 2, 8, 8)
    assert [name.rsplit("/")[-1] for name in data.skipped] == ["cut.h5", "empty.h5", "masked.h5", "good.h5 slice 1"]


@pytest.mark.parametrize("coils", [(), (3,)])
def test_a_scan_is_undersampled_by_its_k_space_whatever_arrays_lie_beside_it(tmp_path, coils):
    whole = {
        "full": COLUMN < 99,
        "padded": abs(COLUMN) < 9,
        "partial": ROW > -25,
        "shutter": np.hypot(ROW / 3, COLUMN) < 19,
    }
    gaps = {
        "columns": (COLUMN % 3 == 0) | (abs(COLUMN) < 3),
        "rows": (ROW % 2 == 0) | (abs(ROW) < 12),
        "scattered": np.random.default_rng(0).random(ROW.shape) < 0.6,
    }
    for name, acquired in whole.items():
        write_sampled(tmp_path / f"{name}.h5", acquired, coils, mask=gaps["columns"][0])
    for name, acquired in gaps.items():
        write_sampled(tmp_path / f"{name}.h5", acquired, coils)
    data = opened(tmp_path, max_skipped=1)
    assert {path.stem for path in data.files()} == whole.keys()
    assert ["undersampled" in reason for reason in data.skipped.values()] == [True] * len(gaps)


def test_inspect_counts_a_split_that_cannot_be_used_as_empty_and_says_why(tmp_path, capsys):
    write_sampled(tmp_path / "knee_train/a.h5", COLUMN < 99)
    write_sampled(tmp_path / "knee_val/a.h5", COLUMN % 8 == 0)
    cfg = Config(data=str(tmp_path))
    show(describe(open_data(cfg), cfg))
    counts, reason, *_ = capsys.readouterr().out.splitlines()
    assert counts == "MRI slices: train 3, val 0" and "undersampled" in reason


def test_gray_images_train_in_k_space_and_come_back_as_pictures(images, tmp_path):
    x = opened(images, kspace=True).head(20).x
    assert (
        np.allclose(x[:, 0] + 1j * x[:, 1], centred_fft(pictures(20)[0][..., 0] / 127.5 - 1), atol=1e-5)
        and x.abs().max() > 5
    )
    assert np.array_equal(KSpace((8, 8)).to_uint8(x, torch.zeros(20, 0))[:, 0], pictures(20)[0][..., 0])
    run(
        *NANO,
        "--data",
        images,
        "--kspace",
        "--max_steps",
        250,
        "--batch_size",
        16,
        "--label_dropout",
        0,
        "--output_dir",
        tmp_path,
    )
    assert sample(tmp_path, tmp_path, "--num", 12).reshape(4, 3, -1).mean(axis=(0, 2)) == pytest.approx(
        [40, 125, 210], abs=30
    )
