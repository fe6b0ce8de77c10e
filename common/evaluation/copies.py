"""Whether samples are copies of real images. FID rewards a model that has memorised its data.

Images are compared as thumbnails, mirrored too. An image's ratio is its distance to the nearest real image, divided by
its distance to the 32nd nearest. A sample is a copy if its ratio is lower than that of nearly every real image.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import backend, files
from common.data.base import Data
from common.errors import progress
from common.generate.sampling import captioned
from common.interfaces import Batch
from common.logs import grid
from common.rng import random_subset

MAX_SEARCHED = 100_000  # a larger set of real images is searched in a random subset of this size
CANDIDATES = 256  # samples that --nearest looks at
_SHOWN = 16  # of those candidates
_NEIGHBOURS = 5  # shown beside each
_SIDE = 16  # of a thumbnail
_FAR = 32  # the rank of the neighbour in a ratio's denominator
_TESTED = 2000  # samples in a copy rate
_CALIBRATING = 1000  # real images whose ratios set the limit
_QUANTILE = 0.0125  # the share of those that lie below the limit
_DUPLICATE = 0.1  # a ratio below which two real images are the same one


def copy_rate(samples: Tensor, real: Tensor) -> float:
    """The share of `samples` that are copies of `real` images. Both are thumbnails."""
    limit = _ratios(real[random_subset(len(real), _CALIBRATING)], real, among_them=True).quantile(_QUANTILE)
    return float((_ratios(samples[random_subset(len(samples), _TESTED)], real) < limit).double().mean())


def write_nearest(samples: Tensor, data: Data, batch_size: int, output: files.Output) -> None:
    """Write a row for each uint8 sample that is most like a copy: itself, then its neighbours with their distances."""
    real = real_thumbnails(data, batch_size)
    worst = samples[_ratios(thumbnails(samples), real["thumbnails"]).argsort(stable=True)[:_SHOWN]]
    distances, indices = _nearest(thumbnails(worst), real["thumbnails"], _NEIGHBOURS)
    positions = real["positions"][indices]
    local: dict[int, np.ndarray] = {}
    for rows, images in _real_images(data, batch_size):
        local |= {int(rows[i]): images[i].numpy() for i in torch.isin(rows, positions).nonzero()[:, 0]}
    neighbours = {position: image for share in backend.gather(local) for position, image in share.items()}

    cells = []
    captions = []
    for sample, row, gaps in zip(worst, positions.tolist(), distances.tolist(), strict=True):
        cells += [sample, *(torch.from_numpy(neighbours[position]) for position in row)]
        captions += ["sample", *(f"distance {gap:.1f}" for gap in gaps)]
    in_colour = torch.stack([cell.expand(3, -1, -1) for cell in cells])
    backend.on_main(lambda: output.save_image(grid(captioned(in_colour, captions), 1 + positions.shape[1])))


def thumbnails(images: Tensor) -> Tensor:
    """uint8 (N, C, H, W) -> uint8 (N, 3, 16, 16)"""
    small = F.interpolate(images.float(), (_SIDE, _SIDE), mode="bilinear", antialias=True)
    return small.round().to(torch.uint8).expand(-1, 3, -1, -1).contiguous()


def real_thumbnails(data: Data, batch_size: int) -> dict[str, Tensor]:
    """The 'thumbnails' of the searched images, and their 'positions'. Every process must call it, and gets them all."""
    data_key = backend.on_main(data.cache_key)
    name = files.digest(data_key, data.space.codec.image_shape)
    path = files.cache_folder("statistics") / f"thumbnails_{name}.safetensors"
    stored = files.read_tensors(path) if data_key else None
    if all(backend.gather(bool(stored))) and stored:
        return stored[0]
    local = []
    with progress("thumbnails", min(MAX_SEARCHED, data.size or MAX_SEARCHED), delay=2) as bar:
        for rows, images in _real_images(data, batch_size):
            local.append((rows.numpy(), thumbnails(images).numpy()))
            bar.update(len(rows))
    batches = [batch for share in backend.gather(local) for batch in share]
    positions, small = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*batches, strict=True))
    tensors = {"positions": positions.sort().values, "thumbnails": small[positions.argsort()]}
    if data_key and not any(backend.gather(bool(data.skipped))):
        backend.on_main(lambda: files.write_tensors(path, tensors) if files.can_write(path.parent) else None)
    return tensors


def uint8_images(data: Data, batch: Batch) -> Tensor:
    """The images of a batch as it was read, which holds either their pixels or samples in the model's space."""
    return batch.x if batch.x.dtype == torch.uint8 else data.space.codec.to_uint8(batch.x, batch.context)


def _real_images(data: Data, batch_size: int) -> Iterable[tuple[Tensor, Tensor]]:
    """This process's share of the searched images, as batches of (positions, images)."""
    for rows, batch in data.shares(batch_size, min(MAX_SEARCHED, data.size or MAX_SEARCHED), spread=True):
        if batch is not None:
            yield torch.tensor(rows), uint8_images(data, batch)


def _nearest(queries: Tensor, real: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each query's RMS distances, in gray levels, to its `count` nearest in `real`, and the indices of those."""
    plain = queries.flatten(1) - 128.0
    mirrored = queries.flip(-1).flatten(1) - 128.0
    distances = torch.empty(len(queries), 0)
    indices = torch.empty(len(queries), 0, dtype=torch.long)
    for first in range(0, len(real), 4096):
        chunk = real[first : first + 4096].flatten(1) - 128.0
        new = torch.minimum(torch.cdist(plain, chunk), torch.cdist(mirrored, chunk)) / plain.shape[1] ** 0.5
        indices = torch.cat([indices, torch.arange(first, first + len(chunk)).expand(len(queries), -1)], dim=1)
        distances, best = torch.cat([distances, new], dim=1).topk(min(count, indices.shape[1]), largest=False)
        indices = indices.gather(1, best)
    return distances, indices


def _ratios(queries: Tensor, real: Tensor, among_them: bool = False) -> Tensor:
    """Each query's ratio. Queries that are `among_them` are compared with neither themselves nor their duplicates."""
    distances = _nearest(queries, real, _FAR + 1 if among_them else _FAR)[0]
    ratios = distances / distances[:, -1:].clamp_min(1)
    if among_them:
        ratios = ratios.where(ratios > _DUPLICATE, 1.0)
    return ratios.amin(dim=1)
