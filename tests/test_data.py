"""Every kind of image data, clean and not."""

import functools
import http.server
import struct
import threading
import time
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from common.config import DataConfig, RunConfig
from common.data import open_data, open_held_out
from common.data.decoding import Decoder
from common.data.loader import Loader
from common.errors import UserError

from helpers import (
    NANO,
    assert_identical,
    contents,
    encoded,
    log,
    opened,
    osu_text,
    pictures,
    put,
    refused,
    run,
    spawn,
    tensors,
    write_folder,
    write_h5,
    write_idx,
    write_shard,
    write_tar,
)  # fmt: skip

PNG = encoded(pictures(1)[0][0])
LAZY = "import common.data.images as images; images._SMALL_COUNT = 0"


def table(images, labels, image="img", label="fine_label"):
    import datasets

    features = datasets.Features(
        {
            image: datasets.Image(),
            "coarse": datasets.ClassLabel(num_classes=9),
            label: datasets.ClassLabel(names=list("xyz")),
        }
    )
    cells = [{"bytes": encoded(picture), "path": None} for picture in images]
    return datasets.Dataset.from_dict({image: cells, "coarse": [8] * len(cells), label: labels.tolist()}, features)


@pytest.mark.parametrize("kind", ["idx", "folder", "parquet", "streamed", "saved", "shard"])
def test_the_same_pictures_in_any_layout_give_the_same_tensors_and_train(kind, tmp_path):
    images, labels = pictures(64)
    path = tmp_path / "my [data] é"
    if kind in ("parquet", "streamed"):  # as on the Hub
        (path / "data").mkdir(parents=True)
        for name, rows in (
            ("train-00000-of-00002", slice(40)),
            ("train-00001-of-00002", slice(40, 64)),
            ("test-00000-of-00001", slice(5)),
        ):
            table(images[rows], labels[rows]).to_parquet(tmp_path / "part")
            (tmp_path / "part").rename(path / f"data/{name}.parquet")
    elif kind == "saved":
        table(images, labels, "image", "label").save_to_disk(path := tmp_path / "saved")
    else:
        {"idx": write_idx, "folder": write_folder, "shard": lambda p, *a: write_shard(p / "a#b:c.tar", *a)}[kind](
            path, images, labels
        )
    data = opened(path, streaming=kind == "streamed")
    assert all(np.array_equal(*pair) for pair in zip(contents(data), (images, labels), strict=True))
    assert data.space.classes == list("xyz" if kind in ("parquet", "streamed", "saved") else "012")
    if kind == "parquet":
        assert open_held_out(DataConfig(data=str(path))).size == 5
        assert opened(path, label_column="coarse").space.num_classes == 9
        with pytest.raises(UserError, match="--image_column"):
            opened(path, image_column="typo")
    flags = ("--streaming", "--shuffle_buffer", 8, "--num_workers", 2) if kind == "streamed" else ()
    run(*NANO, "--data", path, "--max_steps", 4, "--output_dir", tmp_path / "run", *flags)
    np.savez(tmp_path / "plain.npz", images, labels=labels)
    run(*NANO, "--data", tmp_path / "plain.npz", "--max_steps", 4, "--output_dir", tmp_path / "plain")
    ours, plain = (tensors(tmp_path / name) for name in ("run", "plain"))
    if data.is_stream:  # its order is its own, but it holds the same images
        assert torch.equal(ours["model/gaussian.variance"], plain["model/gaussian.variance"])
        assert log(tmp_path / "run", "loss") == pytest.approx(log(tmp_path / "plain", "loss"), rel=0.5)
    else:
        assert_identical(tmp_path / "run", tmp_path / "plain")


def test_a_hub_id_goes_to_datasets(monkeypatch):
    import datasets

    splits = datasets.DatasetDict(train=table(*pictures(6)), test=table(*pictures(3)))
    monkeypatch.setattr(datasets, "load_dataset", lambda name, streaming: {"owner/name": splits}[name])
    assert opened("owner/name").size == 6 and open_held_out(DataConfig(data="owner/name")).size == 3
    with pytest.raises(UserError, match="--data owner/typo"):
        opened("owner/typo")


def test_each_image_counts_once_and_clutter_is_neither_data_nor_a_class(tmp_path):
    for name, kind, size in (
        ("a.zip.d/1.JPG", "JPEG", 9),
        ("a.zip.d/deep/er/2.jpeg", "JPEG", 30),
        ("c[1]/3.webp", "WEBP", 12),
        ("é f/4.tif", "TIFF", 8),
    ):
        put(tmp_path / name, encoded(pictures(1, size, 3)[0][0], kind))
    for name in ("Thumbs.db", "c[1]/._x.png", ".ipynb_checkpoints/x.png", "__MACOSX/y.png", "notes/readme.txt"):
        put(tmp_path / name, PNG)
    (tmp_path / "c[1]/loop").symlink_to(tmp_path)
    data = opened(tmp_path, train=True)
    assert (data.size, data.space.classes, data.space.class_counts) == (4, ["a.zip.d", "c[1]", "é f"], [2, 1, 1])
    assert data.space.shape == (3, 64, 64) and not data.skipped


