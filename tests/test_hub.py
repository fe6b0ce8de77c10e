"""Real models from the Hugging Face Hub. These skip without it, except in CI."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from common.evaluation.published import load_network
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
