"""The model against published counts and diffusers; the losses and samplers on Gaussians."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence

from common import generate, layers, migration
from common.codecs import Pixels
from common.convert.pipelines import to_transformer
from common.domains.mri import KSpace
from common.interfaces import Sampling, Space
from common.rng import Rng
from common.schedulers import SAMPLERS
from train_dit import (
    DDPM,
    Config,
    DiT,
    Flow,
    Gaussian,
    LocalSwiGLU,
    PixelDecoder,
    WhitenedDiT,
    make_network,
    make_process,
    preset,
    resolve_settings,
)

from helpers import ROOT, randomize

CPU = torch.device("cpu")
MEAN, STD = 0.7, 0.6  # wide enough that clipping to [-1, 1] would show


def network(cfg, space):
    resolve_settings(cfg, space)
    return make_network(cfg, space)


@pytest.mark.parametrize(
    "name, count", [("S", 32_865_056), ("B", 130_315_808), ("L", 457_840_672), ("XL", 674_834_720)]
)
def test_presets_have_the_published_parameter_counts(name, count):
    with torch.device("meta"):
        model = DiT(
            Config(model=f"DiT-{name}/2", recipe="paper"), Space(Pixels((4, 32, 32)), list(map(str, range(1000))))
        )
    assert sum(p.numel() for p in model.parameters()) == count


def test_the_paper_model_equals_diffusers():
    space = Space(Pixels((4, 12, 12)), list("abc"))
    model = randomize(DiT(Config(model="DiT-3x48x3/2", recipe="paper"), space), 0.2)
    x, t = torch.randn(4, 4, 12, 12), torch.tensor([0, 17, 500, 999])
    ours = model(x, t, torch.tensor([0, 1, 2, 3]), torch.zeros(4, 0))
    theirs = to_transformer(model, space)(x, t, torch.tensor([0, 1, 2, 1000])).sample
    assert ours.std() > 0.5 and (ours - theirs).abs().max() < 1e-4


class Exact(nn.Module):
    """The ideal network for data that is N(MEAN, STD^2)."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.process = cfg, [None]

    def forward(self, x, t, labels, context):
        if self.cfg.recipe == "paper":
            signal = layers.per_sample(self.process[0].signal[t], x)
            a, s = signal.sqrt(), (1 - signal).sqrt()
        else:
            a, s = layers.per_sample(1 - t / 1000, x), layers.per_sample(t / 1000, x)
        clean, noise = (
            MEAN + a * STD**2 * (x - a * MEAN) / (a**2 * STD**2 + s**2),
            s * (x - a * MEAN) / (a**2 * STD**2 + s**2),
        )
        if self.cfg.recipe == "paper":
            return torch.cat([noise, torch.zeros_like(x)], dim=1)
        return clean if self.cfg.prediction == "sample" else noise - clean


FLOW_STEPS = {"euler": 200, "multistep": 40, "shifted": 40, "sde": 200}


def exact_process(**settings):
    cfg, space = Config(**settings), Space(KSpace((8, 8)))
    resolve_settings(cfg, space)
    process = make_process(Exact(cfg), cfg, space)
    process.network.process[0] = process
    return process, space


@pytest.mark.parametrize(
    "settings, sampler, steps",
    [({"prediction": p}, s, n) for p in ("velocity", "sample") for s, n in FLOW_STEPS.items()]
    + [
        ({"recipe": "paper", "beta_schedule": b}, s, n)
        for b in ("linear", "cosine")
        for s, n in (("ddpm", 200), ("ddim", 250), ("dpm", 100))
    ],
)
def test_each_sampler_reproduces_a_gaussian(settings, sampler, steps):
    process, space = exact_process(**settings)
    rng = Rng(0, positions=range(8))
    x = process.generate(rng.normal(2, 48, 48), space.blank(8, CPU), rng, Sampling(steps, 1.0, sampler))
    assert x.mean() == pytest.approx(MEAN, abs=0.015) and x.std() == pytest.approx(STD, abs=0.015)


@pytest.mark.parametrize("time_shift", [-0.5, 0.6, 1.5])
def test_the_shifted_sampler_is_of_second_order_on_its_uneven_grid(time_shift):
    process, space = exact_process(prediction="velocity", time_shift=time_shift)
    noise = Rng(0).normal(2, 8, 8)
    ends = [process.generate(noise, space.blank(1, CPU), Rng(0), Sampling(n, 1.0, "shifted")) for n in (100, 200)]
    coarse, fine = ((end - (MEAN + STD * noise)).norm() for end in ends)  # a Gaussian's flow ends there exactly
    assert coarse / fine > 3.3


