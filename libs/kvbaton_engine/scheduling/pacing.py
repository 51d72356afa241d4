"""How a worker that decodes gives way to one that prefills on the same cores.

A decode step reads all the weights, however few its rows. So fewer and fuller steps cost less, and what they save goes
to the prompts that are waiting. Streams pay for it, within a bound.
"""

import time
from mmap import mmap

from kvbaton.runtime.launch import CORES_FILE_BYTES

ASKS_FOR_S = 2.0  # at a time, so that a worker which dies asking is soon forgotten
MOST_REST = 2  # times the step's own length


class Pacer:
    def __init__(self, cores_fd: int, prefills: bool, pace_ms: int | None = None) -> None:
        """A worker that `prefills` asks the others to yield. They slow to `pace_ms`, or else to their targets."""
        # The file's last word: the deadline, by the monotonic clock, until which a prefill asks decoders to yield.
        self._until = memoryview(mmap(cores_fd, CORES_FILE_BYTES))[-8:].cast("d")
        self._prefills = prefills
        self._pace_ms = pace_ms
        self._asking = False

    @property
    def another_prefills(self) -> bool:
        return self._pace_ms != 0 and not self._prefills and time.monotonic() < self._until[0]

    def ask_others_to_yield(self, prefilling: bool) -> None:
        if self._prefills and (prefilling or self._asking):
            self._until[0] = time.monotonic() + ASKS_FOR_S if prefilling else 0.0
            self._asking = prefilling

    def rest(self, step_s: float, allowed_s: float) -> float:
        """Seconds to leave the cores for, after a step that took `step_s` where the targets allow `allowed_s`."""
        pace_s = allowed_s if self._pace_ms is None else self._pace_ms / 1000
        return max(0.0, min(MOST_REST * step_s, pace_s - step_s))
