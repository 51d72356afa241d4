"""Decides what each step computes. It knows no socket, tensor or clock, and no role.

Scheduling closes the gap between a sequence's known tokens and its computed ones, within a budget. A prompt, a
decode and a recomputation after preemption differ only in the size of that gap.

An answer's phase is the type that holds it:

    Waiting ------------------------> Running --> finished, or detached with its blocks (to be leased)
    Expected --> Incoming (pulling) ---^  '--> Waiting again, if an older one needs its blocks
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from kvbaton.v1.job_pb2 import Job, Update
from kvbaton.v1.worker_pb2 import Counters
from kvbaton_engine.answer import Answer
from kvbaton_engine.blocks import BlockPool, Table
from kvbaton_engine.proposal import Proposal


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_num_tokens: int  # in one step
    max_seq_len: int  # no more than the pool holds, so that the oldest answer can always finish
    chunked_prefill: bool = True  # without it, a prompt past max_num_tokens has a step to itself
    block_reuse: bool = True
    partial_reuse: bool = True
    draft_slots: int = 0  # that a drafter may write past the tokens of a step


@dataclass(eq=False)
class Waiting:
    """To be computed here. Holds no blocks."""

    answer: Answer
    age: int  # lower is older
    # The job's other choices. They wait until this one has filed the prompt's KV, and then find it in the cache.
    siblings: Sequence[Answer] = ()
    forked: bool = False  # it was such a sibling


@dataclass(eq=False)
class Expected:
    """Its KV is on offer elsewhere. Holds no blocks."""

    answer: Answer
    age: int
    on_reserved: "Callable[[Incoming], None]"


@dataclass(eq=False)
class Incoming:
    """Blocks that a transfer may write to. No step touches them, and there is no draft state to corrupt."""

    age: int
    table: Table


@dataclass(eq=False)
class Running:
    answer: Answer
    age: int
    table: Table
    siblings: Sequence[Answer] = ()
    forked: bool = False
    proposal: Proposal = field(default_factory=Proposal)

    @property
    def gap(self) -> int:
        return len(self.answer.tokens) - self.table.computed


@dataclass(eq=False, slots=True)
class Chunk:
    """One answer's part of a step: its known tokens from `start` to `end`, then the drafts."""

    answer: Answer
    table: Table
    start: int
    end: int
    drafts: Proposal
    samples: bool  # it reaches the last known token
    # What came of it, from the runner:
    update: Update | None = None
    proposal: Proposal = field(default_factory=Proposal)

    @property
    def failed(self) -> bool:
        return self.update is not None and self.update.HasField("failure")

    @property
    def computed(self) -> int:
        """After the step: how far the KV is that of committed tokens. A rejected draft's is not."""
        return min(self.end + len(self.drafts), len(self.answer.tokens) - 1)


