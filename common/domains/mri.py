"""MRI slices in k-space, from fastMRI's .h5 files. `docs/other-data.md` describes how they are read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import files
from common.config import DataConfig
from common.data.base import Data, Example, Unreadable, choose_size, reason_for
from common.errors import require
from common.interfaces import Codec, Space


class KSpace(Codec):
    """The centred orthonormal 2-D Fourier transform, as real and imaginary channels. Magnitudes of 0 to 1 are
    black to white.

    An image's mean would make the centre of k-space sqrt(H * W) times larger than a pixel, so images are shifted
    to [-1, 1] first, which changes only that one entry. The transform keeps white noise white, so diffusion here
    is diffusion on the complex image.
    """

    kind = "kspace"

    def __init__(self, size: Sequence[int]) -> None:
        self.shape = (2, *size)
        self.image_shape = (1, *size)

    def encode(self, x: Tensor) -> Tensor:
        """Transform real or complex (B, 1, H, W) images. It runs on the host, since XLA and mps lack parts of it."""
        image = torch.fft.ifftshift(x[:, 0].cpu(), dim=(-2, -1))
        k = torch.fft.fftshift(torch.fft.fft2(image, norm="ortho"), dim=(-2, -1))
        return torch.stack([k.real, k.imag], dim=1).to(x.device)

    def decode(self, x: Tensor) -> Tensor:
        k = torch.complex(*x.float().cpu().unbind(1))
        image = torch.fft.fftshift(torch.fft.ifft2(torch.fft.ifftshift(k, dim=(-2, -1)), norm="ortho"), dim=(-2, -1))
        return ((image + 1).abs() - 1)[:, None].to(x.device)

    def describe(self) -> dict[str, Any]:
        return {"kind": "kspace", "shape": list(self.shape)}


def make_codec(shape: Sequence[int]) -> KSpace:
    return KSpace(shape[1:])


# ------------------------------------------------------------------------------------------------------ fastMRI's files


class Slices(Data):
    """The slices of fastMRI's .h5 files, as k-space of one size and scale.

    Little of each file is read at the start. No file stays open, so workers share nothing.
    """

    noun = "MRI slices"
    holds_images = False

    def __init__(self, root: Path, names: list[str], cfg: DataConfig) -> None:
        super().__init__()
        h5py = require("h5py", "Reading MRI files")
        self.name = str(root)
        self.max_skipped = cfg.max_skipped
        self.volumes: list[tuple[Path, tuple[int, int]]] = []  # each file, with the size of its field of view
        counts = []
        for path in (root / name for name in names):
            try:
                with files.retried(h5py.File, path, path, "r") as file:
                    kspace = _checked_kspace(file, path)
                    shown = file["reconstruction_rss"].shape if "reconstruction_rss" in file else kspace.shape
                    self.volumes.append((path, (min(shown[-2], kspace.shape[-2]), min(shown[-1], kspace.shape[-1]))))
                    counts.append(len(kspace))
            except (OSError, ValueError, AttributeError, IndexError, KeyError) as error:
                self.skip(str(path), reason_for(error))
        if not self.volumes:
            raise self.nothing_readable()
        self.refuse_losses(len(self.skipped), len(names))
        self._size = choose_size(cfg.resolution, {(min(view), min(view)) for _, view in self.volumes}, train=True)
        self._firsts = np.cumsum([0, *counts])  # the number of each volume's first slice
        self.size = sum(counts)
        self.space = Space(KSpace(self._size))

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        volume = int(np.searchsorted(self._firsts, record, side="right")) - 1
        path, (height, width) = self.volumes[volume]
        index = record - int(self._firsts[volume])
        try:
            coils = files.retried(_read_slice, path, path, index)
        except (OSError, KeyError) as error:
            raise Unreadable(f"{path} slice {index}", reason_for(error)) from None
        # Crop the image to the wanted aspect, which drops the oversampled readout; then resize it in k-space.
        scale = min(height / self._size[0], width / self._size[1])
        view = (max(1, round(self._size[0] * scale)), max(1, round(self._size[1] * scale)))
        coils = _fit(_centred(coils.reshape(-1, *coils.shape[-2:]), np.fft.ifft2), view)
        coils = _centred(_fit(_centred(coils, np.fft.fft2), self._size), np.fft.ifft2)
        image = coils[0] if len(coils) == 1 else np.sqrt(np.square(np.abs(coils)).sum(axis=0))  # root sum of squares
        peak = np.abs(image).max()
        if not 0 < peak < np.inf:
            raise Unreadable(f"{path} slice {index}", "it is all zeros, or not finite")
        return Example(self.space.codec.encode(torch.from_numpy(2 * image / peak - 1)[None, None])[0].float().numpy())

    def files(self) -> list[Path]:
        return [path for path, _ in self.volumes]


Reader = Slices


def _read_slice(path: Path, index: int) -> np.ndarray:
    import h5py

    with h5py.File(path, "r") as file:
        return file["kspace"][index].astype(np.complex128)


def _centred(x: np.ndarray, function: Any) -> np.ndarray:
    """Apply a 2-D Fourier transform or its inverse, orthonormal and with the origin in the centre."""
    return np.fft.fftshift(function(np.fft.ifftshift(x, axes=(-2, -1)), norm="ortho"), axes=(-2, -1))


def _fit(x: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Crop or zero-pad the last two axes, keeping the entry at n // 2 in the centre."""
    result = np.zeros((*x.shape[:-2], *size), x.dtype)
    kept = [min(old, new) for old, new in zip(x.shape[-2:], size, strict=True)]
    source, target = (
        tuple(slice(n // 2 - k // 2, n // 2 - k // 2 + k) for n, k in zip(shape, kept, strict=True))
        for shape in (x.shape[-2:], size)
    )
    result[..., target[0], target[1]] = x[..., source[0], source[1]]
    return result


def _missing_share(kspace: Any) -> float:
    """Return the share of zeros among the acquired entries, in the central rows of one coil of the middle slice.

    Only zeros between acquired entries count. Those further out are padding or partial Fourier, which do not alias.
    """
    middle = kspace.shape[-2] // 2
    plane = (len(kspace) // 2, 0)[: kspace.ndim - 2]
    acquired = kspace[*plane, max(0, middle - 64) : middle + 64] != 0
    between = np.zeros_like(acquired)
    for axis in (0, 1):
        before = acquired.cumsum(axis)
        between |= (before > 0) & (before < acquired.sum(axis, keepdims=True))
    return (between & ~acquired).sum() / max(1, (between | acquired).sum())


def _checked_kspace(file: Any, path: Path) -> Any:
    """Return an open file's k-space, still unread, or raise a ValueError that says why it cannot be used."""
    if "kspace" not in file:
        if "dataset/xml" in file:
            raise ValueError(
                "it is raw ISMRMRD. With the ismrmrd package, put its lines into 'kspace', as slices x coils x H x W"
            )
        raise ValueError(f"it has no 'kspace', only {list(file)[:5]}. If those are images, save them with numpy.savez")
    kspace = file["kspace"]
    if kspace.dtype.kind != "c" or kspace.ndim not in (3, 4) or not kspace.size:
        raise ValueError(f"'kspace' is {kspace.dtype} {kspace.shape}, not complex slices x [coils x] H x W")
    if kspace.ndim == 4 and kspace.shape[3] < min(kspace.shape[1:3]):
        raise ValueError(
            f"'kspace' is {kspace.shape}, so its coils seem to be on the last axis. Save it as "
            "slices x coils x H x W, with numpy.moveaxis(kspace, -1, 1)"
        )
    if files.retried(_missing_share, path, kspace) > 0.1:
        raise ValueError("its k-space has gaps, so it is undersampled. Use fully sampled scans")
    return kspace
