"""Which source of a setting wins: the default, the preset, the recipe, the stored run, or the command line."""

import json
import re
import shutil
import sys

import pytest

import train_dit
import train_get
import train_tae
from common.config import parse
from common.errors import UserError

from helpers import NANO, ROOT, assert_identical, config, last, pictures, put, refused, run, tensors, write_folder


@pytest.fixture
def settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def read(script, flags):
        monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
        return parse(script.Config, script.RECIPES, script.preset)

    return read


def store(folder, script="train_dit.py", **settings):
    put(folder / "checkpoints/step_0000001/config.json", json.dumps({"script": script, "settings": settings}).encode())


LARGE = [(train_dit, name) for name in ("DiT-S", "DiT-B/4", "DiT-L", "DiT-XL/2", "DiT-28x1152x16")]
LARGE += [(train_tae, f"tae_patch{p}_vocab{p * p}_px256") for p in (16, 32, 64, 128)]
LARGE += [(train_get, name) for name in ("GET-T", "GET-M/2", "GET-S/2", "GET-B/2", "GET-B/2+", "ViT-S/2", "ViT-XL")]


@pytest.mark.parametrize("script, model", LARGE)
def test_a_large_preset_brings_its_settings_below_typed_flags_and_leaves_the_paper_alone(settings, script, model):
    small, large = settings(script, ""), settings(script, f"--model {model}")
    assert large.lr <= small.lr / 3 and large.batch_size >= 128 and large.max_steps >= 100_000
    assert 10 * large.save_every <= large.max_steps and min(large.save_every, large.sample_every) > small.save_every
    assert settings(script, f"--lr 0.5 --model={model}").lr == 0.5
    paper, large_paper = (vars(settings(script, f"--recipe paper {flags}")) for flags in ("", f"--model {model}"))
    intervals = {name for name in ("save_every", "sample_every", "eval_every") if large_paper[name] >= 5000}
    assert len(intervals) == 3
    assert {name for name in paper if paper[name] != large_paper[name]} - intervals <= {
        "model", "resolution", "channels", "typed",
    }  # fmt: skip


def test_stored_settings_win_over_preset_and_recipe_but_not_over_flags(settings, tmp_path, capsys):
    store(tmp_path / "runs/dit", model="DiT-XL", recipe="paper", lr=0.25, flip=True, seed=3, log_with=["wandb"])
    cfg = settings(train_dit, "--no-flip --seed=0")
    assert (cfg.model, cfg.lr, cfg.flip, cfg.seed, cfg.log_with) == ("DiT-XL", 0.25, False, 0, ("wandb",))
    assert cfg.optimizer == "adamw"  # the stored recipe's
    (line,) = capsys.readouterr().err.splitlines()
    assert "--lr 0.25 (the default is 0.0001)" in line and "--seed" not in line
    assert settings(train_dit, "--output-dir elsewhere").lr == train_dit.Config.lr


def test_settings_of_the_launch_are_never_inherited(settings, tmp_path):
    fresh = settings(train_dit, "")
    launch = dict(stop_at=5, output_dir="x", mixed_precision="fp16", compile=True, threads=9, num_workers=9)
    launch |= dict(gradient_accumulation_steps=4, script=["runs/dit/stranger.py"])
    store(tmp_path / "runs/dit", **vars(fresh) | launch)
    assert settings(train_dit, "") == fresh


@pytest.mark.parametrize(
    "script, flags, rule",
    [
        (train_dit, "--max_steps 0", "at least 1"),  # the script gives it another default
        (train_dit, "--label_dropout 1", "below 1"),
        (train_dit, "--lr=-1", "negative"),
        (train_tae, "--patch_size 0", "at least 1"),  # it may also be unset
        (train_get, "--eval_every=-1", "negative"),
    ],
)
def test_a_value_outside_the_range_beside_its_flag_is_refused(settings, script, flags, rule):
    with pytest.raises(UserError, match=f"{re.match(r'[-a-z_]+', flags)[0]} .*{rule}"):
        settings(script, flags)


def test_a_typed_length_replaces_stored_epochs(settings, tmp_path):
    store(tmp_path / "runs/dit", epochs=2.0, max_steps=10)
    assert settings(train_dit, "").epochs == 2 and settings(train_dit, "--max_steps 30").epochs == 0


def test_another_script_s_run_gives_no_settings(settings, tmp_path):
    store(tmp_path / "runs/dit", "train_tae.py", model="tae_mini", lr=0.25)
    assert settings(train_dit, "").model == "DiT-Mini"


def test_a_run_goes_on_with_no_flags_after_the_defaults_have_changed(images, tmp_path):
    flags = (*NANO[1:], "--data", images, "--max_steps", 6)
    text = (ROOT / "train_dit.py").read_text()
    script = put(tmp_path / "my_idea.py", text.encode())
    run(script, *flags, "--output_dir", "unbroken", cwd=tmp_path)
    run(script, *flags, "--stop_at", 3, cwd=tmp_path)
    script.write_text(text.replace("label_dropout: Fraction = 0.1", "label_dropout: Fraction = 0.9"))
    message = run(script, "--threads", 1, "--mixed_precision", "no", cwd=tmp_path).err
    assert "--label_dropout 0.1 (the default is 0.9)" in message
    assert_identical(tmp_path / "runs/my_idea", tmp_path / "unbroken")


def test_a_fine_tune_of_a_released_checkpoint_keeps_its_network_and_takes_today_s_schedule(tmp_path):
    work = shutil.copytree(ROOT / "tests/releases/fbf1690/stored", tmp_path / "work")
    flags = ("--data", "images", "--max_steps", 1, "--lr", 0, "--sample_every", 0, "--output_dir", "tuned")
    assert "Reset" not in run("train_dit.py", "--init_from", "dit", *flags, cwd=work).err
    new, old = tensors(work / "tuned"), tensors(work / "dit")
    assert all(new[key].equal(old[key]) for key in old if key.startswith("ema/"))
    assert config(last(work / "tuned"))["settings"]["log_every"] == train_dit.Config.log_every


@pytest.mark.parametrize("recipe", ["modern", "paper"])
def test_a_large_preset_asks_for_a_resolution_where_a_small_one_guesses(tmp_path, recipe):
    data = write_folder(tmp_path / "photos", [*pictures(2, 20, 3)[0], *pictures(2, 30, 3)[0]])
    flags = ("--data", data, "--recipe", recipe, "--max_steps", 1, "--output_dir", tmp_path / "run")
    assert "--resolution 256" in refused("train_dit.py", "--model", "DiT-XL", *flags)
    assert "using 64x64" in run(*NANO, *flags).err
