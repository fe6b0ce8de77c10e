"""Between a run and its checkpoints: starting, resuming or branching, and saving while training goes on."""

import inspect
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from accelerate import Accelerator

from common import backend, checkpoint, files, pretrained, privacy
from common.backend.sharding import whole
from common.checkpoint import Checkpoint, Snapshot, scripts
from common.config import RunConfig, from_dict, publishable
from common.errors import UserError, notice
from common.optim import learning_rate
from common.run import card, folder
from common.run.changes import Changes, Provenance, settings_of
from common.run.parts import Parts
from common.run.restoring import initialize, restore_modules, restore_optimizers


class Best(TypedDict):
    """The lowest score so far."""

    step: int
    measure: str  # only scores of the same measure can be compared
    value: float


class RunState(TypedDict):
    """The run's own record, which each checkpoint stores as `state`."""

    id: str  # by which trackers and paths.json know the run
    seconds: float  # spent in training, over all launches
    best: Best | None
    scores: dict[str, Any]  # the latest of each, for the model card
    meters: dict[str, list[float]]  # the sums and counts since the last log line
    trained_against: list[str]  # the fingerprints of the feature networks that have shaped the weights
    kept: list[int]  # the steps that are never pruned
    first_reported: dict[str, str | None]  # the fingerprint of each input of the scores, when it was first used
    only_best: list[int]  # the steps that were saved for their score alone
    licences: list[str]  # of the weights that the model derives from
    commands: NotRequired[card.Commands]
    init_from: NotRequired[str]  # the digest of the weights that the run began with
    skipped_updates: NotRequired[int]  # since the last log line
    scaler: NotRequired[dict[str, Any] | None]  # fp16's loss scale


