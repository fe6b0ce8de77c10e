"""Going on from a checkpoint in a new run, extending a run, and a card that repeats it."""

import re
import shlex
import shutil

import numpy as np
import pytest

from helpers import NANO, QUIET, ROOT, assert_identical, config, last, log, put, refused, run, snapshot, steps_saved

LAUNCH = ("--threads", 1, "--mixed_precision", "no")


@pytest.mark.parametrize("case", ["dit-augment", "tae", "match", "hsivi", "get", "conditions"], indirect=True)
def test_a_branch_with_no_changed_flag_ends_as_its_source_and_leaves_it_alone(case, tmp_path):
    run(*case, "--save_every", 4, "--output_dir", source := tmp_path / "source")
    before = snapshot(source)
    run(case[0], *LAUNCH, "--branch_from", source / "checkpoints/step_0000004", "--output_dir", tmp_path / "branch")
    assert_identical(tmp_path / "branch", source)
    assert log(tmp_path / "branch", "loss") == log(source, "loss") and snapshot(source) == before
    assert config(last(source))["state"]["id"] != config(last(tmp_path / "branch"))["state"]["id"]


def test_a_branch_takes_new_flags_as_a_resume_would_and_outlives_its_source(images, teacher, tmp_path):
    flags = (*NANO, "--data", images, "--max_steps", 8, "--init_from", teacher, "--lora", 2)
    run(*flags, "--stop_at", 4, "--output_dir", tmp_path / "a")
    branch = ("train_dit.py", *LAUNCH, "--branch_from", tmp_path / "a", "--lr", 0.001, "--output_dir")
    assert "Cannot branch" in refused(*branch, tmp_path / "b", "--model", "DiT-Mini")
    assert "another --output_dir" in refused(*branch, tmp_path / "a")
    run(*branch, tmp_path / "b", "--stop_at", 6)
    run(*flags, "--lr", 0.001, "--output_dir", tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "moved")
    run(*branch, tmp_path / "b", "--branch_from", "./b/../a/", cwd=tmp_path)  # the same source, spelt otherwise
    assert_identical(tmp_path / "b", tmp_path / "moved")
    assert "no checkpoint of this script" in refused(
        "train_tae.py", "--branch_from", teacher, "--output_dir", tmp_path / "c"
    )


def test_a_branch_of_a_student_keeps_the_teacher_that_it_began_with(images, tmp_path):
    teach = (*NANO, "--data", images, "--max_steps", 4, "--output_dir", tmp_path / "dit")
    run(*teach, "--stop_at", 2)
    flags = ("--teacher", tmp_path / "dit", "--nfe", 1, "--max_steps", 4, "--save_every", 2)
    run("train_speedup.py", *QUIET, *flags, "--output_dir", tmp_path / "a")
    run(*teach)
    start = tmp_path / "a/checkpoints/step_0000002"
    run("train_speedup.py", *LAUNCH, "--branch_from", start, "--output_dir", tmp_path / "b")
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_an_extended_run_warms_up_again_from_its_last_rate_also_across_a_pause(images, tmp_path):
    flags = (*NANO, "--data", images, "--log_every", 1, "--warmup_steps", 10, "--output_dir")
    run(*flags, tmp_path / "a", "--max_steps", 30)
    branch = ("train_dit.py", *LAUNCH, "--branch_from", tmp_path / "a", "--max_steps", 60, "--output_dir")
    run(*branch, tmp_path / "b", "--stop_at", 33)
    run(*branch, tmp_path / "b")
    run(*flags, tmp_path / "a", "--max_steps", 60)
    rates = np.array(log(tmp_path / "a", "lr"))
    assert np.diff(rates[29:37]).min() > 0 and np.diff(rates).max() <= rates.max() / 10 + 1e-12
    assert rates[39:] == pytest.approx(rates.max() * (1 - np.arange(29, 50) / 50))
    assert_identical(tmp_path / "b", tmp_path / "a")


def commands(checkpoint, **places):
    text = "".join(re.findall(r"```bash\n(.*?)```", (checkpoint / "README.md").read_text(), re.DOTALL))
    for name, path in (places | {"CHECKPOINT": checkpoint}).items():
        text = re.sub(rf"\b{name}\b", str(path), text)
    return [shlex.split(line)[2:] for line in text.splitlines()]  # without `accelerate launch` or `python -m`


@pytest.mark.parametrize("then", ["resumed", "changed", "repeated"])
def test_a_card_s_commands_repeat_the_run_and_sample_from_a_copy(then, images, tmp_path):
    home, away = tmp_path / "home", tmp_path / "away"
    for folder in (home, away):
        put(folder / "mine.py", (ROOT / "train_dit.py").read_bytes())
    run("mine.py", *NANO[1:], "--data", images, "--max_steps", 6, "--flip", "--no_qk_norm", "--stop_at", 2, cwd=home)
    flags = {"changed": ("--lr", 0.002, "--max_steps", 8), "repeated": ("--config", "runs/mine", "--output_dir", "b")}
    run("mine.py", *LAUNCH, *flags.get(then, ()), cwd=home)
    source = home / ("b" if then == "repeated" else "runs/mine")
    checkpoint = shutil.copytree(last(source), tmp_path / "download")
    *training, sampling = commands(checkpoint, DATA=images)
    assert len(training) == 1 + (then == "changed") and (checkpoint / "samples.png").is_file()
    for words in training:
        run(*words, *LAUNCH, cwd=away)
    (again,) = (away / "runs").iterdir()
    assert_identical(again, source)
    assert steps_saved(again)[-1] == steps_saved(source)[-1]
    (tmp_path / "empty").mkdir()
    run(*sampling, cwd=tmp_path / "empty")
    assert (tmp_path / "empty/samples.png").is_file()
