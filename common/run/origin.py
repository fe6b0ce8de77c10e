"""What a run is made from, and whether a command continues the same run."""

import contextlib
import dataclasses
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import backend, checkpoint, files, pretrained
from common.checkpoint import Checkpoint, scripts
from common.config import LAUNCH, DataConfig, RunConfig, former, from_dict
from common.data import identity, open_data
from common.errors import UserError
from common.interfaces import Data, Space

# A change to one of these leaves a finished run's weights what they would have been.
_REPORTS = {
    "log_every", "sample_every", "save_every", "keep", "keep_every", "log_with", "eval_every", "val_data", "fid_every",
    "fid_num", "fid_ref", "features", "inception_file",
}  # fmt: skip
# These are compared by what they hold.
_PLACES = ("data", "vae", "init_from", "teacher", "student", "pairs", "text_encoder", "condition_data")


def refusal(saved: Checkpoint, change: str) -> UserError:
    return UserError(
        f"Cannot resume {saved.path}, because this has changed: {change}. Nothing was touched. Undo the change, or "
        f"give another --output_dir. To fine-tune there, add --init_from {shlex.quote(str(saved.path))}."
    )


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


class Origin:
    """`described` goes into each checkpoint, and `check` compares it with an earlier one."""

    def __init__(self, cfg: RunConfig, data: Data | Space, inputs: Mapping[str, str], script: Path) -> None:
        self.cfg, self.script = cfg, script
        self.space = data if isinstance(data, Space) else data.space
        self.data = data if isinstance(data, Data) else None
        self.described: dict[str, Any] = {"space": checkpoint.describe_space(self.space), "identity": dict(inputs)}
        if isinstance(data, Data):
            self.described["data"] = backend.on_main(lambda: identity.describe(data))

    def check(self, saved: Checkpoint) -> list[str]:
        """Refuse a change that would make this another run, and return the other changes in words."""
        cfg = self.cfg
        before, now = _as_json(former(type(cfg))) | saved.config["settings"], _as_json(dataclasses.asdict(cfg))
        changed = {n: f"--{n} {before[n]!r} -> {now[n]!r}" for n in now if before.get(n, now[n]) != now[n]}
        refused = [changed[name] for name in cfg.FIXED if name in changed] + self._space_changes(saved, changed)
        known = saved.config["identity"] or _teacher_of_pairs(saved)
        for flag, fingerprint in self.described["identity"].items():
            if known.get(flag, fingerprint) != fingerprint:
                refused.append(f"what --{flag} holds" + _aside(changed, flag, "pairs"))
        if "init_from" in changed and cfg.init_from and not self._same_start(saved):
            refused.append(changed["init_from"])
        if not refused and not self._same_data(saved, "data" in changed):
            refused.append(
                f"what --data{' or --condition_data' * bool(self.space.partner)} holds" + _aside(changed, "data")
            )
        if refused:
            raise refusal(saved, "; ".join(refused))

        if scripts.edited_since(saved.config, self.script):
            changed["its text"] = f"the text of {self.script.name}"
        harmless = {*LAUNCH, *_REPORTS, *_PLACES, *self.described["identity"].keys() & known.keys()}
        if saved.step >= cfg.max_steps and (futile := [changed[name] for name in changed if name not in harmless]):
            raise UserError(
                f"{saved.path} has no steps left, so this would have no effect: {'; '.join(futile)}. Nothing was "
                "touched. For a new run, give another --output_dir. To extend this one, raise --max_steps."
            )
        old, new = (side.get("data", {}) for side in (saved.config, self.described))
        for key, noun in (("parts", "files"), ("size", "samples")):
            if old.get(key) and new.get(key) and old[key] != new[key]:
                changed["amount"] = f"the data, from {old[key]:,} {noun} to {new[key]:,}, and so the order of samples"
        return [text for name, text in changed.items() if name not in ("stop_at", "output_dir", "config")]

    def _space_changes(self, saved: Checkpoint, changed: Mapping[str, str]) -> list[str]:
        old, new, found = saved.config["space"], _as_json(self.described["space"]), []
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

    def _same_start(self, saved: Checkpoint) -> bool:
        """Whether --init_from names, at another path, the weights that the run began with."""
        if "init_from" not in saved.config["state"]:
            return False
        source = pretrained.open_checkpoint(self.cfg.init_from, "--init_from")
        return files.digest_contents([source.weights_file]) == saved.config["state"]["init_from"]

    def _same_data(self, saved: Checkpoint, moved: bool) -> bool:
        before, source, data = saved.config.get("data"), saved.config["space"]["source"], self.data
        if data and not before and moved and source:  # it stored no marks: make them now, if its data is still there
            with contextlib.suppress(UserError):
                before = identity.describe(open_data(from_dict(DataConfig, source)))
        return backend.on_main(
            lambda: not (before and data) or identity.recognises(before, self.described["data"], data)
        )


def _teacher_of_pairs(saved: Checkpoint) -> dict[str, str]:
    """For a checkpoint that was trained on pairs, and does not record their teacher."""
    manifest = Path(saved.config["settings"].get("pairs") or saved.path.parents[1] / "pairs") / "pairs.json"
    return {"teacher": files.read_json(manifest).get("teacher", "")} if manifest.is_file() else {}


def _aside(changed: Mapping[str, str], *flags: str) -> str:
    texts = [changed[flag] for flag in flags if flag in changed]
    return f" ({', '.join(texts)})" if texts else ""
