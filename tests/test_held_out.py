"""What a run validates on, and that its numbers mean the same in every run."""

import json
import shutil

import numpy as np
import pytest

from common import hold_out, open_data
from common.errors import UserError
from train_dit import Config

from helpers import (
    NANO,
    ROOT,
    config,
    contents,
    encoded,
    last,
    log,
    pictures,
    put,
    refused,
    run,
    steps_saved,
    write_folder,
)


def held(path, past_source=None, **flags):
    cfg = Config(data=str(path), **flags)
    cfg.past_source = past_source and past_source.describe()
    return hold_out(cfg, open_data(cfg))


def pixels(data):
    return set(map(bytes, contents(data)[0])) if data else set()


@pytest.mark.parametrize("count, spared", [(99, 0), (100, 8), (320, 20), (5000, 256)])
def test_a_set_gives_up_a_fixed_subset_that_it_does_not_train_on(count, spared, tmp_path):
    np.savez(tmp_path / "x.npz", images := pictures(count)[0])
    np.savez(tmp_path / "reversed.npz", images[::-1])
    training, validation = held(tmp_path / "x.npz")
    assert training.size == count - spared and pixels(training) | pixels(validation) == set(map(bytes, images))
    assert pixels(held(tmp_path / "reversed.npz", seed=1)[1]) == pixels(validation)
    for flags in ({"val_data": "None"}, {"recipe": "paper"}):
        training, validation = held(tmp_path / "x.npz", **flags)
        assert training.size == count and validation is None


@pytest.mark.parametrize("seed", range(6))
def test_with_copies_rare_classes_and_added_files_the_sides_stay_apart(seed, tmp_path):
    random = np.random.default_rng(seed)
    pool = pictures(300, seed=seed)[0]
    classes = np.minimum(random.zipf(1.2, len(pool)), 60)  # many have one or two images

    def add(indices):
        for index in indices:
            label = classes[index] if random.random() < 0.9 else 1  # a copy may lie in another class
            put(tmp_path / f"class_{label}x/{random.integers(10**12)}.png", encoded(pool[index]))

    add([*range(150), *random.integers(150, size=120)])
    source, trained, spared = None, set(), set()
    for _ in range(3):
        training, validation = held(tmp_path, source)
        assert not pixels(training) & pixels(validation) and len(pixels(validation)) == 9
        assert set(contents(training)[1]) == set(range(training.space.num_classes))
        assert trained <= pixels(training) and spared <= pixels(validation)
        source, trained, spared = training.space.source, pixels(training), pixels(validation)
        add(random.integers(len(pool), size=100))


def test_arrays_keep_their_sides_although_their_units_change(tmp_path):
    arrays = np.random.default_rng(0).normal(size=(150, 2, 4, 4))
    (
        np.save(tmp_path / "a.npy", arrays[:120]),
        np.save(tmp_path / "b.npy", np.concatenate([9 * arrays[120:], arrays[:120]])),
    )
    training, validation = held(tmp_path / "a.npy")
    assert (held(tmp_path / "b.npy", training.space.source)[1].chosen == validation.chosen + 30).all()


def test_a_run_keeps_its_subset_as_data_grows_and_scores_against_it_and_a_repeat_decides_afresh(classifier, tmp_path):
    images = pictures(260)[0]
    data, folder = write_folder(tmp_path / "data", images[:130]), tmp_path / "run"
    flags = (*NANO, "--data", data, "--max_steps", 2, "--output_dir", folder)
    run(*flags, "--stop_at", 1)
    spared = contents(held(data)[1])[0]
    write_folder(data / "0", images[130:])
    assert "8 of the 260" in run(*flags, "--no_conditional", "--new_data").err

    scoring = ("common.eval_fid", folder, "--features", classifier, "--num", 8, "--json")
    expected = run(*scoring, "--ref", write_folder(tmp_path / "spared", spared)).json
    found, whole = run(*scoring, "--split", "val").json, run(*scoring).json
    assert found["fid"] == pytest.approx(expected["fid"], rel=1e-4) and found["num_reference"] == 8
    assert whole["num_reference"] == 260
    assert "16 of the 260" in run("train_dit.py", "--config", folder, "--output_dir", tmp_path / "again").err


