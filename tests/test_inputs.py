"""A resume notices every input that has changed."""

import dataclasses
import importlib
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from common import privacy

from helpers import (
    NANO,
    QUIET,
    assert_identical,
    config,
    encoded,
    last,
    log,
    pictures,
    put,
    refused,
    run,
    untouched,
    write_folder,
    write_text_encoder,
    write_unet,
    write_vae,
)

TAE = ("train_tae.py", "--model", "tae_nano", *QUIET)
GET = ("train_get.py", "--model", "GET-Nano", *QUIET, "--num_pairs", 20)
SID = ("train_speedup.py", *QUIET, "--nfe", 1)
CAPTIONS = [f"a {shade} square" for shade in ("dark", "gray", "light")]


def write_table(folder, column, values):
    rows = (json.dumps({"file_name": f"{index:04d}.png", column: value}) for index, value in enumerate(values))
    return put(folder / "metadata.jsonl", "\n".join(rows).encode())


def paused(folder, *command):
    """The command of a run that has taken one of its steps."""
    run(*command, "--max_steps", 3, "--output_dir", folder / "run", "--stop_at", 1, cwd=folder)
    return (*command, "--max_steps", 3)


def invert(folder):
    for path in folder.glob("*.png"):
        Image.fromarray(255 - np.asarray(Image.open(path))).save(path)


# ------------------------------------------------------------------------------------------------------ every input

# The text flags that name no input, or whose effect a stored setting or the space records.
NOT_INPUTS = {
    "output_dir", "config", "model", "resolution", "image_column", "label_column", "caption_column", "data_config",
    "tracks", "log_with", "script", "inception_file", "metadata", "branch_from", "chosen",
}  # fmt: skip
SCORING = ("--fid_every", 1, "--fid_num", 4, "--features", "{classifier}")
SHARED = {"init_from": "own", "fid_ref": "pictures", "features": "classifier"}
INPUTS = {  # for each script's flags, what they take
    "train_dit": SHARED | {"data": "pictures", "vae": "vae", "align": "classifier", "text_encoder": "encoder",
                           "condition_data": "pictures", "val_data": "pictures"},
    "train_tae": SHARED | {"data": "pictures", "val_data": "pictures", "perceptual": "classifier"},
    "train_get": SHARED | {"teacher": "dit", "pairs": "pairs", "loss": "classifier"},
    "train_speedup": SHARED | {"teacher": "unet", "student": "get", "data": "pictures", "condition_data": "pictures",
                               "match": "classifier"},
}  # fmt: skip


@pytest.mark.parametrize("script", INPUTS)
def test_every_text_flag_is_known_to_be_an_input_or_none(script):
    fields = dataclasses.fields(importlib.import_module(script).Config)
    texts = {
        field.name for field in fields if "str" in str(field.type).split("Literal")[0] or "Path" in str(field.type)
    }
    assert texts - NOT_INPUTS == INPUTS[script].keys()
    assert {privacy.public(flag, "tests/fixtures") for flag in INPUTS[script]} == {privacy.LOCAL}


