"""Ordinary disks, networks and machines: a fault loses no finished step, and leaves no wrong result behind."""

import functools
import http.server
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

from common import pretrained
from common.codecs import Pixels
from common.interfaces import Space
from common.logs import Logs

from helpers import (
    NANO,
    QUIET,
    ROOT,
    Process,
    assert_identical,
    last,
    log,
    pictures,
    put,
    refused,
    run,
    sample,
    snapshot,
    spawn,
    steps_saved,
    tensors,
    wait_for,
    write_folder,
    write_shard,
)  # fmt: skip

TAE = ("train_tae.py", "--model", "tae_nano", *QUIET)
GET = ("train_get.py", "--model", "GET-Nano", *QUIET, "--max_steps", 2)
IMPATIENT = "import time; time.sleep = lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01))\n"


@pytest.fixture(scope="module")
def command(images):
    every = ("--log_every", 1, "--save_every", 0, "--eval_every", 3, "--sample_every", 3)
    return (*TAE, "--data", images, "--max_steps", 6, *every)


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(*command, "--output_dir", folder)
    return folder


def assert_as_unbroken(folder, unbroken):
    assert_identical(folder, unbroken)
    assert_identical(folder / "checkpoints/best", unbroken / "checkpoints/best")
    assert all(log(folder, key) == pytest.approx(log(unbroken, key)) for key in ("step", "loss", "val_mse"))
    assert sorted(os.listdir(folder / "samples")) == sorted(os.listdir(unbroken / "samples"))


