"""--lora: a frozen network, with low-rank adapters on its blocks' linear layers (Hu et al., arXiv 2106.09685)."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)
_BASE, _DOWN, _UP = ".base_layer", ".lora_A.default.weight", ".lora_B.default.weight"
_ROWS, _NULL, _TABLE = "label_embedding.rows", "label_embedding.null", "label_embedding.weight"


def add_lora(model: Network, rank: int, fresh: Collection[str] = ()) -> Network:
    """Train only adapters in `model.blocks`, the classes' rows and `fresh`. The EMA and `Run` then hold just those."""
    model.requires_grad_(False)
    for name, layer in list(model.get_submodule("blocks").named_modules(prefix="blocks")):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, _Adapted(layer, rank))
    model.label_embedding = _Classes(model.get_parameter(_TABLE).detach())
    for name, parameter in model.named_parameters():
        if plain_name(name) in fresh:
            parameter.requires_grad_(True)
    vars(model)["frozen"] = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return model


def plain_name(name: str) -> str:
    """A tensor's name in the network without adapters."""
    return name.replace(_BASE, "")


def merged(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a network with adapters, as those of one without."""
    plain = {plain_name(name): value for name, value in weights.items() if ".lora_" not in name}
    for layer in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
        plain[f"{layer}.weight"] = plain[f"{layer}.weight"] + weights[layer + _UP] @ weights[layer + _DOWN]
    plain[_TABLE] = torch.cat([plain.pop(_ROWS), plain.pop(_NULL)])
    return plain


def unmerged(plain: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The other way, with the adapters of `like`, which change nothing before they are trained."""
    found = {**plain, _ROWS: plain[_TABLE][:-1], _NULL: plain[_TABLE][-1:]}
    return {name: found.get(plain_name(name), value) for name, value in like.items()}


class _Adapted(nn.Module):
    """With the names and the start of peft's layer, whose passes over the output cost most of what freezing saves."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base_layer, self.in_features, self.out_features = layer, layer.in_features, layer.out_features
        down, up = nn.Linear(layer.in_features, rank, bias=False), nn.Linear(rank, layer.out_features, bias=False)
        down.reset_parameters()  # a second draw, as peft makes, so that a seed gives the same start
        nn.init.zeros_(up.weight)
        self.lora_A, self.lora_B = (nn.ModuleDict({"default": each.to(layer.weight.device)}) for each in (down, up))

    def forward(self, x: Tensor) -> Tensor:
        down, up = (self.get_parameter(f"lora_{side}.default.weight") for side in "AB")
        weight = self.base_layer.weight + (up @ down).detach()
        return _WithAdapterGradients.apply(F.linear(x, weight, self.base_layer.bias), x.detach(), down, up)


class _WithAdapterGradients(torch.autograd.Function):
    """y itself, which is x (W + B A)^T. Its gradient reaches A and B through thin products, never one of W's size."""

    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(x, down, up)
        return y.view_as(y)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        dy = gradients[0].flatten(0, -2)
        x, down, up = (each.to(dy.dtype).flatten(0, -2) for each in context.saved_tensors)
        return gradients[0], None, (dy @ up).T @ x, dy.T @ (x @ down.T)


class _Classes(nn.Module):
    """A table of labels, whose null class stays as it is."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.rows, self.null = nn.Parameter(table[:-1].clone()), nn.Parameter(table[-1:].clone(), requires_grad=False)

    def forward(self, labels: Tensor) -> Tensor:
        return F.embedding(labels, torch.cat([self.rows, self.null]))
