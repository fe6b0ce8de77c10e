"""SiD and HSIVI-SM on teachers whose answers are known."""

import json
import shutil
import sys
from functools import partial

import pytest
import torch
from torch import nn

import train_speedup
from common import pretrained
from common.codecs import Pixels
from common.config import parse
from common.interfaces import Space
from common.rng import Rng
from train_speedup import HSIVI, Config, FewStepSampler, LayeredSampler, SiD, noise_in, timesteps, with_limited_guidance

from helpers import (
    NANO,
    QUIET,
    ROOT,
    assert_identical,
    config,
    last,
    refused,
    run,
    sample,
    snapshot,
    tensors,
    write_unet,
)

CPU, SPACE = torch.device("cpu"), Space(Pixels((1,)))
SPEEDUP = ("train_speedup.py", *QUIET, "--method", "hsivi", "--nfe", 3, "--critic_steps", 4)


class Mixture(nn.Module):
    """The exact denoiser of two equal Gaussians at -1 and 1, plus a small network that starts at zero."""

    STD = 0.3
    signal = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0).float()

    def __init__(self):
        super().__init__()
        self.extra = nn.Sequential(nn.Linear(3, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 1))
        nn.init.zeros_(self.extra[-1].weight), nn.init.zeros_(self.extra[-1].bias)

    def denoise(self, x, alpha, sigma, labels, guidance=1.0):
        a, s = alpha[:, None], sigma[:, None]
        variance = a**2 * self.STD**2 + s**2
        centre = torch.tanh(a * x / variance)
        extra = self.extra(3 * torch.stack(torch.broadcast_tensors(x, a, s), dim=-1))[..., 0]
        return centre + a * self.STD**2 * (x - a * centre) / variance + s * extra


def error(sampler):
    """The Wasserstein distance from the mixture."""
    rng = Rng(5, positions=range(20_000))
    x = sampler.generate(rng.normal(1), SPACE.blank(20_000, CPU), rng, sampler.defaults).detach().flatten()
    return (x.sort().values - (rng.normal().sign() + Mixture.STD * rng.normal()).sort().values).abs().mean().item()


def test_the_critic_reaches_the_known_score_and_the_sampler_beats_ddim():
    torch.manual_seed(0)
    cfg = Config(nfe=3, eta=0.8, grid="quadratic", critic_steps=3, guidance=1)
    method = HSIVI(cfg, SPACE, sampler := LayeredSampler(Mixture(), cfg, SPACE), Mixture(), None)
    critic = method.fake_score
    optimizer, sampler_optimizer = (
        torch.optim.Adam(critic.parameters(), 5e-3),
        torch.optim.Adam(sampler.parameters(), 2e-3),
    )

    def train(steps, move_sampler):
        for step in steps:
            rng = Rng(0, step, positions=range(512))
            optimizer.zero_grad()
            method.fake_score_loss(critic, step, rng).backward()
            optimizer.step()
            if move_sampler and step % 3 == 0:
                sampler_optimizer.param_groups[0]["lr"] = 2e-3 * (1501 - step) / 900  # or the two would circle for ever
                sampler_optimizer.zero_grad()
                method.sampler_loss(sampler, step, rng).backward()
                sampler_optimizer.step()

    def critic_error():
        """After two layers, the sampler's density is a mixture of the Gaussians that its chains end in."""
        rng = Rng(1, positions=range(4000))
        _, means, deviations = sampler.roll_out(rng.normal(1), torch.zeros(4000).long(), rng)
        means, s = means[:, 1].detach(), deviations[0, 1].item()
        x = (means + s * rng.normal(1))[:500].requires_grad_()
        score = torch.autograd.grad((-((x - means.T) ** 2) / (2 * s**2)).logsumexp(dim=1).sum(), x)[0]
        alpha, sigma = sampler.alpha[2].expand(500), sampler.sigma[2].expand(500)
        return (
            (noise_in(x, critic(x, alpha, sigma, None), alpha, sigma) + sigma[:, None] * score).square().mean().item()
        )

    before, ddim = critic_error(), error(LayeredSampler(Mixture(), Config(nfe=3, eta=1e-6, grid="quadratic"), SPACE))
    train(range(1, 601), move_sampler=False)
    assert critic_error() < 0.15 * before
    train(range(601, 1501), move_sampler=True)
    assert error(sampler) < 0.5 * ddim


