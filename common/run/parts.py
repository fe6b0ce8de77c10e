"""A run's models and optimizers: one update of them, and the files of a checkpoint that they become."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from common import backend, lora
from common.backend.sharding import CANNOT_SHARD, can_shard, local, total_norm
from common.errors import UserError
from common.optim import EMA, MaskedOptimizer

MAIN_PARTS = ("model", "ema")  # the keywords of the model that is sampled from


class Parts:
    """The models, EMAs and optimizers that a script gives to `Run`, by their keywords.

    Each part has the file `<name>.safetensors`. Any torch optimizer's state is keyed `<parameter>.<slot>`. Where two of
    an optimizer's parameters have one name, each in its own part, they become `<part>/<parameter>`.
    """

    def __init__(self, parts: Mapping[str, nn.Module | EMA | Optimizer], accelerator: Accelerator) -> None:
        self.optimizers = {name: _unwrapped(part) for name, part in parts.items() if isinstance(part, Optimizer)}
        self.modules: dict[str, nn.Module] = {
            name: part.model if isinstance(part, EMA) else accelerator.unwrap_model(part, keep_torch_compile=False)
            for name, part in parts.items()
            if not isinstance(part, Optimizer)
        }
        self.models = [part for part in parts.values() if not isinstance(part, EMA | Optimizer)]  # still wrapped
        self.replicated = [part for part in self.models if isinstance(part, DistributedDataParallel)]
        self.emas = [part for part in parts.values() if isinstance(part, EMA)]
        self.sharded = can_shard(accelerator)
        # What --lora has frozen is stored once, and serves the EMA too.
        self.frozen = lora.frozen_names(self.modules["model"]) if "model" in self.modules else set()
        if self.sharded:
            if self.frozen:
                raise UserError(CANNOT_SHARD.format("--lora shares the frozen weights with the EMA"))
            accelerator.shard(self.optimizers.values())
            for ema in self.emas:
                ema.follow_shards()
        self.parameter_names = {name: self._name_parameters(name) for name in self.optimizers}

    def _name_parameters(self, optimizer: str) -> dict[Tensor, str]:
        """Give each parameter of an optimizer the name that its state is stored under."""
        owners = {p: (part, name) for part, module in self.modules.items() for name, p in module.named_parameters()}
        trained = [p for group in self.optimizers[optimizer].param_groups for p in group["params"]]
        if lost := [p for p in trained if p not in owners and p.requires_grad]:
            raise UserError(
                f"{optimizer} trains a parameter of shape {tuple(lost[0].shape)} that no checkpoint would hold. "
                "Put it in a module, and give that to Run under a keyword of its own."
            )
        owners = {p: owners[p] for p in trained if p in owners}
        uses = Counter(name for _, name in owners.values())
        return {p: name if uses[name] == 1 else f"{part}/{name}" for p, (part, name) in owners.items()}

    def name_of(self, optimizer: Optimizer) -> str:
        return next(name for name, known in self.optimizers.items() if known is _unwrapped(optimizer))

    def count_parameters(self) -> int:
        """Count the parameters of the part named `model`, or else of the first module."""
        model = self.modules.get("model", next(iter(self.modules.values())))
        return sum(p.numel() for p in model.parameters())

    def synchronize(self) -> None:
        """Give every replica the first one's weights and buffers."""
        for module in self.modules.values():
            backend.broadcast_weights(module)
        for ddp in self.replicated:
            backend.between_updates(ddp)

    def gather_emas(self) -> None:
        for ema in self.emas:
            ema.gather()

    def pack(self) -> tuple[dict[str, Mapping[str, Tensor]], dict[str, bytes]]:
        """Return each part's tensors, and JSON files for the rest of the optimizers' state."""
        self.gather_emas()
        tensors: dict[str, Mapping[str, Tensor]] = {name: module.state_dict() for name, module in self.modules.items()}
        if self.frozen:
            for name in MAIN_PARTS:
                tensors[name] = {key: value for key, value in tensors[name].items() if key not in self.frozen}
        json_files = {}
        for name, optimizer in self.optimizers.items():
            slots = {
                f"{self.parameter_names[name][parameter]}.{slot}": value
                for parameter, state in optimizer.state.items()
                for slot, value in state.items()
            }
            tensors[name] = {key: value for key, value in slots.items() if isinstance(value, Tensor)}
            others = {key: value for key, value in slots.items() if not isinstance(value, Tensor)}
            json_files[f"{name}.json"] = json.dumps({"class": type(optimizer).__name__, "values": others}).encode()
        return tensors, json_files


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


class Updater:
    """Updates one optimizer on any backend, and skips non-finite gradients without waiting for the device."""

    def __init__(self, optimizer: Optimizer, scaler: Any, max_norm: float) -> None:
        self.optimizer = optimizer
        self.scaler = scaler
        self.max_norm = max_norm
        self.count = 0  # of updates since this process started
        self.lr = 0.0  # the learning rate of the last one
        self._failures: Tensor | None = None  # skipped updates, on the device: [in a row, since they were last read]

    def step(self, lr: float) -> Tensor:
        """Average, unscale and clip the gradients, and apply them. Return their norm."""
        optimizer = self.optimizer
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        backend.average_gradients(gradients)
        if self.scaler is not None:
            self.scaler.unscale_(optimizer)
            self.scaler.update()
        norm = total_norm(gradients)
        finite = norm.isfinite()
        divisor = (norm / self.max_norm).clamp_min(1) if self.max_norm else torch.ones_like(norm)
        for group in optimizer.param_groups:
            group["lr"] = lr
        if isinstance(optimizer, MaskedOptimizer):
            optimizer.step(divisor=divisor, finite=finite)
        elif finite:  # any other optimizer costs one read from the device per step
            torch._foreach_div_(local(gradients), divisor)
            optimizer.step()
        optimizer.zero_grad()

        if self._failures is None:
            self._failures = torch.zeros(2).to(norm.device)
        streak, total = self._failures.unbind()
        self._failures = torch.stack([torch.where(finite, 0.0, streak + 1), total + (~finite).float()])
        self.count += 1
        self.lr = lr
        return norm

    def read_failures(self) -> tuple[int, int]:
        """Return how many of the latest updates in a row were skipped, and how many in all since the last call."""
        if self._failures is None:
            return 0, 0
        streak, total = self._failures.cpu().tolist()
        self._failures = torch.tensor([streak, 0.0]).to(self._failures.device)
        return int(streak), int(total)
