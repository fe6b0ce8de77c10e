"""Another name for `python -m common.convert`, which takes a DiT to diffusers or from it.

python examples/diffusers_convert.py runs/dit exported
python examples/diffusers_convert.py facebook/DiT-XL-2-256 dit_xl
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it runs from a clone, uninstalled

from common.convert.__main__ import main
from common.convert.pipelines import bring_in, export, from_transformer, their_names, to_transformer

__all__ = ["bring_in", "export", "from_transformer", "main", "their_names", "to_transformer"]  # as released

if __name__ == "__main__":
    main()
