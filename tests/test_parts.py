"""A part of a set stands for the whole, in any order and any layout, and one fingerprint knows the whole again."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from common.data import images as image_sets, stream
from common.rng import random_subset

from helpers import (
    NANO,
    QUIET,
    Process,
    config,
    contents,
    encoded,
    last,
    opened,
    pictures,
    put,
    refused,
    run,
    tensors,
    untouched,
    write_folder,
    write_shard,
)


@pytest.mark.parametrize("order", [np.sort, np.asarray], ids=["sorted", "in turns"])
@pytest.mark.parametrize("count", [200, 400, 500, 1000, 1999])
def test_a_part_has_each_class_as_often_as_chance_gives(order, count):
    rows = random_subset(20_000, count)
    assert len(set(rows)) == count and rows == random_subset(20_000, count)
    assert stats.chisquare(np.bincount(order(np.arange(20_000) % 40)[rows], minlength=40)).pvalue > 0.001


@pytest.mark.parametrize("count", [30, 200], ids=["kept", "another pass"])
def test_a_sorted_stream_gives_a_random_part_and_its_real_shares(count, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "KEPT", 50)
    images, labels = pictures(600)[0], np.repeat([0, 1, 2], [400, 150, 50])
    for index in range(6):
        write_shard(tmp_path / f"{index}.tar", images[100 * index :][:100], labels[100 * index :][:100])
    data = opened(tmp_path)
    some = data.head(count, spread=True)
    assert (data.size, data.space.class_counts, len(some.x.unique(dim=0))) == (600, [400, 150, 50], count)
    assert stats.chisquare(np.bincount(some.labels, minlength=3), np.array([400, 150, 50]) * count / 600).pvalue > 0.01
    monkeypatch.setattr(stream.StreamIndex, "of", None)  # the next start does not count again
    assert torch.equal(opened(tmp_path).head(count, spread=True).x, some.x)


def test_a_stream_s_part_is_the_same_on_two_processes_and_as_an_array_s(classifier, tmp_path):
    images, labels = pictures(1500)
    np.savez(tmp_path / "sorted.npz", images, labels=labels)
    write_shard(tmp_path / "one/a.tar", images, labels)
    scoring = ("--ref", tmp_path / "sorted.npz", "--features", classifier, "--num", 100, "--json")
    of_shard, of_array = (run("common.eval_fid", tmp_path / name, *scoring).json for name in ("one", "sorted.npz"))
    assert of_shard["fid"] == of_array["fid"]
    for index in range(3):
        write_shard(tmp_path / f"three/{index}.tar", images[500 * index :][:500], labels[500 * index :][:500])
    for processes in (1, 2):
        flags = ("--data", tmp_path / "three", "--max_steps", 1, "--output_dir", tmp_path / str(processes))
        run(*NANO, *flags, processes=processes)
    one, two = (tensors(tmp_path / name)["model/gaussian.variance"] for name in "12")
    brightness = (images.astype(float) / 127.5 - 1).reshape(-1, 4, 2, 4, 2).mean(axis=(2, 4))  # a patch's first axis
    assert torch.equal(one, two) and float(one.max()) == pytest.approx(4 * np.square(brightness).mean(), rel=0.05)


def test_an_autoencoder_is_scored_on_all_classes_that_take_turns(autoencoder, classifier, tmp_path):
    images, labels = pictures(300)
    turns = np.arange(300).reshape(3, -1).T.ravel()
    np.savez(tmp_path / "turns.npz", images[turns], labels=labels[turns])
    scoring = ("common.eval_fid", autoencoder, "--ref", tmp_path / "turns.npz", "--features", classifier, "--json")
    some, every = (run(*scoring, "--num", count).json for count in (100, 300))
    assert abs(some["fid"] - every["fid"]) < 3 * some["fid_spread"]


@pytest.mark.parametrize("layout", ["folder", "shard"])
def test_the_colour_and_the_depth_of_a_few_files_count(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(image_sets, "ALL", 8), monkeypatch.setattr(image_sets, "SOME", 4)
    rare, ramp = min(set(range(5, 40)) - set(random_subset(40, 4))), np.arange(64, dtype="u2").reshape(8, 8)
    sets = {
        "colour": [pictures(1, channels=3 if row == rare else 1)[0][0] for row in range(40)],
        "depth": [Image.fromarray(ramp * (48 if row == rare else 12)) for row in range(40)],
    }
    for name, images in sets.items():
        if layout == "folder":
            write_folder(tmp_path / name, images)
        else:
            write_shard(tmp_path / name / "a.tar", images, [0] * 40)
    for _ in range(2):  # and from the cache
        assert np.array_equal(contents(opened(tmp_path / "colour", train=True))[0][rare], sets["colour"][rare])
        assert np.abs(contents(opened(tmp_path / "depth", train=True))[0][rare, ..., 0] - ramp / 63 * 255).max() <= 1


# ------------------------------------------------------------------------------------------------------ fingerprints


def replace_one(path, seed=9):
    """With an image of the same size, under the same times."""
    before = path.stat()
    path.write_bytes(encoded(pictures(1, seed=seed)[0][0], "BMP"))
    assert path.stat().st_size == before.st_size
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_bitmaps(folder, count):
    for index, image in enumerate(pictures(count)[0]):
        put(folder / f"{index:04d}.bmp", encoded(image, "BMP"))
    return folder


def test_one_replaced_picture_is_seen_by_a_resume_the_default_reference_and_its_cache(classifier, tmp_path):
    data = write_bitmaps(tmp_path / "data", 1000)
    flags = (*NANO, "--data", data, "--max_steps", 2)
    run(*flags, "--output_dir", tmp_path / "run", "--stop_at", 1)
    scoring = ("common.eval_fid", tmp_path / "run", "--features", classifier, "--num", 4, "--steps", 1, "--json")
    before = run(*scoring).json["fid"]
    replace_one(data / "0777.bmp")
    assert "add --new_data" in untouched(tmp_path / "run", *flags)
    assert "have changed since" in refused(*scoring)
    assert run(*scoring, "--ref", data).json["fid"] != before
    run(*flags, "--output_dir", tmp_path / "run", "--new_data")
    run(*scoring)
    rows = run("common.compare", tmp_path / "run").out
    assert rows.count(f"\n{tmp_path / 'run'} ") == 2  # one path, and two references


def test_every_name_and_size_counts_where_the_bytes_are_too_many_to_read(tmp_path, monkeypatch):
    monkeypatch.setattr("common.files.digests._BLOCKS", 1)
    data, seen = write_bitmaps(tmp_path, 20), []
    for change in (lambda: None, lambda: put(data / "0007.bmp", encoded(pictures(1)[0][0])),
                   lambda: (data / "0009.bmp").rename(data / "0009a.bmp")):  # fmt: skip
        change()
        seen.append(opened(data).fingerprint().contents["samples"])
    assert len(set(seen)) == 3


def test_a_journal_does_not_outlive_one_changed_conditioning_image(tmp_path):
    flags = ("--data", write_folder(tmp_path / "data", pictures(600)[0]), "--max_steps", 1)
    partners = write_bitmaps(tmp_path / "partners", 600)
    run(*NANO, *flags, "--condition_data", partners, "--output_dir", tmp_path / "run")
    command = (
        "common.sample",
        tmp_path / "run",
        "--num",
        4,
        "--batch_size",
        1,
        "--steps",
        1,
        "--out",
        tmp_path / "x.npz",
    )
    unfinished = "import common.generate.journal as j, common.files as f; j._SECONDS = 0; f.remove = lambda _: None"
    run(*command, before=unfinished)
    assert "Going on" in run(*command, before=unfinished).err
    replace_one(partners / "0006.bmp")
    assert "Going on" not in Process(*command).wait().err


def test_match_on_other_data_is_scored_against_that_and_new_data_gives_new_moments(teacher, classifier, tmp_path):
    images, labels = pictures(12, seed=3)
    other = write_folder(tmp_path / "other", images, labels)
    flags = ("train_speedup.py", *QUIET, "--teacher", teacher, "--nfe", 1, "--match", classifier, "--max_steps", 2)
    run(*flags, "--data", other, "--output_dir", tmp_path / "run", "--stop_at", 1)
    judge = config(teacher)["data"]
    run("examples/train_classifier.py", *QUIET, "--data", judge, "--max_steps", 1, "--output_dir", tmp_path / "judge")
    scored = run("common.eval_fid", tmp_path / "run", "--features", tmp_path / "judge", "--num", 4, "--json").json
    assert (scored["reference"], scored["num_reference"]) == (str(other), 12)
    write_folder(other, 255 - images, labels)
    run(*flags, "--output_dir", tmp_path / "run", "--new_data")
    run(*flags, "--data", other, "--output_dir", tmp_path / "fresh", "--stop_at", 1)
    resumed, fresh = (tensors(last(tmp_path / name)) for name in ("run", "fresh"))
    assert torch.equal(resumed["moments/moments.0.mean"], fresh["moments/moments.0.mean"])
