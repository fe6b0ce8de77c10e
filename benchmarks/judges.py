"""The Fréchet distance of a run's samples from its training images, by two feature networks that suit a CPU.

python -m benchmarks.judges runs/dit --classifier runs/classifier

One is a run of examples/train_classifier.py, which sees all samples. The other is DINOv2-small, which sees the first
1,000, at 98 pixels in place of its usual 224.
"""

from pathlib import Path

import torch
import tyro
from torch import Tensor

from common import backend, files, generate, load_features, pretrained
from common.data.base import Data
from common.data.recorded import source_conditions
from common.evaluation.metrics import Statistics, frechet_distance
from common.interfaces import Request, Sampling


class Judges:
    def __init__(self, classifier: str, data: Data) -> None:
        self.classifier = load_features(classifier)
        self.dinov2 = load_features("facebook/dinov2-small")
        vars(self.dinov2)["size"] = 98
        self.references = self._references(data)

    def _references(self, data: Data) -> dict[str, Statistics]:
        """Of a random 8,000 images, of which DINOv2 sees every second. They are cached."""
        key = files.digest(self.classifier.fingerprint, data.fingerprint().contents, data.space.codec.image_shape)
        path = files.cache_folder("statistics") / f"judges_{key}.safetensors"
        if stored := files.read_tensors(path):
            features = stored[0]
        else:
            images = torch.cat([batch.x for _, batch in data.shares(500, 8000, spread=True) if batch])
            features = self._features(images, images[::2])
            files.write_tensors(path, features)
        return {name: _statistics(each) for name, each in features.items()}

    @torch.no_grad()
    def _features(self, images: Tensor, fewer: Tensor) -> dict[str, Tensor]:
        features = {"classifier": torch.cat([self.classifier.measure(batch)[0] for batch in images.split(100)])}
        with backend.autocast():
            features["DINOv2"] = torch.cat([self.dinov2.measure(batch)[0] for batch in fewer.split(50)])
        return features

    def __call__(self, images: Tensor) -> dict[str, float]:
        """Each network's distance, for uint8 images."""
        features = self._features(images, images[:1000])
        return {name: frechet_distance(_statistics(each), self.references[name]) for name, each in features.items()}


def _statistics(features: Tensor) -> Statistics:
    features = features.cpu().double()
    return Statistics(features.mean(dim=0), features.T.cov())


def sample(loaded: pretrained.Pretrained, num: int, asked: Sampling, inputs: Data | None = None) -> Tensor:
    sampling = generate.resolve(loaded.model, loaded.space, asked)
    rounds = generate.image_batches(Request(loaded.model, loaded.space, sampling, num, inputs=inputs), batch_size=50)
    return torch.cat([images for images, _ in rounds])


@backend.command
def main() -> None:
    def score(
        runs: tyro.conf.Positional[list[Path]],
        classifier: str,
        num: int = 4000,
        steps: int | None = None,
        data: str | None = None,
    ) -> None:
        for run in runs:
            loaded = pretrained.load(run)
            training = source_conditions(loaded.space, data)
            distances = Judges(classifier, training)(sample(loaded, num, Sampling(steps), training))
            print(f"{run}:", ", ".join(f"{name} {distance:.2f}" for name, distance in distances.items()), flush=True)

    backend.connect()
    tyro.cli(score, use_underscores=True, description=__doc__)


if __name__ == "__main__":
    main()
