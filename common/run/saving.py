"""Between a run and its checkpoints. All processes take a snapshot, and one writes it as training goes on."""

import inspect
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from common import backend, checkpoint, files, pretrained, privacy
from common.backend.sharding import whole
from common.checkpoint import Snapshot, scripts
from common.config import RunConfig, from_dict, publishable
from common.errors import UserError, notice
from common.optim import learning_rate
from common.run import card, folder
from common.run.changes import Provenance, check, is_branching, settings_of
from common.run.parts import Parts
from common.run.restoring import initialize, restore_modules, restore_optimizers


class Saver:
    """`state` is the run's own record in each checkpoint: its time, scores, best step and loss scale."""

    def __init__(self, cfg: RunConfig, accelerator: Accelerator, provenance: Provenance, parts: Parts) -> None:
        self.cfg, self.accelerator, self.parts = cfg, accelerator, parts
        self.folder, self._script = Path(cfg.output_dir), Path(inspect.getfile(type(cfg)))
        self._script_name, self._script_text = scripts.recorded_name(self._script), files.read_bytes(self._script)
        self._provenance, self.has_new_data = provenance, False
        self.space = provenance.space
        self.state: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "seconds": 0.0, "best": None}
        self.state |= {"scores": {}, "meters": {}, "trained_against": [], "kept": [], "first_reported": {}}
        self.state["only_best"] = []  # the steps that were saved for their score alone
        self.state["licences"] = self.space.licences  # a teacher's
        self.is_branching = is_branching()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def resume(self) -> int:
        """Load the newest checkpoint, or else --branch_from or --init_from, and return the step."""
        cfg = self.cfg
        saved = self._resumed = folder.claim(self.folder, self._script.name, settings_of(cfg))
        if self.is_branching:
            saved = pretrained.open_checkpoint(cfg.branch_from, "--branch_from")
        if not saved:
            self._start()
            return 0

        changes, self.has_new_data = check(cfg, self._provenance, self._script, saved)
        before = from_dict(RunConfig, saved.config["settings"])
        own = {name: self.state[name] for name in ("id", "best", "kept", "only_best")} if self.is_branching else {}
        self.state |= saved.config["state"] | own
        self.state["commands"] = card.continued(saved.config["state"].get("commands"), saved.step, before, cfg)
        changes += restore_modules(self.parts, saved)
        if saved.step >= cfg.max_steps and not self.is_branching:
            backend.on_main(
                lambda: checkpoint.mark_best(self.folder, self.state["best"])
            )  # a kill may have come just before it
            notice(f"{saved.path} is this run's last step. Nothing is left to do, unless you raise --max_steps.")
            return saved.step

        changes += restore_optimizers(self.parts, saved, saved.config["settings"].get("optimizer") == cfg.optimizer)
        if self.accelerator.scaler is not None and self.state.get("scaler"):
            self.accelerator.scaler.load_state_dict(self.state["scaler"])
        rate = learning_rate(saved.step, before)
        if (
            cfg.max_steps > before.max_steps
            and saved.step >= cfg.warmup_steps
            and learning_rate(saved.step + 1, cfg) > rate
        ):
            cfg.warm_again = (saved.step, rate)
            changes.append(f"the rate, which warms up again from {rate:.3g} over {cfg.warmup_steps:,} steps")
        if not self.is_branching:
            self._keep_for_good(saved.step, saved.config["settings"])
            if saved.path.name == "best":
                self.state["kept"].append(saved.step)
        began = "Branching" if self.is_branching else "Resuming"
        notice(f"{began} from {saved.path}." + "".join(f"\n  Changed: {change}" for change in changes))
        return saved.step

    def _start(self) -> None:
        cfg = self.cfg
        self.state["commands"] = card.first(cfg)
        if cfg.init_from:
            source = pretrained.open_checkpoint(cfg.init_from, "--init_from")
            initialize(self.parts, source, self._provenance.space)
            self.state["trained_against"] = source.trained_against
            self.state["licences"] = sorted({*self.state["licences"], *source.licences})
            self.state["init_from"] = backend.on_main(lambda: files.digest_contents([source.weights_file]))
        elif self.parts.frozen:
            raise UserError("--lora adapts a trained model. Name it with --init_from.")

    def measure(self, name: str, *inputs: str) -> str:
        """What tells one measure from another: its name, and which `inputs` it has, if not those of its first score."""
        now = {each: self._provenance.reported.get(each) for each in inputs}
        first = {each: self.state["first_reported"].setdefault(each, now[each]) for each in inputs}
        return name if now == first else f"{name}, of {files.digest(now)[:8]}"

    def note_save(self, step: int, is_in_series: bool) -> None:
        """A step that is saved for its score alone does not count towards --keep."""
        earlier = {*self.state["only_best"]} & {*checkpoint.saved_steps(self.folder)}
        self.state["only_best"] = sorted(earlier if is_in_series else {*earlier, step})

    def _keep_for_good(self, step: int, settings: Mapping[str, Any]) -> None:
        """Note the steps that these settings keep, so that no later ones prune them."""
        every, steps = settings.get("keep_every"), {*checkpoint.saved_steps(self.folder), step}
        kept = {each for each in steps if each <= step and every and each % every == 0}
        self.state["kept"] = sorted({*self.state["kept"], *kept, *({step} & {settings.get("max_steps")})})

    def open(self, step: int, carry: Mapping[str, Path]) -> dict[str, Any]:
        """The first writes to the folder, once nothing can refuse the run any more. Returns its settings."""
        settings = settings_of(self.cfg) | {"num_processes": self.accelerator.num_processes}

        def write() -> dict[str, Path]:
            folder.check_renaming(self.folder)
            files.write_json(self.folder / "config.json", settings)
            source = self.space.source.describe() if self.space.source else None
            privacy.remember_paths(self.folder, self.state["id"], settings, source)
            folder.tidy(self.folder, self._resumed)
            if self.is_branching and (past := backend.job.run.past):
                folder.take_over(past, self.folder)
            checkpoint.mark_best(self.folder, self.state["best"])
            files.stage(self.folder, {self._script.name: self._script_text})
            folder.copy_inputs(self.folder, self._provenance.inputs)
            carrying = {**self.space.files(), **carry}
            carried = files.stage(self.folder, {name: publishable(path) for name, path in carrying.items()})
            if self.parts.frozen:  # checkpoints link to this one copy
                weights, path = self.parts.modules["model"].state_dict(), self.folder / checkpoint.FROZEN
                if not (step and files.read_tensors(path)):
                    files.write_tensors(path, {name: weights[name] for name in self.parts.frozen})
                carried[checkpoint.FROZEN] = path
            return carried

        self._carried = backend.on_main(write)
        return settings

    def snapshot(self, step: int, picture: Path | None, is_public: bool) -> Snapshot | None:
        """The main process gets the copy.

        The last preview, `picture`, goes on the card if it `is_public`, which is to show nothing of the data.
        """
        tensors, texts = self.parts.pack()
        if not self.accelerator.is_main_process:
            for value in (value for part in tensors.values() for value in part.values()):
                whole(value.detach())  # this process's rows, if it is sharded
            return None
        settings, scaler = settings_of(self.cfg), self.accelerator.scaler
        self._keep_for_good(step, settings)
        extras: dict[str, Path | bytes] = {**self._carried, **texts, self._script.name: self._script_text}
        if step == self.cfg.max_steps:
            if picture and is_public and picture.exists():
                extras["samples.png"] = picture
            usage = (
                card.usage(self.space, extras, reads_data=not is_public) if picture or self.space.conditioned else ""
            )
            text = card.model_card(self._script_name, settings, step, self.state, usage, "samples.png" in extras)
            extras["README.md"] = text.encode(errors="replace")
        config = {
            "script": self._script_name, "script_digest": scripts.fingerprint(self._script_text), "step": step,
            "settings": settings, **self._provenance.described,
            "state": self.state | {"scaler": scaler.state_dict() if scaler else None},
        }  # fmt: skip
        return Snapshot(config, tensors, extras)

    def write(self, snapshot: Snapshot | None, prune: bool, hurried: bool = False) -> None:
        """Write it now. If `hurried` by a signal, do not wait first for the one before, and outlive a kill."""
        assert snapshot, "only the main process writes"
        target = checkpoint.step_folder(self.folder, snapshot.config["step"])
        if hurried:
            snapshot.write_detached(target)
            self.outlast()
        else:
            snapshot.write(target)
        state = snapshot.config["state"]
        checkpoint.mark_best(self.folder, state["best"])
        if prune:
            checkpoint.prune(self.folder, self.cfg.keep, state["kept"], state["only_best"])

    def write_behind(self, snapshot: Snapshot | None, prune: bool, then: Callable[[], None]) -> None:
        def work() -> None:
            self.write(snapshot, prune)
            then()

        self._writing = self._thread.submit(work)

    def check(self, wait: bool) -> None:
        """Raise the error of the write in the background, if it has ended in one."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def outlast(self) -> None:
        """Wait for the write in the background, when its failure must not stop a later one."""
        try:
            self.check(wait=True)
        except UserError as error:
            notice(f"warning: {error}")
