"""The families whose ops differ most from Llama's, on split ranks. `make test-models` has every family.

tests/engine/models/test_families.py holds every family's values on this backend to those of transformers.
"""

import pytest

from support.cuda_family_runs import assert_ranks_change_no_bit


@pytest.mark.parametrize(
    ("name", "quantize"), [("deepseek_v3", "fp8"), ("gemma4_text", None), ("qwen3_5_text", "int4")]
)
def test_ranks_chunks_freed_blocks_and_padding_change_no_bit(tmp_path, name, quantize):
    assert_ranks_change_no_bit(tmp_path, name, quantize=quantize)
