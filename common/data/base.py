"""What every kind of data offers: examples by index or as a stream, and one ordered pass shared among processes."""

import contextlib
import copy
import itertools
import math
import re
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor
from torch.utils.data import get_worker_info
from tqdm import tqdm

from common.backend import autocast, loader_workers, to_device
from common.data.workers import Workers
from common.errors import UserError, brief, notice, printable, redact
from common.files import Fingerprint, digest, fingerprint, read_bytes
from common.interfaces import Batch, Condition, Space
from common.rng import Rng, random_subset

_NAMED = 20  # skipped files that are named, before the rest are only counted
_WORTH_WORKERS = 512  # samples in one pass
EMPTY: Any = np.zeros(0, np.float32)  # stands for a part of an example that is not in use


class Unreadable(Exception):
    """(name, reason) of one bad file or sample, which is skipped."""


class LabelError(UserError):
    """The data's labels are lacking or unclear. Its images could be read without them."""


class Example(NamedTuple):
    x: np.ndarray  # uint8 for an image that the codec has yet to encode; float32 once in the model's space
    label: int = 0
    context: Any = EMPTY  # or a Condition of a caption and two arrays


class Loads(Protocol):
    def load(self, record: Any, chance: np.ndarray | None = None) -> Example: ...


class Data:
    """A `size`, a `read` of one example on the host, and a `prepare` of a batch for the model.

    A reader defines `load`, and a stream also `records`, `random_subset` and `endless`. What is added to a reader is an
    attribute of a `view` of it, and `read` puts them together.
    """

    name: str
    space: Space
    size: int | None = None  # None for a stream of unknown length
    noun = "images"
    is_stream = False
    in_memory = False  # reading is too cheap to need workers
    holds_images = True  # `load` gives uint8
    keeps_pixels = False  # `prepare` puts the images that it encodes in the batch's context
    samples_posterior = False  # training samples its latents, so `prepare` also takes an `Rng`
    other_splits: Sequence[str] = ()  # those that its source has beside it
    max_skipped = 0.05  # as the flag has it
    chosen: np.ndarray | None = None  # the reader's record for each index, if only some of them are used
    class_numbers: Sequence[int] = ()  # a model's number for each of the reader's classes, if they differ
    latents: "Loads | None" = None  # a cache, which is read in the reader's place
    conditions: Any = None  # the `Conditions` that give each record's caption and conditioning image

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.left_out: Counter[str] = Counter()  # what was never a sample, by the reason
        self.tally: Counter[str] = Counter()  # flawed samples since the last log line, by their key in it
        self._fingerprint: list[Fingerprint] = []  # once it is known, to any view

    def view(self, **attributes: Any) -> Self:
        """The same reader with other attributes. The two share what they find out about its files."""
        view = copy.copy(self)
        vars(view).update(attributes)
        return view

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        return self.view(chosen=np.array(indices) if self.chosen is None else self.chosen[indices], size=len(indices))

    def record(self, index: Any) -> Any:
        """What the reader knows an example by. A stream's records stand for themselves."""
        return index if self.chosen is None else int(self.chosen[index])

    def load(self, record: Any, chance: np.ndarray | None = None) -> Example:
        raise NotImplementedError

    def read(self, index: Any, chance: np.ndarray | None = None) -> Example:
        """`chance` is five uniform numbers, for the crop and the mirror."""
        record = self.record(index)
        x, label, context = (self.latents or self).load(record, chance)
        if self.conditions:
            return Example(x, 0, self.conditions.read(record, chance)._replace(pixels=context))
        return Example(x, self.class_numbers[label] if self.class_numbers else label, context)

    def prepare(self, batch: Batch, device: torch.device, rng: Rng | None = None) -> Batch:
        """On the device and in the model's space. Latents are drawn with `rng`, and are the mode without it."""
        x, labels, context = (to_device(each, device) for each in (batch.x, batch.labels, batch.pixels))
        if x.dtype == torch.uint8:
            x, context = self.encode(x), x if self.keeps_pixels else context
        if self.samples_posterior:
            mean, std = x.chunk(2, dim=1)
            x = mean + std * rng.normal(*mean.shape[1:]) if rng else mean
        if batch.condition:
            return Batch(x, labels, encode_condition(batch.condition, self.space, device)._replace(pixels=context))
        return Batch(x, labels, context)

    def encode(self, pictures: Tensor) -> Tensor:
        """From uint8 to the model's space, or if it `draws`, to the posterior's mean and deviation."""
        codec: Any = self.space.codec
        with torch.no_grad(), autocast():
            return (codec.model.moments if self.samples_posterior else codec.encode)(pictures / 127.5 - 1)

    def draw(self, rng: Rng) -> Condition:
        """The condition of a random record for each of `rng`'s positions, on its device. No sample is read."""
        return encode_condition(self.conditions.draw(rng), self.space, rng.device)

    # ---- what a reader may define

    def records(self) -> Iterable[Any]:
        """One pass, in order."""
        return range(self.size or 0)

    def random_subset(self, limit: int) -> Iterable[Any]:
        """The same one every time, in order."""
        return random_subset(self.size or 0, limit)

    def endless(self, seed: int, reader: int, readers: int) -> Iterator[Any]:
        """A stream's shuffled records, for one of several readers."""
        raise NotImplementedError

    def files(self) -> Sequence[Any]:
        """The paths of all files that hold its samples."""
        return ()

    def metadata(self, record: Any) -> Mapping[str, Any]:
        """What came with a record beside its image, by column: its caption may be among them."""
        return {}

    def names(self, record: Any) -> Sequence[str]:
        """A record's path within the data, if it has one, and then without the folders of its split and wrappers."""
        return ()

    def stored_image(self, record: Any) -> tuple[Any, str]:
        """A record's path, bytes or pixels, and its name in messages."""
        return b"", self.name

    def content(self, record: Any) -> bytes:
        """A sample as it is stored. Exact copies have the same."""
        source = self.stored_image(record)[0] if self.holds_images else self.load(record).x
        if isinstance(source, str):
            return read_bytes(Path(source))
        return source if isinstance(source, bytes) else source.tobytes()

    def identify(self) -> Fingerprint:
        """What `fingerprint` remembers."""
        return fingerprint("samples", paths) if (paths := self.files()) else Fingerprint({}, None)

    def labels_digest(self) -> str:
        return ""

    # ---- knowing it again

    def fingerprint(self) -> Fingerprint:
        """By this a resume, a cache, a journal and a default reference know the samples again."""
        if not self._fingerprint:
            self._fingerprint.append(self.identify())
        return self._fingerprint[0]

    def annotated(self) -> Fingerprint:
        """The fingerprint, with that of whichever labels, captions and conditioning images come with the samples."""
        if self.conditions:
            return self.fingerprint() | self.conditions.fingerprint()
        labels = self.labels_digest()
        return self.fingerprint() | Fingerprint({"labels": labels} if labels else {})

    def digest(self) -> str:
        """Of the samples and what comes with them, wherever they lie."""
        return digest(self.annotated().contents)

    def cache_key(self) -> str | None:
        """Follows all that `read` gives. None if a change could go unseen, so that nothing is cached."""
        decoder, whole = getattr(self, "decoder", None), self.annotated()
        if whole.times is None:
            return None
        return digest(whole, self.size, decoder and decoder.describe(), *self.subset_rows())

    def subset_rows(self) -> list[int]:
        """What tells a subset from its whole set, which has none."""
        return [] if self.chosen is None else self.chosen.tolist()

    # ---- what cannot be used

    def skip(self, name: str, reason: str) -> None:
        if name in self.skipped:
            return
        self.skipped[name] = reason
        if get_worker_info() is None and len(self.skipped) <= _NAMED:  # workers hand their list to the loader
            message = printable(f"warning: skipped {name}: {reason}")
            message += "\nFurther skipped files are only counted." * (len(self.skipped) == _NAMED)
            if hasattr(self, "space"):  # found while reading, perhaps by this process alone
                tqdm.write(redact(message), file=sys.stderr)
            else:
                notice(message)

    def leave_out(self, names: Sequence[str], reason: str) -> None:
        if names:
            self.left_out[reason] += len(names)
            notice(printable(f"warning: left out {len(names):,}, such as {names[0]}: {reason}."))

    def reasons(self) -> Counter[str]:
        """How many things are not used, for each reason."""
        return self.left_out + Counter(self.skipped.values())

    def refuse_losses(self, lost: int, among: int, why: str = "", error: type[UserError] = UserError) -> None:
        """A few samples may be skipped, and much of a set may not. Unset, `why` is the last reason for a skip."""
        if too_many(lost, among, self.max_skipped):
            why = why or "For example, {}: {}".format(*next(reversed(self.skipped.items())))
            raise error(
                f"{self.name}: {lost:,} of {among:,} cannot be used. {printable(why)}. "
                "Mend or remove those, or raise --max_skipped to go on without them."
            )

    def nothing_readable(self) -> UserError:
        example = "".join(f" For example, {name}: {reason}." for name, reason in list(self.skipped.items())[:1])
        return UserError(f"{self.name} holds no readable {self.noun}.{example}")

    # ---- one pass, shared among the processes

    def shares(
        self, batch_size: int, limit: int | None = None, spread: bool = False, *, begin: int = 0
    ) -> Iterator[tuple[Sequence[int], Batch | None]]:
        """One pass in order: this process's (positions, batch) in each round. All get the same number of rounds.

        `limit` takes the first samples, or with `spread` a seeded random part, which stands for the whole set.
        """
        state = PartialState()
        records = itertools.islice(enumerate(self.selection(limit, spread)), begin, None)
        rounds = iter(lambda: list(itertools.islice(records, batch_size * state.num_processes)), [])
        own = (each[state.process_index * batch_size :][:batch_size] for each in rounds)
        for examples in self.read_ahead(own, limit or self.size):
            yield list(examples), collate(list(examples.values())) if examples else None

    def read_ahead(
        self, chunks: Iterable[Sequence[tuple[int, Any]]], total: int | None
    ) -> Generator[dict[int, Example], None, None]:
        """For each chunk of (position, record), the readable examples by position. Workers read a large `total`."""
        few = self.in_memory or (total is not None and total < _WORTH_WORKERS)
        with contextlib.closing(Workers(self, self._read_chunk, chunks, 0 if few else loader_workers())) as workers:
            known, read = len(self.skipped), 0
            for examples, asked in workers:
                read += asked
                self.refuse_losses(len(self.skipped) - known, max(read, total or 0))
                yield examples

    def _read_chunk(self, records: Sequence[tuple[int, Any]]) -> tuple[dict[int, Example], int]:
        examples = {}
        for position, record in records:
            try:
                examples[position] = self.read(record)
            except Unreadable as error:
                self.skip(*error.args)
        return examples, len(records)

    def batches(self, batch_size: int, limit: int | None = None, spread: bool = True) -> Iterator[Batch]:
        """This process's share of one ordered pass, on the device and in the model's space."""
        for _, batch in self.shares(batch_size, limit, spread):
            if batch is not None:
                yield self.prepare(batch, PartialState().device)

    def head(self, count: int, spread: bool = False) -> Batch:
        """The first samples, or with `spread` a random part: the same on every process, and ready for the model."""
        examples, asked = self._read_chunk(list(enumerate(self.selection(count, spread))))
        if not examples:
            raise UserError(f"{self.name}: none of {count} samples could be read. Is the data still there?")
        self.refuse_losses(asked - len(examples), asked)
        return self.prepare(collate(list(examples.values())), PartialState().device)

    def selection(self, limit: int | None, spread: bool) -> Iterable[Any]:
        """The first `limit` records, or with `spread` a random part of that many, in their order."""
        if not (spread and limit):
            return itertools.islice(self.records(), limit)
        if self.conditions and limit > (self.size or limit):  # a caption can serve twice
            return itertools.islice(itertools.chain.from_iterable(self.records() for _ in itertools.count()), limit)
        return self.random_subset(limit)


def encode_condition(raw: Condition, space: Space, device: torch.device) -> Condition:
    """From captions and uint8 conditioning images on the host to what the model sees."""
    image = to_device(raw.partner, device)
    if space.condition_shape:
        image = image / 127.5 - 1
        if not space.codec.bounded:  # the codec takes the images' own number of channels
            channels = space.codec.image_shape[0]
            with autocast():
                image = image.mean(dim=1, keepdim=True) if channels == 1 else image.expand(-1, channels, -1, -1)
                image = space.codec.encode(image)
    text = space.text(raw.text.tolist(), device) if space.text else torch.zeros(image.shape[0], 0).to(device)
    return Condition(text, image, to_device(raw.pixels, device))


def too_many(lost: int, among: int, share: float) -> bool:
    """Whether `lost` is above that share by more than chance, which forgives a small set its few."""
    return lost > share * among + 3 * math.sqrt(share * among)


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
