import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_engine.sampling.token_counts import TokenCounts

tokens = st.lists(st.integers(0, 20), min_size=1, max_size=40)


@given(tokens, tokens)
def test_each_token_has_one_row_and_only_the_output_is_counted(prompt, output):
    counts = TokenCounts(np.unique(np.array(prompt, np.int32)))
    for token in output:
        counts.add(token)
    assert sorted(counts.table().tolist()) == [[token, output.count(token)] for token in sorted({*prompt, *output})]
