import asyncio
import threading

import pytest
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.config import parse_config
from kvbaton.errors import RequestError
from kvbaton_router.dispatch.dispatcher import Dispatcher
from kvbaton_router.dispatch.shares import Shares
from kvbaton_router.threads import LARGE_BYTES, Threads
from kvbaton_router.workers.fleet import Fleet
from support.cluster import PATIENCE_S
from support.toy import VOCABULARY

LIMIT, TENANTS = 12, "abc"


def without_workers(**keys):
    config = parse_config({"generation_servers": {"urls": ["127.0.0.1:1"]}, **keys})  # never dialled
    return Dispatcher(Fleet(config, VOCABULARY), config)


async def test_the_queue_for_threads_is_bounded_and_one_tenant_cannot_fill_it():
    dispatcher, gate = without_workers(max_pending_choices=2), threading.Event()
    held = [asyncio.create_task(dispatcher.compute(gate.wait, "a")) for _ in range(2)]
    await asyncio.sleep(0)
    with pytest.raises(RequestError) as refusal:
        await dispatcher.compute(int, "a")
    assert await dispatcher.compute(int, "b") == 0
    gate.set()
    await asyncio.gather(*held)
    assert refusal.value.status is StatusCode.RESOURCE_EXHAUSTED
    assert await dispatcher.compute(int, "a") == 0


async def test_a_tenant_does_not_wait_behind_another_s_backlog():
    dispatcher, permits = without_workers(), threading.Semaphore(0)
    backlog = [asyncio.create_task(dispatcher.compute(permits.acquire, "a")) for _ in range(100)]
    other = asyncio.create_task(dispatcher.compute(int, "b"))
    await asyncio.sleep(0)
    permits.release(32)  # at least as many as there are threads
    assert await other == 0
    permits.release(len(backlog))
    await asyncio.gather(*backlog)


@given(st.lists(st.tuples(st.sampled_from(TENANTS), st.booleans()), min_size=60, max_size=200))
def test_each_tenant_can_have_its_share_and_the_total_stays_bounded(moves):
    shares, held = Shares(LIMIT), dict.fromkeys(TENANTS, 0)
    for tenant, leaves in [("a", False)] * 2 * LIMIT + moves:
        if leaves and held[tenant]:
            change = -1
        else:
            change = int(shares.has_room(tenant, 1))
            assert change or (held[tenant] >= LIMIT // len(TENANTS) and sum(held.values()) >= LIMIT)
        shares.add(tenant, change)
        held[tenant] += change
        assert shares.total == sum(held.values()) <= LIMIT + LIMIT / 2 + LIMIT / 3


def test_tenants_that_keep_asking_end_with_equal_shares():
    shares, held = Shares(LIMIT), ["a"] * LIMIT
    shares.add("a", LIMIT)
    for _ in range(3 * LIMIT):
        shares.add(held.pop(0), -1)
        for tenant in TENANTS:  # the one that began with everything always asks first
            while shares.has_room(tenant, 1):
                shares.add(tenant, 1)
                held.append(tenant)
    share = LIMIT // len(TENANTS)
    assert [held.count(tenant) for tenant in TENANTS] == [share + 1, share, share]  # and takes the place just freed


async def test_a_small_request_does_not_wait_behind_large_ones():
    threads, gate = Threads(), threading.Event()
    large = [asyncio.create_task(threads.run(gate.wait, "a", LARGE_BYTES + 1)) for _ in range(100)]
    await asyncio.sleep(0)
    try:
        assert await asyncio.wait_for(threads.run(int, "a", LARGE_BYTES), PATIENCE_S) == 0
    finally:
        gate.set()
    await asyncio.gather(*large)
