"""`Data`, which every reader extends: examples by index or from a stream, and one pass shared among the processes."""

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

_NAMED = 20  # this many skipped files are named, and the rest are only counted
_WORTH_WORKERS = 512  # a pass over fewer samples starts no workers
EMPTY: Any = np.zeros(0, np.float32)  # stands for a part of an example that is not in use


class Unreadable(Exception):
    """Raised with (name, reason) for one bad file or sample, which is then skipped."""


class LabelError(UserError):
    """The data's labels are lacking or unclear. Its images could be read without them."""


class Example(NamedTuple):
    """One row of a `Batch`, on the host."""

    x: np.ndarray  # uint8 for an image that the codec has yet to encode; float32 once in the model's space
    label: int = 0
    context: Any = EMPTY  # an array, or a Condition of a caption and two arrays


class ExampleCache(Protocol):
    """Gives examples in a reader's place, as the cache of latents does."""

    def load(self, record: Any, chance: np.ndarray | None = None) -> Example: ...


class Data:
    """A data set, which reads examples on the host and prepares batches of them for the model.

    A reader defines `load`, and a stream also `records`, `random_subset` and `endless`. A subset, a cache of latents
    and conditions are attributes of a `view` of the reader, and `read` puts them together.

    An index counts the samples of this view. A record is what the reader itself knows a sample by.
    """

    name: str
    space: Space
    """Describes the samples as the model sees them."""
    size: int | None = None
    """Counts the samples, and is None for a stream of unknown length."""
    noun = "images"  # what messages call the samples
    is_open = False  # `open_data` has finished with the reader
    is_stream = False  # it has no random access
    from_datasets = False  # Hugging Face `datasets` reads it: a Hub id, a saved data set or Parquet files
    in_memory = False  # reading is too cheap to need workers
    holds_images = True  # `load` gives uint8
    keeps_pixels = False  # `prepare` puts the images that it encodes in the batch's context
    samples_posterior = False  # training samples its latents, so `prepare` also takes an `Rng`
    other_splits: Sequence[str] = ()  # the splits that its source has beside this one
    max_skipped = 0.05  # --max_skipped
    chosen: np.ndarray | None = None  # the reader's record for each index, if only some of them are used
    class_numbers: Sequence[int] = ()  # a model's number for each of the reader's classes, if they differ
    decoder: Any = None  # the `Decoder` of a reader of images
    folder_metadata: Any = None  # the `FolderMetadata` of a folder or zip of images
    latents: ExampleCache | None = None  # a cache, which is read in the reader's place
    conditions: Any = None  # the `Conditions` that give each record's caption and conditioning image

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.left_out: Counter[str] = Counter()  # what was never a sample, by the reason
        self.tally: Counter[str] = Counter()  # flawed samples since the last log line, by their key in it
        self._fingerprint: list[Fingerprint] = []  # empty until it is known; a list, so that all views share it

    def view(self, **attributes: Any) -> Self:
        """Returns the same reader with other attributes. The two share what they find out about its files."""
        view = copy.copy(self)
        vars(view).update(attributes)
        return view

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        chosen = np.array(indices) if self.chosen is None else self.chosen[indices]
        return self.view(chosen=chosen, size=len(indices))

    def record(self, index: Any) -> Any:
        """Returns what the reader knows an example by. A stream's records stand for themselves."""
        return index if self.chosen is None else int(self.chosen[index])

    def load(self, record: Any, chance: np.ndarray | None = None) -> Example:
        raise NotImplementedError

    def read(self, index: Any, chance: np.ndarray | None = None) -> Example:
        """Returns one example with its conditions. `chance` is five uniform numbers, for a random crop and flip."""
        record = self.record(index)
        x, label, context = (self.latents or self).load(record, chance)
        if self.conditions:
            return Example(x, 0, self.conditions.read(record, chance)._replace(pixels=context))
        if self.class_numbers:
            label = self.class_numbers[label]
        return Example(x, label, context)

    def prepare(self, batch: Batch, device: torch.device, rng: Rng | None = None) -> Batch:
        """Puts a batch from `shares` on the device, and encodes it into the model's space.

        Where training samples the posterior, `rng` gives the noise. Without one, the latents are the posterior's mean.
        """
        x, labels, context = (to_device(tensor, device) for tensor in (batch.x, batch.labels, batch.pixels))
        if x.dtype == torch.uint8:
            if self.keeps_pixels:
                context = x
            x = self.encode(x)
        if self.samples_posterior:
            mean, std = x.chunk(2, dim=1)
            x = mean + std * rng.normal(*mean.shape[1:]) if rng else mean
        if batch.condition:
            return Batch(x, labels, encode_condition(batch.condition, self.space, device)._replace(pixels=context))
        return Batch(x, labels, context)

    def encode(self, images: Tensor) -> Tensor:
        """Maps uint8 images to the model's space, or with `samples_posterior`, to the posterior's mean and std."""
        codec: Any = self.space.codec
        encode = codec.model.moments if self.samples_posterior else codec.encode
        with torch.no_grad(), autocast():
            return encode(images / 127.5 - 1)

    def draw(self, rng: Rng) -> Condition:
        """Samples the condition of a random record for each of `rng`'s positions, on its device. No image is read."""
        return encode_condition(self.conditions.sample(rng), self.space, rng.device)

    # ----------------------------------------------------------------------------------------- what a reader may define

    def records(self) -> Iterable[Any]:
        """Returns every record once, in order."""
        return range(self.size or 0)

    def random_subset(self, limit: int) -> Iterable[Any]:
        """Returns `limit` random records in their order, the same ones every time."""
        return random_subset(self.size or 0, limit)

    def endless(self, seed: int, reader: int, readers: int) -> Iterator[Any]:
        """Yields a stream's shuffled records without end, for one of several readers."""
        raise NotImplementedError

    def files(self) -> Sequence[Any]:
        """Returns the paths of all files that hold its samples."""
        return ()

    def metadata(self, record: Any) -> Mapping[str, Any]:
        """Returns what came with a record beside its image, by column. Its caption may be among that."""
        return {}

    def names(self, record: Any) -> Sequence[str]:
        """Returns a record's path within the data, if any: in full, and without its split's and wrapping folders."""
        return ()

    def stored_image(self, record: Any) -> tuple[Any, str]:
        """Returns a record's path, bytes or pixels, and its name in messages."""
        return b"", self.name

    def content(self, record: Any) -> bytes:
        """Returns the bytes of a sample as it is stored, which are the same for exact copies."""
        source = self.stored_image(record)[0] if self.holds_images else self.load(record).x
        if isinstance(source, str):
            return read_bytes(Path(source))
        return source if isinstance(source, bytes) else source.tobytes()

    def identify(self) -> Fingerprint:
        """Computes the fingerprint of the samples, which `fingerprint` then remembers."""
        paths = self.files()
        return fingerprint("samples", paths) if paths else Fingerprint({}, None)

    def labels_digest(self) -> str:
        """Returns a digest of the labels, if they can change while the files stay the same."""
        return ""

    # ------------------------------------------------------------------------------------------------- knowing it again

    def fingerprint(self) -> Fingerprint:
        """Returns what a resume, a cache, a journal and a default reference recognise the samples by."""
        if not self._fingerprint:
            self._fingerprint.append(self.identify())
        return self._fingerprint[0]

    def annotated(self) -> Fingerprint:
        """Returns the fingerprint, with that of the labels, captions and conditioning images that the samples have."""
        if self.conditions:
            return self.fingerprint() | self.conditions.fingerprint()
        labels = self.labels_digest()
        return self.fingerprint() | Fingerprint({"labels": labels} if labels else {})

    def digest(self) -> str:
        """Returns a digest of the samples and what comes with them, which does not depend on where they lie."""
        return digest(self.annotated().contents)

    def cache_key(self) -> str | None:
        """Returns a digest of all that decides what `read` gives, or None if a change could go unseen."""
        annotated = self.annotated()
        if annotated.times is None:
            return None
        decoding = self.decoder.describe() if self.decoder else None
        return digest(annotated, self.size, decoding, *self.subset_rows())

    def subset_rows(self) -> list[int]:
        """Returns the records of a subset, and an empty list for the whole set."""
        return [] if self.chosen is None else self.chosen.tolist()

    # ---------------------------------------------------------------------------------------------- what cannot be used

    def skip(self, name: str, reason: str) -> None:
        """Records a sample that cannot be read, and warns of the first few."""
        if name in self.skipped:
            return
        self.skipped[name] = reason
        if get_worker_info() is not None or len(self.skipped) > _NAMED:  # workers hand their list to the loader
            return
        message = printable(f"warning: skipped {name}: {reason}")
        if len(self.skipped) == _NAMED:
            message += "\nFurther skipped files are only counted."
        if self.is_open:  # perhaps only this process has met it, so every process speaks
            tqdm.write(redact(message), file=sys.stderr)
        else:
            notice(message)

    def leave_out(self, names: Sequence[str], reason: str) -> None:
        """Counts files that were never samples, and warns of them once."""
        if names:
            self.left_out[reason] += len(names)
            notice(printable(f"warning: left out {len(names):,}, such as {names[0]}: {reason}."))

    def reasons(self) -> Counter[str]:
        """Counts the files and samples that are not used, by the reason."""
        return self.left_out + Counter(self.skipped.values())

    def refuse_losses(self, lost: int, among: int, why: str = "", error: type[UserError] = UserError) -> None:
        """Refuses to go on if more is lost than --max_skipped allows. Unset, `why` is the last reason for a skip."""
        if too_many(lost, among, self.max_skipped):
            why = why or "For example, {}: {}".format(*next(reversed(self.skipped.items())))
            raise error(
                f"{self.name}: {lost:,} of {among:,} cannot be used. {printable(why)}. "
                "Mend or remove those, or raise --max_skipped to go on without them."
            )

    def nothing_readable(self) -> UserError:
        message = f"{self.name} holds no readable {self.noun}."
        if self.skipped:
            name, reason = next(iter(self.skipped.items()))
            message += f" For example, {name}: {reason}."
        return UserError(message)

    # ----------------------------------------------------------------------------- one pass, shared among the processes

    def shares(
        self, batch_size: int, limit: int | None = None, spread: bool = False, *, begin: int = 0
    ) -> Iterator[tuple[Sequence[int], Batch | None]]:
        """Yields this process's (positions, batch) in each round of one ordered pass, on the host and not yet encoded.

        All processes get the same number of rounds, so a batch may be None. `limit` takes the first samples, or with
        `spread` a seeded random subset, which stands for the whole set. `begin` leaves out that many at the start.
        """
        state = PartialState()
        records = itertools.islice(enumerate(self.selection(limit, spread)), begin, None)
        rounds = iter(lambda: list(itertools.islice(records, batch_size * state.num_processes)), [])
        first = state.process_index * batch_size
        chunks = (global_batch[first : first + batch_size] for global_batch in rounds)
        for examples in self.read_ahead(chunks, limit or self.size):
            batch = collate(list(examples.values())) if examples else None
            yield list(examples), batch

    def read_ahead(
        self, chunks: Iterable[Sequence[tuple[int, Any]]], total: int | None
    ) -> Generator[dict[int, Example], None, None]:
        """Yields the readable examples of each chunk of (position, record), by position. Workers read a long pass."""
        is_cheap = self.in_memory or (total is not None and total < _WORTH_WORKERS)
        num_workers = 0 if is_cheap else loader_workers()
        with contextlib.closing(Workers(self, self._read_chunk, chunks, num_workers)) as workers:
            skipped_before = len(self.skipped)
            asked_so_far = 0
            for examples, asked in workers:
                asked_so_far += asked
                self.refuse_losses(len(self.skipped) - skipped_before, max(asked_so_far, total or 0))
                yield examples

    def _read_chunk(self, records: Sequence[tuple[int, Any]]) -> tuple[dict[int, Example], int]:
        """Returns the readable examples by their position, and how many were asked for."""
        examples = {}
        for position, record in records:
            try:
                examples[position] = self.read(record)
            except Unreadable as error:
                self.skip(*error.args)
        return examples, len(records)

    def batches(self, batch_size: int, limit: int | None = None, spread: bool = True) -> Iterator[Batch]:
        """Yields this process's share of one ordered pass, on the device and in the model's space.

        `limit` takes a random subset of that many samples, or with `spread=False` the first ones.
        """
        for _, batch in self.shares(batch_size, limit, spread):
            if batch is not None:
                yield self.prepare(batch, PartialState().device)

    def head(self, count: int, spread: bool = False) -> Batch:
        """Returns the first `count` samples as one batch that is ready for the model, the same on every process.

        With `spread`, they are a random subset.
        """
        examples, asked = self._read_chunk(list(enumerate(self.selection(count, spread))))
        if not examples:
            raise UserError(f"{self.name}: none of {count} samples could be read. Is the data still there?")
        self.refuse_losses(asked - len(examples), asked)
        return self.prepare(collate(list(examples.values())), PartialState().device)

    def selection(self, limit: int | None, spread: bool) -> Iterable[Any]:
        """Returns the first `limit` records, or with `spread` a random subset of that many, in their order."""
        if not (spread and limit):
            return itertools.islice(self.records(), limit)
        if self.conditions and limit > (self.size or limit):  # a caption can serve twice
            return itertools.islice(itertools.chain.from_iterable(self.records() for _ in itertools.count()), limit)
        return self.random_subset(limit)


