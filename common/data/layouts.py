"""Which reader a path, a pattern, a URL or a Hub id needs, and which of its files belong to a split."""

import os
from pathlib import Path

from common import files
from common.config import DataConfig
from common.data import hub, npy, shards, splits
from common.data.annotations import OTHER_TABLE, FolderMetadata
from common.data.arrays import IDX_IMAGES, open_idx, open_npz, refuse_flat_rows
from common.data.base import Data
from common.data.decoding import EXTENSIONS
from common.data.folder import ImageFolder
from common.data.tree import MASKS, OUTPUTS, Tree, by_reason, list_files, lost_images, masks_among, unwrap, why_unread
from common.domains import FILES, domain
from common.errors import UserError

_KINDS = "images, IDX or Parquet files, shards, beatmaps or .h5 files, nor one .npz or .npy"


def recognise(cfg: DataConfig, split: str, train: bool, flag: str) -> Data | None:
    name = cfg.data
    if files.is_url(name):
        urls = shards.list_remote(name, flag)
        folder = os.path.commonprefix(urls).partition("?")[0].rpartition("/")[0] + "/"
        return _open_shards(name, folder, [url[len(folder) :] for url in urls], split, cfg, train)
    if hub.is_dataset(name):
        return hub.open_dataset(name, [], split, cfg, train, flag)
    tree, names = list_files(name, flag)
    pictures = [file for file in names if file.lower().endswith(EXTENSIONS)]
    rest = [file for file in names if not file.lower().endswith(EXTENSIONS)] if len(pictures) < len(names) else []
    is_one_input = not train and pictures == [Path(name).name]  # such as a sample to edit
    if outputs := set() if is_one_input else set(tree.outputs_among(pictures)):
        pictures = [file for file in pictures if file not in outputs]
    # Beside images, a table in Parquet holds no samples.
    holders = [file for file in rest if not (pictures and (cfg.metadata or OTHER_TABLE.fullmatch(file)))]
    data, used = _open_containers(tree.root, [] if tree.zipped else holders, len(pictures), split, cfg, train, flag)
    passed = by_reason(sorted(set(rest) - set(used)))
    if outputs:
        passed[OUTPUTS] = sorted(outputs)
    if used and pictures and data and data.holds_images:
        passed[f"they lie beside {used[0]}, which is read in their place"] = pictures
    if not used and not pictures:
        if arrays := [tree.root / file for file in rest if file.lower().endswith(".npz")]:
            refuse_flat_rows(arrays)
        why = "".join(f" Of {found[0]} and the like: {reason}." for reason, found in passed.items())
        kinds = "images, and a zip of anything else must be unpacked" if tree.zipped else _KINDS
        raise UserError(f"{flag} {name} holds no {kinds}.{why}")
    if not used:
        notes = FolderMetadata(tree, pictures, rest, cfg)
        masks = masks_among(pictures) | (notes.listed_conditions() & {*pictures})
        passed[MASKS] = sorted(masks)
        data = _open_images(tree, [file for file in pictures if file not in masks], notes, split, cfg, train)
        if data and split == "train" and (lost := lost_images(rest, pictures)):
            data.refuse_losses(len(lost), len(lost) + len(pictures), f"For example, {lost[0]}: {why_unread(lost[0])}")
    for reason, found in passed.items() if data and split == "train" else ():
        data.leave_out(found, reason)  # type: ignore[union-attr]
    return data


def _open_containers(
    root: Path, names: list[str], pictures: int, split: str, cfg: DataConfig, train: bool, flag: str
) -> tuple[Data | None, list[str]]:
    """Files that hold many samples, and which those are. A folder of them often has a few images too."""
    name = cfg.data

    def ending(*suffixes: str) -> list[str]:
        return [file for file in names if file.lower().endswith(suffixes)]

    parquet, tars = ending(".parquet"), ending(*shards.SUFFIXES)
    if found := [file for file in names if "ubyte" in file and IDX_IMAGES.search(file)]:
        return open_idx([root / file for file in found], split, cfg, train), found
    if parquet and 10 * len(parquet) >= pictures and not tars:
        paths = [root / file for file in parquet]
        return files.retried(hub.open_dataset, name, name, paths, split, cfg, train, flag), parquet
    if len(arrays := ending(".npz", ".npy")) == 1 and not pictures:
        if ending(".npz"):
            return files.retried(open_npz, name, root / arrays[0], split, cfg, train), arrays
        return npy.open_npy(root / arrays[0], cfg, train) if split == "train" else None, arrays
    for kind, (suffixes, images_per_file) in FILES.items():
        if (found := ending(*suffixes)) and images_per_file * len(found) >= pictures:
            inner, chosen, beside = _choose(root, found, split, cfg)
            return _among(domain(kind).Reader(inner, chosen, cfg), beside) if chosen else None, found
    if tars and 10 * len(tars) >= pictures:
        return _open_shards(name, f"{root}/", tars, split, cfg, train), tars
    return None, []


def _open_shards(name: str, folder: str, names: list[str], split: str, cfg: DataConfig, train: bool) -> Data | None:
    found = splits.of_files(names, cfg)
    if not (kind := splits.pick(found, split)):
        return None
    name = name if len(found) == 1 else f"{name} ({kind})"
    return _among(shards.Shards(name, [folder + file for file in found[kind]], cfg, train), found.keys() - {kind})


def _open_images(
    tree: Tree, names: list[str], notes: FolderMetadata, split: str, cfg: DataConfig, train: bool
) -> Data | None:
    root, chosen, beside = _choose(tree.root, names, split, cfg, notes)
    return _among(ImageFolder(tree, root, chosen, notes, cfg, train), beside) if chosen else None


def _choose(
    root: Path, names: list[str], split: str, cfg: DataConfig, notes: FolderMetadata | None = None
) -> tuple[Path, list[str], set[str]]:
    """The folder of a split, its files, and the names of the other splits."""
    inner, unwrapped = unwrap(root, names)
    found = splits.of_images(unwrapped, cfg)
    if len(found) == 1 and not cfg.data_config:
        inner, found = root, (notes and notes.splits(names)) or {"train": names}
    if not (kind := splits.pick(found, split)):
        return root, [], set()
    whole = len(found[kind]) == len(names)
    return *((inner, found[kind]) if whole else splits.enter(inner, found[kind])), found.keys() - {kind}


def _among(data: Data, other_splits: set[str]) -> Data:
    data.other_splits = sorted(other_splits)
    return data
