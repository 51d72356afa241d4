"""A worker's answers by phase, and the moves between phases. The scheduling policies are in other modules."""

from collections import Counter
from collections.abc import Callable
from itertools import count

from kvbaton.v1.job_pb2 import Job
from kvbaton.v1.worker_pb2 import Counters
from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.kv_cache.loan import Loan
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.fair_shares import Queue, Queued
from kvbaton_engine.scheduling.limits import Limits
from kvbaton_engine.scheduling.phases import Expected, Incoming, Running, Waiting


class Batch:
    """Running and incoming answers each have a place in the batch, and blocks. Those in the queue have neither."""

    def __init__(self, block_manager: BlockManager, limits: Limits, counters: Counters) -> None:
        self.block_manager = block_manager
        self.limits = limits
        self.counters = counters
        self.queue = Queue()
        self.incoming: set[Incoming] = set()
        self.running: dict[Answer, Running] = {}
        self.detached: dict[Allocation, str] = {}  # blocks that outlive their answers here, with their request ids
        self.loans: set[Loan] = set()  # cached blocks that other workers are reading
        self.ages = count()
        self.rows_planned = 0  # the scheduler's clock
        self.steps_in_flight = 0
        self.short_of_blocks = False  # a running answer is waiting for blocks, so nothing new is admitted
        # Tells the worker that an answer has joined the "queue", or has left it to "prefill" or to "pull".
        self.on_move: Callable[[Answer, str], None] = lambda answer, phase: None

    @property
    def is_full(self) -> bool:
        return len(self.running) + len(self.incoming) >= self.limits.max_batch_size

    def shares(self) -> Counter[str]:
        """How many answers each request has in the batch."""
        return Counter(answer.request for answer in (*self.running, *(each.answer for each in self.incoming)))

    def enqueue(self, entry: Queued) -> None:
        self.queue.add(entry)
        self.on_move(entry.answer, "queue")

    def preempt(self, running: Running) -> None:
        self.counters.preemptions += 1
        del self.running[running.answer]
        self.block_manager.free(running.allocation, running.answer.tokens)
        self.enqueue(Waiting(running.answer, running.age, self._front(), running.other_choices, running.forked))

    def fork(self, running: Running) -> None:
        """Queues the job's other choices, now that they can find the prompt's KV in the cache."""
        for choice in reversed(running.other_choices):
            choice.cached_tokens = running.answer.cached_tokens
            self.enqueue(Waiting(choice, running.age, self._front(), forked=True))
        running.other_choices = ()

    def block_request(self, queued: Queued) -> BlockRequest:
        answer = queued.answer
        scope, slots = self.scope(answer.job), self.slots(answer, len(answer.tokens))
        if isinstance(queued, Expected) and queued.prefix:
            return BlockRequest(answer.tokens[: queued.prefix], scope, queued.prefix, queued.prefix, pulled=True)
        if isinstance(queued, Expected):
            return BlockRequest(answer.tokens, scope, len(answer.tokens), slots, pulled=True)
        return BlockRequest(
            answer.tokens, scope, answer.first_logits, slots, self.limits.partial_reuse or queued.forked
        )

    def lookup(self, answer: Answer) -> BlockRequest:
        """A request that only looks up how many of the answer's tokens are cached, in whole blocks."""
        return BlockRequest(answer.tokens, self.scope(answer.job), answer.first_logits)

    def scope(self, job: Job) -> str:
        """The job's namespace in the prefix cache.

        With block reuse off, each job has its own, which still serves its other choices, preemptions and retries.
        """
        return job.cache_salt if self.limits.block_reuse else job.lineage or job.id

    def slots(self, answer: Answer, end: int) -> int:
        """Tokens to hold blocks for, in a step that goes as far as `end`."""
        return min(answer.max_length, self.limits.max_seq_len, end + self.limits.draft_slots)

    def most_drafts(self, running: Running) -> int:
        """The most drafts that the answer's next chunk can carry."""
        if running.awaits_token:
            return self.limits.max_drafts
        room = min(running.answer.max_length, self.limits.max_seq_len) - len(running.answer.tokens)
        return min(len(running.proposal), room, self.limits.max_num_tokens, self.block_manager.most_drafts)

    def _front(self) -> int:
        """A due time that puts an answer at the front of the queue."""
        return -1 - next(self.ages)
