"""Kill a run that saves at every step, at random moments, and check that it ends as an unbroken run does.

python -m benchmarks.soak --kills 30
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parent.parent


def newest(run: Path) -> int:
    return max((int(path.name[5:]) for path in run.glob("checkpoints/step_*")), default=0)


def soak(kills: int = 30, seed: int = 0, folder: Path | None = None) -> None:
    """Each kill comes up to 0.3 s after the process's second save, when much of the time goes to saving."""
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = (folder or Path(scratch)) / "killed", (folder or Path(scratch)) / "unbroken"
        command = [
            sys.executable,
            str(ROOT / "train_dit.py"),
            "--model",
            "DiT-Nano",
            "--batch_size",
            "4",
            "--threads",
            "1",
        ]
        command += ["--max_steps", "1000000", "--log_every", "1", "--sample_every", "0", "--keep", "2", "--no_compile"]
        chance, mid_save = random.Random(seed), 0

        def launch(run: Path, *flags: str) -> subprocess.Popen[str]:
            return subprocess.Popen(
                [*command, "--output_dir", str(run), *flags],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )

        def check_start(output: str, step: int) -> None:
            if "damaged" in output or (step and f"Resuming from {killed}/checkpoints/step_{step:07d}" not in output):
                sys.exit(f"It did not resume from step {step}:\n{output}")

        for kill in range(kills):
            step, process = newest(killed), launch(killed, "--save_every", "1")
            while newest(killed) < step + 2:
                if process.poll() is not None:
                    sys.exit(f"The run ended by itself:\n{process.communicate()[0]}")
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 0.3))
            process.kill()
            check_start(process.communicate()[0], step)
            mid_save += any(killed.glob("checkpoints/.partial-*"))
            print(f"kill {kill + 1}: resumed from step {step}, reached step {newest(killed)}", flush=True)

        step = newest(killed)
        ends = [launch(run, "--stop_at", str(step + 5)) for run in (killed, unbroken)]
        outputs = [process.communicate()[0] for process in ends]
        check_start(outputs[0], step)
        for name in ("model", "ema", "optimizer"):
            ours, theirs = (run / f"checkpoints/step_{step + 5:07d}/{name}.safetensors" for run in (killed, unbroken))
            if ours.read_bytes() != theirs.read_bytes():
                sys.exit(f"{name} differs from the unbroken run's.")
        if len((killed / "log.jsonl").read_text().splitlines()) != step + 5:
            sys.exit("log.jsonl does not have each step once.")
        print(f"Bit-identical at step {step + 5} after {kills} kills, {mid_save} of them while saving or pruning.")


if __name__ == "__main__":
    tyro.cli(soak, use_underscores=True)