class Saver:
    """Loads a run from its checkpoint, and saves it. All processes take a snapshot, and the main one writes it."""

    def __init__(self, cfg: RunConfig, accelerator: Accelerator, provenance: Provenance, parts: Parts) -> None:
        self.cfg = cfg
        self.accelerator = accelerator
        self.provenance = provenance
        self.space = provenance.space
        self.parts = parts
        self.folder = Path(cfg.output_dir)
        self.has_new_data = False
        self.state = RunState(
            id=uuid.uuid4().hex[:12],
            seconds=0.0,
            best=None,
            scores={},
            meters={},
            trained_against=[],
            kept=[],
            first_reported={},
            only_best=[],
            licences=self.space.licences,
        )
        self._past_run = backend.job.run.past
        self.is_branching = self._past_run != backend.job.run.path  # once a branch has saved, it resumes as any run
        self._script = Path(inspect.getfile(type(cfg)))
        self._script_name = scripts.recorded_name(self._script)
        self._script_text = files.read_bytes(self._script)
        self._newest: Checkpoint | None = None  # in the run's own folder, when the command began
        self._carried: dict[str, Path] = {}  # the files that every checkpoint links to, by their path inside it
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    # ------------------------------------------------------------------------------------------ start, resume or branch

    def begin(self) -> int:
        """Lock the run's folder, load whatever the run goes on from, and return the step."""
        self._newest = folder.claim(self.folder, self._script.name, settings_of(self.cfg))
        if self.is_branching:
            return self._branch(pretrained.open_checkpoint(self.cfg.branch_from, "--branch_from"))
        if self._newest:
            return self._resume(self._newest)
        return self._start()

    def _start(self) -> int:
        """Begin at step 0, with the script's own weights or those of --init_from."""
        self.state["commands"] = card.first_command(self.cfg)
        if self.cfg.init_from:
            source = pretrained.open_checkpoint(self.cfg.init_from, "--init_from")
            initialize(self.parts, source, self.space)
            self.state["trained_against"] = source.trained_against
            self.state["licences"] = sorted({*self.state["licences"], *source.licences})
            self.state["init_from"] = backend.on_main(lambda: files.digest_contents([source.weights_file]))
        elif self.parts.frozen:
            raise UserError("--lora adapts a trained model. Name it with --init_from.")
        return 0

    def _resume(self, saved: Checkpoint) -> int:
        """Go on from the run's own checkpoint."""
        changes = self._load_weights(saved, is_branch=False)
        if saved.step >= self.cfg.max_steps:
            # A kill may have come between the last save and this.
            backend.on_main(lambda: checkpoint.mark_best(self.folder, self.state["best"]))
            notice(f"{saved.path} is this run's last step. Nothing is left to do, unless you raise --max_steps.")
            return saved.step
        changes += self._load_optimizers(saved)
        self._keep_for_good(saved.step, saved.config["settings"])
        if saved.path.name == "best":
            self.state["kept"].append(saved.step)
        notice("\n  Changed: ".join([f"Resuming from {saved.path}.", *changes]))
        return saved.step

    def _branch(self, source: Checkpoint) -> int:
        """Go on from another run's checkpoint, with an id and a series of checkpoints of its own."""
        run_id = self.state["id"]
        changes = self._load_weights(source, is_branch=True)
        changes += self._load_optimizers(source)
        self.state.update({"id": run_id, "best": None, "kept": [], "only_best": []})
        notice("\n  Changed: ".join([f"Branching from {source.path}.", *changes]))
        return source.step

    def _load_weights(self, saved: Checkpoint, is_branch: bool) -> list[str]:
        """Load a checkpoint's state and weights, unless it is another run's. Return what has changed, in words."""
        self.provenance.keep_units(saved)
        changes = Changes(self.cfg, self.provenance, self._script, saved, is_branch)
        accepted, self.has_new_data = changes.check()
        before = from_dict(RunConfig, saved.config["settings"])
        self.state.update(saved.config["state"])
        self.state["commands"] = card.add_command(self.state.get("commands"), saved.step, before, self.cfg)
        return accepted + restore_modules(self.parts, saved, changes.refusal)

    def _load_optimizers(self, saved: Checkpoint) -> list[str]:
        """Load the optimizers and the loss scale, and take up the schedule. Return what has changed, in words."""
        cfg = self.cfg
        same_kind = saved.config["settings"].get("optimizer") == cfg.optimizer
        changes = restore_optimizers(self.parts, saved, same_kind)
        if self.accelerator.scaler is not None and self.state.get("scaler"):
            self.accelerator.scaler.load_state_dict(self.state["scaler"])

        # Extending a run stretches its schedule, which would make a learning rate that had decayed jump up.
        before = from_dict(RunConfig, saved.config["settings"])
        last_lr = learning_rate(saved.step, before)
        is_extended = cfg.max_steps > before.max_steps and saved.step >= cfg.warmup_steps
        if is_extended and learning_rate(saved.step + 1, cfg) > last_lr:
            cfg.warm_again = (saved.step, last_lr)
            changes.append(
                f"the learning rate, which warms up again from {last_lr:.3g} over {cfg.warmup_steps:,} steps"
            )
        return changes

    def open(self, step: int, carry: Mapping[str, Path]) -> dict[str, Any]:
        """Make the first writes to the folder, once nothing can refuse the run any more. Return its settings."""
        settings = settings_of(self.cfg) | {"num_processes": self.accelerator.num_processes}
        backend.on_main(lambda: self._prepare_folder(settings))
        self._carried = backend.on_main(lambda: self._stage_carried(step, carry))
        return settings

    def _prepare_folder(self, settings: Mapping[str, Any]) -> None:
        folder.check_renaming(self.folder)
        files.write_json(self.folder / "config.json", settings)
        source = self.space.source.describe() if self.space.source else None
        privacy.remember_paths(self.folder, self.state["id"], settings, source)
        folder.tidy(self.folder, self._newest)
        if self.is_branching and self._past_run:
            folder.inherit(self._past_run, self.folder)
        checkpoint.mark_best(self.folder, self.state["best"])
        files.stage(self.folder, {self._script.name: self._script_text})
        folder.copy_inputs(self.folder, self.provenance.inputs)

    def _stage_carried(self, step: int, carry: Mapping[str, Path]) -> dict[str, Path]:
        """Put one copy of each file that all checkpoints hold in the run's folder, for them to link to."""
        originals = {**self.space.files(), **carry}
        carried = files.stage(self.folder, {name: publishable(path) for name, path in originals.items()})
        if self.parts.frozen:
            path = carried[checkpoint.FROZEN] = self.folder / checkpoint.FROZEN
            if step == 0 or not files.read_tensors(path):
                weights = self.parts.modules["model"].state_dict()
                files.write_tensors(path, {name: weights[name] for name in self.parts.frozen})
        return carried

    # ------------------------------------------------------------------------------------------------- which steps stay

    def note_score(self, step: int, value: float, name: str, flags: Sequence[str]) -> None:
        """Make `step` the best if its score is a new low, or the first by its measure.

        A measure is a score's `name`, and what the inputs behind `flags` hold if that has changed since the first.
        """
        now = {flag: self.provenance.score_inputs.get(flag) for flag in flags}
        first = {flag: self.state["first_reported"].setdefault(flag, now[flag]) for flag in flags}
        measure = name if now == first else f"{name}, of {files.digest(now)[:8]}"
        best = self.state["best"]
        if best is None or best["measure"] != measure or value < best["value"]:
            self.state["best"] = Best(step=step, measure=measure, value=value)

    def is_best(self, step: int) -> bool:
        best = self.state["best"]
        return bool(best and best["step"] == step)

    def note_save(self, step: int, is_in_series: bool) -> None:
        """Note a step that is saved for its score alone, since it does not count towards --keep."""
        only_best = set(self.state["only_best"]) & set(checkpoint.saved_steps(self.folder))
        if not is_in_series:
            only_best.add(step)
        self.state["only_best"] = sorted(only_best)

    def _keep_for_good(self, step: int, settings: Mapping[str, Any]) -> None:
        """Note the steps that these settings keep, so that no later settings prune them."""
        kept = set(self.state["kept"])
        if every := settings.get("keep_every"):
            saved_steps = [*checkpoint.saved_steps(self.folder), step]
            kept |= {saved for saved in saved_steps if saved <= step and saved % every == 0}
        if step == settings.get("max_steps"):
            kept.add(step)
        self.state["kept"] = sorted(kept)

    # ----------------------------------------------------------------------------------------------------------- saving

    def snapshot(self, step: int, grid: Path | None, is_public: bool) -> Snapshot | None:
        """Copy all that a checkpoint holds to the host. The main process gets the copy, and the others None.

        The last preview, `grid`, goes on the card if it `is_public`, which is to show nothing of the data.
        """
        tensors, json_files = self.parts.pack()
        if not self.accelerator.is_main_process:
            for part in tensors.values():
                for value in part.values():
                    whole(value.detach())  # sends this process's rows, if the tensor is sharded
            return None

        settings = settings_of(self.cfg)
        self._keep_for_good(step, settings)
        extras: dict[str, Path | bytes] = {**self._carried, **json_files, self._script.name: self._script_text}
        if step == self.cfg.max_steps:
            if grid and is_public and grid.exists():
                extras["samples.png"] = grid
            can_sample = grid or self.space.conditioned
            usage = card.usage_section(self.space, extras, reads_data=not is_public) if can_sample else ""
            text = card.model_card(self._script_name, settings, step, self.state, usage, "samples.png" in extras)
            extras["README.md"] = text.encode(errors="replace")
        scaler = self.accelerator.scaler
        config = {
            "script": self._script_name,
            "script_digest": scripts.fingerprint(self._script_text),
            "step": step,
            "settings": settings,
            **self.provenance.described,
            "state": {**self.state, "scaler": scaler.state_dict() if scaler else None},
        }
        return Snapshot(config, tensors, extras)

    def write(self, snapshot: Snapshot | None, prune: bool, hurried: bool = False) -> None:
        """Write a snapshot now. If `hurried` by a signal, do not wait first for the one before, and outlive a kill."""
        assert snapshot, "only the main process writes"
        target = checkpoint.step_folder(self.folder, snapshot.config["step"])
        if hurried:
            snapshot.write_detached(target)
            self.wait_for_write()
        else:
            snapshot.write(target)
        state = snapshot.config["state"]
        checkpoint.mark_best(self.folder, state["best"])
        if prune:
            checkpoint.prune(self.folder, self.cfg.keep, state["kept"], state["only_best"])

    def write_in_background(self, snapshot: Snapshot, prune: bool, then: Callable[[], None]) -> None:
        def work() -> None:
            self.write(snapshot, prune)
            then()

        self._writing = self._thread.submit(work)

    def check_write(self, wait: bool) -> None:
        """Raise the error of the write in the background, if it has ended in one."""
        writing = self._writing
        if writing and (wait or writing.done()):
            self._writing = None
            writing.result()

    def wait_for_write(self) -> None:
        """Wait for the write in the background. Its failure is only a warning, so that a later write is still tried."""
        try:
            self.check_write(wait=True)
        except UserError as error:
            notice(f"warning: {error}")
