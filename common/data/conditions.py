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

_SCANNED = 10_000  # this many captions are looked at before the start
_BLACK_AND_WHITE = ({0, 255}, {0, 65535})  # the values of a mask or a drawing, whose edges may blend


def add_conditions(data: Data, cfg: ConditionConfig) -> Data:
    """Returns `data` with the conditions that the flags ask for. Settings that were left to the data go into `cfg`."""
    if not data.holds_images:
        raise UserError(f"--text_encoder and --condition_data apply to images, not to {data.name}'s {data.noun}.")
    images = ConditionImages(cfg.condition_data, "train", data) if cfg.condition_data else None
    conditions = Conditions(data, cfg.caption_column, images)

    text = None
    if cfg.text_encoder:
        captions = require_captions(conditions, "Name their column with --caption_column.")
        from common.text import TextEncoder

        text = TextEncoder.fit(cfg.text_encoder, list({*filter(None, captions)}), cfg.caption_length)
        _refuse_lost_captions(data, text, captions, cfg)
        cfg.caption_length = text.length
        notice(
            f"Of {len(captions):,} captions, {captions.count(None):,} are missing and {captions.count(''):,} empty, "
            f"which train as no caption, and {len(text.cut(captions)):,} are cut to --caption_length {text.length}."
        )

    shape: tuple[int, ...] = ()
    folder = ""
    value_range = None
    if images:
        cfg.condition_kind, channels, value_range = images.scan(cfg.condition_kind)  # type: ignore[assignment]
        shape = (channels, *data.space.codec.image_shape[1:])
        folder = os.path.abspath(os.path.expanduser(cfg.condition_data))
    data.space.update_source(
        caption_column=cfg.caption_column,
        condition_data=folder,
        condition_kind=cfg.condition_kind,
        condition_range=value_range,
    )
    return conditions.attach(text, shape)


def _refuse_lost_captions(data: Data, text: "TextEncoder", captions: list[str | None], cfg: ConditionConfig) -> None:
    data.refuse_losses(captions.count(None), len(captions), "They have no caption, and would train without one")
    if unknown := text.unknown(captions):
        why = f"--text_encoder {text.source} does not know most words of their captions, as of {unknown[0]!r}"
        data.refuse_losses(len(unknown), len(captions), why)
    if cfg.caption_length:
        return
    cut = text.cut(captions)
    if too_many(len(cut), len(captions), 0.05):
        raise UserError(
            f"{len(cut):,} of {len(captions):,} captions are longer than {text.length} tokens, and the longest has "
            f"{max(map(text.count_tokens, cut)):,}. Say how many to keep with --caption_length."
        )


def require_captions(conditions: "Conditions", remedy: str) -> list[str | None]:
    """Returns the captions of a random subset, or refuses data that has none."""
    captions = conditions.captions()
    if any(captions):
        return captions
    data = conditions.data
    columns = list(data.metadata(next(iter(data.records()))))
    under = f" under {conditions.column!r}" if conditions.column else ""
    message = (
        f"{data.name} has no captions{under}. They come from a table, "
        "which --metadata can name, a .txt beside each image, a shard's .txt or .json, or a column. The first "
        f"image has {columns or 'none of those'}. {remedy}"
    )
    if data.folder_metadata and data.folder_metadata.unread:
        message += f" These files are unread: {data.folder_metadata.unread}."
    raise UserError(message)


def refuse_gray_maps(space: Space) -> None:
    """Refuses maps of labels where the codec would encode them in gray."""
    are_maps = space.condition_shape and _decoding(space)["kind"] != "picture"
    if are_maps and not space.codec.bounded and space.codec.image_shape[0] == 1:
        raise UserError(
            "Conditioning images are encoded as the samples are, here in gray, where the labels of a map would "
            "merge. Train on pixels or with a --vae of three channels, or add --condition_kind picture."
        )


def refuse_misread(prompts: Sequence[str | None], text: "TextEncoder", may_cut: bool, share: float = 0) -> None:
    """Refuses prompts that a model would not read whole, if they are more than that `share` of them."""
    unknown = text.unknown(prompts)
    if too_many(len(unknown), len(prompts), share):
        raise UserError(f"The model's text encoder does not know most words of {unknown[0]!r}. Reword that prompt.")
    if may_cut:
        return
    cut = text.cut(prompts)
    if too_many(len(cut), len(prompts), share):
        raise UserError(
            f"{len(cut):,} prompt(s) are longer than the {text.length} tokens that this model reads: {cut[0]!r} "
            f"would become {text.as_read(cut[0])!r}. Shorten them, train with a larger --caption_length, or add "
            "--cut_prompts."
        )


