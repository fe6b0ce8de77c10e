"""How each kind of data becomes a transformer's tokens: patches, a beatmap's points, and conditions."""

import torch
from torch import Tensor, nn

from common import layers
from common.interfaces import Condition, Space


class PatchEmbedding(nn.Module):
    """Turns (B, C, H, W) images into a token for each patch, with fixed 2-D positions added."""

    positions: Tensor

    def __init__(self, shape: tuple[int, ...], patch: int, width: int) -> None:
        super().__init__()
        self.window = 0  # how far attention reaches; 0 is everywhere
        self.shape = shape
        self.patch = patch
        self.values = shape[0] * patch**2  # in one patch
        grid = layers.patch_grid(shape, patch)
        self.grid: tuple[int, ...] = grid
        self.linear = nn.Linear(self.values, width)
        self.register_buffer("positions", layers.sincos_positions(grid, width), persistent=False)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.linear(layers.patchify(x, self.patch)) + self.positions

    def assemble(self, tokens: Tensor) -> Tensor:
        """Turns the network's (B, patches, values) output back into (B, C, H, W)."""
        return layers.unpatchify(tokens, self.patch, self.shape)


class ConditionEmbedding(nn.Module):
    """Adds a conditioning image and a caption to a transformer's tokens and to its adaLN vector.

    The conditioning image joins each patch as more channels. A caption's tokens come first, and adaLN gets their mean.
    """

    def __init__(self, space: Space, patch: int, width: int) -> None:
        super().__init__()
        self.patch = patch
        values = space.encoded_condition_shape[0] * patch**2
        # This layer embeds the conditioning image. Its name is a key in stored weights.
        self.partner = nn.Linear(values, width, bias=False) if space.condition_shape else None
        self.words = nn.Linear(space.text.width, 2 * width, bias=False) if space.text else None
        self.padding = nn.Parameter(0.02 * torch.randn(width)) if space.text else None

    def forward(self, tokens: Tensor, vector: Tensor, given: Condition) -> tuple[Tensor, Tensor]:
        if self.partner:
            tokens = tokens + self.partner(layers.patchify(given.partner, self.patch))
        if self.words and self.padding is not None:
            words, summaries = self.words(given.text).chunk(2, dim=-1)  # both are zero for padding
            real = (given.text != 0).any(dim=-1, keepdim=True)
            tokens = torch.cat([torch.where(real, words, self.padding).to(tokens.dtype), tokens], dim=1)
            vector = vector + summaries.sum(dim=1) / real.sum(dim=1).clamp_min(1)
        return tokens, vector


class PointEmbedding(nn.Module):
    """Turns a beatmap's (B, 2, points) into a token for each point. The context is the batch's rhythm."""

    def __init__(self, shape: tuple[int, ...], width: int, modern: bool) -> None:
        super().__init__()
        self.values = 2  # a point's x and y
        self.grid = shape[1:]
        self.window = shape[1]  # how far attention reaches
        self.modern = modern
        features = 4 * 128 + 16  # the sinusoids of four numbers, and the point's kind
        if modern:
            features += 3
        self.linear = nn.Linear(features, width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        time, distance, kind = context[..., 0], context[..., 1], context[..., 2:]
        numbers = torch.stack([x[:, 0] * 256, x[:, 1] * 192, time / 10, distance], dim=-1)  # x and y in pixels
        features = [layers.sinusoid(numbers, 128).flatten(2), kind]
        if self.modern:  # plain values too: distances are easier to work out from them than from sinusoids
            features = [features[0] / 8, kind * 4, x.mT * 8, distance[..., None] / 32]
        return self.linear(torch.cat(features, dim=-1))

    def assemble(self, tokens: Tensor) -> Tensor:
        """Turns the network's (B, points, 2) output back into (B, 2, points)."""
        return tokens.mT