@pytest.mark.parametrize("script, flag", [(script, flag) for script in INPUTS for flag in INPUTS[script]])
def test_another_input_at_the_same_path_is_refused_or_announced(script, flag, teacher, classifier, captioned, tmp_path):
    data = ("--data", captioned / "images")
    base = {"train_dit": (*NANO, *data), "train_tae": (*TAE, *data), "train_get": GET, "train_speedup": SID}[script]
    base += ("--teacher", teacher) * (base in (GET, SID) and flag != "pairs")
    if base[0] == SID[0] and flag in ("data", "condition_data"):
        conditions = ("--text_encoder", captioned / "encoder", "--condition_data", captioned / "partners")
        run(*NANO, *data, *conditions, "--max_steps", 1, "--output_dir", tmp_path / "conditioned")
        base += ("--teacher", tmp_path / "conditioned")
    trainers = {
        "own": base, "dit": (*NANO, *data), "get": (*GET, "--teacher", teacher),
        "classifier": ("examples/train_classifier.py", *QUIET, "--data", config(teacher)["data"]),
    }  # fmt: skip

    def write(seed):
        shutil.rmtree(path := tmp_path / "input", ignore_errors=True)
        match INPUTS[script][flag]:
            case "pictures":
                write_table(write_folder(path, pictures(21, seed=seed + 1)[0]), "text", CAPTIONS * 7)
            case "vae":
                write_vae(path, seed=seed)
            case "encoder":
                write_text_encoder(path, seed=seed)
            case "unet":
                write_unet(path, schedule=("linear", "scaled_linear")[seed])
            case "pairs":
                made = ("--pairs", path, "--guidance", 1 + seed, "--output_dir", tmp_path / f"made{seed}")
                run(*trainers["get"], *made, "--max_steps", 1)
            case kind:
                run(*trainers[kind], "--seed", seed, "--max_steps", 1, "--output_dir", path)
        return path

    scored = flag in ("fid_ref", "features", "val_data")
    scoring = ("--eval_every", 1) if flag == "val_data" else [str(w).format(classifier=classifier) for w in SCORING]
    command = paused(tmp_path, *base, *scoring * scored, f"--{flag}", write(0))
    write(1)
    if scored:
        run(*command, "--output_dir", tmp_path / "run", "--stop_at", 2)
        assert [config(tmp_path / "run/checkpoints" / name)["step"] for name in ("best_step_0000001", "best")] == [1, 2]
    elif flag == "init_from":  # it is used once, and the steps that are left do not depend on it
        shutil.copytree(tmp_path / "run", tmp_path / "twin")
        run(*command, "--output_dir", tmp_path / "run")
        shutil.rmtree(tmp_path / "input")
        run(*command, "--output_dir", tmp_path / "twin")
        assert_identical(tmp_path / "run", tmp_path / "twin")
    else:
        message = untouched(tmp_path / "run", *command)
        assert "Cannot resume" in message or "never mixed" in message
        assert ("autoencoder" if flag == "vae" else f"--{flag}") in message


# ---------------------------------------------------------------------------------------------- what comes with them


@pytest.mark.parametrize("column, named", [("text", "the captions of --data"), ("label", "the labels of --data")])
def test_annotations_that_have_changed_places_are_refused_and_so_is_one_that_was_mended(
    column, named, captioned, tmp_path
):
    data, values = write_folder(tmp_path / "data", pictures(64)[0]), (CAPTIONS * 22)[:64]
    write_table(data, column, values)
    command = paused(tmp_path, *NANO, "--data", data, *("--text_encoder", captioned / "encoder") * (column == "text"))
    write_table(data, column, values[1:] + values[:1])
    assert named in untouched(tmp_path / "run", *command)
    write_table(data, column, [values[0], values[0], *values[2:]])
    assert named in untouched(tmp_path / "run", *command)
    assert f"Changed: {named}" in run(*command, "--output_dir", tmp_path / "run", "--new_data").err


def test_another_tokenizer_is_refused_and_a_deleted_encoder_is_taken_from_the_run(captioned, tmp_path):
    encoder = shutil.copytree(captioned / "encoder", tmp_path / "encoder")
    command = paused(tmp_path, *NANO, "--data", captioned / "images", "--text_encoder", encoder)
    run(*command, "--output_dir", tmp_path / "unbroken")
    text = (encoder / "tokenizer.json").read_text()
    (encoder / "tokenizer.json").write_text(
        text.replace("dark", "x").replace("light", "dark").replace('"x"', '"light"')
    )
    assert "what --text_encoder holds" in untouched(tmp_path / "run", *command)
    shutil.rmtree(encoder)
    assert "does not exist" in untouched(tmp_path / "run", *command, "--text_encoder", tmp_path / "typo")
    for step in (2, 3):
        assert "goes on with its copy" in run(*command, "--output_dir", tmp_path / "run", "--stop_at", step).err
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_sid_refuses_inverted_conditioning_images(captioned, tmp_path):
    inputs = shutil.copytree(captioned / "partners", tmp_path / "inputs")
    flags = ("--data", captioned / "images", "--condition_data", inputs, "--max_steps", 1)
    run(*NANO, *flags, "--output_dir", tmp_path / "teacher")
    command = paused(tmp_path, *SID, "--teacher", tmp_path / "teacher")
    invert(inputs)
    assert "--condition_data" in untouched(tmp_path / "run", *command)


@pytest.mark.parametrize("added", [False, True])
def test_align_can_be_neither_dropped_nor_added(added, images, classifier, tmp_path):
    first, then = ("", classifier) if added else (classifier, "")
    command = paused(tmp_path, *NANO, "--data", images, "--align", first)
    assert "--align '" in untouched(tmp_path / "run", *command, "--align", then)


