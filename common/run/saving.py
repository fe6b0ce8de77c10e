"""Between a run and its checkpoints. A save is a snapshot that all processes take, and then a write by one."""

import dataclasses
import inspect
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from common import backend, checkpoint, files, pretrained
from common.checkpoint import Snapshot, scripts
from common.config import RunConfig
from common.errors import notice
from common.interfaces import Space
from common.run import folder
from common.run.card import model_card
from common.run.parts import Parts


class Saver:
    """`state` is the run's own record in each checkpoint: its time, scores, best step and loss scale."""

    def __init__(
        self, cfg: RunConfig, accelerator: Accelerator, space: Space, parts: Parts, identity: Mapping[str, str]
    ) -> None:
        self.cfg, self.accelerator, self.space, self.parts, self.identity = cfg, accelerator, space, parts, identity
        self.folder, self._script = Path(cfg.output_dir), Path(inspect.getfile(type(cfg)))
        self._script_name, self._script_text = scripts.recorded_name(self._script), self._script.read_bytes()
        self.state: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "seconds": 0.0, "best": None}
        self.state |= {"scores": {}, "meters": {}, "trained_against": []}

    def resume(self) -> int:
        """Load the newest checkpoint, or else --init_from, and return the step. Nothing is written yet."""
        cfg, scaler = self.cfg, self.accelerator.scaler
        if not (saved := folder.claim(self.folder)):
            if cfg.init_from:
                source = pretrained.open_checkpoint(cfg.init_from, "--init_from")
                self.parts.initialize(source, self.space)
                self.state["trained_against"] = source.trained_against
            return 0
        changes = folder.check_resumable(saved, cfg, self.space, self.identity)
        afresh = self.parts.restore(saved, saved.config["settings"]["optimizer"] == cfg.optimizer)
        changes += [f"the kind of {name}, so its state starts afresh" for name in afresh]
        self.state |= saved.config["state"]
        if scaler is not None and self.state["scaler"]:
            scaler.load_state_dict(self.state["scaler"])
        if scripts.edited_since(saved.config, self._script):
            changes.append(f"the text of {self._script_name}")
        notice(f"Resuming from {saved.path}." + "".join(f"\n  Changed: {change}" for change in changes))
        return saved.step

    def open(self, step: int, carry: Mapping[str, Path]) -> None:
        """The first writes to the folder, once nothing can refuse the run any more."""

        def write() -> dict[str, Path]:
            folder.tidy(self.folder, step)
            self._mark_best()
            settings = dataclasses.asdict(self.cfg) | {"num_processes": self.accelerator.num_processes}
            files.write_json(self.folder / "config.json", settings)
            with files.atomic(self.folder / self._script.name) as partial:
                partial.write_bytes(self._script_text)
            return files.stage(self.folder, {**self.space.codec.files(), **carry})

        self._carried = backend.on_main(write)

    def snapshot(self, step: int, picture: Path | None) -> Snapshot | None:
        """Every process must call it. The main one gets the copy."""
        tensors, texts = self.parts.pack()
        if not self.accelerator.is_main_process:
            return None
        settings, scaler = dataclasses.asdict(self.cfg), self.accelerator.scaler
        extras: dict[str, Path | bytes] = {**self._carried, **texts, self._script.name: self._script_text}
        if step == self.cfg.max_steps:
            card = model_card(self._script_name, settings, step, self.state["scores"], bool(picture))
            extras["README.md"] = card.encode(errors="replace")
            if picture and picture.exists():
                extras["samples.png"] = picture
        config = {
            "script": self._script_name, "script_digest": scripts.fingerprint(self._script_text), "step": step,
            "settings": settings, "space": checkpoint.describe_space(self.space), "identity": dict(self.identity),
            "state": self.state | {"scaler": scaler.state_dict() if scaler else None},
        }  # fmt: skip
        return Snapshot(config, tensors, extras)

    def write(self, snapshot: Snapshot | None, prune: bool) -> None:
        assert snapshot, "only the main process writes"
        snapshot.write(checkpoint.step_folder(self.folder, snapshot.config["step"]))
        self._mark_best()
        if prune:
            checkpoint.prune(self.folder, self.cfg.keep, self.cfg.keep_every)

    def _mark_best(self) -> None:
        if self.state["best"]:
            checkpoint.mark_best(self.folder, self.state["best"]["step"])
