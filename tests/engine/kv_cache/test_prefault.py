"""The prefaulter on real shared memory, whose size on the host shows what it has touched."""

import os
import sys
from mmap import mmap
from types import SimpleNamespace

import pytest

from kvbaton.kv.shared_memory import allocate
from kvbaton.model.architecture import CacheGroup
from kvbaton_engine.kv_cache import prefault
from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.groups import target_groups
from kvbaton_engine.kv_cache.layout import lay_out, pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.kv_cache.prefault import PagePrefaulter

BLOCK_BYTES = 2 << 20  # so that huge pages, where shared memory has them, count the same


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the pages of a memfd")
@pytest.mark.parametrize(
    ("used", "allowed", "most", "warmed"),
    [(0, True, 9, 0), (1, False, 9, 0), (1, True, 9, 4), (8, True, 2, 2), (15, True, 9, 1)],
)
async def test_it_keeps_the_next_blocks_ready_within_its_bounds(used, allowed, most, warmed, monkeypatch):
    monkeypatch.setattr(prefault, "AHEAD_TOKENS", 4 * 1024)
    monkeypatch.setattr(prefault, "MOST_BYTES", most * BLOCK_BYTES)
    model = SimpleNamespace(layers=1, cache_groups=[CacheGroup((0,), None, 4, 128)])
    layout = lay_out(target_groups(model), [16], 1024)
    descriptor, allocator = allocate(pool_bytes(layout)), BlockAllocator(16)
    prefaulter = PagePrefaulter([allocator], KvPool(layout, mmap(descriptor, pool_bytes(layout))))
    for _ in range(used):
        allocator.take()
    prefaulter.allow(False)
    prefaulter.allow(allowed)
    if prefaulter._task:
        await prefaulter._task
    assert os.fstat(descriptor).st_blocks * 512 == warmed * BLOCK_BYTES
    os.close(descriptor)
