"""Each script's training step beside a baseline, written as that baseline's users would write it.

Ours is the script's own loop, with its data loading, logging and EMA. A baseline's batch is already on the device.
"""

import copy
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_dit
import train_get
import train_speedup
import train_tae
from benchmarks.harness import Row, in_turns, peak_flops, python, race
from common import backend, layers, make_pairs, pretrained
from common.codecs import Pixels
from common.data.base import Data, Example
from common.interfaces import Sampling, Space
from common.optim import make_optimizer
from common.rng import Rng
from common.run import Run

Step = Callable[[], None]


class Synthetic(Data):
    name, size, in_memory = "synthetic", 200_000, True  # too many to be augmented

    def __init__(self, shape: tuple[int, ...], classes: int = 0, pairs: bool = False) -> None:
        super().__init__()
        self.space, self.pairs = Space(Pixels(shape), list(map(str, range(classes)))), pairs
        self.x = np.random.default_rng(0).uniform(-1, 1, (64, *shape)).astype(np.float32)

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        example = Example(self.x[record % 64], record % max(1, self.space.num_classes))
        return example._replace(context=self.x[(record + 1) % 64]) if self.pairs else example


def _stepper(
    run: Run, loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer, after: Step = lambda: None
) -> Step:
    def step() -> None:
        with run.accelerator.autocast():
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        after()

    return step


