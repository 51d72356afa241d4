"""The checkpoints are tiny, but a split worker's ranks take too long to start for `make test`."""

import pytest

from support.families import write_example
from support.mtp_runs import assert_a_cluster_drafts_as_one_worker

TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.mark.parametrize(("style", "ctx", "gen"), [("generation_first", PP, TP), ("context_first", TP, PP)])
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text"])
def test_mtp_drafts_as_on_one_worker_between_any_splits(tmp_path, name, style, ctx, gen):
    assert_a_cluster_drafts_as_one_worker(write_example(tmp_path / "model", name), tmp_path, style, ctx, gen)
