"""Score a model, or images made earlier: FID, KID, precision, recall and Inception Score.

python -m common.eval_fid runs/dit --features runs/classifier --split val
python -m common.eval_fid runs/dit --guidance 1 1.5 2 --all_checkpoints --json
accelerate launch -m common.eval_fid samples.npz --protocol adm --ref VIRTUAL_imagenet256_labeled.npz
"""

import datetime
import functools
import itertools
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from common import backend, checkpoint, files, generate, privacy
from common.checkpoint.scripts import fingerprint
from common.codecs import Pixels
from common.config import DataConfig, PositiveInt, Share, from_dict, parse
from common.data import open_data
from common.data.base import Data
from common.data.decoding import NOT_FINITE
from common.data.held_out import is_source
from common.data.recorded import source_conditions, source_data
from common.domains import domain
from common.errors import UserError, brief, notice
from common.evaluation.copies import CANDIDATES, write_nearest
from common.evaluation.features import is_dinov2
from common.evaluation.protocols import PROTOCOLS, SAMPLES, departures, load_network
from common.evaluation.references import read_statistics, write_statistics
from common.evaluation.scoring import Scorer, default_count, score_arrays
from common.interfaces import Sampling, Space, takes_any_size
from common.pretrained import Pretrained
from common.rng import Rng
from common.sample import SourceFlags, at_resolution
from common.tables import Table


@dataclass(kw_only=True)
class Config(generate.SamplingFlags, SourceFlags):
    ref: str | None = None
    """Anything that --data takes, an .npz of mu and sigma, or edm2's .pkl. Unset, the model's training data."""
    split: Literal["train", "val"] = "train"
    """Which split of the reference to use, if it has several. 'val' is its validation or test split."""
    features: str = ""
    """inception[-clean], inception-tf, dinov2, a Hub vision model or a classifier run. Unset, the protocol's."""
    inception_file: str = ""
    """A local copy of inception-2015-12-05.pt."""
    num: PositiveInt | None = None
    """Unset, all of a folder or file; for a model, 50,000 on an accelerator and 1,000 on a CPU."""
    resolution: str = ""
    """For images or an autoencoder: N or HxW to bring both sides to. Unset, their own size."""
    value_range: tyro.conf.DisallowNone[tuple[float, float] | None] = None
    """LOW HIGH: black and white in images of more than 8 bits. Unset, as in the model's training data."""
    data_config: str = ""
    """Which configuration of --ref to read, if it has several."""
    max_skipped: Share | None = None
    """The share of either side's images that may be unreadable. Unset, 0.05, or as in the model's training."""
    json: bool = False
    """Print one JSON object for each score on standard output."""
    nearest: str = ""
    """x.png: the 16 of 256 samples that are most like copies, each beside its nearest training images."""
    protocol: tyro.conf.DisallowNone[Literal["adm", "edm", "clean"] | None] = None
    """Score as that evaluator does: its network, its resizing, 50,000 samples of random classes, and its figures."""
    save_ref: str = ""
    """x.npz: write the reference's statistics there. For images without a --ref, write theirs, and score nothing."""

    def __post_init__(self) -> None:
        self.features = self.features or PROTOCOLS[self.protocol].features
        if self.protocol and not self.num:
            self.num = SAMPLES
        if self.data_config and self.ref is None:
            raise UserError("--data_config chooses a part of --ref, so give that too.")

    def data_flags(self, flag: str) -> dict[str, Any]:
        """The flags that say how to read the data that `flag` names."""
        flags = {"value_range": self.value_range, "max_skipped": self.max_skipped, "metadata": self.metadata}
        if flag == "--ref":
            flags["data_config"] = self.data_config
        return flags

    def open(self, space: Space, name: str | None, flag: str, split: str | None = None) -> Data:
        return source_data(space, name, flag, split, **self.data_flags(flag))

    def training_images(self, space: Space, reference: Data | None = None) -> Data:
        """The images that samples could be copies of. They may be the `reference`, if that is open already."""
        if reference and self.split == "train" and (self.ref is None or not (space.source or self.data)):
            return reference
        try:
            return source_data(space, None)
        except UserError:  # they are not where the checkpoint says, but a flag may name them
            if self.data:
                return self.open(space, self.data, "--data")
            if self.ref and not read_statistics(self.ref):
                candidate = self.open(space, self.ref, "--ref")
                trained_on, opened = space.source, candidate.space.source
                if not trained_on or (opened and opened.flags.data == trained_on.flags.data):
                    return candidate
                if backend.on_main(lambda: is_source(candidate, trained_on)):
                    return candidate
            raise

    def outputs(self) -> dict[str, files.Output]:
        """The files that this command is asked to write, by their flags."""
        paths = {"--nearest": self.nearest, "--save_ref": self.save_ref}
        return {flag: files.Output(Path(path), "eval_fid", flag) for flag, path in paths.items() if path}


