"""With coupled verification, a cluster that drafts gives the bits of a plain worker that does not."""

import json

import jsonschema
import pytest

from kvbaton import Client
from support.answers import FOUR_LETTERS, ask, assert_handed_off, ids, mixed_requests, one_by_one, together, total
from support.cluster import Cluster
from support.drafts import draft_target, ngram, suffix_automaton

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["aaaa", "abab"]}, "flags": {"type": "array", "items": {"type": "boolean"}}},
    "required": ["kind", "flags"],
    "additionalProperties": False,
}
SCHEMA["properties"]["flags"] |= {"minItems": 4, "maxItems": 6}
LIMIT = 192  # the target's context, and the whole of gen's pool
PLAIN = {"context_servers": {"num_instances": 0}}


def in_letters(requests):
    return [request | {"logit_bias": FOUR_LETTERS} for request in requests]


@pytest.fixture(scope="module")
def xgrammar_plain(tiny):
    with Cluster(tiny, PLAIN | {"guided_decoding_backend": "xgrammar"}) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["DraftTarget, generation first, llguidance", "NGram, context first, xgrammar"])
def pair(request, tiny, draft):
    """A cluster that drafts, and its reference."""
    config = {"max_num_tokens": 40, "generation_servers": {"kv_cache_config": {"max_tokens": LIMIT}}}
    config |= {"kv_cache_config": {"tokens_per_block": 8}}
    if request.param.startswith("NGram"):
        config, reference = config | ngram() | {"guided_decoding_backend": "xgrammar"}, "xgrammar_plain"
    else:
        config, reference = config | draft_target(draft) | {"schedule_style": "generation_first"}, "tiny_plain"
    with Cluster(tiny, config) as cluster:
        yield cluster, request.getfixturevalue(reference)
        assert total(cluster, "handoff_draft_tokens") > 0
        assert_handed_off(cluster)


def same(pair, requests, run=one_by_one):
    cluster, reference = pair
    replies = run(cluster, requests)
    assert replies == one_by_one(reference, requests)
    return replies


def accepted(replies):
    return sum(reply.accepted for reply in replies)


def test_logprobs_penalties_and_seeds_cold_warm_and_in_a_crowd(pair):
    requests = in_letters(mixed_requests(12, seed=3, max_tokens=30, longest=60)) + mixed_requests(4, seed=4)
    for run in (one_by_one, together):
        replies = same(pair, requests, run)
        assert 0 < accepted(replies) < sum(reply.proposed for reply in replies)


def test_processed_logprobs(pair):
    requests = in_letters(mixed_requests(4, seed=7, max_tokens=30, longest=30))
    assert accepted(same(pair, [request | {"logprobs_mode": "processed_logprobs"} for request in requests], together))


def test_scoring_an_answers_ids_gives_the_bits_that_drafting_them_gave(pair):
    prompt = [81, 82, 83, 84] * 5
    with Client(pair[0].grpc_address) as client:
        made = client.generate(
            tokens=prompt, logit_bias=FOUR_LETTERS, max_tokens=40, temperature=1, seed=1, top_logprobs=3
        )
        scores = client.generate(tokens=prompt + made.token_ids, max_tokens=0, prompt_logprobs=3).prompt_logprobs
    assert made.usage.draft_tokens_accepted > 0
    assert [(t.logprob, t.top) for t in scores[len(prompt) :]] == [(t.logprob, t.top) for t in made.logprobs]


def test_several_choices(pair):
    request = {"prompt": [81, 82, 83, 84] * 5, "n": 4, "temperature": 1, "seed": 1, "max_tokens": 20}
    assert accepted(same(pair, in_letters([request])))


def test_the_limit_or_a_stop_at_each_offset_of_an_accepted_run(pair):
    (request,) = in_letters([{"prompt": ids(10, 1), "max_tokens": 40, "temperature": 0.5, "seed": 2}])
    (whole,) = same(pair, [request])
    assert whole.accepted >= 4
    same(pair, [request | {"max_tokens": count} for count in range(1, 41)], together)
    stopped = same(pair, [request | {"stop": whole.text[:count][-9:]} for count in range(1, 41)], together)
    assert {reply.finish_reason for reply in stopped} == {"stop"}
    same(pair, [request | {"stop_token_ids": list(FOUR_LETTERS), "min_tokens": count} for count in range(12)])


