"""Where a prompt is prefilled, given what the workers have said of themselves."""

import math
from types import SimpleNamespace

import pytest

from kvbaton.kv.block_hash import Blocking
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton.v1.job_pb2 import Job
from kvbaton.v1.worker_pb2 import Outlook
from kvbaton_router.workers.cache_index import CacheIndex, HashedPrompt
from kvbaton_router.workers.placement import place_by_time

BLOCKING = Blocking(10, 0)
# A token takes 1 ms, so that up to 40 are short, and a backlog of over 500 is behind.
USUAL = {"ttft_seconds": 2, "max_pause_seconds": 0.2, "step_seconds": 0.02, "token_seconds": 0.001, "slack": 1}


def worker(backlog=0, cached=0, expected=0, **outlook):
    cache = CacheIndex()
    stored = BLOCKING.names([1] * cached, "")
    cache.apply(CacheNews(start={"tokens_per_block": BLOCKING.tokens_per_block}, stored=stored))
    cache.expect(SimpleNamespace(names=lambda _: BLOCKING.names([1] * expected, "")))
    return SimpleNamespace(backlog=backlog, cache=cache, outlook=Outlook(**USUAL | outlook))


async def place(length, ctxs, gens, output=0, **options):
    prompt = HashedPrompt(Job(prompt=[1] * length))
    await prompt.hash_blocks([BLOCKING])
    return place_by_time(prompt, length + output, ctxs, gens, **options)


@pytest.mark.parametrize(
    ("length", "ctx", "gen", "expected"),
    [
        (30, {}, {}, "gen short"),
        (50, {}, {}, "ctx long"),
        (90, {}, {"shares_cores": True}, "gen short"),
        (110, {}, {"shares_cores": True}, "ctx long"),
        (90, {}, {"shares_cores": True, "slack": 0}, "gen short"),
        (300, {"backlog": 900}, {"shares_cores": True}, "gen spill"),
        (300, {}, {"shares_cores": True, "answers": 6}, "gen crowd"),
        (300, {"cached": 200}, {"shares_cores": True, "answers": 6}, "ctx cached"),
        (300, {}, {"answers": 60}, "ctx long"),
        (30, {}, {"slack": 0.2}, "ctx gen_busy"),
        (30, {}, {"backlog": 100}, "ctx gen_busy"),
        (30, {"backlog": 400}, {"slack": 0.2}, "gen short"),
        (300, {"backlog": 400}, {}, "ctx long"),
        (300, {"backlog": 600}, {}, "gen spill"),
        (300, {"backlog": 600}, {"slack": 0.25}, "ctx gen_busy"),
        (300, {"backlog": 10**6}, {"slack": 0}, "ctx gen_busy"),
        (3000, {}, {"token_seconds": 0.0001}, "ctx long"),
        (1000, {}, {"cached": 800}, "gen cached"),
        (1000, {}, {"cached": 800, "slack": 0.1}, "ctx gen_busy"),
        (1000, {"cached": 980}, {"cached": 980}, "gen short"),
        (1000, {"expected": 980}, {"expected": 980}, "ctx cached"),
        (35, {"cached": 30}, {}, "ctx cached"),
        (1000, {"cached": 900, "backlog": 600}, {}, "ctx cached"),
        (30, {"token_seconds": 0}, {"token_seconds": 0}, "ctx unmeasured"),
        (30, {}, {"token_seconds": 0}, "gen short"),
        (50, {}, {"token_seconds": 0}, "ctx long"),
        (1000, {"cached": 970, "doubling_position": 1000}, {"cached": 970, "doubling_position": 1000}, "ctx long"),
    ],
)
async def test_the_place_and_its_reason(length, ctx, gen, expected):
    placement = await place(length, [worker(**ctx)], [worker(**gen)])
    assert f"{'gen' if placement.gens else 'ctx'} {placement.reason}" == expected


async def test_only_gens_that_suit_are_offered_and_the_best_of_each_role_is_reported():
    gens = [worker(slack=0), worker(slack=0.5), worker(backlog=2000), worker()]
    placement = await place(300, [worker(backlog=5000), worker(backlog=1000)], gens)
    assert placement == ("spill", [gens[1], gens[3]], pytest.approx(1.3), pytest.approx(0.3))
    assert (await place(300, [worker()], gens[:1])).gen_seconds == math.inf


async def test_an_answer_that_is_resumed_counts_its_output():
    assert (await place(30, [worker()], [worker()], output=100)).reason == "long"


@pytest.mark.parametrize(("length", "reason"), [(90, "spill"), (300, "gen_busy")])
async def test_a_gen_that_cannot_chunk_gets_no_prompt_that_would_pause_its_streams(length, reason):
    assert (await place(length, [worker(backlog=5000)], [worker()], chunked=False)).reason == reason
