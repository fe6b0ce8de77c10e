"""What a release stored must open in every later one. Never remake a folder of tests/fixtures: add another."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from common import pretrained
from common.data.pairs import open_pairs
from common.evaluation.features import load_features
from common.rng import Rng

from helpers import ROOT, log, run

RELEASES = sorted((ROOT / "tests/fixtures").glob("format_*"))
RUNS = [(release, name) for release in RELEASES for name in json.loads((release / "commands.json").read_text())]


@pytest.mark.parametrize("release, name", RUNS, ids=[f"{release.name}-{name}" for release, name in RUNS])
def test_a_stored_checkpoint_samples_and_resumes_as_it_did(release, name, tmp_path, monkeypatch):
    work = shutil.copytree(release, tmp_path / "work")
    monkeypatch.chdir(work)
    expected = np.load(work / "expected.npz")
    loaded = pretrained.load(name)
    sampler = "euler" if "euler" in loaded.generator().samplers else None  # the one that drew the stored images
    images = np.array(loaded.images(2, sampler=sampler), int)
    assert np.abs(images - np.asarray(Image.open(f"{name}.png")).reshape(images.shape)).mean() < 0.2 < images.std()
    assert "Resuming" in run(*json.loads((work / "commands.json").read_text())[name].split(), cwd=work).err
    assert log(name, "loss") == pytest.approx(expected[name].tolist(), rel=1e-3)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_stored_pairs_still_get_their_own_noise_and_a_classifier_its_features(release):
    pairs, teacher = open_pairs(release / "pairs", None)[0].head(99), pretrained.load(release / "dit").model
    sampling = type(teacher.defaults)(**json.loads((release / "pairs/pairs.json").read_text())["sampling"])
    assert torch.allclose(teacher.generate(pairs.context, pairs, Rng(0), sampling).clamp(-1, 1), pairs.x, atol=2e-3)
    features = load_features(str(release / "classifier"))(pairs.x)[0]
    assert np.allclose(features, np.load(release / "expected.npz")["features"], atol=1e-4)


def test_a_stored_latent_cache_is_found_and_read_as_it_is(tmp_path):
    """Version 1 names a cache after its data's paths and times, so this names the stored one for its new place."""

    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:20]

    work, stored = shutil.copytree(RELEASES[0], tmp_path / "work"), ROOT / "tests/fixtures/latents_1"
    listing = "".join(f"{p}/{p.stat().st_size}/{p.stat().st_mtime_ns}\n" for p in sorted(work.glob("images/*")))
    manifest = json.loads((stored / "latents.json").read_text())
    manifest["data"] = digest(json.dumps([digest(listing), [1, 8, 8], True]))
    cache = shutil.copytree(stored, tmp_path / "cache/latents" / digest(json.dumps([manifest], sort_keys=True)))
    command = json.loads((work / "commands.json").read_text())["latent"].split()
    message = run(*command, cwd=work, env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path / "cache")}).err
    assert f"Latent cache: {cache}" in message and "encoding" not in message
    assert log(work / "latent", "loss") == pytest.approx(np.load(work / "expected.npz")["latent"].tolist(), rel=1e-3)
