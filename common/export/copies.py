"""What a user's copy of a script may do that torch cannot trace. Our own scripts need none of this."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from common.checkpoint.scripts import MODULE_PREFIX
from common.interfaces import Point
from common.rng import Rng


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) else len(x)


@contextlib.contextmanager
def symbolic_len() -> Iterator[None]:
    """Within it, a loaded script's `len(x)` is `x.shape[0]`. Python's own gives an int, which fixes the batch size."""
    scripts = [vars(module) for name, module in sys.modules.items() if name.startswith(MODULE_PREFIX)]
    scripts = [names for names in scripts if "len" not in names]
    for names in scripts:
        names["len"] = _length
    try:
        yield
    finally:
        for names in scripts:
            del names["len"]


def flow_step(model: Any, now: Point, before: Point | None, t_next: Tensor, rng: Rng) -> Tensor:
    """For an `advance` that takes the last step too, and may ask whether `t_next == 0`. The graph holds both cases."""
    last = model.advance(now, before, 0.0, rng, model.defaults)
    with _AboveZero(t_next):
        earlier = model.advance(now, before, t_next, rng, model.defaults)
    return torch.where(t_next > 0, earlier, last)


class _AboveZero(TorchFunctionMode):
    """Within it, `time == 0` is False, though a graph is told the time only when it runs."""

    def __init__(self, time: Tensor) -> None:
        super().__init__()
        self.time = time

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compares_time = function in (Tensor.__eq__, Tensor.eq) and args[0] is self.time
        if compares_time and isinstance(args[1], int | float) and args[1] == 0:
            return False
        return function(*args, **kwargs or {})
