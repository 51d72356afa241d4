from mmap import mmap

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_engine.kv_pool import KvPool
from kvbaton_engine.layout import DRAFT, TARGET, Placement, RegionShape, lay_out, plan_transfer, pool_bytes

SHAPES = [RegionShape(TARGET, layers=3, kv_heads=2, head_dim=4), RegionShape(DRAFT, layers=1, kv_heads=1, head_dim=2)]
TOKENS = 20


@st.composite
def sides(draw):
    size = draw(st.integers(1, 9))
    count = -(-TOKENS // size) + 2
    layout = lay_out(draw(st.sampled_from([[SHAPES], [SHAPES[:1], SHAPES[1:]]])), count, size)
    memory = mmap(-1, pool_bytes(layout))
    memory[:] = np.random.default_rng(draw(st.integers(0, 999))).bytes(len(memory))
    return Placement(layout, draw(st.permutations(range(count)))), KvPool(layout, memory), memory


@given(sides(), sides(), st.sampled_from([TARGET, DRAFT]), st.integers(0, TOKENS), st.integers(0, TOKENS))
def test_a_plan_moves_exactly_the_tokens_asked_for(source, destination, region, start, end):
    (there, their_pool, their_memory), (here, our_pool, our_memory) = source, destination
    expected = {name: array.copy() for name, array in our_pool.regions.items()}
    for position in range(start, end):
        theirs, ours = divmod(position, their_pool.tokens_per_block), divmod(position, our_pool.tokens_per_block)
        token = their_pool.regions[region][there.blocks[theirs[0]], :, :, :, theirs[1]]
        expected[region][here.blocks[ours[0]], :, :, :, ours[1]] = token

    for source_offset, offset, length in plan_transfer(there, here, region, start, end).tolist():
        our_memory[offset : offset + length] = their_memory[source_offset : source_offset + length]

    for name, array in our_pool.regions.items():
        assert np.array_equal(array, expected[name])


def test_a_whole_block_is_one_range_and_so_are_neighbours():
    layout = lay_out([SHAPES[:1]], 8, 4)
    block = layout.regions[0].block_stride
    plan = plan_transfer(Placement(layout, [5, 1, 2]), Placement(layout, [0, 3, 4]), TARGET, 0, 12)
    assert plan.tolist() == [[5 * block, 0, block], [block, 3 * block, 2 * block]]
