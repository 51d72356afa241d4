"""Decides what each step computes. It does not depend on sockets, tensors, clocks, roles or kinds of cache.

Scheduling closes the gap between a sequence's known tokens and its computed ones, within a budget of rows and of
predicted time. A prompt, a decode and a recomputation after preemption differ only in the size of that gap. `top_up`
applies the policies in order: `preemption`, then `step_budget`, which asks `admission` for new prompts.

A step can be planned while earlier ones are in flight. A decode that follows one of those is given rows and blocks for
the most that it can need, and learns its position and its drafts as it starts (`Chunk.resolve`).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kvbaton.v1.job_pb2 import Job
from kvbaton.v1.worker_pb2 import Counters
from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.kv_cache.loan import Loan
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.scheduling.admission import admit_handoffs, due_time, next_in_queue, would_repeat
from kvbaton_engine.scheduling.batch import Batch
from kvbaton_engine.scheduling.cache_hits import CacheHits
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.fair_shares import by_seniority
from kvbaton_engine.scheduling.limits import Limits
from kvbaton_engine.scheduling.phases import Expected, Incoming, Running, Waiting
from kvbaton_engine.scheduling.preemption import grow_or_preempt, preempt_for_fairness
from kvbaton_engine.scheduling.step_budget import add_decodes, add_prompts
from kvbaton_engine.scheduling.time_limit import TimeLimit


class Scheduler:
    def __init__(self, block_manager: BlockManager, limits: Limits, counters: Counters) -> None:
        self.block_manager = block_manager
        self.limits = limits
        self.batch = Batch(block_manager, limits, counters)
        self._hits = CacheHits()
        self._last_chunks: set[Chunk] = set()  # ended answers' last chunks, whose blocks are freed as they retire

    @property
    def waiting(self) -> int:
        return len(self.batch.queue) + len(self.batch.incoming)

    @property
    def running(self) -> int:
        return len(self.batch.running)

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens that are still to be computed here. Queued prompts count in full, even if they are cached."""
        waiting = sum(len(w.answer.tokens) for w in self.batch.queue if isinstance(w, Waiting) and not w.forked)
        return waiting + sum(running.gap for running in self.batch.running.values() if running.gap > 1)

    def count_cached(self, job: Job) -> int:
        request = BlockRequest(
            job.prompt, self.batch.scope(job), len(job.prompt) - 1, partial=self.limits.partial_reuse
        )
        return self.block_manager.match_prefix(request)

    def cached_prefix(self, answer: Answer) -> int:
        """The position from which the answer would be prefilled, if it were admitted now."""
        return self.block_manager.match_prefix(replace(self.batch.lookup(answer), partial=self.limits.partial_reuse))

    def is_computing(self, lookup: BlockRequest) -> bool:
        """Whether a prefill that has begun will cache more of these tokens."""
        prefilling = [running for running in self.batch.running.values() if not running.decoding]
        return would_repeat(self.batch, replace(lookup, partial=False), prefilling)

    def limit_hits(self, job: Job, tokens: int) -> None:
        """However much of the job's prompt is later found in the cache, no more than this counts as cached."""
        self._hits.count(job, tokens)

    def add(self, answers: Sequence[Answer], came: int | None = None) -> None:
        """Queues choices of one job, to be prefilled here. The prompt is computed once.

        `came` is the value of `rows_planned` when the job arrived, so that one which waited for a fetch keeps its turn.
        """
        first, *other_choices = answers
        for choice in other_choices:
            choice.prompt_scores = None
        due = due_time(self.batch, first, self.batch.rows_planned if came is None else came)
        self.batch.enqueue(Waiting(first, next(self.batch.ages), due, other_choices))

    def expect(self, answer: Answer, on_reserved: Callable[[Incoming], None], prefix: int | None = None) -> None:
        """Queues an answer for blocks to pull its KV into, and calls `on_reserved` when it has them.

        The caller must then call `start` or `abandon`. If it pulls only a `prefix` of the tokens, it calls `publish` in
        place of `start`.
        """
        self.batch.enqueue(Expected(answer, next(self.batch.ages), self.batch.rows_planned, on_reserved, prefix))
        admit_handoffs(self.batch)

    def start(self, incoming: Incoming, pulled: Mapping[str, range], proposal: Proposal) -> None:
        """Starts decoding an answer whose handoff has succeeded. `pulled` has the positions received for each group."""
        answer, allocation = incoming.answer, incoming.allocation
        self.batch.incoming.remove(incoming)
        self.limit_hits(answer.job, answer.cached_tokens or 0)  # as ctx counted them
        self.block_manager.receive(allocation, answer.tokens, pulled)
        self.batch.running[answer] = Running(answer, incoming.age, allocation, proposal=proposal, decoding=True)

    def publish(self, incoming: Incoming, pulled: Mapping[str, range]) -> None:
        """Puts a prefix that was pulled successfully into the prefix cache, and forgets the answer."""
        self.block_manager.receive(incoming.allocation, incoming.answer.tokens, pulled)
        self.abandon(incoming)

    def abandon(self, incoming: Incoming) -> None:
        """Frees the blocks that were reserved for a pull. No transfer may still be writing to them."""
        self.batch.incoming.remove(incoming)
        self.block_manager.free(incoming.allocation)

    def detach(self, answer: Answer) -> Allocation:
        """Stops running an answer, as the step of its first token retires. The caller must `free` its blocks."""
        allocation = self.batch.running.pop(answer).allocation
        self.block_manager.keep_for_handoff(allocation)
        self.batch.detached[allocation] = answer.request
        return allocation

    def free(self, detached: Allocation) -> None:
        del self.batch.detached[detached]
        self.block_manager.free(detached)

    def find_loan(self, lookup: BlockRequest, reader_block: int, whole_blocks: bool) -> Loan | None:
        """Finds the cached blocks of a prefix that another worker wants to read.

        It leaves out a block that a running answer is filling, since the runner's self-test may overwrite that block.
        """
        loan = self.block_manager.find_loan(lookup, reader_block, whole_blocks)
        if loan and any(loan.ends_in_last_block(running.allocation) for running in self.batch.running.values()):
            return self.block_manager.find_loan(replace(lookup, partial=False), reader_block, whole_blocks)
        return loan

    def lend(self, loan: Loan) -> bool:
        """Holds the loan's blocks until `take_back`. Refuses unless a block stays available for each running answer."""
        if not loan.fits(spare=self.running):
            return False
        loan.hold()
        self.batch.loans.add(loan)
        return True

    def take_back(self, loan: Loan) -> None:
        self.batch.loans.remove(loan)
        loan.free()

    def suspend(self, answer: Answer) -> None:
        """Like `abort`, but lets the steps in flight retire first, so that the KV of every sent token is cached."""
        if (running := self.batch.running.get(answer)) and running.last:
            running.leaving = True
        else:
            self.abort(answer)

    def abort(self, answer: Answer) -> None:
        """Forgets an answer, if it is here. Blocks that a step is using are freed when that step retires."""
        self.batch.queue.discard(answer)
        if running := self.batch.running.pop(answer, None):
            if running.last:
                self._last_chunks.add(running.last)
            else:
                self.block_manager.free(running.allocation, answer.tokens)

    def schedule(self, time_limit: TimeLimit | None = None) -> list[Chunk]:
        """Plans the next step. It is empty if there is nothing to do for now."""
        chunks: list[Chunk] = []
        self.top_up(chunks, time_limit)
        self.batch.steps_in_flight += bool(chunks)
        return chunks

    def top_up(self, chunks: list[Chunk], time_limit: TimeLimit | None = None) -> None:
        """Adds what fits to the latest step, which must not have begun."""
        batch = self.batch
        prompts_in_flight = [running for running in batch.running.values() if running.last and not running.decoding]
        left_out = {chunk.answer for chunk in chunks} | preempt_for_fairness(batch)
        candidates = by_seniority(r for r in batch.running.values() if self._can_go_on(r) or r.awaits_masks)
        ready = grow_or_preempt(batch, [running for running in candidates if running.answer not in left_out])

        begun = [running for running in ready if running.gap > 1]
        prompts_wait = bool(begun) or isinstance(next_in_queue(batch), Waiting)
        add_decodes(batch, chunks, [running for running in ready if running.gap == 1], prompts_wait)
        add_prompts(batch, chunks, self._hits, begun, prompts_in_flight, time_limit)
        admit_handoffs(batch)

    def retire(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Applies the oldest step's results.

        Returns the chunks whose answers had not ended or been aborted meanwhile.
        """
        self.batch.steps_in_flight -= 1
        kept = []
        for chunk in chunks:
            if running := self.batch.running.get(chunk.answer):
                kept.append(chunk)
                if chunk.outcome.goes_on or not chunk.outcome.failed:
                    self._advance(running, chunk)
                if chunk.outcome.goes_on:
                    if running.leaving:
                        self.suspend(chunk.answer)
                    continue
                del self.batch.running[chunk.answer]
                self._last_chunks.add(running.last or chunk)
            elif (update := chunk.outcome.update) and update.finish_reason:
                # The router got the last token and cancelled the job before this step retired. Cache the KV anyway, for
                # the conversation's next turn.
                self.block_manager.advance(chunk.allocation, chunk.answer.tokens, chunk.outcome.computed, tail=True)
            if chunk in self._last_chunks:
                self._last_chunks.remove(chunk)
                self.block_manager.free(chunk.allocation)
        return kept

    def _advance(self, running: Running, chunk: Chunk) -> None:
        answer, outcome = chunk.answer, chunk.outcome
        running.rows_in_flight -= chunk.rows
        running.proposal = outcome.proposal
        running.late_masks = outcome.late_masks
        running.decoding |= outcome.sampled
        if running.last is chunk:
            running.last = None
        tail = not outcome.goes_on or (outcome.sampled and chunk.start < answer.prompt_length)
        self.block_manager.advance(chunk.allocation, answer.tokens, outcome.computed, tail=tail)
        if outcome.sampled and running.other_choices:
            self.batch.fork(running)

    def _can_go_on(self, running: Running) -> bool:
        """Whether its next chunk can be planned now."""
        if running.awaits_masks or running.leaving:
            return False
        if self.limits.stages == 1:
            return running.decoding or not running.awaits_token
        # A pipeline's first stage starts on a chunk at once. So the chunk must not depend on a step in flight, either
        # for its tokens or because scoring the prompt could still fail the answer.
        return running.last is None or not (running.awaits_token or running.answer.prompt_scores is not None)
