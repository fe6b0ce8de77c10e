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
from common.interfaces import Input

FORMAT_VERSION = 1


def encode_data(
    data: Data, vae: str, script: Sequence[str] = (), keep_pixels: bool = False, draw: bool = False
) -> Data:
    """`data` in the latent space of `vae`: a train_tae.py run or a diffusers autoencoder.

    With `keep_pixels`, a batch's context is the uint8 images that its latents stand for. With `draw`, training
    draws the latents of images from the posterior, where the autoencoder has one.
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
    data.keeps_pixels, data.samples_posterior = (
        keep_pixels,
        draw and data.holds_images and hasattr(codec.model, "moments"),
    )
    pictures = data.view(conditions=None)
    if not isinstance(pictures, Images) or pictures.decoder.crop != "center":
        return data
    if (key := backend.on_main(pictures.cache_key)) and (cache := LatentCache(pictures, key)).complete():
        return data.view(latents=cache, in_memory=False)
    return data


class LatentCache:
    """Those of all `pictures`, in shards that any run with the same images and autoencoder finds again."""

    def __init__(self, pictures: Images, key: str) -> None:
        self.pictures, self.flip = pictures, pictures.decoder.flip
        space, size, draws = pictures.space, pictures.size, pictures.samples_posterior
        per_shard = rows_per_shard(math.prod(space.shape) * (1 + self.flip) * (1 + draws))
        self.manifest = {
            "format_version": FORMAT_VERSION, "data": key, "flip": self.flip,
            "classes": files.digest(space.classes), "codec": space.codec.describe(), "count": size,
            "rows_per_shard": per_shard, **({"moments": True} if draws else {}),
        }  # fmt: skip
        self.store = Store(files.cache_folder("latents") / backend.on_main(self._name), size or 0, per_shard)

    def _name(self) -> str:
        cache, name = files.cache_folder("latents"), files.digest(self.manifest)
        if (cache / name).is_dir():
            return name
        return migration.latent_cache(self.manifest, self.pictures, backend.is_resuming()) or name

    def complete(self) -> bool:
        """Encode what the cache lacks, or return False if it cannot be written."""
        store = self.store
        store.scan_together()
        if todo := backend.on_main(lambda: sorted({*store.missing(), *filter(self._can_be_mended, store.shards)})):
            if not all(backend.gather(files.can_write(store.folder))):
                notice(f"warning: {store.folder} cannot be written, so each batch is encoded when it is needed.")
                return False
            backend.on_main(lambda: files.write_json(store.folder / "latents.json", self.manifest))
            backend.require_shared(store.folder, "GENERATIVE_SCRIPTS_CACHE")
            chunks = ([(row, row) for row in store.rows(shard)] for shard in store.own(todo))
            with contextlib.closing(self.pictures.read_ahead(chunks, self.pictures.size)) as decoded:
                store.fill(todo, lambda rows: self._encode(rows, next(decoded)), "encoding")
            store.scan_together()
        store.check_shared()
        notice(f"Latent cache: {store.folder}")
        return True

    def _can_be_mended(self, shard: int) -> bool:
        """Whether an image that could not be read when the shard was made can be read now."""
        for place in self.store.scan(shard)[1]:
            with contextlib.suppress(Unreadable):
                self.pictures.read(self.store.rows(shard)[place])
                return True
        return False

    def _encode(self, rows: range, readable: dict[int, Example]) -> dict[str, Tensor]:
        """'latents' is (rows, views, C, H, W), the mirrored view second, 2 C if it draws. -1 labels a bad file."""
        blank = Example(np.zeros(self.pictures.decoder.shape, np.uint8), -1)
        examples = [readable.get(row, blank) for row in rows]
        pieces = []
        for first in range(0, len(examples), 32):
            x = backend.to_device(collate(examples[first : first + 32]).x, PartialState().device)
            pieces.append(
                torch.stack([self.pictures.encode(view) for view in (x, x.flip(-1))[: 1 + self.flip]], dim=1).cpu()
            )
        if not (latents := torch.cat(pieces)).isfinite().all():
            raise UserError("--vae gave latents that are not finite. Try --mixed_precision bf16 or no.")
        return {"latents": latents, "labels": torch.tensor([int(example.label) for example in examples])}

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        label = int(self.store.read("labels", record))
        if label < 0:
            raise Unreadable(f"image {record} of {self.pictures.name}", "it was unreadable when the cache was made")
        latents = self.store.read("latents", record)[int(self.flip and chance is not None and chance[0] < 0.5)]
        if self.pictures.keeps_pixels:  # the same chance mirrors the image too
            return Example(latents, label, self.pictures.read(record, chance).x)
        return Example(latents, label)
