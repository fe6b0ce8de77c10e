"""Captions and conditioning images: those of a data set, or a command's own inputs."""

import dataclasses
import functools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common import files
from common.config import ConditionConfig, DataConfig, ImageConfig
from common.data import splits, tree
from common.data.base import EMPTY, Data, Example, Unreadable, collate, too_many
from common.data.decoding import EXTENSIONS, LABELS, Decoder, Range, choose_range, probe, stored_values
from common.data.folder import ImageFolder
from common.data.images import scan
from common.data.stream import KEPT
from common.data.tables import caption_in
from common.errors import UserError, notice
from common.interfaces import Condition, Source, Space
from common.rng import Rng, random_subset

if TYPE_CHECKING:
    from common.text import TextEncoder

_SCANNED = 10_000  # captions that are looked at before the start
_BLACK_AND_WHITE = ({0, 255}, {0, 65535})  # a mask or a drawing, whose edges may blend


def add_conditions(data: Data, cfg: ConditionConfig) -> Data:
    """With those that the flags ask for. What was left to the data is set in `cfg`."""
    if not data.holds_images:
        raise UserError(f"--text_encoder and --condition_data apply to images, not to {data.name}'s {data.noun}.")
    images = ConditionImages(cfg.condition_data, "train", data) if cfg.condition_data else None
    conditions, text = Conditions(data, cfg.caption_column, images), None
    if cfg.text_encoder:
        captions = require_captions(conditions, "Name their column with --caption_column.")
        from common.text import TextEncoder

        text = TextEncoder.fit(cfg.text_encoder, list({*filter(None, captions)}), cfg.caption_length)
        _refuse_lost_captions(data, text, captions, cfg)
        cfg.caption_length, cut = text.length, len(text.cut(captions))
        notice(
            f"Of {len(captions):,} captions, {captions.count(None):,} are missing and {captions.count(''):,} empty, "
            f"which train as no caption, and {cut:,} are cut to --caption_length {text.length}."
        )
    channels, scale = 0, None
    if images:
        cfg.condition_kind, channels, scale = images.scan(cfg.condition_kind)  # type: ignore[assignment]
    data.space.update_source(
        caption_column=cfg.caption_column,
        condition_data=cfg.condition_data and os.path.abspath(os.path.expanduser(cfg.condition_data)),
        condition_kind=cfg.condition_kind,
        condition_range=scale,
    )
    return conditions.attach(text, (channels, *data.space.codec.image_shape[1:]) if images else ())


def _refuse_lost_captions(data: Data, text: "TextEncoder", captions: list[str | None], cfg: ConditionConfig) -> None:
    data.refuse_losses(captions.count(None), len(captions), "They have no caption, and would train without one")
    if unknown := text.unknown(captions):
        why = f"--text_encoder {text.source} does not know most words of their captions, as of {unknown[0]!r}"
        data.refuse_losses(len(unknown), len(captions), why)
    if not cfg.caption_length and too_many(len(cut := text.cut(captions)), len(captions), 0.05):
        raise UserError(
            f"{len(cut):,} of {len(captions):,} captions are longer than {text.length} tokens, and the longest has "
            f"{max(map(text.count_tokens, cut)):,}. Say how many to keep with --caption_length."
        )


def require_captions(conditions: "Conditions", remedy: str) -> list[str | None]:
    if not any(captions := conditions.captions()):
        data, column = conditions.data, conditions.column
        columns = list(data.metadata(next(iter(data.records()))))
        unread = getattr(getattr(data, "folder_metadata", None), "unread", [])
        raise UserError(
            f"{data.name} has no captions{f' under {column!r}' * bool(column)}. They come from a table, "
            "which --metadata can name, a .txt beside each image, a shard's .txt or .json, or a column. The first "
            f"image has {columns or 'none of those'}. {remedy}{f' These files are unread: {unread}.' * bool(unread)}"
        )
    return captions


def refuse_gray_maps(space: Space) -> None:
    are_maps = space.condition_shape and _decoding(space)["kind"] != "picture"
    if are_maps and not space.codec.bounded and space.codec.image_shape[0] == 1:
        raise UserError(
            "Conditioning images are encoded as the samples are, here in gray, where the labels of a map would "
            "merge. Train on pixels or with a --vae of three channels, or add --condition_kind picture."
        )


