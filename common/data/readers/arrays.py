"""Pictures that are stored as one array."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common import files
from common.config import ImageConfig
from common.data import annotations
from common.data.decoding.decoder import Header, Source
from common.data.readers.indexed import Images
from common.errors import UserError


class Arrays(Images):
    keys: Sequence[str | None] = ()  # which of an .npz's arrays, unless they are the usual ones

    def __init__(
        self,
        name: str,
        paths: Sequence[Path],
        pixels: np.ndarray,
        labels: np.ndarray | None,
        cfg: ImageConfig,
        train: bool,
    ) -> None:
        super().__init__()
        self.name, self.paths = name, paths
        if pixels.ndim == 4 and pixels.shape[1] in (1, 3, 4) and pixels.shape[3] not in (1, 3, 4):
            pixels = pixels.transpose(0, 2, 3, 1)
        if not are_pictures(pixels.dtype, pixels.shape) or pixels.shape[3:] not in ((), (1,), (3,), (4,)):
            raise UserError(
                f"{paths[0]} holds {pixels.dtype} {pixels.shape}. Images are N x H x W, with 1, 3 or 4 channels. "
                "Save other arrays as an .npy."
            )
        self.array, self.parts = pixels if pixels.ndim == 4 else pixels[..., None], range(len(pixels))
        numbers, classes = (None, []) if labels is None or not cfg.conditional else self._classes(labels, cfg)
        self.open(len(pixels), numbers, classes, cfg, train)

    def _classes(self, labels: np.ndarray, cfg: ImageConfig) -> tuple[np.ndarray, list[str]]:
        """From whole numbers, words, or one-hot rows."""
        if labels.ndim == 2 and labels.dtype.kind in "iufb" and labels.shape[1] > 1 and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if labels.shape == self.array.shape[:1] and labels.dtype.kind in "US":
            return annotations.columns.numbered(
                [label.strip() or "?" for label in labels.astype(str).tolist()], cfg.rules
            )
        if labels.shape != self.array.shape[:1] or not ((labels >= 0) & (labels < 10**6) & (labels % 1 == 0)).all():
            raise UserError(
                f"{self.paths[-1]} must hold one class number for each of the {len(self.array)} images. "
                "To do without, add --no_conditional."
            )
        return labels.astype(np.int64), [str(label) for label in range(int(labels.max(initial=0)) + 1)]

    def source(self, index: int) -> tuple[Source, str]:
        return np.asarray(self.array[index]), f"{self.name}[{index}]"

    def peek(self, index: int) -> bytes:
        return self.array[index].tobytes()

    def listing(self) -> str:
        listing = files.digest_listing(self.paths)
        return files.digest(listing, self.keys) if self.keys else listing

    def fingerprint(self) -> str:
        if self.array.dtype != np.uint8:
            return super().fingerprint()
        return files.digest(self.listing(), self.decoder.shape, self.decoder.quick)  # bytes are read by any rules alike

    def _probe(self, count: int, cfg: ImageConfig) -> list[Header]:
        return super()._probe(min(count, 1) if self.array.dtype == np.uint8 else count, cfg) if self.array.size else []

    def _as_stored(self) -> np.ndarray | None:
        pixels = self.array.transpose(0, 3, 1, 2)
        return pixels if pixels.shape[1:] == self.decoder.shape and pixels.dtype == np.uint8 else None


def are_pictures(kind: np.dtype, shape: Sequence[int]) -> bool:
    return kind.kind in "iuf" and len(shape) in (3, 4)
