"""Weights that are converted to integers at load, on real clusters."""

import pytest

from support.answers import FOUR_LETTERS, ask, assert_handed_off, mixed_requests, one_by_one, together
from support.block_heads import dflash, make_block_head
from support.cluster import Cluster

INT4 = {"quantization": "int4", "kv_cache_config": {"max_tokens": 4096}}
REQUESTS = [request | {"logit_bias": FOUR_LETTERS} for request in mixed_requests(8, seed=8, max_tokens=24)]


@pytest.fixture(scope="module")
def expected(tiny, tiny_plain):
    with Cluster(tiny, INT4 | {"context_servers": {"num_instances": 0}}) as plain:
        replies = one_by_one(plain, REQUESTS)
    assert replies[0] != ask(tiny_plain, **REQUESTS[0])
    return replies


def test_a_split_cluster_with_a_head_answers_as_the_plain_worker(tiny, expected, tmp_path):
    drafter = dflash(make_block_head(tmp_path, tiny, "z-lab"))
    with Cluster(tiny, INT4 | drafter | {"context_servers": {"max_num_tokens": 24}}) as cluster:
        replies = together(cluster, REQUESTS)
        assert replies == expected
        assert sum(reply.accepted for reply in replies) > 0
        assert "the drafter has failed" not in cluster.log
        assert_handed_off(cluster)
