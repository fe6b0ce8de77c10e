"""The equilibrium transformer against torchdeq, and its pairs."""

import os
import shutil

import numpy as np
import pytest
import torch

from common import pretrained
from common.backend import tune
from common.codecs import Pixels
from common.data.pairs import open_pairs
from common.errors import UserError
from common.interfaces import Sampling, Space
from common.rng import Rng
from train_get import GET, Config, pair_loss

from helpers import (
    QUIET,
    ROOT,
    assert_identical,
    config,
    last,
    log,
    randomize,
    refused,
    run,
    sample,
    snapshot,
    tensors,
    write_unet,
)

GET_NANO = ("train_get.py", "--model", "GET-Nano", *QUIET, "--max_steps", 2)
COUNTS = {"T/2": 8_492_556, "M/2": 19_079_436, "S/2": 37_042_188, "B/2": 62_010_636, "B/2+": 83_285_004}


@pytest.mark.parametrize("name", COUNTS)
def test_presets_have_the_published_parameter_counts(name):
    with torch.device("meta"):
        model = GET(Config(model=f"GET-{name}"), Space(Pixels((3, 32, 32))))
    assert sum(p.numel() for p in model.parameters()) == COUNTS[name]


def small(**settings):
    cfg = Config(model="GET-Mini/4", iterations=4, **settings)
    model = randomize(GET(cfg, Space(Pixels((3, 8, 8)), list("ab")))).train()
    return model, cfg, torch.randn(2, 3, 8, 8), torch.tensor([0, 1]), torch.randn(2, 4, 128), torch.randn(2, 3, 8, 8)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def test_unrolling_equals_torchdeq_and_checkpointing_changes_no_gradient():
    from torchdeq import get_deq
    from torchdeq.loss import fp_correction

    from common.layers import unpatchify

    model, cfg, noise, labels, start, target = small(gradient_checkpointing=True)
    outputs = model(noise, labels, start, 4)
    ours = gradients(model, pair_loss(outputs, target, cfg, None))

    states = get_deq(f_max_iter=0, grad=4, sup_gap=1)(model.inject(noise, labels)[1], start)[0]
    theirs = [unpatchify(model.decoder(z), 4, (8, 8)) for z in states]
    assert len(theirs) == 4 and all(torch.allclose(a, b, atol=1e-6) for a, b in zip(outputs, theirs, strict=True))
    loss = fp_correction(lambda x, y: (x - y).abs().mean(), (theirs, target), gamma=0.8) / (1 + 0.8 + 0.8**2 + 0.8**3)
    assert ours.abs().max() > 1e-3 and torch.allclose(gradients(model, loss), ours, atol=1e-6)

    tune(model.blocks, cfg)
    assert torch.allclose(
        gradients(model, pair_loss(model(noise, labels, start, 4), target, cfg, None)), ours, atol=1e-7
    )


def test_checkpointing_keeps_only_each_block_s_inputs():
    def kept_per_iteration(checkpointing):
        model, cfg, noise, labels, start, _ = small(gradient_checkpointing=checkpointing)
        tune(model.blocks, cfg)
        sizes = []
        for iterations in (3, 4):
            held = {}
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t, held=held: held.setdefault(t.data_ptr(), t), lambda t: t
            ):
                model(noise, labels, start, iterations)
            sizes.append(sum(t.numel() for t in held.values()))
        return (sizes[1] - sizes[0]) / start.numel()

    assert kept_per_iteration(True) <= 3 and kept_per_iteration(False) > 25


def test_pairs_are_the_teacher_s_samples_and_extend_resume_and_never_mix(teacher, tmp_path):
    pairs = tmp_path / "pairs"
    flags = (*GET_NANO, "--teacher", teacher, "--pairs", pairs, "--teacher_steps", 3, "--guidance", 2)
    run(*flags, "--num_pairs", 600, "--output_dir", tmp_path / "a")
    first = snapshot(pairs)[pairs / "shard_000000.safetensors"]
    run(*flags, "--num_pairs", 1600, "--output_dir", tmp_path / "a", "--max_steps", 3, "--seed", 5, processes=2)
    whole = snapshot(pairs)
    os.truncate(pairs / "shard_000002.safetensors", 500)
    assert "shard_000002" in refused(*GET_NANO, "--pairs", pairs, "--output_dir", tmp_path / "b")
    run(*flags, "--output_dir", tmp_path / "b")
    assert snapshot(pairs)[pairs / "shard_000000.safetensors"] == first
    assert (pairs / "shard_000002.safetensors").read_bytes() == whole[pairs / "shard_000002.safetensors"][1]

    data, held_out = open_pairs(pairs, None)
    assert (data.size, held_out.size) == (1440, 160)
    batch, model = data.head(1440), pretrained.load(teacher).model
    expected = model.generate(batch.context, batch, Rng(0), Sampling(3, 2.0, "whitened", (0, 1))).clamp(-1, 1)
    assert (batch.x - expected).abs().max() < 1e-3 and len(batch.context.unique(dim=0)) == 1440

    write_unet(tmp_path / "unet")
    before = snapshot(pairs)
    for change in (("--guidance", 3), ("--teacher", tmp_path / "unet", "--guidance", 1)):
        assert "never mixed" in refused(*flags, *change, "--output_dir", tmp_path / "c")
    assert snapshot(pairs) == before


def test_a_released_folder_of_pairs_extends_with_its_own_sampler(tmp_path):
    work = shutil.copytree(ROOT / "tests/releases/fbf1690/stored", tmp_path / "work")
    before = open_pairs(work / "get/pairs", None)[0].head(18).x
    flags = ("--teacher", "teacher", "--pairs", "get/pairs", "--guidance", 1.5, "--num_pairs", 40)
    run(*GET_NANO, *flags, "--output_dir", "more", cwd=work)
    after = open_pairs(work / "get/pairs", None)[0]
    assert after.size == 38 and (after.head(18).x - before).abs().max() < 2e-3


