"""Scores for a model of arrays, where no feature network applies: how each channel compares with the reference's."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from common import backend, generate
from common.data.base import Data
from common.interfaces import Request
from common.logs import exact_mean


def _moments(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, deviation, and correlation between neighbours."""

    def sums(x: Tensor) -> Tensor:
        steps = [x.diff(dim=axis).square().mean(dim=(2, 3)) for axis in (2, 3) if x.shape[axis] > 1] or [
            0 * x[..., 0, 0]
        ]
        return torch.stack([x.mean(dim=(2, 3)), x.square().mean(dim=(2, 3)), torch.stack(steps).mean(dim=0)], dim=1)

    mean, square, step = exact_mean(map(sums, batches))
    variance = (square - mean**2).clamp_min(1e-12)
    return mean, variance.sqrt(), 1 - step / (2 * variance)


def score_arrays(request: Request, reference: Data, batch_size: int) -> dict[str, Any]:
    """The worst channel's errors. Those of the mean and the deviation are in the reference's deviations."""
    decode = backend.inference()(request.space.codec.decode)
    num = request.num
    rounds = generate.samples(dataclasses.replace(request, inputs=reference, spread=True), batch_size)
    mean, std, smooth = _moments(decode(made[0]) for made in rounds if made)
    real_mean, real_std, real_smooth = _moments(
        batch.x for _, batch in reference.shares(batch_size, max(num, 10_000), spread=True) if batch
    )
    errors = {
        "mean_error": (mean - real_mean) / real_std, "deviation_error": std / real_std - 1,
        "correlation_error": smooth - real_smooth,
    }  # fmt: skip
    varies = real_std > 1e-5  # a constant channel is written back as it was
    worst = {name: float((values.abs() * varies).max()) for name, values in errors.items()}
    count = min(num, reference.size or num) if request.generator.reads_data else num
    return worst | {"num_samples": count, "reference": reference.name} | vars(request.sampling)
