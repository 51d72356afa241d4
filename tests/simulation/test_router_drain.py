"""What a draining router takes for progress, on a virtual clock."""

import asyncio
from contextlib import closing

import pytest

from support.simulated import LONGEST, World
from support.toy import reference, toy_job

TIMEOUT_S = 1


@pytest.fixture
def world(monkeypatch):
    with closing(World(0, drain_timeout_ms=1000 * TIMEOUT_S)) as world:
        world.start(monkeypatch)
        world.loop.run_for(0.05)
        yield world


def drain(world, job, pause=0):
    """Returns the client of a request that had just begun, and how long the drain took."""
    world.submit([job], 1, pause)
    world.loop.run_for(0.01)
    began, draining = world.loop.now, world.router.spawn(world.dispatcher.drain())
    while not draining.done():
        world.loop.run_for(0.1)
    return world.clients[0], world.loop.now - began


def test_it_waits_for_a_client_that_reads_slowly(world):
    client, seconds = drain(world, job := toy_job([1], LONGEST - 1, eos=False), pause=TIMEOUT_S / 2)
    assert client.outputs == {(0, 0): reference(job, 0)} and seconds > 2 * TIMEOUT_S


def test_it_waits_for_a_prefill_whose_steps_outlast_the_timeout(world, monkeypatch):
    async def slowly(executor, function, *arguments):
        await asyncio.sleep(2 * TIMEOUT_S)
        function(*arguments)

    monkeypatch.setattr(world.loop, "run_in_executor", lambda *call: world.loop.create_task(slowly(*call)))
    client, seconds = drain(world, job := toy_job([1] * (LONGEST - 1), 1))
    assert client.outputs == {(0, 0): reference(job, 0)} and seconds > 2 * TIMEOUT_S


def test_it_does_not_wait_for_a_client_that_has_stopped_reading(world):
    client, seconds = drain(world, toy_job([1], LONGEST - 1, eos=False), pause=1000)
    assert not client.endings and TIMEOUT_S <= seconds < 2 * TIMEOUT_S
