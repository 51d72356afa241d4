"""FP8 weights and KV across the handoff, on real clusters."""

import pytest

from support.answers import FOUR_LETTERS, ask, assert_handed_off, ids, mixed_requests, one_by_one, together, total
from support.block_heads import dflash, make_block_head
from support.by_hand import ByHand
from support.cluster import Cluster
from support.fp8 import make_fp8_checkpoint
from support.heads import eagle3, make_head

FP8_KV = {"kv_cache_config": {"dtype": "fp8", "max_tokens": 4096}}
REQUESTS = [request | {"logit_bias": FOUR_LETTERS} for request in mixed_requests(8, seed=8, max_tokens=24)]


def test_a_split_cluster_with_a_head_answers_as_the_plain_worker(tiny, tiny_plain, tmp_path):
    model = make_fp8_checkpoint(tiny, tmp_path / "model", "qwen", kv_scales=True)
    with Cluster(model, FP8_KV | {"context_servers": {"num_instances": 0}}) as plain:
        expected = one_by_one(plain, REQUESTS)
    assert expected[0] != ask(tiny_plain, **REQUESTS[0])

    ctx = {"max_num_tokens": 24, "kv_cache_config": {"tokens_per_block": 4}}
    for drafter in eagle3(make_head(tmp_path / "eagle3")), dflash(make_block_head(tmp_path / "dflash", model, "z-lab")):
        with Cluster(model, FP8_KV | drafter | {"context_servers": ctx}) as cluster:
            for run in (together, one_by_one):  # cold, then warm
                replies = run(cluster, REQUESTS)
                assert replies == expected
                assert sum(reply.accepted for reply in replies) > 0
            assert "the drafter has failed" not in cluster.log
            assert_handed_off(cluster)


@pytest.fixture(scope="module")
def pair(tiny):
    with ByHand(tiny, FP8_KV | {"quantization": "fp8"}) as cluster:
        for name in ("ctx-0", "gen-0"):
            cluster.start(name)
        cluster.wait_ready()
        yield cluster


def test_one_byte_moves_for_each_element(pair):
    ask(pair, ids(64, "bytes"))
    assert total(pair, "kv_bytes_received") == 64 * 2 * 2 * 2 * 16  # tokens, layers, K and V, heads, head_dim
    assert_handed_off(pair)


def test_workers_that_differ_are_kept_apart_by_field(pair):
    pair.start("ctx-0", quantization=None, kv_cache_config={"max_tokens": 4096})
    pair.wait_for("ctx-0", detail="kv_dtype differs")
    detail = pair.worker("ctx-0")["detail"]
    assert all(word in detail for word in ("bfloat16", "quantization differs", "fp8 at load", "kv_scales differs"))
    received = total(pair, "kv_bytes_received")
    ask(pair, ids(64, "apart"))
    assert total(pair, "kv_bytes_received") == received
