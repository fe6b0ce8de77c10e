"""The standard parts of a transformer: patches, positions, attention, norms and MLPs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# -------------------------------------------------------------------------------------------------------------- patches


def patch_grid(shape: Sequence[int], patch: int) -> tuple[int, int]:
    """Returns the rows and columns of patches that cover a (C, H, W) shape."""
    return math.ceil(shape[-2] / patch), math.ceil(shape[-1] / patch)


def suitable_patch(shape: Sequence[int], width: int, tokens: int = 0) -> int:
    """Returns a patch size that cuts a (C, H, W) shape into about `tokens` patches.

    With `tokens=0` it aims at 16, or at 64 if one of 16 patches would hold more values than the network's `width`.
    """
    channels, rows, columns = shape
    patch = math.ceil(math.sqrt(rows * columns / (tokens or 16)))
    if tokens or channels * patch**2 <= width:
        return patch
    return math.ceil(math.sqrt(rows * columns / 64))


def patchify(x: Tensor, patch: int) -> Tensor:
    """Cuts (B, C, H, W) into (B, patches, patch * patch * C). A side that the patch does not divide is padded."""
    rows, columns = patch_grid(x.shape, patch)
    if (rows * patch, columns * patch) != x.shape[2:]:
        x = F.pad(x, (0, columns * patch - x.shape[3], 0, rows * patch - x.shape[2]))
    x = x.unflatten(3, (columns, patch)).unflatten(2, (rows, patch))
    return x.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(tokens: Tensor, patch: int, shape: Sequence[int]) -> Tensor:
    """Undoes `patchify`, and crops the result to the height and width that end `shape`."""
    rows, columns = patch_grid(shape, patch)
    x = tokens.unflatten(2, (patch, patch, -1)).unflatten(1, (rows, columns)).permute(0, 5, 1, 3, 2, 4)
    return x.flatten(4).flatten(2, 3)[..., : shape[-2], : shape[-1]]


def on_grid(convolution: nn.Module, grid: Sequence[int], x: Tensor) -> Tensor:
    """Applies a 2-D convolution to the last tokens of (B, tokens, width), laid out as `grid`.

    Any tokens before them, such as a caption's, have no neighbours and pass unchanged.
    """
    words = x.shape[1] - math.prod(grid)
    patches = x[:, words:] if words else x
    feature_map = patches.unflatten(1, grid).permute(0, 3, 1, 2)  # (B, width, *grid)
    patches = convolution(feature_map).permute(0, 2, 3, 1).flatten(1, 2)
    return torch.cat([x[:, :words].to(patches.dtype), patches], dim=1) if words else patches


def binned(x: Tensor, bins: int, dim: int) -> Tensor:
    """Averages the axis `dim` into `bins` bins, as adaptive average pooling does.

    On a Mac or a TPU, torch's own works only for sizes that divide.
    """
    length = x.shape[dim]
    spans = [(i * length // bins, math.ceil((i + 1) * length / bins)) for i in range(bins)]
    return torch.stack([x.narrow(dim, start, end - start).mean(dim) for start, end in spans], dim)


# ------------------------------------------------------------------------------------------------------------ positions


def sinusoid(values: Tensor, features: int, divisor: int = 0) -> Tensor:
    """Embeds values of shape (...) as (..., features): cosines, and then sines.

    The frequencies are 10,000^(-i / divisor). Without a `divisor`, they go from 1 down to just 1/10,000.
    """
    half = features // 2
    frequencies = torch.exp(-math.log(10_000) * torch.arange(half, device=values.device) / (divisor or half - 1))
    angles = values.float()[..., None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _grid_angles(grid: Sequence[int], per_axis: int, base: float) -> list[Tensor]:
    frequencies = base ** -(torch.arange(per_axis, dtype=torch.float64) / per_axis)
    axes = torch.meshgrid(*(torch.arange(size, dtype=torch.float64) for size in grid), indexing="ij")
    return [axis.reshape(-1, 1) * frequencies for axis in axes]


def sincos_positions(grid: tuple[int, int], width: int) -> Tensor:
    """Returns the fixed 2-D position table of DiT and MAE, as (rows * columns, width)."""
    row, column = _grid_angles(grid, width // 4, 10_000)
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1).float()


def rotary_positions(grid: Sequence[int], head_width: int, unplaced: int = 0) -> Tensor:
    """Returns the table that `rotate` takes for a grid of one or two axes, as (2, tokens, 1, head_width).

    It holds the cosines and the signed sines. `unplaced` tokens come first, and are not rotated.
    """
    per_axis = head_width // (2 * len(grid))
    angles = torch.cat(_grid_angles(grid, per_axis, base=100), dim=1)
    angles = F.pad(angles, (0, 0, unplaced, 0))
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1)])[:, :, None].float()


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Applies rotary positions (RoPE) to queries or keys of (B, tokens, heads, head_width)."""
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * table[0], torch.cat([second, first], dim=-1), table[1])


