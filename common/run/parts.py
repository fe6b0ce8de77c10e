"""A run's models and optimizers, to and from the files of a checkpoint."""

import json
from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from common import files
from common.checkpoint.reading import Checkpoint, mismatch, read_tensors
from common.ema import EMA
from common.errors import UserError, notice
from common.interfaces import Space
from common.run.folder import refusal


def bare(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


class Parts:
    """Each part has the file `<name>.safetensors`. Any torch optimizer's state is keyed `<parameter>.<slot>`."""

    def __init__(self, parts: Mapping[str, nn.Module | EMA | Optimizer], accelerator: Accelerator) -> None:
        self.optimizers = {name: bare(part) for name, part in parts.items() if isinstance(part, Optimizer)}
        self.modules: dict[str, nn.Module] = {
            name: part.model if isinstance(part, EMA) else accelerator.unwrap_model(part, keep_torch_compile=False)
            for name, part in parts.items()
            if not isinstance(part, Optimizer)
        }
        self._names: dict[Tensor, str] = {p: name for m in self.modules.values() for name, p in m.named_parameters()}

    def size(self) -> int:
        """The main model's number of parameters."""
        return sum(p.numel() for p in self.modules.get("model", next(iter(self.modules.values()))).parameters())

    def pack(self) -> tuple[dict[str, Mapping[str, Tensor]], dict[str, bytes]]:
        """Each part's tensors, and JSON files for the rest of the optimizers' state."""
        tensors: dict[str, Mapping[str, Tensor]] = {name: module.state_dict() for name, module in self.modules.items()}
        texts = {}
        for name, optimizer in self.optimizers.items():
            slots = {f"{self._names[p]}.{k}": v for p, state in optimizer.state.items() for k, v in state.items()}
            tensors[name] = {key: value for key, value in slots.items() if isinstance(value, Tensor)}
            plain = {key: value for key, value in slots.items() if not isinstance(value, Tensor)}
            texts[f"{name}.json"] = json.dumps({"class": type(optimizer).__name__, "values": plain}).encode()
        return tensors, texts

    def restore(self, saved: Checkpoint, same_optimizer: bool) -> list[str]:
        """Load everything, and return the names of the optimizers that had to start afresh."""
        for name, module in self.modules.items():
            if f"{name}.safetensors" not in saved.config["files"]:
                raise refusal(saved, f"the script (its checkpoint has no {name})")
            weights = read_tensors(saved.path / f"{name}.safetensors")
            if difference := mismatch(module, weights):
                raise refusal(saved, f"the model ({difference})")
            module.load_state_dict(weights)
        afresh = []
        for name, optimizer in self.optimizers.items():
            plain = files.read_json(saved.path / f"{name}.json")
            if same_optimizer and plain["class"] == type(optimizer).__name__:
                self._restore_slots(optimizer, read_tensors(saved.path / f"{name}.safetensors") | plain["values"])
            else:
                afresh.append(name)
        return afresh

    def _restore_slots(self, optimizer: Optimizer, slots: Mapping[str, Any]) -> None:
        """The state alone: hyperparameters come from the current settings."""
        own = {self._names[p]: (p, group) for group in optimizer.param_groups for p in group["params"]}
        for key, value in slots.items():
            name, slot = key.rsplit(".", 1)
            if name not in own:  # frozen since
                continue
            parameter, group = own[name]
            on_host = slot == "step" and not (group.get("fused") or group.get("capturable") or "muon" in group)
            if isinstance(value, Tensor):
                value = value.to("cpu" if on_host else parameter.device, copy=True)
            optimizer.state[parameter][slot] = value

    def initialize(self, source: Checkpoint, space: Space) -> None:
        """--init_from: load every tensor that still fits. Those named for labels or classes need the same classes."""
        same_classes = source.config["space"]["classes"] == space.classes
        for part, module in self.modules.items():
            file = source.weights_file if part in ("model", "ema") else source.path / f"{part}.safetensors"
            if part not in ("model", "ema") and not file.exists():
                notice(f"{source.path} has no {part}, which starts afresh.")
                continue
            stored, own = read_tensors(file), module.state_dict()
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
            module.load_state_dict(fitting, strict=False)
            if part != "ema":
                reset = [name for name in own if name not in fitting]
                notice(f"Initialised {part} from {file}." + (f" Reset: {', '.join(reset)}." if reset else ""))
