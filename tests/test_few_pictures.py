"""Held-out data, augmentation, and telling copies from new pictures."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms import functional as transforms

from common import hold_out, open_data
from common.evaluation.copies import copy_rate, thumbnails
from common.interfaces import Batch, Condition
from common.rng import Rng
from train_dit import Augmentation, Config, make_network, resolve_regularization, resolve_settings, warp

from helpers import (
    NANO,
    QUIET,
    ROOT,
    Process,
    assert_identical,
    config,
    contents,
    encoded,
    last,
    log,
    pictures,
    put,
    refused,
    run,
    write_folder,
    write_vae,
)  # fmt: skip


def held(path, **flags):
    cfg = Config(data=str(path), **flags)
    return hold_out(cfg, open_data(cfg))


@pytest.mark.parametrize("count, spared", [(99, 0), (100, 8), (320, 20), (5000, 256)])
def test_a_set_gives_up_a_fixed_part_that_it_does_not_train_on(count, spared, tmp_path):
    np.savez(tmp_path / "x.npz", images := pictures(count)[0])
    training, validation = held(tmp_path / "x.npz")
    parts = [contents(each)[0] for each in (training, validation) if each]
    assert training.size == count - spared and sorted(map(bytes, np.concatenate(parts))) == sorted(map(bytes, images))
    assert not spared or np.array_equal(contents(held(tmp_path / "x.npz", seed=1)[1])[0], parts[1])
    training, validation = held(tmp_path / "x.npz", val_data="None")
    assert training.size == count and validation is None


def test_held_out_classes_are_found_by_name(tmp_path):
    images, labels = pictures(120)
    write_folder(tmp_path / "set/train", images, np.array(["ant", "bee", "cat"])[labels])
    write_folder(tmp_path / "set/val", images[:3], ["bee", "cat", "dog"])
    training, validation = held(tmp_path / "set")
    assert training.size == 120 and contents(validation)[1].tolist() == [1, 2, 3]  # the last is the null class


def test_val_loss_is_the_closed_form_s_and_the_same_on_two_processes(tmp_path):
    """An untrained plain network predicts no velocity, so its loss is E (noise - x)^2."""
    data = write_folder(tmp_path / "data", pictures(8)[0])
    other = write_folder(tmp_path / "other", np.full((7, 8, 8, 1), 255, np.uint8))
    flags = (*NANO, "--data", data, "--val_data", other, "--network", "plain", "--lr", 0, "--max_steps", 2)
    for processes in (1, 2):
        run(*flags, "--eval_every", 1, "--output_dir", tmp_path / str(processes), processes=processes)
    first, second = log(tmp_path / "1", "val_loss")
    assert first == second == pytest.approx(2, abs=0.06)
    assert log(tmp_path / "2", "val_loss") == pytest.approx([first] * 2, rel=1e-5)


def test_a_run_that_overfits_keeps_its_best_step_and_names_it(tmp_path):
    data, other = (write_folder(tmp_path / str(seed), pictures(3 + 20 * seed, seed=seed)[0]) for seed in (0, 1))
    flags = (
        "--data",
        data,
        "--val_data",
        other,
        "--augment",
        0,
        "--dropout",
        0,
        "--max_steps",
        200,
        "--eval_every",
        20,
    )
    message = run(*NANO, *flags, "--output_dir", tmp_path / "run").err
    best = 20 * (1 + np.argmin(log(tmp_path / "run", "val_loss")))
    assert config(tmp_path / "run/checkpoints/best")["step"] == best < 200
    assert f"at step {best}." in message and str(tmp_path / "run/checkpoints/best") in message


@pytest.mark.parametrize("kind", ["latents", "conditions", "lora", "tae"])
def test_a_small_set_validates_and_resumes_exactly(kind, teacher, captioned, tmp_path):
    images = pictures(104)[0]
    data = write_folder(tmp_path / "data", images)
    for index in range(104):
        put(data / f"{index:04d}.txt", b"a square")
    write_vae(tmp_path / "vae")
    dit = (*NANO, "--augment", 0.5, "--dropout", 0.1)
    command = {
        "latents": (*dit, "--vae", tmp_path / "vae"),
        "conditions": (
            *dit,
            "--text_encoder",
            captioned / "encoder",
            "--condition_data",
            write_folder(tmp_path / "c", images),
        ),
        "lora": (*dit, "--init_from", teacher, "--lora", 2),
        "tae": ("train_tae.py", "--model", "tae_nano", *QUIET),
    }[kind] + ("--data", data, "--max_steps", 4, "--num_workers", 1, "--output_dir")
    assert "8 of the 104 images are held out" in run(*command, tmp_path / "a").err
    run(*command, tmp_path / "b", "--stop_at", 2)
    run(*command, tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert config(last(tmp_path / "a"))["data"]["size"] == 96
    assert len(log(tmp_path / "a", "val_mse" if kind == "tae" else "val_loss")) == 1


def test_each_move_is_what_its_name_says():
    images = F.interpolate(torch.rand(1, 2, 3, 4, generator=torch.Generator().manual_seed(0)), (40, 60), mode="bicubic")

    def moved(*sizes, mirrored=0.0):
        return warp(images, torch.tensor([sizes]), torch.tensor([mirrored]))

    torch.testing.assert_close(moved(0.0, 0, 0, 0, 0), images, atol=1e-4, rtol=0)
    torch.testing.assert_close(moved(0.0, 0, 0, 0, 0, mirrored=1.0), images.flip(-1), atol=1e-4, rtol=0)
    torch.testing.assert_close(moved(0.0, 0, 0, 1, 1)[..., :-4, :-6], images[..., 4:, 6:], atol=1e-4, rtol=0)
    turned = transforms.rotate(images, np.degrees(0.25), transforms.InterpolationMode.BILINEAR)
    torch.testing.assert_close(
        moved(0.0, 1, 0, 0, 0)[..., 10:-10, 10:-10], turned[..., 10:-10, 10:-10], atol=0.01, rtol=0
    )


def test_the_network_is_told_of_every_move_and_a_conditioning_image_follows_its_picture():
    rng, augmentation = Rng(0, positions=range(200)), Augmentation(7, 0.25)
    augmentation.embedding.weight.data = torch.eye(7)
    x = rng.at("x").normal(1, 8, 8)
    moved, told = augmentation(Batch(x, torch.zeros(200), Condition(x[:, 0], x.clone(), x.new_zeros(200, 0))), rng)
    assert torch.equal(moved.x, moved.condition.partner) and torch.equal(moved.condition.text, x[:, 0])
    unmoved = (moved.x - x).abs().amax(dim=(1, 2, 3)) < 1e-4
    assert torch.equal(unmoved, ~told.any(dim=1)) and unmoved.float().mean() == pytest.approx(0.75**5 / 2, abs=0.06)


@pytest.mark.parametrize("passes, chosen", [(80, (0, 0)), (180, (0.11, 0)), (300, (0.18, 0)), (5000, (0.25, 0.1))])
@pytest.mark.parametrize("kind", ["pictures", "arrays"])
def test_unset_both_follow_the_passes(passes, chosen, kind, tmp_path):
    np.save(tmp_path / "x.npy", pictures(10)[0] if kind == "pictures" else np.ones((10, 2, 8, 8)))
    cfg = Config(model="DiT-Nano", data=str(tmp_path / "x.npy"), max_steps=round(10 * passes), batch_size=1)
    resolve_settings(cfg, (data := open_data(cfg)).space)
    resolve_regularization(cfg, data, make_network(cfg, data.space))
    assert (cfg.augment, cfg.dropout) == (chosen if kind == "pictures" else (0, 0))


def test_moves_are_refused_for_what_is_no_picture(maps, tmp_path):
    assert "moves pictures" in refused(*NANO, "--data", maps, "--augment", 0.1, "--output_dir", tmp_path)


def test_out_of_memory_names_an_accumulation_that_divides_the_batch(images, tmp_path):
    full = "import torch, common.run; common.run.Run.update = lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)"
    result = Process(*NANO, "--data", images, "--batch_size", 9, "--output_dir", tmp_path, before=full).wait()
    assert result.code == 1 and "--gradient_accumulation_steps 3," in result.err


def recompressed(images, quality):
    again = (Image.open(io.BytesIO(encoded(each[0].numpy(), "JPEG", quality=quality))) for each in images)
    return torch.from_numpy(np.stack(list(again)))[:, None]


@pytest.mark.parametrize("duplicates", [False, True])
def test_copies_are_told_from_new_pictures(duplicates, monkeypatch):
    monkeypatch.chdir(ROOT)
    every = torch.from_numpy(contents(open_data(Config()))[0][:1000]).permute(0, 3, 1, 2)
    real, new = every[:400], every[400:]
    noisy = (real + 6 * Rng(0, positions=range(400)).normal(1, 28, 28)).clamp(0, 255).byte()
    searched = thumbnails(torch.cat([real, real, recompressed(real[:200], 90)]) if duplicates else real)
    for copies in (real.flip(-1), recompressed(real, 70), noisy):
        assert copy_rate(thumbnails(copies), searched) > 0.9
    assert copy_rate(thumbnails(new), searched) < 0.05
