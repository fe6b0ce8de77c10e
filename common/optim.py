"""Updating weights: learning-rate schedules, Muon with AdamW, and the EMA. None of it reads from the device."""

import copy
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw as adamw_step

from common.backend import compiled, scalar, uses_cuda_graphs
from common.backend.sharding import is_sharded, local, sharded_like, share_out, whole
from common.config import RunConfig
from common.errors import notice
from common.lora import frozen_names

M = TypeVar("M", bound=nn.Module)
_DECAY_SHARE = 0.4  # the share of a 'wsd' run in which the learning rate decays
_WORTH_COMPILING = 10**7  # a stack of Muon's matrices with fewer values is not compiled


# -------------------------------------------------------------------------------------------------------- learning rate


def learning_rate(step: int, cfg: RunConfig) -> float:
    """Returns the learning rate of update number `step`, counted from 1."""
    lr = _scheduled(step, cfg)
    if cfg.warm_again:  # a resume made the run longer, which raised the schedule, so it warms up again
        since, lr_before = cfg.warm_again
        if since < step < since + cfg.warmup_steps and lr > lr_before:
            return lr_before + (lr - lr_before) * (step - since) / cfg.warmup_steps
    return lr


def _scheduled(step: int, cfg: RunConfig) -> float:
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    done = step - cfg.warmup_steps - 1
    total = max(1, cfg.max_steps - cfg.warmup_steps)
    period = cfg.lr_period or math.ceil(total / 3)
    if cfg.lr_schedule == "step":
        return max(cfg.min_lr, cfg.lr * cfg.lr_factor ** (done // period))
    height = {
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * done / total)) / 2,
        "linear": 1 - done / total,
        "restarts": (1 + math.cos(math.pi * (done % period) / period)) / 2,
        "wsd": min(1.0, (1 - done / total) / _DECAY_SHARE),
    }[cfg.lr_schedule]
    return cfg.min_lr + (cfg.lr - cfg.min_lr) * height


# ------------------------------------------------------------------------------------------------------- Muon and AdamW


def make_optimizer(
    model: nn.Module,
    cfg: RunConfig,
    adamw: Iterable[nn.Module] = (),
    *,
    muon: Iterable[Tensor] | None = None,
    faster: Mapping[nn.Module, float] | None = None,
) -> torch.optim.Optimizer:
    """Makes the optimizer that `cfg` asks for: AdamW, or Muon for the hidden matrices with AdamW for the rest.

    `muon` lists Muon's matrices. Unset, they are those of the linear layers inside any ModuleList, except layers named
    'modulation' or inside `adamw`. AdamW trains each module in `faster` at that many times its learning rate.
    """
    factors = {p: factor for module, factor in (faster or {}).items() for p in module.parameters()}
    spared = {p for module in adamw for p in module.parameters()} | factors.keys()
    hidden: set[Tensor] = set()
    if cfg.optimizer == "muon":
        matrices = _listed_matrices(model) if muon is None else muon
        hidden = {p for p in matrices if p.requires_grad and p not in spared}
    if hidden:
        owners = (re.sub(r"\.\d+\..*", "", name) for name, p in model.named_parameters() if p in hidden)
        notice(f"Muon trains {len(hidden)} matrices, in {', '.join(dict.fromkeys(owners))}. AdamW trains the rest.")

    adamw_factor = cfg.adamw_factor if hidden else 1.0
    by_settings = defaultdict(list)
    for p in model.parameters():
        if p.requires_grad:
            factor = factors.get(p, 1.0)
            decay = cfg.weight_decay / factor if p.ndim >= 2 else 0.0  # a higher learning rate decays no faster
            by_settings[p in hidden, p.ndim >= 2, decay, factor * adamw_factor].append(p)
    groups = [
        {"params": parameters, "muon": is_muon, "weight_decay": decay, "adamw_factor": factor}
        for (is_muon, _, decay, factor), parameters in by_settings.items()
    ]
    defaults = {
        "lr": cfg.lr,
        "betas": (cfg.beta1, cfg.beta2),
        "eps": 1e-8,
        "amsgrad": cfg.optimizer == "amsgrad",
        "bf16": cfg.mixed_precision == "bf16",
        "compile": bool(cfg.compile),
        "momentum": cfg.momentum,
        "graphs": uses_cuda_graphs(model, cfg),
    }
    return MaskedOptimizer(groups, defaults)


def _listed_matrices(model: nn.Module) -> list[Tensor]:
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers = (named for blocks in lists for named in blocks.named_modules())
    return [layer.weight for name, layer in layers if isinstance(layer, nn.Linear) and "modulation" not in name]


