"""Pictures that are stored as one array."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.config import ImageConfig
from common.data.annotations.columns import numbered
from common.data.decoding.decoder import Source
from common.data.decoding.survey import Survey, look_at
from common.data.readers.indexed import Images
from common.errors import UserError
from common.files import Fingerprint, digest


class Arrays(Images):
    key = label_key = ""  # which of an .npz's arrays hold the pictures and the labels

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
        self.array = pixels if pixels.ndim == 4 else pixels[..., None]
        numbers, classes = (None, []) if labels is None or not cfg.conditional else self._classes(labels, cfg)
        self.open(len(pixels), numbers, classes, cfg, train)

    def _classes(self, labels: np.ndarray, cfg: ImageConfig) -> tuple[np.ndarray, list[str]]:
        """From whole numbers, words, or one-hot rows."""
        if labels.ndim == 2 and labels.dtype.kind in "iufb" and labels.shape[1] > 1 and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if labels.shape == self.array.shape[:1] and labels.dtype.kind in "US":
            return numbered([label.strip() or "?" for label in labels.astype(str).tolist()], cfg.known_classes)
        if labels.shape != self.array.shape[:1] or not ((labels >= 0) & (labels < 10**6) & (labels % 1 == 0)).all():
            raise UserError(
                f"{self.paths[-1]} must hold one class number for each of the {len(self.array)} images. "
                "To do without, add --no_conditional."
            )
        return labels.astype(np.int64), [str(label) for label in range(int(labels.max(initial=0)) + 1)]

    def source(self, index: int) -> tuple[Source, str]:
        return np.asarray(self.array[index]), f"{self.name}[{index}]"

    def files(self) -> Sequence[Path]:
        return self.paths

    def identify(self) -> Fingerprint:
        whole = super().identify()  # one file may hold several splits
        return whole._replace(contents={"samples": digest(whole.contents, self.key)})

    def _survey(self, cfg: ImageConfig) -> Survey:
        """All rows have one shape, so only the scale of deep ones needs a look at each."""
        deep = self.array.dtype != np.uint8 and not cfg.value_range
        return look_at(range((len(self.array) if deep else 1) if self.array.size else 0), self.source, deep)

    def _as_stored(self) -> np.ndarray | None:
        pixels = self.array.transpose(0, 3, 1, 2)
        return pixels if pixels.shape[1:] == self.decoder.shape and pixels.dtype == np.uint8 else None


def are_pictures(kind: np.dtype, shape: Sequence[int]) -> bool:
    return kind.kind in "iuf" and len(shape) in (3, 4)
