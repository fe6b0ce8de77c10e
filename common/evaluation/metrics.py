"""FID, KID, precision, recall and Inception Score, in memory that does not grow with the number of images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

KEPT = 10_000  # feature vectors held for KID, precision and recall
_CHUNK = 1024  # rows of a distance or kernel matrix held at once


@dataclass
class Statistics:
    """The features of a set of images, as a Gaussian. The last three fields describe the file that it was read from."""

    mean: Tensor
    covariance: Tensor
    count: int | None = None
    kept: Tensor | None = None  # a random subset of the feature vectors
    others: dict[str, "Statistics"] = field(default_factory=dict)  # in other features, by the name of their distance
    made_by: tuple[str, str] | None = None  # the network's flags and fingerprint, if the file has them
    has_images: bool = False  # the file holds images too, as ADM's do
    layout: str = ""  # the protocol that the file plainly belongs to


class Accumulator:
    """Takes features in any batches. The result does not depend on how they were batched, up to rounding."""

    def __init__(self, keep: int = KEPT) -> None:
        self.count = 0
        self.keep = keep
        self._random = np.random.default_rng(0)

    def add(self, features: Tensor) -> None:
        x = features.double()
        if not self.count:
            width = x.shape[1]
            self._origin = x[0].clone()  # sums about a typical point lose no precision to a large mean
            self._sum = x.new_zeros(width)
            self._outer = x.new_zeros(width, width)
            self._kept = torch.empty(self.keep, width)
        x = x - self._origin
        self._sum += x.sum(dim=0)
        self._outer.addmm_(x.T, x)
        index = np.arange(self.count, self.count + len(x))  # reservoir sampling
        slots = np.where(index < self.keep, index, self._random.random(len(x)) * (index + 1)).astype(np.int64)
        for row in np.flatnonzero(slots < self.keep):
            self._kept[slots[row]] = features[row]
        self.count += len(x)

    def result(self) -> Statistics:
        mean = self._sum / self.count
        covariance = (self._outer - self.count * torch.outer(mean, mean)) / (self.count - 1)
        return Statistics(mean + self._origin, covariance, self.count, self._kept[: self.count].clone())


def frechet_distance(a: Statistics, b: Statistics) -> float:
    """|mean_a - mean_b|^2 + tr(A + B - 2 (A B)^(1/2)), for the covariances A and B.

    It uses symmetric eigendecompositions in float64, which singular covariances do not trouble.
    """

    def clean(values: Tensor) -> Tensor:  # rounding turns zeros into small numbers, whose roots are not small
        return torch.where(values > values.max() * 1e-14, values, 0.0)

    values, vectors = torch.linalg.eigh(a.covariance)
    root = vectors * clean(values).sqrt()
    cross = clean(torch.linalg.eigvalsh(root.T @ b.covariance @ root)).sqrt().sum()
    return max(0.0, float((a.mean - b.mean).square().sum() + a.covariance.trace() + b.covariance.trace() - 2 * cross))


def frechet_spread(samples: Statistics, reference: Statistics, resamples: int = 16) -> float:
    """The bootstrap std of the Fréchet distance. The samples are resampled, and the reference is held fixed."""
    assert samples.kept is not None and samples.count
    values, vectors = torch.linalg.eigh(reference.covariance)
    kept = (samples.kept - reference.mean) @ vectors  # along these axes, the reference's covariance is diagonal
    random = np.random.default_rng(0)
    distances = []
    for _ in range(resamples):
        x = kept[random.integers(len(kept), size=len(kept))]
        centred = (x - x.mean(dim=0)) / (len(x) - 1) ** 0.5
        y = centred * values.clamp_min(0).sqrt()
        cross = torch.linalg.eigvalsh(y.T @ y if len(y) > y.shape[1] else y @ y.T).clamp_min(0).sqrt().sum()
        distances.append(float(x.mean(dim=0).square().sum() + centred.square().sum() - 2 * cross))
    return float(np.std(distances, ddof=1) * (len(kept) / samples.count) ** 0.5)


def kernel_distance(x: Tensor, y: Tensor) -> float:
    """The unbiased squared MMD with the cubic kernel, over all pairs: what KID's random subsets estimate."""
    x, y = x.double(), y.double()

    def total(a: Tensor, b: Tensor) -> Tensor:
        return torch.stack([(rows @ b.T).div_(a.shape[1]).add_(1).pow_(3).sum() for rows in a.split(_CHUNK)]).sum()

    def within(a: Tensor) -> Tensor:
        diagonal = (a.square().sum(dim=1) / a.shape[1] + 1).pow(3).sum()
        return (total(a, a) - diagonal) / (len(a) * (len(a) - 1))

    return float(within(x) + within(y) - 2 * total(x, y) / (len(x) * len(y)))


def precision_recall(samples: Tensor, reference: Tensor, k: int = 3) -> tuple[float, float]:
    """The share of each set that lies within the other's k-nearest-neighbour balls."""
    centre = reference.mean(dim=0)
    samples, reference = samples - centre, reference - centre

    def distances(a: Tensor, b: Tensor) -> Iterator[Tensor]:
        return (torch.cdist(rows, b) for rows in a.split(_CHUNK))

    def covered(points: Tensor, manifold: Tensor) -> float:
        radii = torch.cat([d.topk(k + 1, largest=False).values[:, -1] for d in distances(manifold, manifold)])
        return float(torch.cat([(d <= radii).any(dim=1) for d in distances(points, manifold)]).double().mean())

    return covered(samples, reference), covered(reference, samples)


class InceptionScore:
    """exp of the mean KL divergence between each image's class probabilities and their mean.

    With `split`, it is the mean over shuffled splits of that many of the `total` images. Taken in order, a split of
    images that are sorted by class would hold few classes, and score far too low.
    """

    def __init__(self, total: int = 0, split: int | None = None) -> None:
        self._split_of = torch.from_numpy(np.random.default_rng(0).permutation(total) // split) if split else None
        self._splits = math.ceil(total / split) if split else 1
        self._count = 0

    def add(self, logits: Tensor) -> None:
        p = logits.double().softmax(dim=1)
        rows = torch.cat([p, torch.xlogy(p, p).sum(dim=1, keepdim=True)], dim=1)
        if not self._count:
            self._sums = rows.new_zeros(self._splits, rows.shape[1])
        splits = torch.zeros(len(p), dtype=torch.long) if self._split_of is None else self._split_of[self._count :]
        self._sums.index_add_(0, splits[: len(p)], rows)
        self._count += len(p)

    def result(self) -> float | None:
        if not self._count:
            return None
        means = self._sums / self._sums[:, :-1].sum(dim=1, keepdim=True)  # each image's probabilities sum to 1
        mean = means[:, :-1]
        negative_entropy = means[:, -1]
        return float((negative_entropy - torch.xlogy(mean, mean).sum(dim=1)).exp().nanmean())
