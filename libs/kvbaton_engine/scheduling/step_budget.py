"""Divides a step's rows between decodes, their drafts and prompts, in that order, so that no stream pauses."""

from collections import deque
from collections.abc import Sequence

from kvbaton_engine.sampling.proposal import NO_DRAFTS
from kvbaton_engine.scheduling.admission import admit_prompt
from kvbaton_engine.scheduling.batch import Batch
from kvbaton_engine.scheduling.cache_hits import CacheHits
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.limits import SCORED_ROWS
from kvbaton_engine.scheduling.phases import Running, turn
from kvbaton_engine.scheduling.time_limit import TimeLimit

# Admitting an answer walks its blocks on the event loop, so one round of planning stops admitting after this many.
BLOCKS_WALKED_AT_ONCE = 1024


def add_decodes(batch: Batch, chunks: list[Chunk], ready: Sequence[Running], prompts_wait: bool) -> None:
    """Adds the decodes and their drafts. If prompts are waiting, drafts leave them a quarter of the remaining rows."""
    budget = _rows_left(batch, chunks)
    decoding = ready[: min(budget, _most_decodes(batch))]
    budget -= len(decoding)
    if prompts_wait:
        budget = budget * 3 // 4
    for running in decoding:
        drafts = min(budget, batch.most_drafts(running))
        budget -= drafts
        chunks.append(_next_chunk(batch, running, 1, drafts))


def add_prompts(
    batch: Batch,
    chunks: list[Chunk],
    hits: CacheHits,
    begun: Sequence[Running],
    in_flight: Sequence[Running],
    time_limit: TimeLimit | None,
) -> None:
    """Adds chunks of the prompts that have `begun` or are queued, earliest due first, for as long as rows remain."""
    in_line, prefilling = deque(sorted(begun, key=turn)), [*in_flight, *begun]
    walked = 0

    def rows_for(start: int) -> int:
        rows = _rows_left(batch, chunks)
        return min(rows, time_limit.prompt_rows(chunks, start)) if rows and time_limit else rows

    while (in_line or batch.queue) and rows_for(0):
        rival = in_line[0] if in_line else None
        if walked < BLOCKS_WALKED_AT_ONCE and (running := admit_prompt(batch, hits, rival, prefilling)):
            walked += running.allocation.length
        elif in_line:
            running = in_line.popleft()
        else:
            return
        if tokens := _prompt_rows(batch, running, rows_for(running.position), chunks):
            batch.block_manager.prepare(running.allocation, running.position + tokens)
            chunks.append(_next_chunk(batch, running, tokens))
        elif not batch.limits.chunked_prefill:  # later prompts must not pass one that waits for a step of its own
            return


def _rows_left(batch: Batch, chunks: Sequence[Chunk]) -> int:
    return max(0, batch.limits.max_num_tokens - sum(chunk.rows for chunk in chunks))


def _most_decodes(batch: Batch) -> int:
    """The most decodes in one step. A pipeline divides them evenly among its stages, to keep every stage busy."""
    if batch.limits.stages == 1:
        return len(batch.running)
    return -(-sum(running.gap == 1 for running in batch.running.values()) // batch.limits.stages)


def _prompt_rows(batch: Batch, running: Running, budget: int, chunks: Sequence[Chunk]) -> int:
    """How many of a prompt's tokens go into this step."""
    if scored := running.answer.prompt_scores is not None:
        taken = sum(chunk.rows for chunk in chunks if chunk.answer.prompt_scores is not None)
        budget = min(budget, max(0, SCORED_ROWS - taken))
    if batch.limits.chunked_prefill or scored:
        within_quota = batch.block_manager.demand.rows_in_flight - running.rows_in_flight
        return min(running.gap - _held_back(batch, running), budget, within_quota)
    return running.gap if running.gap <= budget or not any(chunk.prefills for chunk in chunks) else 0


def _held_back(batch: Batch, running: Running) -> int:
    """How many prompt tokens to save for a short last chunk. It is 0 if the first token will end the answer."""
    limits, answer = batch.limits, running.answer
    alone = len(batch.running) == 1 and not batch.queue and limits.chunked_prefill
    goes_on = answer.max_length > len(answer.tokens) + 1
    return limits.last_chunk if alone and goes_on and running.gap > 2 * limits.last_chunk else 0


def _next_chunk(batch: Batch, running: Running, tokens: int, drafts: int = 0) -> Chunk:
    answer, allocation, start, last = running.answer, running.allocation, running.position, running.last
    samples, rows = tokens == running.gap, tokens + drafts
    # The row that gives a forked choice its first token is a decode, like the rows that give the later ones.
    decodes = samples and (answer.output_length > 0 or running.forked)
    batch.counters.prompt_tokens_computed += tokens - decodes
    if last:
        chunk = Chunk(answer, allocation, start, start + tokens, NO_DRAFTS, samples, rows, (), last.outcome)
    else:
        copies = batch.block_manager.pending_copies(allocation)
        chunk = Chunk(answer, allocation, start, start + tokens, running.proposal.first(drafts), samples, rows, copies)
    running.last = chunk
    running.rows_in_flight += rows
    batch.rows_planned += rows
    return chunk
