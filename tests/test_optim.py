"""Optimizers, schedules, the EMA and the random numbers, against torch and closed forms."""

import copy

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

from common.config import RunConfig
from common.data.loader import indices
from common.optim import EMA, MaskedOptimizer, _orthogonalize, learning_rate, make_optimizer
from common.rng import Rng


def twins():
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in ((8, 24), (8, 24), (16, 8)))
    return model, copy.deepcopy(model)


def same_gradients(ours, theirs, divisor=1.0):
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        a.grad = torch.randn_like(a)
        b.grad = a.grad / divisor


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("name", ["adamw", "amsgrad", "muon"])
def test_updates_equal_torch_s_and_a_masked_one_changes_nothing(name, plain, monkeypatch):
    if plain:  # the path of XLA and mps
        monkeypatch.setattr(MaskedOptimizer, "_fused_adamw", MaskedOptimizer._plain_adamw)
    ours, theirs = twins()
    start = [p.detach().clone() for p in ours.parameters()]
    optimizer = make_optimizer(ours, RunConfig(optimizer=name, lr=0.01, weight_decay=0.1))
    if name == "muon":
        peer = torch.optim.Muon(theirs.parameters(), 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    else:
        peer = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.95), weight_decay=0.1, amsgrad=name == "amsgrad")
    for step in range(6):
        same_gradients(ours, theirs, divisor=1.0 + step)
        if step in (0, 3):
            ours[0].weight.grad[0, 0] = torch.nan
            optimizer.step(divisor=torch.tensor(torch.nan), finite=torch.tensor(False))
        else:
            optimizer.step(divisor=torch.tensor(1.0 + step))
            peer.step()
    for a, b, origin in zip(ours.parameters(), theirs.parameters(), start, strict=True):
        assert (a - b).norm() / (b - origin).norm() < (0.03 if name == "muon" else 1e-4)  # torch's Muon is in bf16


@pytest.mark.parametrize(
    "name, peer, options",
    [
        ("cosine", "CosineAnnealingLR", {"T_max": 30, "eta_min": 1e-4}),
        ("linear", "LinearLR", {"start_factor": 1.0, "end_factor": 1e-4, "total_iters": 30}),
        ("step", "StepLR", {"step_size": 10, "gamma": 0.1}),
        ("restarts", "CosineAnnealingWarmRestarts", {"T_0": 10, "eta_min": 1e-4}),
        ("constant", "ConstantLR", {"factor": 1.0}),
    ],
)
def test_schedules_equal_torch_s_after_the_warm_up(name, peer, options):
    cfg = RunConfig(lr=1.0, min_lr=1e-4, lr_schedule=name, warmup_steps=4, max_steps=34)
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    scheduler, expected = getattr(torch.optim.lr_scheduler, peer)(optimizer, **options), [0.25, 0.5, 0.75, 1.0]
    for _ in range(30):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [learning_rate(step, cfg) for step in range(1, 35)] == pytest.approx(expected)


def test_wsd_is_a_plateau_and_then_a_line_down():
    rates = [learning_rate(step, RunConfig(lr=1.0, warmup_steps=0, max_steps=10)) for step in range(1, 11)]
    assert rates == pytest.approx([1] * 7 + [0.75, 0.5, 0.25])


def test_the_ema_has_the_power_profile_and_forgets_the_initial_weights():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1e6)
    ema = EMA(model, 0.9999)
    for step in range(1, 201):
        model.weight.data.fill_(step)
        ema.update(step)
    weights = np.diff((np.arange(201) / 200) ** ema.power)
    assert ema.model.weight.item() == pytest.approx(weights @ np.arange(1, 201), rel=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_a_row_of_noise_depends_only_on_its_position(seed):
    random = np.random.default_rng(seed)
    shape, rows = random.integers(1, 6, random.integers(0, 3)).tolist(), random.choice(40, 7).tolist()
    whole, part, tail = (Rng(seed, "x", positions=p) for p in (range(40), rows, range(13, 40)))
    for draw in (lambda r: r.normal(*shape), lambda r: r.uniform(*shape), lambda r: r.integers(9, *shape)):
        expected = draw(whole)
        assert torch.equal(draw(part), expected[rows]) and torch.equal(draw(tail), expected[13:])


def test_draws_have_their_distributions_and_are_independent():
    rng = Rng(0, positions=range(200))
    a, b, other = rng.normal(100).flatten(), rng.normal(100).flatten(), rng.at("other").normal(100).flatten()
    assert (
        scipy.stats.kstest(a, "norm").pvalue > 0.01
        and scipy.stats.kstest(rng.uniform(100).flatten(), "uniform").pvalue > 0.01
    )
    assert scipy.stats.chisquare(rng.integers(7, 100).flatten().bincount(minlength=7)).pvalue > 0.01
    assert np.abs(np.corrcoef([a, b, other]) - np.eye(3)).max() < 0.03


@pytest.mark.parametrize("size, batch", [(20, 4), (7, 3), (3, 8)])
def test_each_epoch_holds_every_sample_once(size, batch):
    order = np.concatenate([indices(1, size, first, batch) for first in range(0, size * batch, batch)]).reshape(
        -1, size
    )
    assert (np.sort(order) == np.arange(size)).all() and len(np.unique(order, axis=0)) > 1


@pytest.mark.parametrize("shape", [(12, 12), (12, 40), (50, 16)])
def test_muon_s_iteration_is_its_polynomial_on_the_singular_values(shape):
    torch.manual_seed(0)
    x = torch.randn(3, *shape) * torch.logspace(0, -2, shape[1])
    U, s, V = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    expected = (U * s[:, None] @ V).float()
    assert torch.allclose(_orthogonalize(x), expected, atol=1e-4)
    assert (_orthogonalize(x.bfloat16()) - expected).norm() < 0.08 * expected.norm()


def test_compiled_muon_equals_torch_s_at_its_momentum_and_adamw_takes_its_share_of_the_rate(monkeypatch):
    graphs, compile = [], torch.compile
    tracing = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=tracing, **options))
    monkeypatch.setattr("common.optim._WORTH_COMPILING", 0)
    ours, theirs = (nn.Sequential(blocks, copy.deepcopy(blocks[0])) for blocks in twins())
    start = [p.detach().clone() for p in ours.parameters()]
    optimizer = make_optimizer(ours, RunConfig(lr=0.01, momentum=0.5, adamw_factor=0.25, compile=True))
    muon = torch.optim.Muon(theirs[0].parameters(), 0.01, 0, momentum=0.5, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(theirs[1].parameters(), 0.0025, (0.9, 0.95), weight_decay=0)
    for _ in range(4):
        same_gradients(ours, theirs)
        for each in (optimizer, muon, adamw):
            each.step()
    assert len(graphs) == 6  # three for each of two shapes, and none again at a later step
    for a, b, origin in zip(ours.parameters(), theirs.parameters(), start, strict=True):
        assert (a - b).norm() / (b - origin).norm() < 0.03
