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
    """Open one split of `cfg.data` with the reader that suits it, or return None if it has no such split."""
    name = cfg.data
    if files.is_url(name):
        urls = shards.list_remote(name, flag)
        folder = os.path.commonprefix(urls).partition("?")[0].rpartition("/")[0] + "/"
        return _open_shards(name, folder, [url[len(folder) :] for url in urls], split, cfg, train)
    if hub.is_dataset(name):
        return hub.open_dataset(name, [], split, cfg, train, flag)

    tree, names = list_files(name, flag)
    images = [file for file in names if file.lower().endswith(EXTENSIONS)]
    others = [file for file in names if not file.lower().endswith(EXTENSIONS)] if len(images) < len(names) else []
    is_one_input = not train and images == [Path(name).name]  # such as a sample to edit
    outputs = set() if is_one_input else set(tree.outputs_among(images))
    if outputs:
        images = [file for file in images if file not in outputs]

    # Beside images, a table in Parquet holds no samples.
    containers = [file for file in others if not (images and (cfg.metadata or OTHER_TABLE.fullmatch(file)))]
    data, used = _open_containers(tree.root, [] if tree.zipped else containers, len(images), split, cfg, train, flag)
    unread = by_reason(sorted(set(others) - set(used)))
    if outputs:
        unread[OUTPUTS] = sorted(outputs)

    if used:
        if images and data and data.holds_images:
            unread[f"they lie beside {used[0]}, which is read in their place"] = images
    elif images:
        metadata = FolderMetadata(tree, images, others, cfg)
        masks = masks_among(images) | (metadata.listed_conditions() & set(images))
        unread[MASKS] = sorted(masks)
        data = _open_images(tree, [file for file in images if file not in masks], metadata, split, cfg, train)
        if data and split == "train":
            lost = lost_images(others, images)
            if lost:
                data.refuse_losses(len(lost), len(lost) + len(images), f"For example, {lost[0]}: {why_unread(lost[0])}")
    else:
        if arrays := [tree.root / file for file in others if file.lower().endswith(".npz")]:
            refuse_flat_rows(arrays)
        why = "".join(f" Of {paths[0]} and the like: {reason}." for reason, paths in unread.items())
        kinds = "images, and a zip of anything else must be unpacked" if tree.zipped else _KINDS
        raise UserError(f"{flag} {name} holds no {kinds}.{why}")

    if data and split == "train":
        for reason, paths in unread.items():
            data.leave_out(paths, reason)
    return data


def _open_containers(
    root: Path, names: list[str], num_images: int, split: str, cfg: DataConfig, train: bool, flag: str
) -> tuple[Data | None, list[str]]:
    """Open the files that hold many samples each, if there are any. Returns the data, and the names of those files.

    A folder of them often has a few loose images too, so they are weighed against `num_images`.
    """
    name = cfg.data

    def ending(*suffixes: str) -> list[str]:
        return [file for file in names if file.lower().endswith(suffixes)]

    idx = [file for file in names if "ubyte" in file and IDX_IMAGES.search(file)]
    if idx:
        return open_idx([root / file for file in idx], split, cfg, train), idx

    parquet = ending(".parquet")
    tars = ending(*shards.SUFFIXES)
    if parquet and 10 * len(parquet) >= num_images and not tars:
        paths = [root / file for file in parquet]
        return files.retried(hub.open_dataset, name, name, paths, split, cfg, train, flag), parquet

    arrays = ending(".npz", ".npy")
    if len(arrays) == 1 and not num_images:
        if ending(".npz"):
            return files.retried(open_npz, name, root / arrays[0], split, cfg, train), arrays
        data = npy.open_npy(root / arrays[0], cfg, train) if split == "train" else None
        return data, arrays

    for kind, (suffixes, images_per_file) in FILES.items():
        matching = ending(*suffixes)
        if matching and images_per_file * len(matching) >= num_images:
            folder, chosen, other_splits = _choose_split(root, matching, split, cfg)
            if not chosen:
                return None, matching
            return _with_other_splits(domain(kind).Reader(folder, chosen, cfg), other_splits), matching

    if tars and 10 * len(tars) >= num_images:
        return _open_shards(name, f"{root}/", tars, split, cfg, train), tars
    return None, []


def _open_shards(name: str, folder: str, names: list[str], split: str, cfg: DataConfig, train: bool) -> Data | None:
    by_split = splits.of_files(names, cfg)
    if not (kind := splits.pick(by_split, split)):
        return None
    if len(by_split) > 1:
        name = f"{name} ({kind})"
    data = shards.Shards(name, [folder + file for file in by_split[kind]], cfg, train)
    return _with_other_splits(data, by_split.keys() - {kind})


def _open_images(
    tree: Tree, names: list[str], metadata: FolderMetadata, split: str, cfg: DataConfig, train: bool
) -> Data | None:
    folder, chosen, other_splits = _choose_split(tree.root, names, split, cfg, metadata)
    if not chosen:
        return None
    return _with_other_splits(ImageFolder(tree, folder, chosen, metadata, cfg, train), other_splits)


def _choose_split(
    root: Path, names: list[str], split: str, cfg: DataConfig, metadata: FolderMetadata | None = None
) -> tuple[Path, list[str], set[str]]:
    """Return the folder of a split, its files within that folder, and the names of the other splits."""
    folder, unwrapped = unwrap(root, names)
    by_split = splits.of_images(unwrapped, cfg)
    if len(by_split) == 1 and not cfg.data_config:  # the paths name no splits, but a table may
        folder = root
        listed = metadata.splits(names) if metadata else {}
        by_split = listed or {"train": names}
    if not (kind := splits.pick(by_split, split)):
        return root, [], set()
    chosen = by_split[kind]
    if len(chosen) != len(names):
        folder, chosen = splits.enter(folder, chosen)
    return folder, chosen, by_split.keys() - {kind}


def _with_other_splits(data: Data, other_splits: set[str]) -> Data:
    data.other_splits = sorted(other_splits)
    return data
