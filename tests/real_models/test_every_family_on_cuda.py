"""The checkpoints are tiny, but Triton's interpreter is too slow for `make test` to run all of these."""

import pytest

from kvbaton_engine.models.registry import FAMILIES
from support.cuda_family_runs import assert_an_engine_changes_no_answer, assert_ranks_change_no_bit

pytestmark = pytest.mark.parametrize("name", FAMILIES)


def test_tensor_pipeline_and_expert_parallelism_change_no_bit(tmp_path, name):
    assert_ranks_change_no_bit(tmp_path, name, stages=2)


def test_batching_chunking_reuse_drafts_and_resuming_change_no_answer(tmp_path, name):
    assert_an_engine_changes_no_answer(tmp_path, name)
