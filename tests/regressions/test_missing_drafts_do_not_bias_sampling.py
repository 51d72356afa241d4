"""Under rejection sampling, the tokens just after the handoff follow the target's distribution, whatever ctx sent.

A gen worker that padded a short proposal with zeros, and tested them against probabilities that nothing had
written, would accept token 0 every time.
"""

from collections import Counter

import pytest

import kvbaton
from support.answers import ids, total
from support.cluster import Cluster
from support.distributions import exact_distribution, p_value
from support.drafts import blurred_copy, draft_target, ngram

ALPHABET = [0, 81, 82]  # <|endoftext|>, a, b
PROMPT = [*ids(6, 0), 0, 81, 82, 81, 0, 82]
BIAS = {0: 59, 81: 60, 82: 60}
LENGTH = 4  # ctx's token, and the three that gen's first step can commit
SAMPLES = 512


@pytest.fixture(scope="module", params=["no drafts", "short drafts", "real drafts", "point masses"])
def split(request, tiny, tmp_path_factory):
    draft = blurred_copy(tiny, tmp_path_factory.mktemp("draft"), noise=0.4)
    gen = draft_target(draft, 3, use_rejection_sampling=True)
    ctx = {
        "no drafts": {},
        "short drafts": draft_target(draft, 1, use_rejection_sampling=True),
        "real drafts": gen,
        "point masses": ngram(3),
    }[request.param]
    with Cluster(tiny, {"context_servers": ctx, "generation_servers": gen}) as cluster:
        yield cluster
        assert (total(cluster, "handoff_draft_tokens") > 0) == bool(ctx)
        assert 0 < total(cluster, "draft_tokens_accepted") < total(cluster, "draft_tokens_proposed")
        assert total(cluster, "handoffs_failed") == 0


@pytest.mark.parametrize("grammar", [{}, {"regex": "[ab]{9}"}], ids=["free", "a grammar forbids token 0"])
def test_the_first_tokens_after_the_handoff_follow_the_target(split, tiny_plain, grammar):
    allowed = ALPHABET[1:] if grammar else ALPHABET
    expected = exact_distribution(tiny_plain, PROMPT, {token: BIAS[token] for token in allowed}, LENGTH)
    if not grammar:
        assert 0.2 < sum(p for output, p in expected.items() if output[1] == 0) < 0.9

    options = {"tokens": PROMPT, "logit_bias": BIAS, "temperature": 1, "top_p": 1, "n": 64, "max_tokens": LENGTH + 1}
    with kvbaton.Client(split.grpc_address) as client:
        results = [client.generate(seed=seed, **options, **grammar) for seed in range(SAMPLES // 64)]
    counts = Counter(tuple(choice.token_ids[:LENGTH]) for result in results for choice in result.choices)
    assert counts.total() == SAMPLES
    assert p_value(counts, expected) > 0.001