def whitened_process(shape):
    """As it is before training, the exact model of a Gaussian whose axes differ in deviation a hundredfold."""
    cfg, space = Config(model="DiT-Nano/2", decoder_width=0), Space(Pixels(shape))
    resolve_settings(cfg, space)
    network, values = make_network(cfg, space), 4 * shape[0]
    axes = torch.linalg.qr(Rng(1).normal(values, values)[0]).Q
    network.gaussian.axes.copy_(axes)
    network.gaussian.variance.copy_(torch.logspace(-3.5, 0.5, values))
    return make_process(network, cfg, space), space


@pytest.mark.parametrize("steps", [2, 3, 8])
def test_the_whitened_sampler_follows_a_gaussian_s_flow_exactly_in_any_number_of_steps(steps):
    process, space = whitened_process((3, 8, 8))
    noise, sampling = Rng(0, positions=range(4)).normal(3, 8, 8), Sampling(steps, 1.0, "whitened")
    made = process.generate(noise, space.blank(4, CPU), Rng(0), sampling)
    axes, s, t = process.network.gaussian.axes, process.network.gaussian.variance, process.times(sampling)[-2]
    deviation = ((1 - t) ** 2 * s + t**2).sqrt()  # of z at the last time. The flow only scales each axis to that
    expected = (1 - t) * s / deviation**2 * deviation * (layers.patchify(noise, 2) @ axes)  # E[x | z]
    assert (layers.patchify(made, 2) @ axes - expected).abs().max() < 1e-4


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 6, 10)])
def test_the_whitened_sampler_solves_the_same_equation_as_euler_s_and_far_sooner(shape):
    process, space = whitened_process(shape)
    randomize(process.network.blocks, 0.1)
    randomize(process.network.output, 0.1)
    layers.zero(process.network.time_embedding[-1])  # at random, it would make the velocity jump about with the time
    noise = Rng(0).normal(*shape)

    def end(steps, sampler):
        with torch.no_grad():
            return process.generate(noise, space.blank(1, CPU), Rng(0), Sampling(steps, 1.0, sampler))

    truth = end(1000, "euler")
    errors = [(end(60, sampler) - truth).norm() / truth.norm() for sampler in ("whitened", "euler")]
    assert errors[0] < min(0.02, errors[1] / 2)


def test_each_sampler_takes_its_own_number_of_steps_unless_told():
    process, space = whitened_process((1, 8, 8))
    asked = [Sampling(), Sampling(sampler="sde"), Sampling(5, sampler="sde")]
    chosen = [generate.resolve(process, space, each) for each in asked]
    assert [(each.sampler, each.steps) for each in chosen] == [("whitened", 8), ("sde", 20), ("sde", 5)]


def test_two_sde_steps_are_ddpm_s_at_the_same_noise_levels():
    from diffusers import DDPMScheduler

    process, space = exact_process(prediction="velocity", time_shift=0.6)
    t, rng = torch.sigmoid(torch.tensor(0.6)), Rng(0, positions=range(2000))
    ours = process.generate(rng.normal(2, 8, 8), space.blank(2000, CPU), rng, Sampling(2, 1.0, "sde"))
    signal = (1 - t) ** 2 / ((1 - t) ** 2 + t**2)
    peer = DDPMScheduler(2, trained_betas=[1 - float(signal), 1 - 1e-6], prediction_type="sample", clip_sample=False)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2000, 2, 8, 8, generator=generator)
    for step in peer.timesteps:
        kept = peer.alphas_cumprod[step].expand(2000)
        clean = process.denoise(x, kept.sqrt(), (1 - kept).sqrt(), torch.zeros(2000).long())
        x = peer.step(clean, step, x, generator=generator).prev_sample
    assert ours.mean() == pytest.approx(x.mean().item(), abs=2e-3)
    assert ours.std() == pytest.approx(x.std().item(), rel=0.01)


def guided_steps(sampling, **settings):
    """For each step, whether the network saw the batch twice."""
    process, space = exact_process(**settings)
    rows = []
    process.network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    process.generate(Rng(0).normal(2, 8, 8), space.blank(1, CPU), Rng(0), sampling)
    return [count == 2 for count in rows]