def test_sid_turns_a_blurred_first_guess_into_the_known_mixture():
    """A sample is 16 independent values, since the loss divides by a sample's mean error."""
    torch.manual_seed(0)
    sampler = FewStepSampler(Mixture(), cfg := Config(nfe=2, guidance=1))
    method, before = SiD(cfg, Space(Pixels((16,))), sampler, Mixture(), None), error(sampler)
    critic = method.fake_score
    turns = [
        (torch.optim.Adam(critic.parameters(), betas=(0.0, 0.999)), 9e-3, partial(method.fake_score_loss, critic)),
        (torch.optim.Adam(sampler.parameters(), betas=(0.0, 0.999)), 3e-3, partial(method.sampler_loss, sampler)),
    ]
    for step in range(400):
        for optimizer, lr, loss in turns:
            optimizer.param_groups[0]["lr"] = lr * (1 - step / 400)
            optimizer.zero_grad()
            loss(step, Rng(0, step, positions=range(64))).backward()
            optimizer.step()
    assert error(sampler) < 0.25 * before


@pytest.mark.parametrize(
    "flags, method, nfe",
    [
        ("", "sid", 5), ("--student x", "sid", 1), ("--method hsivi", "hsivi", 5), ("--eta 0.3 --nfe 2", "sid", 2),
        ("--recipe paper", "hsivi", 10),
    ],
)  # fmt: skip
def test_the_method_is_sid_unless_hsivi_is_named(flags, method, nfe, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train_speedup.py", "--output_dir", str(tmp_path), *flags.split()])
    cfg = parse(Config, train_speedup.RECIPES, train_speedup.preset)
    assert (cfg.method, cfg.nfe, cfg.critic_steps == 1) == (method, nfe, method == "sid")


@pytest.mark.parametrize("schedule", ["linear", "squaredcos_cap_v2"])
def test_a_uniform_grid_starts_from_nearly_pure_noise_at_any_nfe(schedule):
    from diffusers import DDPMScheduler

    signal = DDPMScheduler(beta_schedule=schedule).alphas_cumprod
    for nfe in range(1, 16):
        steps = timesteps(Config(nfe=nfe), signal)
        assert signal[steps[0]] < 0.004 and steps[-1] == 0 and len(steps.diff().unique()) == 1


def test_a_limit_on_internal_guidance_interpolates_the_teacher_s_estimates_and_leaves_the_teacher_alone(teacher):
    loaded = pretrained.load(teacher)
    x = Rng(0, positions=range(2)).normal(*loaded.space.shape)
    inputs = (x, torch.full((2,), 0.6), torch.full((2,), 0.8), torch.tensor([0, 1]))
    own = loaded.model.denoise(*inputs)
    at = {limit: with_limited_guidance(loaded.model, limit).denoise(*inputs) for limit in (1.0, 1.3, 5.0, None)}
    assert loaded.model.internal_guidance == 1.6 and not torch.allclose(at[1.0], own, atol=1e-3)
    torch.testing.assert_close(at[1.3], (at[1.0] + own) / 2)
    assert torch.equal(at[5.0], own) and torch.equal(at[None], own)


@pytest.mark.parametrize(
    "flags, limit",
    [("", 1.3), ("--nfe 1", None), ("--method hsivi", 1.3), ("--max_internal_guidance None", None),
     (f"--config {ROOT}/tests/releases/0a4664b/stored/sid/config.json --nfe 5", None)],
)  # fmt: skip
def test_only_new_students_of_several_steps_limit_internal_guidance(flags, limit, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train_speedup.py", "--output_dir", str(tmp_path), *flags.split()])
    assert parse(Config, train_speedup.RECIPES, train_speedup.preset).max_internal_guidance == limit


def test_a_get_goes_on_as_a_student_that_resumes_and_samples_alone(teacher, autoencoder, tmp_path):
    get = ("train_get.py", "--model", "GET-Nano", *QUIET, "--num_pairs", 20, "--teacher_steps", 1, "--max_steps", 9)
    run(*get, "--teacher", teacher, "--start", "noise", "--output_dir", tmp_path / "get")
    first = sample(tmp_path / "get", tmp_path, "--num", 3)
    flags = ("train_speedup.py", *QUIET, "--teacher", teacher, "--student", tmp_path / "get", "--max_steps", 4)
    run(*flags, "--output_dir", tmp_path / "still", "--sampler_lr", 0)
    run(*flags, "--output_dir", tmp_path / "a")
    run(*flags, "--output_dir", tmp_path / "b", "--stop_at", 2)

    write_unet(tmp_path / "unet")
    for change, reason in (
        (("--student", teacher), "no run of train_get.py"), (("--student", autoencoder), "no run of train_get.py"),
        (("--teacher", tmp_path / "unet"), "differs from the teacher"), (("--nfe", 2), "one step"),
        (("--method", "hsivi"), "needs --method sid"),
    ):  # fmt: skip
        assert reason in refused(*flags, *change, "--output_dir", tmp_path / "x")

    shutil.rmtree(tmp_path / "get")
    run(*flags, "--output_dir", tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b")
    moved = last(tmp_path / "a").rename(tmp_path / "moved")
    assert (sample(tmp_path / "still", tmp_path, "--num", 3) == first).all()
    assert (sample(moved, tmp_path, "--num", 3) != first).any()


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("schedule, grid", [("linear", "uniform"), ("linear", "auto"), ("squaredcos_cap_v2", "auto")])
def test_an_untrained_chain_without_noise_is_diffusers_ddim(prediction, schedule, grid, tmp_path):
    from diffusers import DDIMScheduler

    unet, scheduler = write_unet(tmp_path, prediction, schedule)
    teacher, cfg = pretrained.load_teacher(str(tmp_path)), Config(nfe=4, eta=1e-6, grid=grid, from_noise=False)
    expected = [800, 450, 200, 50, 0] if (schedule, grid) == ("linear", "auto") else [800, 600, 400, 200, 0]
    assert timesteps(cfg, teacher.model.signal).tolist() == expected
    sampler, rng = LayeredSampler(teacher.model, cfg, teacher.space), Rng(0, positions=range(2))
    x = noise = rng.normal(3, 8, 8)
    ddim = DDIMScheduler.from_config(scheduler.config)
    for t, following in zip(expected, expected[1:], strict=False):
        ddim.num_inference_steps = 1000 // (t - following)
        ddim.register_to_config(num_train_timesteps=ddim.num_inference_steps * (t - following))  # sets its stride
        x = ddim.step(unet(x, t).sample.detach(), t, x).prev_sample
    ours = sampler.generate(noise, teacher.space.blank(2, CPU), rng, sampler.defaults)
    assert (ours - x).abs().max() < 1e-3 * x.abs().max()


@pytest.mark.parametrize(
    "form, shape",
    [("scalar", (1, 1, 1, 1)), ("pixel", (1, 1, 8, 8)), ("layer", (3, 1, 1, 1)), ("layer_pixel", (3, 1, 8, 8))],
)
def test_each_phase_changes_only_its_own_network(teacher, tmp_path, form, shape):
    spy = """
import common.pretrained as pretrained, common.run, torch
def load(*args, original=pretrained.load_teacher, **options):
    global loaded
    loaded = original(*args, **options)
    return loaded
def close(self, original=common.run.Run._close):
    now, then = loaded.model.state_dict(), pretrained.load(loaded.path).model.state_dict()
    assert all(torch.equal(now[key], then[key]) for key in then)
    original(self)
pretrained.load_teacher, common.run.Run._close = load, close
"""
    flags = (*SPEEDUP, "--teacher", teacher, "--max_steps", 4, "--noise_scale", form, "--save_every", 1, "--keep", 0)
    run(*flags, "--output_dir", tmp_path / "both", before=spy)
    run(*flags, "--output_dir", tmp_path / "critic", "--sampler_lr", 0)
    start, third, fourth, still = (
        tensors(teacher),
        *(tensors(tmp_path / f"both/checkpoints/step_000000{i}") for i in (3, 4)),
        tensors(tmp_path / "critic"),
    )
    assert all(
        torch.equal(third[f"model/phi.denoiser.network.{k[4:]}"], v) for k, v in start.items() if k.startswith("ema/")
    )
    assert all(torch.equal(fourth[key], still[key]) for key in fourth if key.startswith("critic/"))
    for key in ("model/g", "model/phi.denoiser.network.output.weight", "critic/denoiser.network.output.weight"):
        assert not torch.equal(third[key], fourth[key])
    assert fourth["model/g"].shape == shape


def test_a_unet_student_resumes_mid_rollout_and_samples_without_its_teacher(tmp_path):
    write_unet(tmp_path / "unet", "v_prediction", num_class_embeds=2, dropout=0.5)
    flags = (*SPEEDUP, "--teacher", tmp_path / "unet", "--max_steps", 8, "--recipe", "paper")
    run(*flags, "--output_dir", tmp_path / "a")
    run(*flags, "--output_dir", tmp_path / "b", "--stop_at", 6)
    run(*flags, "--output_dir", tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert sample(tmp_path / "unet", tmp_path, "--num", 2, "--steps", 3).shape == (2, 8, 8, 3)
    shutil.rmtree(tmp_path / "unet")
    assert sample(tmp_path / "a", tmp_path, "--num", 2).shape == (2, 8, 8, 3)
    assert "trained for 3" in refused("common.sample", tmp_path / "a", "--out", tmp_path / "x.png", "--steps", 5)


def test_init_from_takes_a_student_of_another_nfe_and_a_changed_teacher_is_refused(images, teacher, tmp_path):
    run(*NANO, "--data", images, "--recipe", "paper", "--max_steps", 2, "--output_dir", tmp_path / "paper")
    flags = (*SPEEDUP, "--teacher", tmp_path / "paper", "--max_steps", 4, "--noise_scale", "layer")
    run(*flags, "--output_dir", tmp_path / "three")
    assert (
        "Reset: g."
        in run(
            *flags, "--output_dir", tmp_path / "two", "--nfe", 2, "--init_from", tmp_path / "three", "--stop_at", 1
        ).err
    )
    key = "phi.denoiser.network.output.weight"
    assert torch.equal(tensors(tmp_path / "two")[f"model/{key}"], tensors(tmp_path / "three")[f"ema/{key}"])
    shutil.rmtree(tmp_path / "paper")
    run(*NANO, "--data", images, "--recipe", "paper", "--max_steps", 3, "--output_dir", tmp_path / "paper")
    before = snapshot(tmp_path / "three")
    assert "--teacher" in refused(*flags, "--output_dir", tmp_path / "three") and snapshot(tmp_path / "three") == before
    assert "few-step" in refused(*SPEEDUP, "--teacher", last(tmp_path / "two"), "--output_dir", tmp_path / "x")


def test_teachers_that_cannot_serve_are_refused_with_the_reason(autoencoder, classifier, tmp_path):
    write_unet(tmp_path / "text")
    (tmp_path / "text/unet/config.json").write_text(
        json.dumps(config(tmp_path / "text/unet") | {"_class_name": "UNet2DConditionModel"})
    )
    for source, reason in (
        (autoencoder, "an autoencoder"),
        (classifier, "no generative model"),
        (tmp_path / "text", "on text"),
    ):
        assert reason in refused(*SPEEDUP, "--teacher", source, "--output_dir", tmp_path / "run")
