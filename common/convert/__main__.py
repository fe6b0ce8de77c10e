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
    """Convert this .pt or .pth file of DiT, SiT, REPA, GET or TAE, diffusers folder or Hub id, or run of ours."""
    out: tyro.conf.Positional[str]
    """Write the result to this new folder."""
    kind: published.Kind | None = None
    """Name the project that the file comes from, where the file does not say."""
    vae: str = ""
    """Decode the model's latents with this autoencoder. Unset, it is the one that the model was trained with."""
    num_classes: PositiveInt | None = None
    """Give the class count of a DiT, SiT or REPA whose file lacks it. It tells if the last label is the null class."""
    script: tuple[str, ...] = ()
    """Rebuild one of our runs from these files, in place of the scripts of the same names."""


@backend.command
def main() -> None:
    cfg = parse(Config)
    out = Path(cfg.out)
    source = Path(cfg.source).expanduser()
    files.check_new_folder(cfg.out, "OUT")
    if out.is_dir() and any(out.iterdir()):
        raise UserError(f"OUT {out} holds hidden files. Choose a new folder.")
    if source.is_file():
        published.convert(source, out, cfg.kind, cfg.vae, cfg.num_classes)
    elif cfg.num_classes:
        raise UserError(f"--num_classes describes a .pt file, and {cfg.source} states its own classes.")
    else:
        _convert_folder(cfg, out)
    print(f"Wrote {out}.")


def _convert_folder(cfg: Config, out: Path) -> None:
    """Bring in a diffusers DiT, merge a --lora run of ours, or write any other run of ours as a pipeline."""
    has_transformer = (Path(cfg.source).expanduser() / "transformer").is_dir()
    folder = None if has_transformer else pretrained.locate(cfg.source, "SOURCE")
    if folder is None or not checkpoint.is_ours(folder):
        with tempfile.TemporaryDirectory() as scratch:
            pipelines.bring_in(cfg.source, out, Path(scratch), cfg.vae)
        return
    if cfg.kind or cfg.vae:
        raise UserError(f"--kind and --vae describe another project's model, and {cfg.source} is one of ours.")
    ours = checkpoint.Checkpoint(folder)
    if checkpoint.FROZEN in ours.config["files"]:
        merge(ours, out)
    else:
        pipelines.export(cfg.source, out, cfg.script)


def merge(source: checkpoint.Checkpoint, out: Path) -> None:
    """Write a --lora checkpoint as a plain one, with its adapters merged into the weights."""
    config: dict[str, Any] = {
        key: source.config.get(key) for key in ("script", "script_digest", "step", "settings", "space", "state")
    }
    config["settings"] |= {"lora": 0, "init_from": ""}
    carried = [name for name in source.config["files"] if name.endswith(".py") or "/" in name]
    extras = {name: source.path / name for name in carried if name != checkpoint.FROZEN}
    weights = source.read_weights()
    checkpoint.write(out, config, {"model": weights, "ema": weights}, extras)


if __name__ == "__main__":
    main()
