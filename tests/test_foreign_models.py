"""Other people's files, as they are really saved: what is read from them, and what a fine-tune keeps."""

import argparse
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler
from safetensors.torch import load_file, save_file
from test_published import diffusion_weights

import train_speedup
from common import Checkpoint, open_pairs
from common.convert.published import read
from common.convert.targets import class_names
from common.data.recorded import known_rows
from common.errors import UserError
from common.lora import merged
from common.pretrained import load
from common.rng import Rng

from helpers import (
    NANO,
    QUIET,
    ROOT,
    assert_identical,
    config,
    follow_advice,
    last,
    log,
    pictures,
    refused,
    run,
    sample,
    tensors,
    write_folder,
    write_unet,
    write_vae,
)  # fmt: skip

WEIGHTS = "diffusion_pytorch_model.safetensors"
AVERAGE, RAW = (
    {"x_embedder.proj.weight": torch.full((64, 64), v), "blocks.0.w": torch.tensor([v])} for v in (1.0, 2.0)
)


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "content",
    [
        {"net": RAW, "netEMA_": {"x": 1}, "model_ema": AVERAGE},
        {"state_dict": under("net.", RAW) | under("ema_net.module.", AVERAGE) | {"vae.w": torch.ones(2, 2)}},
        {"ema": {"step": torch.tensor(3)} | under("online_model.", RAW) | under("ema_model.", AVERAGE)},
        {"trainer": [{"net": under("_orig_mod.", AVERAGE)}], "opt": {"state": {0: {"exp_avg": torch.ones(2, 2)}}}},
        {name.replace("0.", "0._orig_mod."): value for name, value in AVERAGE.items()},
        {"ema": AVERAGE, "ema_slow": RAW, "args": argparse.Namespace(out=Path("results"))},
    ],
)
def test_the_averaged_model_is_found_wherever_it_sits(content, tmp_path):
    torch.save(content, tmp_path / "file.pt")
    torch.testing.assert_close(read(tmp_path / "file.pt")[0], AVERAGE)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"student": RAW, "teacher": AVERAGE}, "several models, under 'student.', 'teacher.'"),
        ({"model": RAW, "ema": {"shadow_params": list(AVERAGE.values())}}, "without the model's names"),
    ],
)
def test_a_file_that_leaves_the_model_in_doubt_is_refused(content, words, tmp_path):
    torch.save(content, tmp_path / "file.pt")
    with pytest.raises(UserError, match=words):
        read(tmp_path / "file.pt")


def test_one_flipped_bit_in_a_pt_file_is_refused(tmp_path):
    torch.save(AVERAGE, path := tmp_path / "file.pt")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="checksum"):
        read(path)


def test_a_dit_on_pixels_without_a_null_row_keeps_every_class_and_is_not_guided(tmp_path):
    weights = diffusion_weights("dit", classes=999)
    weights.add("x_embedder.proj", 384, 3, 2, 2), weights.add("final_layer.linear", 24, 384)
    torch.save(dict(weights), tmp_path / "dit.pt")
    assert "no null class" in run("common.convert", tmp_path / "dit.pt", tmp_path / "dit", "--kind", "dit").out
    assert len(config(tmp_path / "dit")["space"]["classes"]) == 1000
    flags = ("--num", 1, "--steps", 2, "--labels", 999)
    default, unguided = (sample(tmp_path / "dit", tmp_path, *flags, *more) for more in ((), ("--guidance", 1)))
    assert default.shape == (1, 4, 4, 3) and np.array_equal(default, unguided)


@pytest.mark.parametrize(
    "options", [{"variant": "fp16"}, {"max_shard_size": "2KB"}, {"variant": "fp16", "max_shard_size": "2KB"}]
)
def test_variants_shards_and_unet_ema_give_the_plain_folder_s_samples(options, tmp_path):
    unet = write_unet(tmp_path / "plain")[0].half().float()
    unet.save_pretrained(tmp_path / "plain/unet")
    write_unet(tmp_path / "other", act_fn="relu")
    unet.save_pretrained(tmp_path / "other/unet_ema", **options)
    assert np.array_equal(*(sample(tmp_path / each, tmp_path, "--num", 2, "--steps", 2) for each in ("plain", "other")))


