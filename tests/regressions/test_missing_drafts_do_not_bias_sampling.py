"""Under rejection sampling, the tokens just after the handoff follow the target's distribution, whatever ctx sent.

A gen worker that padded a short proposal with zeros, and tested them against probabilities that nothing had
written, would accept token 0 every time. With a DSpark drafter, 63 of 120 answers locked into runs of it that way.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

import kvbaton
from support.answers import assert_handed_off, ids, total
from support.block_heads import dspark, make_block_head
from support.cluster import Cluster
from support.distributions import exact_distribution, p_value
from support.drafts import blurred_copy, draft_target, ngram

PROMPT = [*ids(6, 0), 0, 81, 82, 81, 0, 82]  # 0 is <|endoftext|>, 81 is a, and 82 is b
SAMPLED = {"tokens": PROMPT, "temperature": 1, "top_p": 1}
# No answer is preempted and no proposal is cut for want of room, so the seeds alone decide every token.
ROOMY = {"max_batch_size": 128, "max_num_tokens": 1024, "kv_cache_config": {"max_tokens": 16384}}


@pytest.fixture(scope="module", params=["DSpark on both sides", "on gen alone", "short drafts", "point masses"])
def split(request, tiny, tmp_path_factory):
    gen = dspark(make_block_head(tmp_path_factory.mktemp("head"), tiny), use_rejection_sampling=True)
    draft = blurred_copy(tiny, tmp_path_factory.mktemp("draft"), noise=0.4)
    ctx = {
        "DSpark on both sides": gen,
        "on gen alone": {},
        "short drafts": draft_target(draft, 1, use_rejection_sampling=True),
        "point masses": ngram(3),
    }[request.param]
    with Cluster(tiny, ROOMY | {"context_servers": ctx, "generation_servers": gen}) as cluster:
        yield cluster
        assert (total(cluster, "handoff_draft_tokens") > 0) == bool(ctx)
        assert 0 < total(cluster, "draft_tokens_accepted") < total(cluster, "draft_tokens_proposed")
        assert "the drafter has failed" not in cluster.log
        assert_handed_off(cluster)


def test_120_answers_at_once_have_no_runs_of_token_0(split, tiny_plain):
    bias = {0: 53, 81: 60, 82: 60, 83: 60}  # token 0 is rare, but a placeholder of it could pass
    with kvbaton.Client(split.grpc_address) as client, ThreadPoolExecutor(120) as threads:
        calls = [threads.submit(client.generate, seed=n, logit_bias=bias, max_tokens=12, **SAMPLED) for n in range(120)]
        outputs = [call.result().choices[0].token_ids for call in calls]
    assert not [output for output in outputs for token, run in groupby(output) if token == 0 and len([*run]) >= 3]

    second_and_third = Counter()
    for output, probability in exact_distribution(tiny_plain, PROMPT, bias, 3).items():
        second_and_third[output[1:]] += probability
    assert p_value(Counter(tuple(output[1:3]) for output in outputs), second_and_third) > 0.001


@pytest.mark.parametrize("grammar", [{}, {"regex": "[ab]{9}"}], ids=["free", "a grammar forbids token 0"])
def test_the_first_tokens_after_the_handoff_follow_the_target(split, tiny_plain, grammar):
    bias, length = {0: 59, 81: 60, 82: 60}, 4  # ctx's token, and three that gen's first step can commit
    expected = exact_distribution(tiny_plain, PROMPT, {81: 60, 82: 60} if grammar else bias, length)
    if not grammar:
        assert 0.2 < sum(p for output, p in expected.items() if output[1] == 0) < 0.9

    options = SAMPLED | grammar | {"logit_bias": bias, "n": 64, "max_tokens": length + 1}
    with kvbaton.Client(split.grpc_address) as client:
        results = [client.generate(seed=seed, **options) for seed in range(8)]
    counts = Counter(tuple(choice.token_ids[:length]) for result in results for choice in result.choices)
    assert counts.total() == 512
    assert p_value(counts, expected) > 0.001
