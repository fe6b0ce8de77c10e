"""Scores, against closed forms, other libraries and brute force."""

import http.server
import os
import shutil
import threading

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import torch
import torch.nn.functional as F
from torch import nn

from common.evaluation import metrics

from helpers import (
    NANO,
    assert_identical,
    config,
    encoded,
    free_port,
    log,
    pictures,
    put,
    refused,
    run,
    sample,
    steps_saved,
    write_folder,
)  # fmt: skip


def statistics(features, batch=97):
    accumulator = metrics.Accumulator()
    for rows in torch.as_tensor(features).split(batch):
        accumulator.add(rows)
    return accumulator.result()


def test_fid_of_two_gaussians_has_its_closed_form():
    random = np.random.default_rng(0)
    (a, b), shift = random.normal(size=(2, 6, 6)), random.normal(size=6)
    first, second = a @ a.T, b @ b.T
    expected = shift @ shift + np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    exact = [metrics.Statistics(torch.tensor(m), torch.tensor(c)) for m, c in ((0 * shift, first), (shift, second))]
    assert metrics.frechet_distance(*exact) == pytest.approx(expected, rel=1e-9)
    drawn = [statistics(1e4 + m + random.normal(size=(100_000, 6)) @ root.T, 5000) for m, root in ((0, a), (shift, b))]
    assert metrics.frechet_distance(*drawn) == pytest.approx(expected, rel=0.02)


def test_the_kept_features_are_bounded_uniform_and_independent_of_batching():
    features = np.arange(50_000.0)[:, None]
    kept, other = statistics(features, 999).kept, statistics(features, 4096).kept
    assert len(kept.unique()) == metrics.KEPT and torch.equal(kept, other)
    assert np.histogram(kept, 5)[0] == pytest.approx([2000] * 5, rel=0.08)


def test_kid_precision_recall_and_inception_score_equal_brute_force():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1100, 5)), 0.5 + 1.5 * random.normal(size=(1200, 5))
    xx, yy, xy = ((a @ b.T / 5 + 1) ** 3 for a, b in ((x, x), (y, y), (x, y)))
    expected = sum(k[~np.eye(len(k), dtype=bool)].mean() for k in (xx, yy)) - 2 * xy.mean()
    assert metrics.kernel_distance(torch.tensor(x), torch.tensor(y)) == pytest.approx(expected)

    def covered(points, manifold):
        radii = scipy.spatial.KDTree(manifold).query(manifold, 4)[0][:, -1]
        return (scipy.spatial.distance.cdist(points, manifold) <= radii).any(axis=1).mean()

    assert metrics.precision_recall(torch.tensor(x), torch.tensor(y)) == pytest.approx((covered(x, y), covered(y, x)))
    score = metrics.InceptionScore()
    score.add(100 * torch.eye(7)[:4].repeat(3, 1))  # sure of each image, and four classes evenly
    assert score.result() == pytest.approx(4)


