"""Two machines on loopback: they end together when one fails, and wait for one that is slow."""

import os
import signal

import psutil
import pytest
import torch.distributed as dist

from helpers import NANO, ROOT, Process, config, finish, free_port, launcher, log, put, run, steps_saved, wait_for

SECOND_IS_SLOW = """
import datetime, runpy, time
import torch.distributed as dist
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel as DDP

def late(self, *args, original=Accelerator.prepare):
    time.sleep(5 * self.process_index)
    return original(self, *args)

def impatient(self, *args, original=DDP.__init__, **options):  # as NCCL is, after 10 minutes
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=3))
    original(self, *args, **options)
    dist.group.WORLD.set_timeout(datetime.timedelta(minutes=3))

Accelerator.prepare = late
DDP.__init__ = impatient
runpy.run_module("train_dit", run_name="__main__", alter_sys=True)
"""


def launch(*commands):
    """The real launcher for each machine's command. Returns their results."""
    flags = ("--num_processes", 2, "--main_process_port", free_port())
    launchers = [
        launcher("multi_node", *flags, "--machine_rank", rank, *command, env={"PYTHONPATH": str(ROOT)})
        for rank, command in enumerate(commands)
    ]
    return [finish(each) for each in launchers]


def test_two_launchers_train_as_one_process_does_though_one_is_slow_to_start(images, tmp_path):
    flags = (*NANO[1:], "--data", images, "--max_steps", 10, "--log_every", 1, "--output_dir")
    command = (put(tmp_path / "slow.py", SECOND_IS_SLOW.encode()), *flags, tmp_path / "two")
    for result in launch(command, command):
        assert result.code == 0 and "error" not in result.out, result.out
    run("train_dit.py", *flags, tmp_path / "one")
    assert config(tmp_path / "two")["num_processes"] == 2
    assert log(tmp_path / "two", "loss") == pytest.approx(log(tmp_path / "one", "loss"), rel=1e-4, abs=1e-4)
    assert log(tmp_path / "two", "grad_norm") == pytest.approx(log(tmp_path / "one", "grad_norm"), rel=2e-3)


def test_two_launchers_end_together_with_the_cause_when_one_lacks_its_data(images, tmp_path):
    """The first one lacks it, and takes the launchers' store with it."""
    command = (*NANO, "--output_dir", tmp_path / "run", "--data")
    first, second = launch((*command, tmp_path / "absent"), (*command, images))
    assert first.code != 0 and f"error: --data {tmp_path / 'absent'}" in first.out, first.out
    assert second.code != 0 and f"has failed: --data {tmp_path / 'absent'}" in second.out, second.out


@pytest.fixture
def machine(images, tmp_path):
    """Starts one machine's process, with the environment and the store that a launcher would give it."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def start(rank, *flags, before=""):
        env = {
            "RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1",
            "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_RUN_ID": "test",
            "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0",
        }  # fmt: skip
        return Process(*NANO, "--data", images, "--output_dir", tmp_path, *flags, env=env, before=before)

    return start


IMPATIENT = "import common.backend.watcher; common.backend.watcher._SILENCE = 3\n"
HOLDS_UP_EVERY_THREAD = """
import common, ctypes
def open_data(*args, original=common.open_data, **options):
    ctypes.PyDLL(None).sleep(6)
    return original(*args, **options)
common.open_data = open_data
"""


def test_a_machine_that_fails_before_it_joins_ends_the_other(machine):
    waiting, failing = machine(0), machine(1, "--config", "absent.yaml")
    assert failing.wait().code == 1
    result = waiting.wait()
    assert result.code != 0 and "Process 1, on" in result.err and "absent.yaml" in result.err, result.err


def test_a_machine_that_gives_no_sign_of_life_ends_the_other(machine):
    result = machine(0, before=IMPATIENT).wait()
    assert result.code != 0 and "Process 1 has given no sign of life" in result.err, result.err


def test_a_machine_whose_threads_are_all_held_up_is_waited_for(machine, tmp_path):
    first = machine(0, "--max_steps", 1, before=IMPATIENT)
    second = machine(1, "--max_steps", 1, before=IMPATIENT + HOLDS_UP_EVERY_THREAD)
    assert [first.wait().code, second.wait().code] == [0, 0] and steps_saved(tmp_path) == [1]


def test_a_process_that_is_killed_is_named_by_the_other_which_saves(machine, tmp_path):
    flags = ("--max_steps", 10**6, "--log_every", 1, "--save_every", 0, "--num_workers", 0)
    first, second = machine(0, *flags), machine(1, *flags)
    wait_for(lambda: (tmp_path / "log.jsonl").exists() and (tmp_path / "log.jsonl").read_text().count("\n") > 2)
    (watcher,) = psutil.Process(second.process.pid).children()
    os.kill(second.process.pid, signal.SIGKILL)
    result = first.wait()
    assert result.code != 0 and "was killed" in result.err and "Traceback" not in result.err, result.err
    assert len(steps_saved(tmp_path)) == 1 and second.wait().code == -signal.SIGKILL
    wait_for(lambda: not watcher.is_running() or watcher.status() == psutil.STATUS_ZOMBIE)
