from mmap import mmap
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.model.architecture import CacheGroup, LatentGroup, StateGroup
from kvbaton.model.sharding import Shard
from kvbaton_engine.kv_cache.groups import drafter_groups, target_groups
from kvbaton_engine.kv_cache.layout import lay_out, pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.kv_cache.transfer import Placement, plan_transfer

GROUPS = [
    CacheGroup((1, 8), kv_heads=4, head_dim=4),
    CacheGroup((0, 2, 3), window=8, kv_heads=2, head_dim=6),
    LatentGroup((5, 7), head_dim=5, value_dim=4),
    StateGroup((4, 6), kv_heads=8, key_dim=1, value_dim=2, values_per_key=2, taps=2),
]
MODEL = SimpleNamespace(layers=9, cache_groups=GROUPS)
DRAFTER = SimpleNamespace(layers=1, cache_groups=[CacheGroup((0,), kv_heads=2, head_dim=2)])
LATENT, STATE = "target.2", "target.3"
# Of a slot, by group.
SHAPES = {
    "target.0": (2, 2, 4, 4),
    "target.1": (3, 2, 2, 6),
    LATENT: (2, 1, 1, 5),
    STATE: (2, 1, 8, 10),
    "draft.0": (1, 2, 2, 2),
}
TOKENS = 20


def layouts(blocks, size, tensor_size=1, stages=1, element_bytes=2):
    groups = target_groups(MODEL, element_bytes) + drafter_groups(DRAFTER, element_bytes)
    return [lay_out(groups, blocks, size, Shard(tensor_size, stages, rank)) for rank in range(tensor_size * stages)]


class Side:
    """A worker's pools, full of noise."""

    def __init__(self, draw, element_bytes):
        size = draw(st.integers(1, 9))
        counts = {name: -(-TOKENS // (1 if name == STATE else size)) + draw(st.integers(0, 2)) for name in SHAPES}
        split = draw(st.sampled_from([1, 2, 4, 8])), draw(st.integers(1, 5))
        ranks = layouts(list(counts.values()), size, *split, element_bytes)
        self.placement = Placement(ranks, {name: draw(st.permutations(range(n))) for name, n in counts.items()})
        self.memories = [mmap(-1, pool_bytes(layout)) for layout in ranks]
        for memory in self.memories:
            memory[:] = np.random.default_rng([size, len(memory)]).bytes(len(memory))

    def write(self, kv, tokens):
        """Gives each rank its part of `kv`: by region, the whole model's [position, layer, K or V, head, element]."""
        for layout, memory in zip(self.placement.layouts, self.memories, strict=True):
            pool = KvPool(layout, memory)
            for r in layout.regions:
                part = kv[r.name][:, r.first_layer :, :, r.first_head :][:, : r.layers, :, : r.kv_heads]
                for position in tokens[r.name]:
                    block, slot = divmod(position, r.slots)
                    pool.regions[r.name][self.placement.blocks[r.name][block], :, :, :, slot] = part[position]

    def contents(self):
        return [bytearray(memory) for memory in self.memories]


SOME_TOKENS = st.builds(range, st.integers(0, TOKENS), st.integers(0, TOKENS))


@settings(max_examples=80)
@given(st.data(), st.sampled_from([1, 2]), st.fixed_dictionaries(dict.fromkeys(SHAPES, SOME_TOKENS)))
def test_a_plan_moves_exactly_the_tokens_asked_for_between_any_two_splits(data, element_bytes, tokens):
    source, destination = Side(data.draw, element_bytes), Side(data.draw, element_bytes)
    rng = np.random.default_rng(0)
    kv = {name: rng.integers(256**element_bytes, size=(TOKENS, *shape)) for name, shape in SHAPES.items()}
    source.write(kv, dict.fromkeys(kv, range(TOKENS)))
    pools, moved = destination.contents(), 0

    for (of, to), ranges in plan_transfer(source.placement, destination.placement, tokens).items():
        for source_offset, offset, length in ranges.tolist():
            pools[to][offset : offset + length] = source.memories[of][source_offset : source_offset + length]
            moved += length

    destination.write(kv, tokens)
    assert pools == destination.contents()
    regions = [region for layout in destination.placement.layouts for region in layout.regions]
    assert moved == sum(
        len(tokens[r.name]) * r.layers * r.vectors * r.kv_heads * r.head_bytes for r in regions
    )  # none twice


def test_a_whole_block_is_one_range_and_so_are_neighbours():
    ranks = layouts([8] * 5, 4)
    block = ranks[0].regions[0].block_bytes
    source, destination = (Placement(ranks, {"target.0": blocks}) for blocks in ([5, 1, 2], [0, 3, 4]))
    plan = plan_transfer(source, destination, {"target.0": range(12)})
    assert plan[0, 0].tolist() == [[5 * block, 0, block], [block, 3 * block, 2 * block]]


def test_between_equal_splits_each_rank_reads_from_its_own_peer_though_heads_are_replicated():
    both = Placement(layouts([4] * 5, 4, tensor_size=8, stages=2), {"target.0": [0, 1]})
    assert plan_transfer(both, both, {"target.0": range(8)}).keys() == {(rank, rank) for rank in range(16)}


@pytest.mark.parametrize(("ctx_size", "gen_size"), [(4, 1), (1, 4), (4, 2), (2, 8)])
def test_each_gen_rank_reads_the_latent_once_and_from_one_rank(ctx_size, gen_size):
    ctx, gen = (Placement(layouts([4] * 5, 4, size), {LATENT: [2, 0]}) for size in (ctx_size, gen_size))
    plan = plan_transfer(ctx, gen, {LATENT: range(7)})
    assert sorted(to for _, to in plan) == list(range(gen_size))
    assert {int(ranges[:, 2].sum()) for ranges in plan.values()} == {7 * 2 * 5 * 2}


@pytest.mark.parametrize(("ctx_size", "gen_size"), [(1, 4), (4, 1), (2, 8)])
def test_between_unequal_tensor_splits_a_block_is_still_one_copy(ctx_size, gen_size):
    """Qwen3-8B's shape. A copy for each layer's K and V would be 72 times as many."""
    model = SimpleNamespace(layers=36, cache_groups=[CacheGroup(tuple(range(36)), kv_heads=8, head_dim=128)])
    ctx, gen = (
        Placement(
            [lay_out(target_groups(model), [1000], 32, Shard(size, rank=rank)) for rank in range(size)],
            {"target.0": range(0, 1000, 2)},  # no two are neighbours
        )
        for size in (ctx_size, gen_size)
    )
    plan = plan_transfer(ctx, gen, {"target.0": range(16_000)})
    assert [len(ranges) for ranges in plan.values()] == [500] * max(ctx_size, gen_size)
    assert sum(ranges[:, 2].sum() for ranges in plan.values()) == 16_000 * 36 * 2 * 8 * 128 * 2
