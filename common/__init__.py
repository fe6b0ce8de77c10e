"""Plumbing shared by the training scripts. `docs/api.md` describes what a script may use."""

import sys
from typing import Any

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # `__init__.pyi` lists its names


def _report(kind: type[BaseException], *details: Any, usual: Any = sys.excepthook) -> None:
    if kind is KeyboardInterrupt:
        print("Interrupted. To go on, run the same command again.", file=sys.stderr)
    else:
        usual(kind, *details)


# Set on import, since start-up is mostly the imports that follow, and a Ctrl-C there comes before any `main`.
sys.excepthook = _report
