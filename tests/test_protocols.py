"""Published protocols and their reference files, against torch-fidelity and the recipes written out."""

import collections
import json
import os
import pickle

import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from common.errors import UserError
from common.evaluation import metrics
from common.evaluation.references import read_statistics

import helpers
from helpers import edm2_features, pictures, put

THIRTY = "from common.evaluation import protocols; protocols.SAMPLES = 30"
# clean-fid insists on 2,048 features, whose eigendecompositions take seconds. test_eval.py has those.
NARROW = "from cleanfid.inception_torchscript import InceptionV3W as W; W.forward = lambda self, x: self.base(x)\n"


def run(*argv, before=""):
    return helpers.run(*argv, before=NARROW + before)


def refused(*argv):
    return helpers.refused(*argv, before=NARROW)


def gaussian(features):
    features = np.asarray(features, np.float64)
    return {"mu": features.mean(axis=0), "sigma": np.cov(features.T)}


def distance(x, y):
    """The cross term is a sum of singular values."""
    x, y = (np.asarray(each, np.float64) for each in (x, y))
    a, b = ((each - each.mean(axis=0)) / (len(each) - 1) ** 0.5 for each in (x, y))
    return ((x.mean(0) - y.mean(0)) ** 2).sum() + (a**2).sum() + (b**2).sum() - 2 * scipy.linalg.svdvals(a @ b.T).sum()


def test_every_figure_is_torch_fidelity_s():
    from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc

    torch.manual_seed(0)
    x, y = torch.randn(1500, 24) @ torch.randn(24, 24) / 5 + 0.3, torch.randn(1500, 24)
    sides = [metrics.Accumulator() for _ in range(2)]
    for side, features in zip(sides, (x, y), strict=True):
        side.add(features)
    statistics = (metric_fid.fid_features_to_statistics(each) for each in (x, y))
    theirs = metric_fid.fid_statistics_to_metric(*statistics, verbose=False)["frechet_inception_distance"]
    assert metrics.frechet_distance(*(side.result() for side in sides)) == pytest.approx(theirs, rel=1e-4)

    kid = metric_kid.kid_features_to_metric(x, y, kid_subsets=1, kid_subset_size=1500, verbose=False)
    assert metrics.kernel_distance(x, y) == pytest.approx(kid["kernel_inception_distance_mean"], rel=1e-4)
    covered = metric_prc.prc_features_to_metric(x, y, verbose=False)
    assert metrics.precision_recall(x, y) == pytest.approx((covered["precision"], covered["recall"]), abs=1e-4)

    logits = 6 * F.one_hot(torch.arange(50_000) // 500) + torch.randn(50_000, 100)  # sorted by class, as ours are
    for split, splits in ((None, 1), (5000, 10)):
        score = metrics.InceptionScore(len(logits), split)
        for part in logits.split(777):
            score.add(part)
        theirs = metric_isc.isc_features_to_metric(logits, splits)
        error = 1e-4 + 3 * theirs["inception_score_std"] / splits**0.5
        assert score.result() == pytest.approx(theirs["inception_score_mean"], abs=error)
    assert metric_isc.isc_features_to_metric(logits, 10, shuffle=False)["inception_score_mean"] < score.result() / 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 1)

    def forward(self, x: torch.Tensor):
        return F.adaptive_avg_pool2d(self.conv(x).tanh(), 2).flatten(1)


