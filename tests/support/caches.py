"""Prefix caches, and a router's view of them, with no model and no stream."""

from contextlib import suppress

from kvbaton.v1.job_pb2 import Job
from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.worker.cache_feed import CacheFeed
from kvbaton_router.workers.cache_index import HashedPrompt


def store(manager, tokens, salt=""):
    allocation = manager.allocate(BlockRequest(tokens, salt, len(tokens) - 1, len(tokens)))
    for end in range(allocation.computed + 1, len(tokens) + 1):
        manager.prepare(allocation, end)
        manager.advance(allocation, tokens, end, tail=False)
    manager.free(allocation, tokens)


def feed_of(manager, on_news=lambda: None):
    return CacheFeed(manager, 1 << 20, on_news)


def catch_up(index, feed):
    while (news := feed.take()) is not None:
        index.apply(news)


def cut_prompt(tokens, *indexes, salt=""):
    """A short prompt, which is cut with no need of an event loop."""
    prompt = HashedPrompt(Job(prompt=tokens, cache_salt=salt))
    with suppress(StopIteration):
        prompt.hash_blocks({index.blocking for index in indexes}).send(None)
    return prompt
