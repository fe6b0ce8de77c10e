"""Representation alignment. test_backends.py resumes it and shares it among processes; test_hub.py has DINOv2."""

import shutil

import numpy as np
import pytest
import torch

from common.config import DataConfig
from common.data import open_data
from common.data.base import collate
from common.data.latents import encode_data
from common.evaluation.features import load_features

from helpers import NANO, QUIET, log, refused, run, sample, tensors


@pytest.mark.parametrize("latents", [False, True])
def test_the_tokens_learn_the_target_and_the_checkpoint_does_without_it(
    images, classifier, autoencoder, tmp_path, latents
):
    target = shutil.copytree(classifier, tmp_path / "target")
    flags = (*NANO, "--data", images, "--max_steps", 40, "--log_every", 10, "--batch_size", 16, "--align", target)
    flags += ("--vae", autoencoder) if latents else ()
    run(*flags, "--output_dir", tmp_path / "on")
    run(*flags, "--output_dir", tmp_path / "off", "--align_weight", 0)
    on, off = (log(tmp_path / name, "align_loss")[-1] for name in ("on", "off"))
    assert on < 0.6 * off
    assert not tensors(tmp_path / "on")["ema/output.weight"].equal(tensors(tmp_path / "off")["ema/output.weight"])
    shutil.rmtree(target)
    assert sample(tmp_path / "on", tmp_path, "--num", 2).shape == (2, 8, 8, 1)
    assert "flatter" in refused("common.eval_fid", tmp_path / "on", "--features", classifier, "--num", 4)


def test_a_fine_tune_can_add_it_and_a_resume_can_neither_drop_nor_swap_it(images, classifier, teacher, tmp_path):
    other = tmp_path / "other"
    run("examples/train_classifier.py", *QUIET, "--data", images, "--output_dir", other, "--max_steps", 1)
    flags = (*NANO, "--data", images, "--max_steps", 4, "--log_every", 1, "--output_dir", tmp_path / "run")
    assert "no alignment" in run(*flags, "--init_from", teacher, "--align", classifier, "--stop_at", 2).err
    assert "--align" in refused(*flags, "--align", other)
    assert "--align" in refused(*flags, "--align", "")
    run(*flags)
    assert len(log(tmp_path / "run", "loss")) == len(log(tmp_path / "run", "align_loss")) == 4


@pytest.mark.parametrize("crop", ["center", "resized"])  # from the cache, and on the fly
def test_the_pictures_beside_latents_are_the_ones_that_they_encode_mirrored_alike(images, autoencoder, crop):
    data = encode_data(open_data(DataConfig(data=str(images), flip=True, crop=crop)), str(autoencoder), (), True)
    chances = np.random.default_rng(0).random((12, 5))
    batch = data.prepare(collate([data.read(i, chance) for i, chance in enumerate(chances)]), torch.device("cpu"))
    assert torch.allclose(data.space.codec.encode(batch.context / 127.5 - 1), batch.x, atol=1e-4)
    assert not torch.allclose(data.space.codec.encode(batch.context.flip(-1) / 127.5 - 1), batch.x, atol=1e-2)


def test_a_vit_s_patches_keep_their_places_and_lose_the_tokens_in_front(tmp_path):
    import transformers

    settings = dict(hidden_size=8, num_hidden_layers=0, num_attention_heads=1, image_size=16, patch_size=4)
    config = transformers.Dinov2WithRegistersConfig(num_register_tokens=4, **settings)
    transformers.Dinov2WithRegistersModel(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 16}')
    x = torch.zeros(2, 3, 16, 16)
    x[1, :, 5, 14] = 1
    before, after = load_features(str(tmp_path)).patches(x)
    assert ((before - after).abs().amax(dim=0) > 1e-4).nonzero().tolist() == [[1, 3]]


def test_beatmaps_cannot_be_aligned(maps, classifier, tmp_path):
    assert "beatmaps" in refused(*NANO, "--data", maps, "--align", classifier, "--output_dir", tmp_path)
