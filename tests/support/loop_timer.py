"""Loaded as `sitecustomize` by `support.costs`. Each role's event loop ticks, and notes every tick that comes late."""

import os
import sys
import time
from pathlib import Path

TICK_S = 0.005


def _install():
    import uvloop

    new_event_loop = uvloop.new_event_loop
    notes = (Path(__file__).parent / f"holds-of-{os.getpid()}").open("a", buffering=1)

    def tick(loop, clock_before, cpu_before):
        clock, cpu = time.monotonic(), time.process_time()
        if (late := clock - clock_before - TICK_S) > TICK_S:
            print(clock, late, min(late, cpu - cpu_before), file=notes)
        loop.call_later(TICK_S, tick, loop, clock, cpu)

    def ticking_loop():
        loop = new_event_loop()
        loop.call_soon(tick, loop, time.monotonic(), time.process_time())
        return loop

    uvloop.new_event_loop = ticking_loop


if __name__ == "sitecustomize" and {f"kvbaton_{role}" for role in ("router", "ctx", "gen", "sidecar")} & {
    *sys.orig_argv
}:
    _install()
