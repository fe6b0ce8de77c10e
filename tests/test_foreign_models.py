"""Other people's files, as they are really saved: what is read from them, and what a fine-tune keeps."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from safetensors.torch import load_file, save_file
from test_published import diffusion_weights

from common.convert.targets import class_names
from common.convert.torch_files import read
from common.errors import UserError
from common.rng import Rng
from common.run.classes import known_rows

from helpers import (
    NANO,
    assert_identical,
    config,
    last,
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
    unet, _ = write_unet(tmp_path / "unet", "v_prediction", schedule)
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


def test_a_class_is_known_by_its_name_alias_or_synset():
    asked = ["n02102040", "Goldfish", "great_white_shark", "Tinca tinca", "tench, Tinca tinca", "my cat"]
    assert known_rows(asked, class_names(1000)) == [217, 1, 2, 0, 0, None]
    assert known_rows(["n02102040"], [f"thing {i}" for i in range(1000)]) == [None]
    assert known_rows(["jack", "Knave", "a", "A"], ["jack, knave", "jack, lift", "A", "a"]) == [None, 0, 3, 2]


@pytest.mark.parametrize("change", ["channels", "autoencoder", "conditions"])
def test_lora_trains_what_starts_afresh_keeps_the_rest_and_resumes(teacher, change, tmp_path):
    data = write_folder(tmp_path / "data", *pictures(9, channels=3 if change == "channels" else 1))
    hints = write_folder(tmp_path / "hints", *pictures(9, seed=1))
    write_vae(tmp_path / "vae")
    flags = {
        "channels": ("--channels", 3),
        "autoencoder": ("--vae", tmp_path / "vae"),
        "conditions": ("--condition_data", hints),
    }
    command = (*NANO, "--data", data, "--init_from", teacher, "--lora", 2, "--max_steps", 6, *flags[change])
    run(*command, "--output_dir", tmp_path / "whole")
    run(*command, "--output_dir", tmp_path / "paused", "--stop_at", 3)
    early = {name: value.clone() for name, value in tensors(tmp_path / "paused").items()}
    run(*command, "--output_dir", tmp_path / "paused")
    assert_identical(tmp_path / "whole", tmp_path / "paused")

    source, late = tensors(teacher), tensors(tmp_path / "whole")
    for name, value in load_file(last(tmp_path / "whole") / "frozen/model.safetensors").items():
        if "label" not in name:
            assert torch.equal(value, source["ema/" + name.replace(".base_layer", "")])
    fresh = [
        name
        for name in late
        if name.startswith("model/") and not any(w in name for w in ("lora_", "label", "gaussian"))
    ]
    assert fresh and [name for name in fresh if torch.equal(early[name], late[name])] == []