def refuse_misread(prompts: Sequence[str | None], text: "TextEncoder", may_cut: bool, share: float = 0) -> None:
    """Refuse prompts that a model would not read whole, if they are more than that share."""
    if too_many(len(unknown := text.unknown(prompts)), len(prompts), share):
        raise UserError(f"The model's text encoder does not know most words of {unknown[0]!r}. Reword that prompt.")
    if not may_cut and too_many(len(cut := text.cut(prompts)), len(prompts), share):
        raise UserError(
            f"{len(cut):,} prompt(s) are longer than the {text.length} tokens that this model reads: {cut[0]!r} "
            f"would become {text.as_read(cut[0])!r}. Shorten them, train with a larger --caption_length, or add "
            "--cut_prompts."
        )


class Conditions:
    """Each record's caption and conditioning image. `attach` gives `data` with them.

    Unless `strict`, an image that lacks its image is left out, so that a few inputs can be scored against a whole set.
    """

    def __init__(self, data: Data, column: str, images: "ConditionImages | None", strict: bool = True) -> None:
        self.data: Any = data  # with conditioning images, it also has a `decoder`
        self.column, self.images = column, images
        self.has_text = False
        self.decoder: Decoder | None = None
        if images and not data.names(next(iter(data.records()))):
            raise UserError(f"--condition_data finds its images by name, and the samples of {data.name} have none.")
        if images and not data.is_stream:
            self._match(images, strict)

    def _match(self, images: "ConditionImages", strict: bool) -> None:
        data = self.data
        paths = [self._path(data.record(row)) for row in data.records()]
        alone = [row for row, path in enumerate(paths) if not path]
        if alone and (strict or len(alone) == data.size):
            shown = ", ".join(data.names(data.record(row))[0] for row in alone[:5])
            raise UserError(
                f"{len(alone):,} of the {data.size:,} images in {data.name} have no conditioning image in "
                f"{images.folder}: {shown}{', ...' * (len(alone) > 5)}. One has the same relative name, of any type, "
                f"perhaps with a suffix that all share, or is listed in --metadata. One there is {images.paths[0]}."
            )
        if alone:
            self.data = data.subset(np.delete(np.arange(data.size), alone))
        used = {os.path.abspath(path) for path in paths if path}
        if spare := [path for path in images.paths if os.path.abspath(path) not in used]:
            notice(f"warning: {len(spare):,} conditioning images have no image in {data.name}, such as {spare[0]}.")

    def _path(self, record: Any) -> str | None:
        """The one that a table gives, if that lies within --condition_data, or else the one of the same name."""
        assert self.images
        names, notes = self.data.names(record), getattr(self.data, "folder_metadata", None)
        listed = notes.partners.get(names[0], "") if notes else ""
        return listed if Path(listed).is_relative_to(os.path.abspath(self.images.folder)) else self.images.find(names)

    def attach(self, text: "TextEncoder | None", shape: tuple[int, ...]) -> Data:
        """For a model with that encoder and that shape of conditioning images. They take the classes' place."""
        space = dataclasses.replace(self.data.space, classes=[], class_counts=[], text=text, condition_shape=shape)
        self.has_text = bool(text)
        if shape:
            self.decoder = dataclasses.replace(self.data.decoder, shape=shape, only_gray=False, **_decoding(space))
        refuse_gray_maps(space)
        return self.data.view(conditions=self, space=space, in_memory=self.data.in_memory and not self.images)

    def captions(self) -> list[str | None]:
        """Those of a random part of the records."""
        data = self.data
        records = map(data.record, data.random_subset(min(KEPT if data.is_stream else _SCANNED, data.size or KEPT)))
        try:
            return [caption_in(data.metadata(record), self.column) for record in records]
        except Unreadable as error:  # one that is met later is skipped by name
            raise UserError("{}: {}.".format(*error.args)) from None

    def fingerprint(self) -> files.Fingerprint:
        data, whole = self.data, files.Fingerprint({})
        if self.has_text:  # the files, and what a part of the records take from them
            notes = getattr(data, "folder_metadata", None)
            texts = files.fingerprint("captions", notes.text_files() if notes else [])
            whole |= texts._replace(contents={"captions": files.digest(texts.contents, self.captions())})
        if self.images:
            paths = self.images.paths if data.is_stream else [self._path(record) or "" for record in self._records]
            whole |= files.fingerprint("conditioning images", paths)
        return whole

    def read(self, record: Any, chance: np.ndarray | None) -> Condition:
        caption = caption_in(self.data.metadata(record), self.column) if self.has_text else None
        image = EMPTY
        if self.images and self.decoder:
            if not (path := self._path(record)):
                raise Unreadable(self.data.names(record)[0], f"no conditioning image in {self.images.folder}")
            frame = probe(*self.data.stored_image(record))
            image = self.decoder(path, path, chance, (frame.height, frame.width))
        return Condition(caption or "", image, EMPTY)

    @functools.cached_property
    def _records(self) -> Sequence[Any]:
        """All of them, or a random part of a stream's."""
        data = self.data
        return list(data.random_subset(KEPT) if data.is_stream else map(data.record, data.records()))

    def draw(self, rng: Rng) -> Condition:
        """Those of random records, on the host."""
        on_host = Rng(rng.seed, *rng.key, "condition", positions=rng.positions)
        choices = on_host.integers(len(self._records), 20).tolist()  # the others stand in for an unreadable one
        return collate([Example(EMPTY, 0, self._first_readable(each)) for each in choices]).context

    def _first_readable(self, choices: list[int]) -> Condition:
        for choice in choices:
            try:
                return self.read(self._records[choice], None)
            except Unreadable as error:
                self.data.skip(*error.args)
        raise self.data.nothing_readable()


