"""Data whose batches carry a Condition: training data with its captions and images, or a command's own inputs."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from common import files
from common.backend import autocast, to_device
from common.config import ConditionConfig
from common.data.annotations.columns import caption_in
from common.data.annotations.conditioning import Partners
from common.data.decoding.decoder import Decoder, probe
from common.data.readers.census import KEPT
from common.errors import UserError, notice
from common.interfaces import Batch, Condition, Data, Example, Space, Unreadable, collate, too_many
from common.rng import Rng

if TYPE_CHECKING:
    from common.text import TextEncoder

_SURVEYED = 10_000  # captions that are looked at before the start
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


def _partner_decoding(source: Mapping[str, Any]) -> dict[str, Any]:
    return {"value_range": source.get("partner_range"), "kind": source.get("condition_kind", "picture")}


class Conditioned(Data):
    """`reader` gives each record's caption and name, and `samples` its sample: itself, or its latents.

    Unless `strict`, pictures without a partner are left out, so that a few inputs can be scored against a whole set.
    """

    def __init__(self, reader: Data, column: str, partners: Partners | None, strict: bool = True) -> None:
        super().__init__()
        self.reader: Any = reader  # with conditioning images, it also has a `decoder`
        self.samples = reader
        self.column, self.partners = column, partners
        self.name, self.skipped = reader.name, reader.skipped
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
        listed = notes.partners.get(names[0], "") if notes else ""
        return listed if Path(listed).is_relative_to(os.path.abspath(partners.folder)) else partners.find(names)

    def settle(self, text: "TextEncoder | None", partner: tuple[int, ...]) -> None:
        self.space = dataclasses.replace(self.samples.space, classes=[], class_counts=[], text=text, partner=partner)
        self._has_text, self._decoder = bool(text), None
        if partner:
            how = _partner_decoding(self.space.source or {})
            self._decoder = dataclasses.replace(self.reader.decoder, shape=partner, only_gray=False, **how)
        self._refuse_gray_maps()

    def use(self, samples: Data) -> None:
        """Take the samples, and their codec, from another view of the reader's records."""
        self.samples, self.draws, self.in_memory = samples, samples.draws, self.in_memory and samples.in_memory
        self.space = dataclasses.replace(self.space, codec=samples.space.codec)
        self._refuse_gray_maps()

    def _refuse_gray_maps(self) -> None:
        codec = self.space.codec
        if self._decoder and self._decoder.kind != "picture" and not codec.bounded and codec.image_shape[0] == 1:
            raise UserError(
                "Conditioning images are encoded as the samples are, here in gray, where the labels of a map would "
                "merge. Train on pixels or with a --vae of three channels, or add --condition_kind picture."
            )

    def survey(self) -> list[str | None]:
        """The captions of a random part of the records."""
        count = min(KEPT if self.is_stream else _SURVEYED, self.size or KEPT)
        try:
            return [caption_in(self.reader.notes(self._own(each)), self.column) for each in self.selection(count, True)]
        except Unreadable as error:  # one that is met later is skipped by name
            raise UserError("{}: {}.".format(*error.args)) from None

    def _own(self, record: Any) -> Any:
        return record if self.is_stream else self.rows[record]

    def records(self) -> Iterable[Any]:
        return self.reader.records() if self.is_stream else super().records()

    def selection(self, limit: int | None, spread: bool) -> Iterable[Any]:
        if spread and limit and self.size and limit > self.size:  # a caption can serve twice
            return itertools.islice(itertools.chain.from_iterable(self.records() for _ in itertools.count()), limit)
        return self.reader.selection(limit, spread) if self.is_stream else super().selection(limit, spread)

    def endless(self, seed: int, reader: int, readers: int) -> Iterator[Any]:
        return self.reader.endless(seed, reader, readers)

    def underlying(self) -> Data:
        return self.reader

    def identify(self) -> files.Fingerprint:
        return self.reader.fingerprint()

    def annotated(self) -> files.Fingerprint:
        whole = self.fingerprint()
        if self._has_text:  # the files, and what a part of the records take from them
            notes = getattr(self.reader, "folder_notes", None)
            texts = files.fingerprint("captions", notes.text_files() if notes else [])
            whole |= texts._replace(contents={"captions": files.digest(texts.contents, self.survey())})
        if partners := self.partners:
            paths = partners.paths if self.is_stream else [self._partner(partners, row) or "" for row in self.rows]
            whole |= files.fingerprint("conditioning images", paths)
        return whole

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
        return list(self.reader.selection(KEPT, spread=True)) if self.is_stream else self.rows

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
def _flaw(caption: str, text: "TextEncoder") -> str:
    return "captions_absent" if not caption else "captions_cut" if text.count_tokens(caption) > text.length else ""