@pytest.mark.parametrize("sampler, guided", [("euler", 20), ("shifted", 10), ("sde", 10)])
def test_a_run_that_stored_no_interval_guides_its_shifted_steps_that_end_in_light_noise(sampler, guided):
    interval = migration.settings({"beta_schedule": "linear", "sampler": sampler, "time_shift": 0.6})[
        "guidance_interval"
    ]
    found = guided_steps(Sampling(20, 2.0, sampler, interval), prediction="velocity", time_shift=0.6)
    assert found == [False] * (20 - guided) + [True] * guided


@pytest.mark.parametrize("sampler", FLOW_STEPS)
def test_an_interval_guides_the_steps_that_start_inside_it_whatever_the_sampler(sampler):
    found = guided_steps(Sampling(10, 2.0, sampler, (0.25, 0.75)), prediction="velocity", time_shift=0.0)
    assert found == [0.25 < t / 10 < 0.75 for t in range(10, 0, -1)]


def test_a_ddpm_s_interval_is_in_the_same_noise_levels():
    from diffusers import DDIMScheduler

    scheduler = DDIMScheduler(timestep_spacing="trailing")
    scheduler.set_timesteps(20)
    noise_to_signal = (1 / scheduler.alphas_cumprod[scheduler.timesteps] - 1).sqrt()  # a flow's is t / (1 - t)
    expected = ((noise_to_signal > 0.25 / 0.75) & (noise_to_signal < 0.75 / 0.25)).tolist()
    assert guided_steps(Sampling(20, 2.0, "ddim", (0.25, 0.75)), recipe="paper") == expected and 2 < sum(expected) < 18


@pytest.mark.parametrize("channels", [1, 3, 4, 32])
@pytest.mark.parametrize("recipe, sampler", [("modern", s) for s in FLOW_STEPS] + [("paper", s) for s in SAMPLERS])
def test_every_sampler_treats_every_channel_alike(recipe, sampler, channels):
    process, space = exact_process(recipe=recipe, prediction="velocity")
    rng = Rng(0, positions=range(2))
    x = process.generate(rng.normal(channels, 48, 48), space.blank(2, CPU), rng, Sampling(100, 1.0, sampler))
    assert x.mean(dim=(0, 2, 3)).tolist() == pytest.approx([MEAN] * channels, abs=0.04)
    assert x.std(dim=(0, 2, 3)).tolist() == pytest.approx([STD] * channels, abs=0.05)


@pytest.mark.parametrize("sampler", ["shifted", "sde"])
def test_the_samplers_keep_as_much_of_a_gaussian_s_variance_as_the_docs_say(sampler):
    """Each step is linear there, so the figures follow from multiplying out the steps' coefficients."""
    row = re.search(rf"^\| `{sampler}` \|(.*%.*)", (ROOT / "docs/dit.md").read_text(), re.MULTILINE)[1]
    kept = [int(share) / 100 for share in re.findall(r"(\d+)%", row)]
    cfg, space, rng = (
        Config(model="DiT-Nano/1", time_shift=0.6, decoder_width=0),
        Space(Pixels((4, 16, 16))),
        Rng(0, positions=range(16)),
    )
    model = network(cfg, space).eval()  # untrained, it is the exact flow of its Gaussian
    model.gaussian.variance.copy_(torch.tensor([1, 0.3, 0.1, 0.05]) ** 2)
    with torch.no_grad():
        process = make_process(model, cfg, space)
        x = process.generate(rng.normal(4, 16, 16), space.blank(16, CPU), rng, Sampling(20, 1.0, sampler))
    assert (x.var(dim=(0, 2, 3)) / model.gaussian.variance).tolist() == pytest.approx(kept, rel=0.07)


def correlated(count):
    """Patches of 4 values, whose principal axes differ in variance ten thousandfold."""
    random = torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(4, 4, generator=random))[0]
    return torch.randn(count, 1, 4, generator=random) * torch.tensor([2, 0.5, 0.1, 0.02]) @ axes


@pytest.mark.parametrize("t", [0.02, 0.5, 0.95])
def test_the_gaussian_gives_the_least_squares_velocity_and_leaves_a_target_of_unit_variance(t):
    x, gaussian = correlated(100_000), Gaussian(4)
    gaussian.fit(x)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(1))
    z, v = (1 - t) * x + t * noise, noise - x
    _, to_velocity = gaussian(z, torch.full((len(x),), t))
    best = z @ torch.linalg.lstsq(z[:, 0].double(), v[:, 0].double()).solution.float()
    assert (to_velocity(0 * z) - best).norm() < 0.02 * v.norm()
    strays = to_velocity(torch.randn_like(z)) - to_velocity(0 * z)
    assert torch.linalg.svdvals(strays[:, 0]) == pytest.approx(torch.linalg.svdvals((v - best)[:, 0]), rel=0.02)


