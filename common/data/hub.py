"""Hugging Face `datasets`: a Hub id, a saved dataset, or Parquet files."""

import glob
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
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
    datasets = require("datasets", f"{flag} {name}")
    datasets.config.HF_DATASETS_CACHE = files.cache_or_scratch(Path(datasets.config.HF_DATASETS_CACHE))
    paths = list(parquet)
    try:
        if parquet:
            parts: Any = _parquet_splits(parquet, cfg)
        elif Path(name).is_dir():
            parts, paths = datasets.load_from_disk(name), sorted(Path(name).rglob("*.arrow"))
        else:
            parts = datasets.load_dataset(name, *filter(None, [cfg.data_config]), streaming=cfg.streaming)
        parts = parts if isinstance(parts, dict) else {"train": parts}
        available = splits.by_kind(parts)
        if not (kind := splits.pick(available, split)):
            return None
        rows = parts[chosen := available[kind]]
        if parquet:
            paths, reader = rows, datasets.IterableDataset if cfg.streaming else datasets.Dataset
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

    def is_image(feature: Any) -> bool:
        if isinstance(feature, dict):
            return "bytes" in feature
        return isinstance(feature, datasets.Image) or getattr(feature, "dtype", "") in ("binary", "large_binary")

    images = [column for column, feature in features.items() if is_image(feature)]
    labels = [column for column, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
    labels = [column for column in ("label", "fine_label", "labels") if column in features] or labels
    image = cfg.image_column or next((column for column in ("image", "img", *images) if column in images), "")
    label = (cfg.label_column or (labels[0] if labels else "")) if cfg.conditional else ""
    if image not in images:
        raise UserError(
            f"{name} has no image column{f' {image!r}' * bool(image)}. Set --image_column; it has {list(features)}."
        )
    if label and label not in features:
        raise UserError(f"--label_column {label} is not in {name}, which has {list(features)}.")
    if isinstance(features[image], datasets.Image):
        rows = rows.cast_column(image, datasets.Image(decode=False))  # our decoder does that
    texts = [column for column, feature in features.items() if _holds_text(feature) and column != label]
    rows = rows.select_columns([image, *([label] if label else []), *texts])
    classes = getattr(features[label], "names", []) if label else []
    reader = _Streamed if cfg.streaming else _Table
    shown = f"{name} ({', '.join(filter(None, (cfg.data_config, chosen)))})"
    data = reader(_Split(shown, rows, image, label, classes, paths), cfg, train)
    data.other_splits = [each for each in available if each != kind]
    return data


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
    image: str  # the columns
    label: str
    classes: list[str]
    paths: list[Path]


class _Rows(Data):
    def __init__(self, split: _Split) -> None:
        super().__init__()
        self.name, self.rows, self.image, self.label, _, self.paths = split

    def files(self) -> list[Any]:
        return self.paths or [entry["filename"] for entry in getattr(self.rows, "cache_files", ())]

    def identify(self) -> Fingerprint:
        """Streamed or not, the same files give the same. A Hub id's differ among machines, so its rows stand in."""
        whole = super().identify()
        held: Any = whole.contents
        if not self.paths:
            sources = (_source(row[self.image]) for row in itertools.islice(self.rows, 64))
            splits = {name: (each.num_examples, each.num_bytes) for name, each in (self.rows.info.splits or {}).items()}
            held = splits, [each if isinstance(each, str) else xxhash.xxh3_64_hexdigest(each) for each in sources]
        return whole._replace(contents={"samples": digest(held, self.image)})


class _Table(_Rows, Images):
    def __init__(self, split: _Split, cfg: ImageConfig, train: bool) -> None:
        super().__init__(split)
        name, rows, _, label, classes, _ = split
        labels, self.kept = None, np.arange(len(rows))
        if label:
            values = rows.with_format("arrow")[:][label].to_pylist()
            if not all(value is None or isinstance(value, int | str) for value in values):
                raise UserError(
                    f"'{label}' in {name} is not one class per image. Set --label_column or --no_conditional."
                )
            if names := in_order((value for value in values if isinstance(value, str)), cfg.known_classes):
                classes, numbers = names, {name: number for number, name in enumerate(names)}
                values = [numbers.get(value) for value in values]
            numbered = np.array([-1 if value is None else value for value in values], np.int64)
            if (numbered >= 0).any():  # test splits on the Hub often have -1 throughout
                for index in np.flatnonzero(numbered < 0):
                    self.skip(f"{name} row {index}", "it has no label")
                self.kept, self.max_skipped = np.flatnonzero(numbered >= 0), cfg.max_skipped
                self.refuse_losses(len(self.skipped), len(rows), UNLABELLED, LabelError)
                labels, classes = numbered[self.kept], classes or [str(n) for n in range(numbered.max() + 1)]
        self.open(len(self.kept), labels, classes, cfg, train)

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
    def __init__(self, split: _Split, cfg: ImageConfig, train: bool) -> None:
        super().__init__(split)
        self.num_shards, self.is_local = self.rows.num_shards, bool(self.paths)
        self.open(split.classes, cfg, train)

    def read_shard(self, shard: int) -> Iterable[Record]:
        rows = self.rows.shard(self.num_shards, shard)
        # `iter` reads every file it is given; plain iteration would split them among loader workers again.
        for chunk in files.resumed(lambda: rows.iter(batch_size=64), self.name):
            for row in (dict(zip(chunk, values, strict=True)) for values in zip(*chunk.values(), strict=True)):
                cell, label = row.pop(self.image), row.get(self.label)
                if label is not None and not isinstance(label, int):
                    raise UserError(
                        f"A stream's labels must be numbers, and '{self.label}' has {label!r}. Drop --streaming."
                    )
                label = label if label is not None and label >= 0 else None
                yield Record(_source(cell), f"{self.name} {_path(cell) or 'row'}", label, _path(cell), row)


def _source(cell: Any) -> str | bytes:
    if isinstance(cell, dict):
        return cell.get("bytes") or cell.get("path") or b""
    return cell or b""


def _path(cell: Any) -> str:
    return (cell.get("path") if isinstance(cell, dict) else None) or ""
