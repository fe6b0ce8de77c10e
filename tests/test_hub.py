"""Real models from the Hugging Face Hub. These skip without it, except in CI."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import train_get
from common.codecs import Pixels
from common.evaluation.protocols import load_network
from common.interfaces import Space
from common.pretrained import locate

from helpers import NANO, ROOT, edm2_features, log, pictures, pipeline_pictures, run, sample, steps_saved

FETCH = "import sys; from common.pretrained import locate; print(locate(sys.argv[1], 'test'))"


def fetch(name):
    """Downloads through the product, and gives the commands an environment in which the id then resolves."""
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-c", FETCH, name]
    for _ in range(3):  # a request can fail once
        result = subprocess.run(command, cwd=ROOT, env=online, capture_output=True, text=True)
        if not result.returncode:
            break
    if result.returncode and not os.environ.get("CI"):
        pytest.skip(f"{name} could not be fetched")
    assert result.returncode == 0, result.stderr
    return name


@pytest.mark.parametrize("name, classifies", [("facebook/dinov2-small", False), ("microsoft/resnet-50", True)])
def test_a_hub_vision_model_scores_as_its_own_pooled_features_do(name, classifies, tmp_path):
    import transformers

    sets = [pictures(4, size=224, channels=3, seed=seed)[0] // (1 + seed) for seed in (0, 1)]
    for index, images in enumerate(sets):
        np.savez(tmp_path / f"{index}.npz", images)
    flags = (tmp_path / "0.npz", "--ref", tmp_path / "1.npz", "--features", fetch(name), "--json")
    result = run("common.eval_fid", *flags).json
    assert (result["inception_score"] is not None) == classifies

    network, mean, std = transformers.AutoModel.from_pretrained(name), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    inputs = (torch.tensor((images / 255 - mean) / std).float().permute(0, 3, 1, 2) for images in sets)
    x, y = (network(each).pooler_output.detach().flatten(1).double() for each in inputs)
    a, b = ((each - each.mean(0)) / 3**0.5 for each in (x, y))  # the roots of the two covariances
    spreads = a.square().sum() + b.square().sum() - 2 * torch.linalg.matrix_norm(a @ b.T, "nuc")
    assert result["fid"] == pytest.approx(float((x.mean(0) - y.mean(0)).square().sum() + spreads), rel=1e-3)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_a_dit_aligns_to_a_hub_vision_model(images, tmp_path, name):
    flags = ("--data", images, "--batch_size", 2, "--max_steps", 4, "--log_every", 1, "--output_dir", tmp_path)
    run(*NANO, *flags, "--align", fetch(name))
    first, *_, last = log(tmp_path, "align_loss")
    assert last < first - 0.05


def test_a_hub_unet_teaches_a_sampler_that_samples(tmp_path):
    flags = ("train_speedup.py", "--teacher", fetch("google/ddpm-cifar10-32"), "--output_dir", tmp_path, "--nfe", 1)
    run(*flags, "--batch_size", 1, "--max_steps", 1, "--sample_every", 0)  # test_speedup.py resumes a small UNet
    assert steps_saved(tmp_path) == [1] and len(log(tmp_path, "sampler_loss")) == 1
    assert sample(tmp_path, tmp_path, "--num", 2).shape == (2, 32, 32, 3)


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
def test_a_hub_unet_gives_its_own_pipeline_s_pictures(sampler, tmp_path):
    import diffusers

    pipeline = diffusers.DDIMPipeline if sampler == "ddim" else diffusers.DDPMPipeline
    theirs = pipeline.from_pretrained(locate(name := fetch("google/ddpm-cifar10-32"), "test"))
    ours = sample(name, tmp_path, "--num", 2, "--steps", 7, "--sampler", sampler)
    assert np.abs(ours - pipeline_pictures(theirs.unet, theirs.scheduler, 7)).max() <= 1 < ours.std()


@pytest.mark.parametrize("name, heads", [("facebook/dinov2-small", 6), ("facebook/dinov2-large", 16)])
def test_fd_dinov2_s_features_are_edm2_s(name, heads):
    photographs = sorted((ROOT.parent / "shared/imagenet256").rglob("*.[jJ]*[gG]"))[::7][:16]
    if "large" in name and (os.environ.get("CI") or not photographs):
        pytest.skip("needs photographs, and a download of 1.2 GB")
    images = [Image.open(path).convert("RGB").resize((64, 64)) for path in photographs] or pictures(16, 32, 3)[0]
    images, network = np.stack(images), load_network(fetch(name), "", "edm")
    with torch.no_grad():
        ours = network.measure(torch.from_numpy(images).permute(0, 3, 1, 2))[0]
    theirs = edm2_features(load_file(locate(name, "test") / "model.safetensors"), images, heads)
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 1e-3


def test_get_s_lpips_and_its_gradient_are_the_authors_with_their_weights(monkeypatch):
    """piq fetches both sets of weights from other hosts, so it is handed the Hub's VGG-16 and the authors' heads."""
    import lpips
    from torchvision.models import vgg

    backbone = SimpleNamespace(features=vgg.make_layers(vgg.cfgs["D"]))
    with safe_open(locate(fetch("timm/vgg16.tv_in1k"), "test") / "model.safetensors", "pt") as file:
        weights = {name: file.get_tensor(f"features.{name}") for name in backbone.features.state_dict()}
    backbone.features.load_state_dict(weights)
    monkeypatch.setattr("torchvision.models.vgg16", lambda **_: backbone)
    monkeypatch.setattr("piq.perceptual.vgg16", lambda **_: backbone)
    theirs = lpips.LPIPS(net="vgg", verbose=False)
    heads = [head.model[-1].weight.detach() for head in theirs.lins]
    monkeypatch.setattr("torch.hub.load_state_dict_from_url", lambda *_, **__: heads)
    ours = train_get.Perceptual(train_get.Config(loss="lpips"), Space(Pixels((3, 32, 32))), torch.device("cpu"))

    sample, target = (torch.from_numpy(pictures(2, 32, 3)[0]).permute(0, 3, 1, 2) / 127.5 - 1).split(1)
    loss = ours(sample.requires_grad_(), target)
    expected = theirs(*(F.interpolate(image, 224, mode="bilinear") for image in (sample, target)))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradient, expected_gradient = (torch.autograd.grad(each, sample)[0] for each in (loss, expected))
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_a_real_inception_v3_gives_torch_fidelity_s_figures(tmp_path):
    import timm
    from torch_fidelity import metric_fid, metric_kid, metric_prc

    name = fetch("timm/inception_v3.tv_in1k")
    sets = [pictures(6, size=32, channels=3, seed=seed)[0] // (1 + seed) for seed in (0, 1)]
    for index, images in enumerate(sets):
        np.savez(tmp_path / f"{index}.npz", images)
    ours = run("common.eval_fid", tmp_path / "0.npz", "--ref", tmp_path / "1.npz", "--features", name, "--json").json

    network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval().requires_grad_(False)
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    pixels = torch.from_numpy(np.concatenate(sets)).permute(0, 3, 1, 2) / 255
    pixels = F.interpolate(pixels, 299, mode="bicubic", antialias=True).clamp(0, 1)
    features = network.forward_head(network.forward_features((pixels - mean) / std), pre_logits=True)
    x, y = features.split(6)
    span = torch.linalg.svd(features.double(), full_matrices=False).Vh.T  # the same FID, without 2,048 x 2,048 roots
    statistics = (metric_fid.fid_features_to_statistics(each.double() @ span) for each in (x, y))
    theirs = metric_fid.fid_statistics_to_metric(*statistics, verbose=False)
    theirs |= metric_kid.kid_features_to_metric(x, y, kid_subsets=1, kid_subset_size=6, verbose=False)
    theirs |= metric_prc.prc_features_to_metric(x, y, verbose=False)
    assert ours["fid"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-4)
    assert ours["kid"] == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-4)
    assert (ours["precision"], ours["recall"]) == pytest.approx((theirs["precision"], theirs["recall"]))
    assert 0 < ours["precision"] + ours["recall"] < 2
