"""`--data` recognises its input by itself. `docs/data.md` describes each layout."""

import dataclasses
import math
import os
from pathlib import Path

from common import files
from common.config import ConditionConfig, DataConfig, ImageConfig, from_dict
from common.data import fields, hub, others, shards, splits
from common.data.arrays import BUNDLED, IDX_IMAGES, open_idx, open_npz
from common.data.conditions import add_conditions
from common.data.decode import EXTENSIONS
from common.data.folders import ImageFolder
from common.data.notes import FolderNotes
from common.data.tree import Tree, is_pattern, list_files, unwrap
from common.domains import DOMAINS
from common.errors import UserError, notice
from common.interfaces import Codec, Data
from common.interfaces.codecs import fields_of, outer_codec, size_text

_KINDS = "images, IDX or Parquet files, shards, beatmaps or .h5 files, nor one .npz or .npy"


def open_data(cfg: ImageConfig, *, train: bool = True, flag: str = "--data", arrays: bool = False) -> Data:
    """The training split of `cfg.data`, with the conditions that a ConditionConfig asks for.

    With `train=False` it is decoded at full size, for evaluation. `arrays` lets an ImageConfig open those too.
    """
    data = _open(cfg, "train", train, flag, arrays)
    assert data is not None
    return add_conditions(data, cfg) if isinstance(cfg, ConditionConfig) else data


def open_held_out(cfg: ImageConfig, flag: str = "--data") -> Data | None:
    """The validation or test split of `cfg.data`, if it has one."""
    return open_split(cfg, "val", flag)


def open_split(cfg: ImageConfig, split: str, flag: str = "--data") -> Data | None:
    """One of the `other_splits` of what `open_data` gives."""
    return _open(cfg, split, False, flag, arrays=False)


def open_validation(cfg: ImageConfig, val_data: str, like: Data) -> tuple[Data, int | None]:
    """`val_data`, or else the held-out split of `cfg.data`, in the shape of `like`; and how much of it to use."""
    channels, height, width = like.space.codec.image_shape
    cfg = dataclasses.replace(cfg, data=val_data or cfg.data, resolution=f"{height}x{width}", channels=channels)
    cfg.data_config = "" if val_data else cfg.data_config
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
    if cfg.value_range and not -math.inf < cfg.value_range[0] < cfg.value_range[1] < math.inf:
        raise UserError("--value_range takes LOW and HIGH, in that order: the values that are black and white.")
    data = _recognise(cfg, split, train, flag)
    if data is None:
        return None
    given.value_range = cfg.value_range  # so that validation, scores and a resume keep this scale
    if not (data.holds_pictures or isinstance(given, DataConfig) or (arrays and isinstance(data, fields.FieldSet))):
        raise UserError(f"{flag} {cfg.data} holds {data.noun}, and this script takes images.")
    if cfg.kspace and data.holds_pictures:
        if data.space.shape[0] != 1:
            raise UserError(f"--kspace takes gray images, and {data.name} is in colour. Add --channels 1.")
        data.space.codec = DOMAINS["kspace"].codec(data.space.shape)
    local = bool(cfg.data) and not shards.is_url(cfg.data) and (os.path.exists(cfg.data) or is_pattern(cfg.data))
    data.space.source = dataclasses.asdict(cfg) | {"data": os.path.abspath(cfg.data) if local else cfg.data}

    count = f"{data.size:,}" if data.size else "a stream of"
    shape = size_text(data.space.codec.image_shape) if len(data.space.shape) == 3 else f"{data.space.shape[1]} points"
    some = ", ".join(data.space.classes[:3]) + ", ..." * (data.space.num_classes > 3)
    classes = f"{data.space.num_classes:,} classes ({some})" if data.space.classes else "no classes"
    notice(f"{data.name}: {count} {data.noun} of {shape}, {classes}, {data.reasons().total():,} skipped.")
    return data


