"""Write a model as ONNX or as a torch.export program, which runs with none of our code and at any batch size.

python -m common.export runs/speedup --out model.onnx
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from common import backend, pretrained
from common.config import parse
from common.errors import UserError, require


@dataclass
class Config:
    source: tyro.conf.Positional[str]
    """A run, a checkpoint, a diffusers pipeline, or a Hub id."""
    out: str
    """x.onnx or x.pt2. Further parts are written beside it, as in x.decoder.onnx."""
    weights: Literal["ema", "raw"] = "ema"
    """Which of the checkpoint's weights to use."""
    script: tuple[str, ...] = ()
    """Files to rebuild the model from, in place of the scripts of the same names."""


@backend.command
def main() -> None:
    cfg = parse(Config)
    out = Path(cfg.out)
    if out.suffix.lower() not in (".onnx", ".pt2"):
        raise UserError(f"--out {out} must end in .onnx or .pt2.")
    for module in ("onnxscript", "onnxruntime") if out.suffix.lower() == ".onnx" else ():
        require(module, "--out x.onnx")
    from common.export.writing import write_files  # which imports diffusers

    loaded = pretrained.load(cfg.source, weights=cfg.weights, script=cfg.script, device="cpu")
    print(f"Wrote and checked {', '.join(map(str, write_files(loaded, out)))}.")


if __name__ == "__main__":
    main()
