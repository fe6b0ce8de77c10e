"""Running a generator on all processes, so that sample i of a seed is the same at any batch size or process count."""

from collections.abc import Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor

from common import backend
from common.codecs import Latents, fields_of
from common.errors import UserError
from common.interfaces import Batch, Request, Space
from common.rng import Between, Rng


def samples(request: Request, batch_size: int = 64, begin: int = 0) -> Iterator[tuple[Tensor, Batch] | None]:
    """This process's (samples, batch they were made for) in each round, or None when a round has nothing for it."""
    generator, space, labels = request.generator, request.space, request.labels
    device = backend.device_of(generator)
    data = request.inputs if generator.reads_data or space.conditioned else None
    rounds: Iterator[tuple[Sequence[int], Batch | None]]
    if data:
        rounds = data.shares(batch_size, request.num, request.spread or space.conditioned, begin=begin)
    else:
        parts = backend.shares(request.num, batch_size, begin)
        rounds = ((rows, space.blank(len(rows), device) if rows else None) for rows in parts)
    for rows, batch in rounds:
        if batch is None:
            yield None
            continue
        if data:
            batch = data.prepare(batch, device)
        if labels is not None:
            batch = batch._replace(labels=labels[list(rows)].to(device))
        elif not (data and data.space.classes == space.classes):
            batch = batch._replace(labels=(torch.tensor(rows) % max(1, space.num_classes)).to(device))
        rng = Rng(request.seed, "sample", positions=rows, device=device)
        rng = Between(rng, request.towards_next) if request.towards_next else rng
        noise = rng.normal(*batch.x.shape[1:])  # even if it is given, so that later draws stay the same
        noise = noise if request.noise is None else request.noise[list(rows)].to(device)
        with backend.inference():
            made = generator.generate(noise, batch, rng, request.sampling).float()
        backend.flush()
        yield made, batch


def _finite(x: Tensor) -> Tensor:
    if count := len(x) - int(x.isfinite().flatten(1).all(dim=1).sum().cpu()):
        raise UserError(
            f"{count} of a batch of {len(x)} samples are not finite. Try --mixed_precision no, or less guidance."
        )
    return x


def draw(space: Space, x: Tensor, batch: Batch) -> Tensor:
    with backend.inference():
        if isinstance(codec := space.codec, Latents):  # its decoder can overflow too
            x, codec = codec.decode(x), codec.outer
        return codec.draw(_finite(x), batch.context)


def in_units(space: Space, x: Tensor, batch: Batch) -> Tensor:
    """In place of `draw`, for a model of arrays: samples as the user's own."""
    fields = fields_of(space.codec)
    assert fields
    with backend.inference():
        return torch.from_numpy(fields.to_user(_finite(space.codec.decode(x))))


def join(own: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """All processes' rows of each host tensor, in order. Every process must call it."""
    parts = list(filter(None, backend.gather({name: value.numpy() for name, value in (own or {}).items()})))
    return {name: torch.cat([torch.from_numpy(part[name]) for part in parts]) for name in parts[0]} if parts else {}


def pictures(request: Request, batch_size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
    """Each round's uint8 pictures and labels from all processes, in order."""
    for made in samples(request, batch_size):
        if each := join(made and {"images": draw(request.space, *made), "labels": made[1].labels.cpu()}):
            yield each["images"], each["labels"]


def to_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
