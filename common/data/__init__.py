"""`--data` recognises its input by itself. `docs/data.md` describes each layout."""

import dataclasses
import glob
import os
import re
from pathlib import Path

from common.codecs import KSpace, size_text
from common.config import DataConfig, ImageConfig, from_dict
from common.data import arrays, hub, shards, tree
from common.data.base import Data
from common.data.decode import EXTENSIONS
from common.errors import UserError, notice, require

__all__ = ["Data", "open_data", "open_held_out", "open_validation"]


def open_data(cfg: ImageConfig, *, train: bool = True, flag: str = "--data") -> Data:
    """The training split of `cfg.data`. With `train=False` it is decoded at full size, for evaluation."""
    data = _open(cfg, "train", train, flag)
    assert data is not None
    return data


def open_held_out(cfg: ImageConfig, flag: str = "--data") -> Data | None:
    """The validation or test split of `cfg.data`, if it has one."""
    return _open(cfg, "val", False, flag)


def open_validation(cfg: ImageConfig, val_data: str, like: Data) -> tuple[Data, int | None]:
    """`val_data`, or else the held-out split of `cfg.data`, in the shape of `like`; and how much of it to use."""
    channels, height, width = like.space.codec.image_shape
    cfg = dataclasses.replace(
        cfg, data=val_data or cfg.data, resolution=f"{height}x{width}", channels=1 if channels == 1 else 3
    )
    flag = "--val_data" if val_data else "--data"
    if data := open_held_out(cfg, flag):
        return data, None
    if not val_data:
        notice("warning: the data has no held-out split, so validation uses 1,000 training images. Set --val_data.")
    return open_data(cfg, train=False, flag=flag), None if val_data else 1000


def _open(given: ImageConfig, split: str, train: bool, flag: str) -> Data | None:
    cfg = from_dict(DataConfig, vars(given))
    if cfg.data and not shards.is_url(cfg.data):
        cfg.data = os.path.expanduser(cfg.data)
    data = _recognise(cfg, split, train, flag)
    if data is None:
        return None
    if not data.holds_pictures and not isinstance(given, DataConfig):
        raise UserError(f"{flag} {cfg.data} holds {data.noun}, and this script takes images.")
    if cfg.kspace and data.holds_pictures:
        if data.space.shape[0] != 1:
            raise UserError(f"--kspace takes gray images, and {data.name} is in colour. Add --channels 1.")
        data.space.codec = KSpace(data.space.shape[1:])
    local = bool(cfg.data) and not shards.is_url(cfg.data) and (os.path.exists(cfg.data) or _is_pattern(cfg.data))
    data.space.source = dataclasses.asdict(cfg) | {"data": os.path.abspath(cfg.data) if local else cfg.data}

    count = f"{data.size:,}" if data.size else "a stream of"
    shape = size_text(data.space.codec.image_shape) if len(data.space.shape) == 3 else f"{data.space.shape[1]} points"
    classes = f"{data.space.num_classes:,} classes" if data.space.classes else "no classes"
    notice(f"{data.name}: {count} {data.noun} of {shape}, {classes}, {len(data.skipped):,} skipped.")
    return data


def _is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?\[]|\{.*\}", name))


def _recognise(cfg: DataConfig, split: str, train: bool, flag: str) -> Data | None:
    name = cfg.data or str(arrays.BUNDLED)
    root = Path(name)
    if shards.is_url(name):
        return shards.Shards(name.partition("?")[0], _expand_braces(name), cfg, train) if split == "train" else None
    if root.is_dir():
        if (root / "dataset_dict.json").is_file() or (root / "state.json").is_file():
            return hub.open_dataset(name, [], split, cfg, train, flag)
        names = tree.walk(root)
    elif root.is_file():
        root, names = root.parent, [root.name]
    elif _is_pattern(name) and not name.startswith("pipe:"):
        root, names = Path(), []
        for pattern in _expand_braces(name):
            matches = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
            if not matches:
                raise UserError(f"{flag} {name}: nothing matches {pattern}.")
            names += matches
        root = Path(os.path.commonpath([os.path.dirname(os.path.abspath(match)) for match in names]))
        names = [os.path.relpath(match, root) for match in names]
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name.split("/")[0]).exists():
        return hub.open_dataset(name, [], split, cfg, train, flag)
    else:
        raise UserError(f"{flag} {name} does not exist. Give a path, a URL of shards, or a Hub id such as owner/name.")

    def ending(*suffixes: str) -> list[str]:
        return [file for file in names if file.lower().endswith(suffixes)]

    # Other kinds come first: a folder of beatmaps or shards often holds a few pictures too.
    if idx := [root / file for file in names if "ubyte" in file and arrays.IDX_IMAGES.search(file)]:
        return arrays.open_idx(idx, split, cfg, train)
    parquet, pictures = ending(".parquet"), ending(*EXTENSIONS)
    if parquet and 10 * len(parquet) >= len(pictures) and not ending(*shards.SUFFIXES):
        return hub.open_dataset(name, [root / file for file in parquet], split, cfg, train, flag)
    if len(names) == 1 and ending(".npz"):
        return arrays.open_npz(root / names[0], cfg, train) if split == "train" else None
    kinds = {"osu": ending(".osu", ".osz"), "h5": ending(".h5", ".hdf5"), "tar": ending(*shards.SUFFIXES)}
    kind = next((k for k, found in kinds.items() if found and (k == "osu" or 10 * len(found) >= len(pictures))), "")
    if not (kind or pictures):
        raise UserError(f"{flag} {name} holds no images, IDX or Parquet files, shards, beatmaps or .h5 files.")
    root, names = tree.choose_split(root, kinds[kind] if kind else pictures, split)
    if not names:
        return None
    if kind == "osu":
        from common.beatmaps.windows import Windows

        return Windows(root, names, cfg)
    if kind == "h5":
        from common.data.mri import Slices

        return Slices(root, names, cfg)
    if kind == "tar":
        return shards.Shards(name if split == "train" else str(root), [str(root / file) for file in names], cfg, train)
    return tree.ImageFolder(root, names, cfg, train)


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    try:
        return list(require("braceexpand", "A brace pattern", "webdataset").braceexpand(pattern, escape=False))
    except ValueError as error:
        raise UserError(f"The pattern {pattern} cannot be read: {error}.") from None