class MaskedOptimizer(torch.optim.Optimizer):
    """Runs Muon and AdamW. `step` divides the gradients by `divisor`, and changes nothing if `finite` is false."""

    @torch.no_grad()
    def step(self, closure: None = None, *, divisor: Tensor | None = None, finite: Tensor | None = None) -> None:  # type: ignore[override]
        device = self.param_groups[0]["params"][0].device
        if divisor is None:
            divisor = torch.ones((), device=device)
        if finite is None:
            finite = torch.ones((), dtype=torch.bool, device=device)
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            if group["muon"]:
                self._muon(parameters, group, divisor, finite)
            elif device.type in ("cpu", "cuda"):
                self._fused_adamw(parameters, group, divisor, finite)
            else:
                self._plain_adamw(parameters, group, divisor, finite)

    def _slots(self, parameters: list[Any], name: str) -> list[Tensor]:
        """Returns this process's shard of each parameter's state of that name, which starts as zeros."""
        for p in parameters:
            if name not in self.state[p]:
                # Made on the host, or XLA would compile one graph for the first step and another for the rest.
                zeros = sharded_like(p, torch.zeros(() if name == "step" else p.shape, dtype=p.dtype))
                self.state[p][name] = zeros.to(p.device)
        return local(self.state[p][name] for p in parameters)

    def _muon(self, parameters: list[Any], group: dict[str, Any], divisor: Tensor, finite: Tensor) -> None:
        """Takes W <- (1 - lr * weight_decay) W - size * orthogonalize(Nesterov's momentum)."""
        lr = scalar(group["lr"], finite.device) * finite.float()  # 0 masks the update
        dtype = torch.bfloat16 if group["bf16"] else parameters[0].dtype
        shrink = 1 - lr * group["weight_decay"] if group["weight_decay"] else None
        by_shape = defaultdict(list)
        for p in parameters:
            by_shape[p.shape, is_sharded(p)].append(p)
        for weights in by_shape.values():  # matrices of one shape go through as one stack
            is_large = len(weights) * weights[0].numel() >= _WORTH_COMPILING
            compile = group["graphs"] or (group["compile"] and is_large)
            look_ahead, orthogonalize, descend = _muon_stages(compile, group["graphs"])
            gradients = local(p.grad for p in weights)
            averages = self._slots(weights, "momentum")
            direction = look_ahead(gradients, averages, divisor, finite, group["momentum"], dtype)
            # This is the size of AdamW's typical update, so that one learning rate serves both.
            size = lr * 0.2 * math.sqrt(max(weights[0].shape))
            descend(local(weights), share_out(orthogonalize, direction, weights[0]), size, shrink)

    def _fused_adamw(self, parameters: list[Any], group: dict[str, Any], divisor: Tensor, finite: Tensor) -> None:
        adamw_step(
            local(parameters), local(p.grad for p in parameters),
            self._slots(parameters, "exp_avg"), self._slots(parameters, "exp_avg_sq"),
            self._slots(parameters, "max_exp_avg_sq") if group["amsgrad"] else [], self._slots(parameters, "step"),
            fused=True, grad_scale=divisor, found_inf=(~finite).float(), amsgrad=group["amsgrad"], maximize=False,
            beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"] * group["adamw_factor"],
            weight_decay=group["weight_decay"], eps=group["eps"],
        )  # fmt: skip

    def _plain_adamw(self, parameters: list[Any], group: dict[str, Any], divisor: Tensor, finite: Tensor) -> None:
        """Takes AdamW's step on XLA and mps, which have no fused kernel that can skip an update."""
        on = finite.float()  # 0 masks the update
        beta1, beta2 = group["betas"]
        lr = scalar(group["lr"] * group["adamw_factor"], on.device) * on
        for p in parameters:
            mean, square, step = (self._slots([p], name)[0] for name in ("exp_avg", "exp_avg_sq", "step"))
            weight, gradient = local([p, p.grad])
            gradient = torch.where(finite, gradient / divisor, 0.0)
            count = step.add_(on).clamp_min(1)
            mean.add_((gradient - mean) * ((1 - beta1) * on))
            square.add_((gradient * gradient - square) * ((1 - beta2) * on))
            if group["amsgrad"]:
                largest = self._slots([p], "max_exp_avg_sq")[0]
                square = largest.copy_(torch.maximum(largest, square))
            size = (square / -torch.expm1(count * math.log(beta2 or 1e-30))).sqrt() + group["eps"]
            change = mean / size / -torch.expm1(count * math.log(beta1 or 1e-30))
            weight.sub_(lr * (change + group["weight_decay"] * weight))


def _look_ahead(
    gradients: list[Tensor],
    averages: list[Tensor],
    divisor: Tensor,
    finite: Tensor,
    momentum: float,
    dtype: torch.dtype,
) -> Tensor:
    """Updates the gradients' moving averages, and returns Nesterov's direction, as one stack."""
    G = torch.where(finite, torch.stack(gradients).div_(divisor), 0.0)
    M = torch.stack(averages).lerp_(G, (1 - momentum) * finite.float())
    torch._foreach_copy_(averages, M.unbind())
    return G.lerp_(M, momentum).to(dtype)