def test_an_untrained_whitened_network_already_samples_the_covariance_of_the_patches():
    cfg, space, patches = Config(model="DiT-Nano/2", decoder_width=4), Space(Pixels((1, 16, 16))), correlated(10_000)
    space.codec.bounded = False  # as for latents, whose estimates are not clamped
    model, rng = network(cfg, space).eval(), Rng(0, positions=range(32))
    model.gaussian.fit(patches)
    with torch.no_grad():
        x = make_process(model, cfg, space).generate(
            rng.normal(1, 16, 16), space.blank(32, CPU), rng, Sampling(200, 1.0, "shifted")
        )
    ours, theirs = (each.flatten(0, 1).T.cov() for each in (layers.patchify(x, 2), patches))
    assert torch.linalg.eigvals(ours @ theirs.inverse()).real == pytest.approx(torch.ones(4), abs=0.2)


def test_a_token_s_own_variance_gives_the_velocity_of_a_gaussian_with_that_variance():
    x, fitted, wider = correlated(1000), Gaussian(4), Gaussian(4)
    fitted.fit(x), wider.fit(3 * x)
    t = torch.linspace(0.01, 1, len(x))
    scaled = fitted(x, t)[1](0 * x, torch.full_like(x, math.log(9)))
    torch.testing.assert_close(scaled, wider(x, t)[1](0 * x), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 10, 7)])
def test_with_the_decoder_every_estimate_lies_in_the_pixels_range_and_some_on_its_ends(shape):
    model = randomize(network(Config(model="DiT-Nano/4"), space := Space(Pixels(shape))), 0.1)
    z, t = torch.randn(5, *shape), torch.linspace(0.05, 1, 5)
    for v in model(z, 1000 * t, *space.blank(5, CPU)[1:]).chunk(2, dim=1):
        estimate = (z - layers.per_sample(t, z) * v).abs().detach()
        assert estimate.max() == pytest.approx(1, abs=1e-5) and 0.05 < (estimate > 0.9999).float().mean() < 0.95


def test_the_decoder_sees_across_the_edges_of_patches_and_no_further_than_four_pixels():
    decoder, gaussian = randomize(PixelDecoder(1, 4, (3, 4), 8, 4), 0.3), Gaussian(16)
    image = torch.randn(1, 1, 12, 16, requires_grad=True)
    output = decoder(layers.patchify(image, 4), torch.randn(1, 12, 8), torch.randn(1, 8), gaussian, torch.tensor([0.5]))
    layers.unpatchify(output, 4, image.shape)[0, 0, 5, 9].backward()
    assert image.grad[0, 0].nonzero().tolist() == [[row, column] for row in range(1, 10) for column in range(5, 14)]


def test_a_decoder_that_is_added_to_a_trained_network_changes_nothing_at_first():
    space = Space(Pixels((3, 8, 8)))
    space.codec.bounded = False
    trained = randomize(network(Config(model="DiT-Nano/4", decoder_width=0), space), 0.2)
    extended = network(Config(model="DiT-Nano/4", decoder_width=8), space)
    extended.load_state_dict(trained.state_dict(), strict=False)
    inputs = (torch.randn(2, 3, 8, 8), torch.tensor([100, 600]), *space.blank(2, CPU)[1:])
    torch.testing.assert_close(extended(*inputs), trained(*inputs))


def test_internal_guidance_leads_away_from_an_output_that_sees_only_the_first_blocks():
    cfg, space = Config(model="DiT-4x32x2/2", internal_guidance=2.5), Space(Pixels((3, 4, 4)))
    model = randomize(network(cfg, space), 0.2)
    inputs = (torch.randn(2, 3, 4, 4), torch.tensor([100, 600]), *space.blank(2, CPU)[1:])
    final, early = model.train()(*inputs).chunk(2, dim=1)
    assert (final - early).std() > 0.1
    followed = Flow(model.eval(), cfg, space).velocity(inputs[0], inputs[1] / 1000, space.blank(2, CPU))
    assert torch.allclose(followed, 2.5 * final - 1.5 * early, atol=1e-4)
    early.sum().backward()
    assert [bool(block.qkv.weight.grad.any()) for block in model.blocks] == [True, False, False, False]


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16])
def test_only_bf16_narrows_the_stream_and_the_velocity_stays_close(kind):
    cfg, space = Config(model="DiT-4x32x2/2", head_width=8), Space(Pixels((3, 4, 4)))
    model, seen = randomize(WhitenedDiT(cfg, space), 0.1), []
    inputs = (torch.randn(2, 3, 4, 4), torch.tensor([100, 600]), *space.blank(2, CPU)[1:])
    exact = model(*inputs)
    model.blocks[-1].register_forward_hook(lambda _, __, tokens: seen.append(tokens.dtype))
    with torch.autocast("cpu", kind):
        assert (model(*inputs) - exact).norm() < 0.02 * exact.norm()
    assert seen == [kind if kind == torch.bfloat16 else torch.float32]


