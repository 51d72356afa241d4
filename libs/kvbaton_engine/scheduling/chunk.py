"""What passes between the scheduler and the runner. A step is a list of chunks, and steps run in their order.

The scheduler writes a `Chunk`, on the event loop, and nobody changes it. The runner writes its `Outcome`, on the
compute thread, and the event loop reads that only when the runner is done with it.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.grammar.hosting import Masks
from kvbaton_engine.kv_cache.block_table import Allocation, BlockCopy
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import NO_DRAFTS, Proposal


@dataclass(eq=False, slots=True)
class Outcome:
    """The result of running a chunk. By the time this is read, the answer itself may be a step further."""

    computed: int = 0  # the KV is valid up to this position; that of rejected drafts does not count
    sampled: bool = False  # the chunk reached the last known token, and its grammar masks were not late
    goes_on: bool = False
    update: Update | None = None
    proposal: Proposal = NO_DRAFTS  # the drafts for the answer's next chunk
    # The grammar masks, if they did not come in time. The chunk's last token and drafts are then run again.
    late_masks: Future[Masks] | None = None

    @property
    def failed(self) -> bool:
        return self.update is not None and self.update.HasField("failure")


@dataclass(frozen=True, eq=False, slots=True)
class Chunk:
    """One answer's part of a step: its known tokens from `start` to `end`, then the drafts."""

    answer: Answer
    allocation: Allocation
    start: int
    end: int
    drafts: Proposal
    samples: bool  # the chunk reaches the last known token, so the next one is sampled
    rows: int  # the most rows of the step that the chunk may use, drafts included
    copies: Sequence[BlockCopy] = ()  # block copies to make before the chunk runs
    previous: Outcome | None = None  # the outcome of the answer's previous chunk, if that was still in flight
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def prefills(self) -> bool:
        return self.end - self.start > 1

    def resolve(self) -> "Chunk | None":
        """The chunk to run, now that the previous step's result is known. None if the answer has ended."""
        previous = self.previous
        if previous is None:
            return self
        if not previous.goes_on:
            return None
        if previous.computed == self.start and not previous.proposal:  # all went as planned
            return self
        start = previous.computed
        return replace(self, start=start, end=start + 1, drafts=previous.proposal.first(self.rows - 1))
