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
    """A queued answer that will be prefilled on this worker. It holds no blocks."""

    answer: Answer
    age: int  # lower is older
    due: int  # lower goes first
    # The job's other choices. They wait until this one has cached the prompt's KV, and then find it in the cache.
    other_choices: Sequence[Answer] = ()
    forked: bool = False  # it was one of another answer's `other_choices`


@dataclass(eq=False)
class Expected:
    """A queued answer whose KV will be pulled from elsewhere. It holds no blocks yet."""

    answer: Answer
    age: int
    due: int
    on_reserved: "Callable[[Incoming], None]"
    prefix: int | None = None  # if set, only this many tokens are pulled, and they go into the prefix cache


@dataclass(eq=False)
class Incoming:
    """An answer whose KV is being pulled. A transfer may write to its blocks, so no step or drafter touches them."""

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
    due: int = 0  # orders its prefill among the others, as `Waiting.due` does
    proposal: Proposal = NO_DRAFTS
    # Whether it is past its first token on this worker. ctx detaches it at that token, so no later chunk is planned
    # until then.
    decoding: bool = False
    last: Chunk | None = None  # its latest chunk that is still in flight
    rows_in_flight: int = 0
    late_masks: Future[Masks] | None = None  # it joins no new step until these grammar masks arrive
    leaving: bool = False  # it joins no new step, and leaves the batch when its steps in flight have retired

    @property
    def awaits_masks(self) -> bool:
        return self.late_masks is not None and not self.late_masks.done()

    @property
    def position(self) -> int:
        """Where its next chunk is planned to start. It will start earlier if drafts in flight are rejected."""
        return self.allocation.computed + self.rows_in_flight

    @property
    def awaits_token(self) -> bool:
        return self.last is not None and self.last.samples

    @property
    def gap(self) -> int:
        """How many known tokens no chunk has been planned for. One that is about to be sampled counts as known."""
        return 1 if self.awaits_token else len(self.answer.tokens) - self.position


turn = attrgetter("due", "age")
