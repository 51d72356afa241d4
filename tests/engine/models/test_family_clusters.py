"""Models with windows, experts and a state, in real clusters. `make test-models` has every family in both styles."""

import pytest

from support.family_runs import assert_a_cluster_changes_no_answer


@pytest.mark.parametrize(
    ("name", "style"),
    [("gemma3_text", "generation_first"), ("granitemoe", "context_first"), ("qwen3_5_text", "generation_first")],
)
def test_a_handoff_reuse_drafts_and_a_failover_change_no_answer(tmp_path, name, style):
    assert_a_cluster_changes_no_answer(tmp_path, name, style)