class StandIn(nn.Module):
    """The interface of inception-2015-12-05.pt, with small random weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 11, 18), nn.Tanh(), nn.AdaptiveAvgPool2d(16), nn.Flatten())
        self.output = nn.Linear(2048, 1008)

    def forward(self, x: torch.Tensor, return_features: bool = False):
        return self.layers((F.interpolate(x, size=[299, 299], mode="bilinear") - 128) / 128)


@pytest.fixture(scope="module")
def inception(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("inception") / "inception-2015-12-05.pt"
    torch.jit.script(StandIn()).save(str(path))
    return path


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    return [write_folder(root / str(seed), pictures(24, 16, 3, classes=2 + seed, seed=seed)[0]) for seed in (0, 1)]


@pytest.mark.parametrize("features, mode", [("inception", "clean"), ("inception-tf", "legacy_tensorflow")])
def test_fid_equals_clean_fid_s_with_the_same_network(inception, folders, features, mode, monkeypatch):
    from cleanfid import fid
    from cleanfid.inception_torchscript import InceptionV3W

    def distance(mu1, sigma1, mu2, sigma2):  # clean-fid's own raises on singular covariances, and on SciPy 1.18
        basis = scipy.sparse.linalg.eigsh(sigma1, 40)[1]  # spans the 24 images
        roots = np.sqrt(np.linalg.eigvals((basis.T @ sigma1 @ basis) @ (basis.T @ sigma2 @ basis)).real.clip(0))
        return (mu1 - mu2) @ (mu1 - mu2) + np.trace(sigma1 + sigma2) - 2 * roots.sum()

    monkeypatch.setattr(fid, "frechet_distance", distance)
    network = InceptionV3W(str(inception.parent), download=False, resize_inside=mode != "clean")
    expected = fid.compute_fid(
        *map(str, folders), mode=mode, custom_feat_extractor=network, device="cpu", num_workers=0, verbose=False
    )
    ours = run(
        "common.eval_fid",
        folders[0],
        "--ref",
        folders[1],
        "--features",
        features,
        "--inception_file",
        inception,
        "--json",
    ).json
    assert ours["fid"] == pytest.approx(expected, rel=1e-4) and expected > 1 and ours["inception_score"] > 1
    assert (ours["num_samples"], ours["num_reference"], ours["features"]) == (24, 24, features)


def test_ten_images_against_themselves_and_one_image(classifier, tmp_path):
    ten, one = (write_folder(tmp_path / str(n), pictures(n)[0]) for n in (10, 1))
    result = run("common.eval_fid", ten, "--ref", ten, "--features", classifier, "--json")
    assert result.json["fid"] < 1e-4 and result.json["precision"] == 1 and "few samples" in result.err
    for source, ref in ((one, ten), (ten, one)):
        assert "at least 2" in refused("common.eval_fid", source, "--ref", ref, "--features", classifier)
    assert "--ref" in refused("common.eval_fid", ten, "--features", classifier)


def test_a_run_scores_as_its_saved_samples_do_on_any_number_of_processes(teacher, classifier, images, tmp_path):
    assert log(classifier, "val_accuracy") == [1]
    flags = ("--features", classifier, "--json", "--mixed_precision", "no", "--batch_size", 4)
    direct = run("common.eval_fid", teacher, "--num", 21, "--labels", 0, 1, 2, *flags).json
    assert (direct["num_samples"], direct["num_reference"], direct["steps"], direct["guidance"]) == (21, 20, 8, 1)
    assert direct["class_agreement"] > 0.9
    np.savez(tmp_path / "samples.npz", sample(teacher, tmp_path, "--num", 21).astype(np.uint8))
    saved = run("common.eval_fid", tmp_path / "samples.npz", "--ref", images, *flags).json
    shared = run(
        "common.eval_fid",
        teacher,
        "--num",
        21,
        "--labels",
        0,
        1,
        2,
        *flags,
        processes=2,
        env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path)},
    ).json
    for name in ("fid", "kid", "precision", "recall"):
        assert saved[name] == pytest.approx(direct[name], rel=1e-2) and shared[name] == pytest.approx(
            direct[name], rel=1e-2
        )


def test_labels_follow_the_class_frequencies():
    from common.codecs import Pixels
    from common.interfaces import Space

    space = Space(Pixels((1, 1, 1)), list("abcd"), [1, 0, 6, 3])
    assert space.labels_at((torch.arange(100) + 0.5) / 100).bincount().tolist() == [10, 0, 60, 30]


def test_statistics_from_a_file_give_fid_alone(folders, classifier, tmp_path):
    np.savez(tmp_path / "zero.npz", mu=np.zeros(128), sigma=np.zeros((128, 128)))
    np.savez(tmp_path / "other.npz", mu=np.zeros(5), sigma=np.eye(5))
    result = run("common.eval_fid", folders[0], "--ref", tmp_path / "zero.npz", "--features", classifier, "--json").json
    assert (
        result["fid"] > 0 and [result[name] for name in ("kid", "precision", "recall", "num_reference")] == [None] * 4
    )
    assert "5 features" in refused(
        "common.eval_fid", folders[0], "--ref", tmp_path / "other.npz", "--features", classifier
    )


def test_cached_statistics_serve_only_the_same_features_size_and_files(folders, classifier, tmp_path):
    ref = shutil.copytree(folders[1], tmp_path / "ref")

    def recomputed(*flags):
        result = run(
            "common.eval_fid",
            folders[0],
            "--ref",
            ref,
            "--features",
            classifier,
            *flags,
            env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path)},
        )
        return "reference:" in result.err

    assert recomputed() and not recomputed()
    assert recomputed("--resolution", 12)
    run(
        "examples/train_classifier.py",
        "--data",
        config(classifier)["data"],
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "other",
    )
    assert recomputed("--features", tmp_path / "other")
    put(ref / "0000.png", encoded(pictures(1, 16, 3, seed=5)[0][0]))
    assert recomputed()
    for file in tmp_path.glob("statistics/*"):
        os.truncate(file, 100)
    assert recomputed()


def test_no_network_and_broken_weights_are_prompt_errors(folders, inception, tmp_path):
    class CutShort(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(b"x" * 10)

    flags, env = ("common.eval_fid", folders[0], "--ref", folders[1]), {"GENERATIVE_SCRIPTS_CACHE": str(tmp_path)}
    with http.server.HTTPServer(("127.0.0.1", 0), CutShort) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        for port in (free_port(), server.server_port):
            local = f"import cleanfid.downloads_helper as d; d.inception_url = 'http://127.0.0.1:{port}/'"
            message = refused(*flags, before=local, env=env)
            assert "--inception_file" in message and "classifier" in message and not list(tmp_path.glob("networks/*"))
    broken = put(tmp_path / "broken.pt", inception.read_bytes()[:999])
    assert str(broken) in refused(*flags, "--inception_file", broken)
    assert "--inception_file" in refused(*flags, "--features", "nobody/nothing")


def test_fid_in_training_is_eval_fid_s_keeps_the_best_and_changes_nothing(images, classifier, tmp_path):
    flags = (*NANO, "--data", images, "--max_steps", 8, "--keep", 1)
    run(*flags, "--output_dir", tmp_path / "plain")
    scored = (*flags, "--output_dir", tmp_path / "run", "--fid_every", 2, "--fid_num", 12, "--features", classifier)
    run(*scored)
    assert_identical(tmp_path / "run", tmp_path / "plain")
    run(*scored, "--max_steps", 12, "--lr", 10, "--lr_schedule", "constant")  # ruins the model
    scores, best = log(tmp_path / "run", "fid"), tmp_path / "run/checkpoints/best"
    assert steps_saved(tmp_path / "run") == [8, 12] and config(best)["step"] == 2 * (np.argmin(scores) + 1) < 12
    again = run(
        "common.eval_fid", best, "--features", classifier, "--num", 12, "--json", "--mixed_precision", "no"
    ).json
    assert again["fid"] == pytest.approx(min(scores), rel=1e-3)


def test_training_data_that_is_gone_is_asked_for(images, classifier, tmp_path):
    run(*NANO, "--data", shutil.copytree(images, tmp_path / "data"), "--max_steps", 1, "--output_dir", tmp_path / "run")
    shutil.rmtree(tmp_path / "data")
    assert "--ref" in refused("common.eval_fid", tmp_path / "run", "--features", classifier)


def test_half_of_a_set_whose_classes_take_turns_scores_as_the_set(classifier, tmp_path):
    dark, bright = np.split(pictures(200, classes=2)[0], 2)
    np.savez(tmp_path / "turns.npz", np.stack([dark, bright], axis=1).reshape(200, 8, 8, 1))  # as common.sample writes
    np.savez(tmp_path / "dark.npz", dark)
    flags = ("--ref", tmp_path / "turns.npz", "--features", classifier, "--num", 100, "--json")
    half, one_class = (
        run("common.eval_fid", tmp_path / name, *flags).json["fid"] for name in ("turns.npz", "dark.npz")
    )
    assert half < one_class / 10
