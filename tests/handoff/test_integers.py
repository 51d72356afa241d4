"""A published integer checkpoint across the handoff, on real clusters."""

from support.answers import FOUR_LETTERS, assert_handed_off, mixed_requests, one_by_one, together
from support.block_heads import dflash, make_block_head
from support.cluster import Cluster
from support.published import KINDS, make_integer_twins

REQUESTS = [request | {"logit_bias": FOUR_LETTERS} for request in mixed_requests(6, seed=4, max_tokens=16)]


def test_a_split_cluster_whose_head_borrows_a_gptq_output_layer_answers_as_the_plain_worker(tiny, tmp_path):
    model, _ = make_integer_twins(tiny, tmp_path, KINDS["gptq with g_idx"])
    with Cluster(model, {"context_servers": {"num_instances": 0}}) as plain:
        expected = one_by_one(plain, REQUESTS)

    ctx = {"max_num_tokens": 24, "tensor_parallel_size": 2, "kv_cache_config": {"tokens_per_block": 4}}
    drafter = dflash(make_block_head(tmp_path / "dflash", tiny, "z-lab"))
    with Cluster(model, drafter | {"context_servers": ctx}) as cluster:
        replies = together(cluster, REQUESTS)
        assert replies == expected
        assert sum(reply.accepted for reply in replies) > 0
        assert "the drafter has failed" not in cluster.log
        assert_handed_off(cluster)
