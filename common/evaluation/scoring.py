"""From pictures to scores, on all processes. `common.eval_fid` and --fid_every both come here."""

import dataclasses
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from common import backend, files, generate
from common.config import RunConfig
from common.data.conditioned import Conditioned
from common.errors import UserError, brief, notice, progress
from common.evaluation import metrics
from common.evaluation.features import Features, load_features
from common.evaluation.metrics import Statistics
from common.interfaces import Data, Request, Space, may_pass
from common.interfaces.codecs import psnr

FORMAT_VERSION = 1  # of cached statistics
Round = tuple[Tensor, Tensor | None] | None  # a process's uint8 pictures and the classes asked of them


def default_count() -> int:
    return 1000 if PartialState().device.type == "cpu" else 50_000


def read_statistics(path: str) -> Statistics | None:
    """The `mu` and `sigma` in an .npz, or None if `path` is something else."""
    path = os.path.expanduser(path)
    if not path.lower().endswith(".npz") or not Path(path).is_file():
        return None
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if "mu" not in arrays or "sigma" not in arrays:
                return None
            mean, covariance = (torch.from_numpy(arrays[name].astype(np.float64)) for name in ("mu", "sigma"))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read: {brief(error)}.") from None
    if mean.ndim != 1 or covariance.shape != (len(mean),) * 2 or not (mean.sum() + covariance.sum()).isfinite():
        raise UserError(f"{path}: mu must be a finite vector, and sigma a square matrix of its length.")
    return Statistics(mean, covariance)


