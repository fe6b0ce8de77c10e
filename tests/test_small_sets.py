"""Augmentation, and telling copies from new images."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms import functional as transforms

from common import open_data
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
    tensors,
    write_folder,
    write_vae,
)  # fmt: skip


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


def test_augmentation_that_is_turned_on_late_is_learned_at_once(images, tmp_path):
    """Or samples would show it. Adam's first step changes each value by the learning rate."""
    flags = (*NANO, "--data", images, "--lr", 1e-4, "--adamw_factor", 1, "--lr_schedule", "constant", "--max_steps", 30)
    run(*flags, "--augment", 0, "--stop_at", 29, "--output_dir", tmp_path)
    run(*flags, "--augment", 0.9, "--output_dir", tmp_path)
    assert tensors(tmp_path)["augmentation/embedding.weight"].abs().max() == pytest.approx(200 * 1e-4, rel=0.02)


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
    rng, augmentation = Rng(0, positions=range(200)), Augmentation(7, 0.25, blend_conditions=True)
    augmentation.embedding.weight.data = torch.eye(7)
    x = rng.at("x").normal(1, 8, 8)
    moved, told = augmentation(Batch(x, torch.zeros(200), Condition(x[:, 0], x.clone(), x.new_zeros(200, 0))), rng)
    assert torch.equal(moved.x, moved.condition.partner) and torch.equal(moved.condition.text, x[:, 0])
    unmoved = (moved.x - x).abs().amax(dim=(1, 2, 3)) < 1e-4
    assert torch.equal(unmoved, ~told.any(dim=1)) and unmoved.float().mean() == pytest.approx(0.75**5 / 2, abs=0.06)


@pytest.mark.parametrize("passes, chosen", [(80, (0, 0)), (180, (0.11, 0)), (300, (0.18, 0)), (5000, (0.25, 0.1))])
@pytest.mark.parametrize("kind", ["pictures", "arrays"])
def test_unset_both_follow_the_epochs(passes, chosen, kind, tmp_path):
    np.save(tmp_path / "x.npy", pictures(10)[0] if kind == "pictures" else np.ones((10, 2, 8, 8)))
    cfg = Config(model="DiT-Nano", data=str(tmp_path / "x.npy"), max_steps=round(10 * passes), batch_size=1)
    resolve_settings(cfg, (data := open_data(cfg)).space)
    resolve_regularization(cfg, data, make_network(cfg, data.space))
    assert (cfg.augment, cfg.dropout) == (chosen if kind == "pictures" else (0, 0))


def test_a_map_of_labels_is_moved_with_its_image_and_keeps_its_values():
    rng = Rng(0, positions=range(50))
    labels = F.interpolate(rng.at("labels").integers(5, 1, 4, 4).float(), (24, 24))
    batch = Batch(labels, torch.zeros(50), Condition(labels[:, 0], labels.clone(), labels.new_zeros(50, 0)))
    moved, _ = Augmentation(8, 0.9)(batch, rng)
    assert moved.condition.partner.unique().tolist() == [0, 1, 2, 3, 4] and len(moved.x.unique()) > 100
    assert (moved.condition.partner - moved.x).abs().mean() < 0.2 < (moved.condition.partner - labels).abs().mean()


def test_only_images_are_augmented(maps, tmp_path):
    flags = ("--data", maps, "--seq_len", 16, "--augment", 0.1, "--max_steps", 1, "--output_dir", tmp_path)
    assert "--augment is ignored" in run(*NANO, *flags).err and config(tmp_path)["augment"] == 0


def test_an_automatic_value_follows_the_run_s_length_and_data_and_a_typed_one_stays(images, teacher, tmp_path):
    """The set has 20 images, so 1,000 steps of 4 are 200 epochs."""

    def chosen(folder, *flags):
        run("train_dit.py", *flags, "--output_dir", tmp_path / folder)
        return config(tmp_path / folder)["augment"]

    new = (*NANO[1:], "--data", images, "--max_steps", 10, "--stop_at", 1)
    assert chosen("a", *new) == 0
    assert chosen("a", "--max_steps", 1000, "--stop_at", 2) == 0.12
    assert (last(tmp_path / "a") / "augmentation.safetensors").exists()
    assert chosen("a", "--stop_at", 3) == 0.12
    larger = write_folder(tmp_path / "larger", pictures(60)[0])
    assert chosen("repeat", "--config", tmp_path / "a", "--data", larger, "--stop_at", 1) == 0
    assert chosen("branch", "--branch_from", tmp_path / "repeat", "--augment", 0.05, "--stop_at", 2) == 0.05
    assert chosen("branch", "--max_steps", 9000, "--stop_at", 3) == 0.05
    assert chosen("lora", *new, "--max_steps", 1000, "--init_from", teacher, "--lora", 2) == 0


def test_a_patch_too_large_for_the_gaussian_is_refused_before_any_work(tmp_path):
    data = write_folder(tmp_path / "data", pictures(2, channels=3)[0])
    message = refused(*NANO, "--data", data, "--resolution", 1024, "--output_dir", tmp_path / "run")
    assert "49,152 values" in message and "--vae" in message and not (tmp_path / "run").exists()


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
