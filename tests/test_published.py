"""`common.convert` on the published projects' layouts, against their arithmetic written out over their own keys."""

import argparse
import dataclasses
import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchdeq import get_deq

from common import pretrained
from common.interfaces import Batch, Sampling
from common.rng import Rng

from helpers import QUIET, config, last, log, pictures, put, refused, run, sample, tensors, write_folder, write_vae


class Weights(dict):
    """Seeded tensors, and the layers that they stand for."""

    def __init__(self, seed):
        self.random = torch.Generator().manual_seed(seed)

    def add(self, name, *shape, bias=True):
        self[f"{name}.weight"] = torch.randn(shape, generator=self.random) * 0.6 / math.prod(shape[1:]) ** 0.5
        if bias:
            self[f"{name}.bias"] = 0.1 * torch.randn(shape[0], generator=self.random)

    def add_block(self, name, width, ratio=4, adaptive=False):
        shapes = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "mlp.fc1": (ratio * width, width)}
        shapes |= {"mlp.fc2": (width, ratio * width)}
        shapes |= {"adaLN_modulation.1": (6 * width, width)} if adaptive else {"norm1": (width,), "norm2": (width,)}
        for layer, shape in shapes.items():
            self.add(f"{name}.{layer}", *shape)

    def linear(self, name, x):
        return F.linear(x, self[f"{name}.weight"], self.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], self.get(f"{name}.weight"), self.get(f"{name}.bias"), 1e-6)

    def embed(self, name, x):
        kernel = self[f"{name}.proj.weight"]
        return F.conv2d(x, kernel, self[f"{name}.proj.bias"], kernel.shape[-1]).flatten(2).mT + self["pos_embed"]

    def attend(self, name, x, heads, added=0):
        q, k, v = (self.linear(f"{name}.attn.qkv", x) + added).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        return self.linear(f"{name}.attn.proj", mixed.transpose(1, 2).flatten(2))

    def mlp(self, name, x, approximate="none"):
        return self.linear(f"{name}.mlp.fc2", F.gelu(self.linear(f"{name}.mlp.fc1", x), approximate=approximate))

    def block(self, name, x, heads, added=0):
        x = x + self.attend(name, self.norm(f"{name}.norm1", x), heads, added)
        return x + self.mlp(name, self.norm(f"{name}.norm2", x))


