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

# These flags name an input, which is compared by what it holds and not by where it lies.
INPUT_FLAGS = {
    "data", "vae", "init_from", "branch_from", "teacher", "student", "pairs", "text_encoder", "condition_data",
    "metadata",
}  # fmt: skip
# These name an input that decides a run's scores, and not its weights.
_SCORE_INPUT_FLAGS = ("val_data", "fid_ref", "features")
# A change to one of these leaves a finished run's weights what they would have been.
_REPORTING_FLAGS = {
    "log_every", "sample_every", "save_every", "keep", "keep_every", "log_with", "eval_every", "val_data", "fid_every",
    "fid_num", "fid_ref", "features", "inception_file", "chosen",
}  # fmt: skip
# A change to one of these is not worth a line in the notice of a resume.
_UNANNOUNCED_FLAGS = ("stop_at", "output_dir", "config", "new_data", "chosen")


class Provenance:
    """What a run is made from: its space, any real data, and its inputs. `described` goes into each checkpoint."""

    def __init__(self, space: Space, data: Data | None, inputs: Sequence[Input]) -> None:
        self.space = space
        self.data = data
        self.inputs = inputs

        fingerprints = {given.flag: given.fingerprint for given in inputs if given.fingerprint}
        fingerprints |= {f"{given.flag} settings": given.settings for given in inputs if given.settings}
        if space.text:
            fingerprints["text_encoder settings"] = space.text.settings_digest()
        self.score_inputs = {key: value for key, value in fingerprints.items() if _flag_of(key) in _SCORE_INPUT_FLAGS}
        identity = {key: value for key, value in fingerprints.items() if key not in self.score_inputs}

        self.described: dict[str, Any] = {"identity": identity}
        if data:
            contents = backend.on_main(data.annotated).contents
            self.described["data"] = {"size": data.size, "fingerprint": contents}
            if data.space.source:  # a student may read other data than its teacher did
                source = dataclasses.replace(data.space.source, fingerprint=contents.get("samples"))
                self.space = dataclasses.replace(space, source=source)
        self.described["space"] = checkpoint.describe_space(self.space)

    def keep_units(self, saved: Checkpoint) -> None:
        """Standardise arrays by the mean and std that they had at the run's start."""
        stored = saved.config["space"]["codec"]
        codec = self.space.codec
        if isinstance(codec, Fields) and stored["shape"] == list(codec.shape) and stored.get("axes") == codec.axes:
            codec.set_units(stored["mean"], stored["std"])
            self.described["space"] = checkpoint.describe_space(self.space)


