"""Hugging Face `datasets`: a Hub id, a saved dataset, or Parquet files."""

import glob
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from common import files
from common.config import ImageConfig
from common.data import splits
from common.data.base import Data, LabelError
from common.data.decoding import Source
from common.data.images import Images
from common.data.stream import Record, Stream
from common.data.tables import UNLABELLED, in_order
from common.errors import UserError, brief, require
from common.files import Fingerprint, digest


def is_dataset(name: str) -> bool:
    """Whether `name` is a Hub id, or a folder that `datasets` saved."""
    return files.is_hub_id(name) or any(Path(name, mark).is_file() for mark in ("dataset_dict.json", "state.json"))


def open_dataset(
    name: str, parquet: Sequence[Path], split: str, cfg: ImageConfig, train: bool, flag: str
) -> Data | None:
    """Open one split of the `parquet` files, or without any, of the Hub id or the saved folder `name`."""
    datasets = require("datasets", f"{flag} {name}")
    datasets.config.HF_DATASETS_CACHE = files.cache_or_scratch(Path(datasets.config.HF_DATASETS_CACHE))
    paths = list(parquet)
    try:
        if parquet:
            by_name: Any = _parquet_splits(parquet, cfg)
        elif Path(name).is_dir():
            by_name = datasets.load_from_disk(name)
            paths = sorted(Path(name).rglob("*.arrow"))
        else:
            by_name = datasets.load_dataset(name, *filter(None, [cfg.data_config]), streaming=cfg.streaming)
        if not isinstance(by_name, dict):
            by_name = {"train": by_name}
        available = splits.by_kind(by_name)
        if not (kind := splits.pick(available, split)):
            return None
        chosen = available[kind]
        rows = by_name[chosen]
        if parquet:
            paths = rows
            reader = datasets.IterableDataset if cfg.streaming else datasets.Dataset
            rows = reader.from_parquet([glob.escape(str(path.absolute())) for path in paths])
        elif cfg.streaming and isinstance(rows, datasets.Dataset):
            rows = rows.to_iterable_dataset(num_shards=min(64, len(rows)))
        features = rows.features or rows._resolve_features().features
    except UserError:
        raise
    except Exception as error:  # datasets, Arrow and the Hub's client raise unrelated types
        if "config" in str(error).lower() and files.is_hub_id(name):
            raise UserError(f"Choose a configuration of {name} with --data_config. {str(error)[:400]}") from None
        is_here = parquet or Path(name).exists()
        what = "cannot be read" if is_here else "is not a path here, nor a dataset that the Hub gave"
        raise UserError(f"{flag} {name} {what} ({brief(error.__cause__ or error)}).") from None

    image, label = _choose_columns(datasets, features, name, cfg)
    if isinstance(features[image], datasets.Image):
        rows = rows.cast_column(image, datasets.Image(decode=False))  # our decoder does that
    texts = [column for column, feature in features.items() if _holds_text(feature) and column != label]
    rows = rows.select_columns([image, label, *texts] if label else [image, *texts])
    classes = getattr(features[label], "names", []) if label else []
    reader = _Streamed if cfg.streaming else _Table
    shown = f"{name} ({', '.join(filter(None, (cfg.data_config, chosen)))})"
    data = reader(_Split(shown, rows, image, label, classes, paths), cfg, train)
    data.other_splits = [other for other in available if other != kind]
    return data


