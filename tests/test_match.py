"""--match: moments against closed forms, and the command on each kind of teacher."""

import numpy as np
import pytest
import torch
from torch import nn

from common import load_features, real_pictures
from common.codecs import Pixels
from common.evaluation.features import Features
from common.interfaces import Batch, Space
from common.rng import Rng
from train_speedup import FeatureMaps, Moments

from helpers import (
    NANO,
    QUIET,
    assert_identical,
    opened,
    pictures,
    refused,
    run,
    sample,
    tensors,
    untouched,
    write_folder,
)

CPU = torch.device("cpu")
MATCH = ("train_speedup.py", *QUIET, "--nfe", 1, "--max_steps", 3)
MEANS, ROOT = torch.tensor([[0.0, 3], [2, -1], [5, 5]]), torch.tensor([[1.0, 0.8], [0, 0.5]])


def itself(images, rng):
    """A sample of two numbers is its own features."""
    return [images.flatten(1)[:, None]]


def fitted(classes=3, count=30_000):
    rng, match = Rng(0, positions=range(count)), Moments(itself, classes, Space(Pixels((2, 1, 1))), CPU)
    labels = rng.integers(3)
    x = MEANS[labels] + rng.normal(2) @ ROOT
    match.fit(zip(x.split(7000), (Batch(x, part, None) for part in labels.split(7000)), [rng] * 5, strict=False))
    return match, x, labels


def test_the_fit_is_each_class_s_mean_and_the_covariance_within_classes():
    match, x, labels = fitted()
    moments, back = match.moments[0], match.moments[0].axes.inverse()
    means = moments.mean + (torch.eye(3) - match.centre) @ match.axes @ moments.slope
    assert torch.allclose(means, torch.stack([x[labels == label].mean(dim=0) for label in range(3)]), atol=0.01)
    assert torch.allclose(back.T @ moments.covariance @ back, ROOT.T @ ROOT, atol=0.03)


@pytest.mark.parametrize("classes", [3, 1])
def test_a_linear_sampler_learns_the_known_gaussians_from_small_batches(classes):
    match, x, labels = fitted(classes)
    means, root = nn.Parameter(torch.zeros(3, 2)), nn.Parameter(0.1 * torch.eye(2))
    optimizer = torch.optim.Adam([means, root], betas=(0.5, 0.99))
    for step in range(1000):
        rng, optimizer.param_groups[0]["lr"] = Rng(1, step, positions=range(32)), 0.05 * (1 - step / 1000) ** 2
        asked = rng.integers(3)
        optimizer.zero_grad()
        match(means[asked] + rng.normal(2) @ root, Batch(x, asked, None), rng).backward()
        optimizer.step()
        match.update(32)
    if classes == 3:
        assert torch.allclose(means, MEANS, atol=0.1) and torch.allclose(root.T @ root, ROOT.T @ ROOT, atol=0.1)
    else:  # without labels, only the whole is matched
        assert torch.allclose(means.mean(dim=0), x.mean(dim=0), atol=0.2)
        assert torch.allclose(means.T.cov(correction=0) + root.T @ root, x.T.cov(), atol=0.6)


def test_a_batch_that_is_not_finite_leaves_the_running_errors_as_they_were():
    match, x, labels = fitted()
    for samples in (x[:8] + 1, x[:8] * torch.nan):
        before = {name: value.clone() for name, value in match.moments[0].state_dict().items()}
        match(samples, Batch(x, labels[:8], None), None)
        match.update(8)
    assert before["mean_error"].any()
    torch.testing.assert_close(match.moments[0].state_dict(), before, rtol=0, atol=0)


def test_real_pictures_take_the_model_s_numbers_for_classes_of_the_same_names(tmp_path):
    data = opened(write_folder(tmp_path, *pictures(9)))
    ((images, batch, _),) = real_pictures(data, Space(data.space.codec, ["2", "0", "1"]), 256, 0)
    assert batch.labels.tolist() == [1] * 3 + [2] * 3 + [0] * 3
    assert np.allclose(images[:, 0], pictures(9)[0][..., 0] / 127.5 - 1, atol=1e-6)