def _orthogonalize(x: Tensor) -> Tensor:
    """Pushes the singular values of a stack of matrices towards 1, by five Newton-Schulz steps.

    A step is x <- Q x, with Q = a + b A + c A A and A = x x^T. The next A is then Q A Q, so for an oblong x, several
    steps are cheaper on the small squares alone. Rounding errors grow meanwhile, so A is made afresh in between.
    """
    a, b, c = 3.4445, -4.7750, 2.0315  # each step takes a singular value s to a s + b s^3 + c s^5
    x = F.hardshrink(x, 1e-15)  # a dead unit's momentum decays to denormals, which are slow on a CPU
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-7)  # now every s is at most 1
    tall = x.shape[1] > x.shape[2]
    if tall:
        x = x.mT  # so that A is the smaller Gram matrix
    is_oblong = x.shape[2] >= 2 * x.shape[1]
    rounds = (2, 3) if is_oblong else (1, 1, 1, 1, 1)  # the steps that are taken from each fresh A
    for steps in rounds:
        A = x @ x.mT
        factors = []
        for left in reversed(range(steps)):
            Q = torch.baddbmm(A, A, A, beta=b, alpha=c)
            Q.diagonal(dim1=1, dim2=2).add_(a)
            factors.append(Q)
            if left:
                A = Q @ A @ Q
        x = functools.reduce(lambda product, Q: Q @ product, factors) @ x
    return x.mT if tall else x


def _descend(weights: list[Tensor], U: Tensor, size: Tensor, shrink: Tensor | None) -> None:
    if shrink is not None:
        torch._foreach_mul_(weights, shrink)
    torch._foreach_sub_(weights, (U.to(weights[0].dtype, memory_format=torch.contiguous_format) * size).unbind())


@functools.cache
def _muon_stages(compile: bool, graphs: bool) -> list[Any]:
    """Returns the three stages of an update. Only the second can be a CUDA graph: the others write to their inputs."""
    if not compile:
        return [_look_ahead, _orthogonalize, _descend]
    return [compiled(_look_ahead), compiled(_orthogonalize, graphs), compiled(_descend)]


# ------------------------------------------------------------------------------------------------------------------ EMA


class EMA(Generic[M]):
    """Keeps an exponential moving average of a model's weights in `self.model`, a frozen copy of it.

    Make it once the original is on its device. The decay at step t is min(decay, (1 - 1/t)^power). It starts at 0 and
    its horizon grows in proportion to the step, about t / power, so a short run never averages in its initial weights.

    If the original is sharded, so is the average, except from `gather` to the next `scatter`. `Run` calls those.
    """

    def __init__(self, model: M, decay: float, power: float = 17.0) -> None:
        frozen = frozen_names(model)  # with LoRA, these are shared and not averaged
        shared = {id(p): p for name, p in model.named_parameters() if name in frozen}
        self.model: M = copy.deepcopy(model, dict(shared)).eval().requires_grad_(False)
        self.decay = decay
        self.power = power
        self.updates = 0
        self._sources: list[Tensor] = [p for p in model.parameters() if id(p) not in shared]
        self._averages: list[Tensor] = [p for p in self.model.parameters() if id(p) not in shared]
        self._sharded = self._scattered = False
        stored = model.state_dict().keys()
        self._source = model
        self._buffers = [name for name, _ in model.named_buffers() if name in stored]

    def decay_at(self, step: int) -> float:
        return min(self.decay, (1 - 1 / step) ** self.power)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Averages in the original's weights. Call it after update number `step`, counted from 1."""
        self.updates += 1
        self.scatter()
        averages = local(self._averages)
        sources = local(self._sources)
        weight = scalar(1 - self.decay_at(step), self._sources[0].device)
        if isinstance(weight, float):
            torch._foreach_lerp_(averages, sources, weight)
        else:
            for average, source in zip(averages, sources, strict=True):
                average.add_((source - average) * weight)
        for name in self._buffers:
            self.model.get_buffer(name).copy_(self._source.get_buffer(name))

    def follow_shards(self) -> None:
        """Takes up the original's new parameters, once it may have been sharded."""
        self._sources = list(self._source.parameters())
        self._sharded = any(map(is_sharded, self._sources))
        if self._sharded:
            for module in self.model.modules():  # for a loss that calls the average
                module.register_forward_pre_hook(lambda *_: self.gather())

    def scatter(self) -> None:
        """Keeps only this process's shard of the average, if the original is sharded."""
        if self._sharded and not self._scattered:
            self._scattered = True
            weights = list(self.model.parameters())
            self._averages = [sharded_like(source, p.data) for source, p in zip(self._sources, weights, strict=True)]
            for p in weights:
                p.data = p.new_empty(0)

    def gather(self) -> None:
        """Makes `self.model` whole again. Every process must call it."""
        if self._scattered:
            self._scattered = False
            for p, average in zip(self.model.parameters(), self._averages, strict=True):
                p.data = whole(average)