@pytest.mark.parametrize(
    "names, size, classes, held_out",
    [(["a train.png", "b.png"], 2, [], None), (["car/1.png", "train/1.png"], 2, ["car", "train"], None),
     (["train/a/1.png", "train/b/1.png", "train/b/2.png", "val/a/1.png", "val/b/1.png"], 3, ["a", "b"], 2)],
)  # fmt: skip
def test_classes_and_splits_are_told_apart(tmp_path, names, size, classes, held_out):
    for name in names:
        put(tmp_path / name, PNG)
    data, validation = opened(tmp_path), open_held_out(DataConfig(data=str(tmp_path)))
    assert (data.size, data.space.classes, validation and validation.size) == (size, classes, held_out)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_comes_out_upright(kind, orientation):
    import io

    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112] = orientation
    blocks = np.arange(6, dtype=np.uint8).reshape(2, 3).repeat(32, 0).repeat(32, 1) * 50
    content = encoded(blocks, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("L")
    expected = np.asarray(upright.reduce(4), int)
    for quick in (False, True):
        assert np.abs(Decoder((1, *expected.shape), quick=quick)(content, "x")[0] - expected).mean() < 3


@pytest.mark.parametrize("seed", range(12))
def test_any_mode_size_and_name_decodes_to_the_picture_s_colour(seed, tmp_path):
    random, expected = np.random.default_rng(seed), {}
    modes = [
        ("L", "PNG"),
        ("RGB", "JPEG"),
        ("CMYK", "JPEG"),
        ("P", "GIF"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("I;16", "PNG"),
        ("I;16", "TIFF"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("1", "PNG"),
        ("F", "TIFF"),
    ]
    for index, (mode, kind) in enumerate(modes):
        size, level = tuple(random.integers(1, 90, 2).tolist()), 255 if mode == "1" else int(random.integers(20, 230))
        image = Image.new("L", size, level)
        if mode in ("I;16", "F"):
            image = Image.fromarray(np.asarray(image) * (np.uint16(257) if mode == "I;16" else np.float32(1 / 255)))
        image = image.convert(mode)
        if "A" in mode:
            image.putalpha(128)
            level = (level + 255) / 2
        extension = "".join(letter.upper() if random.random() < 0.5 else letter for letter in kind.lower())
        name = f"{index:02d}{''.join(random.choice(list(' é[]{}*#%$;.-雪'), 6))}.{extension}"
        put(
            tmp_path / name,
            encoded(image, kind, **({"exif": b"Exif\0\0MM\0*\xff\xff\xff\xffbad"} if kind == "JPEG" else {})),
        )
        expected[name] = level
    height, width = random.integers(1, 40, 2)
    for train in (False, True):
        images, _ = contents(opened(tmp_path, train, resolution=f"{height}x{width}"))
        assert images.shape == (len(modes), height, width, 3)
        assert np.abs(images - np.reshape(list(expected.values()), (-1, 1, 1, 1))).max() <= 3


@pytest.mark.parametrize("size", [(50, 37), (37, 90), (16, 16), (9, 12)])
def test_the_centre_crop_is_torchvision_s(size):
    from torchvision.transforms import functional as tv

    image = Image.fromarray(pictures(1, 90, 3)[0][0][: size[0], : size[1]] * 3)
    expected = tv.pil_to_tensor(tv.center_crop(tv.resize(image, 16, tv.InterpolationMode.BICUBIC), 16)).int().numpy()
    assert np.abs(Decoder((3, 16, 16))(encoded(image), "x") - expected).max() <= 1


def test_only_training_decodes_jpegs_at_a_reduced_size(tmp_path):
    image = Image.fromarray(pictures(1, 32, 3)[0][0] * 3).resize((256, 256))
    put(tmp_path / "a.jpg", encoded(image, "JPEG"))
    full = np.asarray(Image.open(tmp_path / "a.jpg").resize((32, 32), Image.Resampling.BICUBIC), int)
    scored, trained = (contents(opened(tmp_path, train, resolution="32"))[0][0] for train in (False, True))
    assert np.array_equal(scored, full) and 0 < np.abs(trained - full).mean() < 8


def test_random_crops_and_flips_follow_the_seed_and_the_step(tmp_path):
    put(tmp_path / "a.png", encoded(np.tile(np.arange(12, dtype=np.uint8), (8, 1))))
    data = opened(tmp_path, train=True, resolution="8", crop="random", flip=True)
    rows = Loader(data, RunConfig(batch_size=200), range(3, 4)).share(3).x[:, 0, 0]
    assert {tuple(row.tolist()) for row in rows} == {tuple(range(i, i + 8))[::way] for i in range(5) for way in (1, -1)}
    assert torch.equal(rows, Loader(data, RunConfig(batch_size=200), range(3, 9)).share(3).x[:, 0, 0])


def huge_png():
    header = b"IHDR" + struct.pack(">2I5B", 40_000, 40_000, 8, 0, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_bad_files_are_skipped_by_name_and_counted(tmp_path, capsys):
    bad = {"empty.png": b"", "cut.png": PNG[:60], "huge.png": huge_png()}
    for name, content in bad.items():
        put(tmp_path / name, content)
    with pytest.raises(UserError, match=str(tmp_path)):
        opened(tmp_path)
    capsys.readouterr()
    assert opened(write_folder(tmp_path, pictures(15)[0])).size == 15
    message = capsys.readouterr().err
    assert all(name in message for name in bad) and "3 skipped" in message and "150,000,000 pixels" in message


def test_a_file_that_fails_late_keeps_the_batch_size_and_exact_resume_under_fork_and_spawn(tmp_path):
    data = write_folder(tmp_path / "data", *pictures(20))
    put(data / "1/0008.png", PNG[:60])
    flags = (*NANO, "--data", data, "--max_steps", 10, "--flip")
    assert "1/0008.png" in run(*flags, "--output_dir", tmp_path / "a", "--num_workers", 0, before=LAZY).err
    assert (
        "1/0008.png" in run(*flags, "--output_dir", tmp_path / "b", "--num_workers", 2, "--stop_at", 7, before=LAZY).err
    )
    spawned = LAZY + "; import multiprocessing; multiprocessing.set_start_method('spawn', force=True)"
    run(*flags, "--output_dir", tmp_path / "b", "--num_workers", 1, before=spawned)
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert log(tmp_path / "a", "skipped_files") == [1]


def test_odd_tar_members_give_three_images_with_their_labels(tmp_path):
    jpeg = encoded(pictures(1)[0][0], "JPEG")
    members = {
        "a.v2.jpg": jpeg,
        "a.cls": b"2\n",
        "b.JPEG": jpeg,
        "b.json": b'{"label": 1}',
        "._b.png": b"x",
        "c.cls": b"0",
        "c.png": PNG,
        "d.cls": b"7",
    }
    data = opened(write_tar(tmp_path / "odd.tar", members))
    assert contents(data)[1].tolist() == [2, 1, 0] and not data.skipped


@pytest.mark.parametrize("length", [5 * 2048 + 540, 5 * 2048])  # inside a member, and between two
def test_a_cut_off_shard_is_named_and_its_start_is_used(tmp_path, length, capsys):
    shard = write_shard(tmp_path / "cut.tar", *pictures(10))
    shard.write_bytes(shard.read_bytes()[:length])
    assert len(contents(opened(shard))[0]) >= 4 and f"skipped {shard}" in capsys.readouterr().err


def test_shards_of_only_text_are_an_error(tmp_path):
    for i in range(3):
        write_tar(tmp_path / f"{i}.tar", {f"{n}.txt": b"text" for n in range(100)})
    assert "no readable images" in refused(*NANO, "--data", tmp_path, "--output_dir", tmp_path / "run")


@pytest.mark.parametrize("sizes", [(20,), (3, 17)])
def test_few_shards_feed_two_processes_of_two_workers_differently(tmp_path, sizes):
    for index, size in enumerate(sizes):
        write_shard(tmp_path / f"{index}.tar", *pictures(size, seed=index))
    show = """
import common.data.loader as loader
def show(self, original=loader.Workers.__next__):
    batch = original(self)
    print("batch", batch.x.flatten(1).sum(1).tolist())
    return batch
loader.Workers.__next__ = show
"""
    flags = (
        *NANO,
        "--data",
        tmp_path / "*.tar",
        "--output_dir",
        tmp_path / "run",
        "--batch_size",
        12,
        "--max_steps",
        4,
        "--num_workers",
        2,
        "--shuffle_buffer",
        30,
    )
    batches = []
    for pause in (2, 0):  # a resume does not replay, either
        results = [process.wait(60) for process in spawn(*flags, "--stop_at", pause, processes=2, before=show)]
        assert [result.code for result in results] == [0, 0], results
        batches += [line for result in results for line in result.out.splitlines() if line.startswith("batch")]
    assert len(set(batches)) == len(batches) == 8


def test_urls_and_patterns_work_and_never_reach_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = pictures(12)
    for i in range(2):
        write_shard(tmp_path / f"$(touch${{IFS}}hit);-0{i}.tar", images[6 * i :][:6], labels[6 * i :][:6])
        write_shard(tmp_path / f"web/$(id);s-0{i}.tar", images[6 * i :][:6], labels[6 * i :][:6])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "web")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/$(id);s-{{00..01}}.tar"
        for name in (url, "web/$(id);s-{00..01}.tar", "*.tar", "web"):
            assert np.array_equal(contents(opened(name))[0], images)
        began = time.monotonic()
        with pytest.raises(UserError, match="404") as error:
            opened(url.replace("s-", "typo-") + "?token=secret")
        assert "secret" not in str(error.value)
        server.shutdown()
    for name in ("pipe:touch hit", "pipe:touch hit; cat {a,b}.tar", "web/$(id);s-{00..02}.tar"):
        with pytest.raises(UserError, match="--data"):
            opened(name)
    assert not (tmp_path / "hit").exists() and time.monotonic() - began < 30


def test_a_class_that_a_huge_stream_s_index_missed_asks_for_num_classes(tmp_path):
    images, labels = pictures(30)
    for index in range(2):  # the one that is counted first has fewer classes
        write_shard(tmp_path / f"data/{index}.tar", images, labels if index else labels // 2)
    huge = "import common.data.stream as s; s._ENOUGH = 1; s.StreamIndex.is_sorted = False\n"
    huge += "s.Stream.is_local = property(lambda _: False, lambda *_: None); s.Stream.identify = s.Data.identify\n"
    huge += "import common.data.shards as t; del t.Shards.identify; s.Stream._shard_order = lambda *_: [0, 1]"
    flags = (*NANO, "--data", tmp_path / "data", "--max_steps", 20, "--shuffle_buffer", 30)
    assert "--num_classes" in refused(*flags, "--output_dir", tmp_path / "a", before=huge)
    assert "3 classes" in run(*flags, "--output_dir", tmp_path / "b", "--num_classes", 3, before=huge).err


def test_the_bundled_set_is_the_start_of_fashion_mnist():
    data, held_out = open_data(DataConfig()), open_held_out(DataConfig())
    assert (data.size, held_out.size, data.space.shape, data.space.num_classes) == (8000, 2000, (1, 28, 28), 10)
    assert data.head(5).labels.tolist() == [9, 0, 0, 3, 0] and held_out.head(5).labels.tolist() == [9, 2, 1, 1, 6]


@pytest.mark.parametrize("kind", ["folder", "idx", "shards", "parquet", "streamed", "h5", "osu"])
def test_every_kind_of_data_is_known_again_when_moved_and_told_from_other_data(tmp_path, kind):
    import datasets

    def make(name, seeds):
        folder = tmp_path / name
        for seed in seeds:
            images, labels = pictures(6, seed=seed)
            stem = 9 - seed % 10  # so that added files come first
            if kind == "folder":
                write_folder(folder / str(stem), images)
            elif kind == "shards":
                write_shard(folder / f"{stem}.tar", images, labels)
            elif kind == "h5":
                write_h5(folder / f"{stem}.h5", images[..., 0])
            elif kind == "osu":
                put(folder / f"{stem}.osu", osu_text(seed=seed).encode())
            elif kind != "idx":
                table = datasets.Dataset.from_dict({"image": [encoded(image) for image in images]})
                table.to_parquet(put(folder / f"{stem}.parquet", b""))
        if kind == "idx":
            write_idx(folder, *map(np.concatenate, zip(*(pictures(6, seed=seed) for seed in seeds), strict=True)))
        return opened(folder, streaming=kind == "streamed" and name != "first")

    before = make("first", [0, 1]).fingerprint().contents
    others = {"moved": [0, 1], "grown": range(9), "other": [10, 11], "half": [0, 11]}
    assert [name for name, seeds in others.items() if make(name, seeds).fingerprint().contents == before] == ["moved"]


def test_fashion_mnist_s_classes_have_names_unless_a_model_knows_them_by_number(tmp_path):
    bundled = open_data(DataConfig())
    images, labels = contents(bundled)
    shown = {name: images[labels == index].mean(axis=(0, 3)) for index, name in enumerate(bundled.space.classes)}
    assert shown["Trouser"][:, :6].mean() < 5 and shown["Sneaker"][:6].mean() < 5 < shown["Coat"][:6].mean()

    longer = write_idx(tmp_path / "whole", np.concatenate([images, images[:5]]), np.append(labels, labels[:5]))
    assert opened(longer).space.classes == bundled.space.classes
    numbers = list("0123456789")
    assert opened(write_idx(tmp_path / "other", images, labels[::-1])).space.classes == numbers
    cfg = DataConfig()
    cfg.known_classes = numbers
    assert open_data(cfg).space.classes == numbers