def _decoding(space: Space) -> dict[str, Any]:
    """How a model's conditioning images are decoded."""
    source = space.source or Source(DataConfig())
    return {"value_range": source.condition_range, "kind": source.condition_kind}


class Inputs(Data):
    """Blank samples, of which number i has prompt i and conditioning image i. Both start again when they run out."""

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

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        prompt = " ".join(self.prompts[record % len(self.prompts)].split()) if self.prompts else ""
        partner = EMPTY
        if self.partners:
            path, (channels, height, width) = self.partners[record % len(self.partners)], self.space.condition_shape
            try:
                partner = Decoder((channels, height, width), **_decoding(self.space))(path, path)
            except Unreadable as error:  # to skip it would put the outputs out of step with the inputs
                raise UserError(f"--condition_data: {path} is unreadable ({error.args[1]}). Remove it.") from None
        return Example(np.zeros(self.space.shape, np.float32), 0, Condition(prompt, partner, EMPTY))


class ConditionImages:
    """`paths` are in name order: those of `split`, if the folder has it, and else all. None is one of `pictures`."""

    def __init__(self, folder: str, split: str = "", pictures: Data | None = None) -> None:
        self.folder = root = Path(folder).expanduser()
        if not root.exists():
            raise UserError(f"--condition_data {folder} does not exist. Give a folder of images.")
        root, names = (root, tree.walk(root)) if root.is_dir() else (root.parent, [root.name])
        own = set(map(os.path.abspath, pictures.files())) if isinstance(pictures, ImageFolder) else set()
        names = [
            name for name in names if name.lower().endswith(EXTENSIONS) and os.path.abspath(root / name) not in own
        ]
        if not names:
            raise UserError(f"--condition_data {folder} holds no images, other than any of --data itself.")
        self._suffix, suffix = _shared_suffix(own), _shared_suffix(names)
        inner, chosen = tree.unwrap(root, names)
        found = splits.of_images(chosen, ImageConfig(data=folder)) if split else {}
        if kind := next((kind for kind in (("val", "test") if split == "val" else (split,)) if kind in found), None):
            inner, chosen = tree.unwrap(inner, found[kind])
        self.paths = [f"{inner}/{name}" for name in chosen]
        self._by_stem: list[dict[str, list[str]]] = []  # as `Data.names` has them: in full, and unwrapped
        for base, some in ((root, names), (inner, chosen)):
            self._by_stem.append(defaultdict(list))
            for name in some:
                for stem in {whole := posixpath.splitext(name)[0], whole.removesuffix(suffix)}:
                    self._by_stem[-1][stem].append(f"{base}/{name}")

    def find(self, names: Sequence[str]) -> str | None:
        """The path of the conditioning image of an image with those names."""
        for name, by_stem in zip(names, self._by_stem, strict=True):
            stem, extension = posixpath.splitext(name)
            if found := (every := by_stem.get(stem) or by_stem.get(stem.removesuffix(self._suffix), [])):
                if len(found) > 1 and not (found := [path for path in found if path.endswith(extension)]):
                    raise UserError(f"{name} has several conditioning images: {', '.join(every)}. Keep one.")
                return found[0]
        return None

    def scan(self, kind: str) -> tuple[str, int, Range | None]:
        """Their --condition_kind, their channels, and if they are deep, their scale."""
        images = _Images(str(self.folder), self.paths)
        found = scan(images, len(self.paths), ImageConfig())
        images.skipped = found.skipped  # training names each one that it meets
        if not found.channels:
            raise images.nothing_readable()
        if kind == "auto":
            readable = [path for path in self.paths if path not in found.skipped]
            kind = condition_kind([readable[index] for index in random_subset(len(readable), 32)], self.folder)
        if kind != "picture":
            notice(f"The conditioning images are read as maps of {kind}. --condition_kind picture would blend them.")
            return kind, 3, None
        whole = found.extremes[:2] * 2  # no flag sets their scale, so a hot pixel counts as any other
        return kind, found.channels, choose_range(whole, found.kinds, images.name, stretch=True) if whole else None


