"""A training run: the step counter, one optimizer update on any backend, and when to log, save and stop."""

import dataclasses
import inspect
import math
import os
import signal
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from common import backend, checkpoint, files, folder, logs, pretrained, scripts
from common.card import model_card
from common.config import RunConfig
from common.data.base import Data
from common.data.loader import Loader
from common.ema import EMA
from common.errors import UserError, notice
from common.generate import preview, side_by_side
from common.interfaces import Batch, Generator, Sampling, Space
from common.optim import MaskedOptimizer
from common.parts import Parts, bare
from common.rng import Rng, mix
from common.scoring import Scorer, refuse_trained_against

_LASTING = 20  # non-finite updates in a row that end a run; fp16 can need a dozen to find its scale


class Run:
    """Resumes from `cfg.output_dir` if it can. Each of `parts` is saved under its keyword.

    `data` is the training data, or just its space for a method that needs none. `flops` is the work per training
    sample. `carry` maps paths inside each checkpoint to files to put there. `identity` maps flags to fingerprints
    of what they name, which a resume must find unchanged. `trained_against` is the fingerprint of a feature
    network in the loss, which is then refused for scores.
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
        trained_against: str = "",
        **parts: nn.Module | EMA | Optimizer,
    ) -> None:
        self.cfg, self.accelerator, self.folder, self.step = cfg, accelerator, Path(cfg.output_dir), 0
        self.space = data if isinstance(data, Space) else data.space
        self._data = data if isinstance(data, Data) else None
        if epochs := getattr(cfg, "epochs", 0):
            if not (self._data and self._data.size):
                raise UserError("--epochs needs data of a known size, and a stream has none. Use --max_steps.")
            cfg.max_steps = math.ceil(epochs * self._data.size / cfg.batch_size)

        self._parts = Parts(parts, accelerator)
        self.inference_batch = max(
            16, cfg.batch_size // accelerator.num_processes // accelerator.gradient_accumulation_steps
        )
        self._flops, self._identity = flops, dict(identity or {})
        script = Path(inspect.getfile(type(cfg)))
        self._script, self._script_text = scripts.recorded_name(script), script.read_bytes()

        self._meters = logs.Meters()
        self._record: dict[str, Any] = {}  # host values for this step's log line
        self._state: dict[str, Any] = {
            "id": uuid.uuid4().hex[:12],
            "seconds": 0.0,
            "best": None,
            "scores": {},
            "trained_against": [],
        }
        self._updates: Counter[str] = Counter()
        self._failures: dict[str, Tensor] = {}  # per optimizer: [in a row, since the last report]
        self._failing, self._plotted, self._signal_time = False, -math.inf, 0.0
        self._loader: Loader | None = None
        self._logs: logs.Logs | None = None
        self._picture: Path | None = None
        self._lr, self._signal, self._stop_signal, self._polled = 0.0, 0, 0, 0

        logs.check_trackers(cfg.log_with)
        self._scorer = Scorer.for_training(cfg, self.space) if cfg.fid_every else None
        self._resume()
        self._state["trained_against"] = sorted({*self._state["trained_against"], trained_against} - {""})
        if self._scorer:
            refuse_trained_against(self._state["trained_against"], self._scorer.features)
        for module in self._parts.modules.values():
            backend.broadcast_weights(module)
        self._carried = backend.on_main(lambda: self._open({**self.space.codec.files(), **(carry or {})}))

    # ---- the loop

    def steps(self) -> Iterator[int]:
        """Yields the number of each update, from 1. After the loop's body it logs and saves, when those are due."""
        self._end = min(self.cfg.max_steps, self.cfg.stop_at or self.cfg.max_steps)
        self._clock, self._clock_step = time.perf_counter(), self.step
        if self._logs:
            self._logs.open_bar()
        self._catch_signals()
        backend.flush()
        while self.step < self._end and not self._stop_signal:
            self.step += 1
            yield self.step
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
        """This process's microbatches in this step, on the device and in the model's space."""
        if self._loader is None:
            self._data = data
            self._loader = Loader(data, self.cfg, range(self.step, self._end + 1))
            backend.at_exit(self._loader.close)
        share = self._loader.next()
        for index, rng in enumerate(self.rngs()):
            rows = slice(index * len(rng), (index + 1) * len(rng))
            yield data.prepare(Batch(*(part[rows] for part in share)), self.accelerator.device), rng

    def update(self, optimizer: Optimizer, lr: float) -> None:
        """Average, unscale and clip the gradients, and step. A non-finite update is skipped on all processes."""
        optimizer, scaler = bare(optimizer), self.accelerator.scaler
        name = next(name for name, known in self._parts.optimizers.items() if known is optimizer)
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        backend.average_gradients(gradients)
        if scaler is not None:
            scaler.unscale_(optimizer)
            scaler.update()
        norm = nn.utils.get_total_norm(gradients)
        finite = norm.isfinite()
        limit = self.cfg.max_grad_norm
        divisor = (norm / limit).clamp_min(1) if limit else torch.ones_like(norm)
        for group in optimizer.param_groups:
            group["lr"] = lr
        if isinstance(optimizer, MaskedOptimizer):
            optimizer.step(divisor=divisor, finite=finite)
        elif finite:  # any other optimizer costs one read from the device per step
            torch._foreach_div_(gradients, divisor)
            optimizer.step()
        optimizer.zero_grad()

        if name not in self._failures:
            self._failures[name] = torch.zeros(2).to(norm.device)
        in_a_row, total = self._failures[name].unbind()
        self._failures[name] = torch.stack([torch.where(finite, 0.0, in_a_row + 1), total + (~finite).float()])
        self._updates[name] += 1
        if name == next(iter(self._parts.optimizers)):
            self._lr = lr
            self._meters.add("grad_norm", norm)
        else:
            self._meters.add(f"{name}_grad_norm", norm)

    def due(self, interval: int) -> bool:
        """True at every multiple of `interval` and at the end of the run, unless the run is being interrupted."""
        reached = bool(interval) and (self.step % interval == 0 or self.step == self.cfg.max_steps)
        return self._settled_if(reached and not self._stopping())

    @property
    def saving(self) -> bool:
        """True if this step will end in a checkpoint."""
        best = self._state["best"]
        periodic = any(every and self.step % every == 0 for every in (self.cfg.save_every, self.cfg.keep_every))
        is_best = bool(best and best["step"] == self.step)
        return self._settled_if(self._stopping() or periodic or self.step == self._end or is_best)

    @staticmethod
    def _settled_if(condition: bool) -> bool:
        """The caller is about to read the weights. On XLA each read would run the pending all-reduce again, and
        wait for ever for a replica that reads less often."""
        if condition:
            backend.flush()
        return condition

    # ---- what a script reports

    def log(self, **values: Tensor) -> None:
        """Add to the means in the next log line. Nothing is read from the device."""
        for name, value in values.items():
            self._meters.add(name, value)

    def report(self, best: str = "", **scores: float | None) -> None:
        """Put scores in this step's log line. A new low of the one named `best` makes this the best checkpoint."""
        scores = {name: value if value is not None and math.isfinite(value) else None for name, value in scores.items()}
        self._record |= scores
        self._state["scores"] |= scores
        notice(f"step {self.step}: " + ", ".join(f"{k} {v:.4g}" for k, v in scores.items() if v is not None))
        if best and (value := scores[best]) is not None and (best == "fid" or not self.cfg.fid_every):
            measure = self._scorer.description if self._scorer else best
            known = self._state["best"]
            if known is None or known["measure"] != measure or value < known["value"]:
                self._state["best"] = {"step": self.step, "measure": measure, "value": value}

    def log_images(self, images: Tensor, columns: int = 8) -> None:
        """Save uint8 (N, C, H, W) pictures as this step's grid. Every process must call it."""
        self._picture = backend.on_main(lambda: self._writer.write_picture(logs.grid(images, columns), self.step))

    def log_panels(self, *panels: Tensor) -> None:
        """Save batches in the model's space, side by side, as this step's grid. Every process must call it."""
        with backend.inference():
            pictures = [self.space.codec.draw(x, x.new_zeros(len(x), 0)) for x in panels]
        self.log_images(*side_by_side(pictures, 8))

    def preview(self, *generators: Generator | tuple[Generator, Sampling], data: Data | None = None) -> None:
        """A grid from fixed seeds. Several generators stand side by side, with the same noise."""
        began = time.perf_counter()
        self.log_images(*preview(generators, self.space, data or self._data, self.inference_batch))
        self._record["sampling_seconds"] = time.perf_counter() - began

    def score(self, generator: Generator, data: Data | None = None) -> None:
        """FID and its companions, as `common.eval_fid` gives them."""
        assert self._scorer, "score() needs --fid_every"
        result = self._scorer.of_generator(generator, self.space, data or self._data, self.inference_batch)
        self.report("fid", **{name: result[name] for name in ("fid", "kid", "precision", "recall")})
        self._state["scores"]["fid_method"] = self._scorer.description

    # ---- the rest is bookkeeping

    @property
    def _writer(self) -> logs.Logs:
        assert self._logs
        return self._logs

    def _resume(self) -> None:
        def lock() -> None:
            descriptor = folder.lock(self.folder)
            backend.at_exit(lambda: os.close(descriptor))

        backend.on_main(lock)
        views = backend.gather(checkpoint.saved_steps(self.folder))
        if any(view != views[0] for view in views):
            raise UserError(
                f"The processes see different checkpoints in {self.folder}: steps {views}. "
                "Give --output_dir a folder that all machines share."
            )
        if not (newest := backend.on_main(lambda: checkpoint.latest(self.folder))):
            if self.cfg.init_from:
                source = pretrained.open_checkpoint(self.cfg.init_from, "--init_from")
                self._parts.initialize(source, self.space)
                self._state["trained_against"] = source.trained_against
            return

        saved = checkpoint.Checkpoint(self.folder / "checkpoints" / newest.name)
        changes = folder.check_resumable(saved, self.cfg, self.space, self._identity)
        afresh = self._parts.restore(saved, saved.config["settings"]["optimizer"] == self.cfg.optimizer)
        changes += [f"the kind of {name}, so its state starts afresh" for name in afresh]
        self.step, self._state = saved.step, saved.config["state"]
        self._meters.totals = self._state["meters"]
        if self.accelerator.scaler is not None and self._state["scaler"]:
            self.accelerator.scaler.load_state_dict(self._state["scaler"])
        if scripts.edited_since(saved, Path(inspect.getfile(type(self.cfg)))):
            changes.append(f"the text of {self._script}")
        notice(f"Resuming from {saved.path}." + "".join(f"\n  Changed: {change}" for change in changes))

    def _open(self, carry: Mapping[str, Path]) -> dict[str, Path]:
        """The first writes to the folder, once nothing can refuse the run any more."""
        cfg = self.cfg
        settings = dataclasses.asdict(cfg) | {"num_processes": self.accelerator.num_processes}
        folder.tidy(self.folder, self.step)
        if self._state["best"]:
            checkpoint.mark_best(self.folder, self._state["best"]["step"])
        files.write_json(self.folder / "config.json", settings)
        with files.atomic(self.folder / Path(self._script).name) as partial:
            partial.write_bytes(self._script_text)
        main = self._parts.modules.get("model", next(iter(self._parts.modules.values())))
        size = sum(p.numel() for p in main.parameters())
        notice(
            f"{size:,} parameters. {cfg.max_steps:,} steps of {cfg.batch_size} samples on "
            f"{self.accelerator.num_processes} x {self.accelerator.device.type}, mixed precision {cfg.mixed_precision}."
        )
        self._logs = logs.Logs(self.folder, self.step, cfg.max_steps)
        backend.at_exit(self._logs.close)
        self._logs.track(self.accelerator, cfg.log_with, self._state["id"], settings)
        return folder.stage(self.folder, carry)

    def _catch_signals(self) -> None:
        def note(number: int, _: Any) -> None:
            if number == signal.SIGINT and self._signal and time.monotonic() > self._signal_time + 2:
                raise KeyboardInterrupt  # a second Ctrl-C; the launcher's echo of the first comes sooner
            self._signal, self._signal_time = number, time.monotonic()

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                previous = signal.signal(number, note)
                backend.at_exit(lambda number=number, previous=previous: signal.signal(number, previous))  # type: ignore[misc]

    def _stopping(self) -> bool:
        """Whether any process has had a signal. They agree once per step; XLA replicas, once per log step."""
        if self._polled != self.step:
            self._polled = self.step
            costly = backend.on_xla() and self.accelerator.num_processes > 1
            if not costly or self.step % (self.cfg.log_every or 50) == 0:
                self._stop_signal = max(backend.gather(self._signal))
        return bool(self._stop_signal)

    def _finish_step(self) -> None:
        backend.flush()
        saving, last = self.saving, self.step == self._end or self._stopping()
        logging = last or bool(self._record) or bool(self.cfg.log_every and self.step % self.cfg.log_every == 0)
        if self._logs:
            self._logs.advance(last)
        if not (logging or saving):
            return
        self._meters.collect()
        lasting = self._read_failures()
        now = time.perf_counter()
        rate = (self.step - self._clock_step) / (now - self._clock)
        self._state["seconds"] += now - self._clock
        self._clock, self._clock_step = now, self.step
        if logging or lasting:
            self._write_log_line(rate)
        if lasting:
            raise UserError(
                f"The loss or its gradient has been NaN or infinite for {lasting} updates in a row, up to step "
                f"{self.step}. None was applied or saved. Check the data, or resume with a lower --lr."
            )
        if saving:
            backend.on_main(self._save)

    def _read_failures(self) -> int:
        """Report skipped updates, and return the length of a streak of them that should end the run."""
        skipped = lasting = 0
        self._failing = False
        for name, counts in self._failures.items():
            in_a_row, total = (int(count) for count in counts.cpu().tolist())
            self._failures[name] = torch.tensor([in_a_row, 0.0]).to(counts.device)
            # A short run ends before _LASTING is reached. There, fp16 overflow with a finite loss is no failure.
            overflow = self.accelerator.scaler is not None and self._meters.totals.get("loss", [0, 0])[1] > 0
            at_the_end = self.step == self._end and in_a_row >= min(3, self._updates[name]) and not overflow
            if in_a_row >= _LASTING or at_the_end:
                lasting = max(lasting, in_a_row)
            skipped, self._failing = skipped + total, self._failing or in_a_row > 0
        if skipped:
            notice(f"warning: skipped {skipped} non-finite update(s) up to step {self.step}.")
            self._state["skipped_updates"] = self._state.get("skipped_updates", 0) + skipped
        return lasting

    def _write_log_line(self, steps_per_second: float) -> None:
        cfg = self.cfg
        record: dict[str, Any] = {"step": self.step, "loss": None, **self._meters.pop_means(), "lr": self._lr}
        if self._data and self._data.size:
            record["epoch"] = self.step * cfg.batch_size / self._data.size
        record["samples_per_second"] = steps_per_second * cfg.batch_size
        if self._flops:
            record["flops_per_second"] = record["samples_per_second"] * self._flops
        record |= {"seconds": self._state["seconds"], "seconds_left": (cfg.max_steps - self.step) / steps_per_second}
        record["peak_memory_mb"] = backend.peak_memory_mb(self.accelerator.device)
        if skipped := self._state.pop("skipped_updates", 0):
            record["skipped_updates"] = skipped
        if self._data and (unreadable := set().union(*backend.gather(set(self._data.skipped)))):
            record["skipped_files"] = len(unreadable)
        record, self._record = record | self._record, {}
        self._state["scores"]["loss"] = record["loss"]
        backend.on_main(lambda: self._writer.write(record))

    def _save(self) -> None:
        cfg, scaler = self.cfg, self.accelerator.scaler
        tensors, texts = self._parts.pack()
        extras: dict[str, Path | bytes] = {**self._carried, **texts, Path(self._script).name: self._script_text}
        settings = dataclasses.asdict(cfg)
        if self.step == cfg.max_steps:
            card = model_card(self._script, settings, self.step, self._state["scores"], bool(self._picture))
            extras["README.md"] = card.encode(errors="replace")
            if self._picture and self._picture.exists():
                extras["samples.png"] = self._picture
        config = {
            "script": self._script, "script_digest": scripts.fingerprint(self._script_text), "step": self.step,
            "settings": settings, "space": checkpoint.describe_space(self.space), "identity": self._identity,
            "state": self._state | {"meters": self._meters.totals, "scaler": scaler.state_dict() if scaler else None},
        }  # fmt: skip
        checkpoint.write(checkpoint.step_folder(self.folder, self.step), config, tensors, extras)
        if self._state["best"]:
            checkpoint.mark_best(self.folder, self._state["best"]["step"])
        if not self._failing:  # the weights just saved may be the cause, so keep the way back
            checkpoint.prune(self.folder, cfg.keep, cfg.keep_every)
        if time.monotonic() > self._plotted + 30 and self.step < self._end and not self._stop_signal:
            self._writer.plot()
            self._plotted = time.monotonic()

    def _close(self) -> None:
        if self._loader:
            self._loader.close()
        if self._logs:
            self._logs.close()
            self._logs.plot()
            print(
                f"Step {self.step:,} of {self.cfg.max_steps:,} is in {checkpoint.step_folder(self.folder, self.step)}."
            )
            if self._picture:
                print(f"Pictures: {self._picture}")
            if self.step < self.cfg.max_steps:
                print("To go on, run the same command again" + ("." if self._stop_signal else " without --stop_at."))
            elif self._picture:
                print(f"Next: python -m common.sample {self.folder} --out samples.png")
                print(f"      python -m common.eval_fid {self.folder}")
        if self._stop_signal and self.step < self._end:
            backend.gather(None)  # the launcher kills the others as soon as one process exits
            raise SystemExit(128 + self._stop_signal)
