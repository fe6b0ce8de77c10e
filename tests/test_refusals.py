"""Nothing warns and goes on with the wrong thing: the result is right, or a message names the cause and the flag."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from common.data import annotations, open_data
from common.errors import UserError
from common.inspect import Config

from helpers import (
    NANO,
    QUIET,
    ROOT,
    assert_identical,
    contents,
    encoded,
    opened,
    pictures,
    put,
    refused,
    run,
    sample,
    write_folder,
    write_shard,
)

IMAGES, LABELS = pictures(40)
PNG = encoded(IMAGES[0])
STRIPES = np.arange(24).repeat(24).reshape(24, 24) // 5  # five labels, whose edges a resize to 8 would blend


def with_palette(indices):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128])
    return image


MAPS = {
    "small numbers": STRIPES.astype(np.uint8), "void": np.where(STRIPES == 4, 255, STRIPES).astype(np.uint8),
    "many classes": (STRIPES + 140).astype(np.uint8), "as colour": np.dstack([STRIPES.astype(np.uint8)] * 3),
    "deep": Image.fromarray((STRIPES + 800).astype("u2")), "palette": with_palette(STRIPES),
}  # fmt: skip


@pytest.mark.parametrize("labels", MAPS.values(), ids=MAPS)
def test_each_label_of_a_map_reaches_the_model_distinct_and_unblended(labels, tmp_path):
    cfg = Config(data=str(write_folder(tmp_path / "a", IMAGES[:3])), condition_data=str(tmp_path / "b"))
    write_folder(tmp_path / "b", [labels] * 3)
    colours = open_data(cfg).head(1).context.partner[0].flatten(1).T.unique(dim=0)
    assert len(colours) == 5 and torch.pdist(colours, p=np.inf).min() > 0.25


def test_a_model_of_label_maps_reads_new_ones_as_it_did_in_training(autoencoder, tmp_path):
    write_folder(tmp_path / "b", [STRIPES.astype(np.uint8)])
    flags = ("--data", write_folder(tmp_path / "a", IMAGES[:1]), "--condition_data", tmp_path / "b", "--max_steps", 20)
    run(*NANO, *flags, "--output_dir", tmp_path / "run")
    write_folder(tmp_path / "c", [STRIPES.T.astype(np.uint8)])
    given = ((), ("--condition_data", tmp_path / "b"), ("--condition_data", tmp_path / "c"))
    own, named, other = (sample(tmp_path / "run", tmp_path, "--num", 1, *each) for each in given)
    assert np.array_equal(own, named) and not np.array_equal(own, other)
    gray = ("--vae", autoencoder, "--output_dir", tmp_path / "latent")
    assert "labels of a map would merge" in refused(*NANO, *flags, *gray)


def test_a_loose_picture_is_skipped_by_name_and_many_are_refused(teacher, classifier, tmp_path, capsys):
    put(write_folder(tmp_path, IMAGES, LABELS) / "cover.png", PNG)
    data = opened(tmp_path)
    assert (data.size, data.space.classes) == (40, ["0", "1", "2"]) and "cover.png" in capsys.readouterr().err
    write_folder(tmp_path, IMAGES)
    with pytest.raises(UserError, match="41 of 81.*--no_conditional"):
        opened(tmp_path)
    scoring = ("--features", classifier, "--num", 4, "--steps", 1, "--json")
    assert (
        run("common.eval_fid", teacher, "--ref", tmp_path, *scoring).json["num_reference"] == 81
    )  # it needs no labels


@pytest.mark.parametrize("kind", ["broken", "cut off", "late", "heic", "unlabelled", "shards"])
def test_much_of_a_set_is_not_skipped_unless_a_flag_allows_it(kind, tmp_path):
    data = tmp_path / "data"
    if kind == "shards":
        write_shard(data / "0.tar", IMAGES, LABELS), put(data / "1.tar", b"<html>")
    else:
        write_folder(data, IMAGES)
    if kind == "unlabelled":
        put(data / "labels.csv", b"file,label\n" + "".join(f"{i:04d}.png,{i % 2}\n" for i in range(20)).encode())
    for index in range(20 * (kind not in ("shards", "unlabelled"))):
        put(data / f"x{index}.{'heic' if kind == 'heic' else 'png'}", b"x" if kind == "broken" else PNG[:60])
    lazy = "import common.data.images as images; images._SMALL_COUNT = 0" * (kind == "late")
    flags = (*NANO, "--network", "plain", "--data", data, "--max_steps", 15, "--output_dir", tmp_path / "run")
    assert "--max_skipped" in refused(*flags, before=lazy)
    run(*flags, "--max_skipped", 0.6, before=lazy)


def test_a_tiff_stack_is_refused_and_a_tiff_with_a_preview_is_read(tmp_path):
    first, *rest = (Image.fromarray(image[..., 0]) for image in IMAGES[:5])
    first.save(write_folder(tmp_path / "stack", IMAGES) / "a.tif", save_all=True, append_images=rest)
    with pytest.raises(UserError, match="a.tif is a stack of 5 pages"):
        opened(tmp_path / "stack")
    first.save(tmp_path / "b.tif", save_all=True, append_images=[first.reduce(2)])
    assert np.array_equal(contents(opened(tmp_path / "b.tif"))[0][0], IMAGES[0])


def test_nan_is_never_trained_on_and_a_hot_pixel_darkens_no_set(tmp_path):
    floats = IMAGES[..., 0] / np.float32(255)
    floats[3, 2, 2] = np.nan
    np.savez(tmp_path / "a.npz", floats)
    with pytest.raises(UserError, match="1 of the 40.*NaN.*index 3"):
        opened(tmp_path / "a.npz", train=True)
    for index, image in enumerate(floats):
        put(tmp_path / f"tiffs/{index}.tif", encoded(Image.fromarray(image), "TIFF"))
    assert [os.path.basename(name) for name in opened(tmp_path / "tiffs", train=True).skipped] == ["3.tif"]
    deep = IMAGES.astype("u2")
    deep[5, 0, 0] = 65535
    np.savez(tmp_path / "hot.npz", deep)
    with pytest.raises(UserError, match="nearly all.*--value_range"):
        opened(tmp_path / "hot.npz", train=True)


@pytest.mark.parametrize(
    "header, row, message",
    [
        ("file_name,label", "other{i}.png,{i}", "names none of the images"),
        ("file_name,species", "{i:04d}.png,cat", "gives no label.*--label_column"),
        ("file_name,label", "{i:04d}.png,", "gives no label"),
        ("file_name,category", "{i:04d}.png,cat\n{i:04d}.png,dog", "line 3.*second label"),
        ("file_name,label,split", "{i:04d}.png,a,train\n{i:04d}.png,a,test", "line 3.*second split"),
    ],
)
@pytest.mark.parametrize("name", ["data/metadata.csv", "elsewhere.csv"])
def test_a_table_that_fails_at_its_job_is_refused(header, row, message, name, tmp_path):
    table = put(tmp_path / name, "\n".join([header, *(row.format(i=i) for i in range(4))]).encode())
    data = write_folder(tmp_path / "data", IMAGES[:4])
    with pytest.raises(UserError, match=f"{table.name}.*{message}"):
        opened(data, metadata="" if "/" in name else str(table))


def test_a_prompt_is_read_whole_or_refused(captioned, tmp_path):
    flags = ("--data", captioned / "images", "--text_encoder", captioned / "encoder", "--max_steps", 1)
    run(*NANO, *flags, "--output_dir", tmp_path / "run")
    command, long = ("common.sample", tmp_path / "run", "--out", tmp_path / "x.png"), "a dark gray light square"
    assert "--cut_prompts" in refused(*command, "--prompts", "a square", long)
    assert "does not know" in refused(*command, "--prompts", "黑色的方块")
    for index in range(4):
        put(write_folder(tmp_path / "other", IMAGES[:4]) / f"{index:04d}.txt", long.encode())
    assert "--cut_prompts" in refused(*command, "--data", tmp_path / "other")
    run(*command, "--prompts", long, "--cut_prompts", "--num", 1)


@pytest.mark.parametrize("names", ["0 1", "0 1 2 3", "", "empty"])
def test_match_needs_pictures_of_each_of_the_model_s_classes(names, teacher, classifier, tmp_path):
    data = tmp_path / "data"
    for name in names.split() or [""]:
        write_folder(data / name, IMAGES[:3])
    if names == "empty":
        np.savez(data := tmp_path / "a.npz", IMAGES[:4], labels=[0, 0, 2, 2])
    flags = ("--teacher", teacher, "--match", classifier, "--data", data, "--max_steps", 1)
    message = refused("train_speedup.py", *QUIET, *flags, "--output_dir", tmp_path / "run")
    assert "--match" in message and "class" in message


def test_floats_are_scored_as_pictures_only_on_a_known_scale(classifier, tmp_path):
    floats = IMAGES / 127.5 - 1
    np.save(tmp_path / "a.npy", floats), np.savez(tmp_path / "bytes.npz", IMAGES)
    np.savez(tmp_path / "over.npz", np.where(IMAGES == 0, -1.3, floats))  # as a sampler overshoots
    scoring = ("--ref", tmp_path / "bytes.npz", "--features", classifier, "--json")
    assert "uint8" in refused("common.eval_fid", tmp_path / "a.npy", *scoring)
    assert "--value_range" in refused("common.eval_fid", tmp_path / "over.npz", *scoring)
    assert run("common.eval_fid", tmp_path / "over.npz", *scoring, "--value_range", -1, 1).json["fid"] < 1e-3


def test_a_student_is_not_scored_by_the_network_that_its_teacher_was_aligned_with(images, classifier, tmp_path):
    run(*NANO, "--data", images, "--align", classifier, "--max_steps", 1, "--output_dir", tmp_path / "dit")
    get = ("train_get.py", "--model", "GET-Nano", "--num_pairs", 20)
    students = {
        "sid": ("train_speedup.py", "--teacher", tmp_path / "dit"), "get": (*get, "--teacher", tmp_path / "dit"),
        "of_pairs": (*get, "--pairs", tmp_path / "get/pairs"),
    }  # fmt: skip
    for name, command in students.items():
        run(*command, *QUIET, "--max_steps", 1, "--output_dir", tmp_path / name)
        assert "flatter" in refused("common.eval_fid", tmp_path / name, "--features", classifier, "--num", 4)


# ---------------------------------------------------------------------------------------------------------- no hang


def test_workers_do_without_shared_memory_that_is_full(tmp_path):
    flags = (*NANO, "--data", write_folder(tmp_path / "data", IMAGES), "--max_steps", 3, "--num_workers")
    run(*flags, 0, "--output_dir", tmp_path / "plain")
    full = """