def test_a_run_carries_a_sharded_autoencoder(images, tmp_path):
    write_vae(tmp_path / "whole").save_pretrained(tmp_path / "shards", max_shard_size="8KB")
    for name in ("whole", "shards"):
        run(
            *NANO,
            "--data",
            images,
            "--vae",
            tmp_path / name,
            "--max_steps",
            2,
            "--output_dir",
            tmp_path / f"{name}_run",
        )
        shutil.rmtree(tmp_path / name)
    assert np.array_equal(
        *(sample(last(tmp_path / each), tmp_path, "--num", 2) for each in ("whole_run", "shards_run"))
    )


def test_a_diffusers_file_that_lacks_a_tensor_is_refused_by_its_name(images, tmp_path):
    write_unet(tmp_path / "pipeline"), write_vae(tmp_path / "vae")
    for folder, name, command in [
        ("pipeline/unet", "conv_out.bias", ("common.sample", tmp_path / "pipeline", "--out", tmp_path / "x.png")),
        (
            "vae",
            "decoder.conv_in.bias",
            (*NANO, "--data", images, "--vae", tmp_path / "vae", "--output_dir", tmp_path / "run"),
        ),
    ]:
        weights = {key: value.clone() for key, value in load_file(tmp_path / folder / WEIGHTS).items() if key != name}
        save_file(weights, tmp_path / folder / WEIGHTS)
        assert name in refused(*command)


@pytest.mark.parametrize(("schedule", "steps"), [("squaredcos_cap_v2", 1), ("squaredcos_cap_v2", 4), ("sigmoid", 4)])
def test_a_v_prediction_unet_starts_from_its_last_timestep(schedule, steps, tmp_path):
    unet, own = write_unet(tmp_path / "unet", "v_prediction", schedule)
    DDPMScheduler.from_config(own.config, timestep_spacing="trailing").save_pretrained(tmp_path / "unet/scheduler")
    betas = DDPMScheduler(beta_schedule=schedule).betas.tolist()
    ddim = DDIMScheduler(
        trained_betas=betas, prediction_type="v_prediction", clip_sample=False, timestep_spacing="trailing"
    )
    ddim.set_timesteps(steps)
    x = Rng(0, "sample", positions=range(2)).normal(3, 8, 8)
    for t in ddim.timesteps:
        x = ddim.step(unet(x, t).sample.detach(), t, x).prev_sample
    expected = (x.clamp(-1, 1) * 127.5 + 127.5).permute(0, 2, 3, 1).numpy()
    assert np.abs(sample(tmp_path / "unet", tmp_path, "--num", 2, "--steps", steps) - expected).max() <= 1


def test_num_classes_settles_whether_a_small_table_has_a_null_row(tmp_path):
    weights = diffusion_weights("dit", classes=9)
    weights.add("x_embedder.proj", 384, 3, 2, 2), weights.add("final_layer.linear", 24, 384)
    torch.save(dict(weights), tmp_path / "dit.pt")
    command = ("common.convert", tmp_path / "dit.pt", "--kind", "dit")
    assert "--num_classes" in run(*command, tmp_path / "guessed").out
    run(*command, tmp_path / "told", "--num_classes", 10)
    assert [len(config(tmp_path / each)["space"]["classes"]) for each in ("guessed", "told")] == [9, 10]
    assert "10 label rows" in refused(*command, tmp_path / "wrong", "--num_classes", 11)


def test_the_advice_for_a_unet_s_bin_works(tmp_path):
    unet, scheduler = write_unet(tmp_path / "plain")
    DDPMPipeline(unet, scheduler).save_pretrained(tmp_path / "SOURCE", safe_serialization=False)
    follow_advice(refused("common.sample", tmp_path / "SOURCE", "--out", tmp_path / "x.png"), tmp_path)
    assert np.array_equal(
        *(sample(tmp_path / each, tmp_path, "--num", 1, "--steps", 2) for each in ("plain", "pipeline"))
    )


