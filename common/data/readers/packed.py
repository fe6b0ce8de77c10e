"""Picture folders that are still packed. Read as shards, they would lose their classes and their splits."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Sequence

from common.config import ImageConfig
from common.data import splits
from common.data.readers.census import Record
from common.errors import UserError, printable, redact

_EACH = 'do into=pictures/$(basename "$each" | cut -d. -f1); mkdir -p "$into" && tar -xf "$each" -C "$into"; done'
_THEN = "and pass --data pictures"


def _quoted(shard: str) -> str:
    return shlex.quote(printable(redact(shard)))


def _words(names: Iterable[str]) -> set[str]:
    """The different ones among these, but for their numbers. A synset's number is its name."""
    return {name if re.fullmatch(r"n\d{8}", name) else re.sub(r"\d", "", name) for name in names}


def tar_of_tars(shard: str) -> UserError:
    command = f"mkdir inner && tar -xf {_quoted(shard)} -C inner && for each in inner/*.tar*; {_EACH}"
    return UserError(f"{redact(shard)} holds more tars, as ImageNet's does. Unpack it twice, {_THEN}:\n  {command}")


def refuse_folders(name: str, shards: Sequence[str], records: Sequence[Record], wants_classes: bool) -> None:
    """`records` are a random part of the shards, whose samples have no labels if it `wants_classes`."""
    paths = sorted(record.path for record in records)
    listed = _quoted(shards[0]) if len(shards) == 1 else _quoted(posixpath.commonpath(shards)) + "/*.t*[rz]"
    unpack = f'mkdir pictures && for each in {listed}; do tar -xf "$each" -C pictures; done'
    or_else = "or add --no_conditional to do without classes"
    if len(found := splits.of_pictures(paths, ImageConfig(data=name))) > 1:
        raise UserError(f"{name} holds the splits {', '.join(sorted(found))} together. Unpack it, {_THEN}:\n  {unpack}")
    if not wants_classes or any(record.notes for record in records):
        return
    stems = [posixpath.basename(shard).partition(".")[0] for shard in shards]
    if len(_words(stems)) == len(shards) > 1:
        raise UserError(
            f"The samples of {name} have no labels, and each tar could be a class. Unpack them {_THEN}, {or_else}:\n"
            f"  for each in {listed}; {_EACH}"
        )
    folders = {posixpath.dirname(path) for path in paths}
    if len(folders) > len(shards) or len(_words(map(posixpath.basename, folders))) > 1:
        raise UserError(
            f"The samples of {name} have no labels, and its folders, such as {printable(max(folders))}, could be "
            f"classes. Unpack it {_THEN}, {or_else}:\n  {unpack}"
        )
