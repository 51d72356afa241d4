"""A worker's cache groups: the target model's, and then its drafter's. Each has blocks of its own."""

from dataclasses import dataclass, replace

from kvbaton.model.architecture import Architecture, CacheGroup, LatentGroup, StateGroup
from kvbaton.setup_error import SetupError
from kvbaton_engine.kv_cache.kinds import CacheKind, Full, Latent, State, Window

TARGET, DRAFT = "target", "draft"
FP32_BYTES, BF16_BYTES, FP8_BYTES = 4, 2, 1


@dataclass(frozen=True)
class KvGroup:
    owner: str  # the model that writes it: TARGET or DRAFT
    index: int  # among that model's cache groups
    kind: CacheKind

    @property
    def name(self) -> str:
        """The same on every worker. Its region of each rank's pool has this name."""
        return f"{self.owner}.{self.index}"

    @property
    def required(self) -> bool:
        """Whether an answer depends on it. A group that is not required may lag behind, at a cost in speed only."""
        return self.owner == TARGET


def target_groups(model: Architecture, element_bytes: int = BF16_BYTES) -> list[KvGroup]:
    kinds = (_kind(model, group, element_bytes) for group in model.cache_groups)
    return [KvGroup(TARGET, index, kind) for index, kind in enumerate(kinds)]


def drafter_groups(model: Architecture, element_bytes: int = BF16_BYTES) -> list[KvGroup]:
    """A drafter's groups.

    Even windowed layers keep every block, since a drafter may fall far behind and catch up later.
    """
    if any(isinstance(group, StateGroup) for group in model.cache_groups):
        raise SetupError(
            f"a {model.family} model cannot be the speculative_model, since its layers keep a recurrent state; "
            "use decoding_type MTP, NGram or SA, or a drafter that has only attention layers"
        )
    kinds = (_kind(model, replace(group, window=None), element_bytes) for group in model.cache_groups)
    return [KvGroup(DRAFT, index, kind) for index, kind in enumerate(kinds)]


def _kind(model: Architecture, group: CacheGroup, element_bytes: int) -> CacheKind:
    if isinstance(group, StateGroup):
        return State(model, group, FP32_BYTES)
    if isinstance(group, LatentGroup):
        return Latent(model, group, element_bytes)
    return Window(model, group, element_bytes, group.window) if group.window else Full(model, group, element_bytes)


def owner_of(name: str) -> str:
    """The model that writes the group, or the region, of this name."""
    return name.partition(".")[0]
