from hypothesis import given
from hypothesis import strategies as st

from kvbaton_engine.kv_cache.claims import BlockRequest
from support.caches import store
from support.toy import toy_manager


def allocate(manager, tokens, **options):
    fields = {"scope": "", "reuse": len(tokens), "slots": len(tokens), "partial": True} | options
    return manager.allocate(BlockRequest(tokens, **fields))


def cache(manager, tokens, drafted=0, **options):
    allocation = allocate(manager, tokens, **options)
    allocation.drafted = drafted
    manager.advance(allocation, tokens, len(tokens), tail=True)
    manager.free(allocation)


def cached(manager, tokens, **options):
    allocation = allocate(manager, tokens, **options)
    manager.free(allocation)
    return allocation.computed


def common(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


texts = st.lists(st.sampled_from([1, 257, 2]), min_size=1, max_size=14)


@given(st.lists(texts, max_size=8), texts, st.integers(1, 5), st.integers(0, 1))
def test_a_lookup_finds_the_longest_cached_prefix(stored, wanted, size, lookahead):
    manager = toy_manager(200, size, lookahead)
    for tokens in stored:
        cache(manager, tokens)
    longest = max(0, max((common(tokens, wanted) for tokens in stored), default=0) - lookahead)
    assert cached(manager, wanted) == longest
    assert cached(manager, wanted, partial=False) == longest // size * size
    assert cached(manager, wanted, reuse=1) == min(1, longest)
    assert manager.in_use == 0


def test_whole_blocks_are_shared_and_a_part_is_copied():
    manager = toy_manager(8, 4)
    first = allocate(manager, range(10))
    manager.advance(first, range(10), 10, tail=True)
    second = allocate(manager, [*range(9), 99])
    (first,), (second,) = first.tables, second.tables
    assert second.blocks[:2] == first.blocks[:2]
    assert second.copy_from == first.blocks[2] != second.blocks[2]
    assert manager.in_use == 4


def test_the_least_recently_used_goes_first_and_from_its_end():
    manager = toy_manager(4, 2)
    cache(manager, [1, 1, 1, 1])
    cache(manager, [2, 2, 2, 2])
    assert cached(manager, [1, 1, 1, 1]) == 4
    cache(manager, [3, 3])
    assert cached(manager, [1, 1, 1, 1]) == 4
    assert cached(manager, [2, 2, 2, 2], partial=False) == 2


def test_a_sequence_that_needs_the_whole_pool_does_without_the_copy():
    manager = toy_manager(2, 4)
    cache(manager, range(6))
    (table,) = allocate(manager, [*range(5), 9, 9]).tables
    assert (table.computed, table.copy_from) == (4, None)


def test_what_does_not_fit_changes_nothing():
    manager = toy_manager(3, 2)
    held = allocate(manager, [1, 2, 3])
    assert allocate(manager, [4, 5, 6]) is None
    assert not manager.grow(held, 7)
    assert manager.in_use == len(held.tables[0].blocks) == 2


def test_scopes_share_nothing():
    manager = toy_manager(8, 2)
    cache(manager, [1, 2, 3], scope="a")
    assert (cached(manager, [1, 2, 3], scope="a"), cached(manager, [1, 2, 3], scope="b")) == (3, 0)


def test_each_group_has_its_own_valid_length():
    manager = toy_manager(8, 4, draft=True)
    cache(manager, range(10), drafted=6)
    allocation = allocate(manager, range(10))
    assert (allocation.computed, allocation.drafted) == (10, 6)


@given(st.lists(texts, max_size=8), texts, st.integers(1, 5), st.sampled_from([[2], [5], [None, 3], [6, 2]]))
def test_with_windows_a_lookup_finds_the_longest_prefix_while_nothing_is_evicted(stored, wanted, size, windows):
    manager = toy_manager(200, size, windows=windows)
    for tokens in stored:
        store(manager, tokens)
    assert cached(manager, wanted) == max((common(tokens, wanted) for tokens in stored), default=0)


def test_a_prefix_is_reused_only_where_its_window_is_still_held():
    manager = toy_manager(10, 2, windows=[4])
    store(manager, range(100))  # the last 20 tokens stay cached
    found = [manager.match_prefix(BlockRequest(range(length), "", length, partial=True)) for length in range(81, 101)]
    assert found == [0, 0, *range(83, 101)]


def test_others_cannot_take_the_blocks_that_a_long_prefill_has_been_promised():
    manager, tokens = toy_manager(12, 1, windows=[3]), range(50)
    long = allocate(manager, tokens, reuse=49)
    for end in range(1, 51):
        manager.prepare(long, end)
        manager.advance(long, tokens, end, tail=False)
        # Each of these would keep the blocks that the long one is about to slide past.
        allocate(manager, range(end), pulled=True, partial=False)
        assert manager.allocators[0].available >= 0
    assert long.tables[0].blocks.count(-1) == 47


def test_a_block_that_is_computed_again_counts_as_used():
    manager = toy_manager(5, 2)
    cache(manager, [1, 1, 1, 1])
    cache(manager, [2, 2])
    cache(manager, [1, 1, 1, 1], reuse=0)
    cache(manager, [3] * 6)
    assert (cached(manager, [1, 1, 1, 1]), cached(manager, [2, 2])) == (4, 0)
