"""Telling whether a run's data is the data that it began on, wherever that is now and whatever was added to it."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from common import files
from common.interfaces import Data, Unreadable

_MARKS, _SUMMED = 16, 512  # records that are marked one by one, and that one digest stands for


def _digests(data: Data, indices: Collection[int]) -> dict[int, str]:
    found = {}
    for index in indices:
        with contextlib.suppress(OSError):  # the reader reports a file that is gone
            found[index] = xxhash.xxh3_64_hexdigest(
                files.retried(data.peek, f"{data.name}: {data.parts[index]}", index)
            )
    return found


def _alias(name: Any) -> str:
    """Checkpoints get published, and the names of files may be private."""
    return xxhash.xxh3_64_hexdigest(str(name).encode(errors="backslashreplace"))


def describe(data: Data) -> dict[str, Any]:
    """JSON for a checkpoint: the digests of an even spread of the data's parts, by name."""
    spread = set(np.linspace(0, len(data.parts) - 1, min(_MARKS, len(data.parts)), dtype=int).tolist())
    marks = {_alias(data.parts[index]): digest for index, digest in _digests(data, sorted(spread)).items()}
    some = _annotated(data, data.underlying().selection(_MARKS, spread=True))
    many = [] if data.is_stream else data.underlying().selection(_SUMMED, spread=True)
    summed = _alias([_annotations(data, record) for record in many]) if some else ""
    return {"parts": len(data.parts), "size": data.size, "marks": marks, "annotations": some, "summed": summed}


def _annotations(data: Data, record: Any) -> dict[str, str]:
    with contextlib.suppress(OSError, Unreadable):
        return {kind: _alias(value) for kind, value in files.retried(data.annotations, data.name, record).items()}
    return {}


def _annotated(data: Data, records: Iterable[Any]) -> dict[str, dict[str, str]]:
    """For each kind of annotation, its digest by the name and the contents of the picture that it belongs to."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for record in records:
        with contextlib.suppress(OSError, Unreadable):
            for kind, digest in _annotations(data, record).items():
                source, name = data.underlying().picture(record)
                content = files.retried(files.excerpt, name, source) if isinstance(source, str) else bytes(source)
                found[kind][_name(data, record) + xxhash.xxh3_64_hexdigest(content)] = digest
    return dict(found)


def _name(data: Data, record: Any) -> str:
    return _alias(tuple(data.underlying().names(record))[-1:])


def reannotated(before: Mapping[str, Any], now: Mapping[str, Any], data: Data) -> list[str]:
    """The kinds of annotation that differ for over a quarter of the pictures marked `before`, of those still found."""
    old, new = before.get("annotations", {}), now["annotations"]
    if old and old != new and not data.is_stream and data.underlying().names(0):  # added files may have moved them
        wanted = {key[:16] for marks in old.values() for key in marks}
        named = _annotated(data, (record for record in data.underlying().records() if _name(data, record) in wanted))
        new = {kind: marks | named.get(kind, {}) for kind, marks in new.items()}
    differs = {
        kind: [digest != new[kind][key] for key, digest in marks.items() if key in new.get(kind, {})]
        for kind, marks in old.items()
    }
    return [kind for kind, each in differs.items() if 4 * sum(each) > len(each)]


def recognises(before: Mapping[str, Any], now: Mapping[str, Any], data: Data) -> bool:
    """Whether `data`, which `now` describes, has most parts marked `before`: by those names, or in those places."""
    wanted, found = set(before["marks"].values()), set(now["marks"].values())
    if not wanted or not found or wanted <= found:  # a copy's own reader may mark nothing
        return True
    named = [index for index, name in enumerate(data.parts) if _alias(name) in before["marks"]]
    return 2 * len(wanted & (found | set(_digests(data, named).values()))) > len(wanted)
