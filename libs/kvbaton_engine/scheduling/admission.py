"""Decides when a queued answer gets a place in the batch, and blocks."""

from collections.abc import Sequence

from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.batch import Batch
from kvbaton_engine.scheduling.cache_hits import CacheHits
from kvbaton_engine.scheduling.fair_shares import KEPT_FROM_LEASES, Queued
from kvbaton_engine.scheduling.phases import Expected, Incoming, Running, Waiting, turn

PATIENCE = 4


def due_time(batch: Batch, answer: Answer, came: int) -> int:
    """The answer's position in the queue: the earliest due goes first, so short prompts overtake long ones for a while.

    Time is counted in planned rows. A prompt is due PATIENCE times its uncached length after it `came`. The prompts of
    one request are due one after another.
    """
    came = max(came, batch.queue.last_due(answer.request))
    return came + PATIENCE * (len(answer.tokens) - batch.block_manager.match_prefix(batch.lookup(answer)))


def first_in_queue(batch: Batch) -> Queued | None:
    """The answer whose turn it is by fair shares, whether or not there is room for it."""
    leasing = set(batch.detached.values())

    def eligible(queued: Queued) -> bool:
        if queued.answer.request not in leasing:
            return True
        return batch.block_manager.can_allocate(batch.block_request(queued), keep_free=KEPT_FROM_LEASES)

    return batch.queue.first(batch.shares(), eligible)


def next_in_queue(batch: Batch) -> Queued | None:
    """Like `first_in_queue`, but None if the batch is full or a running answer is waiting for blocks."""
    if not batch.queue or batch.short_of_blocks or batch.is_full:
        return None
    return first_in_queue(batch)


def admit_handoffs(batch: Batch) -> None:
    """Reserves blocks for the answers at the queue's front whose KV will be pulled. They take no rows of a step."""
    while isinstance(expected := next_in_queue(batch), Expected):
        if (allocation := batch.block_manager.allocate(batch.block_request(expected))) is None:
            return
        batch.queue.discard(expected.answer)
        batch.on_move(expected.answer, "pull")
        batch.incoming.add(incoming := Incoming(expected.answer, expected.age, allocation))
        expected.on_reserved(incoming)


def admit_prompt(batch: Batch, hits: CacheHits, rival: Running | None, prefilling: Sequence[Running]) -> Running | None:
    """Admits the prompt at the queue's front, if it fits and is due before `rival`, a prefill that has begun."""
    admit_handoffs(batch)
    waiting = next_in_queue(batch)
    if not isinstance(waiting, Waiting) or (rival and turn(rival) < turn(waiting)):
        return None
    answer = waiting.answer
    if would_repeat(batch, batch.lookup(answer), prefilling):
        return None
    if (allocation := batch.block_manager.allocate(batch.block_request(waiting))) is None:
        return None
    if answer.cached_tokens is None:
        answer.cached_tokens = hits.count(answer.job, min(allocation.computed, answer.prompt_length - 1))
    batch.queue.discard(answer)
    batch.running[answer] = Running(answer, waiting.age, allocation, waiting.other_choices, waiting.forked, waiting.due)
    batch.on_move(answer, "prefill")
    return batch.running[answer]


def would_repeat(batch: Batch, lookup: BlockRequest, prefilling: Sequence[Running]) -> bool:
    """Whether prefilling `lookup` now would repeat the work of an answer that is already `prefilling`.

    It would if that answer is about to cache the next block that `lookup` lacks, or a snapshot that it could start
    from.
    """
    scope, size = lookup.scope, batch.block_manager.tokens_per_block
    alike = [
        other
        for other in prefilling
        if other.allocation.computed // size < len(other.answer.tokens) // size
        and other.answer.tokens[:size] == lookup.tokens[:size]
        and batch.scope(other.answer.job) == scope
    ]
    if not alike:
        return False
    next_block_end, start = size + batch.block_manager.match_pages(lookup), batch.block_manager.match_prefix(lookup)
    return any(
        max(start, other.allocation.computed) < end <= lookup.reuse and other.answer.tokens[:end] == lookup.tokens[:end]
        for other in alike
        for end in (next_block_end, *other.allocation.snapshots_due)
    )
