"""A run's models and optimizers, and the files of a checkpoint that they become."""

import json
from collections import Counter
from collections.abc import Mapping

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from common.backend.sharding import CANNOT, can_shard
from common.ema import EMA
from common.errors import UserError


def bare(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


class Parts:
    """Each part has the file `<name>.safetensors`. Any torch optimizer's state is keyed `<parameter>.<slot>`.

    Where two of an optimizer's parameters have one name, each in its own part, they become `<part>/<parameter>`.
    """

    def __init__(self, parts: Mapping[str, nn.Module | EMA | Optimizer], accelerator: Accelerator) -> None:
        self.optimizers = {name: bare(part) for name, part in parts.items() if isinstance(part, Optimizer)}
        self.modules: dict[str, nn.Module] = {
            name: part.model if isinstance(part, EMA) else accelerator.unwrap_model(part, keep_torch_compile=False)
            for name, part in parts.items()
            if not isinstance(part, Optimizer)
        }
        self.replicated = [part for part in parts.values() if isinstance(part, DistributedDataParallel)]
        self.emas = [part for part in parts.values() if isinstance(part, EMA)]
        self.sharded = can_shard(accelerator)
        self.frozen: set[str] = getattr(self.modules.get("model"), "frozen", set())  # stored once, for the EMA too
        if can_shard(accelerator):
            if self.frozen:
                raise UserError(CANNOT.format("--lora shares the frozen weights with the EMA"))
            accelerator.shard(self.optimizers.values())
            for ema in self.emas:
                ema.follow_shards()
        self.names = {name: self._name_parameters(name) for name in self.optimizers}

    def _name_parameters(self, optimizer: str) -> dict[Tensor, str]:
        places = {p: (part, name) for part, module in self.modules.items() for name, p in module.named_parameters()}
        own = [p for group in self.optimizers[optimizer].param_groups for p in group["params"]]
        if lost := [p for p in own if p not in places and p.requires_grad]:
            raise UserError(
                f"{optimizer} trains a parameter of shape {tuple(lost[0].shape)} that no checkpoint would hold. "
                "Put it in a module, and give that to Run under a keyword of its own."
            )
        places = {p: places[p] for p in own if p in places}
        uses = Counter(name for _, name in places.values())
        return {p: name if uses[name] == 1 else f"{part}/{name}" for p, (part, name) in places.items()}

    def size(self) -> int:
        """The main model's number of parameters."""
        return sum(p.numel() for p in self.modules.get("model", next(iter(self.modules.values()))).parameters())

    def gather_emas(self) -> None:
        for ema in self.emas:
            ema.gather()

    def pack(self) -> tuple[dict[str, Mapping[str, Tensor]], dict[str, bytes]]:
        """Each part's tensors, and JSON files for the rest of the optimizers' state."""
        self.gather_emas()
        tensors: dict[str, Mapping[str, Tensor]] = {name: module.state_dict() for name, module in self.modules.items()}
        for name in ("model", "ema") if self.frozen else ():
            tensors[name] = {key: value for key, value in tensors[name].items() if key not in self.frozen}
        texts = {}
        for name, optimizer in self.optimizers.items():
            slots = {f"{self.names[name][p]}.{k}": v for p, state in optimizer.state.items() for k, v in state.items()}
            tensors[name] = {key: value for key, value in slots.items() if isinstance(value, Tensor)}
            plain = {key: value for key, value in slots.items() if not isinstance(value, Tensor)}
            texts[f"{name}.json"] = json.dumps({"class": type(optimizer).__name__, "values": plain}).encode()
        return tensors, texts
