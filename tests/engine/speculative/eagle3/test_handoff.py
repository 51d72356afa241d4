"""A head across the handoff, on real clusters."""

import pytest

from support.answers import FOUR_LETTERS, assert_handed_off, ids, mixed_requests, next_turn, one_by_one, together, total
from support.cluster import Cluster, run_kvbaton
from support.drafts import ngram
from support.heads import eagle3, make_head

REQUESTS = [request | {"logit_bias": FOUR_LETTERS} for request in mixed_requests(8, seed=5, max_tokens=40)]
REQUESTS += [REQUESTS[1] | {"n": 3, "prompt": ids(32, "n")}]
# Two that share exactly two of gen's blocks, and four of ctx's.
REQUESTS += [REQUESTS[2] | {"prompt": ids(16, "edge") + ids(5, i)} for i in range(2)]
SPLIT = {
    "context_servers": {"max_num_tokens": 24, "kv_cache_config": {"tokens_per_block": 4}},
    "generation_servers": {"kv_cache_config": {"tokens_per_block": 8}},
}


def acceptance(replies):
    return [(reply.proposed, reply.accepted) for reply in replies]


@pytest.mark.parametrize(
    ("schedule", "rejection_sampling"), [("generation_first", False), ("context_first", True)], ids=str
)
def test_acceptance_on_gen_equals_acceptance_on_one_worker(tiny, tiny_plain, head, schedule, rejection_sampling):
    drafter = eagle3(head, use_rejection_sampling=rejection_sampling)
    with Cluster(tiny, drafter | {"context_servers": {"num_instances": 0}}) as single:
        alone = one_by_one(single, REQUESTS)
        later = [REQUESTS[0] | {"prompt": next_turn(single, ids(20, "turn"), 30)}]
        alone_later = one_by_one(single, later)
    assert 0 < sum(reply.accepted for reply in alone) < sum(reply.proposed for reply in alone)
    exact = [i for i, request in enumerate(REQUESTS) if not (rejection_sampling and request.get("temperature"))]
    assert [alone[i] for i in exact] == one_by_one(tiny_plain, [REQUESTS[i] for i in exact])

    # The head's KV also moves between a pool of its own and the target's blocks.
    config = SPLIT | drafter | {"schedule_style": schedule}
    config["context_servers"] = SPLIT["context_servers"] | eagle3(
        head, use_rejection_sampling=rejection_sampling, eagle3_one_model=False
    )
    with Cluster(tiny, config) as cluster:
        for run in (together, one_by_one):  # cold, then warm
            replies = run(cluster, REQUESTS)
            assert replies == alone
            assert acceptance(replies) == acceptance(alone)
        next_turn(cluster, ids(20, "turn"), 30)
        (reply,) = one_by_one(cluster, later)  # ctx reads the answer from gen, with the head's KV
        assert ([reply], reply.cached, acceptance([reply])) == (alone_later, 20 + 29, acceptance(alone_later))
        assert total(cluster, "handoff_draft_tokens") > 0
        assert "does not run this drafter's head" not in cluster.log
        assert_handed_off(cluster)


@pytest.mark.parametrize("on_ctx", [{}, ngram()], ids=["nothing on ctx", "NGram on ctx"])
def test_a_head_on_gen_alone_answers_exactly_and_says_what_that_costs(tiny, tiny_plain, head, on_ctx):
    with Cluster(
        tiny, {name: SPLIT[name] | more for name, more in zip(SPLIT, [on_ctx, eagle3(head)], strict=True)}
    ) as cluster:
        assert "never see the prompt" in cluster.log
        expected = one_by_one(tiny_plain, REQUESTS)
        for run in (together, one_by_one):
            replies = run(cluster, REQUESTS)
            assert replies == expected
            assert all(reply.proposed > 2 * 3 for reply in replies)
            assert sum(reply.accepted for reply in replies) > 0
        assert "the drafter has failed" not in cluster.log
        assert_handed_off(cluster)


def test_a_head_that_does_not_fit_stops_the_start(tiny, tmp_path):
    make_head(tmp_path, layer={"hidden_size": 32})
    setting = f"speculative_config={{decoding_type: Eagle3, speculative_model: {tmp_path}}}"
    result = run_kvbaton("serve", tiny, "--port=0", "--grpc-port=0", "--set", setting)
    assert result.returncode == 1
    assert "hidden_size is 32, but the target's is 64" in result.stderr
    assert "Traceback" not in result.stderr
