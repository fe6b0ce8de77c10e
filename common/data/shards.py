"""WebDataset shards: tar files, local or wherever fsspec reaches. No name is ever given to a shell."""

import contextlib
import itertools
import json
import posixpath
import re
import shlex
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fsspec
import xxhash

from common import files
from common.config import ImageConfig
from common.data import splits, tree
from common.data.base import Unreadable, reason_for
from common.data.decoding import EXTENSIONS
from common.data.stream import Record, Stream
from common.data.tables import as_text, label_in
from common.errors import UserError, brief, printable, redact, require
from common.files import Fingerprint, digest
from common.rng import random_subset

_BESIDE = (".cls", ".json", ".txt", ".caption")  # the files that may come with an image
SUFFIXES = (".tar", ".tar.gz", ".tgz")

# Pieces of the advice for image folders that are still packed.
_UNPACK_EACH = 'do into=images/$(basename "$each" | cut -d. -f1); mkdir -p "$into" && tar -xf "$each" -C "$into"; done'
_THEN = "and pass --data images"


class Shards(Stream):
    """A stream of tar files, in which the files of one sample share a name and lie together."""

    def __init__(self, name: str, shards: list[str], cfg: ImageConfig, train: bool) -> None:
        super().__init__()
        require("webdataset", "Reading shards")
        self.name = redact(name)
        self.shards = shards
        self.num_shards = len(shards)
        self.is_local = not files.is_url(shards[0])
        self._cfg = cfg
        self.open([], cfg, train)
        unlabelled = cfg.conditional and train and not self.space.classes
        refuse_folders(self.name, shards, [kept.record for kept in self._index.kept], unlabelled)
        if cfg.label_column and unlabelled:
            raise UserError(f"--label_column {cfg.label_column} is not a key in the .json of the samples in {name}.")

    def files(self) -> list[str]:
        return self.shards

    def identify(self) -> Fingerprint:
        """Over a network, the first images of a few shards stand for the blocks that are read of local files."""
        if self.is_local:
            return super().identify()
        with ThreadPoolExecutor(16) as pool:
            states = list(pool.map(_remote_state, self.shards))
        names = [posixpath.basename(shard.partition("?")[0]) for shard in self.shards]
        shards = random_subset(self.num_shards, 16)
        firsts = (record for shard in shards for record in itertools.islice(self.read_shard(shard), 2))
        hashes = [xxhash.xxh3_64_hexdigest(bytes(record.source)) for record in firsts]  # type: ignore[arg-type]
        return Fingerprint({"samples": digest(names, [state.get("size") for state in states], hashes)}, digest(states))

    def read_shard(self, shard: int) -> Iterator[Record]:
        path = self.shards[shard]
        try:
            yield from files.resumed(lambda: self._read_once(path), redact(path))
        except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
            cause = error.__cause__ or error
            words = brief(cause).partition(" @ ")[0]
            self.skip(redact(path), reason_for(cause, f"the rest of this shard cannot be read ({words})"))

    def _read_once(self, shard: str) -> Iterator[Record]:
        from webdataset.tariterators import tar_file_iterator

        passed_over = 0

        def wanted(member: str) -> bool:
            nonlocal passed_over
            passed_over = 0 if member.lower().endswith(EXTENSIONS) else passed_over + 1
            if passed_over > 5000:
                raise ValueError("it has 5,000 members in a row that are not images")
            if posixpath.basename(member).startswith("."):
                return False
            if reason := tree.why_unread(member):
                self.skip(f"{redact(shard)}:{member}", reason)
            return member.lower().endswith((*EXTENSIONS, *_BESIDE, *SUFFIXES))

        def key(member: dict[str, Any]) -> str:  # webdataset's rule: up to the first dot of the file's name
            folder, name = posixpath.split(member["fname"])
            return posixpath.join(folder, name.partition(".")[0])

        has_image: dict[str, bool] = {}  # whether each key's first members had an image
        with _open(shard) as raw:
            stream = _Tail(raw)
            for name, group in itertools.groupby(tar_file_iterator(stream, select_files=wanted), key):
                members = list(group)
                if not any(has_image.values()) and members[0]["fname"].lower().endswith(SUFFIXES):
                    raise tar_of_tars(shard)
                records = list(self._pair_up(redact(shard), members))
                apart = has_image.setdefault(name, bool(records)) != bool(records)
                if apart and self._train:
                    raise UserError(
                        f"{redact(shard)} is not sorted: the files of {name} are apart, so its image would lose its "
                        "label or caption. Pack it again with `tar --sort=name`, or unpack it."
                    )
                yield from records
            if not stream.ended_well():
                raise EOFError("it ends early")

    def _pair_up(self, shard: str, members: list[dict[str, Any]]) -> Iterator[Record]:
        """Make a record of each image with one key. `a.v2.jpg` is labelled by `a.v2.cls`, or else `a.cls`."""
        images = [member["fname"] for member in members if member["fname"].lower().endswith(EXTENSIONS)]
        masks = tree.masks_among(images) if len(images) > 1 else ()
        by_stem: dict[str, dict[str, bytes]] = {}
        for position, member in enumerate(members, 1):
            name, content = member["fname"], member["data"]
            stem, extension = posixpath.splitext(name)
            fields = by_stem.setdefault(stem, {})
            if name in masks:
                self.skip(f"{shard}:{name}", tree.MASKS)
            elif name in images and tree.has_mark(content):
                self.skip(f"{shard}:{name}", tree.OUTPUTS)
            elif name in images and fields.keys() & EXTENSIONS:
                self.skip(f"{shard}:{name}, member {position} of its key", "another image has the same key")
            else:
                fields.setdefault(extension.lower(), content)
        shared = by_stem[min(by_stem, key=len)]
        for stem, fields in by_stem.items():
            extension = next((extension for extension in fields if extension in EXTENSIONS), "")
            if extension:
                path = stem + extension
                metadata = _metadata(shared | fields, f"{shard}:{stem}")
                label = self._label(shared | fields, metadata, f"{shard}:{path}")
                yield Record(fields[extension], f"{shard}:{path}", label, posixpath.normpath(path), metadata)

    def _label(self, fields: dict[str, bytes], metadata: dict[str, Any], name: str) -> int | str | None:
        """Read a number or a word from the `.cls` or the `.json`. A negative number means no label."""
        column = self._cfg.label_column
        if ".cls" in fields and not column:
            metadata = {"cls": fields[".cls"].decode("utf-8-sig", "replace")}
        elif not (self._cfg.conditional and self._train):  # labels that are not trained on must raise no error
            usual = ("label", "cls", "class", "class_id")
            metadata = {key: metadata[key] for key in usual if isinstance(metadata.get(key), int | float | str)}
        text = label_in(metadata, column, name) or "-1"
        if re.fullmatch(r"-?[0-9]+", text):
            return int(text) if int(text) >= 0 else None
        return text


