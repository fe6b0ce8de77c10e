"""Which of some data's classes a model knows already."""

import re
from collections import defaultdict
from collections.abc import Sequence


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _imagenet_names(known: Sequence[str]) -> list[list[str]]:
    """Each class's synset and other names, if these are ImageNet's 1,000 in their usual order."""
    if len(known) == 1000:
        from timm.data import ImageNetInfo

        info = ImageNetInfo()
        names = [[info.index_to_label_name(i), *info.index_to_description(i).split(",")] for i in range(1000)]
        agree = sum(_plain(own.split(",")[0]) in map(_plain, each) for own, each in zip(known, names, strict=True))
        if agree > 900:  # lists of them differ in a few spellings
            return names
    return [[] for _ in known]


def known_rows(classes: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Each class's index in `known`: by its name, or else by an alias or synset that only one of them has."""
    exact, by_name, by_alias = {name: row for row, name in enumerate(known)}, defaultdict(set), defaultdict(set)
    for row, (name, others) in enumerate(zip(known, _imagenet_names(known), strict=True)):
        by_name[_plain(name)].add(row)
        for alias in (*name.split(","), *others):
            by_alias[_plain(alias)].add(row)

    def find(name: str) -> int | None:
        aliases = (by_alias[_plain(alias)] for alias in name.split(","))
        rows = {exact[name]} if name in exact else by_name[_plain(name)] or set.intersection(*aliases)
        return min(rows) if len(rows) == 1 else None

    return list(map(find, classes))