def _recognise(cfg: DataConfig, split: str, train: bool, flag: str) -> Data | None:
    name = cfg.data or str(BUNDLED)
    if shards.is_url(name):
        urls = shards.list_remote(name, flag)
        folder = os.path.commonprefix(urls).partition("?")[0].rpartition("/")[0] + "/"
        return _open_shards(name.partition("?")[0], folder, [url[len(folder) :] for url in urls], split, cfg, train)
    if hub.is_dataset(name):
        return hub.open_dataset(name, [], split, cfg, train, flag)
    tree, names = list_files(name, flag)
    pictures = [file for file in names if file.lower().endswith(EXTENSIONS)]
    rest = [file for file in names if not file.lower().endswith(EXTENSIONS)] if len(pictures) < len(names) else []
    data, used = (
        (None, []) if tree.zipped else _open_containers(tree.root, rest, len(pictures), split, cfg, train, flag)
    )
    unread = others.by_reason(sorted(set(rest) - set(used)))
    if used and pictures and data and data.holds_pictures:
        unread[f"they lie beside {used[0]}, which is read in their place"] = pictures
    if not used and not pictures:
        why = "".join(f" Of {found[0]} and the like: {reason}." for reason, found in unread.items())
        kinds = "images, and a zip of anything else must be unpacked" if tree.zipped else _KINDS
        raise UserError(f"{flag} {name} holds no {kinds}.{why}")
    if not used:
        masks = others.masks_among(pictures) if cfg.data_rules > 1 else set()
        unread[others.MASKS], notes = sorted(masks), FolderNotes(tree, pictures, rest)
        data = _open_pictures(tree, [file for file in pictures if file not in masks], notes, split, cfg, train)
    for reason, found in unread.items() if data and split == "train" else ():
        data.leave_out(found, reason)  # type: ignore[union-attr]
    return data


def _open_containers(
    root: Path, names: list[str], pictures: int, split: str, cfg: DataConfig, train: bool, flag: str
) -> tuple[Data | None, list[str]]:
    """Files that hold many samples, and which those are. A folder of them often has a few pictures too."""
    name = cfg.data

    def ending(*suffixes: str) -> list[str]:
        return [file for file in names if file.lower().endswith(suffixes)]

    parquet, tars = ending(".parquet"), ending(*shards.SUFFIXES)
    if idx := [file for file in names if "ubyte" in file and IDX_IMAGES.search(file)]:
        return open_idx([root / file for file in idx], split, cfg, train), idx
    if parquet and 10 * len(parquet) >= pictures and not tars:
        paths = [root / file for file in parquet]
        return files.retried(hub.open_dataset, name, name, paths, split, cfg, train, flag), parquet
    if len(arrays := ending(".npz", ".npy")) == 1 and not pictures:
        if ending(".npz"):
            return files.retried(open_npz, name, root / arrays[0], split, cfg, train), arrays
        return fields.open_npy(root / arrays[0], cfg, train) if split == "train" else None, arrays
    for domain in DOMAINS.values():
        if (found := ending(*domain.suffixes)) and domain.pictures_per_file * len(found) >= pictures:
            inner, chosen, beside = _choose(root, found, split, cfg)
            return _among(domain.reader(inner, chosen, cfg), beside) if chosen else None, found
    if tars and 10 * len(tars) >= pictures:
        return _open_shards(name, f"{root}/", tars, split, cfg, train), tars
    return None, []


def _open_shards(name: str, folder: str, names: list[str], split: str, cfg: DataConfig, train: bool) -> Data | None:
    found = splits.of_files(names, cfg) if cfg.data_rules > 1 else splits.as_released(names)
    if not (kind := splits.pick(found, split)):
        return None
    name = name if len(found) == 1 else f"{name} ({kind})"
    return _among(shards.Shards(name, [folder + file for file in found[kind]], cfg, train), found.keys() - {kind})


def _open_pictures(
    tree: Tree, names: list[str], notes: FolderNotes, split: str, cfg: DataConfig, train: bool
) -> Data | None:
    root, chosen, beside = _choose(tree.root, names, split, cfg, notes)
    return _among(ImageFolder(tree, root, chosen, notes, cfg, train), beside) if chosen else None


def _choose(
    root: Path, names: list[str], split: str, cfg: DataConfig, notes: FolderNotes | None = None
) -> tuple[Path, list[str], set[str]]:
    """The folder of a split, its files, and the names of the other splits."""
    if cfg.data_rules == 1:
        inner, found = root, splits.as_released(names)
    else:
        inner, unwrapped = unwrap(root, names)
        found = splits.of_pictures(unwrapped, cfg)
        if len(found) == 1 and not cfg.data_config:
            inner, found = root, (notes and notes.splits(names)) or {"train": names}
    if not (kind := splits.pick(found, split)):
        return root, [], set()
    whole = len(found[kind]) == len(names)
    return *((inner, found[kind]) if whole else splits.enter(inner, found[kind])), found.keys() - {kind}


def _among(data: Data, other_splits: set[str]) -> Data:
    data.other_splits = sorted(other_splits)
    return data