def _metadata(fields: dict[str, bytes], name: str) -> dict[str, Any]:
    """Gather a sample's `.json` and its caption. Unreadable text is kept as an error, to be raised if it is used."""
    metadata: dict[str, Any] = {}
    try:
        for suffix in sorted(fields.keys() & {".caption", ".txt", ".json"}):
            text = as_text(fields[suffix], name + suffix)
            if suffix != ".json":
                metadata["txt"] = text
    except Unreadable as error:
        metadata["txt"] = error
    with contextlib.suppress(ValueError, TypeError):
        parsed = json.loads(fields.get(".json", b"{}"), parse_constant=lambda _: None)
        metadata = ({"label": parsed} if isinstance(parsed, int) else parsed) | metadata
    return metadata


class _Tail:
    """A stream that remembers how it ended: a whole tar file ends in zeros, and Python's reader does not check."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.head = self.tail = b""

    def read(self, size: int) -> bytes:
        chunk = self.stream.read(size)
        self.head = self.head or chunk[:2]
        self.tail = (self.tail + chunk[-1024:])[-1024:]
        return chunk

    def ended_well(self) -> bool:
        while self.read(1 << 16):
            pass
        return self.head == b"\x1f\x8b" or self.tail == bytes(1024)


# --------------------------------------------------------------------------------------------------------- remote files


def list_remote(url: str, flag: str) -> list[str]:
    """List the shards that a URL with braces names. Unless it is HTTP, it may be a folder or have wildcards."""
    shards = []
    for pattern in tree.expand_braces(url):
        if _is_http(pattern) or (pattern.lower().endswith(SUFFIXES) and "*" not in pattern):
            shards.append(pattern)
            continue
        system = _file_system(pattern)
        try:
            paths = files.retried(system.glob if "*" in pattern else system.find, pattern, pattern)
        except UserError:
            raise
        except Exception as error:  # each file system raises its own types
            raise UserError(f"{flag} {pattern} cannot be listed ({brief(error)}).") from None
        shards += [system.unstrip_protocol(path) for path in sorted(paths) if path.lower().endswith(SUFFIXES)]
    if not shards:
        raise UserError(f"{flag} {url} holds no .tar shards, and nothing else is read from a URL. Copy or mount it.")
    return shards


def _open(shard: str) -> Any:
    if not files.is_url(shard):
        return open(shard, "rb")  # noqa: SIM115
    options = {"block_size": 0} if _is_http(shard) else {}  # as one stream, since not every server gives ranges
    return _system_of(shard).open(shard, "rb", **options)


def _remote_state(shard: str) -> dict[str, Any]:
    """Return a shard's size, and whatever else its server tells of its version."""
    with contextlib.suppress(OSError):  # the reader reports one that is gone
        state = files.retried(_system_of(shard).info, shard, shard)
        return {key: value for key, value in state.items() if key not in ("name", "url")}
    return {}


