"""What a request costs a running cluster's processes, in memory and in the time of their event loops. For Linux."""

import os
import shutil
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support import loop_timer

MB = 10**6


def _status_bytes(pid, key):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{key}:")[1].split()[0]) * 1024


@contextmanager
def added_memory(processes):
    """Yields a dict that comes to hold, by process, how far its resident memory rose within the `with`.

    `processes` is called again and again, as some may come and go. All of a new one's memory counts.
    """
    before, added, over = {}, {}, threading.Event()
    for process in processes():
        with suppress(OSError, IndexError):  # it has ended
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak so far
            before[process] = _status_bytes(process.pid, "VmRSS")

    def look():
        for process in processes():
            with suppress(OSError, IndexError):
                added[process] = _status_bytes(process.pid, "VmHWM") - before.get(process, 0)

    def watch():
        while not over.wait(0.05):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield added
    finally:
        over.set()
        watcher.join()
        look()


class LoopTimers:
    """For the processes that are started with `env`."""

    def __init__(self, folder):
        self._folder = folder
        shutil.copyfile(loop_timer.__file__, folder / "sitecustomize.py")
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}

    def longest_hold(self, process: psutil.Process, since, cpu=False):
        """In seconds, since a reading of `time.monotonic`. With `cpu`, only the time for which the process ran."""
        lines = (self._folder / f"holds-of-{process.pid}").read_text().splitlines()
        holds = [[float(word) for word in line.split()] for line in lines]
        return max((running if cpu else late for at, late, running in holds if at > since), default=0)
