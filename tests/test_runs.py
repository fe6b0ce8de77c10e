"""A run is never lost: saving, pruning, resuming and refusing."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import (
    NANO,
    ROOT,
    Process,
    assert_identical,
    config,
    last,
    log,
    pictures,
    refused,
    run,
    sample,
    snapshot,
    steps_saved,
    tensors,
    wait_for,
    write_idx,
)  # fmt: skip


@pytest.fixture(scope="module")
def command(images):
    return (*NANO, "--data", images, "--max_steps", 12, "--log_every", 1, "--save_every", 1, "--keep", 2)


@pytest.fixture(scope="module")
def runs(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run(*command, "--output_dir", folder / "whole")
    run(*command, "--output_dir", folder / "paused", "--stop_at", 10)
    return folder


@pytest.fixture
def paused(runs, tmp_path):
    """A run with checkpoints 9 and 10."""
    return shutil.copytree(runs / "paused", tmp_path / "run")


def test_the_run_folder_has_what_the_manual_says(teacher):
    assert {"config.json", "train_dit.py", "log.jsonl", "loss.png"} <= {path.name for path in teacher.iterdir()}
    assert (teacher / "train_dit.py").read_bytes() == (ROOT / "train_dit.py").read_bytes()
    assert {path.suffix for path in last(teacher).iterdir()} == {".json", ".safetensors", ".py", ".md", ".png"}
    wanted = {
        "step",
        "loss",
        "lr",
        "epoch",
        "grad_norm",
        "samples_per_second",
        "flops_per_second",
        "seconds_left",
        "peak_memory_mb",
    }
    assert wanted <= log(teacher)[-1].keys() and log(teacher, "epoch")[-1] == 300 * 16 / 20
    card = (last(teacher) / "README.md").read_text()
    assert "--max_steps 300" in card and "samples.png" in card and f"| loss | {log(teacher, 'loss')[-1]:.5g} |" in card


def test_ema_samples_after_300_steps_look_like_the_data(teacher, tmp_path):
    means = sample(teacher, tmp_path, "--num", 30).reshape(10, 3, -1).mean(axis=(0, 2))
    assert means == pytest.approx([40, 125, 210], abs=15)


def test_a_log_line_is_the_mean_since_the_last_even_across_a_kill(command, runs, tmp_path):
    flags = (*command, "--output_dir", tmp_path, "--log_every", 6, "--save_every", 4, "--keep", 0)
    run(*flags)
    shutil.rmtree(last(tmp_path))  # as if killed after logging step 12, in the middle of another line
    with open(tmp_path / "log.jsonl", "a") as file:
        file.write('{"step": 1')
    run(*flags)
    assert log(tmp_path, "step") == [6, 12]
    assert log(tmp_path, "loss") == pytest.approx(np.reshape(log(runs / "whole", "loss"), (2, 6)).mean(axis=1))


def test_a_half_written_checkpoint_is_cleared_away_and_kept_steps_stay(command, runs, paused):
    half = shutil.copytree(last(paused), paused / "checkpoints/.partial-0-step_0000011")
    (half / "config.json").unlink()
    assert "step_0000010" in run(*command, "--output_dir", paused, "--keep_every", 9).err
    assert {path.name for path in (paused / "checkpoints").iterdir()} == {
        "best",
        "step_0000009",
        "step_0000011",
        "step_0000012",
    }
    assert_identical(paused, runs / "whole")


def test_steps_are_ordered_as_numbers_when_they_gain_a_digit(command, paused):
    for step, late in ((9, 9_999_999), (10, 10_000_000)):
        folder = (paused / f"checkpoints/step_{step:07d}").rename(paused / f"checkpoints/step_{late}")
        stored = config(folder) | {"step": late}
        stored["settings"]["seed"] = step
        (folder / "config.json").write_text(json.dumps(stored))
    message = run(*command, "--output_dir", paused, "--max_steps", 10_000_001).err
    assert re.search("Resuming from .*step_10000000", message) and config(paused)["seed"] == 10
    assert {path.name for path in (paused / "checkpoints").iterdir()} == {"best", "step_10000000", "step_10000001"}


@pytest.mark.parametrize("name", ["optimizer.safetensors", "config.json"])
def test_a_truncated_checkpoint_is_named_and_the_one_before_is_used(command, runs, paused, name):
    file = last(paused) / name
    file.write_bytes(file.read_bytes()[:-20])
    message = run(*command, "--output_dir", paused).err
    assert f"step_0000010/{name}" in message and re.search("Resuming from .*step_0000009", message)
    assert_identical(paused, runs / "whole")
    assert log(paused, "step") == list(range(1, 13))


def test_a_run_with_only_damaged_checkpoints_is_not_started_afresh(command, paused):
    for file in paused.glob("checkpoints/*/model.safetensors"):
        file.write_bytes(b"")
    before = snapshot(paused)
    assert "damaged" in refused(*command, "--output_dir", paused) and snapshot(paused) == before


def test_a_full_disk_is_a_clear_error_and_earlier_checkpoints_stay(command, runs, paused):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (80_000,) * 2)"
    before = snapshot(paused / "checkpoints")
    assert "step_0000011" in refused(*command, "--output_dir", paused, before=limit)
    assert snapshot(paused / "checkpoints") == before
    run(*command, "--output_dir", paused)
    assert_identical(paused, runs / "whole")


def test_a_folder_in_use_is_refused_until_its_process_dies(command, tmp_path):
    flags = (*command, "--output_dir", tmp_path, "--max_steps", 10**6, "--num_workers", 1)
    first = Process(*flags)
    try:
        wait_for(lambda: steps_saved(tmp_path))
        assert "in use" in refused(*flags)
    finally:
        first.process.kill()
    first.wait()
    assert "Resuming" in run(*flags, "--stop_at", steps_saved(tmp_path)[-1] + 1).err


def test_a_short_soak_loses_nothing(tmp_path):
    command = [sys.executable, "-m", "benchmarks.soak", "--faults", "2", "--folder", str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ("dit", "tae"):
        assert_identical(tmp_path / name, tmp_path / f"unbroken_{name}")


@pytest.mark.parametrize(
    "flags, named",
    [(("--model", "DiT-Mini"), "--model"), (("--resolution", 16), "--resolution"), (("--no_conditional",), "classes"),
     (("--recipe", "paper"), "--recipe")],
)  # fmt: skip
def test_a_change_that_voids_the_weights_is_refused_and_touches_nothing(command, paused, flags, named):
    before = snapshot(paused)
    assert named in refused(*command, "--output_dir", paused, *flags) and snapshot(paused) == before


def test_other_changes_are_applied_and_announced(command, paused):
    flags = ("--lr", 0.5, "--lr_schedule", "constant", "--batch_size", 2, "--max_steps", 11, "--optimizer", "adamw")
    message = run(*command, "--output_dir", paused, *flags).err
    assert all(f"Changed: --{name}" in message for name in ("lr", "batch_size", "max_steps", "optimizer"))
    assert log(paused)[-1]["lr"] == 0.5 and not [key for key in tensors(paused) if "momentum" in key]


@pytest.mark.parametrize(
    "script, flag, value",
    [
        ("dit", "--init_from", "runs/typo"),
        ("dit", "--data", "./typo"),
        ("dit", "--vae", "typo"),
        ("dit", "--model", "DiT-Q/2"),
        ("dit", "--batch_size", "0"),
        ("dit", "--lr", "nan"),
        ("dit", "--resolution", "big"),
        ("dit", "--log_with", "typo"),
        ("speedup", "--teacher", "typo"),
        ("get", "--teacher", "typo"),
        ("get", "--pairs", "typo"),
        ("tae", "--val_data", "typo"),
    ],
)
def test_a_mistyped_flag_is_an_error_and_never_a_fresh_start(tmp_path, script, flag, value):
    assert flag in refused(f"train_{script}.py", "--max_steps", 5, flag, value, cwd=tmp_path)
    assert not list(tmp_path.glob("runs/*/checkpoints"))


def test_init_from_loads_what_fits_and_says_where_new_classes_start(teacher, tmp_path):
    data = write_idx(tmp_path / "data", *pictures(10, size=12, classes=5))
    flags = ("--model", "DiT-Nano/2", "--max_steps", 1, "--lr", 0, "--batch_size", 32)  # more than there are samples
    message = run(*NANO, "--data", data, "--output_dir", tmp_path / "run", "--init_from", teacher, *flags).err
    assert "each starts as a copy of the null class" in message
    new, old = tensors(tmp_path / "run"), tensors(teacher)
    assert torch.equal(new["model/label_embedding.weight"], old["ema/label_embedding.weight"][[0, 1, 2, 3, 3, 3]])
    assert all(
        torch.equal(v, old[f"ema/{k[6:]}"]) for k, v in new.items() if k.startswith("model/") and "label" not in k
    )


def test_the_user_s_flags_win_over_the_recipe_in_either_spelling(images, tmp_path):
    run(
        *NANO,
        "--data",
        images,
        "--output_dir",
        tmp_path,
        "--recipe",
        "paper",
        "--max-grad-norm",
        2,
        "--no_flip",
        "--epochs",
        0.5,
    )
    settings = config(tmp_path)
    assert [settings[name] for name in ("lr", "optimizer", "max_grad_norm", "flip", "max_steps")] == [
        1e-4,
        "adamw",
        2,
        False,
        3,
    ]


def test_compile_runs_eagerly_with_a_notice_where_there_is_no_compiler(images, tmp_path):
    result = run(
        *NANO, "--data", images, "--output_dir", tmp_path, "--max_steps", 1, "--compile", env={"CXX": "/absent/c++"}
    )
    assert "running eagerly" in result.err and config(tmp_path)["compile"] is False


def test_a_compiled_run_has_plain_keys_and_resumes_uncompiled(command, runs, tmp_path):
    traced = """
