"""The autoencoder, and diffusion on its latents or a diffusers VAE's."""

import os
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from common import pretrained
from common.codecs import Pixels
from common.config import DataConfig
from common.data import open_data
from common.data.latents import encode_data
from common.errors import UserError
from common.interfaces import Space
from common.rng import random_subset
from train_tae import PRESETS, TAE, Config, ssim

from helpers import (
    NANO,
    QUIET,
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
    write_shard,
    write_vae,
)  # fmt: skip

TABLE = {
    16: ((16, 64, 256), 1024, 15),
    32: ((64, 256, 1024), 2048, 18),
    64: ((256, 1024, 4096), 2560, 21),
    128: ((1024, 4096, 16384), 2560, 22),
}


def floats(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.mark.parametrize("patch, latent", [(patch, latent) for patch, row in TABLE.items() for latent in row[0]])
def test_presets_have_the_parameters_that_their_table_implies(patch, latent):
    _, width, depth = TABLE[patch]
    with torch.device("meta"):
        model = TAE(
            Config(model=f"tae_patch{patch}_vocab{latent}_px256", network="plain"), Space(Pixels((3, 256, 256)))
        )
        block = sum(p.numel() for p in torch.nn.TransformerEncoderLayer(width, 16, 4 * width).parameters())
    pixels, half = 3 * patch**2, depth * block + (256 // patch) ** 2 * width + 2 * width
    maps = (pixels + 1) * width + width * latent + (latent + 1) * width + (width + 1) * pixels
    assert sum(p.numel() for p in model.parameters()) == 2 * half + maps and len(PRESETS) == 12 + 2


def test_validation_is_exact_at_any_process_count_and_equals_eval_fid_s_psnr(images, classifier, tmp_path):
    flags = ("train_tae.py", "--model", "tae_nano", *QUIET, "--data", images, "--max_steps", 6, "--eval_every", 3)
    held_out = pictures(37, seed=2)[0]
    run(*flags, "--val_data", write_folder(tmp_path / "val", held_out), "--output_dir", tmp_path / "run", processes=2)
    x = floats(held_out)
    error = ((pretrained.load(tmp_path / "run").model(x).clamp(-1, 1) - x) / 2).square().mean().item()
    assert log(tmp_path / "run", "val_mse")[-1] == pytest.approx(error, rel=1e-5)
    assert log(tmp_path / "run", "val_psnr")[-1] == pytest.approx(-10 * np.log10(error), abs=1e-3)
    assert config(tmp_path / "run/checkpoints/best")["step"] == 3 * (np.argmin(log(tmp_path / "run", "val_mse")) + 1)
    y = pretrained.load(tmp_path / "run").model(x).clamp(-1, 1)
    assert log(tmp_path / "run", "val_ssim")[-1] == pytest.approx(ssim(y, x).mean().item(), abs=1e-4)
    scores = run(
        "common.eval_fid",
        tmp_path / "run",
        "--ref",
        tmp_path / "val",
        "--features",
        classifier,
        "--json",
        "--mixed_precision",
        "no",
    ).json
    assert (
        scores["psnr"] == pytest.approx(-10 * np.log10(error), abs=0.02)
        and scores["num_samples"] == 37
        and scores["fid"] > 0
    )


def test_latents_are_standardised_and_samples_are_reconstructions_in_order(autoencoder, tmp_path):
    model, x = pretrained.load(autoencoder).model, floats(pictures(20)[0])
    latents = model.encode(x)
    assert latents.shape == (20, 5, 2, 2) and torch.allclose(model.decode(latents), model(x), atol=1e-5)
    assert (
        latents.mean(dim=(0, 2, 3)).abs().max() < 1e-3
        and (latents.std(dim=(0, 2, 3), correction=0) - 1).abs().max() < 1e-3
    )
    expected = (model(x[:16]).clamp(-1, 1) * 127.5 + 127.5).permute(0, 2, 3, 1).numpy()
    assert np.abs(sample(autoencoder, tmp_path, "--num", 16) - expected).max() <= 1
    assert np.abs(expected[1:] - expected[:-1]).max(axis=(1, 2, 3)).min() > 4  # so another order would show
    assert np.abs(expected - pictures(20)[0][:16]).mean() < 25  # the noise alone gives 20


def test_the_paper_recipe_trains_from_jpeg_shards(tmp_path):
    write_shard(tmp_path / "train/0.tar", *pictures(12, 24, 3), kind="JPEG")
    run(
        "train_tae.py",
        "--model",
        "tae_nano",
        *QUIET,
        "--recipe",
        "paper",
        "--data",
        tmp_path / "train",
        "--resolution",
        16,
        "--shuffle_buffer",
        10,
        "--max_steps",
        8,
        "--warmup_steps",
        0,
        "--lr_period",
        4,
        "--log_every",
        1,
        "--output_dir",
        tmp_path / "run",
    )
    assert log(tmp_path / "run", "lr") == pytest.approx([1e-4] * 4 + [1e-5] * 4)


def test_a_latent_checkpoint_and_its_students_sample_after_everything_else_is_deleted(images, autoencoder, tmp_path):
    shutil.copytree(autoencoder, tmp_path / "tae")
    run(
        *NANO,
        "--data",
        images,
        "--vae",
        tmp_path / "tae",
        "--max_steps",
        200,
        "--batch_size",
        8,
        "--output_dir",
        tmp_path / "dit",
    )
    before = sample(tmp_path / "dit", tmp_path, "--num", 12)
    assert before.reshape(4, 3, -1).mean(axis=(0, 2)) == pytest.approx([40, 125, 210], abs=25)
    shutil.rmtree(tmp_path / "tae")
    run(
        "train_speedup.py",
        *QUIET,
        "--teacher",
        tmp_path / "dit",
        "--max_steps",
        5,
        "--critic_steps",
        5,
        "--output_dir",
        tmp_path / "few",
    )
    run(
        "train_get.py",
        *QUIET,
        "--teacher",
        tmp_path / "dit",
        "--model",
        "GET-Nano",
        "--num_pairs",
        10,
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "one",
    )
    for name in ("dit", "few", "one"):
        last(tmp_path / name).rename(tmp_path / f"moved_{name}")
        shutil.rmtree(tmp_path / name)
    assert np.array_equal(sample(tmp_path / "moved_dit", tmp_path, "--num", 12), before)
    assert all(
        sample(tmp_path / name, tmp_path, "--num", 2).shape == (2, 8, 8, 1) for name in ("moved_few", "moved_one")
    )


def test_a_diffusers_vae_gives_its_own_scale_shift_and_channels_with_flips_cached(images, tmp_path):
    vae = write_vae(tmp_path, latent_channels=6, scaling_factor=30.0, shift_factor=0.25)
    data, x = encode_data(open_data(DataConfig(data=str(images), flip=True)), str(tmp_path)), floats(pictures(20)[0])
    with torch.no_grad():
        plain, mirrored = ((vae.encode(view).latent_dist.mean - 0.25) * 30 for view in (x, x.flip(-1)))
        assert torch.allclose(data.space.codec.decode(plain), vae(x).sample, atol=1e-4)
    assert data.space.shape == (6, 4, 4) and plain.abs().max() > 2 and torch.allclose(data.head(20).x, plain, atol=1e-3)
    assert np.allclose(data.read(3, np.zeros(5)).x, mirrored[3], atol=1e-3)


def test_the_cache_is_shared_out_resumes_and_is_rebuilt_when_its_inputs_change(tmp_path):
    data, cache = write_folder(tmp_path / "data", pictures(1100)[0]), tmp_path / "cache"
    write_vae(tmp_path / "vae")

    def shards(name, *flags, **options):
        run(
            *NANO,
            *flags,
            "--data",
            data,
            "--vae",
            tmp_path / "vae",
            "--max_steps",
            1,
            "--output_dir",
            tmp_path / name,
            env={"GENERATIVE_SCRIPTS_CACHE": str(cache)},
            **options,
        )
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in sorted(cache.rglob("*.safetensors"))}

    first = shards("a", processes=2)
    kept, cut, lost = first
    os.truncate(cut, 1000)
    lost.unlink()
    in_workers = """
import common.data.images as images, torch
images._SMALL_COUNT = 0
def read(self, *args, original=images.Images.load):
    assert torch.utils.data.get_worker_info(), "decoded by the training process"
    return original(self, *args)
images.Images.load = read
"""
    second = shards("b", "--num_workers", 2, before=in_workers)
    assert second[kept] == first[kept] and [second[p][1] for p in (cut, lost)] == [first[p][1] for p in (cut, lost)]
    put(data / "0000.png", encoded(pictures(1, seed=9)[0][0]))
    assert len(shards("c")) == 6
    write_vae(tmp_path / "vae", seed=1)
    assert len(shards("d")) == 9
    assert "autoencoder" in refused(*NANO, "--data", data, "--vae", tmp_path / "vae", "--output_dir", tmp_path / "a")


def test_a_stream_is_encoded_on_the_fly(autoencoder, tmp_path):
    shard = write_shard(tmp_path / "a.tar", *pictures(20))
    run(
        *NANO,
        "--data",
        shard,
        "--vae",
        autoencoder,
        "--max_steps",
        2,
        "--shuffle_buffer",
        5,
        "--output_dir",
        tmp_path / "run",
        env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path / "cache")},
    )
    assert config(last(tmp_path / "run"))["space"]["codec"]["shape"] == [5, 2, 2] and not (tmp_path / "cache").exists()


