from hypothesis import given
from hypothesis import strategies as st

from kvbaton_sidecar.ranges import Copies, columns, in_batches

small = st.integers(0, 6)
ranges = st.lists(st.tuples(small, small, small))


def copies_of(rows):
    return Copies(*columns(*([row[i] for row in rows] for i in range(3))))


def bytes_moved(copies):
    rows = zip(copies.sources.tolist(), copies.destinations.tolist(), copies.lengths.tolist(), strict=True)
    return [(source + i, destination + i) for source, destination, length in rows for i in range(length)]


@given(ranges)
def test_merging_moves_the_same_bytes(rows):
    assert bytes_moved(copies_of(rows).merged()) == bytes_moved(copies_of(rows))


def test_only_ranges_that_adjoin_on_both_sides_are_merged():
    assert copies_of([(0, 8, 2), (5, 5, 0), (2, 10, 3), (5, 20, 1)]).merged().lengths.tolist() == [5, 1]


@given(ranges, st.integers(1, 9))
def test_batches_are_full_and_in_order(rows, size):
    copies = copies_of(rows)
    batches = [
        [i for s in batch for i in range(s.start, s.stop)] for batch in in_batches(copies.sources, copies.lengths, size)
    ]
    assert [i for batch in batches for i in batch] == [source for source, _ in bytes_moved(copies)]
    assert all(len(batch) == size for batch in batches[:-1])
