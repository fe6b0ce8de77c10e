"""Loading a checkpoint into a run's models and optimizers: all of it for a resume, or what fits for --init_from."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common import backend, checkpoint, files, lora, pretrained
from common.backend.sharding import sharded_like
from common.checkpoint.reading import Checkpoint, mismatch
from common.config import RunConfig
from common.data.recorded import known_rows
from common.errors import UserError, notice
from common.interfaces import Space
from common.run.parts import MAIN_PARTS, Parts

_LABEL_EMBEDDING = "label_embedding.weight"


# ------------------------------------------------------------------------------------------------- a resume or a branch


def restore_modules(parts: Parts, saved: Checkpoint, refusal: Callable[[str], UserError]) -> list[str]:
    """Load each module's weights. Return what starts afresh, in words: a part that a flag such as --augment has added.

    `refusal` makes the error for a change that the weights cannot follow.
    """
    parts.gather_emas()
    afresh = []
    for name, module in parts.modules.items():
        if f"{name}.safetensors" not in saved.config["files"]:
            if name in MAIN_PARTS:
                raise refusal(f"the script (its checkpoint has no {name})")
            afresh.append(f"the {name} is new, and starts afresh")
            continue
        weights = saved.read(f"{name}.safetensors")
        if parts.frozen and name in MAIN_PARTS:
            weights |= saved.read_frozen()
        if difference := mismatch(module, weights):
            raise refusal(f"the model ({difference})")
        _load(module, weights)
    return afresh


def restore_optimizers(parts: Parts, saved: Checkpoint, same_kind: bool) -> list[str]:
    """Load each optimizer's state, if --optimizer is still of the `same_kind`. Return what starts afresh, in words."""
    afresh = []
    for name, optimizer in parts.optimizers.items():
        if not all((saved.path / f"{name}{suffix}").is_file() for suffix in (".json", ".safetensors")):
            raise UserError(
                f"{saved.path} lacks the files of {name}, so it cannot be resumed. To train on from its weights, "
                f"give another --output_dir and --init_from {shlex.quote(str(saved.path))}."
            )
        optimizer.state.clear()
        metadata = files.read_json(saved.path / f"{name}.json")
        if not same_kind or metadata.get("class") != type(optimizer).__name__:
            afresh.append(f"the kind of {name}, so its state starts afresh")
            continue
        slots = saved.read(f"{name}.safetensors") | metadata["values"]
        if unused := _restore_slots(parts, name, slots):
            afresh.append(f"the parameters of {name}: the stored state of {', '.join(sorted(unused))} is not used")
    return afresh


def _restore_slots(parts: Parts, part: str, slots: Mapping[str, Any]) -> set[str]:
    """Load an optimizer's state, and return the stored parameters that it lacks. Its hyperparameters stay as set."""
    optimizer = parts.optimizers[part]
    names = parts.parameter_names[part]
    by_name = {names.get(p): (p, group) for group in optimizer.param_groups for p in group["params"]}
    unused = set()
    for key, value in slots.items():
        name, slot = key.rsplit(".", 1)
        if name not in by_name:
            unused.add(name)
            continue
        parameter, group = by_name[name]
        counts_on_device = group.get("fused") or group.get("capturable") or "muon" in group
        device = "cpu" if slot == "step" and not counts_on_device else parameter.device
        if isinstance(value, Tensor):
            value = sharded_like(parameter, value).to(device, copy=True)
        optimizer.state[parameter][slot] = value
    return unused


