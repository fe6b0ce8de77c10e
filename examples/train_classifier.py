"""Train a small convolutional classifier: the supervised twin of the generative loops, on the same `common/`.

Its run serves as --features, which gives a quick offline score for any labelled data.

    python examples/train_classifier.py
    python -m common.eval_fid runs/dit --features runs/classifier
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it runs from a clone, uninstalled

from common import EMA, Checkpoint, Run, exact_mean, hold_out, learning_rate, make_optimizer, open_data
from common.backend import command, inference, start, tune
from common.config import ImageConfig, RunConfig, ValidationConfig, parse
from common.errors import UserError
from common.interfaces import Space
from common.layers import binned


@dataclass(kw_only=True)
class Config(ValidationConfig, ImageConfig, RunConfig):
    eval_every: int = 500
    max_steps: int = 1500
    lr: float = 4e-3
    weight_decay: float = 0.05


class Classifier(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(space.shape[0], 32, 4, stride=2, padding=1), nn.GroupNorm(4, 32), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(before, after, 3, stride, padding=1), nn.GroupNorm(4, after), nn.ReLU())
            for before, after, stride in ((32, 32, 1), (32, 64, 2), (64, 64, 1))
        )
        self.hidden = nn.ModuleList([nn.Linear(64 * 4 * 4, 128)])  # in a list, so that Muon takes it
        self.class_head = nn.Linear(128, space.num_classes)

    def features(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        pooled = binned(binned(x, 4, dim=2), 4, dim=3)
        return F.relu(self.hidden[0](pooled.flatten(1)))

    def forward(self, x: Tensor) -> Tensor:
        return self.class_head(self.features(x))


def load(checkpoint: Checkpoint) -> Classifier:
    """How `--features` rebuilds this script's model."""
    return checkpoint.restore(Classifier(checkpoint.space))


@command
def main() -> None:
    cfg = parse(Config)
    accelerator = start(cfg)
    data = open_data(cfg)
    if data.space.num_classes < 2:
        raise UserError(f"{data.name} has no classes to learn. Give --data with labels, or a folder for each class.")
    data, validation = hold_out(cfg, data)
    if validation and not validation.space.classes:
        raise UserError(f"{validation.name} has no classes to measure accuracy on. Give --val_data with labels.")

    model = Classifier(data.space).to(accelerator.device)
    ema, optimizer = EMA(model, cfg.ema_decay), make_optimizer(model, cfg)
    tune(model.blocks, cfg)
    model = accelerator.prepare(model)
    run = Run(cfg, accelerator, data, model=model, ema=ema, optimizer=optimizer)  # resumes if it can

    for step in run.steps():
        for batch, _ in run.microbatches(data):
            with accelerator.accumulate(model):
                loss = F.cross_entropy(model(batch.x), batch.labels)
                accelerator.backward(loss)
            run.log(loss=loss)
        run.update(optimizer, lr=learning_rate(step, cfg))
        ema.update(step)
        if validation and run.due(cfg.eval_every):
            with inference():
                is_right = (ema.model(batch.x).argmax(dim=1) == batch.labels for batch in validation.batches(256))
                accuracy = float(exact_mean(is_right))
            run.report(best="val_error", val_accuracy=accuracy, val_error=1 - accuracy)


if __name__ == "__main__":
    main()
