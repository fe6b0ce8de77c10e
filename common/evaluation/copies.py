"""Whether samples are copies of real images. FID rewards a model that has memorised its data.

Images are compared as thumbnails, mirrored too. A sample's ratio is its distance to the nearest real image, over
that to the 32nd nearest. It is a copy if that is lower than for nearly any real image among the others.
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

MOST = 100_000  # real images that are searched, as a random part
CANDIDATES, _SHOWN, _NEIGHBOURS = 256, 16, 5  # of --nearest
_SIDE, _FAR = 16, 32
_TESTED, _CALIBRATING, _QUANTILE = 2000, 1000, 0.0125  # samples; real images; their share below the limit
_DUPLICATE = 0.1  # a ratio below which two real images are the same one


def thumbnails(images: Tensor) -> Tensor:
    """uint8 (N, C, H, W) -> uint8 (N, 3, 16, 16)"""
    small = F.interpolate(images.float(), (_SIDE, _SIDE), mode="bilinear", antialias=True)
    return small.round().to(torch.uint8).expand(-1, 3, -1, -1).contiguous()


def uint8_images(data: Data, batch: Batch) -> Tensor:
    return batch.x if batch.x.dtype == torch.uint8 else data.space.codec.to_uint8(batch.x, batch.context)


def _real_images(data: Data, batch_size: int) -> Iterable[tuple[Tensor, Tensor]]:
    """This process's share, with their positions."""
    for rows, batch in data.shares(batch_size, min(MOST, data.size or MOST), spread=True):
        if batch is not None:
            yield torch.tensor(rows), uint8_images(data, batch)


def real_thumbnails(data: Data, batch_size: int) -> dict[str, Tensor]:
    """Their 'positions' in the part, and 'thumbnails'. Every process must call it, and gets all."""
    known, shape = backend.on_main(data.cache_key), data.space.codec.image_shape
    path = files.cache_folder("statistics") / f"thumbnails_{files.digest(known, shape)}.safetensors"
    stored = files.read_tensors(path) if known else None
    if all(backend.gather(bool(stored))) and stored:
        return stored[0]
    own = []
    with progress("thumbnails", min(MOST, data.size or MOST), delay=2) as bar:
        for rows, images in _real_images(data, batch_size):
            own.append((rows.numpy(), thumbnails(images).numpy()))
            bar.update(len(rows))
    pieces = [piece for share in backend.gather(own) for piece in share]
    positions, small = (torch.cat(list(map(torch.from_numpy, side))) for side in zip(*pieces, strict=True))
    found = {"positions": positions.sort().values, "thumbnails": small[positions.argsort()]}
    if known and not any(backend.gather(bool(data.skipped))):
        backend.on_main(lambda: files.write_tensors(path, found) if files.can_write(path.parent) else None)
    return found


def _nearest(queries: Tensor, real: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The RMS distances in gray levels to that many of `real`, from the nearest, and their indices."""
    plain, mirrored = (each.flatten(1) - 128.0 for each in (queries, queries.flip(-1)))
    distances, indices = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
    for first in range(0, len(real), 4096):
        some = real[first : first + 4096].flatten(1) - 128.0
        new = torch.minimum(torch.cdist(plain, some), torch.cdist(mirrored, some)) / plain.shape[1] ** 0.5
        indices = torch.cat([indices, torch.arange(first, first + len(some)).expand(len(queries), -1)], dim=1)
        distances, best = torch.cat([distances, new], dim=1).topk(min(count, indices.shape[1]), largest=False)
        indices = indices.gather(1, best)
    return distances, indices


def _ratios(queries: Tensor, real: Tensor, among_them: bool = False) -> Tensor:
    """Real images that are `among_them` are compared with neither themselves nor their duplicates."""
    distances = _nearest(queries, real, _FAR + among_them)[0]
    ratios = distances / distances[:, -1:].clamp_min(1)
    return (ratios.where(ratios > _DUPLICATE, 1.0) if among_them else ratios).amin(dim=1)


def copy_rate(samples: Tensor, real: Tensor) -> float:
    """The share of copies. Both are thumbnails."""
    limit = _ratios(real[random_subset(len(real), _CALIBRATING)], real, among_them=True).quantile(_QUANTILE)
    return float((_ratios(samples[random_subset(len(samples), _TESTED)], real) < limit).double().mean())


def write_nearest(samples: Tensor, data: Data, batch_size: int, output: files.Output) -> None:
    """A row for each uint8 sample that is most like a copy: itself, then its neighbours with their distances."""
    real = real_thumbnails(data, batch_size)
    worst = samples[_ratios(thumbnails(samples), real["thumbnails"]).argsort(stable=True)[:_SHOWN]]
    distances, indices = _nearest(thumbnails(worst), real["thumbnails"], _NEIGHBOURS)
    positions = real["positions"][indices]
    own: dict[int, np.ndarray] = {}
    for rows, images in _real_images(data, batch_size):
        own |= {int(rows[i]): images[i].numpy() for i in torch.isin(rows, positions).nonzero()[:, 0]}
    found = {position: torch.from_numpy(image) for share in backend.gather(own) for position, image in share.items()}

    cells, captions = [], []
    for sample, row, gaps in zip(worst, positions.tolist(), distances.tolist(), strict=True):
        cells += [each.expand(3, -1, -1) for each in (sample, *map(found.__getitem__, row))]
        captions += ["sample", *(f"distance {gap:.1f}" for gap in gaps)]
    backend.on_main(lambda: output.save_image(grid(captioned(torch.stack(cells), captions), 1 + positions.shape[1])))