@pytest.mark.parametrize("limit", [160, LIMIT], ids=["drafter's", "target's"])
def test_prompts_just_under_a_length_limit(pair, limit):
    prompts = [([81, 82] * limit)[: limit - short] for short in range(1, 9)]
    same(pair, in_letters([{"prompt": prompt, "max_tokens": min(12, LIMIT - len(prompt))} for prompt in prompts]))


def test_eight_schemas_in_a_pool_that_fits_three(pair):
    requests = [
        {"prompt": ids(30, i), "guided_json": SCHEMA, "max_tokens": 150, "temperature": 1, "seed": i} for i in range(8)
    ]
    before = total(pair[0], "preemptions")
    replies = same(pair, requests, together)
    assert total(pair[0], "preemptions") > before
    assert sum(reply.proposed for reply in replies)
    for reply in replies:
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_the_counters_add_up_what_the_responses_report(pair):
    cluster, _ = pair
    before = [total(cluster, f"draft_tokens_{kind}") for kind in ("proposed", "accepted")]
    reply = ask(cluster, [81, 82] * 8, logit_bias=FOUR_LETTERS, max_tokens=30, n=2, temperature=1, seed=4)
    after = [total(cluster, f"draft_tokens_{kind}") for kind in ("proposed", "accepted")]
    assert [b - a for a, b in zip(before, after, strict=True)] == [reply.proposed, reply.accepted]


@pytest.mark.parametrize("kind", ["DraftTarget", "NGram", "SA"])
def test_acceptance_after_a_handoff_and_in_a_batch_equals_acceptance_alone(tiny, draft, kind):
    unlimited = suffix_automaton(max_matching_ngram_size=-1)
    config = {"DraftTarget": draft_target(draft), "NGram": ngram(), "SA": unlimited}[kind]
    requests = in_letters(mixed_requests(12, seed=5, max_tokens=30))
    split_config = {
        "schedule_style": "generation_first",
        "context_servers": {"max_num_tokens": 11, "kv_cache_config": {"tokens_per_block": 5}},
    }
    with Cluster(tiny, config | PLAIN) as alone, Cluster(tiny, config | split_config) as split:
        expected = [(reply, reply.proposed, reply.accepted) for reply in one_by_one(alone, requests)]
        for run in (together, one_by_one):
            assert [(reply, reply.proposed, reply.accepted) for reply in run(split, requests)] == expected
        assert_handed_off(split)


SIDES = {
    "on gen alone": lambda draft: ({}, draft_target(draft)),
    "on ctx alone": lambda draft: (draft_target(draft), {}),
    "wider on ctx, and another kind": lambda draft: (draft_target(draft, 6), ngram(2)),
    "narrower on ctx, and adaptive on gen": lambda draft: (suffix_automaton(1), draft_target(draft, 5, adaptive=True)),
}


@pytest.mark.parametrize("sides", SIDES)
def test_the_two_sides_need_not_draft_alike(tiny, tiny_plain, draft, sides):
    ctx, gen = SIDES[sides](draft)
    with Cluster(tiny, {"context_servers": ctx, "generation_servers": gen}) as cluster:
        requests = [r | {"prompt": r["prompt"] + [81, 82, 83, 84]} for r in mixed_requests(8, seed=6, max_tokens=24)]
        assert accepted(same((cluster, tiny_plain), in_letters(requests), together))
        assert (total(cluster, "handoff_draft_tokens") > 0) == bool(ctx)
        assert_handed_off(cluster)


def test_the_draft_models_kv_moves_with_the_targets(tiny, draft):
    with Cluster(tiny, draft_target(draft)) as cluster:
        ask(cluster, ids(50, 0))
        assert total(cluster, "kv_bytes_received") == 2 * 50 * 256  # two models, at 256 bytes a token each