class Changes:
    """How a command differs from the checkpoint that it would go on from, with a method for each kind of change.

    A record that the checkpoint lacks is not compared.
    """

    def __init__(
        self, cfg: RunConfig, provenance: Provenance, script: Path, saved: Checkpoint, is_branch: bool
    ) -> None:
        self.cfg = cfg
        self.provenance = provenance
        self.script = script
        self.saved = saved
        self.is_branch = is_branch
        self.before = _as_json(former(type(cfg))) | saved.config["settings"]
        self.now = settings_of(cfg)
        self.changed_flags = {
            name: f"--{name} {self.before[name]!r} -> {self.now[name]!r}" for name in _differing(self.before, self.now)
        }

    def check(self) -> tuple[list[str], bool]:
        """Refuse a change that would make this another run. Return the others in words, and whether the data is new."""
        if refused := [*self._fixed_flags(), *self._space(), *self._inputs(), *self._initial_weights()]:
            raise self.refusal("; ".join(refused))
        self._check_branch_from()

        data_change = self._data()
        if data_change and not self.cfg.new_data:
            raise self.refusal(data_change, "If this is the data that the run should go on with, add --new_data. ")

        changes = self.changed_flags | self._script()
        if self.saved.step >= self.cfg.max_steps:
            self._refuse_futile(changes)
        accepted = [text for name, text in changes.items() if name not in _UNANNOUNCED_FLAGS]
        if data_change:
            accepted.append(data_change)
        return accepted, bool(data_change)

    def refusal(self, change: str, remedy: str = "") -> UserError:
        """Make the error for a change that the run cannot go on with."""
        path = self.saved.path
        if self.is_branch:
            return UserError(
                f"Cannot branch from {path}, because this has changed: {change}. {remedy}Undo the change, or "
                "fine-tune its weights with --init_from."
            )
        return UserError(
            f"Cannot resume {path}, because this has changed: {change}. Nothing was touched. {remedy}Undo the "
            f"change, or give another --output_dir. To fine-tune there, add --init_from {shlex.quote(str(path))}."
        )

    def _fixed_flags(self) -> list[str]:
        """List the changed settings that give the weights their meaning."""
        return self._among(*self.cfg.FIXED)

    def _space(self) -> list[str]:
        """List the changes to what the model works on: its samples, its conditions and its classes."""
        old = self.saved.config["space"]
        new = _as_json(self.provenance.described["space"])
        changes = []
        if old["codec"] != new["codec"]:
            differences = [
                f"{key} {old['codec'].get(key)} -> {new['codec'].get(key)}"
                for key in sorted(old["codec"].keys() | new["codec"].keys())
                if old["codec"].get(key) != new["codec"].get(key)
            ]
            causes = self._causes("data", "resolution", "channels", "vae", "kspace", "seq_len", "teacher", "pairs")
            changes.append(f"the data's shape or encoding, with {', '.join(differences)}{causes}")
        if old.get("text", {}).get("digest") != new.get("text", {}).get("digest"):
            changes.append("what --text_encoder holds" + self._causes("text_encoder"))
        if old.get("partner") != new.get("partner"):
            changes.append("the conditioning images' shape, by --condition_data" + self._causes("condition_data"))
        if old["classes"] != new["classes"]:
            old_names, new_names = (f"{len(side['classes'])} {side['classes'][:4]}" for side in (old, new))
            changes.append(f"the classes, by --data or --conditional ({old_names} -> {new_names})")
        return changes

    def _inputs(self) -> list[str]:
        """List the inputs, such as a teacher, that hold something else now, or were added or dropped."""
        old = self.saved.config["identity"]
        new = self.provenance.described["identity"]
        changes = [
            f"what --{flag} holds" + self._causes(flag, "pairs", "guidance", "teacher_steps")
            for flag in sorted(set(map(_flag_of, _differing(old, new))))
        ]
        on_one_side = (old.keys() ^ new.keys()) - {"teacher", "pairs"}  # either of those may stand for the other
        for flag in sorted(on_one_side & self.changed_flags.keys()):
            if not self.before[flag] or not self.now[flag]:
                changes.append(self.changed_flags[flag])
        return changes

    def _initial_weights(self) -> list[str]:
        """List a changed --init_from, unless it names the weights that the run began with at another path."""
        if "init_from" not in self.changed_flags or not self.cfg.init_from:
            return []
        state = self.saved.config["state"]
        if "init_from" in state:
            source = pretrained.open_checkpoint(self.cfg.init_from, "--init_from")
            if files.digest_contents([source.weights_file]) == state["init_from"]:
                return []
        return self._among("init_from")

    def _check_branch_from(self) -> None:
        """Refuse a new --branch_from for a run that exists. Another spelling of the same path is no change."""
        if "branch_from" in self.changed_flags and _is_same_path(self.before["branch_from"], self.cfg.branch_from):
            del self.changed_flags["branch_from"]
        elif "branch_from" in self.cfg.typed and not self.is_branch:
            raise UserError(
                f"--branch_from starts a new run, and {self.cfg.output_dir} holds one. Give another --output_dir."
            )

    def _data(self) -> str:
        """Say what makes this other data than the run had, or nothing if it is the same."""
        if not self.provenance.data:
            return ""
        before = self.saved.config.get("data", {})
        now = self.provenance.described["data"]
        causes = self._causes("data", "condition_data", "caption_column", "label_column", "metadata")
        if before.get("size") and now["size"] and before["size"] != now["size"]:
            return f"what --data holds, from {before['size']:,} samples to {now['size']:,}{causes}"

        old = before.get("fingerprint", {})
        new = now["fingerprint"]
        if "samples" in old and old["samples"] != new.get("samples"):
            return f"what --data holds{causes}"
        if annotations := _differing(old, new):
            flag = "--condition_data" if annotations == ["conditioning images"] else "--data"
            return f"the {' and '.join(annotations)} of {flag}{causes}"
        if new and not old and "data" in self.changed_flags:  # the path is then all that can be compared
            path_change = self.changed_flags["data"]
            return f"{path_change}, and the checkpoint has no fingerprint to tell whether it is the same data"
        return "; ".join(self._among("value_range", "condition_kind"))

    def _script(self) -> dict[str, str]:
        """Describe any edit of the script, and each flag that it has gained."""
        if not scripts.edited_since(self.saved.config, self.script):
            return {}
        new_flags = {name: f"--{name} is new, at {self.now[name]!r}" for name in self.saved.lacking(type(self.cfg))}
        return {"its text": f"the text of {self.script.name}", **new_flags}

    def _refuse_futile(self, changes: Mapping[str, str]) -> None:
        """Refuse a change that would have given a finished run other weights."""
        same_inputs = self.saved.config["identity"].keys() & self.provenance.described["identity"].keys()
        harmless = {*LAUNCH, *_REPORTING_FLAGS, *INPUT_FLAGS, *same_inputs}
        if futile := [text for name, text in changes.items() if name not in harmless]:
            raise UserError(
                f"{self.saved.path} has no steps left, so this would have no effect: {'; '.join(futile)}. Nothing was "
                "touched. For a new run, give another --output_dir. To extend this one, raise --max_steps."
            )

    def _among(self, *flags: str) -> list[str]:
        """Describe each of these flags that has changed, once."""
        return [self.changed_flags[flag] for flag in dict.fromkeys(flags) if flag in self.changed_flags]

    def _causes(self, *flags: str) -> str:
        """Name in brackets those of these flags that have changed, as the likely causes of another change."""
        texts = self._among(*flags)
        return f" ({', '.join(texts)})" if texts else ""


def settings_of(cfg: RunConfig) -> dict[str, Any]:
    """Return the settings as a run's folder stores them."""
    return privacy.without_secrets(_as_json(dataclasses.asdict(cfg)))


def training_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the settings that decide a run's weights."""
    others = {*LAUNCH, *_REPORTING_FLAGS, "num_processes"}
    return {name: value for name, value in settings.items() if name not in others}


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """List the keys that both have, with different values."""
    return [key for key in new if key in old and old[key] != new[key]]


def _flag_of(key: str) -> str:
    """Return the flag that a fingerprint belongs to. Its key is "<flag>" or "<flag> settings"."""
    return key.split()[0]


def _is_same_path(one: str, other: str) -> bool:
    return bool(one and other) and Path(one).expanduser().resolve() == Path(other).expanduser().resolve()
