"""Folders and archives as other tools leave them."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.config import DataConfig
from common.data import open_data, open_held_out, tree
from common.errors import UserError
from common.files import Output

from helpers import contents, encoded, opened, pictures, put, write_folder, write_tar

IMAGES = pictures(6, channels=3)[0]
PNG = encoded(IMAGES[0])


def fill(root, names):
    for name in names.split():
        put(root / name, PNG)
    return root


def names_in(data):
    return [data.names(record)[0] for record in data.records()]


@pytest.mark.parametrize(
    "images, masks",
    [
        ("a.png b.png", "a-masklabel.png a-condlabel.png b-MaskLabel.png"),
        ("s/7_Image.png s/8-rgb.png t/9.png", "s/7_Mask.png s/8-depth.png t/9_cp_masks.png"),
        ("pictures/a.png pictures/b.png", "masks/a.png masks/b.png"),
        ("7_picture.png", "7_mask.png"),
        ("gas_img.png ski_masks.png", ""),
    ],
)
def test_a_mask_is_skipped_if_its_image_lies_beside_it(tmp_path, images, masks):
    data = opened(fill(tmp_path, f"{images} {masks}"))
    assert names_in(data) == images.split()
    assert data.reasons().total() == len(masks.split())


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_a_zip_of_any_system_gives_the_names_of_its_folder(tmp_path, encoding, separator):
    """zipfile marks all names beyond ASCII as UTF-8, so the bytes of one are put in afterwards."""
    name = "Möwe".encode(encoding)
    stand_in = "Q" * len(name)
    members = [f"train/{stand_in}/1.png", "train/Fink/1.png", "train/Fink/.2.png", f"test/{stand_in}/1.png"]
    with zipfile.ZipFile(path := tmp_path / "birds.zip", "w") as archive:
        for member, image in zip(members, IMAGES, strict=False):
            archive.writestr(member.replace("/", separator), encoded(image))
    path.write_bytes(path.read_bytes().replace(stand_in.encode(), name))
    data = opened(path)
    assert data.space.classes == ["Fink", "Möwe"] and data.other_splits == ["test"]
    assert np.array_equal(contents(data)[0], IMAGES[[1, 0]])


@pytest.mark.parametrize("table", ["dataset.json", "metadata.jsonl"])
def test_one_hot_labels_are_classes_and_other_lists_are_refused(tmp_path, table):
    def with_labels(labels):
        rows = [[f"{index:04d}.png", label] for index, label in enumerate(labels)]
        lines = "\n".join(json.dumps({"file_name": name, "label": label}) for name, label in rows)
        put(tmp_path / table, (json.dumps({"labels": rows}) if table == "dataset.json" else lines).encode())
        return opened(write_folder(tmp_path, IMAGES[:3]))

    assert contents(with_labels([[0, 1], [1, 0], [0, 1]]))[1].tolist() == [1, 0, 1]
    for labels in ([[0, 1], [0], [1]], [[0, 1], [1, 1], [1, 0]], [[0.5, 0.5]] * 3):
        with pytest.raises(UserError, match="not one class"):
            with_labels(labels)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("kind", ["folder", "tar", "npz"])
def test_a_set_that_comes_out_blank_is_refused(tmp_path, kind, train):
    def stored(name, images):
        if kind == "npz":
            np.savez(tmp_path / f"{name}.npz", images)
            return tmp_path / f"{name}.npz"
        members = {f"{index}.png": encoded(image) for index, image in enumerate(images)}
        return write_tar(tmp_path / f"{name}.tar", members) if kind == "tar" else write_folder(tmp_path / name, images)

    strokes = np.concatenate([np.full_like(IMAGES, 255), IMAGES[..., :1]], axis=3)
    with pytest.raises(UserError, match="blank.*background"):
        opened(stored("white", strokes), train)
    strokes[-1, ..., 0] = 0
    assert opened(stored("one_in_cyan", strokes), train).size == 6
    assert opened(stored("shades", IMAGES[:, :1, :1].repeat(8, 1).repeat(8, 2)), train).size == 6


def classes_of(path, known=(), split=open_data, **flags):
    """The classes, and that of each file in the order of their paths."""
    cfg = DataConfig(data=str(path), **flags)
    cfg.known_classes = known
    data = split(cfg)
    return data.space.classes, [data.space.classes[label] for label in contents(data)[1]]


@pytest.mark.parametrize(
    "folders, classes",
    [
        ("Day_train Night_train Day_valid Night_valid", ["Day", "Night"]),
        ("maps/TrainX maps/TrainY maps/TestX maps/TestY", ["X", "Y"]),
        ("old-train-oak old-train-yew old-dev-oak old-dev-yew", ["old_oak", "old_yew"]),
    ],
)
def test_splits_that_are_named_in_the_classes_folders_share_their_classes(tmp_path, folders, classes):
    fill(tmp_path, " ".join(f"{folder}/1.png" for folder in folders.split()))
    for split in (open_data, open_held_out):
        assert classes_of(tmp_path, split=split, data_config="*") == (classes, classes)


@pytest.mark.parametrize("flags, folders", [({"data_config": "*"}, "X Y"), ({}, "_0 _1")])
def test_held_out_folders_take_the_names_of_the_model_s_classes(tmp_path, flags, folders):
    fill(tmp_path, " ".join(f"{split}{each}/1.png" for split in ("train", "val") for each in folders.split()))
    known = [f"train{each}" for each in folders.split()]
    for split in (open_data, open_held_out):
        assert classes_of(tmp_path, known, split, **flags) == (known, known)


@pytest.mark.parametrize(
    "folders, flags, classes",
    [
        ("100_red_fox 3_owl", {}, "red_fox owl"),
        ("100_red_fox 3_owl", {"label_column": "folders"}, "100_red_fox 3_owl"),
        ("1_star 2_star", {}, "1_star 2_star"),
        ("0_no 1_yes", {}, "0_no 1_yes"),
        ("10_19 20_29", {}, "10_19 20_29"),
        ("4_wheels bike", {}, "4_wheels bike"),
        ("blood_test eye_test", {}, "blood_test eye_test"),
    ],
)
def test_a_class_is_named_without_its_repeats_and_no_other_name_is_cut(tmp_path, folders, flags, classes, capsys):
    fill(tmp_path, " ".join(f"{folder}/1.png" for folder in folders.split()))
    assert classes_of(tmp_path, **flags)[1] == classes.split()
    assert capsys.readouterr().err.count("not applied") == (classes != folders)


@pytest.mark.parametrize("known", [["fox", "owl"], ["owl", "fox"], ["3_owl", "10_fox"]])
def test_a_model_keeps_the_names_and_order_of_its_classes_on_folders_with_repeats(tmp_path, known):
    classes, (first, second) = classes_of(fill(tmp_path, "10_fox/1.png 3_owl/1.png"), known)
    assert classes == known and first.endswith("fox") and second.endswith("owl")


def test_plain_folders_keep_their_names_under_a_model_whose_classes_have_repeats(tmp_path):
    assert classes_of(fill(tmp_path, "fox/1.png owl/1.png"), ["3_owl", "10_fox"])[0] == ["fox", "owl"]


def test_a_kohya_project_is_refused_by_the_folder_to_name(tmp_path):
    fill(tmp_path, "image/8_ohwx_man/1.png reg/1_man/1.png")
    for conditional in (True, False):
        with pytest.raises(UserError, match=f"Name {tmp_path}/image instead"):
            opened(tmp_path, conditional=conditional)
    assert opened(tmp_path / "image").size == 1
    assert (
        classes_of(tmp_path, label_column="folders")[0] == classes_of(tmp_path, ["image", "reg"])[0] == ["image", "reg"]
    )


def write_outputs(folder):
    """One of each format, larger than the images beside them and too detailed for a mark at either end to be near."""
    image = Image.fromarray(pictures(1, size=40, channels=3)[0][0])
    Output(folder / "overview.png", "eval_fid", "--nearest").save_image(image)
    for suffix in ("gif", "webp"):
        Output(folder / f"still.{suffix}", "sample").save_animation([image], [100])
    return folder


@pytest.mark.parametrize("place", [".", "figures", "set/0"])
def test_our_own_outputs_change_nothing_about_the_data_around_them(tmp_path, place):
    write_folder(tmp_path / "set", IMAGES, [0, 0, 0, 1, 1, 1])
    before = opened(tmp_path, train=True)
    write_outputs(tmp_path / place)
    after = opened(tmp_path, train=True)
    assert after.annotated() == before.annotated() and after.space.classes == ["0", "1"]
    assert list(after.reasons().values()) == [3]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_our_own_outputs_are_no_data_in_an_archive(tmp_path, kind):
    folder = write_outputs(write_folder(tmp_path / "set", IMAGES))
    assert np.array_equal(contents(opened(shutil.make_archive(folder, kind, folder)))[0], IMAGES)


def test_a_large_set_is_not_searched_for_outputs_at_the_start_and_still_gives_none(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "ALL", 5)
    monkeypatch.setattr(tree, "SOME", 3)
    write_outputs(write_folder(tmp_path / "set", IMAGES))
    write_outputs(tmp_path / "z")
    listed, names = tree.list_files(str(tmp_path), "--data")
    assert [Path(name).parent.name for name in listed.outputs_among(names)] == ["z"] * 3
    data = opened(tmp_path, train=True, max_skipped=1)
    assert np.array_equal(contents(data)[0], IMAGES) and not data.space.classes


def test_an_output_that_is_named_alone_can_be_edited_and_not_trained_on(tmp_path):
    path = write_outputs(tmp_path) / "overview.png"
    assert opened(path).size == 1
    for name, train in ((path, True), (tmp_path, False)):
        with pytest.raises(UserError, match="our commands wrote"):
            opened(name, train)


@pytest.mark.parametrize("form", ["folder", "pattern", "zip"])
def test_a_run_inside_the_data_is_no_data(tmp_path, form):
    folder = fill(tmp_path / "set", "a.png b/c.png runs/1/loss.png runs/1/samples/step_0000100.png")
    put(folder / "runs/1/config.json", json.dumps({"num_processes": 1, "stop_at": 0, "keep_every": 0}).encode())
    put(folder / "b/config.json", b"{}")
    path = {"folder": folder, "pattern": folder / "**/*.png", "zip": shutil.make_archive(folder, "zip", folder)}[form]
    assert names_in(opened(path)) == ["a.png", "b/c.png"]
