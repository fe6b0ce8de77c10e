"""Between a beatmap's points and the model's tensors, and pictures of them."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from common.domains.beatmaps import paths
from common.domains.beatmaps.points import PLACED, PLAYFIELD, Kind
from common.interfaces import Codec

DRAWN = 32  # points in one picture
_MARGIN, _RADIUS = 48, 22
_COLOURS = ((230, 159, 0), (86, 180, 233), (0, 158, 115), (204, 121, 167))


class Playfield(Codec):
    """A sample is (2, points): x and y, with the playfield at [-1, 1]. Its context is (points, 18): the time in ms,
    the distance from the previous point in pixels, and the one-hot kind."""

    kind, image_shape = "beatmaps", (3, 240, 304)

    def __init__(self, seq_len: int) -> None:
        self.shape, self.context_shape = (2, seq_len), (seq_len, 2 + len(Kind))

    def encode(self, x: Tensor) -> Tensor:
        """From (B, 2, points) in pixels."""
        return x / x.new_tensor(PLAYFIELD / 2)[:, None] - 1

    def decode(self, x: Tensor) -> Tensor:
        return (x + 1) * x.new_tensor(PLAYFIELD / 2)[:, None]

    def describe(self) -> dict[str, Any]:
        return {"kind": "beatmap", "shape": list(self.shape)}

    def draw(self, x: Tensor, context: Tensor) -> Tensor:
        positions = self.decode(x.float().cpu()[..., :DRAWN]).mT.clamp(-2000, 2000).numpy()
        kinds = context.cpu()[:, :DRAWN, 2:].argmax(dim=-1).numpy()
        return torch.from_numpy(np.stack([_draw(*each) for each in zip(positions, kinds, strict=True)])).permute(
            0, 3, 1, 2
        )


def features(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sample and the context of (n, 5) points, with time counted from the first. Wild anchors are reined in."""
    x = np.clip(points[:, :2] / (PLAYFIELD / 2) - 1, -2, 2).T
    context = np.column_stack(
        [points[:, 2] - points[0, 2], points[:, 3].clip(max=1000), np.eye(len(Kind))[points[:, 4].astype(int)]]
    )
    return x.astype(np.float32), context.astype(np.float32)


def _draw(positions: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Drawn at twice the size and reduced, for smooth edges. A line joins the objects in the order of play."""
    picture = Image.new("RGB", (512 + 2 * _MARGIN, 384 + 2 * _MARGIN), (16, 16, 20))
    pen, positions = ImageDraw.Draw(picture), positions.astype(np.float64) + _MARGIN
    pen.rectangle((_MARGIN, _MARGIN, _MARGIN + 512, _MARGIN + 384), fill=(34, 34, 42))
    if len(route := positions[np.isin(kinds, PLACED) | (kinds >= Kind.END_1)]) > 1:
        pen.line(route.flatten().tolist(), fill=(90, 90, 100), width=2)
    combos = np.isin(kinds, (Kind.CIRCLE_NEW_COMBO, Kind.HEAD_NEW_COMBO)).cumsum()
    for first in np.flatnonzero(np.isin(kinds, PLACED)):
        colour = _COLOURS[combos[first] % len(_COLOURS)]
        ends = first + np.flatnonzero(kinds[first:] >= Kind.END_1)
        if kinds[first] >= Kind.HEAD and len(ends):
            own = kinds[first : ends[0]]
            controls = np.repeat(positions[first : ends[0]], 1 + (own == Kind.RED), axis=0)
            line = paths.polyline("P" if Kind.PERFECT in own else "C" if Kind.CATMULL in own else "B", controls)
            length = paths.length_to(line, positions[ends[0]], 0.0)
            for along in np.linspace(0, length, min(int(length / 4), 300) + 2):
                pen.circle(
                    tuple(paths.position_at(line, along)), _RADIUS * 0.7, fill=tuple(value // 2 for value in colour)
                )
        pen.circle(tuple(positions[first]), _RADIUS, fill=colour, outline="white", width=3)
    return np.asarray(picture.reduce(2))
