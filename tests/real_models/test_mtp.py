"""The checkpoints are tiny, but split workers start too slowly for `make test`, and the interpreter runs too slowly."""

import pytest

from support.cuda_serving import assert_mtp_changes_no_answer_and_a_step_reads_once
from support.families import write_example
from support.mtp_runs import assert_a_cluster_drafts_as_one_worker

TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.mark.parametrize(("style", "ctx", "gen"), [("generation_first", PP, TP), ("context_first", TP, PP)])
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text"])
def test_mtp_drafts_as_on_one_worker_between_any_splits(tmp_path, name, style, ctx, gen):
    assert_a_cluster_drafts_as_one_worker(write_example(tmp_path / "model", name), tmp_path, style, ctx, gen)


def test_deepseeks_layer_drafts_on_the_cuda_backend(tmp_path):
    assert_mtp_changes_no_answer_and_a_step_reads_once(write_example(tmp_path, "deepseek_v3"))
