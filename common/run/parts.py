"""A run's models and optimizers, to and from the files of a checkpoint."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from common import files
from common.backend.sharding import ShardingAccelerator, sharded_like
from common.checkpoint.reading import Checkpoint, mismatch
from common.ema import EMA
from common.errors import UserError, notice
from common.interfaces import Space
from common.run.origin import refusal


def bare(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _load(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = module.state_dict()
    module.load_state_dict({name: sharded_like(own[name], value) for name, value in weights.items()}, strict=False)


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
        self.emas = [part for part in parts.values() if isinstance(part, EMA)]
        self.sharded = isinstance(accelerator, ShardingAccelerator)
        if isinstance(accelerator, ShardingAccelerator):
            accelerator.shard(self.optimizers.values())
            for ema in self.emas:
                ema.follow_shards()
        self._names = {name: self._name_parameters(name) for name in self.optimizers}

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
        texts = {}
        for name, optimizer in self.optimizers.items():
            slots = {f"{self._names[name][p]}.{k}": v for p, state in optimizer.state.items() for k, v in state.items()}
            tensors[name] = {key: value for key, value in slots.items() if isinstance(value, Tensor)}
            plain = {key: value for key, value in slots.items() if not isinstance(value, Tensor)}
            texts[f"{name}.json"] = json.dumps({"class": type(optimizer).__name__, "values": plain}).encode()
        return tensors, texts

    def restore_modules(self, saved: Checkpoint) -> None:
        self.gather_emas()
        for name, module in self.modules.items():
            if f"{name}.safetensors" not in saved.config["files"]:
                raise refusal(saved, f"the script (its checkpoint has no {name})")
            weights = saved.read(f"{name}.safetensors")
            if difference := mismatch(module, weights):
                raise refusal(saved, f"the model ({difference})")
            _load(module, weights)

    def restore_optimizers(self, saved: Checkpoint, same_kind: bool) -> list[str]:
        """Returns what had to start afresh, in words."""
        afresh = []
        for name, optimizer in self.optimizers.items():
            if not all((saved.path / f"{name}{suffix}").is_file() for suffix in (".json", ".safetensors")):
                raise UserError(
                    f"{saved.path} lacks the files of {name}, so it cannot be resumed. To train on from its weights, "
                    f"give another --output_dir and --init_from {shlex.quote(str(saved.path))}."
                )
            optimizer.state.clear()
            plain = files.read_json(saved.path / f"{name}.json")
            if not same_kind or plain.get("class") != type(optimizer).__name__:
                afresh.append(f"the kind of {name}, so its state starts afresh")
            elif unused := self._restore_slots(name, saved.read(f"{name}.safetensors") | plain["values"]):
                afresh.append(f"the parameters of {name}: the stored state of {', '.join(sorted(unused))} is not used")
        return afresh

    def _restore_slots(self, part: str, slots: Mapping[str, Any]) -> set[str]:
        """The state alone: hyperparameters come from the current settings. Returns the names that found no place."""
        optimizer, names, unused = self.optimizers[part], self._names[part], set()
        own = {names.get(p): (p, group) for group in optimizer.param_groups for p in group["params"]}
        for key, value in slots.items():
            name, slot = key.rsplit(".", 1)
            if name not in own:
                unused.add(name)
                continue
            parameter, group = own[name]
            on_host = slot == "step" and not (group.get("fused") or group.get("capturable") or "muon" in group)
            if isinstance(value, Tensor):
                value = sharded_like(parameter, value).to("cpu" if on_host else parameter.device, copy=True)
            optimizer.state[parameter][slot] = value
        return unused

    def initialize(self, source: Checkpoint, space: Space) -> None:
        """--init_from: load every tensor that still fits. Those named for labels or classes need the same classes."""
        same_classes = source.config["space"]["classes"] == space.classes
        for part, module in self.modules.items():
            file = source.weights_file if part in ("model", "ema") else source.path / f"{part}.safetensors"
            if part not in ("model", "ema") and not file.exists():
                notice(f"{source.path} has no {part}, which starts afresh.")
                continue
            stored, own = source.read(file.name), module.state_dict()
            fitting = {
                name: value
                for name, value in stored.items()
                if name in own and own[name].shape == value.shape
                if same_classes or not ("label" in name or "class" in name)
            }
            if 2 * len(fitting) < len(own) and part in ("model", "ema"):
                raise UserError(
                    f"--init_from {source.path} is another model ({mismatch(module, stored)}). "
                    f"It was made by {source.config['script']}: use the same script, --model and --recipe."
                )
            _load(module, fitting)
            if part != "ema":
                lists = {"Reset": own.keys() - fitting.keys(), "Left out": stored.keys() - own.keys()}
                details = "".join(f" {what}: {', '.join(sorted(names))}." for what, names in lists.items() if names)
                notice(f"Initialised {part} from {file}.{details}")
        notice("The optimizer's state, the schedule and the step count start afresh.")
