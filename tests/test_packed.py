"""Data that is still packed, flat or encoded is refused, and the refusal's advice gives all of it."""

import numpy as np
import pytest

from common.config import DataConfig
from common.data import open_held_out
from common.errors import UserError

from helpers import NANO, contents, encoded, follow_advice, opened, pictures, refused, run, write_tar, write_vae

IMAGES, LABELS = pictures(12, channels=3)


def members(name, rows=range(12)):
    return {name.format(label=LABELS[row], row=row): encoded(IMAGES[row]) for row in rows}


def each_class(folder, names):
    return [
        write_tar(folder / f"{name}.tar", members("{row}.png", np.flatnonzero(i == LABELS)))
        for i, name in enumerate(names)
    ]


def advised(path, folder, **flags):
    with pytest.raises(UserError) as refusal:
        opened(path, train=True, **flags)
    follow_advice(str(refusal.value), folder)
    return folder / str(refusal.value).partition("--data ")[2].split()[0].strip(":,")


def assert_whole(path):
    images, labels = contents(opened(path, train=True))
    assert sorted(zip(labels, map(bytes, images), strict=True)) == sorted(zip(LABELS, map(bytes, IMAGES), strict=True))


@pytest.mark.parametrize("conditional", [True, False])
def test_a_packed_folder_s_held_out_split_is_never_trained_on(conditional, tmp_path):
    packed = members("set/train/c{label}/{row}.png") | members("set/val/c{label}/{row}.png", range(0, 12, 2))
    unpacked = advised(write_tar(tmp_path / "my set; ls.tar", packed), tmp_path, conditional=conditional)
    assert_whole(unpacked)
    assert open_held_out(DataConfig(data=str(unpacked))).size == 6


def test_packed_class_folders(tmp_path):
    packed = write_tar(tmp_path / "set.tar", members("c{label}/{row}.png"))
    assert_whole(advised(packed, tmp_path))
    assert opened(packed, train=True, conditional=False).size == 12


@pytest.mark.parametrize("names", [("ant", "bee", "cat"), ("n01440764", "n01443537", "n02102040")])
def test_a_tar_for_each_class(names, tmp_path):
    each_class(tmp_path / "the tars", names)
    assert_whole(advised(tmp_path / "the tars", tmp_path))


def test_numbered_shards_without_labels_are_no_classes(tmp_path):
    each_class(tmp_path, ("part-000", "part-001", "part-002"))
    assert opened(tmp_path, train=True).size == 12


def test_a_tar_of_tars(tmp_path):
    inner = {path.name: path.read_bytes() for path in each_class(tmp_path / "made", ("a", "b", "c"))}
    assert_whole(advised(write_tar(tmp_path / "all.tar", inner), tmp_path))


@pytest.mark.parametrize("files", [1, 2])
def test_flat_rows(files, tmp_path):
    (folder := tmp_path / "small").mkdir()
    for index, rows in enumerate(np.split(np.arange(12), files)):
        flat = IMAGES[rows].transpose(0, 3, 1, 2).reshape(len(rows), -1)
        np.savez(folder / f"train_data_batch_{index}.npz", data=flat, labels=LABELS[rows] + 1, mean=flat.mean(axis=0))
    assert_whole(advised(folder, tmp_path))


def test_ready_made_latents_are_refused_for_their_pictures_which_are_cached(images, tmp_path):
    (tmp_path / "each").mkdir(), write_vae(tmp_path / "vae")
    np.save(tmp_path / "stacked.npy", latents := np.random.default_rng(0).normal(size=(6, 4, 4, 4)))
    for index, latent in enumerate(latents):
        np.save(tmp_path / f"each/{index}.npy", latent)
    command = (*NANO, "--vae", tmp_path / "vae", "--max_steps", 1, "--output_dir", tmp_path / "run", "--data")
    for name in ("each", "stacked.npy"):
        assert "elsewhere are not read: give their images" in refused(*command, tmp_path / name)
    assert "Latent cache" in run(*command, images).err
