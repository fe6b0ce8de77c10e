"""After a run: repeating it, sweeping and keeping scores, comparing, and looking for copies."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import train_dit
from common.config import parse
from common.errors import UserError
from common.evaluation import metrics

from helpers import (
    NANO,
    QUIET,
    ROOT,
    assert_identical,
    config,
    log,
    pictures,
    put,
    refused,
    run,
    steps_saved,
    write_folder,
    write_vae,
)


@pytest.mark.parametrize("case", ["dit-paper", "tae", "speedup", "get"], indirect=True)
def test_a_run_repeated_from_its_config_ends_with_the_same_weights(case, unbroken, tmp_path):
    run(
        case[0],
        "--config",
        unbroken / "config.json",
        "--output_dir",
        tmp_path,
        "--threads",
        1,
        "--mixed_precision",
        "no",
    )
    assert_identical(tmp_path, unbroken)


def test_a_yaml_file_acts_as_typed_flags_and_yields_to_them(teacher, tmp_path, monkeypatch):
    def parsed(text, *words):
        words = ["--config", str(put(tmp_path / "x.yaml", text.encode())), *words]
        return parse(train_dit.Config, train_dit.RECIPES, train_dit.preset, words=words)

    monkeypatch.chdir(tmp_path)
    text = "\ufeffmodel: DiT-B\r\nLR: 1e-4\nmixed-precision: no\nflip: yes\nqk_norm: false\n"
    text += "log_with: [a, b]\nepochs: 3\nseed: 4\n"
    cfg = parsed(text, "--seed", "5", "--max_steps", "9")
    assert (cfg.lr, cfg.mixed_precision, cfg.flip, cfg.qk_norm, cfg.log_with) == (1e-4, "no", True, False, ("a", "b"))
    assert (cfg.seed, cfg.epochs, cfg.batch_size) == (5, 0, 256)  # the last is the preset's
    for text, words in (("max_step: 3", "nearest is 'max_steps'"), ("script: [x.py]", "Type it"), ("a: [", "line 1")):
        with pytest.raises(UserError, match=words):
            parsed(text)
    shutil.copytree(teacher, "runs/dit")
    with pytest.raises(UserError, match="--output_dir"):
        parse(train_dit.Config, words=["--config", "runs/dit/config.json"])


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_starts_at_a_small_size(recipe, images, teacher, captioned, tmp_path):
    script, text = recipe.stem.partition("_")[0], recipe.read_text()
    smaller = {
        "dit": ("--model", "DiT-Nano", "--data", images, "--resolution", 8),
        "tae": ("--model", "tae_nano", "--data", images, "--val_data", images),
        "speedup": ("--teacher", teacher),
        "get": ("--model", "GET-Nano", "--teacher", teacher, "--num_pairs", 12, "--teacher_steps", 1),
    }[script]
    if "\ntext_encoder:" in text:
        smaller += ("--data", captioned / "images", "--text_encoder", captioned / "encoder")
    if "\nvae:" in text:
        write_vae(tmp_path / "vae")
        smaller += ("--vae", tmp_path / "vae")
    run(f"train_{script}.py", "--config", recipe, *smaller, *QUIET, "--stop_at", 2, "--output_dir", tmp_path / "run")
    assert steps_saved(tmp_path / "run") == [2]
    assert config(tmp_path / "run")["recipe"] == ("paper" if "paper" in recipe.stem else "modern")


def test_a_sweep_gives_the_single_scores_which_are_kept_and_compared(images, classifier, tmp_path):
    scoring = ("--features", classifier, "--fid_num", 8, "--fid_every", 4, "--max_steps", 4, "--save_every", 2)
    for name, rate in (("a$x^$", 0.01), ("b", 0.02)):
        run(*NANO, "--data", images, *scoring, "--log_every", 1, "--lr", rate, "--output_dir", tmp_path / name)
    flags = ("common.eval_fid", "--features", classifier, "--num", 8, "--json", "--steps", 2)
    lines = run(*flags, tmp_path / "b", "--guidance", 1, 3, "--all_checkpoints").out.splitlines()
    scores = list(map(json.loads, lines))
    assert [(score["source"][-1], score["guidance"]) for score in scores] == [("2", 1), ("2", 3), ("4", 1), ("4", 3)]
    assert run(*flags, "--guidance", 3, tmp_path / "b").json == scores[3] and len({s["fid"] for s in scores}) == 4

    kept = list(map(json.loads, (tmp_path / "b/scores.jsonl").read_text().splitlines()))
    assert [(each["step"], each["fid"]) for each in kept[:4]] == [(int(s["source"][-1]), s["fid"]) for s in scores]
    assert kept[1]["script"] == str(ROOT / "train_dit.py") and kept[1]["flags"]["guidance"] == 3

    rows = run("common.compare", tmp_path / "a$x^$", tmp_path / "b", "--out", tmp_path / "x.png").out.splitlines()
    header, only_a, plain, guided = (re.split("  +", row) for row in rows[:4])
    assert [name for name in header if name.startswith("--")] == ["--lr"] and only_a[1] == "0.01"
    for row, own in ((plain, scores[::2]), (guided, scores[1::2])):
        cells = dict(zip(header, row, strict=True))
        assert cells["fid in training"] == f"{log(tmp_path / 'b', 'fid')[0]:.5g}" and cells["--lr"] == "0.02"
        assert (cells["fid"], cells["guidance"]) == (f"{min(s['fid'] for s in own):.5g}", f"{own[0]['guidance']:g}")
    orange = np.array([255, 127, 14])  # the second run; in a run's own plot, its FID
    for path in (tmp_path / "x.png", tmp_path / "b/loss.png"):
        assert (np.asarray(Image.open(path).convert("RGB")) == orange).all(axis=-1).any()
    assert "no run" in refused("common.compare", images)


def test_the_spread_is_that_of_fresh_samples():
    def statistics(count, shift):
        accumulator = metrics.Accumulator()
        accumulator.add(torch.randn(count, 12) * torch.linspace(0.5, 2, 12) + shift)
        return accumulator.result()

    torch.manual_seed(0)
    reference = statistics(5000, 0)
    fresh = np.std([metrics.frechet_distance(statistics(400, 0.5), reference) for _ in range(200)])
    assert metrics.frechet_spread(statistics(400, 0.5), reference, 200) == pytest.approx(fresh, rel=0.2)


def test_nearest_puts_the_copies_first_each_beside_its_original(images, teacher, classifier, tmp_path):
    real = pictures(20)[0][[17, 3, 9]]
    made = write_folder(tmp_path / "made", [*pictures(4, seed=9)[0], *real[:, :, ::-1]])
    flags = ("--features", classifier, "--nearest", tmp_path / "x.png", "--batch_size", 4, "--json")
    assert run("common.eval_fid", made, "--ref", images, *flags, processes=2).json["copy_rate"] == 3 / 7

    def cells():
        """Each is enlarged 12 times, above a caption of 40 rows."""
        return np.asarray(Image.open(tmp_path / "x.png"))[2:, 2:, 0].reshape(-1, 138, 6, 98)[:, :96:12, :, :96:12]

    assert sorted(map(bytes, cells()[:3, :, 1])) == sorted(map(bytes, real[..., 0]))
    assert np.array_equal(cells()[:3, :, 0, ::-1], cells()[:3, :, 1])
    run("common.eval_fid", teacher, "--num", 3, "--steps", 4, *flags)
    assert sorted(cells().mean(axis=(1, 3))[:, 1]) == pytest.approx([40, 125, 210], abs=15)


def test_caches_are_listed_and_cleared(tmp_path):
    for kind in ("latents", "statistics"):
        put(tmp_path / kind / "a/b", bytes(300_000))
    listing = run("common.caches", "--clear", "latents", env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path)}).out
    assert f"0.3 MB  {tmp_path / 'statistics'}" in listing and [path.name for path in tmp_path.iterdir()] == [
        "statistics"
    ]
