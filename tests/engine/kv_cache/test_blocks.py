from hypothesis import given
from hypothesis import strategies as st

from kvbaton_engine.kv_cache.blocks import BlockPool


def open_table(pool, tokens, **options):
    return pool.open(tokens, **{"scope": "", "reuse": len(tokens), "partial": True, "slots": len(tokens)} | options)


def cache(pool, tokens, drafted=0, computed=None, **options):
    table = open_table(pool, tokens, **options)
    table.computed, table.drafted = computed or len(tokens), drafted
    pool.publish(table, tokens, tail=True)
    pool.release(table)


def cached(pool, tokens, **options):
    table = open_table(pool, tokens, **options)
    pool.release(table)
    return table.computed


def common(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


texts = st.lists(st.sampled_from([1, 257, 2]), min_size=1, max_size=14)


@given(st.lists(texts, max_size=8), texts, st.integers(1, 5), st.integers(0, 1))
def test_a_lookup_finds_the_longest_cached_prefix(stored, wanted, size, lookahead):
    pool = BlockPool(200, size, lookahead)
    for tokens in stored:
        cache(pool, tokens)
    longest = max(0, max((common(tokens, wanted) for tokens in stored), default=0) - lookahead)
    assert cached(pool, wanted) == longest
    assert cached(pool, wanted, partial=False) == longest // size * size
    assert cached(pool, wanted, reuse=1) == min(1, longest)
    assert pool.in_use == 0


def test_whole_blocks_are_shared_and_a_part_is_copied():
    pool = BlockPool(8, 4)
    first = open_table(pool, range(10))
    first.computed = 10
    pool.publish(first, range(10), tail=True)
    second = open_table(pool, [*range(9), 99])
    assert second.blocks[:2] == first.blocks[:2]
    assert second.copy_from == first.blocks[2] != second.blocks[2]
    assert pool.in_use == 4


def test_the_least_recently_used_goes_first_and_from_its_end():
    pool = BlockPool(4, 2)
    cache(pool, [1, 1, 1, 1])
    cache(pool, [2, 2, 2, 2])
    assert cached(pool, [1, 1, 1, 1]) == 4
    cache(pool, [3, 3])
    assert cached(pool, [1, 1, 1, 1]) == 4
    assert cached(pool, [2, 2, 2, 2], partial=False) == 2


def test_a_sequence_that_needs_the_whole_pool_does_without_the_copy():
    pool = BlockPool(2, 4)
    cache(pool, range(6))
    table = open_table(pool, [*range(5), 9, 9])
    assert (table.computed, table.copy_from) == (4, None)


def test_what_does_not_fit_changes_nothing():
    pool = BlockPool(3, 2)
    held = open_table(pool, [1, 2, 3])
    assert open_table(pool, [4, 5, 6]) is None
    assert not pool.grow(held, 7)
    assert pool.in_use == len(held.blocks) == 2


def test_scopes_share_nothing():
    pool = BlockPool(8, 2)
    cache(pool, [1, 2, 3], scope="a")
    assert (cached(pool, [1, 2, 3], scope="a"), cached(pool, [1, 2, 3], scope="b")) == (3, 0)


def test_each_region_has_its_own_valid_length():
    pool = BlockPool(8, 4)
    cache(pool, range(10), drafted=6)
    table = open_table(pool, range(10))
    assert (table.computed, table.drafted) == (10, 6)
