"""Listing a folder's files, and finding its splits and classes."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.config import ImageConfig
from common.data.decode import Source
from common.data.images import Images
from common.data.notes import FolderNotes
from common.errors import notice

HELD_OUT = ("val", "valid", "validation", "test")
_CLUTTER = ("__MACOSX", "@eaDir", "__pycache__")


def walk(root: Path) -> list[str]:
    """Every file below `root` that is not hidden, as sorted relative paths. A linked folder is entered once."""
    return files.retried(_walk, root, root)


def _raise_faults(error: OSError) -> None:
    if not isinstance(error, PermissionError | FileNotFoundError):  # os.walk would leave the folder out in silence
        raise error


def _walk(root: Path) -> list[str]:
    found, seen = [], set()
    for folder, subfolders, names in os.walk(root, onerror=_raise_faults, followlinks=True):
        info = os.stat(folder)
        if (info.st_dev, info.st_ino) in seen:
            subfolders.clear()
            continue
        seen.add((info.st_dev, info.st_ino))
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and name not in _CLUTTER)
        prefix = "" if folder == str(root) else os.path.relpath(folder, root) + "/"
        found += [prefix + name for name in names if name[0] != "."]
    return sorted(found)


def top_folders(names: list[str]) -> set[str]:
    """The first part of each path; '' for a file at the top."""
    return {name.partition("/")[0] if "/" in name else "" for name in names}


def choose_split(root: Path, names: list[str], split: str) -> tuple[Path, list[str]]:
    """The folder and files of 'train' or 'val'. A root without split folders is all 'train'."""
    tops = {top.lower(): top for top in top_folders(names)}
    if "train" not in tops or not tops.keys() - {""} <= {"train", *HELD_OUT}:
        return root, names if split == "train" else []
    top = next((tops[name] for name in (("train",) if split == "train" else HELD_OUT) if name in tops), None)
    return (root / top, [name[len(top) + 1 :] for name in names if name.startswith(top + "/")]) if top else (root, [])


def unwrap(root: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Step into a lone folder, as archives leave."""
    while len(tops := top_folders(names)) == 1 and "" not in tops:
        root, names = root / tops.pop(), [name.partition("/")[2] for name in names]
    return root, names


class ImageFolder(Images):
    """Each top folder is a class, if there are several and no picture lies beside them."""

    def __init__(self, root: Path, names: list[str], notes: FolderNotes, cfg: ImageConfig, train: bool) -> None:
        super().__init__()
        self.name = str(root)
        root, names = unwrap(root, names)
        self.root, self.parts, self._notes, tops = str(root), names, notes, top_folders(names)
        self._prefix = "".join(f"{folder}/" for folder in root.relative_to(notes.root).parts)
        labels, classes = None, sorted(tops)
        if "" not in tops:
            numbers = {name: number for number, name in enumerate(classes)}
            labels = np.array([numbers[name.partition("/")[0]] for name in names])
        elif len(tops) > 1 and cfg.conditional:
            notice(f"{root} has images beside its folders, so the folders are not taken as classes.")
        self.open(len(names), labels, classes, cfg, train)

    def source(self, index: int) -> tuple[Source, str]:
        path = f"{self.root}/{self.parts[index]}"
        return path, path

    def names(self, record: int) -> tuple[str, str]:
        name = str(self.parts[self.index_of(record)])
        return self._prefix + name, name

    def notes(self, record: int) -> dict[str, Any]:
        return self._notes(self.names(record)[0])

    def listing(self) -> str:
        return files.digest_listing(f"{self.root}/{name}" for name in self.parts)
