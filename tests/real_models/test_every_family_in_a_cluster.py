"""The checkpoints are tiny, but there are too many clusters for `make test`, which has two of them."""

import pytest

from kvbaton_engine.models.registry import FAMILIES
from support.family_runs import assert_a_cluster_changes_no_answer


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_handoff_reuse_drafts_and_a_failover_change_no_answer(tmp_path, name, style):
    assert_a_cluster_changes_no_answer(tmp_path, name, style)