def _shared_suffix(names: Collection[str]) -> str:
    """As `_mask` or `x4`, if all have one."""
    ending = os.path.commonprefix([posixpath.splitext(name)[0][::-1] for name in names])[::-1]
    return found[0] if (found := re.search(r"([-_. ]|x\d)[^/]*$", ending)) and len(names) > 1 else ""


class _Images(Data):
    """Enough of a data set to be surveyed."""

    def __init__(self, name: str, paths: list[str]) -> None:
        super().__init__()
        self.name, self.paths, self.size = name, paths, len(paths)

    def files(self) -> list[str]:
        return self.paths

    def stored_image(self, record: int) -> tuple[str, str]:
        return self.paths[record], self.paths[record]


def condition_kind(paths: Sequence[str], folder: object) -> str:
    """The --condition_kind of a set that these images stand for."""
    try:
        images, have_palettes = zip(*(stored_values(path, path) for path in paths), strict=True)
    except Unreadable as error:
        raise UserError("--condition_data: {} is unreadable ({}).".format(*error.args)) from None
    values = [np.unique(image if image.ndim == 2 else image @ [1 << 16, 1 << 8, 1]) for image in images]
    every = set(np.concatenate(values).tolist())
    if len(every) > 1 and every not in _BLACK_AND_WHITE and _have_few_flat_areas(images, values):
        are_numbers = all(image.ndim == 2 and image.dtype.kind != "f" for image in images)
        if are_numbers and min(every) >= 0 and max(every) < LABELS:
            return "labels"
        if all(have_palettes):
            return "colours"

    shades = np.concatenate([np.unique(image) for image in images])
    if len(every) > 2:
        shades = shades[shades < 255]  # which often stands for no label
    if shades.dtype == np.uint8 and len(shades) and np.ptp(shades) < 40:
        raise UserError(
            f"The images in --condition_data {folder} have nearly one shade, from {shades.min()} to {shades.max()}. "
            "If they are maps of class numbers, add --condition_kind labels. White strokes need a black ground, not "
            "a clear one. To use them as they are, add --condition_kind picture."
        )
    return "picture"


def _have_few_flat_areas(images: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> bool:
    few = [len(own) <= np.clip(image.size / 16, 4, 64) for image, own in zip(images, values, strict=True)]
    flat = [(image[:, 1:] == image[:, :-1]).mean() if image.shape[1] > 1 else 0 for image in images]
    return bool(np.mean(few) >= 0.9 and np.mean(flat) > 0.4)