def test_an_autoencoder_that_does_not_fit_is_refused_naming_both(images, autoencoder, teacher, tmp_path):
    write_vae(tmp_path / "vae", channels=3)
    flags = (*NANO, "--data", images, "--output_dir", tmp_path / "run", "--vae")
    assert "8x8 with 1 channel, and the data is 8x8 with 3" in refused(*flags, autoencoder, "--channels", 3)
    message = refused(*flags, tmp_path / "vae")
    assert "3 channels" in message and "8x8 with 1 channel" in message
    assert "no autoencoder" in refused(*flags, teacher) and not (tmp_path / "run").exists()


def test_an_autoencoder_that_overflows_in_fp16_is_run_in_fp32_if_its_config_asks(images, tmp_path):
    for upcast in (True, False):
        vae = write_vae(tmp_path / "vae", force_upcast=upcast)
        for layer in (vae.encoder.conv_in, vae.decoder.conv_in):
            layer.weight.data *= 1e6
        vae.save_pretrained(tmp_path / "vae")
        flags = (*NANO, "--data", images, "--vae", tmp_path / "vae", "--mixed_precision", "fp16", "--stop_at", 1)
        flags += ("--output_dir", tmp_path / str(upcast))
        env = {"GENERATIVE_SCRIPTS_CACHE": str(tmp_path / f"cache_{upcast}")}
        if not upcast:
            assert "not finite" in refused(*flags, env=env)
            continue
        run(*flags, env=env)
        half, full = (
            sample(tmp_path / "True", tmp_path, "--num", 2, "--steps", 2, "--mixed_precision", p)
            for p in ("fp16", "no")
        )
        assert np.abs(half - full).mean() < 2 < full.std()


