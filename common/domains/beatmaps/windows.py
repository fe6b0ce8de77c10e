"""A tree of beatmaps as training windows, parsed once into a cache."""

import functools
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import backend, files, migration
from common.config import DataConfig
from common.data.base import Data, Example, may_pass, reason_for
from common.domains.beatmaps import points
from common.domains.beatmaps.codec import Playfield, features
from common.errors import UserError, notice, progress, require
from common.interfaces import Space

FORMAT_VERSION = 1
_SIZE_LIMIT = 1 << 25  # bytes of one map; the longest real ones have a few million


def _read_file(path: Path, name: str) -> list[tuple[str, np.ndarray | str]]:
    """The name and points of each map in an .osu file or an archive, or the reason why it has none."""

    def contents() -> Iterator[tuple[str, bytes]]:
        if path.suffix.lower() == ".osu":
            with open(path, "rb") as file:
                yield name, file.read(_SIZE_LIMIT + 1)
            return
        with zipfile.ZipFile(path) as archive:
            for member in sorted(archive.namelist()):
                if member.lower().endswith(".osu") and not Path(member).name.startswith("."):
                    yield f"{name}/{member}", archive.open(member).read(_SIZE_LIMIT + 1)

    results: list[tuple[str, np.ndarray | str]] = []
    try:
        for member, content in files.resumed(contents, path):
            try:
                if len(content) > _SIZE_LIMIT:
                    raise ValueError(f"it is larger than the limit of {_SIZE_LIMIT:,} bytes")
                results.append((member, points.parse(content).points.astype(np.float32)))
            except ValueError as error:
                results.append((member, str(error)))
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        results.append((name, reason_for(error)))
    return results


def _in_tracks(names: list[str], tracks: str) -> list[str]:
    if not (limits := re.fullmatch(r"(\d+)(?:\s*[-:]\s*(\d+))?", tracks.strip())):
        raise UserError(f"--tracks {tracks} must be FIRST-LAST, such as 0-999.")
    wanted = range(int(limits[1]), int(limits[2] or limits[1]) + 1)
    chosen = [name for name in names if (track := re.search(r"(?:^|/)Track(\d+)/", name)) and int(track[1]) in wanted]
    if not chosen:
        raise UserError(f"--tracks {tracks}: no map lies in a TrackNNNNN folder of that range.")
    return chosen


def _parse(root: Path, names: list[str], fingerprint: files.Fingerprint) -> tuple[dict[str, Tensor], dict[str, str]]:
    """All maps' points and bounds, and the names of the maps and of the skipped files, as the cache holds them."""
    paths = [root / name for name in names]
    key = files.digest(FORMAT_VERSION, names, fingerprint)
    cache = files.cache_folder("beatmaps") / f"{key}.safetensors"
    if stored := files.read_tensors(cache) or migration.parsed_beatmaps(names, paths):
        return stored
    maps: dict[str, np.ndarray] = {}
    skipped: dict[str, str] = {}
    with ProcessPoolExecutor(backend.cores_per_process()) as pool, progress("parsing", len(names), "files") as bar:
        apply: Any = functools.partial(pool.map, chunksize=4) if len(names) > 16 else map
        for results in apply(_read_file, paths, names):
            maps |= {name: result for name, result in results if not isinstance(result, str)}
            skipped |= {name: result for name, result in results if isinstance(result, str)}
            bar.update()
    tensors = {
        "points": torch.from_numpy(np.concatenate([np.zeros((0, 5), np.float32), *maps.values()])),
        "bounds": torch.from_numpy(np.cumsum([0, *map(len, maps.values())])),
    }
    metadata = {"format_version": str(FORMAT_VERSION), "maps": json.dumps(list(maps)), "skipped": json.dumps(skipped)}
    if not may_pass(skipped.values()):
        try:
            files.write_tensors(cache, tensors, **metadata)
        except UserError as error:
            notice(f"warning: the parsed beatmaps are not cached. {error}")
    return tensors, metadata


class Windows(Data):
    """Each map is a class, its style."""

    noun, holds_pictures, in_memory = "beatmap windows", False, True

    def __init__(self, root: Path, names: list[str], cfg: DataConfig) -> None:
        super().__init__()
        require("slider", "Reading beatmaps")
        names = _in_tracks(names, cfg.tracks) if cfg.tracks else names
        self.name, self.seq_len, self.max_skipped = str(root), cfg.seq_len, cfg.max_skipped
        self._paths = [root / name for name in names]
        # The main process goes first, so that the others find its cache, if they share one.
        parsed = functools.cache(lambda: _parse(root, names, self.fingerprint()))
        backend.on_main(lambda: bool(parsed()))
        tensors, metadata = parsed()
        self.maps: list[str] = json.loads(metadata["maps"])
        for name, reason in json.loads(metadata["skipped"]).items():
            self.skip(str(root / name), reason)
        if not self.maps:
            raise self.nothing_readable()
        if broken := [f"{name}: {why}" for name, why in self.skipped.items() if not why.endswith(points.OTHER_MODE)]:
            self.refuse_losses(len(broken), len(broken) + len(self.maps), f"For example, {broken[0]}")
        self._points, self._bounds = tensors["points"].numpy(), tensors["bounds"].numpy()
        self._stride, spare = cfg.stride, (np.diff(self._bounds) - cfg.seq_len).clip(min=0)
        counts = -(-spare // cfg.stride) + 1  # the last window ends with the map
        self._firsts, self.size = counts.cumsum() - counts, int(counts.sum())
        self.space = Space(Playfield(cfg.seq_len), *((self.maps, counts.tolist()) if cfg.conditional else ([], [])))
        notice(f"{len(self.maps):,} beatmaps with {len(self._points):,} points.")

    def files(self) -> list[Path]:
        return self._paths

    def points(self, style: int) -> np.ndarray:
        return self._points[self._bounds[style] : self._bounds[style + 1]]

    def load(self, record: int, chance: np.ndarray | None = None) -> Example:
        style = int(np.searchsorted(self._firsts, record, side="right")) - 1
        whole = self.points(style)
        first = min((record - self._firsts[style]) * self._stride, max(0, len(whole) - self.seq_len))
        window = whole[first : first + self.seq_len]
        if len(window) < self.seq_len:  # a short map is played again, a second later, until the window is full
            plays, places = np.divmod(np.arange(self.seq_len), len(whole))
            window = whole[places]
            window[:, 2] += plays * (np.ptp(whole[:, 2]) + 1000)
            window[:, 3] = points.spacing(window[:, :2])
        x, context = features(window)
        if chance is not None:
            x *= np.where(chance[:2] < 0.5, -1, 1)[:, None]
            context[:, 0] += chance[2] * 100_000
        return Example(x, style if self.space.classes else 0, context)