@dataclass(kw_only=True)
class Sweep(Config):
    source: tyro.conf.Positional[tuple[str, ...]]  # type: ignore[assignment]
    """Runs, checkpoints, diffusers pipelines or Hub ids; or folders or .npz files of images."""
    steps: tuple[PositiveInt, ...] = ()  # type: ignore[assignment]
    """Sampler steps, or an equilibrium model's iterations: one value or several. Unset, the model's default."""
    guidance: tuple[float, ...] = ()  # type: ignore[assignment]
    """Classifier-free guidance, of which 1 is none: one value or several."""
    all_checkpoints: bool = False
    """Score each checkpoint of each run."""

    def scores(self) -> list[Config]:
        """The flags of a single score, for each combination of a source, --steps and --guidance."""
        sources = backend.on_main(lambda: [path for source in self.source for path in self._checkpoints(source)])
        flags = from_dict(Config, vars(self))
        combinations = itertools.product(sources, self.steps or [None], self.guidance or [None])
        return [replace(flags, source=source, steps=steps, guidance=scale) for source, steps, scale in combinations]

    def _checkpoints(self, source: str) -> list[str]:
        if not self.all_checkpoints:
            return [source]
        run = Path(source).expanduser()
        checkpoint.pin_all(run)  # a run that is still training would prune them
        steps = checkpoint.saved_steps(run)
        if not steps:
            raise UserError(f"--all_checkpoints: {source} is no run that has saved one.")
        return [str(checkpoint.step_folder(run, step)) for step in steps]


class Cache:
    """The models, feature networks and references that the scores of one command load only once."""

    def __init__(self) -> None:
        self._features = functools.cache(load_network)
        self._scorers: dict[str, Scorer] = {}
        self._models: dict[str, Pretrained] = {}

    def model(self, cfg: Config) -> Pretrained:
        if cfg.source not in self._models:
            self._models.clear()  # one model at a time
            self._models[cfg.source] = cfg.load()
        return self._models[cfg.source]

    def scorer(
        self, cfg: Config, space: Space, num: int, trained_against: list[str], inputs: Data | None = None
    ) -> Scorer:
        """A scorer of `num` images. If the command's own `inputs` are given, they are the reference."""
        if num < 2:
            raise UserError(f"A score needs at least 2 images, and {cfg.source} with this --num gives {num}.")
        key = files.digest(space.source, space.codec.describe(), bool(inputs))
        reference = None
        if key not in self._scorers:
            reference = read_statistics(cfg.ref) or inputs or cfg.open(space, cfg.ref, "--ref", cfg.split)
        features = self._features(cfg.features, cfg.inception_file, cfg.protocol)
        features.refuse_among(trained_against)
        if reference:
            if cfg.save_ref and not isinstance(reference, Data):
                raise UserError(f"--save_ref needs images as the reference, and {cfg.ref} holds statistics.")
            scorer = Scorer(features, reference, str(cfg.ref), num, cfg.batch_size, PROTOCOLS[cfg.protocol])
            scorer.thorough = True
            if isinstance(reference, Data) and not inputs:
                try:
                    scorer.training = cfg.training_images(space, reference)
                except UserError as error:
                    notice(f"There is no copy_rate without the training images. {error}")
            if cfg.save_ref:
                _save_reference(cfg, scorer)
            self._scorers[key] = scorer
        scorer = self._scorers[key]
        for network in scorer.others.values():
            network.refuse_among(trained_against)
        scorer.num = num
        return scorer

    def forget(self) -> None:
        """Delete the journals, which were kept in case the command was killed."""
        for scorer in self._scorers.values():
            scorer.forget()


def _save_reference(cfg: Config, scorer: Scorer) -> None:
    flags = f"--features {privacy.public('features', cfg.features)}"
    if cfg.protocol:
        flags += f" --protocol {cfg.protocol}"
    output = cfg.outputs()["--save_ref"]
    backend.on_main(lambda: write_statistics(scorer.reference, output, flags, scorer.features.fingerprint))
    notice(f"Wrote the statistics of {scorer.name} to {cfg.save_ref}.")


# ------------------------------------------------------------------------------------------------------------ one score


def evaluate(cfg: Config, shared: Cache | None = None) -> dict[str, Any]:
    """The scores of one source. A sweep passes a `shared` cache, and deletes its journals at the end."""
    cache = shared or Cache()
    result = _score_images(cfg, cache) if _holds_images(cfg.source) else _score_model(cfg, cache)
    if shared is None:
        cache.forget()
    return result


