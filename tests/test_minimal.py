"""examples/train_minimal.py: its equations, and all that it gets from common/ with no further code."""

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from common import open_pairs
from common.interfaces import Batch, Sampling
from common.layers import per_sample
from common.pretrained import load
from common.rng import Rng
from examples.train_minimal import flow_loss

from helpers import QUIET, ROOT, assert_identical, last, log, pictures, put, refused, run, sample

SCRIPT = "examples/train_minimal.py"
TINY = (*QUIET, "--depth", 1, "--heads", 1, "--patch_size", 4)
BRIGHTNESS = pictures(300)[0].reshape(3, -1).mean(axis=1)  # of each class of the `images` fixture


def brightness(samples):
    """Of each class, in samples that cycle through the three."""
    return [samples[label::3].mean() for label in range(3)]


def gap(ours, theirs):
    assert np.std(ours) > 5
    return np.abs(np.stack(ours).astype(int).squeeze() - np.stack(theirs).squeeze()).max()


@pytest.fixture(scope="module")
def trained(images, classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("minimal")
    scoring = ("--fid_every", 100, "--fid_num", 12, "--features", classifier)
    run(SCRIPT, *TINY, "--data", images, "--max_steps", 200, "--batch_size", 16, *scoring, "--output_dir", folder)
    return folder


@pytest.fixture
def ideal(trained):
    """Its network is E[x | z] for pixels from N(label, 1/4). The null label is 3."""

    def posterior_mean(z, t, labels):
        t, mean = per_sample(t, z), per_sample(labels, z)
        return mean + (1 - t) / 4 / ((1 - t) ** 2 / 4 + t**2) * (z - (1 - t) * mean)

    model = load(trained).model
    model.forward = posterior_mean
    return model


@pytest.mark.parametrize("guidance", [0.0, 1.0, 2.5])
def test_the_sampler_takes_noise_to_the_guided_gaussian(ideal, guidance):
    rng, labels = Rng(0, positions=range(3)), torch.arange(3)
    noise = rng.normal(1, 8, 8)
    made = ideal.generate(noise, Batch(noise, labels, None), rng, Sampling(steps=500, guidance=guidance))
    torch.testing.assert_close(made, per_sample(3 + guidance * (labels - 3), noise) + noise / 2, atol=0.02, rtol=0)


def test_denoise_is_the_posterior_mean_in_ddpm_s_terms(ideal):
    x, labels = Rng(0, positions=range(3)).normal(1, 8, 8), torch.arange(3)
    alpha = torch.tensor([0.1, 0.6, 0.99])
    sigma = (1 - alpha**2).sqrt()
    a, s, mean = (per_sample(each, x) for each in (alpha, sigma, labels))
    expected = (4 * mean + a * x / s**2) / (4 + a**2 / s**2)  # the prior and the observation, by their precisions
    torch.testing.assert_close(ideal.denoise(x, alpha, sigma, labels), expected)


def test_the_loss_is_the_velocity_s_error_at_logit_normal_times_with_a_tenth_of_the_labels_dropped():
    x, seen = torch.full((4000, 1, 2, 2), 0.5), []

    def model(z, t, labels):
        seen.extend([z, per_sample(t, z), labels])
        return z.tanh()

    loss = flow_loss(model, Batch(x, torch.ones(4000).long(), None), Rng(0, positions=range(4000)), null_label=3)
    z, t, labels = seen
    noise, velocity = (z - (1 - t) * x) / t, (z - z.tanh()) / t
    assert loss.item() == pytest.approx((velocity - (noise - x)).square().mean().item(), rel=0.01)
    moments = [moment.item() for each in (noise, t.logit()) for moment in (each.mean(), each.std())]
    assert moments == pytest.approx([0, 1, 0.6, 1], abs=0.05)
    assert labels.bincount().tolist() == pytest.approx([0, 3600, 0, 400], abs=60)


def test_samples_have_their_class_s_brightness_and_at_guidance_0_no_class(trained, tmp_path):
    assert brightness(sample(trained, tmp_path, "--labels", 2, 1, 0)) == pytest.approx(BRIGHTNESS[::-1], abs=15)
    assert gap(*(sample(trained, tmp_path, "--labels", label, "--guidance", 0) for label in (0, 2))) == 0


def test_the_preview_begins_with_the_first_samples(trained, tmp_path):
    grid = np.asarray(Image.open(trained / "samples/step_0000200.png").convert("L"))
    assert gap(sample(trained, tmp_path, "--num", 3), [grid[2:10, left : left + 8] for left in (2, 12, 22)]) <= 1


def test_the_score_in_training_is_eval_fid_s(trained, images, classifier, tmp_path):
    scoring = ("--features", classifier, "--ref", images, "--num", 12, "--mixed_precision", "no", "--json")
    _, final = log(trained, "fid")
    assert run("common.eval_fid", last(trained), *scoring).json["fid"] == pytest.approx(final, rel=1e-3)


def test_the_exported_denoiser_is_the_model_s(trained, tmp_path):
    run("common.export", trained, "--out", tmp_path / "x.pt2")
    alpha = torch.tensor([0.1, 0.6, 0.99])
    inputs = Rng(0, positions=range(3)).normal(1, 8, 8), alpha, (1 - alpha**2).sqrt(), torch.arange(3)
    exported = torch.export.load(tmp_path / "x.pt2").module()
    torch.testing.assert_close(exported(*inputs), load(trained).model.denoise(*inputs))
    assert (tmp_path / "x.step.pt2").exists()


def test_its_diffusers_pipeline_takes_any_steps_and_guidance(trained, tmp_path):
    run("common.convert", trained, tmp_path / "pipeline")
    pipeline = DiffusionPipeline.from_pretrained(tmp_path / "pipeline", trust_remote_code=True)
    noise = Rng(0, "sample", positions=range(3)).normal(1, 8, 8)
    theirs = pipeline(class_labels=[0, 1, 2], latents=noise, num_inference_steps=5, guidance_scale=2).images
    assert gap(sample(trained, tmp_path, "--num", 3, "--steps", 5, "--guidance", 2), theirs) <= 1


def test_a_one_step_student_keeps_the_classes(trained, tmp_path):
    run("train_speedup.py", *QUIET, "--teacher", trained, "--nfe", 1, "--max_steps", 6, "--output_dir", tmp_path / "s")
    assert brightness(sample(tmp_path / "s", tmp_path)) == pytest.approx(BRIGHTNESS, abs=25)


def test_a_get_learns_from_its_samples(trained, tmp_path):
    flags = ("--model", "GET-Nano", "--teacher_steps", 3, "--num_pairs", 22, "--max_steps", 2)
    run("train_get.py", *QUIET, "--teacher", trained, *flags, "--output_dir", tmp_path)
    pairs = open_pairs(tmp_path / "pairs", None)[0].head(4)
    ours = load(trained).images(noise=pairs.noise, labels=pairs.labels.tolist(), steps=3)
    assert gap(ours, (pairs.x.clamp(-1, 1) * 127.5 + 127.5).round().numpy()) <= 1


def test_a_copy_resumes_exactly_on_colour_images_without_classes_that_the_patches_do_not_divide(tmp_path):
    put(tmp_path / "my_idea.py", (ROOT / SCRIPT).read_bytes())
    colour = np.array([200, 120, 40])
    np.savez(tmp_path / "orange.npz", np.uint8(colour + np.random.default_rng(0).integers(-9, 10, (20, 6, 10, 3))))
    command = ("my_idea.py", *TINY, "--data", "orange.npz", "--max_steps", 80, "--lr", 0.03)
    run(*command, "--stop_at", 30, cwd=tmp_path)
    assert "--heads" in refused(*command, "--heads", 2, cwd=tmp_path)
    assert "Resuming" in run(*command, cwd=tmp_path).err
    run(*command, "--output_dir", "unbroken", cwd=tmp_path)
    assert_identical(tmp_path / "runs/my_idea", tmp_path / "unbroken")
    made = sample("runs/my_idea", tmp_path, "--num", 4, cwd=tmp_path)
    assert made.shape == (4, 6, 10, 3) and np.abs(made - colour).mean() < 15


def test_compile_reaches_the_blocks_and_a_recipe_is_not_ignored_in_silence(images, tmp_path):
    before = """
import sys, torch, common.backend.launch
torch.compile = lambda function, **_: print("compiled", function.__qualname__, file=sys.stderr) or function
common.backend.launch._lacking_to_compile = lambda device: ""
"""
    flags = ("--data", images, "--max_steps", 1, "--compile", "--recipe", "paper", "--output_dir", tmp_path)
    message = run(SCRIPT, *TINY, *flags, before=before).err
    assert "compiled Block.forward" in message and "--recipe is ignored" in message
