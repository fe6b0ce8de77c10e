"""`common.convert RUN OUT`: diffusers' pipelines of our models, run where nothing of ours can be imported."""

import json
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from common.pretrained import load
from common.rng import Rng

from helpers import NANO, QUIET, ROOT, put, refused, run, write_text_encoder

ELSEWHERE = """
import json, sys, numpy, torch
from diffusers import DiffusionPipeline
sys.modules["common"] = None
for name, options in json.load(open("asked.json")).items():
    pipeline = DiffusionPipeline.from_pretrained(name, trust_remote_code=True)
    images = pipeline(**options, generator=torch.Generator().manual_seed(5)).images
    numpy.save(f"{name}.npy", numpy.stack(images))
"""


def noise(model, count=3):
    return torch.randn(count, *model.space.shape, generator=torch.Generator().manual_seed(5))


def gap(ours, theirs):
    assert np.std(ours) > 5
    return np.abs(np.stack(ours).astype(int) - np.stack(theirs)).max()


def converted(source, out, *flags, **options):
    run("common.convert", source, out, *flags, **options)
    return DiffusionPipeline.from_pretrained(out, trust_remote_code=True)


def test_four_kinds_of_model_give_our_pictures_without_our_code(teacher, images, autoencoder, captioned, tmp_path):
    short = ("--max_steps", 20, "--output_dir")
    run(*NANO, "--data", images, "--vae", autoencoder, *short, tmp_path / "latent")
    text = ("--data", captioned / "images", "--text_encoder", captioned / "encoder")
    run(*NANO, *text, *short, tmp_path / "captioned")
    run("train_speedup.py", *QUIET, "--teacher", teacher, "--nfe", 1, *short, tmp_path / "student")
    prompts, labels = ["a dark square", "light", ""], {"class_labels": [2, 0, 1]}
    cases = {
        teacher: (labels | {"guidance_scale": 2.5, "num_inference_steps": 5}, {"guidance": 2.5, "steps": 5}),
        tmp_path / "latent": (labels, {}),
        tmp_path / "captioned": ({"prompt": prompts, "guidance_scale": 3}, {"prompts": prompts, "guidance": 3}),
        tmp_path / "student": (labels | {"num_inference_steps": 1}, {}),
    }
    for source in cases:
        run("common.convert", source, tmp_path / "away" / source.name)
    put(tmp_path / "away/asked.json", json.dumps({source.name: each[0] for source, each in cases.items()}).encode())
    subprocess.run([sys.executable, "-I", "-c", ELSEWHERE], cwd=tmp_path / "away", check=True)
    for source, (theirs, ours) in cases.items():
        model = load(source)
        pictures = model.images(noise=noise(model), labels=theirs.get("class_labels", ()), **ours)
        assert gap(pictures, np.load(tmp_path / f"away/{source.name}.npy")) <= 1, source
    texts = b"".join(path.read_bytes() for path in (tmp_path / "away").glob("*/**/*.*"))
    assert str(tmp_path).encode() not in texts and str(ROOT).encode() not in texts


@pytest.mark.parametrize("case", ["dit-paper", "conditions"], indirect=True)
def test_other_models_give_our_pictures_too(case, unbroken, captioned, tmp_path):
    pipeline, model = converted(unbroken, tmp_path / "out"), load(unbroken)
    ours, theirs = {}, {}
    if "paper" in case:
        ours, theirs = {"sampler": "ddim", "steps": 7, "guidance": 2}, {"num_inference_steps": 7, "guidance_scale": 2}
    elif model.space.conditioned:
        image = Image.open(captioned / "partners/0020.png")
        ours, theirs = {"prompts": "light", "condition_data": image}, {"prompt": "light", "image": image}
    assert gap(model.images(noise=noise(model), **ours), pipeline(latents=noise(model), **theirs).images) <= 1


def test_a_get_and_a_student_of_several_steps_give_our_pictures(teacher, tmp_path):
    flags = (*QUIET, "--teacher", teacher, "--output_dir")
    run("train_get.py", *flags, tmp_path / "get", "--model", "GET-Nano", "--num_pairs", 30, "--max_steps", 60)
    pipeline, model = converted(tmp_path / "get", tmp_path / "a"), load(tmp_path / "get")
    assert gap(model.images(noise=noise(model)), pipeline(latents=noise(model)).images) <= 1
    run("train_speedup.py", *flags, tmp_path / "few", "--nfe", 3, "--max_steps", 2)
    pipeline, rng = converted(tmp_path / "few", tmp_path / "b"), Rng(0, "sample", positions=range(3))
    with mock.patch(f"{type(pipeline).__module__}.randn_tensor", lambda shape, *_: rng.normal(*shape[1:])):
        assert gap(load(tmp_path / "few").images(3), pipeline(batch_size=3).images) <= 1


@pytest.mark.parametrize("kind", ["CLIP", "BERT"])
def test_other_text_encoders_export(kind, captioned, tmp_path):
    write_text_encoder(tmp_path / "encoder", kind)
    flags = ("--data", captioned / "images", "--text_encoder", tmp_path / "encoder", "--max_steps", 10)
    run(*NANO, *flags, "--output_dir", tmp_path / "run")
    pipeline, model, prompts = (
        converted(tmp_path / "run", tmp_path / "out"),
        load(tmp_path / "run"),
        ["a", "a dark", ""],
    )
    assert (
        gap(model.images(noise=noise(model), prompts=prompts), pipeline(latents=noise(model), prompt=prompts).images)
        <= 1
    )
    with pytest.raises(ValueError, match="Shorten"):
        pipeline(prompt="dark " * 50)


EDITS = {  # and whether one step can still be exported alone
    "step": ("    turn = gaussian.turn(now.t, t_next)\n", "    turn = 0.5 * gaussian.turn(now.t, t_next)\n", True),
    "loop": ("            flush()\n        return z\n", "            z = 0.9 * z\n        return z\n", False),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_copy_s_own_sampler_is_what_is_exported(edit, teacher, tmp_path):
    old, new, stepwise = EDITS[edit]
    script = put(tmp_path / "train_dit.py", (ROOT / "train_dit.py").read_text().replace(old, new).encode())
    pipeline, model = converted(teacher, tmp_path / "out", "--script", script), load(teacher, script=[script])
    theirs = pipeline(latents=noise(model)).images
    assert gap(model.images(noise=noise(model)), theirs) <= 1 < gap(load(teacher).images(noise=noise(model)), theirs)
    if stepwise:
        assert (
            gap(model.images(noise=noise(model), steps=1), pipeline(latents=noise(model), num_inference_steps=1).images)
            <= 1
        )
    else:
        for options in ({"num_inference_steps": 3}, {"guidance_scale": 2}):
            with pytest.raises(ValueError, match="own"):
                pipeline(**options)


def test_the_card_s_lines_run_and_mistakes_are_named(teacher, autoencoder, tmp_path):
    run("common.convert", teacher, tmp_path / "out")
    names = {"folder": tmp_path / "out"}
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.DOTALL)[1], names)
    assert np.mean(names["images"]) == pytest.approx(40, abs=20)
    names["pipeline"].save_pretrained(tmp_path / "again")
    assert DiffusionPipeline.from_pretrained(tmp_path / "again", trust_remote_code=True).get_label_ids("2") == [2]
    for options in ({"class_labels": [3]}, {"prompt": "a"}, {"num_inference_steps": 0}, {"output_type": "latent"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            names["pipeline"](**options)
    assert "from noise" in refused("common.convert", autoencoder, tmp_path / "no") and not (tmp_path / "no").exists()
