"""Show where the caches are and how large, or clear them. All of them are made again when they are needed.

python -m common.caches --clear latents
"""

from dataclasses import dataclass
from typing import Literal, get_args

from common import backend, files
from common.config import parse

Kind = Literal["latents", "statistics", "beatmaps", "streams", "surveys", "networks", "unfinished"]


@dataclass
class Config:
    clear: tuple[Kind | Literal["all"], ...] = ()
    """The caches to delete. No run may be using them."""


@backend.command
def main() -> None:
    cfg = parse(Config)
    for kind in get_args(Kind):
        folder = files.cache_folder(kind)
        if {kind, "all"} & set(cfg.clear):
            files.remove(folder)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        print(f"{size / 1e6:>12,.1f} MB  {folder}")


if __name__ == "__main__":
    main()
