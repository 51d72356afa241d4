"""The interface that peers and tiers share, as sources of KV that a worker lacks."""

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
    """A peer or a tier.

    `find` and `fill` may raise FetchFailed or be slow, which delays a request but never fails it.
    """

    @property
    def origin(self) -> Origin: ...

    @property
    def id(self) -> str:
        """Identifies the source in the log, and in the set of sources that are skipped for having been too slow."""

    @property
    def always(self) -> bool:
        """Whether to fetch from it even where computing is measured to be quicker."""

    async def find(self, wanted: Wanted) -> int:
        """The longest prefix from which the sequence could resume after a fetch, or 0.

        Holds nothing, and may be cancelled.

        Every required group must be able to resume there, with what the pool has and what the source would bring.
        """

    async def fill(self, wanted: Wanted, end: int, allocation: Allocation) -> Mapping[str, range]:
        """Writes the KV up to `end`, as `find` gave it. Returns the positions written, for each group by name.

        Each table is filled from its own `computed` on, since the blocks before that are shared. A drafter's groups may
        be left out, or fall short. This is never cancelled, and must not return or raise while bytes can still be
        written.
        """
