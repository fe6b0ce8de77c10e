"""A command replaces only what it wrote itself, and a run's folder is neither data nor another run's."""

import json
import os
import shutil

import numpy as np
import pytest

from helpers import (
    NANO,
    Process,
    assert_identical,
    config,
    encoded,
    log,
    opened,
    pictures,
    put,
    refused,
    run,
    snapshot,
    untouched,
    wait_for,
    write_folder,
)

SCORE = "common.eval_fid {teacher} --features {classifier} --num 4 --steps 1"
OUTPUTS = {  # the command, and the file that it would write
    "grid": ("common.sample {teacher} --num 2 --out x.png", "x.png"),
    "samples": ("common.sample {teacher} --num 2 --out x.npz", "x.npz"),
    "maps": ("common.sample {mapper} --beatmap {map} --steps 1 --out x.png", "x.png"),
    "nearest": (f"{SCORE} --nearest x.png", "x.png"),
    "save_ref": (f"{SCORE} --save_ref x.npz", "x.npz"),
    "inspect": ("common.inspect {images} --out x.png", "x.png"),
    "compare": ("common.compare {teacher} --out x.png", "x.png"),
    "export": ("common.export {teacher} --out x.pt2", "x.pt2"),
    "onnx": ("common.export {autoencoder} --out x.onnx", "x.decoder.onnx"),
    "notes": ("common.export {autoencoder} --out x.pt2", "x.pt2.json"),
}
FOLDERS = {
    "samples": "common.sample {teacher} --num 2 --out x",
    "convert": "common.convert {teacher} x",
    "output_dir": "train_dit.py --data {images} --max_steps 1 --output_dir x",
    "pairs": "train_get.py --teacher {teacher} --num_pairs 20 --max_steps 1 --pairs x",
}


@pytest.fixture(scope="module")
def words(teacher, classifier, autoencoder, images, maps, tmp_path_factory):
    mapper = tmp_path_factory.mktemp("mapper")
    run(*NANO, "--data", maps, "--seq_len", 16, "--max_steps", 1, "--output_dir", mapper)
    paths = dict(teacher=shutil.copytree(teacher, mapper.with_name("own_teacher")), classifier=classifier)
    paths |= dict(autoencoder=autoencoder, images=images, mapper=mapper, map=min(maps.rglob("*.osu")))
    return lambda command: [word.format(**paths) for word in command.split()]


@pytest.mark.parametrize("command, name", OUTPUTS.values(), ids=OUTPUTS)
def test_every_output_spares_a_stranger_s_file_and_replaces_its_own(command, name, words, tmp_path):
    if name.endswith(".npz"):
        np.savez(tmp_path / name, pictures(3)[0])
    else:
        put(tmp_path / name, encoded(pictures(1)[0][0]) if name.endswith(".png") else b'{"format_version": 1}')
    before = snapshot(tmp_path)
    assert name in refused(*words(command), cwd=tmp_path) and snapshot(tmp_path) == before
    (tmp_path / name).unlink()
    run(*words(command), cwd=tmp_path)
    os.utime(tmp_path / name, (0, 0))
    run(*words(command), cwd=tmp_path)
    assert (tmp_path / name).stat().st_mtime > 0


@pytest.mark.parametrize("command", FOLDERS.values(), ids=FOLDERS)
@pytest.mark.parametrize("name", ["x", "x/config.json"])
def test_every_output_folder_spares_a_stranger_s_file(command, name, words, tmp_path):
    put(tmp_path / name, b"{}")
    before = snapshot(tmp_path)
    refused(*words(command), cwd=tmp_path)
    assert snapshot(tmp_path) == before


def test_an_earlier_output_is_spared_as_an_input_and_by_another_command(words, tmp_path):
    for out in ("in/x.png", "x.npz"):
        run(*words("common.sample {teacher} --num 2 --out"), out, cwd=tmp_path)
    (tmp_path / "link.png").symlink_to("in/x.png")
    before = snapshot(tmp_path)
    for image, why in {"in/x.png": "an input", "link.png": "an input", "in": "our commands wrote"}.items():
        assert why in refused(*words("common.sample {teacher} --out in/x.png --init_image"), image, cwd=tmp_path)
    assert "not written by" in refused(*words("common.inspect {images} --out in/x.png"), cwd=tmp_path)
    assert "not written by" in refused(*words(f"{SCORE} --save_ref x.npz"), cwd=tmp_path)
    assert snapshot(tmp_path) == before
    run(*NANO, "--data", "x.npz", "--max_steps", 1, "--output_dir", "run", cwd=tmp_path)
    assert "an input" in refused("common.sample", "run", "--out", "x.npz", cwd=tmp_path)  # its training data


