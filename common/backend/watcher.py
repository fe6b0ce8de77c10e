"""Ending a job on all of its machines when one fails. A launcher ends only the processes of its own machine.

Beside each process runs a watcher, which leaves signs of life and the cause of a failure in the launchers' store. It
is a process, since a long read or write can hold up every thread, and a machine that is only slow must be waited for.
"""

import contextlib
import datetime
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch.distributed as dist

_SILENCE = 90  # seconds without a sign of life, after which a machine has failed
_GRACE = 20  # seconds that a process then has to start a save, which outlives it
_LINGER = 3  # seconds for which a failed process stays


class Watcher(multiprocessing.context.ForkProcess):
    """Watches the process that makes it. It starts at once if the job has several machines, and otherwise never."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._watched = psutil.Process()
        self._failures, self._reports = multiprocessing.Pipe(duplex=False)
        has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if has_store and os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]:
            self.start()

    def report(self, error: str) -> None:
        """Tell the other machines why this process fails."""
        self._reports.send(error[:1000])  # a full pipe would block

    def linger(self) -> None:
        """Give the cause time to reach every machine. The store ends with the first one's launcher."""
        if self.is_alive():
            time.sleep(_LINGER)

    def run(self) -> None:
        os.setsid()  # a signal for the watched process must not end its signs of life while it saves
        rounds = self._rounds()
        thread = ThreadPoolExecutor(1)  # a store that has lost its network never answers
        try:
            while not (cause := thread.submit(next, rounds).result(_SILENCE)):
                time.sleep(1)
        except StopIteration:
            return
        except (TimeoutError, dist.DistError):
            cause = "The first machine has ended, or is out of reach. Its log may have the cause."
        print(f"error: {cause}", file=sys.stderr, flush=True)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._watched.terminate()
            psutil.wait_procs([self._watched], _GRACE)
            self._watched.kill()
        os._exit(0)  # without waiting for the thread

    def _rounds(self) -> Iterator[str]:
        """Yield '' while all is well, and then the job's first failure. End if this process reports its own."""
        rank = int(os.environ["RANK"])
        neighbour = (rank + 1) % int(os.environ["WORLD_SIZE"])
        name = f"Process {rank}, on {socket.gethostname()},"
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        client = dist.TCPStore(*address, timeout=datetime.timedelta(seconds=_SILENCE))
        store = dist.PrefixStore(f"watchers/{os.environ['TORCHELASTIC_RESTART_COUNT']}", client)
        silence = 0
        while not self._failures.poll():
            store.set(f"alive/{rank}", "")
            silence = 0 if store.delete_key(f"alive/{neighbour}") else silence + 1
            if silence > _SILENCE:
                store.compare_set("cause", "", f"Process {neighbour} has given no sign of life for {_SILENCE} s.")
            if os.getppid() != self._watched.pid:
                store.compare_set("cause", "", f"{name} was killed, by a signal or for lack of memory.")
            yield store.get("cause").decode() if store.check(["cause"]) else ""
        store.compare_set("cause", "", f"{name} has failed: {self._failures.recv()}")
