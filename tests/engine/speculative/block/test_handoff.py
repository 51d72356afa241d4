"""A block head across the handoff, on real clusters."""

import pytest

from support.answers import FOUR_LETTERS, ask, assert_handed_off, ids, mixed_requests, one_by_one, together, total
from support.block_heads import dflash, dspark, make_block_head
from support.cluster import Cluster
from support.drafting import JOBS, Worker, outcome

REQUESTS = [request | {"logit_bias": FOUR_LETTERS} for request in mixed_requests(8, seed=5, max_tokens=40)]
REQUESTS += [REQUESTS[1] | {"n": 3, "prompt": ids(32, "n")}]
# Two that share exactly two of gen's blocks, and four of ctx's.
REQUESTS += [REQUESTS[2] | {"prompt": ids(16, "edge") + ids(5, i)} for i in range(2)]
REQUESTS += [REQUESTS[1] | {"prompt": ids(11, "grammar"), "guided_regex": "[a-d]{12}-[a-c]{12}"}]
SPLIT = {
    "context_servers": {"max_num_tokens": 24, "kv_cache_config": {"tokens_per_block": 4}},
    "generation_servers": {"kv_cache_config": {"tokens_per_block": 8}},
}


@pytest.fixture(scope="module")
def drafters(tiny, tmp_path_factory):
    return {
        "DSpark": dspark(make_block_head(tmp_path_factory.mktemp("head"), tiny), use_rejection_sampling=True),
        "DFlash": dflash(make_block_head(tmp_path_factory.mktemp("head"), tiny, "z-lab")),
    }


def acceptance(replies):
    return [(reply.proposed, reply.accepted) for reply in replies]


@pytest.mark.parametrize("kind", ["DSpark", "DFlash"])
def test_these_heads_acceptance_depends_on_the_prompts_context_kv(tiny, drafters, kind):
    """Otherwise the next test would pass with the head's KV lost on the way."""
    worker = Worker(tiny, drafters[kind], cache={"enable_block_reuse": False})

    def spoil_the_prompts(step):
        for states in worker.runner.speculation.hidden.values() if step == 0 else ():
            states *= -1

    sound, spoiled = (outcome(worker.run(JOBS[:4], before_drafting=f)) for f in (lambda step: None, spoil_the_prompts))
    assert sum(a[1:] != b[1:] for a, b in zip(sound, spoiled, strict=True)) >= 2


@pytest.mark.parametrize(("kind", "schedule"), [("DSpark", "context_first"), ("DFlash", "generation_first")])
def test_acceptance_after_a_handoff_in_a_batch_and_warm_equals_acceptance_alone(
    tiny, tiny_plain, drafters, kind, schedule
):
    cold = {"context_servers": {"num_instances": 0}, "kv_cache_config": {"enable_block_reuse": False}}
    with Cluster(tiny, drafters[kind] | cold) as single:
        alone = one_by_one(single, REQUESTS)
    assert 0.05 < sum(reply.accepted for reply in alone) / sum(reply.proposed for reply in alone) < 0.95
    exact = [i for i, request in enumerate(REQUESTS) if kind == "DFlash" or not request.get("temperature")]
    assert [alone[i] for i in exact] == one_by_one(tiny_plain, [REQUESTS[i] for i in exact])

    with Cluster(tiny, SPLIT | drafters[kind] | {"schedule_style": schedule}) as cluster:
        for run in (together, one_by_one):
            replies = run(cluster, REQUESTS)
            assert replies == alone
            assert acceptance(replies) == acceptance(alone)
        assert all(reply.cached for reply in replies if reply.prompt_tokens > 1)
        assert total(cluster, "handoff_draft_tokens") > 0
        assert_handed_off(cluster)


@pytest.mark.parametrize("on_ctx", [None, "DSpark"], ids=["nothing on ctx", "another head on ctx"])
def test_a_head_on_gen_alone_answers_exactly_and_says_what_that_costs(tiny, tiny_plain, drafters, on_ctx):
    config = {name: SPLIT[name] | drafters.get(kind, {}) for name, kind in zip(SPLIT, [on_ctx, "DFlash"], strict=True)}
    with Cluster(tiny, config) as cluster:
        ask(cluster, ids(50, "bytes"))
        assert total(cluster, "kv_bytes_received") == 50 * 256  # the target's alone
        assert "never see the prompt" in cluster.log
        expected = one_by_one(tiny_plain, REQUESTS)
        for run in (together, one_by_one):
            replies = run(cluster, REQUESTS)
            assert replies == expected
            assert all(reply.proposed > 2 * 3 for reply in replies)
            assert sum(reply.accepted for reply in replies) > 0
        assert "the drafter has failed" not in cluster.log
        assert_handed_off(cluster)