class Scorer:
    """A feature network and a reference, against which pictures are scored."""

    with_spread = False  # which can take longer than the FID itself

    def __init__(
        self, features: Features, reference: Data | Statistics, name: str, num: int, batch_size: int = 64
    ) -> None:
        self.features, self.name, self.num, self.batch_size = features, name, num, batch_size
        self.reference = reference if isinstance(reference, Statistics) else self._cached_statistics(reference)
        self.description = f"FID of {num} samples against {name} in the features of {features.name}"

    @classmethod
    def for_training(cls, cfg: RunConfig, space: Space) -> "Scorer":
        if space.kind in ("beatmaps", "arrays"):
            raise UserError(f"--fid_every: FID does not apply to {space.kind}. Score the run with common.eval_fid.")
        if (num := cfg.fid_num or default_count()) < 2:
            raise UserError("--fid_num must be at least 2.")
        reference = read_statistics(cfg.fid_ref or "") or generate.source_data(space, cfg.fid_ref, "--fid_ref")
        backend.declare("fid_ref", reference if isinstance(reference, Data) else files.checksum({"mu": reference.mean}))
        features = load_features(cfg.features, cfg.inception_file)
        return cls(features, reference, reference.name if isinstance(reference, Data) else str(cfg.fid_ref), num)

    def of_data(self, data: Data) -> dict[str, Any]:
        return self._score(self._rounds(data, self.num), min(self.num, data.size or self.num))

    def of_generator(self, request: Request, data: Data | None, batch_size: int) -> dict[str, Any]:
        generator, space, sampling, seed, labels = request
        if labels is None and not generator.reads_data:
            request = request._replace(labels=space.labels_at((torch.arange(self.num) + 0.5) / self.num))
        comparable = bool(space.classes) and self.features.classes == tuple(space.classes)
        errors: list[Tensor] = []
        paired = generator.reads_data or bool(space.partner and isinstance(data, Conditioned))  # batch.x is the truth
        total = min(self.num, data.size or self.num) if data and paired else self.num

        def rounds() -> Iterator[Round]:
            for made in generate.samples(request, total, data, batch_size, spread=True):
                if made is None:
                    yield None
                    continue
                x, batch = made
                images = generate.draw(space, x, batch)
                if paired:
                    difference = images.double() - generate.draw(space, batch.x, batch)
                    errors.append((difference / 127.5).square().flatten(1).mean(dim=1))
                yield images, batch.labels.cpu() if comparable else None

        result = self._score(rounds(), total) | dataclasses.asdict(sampling) | {"seed": seed}
        if paired:
            result["psnr"] = psnr(sum(backend.gather(sum(float(e.sum()) for e in errors))) / result["num_samples"])
        return result

    def _rounds(self, data: Data, limit: int | None) -> Iterator[Round]:
        for _, batch in data.shares(self.batch_size, limit, spread=True):
            if batch is None:
                yield None
            else:
                yield batch.x if batch.x.dtype == torch.uint8 else data.space.codec.draw(batch.x, batch.context), None

    def _accumulate(
        self, rounds: Iterator[Round], total: int | None, what: str
    ) -> tuple[Statistics | None, dict[str, Any]]:
        """Statistics and class scores, on the main process."""
        accumulator, score, agreed, judged, count = metrics.Accumulator(), metrics.InceptionScore(), 0, 0, 0
        with progress(what, total) as bar:
            for own in rounds:
                message: list[Any] = []
                if own:
                    with torch.no_grad(), backend.in_full_precision():
                        outputs = (*self.features.measure(own[0]), own[1])
                    message = [None if part is None else part.cpu().numpy() for part in outputs]
                for features, logits, asked in filter(None, backend.gather(message)):
                    count += len(features)
                    if not PartialState().is_main_process:
                        continue
                    accumulator.add(torch.from_numpy(features))
                    bar.update(len(features))
                    if logits is not None:
                        score.add(torch.from_numpy(logits))
                        if asked is not None:
                            agreed, judged = agreed + int((logits.argmax(1) == asked).sum()), judged + len(asked)
        if count < 2:
            raise UserError(f"A score needs at least 2 images on each side, and the {what} came to {count}.")
        extras = {"inception_score": score.result(), "class_agreement": agreed / judged if judged else None}
        return accumulator.result() if accumulator.count else None, extras

    def _cached_statistics(self, data: Data) -> Statistics:
        fingerprint = data.fingerprint()
        key = files.digest(FORMAT_VERSION, self.features.fingerprint, fingerprint, data.space.codec.image_shape)
        path = files.cache_folder("statistics") / f"{key}.safetensors"
        nothing = Statistics(torch.empty(0), torch.empty(0))  # only the main process computes scores
        stored = _restore(path, data.size) if fingerprint and PartialState().is_main_process else None
        if backend.gather(stored is not None)[0]:
            return stored or nothing
        statistics, _ = self._accumulate(self._rounds(data, None), data.size, "reference")
        if any(backend.gather(may_pass(data.skipped.values()))):
            notice("warning: the reference statistics are not cached, since some files could not be opened.")
        elif statistics and fingerprint:
            _store(statistics, path)
        return statistics or nothing

    def _score(self, rounds: Iterator[Round], total: int) -> dict[str, Any]:
        statistics, extras = self._accumulate(rounds, total, "samples")

        def compare() -> dict[str, Any]:
            ours, theirs = statistics, self.reference
            assert ours and ours.count and ours.kept is not None
            if len(ours.mean) != len(theirs.mean):
                raise UserError(
                    f"{self.name} has {len(theirs.mean)} features, and --features {self.features.name} gives "
                    f"{len(ours.mean)}. Use the network that made those statistics."
                )
            if not ours.covariance.sum().isfinite():
                raise UserError(f"--features {self.features.name} gave values that are not finite.")
            if (fewest := min(ours.count, theirs.count or ours.count)) < max(1000, len(ours.mean)):
                notice(
                    f"warning: {fewest} images are few samples for FID, which is biased upward. "
                    "Compare at equal counts."
                )
            kid = precision = recall = None
            if theirs.kept is not None:
                kid = metrics.kernel_distance(ours.kept, theirs.kept)
                if min(len(ours.kept), len(theirs.kept)) > 3:
                    precision, recall = metrics.precision_recall(ours.kept, theirs.kept)
            return {
                "fid": metrics.frechet_distance(ours, theirs),
                "fid_spread": metrics.frechet_spread(ours, theirs) if self.with_spread else None, "kid": kid,
                "precision": precision, "recall": recall, **extras,
                "num_samples": ours.count, "num_reference": theirs.count, "reference": self.name,
                "features": self.features.name,
            }  # fmt: skip

        return backend.on_main(compare)


def _restore(path: Path, size: int | None) -> Statistics | None:
    tensors, metadata = files.read_sealed(path) or ({}, {})
    if metadata.get("format_version") != str(FORMAT_VERSION):
        return None
    if "checksum" not in metadata and tensors["count"] < (size or 0):  # such files were written after read errors too
        return None
    return Statistics(tensors["mean"], tensors["covariance"], int(tensors["count"]), tensors["kept"])


def _store(statistics: Statistics, path: Path) -> None:
    tensors = vars(statistics) | {"count": torch.tensor(statistics.count)}
    try:
        files.write_sealed(path, tensors, format_version=str(FORMAT_VERSION))
    except UserError as error:
        notice(f"warning: the reference statistics are not cached. {error}")