def test_a_source_s_licence_reaches_its_fine_tunes_and_their_students(teacher, images, tmp_path):
    shutil.copytree(last(teacher), tmp_path / "source")
    (tmp_path / "source/README.md").write_text("---\nlicense: cc-by-nc-sa-4.0\nlicense_name: <b>ours</b>\n---\n")
    run(*NANO, "--data", images, "--init_from", tmp_path / "source", "--max_steps", 1, "--output_dir", tmp_path / "a")
    get = ("train_get.py", *QUIET, "--model", "GET-Nano", "--max_steps", 1, "--num_pairs", 12)
    run(*get, "--teacher", tmp_path / "a", "--teacher_steps", 1, "--output_dir", tmp_path / "b")
    run(*get, "--pairs", tmp_path / "b/pairs", "--output_dir", tmp_path / "c")
    run("train_speedup.py", *QUIET, "--teacher", tmp_path / "a", "--max_steps", 1, "--output_dir", tmp_path / "d")
    for name in "abcd":
        assert (
            "` license: cc-by-nc-sa-4.0, license_name: <b>ours</b> `"
            in (last(tmp_path / name) / "README.md").read_text()
        )
    assert "Licence" not in (last(teacher) / "README.md").read_text()


def test_a_model_that_an_earlier_release_converted_has_its_licence_and_a_flow_its_paper_s_rate(tmp_path):
    folder = shutil.copytree(ROOT / "tests/releases/87f82cf/stored/converted", tmp_path / "converted")
    (folder / "README.md").write_text(
        "# DiT-S/2\n\nConverted by generative-scripts. Its weights keep their own licence. DiT's released weights "
        "are by William Peebles and Saining Xie, under CC-BY-NC 4.0: not for commercial use.\n"
    )
    stored = config(folder)
    stored["settings"] |= {"recipe": "modern", "network": "paper", "lr": 0.012}
    (folder / "config.json").write_text(json.dumps(stored))
    assert "CC-BY-NC" in Checkpoint(folder).licences[0] and Checkpoint(folder).config["settings"]["lr"] == 1e-4


@pytest.mark.parametrize("interval", [(0, 1), (0, 0.6)])
def test_students_learn_from_the_teacher_as_it_samples_by_default(teacher, images, interval, tmp_path):
    guided = ("--guidance", 3, "--guidance_interval", *interval, "--lr", 0, "--max_steps", 1)
    run(*NANO, "--data", images, "--init_from", teacher, *guided, "--output_dir", source := tmp_path / "guided")
    get = ("train_get.py", *QUIET, "--model", "GET-Nano", "--num_pairs", 12, "--max_steps", 1)
    run(*get, "--teacher", source, "--output_dir", tmp_path / "get")
    pairs, model = open_pairs(tmp_path / "get/pairs", None)[0].head(8), load(source).model
    seen = model.generate(pairs.noise, pairs._replace(context=torch.zeros(8, 0)), Rng(0), model.defaults)
    torch.testing.assert_close(pairs.x, seen.clamp(-1, 1), atol=2e-3, rtol=0)

    speedup = ("train_speedup.py", *QUIET, "--teacher", source, "--max_steps", 1, "--nfe", 1, "--lr", 0)
    for name, flags in {"default": (), "typed": ("--guidance", 3), "none": ("--guidance", 1)}.items():
        run(*speedup, *flags, "--output_dir", tmp_path / name)
    assert log(tmp_path / "default", "sampler_loss") == log(tmp_path / "typed", "sampler_loss")
    assert log(tmp_path / "default", "sampler_loss") != log(tmp_path / "none", "sampler_loss")
    t = torch.linspace(0.1, 0.9, 8)
    level = [each / (t**2 + (1 - t) ** 2).sqrt() for each in (1 - t, t)]
    taught, unguided = (train_speedup.Predictor(model, g)(pairs.noise, *level, pairs.labels) for g in (3, 1))
    assert (taught != unguided).flatten(1).any(dim=1).tolist() == (t <= interval[1]).tolist()