def test_a_run_that_has_trained_on_everything_holds_nothing_out_later(tmp_path):
    flags = (*NANO, "--data", write_folder(tmp_path / "data", pictures(110)[0]), "--output_dir", tmp_path / "run")
    run(*flags, "--eval_every", 0, "--max_steps", 1)
    assert "--eval_every is ignored" in run(*flags, "--eval_every", 1, "--max_steps", 2).err
    assert config(last(tmp_path / "run"))["data"]["size"] == 110


def test_validation_data_that_is_largely_the_training_data_is_not_used(tmp_path):
    images = pictures(140)[0]
    write_folder(tmp_path / "set/train", images[:120]), write_folder(tmp_path / "set/val", images[105:125])
    with pytest.raises(UserError, match="in the training data too"):
        held(tmp_path / "set/train", val_data=str(tmp_path / "set/val"))
    training, validation = held(tmp_path / "set")
    assert (training.size, validation.size) == (112, 8)
    assert held(tmp_path / "set/train", val_data=str(write_folder(tmp_path / "few", images[115:])))[1].size == 25


def test_a_copy_of_a_set_too_large_to_compare_whole_is_noticed(tmp_path):
    images = pictures(20_000, size=4)[0]
    np.savez(tmp_path / "all.npz", images), np.savez(tmp_path / "some.npz", images[::40])
    with pytest.raises(UserError, match="in the training data too"):
        held(tmp_path / "all.npz", val_data=str(tmp_path / "some.npz"))


def test_held_out_classes_are_found_by_name_and_unknown_ones_left_out(tmp_path, capsys):
    images, labels = pictures(124)
    write_folder(tmp_path / "set/train", images[4:], np.array(["ant", "bee", "cat"])[labels[4:]])
    write_folder(tmp_path / "set/val", images[:3], ["bee", "cat", "dog"])
    training, validation = held(tmp_path / "set")
    assert training.size == 120 and contents(validation)[1].tolist() == [1, 2] and "'dog'" in capsys.readouterr().err
    with pytest.raises(UserError, match="'elk'"):
        held(tmp_path / "set", val_data=str(write_folder(tmp_path / "other", images[:2], ["elk", "fox"])))


def test_val_loss_is_the_closed_form_s_and_the_same_on_two_processes(tmp_path):
    """An untrained plain network predicts no velocity, so its loss is E (noise - x)^2."""
    data = write_folder(tmp_path / "data", pictures(8)[0])
    other = write_folder(tmp_path / "other", 255 * (pictures(7)[0] % 2))
    flags = (*NANO, "--data", data, "--val_data", other, "--network", "plain", "--lr", 0, "--max_steps", 2)
    for processes in (1, 2):
        run(*flags, "--eval_every", 1, "--output_dir", tmp_path / str(processes), processes=processes)
    first, second = log(tmp_path / "1", "val_loss")
    assert first == second == pytest.approx(2, abs=0.06)
    assert log(tmp_path / "2", "val_loss") == pytest.approx([first] * 2, rel=1e-5)


def test_the_same_weights_get_one_val_loss_whatever_they_would_be_trained_for(teacher, images, tmp_path):
    script = (ROOT / "train_dit.py").read_text()
    put(tmp_path / "copy.py", script.replace("return torch.ones_like(t)", "return 7 * t").encode())
    flags = (*NANO[1:], "--data", images, "--init_from", teacher, "--lr", 0, "--max_steps", 1, "--output_dir")
    run("train_dit.py", *flags, tmp_path / "a")
    others = ("--loss", "l1", "--time_shift", 2, "--label_dropout", 0.9, "--internal_guidance", 3)
    run("copy.py", *flags, tmp_path / "b", *others, cwd=tmp_path)
    assert log(tmp_path / "a", "val_loss") == log(tmp_path / "b", "val_loss")
    assert log(tmp_path / "a", "loss") != log(tmp_path / "b", "loss")


