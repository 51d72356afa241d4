"""The threads on which requests are parsed and tokenised.

A large request can take seconds and over a hundred megabytes. Those have a few threads of their own, so an ordinary
request never waits behind them, and only a few hold that memory at once.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

LARGE_BYTES = 256 << 10


class Threads:
    def __init__(self) -> None:
        cores = os.cpu_count() or 1
        self._ordinary = _Pool(min(32, cores + 4))
        self._large = _Pool(min(8, max(2, cores // 4)))

    async def run(self, work: Callable[[], Result], tenant: str, size: int) -> Result:
        """Runs `work` on a thread. `size`, the bytes of the request's body, decides which pool is used."""
        return await (self._large if size > LARGE_BYTES else self._ordinary).run(work, tenant)


class _Pool:
    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads)
        # A tenant's excess work waits on its own semaphore. In the executor's queue it would delay other tenants.
        self._tenant_slots: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(threads))

    async def run(self, work: Callable[[], Result], tenant: str) -> Result:
        async with self._tenant_slots[tenant]:
            return await asyncio.get_running_loop().run_in_executor(self._executor, work)
