"""What the modern autoencoder adds to the paper's: its losses, and images of any size."""

import numpy as np
import piq
import pytest
import torch
import torch.nn.functional as F

from common import pretrained
from common.codecs import Pixels
from common.interfaces import Space
from train_tae import TAE, Config, SpectralLoss, feature_loss, ssim

from helpers import NANO, QUIET, ROOT, config, last, log, pictures, put, refused, run, sample, write_folder

SMALL = ("--model", "tae_nano", *QUIET, "--patch_size", 4, "--latent_dim", 5)


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def untrained(network, shape):
    torch.manual_seed(0)
    tae = TAE(Config(model="tae_nano", patch_size=4, latent_dim=5, network=network), Space(Pixels(shape)))
    for parameter in tae.requires_grad_(False).parameters():
        parameter.normal_(std=0.2)
    return tae


@pytest.mark.parametrize("shape", [(3, 3, 32, 32), (2, 1, 11, 20)])
def test_ssim_is_piq_s(shape):
    x = noise(*shape)
    y = (0.7 * x + 0.3 * noise(*shape, seed=1)).clamp(-1, 1)
    expected = piq.ssim((x + 1) / 2, (y + 1) / 2, downsample=False, reduction="none")
    with torch.autocast("cpu"):
        assert torch.allclose(ssim(x, y), expected, atol=1e-5)


def test_the_magnitudes_are_those_of_numpy_s_transform_of_each_window():
    x, taper = noise(1, 1, 16, 12), np.sin(np.pi * (np.arange(8) + 0.5) / 8)
    windows = np.lib.stride_tricks.sliding_window_view(x[0, 0].numpy(), (8, 8))[::4, ::4]
    spectra = np.fft.rfft2((windows - windows.mean(axis=(2, 3), keepdims=True)) * np.outer(taper, taper) / 4)
    expected = (np.abs(spectra) ** 2 + 1e-4).reshape(3, 2, 40).transpose(2, 0, 1) ** 0.25
    assert np.allclose(SpectralLoss((1, 16, 12)).magnitudes(x)[0], expected, atol=1e-4)


def test_the_loss_prefers_a_misplaced_texture_to_a_blur_where_the_squared_error_does_not():
    stripes = 0.1 * torch.sin(torch.arange(16) * torch.pi / 2).expand(1, 1, 16, 16)
    misplaced, blur, loss = stripes.roll(1, dims=3), torch.zeros_like(stripes), SpectralLoss((1, 16, 16))
    assert F.mse_loss(blur, stripes) < F.mse_loss(misplaced, stripes)
    assert loss(stripes, stripes) < loss(misplaced, stripes) < loss(blur, stripes)


def test_the_spectral_loss_changes_nothing_until_halfway_and_then_brings_back_detail(images, tmp_path):
    x, left = torch.from_numpy(pictures(20)[0]).permute(0, 3, 1, 2) / 127.5 - 1, {}
    for loss in ("mse", "spectral"):
        flags = ("--data", images, "--max_steps", 200, "--loss", loss, "--output_dir", tmp_path / loss)
        run("train_tae.py", *SMALL, *flags, "--log_every", 50)
        left[loss] = SpectralLoss((1, 8, 8))(pretrained.load(tmp_path / loss).model(x), x)
    assert log(tmp_path / "spectral", "loss")[:2] == pytest.approx(log(tmp_path / "mse", "loss")[:2], rel=1e-4)
    assert left["spectral"] < 0.9 * left["mse"]


def test_the_default_loss_draws_towards_the_median_where_the_squared_error_gives_the_mean(tmp_path):
    """One number for each image cannot say where the few white specks are."""
    specks = 255 * (np.random.default_rng(0).random((200, 8, 8, 1)) < 0.1).astype(np.uint8)
    flags = ("--model", "tae_nano", *QUIET, "--patch_size", 8, "--latent_dim", 1, "--max_steps", 300, "--lr", 0.01)
    data, levels = write_folder(tmp_path / "data", specks), {}
    for name, loss in (("default", ()), ("mse", ("--loss", "mse"))):
        run("train_tae.py", *flags, *loss, "--data", data, "--output_dir", tmp_path / name)
        levels[name] = sample(tmp_path / name, tmp_path, "--num", 200).mean()
    assert levels["mse"] == pytest.approx(specks.mean(), abs=4) and levels["default"] < 0.6 * specks.mean()


def test_latent_noise_gives_a_decoder_that_forgives_errors_and_is_alike_on_two_processes(images, tmp_path):
    x, moved = torch.from_numpy(pictures(20)[0]).permute(0, 3, 1, 2) / 127.5 - 1, {}
    flags = ("train_tae.py", *SMALL, "--data", images, "--max_steps", 150, "--log_every", 1, "--latent_noise")
    for level in (0, 1):
        run(*flags, level, "--output_dir", tmp_path / str(level))
        tae = pretrained.load(tmp_path / str(level)).model
        moved[level] = F.mse_loss(tae.decode(tae.encode(x) + noise(20, 5, 2, 2)), tae(x))
    assert moved[1] < 0.7 * moved[0]
    run(*flags, 1, "--stop_at", 20, "--output_dir", tmp_path / "two", processes=2)
    assert log(tmp_path / "two", "loss") == pytest.approx(log(tmp_path / "1", "loss")[:20], rel=1e-3)


