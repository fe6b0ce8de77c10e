"""WebDataset shards: tar files, local or over HTTP. We open them ourselves, so that no name reaches a shell."""

import contextlib
import http.client
import itertools
import json
import posixpath
import random
import tarfile
import urllib.request
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from common import files
from common.config import ImageConfig
from common.data.decode import EXTENSIONS
from common.data.stream import LOOK_AHEAD, Record, Stream
from common.errors import brief, require
from common.rng import mix

_BESIDE = (".cls", ".json", ".txt")
SUFFIXES = (".tar", ".tar.gz", ".tgz")


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _shown(shard: str) -> str:
    return shard.partition("?")[0] if is_url(shard) else shard  # a query may hold a token


def _label(fields: dict[str, bytes]) -> int | None:
    """From `.cls`, or from a `.json` with a whole number under one of the usual keys."""
    with contextlib.suppress(ValueError, TypeError, StopIteration):
        if ".cls" in fields:
            value = int(fields[".cls"].decode("utf-8-sig"))
        else:
            value = json.loads(fields.get(".json", b"{}"))
            if isinstance(value, dict):
                value = next(value[key] for key in ("label", "cls", "class", "class_id") if key in value)
        return int(value) if float(value) == int(value) >= 0 else None
    return None


def _notes(fields: dict[str, bytes]) -> dict[str, Any]:
    notes = {"txt": fields[".txt"].decode("utf-8-sig", "replace")} if ".txt" in fields else {}
    with contextlib.suppress(ValueError, TypeError):
        notes = json.loads(fields.get(".json", b"{}")) | notes
    return notes


class _Tail:
    """A stream that remembers how it ended: a whole tar file ends in zeros, and Python's reader does not check."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.head, self.tail = stream, b"", b""

    def read(self, size: int) -> bytes:
        chunk = self.stream.read(size)
        if not chunk and getattr(self.stream, "length", None):  # of an HTTP reply, what was promised and has not come
            raise ConnectionError("the server closed the connection early")
        self.head, self.tail = self.head or chunk[:2], (self.tail + chunk[-1024:])[-1024:]
        return chunk

    def ended_well(self) -> bool:
        while self.read(1 << 16):
            pass
        return self.head == b"\x1f\x8b" or self.tail == bytes(1024)


class Shards(Stream):
    def __init__(self, name: str, shards: list[str], cfg: ImageConfig, train: bool) -> None:
        super().__init__()
        require("webdataset", "Reading shards")
        self.name, self.shards = name, shards
        self.parts = [posixpath.basename(_shown(shard)) for shard in shards]
        self.open(self._look_ahead(), [], cfg, train)

    def _look_ahead(self) -> Iterator[Record]:
        """The start of a spread of shards. If that was all of them, the set's size is known too."""
        chosen = np.unique(np.linspace(0, len(self.shards) - 1, 32, dtype=int))
        total, whole = 0, len(chosen) == len(self.shards)
        for done, index in enumerate(chosen):
            quota, count = (LOOK_AHEAD - total) // (len(chosen) - done), 0
            for record in itertools.islice(self._read_shard(self.shards[index]), quota):
                count += 1
                yield record
            total, whole = total + count, whole and count < quota
        self.size = total if whole else None

    def records(self) -> Iterable[Record]:
        return itertools.chain.from_iterable(map(self._read_shard, self.shards))

    def shuffled_pass(self, seed: int, number: int, reader: int, readers: int) -> Iterable[Record]:
        """Each reader goes through all shards in an order of its own, drawn anew for each pass."""
        order = random.Random(mix(seed, number, reader)).sample(self.shards, len(self.shards))
        return itertools.chain.from_iterable(map(self._read_shard, order))

    def fingerprint(self) -> str | None:
        if any(map(is_url, self.shards)):
            return None
        return files.digest(files.digest_listing(self.shards), self.decoder.shape, self.decoder.quick)

    def peek(self, index: int) -> bytes:
        first = itertools.islice(self._read_shard(self.shards[index]), 2)
        return b"".join(record.source for record in first if isinstance(record.source, bytes))

    def _read_shard(self, shard: str) -> Iterator[Record]:
        try:
            yield from files.resumed(lambda: self._read_once(shard), _shown(shard))
        except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, http.client.HTTPException) as error:
            self.skip(_shown(shard), f"the rest of this shard cannot be read ({brief(error).partition(' @ ')[0]})")

    def _read_once(self, shard: str) -> Iterator[Record]:
        from webdataset.tariterators import tar_file_iterator

        passed_over = 0

        def wanted(member: str) -> bool:
            nonlocal passed_over
            passed_over = 0 if member.lower().endswith(EXTENSIONS) else passed_over + 1
            if passed_over > 5000:
                raise ValueError("it has 5,000 members in a row that are not images")
            return posixpath.basename(member)[:1] != "." and member.lower().endswith((*EXTENSIONS, *_BESIDE))

        def key(member: dict[str, Any]) -> str:  # webdataset's rule: up to the first dot of the file's name
            folder, name = posixpath.split(member["fname"])
            return posixpath.join(folder, name.partition(".")[0])

        with urllib.request.urlopen(shard, timeout=60) if is_url(shard) else open(shard, "rb") as raw:
            stream = _Tail(raw)
            for _, group in itertools.groupby(tar_file_iterator(stream, select_files=wanted), key):
                yield from self._pair_up(_shown(shard), {member["fname"]: member["data"] for member in group})
            if not stream.ended_well():
                raise EOFError("it ends early")

    @staticmethod
    def _pair_up(shard: str, members: dict[str, bytes]) -> Iterator[Record]:
        """`a.v2.jpg` takes its label from `a.v2.cls`, or else from `a.cls`."""
        by_stem: dict[str, dict[str, bytes]] = {}
        for name, content in members.items():
            stem, extension = posixpath.splitext(name)
            by_stem.setdefault(stem, {})[extension.lower()] = content
        shared = by_stem[min(by_stem, key=len)]
        for stem, fields in by_stem.items():
            if extension := next((extension for extension in fields if extension in EXTENSIONS), ""):
                label, path = _label(fields), stem + extension
                label = _label(shared) if label is None else label
                yield Record(
                    fields[extension], f"{shard}:{path}", label, posixpath.normpath(path), _notes(shared | fields)
                )
