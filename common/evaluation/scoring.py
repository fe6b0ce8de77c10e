"""From samples to scores, on all processes. `common.eval_fid` and --fid_every both come here."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import PartialState
from torch import Tensor

from common import backend, files, generate, migration, privacy
from common.codecs import psnr
from common.config import DataConfig, RunConfig
from common.data import open_data
from common.data.base import Data, may_pass
from common.data.recorded import source_data
from common.errors import UserError, notice, progress, redact
from common.evaluation import copies, metrics
from common.evaluation.features import Features, is_dinov2, load_features
from common.evaluation.metrics import Statistics
from common.evaluation.protocols import PROTOCOLS, Protocol, second_network
from common.evaluation.references import read_statistics
from common.generate.journal import Journal, Round, Work, resumable
from common.interfaces import Batch, Input, Request, Space
from common.logs import exact_mean

FORMAT_VERSION = 1  # of cached statistics
_FIGURES = ("fid", "fid_spread", "sfid", "fd_dinov2", "kid", "precision", "recall")


def default_count() -> int:
    """The number of samples in a score, if no flag gives it."""
    return 1000 if PartialState().device.type == "cpu" else 50_000


class Scorer:
    """A feature network and a reference, against which images are scored.

    `name` is the path of a reference that is a file of statistics. A score that is given a journal's `keys` goes on
    where it was killed, and its work stays on disk until `forget`.
    """

    thorough = False  # whether to add the FID's spread and the copy rate, which can take longer than the FID itself
    training: Data | None = None  # the images that the copy rate searches
    inputs: Sequence[Input] = ()  # in training: what the run's scores depend on

    def __init__(
        self,
        features: Features,
        reference: Data | Statistics,
        name: str,
        num: int,
        batch_size: int = 64,
        protocol: Protocol = PROTOCOLS[None],
    ) -> None:
        self.name = redact(reference.name if isinstance(reference, Data) else name)
        self.features = features
        self.num = num
        self.batch_size = batch_size
        self.protocol = protocol
        second = second_network(protocol, features, reference, name)
        self.others = {protocol.second: second} if second else {}  # by the name of their Fréchet distance
        self._networks = {"fid": features} | self.others
        self._journals: list[Path] = []

        if isinstance(reference, Statistics):
            self.reference = self._match_features(reference)
            digest = files.checksum({"mu": reference.mean})
        else:
            self.reference = self._reference_statistics(reference)
            contents = backend.on_main(reference.fingerprint).contents
            digest = files.digest(contents, reference.space.codec.image_shape, *reference.subset_rows())
        self.measure = files.digest(features.fingerprint, digest)[:8]  # scores compare only if this is the same
        if protocol.name == "adm" and self.reference.has_images:  # its precision and recall are against those images
            flags = DataConfig(data=name, conditional=False, image_column="arr_0")
            images = open_data(flags, train=False, flag="--ref")
            self.reference.kept = Scorer(features, images, name, num, batch_size).reference.kept

    @classmethod
    def for_training(cls, cfg: RunConfig, space: Space) -> "Scorer":
        if space.kind in ("beatmaps", "arrays"):
            raise UserError(f"--fid_every: FID does not apply to {space.kind}. Score the run with common.eval_fid.")
        num = cfg.fid_num or default_count()
        if num < 2:
            raise UserError("--fid_num must be at least 2.")
        reference = read_statistics(cfg.fid_ref) or source_data(space, cfg.fid_ref, "--fid_ref")
        features = load_features(cfg.features, cfg.inception_file)
        scorer = cls(features, reference, str(cfg.fid_ref), num)
        if isinstance(reference, Data):
            fingerprint = backend.on_main(reference.digest)
        else:
            fingerprint = files.checksum({"mu": reference.mean})
        scorer.inputs = [Input("fid_ref", fingerprint), features.weights]
        return scorer

    def describe(self, cfg: RunConfig) -> str:
        """The method of a run's FID, in words for its model card."""
        reference = privacy.public("fid_ref", cfg.fid_ref) or "the training data"
        features = privacy.public("features", cfg.features)
        return f"FID of {self.num} samples against {reference} in the features of {features}"

    def of_data(self, data: Data) -> dict[str, Any]:
        """The scores of images that were made earlier."""
        data_key = backend.on_main(data.cache_key)
        keys = [files.digest(data_key, data.space.codec.image_shape, self.num)] if data_key else []
        return self._score(self._read(data, self.num), min(self.num, data.size or self.num), self.batch_size, keys)

    def of_generator(self, request: Request, batch_size: int, keys: Sequence[str] = ()) -> dict[str, Any]:
        """The scores of new samples. Unless their labels are given, they follow the training set's frequencies."""
        generator = request.generator
        space = request.space
        data = request.inputs
        total = request.num
        if request.labels is None and not generator.reads_data:
            request = dataclasses.replace(request, labels=space.labels_at((torch.arange(total) + 0.5) / total))
        same_classes = bool(space.classes) and self.features.classes == tuple(space.classes)
        has_ground_truth = generator.reads_data or bool(space.condition_shape and data and data.conditions)
        if data and has_ground_truth:
            total = min(total, data.size or total)
        request = dataclasses.replace(request, num=total, spread=True)

        def annotate(x: Tensor, batch: Batch) -> Round:
            part = {"images": generate.to_uint8(space, x, batch)}
            if same_classes:
                part["asked"] = batch.labels.cpu()
            if has_ground_truth:
                difference = part["images"].double() - generate.to_uint8(space, batch.x, batch)
                part["errors"] = (difference / 127.5).square().flatten(1).mean(dim=1)
            return part

        def work(begin: int) -> Iterator[Round | None]:
            for sampled in generate.samples(request, batch_size, begin):
                yield annotate(*sampled) if sampled else None

        return self._score(work, total, batch_size, keys) | vars(request.sampling) | {"seed": request.seed}

    def forget(self) -> None:
        """Delete the journals, once their results are safe."""
        while self._journals:
            files.remove(self._journals.pop())

    # ---- the reference

    def _match_features(self, file: Statistics) -> Statistics:
        """The part of a file that is in our network's features. A mismatch is refused before any sample is made."""
        with torch.no_grad():
            blank = torch.zeros(1, 3, 32, 32, dtype=torch.uint8)
            widths = {figure: network.measure(blank)[0].shape[1] for figure, network in self._networks.items()}
        if len(file.mean) != widths["fid"] and "fd_dinov2" in file.others and not (file.made_by or self.others):
            file = dataclasses.replace(file.others["fd_dinov2"], count=file.count, layout=file.layout)
        for figure, network in self._networks.items():
            stored_width = len(file.others.get(figure, file).mean)
            if stored_width != widths[figure]:
                raise UserError(
                    f"{self.name} has {stored_width} features, and --features {network.name} gives {widths[figure]}. "
                    "Use the network that made those statistics."
                )
        if not file.made_by:
            self._refuse_other_protocol(file)
        elif file.made_by[1] != self.features.fingerprint:
            raise UserError(f"{self.name} was made with {file.made_by[0]}, and these features differ. Use those flags.")
        return file

    def _refuse_other_protocol(self, file: Statistics) -> None:
        """TensorFlow's and clean-fid's resizing both give 2,048 features, and a published file names neither."""
        name = self.features.name
        is_clamped_dinov2 = is_dinov2(self.features) and self.features.clamps
        if file.layout and (name in ("inception", "inception-clean") or is_clamped_dinov2):
            raise UserError(
                f"{self.name} has the layout of --protocol {file.layout}, whose images are resized in another way. "
                "Give that flag, or in training, --features inception-tf."
            )
        if name == "inception" and not self.protocol.name:
            raise UserError(
                f"{self.name} does not say which Inception made it, and the score would be wrong with the other. Give "
                "--protocol adm or edm (in training, --features inception-tf), or for clean-fid's --protocol clean "
                "(--features inception-clean)."
            )

    def _reference_statistics(self, data: Data) -> Statistics:
        """The statistics of all of `data`, from the cache if it has them. Only the main process gets their values."""
        data_key = backend.on_main(data.cache_key)

        def path(figure: str, key: str) -> Path:
            name = files.digest(FORMAT_VERSION, self._networks[figure].fingerprint, key, data.space.codec.image_shape)
            return files.cache_folder("statistics") / f"{name}.safetensors"

        def restore(key: str) -> dict[str, Statistics]:
            cached = {figure: _restore(path(figure, key), data.size) for figure in self._networks}
            whole = {figure: statistics for figure, statistics in cached.items() if statistics}
            return whole if len(whole) == len(cached) else {}

        by_figure: dict[str, Statistics] = {}
        journal_keys = []
        if data_key and PartialState().is_main_process:
            for key in migration.data_keys(data_key, data):
                journal_keys.append(path("fid", key).stem)
                if by_figure := restore(key):
                    break
        if not backend.gather(bool(by_figure))[0]:
            work = self._read(data, None)
            by_figure, _ = self._accumulate(work, data.size, self.batch_size, journal_keys, "reference")
            if any(backend.gather(may_pass(data.skipped.values()))):
                notice("warning: the reference statistics are not cached, since some files could not be opened.")
            elif data_key:
                for figure, statistics in by_figure.items():
                    _store(statistics, path(figure, data_key))
            self.forget()
        main = by_figure.pop("fid", Statistics(torch.empty(0), torch.empty(0)))
        return dataclasses.replace(main, others=by_figure)

    # ---- from images to scores

    def _read(self, data: Data, limit: int | None) -> Work:
        def work(begin: int) -> Iterator[Round | None]:
            for _, batch in data.shares(self.batch_size, limit, spread=True, begin=begin):
                yield None if batch is None else {"images": copies.uint8_images(data, batch)}

        return work

    def _extract_features(self, part: Round, of_samples: bool) -> Round:
        """This process's part of a round, with each network's features in the place of its uint8 images."""
        images = part.pop("images")
        if of_samples and self.thorough and self.training:
            part["thumbnails"] = copies.thumbnails(images)
        with torch.no_grad(), backend.in_full_precision():
            for figure, network in self._networks.items():
                part[figure], logits = network.measure(images)
                if figure == "fid" and of_samples and logits is not None:
                    part["logits"] = logits
        return {name: value.cpu() for name, value in part.items()}

    def _journal(self, keys: Sequence[str], side: str) -> Journal:
        fingerprints = [network.fingerprint for network in self._networks.values()]
        keys = [files.digest(key, side, fingerprints) for key in keys]
        cache = files.cache_or_scratch(files.cache_folder("unfinished"))
        folder = next((cache / key for key in keys if (cache / key).is_dir()), cache / keys[0])
        if PartialState().is_main_process:
            self._journals.append(folder)
        return Journal(folder, keys)

    def _accumulate(
        self, work: Work, total: int | None, batch_size: int, keys: Sequence[str], side: Literal["samples", "reference"]
    ) -> tuple[dict[str, Statistics], dict[str, Any]]:
        """Each network's statistics, and the scores that need no reference. Only the main process gets them."""
        of_samples = side == "samples"
        journal = self._journal(keys, side) if keys else None
        split = self.protocol.split if of_samples else None
        main = metrics.Accumulator((total or 0) if split else metrics.KEPT)  # ADM's precision takes all samples
        accumulators = {figure: metrics.Accumulator() for figure in self.others} | {"fid": main}
        inception_score = metrics.InceptionScore(total or 0, split)
        sums = defaultdict[str, float](float)
        thumbnails: list[Tensor] = []  # up to 38 MB for 50,000 samples

        def extract(begin: int) -> Iterator[Round | None]:
            for part in work(begin):
                yield self._extract_features(part, of_samples) if part else None

        with progress(side, total) as bar:
            for rows in resumable(extract, batch_size, journal):
                for figure, accumulator in accumulators.items():
                    accumulator.add(rows[figure])
                if "logits" in rows:
                    inception_score.add(rows["logits"])
                    if "asked" in rows:
                        sums["agreed"] += int((rows["logits"].argmax(dim=1) == rows["asked"]).sum())
                if "thumbnails" in rows and main.count <= copies.MAX_SEARCHED:
                    thumbnails.append(rows["thumbnails"])
                if "errors" in rows:
                    sums["errors"] += float(rows["errors"].sum())
                bar.update(len(rows["fid"]))
        count = backend.gather(main.count)[0]
        if count < 2:
            raise UserError(f"A score needs at least 2 images on each side, and the {side} came to {count}.")

        scores = {
            "inception_score": inception_score.result() if "inception_score" in self.protocol.figures else None,
            "class_agreement": sums["agreed"] / count if "agreed" in sums else None,
        }
        if "errors" in sums:
            scores["psnr"] = psnr(sums["errors"] / count)
        if of_samples and self.thorough:
            scores["copy_rate"] = None
            if self.training and "psnr" not in backend.gather(scores)[0]:  # a reconstruction is meant to be a copy
                real = copies.real_thumbnails(self.training, batch_size)["thumbnails"]
                scores["copy_rate"] = copies.copy_rate(torch.cat(thumbnails), real) if thumbnails else None
        return {figure: totals.result() for figure, totals in accumulators.items() if totals.count}, scores

    def _score(self, work: Work, total: int, batch_size: int, keys: Sequence[str]) -> dict[str, Any]:
        by_figure, scores = self._accumulate(work, total, batch_size, keys, "samples")
        return backend.on_main(lambda: self._compare(by_figure, scores))

    def _compare(self, by_figure: dict[str, Statistics], other_scores: dict[str, Any]) -> dict[str, Any]:
        """The whole result: the samples' distances to the reference, their other scores, and how they were scored."""
        samples, reference = by_figure["fid"], self.reference
        assert samples.count and samples.kept is not None
        if not samples.covariance.sum().isfinite():
            raise UserError(f"--features {self.features.name} gave values that are not finite.")
        fewest = min(samples.count, reference.count or samples.count)
        if fewest < max(1000, len(samples.mean)):
            notice(
                f"warning: {fewest} images are few samples for FID, which is biased upward. Compare at equal counts."
            )

        result: dict[str, Any] = dict.fromkeys(_FIGURES)
        result["fid"] = metrics.frechet_distance(samples, reference)
        for figure in self.others:
            result[figure] = metrics.frechet_distance(by_figure[figure], reference.others[figure])
        if self.thorough:
            result["fid_spread"] = metrics.frechet_spread(samples, reference)
        if reference.kept is not None:
            if "kid" in self.protocol.figures:
                result["kid"] = metrics.kernel_distance(samples.kept, reference.kept)
            if "precision" in self.protocol.figures and min(len(samples.kept), len(reference.kept)) > 3:
                result["precision"], result["recall"] = metrics.precision_recall(samples.kept, reference.kept)
        counts = {"num_samples": samples.count, "num_reference": reference.count}
        names = {"reference": self.name, "features": self.features.name, "measure": self.measure}
        return result | other_scores | counts | names