class Conditions:
    """Reads each record's caption and conditioning image. `attach` gives `data` with them.

    Unless `strict`, a sample without a conditioning image is left out, so that a few inputs can be scored against a
    whole set.
    """

    def __init__(self, data: Data, column: str, images: "ConditionImages | None", strict: bool = True) -> None:
        self.data = data
        self.column = column  # of the captions
        self.images = images
        self.has_text = False
        self.decoder: Decoder | None = None
        if images and not data.names(next(iter(data.records()))):
            raise UserError(f"--condition_data finds its images by name, and the samples of {data.name} have none.")
        if images and not data.is_stream:
            self._match(images, strict)

    def _match(self, images: "ConditionImages", strict: bool) -> None:
        """Checks that the samples and the conditioning images pair up."""
        data = self.data
        paths = [self._path(data.record(row)) for row in data.records()]
        unmatched = [row for row, path in enumerate(paths) if not path]
        if unmatched and (strict or len(unmatched) == data.size):
            shown = ", ".join(data.names(data.record(row))[0] for row in unmatched[:5])
            if len(unmatched) > 5:
                shown += ", ..."
            raise UserError(
                f"{len(unmatched):,} of the {data.size:,} images in {data.name} have no conditioning image in "
                f"{images.folder}: {shown}. One has the same relative name, of any type, "
                f"perhaps with a suffix that all share, or is listed in --metadata. One there is {images.paths[0]}."
            )
        if unmatched:
            self.data = data.subset(np.delete(np.arange(len(paths)), unmatched))
        used = {os.path.abspath(path) for path in paths if path}
        if spare := [path for path in images.paths if os.path.abspath(path) not in used]:
            notice(f"warning: {len(spare):,} conditioning images have no image in {data.name}, such as {spare[0]}.")

    def _path(self, record: Any) -> str | None:
        """Finds a record's conditioning image: in a table, if it lies within --condition_data, or else by its name."""
        assert self.images
        names = self.data.names(record)
        metadata = self.data.folder_metadata
        listed = metadata.condition_paths.get(names[0], "") if metadata else ""
        if Path(listed).is_relative_to(os.path.abspath(self.images.folder)):
            return listed
        return self.images.find(names)

    def attach(self, text: "TextEncoder | None", shape: tuple[int, ...]) -> Data:
        """Returns the data with its conditions in place of its classes, for that encoder and conditioning `shape`."""
        space = dataclasses.replace(self.data.space, classes=[], class_counts=[], text=text, condition_shape=shape)
        self.has_text = bool(text)
        if shape:
            self.decoder = dataclasses.replace(self.data.decoder, shape=shape, only_gray=False, **_decoding(space))
        refuse_gray_maps(space)
        return self.data.view(conditions=self, space=space, in_memory=self.data.in_memory and not self.images)

    def captions(self) -> list[str | None]:
        """Returns the captions of a random subset of the records, with None for a missing one."""
        data = self.data
        limit = KEPT if data.is_stream else _SCANNED
        records = map(data.record, data.random_subset(min(limit, data.size or KEPT)))
        try:
            return [caption_in(data.metadata(record), self.column) for record in records]
        except Unreadable as error:  # one that is met later is skipped by name
            raise UserError("{}: {}.".format(*error.args)) from None

    def fingerprint(self) -> files.Fingerprint:
        data = self.data
        whole = files.Fingerprint({})
        if self.has_text:  # the files, and the captions that a subset of the records takes from them
            text_files = data.folder_metadata.text_files() if data.folder_metadata else []
            texts = files.fingerprint("captions", text_files)
            whole |= texts._replace(contents={"captions": files.digest(texts.contents, self.captions())})
        if self.images:
            paths = self.images.paths if data.is_stream else [self._path(record) or "" for record in self._records]
            whole |= files.fingerprint("conditioning images", paths)
        return whole

    def read(self, record: Any, chance: np.ndarray | None) -> Condition:
        """Returns one record's condition on the host. The same `chance` crops and flips it as it does the sample."""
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
        """All records, or a random subset of a stream's."""
        data = self.data
        return list(data.random_subset(KEPT) if data.is_stream else map(data.record, data.records()))

    def sample(self, rng: Rng) -> Condition:
        """Returns the conditions of random records, one for each of `rng`'s positions, on the host."""
        on_host = Rng(rng.seed, *rng.key, "condition", positions=rng.positions)
        choices = on_host.integers(len(self._records), 20).tolist()  # the other 19 stand in for an unreadable one
        return collate([Example(EMPTY, 0, self._first_readable(row)) for row in choices]).context

    def _first_readable(self, choices: list[int]) -> Condition:
        for choice in choices:
            try:
                return self.read(self._records[choice], None)
            except Unreadable as error:
                self.data.skip(*error.args)
        raise self.data.nothing_readable()


