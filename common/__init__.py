"""Plumbing shared by the training scripts. `docs/api.md` lists the names that are public."""

import sys
from typing import Any


def _report(kind: type[BaseException], *details: Any, usual: Any = sys.excepthook) -> None:
    if kind is KeyboardInterrupt:
        print("Interrupted. To go on, run the same command again.", file=sys.stderr)
    else:
        usual(kind, *details)


# Set on import, since start-up is mostly the imports that follow, and a Ctrl-C there comes before any `main`.
sys.excepthook = _report