def _holds_images(source: str) -> bool:
    path = Path(source).expanduser()
    if path.is_file():
        return path.suffix.lower() not in (".pt", ".pth", ".ckpt", ".bin")
    signs_of_a_model = ("config.json", "model_index.json", "ema.safetensors", "checkpoints", "unet")
    return path.is_dir() and not any((path / name).exists() for name in signs_of_a_model)


def _score_images(cfg: Config, cache: Cache) -> dict[str, Any]:
    if cfg.ref is None and not cfg.save_ref:
        raise UserError(f"{cfg.source} holds images, not a model, so name the reference with --ref.")
    data = _open_images(cfg)
    space = Space(Pixels((3, *data.space.shape[1:])) if data.holds_images else data.space.codec)
    num = min(cfg.num or sys.maxsize, data.size or sys.maxsize)
    if cfg.ref is None:  # --save_ref writes their own statistics, and there is nothing to score
        cache.scorer(cfg, space, num, [], data)
        return {}
    scorer = cache.scorer(cfg, space, num, [])
    if cfg.nearest:
        batch = data.head(CANDIDATES, spread=True)
        candidates = data.space.codec.to_uint8(batch.x, batch.context)
        write_nearest(candidates, cfg.training_images(space), cfg.batch_size, cfg.outputs()["--nearest"])
    return _with_protocol(scorer.of_data(data), cfg, scorer) | vars(Sampling()) | {"source": cfg.source}


def _open_images(cfg: Config) -> Data:
    flags = DataConfig(data=cfg.source, resolution=cfg.resolution, conditional=False, value_range=cfg.value_range)
    if cfg.max_skipped is not None:
        flags.max_skipped = cfg.max_skipped
    data = open_data(flags, train=False, flag="SOURCE")
    if data.space.kind == "arrays":
        raise UserError(
            f"{cfg.source} is not of bytes, so it holds arrays in any unit, which have no FID. If they are images, "
            "save them as uint8, or in an .npz with --value_range. For arrays, score the model that made them."
        )
    if broken := data.reasons()[NOT_FINITE]:  # to skip them would hide a broken model
        raise UserError(f"{broken:,} of the {(data.size or 0) + broken:,} samples in {data.name} hold NaN or infinity.")
    return data


def _score_model(cfg: Config, cache: Cache) -> dict[str, Any]:
    loaded = cache.model(cfg)
    if takes_any_size(loaded.model):
        loaded = at_resolution(loaded, cfg.resolution)
    generator = loaded.generator()
    space = loaded.space
    num = cfg.num or default_count()
    request = cfg.request(generator, space, num)
    origin = {"source": str(loaded.path), "weights": cfg.weights}
    if loaded.checkpoint and loaded.checkpoint.is_edited:
        origin["edited_script"] = fingerprint(loaded.checkpoint.script_file.read_bytes())[:8]
    has_fid = space.kind not in ("arrays", "beatmaps")
    if (cfg.protocol or cfg.save_ref) and not has_fid:
        raise UserError(f"--protocol and --save_ref are for images, and this is a model of {space.kind}.")
    if cfg.nearest and (generator.reads_data or not has_fid):
        raise UserError("--nearest needs a model that makes new images.")
    if cfg.protocol and space.classes and request.labels is None and not generator.reads_data:
        request = replace(request, labels=Rng(cfg.seed, "labels", positions=range(num)).integers(space.num_classes))
    request = replace(request, inputs=_conditions(cfg, space))

    if space.kind == "arrays":
        reference = cfg.open(space, cfg.ref or cfg.data, "--ref", cfg.split)
        return score_arrays(request, reference, cfg.batch_size) | origin
    if space.kind == "beatmaps":
        return domain("beatmap").score_maps(request, _held_out_beatmaps(cfg, space), cfg.num) | origin

    originals = None
    if generator.reads_data:  # reconstructions are compared with the set that they come from
        from_ref = cfg.data is None and cfg.ref is not None and read_statistics(cfg.ref) is None
        name, flag = (cfg.ref, "--ref") if from_ref else (cfg.data, "--data")
        request = replace(request, inputs=cfg.open(space, name, flag, cfg.split))
        if cfg.ref is None or cfg.data is None:
            originals = request.inputs
    scorer = cache.scorer(cfg, space, num, loaded.checkpoint.trained_against if loaded.checkpoint else [], originals)
    if cfg.nearest:
        rounds = generate.image_batches(replace(request, num=min(num, CANDIDATES)))
        candidates = torch.cat([images for images, _ in rounds])
        write_nearest(candidates, cfg.training_images(space), cfg.batch_size, cfg.outputs()["--nearest"])
    result = scorer.of_generator(request, cfg.batch_size, cfg.journal_keys(loaded, request))
    return _with_protocol(result, cfg, scorer) | origin


