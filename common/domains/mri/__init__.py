"""MRI slices in k-space. `docs/mri.md` describes how they are read."""

from collections.abc import Sequence

from common.domains.mri.codec import KSpace
from common.domains.mri.slices import Slices as Reader


def make_codec(shape: Sequence[int]) -> KSpace:
    return KSpace(shape[1:])
