"""Telling a peer that is slow from one that has stopped."""

import asyncio
from collections.abc import Awaitable

BEATS_PER_TIMEOUT = 5


class Watchdog:
    """Expires within `seconds` of its last feeding.

    It counts its own ticks and reads no clock. So if this process is itself frozen for a while, it does not conclude on
    waking that its peers have timed out.
    """

    def __init__(self, seconds: float) -> None:
        self._period = seconds / BEATS_PER_TIMEOUT
        self._missed = 0

    def feed(self) -> None:
        self._missed = 0

    async def expiry(self) -> None:
        while self._missed < BEATS_PER_TIMEOUT:
            await asyncio.sleep(self._period)
            self._missed += 1


async def race(*runners: Awaitable[object]) -> int:
    """Runs until one of them ends, and cancels the rest. Returns that one's index, or raises what it raised."""
    tasks = [asyncio.ensure_future(runner) for runner in runners]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    first = min(map(tasks.index, done))
    tasks[first].result()
    return first
