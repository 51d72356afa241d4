from bisect import bisect_left
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from kvbaton_engine.kv_cache.sorted_blocks import SortedBlocks

keys = st.lists(st.integers(0, 2), max_size=3).map(bytes)


@patch("kvbaton_engine.kv_cache.sorted_blocks.LONGEST_RUN", 2)
@given(toggled=st.lists(keys, min_size=20, max_size=60))
def test_runs_behave_as_one_sorted_list(toggled):
    siblings, flat = SortedBlocks((b"\1" * 4, 0)), [(b"\1" * 4, 0)]
    for key in toggled:
        at = bisect_left(flat, (key,))
        assert siblings.around(key) == flat[max(0, at - 1) : at + 1]
        if (key, 0) in flat:
            siblings.remove(flat.pop(at))
        else:
            siblings.add((key, 0))
            flat.insert(at, (key, 0))
    for entry in flat:
        assert siblings
        siblings.remove(entry)
    assert not siblings
