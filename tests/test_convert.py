"""common.convert, against plain diffusers."""

import json
import re

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DiTPipeline, DiTTransformer2DModel

from common.rng import Rng

from helpers import NANO, QUIET, config, run, sample, tensors, write_vae

CONVERT = "common.convert"


def pipeline_pictures(folder, labels, guidance, monkeypatch):
    pipeline = DiTPipeline.from_pretrained(folder)
    noise = lambda shape, **_: Rng(0, "sample", positions=range(shape[0])).normal(*shape[1:])  # noqa: E731
    monkeypatch.setattr("diffusers.pipelines.dit.pipeline_dit.randn_tensor", noise)
    return 255 * pipeline(labels, guidance_scale=guidance, num_inference_steps=5, output_type="np").images


@pytest.mark.parametrize("latent", [False, True])
def test_an_export_gives_our_ddim_samples_and_converts_back_exactly(images, latent, tmp_path, monkeypatch):
    write_vae(tmp_path / "vae", scaling_factor=2.0)
    run(*NANO, "--data", images, "--recipe", "paper", "--lr", 3e-3, "--max_steps", 60, "--output_dir", tmp_path / "run",
        *(("--vae", tmp_path / "vae") if latent else ()))  # fmt: skip
    run(CONVERT, tmp_path / "run", tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    code = re.findall(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.DOTALL)[-1]
    names = {"rng": Rng(0, "sample", positions=range(4))}
    if latent:
        exec(code, names)
        assert [image.size for image in names["images"]] == [(8, 8)] * 2
    else:
        exec(code.replace("torch.randn(len(labels),", "rng.normal("), names)
        ours = sample(tmp_path / "run", tmp_path, "--num", 4, "--labels", 0, "--sampler", "ddim", "--steps", 50)
        assert np.abs(names["images"].permute(0, 2, 3, 1).numpy() * 127.5 + 127.5 - ours).max() <= 1
    pictures = []
    for guidance in (1.0, 2.5):
        pictures.append(
            sample(tmp_path / "run", tmp_path, "--num", 3, "--sampler", "ddim", "--steps", 5, "--guidance", guidance)
        )
        if latent:
            theirs = pipeline_pictures(tmp_path / "out", [0, 1, 2], guidance, monkeypatch)
        else:
            model, scheduler = (
                DiTTransformer2DModel.from_pretrained(tmp_path / "out/transformer"),
                DDIMScheduler.from_pretrained(tmp_path / "out/scheduler"),
            )
            scheduler.set_timesteps(5)
            x = Rng(0, "sample", positions=range(3)).normal(1, 8, 8)
            for t in scheduler.timesteps:
                wanted, free = (
                    model(x, t.expand(3), labels).sample[:, :1].detach()
                    for labels in (torch.arange(3), torch.full((3,), 1000))
                )
                x = scheduler.step(free + guidance * (wanted - free), t, x).prev_sample
            theirs = (x.clamp(-1, 1) * 127.5 + 127.5).permute(0, 2, 3, 1).numpy()
        assert np.abs(pictures[-1] - theirs).max() <= 1
    assert (pictures[0] != pictures[1]).any()

    run(CONVERT, tmp_path / "out", tmp_path / "back")
    before, after = tensors(tmp_path / "run"), tensors(tmp_path / "back")
    assert all(torch.equal(before[key], after[key]) for key in before if key.startswith("ema/"))
    assert np.array_equal(
        sample(tmp_path / "back", tmp_path, "--num", 3, "--sampler", "ddim", "--steps", 5), pictures[0]
    )


def test_a_pipeline_in_dit_xl_s_layout_comes_in_to_sample_fine_tune_and_distil(images, tmp_path, monkeypatch):
    vae = write_vae(tmp_path / "vae", scaling_factor=20.0)
    model = DiTTransformer2DModel(3, 8, 4, 8, 3, sample_size=4, patch_size=2, num_embeds_ada_norm=1000, norm_eps=1e-6)
    for block in model.transformer_blocks:
        block.norm1.emb.load_state_dict(model.transformer_blocks[0].norm1.emb.state_dict())
    scheduler = DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    DiTPipeline(model, vae, scheduler).save_pretrained(tmp_path / "xl", safe_serialization=False)
    index = tmp_path / "xl/model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"id2label": {i: f"thing {i}" for i in range(1000)}}))
    expected = pipeline_pictures(tmp_path / "xl", [7, 999], 2.0, monkeypatch)
    legacy = config(tmp_path / "xl/transformer") | {"_class_name": "Transformer2DModel"}
    (tmp_path / "xl/transformer/config.json").write_text(json.dumps(legacy))

    assert "--model DiT-3x24x3/2" in run(CONVERT, tmp_path / "xl", tmp_path / "ours").out
    ours = sample(
        tmp_path / "ours",
        tmp_path,
        "--num",
        2,
        "--labels",
        "thing 7",
        999,
        "--sampler",
        "ddim",
        "--steps",
        5,
        "--guidance",
        2,
    )
    assert np.abs(ours - expected).max() <= 1
    tuned = run(
        *NANO,
        "--data",
        images,
        "--recipe",
        "paper",
        "--model",
        "DiT-3x24x3/2",
        "--vae",
        tmp_path / "ours/autoencoder",
        "--init_from",
        tmp_path / "ours",
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "tuned",
    )
    assert "Initialised model" in tuned.err and "Reset" not in tuned.err
    run(
        "train_speedup.py",
        *QUIET,
        "--teacher",
        tmp_path / "ours",
        "--max_steps",
        1,
        "--critic_steps",
        1,
        "--output_dir",
        tmp_path / "few",
    )