def _system_of(shard: str) -> Any:
    if not _is_http(shard):
        return _file_system(shard)
    timeout = require("aiohttp", "Reading over HTTP").ClientTimeout(sock_connect=60, sock_read=60)  # and no total
    client = {"timeout": timeout, "trust_env": True, "raise_for_status": True}
    return _file_system(shard, client_kwargs=client, encoded=True)


def _file_system(url: str, **options: Any) -> Any:
    try:
        return fsspec.filesystem(url.partition("://")[0].lower(), **options)
    except (ImportError, ValueError) as error:  # fsspec says what to install
        raise UserError(f"{url} cannot be opened: {brief(error)}.") from None


def _is_http(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


# ---------------------------------------------------------------------------------- image folders that are still packed


def refuse_folders(name: str, shards: Sequence[str], records: Sequence[Record], wants_classes: bool) -> None:
    """Refuse an image folder that is still packed. Read as shards, it would lose its classes and its splits.

    `records` are a random subset of the samples. `wants_classes` says that labels are wanted, and that none were found.
    """
    paths = sorted(record.path for record in records)
    listed = _quoted(shards[0]) if len(shards) == 1 else _quoted(posixpath.commonpath(shards)) + "/*.t*[rz]"
    unpack = f'mkdir images && for each in {listed}; do tar -xf "$each" -C images; done'
    or_else = "or add --no_conditional to do without classes"
    kinds = sorted(splits.of_images(paths, ImageConfig(data=name)))
    if len(kinds) > 1:
        raise UserError(f"{name} holds the splits {', '.join(kinds)} together. Unpack it, {_THEN}:\n  {unpack}")
    if not wants_classes or any(record.metadata for record in records):
        return
    stems = [posixpath.basename(shard).partition(".")[0] for shard in shards]
    if len(_words(stems)) == len(shards) > 1:
        raise UserError(
            f"The samples of {name} have no labels, and each tar could be a class. Unpack them {_THEN}, {or_else}:\n"
            f"  for each in {listed}; {_UNPACK_EACH}"
        )
    folders = {posixpath.dirname(path) for path in paths}
    if len(folders) > len(shards) or len(_words(map(posixpath.basename, folders))) > 1:
        raise UserError(
            f"The samples of {name} have no labels, and its folders, such as {printable(max(folders))}, could be "
            f"classes. Unpack it {_THEN}, {or_else}:\n  {unpack}"
        )


def tar_of_tars(shard: str) -> UserError:
    command = f"mkdir inner && tar -xf {_quoted(shard)} -C inner && for each in inner/*.tar*; {_UNPACK_EACH}"
    return UserError(f"{redact(shard)} holds more tars, as ImageNet's does. Unpack it twice, {_THEN}:\n  {command}")


def _quoted(shard: str) -> str:
    return shlex.quote(printable(redact(shard)))


def _words(names: Iterable[str]) -> set[str]:
    """Return the names that differ in more than their digits. An ImageNet synset's number counts as its name."""
    return {name if re.fullmatch(r"n\d{8}", name) else re.sub(r"\d", "", name) for name in names}
