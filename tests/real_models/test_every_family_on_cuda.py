"""The checkpoints are tiny, but Triton's interpreter is too slow for `make test` to run all of these."""

import pytest

from kvbaton.config import WorkerConfig
from kvbaton_engine.backends.cuda import check_model
from kvbaton_engine.models.registry import FAMILIES, load_architecture
from support.cuda import DEVICE
from support.cuda_family_runs import assert_an_engine_changes_no_answer, assert_ranks_change_no_bit
from support.families import write_example

pytestmark = pytest.mark.parametrize("name", FAMILIES)


def test_tensor_pipeline_and_expert_parallelism_change_no_bit(tmp_path, name):
    assert_ranks_change_no_bit(tmp_path, name, stages=2)


def test_batching_chunking_reuse_drafts_and_resuming_change_no_answer(tmp_path, name):
    assert_an_engine_changes_no_answer(tmp_path, name)


def test_it_passes_the_checks_that_a_gpu_makes_at_start(tmp_path, name):
    folder = write_example(tmp_path, name)
    found = check_model(folder, load_architecture(folder), WorkerConfig(max_num_tokens=32), device=DEVICE)
    assert [check for check in found if not check.passed and "FlashInfer" not in check.name] == []