def zero_the_middle(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2] + bytes(512) + content[len(content) // 2 + 512 :])


def failing_reads(name, tries, error="EIO"):
    """The attempts to open this file whose numbers are in `tries` fail."""
    return f"""{IMPATIENT}
import errno, os, sys
count = [0]
def hook(event, details):
    if event == "open" and str(details[0]).endswith({name!r}):
        count[0] += 1
        if count[0] in {tries!r}:
            raise OSError(errno.{error}, os.strerror(errno.{error}))
sys.addaudithook(hook)
"""


def during(method, step, action):
    """Does `action` when the script calls that method of Run in that step."""
    return f"""
import os, signal, time, torch
from common.run import Run
def hooked(self, *args, original=Run.{method}, **options):
    if self.step == {step}:
        {action}
    return original(self, *args, **options)
Run.{method} = hooked
"""


# ---------------------------------------------------------------------------------------------------- damaged files


def test_a_checksum_catches_zeros_in_a_checkpoint_and_the_one_before_is_used(command, unbroken, tmp_path):
    flags = (*command, "--output_dir", tmp_path / "run", "--save_every", 1)
    run(*flags, "--stop_at", 5)
    zero_the_middle(last(tmp_path / "run") / "model.safetensors")
    assert pretrained.load(tmp_path / "run").path.name == "step_0000004"
    named = "step_0000005/model.safetensors"
    assert named in refused("common.sample", last(tmp_path / "run"), "--weights", "raw", "--out", tmp_path / "x.png")
    message = run(*flags).err
    assert named in message and re.search("Resuming from .*step_0000004", message)
    assert_as_unbroken(tmp_path / "run", unbroken)


def test_a_checksum_catches_zeros_in_a_shard_of_pairs(teacher, tmp_path):
    making = (*GET, "--teacher", teacher, "--teacher_steps", 1, "--num_pairs", 40, "--pairs", tmp_path / "pairs")
    run(*making, "--output_dir", tmp_path / "a")
    whole = (shard := tmp_path / "pairs/shard_000000.safetensors").read_bytes()
    zero_the_middle(shard)
    assert shard.name in refused(*GET, "--pairs", tmp_path / "pairs", "--output_dir", tmp_path / "b")
    assert shard.name in run(*making, "--output_dir", tmp_path / "b").err and shard.read_bytes() == whole


def test_a_damaged_autoencoder_inside_a_checkpoint_is_named(tmp_path):
    work = shutil.copytree(ROOT / "tests/fixtures/format_1/latent", tmp_path / "latent")
    zero_the_middle(last(work) / "autoencoder/ema.safetensors")
    assert "autoencoder is damaged" in refused("common.sample", work, "--out", tmp_path / "x.png")


def test_without_its_optimizer_files_a_run_still_samples_and_starts_others(command, unbroken, tmp_path):
    slim = shutil.copytree(unbroken, tmp_path / "slim")
    for file in slim.glob("checkpoints/*/optimizer.*"):
        file.unlink()
    assert np.array_equal(sample(slim, tmp_path, "--num", 2), sample(unbroken, tmp_path, "--num", 2))
    assert "step_0000006" in run(*command, "--output_dir", tmp_path / "new", "--init_from", slim, "--stop_at", 1).err
    before = snapshot(slim)
    assert "--init_from" in refused(*command, "--output_dir", slim, "--max_steps", 9) and snapshot(slim) == before


# ----------------------------------------------------------------------------------------------------------- caches


def test_no_read_error_leaves_a_gap_in_the_latent_cache(autoencoder, tmp_path):
    data = write_folder(tmp_path / "data", pictures(12)[0])
    large = "from common.data import images; images._SMALL_COUNT = 0\n"  # so that files are read as needed
    large += "import common.files.digests as digests; digests._BLOCKS = 0\n"  # and not for the fingerprint

    def cache(name, start=run, before=""):
        flags = (*NANO, "--data", data, "--vae", autoencoder, "--max_steps", 1, "--output_dir", tmp_path / name / "run")
        start(*flags, env={"GENERATIVE_SCRIPTS_CACHE": str(tmp_path / name)}, before=large + before)
        return [file.read_bytes() for file in (tmp_path / name).glob("latents/*/shard_*")]

    # The look at its header may take a few tries, and the fault comes after those.
    clean = cache("clean")
    assert len(clean) == 1 and cache("once", before=failing_reads("0005.png", range(1, 30, 2))) == clean
    assert cache("lasting", refused, failing_reads("0005.png", range(30, 9999)).replace("+= 1", "+= 10")) == []
    assert cache("denied", before=failing_reads("0005.png", range(9999), "EACCES")) != clean == cache("denied")


def test_no_read_error_leaves_a_gap_in_the_reference_statistics(images, classifier, tmp_path):
    flags = ("common.eval_fid", images, "--features", classifier, "--json", "--ref")
    flags += (write_folder(tmp_path / "data", pictures(12, seed=3)[0]),)
    env = {"GENERATIVE_SCRIPTS_CACHE": str(tmp_path / "cache")}
    assert "0005.png" in refused(*flags, env=env, before=failing_reads("0005.png", range(9999)))
    assert run(*flags, env=env, before=failing_reads("0005.png", range(9999), "EACCES")).json["num_reference"] == 11
    assert not list(tmp_path.glob("cache/statistics/*"))
    first = run(*flags, env=env, before=failing_reads("0005.png", range(1, 30, 2))).json
    statistics, thumbnails = tmp_path.glob("cache/statistics/*")
    zero_the_middle(statistics)
    zero_the_middle(thumbnails)
    assert first["num_reference"] == 12 and run(*flags, env=env).json == first


@pytest.mark.parametrize("kind", ["latents", "beatmaps", "parquet"])
def test_a_cache_that_cannot_be_written_is_done_without(kind, images, maps, autoencoder, tmp_path):
    import datasets

    blocked = put(tmp_path / "file", b"") / "cache"  # no user can write there, not even root
    flags = {"latents": (images, "--vae", autoencoder), "beatmaps": (maps, "--seq_len", 16)}.get(kind)
    if kind == "parquet":
        content = [file.read_bytes() for file in write_folder(tmp_path / "data", pictures(5)[0]).iterdir()]
        datasets.Dataset.from_dict({"image": content}).to_parquet(*(flags := (tmp_path / "train.parquet",)))
    result = run(
        *NANO, "--max_steps", 2, "--output_dir", tmp_path / "run", "--data", *flags,
        env={"GENERATIVE_SCRIPTS_CACHE": str(blocked)},
        before=f"import datasets; datasets.config.HF_DATASETS_CACHE = {str(blocked)!r}",
    )  # fmt: skip
    assert str(blocked) in result.err and steps_saved(tmp_path / "run") == [2]


def test_a_mount_that_cannot_rename_a_folder_is_found_before_the_first_step(command, tmp_path):
    mount = """
import errno, os, sys
def hook(event, details):
    if event == "os.rename" and os.path.isdir(details[0]):
        raise OSError(errno.ENOTSUP, "Operation not supported")
sys.addaudithook(hook)
"""
    assert "cannot rename a folder" in refused(*command, "--output_dir", tmp_path, before=mount)
    assert os.listdir(tmp_path) == [".lock"]


# ------------------------------------------------------------------------------------------- a run that breaks off


@pytest.mark.parametrize(
    "method, step, action, status, saved",
    [
        ("preview", 3, "1 / 0", 1, 3),
        ("report", 6, "1 / 0", 1, 6),
        ("microbatches", 5, "torch.empty(2**60, dtype=torch.uint8)", 1, 4),
        ("update", 2, "os.kill(os.getpid(), signal.SIGHUP)", 129, 2),
        ("update", 6, "os.kill(os.getpid(), signal.SIGTERM)", 0, 6),
        ("preview", 3, "os.kill(os.getpid(), signal.SIGTERM); time.sleep(40)", 143, 3),
    ],
    ids=["preview", "validation", "memory", "SIGHUP", "SIGTERM in the last step", "SIGTERM in a long preview"],
)
def test_the_last_finished_step_is_saved_and_the_rerun_ends_with_the_unbroken_weights(
    command, unbroken, tmp_path, method, step, action, status, saved
):
    flags = (*command, "--output_dir", tmp_path)
    result = Process(*flags, before=during(method, step, action)).wait(30)
    assert (result.code, steps_saved(tmp_path)[-1:]) == (status, [saved]), result.err
    assert ("Traceback" in result.err) == (action == "1 / 0")
    assert ("--gradient_accumulation_steps" in result.err) == ("torch.empty" in action)
    run(*flags)
    assert_identical(tmp_path, unbroken)
    after = [
        [line["val_mse"] for line in log(each) if line["step"] > saved and "val_mse" in line]
        for each in (tmp_path, unbroken)
    ]
    assert after[0] == after[1]


def test_a_copy_that_updates_after_it_reports_is_never_saved_halfway(command, unbroken, tmp_path):
    text, update = (ROOT / "train_tae.py").read_text(), "        ema.update(step)\n"
    script = put(tmp_path / "late.py", text.replace(update, "        run.due(1)\n" + update).encode())
    flags = (script, *command[1:], "--output_dir", tmp_path / "run")
    assert Process(*flags, before=during("due", 5, "1 / 0")).wait().code == 1
    assert steps_saved(tmp_path / "run") == [3]
    run(*flags)
    assert_as_unbroken(tmp_path / "run", unbroken)


def test_when_one_process_s_worker_is_killed_all_save_and_stop(images, tmp_path):
    flags = (*NANO, "--data", images, "--max_steps", 10**6, "--log_every", 1, "--save_every", 0, "--num_workers", 1)
    job = spawn(*flags, "--output_dir", tmp_path / "a", processes=2)
    wait_for(lambda: (tmp_path / "a/log.jsonl").exists() and (tmp_path / "a/log.jsonl").stat().st_size)
    psutil.Process(job[1].process.pid).children()[0].kill()
    for result in [process.wait(60) for process in job]:
        assert result.code == 1 and "--num_workers" in result.err and "Traceback" not in result.err, result.err
    (step,) = steps_saved(tmp_path / "a")
    assert step >= log(tmp_path / "a", "step")[-1]
    run(*flags, "--output_dir", tmp_path / "b", "--stop_at", step, processes=2)
    assert_identical(tmp_path / "a", tmp_path / "b")


def writing(action):
    """Does `action` before a checkpoint's first file is written."""
    return f"""
import os, signal, threading, time
from common.checkpoint import writing
trainer, later = os.getpid(), threading.Event()
def save_file(tensors, file, original=writing.save_file, **options):
    if file.name == "model.safetensors":
        {action}
    original(tensors, file, **options)
writing.save_file = save_file
"""


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(command, tmp_path):
    slow = writing("assert later.wait(30)") + during("update", 6, "later.set()")
    run(*command, "--keep", 0, "--output_dir", tmp_path / "slow", before=slow)
    run(*command, "--stop_at", 3, "--output_dir", tmp_path / "paused")
    assert_identical(tmp_path / "slow/checkpoints/step_0000003", tmp_path / "paused")


def test_a_write_that_fails_in_the_background_ends_the_run_which_then_tries_once_more(command, unbroken, tmp_path):
    flags = (*command, "--output_dir", tmp_path, "--save_every", 1)
    assert "free space" in refused(*flags, before=writing("if '0002' in str(file): raise OSError(28, 'No space')"))
    assert steps_saved(tmp_path) == [1, 3]
    run(*flags)
    assert_as_unbroken(tmp_path, unbroken)


def test_the_save_after_sigterm_outlives_a_launcher_s_kill(command, unbroken, tmp_path):
    killed = "os.setsid()\n" + writing("os.killpg(trainer, signal.SIGKILL); time.sleep(0.2)")
    before = "import os; " + killed + during("update", 2, "os.kill(trainer, signal.SIGTERM)")
    assert Process(*command, "--output_dir", tmp_path, before=before).wait().code == -signal.SIGKILL
    wait_for(lambda: steps_saved(tmp_path) == [2], 20)
    run(*command, "--output_dir", tmp_path)
    assert_as_unbroken(tmp_path, unbroken)


@pytest.fixture
def server(tmp_path):
    """Serves a shard. Its `answers` are for the next requests: a status, 'cut' for half the file, or None."""
    content = write_shard(tmp_path / "web/a.tar", *pictures(40)).read_bytes()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not (answer := next(self.server.answers, None)):
                return super().do_GET()
            self.send_response(200 if answer == "cut" else answer)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2])

    handler = functools.partial(Handler, directory=tmp_path / "web")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as served:
        served.answers, served.url = iter(()), f"http://127.0.0.1:{served.server_port}/a.tar"
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


