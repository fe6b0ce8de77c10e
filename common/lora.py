"""--lora: a frozen network, with low-rank adapters on its blocks' linear layers (Hu et al., arXiv 2106.09685)."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)

# An adapted layer's tensors have peft's names.
_BASE = ".base_layer"
_DOWN = ".lora_A.default.weight"
_UP = ".lora_B.default.weight"

# With adapters, the table of label embeddings is split into the classes' rows and the null class's.
_TABLE = "label_embedding.weight"
_ROWS = "label_embedding.rows"
_NULL = "label_embedding.null"


def add_lora(model: Network, rank: int, fresh: Collection[str] = ()) -> Network:
    """Freezes a model in place, and adds LoRA adapters of that `rank` to the linear layers of `model.blocks`.

    The adapters, the classes' embeddings and the tensors named in `fresh` train. The EMA and `Run` hold just those.
    """
    model.requires_grad_(False)
    for name, layer in list(model.get_submodule("blocks").named_modules(prefix="blocks")):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, _Adapted(layer, rank))
    model.label_embedding = _Classes(model.get_parameter(_TABLE).detach())
    for name, parameter in model.named_parameters():
        if plain_name(name) in fresh:
            parameter.requires_grad_(True)
    return model


def frozen_names(model: nn.Module) -> set[str]:
    """Returns the names of the parameters that `add_lora` has frozen, which are none in a model without adapters."""
    if not any(isinstance(child, _Classes) for child in model.children()):
        return set()
    return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}


def plain_name(name: str) -> str:
    """Returns the name that a tensor has in the network without adapters."""
    return name.replace(_BASE, "")


def merged(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Folds the adapters into the weights, W + B A, and returns those of a network without adapters."""
    plain = {plain_name(name): value for name, value in weights.items() if ".lora_" not in name}
    for layer in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
        plain[f"{layer}.weight"] = plain[f"{layer}.weight"] + weights[layer + _UP] @ weights[layer + _DOWN]
    plain[_TABLE] = torch.cat([plain.pop(_ROWS), plain.pop(_NULL)])
    return plain


def unmerged(plain: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns `plain` weights with the adapters of `like`, which change nothing before they are trained."""
    weights = {**plain, _ROWS: plain[_TABLE][:-1], _NULL: plain[_TABLE][-1:]}
    return {name: weights.get(plain_name(name), value) for name, value in like.items()}


class _Adapted(nn.Module):
    """A linear layer with an adapter, named and initialised as peft's is.

    peft's own layer makes extra passes over the output, which cost most of what freezing saves.
    """

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base_layer = layer
        self.in_features, self.out_features = layer.in_features, layer.out_features
        down = nn.Linear(layer.in_features, rank, bias=False)
        up = nn.Linear(rank, layer.out_features, bias=False)
        down.reset_parameters()  # peft initialises it twice, so this makes a seed give the same start
        nn.init.zeros_(up.weight)
        self.lora_A = nn.ModuleDict({"default": down.to(layer.weight.device)})
        self.lora_B = nn.ModuleDict({"default": up.to(layer.weight.device)})

    def forward(self, x: Tensor) -> Tensor:
        down, up = (self.get_parameter(f"lora_{side}.default.weight") for side in "AB")
        weight = self.base_layer.weight + (up @ down).detach()
        return _WithAdapterGradients.apply(F.linear(x, weight, self.base_layer.bias), x.detach(), down, up)


class _WithAdapterGradients(torch.autograd.Function):
    """Passes on y = x (W + B A)^T, and sends its gradient to A and B through thin products, never one of W's size."""

    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(x, down, up)
        return y.view_as(y)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        dy = gradients[0].flatten(0, -2)
        x, down, up = (tensor.to(dy.dtype).flatten(0, -2) for tensor in context.saved_tensors)
        return gradients[0], None, (dy @ up).T @ x, dy.T @ (x @ down.T)


class _Classes(nn.Module):
    """Embeds labels by a table in which the classes' rows train and the null class's stays frozen."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.rows = nn.Parameter(table[:-1].clone())
        self.null = nn.Parameter(table[-1:].clone(), requires_grad=False)

    def forward(self, labels: Tensor) -> Tensor:
        return F.embedding(labels, torch.cat([self.rows, self.null]))
