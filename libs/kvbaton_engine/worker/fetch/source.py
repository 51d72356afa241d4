"""The one interface of all that can give a worker KV which it lacks: a peer, or a tier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from kvbaton.v1.job_pb2 import Job
from kvbaton_engine.kv_cache.block_table import Allocation

Origin = Literal["local", "peer", "host", "disk", "computed"]  # of a prompt's KV, as metrics and traces name it
Fetched = list[tuple[Origin, range]]  # the positions that each source added to the prefix cache


class FetchFailed(Exception):
    """The KV did not arrive. The message says why, for the log, and quotes no prompt."""


@dataclass(frozen=True)
class Wanted:
    """A sequence that is about to be prefilled."""

    job: Job
    tokens: Sequence[int]
    scope: str  # only sequences of one scope share blocks
    start: int  # the pool has the KV up to here
    limit: int  # KV past here is of no use. It is less than the number of tokens
    whole_blocks: bool  # the pool can reuse only a prefix that ends with one of its blocks
    patience_s: float  # how long `find` may take, and then `fill`


class PrefixSource(Protocol):
    """Either method may raise FetchFailed. That, or a source that is slow, costs a request only time."""

    @property
    def origin(self) -> Origin: ...

    @property
    def id(self) -> str:
        """For the log. A source that has outlasted a request's patience is left alone for a while, by this id."""

    @property
    def always(self) -> bool:
        """Whether to fetch from it even where computing is measured to be quicker."""

    async def find(self, wanted: Wanted) -> int:
        """The last position from which it would let the sequence go on, or 0. It holds nothing, and may be cancelled.

        Every required group must be able to resume there, with what the pool has and what the source would bring.
        """

    async def fill(self, wanted: Wanted, end: int, allocation: Allocation) -> Mapping[str, range]:
        """Writes the KV up to `end`, as `find` gave it. Returns the positions written, for each group by name.

        Each table is to be filled from its own `computed` on; the blocks before that are shared. A drafter's groups may
        be left out, or fall short. It is never cancelled, and must end, in any way, only once no more bytes can land.
        """
