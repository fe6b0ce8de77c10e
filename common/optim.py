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

from common.backend import compiled, scalar, takes_graphs
from common.backend.sharding import is_sharded, local, sharded_like, share_out, whole
from common.config import RunConfig
from common.errors import notice

M = TypeVar("M", bound=nn.Module)
_DECAY_SHARE = 0.4  # of a 'wsd' run
_WORTH_COMPILING = 10**7  # values in one of Muon's stacks


def learning_rate(step: int, cfg: RunConfig) -> float:
    """The rate of update number `step`, counted from 1."""
    rate = _scheduled(step, cfg)
    since, before = cfg.warm_again or (0, rate)
    if since < step < since + cfg.warmup_steps and rate > before:
        return before + (rate - before) * (step - since) / cfg.warmup_steps
    return rate


def _scheduled(step: int, cfg: RunConfig) -> float:
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    done, total = step - cfg.warmup_steps - 1, max(1, cfg.max_steps - cfg.warmup_steps)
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


def make_optimizer(
    model: nn.Module,
    cfg: RunConfig,
    adamw: Iterable[nn.Module] = (),
    *,
    muon: Iterable[Tensor] | None = None,
    faster: Mapping[nn.Module, float] | None = None,
) -> torch.optim.Optimizer:
    """Muon trains the matrices in `muon`, and AdamW the rest, with each module in `faster` at that many times its rate.

    Unless told, Muon takes the linear layers inside any ModuleList, except those named 'modulation' or in `adamw`.
    """
    factors = {p: factor for module, factor in (faster or {}).items() for p in module.parameters()}
    spared = {p for module in adamw for p in module.parameters()} | factors.keys()
    matrices = (_listed_matrices(model) if muon is None else muon) if cfg.optimizer == "muon" else ()
    hidden = {p for p in matrices if p.requires_grad and p not in spared}
    if hidden:
        places = (re.sub(r"\.\d+\..*", "", name) for name, p in model.named_parameters() if p in hidden)
        notice(f"Muon trains {len(hidden)} matrices, in {', '.join(dict.fromkeys(places))}. AdamW trains the rest.")
    groups, adamw_factor = defaultdict(list), cfg.adamw_factor if hidden else 1.0
    for parameter in model.parameters():
        if parameter.requires_grad:
            factor = factors.get(parameter, 1.0)
            decay = cfg.weight_decay / factor if parameter.ndim >= 2 else 0.0  # a higher rate decays no faster
            groups[parameter in hidden, parameter.ndim >= 2, decay, factor * adamw_factor].append(parameter)
    return MaskedOptimizer(
        [
            {"params": parameters, "muon": muon, "weight_decay": decay, "adamw_factor": factor}
            for (muon, _, decay, factor), parameters in groups.items()
        ],
        {
            "lr": cfg.lr, "betas": (cfg.beta1, cfg.beta2), "eps": 1e-8, "amsgrad": cfg.optimizer == "amsgrad",
            "bf16": cfg.mixed_precision == "bf16", "compile": bool(cfg.compile), "momentum": cfg.momentum,
            "graphs": takes_graphs(model, cfg),
        },
    )  # fmt: skip


def _listed_matrices(model: nn.Module) -> list[Tensor]:
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers = (named for each in lists for named in each.named_modules())
    return [layer.weight for name, layer in layers if isinstance(layer, nn.Linear) and "modulation" not in name]


class MaskedOptimizer(torch.optim.Optimizer):
    """Muon and AdamW. `step` divides the gradients by `divisor`, and changes nothing where `finite` is false."""

    @torch.no_grad()
    def step(self, closure: None = None, *, divisor: Tensor | None = None, finite: Tensor | None = None) -> None:  # type: ignore[override]
        device = self.param_groups[0]["params"][0].device
        divisor = torch.ones((), device=device) if divisor is None else divisor
        finite = torch.ones((), dtype=torch.bool, device=device) if finite is None else finite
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
        for p in parameters:
            if name not in self.state[p]:
                # Made on the host, or XLA would compile one graph for the first step and another for the rest.
                zeros = sharded_like(p, torch.zeros(() if name == "step" else p.shape, dtype=p.dtype))
                self.state[p][name] = zeros.to(p.device)
        return local(self.state[p][name] for p in parameters)

    def _muon(self, parameters: list[Any], group: dict[str, Any], divisor: Tensor, finite: Tensor) -> None:
        lr = scalar(group["lr"], finite.device) * finite.float()  # 0 masks the update
        kind = torch.bfloat16 if group["bf16"] else parameters[0].dtype
        kept = 1 - lr * group["weight_decay"] if group["weight_decay"] else None
        by_shape = defaultdict(list)
        for p in parameters:
            by_shape[p.shape, is_sharded(p)].append(p)
        for weights in by_shape.values():  # matrices of one shape go through as one stack
            large = group["graphs"] or (group["compile"] and len(weights) * weights[0].numel() >= _WORTH_COMPILING)
            look_ahead, orthogonalize, descend = _muon_stages(large, group["graphs"])
            gradients, averages = local(p.grad for p in weights), self._slots(weights, "momentum")
            direction = look_ahead(gradients, averages, divisor, finite, group["momentum"], kind)
            size = lr * 0.2 * math.sqrt(max(weights[0].shape))  # of AdamW's typical update, so one rate serves both
            descend(local(weights), share_out(orthogonalize, direction, weights[0]), size, kept)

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
        """For XLA and mps, which have no fused kernel that can skip an update."""
        on, (beta1, beta2) = finite.float(), group["betas"]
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
    gradients: list[Tensor], averages: list[Tensor], divisor: Tensor, finite: Tensor, momentum: float, kind: torch.dtype
) -> Tensor:
    """Update the gradients' moving averages, and return Nesterov's direction, as one stack."""
    G = torch.where(finite, torch.stack(gradients).div_(divisor), 0.0)
    M = torch.stack(averages).lerp_(G, (1 - momentum) * finite.float())
    torch._foreach_copy_(averages, M.unbind())
    return G.lerp_(M, momentum).to(kind)