def _restore(path: Path, size: int | None) -> Statistics | None:
    """The cached statistics of a set of `size` images, if they are there and can be trusted."""
    tensors, metadata = files.read_tensors(path) or ({}, {})
    if metadata.get("format_version") != str(FORMAT_VERSION) or migration.may_lack_images(tensors, metadata, size):
        return None
    return Statistics(tensors["mean"], tensors["covariance"], int(tensors["count"]), tensors["kept"])


def _store(statistics: Statistics, path: Path) -> None:
    tensors = {name: torch.as_tensor(getattr(statistics, name)) for name in ("mean", "covariance", "count", "kept")}
    try:
        files.write_tensors(path, tensors, format_version=str(FORMAT_VERSION))
    except UserError as error:
        notice(f"warning: the reference statistics are not cached. {error}")


# ----------------------------------------------------------------------------------------------------- models of arrays


def score_arrays(request: Request, reference: Data, batch_size: int) -> dict[str, Any]:
    """No feature network applies to arrays, so this compares each channel's moments, and reports the worst errors.

    The errors of the mean and of the std are in units of the reference's std.
    """
    decode = backend.inference()(request.space.codec.decode)
    rounds = generate.samples(dataclasses.replace(request, inputs=reference, spread=True), batch_size)
    mean, std, correlation = _moments(decode(sampled[0]) for sampled in rounds if sampled)
    real_rounds = reference.shares(batch_size, max(request.num, 10_000), spread=True)
    real_mean, real_std, real_correlation = _moments(batch.x for _, batch in real_rounds if batch)
    errors = {
        "mean_error": (mean - real_mean) / real_std,
        "deviation_error": std / real_std - 1,
        "correlation_error": correlation - real_correlation,
    }
    varies = real_std > 1e-5  # a constant channel is written back as it was
    worst = {name: float((values.abs() * varies).max()) for name, values in errors.items()}
    count = min(request.num, reference.size or request.num) if request.generator.reads_data else request.num
    return worst | {"num_samples": count, "reference": reference.name} | vars(request.sampling)


def _moments(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, std, and correlation between neighbours."""

    def per_sample(x: Tensor) -> Tensor:
        steps = [x.diff(dim=axis).square().mean(dim=(2, 3)) for axis in (2, 3) if x.shape[axis] > 1]
        squared_step = torch.stack(steps or [0 * x[..., 0, 0]]).mean(dim=0)
        return torch.stack([x.mean(dim=(2, 3)), x.square().mean(dim=(2, 3)), squared_step], dim=1)

    mean, square, squared_step = exact_mean(map(per_sample, batches))
    variance = (square - mean**2).clamp_min(1e-12)
    return mean, variance.sqrt(), 1 - squared_step / (2 * variance)
