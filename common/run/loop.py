"""The step counter, and when to log, save and stop."""

import contextlib
import dataclasses
import math
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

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
from common.run.parts import Parts, Updater, bare
from common.run.reporting import Reporter, check_trackers
from common.run.saving import Saver
from common.run.stopping import Phase, Signals

_WELL_ABOVE = 1.05  # times its lowest, at which a final score is remarked on
_LASTING = 20  # non-finite updates in a row that end a run; fp16 can need a dozen to find its scale


class Run:
    """Resumes from `cfg.output_dir` if it can. Each of `parts` is saved under its keyword.

    `data` is the training data, or just its space for a method that needs none. `flops` is the work per training
    sample. `carry` maps paths inside each checkpoint to files to put there.

    A resume must find every input unchanged. Those that `common` has opened for the space come with it, as its
    `inputs`. `trained_against` takes the `weights` of each feature network in the loss, which is then refused for
    scores. `identity` maps the flags of any other inputs to their fingerprints.
    """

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
        self.cfg, self.accelerator, self.folder = cfg, accelerator, Path(cfg.output_dir)
        self.space = data if isinstance(data, Space) else data.space
        self._data = data if isinstance(data, Data) else None
        if epochs := getattr(cfg, "epochs", 0):
            if not (self._data and self._data.size):
                raise UserError("--epochs needs data of a known size, and a stream has none. Use --max_steps.")
            cfg.max_steps = math.ceil(epochs * self._data.size / cfg.batch_size)
        for ema in (part for part in parts.values() if isinstance(part, EMA) and "ema_decay" in cfg.typed):
            if (highest := ema.decay_at(cfg.max_steps)) < cfg.ema_decay:
                notice(f"--ema_decay is ignored: the decay grows with the step, and ends at {highest:.4f}.")
        microbatch = cfg.batch_size // accelerator.num_processes // accelerator.gradient_accumulation_steps
        self.inference_batch = max(16, microbatch)
        check_trackers(cfg.log_with)
        real = self._data or self.space.real_data
        self._has_real_data = real is not None
        networks = [trained_against] if isinstance(trained_against, Input | str) else trained_against
        inputs = [*self.space.inputs, *(each for each in networks if isinstance(each, Input))]
        inputs += [Input(flag, fingerprint) for flag, fingerprint in (identity or {}).items()]
        self._scorer = None
        if cfg.fid_every:
            from common.evaluation.scoring import Scorer

            source = real.space.source if real else self.space.source
            self._scorer = Scorer.for_training(cfg, dataclasses.replace(self.space, source=source))
            inputs += self._scorer.inputs

        self._parts = Parts(parts, accelerator)
        self._saver = Saver(cfg, accelerator, Provenance(self.space, real, inputs), self._parts)
        self.step = self._saver.resume()
        state = self._saver.state
        own = [each.fingerprint if isinstance(each, Input) else each for each in networks]
        inherited = [*self.space.trained_against, *self.space.codec.trained_against]  # as of a teacher
        state["trained_against"] = sorted({*state["trained_against"], *own, *inherited} - {""})
        if self._scorer:
            self._scorer.features.refuse_among(state["trained_against"])
        for module in self._parts.modules.values():
            backend.broadcast_weights(module)
        for ddp in self._parts.replicated:
            backend.between_updates(ddp)
        self._saved_step = self.step
        self.data_is_new = not self.step or self._saver.has_new_data
        self._reporter = Reporter(cfg, accelerator, state, self.step, flops)
        if self.step < cfg.max_steps or self._saver.is_branching:  # a finished run's folder is left as it is
            self._reporter.open(self._saver.open(self.step, carry or {}), self.step)
            device = backend.device_name(accelerator.device) + ", sharded" * self._parts.sharded
            notice(
                f"{self._parts.size():,} parameters. {cfg.max_steps:,} steps of {cfg.batch_size} samples on "
                f"{accelerator.num_processes} x {device}, "
                f"mixed precision {cfg.mixed_precision}, {torch.get_num_threads()} CPU thread(s) each."
            )

        if self._saver.is_branching:  # at once, since its source may be pruned
            snapshot = self._saver.snapshot(self.step, None, False)
            backend.on_main(lambda: self._saver.write(snapshot, prune=False))

        optimizers = self._parts.optimizers.items()
        self._updaters = {name: Updater(each, accelerator.scaler, cfg.max_grad_norm) for name, each in optimizers}
        self._signals, self._phase = Signals(), Phase(self._parts)
        self._latest = "", math.nan  # the score that chooses the best checkpoint
        self._loaders: dict[int, Loader] = {}  # by the id of their data

    # ---- the loop

    def steps(self) -> Iterator[int]:
        """Yields the number of each update, from 1. After the loop's body it logs and saves, when those are due."""
        self._reporter.start()
        self._signals.catch()
        backend.at_exit(self._rescue)
        backend.flush()
        while self.step < self._end and not self._signals.agreed:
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
        """The randomness of each of this process's microbatches in this step."""
        accelerator = self.accelerator
        count = accelerator.gradient_accumulation_steps
        size = self.cfg.batch_size // (accelerator.num_processes * count)
        for index in range(count):
            first = (accelerator.process_index * count + index) * size
            backend.reseed(mix(self.cfg.seed, "global", self.step, first), accelerator.device)
            yield Rng(self.cfg.seed, "step", self.step, positions=range(first, first + size), device=accelerator.device)
            if index < count - 1:
                backend.flush()

    def microbatches(self, data: Data) -> Iterator[tuple[Batch, Rng]]:
        """This process's microbatches in this step, on the device and in the model's space, the same at each call."""
        if id(data) not in self._loaders:
            self._data = self._data if self._loaders else data
            self._loaders[id(data)] = Loader(data, self.cfg, range(self.step, self._end + 1))
            backend.at_exit(self._loaders[id(data)].close)
        self._signals.waiting(True)
        share = self._loaders[id(data)].share(self.step)
        self._signals.waiting(False)
        for index, rng in enumerate(self.rngs()):
            rows = slice(index * len(rng), (index + 1) * len(rng))
            drawing = [rng.at("posterior", self.step)] if data.samples_posterior else []
            yield data.prepare(share.map(operator.itemgetter(rows)), self.accelerator.device, *drawing), rng

    def update(self, optimizer: Optimizer, lr: float) -> None:
        """Average, unscale and clip the gradients, and step. A non-finite update is skipped on all processes."""
        self._signals.waiting(False)
        name = next(name for name, known in self._parts.optimizers.items() if known is bare(optimizer))
        is_first = name == next(iter(self._updaters))
        self._reporter.meters.add("grad_norm" if is_first else f"{name}_grad_norm", self._updaters[name].step(lr))
        for ddp in self._parts.replicated:
            backend.between_updates(ddp)

    def due(self, interval: int) -> bool:
        """True at every multiple of `interval`, and at the end of the run. The weights can then be read."""
        reached = bool(interval) and (self.step % interval == 0 or self.step == self.cfg.max_steps)
        self._phase.mark_trained()
        # A signal cuts a long report short, unless every process is needed for the save.
        self._signals.waiting(reached and self._phase.trained and not self._parts.sharded)
        return self._settled_if(reached)

    def preview_due(self) -> bool:
        """`due` at --sample_every. If that is 0, it is still true at the end, where the card can show a grid."""
        can_be_shown = not self.space.conditioned and self.space.kind != "beatmaps"
        return self.due(self.cfg.sample_every or self.cfg.max_steps * can_be_shown)

    def save_due(self) -> bool:
        """True if this step will end in a checkpoint. It asks the processes for signals, so all must call it."""
        self._signals.waiting(False)  # what a script does for a checkpoint is not abandoned
        self._phase.mark_trained()
        best = self._saver.state["best"]
        is_best = bool(best and best["step"] == self.step)
        return self._settled_if(self._is_in_series() or is_best)

    def _is_in_series(self) -> bool:
        """Whether this step would be saved even if it were not the best."""
        periodic = any(every and self.step % every == 0 for every in (self.cfg.save_every, self.cfg.keep_every))
        return self._stopping() or periodic or self.step == self._end

    def _stopping(self) -> bool:
        return self._signals.stopping(self.step, self._read_ahead)

    def _read_ahead(self) -> None:
        for loader in self._loaders.values() if self.step < self._end else ():
            loader.share(self.step + 1)

    def _settled_if(self, condition: bool) -> bool:
        """The caller is about to read the weights. On XLA each read would run the pending all-reduce again, and
        wait for ever for a replica that reads less often."""
        if condition:
            backend.flush()
            self._parts.gather_emas()
        return condition

    # ---- what a script reports

    def log(self, **values: Tensor) -> None:
        """Add to the means in the next log line. Nothing is read from the device."""
        for name, value in values.items():
            self._reporter.meters.add(name, value)

    def report(self, best: str = "", **scores: float | None) -> None:
        """Put scores in this step's log line. A new low of the one named `best` makes this the best checkpoint."""
        scores = {name: value if value is not None and math.isfinite(value) else None for name, value in scores.items()}
        self._reporter.add_scores(self.step, scores)
        if best and (value := scores[best]) is not None and (best == "fid" or not self.cfg.fid_every):
            named = (
                (f"FID of {self._scorer.num} samples", "fid_ref", "features") if self._scorer else (best, "val_data")
            )
            self._latest = best, value
            measure, known = self._saver.measure(*named), self._saver.state["best"]
            if known is None or known["measure"] != measure or value < known["value"]:
                self._saver.state["best"] = {"step": self.step, "measure": measure, "value": value}

    def log_images(self, images: Tensor, columns: int = 8) -> None:
        """Save uint8 (N, C, H, W) images as this step's grid. Every process must call it."""
        self._reporter.add_grid(self.step, images, columns, public=not self._has_real_data)

    def log_panels(self, *panels: Tensor) -> None:
        """Save batches in the model's space, side by side, as this step's grid. Every process must call it."""
        with backend.inference():
            pictures = [self.space.codec.to_uint8(x, x.new_zeros(len(x), 0)) for x in panels]
        self.log_images(*side_by_side(pictures, 8))

    def preview(self, *generators: Generator | tuple[Generator, Sampling], data: Data | None = None) -> None:
        """A grid from fixed seeds. Several generators stand side by side, with the same noise."""
        if self._stopping():
            return
        began = time.perf_counter()
        images, columns = preview(generators, self.space, data or self._data, self.inference_batch)
        reads_data = any((each[0] if isinstance(each, tuple) else each).reads_data for each in generators)
        self._reporter.add_grid(self.step, images, columns, public=not (reads_data or self.space.conditioned))
        self._reporter.pending["sampling_seconds"] = time.perf_counter() - began

    def score(self, generator: Generator, data: Data | None = None) -> None:
        """FID and its companions, as `common.eval_fid` gives them."""
        assert self._scorer, "score() needs --fid_every"
        if self._stopping():
            return
        request = Request(generator, self.space, generator.defaults, self._scorer.num, inputs=data or self._data)
        result = self._scorer.of_generator(request, self.inference_batch)
        self.report("fid", **{name: result[name] for name in ("fid", "kid", "precision", "recall")})
        self._saver.state["scores"]["fid_method"] = self._scorer.describe(self.cfg)

    # ---- after the loop's body

    @property
    def _end(self) -> int:
        return min(self.cfg.max_steps, self.cfg.stop_at or self.cfg.max_steps)

    def _finish_step(self) -> None:
        backend.flush()
        reporter, every = self._reporter, self.cfg.log_every
        saving, last = self.save_due(), self.step == self._end or self._stopping()
        logging = last or bool(reporter.pending) or bool(every and self.step % every == 0)
        reporter.advance(last)
        if not (logging or saving):
            return
        steps_per_second = reporter.collect(self.step)
        failing, lasting = self._read_failures()
        if lasting:
            self._saved_step = self.step  # so that nothing is rescued
        if logging or lasting:
            lr = next((updater.lr for updater in self._updaters.values()), 0.0)
            reporter.write_line(self.step, lr, steps_per_second, self._data)
        if lasting:
            raise UserError(
                f"The loss or its gradient has been NaN or infinite for {lasting} updates in a row, up to step "
                f"{self.step}. None was applied or saved. Check the data, or resume with a lower --lr."
            )
        signalled = bool(self._signals.agreed)
        backend.on_main(lambda: self._saver.check(wait=saving and not signalled))  # one snapshot in memory at a time
        if saving:  # while updates fail, the weights just saved may be the cause, so the way back is kept
            self._saver.note_save(self.step, self._is_in_series())
            snapshot = self._saver.snapshot(self.step, reporter.grid_file, reporter.is_public)
            self._saved_step = self.step
            prune = not failing
            if last:
                backend.on_main(lambda: self._saver.write(snapshot, prune, hurried=signalled))
            elif snapshot:
                self._saver.write_behind(snapshot, prune, then=reporter.plot)

    def _read_failures(self) -> tuple[bool, int]:
        """Report skipped updates. Returns whether the last one was, and the length of a streak that ends the run."""
        # A short run ends before _LASTING is reached. There, fp16 overflow with a finite loss is no failure.
        overflow = self.accelerator.scaler is not None and self._reporter.meters.totals.get("loss", [0, 0])[1] > 0
        failing, lasting, skipped = False, 0, 0
        for updater in self._updaters.values():
            in_a_row, total = updater.read_failures()
            at_the_end = self.step == self._end and in_a_row >= min(3, updater.count) and not overflow
            if in_a_row >= _LASTING or at_the_end:
                lasting = max(lasting, in_a_row)
            failing, skipped = failing or in_a_row > 0, skipped + total
        if skipped:
            notice(f"warning: skipped {skipped} non-finite update(s) up to step {self.step}.")
            self._saver.state["skipped_updates"] = self._saver.state.get("skipped_updates", 0) + skipped
        return failing, lasting

    def _close(self) -> None:
        for loader in self._loaders.values():
            loader.close()
        self._reporter.close(self.step, self.step == self.cfg.max_steps, interrupted=bool(self._signals.agreed))
        (name, value), best = self._latest, self._saver.state["best"]
        if self.step == self.cfg.max_steps and best and value > _WELL_ABOVE * best["value"]:
            notice(
                f"warning: {name} ended at {value:.4g}, and was {best['value']:.4g} at step {best['step']:,}. The run "
                f"has probably overfitted since. That step is in {self.folder / 'checkpoints/best'}."
            )
        if self._signals.agreed and self.step < self._end:
            backend.gather(None)  # the launcher kills the others as soon as one process exits
            raise SystemExit(128 + self._signals.agreed)

    def _rescue(self) -> None:
        """Save the last finished step, however the command ends.

        The main process does it alone, since others may be dead. So shards are saved only if all have failed together.
        """
        signals = self._signals
        signals.waiting(False)
        step = self.step if self._phase.trained else self.step - 1 if self._phase.untouched else 0
        able = signals.failed_together if self._parts.sharded else self.accelerator.is_main_process
        if step > self._saved_step and able and not signals.quitting:
            try:
                if step < self.step:
                    self._phase.rewind()
                self._reporter.collect(step, alone=True)
                if not signals.heard:
                    self._saver.outlast()
                if snapshot := self._saver.snapshot(step, self._reporter.grid_file, self._reporter.is_public):
                    self._saver.write(snapshot, prune=False, hurried=bool(signals.heard))
                notice(f"Step {step:,} is saved in {self.folder}. To go on, run the same command again.")
            except UserError as error:
                notice(f"warning: step {step:,} could not be saved. {error}")
        self._saver.outlast()
        if signals.failed_together:
            with contextlib.suppress(RuntimeError):
                backend.gather(None)  # the launcher kills the others as soon as one process exits
