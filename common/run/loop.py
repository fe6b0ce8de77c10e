"""`Run`: the step counter, and when to log, save and stop."""

import contextlib
import dataclasses
import math
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from common import backend
from common.config import RunConfig
from common.data.base import Data
from common.data.loader import Loader
from common.errors import UserError, notice
from common.generate import preview, side_by_side
from common.interfaces import Batch, Generator, Input, Request, Sampling, Space
from common.optim import EMA
from common.rng import Rng, mix
from common.run.changes import Provenance
from common.run.parts import Parts, Updater
from common.run.reporting import Reporter, check_trackers
from common.run.saving import Saver
from common.run.stopping import Phase, Signals

if TYPE_CHECKING:
    from common.evaluation.scoring import Scorer

_OVERFIT_RATIO = 1.05  # a final score of more than this many times the best one gets a warning
_FATAL_STREAK = 20  # non-finite updates in a row that end a run; fp16 can need a dozen to find its scale


class Run:
    """A training run, which resumes from `cfg.output_dir` if it can. Each of `parts` is saved under its keyword.

    `data` is the training data, or just its space for a method that needs none. `flops` is the work per training
    sample. `carry` maps paths inside each checkpoint to files to put there.

    A resume must find every input unchanged. Those that `common` has opened for the space come with it, as its
    `inputs`. `trained_against` takes the `weights` of each feature network in the loss, which is then refused for
    scores. `identity` maps the flags of any other inputs to their fingerprints.
    """

    inference_batch: int
    """This is a batch size for validation and sampling on one process."""
    data_is_new: bool
    """This is true in a new run, and in one that --new_data resumes on changed data. Fit the data's statistics then."""

    def __init__(
        self,
        cfg: RunConfig,
        accelerator: Accelerator,
        data: Data | Space,
        *,
        flops: float = 0,
        carry: Mapping[str, Path] | None = None,
        identity: Mapping[str, str] | None = None,
        trained_against: Input | str | Sequence[Input | str] = (),
        **parts: nn.Module | EMA | Optimizer,
    ) -> None:
        self.cfg = cfg
        self.accelerator = accelerator
        self.folder = Path(cfg.output_dir)
        self.space = data if isinstance(data, Space) else data.space
        self.inference_batch = max(16, self._microbatch_size)
        self._data = data if isinstance(data, Data) else None
        self._real_data: Data | None = self._data or self.space.real_data
        loss_networks = [trained_against] if isinstance(trained_against, Input | str) else trained_against

        # Settle the run's length, and check the flags.
        self._convert_epochs_to_steps()
        self._check_ema_decay([part for part in parts.values() if isinstance(part, EMA)])
        check_trackers(cfg.log_with)
        self._scorer = self._make_scorer() if cfg.fid_every else None

        # Lock the folder, and start, resume or branch. The run may still be refused, so nothing else is written yet.
        self._parts = Parts(parts, accelerator)
        provenance = Provenance(self.space, self._real_data, self._list_inputs(loss_networks, identity or {}))
        self._saver = Saver(cfg, accelerator, provenance, self._parts)
        self.step = self._saved_step = self._saver.begin()
        self.data_is_new = self.step == 0 or self._saver.has_new_data
        self._record_loss_networks(loss_networks)
        self._parts.synchronize()

        # Write to the folder, unless the run has already finished.
        self._reporter = Reporter(cfg, accelerator, self._saver.state, self.step, flops)
        if self.step < cfg.max_steps or self._saver.is_branching:
            self._open_folder(carry or {})

        # Get ready for the loop.
        self._updaters = {
            name: Updater(optimizer, accelerator.scaler, cfg.max_grad_norm)
            for name, optimizer in self._parts.optimizers.items()
        }
        self._signals = Signals()
        self._phase = Phase(self._parts)
        self._loaders: dict[int, Loader] = {}  # by the id of their data
        self._latest_score = ("", math.nan)  # the name and value of the score that chooses the best checkpoint

    # --------------------------------------------------------------------------------------------------------- the loop

    def steps(self) -> Iterator[int]:
        """Yield the number of each update, from 1. After the loop's body, log and save when those are due."""
        self._reporter.start()
        self._signals.catch()
        backend.at_exit(self._rescue)
        backend.flush()
        while self.step < self._last_step and not self._signals.agreed:
            for ema in self._parts.emas:
                ema.scatter()
            self._phase.begin()
            if self.cfg.compile:  # a CUDA graph may now write over the last step's outputs
                torch.compiler.cudagraph_mark_step_begin()
            self.step += 1
            yield self.step
            self._phase.end()
            self._finish_step()
        self._close()

    def rngs(self) -> Iterator[Rng]:
        """Yield the source of noise for each of this process's microbatches in this step."""
        device = self.accelerator.device
        count = self.accelerator.gradient_accumulation_steps
        size = self._microbatch_size
        for index in range(count):
            first = (self.accelerator.process_index * count + index) * size
            backend.reseed(mix(self.cfg.seed, "global", self.step, first), device)
            yield Rng(self.cfg.seed, "step", self.step, positions=range(first, first + size), device=device)
            if index < count - 1:
                backend.flush()

    def microbatches(self, data: Data) -> Iterator[tuple[Batch, Rng]]:
        """Yield this process's microbatches in this step, each with its source of noise.

        They are on the device and in the model's space. A second call in a step gives the same ones.
        """
        loader = self._loader_for(data)
        self._signals.set_interruptible(True)
        share = loader.share(self.step)
        self._signals.set_interruptible(False)
        for index, rng in enumerate(self.rngs()):
            rows = slice(index * len(rng), (index + 1) * len(rng))
            batch = share.map(operator.itemgetter(rows))
            if data.samples_posterior:
                yield data.prepare(batch, self.accelerator.device, rng.at("posterior", self.step)), rng
            else:
                yield data.prepare(batch, self.accelerator.device), rng

    def update(self, optimizer: Optimizer, lr: float) -> None:
        """Average, unscale and clip the gradients, and step. A non-finite update is skipped on all processes."""
        self._signals.set_interruptible(False)
        name = self._parts.name_of(optimizer)
        grad_norm = self._updaters[name].step(lr)
        is_first = name == next(iter(self._updaters))
        self._reporter.meters.add("grad_norm" if is_first else f"{name}_grad_norm", grad_norm)
        for ddp in self._parts.replicated:
            backend.between_updates(ddp)

    def due(self, interval: int) -> bool:
        """Say whether this step is a multiple of `interval`, or the run's last. An interval of 0 is never due.

        Every process must ask, after the step's updates. When the answer is true, the weights can be read.
        """
        is_due = self._is_multiple_of(interval) or (bool(interval) and self.step == self.cfg.max_steps)
        self._phase.mark_trained()
        # A signal cuts a long report short, unless every process is needed for the save.
        self._signals.set_interruptible(is_due and self._phase.trained and not self._parts.sharded)
        if is_due:
            self._make_weights_readable()
        return is_due

    def preview_due(self) -> bool:
        """Say whether a preview is due, by --sample_every. With 0, one is due at the end if the card can show it."""
        fits_the_card = not self.space.conditioned and self.space.kind != "beatmaps"
        if fits_the_card and not self.cfg.sample_every:
            return self.due(self.cfg.max_steps)
        return self.due(self.cfg.sample_every)

    def save_due(self) -> bool:
        """Say whether this step will end in a checkpoint. It asks the processes for signals, so all must call it."""
        self._signals.set_interruptible(False)  # what a script does for a checkpoint is not abandoned
        self._phase.mark_trained()
        is_due = self._is_in_series() or self._saver.is_best(self.step)
        if is_due:
            self._make_weights_readable()
        return is_due

    # -------------------------------------------------------------------------------------------- what a script reports

    def log(self, **values: Tensor) -> None:
        """Add these values to the means in the next log line. Nothing is read from the device."""
        for name, value in values.items():
            self._reporter.meters.add(name, value)

    def report(self, best: str = "", **scores: float | None) -> None:
        """Put scores in this step's log line. A new low of the one named `best` makes this the best checkpoint."""
        scores = {name: value if value is not None and math.isfinite(value) else None for name, value in scores.items()}
        self._reporter.add_scores(self.step, scores)
        value = scores[best] if best else None
        if value is None or (self._scorer and best != "fid"):  # with --fid_every, FID alone chooses
            return
        self._latest_score = (best, value)
        if self._scorer:
            self._saver.note_score(self.step, value, f"FID of {self._scorer.num} samples", ("fid_ref", "features"))
        else:
            self._saver.note_score(self.step, value, best, ("val_data",))

    def log_images(self, images: Tensor, columns: int = 8) -> None:
        """Save uint8 (N, C, H, W) images as this step's grid. Every process must call it."""
        self._reporter.add_grid(self.step, images, columns, public=self._real_data is None)

    def log_panels(self, *panels: Tensor) -> None:
        """Save batches in the model's space, side by side, as this step's grid. Every process must call it."""
        with backend.inference():
            images = [self.space.codec.to_uint8(x, x.new_zeros(len(x), 0)) for x in panels]
        self.log_images(*side_by_side(images, 8))

    def preview(self, *generators: Generator | tuple[Generator, Sampling], data: Data | None = None) -> None:
        """Save samples from fixed seeds as this step's grid. Every process must call it.

        Several generators stand side by side, with the same noise.
        """
        if self._should_stop():
            return
        began = time.perf_counter()
        images, columns = preview(generators, self.space, data or self._data, self.inference_batch)
        models = [entry[0] if isinstance(entry, tuple) else entry for entry in generators]
        shows_data = any(model.reads_data for model in models) or self.space.conditioned
        self._reporter.add_grid(self.step, images, columns, public=not shows_data)
        self._reporter.pending["sampling_seconds"] = time.perf_counter() - began

    def score(self, generator: Generator, data: Data | None = None) -> None:
        """Report FID, KID, precision and recall, as `common.eval_fid` gives them. Every process must call it."""
        assert self._scorer, "score() needs --fid_every"
        if self._should_stop():
            return
        request = Request(generator, self.space, generator.defaults, self._scorer.num, inputs=data or self._data)
        result = self._scorer.of_generator(request, self.inference_batch)
        self.report("fid", **{name: result[name] for name in ("fid", "kid", "precision", "recall")})
        self._saver.state["scores"]["fid_method"] = self._scorer.describe(self.cfg)

    # -------------------------------------------------------------------------------------------- before the first step

    def _convert_epochs_to_steps(self) -> None:
        epochs = getattr(self.cfg, "epochs", 0)  # not every script has this flag
        if not epochs:
            return
        if not (self._data and self._data.size):
            raise UserError("--epochs needs data of a known size, and a stream has none. Use --max_steps.")
        self.cfg.max_steps = math.ceil(epochs * self._data.size / self.cfg.batch_size)

    def _check_ema_decay(self, emas: Sequence[EMA]) -> None:
        for ema in emas:
            final_decay = ema.decay_at(self.cfg.max_steps)
            if "ema_decay" in self.cfg.typed and final_decay < self.cfg.ema_decay:
                notice(f"--ema_decay is ignored: the decay grows with the step, and ends at {final_decay:.4f}.")

    def _make_scorer(self) -> "Scorer":
        from common.evaluation.scoring import Scorer

        source = self._real_data.space.source if self._real_data else self.space.source
        return Scorer.for_training(self.cfg, dataclasses.replace(self.space, source=source))

    def _list_inputs(self, loss_networks: Sequence[Input | str], identity: Mapping[str, str]) -> list[Input]:
        """List all that the run is made from, apart from its data."""
        inputs = list(self.space.inputs)
        inputs += [network for network in loss_networks if isinstance(network, Input)]
        inputs += [Input(flag, fingerprint) for flag, fingerprint in identity.items()]
        if self._scorer:
            inputs += self._scorer.inputs
        return inputs

    def _record_loss_networks(self, loss_networks: Sequence[Input | str]) -> None:
        """Note each feature network that has shaped the weights, and refuse to score with one of them."""
        state = self._saver.state
        fingerprints = {network.fingerprint if isinstance(network, Input) else network for network in loss_networks}
        inherited = {*self.space.trained_against, *self.space.codec.trained_against}  # from a teacher or an autoencoder
        state["trained_against"] = sorted({*state["trained_against"], *fingerprints, *inherited} - {""})
        if self._scorer:
            self._scorer.features.refuse_among(state["trained_against"])

    def _open_folder(self, carry: Mapping[str, Path]) -> None:
        """Make the first writes to the run's folder, and say what will be trained."""
        cfg = self.cfg
        settings = self._saver.open(self.step, carry)
        self._reporter.open(settings, self.step)
        device = backend.device_name(self.accelerator.device)
        if self._parts.sharded:
            device += ", sharded"
        notice(
            f"{self._parts.count_parameters():,} parameters. {cfg.max_steps:,} steps of {cfg.batch_size} samples on "
            f"{self.accelerator.num_processes} x {device}, "
            f"mixed precision {cfg.mixed_precision}, {torch.get_num_threads()} CPU thread(s) each."
        )
        if self._saver.is_branching:  # a branch saves at once, since its source may be pruned
            snapshot = self._saver.snapshot(self.step, grid=None, is_public=False)
            backend.on_main(lambda: self._saver.write(snapshot, prune=False))

    # ---------------------------------------------------------------------------------------------------- within a step

    @property
    def _microbatch_size(self) -> int:
        return self.cfg.batch_size // (self.accelerator.num_processes * self.accelerator.gradient_accumulation_steps)

    @property
    def _last_step(self) -> int:
        """This command trains up to --max_steps, or to --stop_at if that comes sooner."""
        return min(self.cfg.max_steps, self.cfg.stop_at or self.cfg.max_steps)

    def _is_multiple_of(self, interval: int) -> bool:
        return bool(interval) and self.step % interval == 0

    def _is_in_series(self) -> bool:
        """Say whether this step would be saved even if it were not the best."""
        is_periodic = self._is_multiple_of(self.cfg.save_every) or self._is_multiple_of(self.cfg.keep_every)
        return self._should_stop() or is_periodic or self.step == self._last_step

    def _should_stop(self) -> bool:
        return self._signals.should_stop(self.step, self._read_ahead)

    def _loader_for(self, data: Data) -> Loader:
        if not self._loaders:  # previews, scores and the log's epochs use the first data set that is trained on
            self._data = data
        if id(data) not in self._loaders:
            self._loaders[id(data)] = Loader(data, self.cfg, range(self.step, self._last_step + 1))
            backend.at_exit(self._loaders[id(data)].close)
        return self._loaders[id(data)]

    def _read_ahead(self) -> None:
        if self.step < self._last_step:
            for loader in self._loaders.values():
                loader.share(self.step + 1)

    def _make_weights_readable(self) -> None:
        """Finish the pending graph, and gather any sharded EMA.

        On XLA each read would otherwise run the pending all-reduce again, and wait for ever for a replica that reads
        less often.
        """
        backend.flush()
        self._parts.gather_emas()

    # -------------------------------------------------------------------------------------------- after the loop's body

    def _finish_step(self) -> None:
        """Write the log line and the checkpoint, if they are due."""
        backend.flush()
        should_save = self.save_due()
        is_last = self.step == self._last_step or self._should_stop()
        should_log = is_last or bool(self._reporter.pending) or self._is_multiple_of(self.cfg.log_every)
        self._reporter.advance(is_last)
        if not (should_log or should_save):
            return

        steps_per_second = self._reporter.collect(self.step)
        is_failing, fatal_streak = self._read_failures()
        if fatal_streak:
            self._saved_step = self.step  # so that nothing is rescued
        if should_log or fatal_streak:
            lr = next((updater.lr for updater in self._updaters.values()), 0.0)
            self._reporter.write_line(self.step, lr, steps_per_second, self._data)
        if fatal_streak:
            raise UserError(
                f"The loss or its gradient has been NaN or infinite for {fatal_streak} updates in a row, up to step "
                f"{self.step}. None was applied or saved. Check the data, or resume with a lower --lr."
            )

        # Waiting for the last write keeps one snapshot in memory at a time. After a signal there is no time for that.
        backend.on_main(lambda: self._saver.check_write(wait=should_save and not self._signals.agreed))
        if should_save:  # while updates fail, these weights may be the cause, so the way back is kept
            self._save(is_last, prune=not is_failing)

    def _save(self, is_last: bool, prune: bool) -> None:
        """Save this step: in the background if training goes on, and otherwise at once."""
        self._saver.note_save(self.step, self._is_in_series())
        snapshot = self._saver.snapshot(self.step, self._reporter.grid_file, self._reporter.grid_is_public)
        self._saved_step = self.step
        if is_last:
            backend.on_main(lambda: self._saver.write(snapshot, prune, hurried=bool(self._signals.agreed)))
        elif snapshot:
            self._saver.write_in_background(snapshot, prune, then=self._reporter.plot)

    def _read_failures(self) -> tuple[bool, int]:
        """Report skipped updates. Return whether the last one was, and the length of any streak that ends the run."""
        # A short run ends before _FATAL_STREAK is reached. There, fp16 overflow with a finite loss is no failure.
        is_overflow = self.accelerator.scaler is not None and self._reporter.meters.has_finite("loss")
        is_failing = False
        fatal_streak = 0
        skipped = 0
        for updater in self._updaters.values():
            streak, total = updater.read_failures()
            ends_in_failure = self.step == self._last_step and streak >= min(3, updater.count) and not is_overflow
            if streak >= _FATAL_STREAK or ends_in_failure:
                fatal_streak = max(fatal_streak, streak)
            is_failing |= streak > 0
            skipped += total
        if skipped:
            notice(f"warning: skipped {skipped} non-finite update(s) up to step {self.step}.")
            self._saver.state["skipped_updates"] = self._saver.state.get("skipped_updates", 0) + skipped
        return is_failing, fatal_streak

    # ---------------------------------------------------------------------------------------------- after the last step

    def _close(self) -> None:
        for loader in self._loaders.values():
            loader.close()
        is_complete = self.step == self.cfg.max_steps
        self._reporter.close(self.step, is_complete, interrupted=bool(self._signals.agreed))
        if is_complete:
            self._warn_of_overfitting()
        if self._signals.agreed and self.step < self._last_step:
            backend.gather(None)  # the launcher kills the others as soon as one process exits
            raise SystemExit(128 + self._signals.agreed)

    def _warn_of_overfitting(self) -> None:
        name, value = self._latest_score
        best = self._saver.state["best"]
        if best and value > _OVERFIT_RATIO * best["value"]:
            notice(
                f"warning: {name} ended at {value:.4g}, and was {best['value']:.4g} at step {best['step']:,}. The run "
                f"has probably overfitted since. That step is in {self.folder / 'checkpoints/best'}."
            )

    def _rescue(self) -> None:
        """Save the last finished step, however the command ends.

        The main process does it alone, since others may be dead. So shards are saved only if all have failed together.
        """
        signals = self._signals
        signals.set_interruptible(False)
        if self._phase.trained:
            step = self.step
        elif self._phase.untouched:
            step = self.step - 1
        else:  # halfway through the updates, the weights are those of no step
            step = 0
        can_save = signals.failed_together if self._parts.sharded else self.accelerator.is_main_process
        if step > self._saved_step and can_save and not signals.quitting:
            try:
                self._save_alone(step)
                notice(f"Step {step:,} is saved in {self.folder}. To go on, run the same command again.")
            except UserError as error:
                notice(f"warning: step {step:,} could not be saved. {error}")
        self._saver.wait_for_write()
        if signals.failed_together:
            with contextlib.suppress(RuntimeError):
                backend.gather(None)  # the launcher kills the others as soon as one process exits

    def _save_alone(self, step: int) -> None:
        if step < self.step:
            self._phase.rewind()
        self._reporter.collect(step, alone=True)
        if not self._signals.heard:
            self._saver.wait_for_write()
        if snapshot := self._saver.snapshot(step, self._reporter.grid_file, self._reporter.grid_is_public):
            self._saver.write(snapshot, prune=False, hurried=bool(self._signals.heard))
