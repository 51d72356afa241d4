"""Decides what each step computes. It knows no socket, tensor or clock, and no role.

Scheduling closes the gap between a sequence's known tokens and its computed ones, within a budget. A prompt, a
decode and a recomputation after preemption differ only in the size of that gap.

Short prompts go before long ones, but not for ever. Time is counted in the rows that have been planned, and a prompt
is due PATIENCE times its uncached length after it came. Whatever comes later than that is behind it.
A request's prompts fall due one after another, and `fair_shares` divides the batch between requests.

A step can be planned while earlier ones are in flight. A decode that follows one of those is given rows and blocks for
the most that it can need, and learns its token and its drafts as it starts (`Chunk.settle`).
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from kvbaton.v1.job_pb2 import Job
from kvbaton.v1.worker_pb2 import Counters
from kvbaton_engine.kv_cache.blocks import BlockPool, Table
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.cache_hits import CacheHits
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.fair_shares import Queue, Queued, by_seniority
from kvbaton_engine.scheduling.phases import Expected, Incoming, Running, Waiting, turn
from kvbaton_engine.speculative.proposal import Proposal

PATIENCE = 4
# Admitting an answer walks its cached blocks, on the event loop. Planning admits no more once it has walked this many.
BLOCKS_WALKED_AT_ONCE = 1024


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_num_tokens: int  # in one step
    max_seq_len: int  # no more than the pool holds, so that the oldest answer can always finish
    chunked_prefill: bool = True  # without it, a prompt past max_num_tokens has a step to itself
    block_reuse: bool = True
    partial_reuse: bool = True
    draft_slots: int = 0  # that a drafter may write past the tokens of a step
    max_drafts: int = 0  # in a proposal that is made here
    stages: int = 1  # of a pipeline, each of which wants a step to work on
    # A long prompt that has the worker to itself ends on a chunk of this size, so that little of its KV is left to move
    # when its first token is out. 0: it does not.
    last_chunk: int = 0


class Scheduler:
    def __init__(self, pool: BlockPool, limits: Limits, counters: Counters) -> None:
        self.pool = pool
        self.limits = limits
        # For whoever has a clock: an answer has joined the "queue", or has left it to "prefill" or to "pull".
        self.on_move: Callable[[Answer, str], None] = lambda answer, phase: None
        self._counters = counters
        self._hits = CacheHits()
        self._ages = count()
        self._rows_planned = 0
        self._queue = Queue()
        self._incoming: set[Incoming] = set()
        self._running: dict[Answer, Running] = {}
        self._steps_in_flight = 0
        self._short_of_blocks = False  # a running answer is; nothing is admitted until it has them

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._incoming)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def queued_tokens(self) -> int:
        """Of prompts that are still to be computed here. Those in the queue count whole, cached or not."""
        waiting = sum(len(w.answer.tokens) for w in self._queue if isinstance(w, Waiting) and not w.forked)
        return waiting + sum(running.gap for running in self._running.values() if running.gap > 1)

    def count_cached(self, job: Job) -> int:
        reuse, partial = len(job.prompt) - 1, self.limits.partial_reuse
        return self.pool.count_cached(job.prompt, scope=self._scope(job), reuse=reuse, partial=partial)

    def add(self, answers: Sequence[Answer]) -> None:
        """Queues choices of one job, to be prefilled here. The prompt is computed once."""
        first, *other_choices = answers
        for choice in other_choices:
            choice.prompt_scores = None
        came = max(self._rows_planned, self._queue.last_due(first.request))
        due = came + PATIENCE * (len(first.tokens) - self._cached_blocks_end(first))
        self._enqueue(Waiting(first, next(self._ages), due, other_choices))

    def expect(self, answer: Answer, on_reserved: Callable[[Incoming], None]) -> None:
        """Queues an answer for blocks to pull its KV into. They go to `on_reserved`, then `start` or `abandon`."""
        self._enqueue(Expected(answer, next(self._ages), self._rows_planned, on_reserved))
        self._admit_expected()

    def start(self, incoming: Incoming, answer: Answer, proposal: Proposal) -> None:
        """The KV has arrived and is sound."""
        self._incoming.remove(incoming)
        self._hits.count(answer.job, answer.cached_tokens or 0)  # as ctx counted them
        self.pool.publish(incoming.table, answer.tokens, tail=True)
        self._running[answer] = Running(answer, incoming.age, incoming.table, proposal=proposal, decoding=True)

    def abandon(self, incoming: Incoming) -> None:
        """The KV will not be used, and no more of it can land."""
        self._incoming.remove(incoming)
        self.pool.release(incoming.table)

    def detach(self, answer: Answer) -> Table:
        """Stops running an answer, as the step of its first token retires. The caller now owns its table."""
        return self._running.pop(answer).table

    def abort(self, answer: Answer) -> None:
        """Forgets an answer, if it is here. Blocks that a step is using are freed when that step retires."""
        self._queue.discard(answer)
        running = self._running.pop(answer, None)
        if running and running.last is None:
            self._free(running)

    def schedule(self) -> list[Chunk]:
        """The next step. Empty if there is nothing to do for now."""
        chunks: list[Chunk] = []
        self.top_up(chunks)
        self._steps_in_flight += bool(chunks)
        return chunks

    def top_up(self, chunks: list[Chunk]) -> None:
        """Adds what fits to the latest step, which must not have begun."""
        prompts_in_flight = [r for r in self._running.values() if r.last and not r.decoding]
        served = {chunk.answer for chunk in chunks}
        ready = self._make_room(left_out=served | self._make_way())
        begun = [running for running in ready if running.gap > 1]
        # Decodes come first, then their drafts, then prompts: nobody's stream pauses for another's benefit.
        prompts_wait = bool(begun) or isinstance(self._next_in_queue(), Waiting)
        self._add_decodes(chunks, [running for running in ready if running.gap == 1], prompts_wait)
        self._add_prompts(chunks, self._prompts_in_turn(begun, prompts_in_flight))
        self._admit_expected()

    def retire(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Takes in the oldest step. Returns the chunks whose answers had not ended, or been aborted, meanwhile."""
        self._steps_in_flight -= 1
        kept = []
        for chunk in chunks:
            if running := self._running.get(chunk.answer):
                kept.append(chunk)
                if not chunk.failed:
                    self._advance(running, chunk)
                if chunk.goes_on:
                    continue
                del self._running[chunk.answer]
            if not chunk.followed:
                self.pool.release(chunk.table)
        return kept

    def _rows_left(self, chunks: Sequence[Chunk]) -> int:
        return max(0, self.limits.max_num_tokens - sum(chunk.rows for chunk in chunks))

    def _add_decodes(self, chunks: list[Chunk], ready: list[Running], prompts_wait: bool) -> None:
        """Drafts may come to nothing, so they leave waiting prompts a quarter of the rows."""
        budget = self._rows_left(chunks)
        decoding = ready[: min(budget, self._group_size())]
        budget -= len(decoding)
        if prompts_wait:
            budget = budget * 3 // 4
        for running in decoding:
            drafts = min(budget, self._drafts(running))
            budget -= drafts
            chunks.append(self._chunk(running, 1, drafts))

    def _add_prompts(self, chunks: list[Chunk], prompts: Iterator[Running]) -> None:
        budget = self._rows_left(chunks)
        while budget > 0 and (running := next(prompts, None)):
            tokens = min(running.gap - self._held_back(running), budget)
            if tokens < running.gap and not self.limits.chunked_prefill and running.answer.prompt_scores is None:
                if any(chunk.end - chunk.start > 1 for chunk in chunks):
                    return
                tokens = running.gap
            budget -= tokens
            chunks.append(self._chunk(running, tokens))

    def _advance(self, running: Running, chunk: Chunk) -> None:
        answer, table = chunk.answer, chunk.table
        table.computed = chunk.computed
        running.rows_in_flight -= chunk.rows
        running.proposal = chunk.proposal
        running.late_masks = chunk.late_masks
        running.decoding |= chunk.sampled
        if not chunk.followed:
            running.last = None
        self.pool.copied(table)
        ends_prompt = chunk.sampled and chunk.start < answer.prompt_length
        self.pool.publish(table, answer.tokens, tail=ends_prompt or not chunk.goes_on)
        if chunk.sampled and running.other_choices:
            self._fork(running)

    def _held_back(self, running: Running) -> int:
        alone = len(self._running) == 1 and not self._queue and self.limits.chunked_prefill
        return self.limits.last_chunk if alone and running.gap > 2 * self.limits.last_chunk else 0

    def _longest(self, answer: Answer) -> int:
        return min(answer.max_length, self.limits.max_seq_len)

    def _slots(self, answer: Answer, end: int) -> int:
        """Tokens to hold blocks for, in a step that goes as far as `end`."""
        return min(self._longest(answer), end + self.limits.draft_slots)

    def _drafts(self, running: Running) -> int:
        """The most that its next chunk can carry."""
        if running.awaits_token:
            return self.limits.max_drafts
        return min(len(running.proposal), self._longest(running.answer) - len(running.answer.tokens))

    def _group_size(self) -> int:
        """The most decodes in a step. A pipeline is busy only if they go round in as many groups as it has stages."""
        if self.limits.stages == 1:
            return len(self._running)
        return -(-sum(running.gap == 1 for running in self._running.values()) // self.limits.stages)

    def _can_go_on(self, running: Running) -> bool:
        """Whether its next chunk can be planned now."""
        if running.awaits_masks:
            return False
        if self.limits.stages == 1:
            return running.decoding or not running.awaits_token
        # The first stage starts on a chunk at once. So it must be known in full, and scoring must not yet fail it.
        return running.last is None or not (running.awaits_token or running.answer.prompt_scores is not None)

    def _make_way(self) -> set[Answer]:
        """Preempts answers of the request with the largest share, while that keeps out one whose share is smaller.

        Returns any that is next to go but is in a step. It must be left out of the one being planned.
        """
        while self._queue and self._running:
            shares, junior = self._shares(), by_seniority(self._running.values())[-1]
            first = self._queue.first(shares)
            assert first
            # By two, or the place would go back and forth.
            if shares[junior.answer.request] < shares[first.answer.request] + 2 or self._fits(first):
                break
            if junior.last:
                return {junior.answer}
            self._preempt(junior)
        return set()

    def _make_room(self, left_out: set[Answer]) -> list[Running]:
        """Grows the table of each answer that can go on, by seniority, at the cost of the most junior."""
        candidates = (r for r in self._running.values() if self._can_go_on(r) or r.awaits_masks)
        in_line = deque(r for r in by_seniority(candidates) if r.answer not in left_out)
        ready: list[Running] = []
        self._short_of_blocks = False
        while in_line:
            running = in_line[0]
            end = running.position + running.gap + self._drafts(running)
            if running.awaits_masks:  # it is in line only so that it can be preempted
                in_line.popleft()
            elif self.pool.grow(running.table, self._slots(running.answer, end)):
                ready.append(in_line.popleft())
            elif self._steps_in_flight:  # their blocks cannot be taken, and they may yet give some back
                self._short_of_blocks = True
                return []
            elif (junior := in_line.pop()) is running:  # it keeps its blocks, and sits this step out
                self._short_of_blocks = True
            else:
                self._preempt(junior)
        return ready

    def _preempt(self, running: Running) -> None:
        self._counters.preemptions += 1
        self._free(self._running.pop(running.answer))
        self._enqueue(Waiting(running.answer, running.age, self._front(), running.other_choices, running.forked))

    def _fork(self, running: Running) -> None:
        for choice in reversed(running.other_choices):
            choice.cached_tokens = running.answer.cached_tokens
            self._enqueue(Waiting(choice, running.age, self._front(), forked=True))
        running.other_choices = ()

    def _front(self) -> int:
        """A due time before all that there have been."""
        return -1 - next(self._ages)

    def _enqueue(self, entry: Queued) -> None:
        self._queue.add(entry)
        self.on_move(entry.answer, "queue")

    def _shares(self) -> Counter[str]:
        return Counter(answer.request for answer in (*self._running, *(each.answer for each in self._incoming)))

    @property
    def _batch_is_full(self) -> bool:
        return len(self._running) + len(self._incoming) >= self.limits.max_batch_size

    def _fits(self, queued: Queued) -> bool:
        answer = queued.answer
        scope, slots = self._scope(answer.job), self._slots(answer, len(answer.tokens))
        return not self._batch_is_full and self.pool.fits(answer.tokens, scope=scope, reuse=queued.reuse, slots=slots)

    def _next_in_queue(self) -> Queued | None:
        if not self._queue or self._short_of_blocks or self._batch_is_full:
            return None
        return self._queue.first(self._shares())

    def _admit_expected(self) -> None:
        """Needs no share of a step, so it need not wait for one."""
        while isinstance(expected := self._next_in_queue(), Expected):
            table = self._open(expected.answer, reuse=expected.reuse, partial=False)
            if table is None:
                return
            self._queue.discard(expected.answer)
            self.on_move(expected.answer, "pull")
            incoming = Incoming(expected.answer, expected.age, table)
            self._incoming.add(incoming)
            expected.on_reserved(incoming)

    def _prompts_in_turn(self, begun: list[Running], in_flight: list[Running]) -> Iterator[Running]:
        """Those that have begun, and among them the queue's. Each of those is admitted only when it is asked for."""
        walked = 0
        for running in [*sorted(begun, key=turn), None]:
            while walked < BLOCKS_WALKED_AT_ONCE and (admitted := self._admit(running, [*in_flight, *begun])):
                walked += len(admitted.table.blocks)
                yield admitted
            if running:
                yield running

    def _admit(self, before: Running | None, prefilling: Sequence[Running]) -> Running | None:
        self._admit_expected()
        waiting = self._next_in_queue()
        if not isinstance(waiting, Waiting) or (before and turn(before) < turn(waiting)):
            return None
        if self._would_repeat(waiting.answer, prefilling):
            return None
        answer = waiting.answer
        table = self._open(answer, reuse=waiting.reuse, partial=self.limits.partial_reuse or waiting.forked)
        if table is None:
            return None
        if answer.cached_tokens is None:
            answer.cached_tokens = self._hits.count(answer.job, min(table.computed, answer.prompt_length - 1))
        self._queue.discard(answer)
        self.on_move(answer, "prefill")
        self._running[answer] = Running(answer, waiting.age, table, waiting.other_choices, waiting.forked, waiting.due)
        return self._running[answer]

    def _would_repeat(self, answer: Answer, others: Sequence[Running]) -> bool:
        """Whether the next block that it lacks is one that another answer is about to put in the cache."""
        scope, size = self._scope(answer.job), self.pool.tokens_per_block
        filling = (other for other in others if other.table.computed // size < len(other.answer.tokens) // size)
        kin = [other for other in filling if other.answer.tokens[:size] == answer.tokens[:size]]
        if not (kin := [other for other in kin if self._scope(other.answer.job) == scope]):
            return False
        end = size + self._cached_blocks_end(answer)
        return end <= answer.first_logits and any(
            other.table.computed < end and other.answer.tokens[:end] == answer.tokens[:end] for other in kin
        )

    def _cached_blocks_end(self, answer: Answer) -> int:
        scope = self._scope(answer.job)
        return self.pool.count_cached(answer.tokens, scope=scope, reuse=answer.first_logits, partial=False)

    def _open(self, answer: Answer, *, reuse: int, partial: bool) -> Table | None:
        """Blocks for all the known tokens at once: a prefill that has begun never waits for more."""
        scope, slots = self._scope(answer.job), self._slots(answer, len(answer.tokens))
        return self.pool.open(answer.tokens, scope=scope, reuse=reuse, partial=partial, slots=slots)

    def _scope(self, job: Job) -> str:
        """Without reuse, a job has a cache of its own, which still serves its choices and its preemptions."""
        return job.cache_salt if self.limits.block_reuse else job.id

    def _chunk(self, running: Running, tokens: int, drafts: int = 0) -> Chunk:
        answer, start, before = running.answer, running.position, running.last
        samples = tokens == running.gap
        # The row that gives a forked choice its first token is a decode, like the rows that give the later ones.
        decodes = samples and (answer.output_length > 0 or running.forked)
        self._counters.prompt_tokens_computed += tokens - decodes
        proposal = running.proposal.first(0 if before else drafts)
        chunk = running.last = Chunk(answer, running.table, start, start + tokens, proposal, samples, tokens + drafts)
        running.rows_in_flight += chunk.rows
        self._rows_planned += chunk.rows
        if before:
            chunk.after, before.followed = before, True
        else:
            chunk.copy_from = running.table.copy_from
        return chunk

    def _free(self, running: Running) -> None:
        if running.table.copy_from is None:  # else its last block is still to be filled
            self.pool.publish(running.table, running.answer.tokens, tail=True)
        self.pool.release(running.table)
