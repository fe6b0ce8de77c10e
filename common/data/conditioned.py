"""Data whose batches carry a Condition: training data with its captions and images, or a command's own inputs."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import files
from common.backend import autocast, to_device
from common.config import ConditionConfig
from common.data.annotations.columns import caption_in
from common.data.annotations.conditioning import Partners
from common.data.decoding.decoder import Decoder, probe
from common.data.decoding.depth import Range
from common.errors import UserError, notice
from common.interfaces import Batch, Condition, Data, Example, Space, Unreadable, collate
from common.rng import Rng
from common.text import TextEncoder

_SURVEYED = 10_000  # captions that are looked at before the start
_POOLED = 4096  # a stream's first conditions, which stand for all where they are drawn at random
_NONE: Any = np.zeros(0, np.float32)


def _encode(raw: Condition, space: Space, device: torch.device) -> Condition:
    """From captions and uint8 partners on the host to what the model sees."""
    partner, pixels = to_device(raw.partner, device), to_device(raw.pixels, device)
    if space.partner:
        partner = partner / 127.5 - 1
        if not space.codec.bounded:  # the codec takes the pictures' own number of channels
            channels = space.codec.image_shape[0]
            with autocast():
                partner = partner.mean(dim=1, keepdim=True) if channels == 1 else partner.expand(-1, channels, -1, -1)
                partner = space.codec.encode(partner)
    text = space.text(raw.text.tolist(), device) if space.text else torch.zeros(len(partner), 0).to(device)
    return Condition(text, partner, pixels)


class Conditioned(Data):
    """`reader` gives each record's caption and name, and `samples` its sample: itself, or its latents.

    Unless `strict`, pictures without a partner are left out, so that a few inputs can be scored against a whole set.
    """

    def __init__(self, reader: Data, column: str, partners: Partners | None, strict: bool = True) -> None:
        super().__init__()
        self.reader: Any = reader  # with conditioning images, it also has a `decoder`
        self.samples = reader
        self.column, self.partners = column, partners
        self.name, self.parts, self.skipped = reader.name, reader.parts, reader.skipped
        self.size, self.is_stream, self.holds_pictures = reader.size, reader.is_stream, reader.holds_pictures
        self.in_memory = reader.in_memory and not partners
        self.rows: Sequence[int] = range(self.size or 0)
        if partners:
            self._match(partners, strict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"space": None}  # spawned workers need no text encoder

    def _match(self, partners: Partners, strict: bool) -> None:
        if not self.reader.names(next(iter(self.reader.records()))):
            raise UserError(f"--condition_data finds its images by name, and the samples of {self.name} have none.")
        if self.is_stream:
            return
        alone = [row for row in self.rows if not self._partner(partners, row)]
        if alone and (strict or len(alone) == self.size):
            shown = ", ".join(self.reader.names(row)[0] for row in alone[:5])
            raise UserError(
                f"{len(alone):,} of the {self.size:,} pictures in {self.name} have no conditioning image in "
                f"{partners.folder}: {shown}{', ...' * (len(alone) > 5)}. One has the same relative name, of any type, "
                f"perhaps with a suffix that all share, or is listed in --metadata. One there is {partners.paths[0]}."
            )
        self.rows = np.setdiff1d(self.rows, alone).tolist() if alone else self.rows
        self.size, used = len(self.rows), {os.path.abspath(self._partner(partners, row) or "") for row in self.rows}
        if spare := [path for path in partners.paths if os.path.abspath(path) not in used]:
            notice(f"warning: {len(spare):,} conditioning images have no picture in {self.name}, such as {spare[0]}.")

    def _partner(self, partners: Partners, record: Any) -> str | None:
        """The path that a table gives, if that lies within --condition_data, or else the one of the same name."""
        names, notes = self.reader.names(record), getattr(self.reader, "folder_notes", None)
        listed = notes.partners.get(names[0], "") if notes and self.reader.decoder.rules.any_table else ""
        return listed if Path(listed).is_relative_to(os.path.abspath(partners.folder)) else partners.find(names)

    def settle(self, text: TextEncoder | None, partner: tuple[int, ...], partner_range: Range | None) -> None:
        self.space = dataclasses.replace(self.samples.space, classes=[], class_counts=[], text=text, partner=partner)
        self._has_text, self._decoder = bool(text), None
        if partner:
            self._decoder = dataclasses.replace(self.reader.decoder, shape=partner, value_range=partner_range)

    def use(self, samples: Data) -> None:
        """Take the samples, and their codec, from another view of the reader's records."""
        self.samples, self.draws, self.in_memory = samples, samples.draws, self.in_memory and samples.in_memory
        self.space = dataclasses.replace(self.space, codec=samples.space.codec)

    def survey(self) -> list[str | None]:
        """The captions of an even spread of the records."""
        count = min(_SURVEYED, self.size or _POOLED)
        try:
            return [caption_in(self.reader.notes(self._own(each)), self.column) for each in self.selection(count, True)]
        except Unreadable as error:  # one that is met later is skipped by name
            raise UserError("{}: {}.".format(*error.args)) from None

    def _own(self, record: Any) -> Any:
        return record if self.is_stream else self.rows[record]

    def records(self) -> Iterable[Any]:
        return self.reader.records() if self.is_stream else super().records()

    def selection(self, limit: int | None, spread: bool) -> Iterable[Any]:
        if spread and limit and self.size and limit > self.size and not self.is_stream:  # a caption can serve twice
            return (i % self.size for i in range(limit))
        return super().selection(limit, spread)

    def endless(self, seed: int, reader: int, readers: int) -> Iterator[Any]:
        return self.reader.endless(seed, reader, readers)

    def peek(self, index: int) -> bytes:
        name = str(self.parts[index])
        path = self.partners.find([name, name]) if self.partners else None
        return self.reader.peek(index) + (files.excerpt(path) if path else b"")

    def underlying(self) -> Data:
        return self.reader

    def annotations(self, record: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self._has_text:
            found["captions"] = caption_in(self.reader.notes(record), self.column)
        if self.partners and (path := self._partner(self.partners, record)):
            found["conditioning images"] = files.excerpt(path)
        return found

    def _condition(self, record: Any, chance: np.ndarray | None) -> Condition:
        caption = caption_in(self.reader.notes(record), self.column) if self._has_text else None
        partner = _NONE
        if self.partners and self._decoder:
            if not (path := self._partner(self.partners, record)):
                raise Unreadable(self.reader.names(record)[0], f"no conditioning image in {self.partners.folder}")
            frame = probe(*self.reader.picture(record))
            partner = self._decoder(path, path, chance, (frame.height, frame.width))
        return Condition(caption or "", partner, _NONE)

    def read(self, record: Any, chance: np.ndarray | None = None) -> Example:
        x, _, pixels = self.samples.read(self._own(record), chance)
        return Example(x, 0, self._condition(self._own(record), chance)._replace(pixels=pixels))

    def prepare(self, batch: Batch, device: torch.device, rng: Rng | None = None) -> Batch:
        x, labels, pixels = self.samples.prepare(batch._replace(context=batch.context.pixels), device, rng)
        return Batch(x, labels, _encode(batch.context, self.space, device)._replace(pixels=pixels))

    def count_flaws(self, batch: Batch) -> None:
        if text := self.space.text:
            self.tally.update(filter(None, (_flaw(caption, text) for caption in batch.context.text)))

    @functools.cached_property
    def _pool(self) -> Sequence[Any]:
        return list(itertools.islice(self.records(), _POOLED)) if self.is_stream else self.rows

    def draw(self, rng: Rng) -> Condition:
        """The condition of a random record for each of `rng`'s positions, on its device. No sample is read."""
        on_host, examples = Rng(rng.seed, *rng.key, "condition", positions=rng.positions), []
        for choices in on_host.integers(len(self._pool), 20).tolist():  # the others stand in for an unreadable one
            for choice in choices:
                try:
                    examples.append(Example(_NONE, 0, self._condition(self._pool[choice], None)))
                    break
                except Unreadable as error:
                    self.skip(*error.args)
            else:
                raise self.nothing_readable()
        return _encode(collate(examples).context, self.space, rng.device)


@functools.lru_cache(maxsize=1 << 16)
def _flaw(caption: str, text: TextEncoder) -> str:
    return "captions_absent" if not caption else "captions_cut" if text.count_tokens(caption) > text.length else ""


def add_conditions(reader: Data, cfg: ConditionConfig) -> Data:
    """`reader` with the conditions that the flags ask for. It settles `cfg.caption_length`."""
    if not reader.holds_pictures:
        raise UserError(f"--text_encoder and --condition_data apply to pictures, not to {reader.name}'s {reader.noun}.")
    partners = Partners(cfg.condition_data, "train", reader) if cfg.condition_data else None
    data, text = Conditioned(reader, cfg.caption_column, partners), None
    if cfg.text_encoder:
        captions = require_captions(data, "Name their column with --caption_column.")
        text = TextEncoder.fit(cfg.text_encoder, list({*filter(None, captions)}), cfg.caption_length)
        text.warn_of_unknown(captions)
        cfg.caption_length, cut = text.length, sum(_flaw(each or "", text) == "captions_cut" for each in captions)
        notice(
            f"Of {len(captions):,} captions, {captions.count(None):,} are missing and {captions.count(''):,} empty, "
            f"which train as no caption, and {cut:,} are cut to --caption_length {text.length}."
        )
    partner_folder = cfg.condition_data and os.path.abspath(os.path.expanduser(cfg.condition_data))
    channels, scale = partners.survey() if partners else (0, None)
    reader.space.source = (reader.space.source or {}) | {
        "partner_range": scale,
        "caption_column": cfg.caption_column,
        "partners": partner_folder,
    }
    data.settle(text, (channels, *reader.space.codec.image_shape[1:]) if partners else (), scale)
    return data


def require_captions(data: Conditioned, remedy: str) -> list[str | None]:
    if not any(captions := data.survey()):
        columns = list(data.reader.notes(next(iter(data.reader.records()))))
        unread = getattr(getattr(data.reader, "folder_notes", None), "unread", [])
        raise UserError(
            f"{data.name} has no captions{f' under {data.column!r}' * bool(data.column)}. They come from a table, "
            "which --metadata can name, a .txt beside each picture, a shard's .txt or .json, or a column. The first "
            f"picture has {columns or 'none of those'}. {remedy}{f' These files are unread: {unread}.' * bool(unread)}"
        )
    return captions


class Inputs(Data):
    """Blank samples, of which number i has prompt i and partner i. Both start again when they run out."""

    in_memory = True  # a worker would be sent the text encoder

    def __init__(self, space: Space, prompts: Sequence[str], partners: Sequence[str]) -> None:
        super().__init__()
        self.name, self.space, self.prompts, self.partners = "the inputs", space, prompts, partners
        self.size = max(len(prompts), len(partners))
        if text := space.text:
            text.warn_of_unknown(prompts)
        if text and (long := [each for each in prompts if _flaw(each, text) == "captions_cut"]):
            notice(f"warning: {len(long)} prompt(s) are cut to the model's {text.length} tokens, such as {long[0]!r}.")

    def fingerprint(self) -> str:
        return files.digest(self.prompts, files.digest_listing(self.partners))

    def selection(self, limit: int | None, spread: bool) -> Iterable[int]:
        return range(limit or self.size or 0)

    def read(self, record: int, chance: np.ndarray | None = None) -> Example:
        prompt = " ".join(self.prompts[record % len(self.prompts)].split()) if self.prompts else ""
        partner = _NONE
        if self.partners:
            path, (channels, height, width) = self.partners[record % len(self.partners)], self.space.partner
            try:
                scale = (self.space.source or {}).get("partner_range")
                partner = Decoder((channels, height, width), value_range=scale)(path, path)
            except Unreadable as error:  # to skip it would put the outputs out of step with the inputs
                raise UserError(f"--condition_data: {path} is unreadable ({error.args[1]}). Remove it.") from None
        return Example(np.zeros(self.space.shape, np.float32), 0, Condition(prompt, partner, _NONE))

    def prepare(self, batch: Batch, device: torch.device, rng: Rng | None = None) -> Batch:
        return Batch(batch.x.to(device), batch.labels.to(device), _encode(batch.context, self.space, device))
