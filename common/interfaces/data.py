"""What every kind of data offers: examples by index or as a stream, and one ordered pass shared among processes."""

import contextlib
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor
from torch.utils.data import get_worker_info
from tqdm import tqdm

from common import files
from common.backend import autocast, loader_workers, to_device
from common.errors import UserError, brief, notice, printable
from common.interfaces.models import Batch, Condition, Space
from common.interfaces.workers import Workers
from common.rng import Rng

_NAMED = 20  # skipped files that are named, before the rest are only counted
_WORTH_WORKERS = 512  # samples in one pass


class Unreadable(Exception):
    """(name, reason) of one bad file or sample, which is skipped."""


class Example(NamedTuple):
    x: np.ndarray  # uint8 for a picture that the codec has yet to encode; float32 once in the model's space
    label: int = 0
    context: Any = np.zeros(0, np.float32)  # or a Condition of a caption and two arrays


class Data:
    """A data set. Indexed ones define `size` and `read`; streams also define `records` and `endless`."""

    name: str
    space: Space
    size: int | None = None  # None for a stream of unknown length
    noun = "images"
    is_stream = False
    in_memory = False  # reading is too cheap to need workers
    holds_pictures = True  # `read` gives uint8
    keeps_pixels = False  # `prepare` puts the pictures that it encodes in the batch's context
    draws = False  # training draws its latents from a posterior, so `prepare` also takes an `Rng`
    root = ""
    other_splits: Sequence[str] = ()  # those that its source has beside it
    parts: Sequence[str | int] = ()  # its files within `root`, or its rows: names that survive a move

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.left_out: Counter[str] = Counter()  # what was never a sample, by the reason
        self.tally: Counter[str] = Counter()  # flawed samples since the last log line, by their key in it

    def read(self, record: Any, chance: np.ndarray | None = None) -> Example:
        """The example at an index, or in a stream's record. `chance` is five uniform numbers for augmentation."""
        raise NotImplementedError

    def records(self) -> Iterable[Any]:
        """One pass, in order."""
        return range(self.size or 0)

    def endless(self, seed: int, reader: int, readers: int) -> Iterator[Any]:
        """A stream's shuffled records, for one of several readers."""
        raise NotImplementedError

    def fingerprint(self) -> str | None:
        """Changes when the data does. None if that cannot be known, so that nothing is cached."""
        return None

    def notes(self, record: Any) -> Mapping[str, Any]:
        """What came with a record beside its picture, by column: its caption may be among them."""
        return {}

    def names(self, record: Any) -> Sequence[str]:
        """A record's path within the data, if it has one, and then without the folders of its split and wrappers."""
        return ()

    def underlying(self) -> "Data":
        """The data that holds the records, under any latents and conditions."""
        return self

    def picture(self, record: Any) -> tuple[Any, str]:
        """A record's path, bytes or pixels, and its name in messages."""
        return b"", self.name

    def annotations(self, record: Any) -> dict[str, Any]:
        """Whichever of 'labels', 'captions' and 'conditioning images' training takes of an underlying record."""
        return {}

    def peek(self, index: int) -> bytes:
        """Enough of one of `parts` to know it again."""
        return files.excerpt(os.path.join(self.root, str(self.parts[index])))

    def count_flaws(self, batch: Batch) -> None:
        """Add to `tally` what is amiss in a training batch, though not enough to skip a sample."""

    def skip(self, name: str, reason: str) -> None:
        if name in self.skipped:
            return
        self.skipped[name] = reason
        if get_worker_info() is None and len(self.skipped) <= _NAMED:  # workers hand their list to the loader
            message = printable(f"warning: skipped {name}: {reason}")
            message += "\nFurther skipped files are only counted." * (len(self.skipped) == _NAMED)
            if hasattr(self, "space"):  # found while reading, perhaps by this process alone
                tqdm.write(message, file=sys.stderr)
            else:
                notice(message)

    def leave_out(self, names: Sequence[str], reason: str) -> None:
        if names:
            self.left_out[reason] += len(names)
            notice(printable(f"warning: left out {len(names):,}, such as {names[0]}: {reason}."))

    def reasons(self) -> Counter[str]:
        """How many things are not used, for each reason."""
        return self.left_out + Counter(self.skipped.values())

    def nothing_readable(self) -> UserError:
        example = "".join(f" For example, {name}: {reason}." for name, reason in list(self.skipped.items())[:1])
        return UserError(f"{self.name} holds no readable {self.noun}.{example}")

    def shares(
        self, batch_size: int, limit: int | None = None, spread: bool = False, *, begin: int = 0, rows: Iterable = ()
    ) -> Iterator[tuple[Sequence[int], Batch | None]]:
        """One pass in order: this process's (positions, batch) in each round. All get the same number of rounds.

        `limit` takes the first samples, or with `spread` an even selection, as a set sorted by class needs.
        `rows` names them outright.
        """
        state = PartialState()
        records = itertools.islice(enumerate(rows or self.selection(limit, spread)), begin, None)
        rounds = iter(lambda: list(itertools.islice(records, batch_size * state.num_processes)), [])
        own = (each[state.process_index * batch_size :][:batch_size] for each in rounds)
        for examples in self.read_ahead(own, limit or self.size):
            yield list(examples), collate(list(examples.values())) if examples else None

    def read_ahead(
        self, chunks: Iterable[Sequence[tuple[int, Any]]], total: int | None
    ) -> Generator[dict[int, Example], None, None]:
        """For each chunk of (position, record), the readable examples by position. Workers read a large `total`."""
        few = self.in_memory or (total is not None and total < _WORTH_WORKERS)
        with contextlib.closing(Workers(self, self._readable, chunks, 0 if few else loader_workers())) as workers:
            yield from workers

    def batches(self, batch_size: int, limit: int | None = None, spread: bool = False) -> Iterator[Batch]:
        """This process's part of one ordered pass, on the device and in the model's space."""
        for _, batch in self.shares(batch_size, limit, spread):
            if batch is not None:
                yield self.prepare(batch, PartialState().device)

    def head(self, count: int, spread: bool = False) -> Batch:
        """The first samples, or with `spread` an even selection: the same on every process, and ready for the model."""
        if not (examples := self._readable(enumerate(self.selection(count, spread)))):
            raise UserError(f"{self.name}: none of {count} samples could be read. Is the data still there?")
        return self.prepare(collate(list(examples.values())), PartialState().device)

    def _readable(self, records: Iterable[tuple[int, Any]]) -> dict[int, Example]:
        examples = {}
        for position, record in records:
            try:
                examples[position] = self.read(record)
            except Unreadable as error:
                self.skip(*error.args)
        return examples

    def selection(self, limit: int | None, spread: bool) -> Iterable[Any]:
        if spread and limit and self.size and self.size > limit and not self.is_stream:
            return (i * self.size // limit for i in range(limit))
        return itertools.islice(self.records(), limit)

    def prepare(self, batch: Batch, device: torch.device, rng: Rng | None = None) -> Batch:
        x, labels, context = (to_device(part, device) for part in batch)
        if x.dtype == torch.uint8:
            x, context = self.encode(x), x if self.keeps_pixels else context
        if self.draws:
            mean, std = x.chunk(2, dim=1)
            x = mean + std * rng.normal(*mean.shape[1:]) if rng else mean
        return Batch(x, labels, context)

    def encode(self, pictures: Tensor) -> Tensor:
        """From uint8 to the model's space, or if it `draws`, to the posterior's mean and deviation."""
        codec: Any = self.space.codec
        with torch.no_grad(), autocast():
            return (codec.model.moments if self.draws else codec.encode)(pictures / 127.5 - 1)


class _Refusal(str):
    """A reason that lies with the system, such as a permission, and not in what a file holds."""


def reason_for(error: BaseException, words: str = "") -> str:
    """Why a file is skipped, in `words` or else the error's own."""
    return (_Refusal if isinstance(error, OSError) and error.errno else str)(words or brief(error))


def may_pass(reasons: Iterable[str]) -> bool:
    """Whether a skipped file might be read another time, so that nothing should be cached without it."""
    return any(isinstance(reason, _Refusal) for reason in reasons)


def collate(examples: Sequence[Example]) -> Batch:
    x, labels, context = zip(*examples, strict=True)
    return Batch(_stack(x), _stack(labels).long(), _stack(context))


def _stack(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Condition):
        captions, partners, pixels = zip(*parts, strict=True)
        return Condition(np.array(captions, object), _stack(partners), _stack(pixels))
    return torch.from_numpy(np.array(parts))


def choose_size(resolution: str, sizes: set[tuple[int, int]], train: bool) -> tuple[int, int]:
    """The height and width that --resolution asks for, given those that the data has."""
    if resolution and resolution != "own":
        if not (match := re.fullmatch(r"([1-9]\d*)(?:\s*[xX×]\s*([1-9]\d*))?", str(resolution).strip())):
            raise UserError(f"--resolution {resolution} must be a size such as 64, or a height and width: 96x64.")
        return int(match[1]), int(match[2] or match[1])
    size = next(iter(sizes))
    if len(sizes) == 1 and (max(size) <= 256 or not train):
        return size
    if resolution == "own":
        raise UserError("The images are large or of mixed sizes. Choose the size to train at, as in --resolution 256.")
    side = 64 if train else 256
    notice(f"The images are large or of mixed sizes: using {side}x{side}. --resolution sets another.")
    return side, side
