import asyncio
import threading

import pytest
from grpc import StatusCode

from kvbaton.config import ClusterConfig
from kvbaton.errors import RequestError
from kvbaton_router.dispatch import Dispatcher


async def test_requests_that_wait_to_be_tokenised_count_as_pending():
    dispatcher, gate = Dispatcher(None, ClusterConfig(max_pending_choices=2)), threading.Event()
    held = [asyncio.create_task(dispatcher.prepare(gate.wait)) for _ in range(2)]
    await asyncio.sleep(0)
    with pytest.raises(RequestError) as refusal:
        await dispatcher.prepare(int)
    gate.set()
    await asyncio.gather(*held)
    assert refusal.value.status is StatusCode.RESOURCE_EXHAUSTED
    assert await dispatcher.prepare(int) == 0
