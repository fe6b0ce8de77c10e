"""--init_image, --strength and --mask, with any diffusion checkpoint."""

import numpy as np
import pytest
import torch
from torch import nn

from common import generate, pretrained
from common.codecs import Pixels
from common.errors import UserError
from common.generate.editing import edit
from common.interfaces import Denoiser, Generator, Request, Sampling, Space

from helpers import ROOT, encoded, pictures, put, refused, sample, write_unet


@pytest.fixture
def inputs(tmp_path):
    """A light image, and a mask whose right half is white."""
    image, mask = pictures(3)[0][2], np.repeat([[0] * 16 + [255] * 16], 32, axis=0).astype(np.uint8)
    return image[..., 0], str(put(tmp_path / "in.png", encoded(image))), str(put(tmp_path / "mask.png", encoded(mask)))


def test_strength_runs_from_the_picture_to_a_plain_sample(teacher, inputs):
    original, path, _ = inputs
    model = pretrained.load(teacher)
    edited = {s: np.array(model.images(8, labels=[2], init_image=path, strength=s), int) for s in (0, 0.1, 0.3, 0.8, 1)}
    distances = [np.abs(images - original).mean() for images in edited.values()]
    assert distances[0] == 0 < distances[1] < distances[2] < distances[3]
    assert np.array_equal(edited[1], np.array(model.images(8, labels=[2])))


@pytest.mark.parametrize("name", ["dit", "paper", "latent", "kspace", "unet"])
def test_outside_the_mask_every_pixel_comes_back_unchanged(name, inputs, tmp_path):
    original, path, mask = inputs
    source = tmp_path / "unet" if name == "unet" else ROOT / "tests/fixtures/format_1" / name
    if name == "unet":
        write_unet(source)
    images = sample(source, tmp_path, "--init_image", path, "--mask", mask, "--num", 3, "--steps", 4)
    assert (images[:, :, :4] == original[:, :4, None]).all() and len(np.unique(images, axis=0)) == 3
    assert (images[:, :, 4:] != original[:, 4:, None]).mean() > 0.9


class Flat(nn.Module, Generator, Denoiser):
    """The exact denoiser of images that are one gray level, drawn from N(0, 0.5^2), plus a little noise."""

    defaults = Sampling(steps=30)

    def __init__(self):
        super().__init__()
        self.signal = nn.Parameter((1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0), requires_grad=False)

    def denoise(self, x, alpha, sigma, labels, guidance=1.0):
        covariance = 0.25 + 0.03**2 * torch.eye(64)
        gain = alpha[0] * covariance @ torch.linalg.inv(alpha[0] ** 2 * covariance + sigma[0] ** 2 * torch.eye(64))
        return (x.flatten(1) @ gain).view_as(x)


def test_the_repainted_part_follows_the_known_one_as_the_true_conditional_does(inputs, tmp_path):
    path = str(put(tmp_path / "flat.png", encoded(np.full((8, 8), 200, np.uint8))))
    request = edit(Request(Flat(), Space(Pixels((1, 8, 8))), Flat.defaults, 32), path, None, inputs[2])
    made = torch.cat([images for images, _ in generate.image_batches(request)])[..., 4:].float()
    assert (made.mean(dim=(1, 2, 3)) - 200).abs().max() < 5 and 2 < made.std() < 6  # the truth is 200, and 3.9


def test_an_edit_that_makes_no_sense_is_refused(teacher, autoencoder, inputs, tmp_path):
    _, path, mask = inputs
    black = str(put(tmp_path / "black.png", encoded(np.zeros((8, 8), np.uint8))))
    for flags, message in [
        (dict(mask=mask), "--init_image"), (dict(init_image=path, strength=2), "--strength"),
        (dict(init_image=path, mask=black), "no white"), (dict(init_image=path, mask="typo.png"), "--mask typo.png"),
        (dict(init_image="./typo.png"), "--init_image"),
    ]:  # fmt: skip
        with pytest.raises(UserError, match=message):
            pretrained.load(teacher).images(1, **flags)
    assert "diffusion model" in refused("common.sample", autoencoder, "--init_image", path, "--out", tmp_path / "x.png")
