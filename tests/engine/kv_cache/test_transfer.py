from mmap import mmap
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.model.architecture import CacheGroup
from kvbaton.model.sharding import Shard
from kvbaton_engine.kv_cache.groups import drafter_groups, target_groups
from kvbaton_engine.kv_cache.layout import lay_out, pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.kv_cache.transfer import Placement, plan_transfer

MODEL = SimpleNamespace(layers=5, kv_heads=4, head_dim=4, cache_groups=[CacheGroup((1, 4)), CacheGroup((0, 2, 3), 8)])
DRAFTER = SimpleNamespace(layers=1, kv_heads=2, head_dim=2, cache_groups=[CacheGroup((0,))])
SHAPES = {"target.0": (2, 2, 4, 4), "target.1": (3, 2, 4, 4), "draft.0": (1, 2, 2, 2)}  # of a token, by group
TOKENS = 20


def layouts(blocks, size, tensor_size=1, stages=1, element_bytes=2):
    groups = target_groups(MODEL, element_bytes) + drafter_groups(DRAFTER, element_bytes)
    return [lay_out(groups, blocks, size, Shard(tensor_size, stages, rank)) for rank in range(tensor_size * stages)]


class Side:
    """A worker's pools, full of noise."""

    def __init__(self, draw, element_bytes):
        size = draw(st.integers(1, 9))
        counts = {name: -(-TOKENS // size) + draw(st.integers(0, 2)) for name in SHAPES}
        split = draw(st.sampled_from([1, 2, 4, 8])), draw(st.integers(1, MODEL.layers))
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
                    block, slot = divmod(position, layout.tokens_per_block)
                    pool.regions[r.name][self.placement.blocks[r.name][block], :, :, :, slot] = part[position]

    def contents(self):
        return [bytearray(memory) for memory in self.memories]


SOME_TOKENS = st.builds(range, st.integers(0, TOKENS), st.integers(0, TOKENS))


@settings(max_examples=150)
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
    assert moved == sum(len(tokens[r.name]) * r.layers * 2 * r.kv_heads * r.head_bytes for r in regions)  # none twice


def test_a_whole_block_is_one_range_and_so_are_neighbours():
    ranks = layouts([8, 8, 8], 4)
    block = ranks[0].regions[0].block_bytes
    source, destination = (Placement(ranks, {"target.0": blocks}) for blocks in ([5, 1, 2], [0, 3, 4]))
    plan = plan_transfer(source, destination, {"target.0": range(12)})
    assert plan[0, 0].tolist() == [[5 * block, 0, block], [block, 3 * block, 2 * block]]


def test_between_equal_splits_each_rank_reads_from_its_own_peer_though_heads_are_replicated():
    both = Placement(layouts([4, 4, 4], 4, tensor_size=8, stages=2), {"target.0": [0, 1]})
    assert plan_transfer(both, both, {"target.0": range(8)}).keys() == {(rank, rank) for rank in range(16)}
