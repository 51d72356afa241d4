"""The promise on the checkpoint in $MODEL, through real clusters. They run one at a time, to fit on one GPU."""

import os

import pytest

from support.answers import (
    FOUR_LETTERS,
    ask,
    assert_handed_off,
    fold,
    ids,
    mixed_requests,
    one_by_one,
    stream,
    together,
    total,
)
from support.cluster import Cluster, run_kvbaton

MODEL = os.environ["MODEL"]
LIMITS = {"max_seq_len": 8192, "max_batch_size": 32}
REQUESTS = [
    *mixed_requests(20, seed=1, max_tokens=24, longest=1200),
    {"prompt": ids(8000, "long")},
    {"prompt": ids(30, "letters"), "logit_bias": FOUR_LETTERS, "max_tokens": 60},  # so that drafts are accepted
    {"prompt": ids(40, "grammar"), "guided_regex": "[a-d]{9}-[0-9]{3}", "max_tokens": 20},
    {"prompt": ids(50, "scored"), "echo": True},
]
LONG = {"prompt": ids(300, "failover"), "max_tokens": 600, "ignore_eos": True, "temperature": 1, "seed": 5}


@pytest.fixture(scope="module")
def expected():
    plain = {"context_servers": {"num_instances": 0}, "kv_cache_config": {"enable_block_reuse": False}}
    with Cluster(MODEL, LIMITS | plain) as cluster:
        print(cluster.log)
        return one_by_one(cluster, [*REQUESTS, LONG])


def test_a_split_cluster_gives_the_plain_worker_s_bits_in_a_crowd_warm_and_after_a_kill(expected):
    with Cluster(MODEL, LIMITS | {"schedule_style": "generation_first"}) as cluster:
        assert together(cluster, REQUESTS) == expected[:-1]
        assert one_by_one(cluster, REQUESTS) == expected[:-1]
        assert_handed_off(cluster)
        assert [worker["transport"] for worker in cluster.workers()] == ["nixl", "nixl"]
        assert ("by CUDA IPC" in cluster.log) == (os.environ["KVBATON_BACKEND"] == "cuda")
        verified = run_kvbaton("verify", "--url", cluster.url)
        assert verified.returncode == 0, verified.stdout

        gen, chunks = cluster.child("gen-0"), stream(cluster, **LONG)
        begun = [next(chunks) for _ in range(3)]
        gen.kill()
        assert fold([*begun, *chunks]) == expected[-1]


def test_so_does_one_with_drafts_small_chunks_and_blocks_of_two_sizes(expected):
    ctx = {"max_num_tokens": 500, "kv_cache_config": {"tokens_per_block": 16}}
    drafter = {"decoding_type": "NGram", "adaptive": False}
    with Cluster(MODEL, LIMITS | {"context_servers": ctx, "speculative_config": drafter}) as cluster:
        assert together(cluster, REQUESTS) == expected[:-1]
        assert ask(cluster, **LONG) == expected[-1]
        assert total(cluster, "draft_tokens_accepted") > 0
        assert_handed_off(cluster)
