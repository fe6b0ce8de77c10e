"""osu! beatmaps as sequences of points. `docs/beatmaps.md` describes the encoding."""

from collections.abc import Sequence

from common.domains.beatmaps.codec import Playfield
from common.domains.beatmaps.sampling import sample_maps as write, score_maps as score
from common.domains.beatmaps.windows import Windows as Reader


def make_codec(shape: Sequence[int]) -> Playfield:
    return Playfield(shape[1])
