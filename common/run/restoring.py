"""Loading a checkpoint into a run's models and optimizers: all of it for a resume, or what fits for --init_from."""

import shlex
from collections.abc import Mapping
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
from common.run.changes import refusal
from common.run.parts import Parts

_LABELS = "label_embedding.weight"


def _load(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = module.state_dict()
    module.load_state_dict({name: sharded_like(own[name], value) for name, value in weights.items()}, strict=False)


def restore_modules(parts: Parts, saved: Checkpoint) -> list[str]:
    """Returns what had to start afresh, in words: a part that a flag has added, such as --augment's."""
    parts.gather_emas()
    afresh = []
    for name, module in parts.modules.items():
        if f"{name}.safetensors" not in saved.config["files"]:
            if name in ("model", "ema"):
                raise refusal(saved, f"the script (its checkpoint has no {name})")
            afresh.append(f"the {name} is new, and starts afresh")
            continue
        weights = saved.read(f"{name}.safetensors")
        weights |= saved.read_frozen() if parts.frozen and name in ("model", "ema") else {}
        if difference := mismatch(module, weights):
            raise refusal(saved, f"the model ({difference})")
        _load(module, weights)
    return afresh


def restore_optimizers(parts: Parts, saved: Checkpoint, same_kind: bool) -> list[str]:
    """Returns what had to start afresh, in words."""
    afresh = []
    for name, optimizer in parts.optimizers.items():
        if not all((saved.path / f"{name}{suffix}").is_file() for suffix in (".json", ".safetensors")):
            raise UserError(
                f"{saved.path} lacks the files of {name}, so it cannot be resumed. To train on from its weights, "
                f"give another --output_dir and --init_from {shlex.quote(str(saved.path))}."
            )
        optimizer.state.clear()
        plain = files.read_json(saved.path / f"{name}.json")
        if not same_kind or plain.get("class") != type(optimizer).__name__:
            afresh.append(f"the kind of {name}, so its state starts afresh")
        elif unused := _restore_slots(parts, name, saved.read(f"{name}.safetensors") | plain["values"]):
            afresh.append(f"the parameters of {name}: the stored state of {', '.join(sorted(unused))} is not used")
    return afresh


def _restore_slots(parts: Parts, part: str, slots: Mapping[str, Any]) -> set[str]:
    """The state alone: hyperparameters come from the current settings. Returns the names that found no place."""
    optimizer, names, unused = parts.optimizers[part], parts.names[part], set()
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


def _has_null(weights: Mapping[str, Tensor], classes: list[str]) -> bool:
    return len(weights.get(_LABELS, ())) == len(classes) + 1


def _fitting(
    stored: Mapping[str, Tensor], own: Mapping[str, Tensor], known: list[str], classes: list[str]
) -> dict[str, Tensor]:
    """What a model of `classes` takes from one of the `known` classes. A new class starts as the null class."""
    fitting = {
        name: value
        for name, value in stored.items()
        if name in own and own[name].shape == value.shape
        if known == classes or not ("label" in name or "class" in name)
    }
    if known != classes and _has_null(stored, known) and _has_null(own, classes):
        rows = [-1 if row is None else row for row in known_rows(classes, known)]
        fitting[_LABELS] = stored[_LABELS][[*rows, -1]]
    return fitting


def fresh_tensors(cfg: RunConfig, model: nn.Module, space: Space) -> set[str]:
    """The names of the tensors of `model` that --lora must train: those that --init_from does not give.

    If the samples are encoded otherwise than the source's, all that lies outside the blocks must learn to read them.
    """
    own = model.state_dict()
    newest = backend.on_main(lambda: checkpoint.latest(Path(cfg.output_dir), resuming=True))
    if cfg.branch_from and not newest:
        newest = pretrained.locate(cfg.branch_from, "--branch_from")
    if newest:
        return set(map(lora.plain_name, Checkpoint(newest).read("model.safetensors"))) & set(own)  # as the run began
    if not cfg.init_from:
        return set()
    source = pretrained.open_checkpoint(cfg.init_from, "--init_from")
    known, codec = source.config["space"]["classes"], source.config["space"]["codec"]
    fresh = own.keys() - _fitting(source.read_weights(), own, known, space.classes).keys()
    if any(codec.get(key) != space.codec.describe().get(key) for key in ("kind", "autoencoder")):
        fresh |= {name for name in own if not name.startswith("blocks.")}
    return fresh


def _describe_classes(known: list[str], classes: list[str]) -> str:
    new = [name for name, row in zip(classes, known_rows(classes, known), strict=True) if row is None]
    rest = f" For the other {len(new):,}, such as {new[0]!r}, each starts as a copy of the null class." if new else ""
    return f"The source knows {len(classes) - len(new):,} of the {len(classes):,} classes, which keep their rows.{rest}"


def initialize(parts: Parts, source: Checkpoint, space: Space) -> None:
    """--init_from: load every tensor that still fits, and the row of each class that the source knows."""
    known = source.config["space"]["classes"]
    for part, module in parts.modules.items():
        file = source.weights_file if part in ("model", "ema") else source.path / f"{part}.safetensors"
        if part not in ("model", "ema") and not file.exists():
            notice(f"{source.path} has no {part}, which starts afresh.")
            continue
        adapted = bool(parts.frozen) and part in ("model", "ema")
        stored = source.read_weights() if part in ("model", "ema") else source.read(file.name)
        own = lora.merged(module.state_dict()) if adapted else module.state_dict()
        fitting = _fitting(stored, own, known, space.classes)
        if part != "ema" and space.classes and known != space.classes and _LABELS in fitting:
            notice(_describe_classes(known, space.classes))
        if 2 * len(fitting) < len(own) and part in ("model", "ema"):
            raise UserError(
                f"--init_from {source.path} is another model ({mismatch(module, stored)}). "
                f"It was made by {source.config['script']}: use the same script, --model and --recipe."
            )
        if adapted and (stuck := set(map(lora.plain_name, parts.frozen)) & (own.keys() - fitting.keys())):
            raise UserError(
                f"--lora would freeze {min(stuck)}, which starts afresh and so would never learn. In the script, "
                "give add_lora the third argument common.fresh_tensors(cfg, model, data.space)."
            )
        _load(module, lora.unmerged(own | fitting, module.state_dict()) if adapted else fitting)
        if part != "ema":
            lists = {"Reset": own.keys() - fitting.keys(), "Left out": stored.keys() - own.keys()}
            details = "".join(f" {what}: {', '.join(sorted(names))}." for what, names in lists.items() if names)
            notice(f"Initialised {part} from {file}.{details}")
    notice("The optimizer's state, the schedule and the step count start afresh.")
