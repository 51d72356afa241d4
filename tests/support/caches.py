"""Prefix caches, and a router's view of them, with no model and no stream."""

from contextlib import suppress

from kvbaton.v1.job_pb2 import Job
from kvbaton_router.workers.cache_index import HashedPrompt


def store(pool, tokens, salt=""):
    table = pool.open(tokens, scope=salt, reuse=len(tokens), partial=False, slots=len(tokens))
    table.computed = len(tokens)
    pool.publish(table, tokens, tail=True)
    pool.release(table)


def catch_up(index, feed):
    while (news := feed.take()) is not None:
        index.apply(news)


def cut_prompt(tokens, *indexes, salt=""):
    """A short prompt, which is cut with no need of an event loop."""
    prompt = HashedPrompt(Job(prompt=tokens, cache_salt=salt))
    with suppress(StopIteration):
        prompt.hash_blocks({index.blocking for index in indexes}).send(None)
    return prompt
