"""Works out which bytes of an offer this worker lacks, and tracks which have been requested.

It copies nothing itself.
"""

from collections.abc import Mapping, Sequence

from kvbaton.v1.handoff_pb2 import KvLayout, Offer
from kvbaton_engine.kv_cache.block_table import NO_BLOCK, Allocation
from kvbaton_engine.kv_cache.transfer import Placement, Transfer, plan_transfer, shared_groups


class PullPlan:
    def __init__(self, offer: Offer, layouts: Sequence[KvLayout], allocation: Allocation) -> None:
        self._tables = {table.group.name: table for table in allocation.tables}
        self._tokens_per_block = layouts[0].tokens_per_block
        offered = {name: [NO_BLOCK] * blocks.skipped + list(blocks.ids) for name, blocks in offer.groups.items()}
        self._source = Placement([offer.layout, *(rank.layout for rank in offer.other_ranks)], offered)
        self._destination = Placement(layouts, {name: table.blocks for name, table in self._tables.items()})

        # For each group that both workers have: the positions that have been asked for so far. They begin past the
        # cached blocks, which are shared and so must not be written, and no earlier than what is on offer.
        self.pulled: dict[str, range] = {}
        shared = shared_groups(offer.layout, layouts[0])
        for name, table in self._tables.items():
            if name in shared:
                start = max(table.computed, offer.groups[name].skipped * offer.layout.tokens_per_block)
                self.pulled[name] = range(start, start)

    def advance(self, ready: Mapping[str, int], whole_blocks: bool) -> Transfer:
        """Returns the copies that bring each group up to its position in `ready`, and records them as requested.

        A whole block is one byte range, but a partial block is hundreds. So `whole_blocks` leaves a partial block for
        later.
        """
        wanted = {}
        for name, positions in self.pulled.items():
            end = ready.get(name, 0)
            end = max(positions.stop, end - end % self._tokens_per_block if whole_blocks else end)
            wanted[name] = self._tables[name].slots_of(range(positions.stop, end))
            self.pulled[name] = range(positions.start, end)
        return plan_transfer(self._source, self._destination, wanted)

    def completes(self, length: int) -> bool:
        """Whether the copies so far give every required group all that it needs to resume after `length` tokens."""
        return all(
            (positions := self.pulled.get(name)) is not None
            and positions.start <= max(table.computed, table.group.kind.first_needed(length))
            and positions.stop == length
            for name, table in self._tables.items()
            if table.group.required
        )