def test_bin_weights_are_never_read_and_the_printed_command_converts_them(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_vae("original").save_pretrained("SOURCE", safe_serialization=False)
    data = DataConfig(data=str(images))
    with pytest.raises(UserError, match="pickle") as error:
        encode_data(open_data(data), "SOURCE")
    exec(str(error.value).split('"')[1])
    assert torch.equal(*(encode_data(open_data(data), name).head(2).x for name in ("vae", "original")))


def test_a_spawned_worker_is_sent_no_autoencoder(images, tmp_path):
    write_vae(tmp_path)
    data = encode_data(open_data(DataConfig(data=str(images), crop="resized")), str(tmp_path))
    message = bytes(ForkingPickler.dumps(data))
    assert b"AutoencoderKL" not in message and np.array_equal(pickle.loads(message).read(3).x, data.read(3).x)


def test_reconstruction_fid_takes_pictures_of_every_class(autoencoder, classifier, tmp_path):
    """The data is sorted by class, and its first 60 are all dark."""
    rows = {"all": range(300), "some": random_subset(300, 60), "first": range(60)}
    for name, own in rows.items():
        np.savez(tmp_path / f"{name}.npz", pictures(300)[0][own])
    flags = ("common.eval_fid", autoencoder, "--ref", tmp_path / "all.npz", "--features", classifier, "--num", 60)
    scores = [run(*flags, "--json", "--data", tmp_path / f"{name}.npz").json["fid"] for name in rows]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3) and scores[0] < scores[2] / 2
