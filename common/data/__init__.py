"""Opening `--data`, whose layout is recognised by itself. `docs/data.md` describes each layout."""

import contextlib
import dataclasses
import math
import os

from common import backend, files
from common.codecs import size_text
from common.config import ConditionConfig, DataConfig, ImageConfig, from_dict
from common.data.arrays import BUNDLED, Arrays, open_idx
from common.data.base import Data, Unreadable
from common.data.conditions import add_conditions
from common.data.images import ALL, look_at
from common.data.tables import caption_in
from common.domains import domain
from common.errors import UserError, notice, printable
from common.interfaces import Codec, Source


def open_data(cfg: ImageConfig, *, train: bool = True, flag: str = "--data", arrays: bool = False) -> Data:
    """Opens the training split of `cfg.data`, with the conditions that a `ConditionConfig` asks for.

    With `train=False`, images are decoded at full size, for evaluation. With `arrays`, a script that has only an
    `ImageConfig` takes arrays too. `flag` names the argument in error messages.
    """
    data = _open(cfg, "train", train, flag, arrays)
    assert data is not None
    _name_idle_flags(cfg, data)
    if not isinstance(cfg, ConditionConfig):
        return data
    cfg.only_with(cfg.text_encoder, "--text_encoder", "caption_column", "caption_length")
    cfg.only_with(cfg.condition_data, "--condition_data", "condition_kind")
    if not cfg.text_encoder:
        _mention_captions(data)
    return add_conditions(data, cfg) if cfg.text_encoder or cfg.condition_data else data


def open_held_out(cfg: ImageConfig, flag: str = "--data") -> Data | None:
    """Opens the validation or test split of `cfg.data`, or returns None if it has neither."""
    return open_split(cfg, "val", flag)


def open_split(cfg: ImageConfig, split: str, flag: str = "--data") -> Data | None:
    """Opens a split that `Data.other_splits` names."""
    return _open(cfg, split, False, flag, arrays=False)


def adopt_codec(data: Data, codec: Codec, flag: str) -> None:
    """Makes `data` give its samples in a model's space, or refuses data of another kind."""
    fits = data.space.kind == "arrays" if codec.kind == "arrays" else data.holds_images
    if not fits and data.space.codec.describe() != codec.describe():
        raise UserError(f"{flag}: {data.name} is another kind of data than this model's.")
    data.space = dataclasses.replace(data.space, codec=codec)


def _open(given: ImageConfig, split: str, train: bool, flag: str, arrays: bool) -> Data | None:
    cfg = from_dict(DataConfig, vars(given))
    cfg.known_classes = given.known_classes
    if isinstance(given, ConditionConfig) and (given.text_encoder or given.condition_data):
        cfg.conditional = False
    cfg.data = os.path.expanduser(cfg.data)
    if cfg.metadata:
        cfg.metadata = os.path.abspath(os.path.expanduser(cfg.metadata))
    if cfg.value_range and not -math.inf < cfg.value_range[0] < cfg.value_range[1] < math.inf:
        raise UserError("--value_range takes LOW and HIGH, in that order: the values that are black and white.")

    if cfg.data:
        from common.data.layouts import recognise

        data = recognise(cfg, split, train, flag)
    else:
        data = open_idx(sorted(BUNDLED.glob("*-images-*")), split, cfg, train)
    if data is None:
        return None
    data.is_open = True
    data.max_skipped = cfg.max_skipped

    if cfg.metadata and not data.folder_metadata:
        raise UserError(f"--metadata describes a folder or zip of images, and {data.name} is not one.")
    given.value_range = cfg.value_range  # so that validation, scores and a resume keep this scale
    if not (data.holds_images or isinstance(given, DataConfig) or (arrays and data.space.kind == "arrays")):
        raise UserError(f"{flag} {cfg.data} holds {data.noun}, and this script takes images.")
    if cfg.kspace and data.holds_images:
        if data.space.shape[0] != 1:
            raise UserError(f"--kspace takes gray images, and {data.name} is in colour. Add --channels 1.")
        data.space.codec = domain("kspace").make_codec(data.space.shape)

    is_local = not files.is_url(cfg.data) and (os.path.exists(cfg.data) or files.is_pattern(cfg.data))
    if not is_local and files.is_hub_id(cfg.data):
        files.hub_ids.add(cfg.data)
    data.space.source = Source(dataclasses.replace(cfg, data=os.path.abspath(cfg.data) if is_local else cfg.data))
    notice(_summary(data))
    return data


def _summary(data: Data) -> str:
    space = data.space
    samples = f"{data.size:,} {data.noun}" if data.size else data.noun
    if data.is_stream:
        samples = f"a stream of {samples}"
    shape = f"{space.shape[1]} points" if space.kind == "beatmaps" else size_text(space.codec.image_shape)
    examples = printable(", ".join(space.classes[:3]))
    if space.num_classes > 3:
        examples += ", ..."
    classes = f"{space.num_classes:,} classes ({examples})" if space.classes else "no classes"
    return f"{data.name}: {samples} of {shape}, {classes}, {data.reasons().total():,} skipped."


def _name_idle_flags(cfg: ImageConfig, data: Data) -> None:
    """Tells the user of each typed flag that has no effect on this kind of data."""
    kind = data.space.kind
    cfg.only_with(kind == "beatmaps", "beatmaps", "seq_len", "stride", "tracks")
    cfg.only_with(kind != "beatmaps", "images, arrays or k-space", "resolution")
    cfg.only_with(data.holds_images, "images", "crop", "value_range", "kspace")
    cfg.only_with(data.holds_images or kind == "arrays", "images or arrays", "channels")
    cfg.only_with(data.is_stream, "shards or --streaming", "shuffle_buffer", "num_classes")
    cfg.only_with(data.from_datasets, "Parquet files or a Hub data set", "streaming")

    is_npz = isinstance(data, Arrays) and data.key
    has_tables = data.folder_metadata and data.folder_metadata.tables
    has_columns = data.from_datasets or is_npz or has_tables
    cfg.only_with(has_columns, "a table, or an .npz", "image_column")
    cfg.only_with(data.space.classes, "data whose labels are used", "label_column", "num_classes")
    has_labels = has_columns or data.is_stream or cfg.label_column == "folders"
    cfg.only_with(has_labels, "a table, shards or an .npz", "label_column")
    uses_metadata = cfg.conditional or isinstance(cfg, ConditionConfig) or data.other_splits
    cfg.only_with(uses_metadata, "labels, conditions or splits to read", "metadata")
    if "value_range" in cfg.typed:
        scans = (look_at([record], data.stored_image) for record in data.selection(ALL, spread=True))
        cfg.only_with(any(scan.extremes for scan in scans), "images of more than 8 bits", "value_range")


def _mention_captions(data: Data) -> None:
    with contextlib.suppress(UserError, Unreadable):  # a table that is not used need not be readable
        rows = map(data.metadata, data.selection(32, spread=True))
        if any(row and caption_in(row) for row in rows):
            notice(f"{data.name} has captions, which are not used. To train on them, add --text_encoder.")