def encode_condition(raw: Condition, space: Space, device: torch.device) -> Condition:
    """Maps captions and uint8 conditioning images on the host to what the model sees."""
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
    """Says why a file is skipped, in `words` or else in the error's own."""
    reason = words or brief(error)
    return _Refusal(reason) if isinstance(error, OSError) and error.errno else str(reason)


def may_pass(reasons: Iterable[str]) -> bool:
    """Whether a skipped file might be readable another time, so that nothing should be cached without it."""
    return any(isinstance(reason, _Refusal) for reason in reasons)


def collate(examples: Sequence[Example]) -> Batch:
    x, labels, context = zip(*examples, strict=True)
    return Batch(_stack(x), _stack(labels).long(), _stack(context))


def _stack(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Condition):
        captions, images, pixels = zip(*parts, strict=True)
        return Condition(np.array(captions, object), _stack(images), _stack(pixels))
    return torch.from_numpy(np.array(parts))


def choose_size(resolution: str, sizes: set[tuple[int, int]], train: bool) -> tuple[int, int]:
    """Returns the height and width that --resolution asks for, given the `sizes` that the data has."""
    if resolution and resolution != "own":
        match = re.fullmatch(r"([1-9]\d*)(?:\s*[xX×]\s*([1-9]\d*))?", str(resolution).strip())
        if not match:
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
