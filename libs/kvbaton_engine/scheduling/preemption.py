"""Decides which running answers give up their blocks: for fairness, or so that older ones can grow."""

from collections import deque

from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.admission import first_in_queue
from kvbaton_engine.scheduling.batch import Batch
from kvbaton_engine.scheduling.fair_shares import by_seniority
from kvbaton_engine.scheduling.phases import Running


def preempt_for_fairness(batch: Batch) -> set[Answer]:
    """Preempts answers of the request with the largest share, to make room for a queued request with a smaller one.

    If the next victim is still in a step, it is returned instead, and must be left out of the step being planned.
    """
    while batch.queue and batch.running and (first := first_in_queue(batch)):
        shares, junior = batch.shares(), by_seniority(batch.running.values())[-1]
        if shares[junior.answer.request] < shares[first.answer.request] + 2:  # at a gap of 1, they would swap for ever
            break
        if not batch.is_full and batch.block_manager.can_allocate(batch.block_request(first)):
            break
        if junior.last:
            return {junior.answer}
        batch.preempt(junior)
    return set()


def grow_or_preempt(batch: Batch, candidates: list[Running]) -> list[Running]:
    """Gives each candidate in turn the blocks for its next chunk, preempting the last ones if the pool is short.

    Returns the candidates that got their blocks.
    """
    in_line = deque(candidates)
    ready: list[Running] = []
    batch.short_of_blocks = False
    while in_line:
        running = in_line[0]
        # Reserve room for the most drafts, not the actual number, which can depend on the drafter's confidence.
        # Preemption discards drafts, so letting their number decide it would bias rejection sampling.
        drafts = max(batch.most_drafts(running), batch.limits.max_drafts if running.decoding else 0)
        end = running.position + running.gap + drafts
        if running.awaits_masks:  # it is in line only so that it can be preempted
            in_line.popleft()
        elif batch.block_manager.grow(running.allocation, batch.slots(running.answer, end)):
            ready.append(in_line.popleft())
        elif batch.steps_in_flight:  # blocks in a step cannot be taken, and the step may free some
            batch.short_of_blocks = True
            return []
        elif (junior := in_line.pop()) is running:  # it keeps its blocks, and sits this step out
            batch.short_of_blocks = True
        else:
            batch.preempt(junior)
    return ready
