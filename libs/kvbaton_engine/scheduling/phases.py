"""An answer's phase on a worker is the type that holds it.

Waiting ------------------------> Running --> finished, or detached with its blocks (to be leased)
Expected --> Incoming (pulling) ---^  '--> Waiting again, if another needs its blocks or its place
                '--> Waiting, if it pulled only a prefix, which is now in the cache
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter

from kvbaton_engine.grammar.hosting import Masks
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import NO_DRAFTS, Proposal
from kvbaton_engine.scheduling.chunk import Chunk


@dataclass(eq=False)
class Waiting:
    """To be computed here. Holds no blocks."""

    answer: Answer
    age: int  # lower is older
    due: int  # lower goes first
    # The job's other choices. They wait until this one has cached the prompt's KV, and then find it in the cache.
    other_choices: Sequence[Answer] = ()
    forked: bool = False  # it was such a choice


@dataclass(eq=False)
class Expected:
    """Its KV is on offer elsewhere. Holds no blocks."""

    answer: Answer
    age: int
    due: int
    on_reserved: "Callable[[Incoming], None]"
    prefix: int | None = None  # only so many tokens are, and they are bound for the prefix cache


@dataclass(eq=False)
class Incoming:
    """Blocks that a transfer may write to. No step touches them, and there is no draft state to corrupt."""

    answer: Answer
    age: int
    allocation: Allocation


@dataclass(eq=False)
class Running:
    answer: Answer
    age: int
    allocation: Allocation
    other_choices: Sequence[Answer] = ()
    forked: bool = False
    due: int = 0  # of its prefill
    proposal: Proposal = NO_DRAFTS
    # Past its first token here. At that one it may be detached, so nothing is planned beyond it.
    decoding: bool = False
    last: Chunk | None = None  # of those that it has in flight
    rows_in_flight: int = 0
    late_masks: Future[Masks] | None = None  # it is in no new step until they have come
    leaving: bool = False  # it is in no new step, and leaves the batch when those in flight have retired

    @property
    def awaits_masks(self) -> bool:
        return self.late_masks is not None and not self.late_masks.done()

    @property
    def position(self) -> int:
        """Where its next chunk starts. Before that, if drafts that are in flight get rejected."""
        return self.allocation.computed + self.rows_in_flight

    @property
    def awaits_token(self) -> bool:
        return self.last is not None and self.last.samples

    @property
    def gap(self) -> int:
        """How many known tokens no chunk has been planned for. One that is about to be sampled counts as known."""
        return 1 if self.awaits_token else len(self.answer.tokens) - self.position


turn = attrgetter("due", "age")
