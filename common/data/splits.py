"""Telling training data from held-out data, by the names of folders, files, arrays or a data set's splits."""

import fnmatch
import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from common.config import ImageConfig
from common.errors import UserError, notice

Splits = dict[str, list[str]]  # the files of 'train', 'val' and 'test', and of any other under its own name
_KINDS = ("train", "val", "test")
_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?|eval(?:uation)?|dev)|(?P<test>test(?:ing)?))"
    r"(?:set|data|images)?(?![a-z])",
    re.IGNORECASE,
)
_SPARE = ("extra", "unlabeled", "unlabelled")  # beside train/, these are splits and not classes


class _Named(NamedTuple):
    kind: str
    config: str  # the rest of the name, which a configuration's splits share


def pick(available: Collection[str], split: str) -> str | None:
    """Which of those serves as `split`. For 'val' that may be 'test'."""
    training = "train" if "train" in available else min(available, key=lambda name: (name in _KINDS, name != "val"))
    if split == "train":
        if unused := [name for name in available if name not in (*_KINDS, training)]:
            notice(f"warning: beside the split '{training}', these are not used: {', '.join(unused[:10])}.")
        elif training != "train" and len(available) > 1:
            notice(f"warning: there is no training split, so '{training}' is used as one.")
        return training
    wanted = ("val", "test") if split == "val" else (split,)
    return next((name for name in wanted if name in available and name != training), None)


def of_files(names: list[str], cfg: ImageConfig) -> Splits:
    """For files that hold many samples each, such as shards."""
    found = {name: _read(name.partition("?")[0], is_file=True) for name in names}
    has_train = any(named and named.kind == "train" for named in found.values())
    if not any(found.values()):
        return _whole(names, cfg)
    groups = defaultdict(list)
    for name, named in found.items():
        own = re.sub(r"[\d_.-]*(-of-\d+)?(\.\w+)*$", "", posixpath.basename(name)) or posixpath.dirname(name)
        groups[named or _Named(own or "unnamed" if has_train else "train", "")].append(name)
    return _one_configuration(groups, cfg)


def of_images(names: list[str], cfg: ImageConfig) -> Splits:
    """Here a folder may be a class, so `car/` and `train/` are no splits, and nor are `toy_train/` and `test_tube/`
    among other classes."""
    folders = {folder: _read(folder) for folder in {name.rpartition("/")[0] for name in names}}
    named = set(filter(None, folders.values()))
    paired = {each.config for each in named if each.kind != "train" and ("train", each.config) in named}
    all_named = all(folders.values()) and len({each.kind for each in named}) > 1
    spare = ("train", "") in named and all(folders[each] or each.split("/")[0] in ("", *_SPARE) for each in folders)
    groups = defaultdict(list)
    if paired or all_named or (spare and len({each.split("/")[0] for each in folders}) > 1):
        for name in names:
            folder = name.rpartition("/")[0]
            groups[folders[folder] or _Named(folder.split("/")[0] or "images in no folder", "")].append(name)
        return _one_configuration(groups, cfg)
    for name in names:  # as in train_0001.png
        if not (kind := kind_of(name.rpartition("/")[2])):
            return _whole(names, cfg)
        groups[_Named(kind, "")].append(name)
    return _one_configuration(groups, cfg) if len(groups) > 1 else _whole(names, cfg)


def _whole(names: list[str], cfg: ImageConfig) -> Splits:
    if cfg.data_config:
        raise UserError(f"--data_config {cfg.data_config}: {cfg.data} has no configurations. Leave it out.")
    return {"train": names}


def _one_configuration(groups: dict[_Named, list[str]], cfg: ImageConfig) -> Splits:
    configs = sorted({each.config for each in groups if each.kind == "train"})
    chosen = fnmatch.filter(configs, cfg.data_config.lower()) if cfg.data_config else configs
    if (cfg.data_config and not chosen) or (not cfg.data_config and len(chosen) > 1):
        raise UserError(
            f"{cfg.data} has training data for each of {configs[:10]}. Choose one with --data_config. To use them "
            "all, as when they are classes, pass --data_config '*'."
        )
    splits: Splits = defaultdict(list)
    for (kind, config), names in groups.items():
        if config in chosen or len(configs) < 2 or config not in configs:
            splits[kind] += names
    return {kind: sorted(names) for kind, names in splits.items()}


def by_kind(names: Iterable[str]) -> dict[str, str]:
    """A data set's own splits, by our names. Of two of a kind, the one with the shorter name stands for it."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda name: len(name) if kind_of(name) else 0):
        found[kind if (kind := kind_of(name)) and kind not in found else name] = name
    return found


def enter(root: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Step into a split's folder, if all its files are in one."""
    shared = posixpath.commonpath([posixpath.dirname(name) for name in (names[0], names[-1])]).split("/")
    depth = next((index + 1 for index, part in enumerate(shared) if kind_of(part)), 0)
    prefix = "".join(f"{part}/" for part in shared[:depth])
    return root / prefix, [name[len(prefix) :] for name in names] if prefix else names


# ---------------------------------------------------------------------------------------------- words that name a split


@functools.lru_cache(maxsize=1024)
def kind_of(name: str) -> str | None:
    return named.kind if (named := _read(name)) else None


def without_kind(name: str) -> str:
    """A for trainA, and cat for cat_test."""
    return "_".join(part.strip("_-. ") for part in _WORD.sub("/", _words_apart(name), 1).split("/")).strip("_")


def _read(path: str, is_file: bool = False) -> _Named | None:
    """By the first word in a path that names a split. In a file's name, what follows that word only numbers it."""
    path = _words_apart(path).lower()
    if not (word := _WORD.search(path)):
        return None
    before, (after, is_folder, _) = path[: word.start()], path[word.end() :].partition("/")
    if is_file and not is_folder:
        before, after = re.sub(r"(^|/)[\d_.-]+$", "", before), ""
    rest = before + re.sub(r"^[_ -]?\d{1,3}$", "", after).strip("_- ")
    return _Named(str(word.lastgroup), rest.strip("/_-. "))


def _words_apart(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
