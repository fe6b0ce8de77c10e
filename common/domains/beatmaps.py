"""osu! beatmaps as a model's data: the codec, training windows, and whole maps."""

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

POINTS_SHOWN = 32  # in one image
_MARGIN = 48  # pixels around the playfield
_RADIUS = 22  # of a hit circle
_COLOURS = ((230, 159, 0), (86, 180, 233), (0, 158, 115), (204, 121, 167))
FORMAT_VERSION = 1
_SIZE_LIMIT = 1 << 25  # bytes of one map; the longest real ones have a few million


class Playfield(Codec):
    """The codec between a beatmap's points and the model's tensors.

    A sample is (2, points): x and y, with the playfield at [-1, 1]. Its context is (points, 18): the time in ms, the
    distance from the previous point in pixels, and the one-hot kind.
    """

    kind = "beatmaps"
    image_shape = (3, 240, 304)

    def __init__(self, seq_len: int) -> None:
        self.shape = (2, seq_len)
        self.context_shape = (seq_len, 2 + len(Kind))

    def encode(self, x: Tensor) -> Tensor:
        """Scale positions of shape (B, 2, points) from pixels to [-1, 1]."""
        return x / x.new_tensor(PLAYFIELD / 2)[:, None] - 1

    def decode(self, x: Tensor) -> Tensor:
        return (x + 1) * x.new_tensor(PLAYFIELD / 2)[:, None]

    def describe(self) -> dict[str, Any]:
        return {"kind": "beatmap", "shape": list(self.shape)}

    def to_uint8(self, x: Tensor, context: Tensor) -> Tensor:
        positions = self.decode(x.float().cpu()[..., :POINTS_SHOWN]).mT.clamp(-2000, 2000).numpy()
        kinds = context.cpu()[:, :POINTS_SHOWN, 2:].argmax(dim=-1).numpy()
        images = np.stack([_render(*sample) for sample in zip(positions, kinds, strict=True)])
        return torch.from_numpy(images).permute(0, 3, 1, 2)


def make_codec(shape: Sequence[int]) -> Playfield:
    return Playfield(shape[1])