def _conditions(cfg: Config, space: Space) -> Data | None:
    """The prompts that were typed, or else the reference's captions and conditioning images with their true images."""
    if cfg.prompts or cfg.prompt_file or not space.conditioned or (cfg.condition_data and not space.condition_shape):
        return cfg.own_inputs(space)
    name, flag = (cfg.data, "--data") if cfg.data or read_statistics(cfg.ref) else (cfg.ref, "--ref")
    data = source_conditions(space, name, cfg.condition_data, flag, cfg.split, **cfg.data_flags(flag))
    if name or cfg.split == "val":
        cfg.check_captions(data)
    return data


def _held_out_beatmaps(cfg: Config, space: Space) -> Data:
    if name := cfg.ref or cfg.data:
        return cfg.open(space, name, "--ref")
    try:
        return cfg.open(space, cfg.data, "--ref", "val")
    except UserError as error:
        raise UserError(f"Name held-out data with --ref. ({error})") from None


def _with_protocol(result: dict[str, Any], cfg: Config, scorer: Scorer) -> dict[str, Any]:
    """The result with its `protocol`, which is the bare name only if nothing departs from it."""
    if cfg.protocol == "edm" and is_dinov2(scorer.features):
        result["fd_dinov2"] = result["fid"]
    flags = {"--labels": cfg.labels, "--split val": cfg.split == "val", "--resolution": cfg.resolution}
    differences = departures(scorer.protocol, scorer.features.name, scorer.reference, result["num_samples"])
    differences += [flag for flag, is_given in flags.items() if is_given]
    if cfg.protocol and differences:
        return result | {"protocol": f"{cfg.protocol}, but with {'; '.join(differences)}"}
    return result | {"protocol": cfg.protocol}


# ---------------------------------------------------------------------------------------------------------- the command


def record_score(result: dict[str, Any], cfg: Config, loaded: Pretrained) -> None:
    """Add a checkpoint's score to its run's scores.jsonl, with all that is needed to repeat it."""
    if not loaded.checkpoint or loaded.path.parent.name != "checkpoints":
        return
    script = loaded.checkpoint.script_file
    path = loaded.path.parents[1] / "scores.jsonl"
    record = {
        "format_version": 1, "step": loaded.checkpoint.step, **result, "script": str(script),
        "script_digest": fingerprint(script.read_bytes()),
        "flags": privacy.without_secrets(vars(cfg)) | {"mixed_precision": backend.job.precision},
        "torch": torch.__version__, "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }  # fmt: skip
    try:
        files.append_line(path, json.dumps(record))
    except OSError as error:
        notice(f"warning: the score is not kept in {path} ({brief(error)}).")


def show(results: list[dict[str, Any]]) -> None:
    """Print a line for each figure of one score, or a row for each of several scores."""
    if len(results) > 1:
        first_columns = dict.fromkeys(("source", "sampler", "steps", "guidance"))
        print(Table.of([first_columns | result for result in results], always=("source", "fid")))
    elif results:
        for name, value in results[0].items():
            if value is not None:
                print(f"{name:<24}{value:.5g}" if isinstance(value, float) else f"{name:<24}{value}")


@backend.command
def main() -> None:
    sweep = parse(Sweep)
    accelerator = backend.connect(sweep.mixed_precision, sweep.threads)
    scores = sweep.scores()
    if not scores:
        raise UserError("Give a source to score, such as runs/dit.")
    if sweep.nearest and (len(scores) > 1 or not sweep.nearest.lower().endswith(".png")):
        raise UserError("--nearest takes a name that ends in .png, and a single score.")
    if sweep.save_ref and not sweep.save_ref.lower().endswith(".npz"):
        raise UserError(f"--save_ref {sweep.save_ref} must end in .npz.")
    if sweep.save_ref and len(sweep.source) > 1 and sweep.ref is None:
        raise UserError("--save_ref writes one reference, so give one source, or name it with --ref.")
    for output in sweep.outputs().values():
        backend.on_main(functools.partial(output.check, files.inputs_of(sweep)))

    cache = Cache()
    results = []
    try:
        for cfg in scores:
            with backend.scope(nested=True):  # which closes each checkpoint's files in turn
                result = evaluate(cfg, cache)
            if not (result and accelerator.is_main_process):
                continue
            if not _holds_images(cfg.source):
                record_score(result, cfg, cache.model(cfg))
            result.pop("measure", None)  # which only `common.compare` reads
            if cfg.json:
                print(json.dumps(result), flush=True)
            else:
                results.append(result)
    finally:  # so that a sweep that breaks off shows what it has
        show(results)
    cache.forget()


if __name__ == "__main__":
    main()
