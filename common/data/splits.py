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
    """The split that a path names."""

    kind: str
    config: str  # the rest of the name, which a configuration's splits share


def pick(available: Collection[str], split: str) -> str | None:
    """Return the one of the `available` splits that serves as `split`, if any. For 'val', that may be 'test'."""
    # Without a training split, one of another name is preferred, then 'val', then 'test'.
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
    """Sort files that hold many samples each, such as shards, into splits."""
    named = {name: _split_in(name.partition("?")[0], is_file=True) for name in names}
    if not any(named.values()):
        return _whole(names, cfg)
    has_train = any(split and split.kind == "train" for split in named.values())
    groups = defaultdict(list)
    for name, split in named.items():
        if split:
            groups[split].append(name)
        elif has_train:  # it is a split of its own, which takes its name without the numbers
            stem = re.sub(r"[\d_.-]*(-of-\d+)?(\.\w+)*$", "", posixpath.basename(name))
            groups[_Named(stem or posixpath.dirname(name) or "unnamed", "")].append(name)
        else:
            groups[_Named("train", "")].append(name)
    return _one_configuration(groups, cfg)


def of_images(names: list[str], cfg: ImageConfig) -> Splits:
    """Sort files that hold one sample each into splits, by their folders or else by their own names.

    Here a folder may be a class, so `car/` and `train/` are no splits, and nor are `toy_train/` and `test_tube/`
    among other classes.
    """
    folders = {folder: _split_in(folder) for folder in {name.rpartition("/")[0] for name in names}}
    named = set(filter(None, folders.values()))
    has_pair = any(split.kind != "train" and ("train", split.config) in named for split in named)
    all_named = all(folders.values()) and len({split.kind for split in named}) > 1
    train_and_spares = (
        ("train", "") in named
        and all(split or folder.split("/")[0] in ("", *_SPARE) for folder, split in folders.items())
        and len({folder.split("/")[0] for folder in folders}) > 1
    )
    groups = defaultdict(list)
    if has_pair or all_named or train_and_spares:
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
    """Take all the files as training data."""
    if cfg.data_config:
        raise UserError(f"--data_config {cfg.data_config}: {cfg.data} has no configurations. Leave it out.")
    return {"train": names}


def _one_configuration(groups: dict[_Named, list[str]], cfg: ImageConfig) -> Splits:
    """Keep the splits of the configuration that --data_config names, or of the only one."""
    configs = sorted({split.config for split in groups if split.kind == "train"})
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
    """Map our name for each of a data set's splits to its own. Of two of a kind, the shorter name gets ours."""
    theirs: dict[str, str] = {}
    for name in sorted(names, key=lambda name: len(name) if kind_of(name) else 0):
        kind = kind_of(name)
        theirs[kind if kind and kind not in theirs else name] = name
    return theirs


def enter(root: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Step into a split's folder, if all its files are in one."""
    shared = posixpath.commonpath([posixpath.dirname(name) for name in (names[0], names[-1])]).split("/")
    depth = next((index + 1 for index, part in enumerate(shared) if kind_of(part)), 0)
    prefix = "".join(f"{part}/" for part in shared[:depth])
    if prefix:
        names = [name[len(prefix) :] for name in names]
    return root / prefix, names


# ---------------------------------------------------------------------------------------------- words that name a split


@functools.lru_cache(maxsize=1024)
def kind_of(name: str) -> str | None:
    """Return 'train', 'val' or 'test' if a word in the name stands for that split."""
    split = _split_in(name)
    return split.kind if split else None


def without_kind(name: str) -> str:
    """Remove the word that names a split: trainA gives A, and cat_test gives cat."""
    return "_".join(part.strip("_-. ") for part in _WORD.sub("/", _words_apart(name), 1).split("/")).strip("_")


def _split_in(path: str, is_file: bool = False) -> _Named | None:
    """Find the first word in a path that names a split. In a file's name, what follows that word only numbers it."""
    path = _words_apart(path).lower()
    if not (word := _WORD.search(path)):
        return None
    before = path[: word.start()]
    after, is_folder, _ = path[word.end() :].partition("/")
    if is_file and not is_folder:
        before = re.sub(r"(^|/)[\d_.-]+$", "", before)
        after = ""
    rest = before + re.sub(r"^[_ -]?\d{1,3}$", "", after).strip("_- ")
    return _Named(str(word.lastgroup), rest.strip("/_-. "))


def _words_apart(name: str) -> str:
    """Put an underscore between the words of a name in camel case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