def _decoding(space: Space) -> dict[str, Any]:
    """Returns the `Decoder`'s settings for a model's conditioning images."""
    source = space.source or Source(DataConfig())
    return {"value_range": source.condition_range, "kind": source.condition_kind}


class Inputs(Data):
    """Blank samples, of which number i has prompt i and conditioning image i. Both start again when they run out."""

    in_memory = True  # a worker would be sent the text encoder

    def __init__(self, space: Space, prompts: Sequence[str], condition_paths: Sequence[str]) -> None:
        super().__init__()
        self.name = "the inputs"
        self.space = space
        self.prompts = prompts
        self.condition_paths = condition_paths
        self.size = max(len(prompts), len(condition_paths))

    def identify(self) -> files.Fingerprint:
        prompts = files.Fingerprint({"captions": files.digest(self.prompts)})
        return prompts | files.fingerprint("conditioning images", self.condition_paths)

    def selection(self, limit: int | None, spread: bool) -> Iterable[int]:
        return range(limit or self.size or 0)

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        prompt = " ".join(self.prompts[record % len(self.prompts)].split()) if self.prompts else ""
        image = EMPTY
        if self.condition_paths:
            path = self.condition_paths[record % len(self.condition_paths)]
            channels, height, width = self.space.condition_shape
            try:
                image = Decoder((channels, height, width), **_decoding(self.space))(path, path)
            except Unreadable as error:  # to skip it would put the outputs out of step with the inputs
                raise UserError(f"--condition_data: {path} is unreadable ({error.args[1]}). Remove it.") from None
        return Example(np.zeros(self.space.shape, np.float32), 0, Condition(prompt, image, EMPTY))


# ------------------------------------------------------------------------------------ the folder of conditioning images


class ConditionImages:
    """The images of --condition_data, without any that is itself a sample of `data`.

    `paths` are in name order. They are those of `split`, if the folder has it, and else all.
    """

    def __init__(self, folder: str, split: str = "", data: Data | None = None) -> None:
        self.folder = Path(folder).expanduser()
        if not self.folder.exists():
            raise UserError(f"--condition_data {folder} does not exist. Give a folder of images.")
        if self.folder.is_dir():
            root = self.folder
            names = tree.walk(root)
        else:
            root = self.folder.parent
            names = [self.folder.name]
        samples = set(map(os.path.abspath, data.files())) if isinstance(data, ImageFolder) else set()
        names = [name for name in names if name.lower().endswith(EXTENSIONS)]
        names = [name for name in names if os.path.abspath(root / name) not in samples]
        if not names:
            raise UserError(f"--condition_data {folder} holds no images, other than any of --data itself.")
        self._sample_suffix = _shared_suffix(samples)
        suffix = _shared_suffix(names)

        inner, chosen = tree.unwrap(root, names)
        by_split = splits.of_images(chosen, ImageConfig(data=folder)) if split else {}
        wanted = ("val", "test") if split == "val" else (split,)
        if present := [kind for kind in wanted if kind in by_split]:
            inner, chosen = tree.unwrap(inner, by_split[present[0]])
        self.paths = [f"{inner}/{name}" for name in chosen]

        self._by_stem: list[dict[str, list[str]]] = []  # for each of `Data.names`: in full, and unwrapped
        for base, relative_names in ((root, names), (inner, chosen)):
            by_stem = defaultdict(list)
            for name in relative_names:
                stem = posixpath.splitext(name)[0]
                for key in {stem, stem.removesuffix(suffix)}:
                    by_stem[key].append(f"{base}/{name}")
            self._by_stem.append(by_stem)

    def find(self, names: Sequence[str]) -> str | None:
        """Returns the path of the conditioning image for a sample with those `Data.names`."""
        for name, by_stem in zip(names, self._by_stem, strict=True):
            stem, extension = posixpath.splitext(name)
            paths = by_stem.get(stem) or by_stem.get(stem.removesuffix(self._sample_suffix), [])
            if len(paths) == 1:
                return paths[0]
            if same_type := [path for path in paths if path.endswith(extension)]:
                return same_type[0]
            if paths:
                raise UserError(f"{name} has several conditioning images: {', '.join(paths)}. Keep one.")
        return None

    def scan(self, kind: str) -> tuple[str, int, Range | None]:
        """Returns their --condition_kind, their channels, and if they have a high bit depth, their value range."""
        images = _Images(str(self.folder), self.paths)
        scanned = scan(images, len(self.paths), ImageConfig())
        images.skipped = scanned.skipped  # training names each one that it meets
        if not scanned.channels:
            raise images.nothing_readable()
        if kind == "auto":
            readable = [path for path in self.paths if path not in scanned.skipped]
            kind = condition_kind([readable[index] for index in random_subset(len(readable), 32)], self.folder)
        if kind != "picture":
            notice(f"The conditioning images are read as maps of {kind}. --condition_kind picture would blend them.")
            return kind, 3, None
        if not scanned.extremes:
            return kind, scanned.channels, None
        extremes = scanned.extremes[:2] * 2  # no flag sets their scale, so a hot pixel counts as any other
        return kind, scanned.channels, choose_range(extremes, scanned.kinds, images.name, stretch=True)


