"""Score a model, or pictures made earlier: FID, KID, precision, recall and Inception Score.

python -m common.eval_fid runs/dit --features runs/classifier --split val
accelerate launch -m common.eval_fid samples.npz --ref imagenet/train --features inception-tf --json
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tyro

from common import backend, generate
from common.codecs import Pixels, fields_of
from common.config import DataConfig, PositiveInt, parse
from common.data import open_data
from common.domains import domain_of
from common.errors import UserError
from common.evaluation.arrays import score_arrays
from common.evaluation.features import load_features
from common.evaluation.scoring import Scorer, default_count, read_statistics, refuse_trained_against
from common.interfaces import Data, Sampling, Space
from common.sample import SamplingConfig


@dataclass
class Config(SamplingConfig):
    ref: str | None = None
    """Anything that --data takes, or an .npz of mu and sigma. Unset, the model's training data."""
    split: Literal["train", "val"] = "train"
    """Which part of the reference to use, if it has parts. 'val' is its validation or test split."""
    features: str = "inception"
    """inception, inception-tf, dinov2, a Hub vision model or a classifier run."""
    inception_file: str = ""
    """A local copy of inception-2015-12-05.pt."""
    num: PositiveInt | None = None
    """Unset, all of a folder or file; for a model, 50,000 on an accelerator and 1,000 on a CPU."""
    resolution: str = ""
    """For a folder or file of pictures: N or HxW to bring both sides to. Unset, the pictures' own size."""
    value_range: tyro.conf.DisallowNone[tuple[float, float] | None] = field(default=None, kw_only=True)
    """LOW HIGH: black and white in pictures of more than 8 bits. Unset, as in the model's training data."""
    data_config: str = field(default="", kw_only=True)
    """Which configuration of --ref to read, if it has several."""
    json: bool = False
    """Print one JSON object on standard output."""


def _holds_pictures(source: str) -> bool:
    path = Path(source).expanduser()
    marks = ("config.json", "model_index.json", "ema.safetensors", "checkpoints", "unet")
    return path.is_file() or (path.is_dir() and not any((path / mark).exists() for mark in marks))


def _scorer(cfg: Config, space: Space, num: int, trained_against: list[str], own: Data | None = None) -> Scorer:
    if num < 2:
        raise UserError(f"A score needs at least 2 images, and {cfg.source} with this --num gives {num}.")
    reference = read_statistics(cfg.ref or "") or own or generate.source_data(space, cfg.ref, "--ref", cfg.split)
    features = load_features(cfg.features, cfg.inception_file)
    refuse_trained_against(trained_against, features)
    return Scorer(
        features, reference, reference.name if isinstance(reference, Data) else str(cfg.ref), num, cfg.batch_size
    )


def _read_reference_as(cfg: Config, space: Space) -> None:
    """Put the data flags that were typed where `source_data` finds them."""
    typed = {"value_range": cfg.value_range, "reference_config": cfg.data_config}
    if cfg.data_config and cfg.ref is None:
        raise UserError("--data_config chooses a part of --ref, so give that too.")
    if any(typed.values()) and (space.source or cfg.ref):
        space.source = (space.source or {}) | {name: value for name, value in typed.items() if value}


def evaluate(cfg: Config) -> dict[str, Any]:
    if _holds_pictures(cfg.source):
        if cfg.ref is None:
            raise UserError(f"{cfg.source} holds pictures, not a model, so name the reference with --ref.")
        reading = DataConfig(data=cfg.source, resolution=cfg.resolution, conditional=False, value_range=cfg.value_range)
        data = open_data(reading, train=False, flag="SOURCE")
        space = Space(data.space.codec if not data.holds_pictures else Pixels((3, *data.space.shape[1:])))
        _read_reference_as(cfg, space)
        scorer = _scorer(cfg, space, min(cfg.num or sys.maxsize, data.size or sys.maxsize), [])
        return scorer.of_data(data) | vars(Sampling())

    loaded = cfg.load()
    space, domain, num = loaded.space, domain_of(loaded.space), cfg.num or default_count()
    _read_reference_as(cfg, space)
    request, described = cfg.request(loaded, num), {"source": str(loaded.path), "weights": cfg.weights}
    prompts = cfg.read_prompts()
    if prompts or (cfg.condition_data and not space.partner):
        inputs = generate.choose_inputs(request.generator, space, None, prompts, cfg.condition_data)
    elif space.conditioned:  # the reference gives the captions, and the true picture for each partner
        source = (cfg.data, "--data") if cfg.data or read_statistics(cfg.ref or "") else (cfg.ref, "--ref")
        inputs = generate.source_conditions(space, source[0], cfg.condition_data, source[1], cfg.split)
    else:
        inputs = None
    if fields_of(space.codec):
        reference = generate.source_data(space, cfg.ref or cfg.data, "--ref", cfg.split)
        return score_arrays(request, reference, num, cfg.batch_size) | described
    if domain and domain.score:
        ref = cfg.ref or cfg.data
        try:
            held_out = generate.source_data(space, ref, "--ref", None if ref else "val")
        except UserError as error:
            raise error if ref else UserError(f"Name held-out data with --ref. ({error})") from None
        return domain.score(request, held_out, cfg.num) | described

    own = None
    if request.generator.reads_data:  # reconstructions are compared with the set that they come from
        from_ref = cfg.data is None and cfg.ref is not None and read_statistics(cfg.ref) is None
        inputs = generate.source_data(space, *((cfg.ref, "--ref") if from_ref else (cfg.data, "--data")), cfg.split)
        own = inputs if cfg.ref is None or cfg.data is None else None
    trained_against = loaded.checkpoint.trained_against if loaded.checkpoint else []
    scorer = _scorer(cfg, space, num, trained_against, own)
    return scorer.of_generator(request, inputs, cfg.batch_size) | described


@backend.command
def main() -> None:
    cfg = parse(Config)
    accelerator = backend.connect(cfg.mixed_precision, cfg.threads)
    result = evaluate(cfg)
    if not accelerator.is_main_process:
        return
    if cfg.json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        if value is not None:
            print(f"{name:<24}{value:.5g}" if isinstance(value, float) else f"{name:<24}{value}")


if __name__ == "__main__":
    main()
