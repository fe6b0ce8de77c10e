"""osu! beatmaps as a model's data: the codec, training windows, and whole maps. See `docs/beatmaps.md`."""

import functools
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from common import backend, files, migration
from common.config import DataConfig
from common.data.base import Data, Example, may_pass, reason_for
from common.domains import osu
from common.domains.osu import PLACED, PLAYFIELD, Kind
from common.errors import UserError, brief, notice, progress, require
from common.interfaces import Batch, Codec, Request, Space
from common.logs import grid
from common.rng import Rng, random_subset

DRAWN = 32  # points in one image
_MARGIN, _RADIUS = 48, 22
_COLOURS = ((230, 159, 0), (86, 180, 233), (0, 158, 115), (204, 121, 167))
FORMAT_VERSION = 1
_SIZE_LIMIT = 1 << 25  # bytes of one map; the longest real ones have a few million


class Playfield(Codec):
    """A sample is (2, points): x and y, with the playfield at [-1, 1]. Its context is (points, 18): the time in ms,
    the distance from the previous point in pixels, and the one-hot kind."""

    kind, image_shape = "beatmaps", (3, 240, 304)

    def __init__(self, seq_len: int) -> None:
        self.shape, self.context_shape = (2, seq_len), (seq_len, 2 + len(Kind))

    def encode(self, x: Tensor) -> Tensor:
        """From (B, 2, points) in pixels."""
        return x / x.new_tensor(PLAYFIELD / 2)[:, None] - 1

    def decode(self, x: Tensor) -> Tensor:
        return (x + 1) * x.new_tensor(PLAYFIELD / 2)[:, None]

    def describe(self) -> dict[str, Any]:
        return {"kind": "beatmap", "shape": list(self.shape)}

    def to_uint8(self, x: Tensor, context: Tensor) -> Tensor:
        positions = self.decode(x.float().cpu()[..., :DRAWN]).mT.clamp(-2000, 2000).numpy()
        kinds = context.cpu()[:, :DRAWN, 2:].argmax(dim=-1).numpy()
        images = np.stack([_draw(*sample) for sample in zip(positions, kinds, strict=True)])
        return torch.from_numpy(images).permute(0, 3, 1, 2)


def make_codec(shape: Sequence[int]) -> Playfield:
    return Playfield(shape[1])


