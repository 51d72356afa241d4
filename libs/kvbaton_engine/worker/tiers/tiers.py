"""The tiers that a worker's config asks for."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from pathlib import Path

from kvbaton.config.schema import KvCacheConfig
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton.v1.transfer_pb2 import TierConfig
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.sidecar import Sidecar
from kvbaton_engine.worker.tiers.link import TierLink
from kvbaton_engine.worker.tiers.reader import TierReader
from kvbaton_engine.worker.tiers.writer import TierWriter


def tier_config(cache: KvCacheConfig, layouts: Sequence[KvLayout], rank: int) -> TierConfig:
    """The tier settings for one rank's sidecar.

    Ranks divide the host tier as they divide the pool, and share the disk.
    """
    sizes = cache.tier_sizes
    return TierConfig(
        host_bytes=-(-sizes.get("host", 0) * pool_bytes(layouts[rank]) // sum(map(pool_bytes, layouts))),
        disk_bytes=sizes.get("disk", 0),
        disk_path=str(Path(cache.disk_cache_path).expanduser().absolute()) if cache.disk_cache_path else "",
    )


class Tiers:
    def __init__(
        self, cache: KvCacheConfig, core: Core, sidecars: Sequence[Sidecar], always: bool, freeze_s: float
    ) -> None:
        self.readers: list[TierReader] = []  # the quickest first
        self._writers: list[TierWriter] = []
        self._freeze_s = freeze_s
        for name, size in cache.tier_sizes.items():
            link = TierLink(name, sidecars, core.fingerprint)
            self.readers.append(TierReader(link, core, always))
            self._writers.append(TierWriter(link, core, size))

    def loops(self) -> list[Awaitable[None]]:
        """The background loops, which must run for as long as the worker does."""
        surveys = [reader.survey(self._freeze_s) for reader in self.readers]
        return [*surveys, *(writer.run() for writer in self._writers)]

    async def flush(self) -> None:
        """Waits until all that is cached has been saved, but not for a disk that hangs."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._freeze_s):
                for writer in self._writers:
                    await writer.idle.wait()