def _orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of a stack of matrices towards 1, by five Newton-Schulz steps.

    A step is x <- Q x, with Q = a + b A + c A A and A = x x^T. The next A is then Q A Q, so for an oblong x, several
    steps are cheaper on the small squares alone. Rounding errors grow meanwhile, so A is made afresh in between.
    """
    a, b, c = 3.4445, -4.7750, 2.0315  # each step takes a singular value s to a s + b s^3 + c s^5
    x = F.hardshrink(x, 1e-15)  # a dead unit's momentum decays to denormals, which are slow on a CPU
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-7)  # now every s is at most 1
    tall = x.shape[1] > x.shape[2]
    x = x.mT if tall else x  # so that A is the smaller Gram matrix
    for steps in (2, 3) if x.shape[2] >= 2 * x.shape[1] else (1,) * 5:
        A, factors = x @ x.mT, []
        for left in reversed(range(steps)):
            Q = torch.baddbmm(A, A, A, beta=b, alpha=c)
            Q.diagonal(dim1=1, dim2=2).add_(a)
            factors.append(Q)
            A = Q @ A @ Q if left else A
        x = functools.reduce(lambda product, Q: Q @ product, factors) @ x
    return x.mT if tall else x


def _descend(weights: list[Tensor], U: Tensor, size: Tensor, kept: Tensor | None) -> None:
    if kept is not None:
        torch._foreach_mul_(weights, kept)
    torch._foreach_sub_(weights, (U.to(weights[0].dtype, memory_format=torch.contiguous_format) * size).unbind())


@functools.cache
def _muon_stages(compile: bool, graphs: bool) -> list[Any]:
    """A CUDA graph cannot write to its inputs, as the first and the last do."""
    if not compile:
        return [_look_ahead, _orthogonalize, _descend]
    return [compiled(_look_ahead), compiled(_orthogonalize, graphs), compiled(_descend)]


class EMA(Generic[M]):
    """`model` is a frozen copy that follows the original. Make it once the original is on its device.

    The decay at step t is min(limit, (1 - 1/t)^power). It starts at 0 and its horizon grows in proportion to the
    step, about t / power, so a short run never averages in its initial weights.

    If the original is sharded, so is the average, except from `gather` to the next `scatter`. `Run` calls those.
    """

    def __init__(self, model: M, decay: float, power: float = 17.0) -> None:
        frozen = getattr(model, "frozen", ())  # by `add_lora`: these are shared, and not averaged
        shared = {id(p): p for name, p in model.named_parameters() if name in frozen}
        self.model: M = copy.deepcopy(model, dict(shared)).eval().requires_grad_(False)
        self.decay, self.power, self.updates = decay, power, 0
        self._sources: list[Tensor] = [p for p in model.parameters() if id(p) not in shared]
        self._averages: list[Tensor] = [p for p in self.model.parameters() if id(p) not in shared]
        self._sharded = self._scattered = False
        stored = model.state_dict().keys()
        self._source, self._buffers = model, [name for name, _ in model.named_buffers() if name in stored]

    def decay_at(self, step: int) -> float:
        return min(self.decay, (1 - 1 / step) ** self.power)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Call after update number `step`, counted from 1."""
        self.updates += 1
        self.scatter()
        averages, sources = local(self._averages), local(self._sources)
        weight = scalar(1 - self.decay_at(step), self._sources[0].device)
        if isinstance(weight, float):
            torch._foreach_lerp_(averages, sources, weight)
        else:
            for average, source in zip(averages, sources, strict=True):
                average.add_((source - average) * weight)
        for name in self._buffers:
            self.model.get_buffer(name).copy_(self._source.get_buffer(name))

    def follow_shards(self) -> None:
        """Take up the original's new parameters, once it may have been sharded."""
        self._sources = list(self._source.parameters())
        self._sharded = any(map(is_sharded, self._sources))
        for module in self.model.modules() if self._sharded else ():  # for a loss that calls the average
            module.register_forward_pre_hook(lambda *_: self.gather())

    def scatter(self) -> None:
        if self._sharded and not self._scattered:
            self._scattered, weights = True, list(self.model.parameters())
            self._averages = [sharded_like(source, p.data) for source, p in zip(self._sources, weights, strict=True)]
            for p in weights:
                p.data = p.new_empty(0)

    def gather(self) -> None:
        if self._scattered:
            self._scattered = False
            for p, average in zip(self.model.parameters(), self._averages, strict=True):
                p.data = whole(average)