# --------------------------------------------------------------------------------------------------------------- blocks


def _in_jvp() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def attention(q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
    """Computes attention from q, k and v of (B, tokens, heads, head_width), and returns (B, tokens, width).

    With a `window`, each token sees that many on each side, and memory grows linearly with the length.
    """
    q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))
    length = q.shape[2]
    if not window or length <= window + 1:
        is_faster = q.device.type == "cpu" and q.dtype == torch.bfloat16 and length <= 256  # by several times
        if is_faster or _in_jvp():  # the fused kernels have no forward-mode derivative
            scores = q * q.shape[-1] ** -0.5 @ k.mT
            return (scores.softmax(dim=-1) @ v).transpose(1, 2).flatten(2)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    index = torch.arange(length, device=q.device)
    pieces = []
    for first in range(0, length, 2 * window):
        queries = slice(first, first + 2 * window)
        keys = slice(max(0, first - window), first + 3 * window)
        near = (index[queries, None] - index[None, keys]).abs() <= window
        pieces.append(F.scaled_dot_product_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], near))
    return torch.cat(pieces, dim=2).transpose(1, 2).flatten(2)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Returns x * (1 + scale) + shift, which is adaLN's modulation."""
    return x * (1 + scale) + shift


def normalize(x: Tensor) -> Tensor:
    """Applies LayerNorm to the last axis, without a learned scale or shift."""
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def in_bf16(x: Tensor) -> Tensor:
    """Casts x to bf16 if that is the mixed precision. fp16 has too little range for a residual stream."""
    device = x.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16:
        return x.bfloat16()
    return x


def in_float32(x: Tensor, matrix: Tensor) -> Tensor:
    """Computes x @ matrix in float32. In bf16, the rounding of large entries would drown the small ones."""
    with torch.autocast(x.device.type, enabled=False):
        return x.float() @ matrix


class RMSNorm(nn.Module):
    """Divides the last axis by its root mean square, without a learned scale."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, (self.width,), eps=1e-6)


class MLP(nn.Module):
    """Applies two linear layers with a GELU between them, `ratio` times as wide inside."""

    def __init__(self, width: int, ratio: float = 4, approximate: str = "none") -> None:
        super().__init__()
        hidden = int(width * ratio)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate=self.approximate))


class SwiGLU(nn.Module):
    """Applies a gated MLP, which has about as many parameters as an `MLP` of the same ratio."""

    def __init__(self, width: int, ratio: float = 4) -> None:
        super().__init__()
        hidden = 32 * round(width * ratio * 2 / 3 / 32)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


# ------------------------------------------------------------------------------ initialising, broadcasting and counting


def xavier(model: nn.Module) -> None:
    """Initialises every linear layer as ViT does, with Xavier-uniform weights and zero biases."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def zero(*modules: nn.Module) -> None:
    """Sets every parameter of the modules to zero."""
    for module in modules:
        for parameter in module.parameters():
            nn.init.zeros_(parameter)


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshapes (B,) values to (B, 1, ...), so that they broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def count_flops(forward: Callable[[], Any]) -> int:
    """Counts the floating-point operations in the matrix products of one call, which is twice its multiply-adds."""
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    def cpu_attention(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(q, k, v)

    mapping = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: cpu_attention}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        forward()
    return counter.get_total_flops()
