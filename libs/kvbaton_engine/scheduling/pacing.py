"""Slows a decoding worker while another worker prefills on the same CPU cores.

A decode step reads all the weights, however few its rows. So fewer and fuller steps use less CPU time, which leaves
more for the waiting prompts. The price is a bounded slowdown of running streams.
"""

import time
from mmap import mmap

from kvbaton.runtime.launch import CORES_FILE_BYTES

ASKS_FOR_S = 2.0  # how long a request to yield lasts, so that one from a dead worker soon expires
MOST_REST = 2  # the longest pause after a step, as a multiple of that step's duration


class Pacer:
    def __init__(self, cores_fd: int, prefills: bool, pace_ms: int | None = None) -> None:
        """A worker that `prefills` asks the others to yield.

        They slow to one step in `pace_ms`, or to their targets.
        """
        # The shared file's last 8 bytes: the monotonic time until which a prefilling worker asks decoders to yield.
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
        """Seconds to pause after a step that took `step_s`, if the latency targets allow `allowed_s` for a step."""
        pace_s = allowed_s if self._pace_ms is None else self._pace_ms / 1000
        return max(0.0, min(MOST_REST * step_s, pace_s - step_s))
