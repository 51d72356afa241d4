"""What one sequence keeps in a pool, in bytes, for people who size a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.model.sharding import WHOLE, Shard
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.kinds import Full, Latent, State, Window


@dataclass(frozen=True)
class Footprint:
    """The bytes that one sequence keeps. A handoff moves the same, plus the older tokens in a window's first block."""

    token_bytes: int  # for each token, in the layers that keep them all
    window_bytes: int  # for each sequence, once its sliding windows are full
    state_bytes: int  # of one recurrent state. A running sequence holds two, and one more for each draft


def footprint(groups: Sequence[KvGroup], shard: Shard = WHOLE) -> Footprint:
    """The target model's footprint on one rank.

    The default is the unsplit model, with no heads repeated across ranks.
    """
    slot_bytes = [(group.kind, group.kind.region(shard, 1).block_bytes) for group in groups if group.required]
    return Footprint(
        token_bytes=sum(size for kind, size in slot_bytes if isinstance(kind, Full | Latent)),
        window_bytes=sum(size * kind.size for kind, size in slot_bytes if isinstance(kind, Window)),
        state_bytes=sum(size for kind, size in slot_bytes if isinstance(kind, State)),
    )
