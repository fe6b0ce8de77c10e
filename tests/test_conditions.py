"""Captions and partner images: reading them, learning from them, and the chain."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import train_dit
from common import pretrained, text
from common.data import open_data
from common.errors import UserError
from common.text import TextEncoder

from helpers import (
    NANO,
    QUIET,
    WORDS,
    assert_identical,
    config,
    encoded,
    last,
    log,
    pictures,
    put,
    refused,
    run,
    sample,
    write_folder,
    write_tar,
    write_text_encoder,
)  # fmt: skip

CPU = torch.device("cpu")
SHADES = ["a dark square", "a gray square", "a light square"]


def opened(path, **flags):
    return open_data(
        train_dit.Config(data=str(path), **{k: v if k in ("flip", "streaming") else str(v) for k, v in flags.items()})
    )


def captions_of(data):
    return [data.read(record).context.text for record in data.records()]


# --------------------------------------------------------------------------------------------------------- captions

TABLES = {
    "metadata.jsonl": '{"file_name": "in/0000.png", "text": "a dark, square"}\n\n'
    '{"file_name": "in/0001.png", "text": "é"}',
    "in/metadata.jsonl": '\ufeff{"file_name": "./0001.png", "Caption": ["é", "x"]}\r\n'
    '{"file_name": "0000.png", "Caption": ["a dark, square"]}\r\n',
    "metadata.csv": 'file_name,text\nin/0000.png,"a dark,\nsquare"\nin/0001.png,é\n',
    "METADATA.CSV": "\ufeffMy captions;;\r\n;;\r\nid;Text; File Name \r\n"
    "1;a dark, square;in\\0000.png\r\n;;\r\n2;é;in\\0001.png\r\n",
    "in/metadata.csv": "file_name\tprompt\n0000.png\ta dark, square\n0001.png\té",
}


@pytest.mark.parametrize("kind", [*TABLES, "txt", "shard", "parquet", "streamed"])
def test_every_source_gives_each_picture_its_own_caption(kind, captioned, tmp_path, capsys):
    import datasets

    images, flags = [encoded(image) for image in pictures(3)[0]], {"streaming": kind == "streamed"}
    if kind == "shard":
        members = {"0.png": images[0], "0.txt": b"a dark, square\n", "1.json": json.dumps({"caption": "é"}).encode()}
        write_tar(tmp_path / "a.tar", members | {"1.png": images[1], "2.png": images[2]})
    elif kind in ("parquet", "streamed"):
        table = {"image": images, "url": list("abc"), "text": ["a dark, square", "é", None]}
        datasets.Dataset.from_dict(table).to_parquet(tmp_path / "train.parquet")
    else:
        write_folder(tmp_path / "in", pictures(3)[0])
        put(tmp_path / "in/00.png", b"unreadable, and first")
        beside = {"in/0000.txt": "a dark,\r\nsquare\r\n", "in/0001.png.TXT": "\ufeffé"}
        for name, content in beside.items() if kind == "txt" else [(kind, TABLES[kind])]:
            put(tmp_path / name, content.encode())
    opened(tmp_path, **flags)
    assert "add --text_encoder" in capsys.readouterr().err
    assert captions_of(opened(tmp_path, text_encoder=captioned / "encoder", **flags)) == ["a dark, square", "é", ""]
    assert "1 are missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("metadata.csv", b"file_name,text\n0000.png,dark, square", "line 2: .*quotes"),
        ("metadata.csv", "file_name,text\n0000.png,é".encode("cp1252"), "UTF-8"),
        ("metadata.jsonl", b'{"file_name": "0000.png"}\n[', "line 2"),
        ("metadata.jsonl", b'{"file_name": "0000.png", "alt": "x"}', "'alt'.*--caption_column"),
    ],
)
def test_a_table_that_cannot_give_captions_is_refused_with_the_cause(name, content, message, captioned, tmp_path):
    put(write_folder(tmp_path, pictures(1)[0]) / name, content)
    with pytest.raises(UserError, match=message):
        opened(tmp_path, text_encoder=captioned / "encoder")
    with pytest.raises(UserError, match="--no_conditional"):  # it might hold labels
        opened(tmp_path)
    assert open_data(train_dit.Config(data=str(tmp_path), conditional=False)).size == 1


def test_missing_empty_and_overlong_captions_are_counted(captioned, tmp_path):
    rows = [{"file_name": f"000{i}.png", "alt": alt} for i, alt in enumerate(["a " * 9, "", "a square"])]
    data = put(
        write_folder(tmp_path / "data", pictures(4)[0]) / "metadata.jsonl", "\n".join(map(json.dumps, rows)).encode()
    )
    flags = (
        "--text_encoder",
        captioned / "encoder",
        "--caption_column",
        "alt",
        "--caption_length",
        4,
        "--max_steps",
        2,
    )
    message = run(*NANO, "--data", data.parent, *flags, "--output_dir", tmp_path / "run").err
    assert "1 are missing and 1 empty" in message and "1 are cut to --caption_length 4" in message
    assert [log(tmp_path / "run", key) for key in ("captions_absent", "captions_cut")] == [[4], [2]]


@pytest.mark.parametrize("kind", ["T5", "CLIP", "BERT"])
def test_token_states_are_the_library_s_and_are_encoded_once_within_a_bound(kind, tmp_path, monkeypatch):
    model = write_text_encoder(tmp_path, kind)
    inner = {"T5": "encoder", "CLIP": "text_model"}.get(kind)
    ids = torch.tensor([[WORDS.index(word) for word in SHADES[1].split()]])
    expected = F.layer_norm((getattr(model, inner) if inner else model)(input_ids=ids).last_hidden_state[0], (16,))
    encoder = TextEncoder.fit(str(tmp_path), SHADES, 0)
    calls = []
    encoder.model.register_forward_hook(lambda *_: calls.append(1))
    states = encoder([SHADES[1], "", SHADES[1]], CPU)
    assert states.shape == (3, 4, 16) and torch.allclose(states[0, :3], expected, atol=3e-3)
    assert not states[0, 3].any() and not states[1].any() and len(calls) == 2
    assert torch.allclose(encoder._encode(["a", SHADES[1]], CPU)[1].float(), states[0], atol=3e-3)  # as accelerators do

    monkeypatch.setattr(text, "CACHE_BYTES", 2 * states[0].numel() * 2)
    calls.clear()
    for caption in (SHADES[1], SHADES[0], SHADES[1], SHADES[2], SHADES[1], SHADES[0]):
        encoder([caption], CPU)
    assert len(calls) == 3 and len(encoder._cache) == 2


@pytest.fixture(scope="module")
def model(captioned, tmp_path_factory):
    """Its data and its text encoder are gone."""
    folder = tmp_path_factory.mktemp("text")
    inputs = shutil.copytree(captioned, folder / "inputs")
    flags = ("--data", inputs / "images", "--text_encoder", inputs / "encoder", "--batch_size", 16)
    run(*NANO, *flags, "--max_steps", 200, "--sample_every", 200, "--output_dir", folder / "run")
    shutil.rmtree(inputs)
    return folder / "run"


def brightness(images):
    return np.reshape(images, (-1, 3, 64)).mean(axis=(0, 2))


def test_samples_follow_their_prompts_by_flag_file_or_python(model, tmp_path):
    images = sample(last(model), tmp_path, "--prompts", *SHADES, "--num", 12, "--batch_size", 5)
    assert brightness(images) == pytest.approx([40, 125, 210], abs=15)
    file = put(tmp_path / "prompts.txt", ("\ufeff" + "\r\n\r\n".join(SHADES)).encode())
    assert np.abs(sample(model, tmp_path, "--prompt_file", file, "--num", 12) - images).max() <= 1
    loaded = pretrained.load(model)
    assert np.abs(np.array(loaded.images(12, prompts=SHADES), int) - images[..., 0]).max() <= 1
    blank = np.array(loaded.images(12, prompts=[""]), int)
    assert np.abs(np.array(loaded.images(12, prompts=SHADES, guidance=0), int) - blank).max() <= 1
    assert np.ptp(blank.mean(axis=(1, 2))) > 100


def test_the_model_attends_to_each_word_and_not_only_to_their_mean(model):
    loaded = pretrained.load(model)
    batch, given = loaded.space.blank(1, CPU), loaded.space.text(SHADES[:1], CPU)
    averaged = torch.cat([given[:, :3].mean(dim=1, keepdim=True).expand(-1, 3, -1), given[:, 3:]], dim=1)
    outputs = [loaded.model.network(batch.x, torch.tensor([900.0]), batch.labels, batch.context._replace(text=each))
               for each in (given, averaged)]  # fmt: skip
    assert (outputs[0] - outputs[1]).abs().max() > 1e-3


def test_previews_show_captions_and_scores_take_the_reference_s(model, captioned, classifier):
    preview = np.asarray(Image.open(model / "samples/step_0000200.png"))
    strips = [preview[100:138, 2 + 98 * column :][:, :96] for column in (0, 1, 7)]
    assert all(strip.min() < 100 and np.median(strip) == 255 for strip in strips)
    assert (strips[0] == strips[1]).all() and (strips[0] != strips[2]).any()
    flags = ("common.eval_fid", model, "--features", classifier, "--ref", captioned / "images", "--num", 42, "--json")
    own, dark = run(*flags).json, run(*flags, "--prompts", SHADES[0]).json
    assert own["num_samples"] == 42 and "psnr" not in own and own["fid"] < dark["fid"] / 5


def test_what_cannot_use_a_condition_says_so(model, teacher, captioned, tmp_path):
    out = ("--out", tmp_path / "x.png")
    assert "--text_encoder" in refused("common.sample", teacher, "--prompts", "a", *out)
    assert "without conditioning images" in refused(
        "common.sample", model, "--condition_data", captioned / "partners", *out
    )
    assert "--prompts" in refused("common.sample", model, *out)
    assert "captions" in refused("train_get.py", "--teacher", model, "--output_dir", tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["sid", "hsivi"])
def test_a_student_of_a_conditioned_teacher_follows_prompts_and_resumes_exactly(method, model, captioned, tmp_path):
    flags = ("train_speedup.py", *QUIET, "--teacher", model, "--nfe", 3, "--critic_steps", 3, "--max_steps", 6)
    assert "--data" in refused(*flags, "--output_dir", tmp_path / "a")
    flags += ("--data", captioned / "images", "--method", method, "--guidance", 1.5, "--log_every", 1, "--output_dir")
    run(*flags, tmp_path / "a", "--sample_every", 6)
    run(*flags, tmp_path / "b", "--stop_at", 2)
    run(*flags, tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b")
    run(*flags, tmp_path / "c", processes=2)
    assert log(tmp_path / "c", "loss") == pytest.approx(log(tmp_path / "a", "loss"), rel=1e-3)
    moved = shutil.copytree(last(tmp_path / "a"), tmp_path / "moved")
    assert brightness(sample(moved, tmp_path, "--prompts", *SHADES, "--num", 12)) == pytest.approx(
        [40, 125, 210], abs=30
    )


@pytest.mark.parametrize("flags", [("--recipe", "paper"), ("--network", "plain"), ("--vae", "{}", "--align", "{}")])
def test_conditions_reach_every_network_and_latents(flags, captioned, autoencoder, classifier, tmp_path):
    flags = ("--vae", autoencoder, "--align", classifier) if "--vae" in flags else flags
    flags += ("--data", captioned / "images", "--condition_data", captioned / "partners", "--lr", 0.01)
    run(*NANO, *flags, "--text_encoder", captioned / "encoder", "--max_steps", 8, "--output_dir", tmp_path)
    loaded, partner = pretrained.load(tmp_path), str(captioned / "partners/00{}.png")
    first, *others = (
        np.array(loaded.images(2, steps=4, guidance=2, prompts=[prompt], condition_data=partner.format(name)))
        for prompt, name in ((SHADES[0], "00"), (SHADES[2], "00"), (SHADES[0], "20"))
    )
    assert all((first != other).any() for other in others)


def test_a_resume_refuses_another_encoder_or_other_partners(captioned, tmp_path):
    flags = (*NANO, "--data", captioned / "images", "--output_dir", tmp_path / "run", "--max_steps", 3)
    run(*flags, "--text_encoder", captioned / "encoder", "--condition_data", captioned / "partners", "--stop_at", 1)
    write_text_encoder(tmp_path / "encoder", seed=1)
    assert "--text_encoder" in refused(*flags, "--text_encoder", tmp_path / "encoder")
    assert "--condition_data" in refused(
        *flags, "--condition_data", write_folder(tmp_path / "p", pictures(21, seed=4)[0])
    )


# --------------------------------------------------------------------------------------------------------- partners


@pytest.mark.parametrize("crop", ["center", "random", "resized"])
def test_a_partner_of_any_size_and_kind_gets_the_same_crop_and_flip(crop, tmp_path):
    rows, columns = np.mgrid[:60, :90]
    ramp = Image.fromarray((rows + 2 * columns).astype(np.uint8))
    put(tmp_path / "data/train/a/x.png", encoded(ramp))
    put(tmp_path / "partners/train/a/x.BMP", encoded(ramp.resize((30, 40)).convert("RGB"), "BMP"))
    put(tmp_path / "partners/val/a/x.png", encoded(ramp.rotate(180)))
    data = opened(tmp_path / "data", condition_data=tmp_path / "partners", crop=crop, flip=True, resolution=16)
    examples = [data.read(0, chance) for chance in np.random.default_rng(0).random((8, 5))]
    assert len({example.x.tobytes() for example in examples}) >= 2 and data.space.condition_shape == (3, 16, 16)
    assert max(np.abs(example.x.astype(int) - example.context.partner).max() for example in examples) <= 3


def test_a_picture_without_a_partner_is_named(captioned, tmp_path):
    partners = shutil.copytree(captioned / "partners", tmp_path / "partners")
    (partners / "0007.png").unlink()
    with pytest.raises(UserError, match="1 of the 21 .*0007.png"):
        opened(captioned / "images", condition_data=partners)


def test_each_input_gives_one_output_in_order_and_scores_add_psnr(captioned, classifier, tmp_path):
    flags = ("--data", captioned / "images", "--condition_data", captioned / "partners", "--batch_size", 16)
    run(*NANO, *flags, "--augment", 0, "--max_steps", 200, "--sample_every", 200, "--output_dir", tmp_path / "run")
    inputs = tmp_path / "inputs"
    for name in ("0020", "0001", "0010", "0002"):
        put(inputs / f"{name}.png", (captioned / f"partners/{name}.png").read_bytes())
    images = sample(tmp_path / "run", tmp_path, "--condition_data", inputs, "--batch_size", 3)
    assert images.mean(axis=(1, 2, 3)) == pytest.approx([40, 40, 125, 210], abs=15)
    scores = run("common.eval_fid", tmp_path / "run", "--features", classifier, "--condition_data", inputs, "--json",
                 "--mixed_precision", "no").json  # fmt: skip
    error = np.square(images - pictures(21)[0][[1, 2, 10, 20]]).mean()
    assert scores["num_samples"] == 4 and scores["psnr"] == pytest.approx(10 * np.log10(255**2 / error), abs=0.05)
    assert config(last(tmp_path / "run"))["space"]["partner"] == [1, 8, 8]


@pytest.mark.parametrize("case", ["conditions"], indirect=True)
def test_a_grid_has_each_sample_s_prompt_under_it(case, unbroken, captioned, tmp_path):
    flags = ("--prompts", "dark", "a light square", "--condition_data", captioned / "partners", "--num", 3)
    run("common.sample", unbroken, *flags, "--columns", 3, "--mixed_precision", "no", "--out", tmp_path / "x.png")
    grid = np.asarray(Image.open(tmp_path / "x.png"))[2:-2, 2:, 0]
    cells = [cell[:, :-2] for cell in np.hsplit(grid, 3)]
    assert np.array_equal([cell[:96:12, ::12] for cell in cells], sample(unbroken, tmp_path, *flags)[..., 0])
    first, second, third = (cell[96:] < 128 for cell in cells)
    assert np.array_equal(first, third) and 0 < first.sum() < second.sum()