def features(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sample and the context of (n, 5) points, with time counted from the first. Wild anchors are reined in."""
    x = np.clip(points[:, :2] / (PLAYFIELD / 2) - 1, -2, 2).T
    context = np.column_stack(
        [points[:, 2] - points[0, 2], points[:, 3].clip(max=1000), np.eye(len(Kind))[points[:, 4].astype(int)]]
    )
    return x.astype(np.float32), context.astype(np.float32)


def _draw(positions: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Drawn at twice the size and reduced, for smooth edges. A line joins the objects in the order of play."""
    picture = Image.new("RGB", (512 + 2 * _MARGIN, 384 + 2 * _MARGIN), (16, 16, 20))
    pen, positions = ImageDraw.Draw(picture), positions.astype(np.float64) + _MARGIN
    pen.rectangle((_MARGIN, _MARGIN, _MARGIN + 512, _MARGIN + 384), fill=(34, 34, 42))
    if len(route := positions[np.isin(kinds, PLACED) | (kinds >= Kind.END_1)]) > 1:
        pen.line(route.flatten().tolist(), fill=(90, 90, 100), width=2)
    combos = np.isin(kinds, (Kind.CIRCLE_NEW_COMBO, Kind.HEAD_NEW_COMBO)).cumsum()
    for first in np.flatnonzero(np.isin(kinds, PLACED)):
        colour = _COLOURS[combos[first] % len(_COLOURS)]
        ends = first + np.flatnonzero(kinds[first:] >= Kind.END_1)
        if kinds[first] >= Kind.HEAD and len(ends):
            own = kinds[first : ends[0]]
            controls = np.repeat(positions[first : ends[0]], 1 + (own == Kind.RED), axis=0)
            line = osu.polyline("P" if Kind.PERFECT in own else "C" if Kind.CATMULL in own else "B", controls)
            length = osu.length_to(line, positions[ends[0]], 0.0)
            darker = tuple(value // 2 for value in colour)
            for along in np.linspace(0, length, min(int(length / 4), 300) + 2):
                pen.circle(tuple(osu.position_at(line, along)), _RADIUS * 0.7, fill=darker)
        pen.circle(tuple(positions[first]), _RADIUS, fill=colour, outline="white", width=3)
    return np.asarray(picture.reduce(2))


# ----------------------------------------------------------------------------------------------------- training windows


class Windows(Data):
    """Each map is a class, its style."""

    noun, holds_images, in_memory = "beatmap windows", False, True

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
        if broken := [f"{name}: {why}" for name, why in self.skipped.items() if not why.endswith(osu.OTHER_MODE)]:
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
            window[:, 3] = osu.spacing(window[:, :2])
        x, context = features(window)
        if chance is not None:
            x *= np.where(chance[:2] < 0.5, -1, 1)[:, None]
            context[:, 0] += chance[2] * 100_000
        return Example(x, style if self.space.classes else 0, context)


Reader = Windows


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
                results.append((member, osu.parse(content).points.astype(np.float32)))
            except ValueError as error:
                results.append((member, str(error)))
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        results.append((name, reason_for(error)))
    return results


# ----------------------------------------------------------------------------------------------------------- whole maps


def sample_maps(request: Request, file: str, output: files.Output) -> None:
    codec, out, num = request.space.codec, output.path, request.num
    if not file or out.suffix.lower() == ".npz":
        raise UserError("A beatmap model writes a folder of maps, given --beatmap MAP.osu, or else a .png.")
    try:
        beatmap = osu.parse(Path(file).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"--beatmap {file} cannot be used: {brief(error)}.") from None
    context, placed = torch.from_numpy(features(beatmap.points)[1])[None], np.isin(beatmap.points[:, 4], PLACED)
    pictures: list[Tensor] = []

    def keep(index: int, x: Tensor) -> None:
        if out.suffix.lower() == ".png":  # a row for each sample, of four passages
            firsts = np.linspace(0, max(0, len(placed) - DRAWN), 4, dtype=int)
            pictures.extend(codec.to_uint8(x[..., i : i + DRAWN], context[:, i : i + DRAWN]) for i in firsts)
            return
        positions = codec.decode(x)[0].T.double().clamp(-2000, 2000).numpy()
        positions[placed] = positions[placed].clip(0, PLAYFIELD)
        suffix = f"DiT {request.seed}-{index}"
        version = f"{beatmap.setting('Metadata', 'Version')} {suffix}".strip()
        stem = re.sub(r"\s*\[[^\[\]]*\]$", "", Path(file).stem)
        name = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", f"{stem[:100]} [{version[-60:]}].osu")
        with files.atomic(out / name) as partial:
            partial.write_bytes(osu.rewrite(beatmap, positions, version))

    with progress("sampling", num, "maps") as bar:
        for rows in backend.shares(num, 1):
            own = [(index, _place(request, beatmap.points, index)) for index in rows]
            for index, x in itertools.chain(*backend.gather(own)):
                backend.on_main(functools.partial(keep, index, x))
                bar.update()
    if pictures:
        output.save_image(grid(torch.cat(pictures), 4))
    notice(f"Wrote {num:,} map(s) to {out}.")


def score_maps(request: Request, data: Windows, num: int | None) -> dict[str, Any]:
    notice("FID does not apply to beatmaps. Measuring spacing, and objects off the playfield, on held-out maps.")
    if seen := {Path(name).name for name in data.maps} & {Path(name).name for name in request.space.classes}:
        notice(f"warning: {len(seen)} of these maps have the names of training maps, so they may not be held out.")
    chosen = random_subset(len(data.maps), num or len(data.maps))
    count, totals = len(chosen), np.zeros(5)
    with progress("sampling", count, "maps") as bar:
        for rows in backend.shares(count, 1):
            for index in (chosen[row] for row in rows):
                x = _place(request, data.points(index), index)
                totals += measure(data.points(index), request.space.codec.decode(x)[0].T.numpy())
            bar.update(sum(backend.gather(len(rows))))
    missed, shuffled, total, strays, objects = np.sum(backend.gather(totals), axis=0).tolist()
    return {
        **dict.fromkeys(("fid", "kid", "precision", "recall", "features")), "spacing_error": missed / total,
        "shuffled_spacing_error": shuffled / total, "off_playfield": strays / objects if objects else None,
        "num_samples": count, "num_reference": len(data.maps), "reference": data.name, **vars(request.sampling),
        "seed": request.seed,
    }  # fmt: skip


def measure(source: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Sums over a map: the spacing error, the same for its own positions shuffled, points, stray objects, objects."""
    shuffled = np.random.default_rng(0).permutation(source[:, :2])
    errors = [np.abs(osu.spacing(each) - source[:, 3]).sum() for each in (positions, shuffled)]
    placed = positions[np.isin(source[:, 4], PLACED)].round()
    return np.array([*errors, len(source), ((placed < 0) | (placed > PLAYFIELD)).any(axis=1).sum(), len(placed)])


def _place(request: Request, source: np.ndarray, index: int) -> Tensor:
    """Sample number `index` for a map's points, as (1, 2, points). Without labels it takes no style, if it can."""
    generator, space, labels = request.generator, request.space, request.labels
    label = space.num_classes if generator.defaults.guidance else index % max(1, space.num_classes)
    label = label if labels is None else int(labels[index % len(labels)])
    device, context = backend.device_of(generator), torch.from_numpy(features(source)[1])[None]
    batch = Batch(*(part.to(device) for part in (torch.zeros(1, 2, len(source)), torch.tensor([label]), context)))
    rng = Rng(request.seed, "sample", positions=[index], device=device)
    with backend.inference():
        x = generator.generate(rng.normal(2, len(source)), batch, rng, request.sampling).float().cpu()
    if not x.isfinite().all():
        raise UserError("The model's samples are not finite. Try --mixed_precision no, or less guidance.")
    return x
