"""TPUs. Any other name comes from `runtime`, so ask `installed` or `active` first, to load that only where needed."""

import importlib
from typing import Any

from accelerate import DistributedType, PartialState
from accelerate.utils import is_torch_xla_available


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # as tools ask of every module
        raise AttributeError(name)
    return getattr(importlib.import_module("common.backend.xla.runtime"), name)


def active() -> bool:
    return bool(PartialState._shared_state) and PartialState().distributed_type == DistributedType.XLA


def installed() -> bool:
    return is_torch_xla_available()
