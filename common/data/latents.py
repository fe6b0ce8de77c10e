"""Training on an autoencoder's latents: from a cache where that is possible, and otherwise encoded on the fly."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from common import backend, files, migration, pretrained
from common.checkpoint import is_ours, open_autoencoder
from common.data import adopt_codec
from common.data.base import Data, Example, Unreadable, collate
from common.data.conditions import refuse_gray_maps
from common.data.images import Images
from common.data.store import Store, rows_per_shard
from common.errors import UserError, notice
from common.interfaces import Input, VariationalAutoencoder

FORMAT_VERSION = 1


def encode_data(
    data: Data, vae: str, script: Sequence[str] = (), keep_pixels: bool = False, draw: bool = False
) -> Data:
    """Returns `data` in the latent space of `vae`, which is a train_tae.py run or a diffusers autoencoder.

    With `keep_pixels`, `batch.pixels` holds the uint8 images that the latents stand for. With `draw`, training
    samples the latents of images from the posterior, where the autoencoder has one.
    """
    if not (data.space.codec.bounded or data.space.kind == "arrays"):
        raise UserError("--vae encodes images or arrays. It does not combine with beatmaps or k-space.")
    vae = backend.kept_copy("vae", vae, "autoencoder")
    folder = pretrained.locate(vae, "--vae", kept=True)
    if data.space.kind == "arrays" and not is_ours(folder):
        raise UserError(
            f"--vae {vae} encodes images, and {data.name} holds arrays. Latents that were made elsewhere are not "
            "read: give their images as --data, and they are encoded once and cached."
        )
    codec = open_autoencoder(folder, data.space.shape, script, PartialState().device)
    adopt_codec(data, codec, "--vae")
    data.space.inputs.append(Input("vae", name=vae, folder=folder))  # the codec has its fingerprint
    refuse_gray_maps(data.space)
    notice(f"Latents: {'x'.join(map(str, codec.shape))}.")
    data.keeps_pixels = keep_pixels
    data.samples_posterior = draw and data.holds_images and isinstance(codec.model, VariationalAutoencoder)

    images = data.view(conditions=None)
    if not isinstance(images, Images) or images.decoder.crop != "center":
        return data
    key = backend.on_main(images.cache_key)
    if not key:
        return data
    cache = LatentCache(images, key)
    return data.view(latents=cache, in_memory=False) if cache.complete() else data


class LatentCache:
    """The latents of all `images`, in shards that any run with the same images and autoencoder finds again."""

    def __init__(self, images: Images, key: str) -> None:
        self.images = images
        self.flip = images.decoder.flip
        floats_per_row = math.prod(images.space.shape)
        if self.flip:
            floats_per_row *= 2
        if images.samples_posterior:
            floats_per_row *= 2
        per_shard = rows_per_shard(floats_per_row)
        self.manifest = {
            "format_version": FORMAT_VERSION,
            "data": key,
            "flip": self.flip,
            "classes": files.digest(images.space.classes),
            "codec": images.space.codec.describe(),
            "count": images.size,
            "rows_per_shard": per_shard,
        }
        if images.samples_posterior:
            self.manifest["moments"] = True
        self.store = Store(files.cache_folder("latents") / backend.on_main(self._name), images.size or 0, per_shard)

    def _name(self) -> str:
        name = files.digest(self.manifest)
        if (files.cache_folder("latents") / name).is_dir():
            return name
        return migration.latent_cache(self.manifest, self.images, backend.is_resuming()) or name

    def complete(self) -> bool:
        """Encodes what the cache lacks, or returns False if it cannot be written."""
        store = self.store
        store.scan_together()
        todo = backend.on_main(lambda: sorted({*store.missing(), *filter(self._can_be_mended, store.shards)}))
        if todo:
            if not all(backend.gather(files.can_write(store.folder))):
                notice(f"warning: {store.folder} cannot be written, so each batch is encoded when it is needed.")
                return False
            backend.on_main(lambda: files.write_json(store.folder / "latents.json", self.manifest))
            backend.require_shared(store.folder, "GENERATIVE_SCRIPTS_CACHE")
            chunks = ([(row, row) for row in store.rows(shard)] for shard in store.share_of(todo))
            with contextlib.closing(self.images.read_ahead(chunks, self.images.size)) as decoded:
                store.fill(todo, lambda rows: self._encode(rows, next(decoded)), "encoding")
            store.scan_together()
        store.check_shared()
        notice(f"Latent cache: {store.folder}")
        return True

    def _can_be_mended(self, shard: int) -> bool:
        """Whether an image that could not be read when the shard was made can be read now."""
        _, unreadable = self.store.scan(shard)
        for position in unreadable:
            with contextlib.suppress(Unreadable):
                self.images.read(self.store.rows(shard)[position])
                return True
        return False

    def _encode(self, rows: range, readable: dict[int, Example]) -> dict[str, Tensor]:
        """Returns the tensors of one shard, in which the label -1 marks an unreadable image.

        'latents' is (rows, 1, C, H, W), or with flips (rows, 2, C, H, W) with the mirrored image second. Where training
        samples the posterior, there are 2 C channels: the mean, and then the std.
        """
        blank = Example(np.zeros(self.images.decoder.shape, np.uint8), -1)
        examples = [readable.get(row, blank) for row in rows]
        pieces = []
        for first in range(0, len(examples), 32):
            x = backend.to_device(collate(examples[first : first + 32]).x, PartialState().device)
            versions = [x, x.flip(-1)] if self.flip else [x]
            pieces.append(torch.stack([self.images.encode(version) for version in versions], dim=1).cpu())
        latents = torch.cat(pieces)
        if not latents.isfinite().all():
            raise UserError("--vae gave latents that are not finite. Try --mixed_precision bf16 or no.")
        return {"latents": latents, "labels": torch.tensor([int(example.label) for example in examples])}

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        label = int(self.store.read("labels", record))
        if label < 0:
            raise Unreadable(f"image {record} of {self.images.name}", "it was unreadable when the cache was made")
        is_mirrored = self.flip and chance is not None and chance[0] < 0.5
        latents = self.store.read("latents", record)[int(is_mirrored)]
        if self.images.keeps_pixels:  # the same chance mirrors the image too
            return Example(latents, label, self.images.read(record, chance).x)
        return Example(latents, label)
