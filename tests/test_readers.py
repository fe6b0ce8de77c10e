"""Data as people really keep it: read rightly, or refused with the cause."""

import io
import json
import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, PngImagePlugin

from common.codecs import Pixels
from common.config import DataConfig
from common.data import open_data, open_held_out
from common.data.decoding import Decoder
from common.data.pairs import open_pairs
from common.data.recorded import held_out_data
from common.domains import osu
from common.errors import UserError
from common.generate.request import choose_labels
from common.inspect import Config, describe
from common.interfaces import Space

from helpers import (
    contents,
    encoded,
    opened,
    osu_text,
    pictures,
    put,
    run,
    write_folder,
    write_h5,
    write_shard,
    write_tar,
)

PNG = encoded(pictures(1)[0][0])
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def fill(root, names):
    for name in names.split():
        put(root / name, PNG)
    return root


def found(path, **flags):
    cfg = Config(data=str(path), **flags)
    return describe(open_data(cfg), cfg)


# ------------------------------------------------------------------------------------------------- depth and colour


@pytest.mark.parametrize(
    "kind, low, high, suffix",
    [("u2", 0, 1023, "png"), ("u2", 0, 65535, "png"), ("u2", 700, 2900, "tif"), ("i4", -500, 90_000, "tif"),
     ("f4", -1, 1, "tif"), ("f4", 0, 255, "tif"), ("f4", 1e-6, 4e-6, "tif")],
)  # fmt: skip
def test_deep_pictures_share_one_scale_from_black_to_white(tmp_path, kind, low, high, suffix):
    for name, share in (("a", 1 / 3), ("b", 1)):
        Image.fromarray((low + RAMP * share * (high - low)).astype(kind)).save(tmp_path / f"{name}.{suffix}")
    expected = np.stack([RAMP / 3, RAMP])[..., None] * 255
    assert np.abs(contents(opened(tmp_path, train=True))[0] - expected).max() <= 1
    halved = contents(opened(tmp_path, value_range=(low, 2 * high - low)))[0]
    assert np.abs(halved - expected / 2).max() <= 1


def png_of_16_bit_colour(values):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">2I5B", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    return PNG[:8] + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_twelve_bits_of_colour_in_sixteen_keep_their_low_byte(tmp_path):
    colour = np.stack([RAMP, RAMP.T, 1 - RAMP], axis=-1)
    put(tmp_path / "a.png", png_of_16_bit_colour(colour * 4095))
    assert np.abs(contents(opened(tmp_path))[0][0] - colour * 255).max() <= 1


def test_validation_keeps_the_scale_of_the_training_pictures(tmp_path):
    for split, top in (("train", 3000), ("val", 1000)):
        put(tmp_path / split / "a.png", encoded(Image.fromarray((RAMP * top).astype("u2"))))
    cfg = DataConfig(data=str(tmp_path))
    held_out = held_out_data(open_data(cfg).space, None)
    assert cfg.value_range == (0, 3000) and contents(held_out)[0].max() == 85