@pytest.mark.parametrize("mixing", ["hidden", "input"])
def test_the_local_mlp_mixes_a_token_with_its_eight_neighbours_and_no_others(mixing):
    x = torch.randn(1, 4 * 5, 32, requires_grad=True)
    LocalSwiGLU(32, (4, 5), mixing)(x)[0, 1 * 5 + 3].sum().backward()
    reached = x.grad.abs().sum(dim=-1).reshape(4, 5).nonzero().tolist()
    assert reached == [[row, column] for row in (0, 1, 2) for column in (2, 3, 4)]


@pytest.mark.parametrize(
    "shape, patch, shift",
    [((4, 32, 32), 2, 0), ((32, 16, 16), 1, 0.35), ((3, 32, 32), 2, -0.14), ((3, 256, 256), 16, 1.94)],
)
def test_a_large_preset_cuts_common_shapes_as_the_papers_do_and_shifts_time_with_their_size(shape, patch, shift):
    with torch.device("meta"):
        model = network(cfg := Config(model="DiT-B", **preset("DiT-B")), Space(Pixels(shape)))
    assert model.patch == patch and cfg.time_shift == pytest.approx(shift, abs=0.01)


def test_attention_in_bf16_agrees_with_float32():
    q, k, v = torch.randn(3, 2, 30, 2, 8, generator=torch.Generator().manual_seed(0))
    for window in (0, 4, 40):
        low = layers.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), window)
        assert torch.allclose(low.float(), layers.attention(q, k, v, window), atol=0.04)


@pytest.mark.parametrize("settings", [{"prediction": "velocity"}, {"prediction": "sample"}, {"recipe": "paper"}])
def test_denoise_gives_the_posterior_mean_whatever_was_predicted(settings):
    process, _ = exact_process(**settings)
    signal = process.signal[[0, 100, 800]]
    x, alpha, sigma = torch.randn(3, 2, 8, 8), signal.sqrt(), (1 - signal).sqrt()
    a, s = layers.per_sample(alpha, x), layers.per_sample(sigma, x)
    expected = MEAN + a * STD**2 * (x - a * MEAN) / (a**2 * STD**2 + s**2)
    assert torch.allclose(process.denoise(x, alpha, sigma, torch.zeros(3).long()), expected, atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"prediction": "velocity"}, {"prediction": "sample"}, {"recipe": "paper"}, {"recipe": "paper", "loss": "l1"}],
)
def test_the_loss_is_least_at_the_ideal_network(settings):
    process, space = exact_process(**settings)
    batch = space.blank(4000, CPU)._replace(x=MEAN + STD * Rng(1, positions=range(4000)).normal(2, 8, 8))

    def loss(scale, shift):
        with process.network.register_forward_hook(lambda _, __, output: output * scale + shift):
            return process.loss(batch, Rng(0, positions=range(4000)))

    assert loss(1, 0) < min(loss(1.05, 0), loss(0.95, 0), loss(1, 0.05), loss(1, -0.05))


def test_the_variance_loss_is_the_kl_between_two_gaussians():
    from diffusers import DDPMScheduler

    process, scheduler = exact_process(recipe="paper")[0], DDPMScheduler(clip_sample=False)
    torch.manual_seed(0)
    x, noise, guess, v = torch.randn(4, 1, 2, 8, 8)
    for t in (1, 30, 900):
        x_t = scheduler.add_noise(x, noise, torch.tensor([t]))
        true, model = (scheduler.step(e, t, x_t, torch.Generator().manual_seed(0)).prev_sample for e in (noise, guess))
        variances = scheduler._get_variance(t), scheduler._get_variance(t, v, "learned_range")
        expected = kl_divergence(
            Normal(true, variances[0].sqrt()), Normal(model, (variances[1] / 2).exp())
        ).mean() / math.log(2)
        assert process.bound(x, torch.tensor([t]), guess - noise, v) == pytest.approx(expected.item(), rel=5e-3)