def test_a_class_is_known_by_its_name_alias_or_synset():
    asked = ["n02102040", "Goldfish", "great_white_shark", "Tinca tinca", "tench, Tinca tinca", "my cat"]
    assert known_rows(asked, class_names(1000)) == [217, 1, 2, 0, 0, None]
    assert known_rows(["n02102040"], [f"thing {i}" for i in range(1000)]) == [None]
    assert known_rows(["jack", "Knave", "a", "A"], ["jack, knave", "jack, lift", "A", "a"]) == [None, 0, 3, 2]


CHANGES = ("classes", "channels", "autoencoder", "resolution", "conditions")
WATCH = """
import common.run, pathlib, safetensors.torch
def update(self, optimizer, lr, original=common.run.Run.update):
    model, folder = self._parts.modules["model"], self.folder.parent
    if self.step == 1:
        safetensors.torch.save_file(model.state_dict(), folder / "first.safetensors")
    with open(folder / "moved", "a") as file:
        print(*(name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()), file=file)
    original(self, optimizer, lr)
common.run.Run.update = update
"""


def changed(changes, folder):
    """The flags of data that differs from the teacher's in these ways."""
    images, labels = pictures(12, channels=3 if "channels" in changes else 1)
    write_folder(folder / "data", images, np.array(["2", "new", "0"])[labels] if "classes" in changes else labels)
    write_folder(
        folder / "hints",
        pictures(12, seed=1)[0],
        np.array(["2", "new", "0"])[labels] if "classes" in changes else labels,
    )
    write_vae(folder / "vae", channels=images.shape[3])
    flags = {
        "autoencoder": ("--vae", folder / "vae"),
        "resolution": ("--resolution", 12),
        "conditions": ("--condition_data", folder / "hints"),
    }
    return ("--data", folder / "data", *(word for change in changes for word in flags.get(change, ())))


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    "changes", [*zip(CHANGES), *(random.Random(seed).sample(CHANGES, 3) for seed in range(3))], ids="+".join
)
def test_what_fits_is_kept_and_all_else_gets_a_gradient(teacher, changes, rank, tmp_path):
    flags = ("--init_from", teacher, "--lora", rank, "--max_steps", 4, "--output_dir", tmp_path / "run")
    run(*NANO, *changed(changes, tmp_path), *flags, before=WATCH)
    source, first = load_file(last(teacher) / "ema.safetensors"), load_file(tmp_path / "first.safetensors")
    first, moved = merged(first) if rank else first, set((tmp_path / "moved").read_text().split())
    assert "channels" not in changes or first["output.weight"].shape != source["output.weight"].shape

    rows = [3] if "conditions" in changes else [0, 2, 3, 3] if "classes" in changes else [0, 1, 2, 3]
    assert torch.equal(first.pop("label_embedding.weight"), source["label_embedding.weight"][rows])
    for name, value in first.items():
        if name in source and source[name].shape == value.shape:
            assert torch.equal(value, source[name]), name
        else:
            assert name in moved or name.startswith("gaussian."), name  # that is fitted, and not trained


def test_lora_learns_to_read_another_autoencoder_of_the_same_shape_and_resumes(images, tmp_path):
    write_vae(tmp_path / "one"), write_vae(tmp_path / "other", seed=1)
    run(*NANO, "--data", images, "--vae", tmp_path / "one", "--max_steps", 4, "--output_dir", tmp_path / "source")
    command = (*NANO, "--data", images, "--vae", tmp_path / "other", "--init_from", tmp_path / "source", "--lora", 2)
    for name, flags in (("whole", ()), ("paused", ("--stop_at", 3)), ("paused", ())):
        run(*command, "--max_steps", 6, "--output_dir", tmp_path / name, *flags)
    assert_identical(tmp_path / "whole", tmp_path / "paused")
    for name in ("embedding.linear.weight", "output.weight"):
        assert not torch.equal(
            tensors(tmp_path / "whole")[f"model/{name}"], tensors(tmp_path / "source")[f"ema/{name}"]
        )