class StandIn(nn.Module):
    """inception-2015-12-05.pt's interface, resizing and layer names, with small random weights."""

    def __init__(self, middle="mixed_6"):
        super().__init__()
        self.layers = nn.Sequential(collections.OrderedDict([("conv", nn.Conv2d(3, 4, 11, 96)), (middle, Mixed())]))
        self.output = nn.Linear(32, 10)

    def resize(self, x: torch.Tensor):
        theta = torch.eye(2, 3).repeat(x.shape[0], 1, 1)
        theta[:, 0, 2], theta[:, 1, 2] = 1 / x.shape[3] - 1 / 299, 1 / x.shape[2] - 1 / 299
        grid = F.affine_grid(theta, [x.shape[0], 3, 299, 299], align_corners=False)
        return (F.grid_sample(x, grid, padding_mode="border", align_corners=False) - 128) / 128

    def forward(self, x: torch.Tensor, return_features: bool = False):
        return self.layers(self.resize(x))


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A network, two sets of images, and their pooled and spatial features."""
    torch.manual_seed(0)
    folder, network = tmp_path_factory.mktemp("protocols"), StandIn().requires_grad_(False)
    torch.jit.script(network).save(str(folder / "inception.pt"))
    sets = {"folder": folder, "network": network, "flags": ("--inception_file", folder / "inception.pt", "--json")}
    for seed, name in enumerate(("made", "real")):
        images = pictures(30, 16, 3, classes=3 + seed, seed=seed)[0]
        np.savez(folder / f"{name}.npz", images)
        x = torch.from_numpy(images).permute(0, 3, 1, 2).float()
        spatial = network.layers.mixed_6.conv(network.layers.conv(network.resize(x))).permute(0, 2, 3, 1)[..., :7]
        sets[name] = {"images": images, "pooled": network(x), "spatial": spatial.flatten(1)}
    return sets


def test_adm_s_file_gives_its_whole_table(world, tmp_path):
    made, real = world["made"], world["real"]
    spatial = {f"{name}_s": value for name, value in gaussian(real["spatial"]).items()}
    np.savez(tmp_path / "adm.npz", real["images"][:20], **gaussian(real["pooled"]), **spatial)
    command = ("common.eval_fid", world["folder"] / "made.npz", "--ref", tmp_path / "adm.npz", *world["flags"])
    scored = run(*command, "--protocol", "adm")
    result = scored.json
    assert result["fid"] == pytest.approx(distance(made["pooled"], real["pooled"]), rel=1e-3)
    assert result["sfid"] == pytest.approx(distance(made["spatial"], real["spatial"]), rel=1e-3)
    assert (result["precision"], result["recall"]) == metrics.precision_recall(made["pooled"], real["pooled"][:20])
    assert result["inception_score"] > 1 and result["kid"] is None
    assert result["protocol"] == "adm, but with --num 30, not 50000"
    assert run(*command, "--protocol", "adm", before=THIRTY).json == result | {"protocol": "adm"}

    plain = run(*command, "--features", "inception-tf").json
    assert [plain[name] for name in ("protocol", "sfid", "precision", "fid")] == [None] * 3 + [result["fid"]]
    for other in ((), ("--protocol", "clean"), ("--protocol", "adm", "--features", "inception")):
        assert "layout of --protocol adm" in refused(*command, *other)
    np.savez(tmp_path / "bare.npz", **gaussian(real["pooled"]))
    bare = (*command, "--ref", tmp_path / "bare.npz")
    assert "does not say which Inception" in refused(*bare)
    assert run(*bare, "--features", "inception-clean").json["fid"] == run(*bare, "--protocol", "clean").json["fid"]

    torch.jit.script(StandIn("other")).save(str(tmp_path / "lacking.pt"))
    lacking = run(*command, "--protocol", "adm", "--inception_file", tmp_path / "lacking.pt")
    assert lacking.json["sfid"] is None and "mixed_6" in lacking.err


@pytest.fixture(scope="module")
def dinov2(world):
    import transformers

    torch.manual_seed(0)
    settings = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=518)
    model, folder = transformers.Dinov2Model(settings).eval(), world["folder"] / "dinov2"
    nn.init.normal_(model.embeddings.position_embeddings)
    model.save_pretrained(folder)
    scale = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "crop_size": 224}
    put(folder / "preprocessor_config.json", json.dumps(scale).encode())
    return folder


def test_edm2_s_file_gives_both_distances(world, dinov2, tmp_path):
    made, real, folder = world["made"], world["real"], dinov2
    ours, theirs = (
        edm2_features(load_file(folder / "model.safetensors"), each["images"], heads=2) for each in (made, real)
    )
    held = {"num_images": 30, "fid": gaussian(real["pooled"]), "fd_dinov2": gaussian(theirs)}
    reference = put(tmp_path / "edm2.pkl", pickle.dumps(held))
    command = (
        "common.eval_fid",
        world["folder"] / "made.npz",
        "--ref",
        reference,
        "--protocol",
        "edm",
        *world["flags"],
    )
    local = f"import common.evaluation.features as f; f._HUB_IDS['dinov2'] = {str(folder)!r}\n{THIRTY}"
    both = run(*command, before=local).json
    assert both["fid"] == pytest.approx(distance(made["pooled"], real["pooled"]), rel=1e-3)
    assert both["fd_dinov2"] == pytest.approx(distance(ours, theirs), rel=1e-3)
    assert (both["protocol"], both["num_reference"]) == ("edm", 30)
    assert run(*command, "--features", "dinov2", before=local).json["fd_dinov2"] == both["fd_dinov2"]


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_any_pickle_protocol_is_read(version, tmp_path):
    moments = gaussian(np.random.default_rng(0).normal(size=(9, 4)))
    moments["sigma"] = np.asfortranarray(moments["sigma"] + np.triu(np.ones(4))).astype(">f4")
    found = read_statistics(
        str(put(tmp_path / "a.PKL", pickle.dumps({"num_images": np.int64(9), "fid": moments}, version)))
    )
    assert found.count == 9 and (found.mean.numpy() == moments["mu"]).all()
    assert (found.covariance.numpy() == moments["sigma"]).all()


def test_a_pickle_of_anything_else_is_refused_and_not_run(world, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    good = {"fid": gaussian(np.eye(3))}
    for held in (
        good | {"a": Trap()},
        good | {"a": np.array([Trap()])},
        good | {"a": torch.ones(1)},
        [1],
        {"fid": 1},
        {},
    ):
        with pytest.raises(UserError, match="not a reference of edm2's"):
            read_statistics(str(put(tmp_path / "bad.pkl", pickle.dumps(held))))
    put(tmp_path / "bad.pkl", pickle.dumps(Trap()))
    assert "mkdir" in refused("common.eval_fid", world["folder"] / "made.npz", "--ref", tmp_path / "bad.pkl")
    assert not (tmp_path / "ran").exists()


def test_saved_statistics_give_the_same_figures_and_know_their_network(world, tmp_path):
    made, real, saved = world["folder"] / "made.npz", world["folder"] / "real.npz", tmp_path / "saved.npz"
    flags = ("--protocol", "adm", *world["flags"])
    assert run("common.eval_fid", real, "--save_ref", saved, *flags).out == ""
    with np.load(saved) as arrays:
        assert arrays["sigma"] == pytest.approx(gaussian(world["real"]["pooled"])["sigma"], abs=1e-5)
    direct, through = (run("common.eval_fid", made, "--ref", each, *flags) for each in (real, saved))
    assert through.json == direct.json | {"reference": str(saved), "copy_rate": None}
    assert direct.json["sfid"] > 0 and "not one of ADM's files" in direct.json["protocol"]
    assert "--protocol adm" in refused("common.eval_fid", made, "--ref", saved, "--protocol", "clean", *world["flags"])
    assert "an input" in refused("common.eval_fid", made, "--ref", real, "--save_ref", made, *flags)
    again = ("--ref", saved, "--save_ref", tmp_path / "again.npz")
    assert "holds statistics" in refused("common.eval_fid", made, *again, *flags)


def test_a_protocol_draws_classes_at_random(teacher, classifier):
    spy = "import common.generate as g; s = g.samples\n"
    spy += "g.samples = lambda request, *rest, **named: print(request.labels.tolist()) or s(request, *rest, **named)"
    command = ("common.eval_fid", teacher, "--features", classifier, "--num", 90, "--steps", 1)
    ordered, drawn = (
        json.loads(run(*command, *more, before=spy).out.splitlines()[0]) for more in ((), ("--protocol", "edm"))
    )
    assert ordered == sorted(ordered) and drawn != sorted(drawn) and min(np.bincount(drawn, minlength=3)) > 15


def test_samples_with_nan_are_refused_with_their_count(world, tmp_path):
    images = world["made"]["images"][..., 0] / np.float32(255)
    images[[3, 7, 8], 2, 2] = np.nan, np.inf, np.nan
    np.savez(tmp_path / "a.npz", images)
    np.save(tmp_path / "a.npy", images)
    for index, image in enumerate(images):
        (tmp_path / "tiffs").mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"tiffs/{index}.tif")
    for source, count in (("a.npz", "3 of the 30"), ("tiffs", "3 of the 30"), ("a.npy", "all 3 such")):
        assert count in refused("common.eval_fid", tmp_path / source, "--ref", world["folder"] / "real.npz")
