"""A real block manager, its feed and a router's index of it."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kv.block_hash import Blocking
from kvbaton.v1.job_pb2 import Job
from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.worker.cache_feed import NAMES_PER_MESSAGE
from kvbaton_router.workers.cache_index import INLINE_TOKENS, CacheIndex, HashedPrompt
from support.caches import catch_up, cut_prompt, feed_of, store
from support.toy import toy_manager

texts = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=12), st.sampled_from(["", "salt"]))


@given(st.lists(st.tuples(texts, st.booleans()), min_size=4, max_size=16), st.integers(1, 4), st.integers(0, 1))
def test_the_index_finds_the_whole_blocks_that_the_pool_would(history, size, lookahead):
    manager, index, feed = toy_manager(20 // size, size, lookahead), CacheIndex(), None
    for (tokens, salt), heard in history:
        store(manager, tokens, salt)
        if not heard:
            continue
        catch_up(index, feed := feed or feed_of(manager))  # so a watch may begin with a full pool
        assert index.stored == set(manager.allocators[0].index.names)
        for (wanted, scope), _ in history:
            cached = manager.match_prefix(BlockRequest(wanted, scope, len(wanted)))
            assert index.match(cut_prompt(wanted, index, salt=scope)).uncached == max(1, len(wanted) - cached)


@given(st.lists(texts, min_size=4, max_size=16), st.integers(1, 3), st.integers(2, 6))
def test_with_a_sliding_window_it_finds_prefixes_whose_starts_have_been_evicted(history, size, window):
    manager, index = toy_manager(12 // size + 1, size, windows=[window]), CacheIndex()
    feed = feed_of(manager)
    for tokens, salt in history:
        store(manager, tokens, salt)
        catch_up(index, feed)
        for wanted, scope in history:
            cached = manager.match_prefix(BlockRequest(wanted, scope, len(wanted)))
            assert index.match(cut_prompt(wanted, index, salt=scope)).uncached == max(1, len(wanted) - cached)


def test_a_large_cache_is_told_in_bounded_messages_while_it_changes():
    manager, index, wakes = toy_manager(3 * NAMES_PER_MESSAGE, 1), CacheIndex(), []
    store(manager, range(manager.total))
    feed, messages = feed_of(manager, lambda: wakes.append(True)), 0
    while wakes:
        wakes.clear()
        index.apply(news := feed.take())
        assert len(news.stored) + len(news.removed) <= NAMES_PER_MESSAGE
        if (messages := messages + 1) == 1:
            store(manager, range(1, NAMES_PER_MESSAGE * 3 // 2))  # evicts some that were told, and some that were not
    assert messages > 3
    assert index.stored == set(manager.allocators[0].index.names)
    assert feed.take() is None


def test_a_router_that_does_not_read_is_owed_no_more_than_twice_the_pool():
    manager = toy_manager(4, 1)
    store(manager, range(4))
    catch_up(CacheIndex(), feed := feed_of(manager))
    for start in range(1, 100):
        store(manager, range(start, start + 4))
    news = feed.take()
    assert (len(news.stored), len(news.removed)) == (4, 4)


def test_blocks_are_expected_until_the_last_job_that_brings_them_has_left():
    catch_up(index := CacheIndex(), feed_of(toy_manager(8, 4)))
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