def features(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split (n, 5) points into a sample and its context, with time counted from the first. Far anchors are clipped."""
    x = np.clip(points[:, :2] / (PLAYFIELD / 2) - 1, -2, 2).T
    context = np.column_stack(
        [points[:, 2] - points[0, 2], points[:, 3].clip(max=1000), np.eye(len(Kind))[points[:, 4].astype(int)]]
    )
    return x.astype(np.float32), context.astype(np.float32)


def _render(positions: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Draw the objects, with a line in the order of play, at twice the size and then reduced, for smooth edges."""
    image = Image.new("RGB", (512 + 2 * _MARGIN, 384 + 2 * _MARGIN), (16, 16, 20))
    pen = ImageDraw.Draw(image)
    positions = positions.astype(np.float64) + _MARGIN
    pen.rectangle((_MARGIN, _MARGIN, _MARGIN + 512, _MARGIN + 384), fill=(34, 34, 42))
    route = positions[np.isin(kinds, PLACED) | (kinds >= Kind.END_1)]
    if len(route) > 1:
        pen.line(route.flatten().tolist(), fill=(90, 90, 100), width=2)
    combos = np.isin(kinds, (Kind.CIRCLE_NEW_COMBO, Kind.HEAD_NEW_COMBO)).cumsum()
    for first in np.flatnonzero(np.isin(kinds, PLACED)):
        colour = _COLOURS[combos[first] % len(_COLOURS)]
        ends = first + np.flatnonzero(kinds[first:] >= Kind.END_1)
        if kinds[first] >= Kind.HEAD and len(ends):
            anchors = kinds[first : ends[0]]
            controls = np.repeat(positions[first : ends[0]], 1 + (anchors == Kind.RED), axis=0)  # a corner comes twice
            if Kind.PERFECT in anchors:
                curve = "P"
            elif Kind.CATMULL in anchors:
                curve = "C"
            else:
                curve = "B"
            line = osu.polyline(curve, controls)
            length = osu.length_to(line, positions[ends[0]], 0.0)
            darker = tuple(value // 2 for value in colour)
            for along in np.linspace(0, length, min(int(length / 4), 300) + 2):
                pen.circle(tuple(osu.position_at(line, along)), _RADIUS * 0.7, fill=darker)
        pen.circle(tuple(positions[first]), _RADIUS, fill=colour, outline="white", width=3)
    return np.asarray(image.reduce(2))


# ----------------------------------------------------------------------------------------------------- training windows


class Windows(Data):
    """Windows of --seq_len points from a tree of beatmaps. Each map is a class, which stands for its style."""

    noun = "beatmap windows"
    holds_images = False
    in_memory = True

    def __init__(self, root: Path, names: list[str], cfg: DataConfig) -> None:
        super().__init__()
        require("slider", "Reading beatmaps")
        if cfg.tracks:
            names = _in_tracks(names, cfg.tracks)
        self.name = str(root)
        self.seq_len = cfg.seq_len
        self.max_skipped = cfg.max_skipped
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

        self._points = tensors["points"].numpy()
        self._bounds = tensors["bounds"].numpy()
        self._stride = cfg.stride
        spare = (np.diff(self._bounds) - cfg.seq_len).clip(min=0)
        counts = -(-spare // cfg.stride) + 1  # the last window ends with the map
        self._firsts = counts.cumsum() - counts  # the number of each map's first window
        self.size = int(counts.sum())
        codec = Playfield(cfg.seq_len)
        self.space = Space(codec, self.maps, counts.tolist()) if cfg.conditional else Space(codec, [], [])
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
            plays, rows = np.divmod(np.arange(self.seq_len), len(whole))
            window = whole[rows]
            window[:, 2] += plays * (np.ptp(whole[:, 2]) + 1000)
            window[:, 3] = osu.spacing(window[:, :2])
        x, context = features(window)
        if chance is not None:  # flip either axis, and shift the time
            x *= np.where(chance[:2] < 0.5, -1, 1)[:, None]
            context[:, 0] += chance[2] * 100_000
        return Example(x, style if self.space.classes else 0, context)


Reader = Windows


def _in_tracks(names: list[str], tracks: str) -> list[str]:
    """Keep the maps whose TrackNNNNN folder is in the range that --tracks gives."""
    if not (limits := re.fullmatch(r"(\d+)(?:\s*[-:]\s*(\d+))?", tracks.strip())):
        raise UserError(f"--tracks {tracks} must be FIRST-LAST, such as 0-999.")
    wanted = range(int(limits[1]), int(limits[2] or limits[1]) + 1)
    chosen = [name for name in names if (track := re.search(r"(?:^|/)Track(\d+)/", name)) and int(track[1]) in wanted]
    if not chosen:
        raise UserError(f"--tracks {tracks}: no map lies in a TrackNNNNN folder of that range.")
    return chosen


def _parse(root: Path, names: list[str], fingerprint: files.Fingerprint) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Parse the maps once, into a cache. Returns their points and bounds, and the names of maps and skipped files."""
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
    """Return the name of each map in an .osu file or an archive, with its points or the reason why it has none."""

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
    """Place the objects of the map `file` anew for each sample, and write the new maps or one image of them."""
    codec = request.space.codec
    out = output.path
    if not file or out.suffix.lower() == ".npz":
        raise UserError("A beatmap model writes a folder of maps, given --beatmap MAP.osu, or else a .png.")
    try:
        beatmap = osu.parse(Path(file).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"--beatmap {file} cannot be used: {brief(error)}.") from None
    context = torch.from_numpy(features(beatmap.points)[1])[None]
    placed = np.isin(beatmap.points[:, 4], PLACED)
    images: list[Tensor] = []

    def write(index: int, x: Tensor) -> None:
        if out.suffix.lower() == ".png":  # a row for each sample, of four passages
            firsts = np.linspace(0, max(0, len(placed) - POINTS_SHOWN), 4, dtype=int)
            images.extend(
                codec.to_uint8(x[..., i : i + POINTS_SHOWN], context[:, i : i + POINTS_SHOWN]) for i in firsts
            )
            return
        positions = codec.decode(x)[0].T.double().clamp(-2000, 2000).numpy()
        positions[placed] = positions[placed].clip(0, PLAYFIELD)
        suffix = f"DiT {request.seed}-{index}"
        version = f"{beatmap.setting('Metadata', 'Version')} {suffix}".strip()
        stem = re.sub(r"\s*\[[^\[\]]*\]$", "", Path(file).stem)
        name = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", f"{stem[:100]} [{version[-60:]}].osu")
        with files.atomic(out / name) as partial:
            partial.write_bytes(osu.rewrite(beatmap, positions, version))

    with progress("sampling", request.num, "maps") as bar:
        for rows in backend.shares(request.num, 1):
            samples = [(index, _sample_positions(request, beatmap.points, index)) for index in rows]
            for index, x in itertools.chain(*backend.gather(samples)):
                backend.on_main(functools.partial(write, index, x))
                bar.update()
    if images:
        output.save_image(grid(torch.cat(images), 4))
    notice(f"Wrote {request.num:,} map(s) to {out}.")


def score_maps(request: Request, data: Windows, num: int | None) -> dict[str, Any]:
    """Score a model on held-out maps, by the error in spacing and by the share of objects off the playfield."""
    notice("FID does not apply to beatmaps. Measuring spacing, and objects off the playfield, on held-out maps.")
    if seen := {Path(name).name for name in data.maps} & {Path(name).name for name in request.space.classes}:
        notice(f"warning: {len(seen)} of these maps have the names of training maps, so they may not be held out.")
    chosen = random_subset(len(data.maps), num or len(data.maps))
    count = len(chosen)
    totals = np.zeros(5)
    with progress("sampling", count, "maps") as bar:
        for rows in backend.shares(count, 1):
            for index in (chosen[row] for row in rows):
                x = _sample_positions(request, data.points(index), index)
                totals += measure(data.points(index), request.space.codec.decode(x)[0].T.numpy())
            bar.update(sum(backend.gather(len(rows))))
    missed, shuffled, total, strays, objects = np.sum(backend.gather(totals), axis=0).tolist()
    return {
        **dict.fromkeys(("fid", "kid", "precision", "recall", "features")),
        "spacing_error": missed / total,
        "shuffled_spacing_error": shuffled / total,
        "off_playfield": strays / objects if objects else None,
        "num_samples": count,
        "num_reference": len(data.maps),
        "reference": data.name,
        **vars(request.sampling),
        "seed": request.seed,
    }


def measure(source: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Compare new `positions` with the map's `source` points.

    Returns five sums over the map: the spacing error, the same for its own positions shuffled, the number of points,
    that of objects off the playfield, and that of all objects.
    """
    shuffled = np.random.default_rng(0).permutation(source[:, :2])
    errors = [np.abs(osu.spacing(xy) - source[:, 3]).sum() for xy in (positions, shuffled)]
    placed = positions[np.isin(source[:, 4], PLACED)].round()
    return np.array([*errors, len(source), ((placed < 0) | (placed > PLAYFIELD)).any(axis=1).sum(), len(placed)])


def _sample_positions(request: Request, source: np.ndarray, index: int) -> Tensor:
    """Generate sample number `index` for a map's points, as (1, 2, points)."""
    generator = request.generator
    num_classes = request.space.num_classes
    if request.labels is not None:
        label = int(request.labels[index % len(request.labels)])
    elif generator.defaults.guidance:
        label = num_classes  # the null class, for no style
    else:
        label = index % max(1, num_classes)
    device = backend.device_of(generator)
    context = torch.from_numpy(features(source)[1])[None]
    batch = Batch(torch.zeros(1, 2, len(source)).to(device), torch.tensor([label]).to(device), context.to(device))
    rng = Rng(request.seed, "sample", positions=[index], device=device)
    with backend.inference():
        x = generator.generate(rng.normal(2, len(source)), batch, rng, request.sampling).float().cpu()
    if not x.isfinite().all():
        raise UserError("The model's samples are not finite. Try --mixed_precision no, or less guidance.")
    return x