class Scheduler:
    def __init__(self, pool: BlockPool, limits: Limits, counters: Counters) -> None:
        self.pool = pool
        self.limits = limits
        self._counters = counters
        self._ages = count()
        self._queue: OrderedDict[Answer, Waiting | Expected] = OrderedDict()
        self._incoming: set[Incoming] = set()
        self._running: dict[Answer, Running] = {}
        self._in_flight: set[Answer] = set()
        self._short_of_blocks = False  # a running answer is; nothing is admitted until it has them

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._incoming)

    @property
    def running(self) -> int:
        return len(self._running)

    def count_cached(self, job: Job) -> int:
        reuse, partial = len(job.prompt) - 1, self.limits.partial_reuse
        return self.pool.count_cached(job.prompt, scope=self._scope(job), reuse=reuse, partial=partial)

    def add(self, answers: Sequence[Answer]) -> None:
        """Queues choices of one job, to be prefilled here. The prompt is computed once."""
        first, *siblings = answers
        for sibling in siblings:
            sibling.prompt_scores = None
        self._queue[first] = Waiting(first, next(self._ages), siblings)

    def expect(self, answer: Answer, on_reserved: Callable[[Incoming], None]) -> None:
        """Queues an answer for blocks to pull its KV into. They go to `on_reserved`, then `start` or `abandon`."""
        self._queue[answer] = Expected(answer, next(self._ages), on_reserved)
        self._admit_expected()

    def start(self, incoming: Incoming, answer: Answer, proposal: Proposal) -> None:
        """The KV has arrived and is sound."""
        self._incoming.remove(incoming)
        self.pool.publish(incoming.table, answer.tokens, tail=True)
        self._running[answer] = Running(answer, incoming.age, incoming.table, proposal=proposal)

    def abandon(self, incoming: Incoming) -> None:
        """The KV will not be used, and no more of it can land."""
        self._incoming.remove(incoming)
        self.pool.release(incoming.table)

    def detach(self, answer: Answer) -> Table:
        """Stops running an answer, between its steps. The caller now owns its table."""
        return self._running.pop(answer).table

    def abort(self, answer: Answer) -> None:
        """Forgets an answer, if it is here. Blocks that a step is using are freed when that step retires."""
        self._queue.pop(answer, None)
        running = self._running.pop(answer, None)
        if running and answer not in self._in_flight:
            self._free(running)

    def schedule(self) -> list[Chunk]:
        """The next step, of answers that are in no step yet. Empty if there is nothing to do for now."""
        ready = self._make_room()
        budget = self.limits.max_num_tokens
        chunks = []

        # Decodes come first, then their drafts, then prompts: nobody's stream pauses for another's benefit.
        decoding = [running for running in ready if running.gap == 1][:budget]
        budget -= len(decoding)
        for running in decoding:
            drafts = running.proposal.first(min(budget, self._slots(running.answer) - len(running.answer.tokens)))
            budget -= len(drafts)
            chunks.append(self._chunk(running, 1, drafts))

        prefilling = (running for running in ready if running.gap > 1)
        while budget > 0 and (next_up := next(prefilling, None) or self._admit()):
            tokens = min(next_up.gap, budget)
            if tokens < next_up.gap and not self.limits.chunked_prefill and next_up.answer.prompt_scores is None:
                if any(chunk.end - chunk.start > 1 for chunk in chunks):
                    break
                tokens = next_up.gap
            budget -= tokens
            chunks.append(self._chunk(next_up, tokens, Proposal()))
        self._admit_expected()
        return chunks

    def retire(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Takes in a step that has run. Returns the chunks whose answers were not aborted meanwhile."""
        kept = []
        for chunk in chunks:
            answer, table = chunk.answer, chunk.table
            self._in_flight.remove(answer)
            running = self._running.get(answer)
            if running:
                kept.append(chunk)
            if chunk.failed or not running:
                self._running.pop(answer, None)
                self.pool.release(table)
                continue

            table.computed = chunk.computed
            running.proposal = chunk.proposal
            self.pool.copied(table)
            self.pool.publish(table, answer.tokens, tail=chunk.samples and chunk.start < answer.prompt_length)
            if chunk.samples and running.siblings:
                self._fork(running)
            if answer.finished:
                self._free(self._running.pop(answer))
        return kept

    def _slots(self, answer: Answer, drafts: int | None = None) -> int:
        """Tokens to hold blocks for, in a step with so many drafts; with None, the most that it will ever need."""
        most = min(answer.max_length, self.limits.max_seq_len)
        return most if drafts is None else min(most, len(answer.tokens) + drafts + self.limits.draft_slots)

    def _make_room(self) -> list[Running]:
        """Grows each idle answer's table for its next step, oldest first, at the cost of the youngest."""
        idle = sorted((r for r in self._running.values() if r.answer not in self._in_flight), key=lambda r: r.age)
        self._short_of_blocks = False
        done = 0
        while done < len(idle):
            running = idle[done]
            if self.pool.grow(running.table, self._slots(running.answer, len(running.proposal))):
                done += 1
                continue
            self._short_of_blocks = True
            youngest = idle.pop()
            if youngest is not running:  # else it keeps its blocks, and sits this step out
                self._preempt(youngest)
        return idle

    def _preempt(self, running: Running) -> None:
        self._counters.preemptions += 1
        self._free(self._running.pop(running.answer))
        self._requeue(Waiting(running.answer, running.age, running.siblings, running.forked))

    def _fork(self, running: Running) -> None:
        for sibling in reversed(running.siblings):
            sibling.cached_tokens = running.answer.cached_tokens
            self._requeue(Waiting(sibling, running.age, forked=True))
        running.siblings = ()

    def _requeue(self, waiting: Waiting) -> None:
        self._queue[waiting.answer] = waiting
        self._queue.move_to_end(waiting.answer, last=False)

    def _next_in_queue(self) -> Waiting | Expected | None:
        if self._short_of_blocks or len(self._running) + len(self._incoming) >= self.limits.max_batch_size:
            return None
        return next(iter(self._queue.values()), None)

    def _admit_expected(self) -> None:
        """Needs no share of a step, so it need not wait for one."""
        while isinstance(expected := self._next_in_queue(), Expected):
            table = self._open(expected.answer, reuse=len(expected.answer.tokens), partial=False)
            if table is None:
                return
            del self._queue[expected.answer]
            incoming = Incoming(expected.age, table)
            self._incoming.add(incoming)
            expected.on_reserved(incoming)

    def _admit(self) -> Running | None:
        self._admit_expected()
        waiting = self._next_in_queue()
        if not isinstance(waiting, Waiting):
            return None
        answer = waiting.answer
        table = self._open(answer, reuse=answer.first_logits, partial=self.limits.partial_reuse or waiting.forked)
        if table is None:
            return None
        if answer.cached_tokens is None:
            answer.cached_tokens = min(table.computed, answer.prompt_length - 1)
        del self._queue[answer]
        running = self._running[answer] = Running(answer, waiting.age, table, waiting.siblings, waiting.forked)
        return running

    def _open(self, answer: Answer, *, reuse: int, partial: bool) -> Table | None:
        """Blocks for all the known tokens at once: a prefill that has begun never waits for more."""
        scope = self._scope(answer.job)
        return self.pool.open(answer.tokens, scope=scope, reuse=reuse, partial=partial, slots=self._slots(answer, 0))

    def _scope(self, job: Job) -> str:
        """Without reuse, a job has a cache of its own, which still serves its choices and its preemptions."""
        return job.cache_salt if self.limits.block_reuse else job.id

    def _chunk(self, running: Running, tokens: int, drafts: Proposal) -> Chunk:
        answer, start = running.answer, running.table.computed
        samples = tokens == running.gap
        # The row that gives a forked choice its first token is a decode, like the rows that give the later ones.
        decodes = samples and (answer.output_length > 0 or running.forked)
        self._counters.prompt_tokens_computed += tokens - decodes
        self._in_flight.add(answer)
        return Chunk(answer, running.table, start, start + tokens, drafts, samples)

    def _free(self, running: Running) -> None:
        if running.table.copy_from is None:  # else its last block is still to be filled
            self.pool.publish(running.table, running.answer.tokens, tail=True)
        self.pool.release(running.table)
