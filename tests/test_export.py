"""Exports, opened by onnxruntime and torch alone, against the images of `common.sample`."""

import contextlib
import json
import re
import sys
import zipfile
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch

from common import pretrained
from common.errors import UserError
from common.export import parts, writing as export
from common.interfaces import Sampling
from common.rng import Rng

from helpers import NANO, QUIET, ROOT, pictures, run, sample, write_unet


def gray(images):
    return np.asarray(images).clip(-1, 1).transpose(0, 2, 3, 1) * 127.5 + 127.5


def exported(source, out):
    """Without the help that a copy gets, since our own scripts must need none."""
    with mock.patch.object(parts, "symbolic_len", contextlib.nullcontext):
        export.write_files(pretrained.load(source), out)
    return out


def test_a_one_step_student_of_latents_gives_our_pictures_at_any_batch_size(images, autoencoder, tmp_path):
    run(*NANO, "--data", images, "--vae", autoencoder, "--max_steps", 20, "--output_dir", tmp_path / "dit")
    run(
        "train_speedup.py",
        *QUIET,
        "--teacher",
        tmp_path / "dit",
        "--nfe",
        1,
        "--max_steps",
        2,
        "--output_dir",
        tmp_path / "one",
    )
    run("common.export", tmp_path / "one", "--out", tmp_path / "x.onnx")
    ours, session = sample(tmp_path / "one", tmp_path, "--num", 5), onnxruntime.InferenceSession(tmp_path / "x.onnx")
    for count in (1, 5):
        noise = Rng(0, "sample", positions=range(count)).normal(5, 2, 2).numpy()
        (theirs,) = session.run(["images"], {"noise": noise, "labels": np.arange(count) % 3})
        assert np.abs(gray(theirs) - ours[:count]).max() <= 1 < ours.std()


@pytest.mark.parametrize("case", ["speedup", "hsivi"], indirect=True)
def test_a_few_step_student_takes_the_noise_of_each_step(case, unbroken, tmp_path):
    program, rng = (
        torch.export.load(exported(unbroken, tmp_path / "x.pt2")).module(),
        Rng(0, "sample", positions=range(3)),
    )
    theirs = program(rng.normal(1, 8, 8), torch.arange(3), rng.normal(1, 8, 8)).detach()
    assert np.abs(gray(theirs) - sample(unbroken, tmp_path, "--num", 3)).max() <= 1
    archive = zipfile.ZipFile(tmp_path / "x.pt2")
    assert not [name for name in archive.namelist() if archive.read(name)[:2] in (b"PK", b"\x80\x02")]  # no pickle


def test_a_denoiser_and_the_manual_s_loop_give_our_euler_samples(teacher, tmp_path):
    loaded = pretrained.load(teacher)
    loaded.model.defaults = Sampling(6, 1.0, "euler", (0, 1))
    script = vars(sys.modules[type(loaded.model).__module__])
    before = dict(script)
    export.write_files(loaded, tmp_path / "x.pt2")
    assert script == before and "len" not in script  # neither loading nor tracing leaves anything in it
    program = torch.export.load(tmp_path / "x.pt2").module()

    class Session:
        def run(self, _, inputs):
            return [
                program(*(torch.from_numpy(inputs[name]) for name in ("x", "alpha", "sigma", "labels")))
                .detach()
                .numpy()
            ]

    names = {"np": np, "session": Session(), "notes": json.loads((tmp_path / "x.pt2.json").read_text())}
    names |= {"noise": Rng(0, "sample", positions=range(3)).normal(1, 8, 8).numpy(), "labels": np.arange(3)}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1], names)
    assert (
        np.abs(gray(names["x"]) - sample(teacher, tmp_path, "--num", 3, "--steps", 6, "--sampler", "euler")).max() <= 1
    )


@pytest.mark.parametrize("source", ["dit", "unet"])
def test_the_manual_s_second_loop_gives_the_model_s_own_samples_through_onnx(source, request, tmp_path, monkeypatch):
    write_unet(tmp_path / "unet")
    source = request.getfixturevalue("teacher") if source == "dit" else tmp_path / "unet"
    exported(source, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    notes = json.loads((tmp_path / "model.onnx.json").read_text())
    names = {
        "np": np,
        "session": onnxruntime.InferenceSession("model.onnx"),
        "onnxruntime": onnxruntime,
        "notes": notes,
    }
    names |= {"noise": Rng(0, "sample", positions=range(3)).normal(*notes["shape"]).numpy(), "labels": np.arange(3)}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[2], names)
    assert np.abs(gray(names["x"]) - sample(source, tmp_path, "--num", 3)).max() <= 1
    assert len(notes["sigma"]) > 20  # the first-order loop needs more than the whitened sampler's 8


def test_an_autoencoder_goes_out_in_halves_and_a_wrong_export_is_not_written(autoencoder, tmp_path, monkeypatch):
    exported(autoencoder, tmp_path / "x.pt2")
    encode, decode = (torch.export.load(tmp_path / f"x.{half}.pt2").module() for half in ("encoder", "decoder"))
    x = torch.from_numpy(pictures(20)[0][:2]).permute(0, 3, 1, 2) / 127.5 - 1
    assert np.abs(gray(decode(encode(x)).detach()) - sample(autoencoder, tmp_path, "--num", 2)).max() <= 1
    monkeypatch.setattr(export, "write", lambda part, path, _: path.touch() or (lambda *inputs: part(*inputs) + 0.1))
    with pytest.raises(UserError, match="differs"):
        exported(autoencoder, tmp_path / "wrong/x.pt2")
    assert not list((tmp_path / "wrong").iterdir())
