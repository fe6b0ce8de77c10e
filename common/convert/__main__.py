"""Make a checkpoint of ours from a published model, merge a --lora run, or write a run as a diffusers pipeline.

python -m common.convert DiT-XL-2-256x256.pt dit_xl --kind dit
python -m common.convert facebook/DiT-XL-2-256 dit_xl
python -m common.convert runs/dit exported
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from common import backend, checkpoint, files, pretrained
from common.config import PositiveInt, parse
from common.convert import pipelines, published
from common.errors import UserError


@dataclass
class Config:
    source: tyro.conf.Positional[str]
    """A .pt or .pth file of DiT, SiT, REPA, GET or TAE; a folder or Hub id in diffusers' layout; or one of our runs."""
    out: tyro.conf.Positional[str]
    """A new folder."""
    kind: published.Kind | None = None
    """Whose file it is, where the file does not say."""
    vae: str = ""
    """The autoencoder of its latents. Unset, the one that it was trained with."""
    num_classes: PositiveInt | None = None
    """A DiT's, SiT's or REPA's, where the file does not say. It tells whether the last label row is the null class."""
    script: tuple[str, ...] = ()
    """Files to rebuild one of our runs from, in place of the scripts of the same names."""


def merge(source: checkpoint.Checkpoint, out: Path) -> None:
    config: dict[str, Any] = {
        key: source.config.get(key) for key in ("script", "script_digest", "step", "settings", "space", "state")
    }
    config["settings"] |= {"lora": 0, "init_from": ""}
    carried = [name for name in source.config["files"] if name.endswith(".py") or "/" in name]
    extras = {name: source.path / name for name in carried if name != checkpoint.FROZEN}
    weights = source.read_weights()
    checkpoint.write(out, config, {"model": weights, "ema": weights}, extras)


@backend.command
def main() -> None:
    cfg = parse(Config)
    out, source = Path(cfg.out), Path(cfg.source).expanduser()
    files.check_new_folder(cfg.out, "OUT")
    if out.is_dir() and any(out.iterdir()):
        raise UserError(f"OUT {out} holds hidden files. Choose a new folder.")
    if source.is_file():
        published.convert(source, out, cfg.kind, cfg.vae, cfg.num_classes)
    elif cfg.num_classes:
        raise UserError(f"--num_classes describes a .pt file, and {cfg.source} states its own classes.")
    elif (source / "transformer").is_dir() or not checkpoint.is_ours(folder := pretrained.locate(cfg.source, "SOURCE")):
        with tempfile.TemporaryDirectory() as scratch:
            pipelines.bring_in(cfg.source, out, Path(scratch), cfg.vae)
    elif cfg.kind or cfg.vae:
        raise UserError(f"--kind and --vae describe another project's model, and {cfg.source} is one of ours.")
    elif checkpoint.FROZEN in (ours := checkpoint.Checkpoint(folder)).config["files"]:
        merge(ours, out)
    else:
        pipelines.export(cfg.source, out, cfg.script)
    print(f"Wrote {out}.")


if __name__ == "__main__":
    main()
