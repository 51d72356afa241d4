"""Two workers' pacers on one real board, and a real engine that rests by them."""

import asyncio
import os

import pytest

from kvbaton.config import LatencyTargets
from kvbaton.kv.shared_memory import allocate
from kvbaton.runtime.launch import CORES_FILE_BYTES
from kvbaton.v1.worker_pb2 import Counters
from kvbaton_engine.engine import Engine
from kvbaton_engine.kv_cache.groups import TARGET
from kvbaton_engine.runner import Runner
from kvbaton_engine.scheduling import pacing
from kvbaton_engine.scheduling.limits import Limits
from kvbaton_engine.scheduling.pacing import Pacer
from kvbaton_engine.scheduling.scheduler import Scheduler
from kvbaton_engine.scheduling.step_costs import StepCosts
from kvbaton_engine.scheduling.step_timer import StepTimer
from support.toy import ToyModel, reference, toy_answer, toy_job, toy_manager, toy_pool


@pytest.fixture
def board():
    descriptor = allocate(CORES_FILE_BYTES)
    yield descriptor
    os.close(descriptor)


def test_a_worker_gives_way_to_another_for_as_long_as_that_asks(board, monkeypatch):
    ctx, gen, unpaced = Pacer(board, True), Pacer(board, False), Pacer(board, False, 0)
    ctx.ask_others_to_yield(True)
    gen.ask_others_to_yield(False)
    assert [pacer.another_prefills for pacer in (ctx, gen, unpaced)] == [False, True, False]
    ctx.ask_others_to_yield(False)
    assert not gen.another_prefills

    monkeypatch.setattr(pacing, "ASKS_FOR_S", 0)  # as if it had died asking, long ago
    ctx.ask_others_to_yield(True)
    assert not gen.another_prefills


@pytest.mark.parametrize(("step_ms", "rest_ms"), [(3, 6), (25, 15), (40, 0), (90, 0)])
def test_a_rest_is_bounded_by_the_step_and_by_the_pace_or_else_the_targets(board, step_ms, rest_ms):
    assert Pacer(board, False, 40).rest(step_ms / 1000, allowed_s=9) == pytest.approx(rest_ms / 1000)
    assert Pacer(board, False).rest(step_ms / 1000, allowed_s=0.04) == pytest.approx(rest_ms / 1000)


def test_a_prefill_on_gen_neither_asks_nor_ends_what_ctx_has_asked(board):
    ctx, gen, other_gen = Pacer(board, True), Pacer(board, False), Pacer(board, False)
    gen.ask_others_to_yield(True)
    assert not other_gen.another_prefills
    ctx.ask_others_to_yield(True)
    gen.ask_others_to_yield(False)
    assert gen.another_prefills and other_gen.another_prefills


@pytest.mark.parametrize("asked", [True, False])
async def test_an_engine_rests_after_its_decodes_only_when_asked(board, asked, monkeypatch):
    monkeypatch.setattr(pacing, "ASKS_FOR_S", 600)
    kv, _ = toy_pool(blocks := toy_manager(8, 4, rows_in_flight=32))
    scheduler = Scheduler(blocks, Limits(4, 16, 32), Counters())
    engine = Engine(scheduler, Runner(ToyModel(kv.regions_of(TARGET)), kv, None, Counters(), StepCosts(100)))
    engine.timer = StepTimer(LatencyTargets(), engine.costs, decodes=True)
    engine.pacer, rests, done = Pacer(board, False), [], asyncio.Event()
    engine.pacer.rest = lambda seconds, _: rests.append(seconds) or 0.001
    Pacer(board, True).ask_others_to_yield(asked)

    answer = toy_answer(toy_job([1], 6, eos=False))
    engine.add([answer])
    running = asyncio.create_task(engine.run(lambda updates: None, lambda _: scheduler.running or done.set()))
    await done.wait()
    running.cancel()
    assert answer.tokens[1:] == reference(answer.job)
    assert len(rests) == 6 * asked
