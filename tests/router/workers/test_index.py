"""A real pool, its feed and a router's index of it."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kv.block_hash import Blocking
from kvbaton.v1.job_pb2 import Job
from kvbaton_engine.kv_cache.blocks import BlockPool
from kvbaton_engine.worker.cache_feed import NAMES_PER_MESSAGE, CacheFeed
from kvbaton_router.workers.cache_index import INLINE_TOKENS, CacheIndex, HashedPrompt
from support.caches import catch_up, cut_prompt, store

texts = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=12), st.sampled_from(["", "salt"]))


@given(st.lists(st.tuples(texts, st.booleans()), min_size=4, max_size=16), st.integers(1, 4), st.integers(0, 1))
def test_the_index_finds_the_whole_blocks_that_the_pool_would(history, size, lookahead):
    pool, index, feed = BlockPool(20 // size, size, lookahead), CacheIndex(), None
    for (tokens, salt), heard in history:
        store(pool, tokens, salt)
        if not heard:
            continue
        catch_up(index, feed := feed or CacheFeed(pool, lambda: None))  # so a watch may begin with a full pool
        assert index.stored == set(pool.names)
        for (wanted, scope), _ in history:
            cached = pool.count_cached(wanted, scope=scope, reuse=len(wanted), partial=False)
            assert index.match(cut_prompt(wanted, index, salt=scope)).uncached == max(1, len(wanted) - cached)


def test_a_large_cache_is_told_in_bounded_messages_while_it_changes():
    pool, index, wakes = BlockPool(3 * NAMES_PER_MESSAGE, 1), CacheIndex(), []
    store(pool, range(pool.size))
    feed, messages = CacheFeed(pool, lambda: wakes.append(True)), 0
    while wakes:
        wakes.clear()
        index.apply(news := feed.take())
        assert len(news.stored) + len(news.removed) <= NAMES_PER_MESSAGE
        if (messages := messages + 1) == 1:
            store(pool, range(1, NAMES_PER_MESSAGE * 3 // 2))  # evicts some that were told, and some that were not
    assert messages > 3
    assert index.stored == set(pool.names)
    assert feed.take() is None


def test_a_router_that_does_not_read_is_owed_no_more_than_twice_the_pool():
    pool = BlockPool(4, 1)
    store(pool, range(4))
    catch_up(CacheIndex(), feed := CacheFeed(pool, lambda: None))
    for start in range(1, 100):
        store(pool, range(start, start + 4))
    news = feed.take()
    assert (len(news.stored), len(news.removed)) == (4, 4)


def test_blocks_are_expected_until_the_last_job_that_brings_them_has_left():
    catch_up(index := CacheIndex(), CacheFeed(BlockPool(8, 4), lambda: None))
    prompt = cut_prompt(range(10), index)
    first, second = index.expect(prompt), index.expect(prompt)
    index.stop_expecting(first)
    assert index.match(prompt).uncached == 2
    index.stop_expecting(second)
    assert index.match(prompt).uncached == 10


@pytest.mark.parametrize(
    ("job", "on_the_loop"),
    [
        (Job(prompt=range(INLINE_TOKENS)), [True, True]),
        (Job(prompt=range(INLINE_TOKENS + 1)), [False, False]),
        (Job(prompt=range(100), score_prompt=True), []),
    ],
    ids=["short", "long", "scored"],
)
async def test_a_prompt_is_hashed_once_for_each_blocking_and_a_long_one_on_a_thread(job, on_the_loop, monkeypatch):
    threads, prompt = [], HashedPrompt(job)
    monkeypatch.setattr(Blocking, "names", lambda *_: threads.append(threading.current_thread()) or [])
    for _ in range(2):
        await prompt.hash_blocks([Blocking(32, 0), Blocking(32, 1)])
    assert [thread is threading.current_thread() for thread in threads] == on_the_loop
