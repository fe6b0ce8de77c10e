"""What a run is made from, and whether a command continues the same run. That is decided before anything is written."""

import dataclasses
import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common import backend, checkpoint, files, pretrained, privacy
from common.checkpoint import Checkpoint, scripts
from common.codecs import Fields
from common.config import LAUNCH, RunConfig, former
from common.data.base import Data
from common.errors import UserError
from common.interfaces import Input, Space

REPORTED = ("val_data", "fid_ref", "features")  # these decide a run's scores, and not its weights


class Provenance:
    """What a run is made from: its space, any real data, and its inputs. `described` goes into each checkpoint."""

    def __init__(self, space: Space, data: Data | None, inputs: Sequence[Input]) -> None:
        self.space = space
        self.data = data
        self.inputs = inputs
        fingerprints = {each.flag: each.fingerprint for each in inputs if each.fingerprint}
        fingerprints |= {f"{each.flag} settings": each.settings for each in inputs if each.settings}
        if space.text:
            fingerprints["text_encoder settings"] = space.text.settings_digest()
        self.reported = {name: fingerprints.pop(name) for name in list(fingerprints) if name.split()[0] in REPORTED}
        self.described: dict[str, Any] = {"identity": fingerprints}
        if data:
            contents = backend.on_main(data.annotated).contents
            self.described["data"] = {"size": data.size, "fingerprint": contents}
            if data.space.source:  # a student's may be other data than its teacher's
                source = dataclasses.replace(data.space.source, fingerprint=contents.get("samples"))
                self.space = dataclasses.replace(space, source=source)
        self.described["space"] = checkpoint.describe_space(self.space)


def is_branching() -> bool:
    """Whether this command starts a run from --branch_from."""
    return backend.job.run.past != backend.job.run.path


# A change to one of these leaves a finished run's weights what they would have been.
_REPORTS = {
    "log_every", "sample_every", "save_every", "keep", "keep_every", "log_with", "eval_every", "val_data", "fid_every",
    "fid_num", "fid_ref", "features", "inception_file", "chosen",
}  # fmt: skip
# These are compared by what they hold.
PLACES = {
    "data", "vae", "init_from", "branch_from", "teacher", "student", "pairs", "text_encoder", "condition_data",
    "metadata",
}  # fmt: skip


def refusal(saved: Checkpoint, change: str, remedy: str = "") -> UserError:
    if is_branching():
        return UserError(
            f"Cannot branch from {saved.path}, because this has changed: {change}. {remedy}Undo the change, or "
            "fine-tune its weights with --init_from."
        )
    return UserError(
        f"Cannot resume {saved.path}, because this has changed: {change}. Nothing was touched. {remedy}Undo the "
        f"change, or give another --output_dir. To fine-tune there, add --init_from {shlex.quote(str(saved.path))}."
    )


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def settings_of(cfg: RunConfig) -> dict[str, Any]:
    """As a run's folder stores them."""
    return privacy.without_secrets(_as_json(dataclasses.asdict(cfg)))