@pytest.mark.parametrize("network", ["local", "plain"])
def test_pictures_of_any_size_come_back_at_that_size(network):
    tae = untrained(network, (3, 14, 8))  # the patches do not divide it
    for height, width in [(14, 8), (16, 8), (1, 1), *np.random.default_rng(0).integers(1, 40, (8, 2)).tolist()]:
        x = noise(2, 3, height, width)
        latents = tae.encode(x)
        assert latents.shape == (2, 5, -(-height // 4), -(-width // 4)) and tae(x).shape == x.shape
        assert torch.allclose(tae.decode(latents, (height, width)), tae(x), atol=1e-4)
    assert [tae.decode(torch.zeros(1, 5, rows, 2)).shape[2:] for rows in (4, 5)] == [(14, 8), (20, 8)]


def test_a_mosaic_is_its_tiles_to_the_plain_network_and_only_the_local_one_looks_across_their_edges():
    tiles = noise(2, 1, 1, 32, 32)
    errors = {}
    for network in ("plain", "local"):
        tae = untrained(network, (1, 32, 32))
        apart = torch.cat([tae.encode(tile) for tile in tiles], dim=3)
        errors[network] = (tae.encode(torch.cat(list(tiles), dim=3)) - apart).abs().amax(dim=(0, 1, 2))
    assert errors["plain"].max() < 1e-5
    assert (errors["local"] > 1e-4).nonzero().flatten().tolist() == [7, 8]  # one block, so one column on each side


def test_the_commands_take_an_autoencoder_to_another_size(autoencoder, classifier, teacher, tmp_path):
    originals = pictures(12, 14)[0]
    data = write_folder(tmp_path / "data", originals)
    made = sample(autoencoder, tmp_path, "--data", data, "--resolution", 14)
    assert made.shape == originals.shape and np.abs(made - originals).mean() < 25  # the noise alone gives 20
    flags = ("--ref", data, "--resolution", 14, "--features", classifier, "--mixed_precision", "no", "--json")
    error = np.square((made - originals) / 255).mean()
    assert run("common.eval_fid", autoencoder, *flags).json["psnr"] == pytest.approx(-10 * np.log10(error), abs=0.02)

    run(*NANO, "--data", data, "--vae", autoencoder, "--max_steps", 2, "--output_dir", tmp_path / "dit")
    assert config(last(tmp_path / "dit"))["space"]["codec"]["shape"] == [5, 4, 4]
    assert sample(tmp_path / "dit", tmp_path, "--num", 2, "--steps", 2).shape == (2, 14, 14, 1)
    assert "one size" in refused("common.sample", teacher, "--resolution", 14, "--out", tmp_path / "x.png")


def test_the_feature_loss_is_learned_and_its_network_scores_neither_this_run_nor_a_dit_on_it(
    images, classifier, tmp_path
):
    flags = ("train_tae.py", *SMALL, "--data", images, "--max_steps", 60, "--log_every", 20, "--perceptual", classifier)
    for name, weight in (("on", 1000), ("off", 0)):  # 60 steps reach 3% of it
        run(*flags, "--perceptual_weight", weight, "--output_dir", tmp_path / name)
    on, off = (log(tmp_path / name, "perceptual_loss") for name in ("on", "off"))
    assert len(on) == len(off) == 2 and on[-1] < 0.9 * off[-1]  # it is not computed before halfway
    assert log(tmp_path / "on", "loss")[0] == log(tmp_path / "off", "loss")[0]
    run(*NANO, "--data", images, "--vae", tmp_path / "on", "--max_steps", 1, "--output_dir", tmp_path / "dit")
    for name in ("on", "dit"):
        assert "flatter" in refused("common.eval_fid", tmp_path / name, "--features", classifier, "--num", 4)
    np.save(tmp_path / "x.npy", noise(8, 2, 8, 8).numpy() * 1e3)
    assert "arrays" in refused(*flags, "--data", tmp_path / "x.npy", "--output_dir", tmp_path / "arrays")


def test_the_feature_loss_is_zero_for_the_same_picture_and_two_for_opposite_features():
    class Itself:
        def patches(self, images):
            return images

    x = noise(2, 3, 4, 4)
    assert [feature_loss(Itself(), y, x).item() for y in (x, -x)] == pytest.approx([0, 2], abs=1e-6)


def test_an_autoencoder_that_does_not_claim_any_size_keeps_its_own(images, tmp_path):
    text = (ROOT / "train_tae.py").read_text().replace("any_size = True", "any_size = False")
    run(put(tmp_path / "one_size.py", text.encode()), *SMALL, "--data", images, "--max_steps", 1, cwd=tmp_path)
    flags = (*NANO, "--data", images, "--resolution", 12, "--vae", "runs/one_size", "--output_dir", "dit")
    assert "Set --resolution" in refused(ROOT / flags[0], *flags[1:], cwd=tmp_path)