def add_conditions(reader: Data, cfg: ConditionConfig) -> Data:
    """`reader` with the conditions that the flags ask for. It settles `cfg.caption_length`."""
    if not reader.holds_pictures:
        raise UserError(f"--text_encoder and --condition_data apply to pictures, not to {reader.name}'s {reader.noun}.")
    partners = Partners(cfg.condition_data, "train", reader) if cfg.condition_data else None
    data, text = Conditioned(reader, cfg.caption_column, partners), None
    if cfg.text_encoder:
        captions = require_captions(data, "Name their column with --caption_column.")
        from common.text import TextEncoder

        text = TextEncoder.fit(cfg.text_encoder, list({*filter(None, captions)}), cfg.caption_length)
        _refuse_lost_captions(data, text, captions, cfg)
        cfg.caption_length, cut = text.length, len(_cut(captions, text))
        notice(
            f"Of {len(captions):,} captions, {captions.count(None):,} are missing and {captions.count(''):,} empty, "
            f"which train as no caption, and {cut:,} are cut to --caption_length {text.length}."
        )
    channels, scale = 0, None
    if partners:
        cfg.condition_kind, channels, scale = partners.survey(cfg.condition_kind)  # type: ignore[assignment]
    reader.space.source = (reader.space.source or {}) | {
        "partner_range": scale,
        "condition_kind": cfg.condition_kind,
        "caption_column": cfg.caption_column,
        "partners": cfg.condition_data and os.path.abspath(os.path.expanduser(cfg.condition_data)),
    }
    data.settle(text, (channels, *reader.space.codec.image_shape[1:]) if partners else ())
    return data


def _cut(captions: Sequence[str | None], text: "TextEncoder") -> list[str]:
    return [each for each in captions if each and _flaw(each, text) == "captions_cut"]


def _refuse_lost_captions(data: Data, text: "TextEncoder", captions: list[str | None], cfg: ConditionConfig) -> None:
    data.refuse_losses(captions.count(None), len(captions), "They have no caption, and would train without one")
    if unknown := text.unknown(captions):
        why = f"--text_encoder {text.source} does not know most words of their captions, as of {unknown[0]!r}"
        data.refuse_losses(len(unknown), len(captions), why)
    if not cfg.caption_length and too_many(len(cut := _cut(captions, text)), len(captions), 0.05):
        raise UserError(
            f"{len(cut):,} of {len(captions):,} captions are longer than {text.length} tokens, and the longest has "
            f"{max(map(text.count_tokens, cut)):,}. Say how many to keep with --caption_length."
        )


def refuse_misread(prompts: Sequence[str | None], text: "TextEncoder", may_cut: bool, share: float = 0) -> None:
    """Refuse prompts that a model would not read whole, if they are more than that share."""
    if too_many(len(unknown := text.unknown(prompts)), len(prompts), share):
        raise UserError(f"The model's text encoder does not know most words of {unknown[0]!r}. Reword that prompt.")
    if not may_cut and too_many(len(cut := _cut(prompts, text)), len(prompts), share):
        raise UserError(
            f"{len(cut):,} prompt(s) are longer than the {text.length} tokens that this model reads: {cut[0]!r} "
            f"would become {text.as_read(cut[0])!r}. Shorten them, train with a larger --caption_length, or add "
            "--cut_prompts."
        )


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

    def identify(self) -> files.Fingerprint:
        prompts = files.Fingerprint({"captions": files.digest(self.prompts)})
        return prompts | files.fingerprint("conditioning images", self.partners)

    def selection(self, limit: int | None, spread: bool) -> Iterable[int]:
        return range(limit or self.size or 0)

    def read(self, record: int, chance: np.ndarray | None = None) -> Example:
        prompt = " ".join(self.prompts[record % len(self.prompts)].split()) if self.prompts else ""
        partner = _NONE
        if self.partners:
            path, (channels, height, width) = self.partners[record % len(self.partners)], self.space.partner
            try:
                partner = Decoder((channels, height, width), **_partner_decoding(self.space.source or {}))(path, path)
            except Unreadable as error:  # to skip it would put the outputs out of step with the inputs
                raise UserError(f"--condition_data: {path} is unreadable ({error.args[1]}). Remove it.") from None
        return Example(np.zeros(self.space.shape, np.float32), 0, Condition(prompt, partner, _NONE))

    def prepare(self, batch: Batch, device: torch.device, rng: Rng | None = None) -> Batch:
        return Batch(batch.x.to(device), batch.labels.to(device), _encode(batch.context, self.space, device))
