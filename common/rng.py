"""Randomness as a function of (seed, key, position), so that no random state is ever stored."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from common.backend import to_device


def mix(*key: int | str) -> int:
    """Returns a 63-bit number that depends on every part of the key."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, key)).encode()).digest()[:8], "little") >> 1


class Rng:
    """Makes random tensors of shape (B, *shape), with one row for each of its B `positions` in a global batch.

    `rng.normal(3, 32, 32)` is (B, 3, 32, 32), and `rng.uniform()` is (B,): the batch size is never passed.

    A row depends on the seed, the key, its position and the number of calls before it, and not on which other
    positions are sampled with it. The bits are PCG64's raw stream, which NumPy keeps the same in every version.
    Stored pairs rely on this: changing any of it is a change of format.
    """

    def __init__(
        self, seed: int, *key: int | str, positions: Sequence[int] = range(1), device: torch.device | str = "cpu"
    ) -> None:
        self.seed = seed
        self.key = key
        self.positions = positions
        """Lists the position of each row in the global batch."""
        self.device = torch.device(device)
        """Names the device that the tensors are put on."""
        self._calls = 0

    def __len__(self) -> int:
        return len(self.positions)

    def at(self, *key: int | str) -> "Rng":
        """Returns a new `Rng` with the same seed and positions under another key, which gives other noise."""
        return Rng(self.seed, *key, positions=self.positions, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        """Returns (B, *shape) uniform values in the open interval (0, 1)."""
        return to_device(self._uniform(shape), self.device)

    def normal(self, *shape: int) -> Tensor:
        """Returns (B, *shape) standard normal values."""
        return to_device(self._uniform(shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2)), self.device)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Returns (B, *shape) uniform whole numbers from 0 to high - 1."""
        return to_device(torch.from_numpy(self._bits(shape).astype(np.int64) * high >> 32), self.device)

    def generators(self) -> list[torch.Generator]:
        """Returns a host generator for each position, for libraries that sample their own noise."""
        self._calls += 1
        return [torch.Generator().manual_seed(mix(self.seed, *self.key, self._calls, p)) for p in self.positions]

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        bits = torch.from_numpy(self._bits(shape).view(np.int32))
        if self.device.type not in ("xla", "mps"):  # the arithmetic is most of the cost, but theirs is less exact
            bits = to_device(bits, self.device)
        odd = (bits >> 8).bitwise_and_(0xFFFFFF).bitwise_or_(1)  # 24 bits fit a float32 exactly, and odd is never 0
        return odd.float().mul_(2.0**-24)

    def _bits(self, shape: tuple[int, ...]) -> np.ndarray:
        self._calls += 1
        stream = np.random.PCG64(mix(self.seed, *self.key, self._calls))
        positions = self.positions
        count = math.prod(shape)
        words = (count + 1) // 2  # each has 64 bits, and gives two values
        if isinstance(positions, range) and positions.step == 1:
            raw = stream.advance(positions.start * words).random_raw((len(self), words))
        else:
            raw = np.empty((len(self), words), np.uint64)
            at = 0  # the position that the stream stands at
            for row, position in enumerate(map(int, positions)):
                raw[row] = stream.advance((position - at) * words % 2**128).random_raw(words)
                at = position + 1
        return raw.view(np.uint32)[:, :count].reshape(len(self), *shape)


class Between(Rng):
    """An `Rng` whose normal values lie a `share` of the way along the arc from the seed's to the next seed's.

    They keep unit variance all the way.
    """

    def __init__(self, start: Rng, share: float) -> None:
        super().__init__(start.seed, *start.key, positions=start.positions, device=start.device)
        self.share = share

    def at(self, *key: int | str) -> "Between":
        return Between(super().at(*key), self.share)

    def normal(self, *shape: int) -> Tensor:
        end = Rng(self.seed + 1, *self.key, positions=self.positions, device=self.device)
        end._calls = self._calls
        angle = self.share * math.pi / 2
        return math.cos(angle) * super().normal(*shape) + math.sin(angle) * end.normal(*shape)


def priorities(*key: int | str) -> np.random.PCG64:
    """Returns a stream with a random number for each row of a set or shard. The lowest make a random subset."""
    return np.random.PCG64(mix("part", *(key or (0,))))


def random_subset(size: int, count: int) -> list[int]:
    """Returns `count` of range(size) in order, or all if there are no more. It is the same subset every time."""
    if count >= size:
        return list(range(size))
    return np.sort(np.argpartition(priorities().random_raw(size), count)[:count]).tolist()