def positions(side, width):
    rates = 1e-4 ** (torch.arange(width // 4) / (width // 4))
    column, row = torch.arange(side**2)[:, None] % side * rates, torch.arange(side**2)[:, None] // side * rates
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)[None]


def to_picture(tokens, patch):
    side = math.isqrt(tokens.shape[1])
    cells = tokens.reshape(len(tokens), side, side, patch, patch, -1)
    return torch.einsum("bijpqc->bcipjq", cells).flatten(4).flatten(2, 3)


def diffusion_weights(kind, classes=5, seed=0):
    w, blocks = Weights(seed), ["blocks.0", "decoder_blocks.0" if kind == "repa" else "blocks.1"]
    w["pos_embed"] = positions(2, 384)
    w.add("x_embedder.proj", 384, 4, 2, 2), w.add("t_embedder.mlp.0", 384, 256), w.add("t_embedder.mlp.2", 384, 384)
    w["y_embedder.embedding_table.weight"] = torch.randn(classes + 1, 384, generator=w.random)
    for name in blocks:
        w.add_block(name, 384, adaptive=True)
    w.add("final_layer.adaLN_modulation.1", 768, 384), w.add("final_layer.linear", 16 if kind == "repa" else 32, 384)
    if kind == "repa":
        w.add("projectors.0.0", 8, 384)
    return w


def diffusion_output(w, x, time, labels):
    angles = time[:, None] * torch.exp(-math.log(1e4) * torch.arange(128) / 128)
    hidden = F.silu(w.linear("t_embedder.mlp.0", torch.cat([angles.cos(), angles.sin()], dim=1)))
    c = F.silu(w.linear("t_embedder.mlp.2", hidden) + w["y_embedder.embedding_table.weight"][labels])[:, None]
    x = w.embed("x_embedder", x)
    for name in [key.removesuffix(".attn.qkv.bias") for key in w if key.endswith(".attn.qkv.bias")]:
        m = w.linear(f"{name}.adaLN_modulation.1", c).chunk(6, dim=2)
        x = x + m[2] * w.attend(name, w.norm("", x) * (1 + m[1]) + m[0], 6)
        x = x + m[5] * w.mlp(name, w.norm("", x) * (1 + m[4]) + m[3], "tanh")
    shift, scale = w.linear("final_layer.adaLN_modulation.1", c).chunk(2, dim=2)
    return to_picture(w.linear("final_layer.linear", w.norm("", x) * (1 + scale) + shift), 2)[:, :4]


def save(path, weights, **args):
    """Bare, or with `args` as in training, beside other raw weights."""
    raw = {name: 2 * value for name, value in weights.items()}
    content = {"ema": dict(weights), "model": raw, "opt": {"state": {}}, "args": argparse.Namespace(**args)}
    torch.save(content if args else dict(weights), path)
    return path


def close(ours, theirs):
    return (ours - theirs).abs().max() < 1e-4 * (theirs.max() - theirs.min())


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with `vae`, and a checkpoint of each kind of diffusion model, for images of 8x8."""
    folder = tmp_path_factory.mktemp("converted")
    write_vae(folder / "vae", channels=3)
    files = {
        "dit": (save(folder / "dit.pt", diffusion_weights("dit", 1000)), "--kind", "dit"),
        "sit": (save(folder / "sit.pt", diffusion_weights("sit"), model="SiT-S/2", path_type="Linear"),),
        "repa": (save(folder / "repa.pt", diffusion_weights("repa")),),
    }
    for kind, (file, *flags) in files.items():
        run("common.convert", file, folder / kind, "--vae", folder / "vae", *flags)
    images, labels = pictures(9, size=12, channels=3)
    write_folder(folder / "mine", images, labels + 7)  # classes that none of the models has
    return folder


X, LABELS = Rng(0, positions=range(2)).normal(4, 4, 4), torch.tensor([1, 4])


def generated(model, sampling):
    with torch.no_grad():
        return model.generate(X, Batch(X, LABELS, torch.zeros(2, 0)), Rng(0, positions=range(2)), sampling)


def guided(output, null, scale, channels):
    wanted, free = output(LABELS), output(torch.full((2,), null))
    return torch.cat([(free + scale * (wanted - free))[:, :channels], wanted[:, channels:]], dim=1)


def test_a_dit_takes_its_paper_s_timesteps_and_guides_three_channels(converted):
    w, model, x = diffusion_weights("dit", 1000), pretrained.load(converted / "dit").model, X
    signal = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0).float()
    for t, after in zip([999, 666, 333, 0], [*signal[[666, 333, 0]], torch.tensor(1.0)], strict=True):
        noise = guided(lambda labels: diffusion_output(w, x, torch.full((2,), t), labels), 1000, 1.5, 3)  # noqa: B023
        x = after.sqrt() * (x - (1 - signal[t]).sqrt() * noise) / signal[t].sqrt() + (1 - after).sqrt() * noise
    assert close(generated(model, Sampling(4, 1.5, "ddim")), x)
    assert model.defaults == Sampling(250, 1.5, "ddpm", (0.0, 1.0))
    assert "CC-BY-NC" in (converted / "dit/README.md").read_text()


@pytest.mark.parametrize("kind, scale, channels, highest", [("sit", 1.5, 3, 1.0), ("repa", 1.8, 4, 0.7)])
def test_a_flow_keeps_its_own_direction_of_time_and_its_guidance(converted, kind, scale, channels, highest):
    w, model, x = diffusion_weights(kind), pretrained.load(converted / kind).model, X
    for level in (1.0, 0.75, 0.5, 0.25):
        time = torch.full((2,), 1 - level if kind == "sit" else level)
        output = lambda labels: diffusion_output(w, x, time, labels)  # noqa: B023, E731
        x = x + guided(output, 5, scale if level <= highest else 1, channels) * (0.25 if kind == "sit" else -0.25)
    assert close(generated(model, dataclasses.replace(model.defaults, steps=4, sampler="euler")), x)
    assert (model.defaults.steps, model.defaults.sampler) == (250, "sde")


def test_a_get_samples_as_torchdeq_does_in_evaluation(tmp_path):
    w = Weights(0)
    w["pos_embed"], w["y_embedder.embedding_table.weight"] = positions(2, 32), torch.randn(5, 96, generator=w.random)
    w.add("x_embedder.proj", 32, 3, 4, 4), w.add("qkv_inj", 96, 32, bias=False), w.add("final_layer.norm_final", 32)
    w.add_block("blocks.0", 32), w.add_block("deq_blocks.0", 32), w.add("final_layer.linear", 48, 32)
    run("common.convert", save(tmp_path / "get.pth", w, model="GET-Nano/4", eval_f_max_iter=5), tmp_path / "out")

    rng, labels = Rng(0, positions=range(40)), torch.arange(40) % 5
    noise, start, c = rng.normal(3, 8, 8), rng.normal(4, 32), w["y_embedder.embedding_table.weight"][labels, None]
    injection = w.linear("qkv_inj", w.block("blocks.0", w.embed("x_embedder", noise), 2, c))
    states, info = get_deq(f_max_iter=5).eval()(lambda z: w.block("deq_blocks.0", z, 2, c + injection), start)
    assert len(info["nstep"].unique()) > 1  # so no one iteration would do
    expected = to_picture(w.linear("final_layer.linear", w.norm("final_layer.norm_final", states[-1])), 4)
    model = pretrained.load(tmp_path / "out").model
    assert close(model(noise, labels, start, model.defaults.steps)[-1], expected) and model.defaults.steps == 5


def test_a_tae_encodes_and_decodes_as_published(tmp_path):
    w = Weights(0)
    w["pos_embed"], w["decoder_pos_embed"] = torch.randn(2, 1, 4, 32, generator=w.random)
    w.add("patch_embed.proj", 32, 3, 4, 4), w.add_block("blocks.0", 32), w.add("norm", 32)
    w.add("dict_proj", 6, 32, bias=False), w.add("decoder_embed", 32, 6)
    w.add_block("decoder_blocks.0", 32), w.add("decoder_norm", 32), w.add("decoder_pred", 48, 32)
    torch.save({"model": dict(w), "args": argparse.Namespace(epochs=3)}, tmp_path / "tae.pth")
    run("common.convert", tmp_path / "tae.pth", tmp_path / "out")

    pixels = Rng(0, positions=range(2)).uniform(3, 8, 8)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    latents = w.linear(
        "dict_proj", w.norm("norm", w.block("blocks.0", w.embed("patch_embed", (pixels - mean) / std), 2))
    )
    hidden = w.block("decoder_blocks.0", w.linear("decoder_embed", latents) + w["decoder_pos_embed"], 2)
    back = to_picture(w.linear("decoder_pred", w.norm("decoder_norm", hidden)), 4) * std + mean
    model = pretrained.load(tmp_path / "out").model
    assert close(model.encode(2 * pixels - 1).flatten(2).mT, latents) and close(model(2 * pixels - 1), 2 * back - 1)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_what_cannot_be_converted_is_refused_by_name_and_nothing_is_written(converted, tmp_path):
    out, whole = tmp_path / "out", diffusion_weights("sit")
    torch.save({"ema": dict(whole), "args": Trap(tmp_path / "ran")}, tmp_path / "trap.pt")
    without = {name: value for name, value in whole.items() if name != "blocks.1.mlp.fc2.bias"}
    for words, *command in [
        ("mkdir", tmp_path / "trap.pt"),
        ("--kind dit or --kind sit", converted / "dit.pt"),
        ("of the kind sit", converted / "sit.pt", "--kind", "dit"),
        ("truncated", put(tmp_path / "half.pt", (converted / "dit.pt").read_bytes()[: 10**6])),
        ("GVP", save(tmp_path / "gvp.pt", whole, model="SiT-S/2", path_type="GVP")),
        ("blocks.1.mlp.down.bias", save(tmp_path / "less.pt", without, model="SiT-S/2")),
        ("is no DiT", save(tmp_path / "other.pt", {"fc.weight": torch.zeros(2)})),
    ]:
        assert words in refused("common.convert", command[0], out, *command[1:], "--vae", converted / "vae")
    assert not out.exists() and not (tmp_path / "ran").exists()
    assert "already holds" in refused("common.convert", converted / "sit.pt", converted / "dit")


@pytest.mark.parametrize("command", ["common.sample --out x.png", "common.eval_fid", "train_speedup.py --teacher"])
def test_a_pt_file_elsewhere_gets_the_convert_line(converted, command):
    assert f"python -m common.convert {converted / 'dit.pt'} " in refused(*command.split(), converted / "dit.pt")


def test_imagenet_s_classes_are_asked_for_by_name(converted, tmp_path):
    flags = ("--num", 1, "--steps", 2, "--labels")
    by_name, by_index, other = (sample(converted / "dit", tmp_path, *flags, each) for each in ("Goldfish", 1, 2))
    assert np.array_equal(by_name, by_index) and not np.array_equal(by_name, other)


def tune(converted, kind, out, *flags):
    source = ("--init_from", converted / kind, "--data", converted / "mine")
    return run("train_dit.py", *QUIET, *source, "--max_steps", 4, "--log_every", 1, "--output_dir", out, *flags)


@pytest.mark.parametrize("kind", ["dit", "sit"])
def test_a_fine_tune_inherits_the_model_and_its_latents_and_starts_each_class_as_the_null(converted, kind, tmp_path):
    tune(converted, kind, tmp_path, "--lr", 1e-12, "--max_steps", 1)
    before, after = tensors(converted / kind), tensors(tmp_path)
    assert config(last(tmp_path))["space"]["codec"] == config(converted / kind)["space"]["codec"]
    table = "ema/label_embedding.weight"
    before[table] = before[table][-1].expand(4, -1)
    assert all(torch.allclose(after[key], before[key], atol=1e-8) for key in before if key.startswith("ema/"))


@pytest.mark.parametrize("kind, flags", [("dit", ("--lora", 2)), ("sit", ("--resolution", 12))])
def test_a_fine_tune_teaches_both_students(converted, kind, flags, tmp_path):
    tune(converted, kind, tmp_path / "tuned", *flags)
    students = {"train_speedup.py": "--nfe 1", "train_get.py": "--model GET-Nano --num_pairs 8 --teacher_steps 2"}
    for script, own in students.items():
        out = tmp_path / script.removesuffix(".py")
        run(script, *QUIET, *own.split(), "--teacher", tmp_path / "tuned", "--max_steps", 2, "--output_dir", out)
        side = 8 if kind == "dit" else 12
        assert sample(out, tmp_path, "--num", 3).shape == (3, side, side, 3) and log(out, "loss")[-1] is not None


@pytest.mark.parametrize("kind", ["dit", "sit", "repa"])
def test_a_converted_model_stores_the_rate_of_its_paper_for_its_students(converted, kind):
    assert config(converted / kind)["settings"]["lr"] == 1e-4