def test_the_variance_loss_is_least_at_a_gaussian_s_true_reverse_variance():
    process, t, std = exact_process(recipe="paper")[0], 10, 0.05
    torch.manual_seed(0)
    x, noise = std * torch.randn(1, 1, 400, 400), torch.randn(1, 1, 400, 400)
    signal, before, beta = process.signal[t], process.signal[t - 1], process.betas[t]
    x_t = signal.sqrt() * x + (1 - signal).sqrt() * noise
    error = (1 - signal).sqrt() * x_t / (signal * std**2 + 1 - signal) - noise
    candidates = torch.linspace(-1, 1, 41)
    best = min(candidates, key=lambda v: process.bound(x, torch.tensor([t]), error, v.expand_as(x)).item())
    true = beta * (before * std**2 + 1 - before) / (signal * std**2 + 1 - signal)
    low, high, _ = process.posterior[t]
    assert best == pytest.approx((2 * (true.log() - low) / (high - low) - 1).item(), abs=0.1)


def test_the_last_step_s_chances_of_all_256_levels_add_up_to_one():
    process = DDPM(nn.Identity(), Config(recipe="paper"), Space(Pixels((1, 1, 1))))
    x = torch.linspace(-1, 1, 256).reshape(256, 1, 1, 1)
    for mean in (0.3, 0.999):
        bits = process.bound(x, torch.zeros(256).long(), (x - mean) / process.posterior[0, 2], torch.zeros_like(x))
        assert (2**-bits).sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("recipe", ["modern", "paper"])
@pytest.mark.parametrize("channels", [1, 2, 4, 32])
def test_guidance_moves_every_predicted_channel_and_no_variance(channels, recipe):
    cfg, space = (
        Config(model="DiT-Nano/2", recipe=recipe, decoder_width=0),
        Space(Pixels((channels, 4, 4)), list("abc")),
    )
    process, batch = make_process(randomize(network(cfg, space), 0.2), cfg, space), space.blank(2, CPU)
    x, t = torch.randn(2, channels, 4, 4), torch.tensor([100, 600])
    wanted, free = (process.network(x, t, torch.full((2,), label), batch.context) for label in (0, 3))
    guided = process.predict(x, t, batch, 3.0)
    assert (wanted - free).abs().amax(dim=(0, 2, 3)).min() > 1e-3
    channels *= 2 if recipe == "modern" else 1  # the early output too
    assert torch.allclose(guided[:, :channels], (3 * wanted - 2 * free)[:, :channels], atol=1e-4)
    assert torch.allclose(guided[:, channels:], wanted[:, channels:], atol=1e-5)


@pytest.mark.parametrize("length", [5, 6, 17, 40])
def test_windowed_attention_equals_a_full_mask(length):
    q, k, v = torch.randn(3, 2, length, 2, 8, generator=torch.Generator().manual_seed(0))
    near = (torch.arange(length)[:, None] - torch.arange(length)).abs() <= 4
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), near).transpose(1, 2).flatten(2)
    assert torch.allclose(layers.attention(q, k, v, window=4), expected, atol=1e-5)


@pytest.mark.parametrize("length", [1, 3, 7, 8, 13])
def test_binning_is_adaptive_pooling(length):
    x = torch.randn(2, 3, length)
    torch.testing.assert_close(layers.binned(x, 4, dim=2), F.adaptive_avg_pool1d(x, 4))


def test_rotary_scores_depend_only_on_the_offset():
    q, k = (layers.rotate(x.expand(1, 20, 1, 16), layers.rotary_positions((4, 5), 16)) for x in torch.randn(2, 16))
    scores = (q[0, :, 0] @ k[0, :, 0].T).reshape(4, 5, 4, 5)
    assert torch.allclose(scores[:3, :3, :3, :3], scores[1:, 2:, 1:, 2:], atol=1e-5) and scores.std() > 0.1


@pytest.mark.parametrize("shape, patch", [((1, 28, 28), 7), ((3, 31, 17), 4), ((2, 3, 9), 5)])
def test_patches_come_back_whole_at_any_size(shape, patch):
    x = torch.randn(2, *shape)
    assert torch.equal(layers.unpatchify(layers.patchify(x, patch), patch, shape), x)