import sys, torch, functools
def backend(graph, inputs):
    print("traced a graph", file=sys.stderr)
    return graph.forward
torch.compile = functools.partial(torch.compile, backend=backend, fullgraph=True)
"""  # the whole of Dynamo, without half a minute of C++
    result = run(
        *command, "--output_dir", tmp_path, "--compile", "--stop_at", 3, before=traced, env={"CXX": sys.executable}
    )
    assert result.err.count("traced a graph") == 1  # which both blocks share
    run(*command, "--output_dir", tmp_path)
    assert_identical(tmp_path, runs / "whole")


def test_trackers_get_numbers_and_pictures_and_continue_after_a_resume(command, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = (
        *command,
        "--output_dir",
        tmp_path,
        "--max_steps",
        4,
        "--sample_every",
        2,
        "--log_with",
        "tensorboard",
        "wandb",
    )
    home = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    run(*flags, "--stop_at", 2, env=home)
    watch = """
import wandb
def log(self, values, step=None, original=wandb.Run.log, **options):
    assert step is None and "step" in values  # W&B drops what comes with a step below its last
    original(self, values, **options)
wandb.Run.log = log
"""
    run(*flags, env=home, before=watch)
    events = EventAccumulator(str(tmp_path / "generative-scripts"), {"images": 0, "scalars": 0}).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(log(tmp_path, "loss"))
    assert [event.step for event in events.Images("samples")] == [2, 4]
    parts = sorted(tmp_path.glob("wandb/offline-run-*"))
    stored = [path.stem for part in parts for path in part.glob("*.wandb")]  # a folder's name may have a suffix
    assert stored == [f"run-{config(last(tmp_path))['state']['id']}"] * 2
    logged = [picture for part in parts for picture in part.rglob("*.png")]
    assert len(logged) == 2 and Image.open(logged[0]).size == Image.open(tmp_path / "samples/step_0000002.png").size


def test_a_checkpoint_from_a_later_release_is_refused_and_kept(command, paused):
    (last(paused) / "config.json").write_text(json.dumps(config(last(paused)) | {"format_version": 99}))
    assert "Upgrade" in refused(*command, "--output_dir", paused) and steps_saved(paused) == [9, 10]
