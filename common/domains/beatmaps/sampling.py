"""Placing the objects of whole maps, for `common.sample` and `common.eval_fid`."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import backend, files
from common.domains.beatmaps import points
from common.domains.beatmaps.codec import DRAWN, features
from common.domains.beatmaps.windows import Windows
from common.domains.beatmaps.writer import rewrite
from common.errors import UserError, brief, notice, progress
from common.interfaces import Batch, Request
from common.logs import grid
from common.rng import Rng, part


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


def sample_maps(request: Request, file: str, output: files.Output) -> None:
    codec, out, num = request.space.codec, output.path, request.num
    if not file or out.suffix.lower() == ".npz":
        raise UserError("A beatmap model writes a folder of maps, given --beatmap MAP.osu, or else a .png.")
    try:
        beatmap = points.parse(Path(file).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"--beatmap {file} cannot be used: {brief(error)}.") from None
    context, placed = torch.from_numpy(features(beatmap.points)[1])[None], np.isin(beatmap.points[:, 4], points.PLACED)
    pictures: list[Tensor] = []

    def keep(index: int, x: Tensor) -> None:
        if out.suffix.lower() == ".png":  # a row for each sample, of four passages
            firsts = np.linspace(0, max(0, len(placed) - DRAWN), 4, dtype=int)
            pictures.extend(codec.draw(x[..., i : i + DRAWN], context[:, i : i + DRAWN]) for i in firsts)
            return
        positions = codec.decode(x)[0].T.double().clamp(-2000, 2000).numpy()
        positions[placed] = positions[placed].clip(0, points.PLAYFIELD)
        suffix = f"DiT {request.seed}-{index}"
        version = f"{beatmap.setting('Metadata', 'Version')} {suffix}".strip()
        stem = re.sub(r"\s*\[[^\[\]]*\]$", "", Path(file).stem)
        name = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", f"{stem[:100]} [{version[-60:]}].osu")
        with files.atomic(out / name) as partial:
            partial.write_bytes(rewrite(beatmap, positions, version))

    with progress("sampling", num, "maps") as bar:
        for rows in backend.shares(num, 1):
            own = [(index, _place(request, beatmap.points, index)) for index in rows]
            for index, x in itertools.chain(*backend.gather(own)):
                backend.on_main(functools.partial(keep, index, x))
                bar.update()
    if pictures:
        output.save_picture(grid(torch.cat(pictures), 4))
    notice(f"Wrote {num:,} map(s) to {out}.")


def measure(source: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Sums over a map: the spacing error, the same for its own positions shuffled, points, stray objects, objects."""
    shuffled = np.random.default_rng(0).permutation(source[:, :2])
    errors = [np.abs(points.spacing(each) - source[:, 3]).sum() for each in (positions, shuffled)]
    placed = positions[np.isin(source[:, 4], points.PLACED)].round()
    return np.array([*errors, len(source), ((placed < 0) | (placed > points.PLAYFIELD)).any(axis=1).sum(), len(placed)])


def score_maps(request: Request, data: Windows, num: int | None) -> dict[str, Any]:
    notice("FID does not apply to beatmaps. Measuring spacing, and objects off the playfield, on held-out maps.")
    if seen := {Path(name).name for name in data.maps} & {Path(name).name for name in request.space.classes}:
        notice(f"warning: {len(seen)} of these maps have the names of training maps, so they may not be held out.")
    chosen = part(len(data.maps), num or len(data.maps))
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