def test_new_bests_evict_no_periodic_checkpoint_and_do_not_pile_up(images, tmp_path):
    flags = (
        *NANO,
        "--data",
        images,
        "--max_steps",
        30,
        "--save_every",
        10,
        "--eval_every",
        3,
        "--output_dir",
        tmp_path,
    )
    run(*flags, "--stop_at", 20)
    run(*flags)
    assert len(set(np.minimum.accumulate(log(tmp_path, "val_loss"))[3:])) > 3  # so many new bests follow step 10
    assert steps_saved(tmp_path) == [10, 20, 30]
    assert config(tmp_path / "checkpoints/best")["step"] == 3 * (1 + np.argmin(log(tmp_path, "val_loss")))


def test_copies_of_training_images_are_found_whatever_the_reference(classifier, tmp_path):
    """The model is made to give back its training images."""
    images = pictures(80, classes=1)[0]
    write_folder(tmp_path / "set/train", images[:40]), write_folder(tmp_path / "set/val", images[40:])
    run(*NANO, "--data", tmp_path / "set", "--max_steps", 1, "--output_dir", tmp_path / "run")
    np.save(tmp_path / "x.npy", images[:8].transpose(0, 3, 1, 2))
    copying = "import torch, numpy, common.generate as g; g.to_uint8 = lambda *_: torch.from_numpy(numpy.load('x.npy'))"
    scoring = ("common.eval_fid", "run", "--features", classifier, "--num", 8, "--json")
    for flags in (("--split", "val"), ("--ref", "set/val")):
        assert run(*scoring, *flags, cwd=tmp_path, before=copying).json["copy_rate"] == 1
    shutil.move(tmp_path / "set", tmp_path / "moved")
    assert run(*scoring, "--ref", "moved/val", cwd=tmp_path, before=copying).json["copy_rate"] is None
    assert run(*scoring, "--ref", "moved", "--nearest", "n.png", cwd=tmp_path, before=copying).json["copy_rate"] == 1


def test_a_score_by_an_edited_script_is_marked_and_replaces_none_and_a_cut_line_swallows_none(
    classifier, images, teacher, tmp_path
):
    script = (ROOT / "train_dit.py").read_text()
    put(tmp_path / "mine.py", script.encode())
    run("mine.py", *NANO[1:], "--data", images, "--max_steps", 2, cwd=tmp_path)
    scoring = ("common.eval_fid", "runs/mine", "--features", classifier, "--num", 4, "--json")
    first = run(*scoring, cwd=tmp_path).json
    with open(tmp_path / "runs/mine/scores.jsonl", "a") as file:
        file.write('{"format_version": 1, "st')
    script = script.replace('FIXED = ("model",', 'gain: float = 2.0\n    FIXED = ("gain", "model",')
    put(tmp_path / "mine.py", script.replace("        return z\n", "        return self.cfg.gain * z\n").encode())
    result = run(*scoring, cwd=tmp_path)
    assert "before its script had --gain" in result.err and "edited_script" in result.json.keys() - first.keys()
    run("common.compare", "runs/mine", "--out", "x.csv", cwd=tmp_path)
    table = (tmp_path / "x.csv").read_text()
    assert first["fid"] != result.json["fid"] and str(first["fid"]) in table and str(result.json["fid"]) in table

    tuning = ("--init_from", teacher, "--data", images, "--max_steps", 1, "--output_dir", "tuned")
    run("mine.py", *tuning, cwd=tmp_path)  # its new name in FIXED does not make the source a stranger
    assert config(tmp_path / "tuned")["model"] == "DiT-Nano"
    assert "another model" in refused("train_tae.py", *tuning[:-1], "tae", cwd=tmp_path)


def test_a_sweep_holds_few_files_open(classifier, images, tmp_path):
    run(*NANO, "--data", images, "--max_steps", 20, "--save_every", 1, "--keep", 0, "--output_dir", tmp_path)
    limit = "import os, resource as r; r.setrlimit(r.RLIMIT_NOFILE, (len(os.listdir('/dev/fd')) + 16,) * 2)"
    scoring = ("--all_checkpoints", "--features", classifier, "--num", 2, "--steps", 1, "--json")
    lines = run("common.eval_fid", tmp_path, *scoring, before=limit).out.splitlines()
    assert len({json.loads(line)["source"] for line in lines}) == 20