@pytest.fixture(scope="module")
def pairs(teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("get")
    run(
        *GET_NANO,
        "--teacher",
        teacher,
        "--num_pairs",
        300,
        "--output_dir",
        folder,
        "--max_steps",
        150,
        "--batch_size",
        16,
        "--eval_every",
        10,
    )
    return folder / "pairs"


def test_the_student_learns_its_pairs_and_steps_sets_its_iterations(pairs, tmp_path):
    errors = log(pairs.parent, "held_out_l1")
    assert errors[-1] < 0.4 * errors[0]
    images = sample(pairs.parent, tmp_path, "--num", 6)
    assert images.reshape(2, 3, -1).mean(axis=(0, 2)) == pytest.approx([40, 125, 210], abs=25)
    assert (sample(pairs.parent, tmp_path, "--num", 6, "--steps", 1) != images).any()
    assert "one-step" in refused(*GET_NANO, "--teacher", pairs.parent, "--output_dir", tmp_path / "x")


RANDOM_PIQ = """
import piq.perceptual, torch, torchvision.models.vgg as vgg
class Small:  # VGG-16's layers with random weights, entered at a tenth of the size to save time
    features = vgg.make_layers(vgg.cfgs["D"])
    features[0].stride = (7, 7)
piq.perceptual.vgg16 = lambda **_: Small
def weights(url, **_):
    if "lpips" in url:
        return [torch.rand(1, n, 1, 1) for n in (64, 128, 256, 512, 512)]
    return {name: torch.rand(1, 1475, 1, 1) / 1475 for name in ("alpha", "beta")}
torch.hub.load_state_dict_from_url = weights
"""


@pytest.fixture(scope="module")
def plain(pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    assert "multiply-adds" in run(*GET_NANO, "--pairs", pairs, "--output_dir", folder, "--log_every", 1).err
    return folder


@pytest.mark.parametrize(
    "flags",
    [("--loss", "l2"), ("--loss", "lpips"), ("--loss", "dists"), ("--solver", "anderson"), ("--solver", "broyden"),
     ("--model", "ViT-Mini"), ("--recipe", "paper")],
)  # fmt: skip
def test_every_loss_solver_and_baseline_takes_effect_and_trains_every_weight(pairs, plain, tmp_path, flags):
    before = RANDOM_PIQ * (flags[1] in ("lpips", "dists"))
    run(*GET_NANO, "--pairs", pairs, "--output_dir", tmp_path, "--log_every", 1, *flags, before=before)
    assert log(tmp_path, "loss") != log(plain, "loss")
    moments = {key: value for key, value in tensors(tmp_path).items() if key.endswith(("momentum", "exp_avg"))}
    weights = [key for key in tensors(tmp_path) if key.startswith("model/")]
    assert len(moments) == len(weights) and [key for key, value in moments.items() if not value.any()] == []


def test_a_student_is_never_scored_with_the_network_in_its_loss(pairs, plain, classifier, tmp_path):
    flags = (*GET_NANO, "--pairs", pairs, "--log_every", 1)
    run(*flags, "--output_dir", tmp_path / "run", "--loss", classifier)
    assert log(tmp_path / "run", "loss")[0] > log(plain, "loss")[0]
    moved = shutil.copytree(last(classifier), tmp_path / "renamed")
    assert "flatter" in refused("common.eval_fid", tmp_path / "run", "--features", moved, "--num", 4)
    assert "flatter" in refused(
        *flags, "--output_dir", tmp_path / "x", "--loss", classifier, "--fid_every", 1, "--features", moved
    )


def published(folder, batch=(), classes=0, files=12):
    torch.manual_seed(0)
    for side in ("latent", "image"):
        (folder / side).mkdir(parents=True)
    for number in range(files):
        noise, label = (
            torch.randn(*batch, 3, 8, 8),
            torch.eye(max(classes, 1))[number % max(classes, 1)].expand(*batch, -1),
        )
        torch.save([noise, label] if classes else noise, folder / f"latent/{number}.pkl")
        torch.save(noise.tanh(), folder / f"image/{number}.pkl")
    return folder


@pytest.mark.parametrize("batch, classes", [((), 0), ((), 4), ((5,), 4)])
def test_the_published_layout_is_matched_by_number_and_trains(tmp_path, batch, classes):
    data, held_out = open_pairs(published(tmp_path / "pairs", batch, classes), None)
    pairs, per_file = data.head(99), int(np.prod(batch))
    assert torch.equal(pairs.x, pairs.context.tanh()) and data.size + held_out.size == 12 * per_file
    assert pairs.labels.tolist() == [row // per_file % max(classes, 1) for row in range(held_out.size, 12 * per_file)]
    run(*GET_NANO, "--pairs", tmp_path / "pairs", "--output_dir", tmp_path / "a")
    run(*GET_NANO, "--pairs", tmp_path / "pairs", "--output_dir", tmp_path / "b", "--num_workers", 2)
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert len(config(last(tmp_path / "a"))["space"]["classes"]) == classes


def test_bad_pairs_are_named_and_nothing_in_them_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = published(tmp_path / "pairs")
    for content in ([torch.zeros(3, 8, 8), Trap()], {"a": 1}, torch.zeros(3, 4, 4)):
        torch.save(content, folder / "latent/5.pkl")
        with pytest.raises(UserError, match="latent/5.pkl"):
            open_pairs(folder, None)
    (folder / "image/10.pkl").unlink()
    assert "latent/10.pkl" in refused(*GET_NANO, "--pairs", folder, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "ran").exists()
