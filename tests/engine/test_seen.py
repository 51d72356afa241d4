from hypothesis import given
from hypothesis import strategies as st

from kvbaton_engine.seen import Seen

tokens = st.lists(st.integers(0, 20), min_size=1, max_size=40)


@given(tokens, tokens)
def test_each_token_has_one_row_and_only_the_output_is_counted(prompt, output):
    seen = Seen(prompt)
    for token in output:
        seen.add(token)
    assert sorted(seen.counts.tolist()) == [[token, output.count(token)] for token in sorted({*prompt, *output})]
