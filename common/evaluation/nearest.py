"""Samples beside the training pictures that are nearest to them: FID rewards a model that has memorised its data."""

import torch
from torch import Tensor

from common import backend, files
from common.errors import progress
from common.evaluation.features import Features
from common.interfaces import Data
from common.logs import grid

SHOWN, _NEIGHBOURS = 16, 5


def write_nearest(samples: Tensor, data: Data, features: Features, batch_size: int, output: files.Output) -> None:
    """A row for each uint8 sample: itself, then its neighbours in the features, from the nearest."""

    def vectors(images: Tensor) -> Tensor:
        with torch.no_grad(), backend.in_full_precision():
            return features.measure(images)[0].cpu()

    def keep(found: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Of distances (samples, n) and their pictures (samples, n, C, H, W), each sample's least."""
        distances, pictures = (torch.cat(side, dim=1) for side in zip(*found, strict=True))
        distances, places = distances.topk(min(_NEIGHBOURS, distances.shape[1]), largest=False)
        return distances, pictures[torch.arange(len(samples))[:, None], places]

    wanted = vectors(samples)
    best: list[tuple[Tensor, Tensor]] = []
    with progress("neighbours", data.size) as bar:
        for _, batch in data.shares(batch_size):
            if batch is not None:
                images = batch.x if batch.x.dtype == torch.uint8 else data.space.codec.draw(batch.x, batch.context)
                distances = torch.cdist(wanted, vectors(images), compute_mode="donot_use_mm_for_euclid_dist")
                best = [keep([*best, (distances, images.expand(len(samples), *images.shape))])]
                bar.update(len(images))
    neighbours = keep([each for share in backend.gather(best) for each in share])[1]
    rows = torch.cat([samples[:, None].expand(-1, -1, neighbours.shape[2], -1, -1), neighbours], dim=1)
    backend.on_main(lambda: output.save_picture(grid(rows.flatten(0, 1), rows.shape[1])))