def _diffusers_loop(run: Run) -> Step:
    from diffusers import DDPMScheduler, DiTTransformer2DModel
    from diffusers.training_utils import EMAModel

    depth, width, heads, patch = train_dit.dimensions(vars(run.cfg)["model"])
    device = run.accelerator.device
    model = DiTTransformer2DModel(heads, width // heads, 4, 8, depth, sample_size=32, patch_size=patch).to(device)
    ema, scheduler, batch = (
        EMAModel(model.parameters()),
        DDPMScheduler(),
        Synthetic((4, 32, 32), 1000).head(run.cfg.batch_size),
    )

    def loss() -> Tensor:
        noise, t = torch.randn_like(batch.x), torch.randint(1000, (len(batch.x),), device=device)
        return F.mse_loss(model(scheduler.add_noise(batch.x, noise, t), t, batch.labels).sample[:, :4].float(), noise)

    return _stepper(run, loss, torch.optim.AdamW(model.parameters(), 1e-4), lambda: ema.step(model.parameters()))


def _bare_loop(run: Run) -> Step:
    cfg: Any = run.cfg
    model = train_dit.DiT(cfg, run.space).to(run.accelerator.device)
    train_dit.tune(model.blocks, cfg)
    batch = Synthetic((4, 32, 32), 1000).head(cfg.batch_size)
    t = torch.full_like(batch.labels, 500)
    return _stepper(
        run, lambda: model(batch.x, t, batch.labels, batch.context).float().square().mean(), make_optimizer(model, cfg)
    )


def dit(on_cpu: bool, turns: int) -> Iterator[Row]:
    data: dict[str, Any] = {"open_data": lambda _: Synthetic((4, 32, 32), 1000)}
    for model, batch in [("DiT-S/4", 16)] if on_cpu else [("DiT-B/2", 128), ("DiT-XL/2", 64)]:
        ours, theirs, run, profile, *_ = race(
            train_dit,
            f"--model {model} --recipe paper --batch_size {batch}",
            _diffusers_loop,
            1 if on_cpu else 10,
            turns,
            **data,
        )
        teraflops = run._reporter.flops * batch / np.median(ours) / 1e12
        rate = f"{teraflops:.3g} TFLOP/s, mixed precision {run.cfg.mixed_precision}"
        yield Row(f"{model} step, batch {batch}", "diffusers, AdamW, EMAModel", ours, theirs, f"{rate}; {profile}")


def overhead(on_cpu: bool, turns: int) -> Iterator[Row]:
    flags = "--model DiT-S/4 --batch_size 16" if on_cpu else "--model DiT-S/2 --batch_size 256"
    ours, theirs, *_ = race(
        train_dit,
        f"{flags} --recipe paper",
        _bare_loop,
        1 if on_cpu else 10,
        turns,
        open_data=lambda _: Synthetic((4, 32, 32), 1000),
    )
    share = np.median(1 - np.divide(theirs, ours))
    yield Row(
        "DiT-S step with data, EMA and logs", "bare forward, backward, update", ours, theirs, f"overhead {share:.1%}"
    )


def tae(on_cpu: bool, turns: int) -> Iterator[Row]:
    name, shape, batch = ("tae_mini", (1, 28, 28), 64) if on_cpu else ("tae_patch16_vocab64_px256", (3, 256, 256), 64)

    def timm_loop(run: Run) -> Step:
        from timm.models.vision_transformer import Block

        cfg: Any = run.cfg
        model, (depth, width, heads, *_) = train_tae.TAE(cfg, run.space), train_tae.PRESETS[name]
        for half in (model.encoder, model.decoder):
            half.blocks = nn.ModuleList(Block(width, heads, qkv_bias=True) for _ in range(depth))
        model, x = model.to(run.accelerator.device), Synthetic(shape).head(batch).x
        return _stepper(run, lambda: F.mse_loss(model(x), x), torch.optim.AdamW(model.parameters(), 1e-4))

    patches: dict[str, Any] = {"open_data": lambda _: Synthetic(shape)}
    ours, theirs, _, profile, *_ = race(
        train_tae, f"--model {name} --recipe paper --batch_size {batch} --eval_every 0", timm_loop, 10, turns, **patches
    )
    yield Row(f"{name} step, batch {batch}", "timm's blocks, AdamW, no EMA", ours, theirs, profile)


def get(on_cpu: bool, turns: int) -> Iterator[Row]:
    batch, data = 2 if on_cpu else 128, Synthetic((3, 32, 32), pairs=True)

    def torchdeq_loop(run: Run) -> Step:
        from diffusers.training_utils import EMAModel
        from torchdeq import get_deq
        from torchdeq.loss import fp_correction

        cfg: Any = run.cfg
        model, pairs = train_get.GET(cfg, run.space).to(run.accelerator.device), data.head(batch)
        deq, ema = get_deq(f_max_iter=0, grad=6, sup_gap=1), EMAModel(model.parameters())

        def loss() -> Tensor:
            h, function = model.inject(pairs.context, pairs.labels)
            outputs = [layers.unpatchify(model.decoder(z), 2, (32, 32)) for z in deq(function, torch.randn_like(h))[0]]
            return fp_correction(F.l1_loss, (outputs, pairs.x))

        return _stepper(run, loss, torch.optim.AdamW(model.parameters(), 1e-4), lambda: ema.step(model.parameters()))

    flags = f"--model GET-T/2 --recipe paper --pairs synthetic --batch_size {batch} --eval_every 0"
    ours, theirs, _, profile, *_ = race(
        train_get, flags, torchdeq_loop, 2 if on_cpu else 10, turns, open_pairs=lambda *_, **__: (data, data)
    )
    yield Row(f"GET-T/2 step, 6 iterations, batch {batch}", "torchdeq, AdamW, EMAModel", ours, theirs, profile)


def speedup(on_cpu: bool, turns: int) -> Iterator[Row]:
    name, batch = ("DiT-Mini", 32) if on_cpu else ("DiT-S/2", 128)

    def fresh_rollouts(run: Run) -> Step:
        cfg: Any = run.cfg
        device, denoiser = run.accelerator.device, pretrained.load_teacher(cfg.teacher).model
        sampler = train_speedup.LayeredSampler(copy.deepcopy(denoiser), cfg, run.space).to(device).requires_grad_()
        fresh = dataclasses.replace(cfg, critic_steps=1)  # a new chain at each call
        method, calls = train_speedup.HSIVI(fresh, run.space, sampler, denoiser, None), [0, 0]
        critic: Any = method.fake_score

        def loss(function: Any, network: nn.Module) -> Tensor:
            calls[0] += 1
            return function(network, calls[0], Rng(0, calls[0], positions=range(batch), device=device))

        adam = functools.partial(torch.optim.Adam, amsgrad=True)
        train_critic = _stepper(run, lambda: loss(method.fake_score_loss, critic), adam(critic.parameters(), 1e-5))
        train_sampler = _stepper(run, lambda: loss(method.sampler_loss, sampler), adam(sampler.parameters(), 1e-6))

        def step() -> None:
            train_critic()
            calls[1] += 1
            if calls[1] % 20 == 0:
                critic.requires_grad_(False)
                train_sampler()
                critic.requires_grad_()

        return step

    with tempfile.TemporaryDirectory() as folder:
        python(*f"train_dit.py --model {name} --max_steps 1 --sample_every 0 --no_compile --output_dir".split(), folder)
        ours, theirs, *_ = race(
            train_speedup, f"--teacher {folder} --recipe paper --batch_size {batch}", fresh_rollouts, 20, min(turns, 3)
        )
    yield Row(f"HSIVI step on {name}, NFE 10, 20 critic steps, batch {batch}", "a fresh rollout per step", ours, theirs)


def lora(on_cpu: bool, turns: int) -> Iterator[Row]:
    for model, batch in (("DiT-6x192x3/4", 64), ("DiT-S/2", 16) if on_cpu else ("DiT-XL/2", 64)):
        with tempfile.TemporaryDirectory() as folder:
            once = f"--model {model} --resolution 32 --max_steps 1 --batch_size 2 --sample_every 0 --no_compile"
            python("train_dit.py", *once.split(), "--output_dir", folder)
            flags = f"--init_from {folder} --batch_size {batch} --augment 0 --dropout 0"
            times = [
                race(train_dit, f"{flags} {more}", None, 3, 1).ours[0] for more in ("", "--lora 8") * min(turns, 3)
            ]
            full, ours = times[::2], times[1::2]
        yield Row(f"`--lora 8` step of {model}, batch {batch}", "a full step", ours, full)


def students(on_cpu: bool, turns: int) -> Iterator[Row]:
    """Beside the time that their matrix products and convolutions would take at the machine's peak."""

    def at_the_peak(measure: str, seconds: list[float], flops: int) -> Row:
        least = flops / peak_flops(backend.connect().device, backend.job.precision != "no")
        return Row(measure, "its FLOPs at the peak", seconds, [least] * len(seconds))

    with tempfile.TemporaryDirectory() as folder:
        once = ["--max_steps", "1", "--sample_every", "0", "--no_compile", "--output_dir"]
        python("examples/train_classifier.py", *once, f"{folder}/classifier")
        for number, model in enumerate(("DiT-Mini", "DiT-6x192x3/4")):
            python("train_dit.py", "--model", model, *once, teacher := f"{folder}/{number}")
            for name, more in (("SiD", ""), ("`--match`", f"--match {folder}/classifier")):
                timing = race(train_speedup, f"--teacher {teacher} --nfe 1 {more}", None, 2, turns, count=True)
                yield at_the_peak(f"{name} step on {model}", timing.ours, timing.flops)

            def pairs(loaded: Any = pretrained.load_teacher(teacher)) -> None:  # noqa: B008
                make_pairs(loaded, Path(tempfile.mkdtemp(dir=folder)), 512, Sampling(), 0)

            yield at_the_peak(f"512 pairs of {model}", in_turns(min(turns, 3), pairs)[0], layers.count_flops(pairs))