def test_a_repeated_command_replaces_its_own_file_wherever_that_lies(words, tmp_path):
    write_folder(tmp_path / "data", pictures(5)[0])
    twin = shutil.copytree(words("{teacher}")[0], tmp_path / "twin")
    settings = config(twin) | {f"a_setting_of_a_copy_{i}": i for i in range(60)}  # for a header of over a kilobyte
    put(twin / "config.json", json.dumps(settings).encode())
    for command in (
        "common.inspect data --out data/seen.png",
        "common.sample {teacher} --labels 1 --num 1 --out 1/x.png",
        "common.compare {teacher} twin --out x.csv",
    ):
        run(*words(command), cwd=tmp_path)
        first = (out := tmp_path / command.split()[-1]).read_bytes()
        os.utime(out, (0, 0))
        run(*words(command), cwd=tmp_path)
        assert out.stat().st_mtime > 0 and out.read_bytes() == first


def test_a_conversion_spares_what_appears_in_its_folder_meanwhile(teacher, images, tmp_path):
    run(*NANO, "--data", images, "--init_from", teacher, "--lora", 2, "--max_steps", 1, "--output_dir", tmp_path / "a")
    arrive = """
import pathlib, common.checkpoint.reading as reading
def read_weights(self, original=reading.Checkpoint.read_weights):
    pathlib.Path("out").mkdir(), pathlib.Path("out/thesis.txt").write_text("mine")
    return original(self)
reading.Checkpoint.read_weights = read_weights
"""
    refused("common.convert", "a", "out", cwd=tmp_path, before=arrive)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["thesis.txt"]


def test_an_export_to_a_full_disk_and_too_wide_an_animation_are_refused(teacher, tmp_path):
    full = "import resource as r, signal as s; s.signal(s.SIGXFSZ, s.SIG_IGN); r.setrlimit(r.RLIMIT_FSIZE, (9000,) * 2)"
    assert "too large" in refused("common.export", teacher, "--out", tmp_path / "x.pt2", before=full)
    flags = ("--interpolate", 2, "--num", 30, "--columns", 1, "--scale", 70, "--out", tmp_path / "x.webp")
    assert "16,383" in refused("common.sample", teacher, *flags) and not list(tmp_path.iterdir())


def test_a_file_s_name_does_not_become_a_folder(teacher, tmp_path):
    for name in ("x.jpg", "x.TIFF", "x.mp4", "x.safetensors"):
        assert ".png, .gif, .webp or .npz" in refused("common.sample", teacher, "--out", tmp_path / name)
    assert "name a folder" in refused("common.convert", teacher, tmp_path / "x.safetensors")
    assert not list(tmp_path.iterdir())
    for name in ("cfg1.5", "x.best/"):
        run("common.sample", teacher, "--num", 1, "--out", f"{tmp_path}/{name}")
        assert [path.name for path in (tmp_path / name).iterdir()] == ["000000.png"]


def test_two_samplings_cannot_share_a_folder(teacher, tmp_path):
    slow = f"""
import os, time, common.generate as generate
def draw(*given, original=generate.to_uint8):
    open({str(tmp_path / "drawing")!r}, "w")
    while not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.01)
    return original(*given)
generate.to_uint8 = draw
"""
    command = ("common.sample", teacher, "--steps", 1, "--out", tmp_path / "out", "--num")
    first = Process(*command, 2, before=slow)
    wait_for((tmp_path / "drawing").exists)
    try:
        assert "in use" in refused(*command, 3, "--seed", 1)
    finally:
        (tmp_path / "go").touch()
    assert first.wait().code == 0 and len(list((tmp_path / "out").iterdir())) == 2


def test_a_run_inside_its_data_is_not_read_as_data(tmp_path):
    data = write_folder(tmp_path / "data", pictures(12)[0])
    flags = (*NANO, "--data", data, "--max_steps", 3, "--sample_every", 1, "--output_dir")
    run(*flags, tmp_path / "unbroken")
    run(*flags, data / "runs/dit", "--stop_at", 1)
    run(*flags, data / "runs/dit")
    assert_identical(data / "runs/dit", tmp_path / "unbroken")
    assert opened(data / "**/*.png").size == 12
    for folder in ("runs/dit", "runs/dit/samples", "runs/*/samples/*.png"):
        assert "run's own files" in refused("common.inspect", data / folder)
    write_folder(data / "more", pictures(3)[0])
    for folder in (data, data / "more"):  # it would hide those images from its own resume
        assert "never data" in refused(*flags, folder)


def test_a_log_is_cleared_only_by_its_own_run_when_that_never_saved(images, tmp_path):
    flags = (*NANO, "--data", images, "--max_steps", 4, "--log_every", 1)
    dying = "import os, common.run.saving as saving; saving.Saver.snapshot = lambda *_: os._exit(9)"
    assert Process(*flags, "--output_dir", tmp_path, before=dying).wait().code == 9
    assert "log of another run" in untouched(tmp_path, *flags, "--lr", 0.5)
    run(*flags, "--output_dir", tmp_path)
    assert log(tmp_path, "step") == [1, 2, 3, 4]
    shutil.rmtree(tmp_path / "checkpoints")  # as for space
    assert "log of another run" in untouched(tmp_path, *flags)