import torch
def full(*_):
    raise RuntimeError("unable to allocate shared memory: No space left on device (28)")
torch.UntypedStorage._share_fd_cpu_ = full
"""
    run(*flags, 2, "--output_dir", tmp_path / "full", before=full)
    assert_identical(tmp_path / "plain", tmp_path / "full")


def test_workers_make_steps_with_a_really_small_dev_shm(tmp_path):
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m shm /dev/shm && "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    flags = ("--data", write_folder(tmp_path / "data", IMAGES), "--resolution", 128, "--batch_size", 128)
    command = (sys.executable, *NANO, *flags, "--max_steps", 2, "--num_workers", 2, "--output_dir", tmp_path / "run")
    assert "Step 2 of 2" in subprocess.check_output([*small, *map(str, command)], cwd=ROOT, text=True, timeout=120)


def test_a_table_is_matched_to_repeated_names_with_one_comparison_a_row(tmp_path, monkeypatch):
    for index in range(60):
        put(tmp_path / f"data/images/scene{index}/0.png", PNG)
    rows = [{"file_name": f"scene{index}/0.png", "label": index} for index in range(60)]
    put(tmp_path / "data/metadata.jsonl", "\n".join(map(json.dumps, rows)).encode())
    calls, compare = [], annotations._same_folders
    monkeypatch.setattr(annotations, "_same_folders", lambda *pair: calls.append(pair) or compare(*pair))
    data = opened(tmp_path / "data")
    assert [data.names(row)[1] for row in np.argsort(contents(data)[1])] == [row["file_name"] for row in rows]
    assert len(calls) <= 2 * len(rows)
