"""Tokens and logprob bits equal those of one plain worker, however the cluster is arranged and whoever shares it."""

import pytest

from kvbaton_engine import _native
from support.answers import ask, assert_handed_off, mixed_requests, one_by_one, together, total
from support.by_hand import ByHand
from support.cluster import Cluster

REQUESTS = mixed_requests(32, seed=1)


def sections(ctx, gen):
    """Each side's (tokens_per_block, max_num_tokens)."""
    return {
        name: {"kv_cache_config": {"tokens_per_block": block}, "max_num_tokens": chunk}
        for name, (block, chunk) in (("context_servers", ctx), ("generation_servers", gen))
    }


ARRANGEMENTS = {
    "context first, one thread": (sections((32, 37), (32, 512)), {"KVBATON_THREADS": "1"}),
    "generation first, small blocks on ctx": (
        sections((7, 13), (32, 19)) | {"schedule_style": "generation_first"},
        {"KVBATON_THREADS": "2"},
    ),
    "gRPC transport, small blocks on gen": (
        sections((32, 5), (16, 512)) | {"cache_transceiver_config": {"backend": "GRPC"}},
        {},
    ),
    "two of each": (
        {
            "schedule_style": "generation_first",
            "context_servers": {"num_instances": 2, "router": {"type": "round_robin"}},
            "generation_servers": {"num_instances": 2},
        },
        {},
    ),
}


@pytest.fixture(scope="module")
def expected(tiny_plain):
    return one_by_one(tiny_plain, REQUESTS)


def check(router, expected):
    assert one_by_one(router, REQUESTS[:8]) == expected[:8]  # alone and cold
    assert together(router, REQUESTS) == expected  # among 32, some cold and some warm
    assert one_by_one(router, REQUESTS[8:16]) == expected[8:16]  # alone and warm
    assert_handed_off(router)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_any_arrangement_gives_the_plain_workers_bits(tiny, expected, arrangement):
    config, env = ARRANGEMENTS[arrangement]
    with Cluster(tiny, config, env) as cluster:
        check(cluster, expected)
        workers = cluster.workers()
    transports = {worker["transport"].removesuffix("_staged") for worker in workers}  # as a GPU's may be
    assert transports == {"grpc" if "gRPC" in arrangement else "nixl"}
    assert all(worker["tokens_generated"] for worker in workers)


def test_a_fleet_of_mixed_instruction_sets_gives_the_same_bits(tiny, expected):
    present = _native.instruction_sets()
    with ByHand(tiny, ctx=len(present), gen=len(present)) as cluster:
        for index, isa in enumerate(present):
            cluster.start(f"ctx-{index}", env={"KVBATON_ISA": isa})
            cluster.start(f"gen-{(index + 1) % len(present)}", env={"KVBATON_ISA": isa})
        cluster.wait_ready()
        check(cluster, expected)
        assert all(worker["tokens_generated"] for worker in cluster.workers())
        for index, isa in enumerate(present):
            assert f"{isa} kernels" in cluster.processes[f"ctx-{index}"].log


def test_preemption_changes_no_bit(tiny, tiny_plain):
    requests = [request | {"max_tokens": 60, "ignore_eos": True} for request in REQUESTS[:12]]
    with Cluster(tiny, {"generation_servers": {"kv_cache_config": {"max_tokens": 256}}}) as cluster:
        assert together(cluster, requests) == one_by_one(tiny_plain, requests)
        assert total(cluster, "preemptions") > 0
        assert_handed_off(cluster)


def test_a_real_model_gives_the_plain_workers_bits(cluster, plain):
    requests = [
        {"prompt": f"{i}. The {thing} is", "temperature": 0.8 * (i % 2), "seed": i, "max_tokens": 10}
        for i, thing in enumerate(["sea", "history of Rome", "best way to learn", "square root of 49"] * 8)
    ]
    expected = together(plain, requests)
    moved = total(cluster, "kv_bytes_received")
    assert [ask(cluster, **request) for request in requests[:2]] == expected[:2]
    assert together(cluster, requests) == expected
    assert total(cluster, "kv_bytes_received") > moved