def test_get_refuses_another_guidance_with_its_folder_untouched(teacher, tmp_path):
    command = paused(tmp_path, *GET, "--teacher", teacher)
    assert "--guidance" in untouched(tmp_path / "run", *command, "--guidance", 2)


# ------------------------------------------------------------------------------------------------------- --new_data


def test_recompressed_and_zipped_pictures_go_on_with_the_flag_that_the_refusal_names(tmp_path):
    data = write_folder(tmp_path / "data", *pictures(20))
    command = paused(tmp_path, *NANO, "--data", data)
    run(*command, "--output_dir", tmp_path / "unbroken")
    for path in data.rglob("*.png"):
        path.write_bytes(encoded(np.asarray(Image.open(path)), compress_level=0))
    command += ("--data", shutil.make_archive(tmp_path / "packed", "zip", data))
    assert "add --new_data" in untouched(tmp_path / "run", *command)
    assert "Changed: what --data" in run(*command, "--output_dir", tmp_path / "run", "--new_data", "--stop_at", 2).err
    run(*command, "--output_dir", tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("script", [NANO, TAE], ids=["dit", "tae"])
def test_an_array_that_grew_goes_on_in_the_run_s_first_units(script, tmp_path):
    fields = np.random.default_rng(0).normal(size=(12, 2, 8, 8)).astype(np.float32)
    np.save(tmp_path / "x.npy", fields)
    command = paused(tmp_path, *script, "--data", tmp_path / "x.npy")
    units = config(last(tmp_path / "run"))["space"]["codec"]
    np.save(tmp_path / "x.npy", np.concatenate([fields, np.tile(100 + fields, (9, 1, 1, 1))]))
    assert "add --new_data" in untouched(tmp_path / "run", *command)
    run(*command, "--output_dir", tmp_path / "run", "--new_data", "--stop_at", 2)
    run(*command, "--output_dir", tmp_path / "run")
    assert config(last(tmp_path / "run"))["space"]["codec"] == units
    first, *later = log(tmp_path / "run", "loss")
    assert min(later) > 100 * first  # the new samples are 100 of the first deviations away


# -------------------------------------------------------------------------------------------------------------- text


@pytest.mark.parametrize("kinds", ["captions", "images", "captions images"])
def test_each_script_takes_each_condition_in_bf16_as_in_fp32(kinds, captioned, tmp_path):
    flags = {
        "captions": ("--text_encoder", captioned / "encoder"),
        "images": ("--condition_data", captioned / "partners"),
    }
    dit = (*NANO, "--data", captioned / "images", *(word for kind in kinds.split() for word in flags[kind]))
    sid = (*SID, "--teacher", tmp_path / "dit no")
    for name, command in {"dit": dit, "sid": sid, "hsivi": (*sid, "--method", "hsivi", "--critic_steps", 1)}.items():
        for precision in ("no", "bf16"):
            folder = ("--output_dir", tmp_path / f"{name} {precision}", "--sample_every", 2)
            run(*command, "--mixed_precision", precision, "--max_steps", 2, *folder)
        assert log(tmp_path / f"{name} bf16", "loss") == pytest.approx(log(tmp_path / f"{name} no", "loss"), rel=0.05)
    assert "conditioned on" in refused(*GET, "--teacher", tmp_path / "dit no", "--output_dir", tmp_path / "get")


def test_half_an_emoji_in_a_caption_is_dropped_and_a_prompt_that_is_not_utf_8_is_refused(captioned, tmp_path):
    for name, half in (("clean", ""), ("cut", "\ud83d")):
        data = write_folder(tmp_path / name, pictures(6)[0])
        write_table(data, "text", [caption + half for caption in CAPTIONS * 2])
        flags = ("--data", data, "--text_encoder", captioned / "encoder", "--max_steps", 2, "--sample_every", 2)
        run(*NANO, *flags, "--output_dir", tmp_path / f"run_{name}")
    assert_identical(tmp_path / "run_clean", tmp_path / "run_cut")
    asked = ("--prompts", "caf\udce9", "--out", tmp_path / "x.png")  # as Python receives Latin-1's byte
    assert "not UTF-8" in refused("common.sample", tmp_path / "run_cut", *asked)


def test_inspect_spells_out_control_characters_in_class_names(tmp_path):
    for name in ("red\x1b[31m", "two\nlines"):
        write_folder(tmp_path / name, pictures(2)[0])
    result = run("common.inspect", tmp_path)
    assert "\x1b" not in result.out + result.err and r"red\x1b[31m" in result.out and r"two\nlines" in result.out