def _load(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    current = module.state_dict()
    module.load_state_dict({name: sharded_like(current[name], value) for name, value in weights.items()}, strict=False)


# ---------------------------------------------------------------------------------------------------------- --init_from


def initialize(parts: Parts, source: Checkpoint, space: Space) -> None:
    """Load every tensor of `source` that still fits, and the row of each class that it knows."""
    source_classes = source.config["space"]["classes"]
    for part, module in parts.modules.items():
        is_main = part in MAIN_PARTS
        file = source.weights_file if is_main else source.path / f"{part}.safetensors"
        if not is_main and not file.exists():
            notice(f"{source.path} has no {part}, which starts afresh.")
            continue
        has_adapters = is_main and bool(parts.frozen)
        stored = source.read_weights() if is_main else source.read(file.name)
        current = lora.merged(module.state_dict()) if has_adapters else module.state_dict()
        fitting = _fitting(stored, current, source_classes, space.classes)
        reset = current.keys() - fitting.keys()

        if part != "ema" and space.classes and source_classes != space.classes and _LABEL_EMBEDDING in fitting:
            notice(_describe_classes(source_classes, space.classes))
        if is_main and 2 * len(fitting) < len(current):
            raise UserError(
                f"--init_from {source.path} is another model ({mismatch(module, stored)}). "
                f"It was made by {source.config['script']}: use the same script, --model and --recipe."
            )
        if has_adapters:
            _refuse_frozen_among(reset, parts.frozen)
            _load(module, lora.unmerged(current | fitting, module.state_dict()))
        else:
            _load(module, fitting)
        if part != "ema":
            lists = {"Reset": reset, "Left out": stored.keys() - current.keys()}
            details = "".join(f" {what}: {', '.join(sorted(names))}." for what, names in lists.items() if names)
            notice(f"Initialised {part} from {file}.{details}")
    notice("The optimizer's state, the schedule and the step count start afresh.")


def fresh_tensors(cfg: RunConfig, model: nn.Module, space: Space) -> set[str]:
    """Name the tensors of `model` that --lora must train: those that --init_from does not give.

    If the samples are encoded otherwise than the source's, all that lies outside the blocks must learn to read them.
    """
    current = model.state_dict()
    newest = backend.on_main(lambda: checkpoint.latest(Path(cfg.output_dir), resuming=True))
    if cfg.branch_from and not newest:
        newest = pretrained.locate(cfg.branch_from, "--branch_from")
    if newest:  # a run that goes on trains what it began with
        trained = Checkpoint(newest).read("model.safetensors")
        return set(map(lora.plain_name, trained)) & set(current)
    if not cfg.init_from:
        return set()

    source = pretrained.open_checkpoint(cfg.init_from, "--init_from")
    source_space = source.config["space"]
    fresh = current.keys() - _fitting(source.read_weights(), current, source_space["classes"], space.classes).keys()
    if any(source_space["codec"].get(key) != space.codec.describe().get(key) for key in ("kind", "autoencoder")):
        fresh |= {name for name in current if not name.startswith("blocks.")}
    return fresh


def _fitting(
    stored: Mapping[str, Tensor], current: Mapping[str, Tensor], source_classes: list[str], classes: list[str]
) -> dict[str, Tensor]:
    """Pick the `stored` tensors that fit the `current` model. A new class starts as the null class."""
    fitting = {name: value for name, value in stored.items() if name in current and current[name].shape == value.shape}
    if source_classes == classes:
        return fitting
    fitting = {name: value for name, value in fitting.items() if "label" not in name and "class" not in name}
    if _has_null_class(stored, source_classes) and _has_null_class(current, classes):
        null = -1  # the last row
        rows = [null if row is None else row for row in known_rows(classes, source_classes)]
        fitting[_LABEL_EMBEDDING] = stored[_LABEL_EMBEDDING][[*rows, null]]
    return fitting


def _has_null_class(weights: Mapping[str, Tensor], classes: list[str]) -> bool:
    return len(weights.get(_LABEL_EMBEDDING, ())) == len(classes) + 1


def _refuse_frozen_among(reset: set[str], frozen: set[str]) -> None:
    if stuck := reset & set(map(lora.plain_name, frozen)):
        raise UserError(
            f"--lora would freeze {min(stuck)}, which starts afresh and so would never learn. In the script, "
            "give add_lora the third argument common.fresh_tensors(cfg, model, data.space)."
        )


def _describe_classes(source_classes: list[str], classes: list[str]) -> str:
    new = [name for name, row in zip(classes, known_rows(classes, source_classes), strict=True) if row is None]
    text = f"The source knows {len(classes) - len(new):,} of the {len(classes):,} classes, which keep their rows."
    if new:
        text += f" For the other {len(new):,}, such as {new[0]!r}, each starts as a copy of the null class."
    return text