def test_a_timm_model_gives_timm_s_own_features_and_stages(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    network, settings = load_features(str(tmp_path)), model.pretrained_cfg
    images = torch.rand(2, *settings["input_size"])
    pixels = (images - torch.tensor(settings["mean"])[:, None, None]) / torch.tensor(settings["std"])[:, None, None]
    assert torch.allclose(
        network(2 * images - 1)[0], model.forward_head(model.forward_features(pixels), True), atol=1e-4
    )

    gray = torch.zeros(2, 1, *network.stage_size((32, 32)))
    pixels = (0.5 - torch.tensor(settings["mean"])) / torch.tensor(settings["std"])
    theirs = model.forward_intermediates(pixels[:, None, None].expand(2, 3, 64, 64), intermediates_only=True)
    for ours, expected in zip(network.stages(gray), theirs[:0:-1], strict=True):
        assert torch.allclose(ours, expected, atol=1e-4)


def test_the_views_reach_every_pixel_and_a_picture_s_do_not_depend_on_its_batch(classifier):
    see, images = FeatureMaps(load_features(str(classifier)), 1, CPU), torch.rand(3, 1, 8, 8, requires_grad=True)
    views = see(images, Rng(0, positions=range(3)))
    for together, alone in zip(views, see(images[2:], Rng(0, positions=range(2, 3))), strict=True):
        assert torch.allclose(together[2:], alone, atol=1e-4)
    assert torch.autograd.grad(views[1].square().sum(), images)[0].all()


def test_the_views_see_brightness_and_grain_to_which_a_network_is_blind():
    class Blind(Features):
        def patches(self, images):
            return torch.zeros(len(images), 4, 2, 2)

    flat, signs = torch.zeros(16, 16), (-1) ** torch.arange(16)
    images = torch.stack([flat, flat + 0.2, 0.05 * signs.outer(signs)])[:, None].requires_grad_()
    thumbnail, *others = FeatureMaps(Blind(), 1, CPU)(images, Rng(0, positions=range(3)))
    assert torch.allclose(thumbnail, torch.tensor([0, 0.2, 0])[:, None, None].expand(3, 1, 64))
    assert torch.allclose(torch.autograd.grad(thumbnail.sum(), images)[0], torch.tensor(20 / 4))
    assert max((view[2] - view[0]).abs().mean() for view in others) > 0.02  # the grain is 0.05


@pytest.mark.parametrize("kind", ["latents", "conditions", "unlabelled", "get", "k-space"])
def test_each_kind_of_student_learns_resumes_and_samples(kind, request, images, teacher, classifier, tmp_path):
    flags, data = (*MATCH, "--match", classifier, "--sample_every", 3), ("--data", images)
    if kind == "get":
        get = ("train_get.py", "--model", "GET-Nano", *QUIET, "--num_pairs", 20, "--teacher_steps", 1)
        run(*get, "--teacher", teacher, "--max_steps", 3, "--output_dir", tmp_path / "get")
        flags += ("--student", tmp_path / "get")
    else:
        if kind == "conditions":
            folder = request.getfixturevalue("captioned")
            data = ("--data", folder / "images", "--text_encoder", folder / "encoder")
            data += ("--condition_data", folder / "partners")
        elif kind == "unlabelled":
            data = ("--data", write_folder(tmp_path / "plain", pictures(9)[0]))
        elif kind == "latents":
            data += ("--vae", request.getfixturevalue("autoencoder"))
        else:
            data = ("--data", request.getfixturevalue("scans"))
        run(*NANO, *data, "--max_steps", 3, "--output_dir", teacher := tmp_path / "teacher")
    flags += ("--teacher", teacher)
    run(*flags, "--output_dir", tmp_path / "a")
    run(*flags, "--output_dir", tmp_path / "b", "--stop_at", 1)
    first = tensors(tmp_path / "b")
    run(*flags, "--output_dir", tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert any(not torch.equal(first[key], value) for key, value in tensors(tmp_path / "b").items() if "model/" in key)
    assert len(sample(tmp_path / "a", tmp_path, "--num", 2)) == 2


def test_what_does_not_combine_is_refused_and_so_is_a_score_by_the_matched_network(teacher, classifier, tmp_path):
    flags = (*MATCH, "--teacher", teacher, "--match", classifier)
    assert "two methods" in refused(*flags, "--method", "hsivi", "--output_dir", tmp_path / "x")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(8, 2, 8, 8)))
    run(*NANO, "--data", tmp_path / "x.npy", "--max_steps", 1, "--output_dir", tmp_path / "arrays")
    assert "of arrays" in refused(*flags, "--teacher", tmp_path / "arrays", "--output_dir", tmp_path / "x")

    run(*flags, "--output_dir", tmp_path / "run", "--stop_at", 1)
    idle = ("--guidance", 2, "--sampler_lr", 1e-3, "--critic_steps", 2)
    assert run(*flags, *idle, "--output_dir", tmp_path / "same", "--stop_at", 1).err.count("is ignored") == 3
    assert_identical(tmp_path / "same", tmp_path / "run")
    assert "flatter" in refused("common.eval_fid", tmp_path / "run", "--features", classifier, "--num", 4)
    assert "--match" in untouched(tmp_path / "run", *flags, "--match", "")
    other = write_folder(tmp_path / "other", *pictures(20, seed=5))
    assert "what --data holds" in untouched(tmp_path / "run", *flags, "--data", other)
