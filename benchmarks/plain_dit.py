"""The paper's DiT and its training step in plain PyTorch, with every switch that torch offers for speed."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import layers


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(width, 6 * width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, dim=-1)
        q, k, v = self.qkv(_modulated(x, shift, scale)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.projection(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(_modulated(x, mlp_shift, mlp_scale))


class PlainDiT(nn.Module):
    """For 32x32x4 latents of 1,000 classes. It takes patches, and returns their noise and variance."""

    def __init__(self, depth: int, width: int, heads: int, patch: int) -> None:
        super().__init__()
        self.embedding, self.labels = nn.Linear(4 * patch**2, width), nn.Embedding(1001, width)
        self.positions = nn.Buffer(layers.sincos_positions((32 // patch, 32 // patch), width))
        self.time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.modulation, self.output = nn.Linear(width, 2 * width), nn.Linear(width, 8 * patch**2)

    def forward(self, patches: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        x = self.embedding(patches) + self.positions
        condition = F.silu(self.time(layers.sinusoid(t, 256)) + self.labels(labels))[:, None]
        for block in self.blocks:
            x = block(x, condition)
        return self.output(_modulated(x, *self.modulation(condition).chunk(2, dim=-1)))


def make_step(
    dimensions: tuple[int, int, int, int], batch: int, device: torch.device, compiled: bool
) -> tuple[Callable[[], None], int]:
    """A step with bf16, fused AdamW and an EMA, on a batch that is already on the device; and its FLOPs a sample."""
    with device:
        model, patch = PlainDiT(*dimensions), dimensions[3]
        x, labels = layers.patchify(torch.randn(batch, 4, 32, 32), patch), torch.randint(1000, (batch,))
        signal = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[:, None, None]
    weights = list(model.parameters())
    averages = list(copy.deepcopy(model).requires_grad_(False).parameters())
    optimizer = torch.optim.AdamW(weights, 1e-4, weight_decay=0, fused=True)
    flops = 3 * layers.count_flops(lambda: model(x[:1], labels[:1], labels[:1]))
    for block in model.blocks if compiled else ():
        block.compile(dynamic=False)

    def step() -> None:
        noise, t = torch.randn_like(x), torch.randint_like(labels, 1000)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            output = model(signal[t].sqrt() * x + (1 - signal[t]).sqrt() * noise, t, labels)
        F.mse_loss(output.float().chunk(2, dim=-1)[0], noise).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(averages), list(weights), 1e-4)

    return step, flops
