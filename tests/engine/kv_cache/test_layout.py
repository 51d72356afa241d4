from mmap import mmap
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.model.sharding import Shard
from kvbaton_engine.kv_cache.layout import DRAFT, TARGET, Placement, RegionShape, lay_out, plan_transfer, pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool

MODEL = SimpleNamespace(layers=5, kv_heads=4, head_dim=4)
TOKENS = 20


def layouts(blocks, size, tensor_size=1, stages=1, element_bytes=2, draft_apart=False):
    whole = RegionShape(TARGET, MODEL.layers, MODEL.kv_heads, MODEL.head_dim, element_bytes)
    draft = RegionShape(DRAFT, 1, 2, 2, element_bytes)
    own, *others = (whole.cut(MODEL, Shard(tensor_size, stages, rank)) for rank in range(tensor_size * stages))
    pools = [[[own], [draft]] if draft_apart else [[own, draft]], *([[shape]] for shape in others)]
    return [lay_out(areas, blocks, size) for areas in pools]


class Side:
    """A worker's pools, full of noise."""

    def __init__(self, draw, element_bytes):
        size = draw(st.integers(1, 9))
        count = -(-TOKENS // size) + 2
        split = draw(st.sampled_from([1, 2, 4, 8])), draw(st.integers(1, MODEL.layers))
        ranks = layouts(count, size, *split, element_bytes, draw(st.booleans()))
        self.placement = Placement(ranks, draw(st.permutations(range(count))))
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
                    pool.regions[r.name][self.placement.blocks[block], :, :, :, slot] = part[position]

    def contents(self):
        return [bytearray(memory) for memory in self.memories]


SOME_TOKENS = st.builds(range, st.integers(0, TOKENS), st.integers(0, TOKENS))


@settings(max_examples=150)
@given(st.data(), st.sampled_from([1, 2]), st.fixed_dictionaries({TARGET: SOME_TOKENS, DRAFT: SOME_TOKENS}))
def test_a_plan_moves_exactly_the_tokens_asked_for_between_any_two_splits(data, element_bytes, tokens):
    source, destination = Side(data.draw, element_bytes), Side(data.draw, element_bytes)
    shapes = {TARGET: (MODEL.layers, 2, MODEL.kv_heads, MODEL.head_dim), DRAFT: (1, 2, 2, 2)}
    rng = np.random.default_rng(0)
    kv = {name: rng.integers(256**element_bytes, size=(TOKENS, *shape)) for name, shape in shapes.items()}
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
    ranks = [lay_out([[RegionShape.of(TARGET, MODEL)]], 8, 4)]
    block = ranks[0].regions[0].block_stride
    plan = plan_transfer(Placement(ranks, [5, 1, 2]), Placement(ranks, [0, 3, 4]), {TARGET: range(12)})
    assert plan[0, 0].tolist() == [[5 * block, 0, block], [block, 3 * block, 2 * block]]


def test_between_equal_splits_each_rank_reads_from_its_own_peer_though_heads_are_replicated():
    both = Placement(layouts(4, 4, tensor_size=8, stages=2), [0, 1])
    assert plan_transfer(both, both, {TARGET: range(8)}).keys() == {(rank, rank) for rank in range(16)}