def _shared_suffix(names: Collection[str]) -> str:
    """Returns the suffix that all the names have before their extension, such as `_mask` or `x4`, if any."""
    ending = os.path.commonprefix([posixpath.splitext(name)[0][::-1] for name in names])[::-1]
    match = re.search(r"([-_. ]|x\d)[^/]*$", ending)
    return match[0] if match and len(names) > 1 else ""


class _Images(Data):
    """Just enough of a data set for `scan` to read."""

    def __init__(self, name: str, paths: list[str]) -> None:
        super().__init__()
        self.name = name
        self.paths = paths
        self.size = len(paths)

    def files(self) -> list[str]:
        return self.paths

    def stored_image(self, record: int) -> tuple[str, str]:
        return self.paths[record], self.paths[record]


def condition_kind(paths: Sequence[str], folder: object) -> str:
    """Chooses --condition_kind for a folder from a few of its images: maps of labels, of colours, or plain images."""
    try:
        images, have_palettes = zip(*(stored_values(path, path) for path in paths), strict=True)
    except Unreadable as error:
        raise UserError("--condition_data: {} is unreadable ({}).".format(*error.args)) from None
    values = [np.unique(image if image.ndim == 2 else image @ [1 << 16, 1 << 8, 1]) for image in images]
    all_values = set(np.concatenate(values).tolist())
    if len(all_values) > 1 and all_values not in _BLACK_AND_WHITE and _have_few_flat_areas(images, values):
        are_numbers = all(image.ndim == 2 and image.dtype.kind != "f" for image in images)
        if are_numbers and min(all_values) >= 0 and max(all_values) < LABELS:
            return "labels"
        if all(have_palettes):
            return "colours"

    shades = np.concatenate([np.unique(image) for image in images])
    if len(all_values) > 2:
        shades = shades[shades < 255]  # which often stands for no label
    if shades.dtype == np.uint8 and len(shades) and np.ptp(shades) < 40:
        raise UserError(
            f"The images in --condition_data {folder} have nearly one shade, from {shades.min()} to {shades.max()}. "
            "If they are maps of class numbers, add --condition_kind labels. White strokes need a black ground, not "
            "a clear one. To use them as they are, add --condition_kind picture."
        )
    return "picture"


def _have_few_flat_areas(images: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> bool:
    """Whether the images look like maps: nearly all have few `values`, and many pixels equal their neighbour."""
    few = [len(unique) <= np.clip(image.size / 16, 4, 64) for image, unique in zip(images, values, strict=True)]
    flat = [(image[:, 1:] == image[:, :-1]).mean() if image.shape[1] > 1 else 0 for image in images]
    return bool(np.mean(few) >= 0.9 and np.mean(flat) > 0.4)
