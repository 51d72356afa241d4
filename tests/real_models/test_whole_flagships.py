"""Nothing is downloaded, but the longest lists have 200,000 tensors, so `make test` leaves out most of the experts."""

import math

import pytest

from kvbaton.config import WorkerConfig
from kvbaton_engine.weights import disk_cache
from kvbaton_engine.weights.checkpoint import Checkpoint, Contents
from kvbaton_engine.worker.sizes import rank_sizes
from support.flagships import FLAGSHIPS, assert_every_text_tensor_is_read, write_header


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_every_text_tensor_is_read_and_the_list_has_the_published_totals(tmp_path, name):
    tensors = assert_every_text_tensor_is_read(tmp_path, FLAGSHIPS[name].config)
    if totals := FLAGSHIPS[name].totals:
        assert (len(tensors), sum(math.prod(shape) for _, shape in tensors.values())) == totals

    [estimated] = rank_sizes(tmp_path, WorkerConfig())
    write_header(tmp_path, tensors)
    [exact] = rank_sizes(tmp_path, WorkerConfig())
    # Its hashes and a drafter's must both stay in the cache, or every start would read all the weights again.
    assert 2 * Contents.size(Checkpoint(tmp_path)) < disk_cache._CONTENTS_LIMIT
    (tmp_path / "model.safetensors").unlink()
    print(
        f"{name}: {exact}; from config.json alone, {estimated.weight_bytes / exact.weight_bytes:.3f} of those weights"
    )
    assert estimated.weight_bytes == pytest.approx(exact.weight_bytes, rel=0.05)