def test_a_colour_profile_is_applied(tmp_path):
    """This one is sRGB with its red and blue primaries swapped."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    content = encoded(Image.new("RGB", (4, 4), (200, 90, 20)), icc_profile=profile)
    assert Decoder((3, 4, 4))(content, "x")[:, 0, 0] == pytest.approx([20, 90, 200], abs=2)


@pytest.mark.parametrize("where", ["xmp", "after the pixels"])
def test_rotation_is_found_wherever_a_png_records_it(tmp_path, where):
    values, exif, text = (RAMP[:4] * 255).astype(np.uint8), Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>')
    content = encoded(values, pnginfo=text)
    if where != "xmp":
        content, chunk = encoded(values), b"eXIf" + exif.tobytes()[6:]
        content = (
            content[:-12]
            + struct.pack(">I", len(chunk) - 4)
            + chunk
            + struct.pack(">I", zlib.crc32(chunk))
            + content[-12:]
        )
    assert np.array_equal(contents(opened(put(tmp_path / "a.png", content)))[0][0, ..., 0], np.rot90(values, -1))


# ----------------------------------------------------------------------------------------------- splits and classes


@pytest.mark.parametrize(
    "names, splits, classes",
    [
        ("Training/a/1.png Training/b/1.png Testing/a/1.png", {"train": 2, "test": 1}, "a b"),
        ("x/y/train/a/1.png x/y/train/b/1.png x/y/valid/a/1.png x/y/test/a/1.png",
         {"train": 2, "val": 1, "test": 1}, "a b"),
        ("seg_train/seg_train/a/1.png seg_train/seg_train/b/1.png seg_test/1.png seg_pred/1.png",
         {"train": 2, "test": 1, "seg_pred": 1}, "a b"),
        ("train2017/1.png train2017/2.png val2017/1.png unlabeled2017/1.png",
         {"train": 2, "val": 1, "unlabeled2017": 1}, ""),
        ("TrainSet/1.png test-images/1.png", {"train": 1, "test": 1}, ""),
        ("train/a/1.png train/b/1.png extra/1.png", {"train": 2, "extra": 1}, "a b"),
        ("train_001.png train_002.png test_001.png", {"train": 2, "test": 1}, ""),
        ("images/train/1.png images/val/1.png masks/train/1.png masks/val/1.png", {"train": 1, "val": 1}, ""),
        ("bullet_train/1.png test_tube/1.png zebra/1.png", {"train": 3}, "bullet_train test_tube zebra"),
        ("mask/1.png no_mask/1.png", {"train": 2}, "mask no_mask"),
        ("00000/00007.png 01000/01007.png", {"train": 2}, ""),
        ("00000/00000_00001.png 00001/00000_00001.png", {"train": 2}, "00000 00001"),
        ("c10/1.png c9/1.png 100/1.png 20/1.png", {"train": 4}, "20 100 c9 c10"),
    ],
)  # fmt: skip
def test_folders_are_told_apart_as_splits_classes_or_storage(tmp_path, names, splits, classes):
    flags = {}
    if classes == "00000 00001":
        with pytest.raises(UserError, match="--label_column folders.*--no_conditional"):
            found(fill(tmp_path, names))
        flags = {"label_column": "folders"}
    result = found(fill(tmp_path, names), **flags)
    assert (result["splits"], result["classes"]) == (splits, classes.split())


def test_several_configurations_need_a_choice(tmp_path):
    fill(tmp_path, "cat/train/1.png cat/train/2.png cat/test/1.png dog/train/1.png dog/test/1.png dog/test/2.png")
    with pytest.raises(UserError, match="'cat', 'dog'.*--data_config"):
        found(tmp_path)
    assert found(tmp_path, data_config="Dog")["splits"] == {"train": 1, "test": 2}
    both = found(tmp_path, data_config="*")
    assert (both["splits"], both["classes"]) == ({"train": 3, "test": 3}, ["cat", "dog"])


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_the_names_of_shards_and_parquet_files_give_splits_and_configurations(tmp_path, suffix):
    import datasets

    for count, name in enumerate(("64/x_training-0", "64/x_training-1", "64/x_dev-0", "64/x_more-0", "128/x_train"), 1):
        images, labels = pictures(count)
        if suffix == "tar":
            write_shard(tmp_path / f"{name}.tar", images, labels)
        else:
            datasets.Dataset.from_dict({"image": list(map(encoded, images))}).to_parquet(
                put(tmp_path / f"{name}.parquet", b"")
            )
    assert found(tmp_path / "64")["splits"] == {"train": 3, "val": 3, "x_more": 4}
    with pytest.raises(UserError, match="--data_config"):
        found(tmp_path)
    assert found(tmp_path, data_config="128*")["splits"]["train"] == 5


def test_a_label_is_a_name_on_the_command_line_and_an_index_as_an_integer(capsys):
    space = Space(Pixels((1, 8, 8)), ["1", "2", "10"])
    assert choose_labels(space, ["10", "1", "0", 1], 4).tolist() == [2, 0, 0, 1]
    assert capsys.readouterr().err.count("class of that name") == 1


# ----------------------------------------------------------------------------------------------------------- labels


@pytest.mark.parametrize(
    "table, text",
    [
        ("labels.csv", "file_name,label\nim/a.png,owl\nim/b.png,bee\nim/c.png,owl\n"),
        ("Labels.CSV", "\ufeffsep=;\r\nMy birds\r\n\r\nFile Name;CLASS;\r\n"
         "im\\A.PNG; owl ;\r\n;;\r\nb.png;bee;\r\n./im/c.png;Owl;\r\n"),
        ("trainLabels.tsv", "id\tlabel\nc\towl\nb\tbee\na\towl\n"),
        ("im/metadata.jsonl", '{"file_name": "a.png", "label": "owl"}\n{"file_name": "b.png", "label": "bee"}\n\n'
         '{"file_name": "c.png", "label": ["owl"]}'),
        ("dataset.json", json.dumps({"labels": [["im/a.png", "owl"], ["im/b.png", "bee"], ["im/c.png", "owl"]]})),
    ],
    ids=lambda value: value[:16],
)  # fmt: skip
@pytest.mark.parametrize("zipped", [False, True])
def test_a_table_gives_the_same_labels_however_it_was_saved(tmp_path, table, text, zipped):
    images, path = pictures(4)[0], tmp_path / "set"
    for name, image in zip("abcd", images, strict=True):
        put(path / f"im/{name}.png", encoded(image))
    put(path / table, text.encode())
    data = opened(shutil.make_archive(path, "zip", tmp_path, "set") if zipped else path)
    assert data.space.classes == ["bee", "owl"] and contents(data)[1].tolist() == [1, 0, 1]
    assert np.array_equal(contents(data)[0], images[:3]) and data.reasons() == {"they have no label": 1}


def test_a_table_s_other_columns_its_splits_and_its_faults(tmp_path):
    table = put(
        fill(tmp_path, "1.png 2.png 3.png") / "metadata.csv", b"image,age,split\n1,10.0,train\n2,9,Train\n3,9,test\n"
    )
    result, before = found(tmp_path, label_column="Age"), opened(tmp_path, label_column="age").annotated()
    assert (result["classes"], result["splits"]) == (["9", "10"], {"train": 2, "test": 1})
    table.write_bytes(b"image,age,split\n1,9,train\n2,10,Train\n3,9,test\n")
    assert opened(tmp_path, label_column="age").annotated() != before
    with pytest.raises(UserError, match="--label_column typo.*'age'"):
        found(tmp_path, label_column="typo")
    table.rename(tmp_path / "labels.csv").write_bytes(b"image,label\n1,a\n1,b\n")
    with pytest.raises(UserError, match="line 3.*second label"):
        found(tmp_path)


def test_words_in_shards_are_classes_and_members_apart_are_refused(tmp_path):
    members = {"0.png": PNG, "0.json": b'{"label": 7, "kind": "owl"}', "1.png": PNG, "1.json": b'{"kind": "bee"}'}
    data = opened(write_tar(tmp_path / "a.tar", members), train=True, label_column="kind")
    assert data.space.classes == ["bee", "owl"] and contents(data)[1].tolist() == [1, 0]
    with pytest.raises(UserError, match="not sorted"):
        opened(write_tar(tmp_path / "b.tar", {"0.cls": b"0", "1.cls": b"1", "0.png": PNG, "1.png": PNG}), train=True)


@pytest.mark.parametrize("keys", [("arr_0", "arr_1"), ("train_images", "train_labels"), ("data", "targets")])
@pytest.mark.parametrize("form", ["plain", "channels first, one-hot", "floats, a column"])
def test_an_npz_is_read_by_any_names_and_layout(tmp_path, keys, form):
    images, labels = pictures(6, channels=3)
    images[0, 0, :2] = [[0], [255]]
    arrays = {
        "plain": (images, labels), "channels first, one-hot": (images.transpose(0, 3, 1, 2), np.eye(3)[labels]),
        "floats, a column": (images / 127.5 - 1, labels[:, None]),
    }[form]  # fmt: skip
    np.savez(tmp_path / "a.npz", **dict(zip(keys, arrays, strict=True)), val_images=images[:2], val_labels=labels[:2])
    assert all(map(np.array_equal, contents(opened(tmp_path / "a.npz")), (images, labels)))
    assert open_held_out(DataConfig(data=str(tmp_path / "a.npz"))).size == 2


# ------------------------------------------------------------------------------------------------- what is not used


def test_everything_that_looks_like_data_is_used_or_counted(tmp_path):
    fill(tmp_path / "folder", "a.png a_mask.png b.JXL c.heic d.nii.gz notes.md")
    first, *rest = (Image.fromarray(image[..., 0]) for image in pictures(4)[0])
    first.save(tmp_path / "folder/e.gif", save_all=True, append_images=rest)
    result = found(tmp_path / "folder", max_skipped=1)
    assert (result["count"], result["skipped"]) == (1, 5)
    assert all(word in str(result["skipped_because"]) for word in ("JXL", "HEIC", "NII.GZ", "masks", "animation"))
    shard = write_tar(tmp_path / "a.tar", {"0.png": PNG, "0.jpg": PNG, "1.png": PNG, "1.mask.png": PNG, "2.heic": b"x"})
    assert (found(shard)["splits"], found(shard)["skipped"]) == ({"train": 2}, 3)


def test_a_container_that_is_not_read_is_named_with_a_way_out(tmp_path):
    import h5py

    with h5py.File(tmp_path / "images.h5", "w") as file:
        file["images"] = pictures(2)[0]
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        file["dataset/xml"] = "<ismrmrdHeader/>"
    cases = {
        tmp_path / "images.h5": "numpy.savez", tmp_path / "raw.h5": "ISMRMRD",
        write_h5(tmp_path / "knee.h5", np.ones((2, 16, 16, 3))): "coils seem to be on the last axis",
        fill(tmp_path / "cifar", "data_batch_1 test_batch"): "uoft-cs/cifar10",
        fill(tmp_path / "many", "1.npy 2.npy"): "Stack them",
        put(tmp_path / "cut.zip", b"PK"): "truncated",
    }  # fmt: skip
    for path, words in cases.items():
        with pytest.raises(UserError, match=words):
            opened(path)


# --------------------------------------------------------------------------------------------------- other sources


def test_shards_are_listed_and_read_through_fsspec(tmp_path):
    import fsspec

    images, labels = pictures(9)
    for name, rows in (("train-0", slice(3)), ("train-1", slice(3, 6)), ("val-0", slice(6, 9))):
        content = write_shard(tmp_path / "a.tar", images[rows], labels[rows]).read_bytes()
        fsspec.filesystem("memory").pipe(f"/bucket/set-{name}.tar", content)
    for url in ("memory://bucket", "memory://bucket/*.tar", "memory://bucket/set-train-{0..1}.tar"):
        assert np.array_equal(contents(opened(url))[0], images[:6])
    assert open_held_out(DataConfig(data="memory://bucket")).size == 3
    with pytest.raises(UserError, match="typo"):
        opened("typo://bucket/a.tar")


def test_published_pairs_may_come_in_files_of_any_count(tmp_path):
    noise = torch.randn(12, 1, 4, 4)
    for number, rows in enumerate((slice(3), slice(3, 8), slice(8, 9), slice(9, 12))):
        for side, values in (("latent", noise), ("image", -noise)):
            torch.save(values[rows], put(tmp_path / side / f"{number}.pkl", b""))
    training, held_out = open_pairs(tmp_path, 12)
    batches = [part.head(12) for part in (held_out, training)]
    assert torch.equal(torch.cat([b.context for b in batches]), noise) and torch.equal(
        batches[1].x, -batches[1].context
    )


def test_an_olz_and_a_map_without_its_first_line_or_a_slider_s_length_are_read(tmp_path):
    start = osu_text(objects=1).rpartition("256,192")[0]
    whole, short = (
        start + "100,100,3000,2,0,L|130:140,1,50\n",
        start.partition("\n")[2] + "100,100,3000,2,0,L|130:140,1\n",
    )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.osu", short)
    data = opened(put(tmp_path / "set.olz", buffer.getvalue()))
    assert np.allclose(data.points(0), osu.parse(whole.encode()).points)


# ---------------------------------------------------------------------------------------------------------- commands


def test_inspect_prints_what_it_found_and_draws_it(tmp_path):
    images, labels = pictures(12)
    write_folder(tmp_path / "data/train", images, labels)
    write_folder(tmp_path / "data/val", images[:2])
    result = run("common.inspect", tmp_path / "data", "--json", "--resolution", 4, "--out", tmp_path / "x.png").json
    expected = {
        "count": 12,
        "classes": ["0", "1", "2"],
        "shape": [1, 4, 4],
        "splits": {"train": 12, "val": 2},
        "skipped": 0,
    }
    assert expected.items() <= result.items()
    grid = np.asarray(Image.open(tmp_path / "x.png").convert("L"))
    assert [grid[2:98, 2 + 98 * i :][:, :96].mean() for i in (0, 4)] == pytest.approx([40, 125], abs=10)
    assert "train 12, val 2" in run("common.inspect", tmp_path / "data").out
