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
    """Export this run, checkpoint, diffusers pipeline or Hub id."""
    out: str
    """Write this file, x.onnx or x.pt2. Further parts are written beside it, as in x.decoder.onnx."""
    weights: Literal["ema", "raw"] = "ema"
    """Export the checkpoint's EMA weights, or its raw ones."""
    script: tuple[str, ...] = ()
    """Rebuild the model from these files, in place of the scripts of the same names."""


@backend.command
def main() -> None:
    cfg = parse(Config)
    out = Path(cfg.out)
    if out.suffix.lower() not in (".onnx", ".pt2"):
        raise UserError(f"--out {out} must end in .onnx or .pt2.")
    if out.suffix.lower() == ".onnx":
        require("onnxscript", "--out x.onnx")
        require("onnxruntime", "--out x.onnx")
    from common.export.writing import write_files  # which imports diffusers

    loaded = pretrained.load(cfg.source, weights=cfg.weights, script=cfg.script, device="cpu")
    print(f"Wrote and checked {', '.join(map(str, write_files(loaded, out)))}.")


if __name__ == "__main__":
    main()
