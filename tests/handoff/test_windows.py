"""A sliding window's KV moves in a handoff only as far as gen will read it, and its blocks go back to the pool."""

import pytest

from support.answers import ask, assert_handed_off, ids, total
from support.cluster import Cluster
from support.families import SHAPE, WINDOW, write_example

B = 8
LAYER_BYTES = 2 * SHAPE["num_key_value_heads"] * SHAPE["head_dim"] * 2  # of one token: K and V, in bf16


@pytest.mark.parametrize(
    ("family", "full_layers", "windowed_layers", "style"),
    [("mistral", 0, 3, "generation_first"), ("gemma3_text", 1, 2, "context_first")],
)
def test_only_the_window_moves(tmp_path, family, full_layers, windowed_layers, style):
    config = {"schedule_style": style, "max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": B}}
    with Cluster(write_example(tmp_path, family), config) as cluster:
        for length in (WINDOW - 1, 100, 400):
            before = total(cluster, "kv_bytes_received")
            ask(cluster, ids(length, length), ignore_eos=True)
            in_window = length - max(0, length + 1 - WINDOW) // B * B  # from the start of the window's first block
            expected = (full_layers * length + windowed_layers * in_window) * LAYER_BYTES
            assert total(cluster, "kv_bytes_received") - before == expected
        assert_handed_off(cluster)


def test_a_sequence_may_be_far_longer_than_the_pool(tmp_path):
    model, prompt = write_example(tmp_path, "mistral"), ids(300, "long")
    fields = {"max_tokens": 200, "ignore_eos": True}
    with Cluster(model, {"max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": B, "max_tokens": 128}}) as small:
        reply = ask(small, prompt, **fields)
        assert_handed_off(small)
        assert total(small, "preemptions") == 0
    with Cluster(model, {"context_servers": {"num_instances": 0}}) as plain:
        assert reply == ask(plain, prompt, **fields)
