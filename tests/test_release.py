"""What a release stored opens in every later one. tests/releases holds a few runs of each, and what it made of them."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from common.rng import random_subset

from helpers import NANO, ROOT, assert_identical, config, last, log, pictures, put, run, sample, write_folder

RELEASES = {path.parent: json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/releases/*/release.json"))}


def each(key):
    return [
        pytest.param(folder, name, id=f"{folder.name}-{name}") for folder in RELEASES for name in RELEASES[folder][key]
    ]


@pytest.mark.parametrize("release, name", each("commands"))
def test_a_released_run_goes_on_under_its_own_command_as_the_release_went_on(release, name, tmp_path):
    work, record = shutil.copytree(release / "stored", tmp_path / "work"), RELEASES[release]
    before = config(last(work / name))["settings"]
    message = run(*record["commands"][name].split(), "--stop_at", record["end"], cwd=work).err
    assert "Resuming" in message and "Changed" not in message
    assert log(work / name, "loss") == pytest.approx(record["losses"][name], rel=1e-3)
    before = {key: value for key, value in before.items() if value != "<local>"}
    known = json.loads((work / name / "paths.json").read_text())["settings"]
    assert {key for key in before if known.get(key) != before[key]} - {"data_rules", "bf16_stream", "conditional"} == {
        "stop_at"
    }


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_released_checkpoint_gives_the_same_pictures_with_no_warning_even_after_a_resume(release, tmp_path):
    work, expected = shutil.copytree(release / "stored", tmp_path / "work"), np.load(release / "pictures.npz")
    for name in ("0000.png", "0002.png", "0004.png") if "partners" in expected else ():  # those that it took unasked
        put(work / "taken" / name, (work / "small" / name).read_bytes())
    for flags, images in expected.items():
        flags += " --condition_data taken" * (flags == "partners")
        result = run("common.sample", *flags.split(), "--num", 3, "--mixed_precision", "no", "--out", "x.npz", cwd=work)
        assert np.abs(np.load(work / "x.npz")["arr_0"] - images.astype(int)).max() <= 1 < images.std(), flags
        assert "edited" not in result.err
    step = config(last(work / "dit"))["step"]
    run(*RELEASES[release]["commands"]["dit"].split(), "--lr", 0, "--stop_at", step + 1, cwd=work)
    resumed = last(work / "dit")
    shutil.copy(release / f"stored/dit/checkpoints/step_{step:07d}/ema.safetensors", resumed)
    (resumed / "config.json").write_text(json.dumps(config(resumed) | {"checksums": {}}))  # to allow that swap
    assert np.abs(sample(resumed, tmp_path, "--num", 3, "--guidance", 3) - expected["dit --guidance 3"]).max() <= 1


def test_a_released_run_keeps_the_images_that_it_held_out_and_its_best_checkpoint(classifier, tmp_path):
    """That release held out random positions, here of a set in which each image has a copy."""
    release = ROOT / "tests/releases/0a4664b"
    work, command = shutil.copytree(release / "stored", tmp_path / "work"), RELEASES[release]["commands"]["dit"].split()
    with np.load(work / "spare.npz") as arrays:
        images, labels = arrays["arr_0"], arrays["labels"]
    write_folder(work / "spared", images[random_subset(120, 8)])
    scoring = ("common.eval_fid", "dit", "--features", classifier, "--num", 8, "--json")
    expected = run(*scoring, "--ref", "spared", cwd=work).json["fid"]
    assert run(*scoring, "--split", "val", cwd=work).json["fid"] == pytest.approx(expected, rel=1e-4)

    best = config(work / "dit/checkpoints/best")["step"]
    early = shutil.copytree(work, tmp_path / "early")  # whose data changes before it has recorded which they are
    np.savez(early / "spare.npz", images[::-1], labels=labels[::-1])
    run(*command, "--stop_at", 24, "--new_data", cwd=early)
    assert config(last(early / "dit"))["data"]["size"] == 120 and log(early / "dit", "val_loss") == []

    run(*command, "--stop_at", 24, cwd=work)
    assert {path.name for path in work.glob("dit/checkpoints/best*")} == {"best", f"best_step_{best:07d}"}
    np.savez(work / "spare.npz", images[::-1], labels=labels[::-1])
    assert "16 of the 120" in run(*command, "--stop_at", 25, "--new_data", cwd=work).err  # now with their copies


LAST = ROOT / "tests/releases/87f82cf"


def test_a_released_reference_file_gives_the_same_score(tmp_path):
    work = shutil.copytree(LAST / "stored", tmp_path / "work")
    for command, fid in RELEASES[LAST]["scores"].items():
        assert run(*command.split(), cwd=work).json["fid"] == pytest.approx(fid, rel=1e-2)


@pytest.mark.parametrize("names", [("9", "10"), ("part9", "part10")], ids=["numbers", "like storage"])
def test_a_run_of_the_first_release_keeps_its_order_of_classes(names, tmp_path):
    """That release sorted them as text. Its run is made here from a twin whose classes have that order by name."""
    for folder, own in (("data", names), ("twin", "ba")):
        for name, images in zip(own, np.split(pictures(8, classes=2)[0], 2), strict=True):
            write_folder(tmp_path / folder / name, images)
    flags = (*NANO, "--data", tmp_path / "twin", "--max_steps", 6, "--batch_size", 8, "--output_dir", tmp_path / "run")
    run(*flags, "--stop_at", 3)
    stored = config(last(tmp_path / "run"))
    del stored["data"], stored["space"]["source"]["fingerprint"]
    stored["format_version"], stored["space"]["classes"] = 1, sorted(names)
    for settings in (stored["settings"], stored["space"]["source"]):
        del settings["max_skipped"], settings["value_range"]
        settings["data"] = str(tmp_path / "data")
    (last(tmp_path / "run") / "config.json").write_text(json.dumps(stored))
    run(*flags, "--data", tmp_path / "data")
    assert config(last(tmp_path / "run"))["space"]["classes"] == sorted(names)
    run(*flags, "--output_dir", tmp_path / "unbroken")
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]


def test_unfinished_samples_of_the_last_release_are_taken_up(tmp_path):
    """They are named for the model's paths and times, so this names the stored ones for their new place."""
    work = shutil.copytree(LAST / "stored", tmp_path / "work")
    model = sorted(path for path in (work / "teacher").iterdir() if path.suffix in (".json", ".safetensors"))
    listing = "".join(f"{path}/{path.stat().st_size}/{path.stat().st_mtime_ns}\n" for path in model)
    sampling = "Sampling(steps=20, guidance=1.0, sampler='shifted', guidance_interval=(0.0, 1.0))"
    how = hashlib.sha256(listing.encode()).hexdigest()[:20], "d0caa23cd73d40d8a15f", "ema", "no", (1, 8, 8)
    path = work / ".unfinished-x.npz/0.safetensors"
    with safe_open(path, "pt") as file:
        notes = file.metadata() | {"key": digest(how, (sampling, 0, False, 4), None)}
    save_file(finished := {name: value.clone() for name, value in load_file(path).items()}, path, notes)
    flags = ("--num", 4, "--batch_size", 2, "--mixed_precision", "no", "--out", "x.npz")
    assert "Going on" in run("common.sample", "teacher", *flags, cwd=work).err
    assert np.array_equal(np.load(work / "x.npz")["arr_0"][:2, ..., 0], finished["0/images"][:, 0])
