"""The kinds of cache: what a layer keeps of a sequence, and for how long. Nothing outside this package names one."""

import sys
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass

from kvbaton.model.architecture import Architecture, CacheGroup
from kvbaton.model.sharding import Shard
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.kv_cache.demand import Demand


@dataclass(frozen=True)
class CacheKind(ABC):
    """How a worker keeps one of a model's cache groups."""

    model: Architecture
    declared: CacheGroup  # its layers, heads and vectors
    element_bytes: int

    @abstractmethod
    def slots(self, tokens_per_block: int) -> int:
        """How many token positions a block holds. A recurrent state counts as one."""

    @abstractmethod
    def decoding(self, demand: Demand, length: int) -> int:
        """The blocks that a sequence holds between two decodes."""

    @abstractmethod
    def peak(self, demand: Demand, length: int) -> int:
        """The most blocks that a sequence needs at a time."""

    @abstractmethod
    def most_drafts(self, demand: Demand) -> int:
        """The most drafts that one step may verify, given that rejected ones must be rolled back."""

    @abstractmethod
    def blocks_to_resume(self, demand: Demand, length: int) -> int:
        """How many of a prefix's last blocks must be cached for it to be reused. 0: all of them."""

    def first_needed(self, position: int) -> int:
        """The earliest position whose KV is needed to compute `position`. It never falls as `position` rises.

        So earlier blocks may be freed and need not be sent, and a cached prefix is usable if it has the later ones.
        """
        return 0

    def region(self, shard: Shard, tokens_per_block: int) -> KvLayout.Region:
        """What one rank keeps in a block. Sizes and the byte ranges of a handoff are all derived from this."""
        group = self.declared
        stage, heads = shard.layers(self.model), shard.kv_heads(group)
        first, last = bisect_left(group.layers, stage.start), bisect_left(group.layers, stage.stop)
        region = KvLayout.Region(
            first_layer=first,
            layers=last - first,
            vectors=group.vectors,
            first_head=heads.start,
            kv_heads=len(heads),
            slots=self.slots(tokens_per_block),
            head_bytes=group.head_dim * self.element_bytes,
            element_bytes=self.element_bytes,
        )
        region.block_bytes = region.kv_heads * region.layers * region.vectors * region.slots * region.head_bytes
        return region


@dataclass(frozen=True)
class Paged(CacheKind):
    """A cache that keeps KV for each token. The KV of a rejected draft is simply overwritten."""

    def slots(self, tokens_per_block: int) -> int:
        return tokens_per_block

    def decoding(self, demand: Demand, length: int) -> int:
        return min(demand.blocks_for(length), demand.blocks_for(self._most_needed(length) + demand.draft_slots) + 1)

    def peak(self, demand: Demand, length: int) -> int:
        """A prefill holds its quota, plus the blocks needed at the prompt's end, which it takes on admission."""
        return min(demand.blocks_for(length), self.prefill_quota(demand, length) + self.decoding(demand, length))

    def most_drafts(self, demand: Demand) -> int:
        return sys.maxsize

    def blocks_to_resume(self, demand: Demand, length: int) -> int:
        needed = self._most_needed(length)
        return max(1, demand.blocks_for(needed - 1)) if needed < length else 0

    def prefill_quota(self, demand: Demand, length: int) -> int:
        """The most blocks that the chunks in flight read or write at a time. They may begin anywhere in a block."""
        return demand.blocks_for(self._most_needed(length) + demand.rows_in_flight) + 1

    def _most_needed(self, length: int) -> int:
        """The most tokens that any one position of a sequence reads, itself included."""
        return length - self.first_needed(length - 1)


@dataclass(frozen=True)
class Full(Paged):
    """K and V of every token."""


@dataclass(frozen=True)
class Window(Paged):
    """K and V of the last `size` tokens: a token attends to itself and the `size - 1` before it."""

    size: int

    def first_needed(self, position: int) -> int:
        return max(0, position - self.size + 1)


@dataclass(frozen=True)
class Latent(Paged):
    """One vector of every token, which is both its key and its value. It has one head, so every rank has all of it."""


@dataclass(frozen=True)
class State(CacheKind):
    """A recurrent state, which sums up all the tokens before one position. A block holds one such state."""

    def slots(self, tokens_per_block: int) -> int:
        return 1

    def decoding(self, demand: Demand, length: int) -> int:
        """A step reads one state, and writes another after its token and after each of its drafts."""
        return 2 + demand.max_drafts

    def peak(self, demand: Demand, length: int) -> int:
        """A prefill also has the snapshot that it starts from, and the states before and after its last token."""
        return self.decoding(demand, length) + 3

    def most_drafts(self, demand: Demand) -> int:
        return demand.max_drafts

    def blocks_to_resume(self, demand: Demand, length: int) -> int:
        return 1
