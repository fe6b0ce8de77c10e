"""What a release offered keeps working. tests/releases holds each one's scripts, names, flags and a few of its runs."""

import importlib
import inspect
import json
import re
import shutil

import numpy as np
import pytest

from helpers import NANO, QUIET, ROOT, assert_identical, config, last, log, refused, run, sample, write_vae

RELEASES = {path.parent: json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/releases/*/release.json"))}


def each(key):
    return [
        pytest.param(folder, name, id=f"{folder.name}-{name}") for folder in RELEASES for name in RELEASES[folder][key]
    ]


@pytest.mark.parametrize("release, command", each("flags"))
def test_every_released_flag_is_still_offered(release, command):
    offered = re.findall(r"(?:│ |, )(--\w+)", run(command, "--help", env={"COLUMNS": "400"}).out)
    assert set(RELEASES[release]["flags"][command]) - set(offered) == set()


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_released_name_is_still_there_and_takes_the_same_arguments(release):
    for name, released in RELEASES[release]["names"].items():
        module, path = name.split(":")
        thing = importlib.import_module(module)
        for part in path.split("."):
            thing = getattr(thing, part)
        if released is None:
            continue
        now = inspect.signature(thing).parameters
        added = [now[key] for key in now if key not in released]
        assert set(released) <= set(now), name
        assert all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added), name
        positional = [key for key, p in now.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert all(new == old for new, old in zip(positional, released, strict=False)), name


@pytest.mark.parametrize("release, name", each("commands"))
def test_a_released_run_goes_on_under_its_own_command_as_the_release_went_on(release, name, tmp_path):
    work, record = shutil.copytree(release / "stored", tmp_path / "work"), RELEASES[release]
    before = config(last(work / name))["settings"]
    message = run(*record["commands"][name].split(), "--stop_at", record["end"], cwd=work).err
    assert "Resuming" in message and "Changed" not in message
    assert log(work / name, "loss") == pytest.approx(record["losses"][name], rel=1e-3)
    after = config(last(work / name))["settings"]
    assert {key for key in before if after[key] != before[key]} == {"stop_at"}


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_released_checkpoint_gives_the_same_pictures_with_no_warning_even_after_a_resume(release, tmp_path):
    work, expected = shutil.copytree(release / "stored", tmp_path / "work"), np.load(release / "pictures.npz")
    for flags, pictures in expected.items():
        result = run("common.sample", *flags.split(), "--num", 3, "--mixed_precision", "no", "--out", "x.npz", cwd=work)
        assert np.abs(np.load(work / "x.npz")["arr_0"] - pictures.astype(int)).max() <= 1 < pictures.std(), flags
        assert "edited" not in result.err
    step = config(last(work / "dit"))["step"]
    run(*RELEASES[release]["commands"]["dit"].split(), "--lr", 0, "--stop_at", step + 1, cwd=work)
    resumed = last(work / "dit")
    shutil.copy(release / f"stored/dit/checkpoints/step_{step:07d}/ema.safetensors", resumed)
    (resumed / "config.json").write_text(json.dumps(config(resumed) | {"checksums": {}}))  # to allow that swap
    assert np.abs(sample(resumed, tmp_path, "--num", 3, "--guidance", 3) - expected["dit --guidance 3"]).max() <= 1


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_released_scripts_unedited_train_resume_sample_and_teach(release, images, teacher, tmp_path):
    work = shutil.copytree(release, tmp_path / "work", ignore=shutil.ignore_patterns("stored"))
    data = ("--data", images)
    commands = {
        "classifier": ("examples/train_classifier.py", *data),
        "tae": ("train_tae.py", "--model", "tae_nano", *data),
        "dit": ("train_dit.py", "--model", "DiT-Nano", *data, "--vae", "tae"),
        "speedup": ("train_speedup.py", "--teacher", "dit", "--nfe", 2, "--critic_steps", 2),
        "get": ("train_get.py", "--model", "GET-Nano", "--teacher", "dit", "--num_pairs", 20),
    }
    for name, command in commands.items():
        flags = (*command, *QUIET, "--max_steps", 6, "--sample_every", 6)
        run(*flags, "--output_dir", name, "--stop_at", 3, cwd=work)
        run(*flags, "--output_dir", name, cwd=work)
        run(*flags, "--output_dir", f"unbroken_{name}", cwd=work)
        assert_identical(work / name, work / f"unbroken_{name}")
        assert (work / name / command[0].split("/")[-1]).read_bytes() == (release / command[0]).read_bytes()
        if name != "classifier":
            asked = ("--num", 20, "--mixed_precision", "no", *("--labels", 0, 1, 2) * (name != "tae"))
            run("common.sample", name, *asked, "--out", f"{name}.npz", cwd=work)
            scoring = ("--features", "classifier", "--ref", images, "--json", *asked)
            of_run, of_file = (run("common.eval_fid", each, *scoring, cwd=work).json for each in (name, f"{name}.npz"))
            assert of_run["fid"] == pytest.approx(of_file["fid"], rel=1e-4)
            assert np.load(work / f"{name}.npz")["arr_0"].shape == (20, 8, 8, 1)

    flags = ("--guidance", 2, "--guidance_interval", 0, 0.5, "--out", "x.png")
    if "--guidance_interval" in RELEASES[release]["flags"]["train_dit.py"]:
        run("common.sample", "dit", *flags, cwd=work)
    else:  # the released script would ignore it
        assert "no such setting" in refused("common.sample", "dit", *flags, cwd=work)

    # A released teacher with today's student, and today's teacher with a released student.
    student = (*QUIET, "--nfe", 2, "--critic_steps", 2, "--max_steps", 2, "--teacher")
    run(ROOT / "train_speedup.py", *student, "dit", "--output_dir", "today", cwd=work)
    run(work / "train_speedup.py", *student, teacher, "--output_dir", work / "released")
    assert all(len(log(work / name, "sampler_loss")) == 1 for name in ("today", "released"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.parametrize("beside, latent", [("the release", False), ("the release", True), ("today's script", True)])
def test_the_released_converter_takes_a_run_to_diffusers_and_back(release, beside, latent, images, tmp_path):
    work = shutil.copytree(release, tmp_path / "work", ignore=shutil.ignore_patterns("stored"))
    if beside == "today's script":
        shutil.copy(ROOT / "train_dit.py", work)
    write_vae(work / "vae")
    flags = ("--recipe", "paper", "--lr", 3e-3, "--max_steps", 20, "--output_dir", "run", *("--vae", "vae") * latent)
    run(*NANO, "--data", images, *flags, cwd=work)
    run("examples/diffusers_convert.py", "run", "out", cwd=work)
    run("examples/diffusers_convert.py", "out", "back", cwd=work)
    before, after = (sample(name, tmp_path, "--num", 2, "--steps", 3, cwd=work) for name in ("run", "back"))
    assert np.array_equal(before, after) and before.std() > 1


def test_every_released_example_is_run_here():
    examples = {path.name for release in RELEASES for path in release.glob("examples/*.py")}
    assert examples == {"train_classifier.py", "diffusers_convert.py"}
