"""Between a picture and its k-space."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from common.interfaces import Codec


class KSpace(Codec):
    """The centred orthonormal 2-D Fourier transform, as real and imaginary channels. Magnitudes of 0 to 1 are
    black to white.

    A picture's mean would make the centre of k-space sqrt(H * W) times larger than a pixel, so pictures are shifted
    to [-1, 1] first, which changes only that one entry. The transform keeps white noise white, so diffusion here
    is diffusion on the complex image.
    """

    kind = "kspace"

    def __init__(self, size: Sequence[int]) -> None:
        self.shape, self.image_shape = (2, *size), (1, *size)

    def encode(self, x: Tensor) -> Tensor:
        """From (B, 1, H, W), real or complex. The transform runs on the host, since XLA and mps lack parts of it."""
        image = torch.fft.ifftshift(x[:, 0].cpu(), dim=(-2, -1))
        k = torch.fft.fftshift(torch.fft.fft2(image, norm="ortho"), dim=(-2, -1))
        return torch.stack([k.real, k.imag], dim=1).to(x.device)

    def decode(self, x: Tensor) -> Tensor:
        k = torch.complex(*x.float().cpu().unbind(1))
        image = torch.fft.fftshift(torch.fft.ifft2(torch.fft.ifftshift(k, dim=(-2, -1)), norm="ortho"), dim=(-2, -1))
        return ((image + 1).abs() - 1)[:, None].to(x.device)

    def describe(self) -> dict[str, Any]:
        return {"kind": "kspace", "shape": list(self.shape)}