def _choose_columns(datasets: ModuleType, features: dict[str, Any], name: str, cfg: ImageConfig) -> tuple[str, str]:
    """Return the column of the images, and that of the labels, which is '' if none are used."""

    def is_image(feature: Any) -> bool:
        if isinstance(feature, dict):
            return "bytes" in feature
        return isinstance(feature, datasets.Image) or getattr(feature, "dtype", "") in ("binary", "large_binary")

    images = [column for column, feature in features.items() if is_image(feature)]
    image = cfg.image_column or next((column for column in ("image", "img", *images) if column in images), "")
    if image not in images:
        asked = f" {image!r}" if image else ""
        raise UserError(f"{name} has no image column{asked}. Set --image_column; it has {list(features)}.")
    if not cfg.conditional:
        return image, ""
    labels: list[str] = [column for column in ("label", "fine_label", "labels") if column in features]
    labels += [column for column, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
    label = cfg.label_column or next(iter(labels), "")
    if label and label not in features:
        raise UserError(f"--label_column {label} is not in {name}, which has {list(features)}.")
    return image, label


def _parquet_splits(paths: Sequence[Path], cfg: ImageConfig) -> dict[str, list[Path]]:
    root = Path(os.path.commonpath([path.parent for path in paths]))
    named = splits.of_files([path.relative_to(root).as_posix() for path in paths], cfg)
    return {kind: [root / name for name in names] for kind, names in named.items()}


def _holds_text(feature: Any) -> bool:
    """Whether a column has a string in each row, or a list of them."""
    return "string" in str(getattr(getattr(feature, "feature", feature), "dtype", ""))


# -------------------------------------------------------------------------------------------------------------- readers


class _Split(NamedTuple):
    name: str
    rows: Any
    image: str  # the name of a column, as `label` is
    label: str
    classes: list[str]
    paths: list[Path]


class _Rows(Data):
    """What the two readers of a `datasets` split share."""

    from_datasets = True

    def __init__(self, split: _Split) -> None:
        super().__init__()
        self.name, self.rows, self.image, self.label, _, self.paths = split

    def files(self) -> list[Any]:
        return self.paths or [entry["filename"] for entry in getattr(self.rows, "cache_files", ())]

    def identify(self) -> Fingerprint:
        """The same files have one fingerprint, streamed or not.

        A Hub id's files differ among machines, so the sizes of its splits and its first rows stand in for them.
        """
        whole = super().identify()
        contents: Any = whole.contents
        if not self.paths:
            sources = (_source(row[self.image]) for row in itertools.islice(self.rows, 64))
            sizes = {name: (info.num_examples, info.num_bytes) for name, info in (self.rows.info.splits or {}).items()}
            firsts = [source if isinstance(source, str) else xxhash.xxh3_64_hexdigest(source) for source in sources]
            contents = sizes, firsts
        return whole._replace(contents={"samples": digest(contents, self.image)})


class _Table(_Rows, Images):
    """A split whose rows can be read in any order."""

    def __init__(self, split: _Split, cfg: ImageConfig, train: bool) -> None:
        super().__init__(split)
        self.kept = np.arange(len(self.rows))  # the rows that are used
        self.max_skipped = cfg.max_skipped
        labels, classes = self._read_labels(split.classes, cfg) if self.label else (None, [])
        self.open(len(self.kept), labels, classes, cfg, train)

    def _read_labels(self, classes: list[str], cfg: ImageConfig) -> tuple[np.ndarray | None, list[str]]:
        """Return the class numbers and the classes, and drop the rows without a label from `kept`."""
        values = self.rows.with_format("arrow")[:][self.label].to_pylist()
        if not all(value is None or isinstance(value, int | str) for value in values):
            raise UserError(
                f"'{self.label}' in {self.name} is not one class per image. Set --label_column or --no_conditional."
            )
        if words := in_order((value for value in values if isinstance(value, str)), cfg.known_classes):
            classes = words
            number_of = {name: number for number, name in enumerate(classes)}
            values = [number_of.get(value) for value in values]
        numbers = np.array([-1 if value is None else value for value in values], np.int64)
        if (numbers < 0).all():  # test splits on the Hub often have -1 throughout
            return None, []
        for index in np.flatnonzero(numbers < 0):
            self.skip(f"{self.name} row {index}", "it has no label")
        self.kept = np.flatnonzero(numbers >= 0)
        self.refuse_losses(len(self.skipped), len(self.rows), UNLABELLED, LabelError)
        return numbers[self.kept], classes or [str(number) for number in range(numbers.max() + 1)]

    def source(self, index: int) -> tuple[Source, str]:
        row = int(self.kept[index])
        return _source(self.rows[row][self.image]), f"{self.name} row {row}"

    def metadata(self, record: int) -> dict[str, Any]:
        row = self.rows[int(self.kept[self.index_of(record)])]
        return {column: value for column, value in row.items() if column != self.image}

    def names(self, record: int) -> Sequence[str]:
        path = _path(self.rows[int(self.kept[self.index_of(record)])][self.image])
        return [path] * 2 if path else ()


class _Streamed(_Rows, Stream):
    """A split that is read front to back, for --streaming."""

    def __init__(self, split: _Split, cfg: ImageConfig, train: bool) -> None:
        super().__init__(split)
        self.num_shards = self.rows.num_shards
        self.is_local = bool(self.paths)
        self.open(split.classes, cfg, train)

    def read_shard(self, shard: int) -> Iterable[Record]:
        rows = self.rows.shard(self.num_shards, shard)
        # `iter` reads every file it is given; plain iteration would split them among loader workers again.
        for chunk in files.resumed(lambda: rows.iter(batch_size=64), self.name):
            for values in zip(*chunk.values(), strict=True):
                row = dict(zip(chunk, values, strict=True))
                cell = row.pop(self.image)
                label = row.get(self.label)
                if label is not None and not isinstance(label, int):
                    raise UserError(
                        f"A stream's labels must be numbers, and '{self.label}' has {label!r}. Drop --streaming."
                    )
                if label is not None and label < 0:
                    label = None
                yield Record(_source(cell), f"{self.name} {_path(cell) or 'row'}", label, _path(cell), row)


def _source(cell: Any) -> str | bytes:
    if isinstance(cell, dict):
        return cell.get("bytes") or cell.get("path") or b""
    return cell or b""


def _path(cell: Any) -> str:
    return (cell.get("path") if isinstance(cell, dict) else None) or ""
