"""Real models from the Hugging Face Hub. These skip without it, except in CI."""

import os
import subprocess
import sys

import pytest

from helpers import NANO, ROOT, log, run, sample, steps_saved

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
def test_a_hub_vision_model_scores_a_run(teacher, name, classifies):
    result = run("common.eval_fid", teacher, "--features", fetch(name), "--num", 7, "--split", "val", "--json").json
    assert result["features"] == name and result["fid"] > 0 and result["num_reference"] == 7
    assert (result["inception_score"] is not None) == classifies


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
