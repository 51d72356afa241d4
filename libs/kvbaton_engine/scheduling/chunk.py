"""What passes between the scheduler and the runner. A step is a list of chunks, and steps run in their order."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.grammar.hosting import Masks
from kvbaton_engine.kv_cache.blocks import Table
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.speculative.proposal import Proposal


@dataclass(eq=False, slots=True)
class Chunk:
    """One answer's part of a step: its known tokens from `start` to `end`, then the drafts."""

    answer: Answer
    table: Table
    start: int
    end: int
    drafts: Proposal
    samples: bool  # it reaches the last known token
    rows: int  # that it may take of its step, drafts included
    copy_from: int | None = None  # a cached block that holds the start of the one it begins in
    # The answer's chunk in an earlier step, if that was still in flight when this one was planned.
    after: "Chunk | None" = None
    followed: bool = False  # a later chunk is `after` this one
    # What came of it, from the runner. The answer may be a step further by the time that these are read.
    computed: int = 0  # how far the KV is that of committed tokens. A rejected draft's is not
    goes_on: bool = False
    update: Update | None = None
    proposal: Proposal = field(default_factory=Proposal)
    # Its grammar's masks, if they did not come in time. Its last token and its drafts are then run again.
    late_masks: Future[Masks] | None = None

    @property
    def sampled(self) -> bool:
        return self.samples and self.late_masks is None

    @property
    def failed(self) -> bool:
        return self.update is not None and self.update.HasField("failure")

    def settle(self) -> bool:
        """Fills in the position and the drafts from the previous step's result. False if there is nothing to run."""
        before, self.after = self.after, None
        if before is None:
            return True
        if before.goes_on and before.samples:
            self.start, self.end = before.computed, before.computed + 1
            self.drafts = before.proposal.first(self.rows - 1)
        return before.goes_on
