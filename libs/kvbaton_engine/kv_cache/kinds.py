"""The kinds of KV cache: what a layer keeps of a sequence, and for how long. No other module tells them apart."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass

from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import Shard
from kvbaton.v1.handoff_pb2 import KvLayout


@dataclass(frozen=True)
class CacheKind(ABC):
    """What these layers of a model keep."""

    model: Architecture
    layers: tuple[int, ...]
    element_bytes: int

    @abstractmethod
    def first_needed(self, position: int) -> int:
        """The first token whose KV is read to compute `position`. It never falls as `position` rises.

        So earlier blocks may be freed and need not be sent, and a cached prefix is usable if it has the later ones.
        """

    def most_needed(self, length: int) -> int:
        """The most tokens that any one position of a sequence reads, itself included."""
        return length - self.first_needed(length - 1)

    def region(self, shard: Shard) -> KvLayout.Region:
        """What one rank keeps of each token. Sizes and the byte ranges of a handoff are all derived from this."""
        stage, heads = shard.layers(self.model), shard.kv_heads(self.model)
        first, last = bisect_left(self.layers, stage.start), bisect_left(self.layers, stage.stop)
        return KvLayout.Region(
            first_layer=first,
            layers=last - first,
            vectors=2,
            first_head=heads.start,
            kv_heads=len(heads),
            head_bytes=self.model.head_dim * self.element_bytes,
            element_bytes=self.element_bytes,
        )


@dataclass(frozen=True)
class Full(CacheKind):
    """K and V of every token."""

    def first_needed(self, position: int) -> int:
        return 0


@dataclass(frozen=True)
class Window(CacheKind):
    """K and V of the last `size` tokens: a token attends to itself and the `size - 1` before it."""

    size: int

    def first_needed(self, position: int) -> int:
        return max(0, position - self.size + 1)