def test_a_flaky_server_changes_nothing(server, tmp_path):
    flags = (*NANO, "--data", server.url, "--max_steps", 30, "--shuffle_buffer", 8, "--output_dir")
    run(*flags, tmp_path / "a")
    server.answers = iter([503, "cut", None] * 99)
    run(*flags, tmp_path / "b", before=IMPATIENT)
    assert_identical(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("signalled, workers", [(False, 0), (True, 0), (True, 1)])
def test_when_the_server_goes_away_the_run_saves_and_hears_sigterm_meanwhile(server, tmp_path, signalled, workers):
    flags = (*NANO, "--data", server.url, "--max_steps", 10**6, "--log_every", 1, "--save_every", 0)
    flags += ("--shuffle_buffer", 8, "--num_workers", workers, "--output_dir", tmp_path / "run")
    job = Process(*flags, before="" if signalled else IMPATIENT)
    wait_for(lambda: (tmp_path / "run/log.jsonl").exists() and (tmp_path / "run/log.jsonl").stat().st_size)
    refusals = []
    server.answers = iter(lambda: refusals.append(1) or 503, None)
    if signalled:
        wait_for(lambda: len(refusals) >= 4)
        os.kill(job.process.pid, signal.SIGTERM)
    result = job.wait(60)
    assert result.code == (143 if signalled else 1) and "Traceback" not in result.err, result.err
    assert len(refusals) < 9 if signalled else server.url in result.err
    assert steps_saved(tmp_path / "run")[-1] >= log(tmp_path / "run", "step")[-1]


def test_ctrl_c_at_start_up_ends_in_a_message(command, tmp_path):
    interrupt = "import sys; sys.addaudithook(lambda event, details: {} and signal.raise_signal(signal.SIGINT))"
    while_importing = interrupt.format("event == 'import' and details[0] == 'torch'")
    code = f"import runpy, signal; {while_importing}; runpy.run_path('train_dit.py', run_name='__main__')"
    early = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    while_reading = "import signal; " + interrupt.format("event == 'open' and 'ubyte' in str(details[0])")
    late = Process(*command, "--output_dir", tmp_path, before=while_reading).wait()
    assert (early.returncode, late.code) == (-signal.SIGINT, 130)
    assert all("Interrupted" in text and "Traceback" not in text for text in (early.stderr, late.err))


# ------------------------------------------------------------------------------------ a source that is still training


@pytest.mark.parametrize("student", ["speedup", "get", "dit"])
def test_a_student_resumes_with_the_weights_that_it_began_with(student, images, tmp_path):
    source = (*(TAE if student == "dit" else NANO), "--data", images, "--output_dir", "source", "--keep", 1)
    flags = {
        "speedup": ("train_speedup.py", *QUIET, "--teacher", "source", "--nfe", 2, "--critic_steps", 1),
        "get": (*GET, "--teacher", "source", "--teacher_steps", 1, "--num_pairs", 20),
        "dit": (*NANO, "--data", images, "--vae", "source"),
    }[student] + ("--max_steps", 3, "--output_dir")
    run(*source, "--stop_at", 2, cwd=tmp_path)
    run(*flags, "unbroken", cwd=tmp_path)
    run(*flags, "paused", "--stop_at", 1, cwd=tmp_path)
    run(*source, "--stop_at", 4, cwd=tmp_path)
    assert steps_saved(tmp_path / "source") == [4] and "its step 2" in run(*flags, "paused", cwd=tmp_path).err
    assert_identical(tmp_path / "paused", tmp_path / "unbroken")
    if student == "speedup":  # but another run under that name is another teacher
        shutil.rmtree(tmp_path / "source")
        run(*source, "--stop_at", 1, cwd=tmp_path)
        assert "what --teacher holds" in refused(*flags, "paused", cwd=tmp_path)


def test_a_run_can_be_sampled_while_it_prunes(images, tmp_path):
    flags = ("--max_steps", 10**6, "--save_every", 1, "--keep", 1, "--output_dir", tmp_path / "run")
    training = Process(*NANO, "--data", images, *flags)
    slow = f"""
import os, sys, time
def newest():
    return max(name for name in os.listdir({str(tmp_path / "run/checkpoints")!r}) if name.startswith("step"))
def hook(event, details):  # between finding the checkpoint and reading its weights, two more are saved
    for _ in range(2 * (event == "open" and str(details[0]).endswith("train_dit.py"))):
        before = newest()
        while newest() == before:
            time.sleep(0.01)
sys.addaudithook(hook)
"""
    try:
        wait_for(lambda: steps_saved(tmp_path / "run"))
        assert sample(tmp_path / "run", tmp_path, "--num", 1, "--steps", 1, before=slow).shape == (1, 8, 8, 1)
        wait_for(lambda: len(steps_saved(tmp_path / "run")) == 1)  # and then that one goes too
    finally:
        training.process.kill()


# ------------------------------------------------------------------------------------------------------------ memory


def test_labels_for_many_samples_of_many_classes_take_flat_memory():
    space = Space(Pixels((1, 8, 8)), [str(label) for label in range(20_000)])
    with torch.profiler.profile(profile_memory=True) as profile:
        labels = space.labels_at((torch.arange(10_000) * 2 + 0.5) / 20_000)
    assert labels.tolist() == list(range(0, 20_000, 2))
    assert max(event.cpu_memory_usage for event in profile.events()) < 50e6  # all at once is 1.6e9


def test_a_long_log_is_resumed_and_plotted_in_flat_memory(tmp_path):
    def peak(lines):
        (tmp_path / "log.jsonl").write_text("".join(f'{{"step": {i}, "loss": {1 / i}}}\n' for i in range(1, lines + 2)))
        tracemalloc.start()
        logs = Logs(tmp_path, lines, lines)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        logs.plot()
        assert log(tmp_path, "step") == list(range(1, lines + 1))
        return used

    assert peak(24_000) < 1.5 * peak(6_000)


def test_a_step_that_breaks_off_after_batch_norm_has_run_is_saved_as_the_step_before(images, tmp_path):
    text = (ROOT / "examples/train_classifier.py").read_text().replace("nn.GroupNorm(4, 32)", "nn.BatchNorm2d(32)")
    flags = (put(tmp_path / "norm.py", text.encode()), *QUIET, "--data", images, "--max_steps", 6, "--output_dir")
    assert Process(*flags, tmp_path / "a", before=during("log", 4, "1 / 0")).wait().code == 1
    run(*flags, tmp_path / "b", "--stop_at", 3)
    assert steps_saved(tmp_path / "a") == [3] and "model/stem.1.running_mean" in tensors(tmp_path / "a")
    assert_identical(tmp_path / "a", tmp_path / "b")
