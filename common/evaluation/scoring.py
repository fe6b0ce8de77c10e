"""From images to scores, on all processes. `common.eval_fid` and --fid_every both come here."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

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
from common.generate.journal import Journal, Round, resumable
from common.interfaces import Input, Request, Space
from common.logs import exact_mean

FORMAT_VERSION = 1  # of cached statistics
_FIGURES = ("fid", "fid_spread", "sfid", "fd_dinov2", "kid", "precision", "recall")
Work = Callable[[int], Iterator[Round | None]]  # from a position on: this process's uint8 "images", with any notes


def default_count() -> int:
    return 1000 if PartialState().device.type == "cpu" else 50_000


class Scorer:
    """A feature network and a reference, against which images are scored.

    A score with `keys`, which stand for its images, can be killed and taken up again. Its work stays on disk until
    `forget`.
    """

    thorough = False  # with the FID's spread and the copy rate, which can take longer than the FID itself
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
        self.features, self.num, self.batch_size, self.protocol = features, num, batch_size, protocol
        second = second_network(protocol, features, reference, name)
        self.others = {protocol.second: second} if second else {}
        self._networks = {"fid": features} | self.others
        self._journals: list[Path] = []
        if isinstance(reference, Statistics):
            self.reference, known = self._fitting(reference), files.checksum({"mu": reference.mean})
        else:
            self.reference = self.statistics(reference)
            contents = backend.on_main(reference.fingerprint).contents
            known = files.digest(contents, reference.space.codec.image_shape, *reference.subset_rows())
        self.measure = files.digest(features.fingerprint, known)[:8]  # scores compare only if this is the same
        if protocol.name == "adm" and self.reference.has_images:  # the reference of precision and recall
            flags = DataConfig(data=name, conditional=False, image_column="arr_0")
            images = open_data(flags, train=False, flag="--ref")
            self.reference.kept = Scorer(features, images, name, num, batch_size).reference.kept

    def describe(self, cfg: RunConfig) -> str:
        """For a card."""
        reference, features = privacy.public("fid_ref", cfg.fid_ref), privacy.public("features", cfg.features)
        return f"FID of {self.num} samples against {reference or 'the training data'} in the features of {features}"

    def _fitting(self, file: Statistics) -> Statistics:
        """The part of a file that is in our network's features. Samples are slow to make, so this comes first."""
        with torch.no_grad():
            blank = torch.zeros(1, 3, 32, 32, dtype=torch.uint8)
            widths = {figure: network.measure(blank)[0].shape[1] for figure, network in self._networks.items()}
        if len(file.mean) != widths["fid"] and "fd_dinov2" in file.others and not (file.made_by or self.others):
            file = dataclasses.replace(file.others["fd_dinov2"], count=file.count, layout=file.layout)
        for figure, network in self._networks.items():
            if widths[figure] != (stored := len(file.others.get(figure, file).mean)):
                raise UserError(
                    f"{self.name} has {stored} features, and --features {network.name} gives {widths[figure]}. "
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
        resizes_otherwise = name in ("inception", "inception-clean") or (
            is_dinov2(self.features) and self.features.clamps
        )
        if file.layout and resizes_otherwise:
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

    @classmethod
    def for_training(cls, cfg: RunConfig, space: Space) -> "Scorer":
        if space.kind in ("beatmaps", "arrays"):
            raise UserError(f"--fid_every: FID does not apply to {space.kind}. Score the run with common.eval_fid.")
        if (num := cfg.fid_num or default_count()) < 2:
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

    def of_data(self, data: Data) -> dict[str, Any]:
        known = backend.on_main(data.cache_key)
        keys = [files.digest(known, data.space.codec.image_shape, self.num)] if known else []
        return self._score(self._read(data, self.num), min(self.num, data.size or self.num), self.batch_size, keys)

    def of_generator(self, request: Request, batch_size: int, keys: Sequence[str] = ()) -> dict[str, Any]:
        generator, space, data, total = request.generator, request.space, request.inputs, request.num
        if request.labels is None and not generator.reads_data:
            request = dataclasses.replace(request, labels=space.labels_at((torch.arange(total) + 0.5) / total))
        comparable = bool(space.classes) and self.features.classes == tuple(space.classes)
        paired = generator.reads_data or bool(space.condition_shape and data and data.conditions)  # batch.x is true
        if data and paired:
            total = min(total, data.size or total)
        request = dataclasses.replace(request, num=total, spread=True)

        def work(begin: int) -> Iterator[Round | None]:
            for made in generate.samples(request, batch_size, begin):
                if made is None:
                    yield None
                    continue
                x, batch = made
                own = {"images": generate.to_uint8(space, x, batch)} | (
                    {"asked": batch.labels.cpu()} if comparable else {}
                )
                if paired:
                    difference = own["images"].double() - generate.to_uint8(space, batch.x, batch)
                    own["errors"] = (difference / 127.5).square().flatten(1).mean(dim=1)
                yield own

        return self._score(work, total, batch_size, keys) | vars(request.sampling) | {"seed": request.seed}

    def statistics(self, data: Data) -> Statistics:
        """Of all of `data`, from the cache if it has them."""
        known, cache = backend.on_main(data.cache_key), files.cache_folder("statistics")

        def key(network: Features, of_data: str | None) -> str:
            return files.digest(FORMAT_VERSION, network.fingerprint, of_data, data.space.codec.image_shape)

        def restore(of_data: str) -> dict[str, Statistics]:
            paths = {name: cache / f"{key(each, of_data)}.safetensors" for name, each in self._networks.items()}
            restored = {name: each for name, path in paths.items() if (each := _restore(path, data.size))}
            return restored if len(restored) == len(paths) else {}

        found: dict[str, Statistics] = {}
        keys = []
        if known and PartialState().is_main_process:  # only that one computes scores
            for data_key in migration.data_keys(known, data):
                keys.append(key(self.features, data_key))
                if found := restore(data_key):
                    break
        if not backend.gather(bool(found))[0]:
            found, _ = self._accumulate(self._read(data, None), data.size, self.batch_size, keys, "reference")
            if any(backend.gather(may_pass(data.skipped.values()))):
                notice("warning: the reference statistics are not cached, since some files could not be opened.")
            elif known:
                for name, each in found.items():
                    _store(each, cache / f"{key(self._networks[name], known)}.safetensors")
            self.forget()
        return dataclasses.replace(found.pop("fid", Statistics(torch.empty(0), torch.empty(0))), others=found)

    def forget(self) -> None:
        while self._journals:
            files.remove(self._journals.pop())

    def _read(self, data: Data, limit: int | None) -> Work:
        def work(begin: int) -> Iterator[Round | None]:
            for _, batch in data.shares(self.batch_size, limit, spread=True, begin=begin):
                yield None if batch is None else {"images": copies.uint8_images(data, batch)}

        return work

    def _measure(self, own: Round, of_samples: bool) -> Round:
        """With features in the place of the images."""
        images = own.pop("images")
        if of_samples and self.thorough and self.training:
            own["thumbnails"] = copies.thumbnails(images)
        with torch.no_grad(), backend.in_full_precision():
            for name, network in self._networks.items():
                own[name], logits = network.measure(images)
                own |= {"logits": logits} if name == "fid" and of_samples and logits is not None else {}
        return {name: value.cpu() for name, value in own.items()}

    def _accumulate(
        self, work: Work, total: int | None, batch_size: int, keys: Sequence[str], what: str
    ) -> tuple[dict[str, Statistics], dict[str, Any]]:
        """Each network's statistics, and the scores that need no reference, on the main process."""
        of_samples, journal = what == "samples", None
        if keys:
            keys = [files.digest(key, what, [each.fingerprint for each in self._networks.values()]) for key in keys]
            cache = files.cache_or_scratch(files.cache_folder("unfinished"))
            journal = Journal(next((cache / key for key in keys if (cache / key).is_dir()), cache / keys[0]), keys)
            self._journals += [journal.folder] * PartialState().is_main_process
        split = self.protocol.split if of_samples else None  # ADM's precision and recall take all samples too
        accumulators = {name: metrics.Accumulator() for name in self.others}
        accumulators["fid"] = main = metrics.Accumulator((total or 0) if split else metrics.KEPT)
        score, sums = metrics.InceptionScore(total or 0, split), defaultdict[str, float](float)
        small: list[Tensor] = []  # up to 38 MB for 50,000 samples

        def measured(begin: int) -> Iterator[Round | None]:
            return (own and self._measure(own, of_samples) for own in work(begin))

        with progress(what, total) as bar:
            for each in resumable(measured, batch_size, journal):
                for name, accumulator in accumulators.items():
                    accumulator.add(each[name])
                if "logits" in each:
                    score.add(each["logits"])
                    if "asked" in each:
                        sums["agreed"] += int((each["logits"].argmax(dim=1) == each["asked"]).sum())
                if "thumbnails" in each and main.count <= copies.MOST:
                    small.append(each["thumbnails"])
                if "errors" in each:
                    sums["errors"] += float(each["errors"].sum())
                bar.update(len(each["fid"]))
        if (count := backend.gather(main.count)[0]) < 2:
            raise UserError(f"A score needs at least 2 images on each side, and the {what} came to {count}.")
        extras = {
            "inception_score": score.result() if "inception_score" in self.protocol.figures else None,
            "class_agreement": sums["agreed"] / count if "agreed" in sums else None,
        } | ({"psnr": psnr(sums["errors"] / count)} if "errors" in sums else {})
        if of_samples and self.thorough:
            extras["copy_rate"] = None
            if self.training and "psnr" not in backend.gather(extras)[0]:  # a reconstruction is meant to be a copy
                real = copies.real_thumbnails(self.training, batch_size)["thumbnails"]
                extras["copy_rate"] = copies.copy_rate(torch.cat(small), real) if small else None
        return {name: each.result() for name, each in accumulators.items() if each.count}, extras

    def _score(self, work: Work, total: int, batch_size: int, keys: Sequence[str]) -> dict[str, Any]:
        found, extras = self._accumulate(work, total, batch_size, keys, "samples")

        def compare() -> dict[str, Any]:
            ours, theirs, figures = found["fid"], self.reference, self.protocol.figures
            assert ours.count and ours.kept is not None
            if not ours.covariance.sum().isfinite():
                raise UserError(f"--features {self.features.name} gave values that are not finite.")
            if (fewest := min(ours.count, theirs.count or ours.count)) < max(1000, len(ours.mean)):
                notice(
                    f"warning: {fewest} images are few samples for FID, which is biased upward. "
                    "Compare at equal counts."
                )
            result: dict[str, Any] = dict.fromkeys(_FIGURES)
            result["fid"] = metrics.frechet_distance(ours, theirs)
            result |= {name: metrics.frechet_distance(found[name], theirs.others[name]) for name in self.others}
            if self.thorough:
                result["fid_spread"] = metrics.frechet_spread(ours, theirs)
            if theirs.kept is not None and "kid" in figures:
                result["kid"] = metrics.kernel_distance(ours.kept, theirs.kept)
            if theirs.kept is not None and "precision" in figures and min(len(ours.kept), len(theirs.kept)) > 3:
                result["precision"], result["recall"] = metrics.precision_recall(ours.kept, theirs.kept)
            counts = {"num_samples": ours.count, "num_reference": theirs.count}
            names = {"reference": self.name, "features": self.features.name, "measure": self.measure}
            return result | extras | counts | names

        return backend.on_main(compare)


def _restore(path: Path, size: int | None) -> Statistics | None:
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


# ---------------------------------------------------------------------------------------------------- models of arrays


def _moments(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, deviation, and correlation between neighbours."""

    def sums(x: Tensor) -> Tensor:
        steps = [x.diff(dim=axis).square().mean(dim=(2, 3)) for axis in (2, 3) if x.shape[axis] > 1]
        steps = steps or [0 * x[..., 0, 0]]
        return torch.stack([x.mean(dim=(2, 3)), x.square().mean(dim=(2, 3)), torch.stack(steps).mean(dim=0)], dim=1)

    mean, square, step = exact_mean(map(sums, batches))
    variance = (square - mean**2).clamp_min(1e-12)
    return mean, variance.sqrt(), 1 - step / (2 * variance)


def score_arrays(request: Request, reference: Data, batch_size: int) -> dict[str, Any]:
    """The worst channel's errors. Those of the mean and the deviation are in the reference's deviations."""
    decode = backend.inference()(request.space.codec.decode)
    num = request.num
    rounds = generate.samples(dataclasses.replace(request, inputs=reference, spread=True), batch_size)
    mean, std, smooth = _moments(decode(made[0]) for made in rounds if made)
    real_mean, real_std, real_smooth = _moments(
        batch.x for _, batch in reference.shares(batch_size, max(num, 10_000), spread=True) if batch
    )
    errors = {
        "mean_error": (mean - real_mean) / real_std, "deviation_error": std / real_std - 1,
        "correlation_error": smooth - real_smooth,
    }  # fmt: skip
    varies = real_std > 1e-5  # a constant channel is written back as it was
    worst = {name: float((values.abs() * varies).max()) for name, values in errors.items()}
    count = min(num, reference.size or num) if request.generator.reads_data else num
    return worst | {"num_samples": count, "reference": reference.name} | vars(request.sampling)
