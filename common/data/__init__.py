"""`--data` recognises its input by itself. `docs/data.md` describes each layout."""

import contextlib
import dataclasses
import math
import os

from common import backend, files
from common.codecs import size_text
from common.config import ConditionConfig, DataConfig, ImageConfig, from_dict
from common.data.arrays import BUNDLED, open_idx
from common.data.base import Data, Unreadable
from common.data.conditions import add_conditions
from common.data.images import ALL, look_at
from common.data.tables import caption_in
from common.domains import domain
from common.errors import UserError, notice, printable
from common.interfaces import Codec, Source


def open_data(cfg: ImageConfig, *, train: bool = True, flag: str = "--data", arrays: bool = False) -> Data:
    """The training split of `cfg.data`, with the conditions that a ConditionConfig asks for.

    With `train=False` it is decoded at full size, for evaluation. `arrays` lets an ImageConfig open those too.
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
    """The validation or test split of `cfg.data`, if it has one."""
    return open_split(cfg, "val", flag)


def open_split(cfg: ImageConfig, split: str, flag: str = "--data") -> Data | None:
    """One of the `other_splits` of what `open_data` gives."""
    return _open(cfg, split, False, flag, arrays=False)


def adopt_codec(data: Data, codec: Codec, flag: str) -> None:
    """Make `data` give its samples in a model's space, or say that it cannot."""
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
    cfg.metadata = cfg.metadata and os.path.abspath(os.path.expanduser(cfg.metadata))
    if cfg.value_range and not -math.inf < cfg.value_range[0] < cfg.value_range[1] < math.inf:
        raise UserError("--value_range takes LOW and HIGH, in that order: the values that are black and white.")
    if cfg.data:
        from common.data.layouts import recognise

        data = recognise(cfg, split, train, flag)
    else:
        data = open_idx(sorted(BUNDLED.glob("*-images-*")), split, cfg, train)
    if data is None:
        return None
    data.max_skipped = cfg.max_skipped
    if cfg.metadata and not hasattr(data, "folder_metadata"):
        raise UserError(f"--metadata describes a folder or zip of images, and {data.name} is not one.")
    given.value_range = cfg.value_range  # so that validation, scores and a resume keep this scale
    if not (data.holds_images or isinstance(given, DataConfig) or (arrays and data.space.kind == "arrays")):
        raise UserError(f"{flag} {cfg.data} holds {data.noun}, and this script takes images.")
    if cfg.kspace and data.holds_images:
        if data.space.shape[0] != 1:
            raise UserError(f"--kspace takes gray images, and {data.name} is in colour. Add --channels 1.")
        data.space.codec = domain("kspace").make_codec(data.space.shape)
    local = not files.is_url(cfg.data) and (os.path.exists(cfg.data) or files.is_pattern(cfg.data))
    if not local and files.is_hub_id(cfg.data):
        files.hub_ids.add(cfg.data)
    data.space.source = Source(dataclasses.replace(cfg, data=os.path.abspath(cfg.data) if local else cfg.data))

    space, count = data.space, "a stream of " * data.is_stream + (f"{data.size:,} " if data.size else "")
    shape = f"{space.shape[1]} points" if space.kind == "beatmaps" else size_text(space.codec.image_shape)
    some = printable(", ".join(space.classes[:3])) + ", ..." * (space.num_classes > 3)
    classes = f"{space.num_classes:,} classes ({some})" if space.classes else "no classes"
    notice(f"{data.name}: {count}{data.noun} of {shape}, {classes}, {data.reasons().total():,} skipped.")
    return data


def _name_idle_flags(cfg: ImageConfig, data: Data) -> None:
    kind, reader = data.space.kind, type(data).__module__.rpartition(".")[2]
    cfg.only_with(kind == "beatmaps", "beatmaps", "seq_len", "stride", "tracks")
    cfg.only_with(kind != "beatmaps", "images, arrays or k-space", "resolution")
    cfg.only_with(data.holds_images, "pictures", "crop", "value_range", "kspace")
    cfg.only_with(data.holds_images or kind == "arrays", "images or arrays", "channels")
    cfg.only_with(data.is_stream, "shards or --streaming", "shuffle_buffer", "num_classes")
    cfg.only_with(reader == "hub", "Parquet files or a Hub data set", "streaming")
    has_columns = (
        reader == "hub" or vars(data).get("key") or (hasattr(data, "folder_metadata") and data.folder_metadata.tables)
    )
    cfg.only_with(has_columns, "a table, or an .npz", "image_column")
    cfg.only_with(data.space.classes, "data whose labels are used", "label_column", "num_classes")
    has_labels = has_columns or reader == "shards" or cfg.label_column == "folders"
    cfg.only_with(has_labels, "a table, shards or an .npz", "label_column")
    annotated = cfg.conditional or isinstance(cfg, ConditionConfig) or data.other_splits
    cfg.only_with(annotated, "labels, conditions or splits to read", "metadata")
    if "value_range" in cfg.typed:
        surveys = (look_at([each], data.stored_image) for each in data.selection(ALL, spread=True))
        cfg.only_with(any(each.extremes for each in surveys), "images of more than 8 bits", "value_range")


def _mention_captions(data: Data) -> None:
    with contextlib.suppress(UserError, Unreadable):  # a table that is not used need not be readable
        if any(notes and caption_in(notes) for notes in map(data.metadata, data.selection(32, True))):
            notice(f"{data.name} has captions, which are not used. To train on them, add --text_encoder.")