def decisive(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that decide a run's weights."""
    return {name: value for name, value in settings.items() if name not in (*LAUNCH, *_REPORTS, "num_processes")}


def check(cfg: RunConfig, provenance: Provenance, script: Path, saved: Checkpoint) -> tuple[list[str], bool]:
    """Refuse a change that would make this another run. Returns the others in words, and whether the data is new."""
    before, now = _as_json(former(type(cfg))) | saved.config["settings"], settings_of(cfg)
    changed = {n: f"--{n} {before[n]!r} -> {now[n]!r}" for n in now if before.get(n, now[n]) != now[n]}
    _keep_units(provenance, saved)
    refused = [changed[name] for name in cfg.FIXED if name in changed] + _space_changes(provenance, saved, changed)

    old, new = saved.config["identity"], provenance.described["identity"]
    for flag in sorted({name.split()[0] for name in new if old.get(name, new[name]) != new[name]}):
        refused.append(f"what --{flag} holds" + _aside(changed, *{flag, "pairs", "guidance", "teacher_steps"}))
    for flag in (old.keys() ^ new.keys()) & changed.keys() - {"teacher", "pairs"}:  # either may stand for the other
        if not (before[flag] and now[flag]):  # it was dropped or added
            refused.append(changed[flag])
    if "init_from" in changed and cfg.init_from and not _same_start(cfg, saved):
        refused.append(changed["init_from"])
    if refused:
        raise refusal(saved, "; ".join(refused))
    if "branch_from" in changed and _is_same_place(before["branch_from"], cfg.branch_from):
        del changed["branch_from"]
    elif "branch_from" in cfg.typed and not is_branching():
        raise UserError(f"--branch_from starts a new run, and {cfg.output_dir} holds one. Give another --output_dir.")

    other_data = _other_data(provenance, saved, changed) if provenance.data else ""
    if other_data and not cfg.new_data:
        raise refusal(saved, other_data, "If this is the data that the run should go on with, add --new_data. ")
    if scripts.edited_since(saved.config, script):
        changed["its text"] = f"the text of {script.name}"
        changed |= {name: f"--{name} is new, at {now[name]!r}" for name in saved.lacking(type(cfg))}
    harmless = {*LAUNCH, *_REPORTS, *PLACES, *new.keys() & old.keys()}
    if saved.step >= cfg.max_steps and (futile := [changed[name] for name in changed if name not in harmless]):
        raise UserError(
            f"{saved.path} has no steps left, so this would have no effect: {'; '.join(futile)}. Nothing was "
            "touched. For a new run, give another --output_dir. To extend this one, raise --max_steps."
        )
    untold = ("stop_at", "output_dir", "config", "new_data", "chosen")
    told = [text for name, text in changed.items() if name not in untold]
    return [*told, *filter(None, [other_data])], bool(other_data)


def _is_same_place(one: str, other: str) -> bool:
    return bool(one and other) and Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _keep_units(provenance: Provenance, saved: Checkpoint) -> None:
    """Arrays are standardised as they were at the run's start."""
    stored, codec = saved.config["space"]["codec"], provenance.space.codec
    if isinstance(codec, Fields) and (stored["shape"], stored.get("axes")) == (list(codec.shape), codec.axes):
        codec.set_units(stored["mean"], stored["std"])
        provenance.described["space"] = checkpoint.describe_space(provenance.space)


def _space_changes(provenance: Provenance, saved: Checkpoint, changed: Mapping[str, str]) -> list[str]:
    old, new, found = saved.config["space"], _as_json(provenance.described["space"]), []
    if old["codec"] != new["codec"]:
        differences = [
            f"{key} {old['codec'].get(key)} -> {new['codec'].get(key)}"
            for key in sorted(old["codec"].keys() | new["codec"].keys())
            if old["codec"].get(key) != new["codec"].get(key)
        ]
        flags = _aside(changed, "data", "resolution", "channels", "vae", "kspace", "seq_len", "teacher", "pairs")
        found.append(f"the data's shape or encoding, with {', '.join(differences)}{flags}")
    if old.get("text", {}).get("digest") != new.get("text", {}).get("digest"):
        found.append("what --text_encoder holds" + _aside(changed, "text_encoder"))
    if old.get("partner") != new.get("partner"):
        found.append("the conditioning images' shape, by --condition_data" + _aside(changed, "condition_data"))
    if old["classes"] != new["classes"]:
        old_names, new_names = (f"{len(side['classes'])} {side['classes'][:4]}" for side in (old, new))
        found.append(f"the classes, by --data or --conditional ({old_names} -> {new_names})")
    return found


def _same_start(cfg: RunConfig, saved: Checkpoint) -> bool:
    """Whether --init_from names, at another path, the weights that the run began with."""
    if "init_from" not in saved.config["state"]:
        return False
    source = pretrained.open_checkpoint(cfg.init_from, "--init_from")
    return files.digest_contents([source.weights_file]) == saved.config["state"]["init_from"]


def _other_data(provenance: Provenance, saved: Checkpoint, changed: Mapping[str, str]) -> str:
    """In words, what makes it other data than the run had."""
    before, now = saved.config.get("data", {}), provenance.described["data"]
    old, new = before.get("fingerprint", {}), now["fingerprint"]
    flags = _aside(changed, "data", "condition_data", "caption_column", "label_column", "metadata")
    if before.get("size") and now["size"] and before["size"] != now["size"]:
        return f"what --data holds, from {before['size']:,} samples to {now['size']:,}{flags}"
    if old.get("samples", new.get("samples")) != new.get("samples"):
        return f"what --data holds{flags}"
    if kinds := [kind for kind in new if old.get(kind, new[kind]) != new[kind]]:
        return (
            f"the {' and '.join(kinds)} of --{'condition_data' if kinds == ['conditioning images'] else 'data'}{flags}"
        )
    if new and not old and "data" in changed:
        return f"{changed['data']}, and the checkpoint has no fingerprint to tell whether it is the same data"
    return "; ".join(changed[flag] for flag in ("value_range", "condition_kind") if flag in changed)


def _aside(changed: Mapping[str, str], *flags: str) -> str:
    texts = [changed[flag] for flag in flags if flag in changed]
    return f" ({', '.join(texts)})" if texts else ""
