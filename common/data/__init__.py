"""`--data` recognises its input by itself. `docs/data.md` describes each layout."""

import dataclasses
import glob
import os
import re
from pathlib import Path

from common import files
from common.codecs import fields_of, outer_codec, size_text
from common.config import ConditionConfig, DataConfig, ImageConfig, from_dict
from common.data import fields, hub, shards, tree
from common.data.arrays import BUNDLED, IDX_IMAGES, open_idx, open_npz
from common.data.conditions import add_conditions
from common.data.decode import EXTENSIONS
from common.data.notes import FolderNotes
from common.domains import DOMAINS
from common.errors import UserError, notice, require
from common.interfaces import Codec, Data


def open_data(cfg: ImageConfig, *, train: bool = True, flag: str = "--data", arrays: bool = False) -> Data:
    """The training split of `cfg.data`, with the conditions that a ConditionConfig asks for.

    With `train=False` it is decoded at full size, for evaluation. `arrays` lets an ImageConfig open those too.
    """
    data = _open(cfg, "train", train, flag, arrays)
    assert data is not None
    return add_conditions(data, cfg) if isinstance(cfg, ConditionConfig) else data


def open_held_out(cfg: ImageConfig, flag: str = "--data") -> Data | None:
    """The validation or test split of `cfg.data`, if it has one."""
    return _open(cfg, "val", False, flag, arrays=False)


def open_validation(cfg: ImageConfig, val_data: str, like: Data) -> tuple[Data, int | None]:
    """`val_data`, or else the held-out split of `cfg.data`, in the shape of `like`; and how much of it to use."""
    channels, height, width = like.space.codec.image_shape
    cfg = dataclasses.replace(cfg, data=val_data or cfg.data, resolution=f"{height}x{width}", channels=channels)
    flag = "--val_data" if val_data else "--data"
    if data := open_held_out(cfg, flag):
        return data, None
    if not val_data:
        notice("warning: the data has no held-out split, so validation uses 1,000 training images. Set --val_data.")
    data = open_data(cfg, train=False, flag=flag, arrays=True)
    if fields_of(data.space.codec) or fields_of(like.space.codec):
        adopt_codec(data, outer_codec(like.space.codec), flag)
    return data, None if val_data else 1000


def adopt_codec(data: Data, codec: Codec, flag: str) -> None:
    """Make `data` give its samples in a model's space, or say that it cannot."""
    if data.space.codec.describe() == codec.describe():
        return
    if not (isinstance(data, fields.FieldSet) if fields_of(codec) else data.holds_pictures):
        raise UserError(f"{flag}: {data.name} is another kind of data than this model's.")
    data.space = dataclasses.replace(data.space, codec=codec)


def _open(given: ImageConfig, split: str, train: bool, flag: str, arrays: bool) -> Data | None:
    cfg = from_dict(DataConfig, vars(given))
    if isinstance(given, ConditionConfig) and (given.text_encoder or given.condition_data):
        cfg.conditional = False
    if cfg.data and not shards.is_url(cfg.data):
        cfg.data = os.path.expanduser(cfg.data)
    data = _recognise(cfg, split, train, flag)
    if data is None:
        return None
    if not (data.holds_pictures or isinstance(given, DataConfig) or (arrays and isinstance(data, fields.FieldSet))):
        raise UserError(f"{flag} {cfg.data} holds {data.noun}, and this script takes images.")
    if cfg.kspace and data.holds_pictures:
        if data.space.shape[0] != 1:
            raise UserError(f"--kspace takes gray images, and {data.name} is in colour. Add --channels 1.")
        data.space.codec = DOMAINS["kspace"].codec(data.space.shape)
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
    name = cfg.data or str(BUNDLED)
    if shards.is_url(name):
        return shards.Shards(name.partition("?")[0], _expand_braces(name), cfg, train) if split == "train" else None
    if hub.is_dataset(name):
        return hub.open_dataset(name, [], split, cfg, train, flag)
    root, names = _list_files(name, flag)

    def ending(*suffixes: str) -> list[str]:
        return [file for file in names if file.lower().endswith(suffixes)]

    # Other kinds come first: a folder of beatmaps or shards often holds a few pictures too.
    parquet, tars, pictures = ending(".parquet"), ending(*shards.SUFFIXES), ending(*EXTENSIONS)
    if idx := [root / file for file in names if "ubyte" in file and IDX_IMAGES.search(file)]:
        return open_idx(idx, split, cfg, train)
    if parquet and 10 * len(parquet) >= len(pictures) and not tars:
        return files.retried(hub.open_dataset, name, name, [root / file for file in parquet], split, cfg, train, flag)
    if len(names) == 1 and ending(".npz"):
        return files.retried(open_npz, name, root / names[0], cfg, train) if split == "train" else None
    if len(names) == 1 and ending(".npy"):
        return fields.open_npy(root / names[0], cfg, train) if split == "train" else None
    for domain in DOMAINS.values():
        if (found := ending(*domain.suffixes)) and domain.pictures_per_file * len(found) >= len(pictures):
            root, names = tree.choose_split(root, found, split)
            return domain.reader(root, names, cfg) if names else None
    if tars and 10 * len(tars) >= len(pictures):
        root, names = tree.choose_split(root, tars, split)
        paths = [str(root / file) for file in names]
        return shards.Shards(name if split == "train" else str(root), paths, cfg, train) if names else None
    if not pictures:
        raise UserError(
            f"{flag} {name} holds no images, IDX or Parquet files, shards, beatmaps or .h5 files, nor one .npy."
        )
    split_root, chosen = tree.choose_split(root, pictures, split)
    return tree.ImageFolder(split_root, chosen, FolderNotes(root, names), cfg, train) if chosen else None


def _list_files(name: str, flag: str) -> tuple[Path, list[str]]:
    """The folder that holds all that a path or a pattern names, and those files' paths within it."""
    if Path(name).is_dir():
        return Path(name), tree.walk(Path(name))
    if Path(name).is_file():
        return Path(name).parent, [Path(name).name]
    if not _is_pattern(name) or name.startswith("pipe:"):
        raise UserError(f"{flag} {name} does not exist. Give a path, a URL of shards, or a Hub id such as owner/name.")
    found = []
    for pattern in _expand_braces(name):
        if not (matches := [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))):
            raise UserError(f"{flag} {name}: nothing matches {pattern}.")
        found += matches
    root = Path(os.path.commonpath([os.path.dirname(os.path.abspath(match)) for match in found]))
    return root, [os.path.relpath(match, root) for match in found]


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    try:
        return list(require("braceexpand", "A brace pattern", "webdataset").braceexpand(pattern, escape=False))
    except ValueError as error:
        raise UserError(f"The pattern {pattern} cannot be read: {error}.") from None
