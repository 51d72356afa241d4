"""What tests/regressions shows on tiny models also holds on Granite's weights, with ctx at PP2 and gen at EP2.

Both roles run a two-model EAGLE-3 head under rejection sampling, and ctx sends fewer drafts than gen verifies. Greedy
answers must then be a plain worker's to the bit, and sampled ones must follow its distribution.
"""

import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import kvbaton
from support.answers import ask, assert_handed_off, body, cold_ids, fold, ids, one_by_one, stream, together, total
from support.cluster import Cluster, wait_until
from support.distributions import exact_distribution, p_value
from support.heads import eagle3, make_head
from support.trap_hooks import UNWELCOME
from support.traps import Traps

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HIDDEN, VOCABULARY = 1024, 49155
CTX_DRAFTS, GEN_DRAFTS = 1, 3

PROMPTS = [
    "Rivers carve valleys. " * 5 + "In short,",
    "What is the capital of Germany?",
    "Seven times six is",
    "def f(",
]
BATCH = [{"prompt": prompt, "max_tokens": 6 + index} for index, prompt in enumerate(PROMPTS)]
BYSTANDER = {"prompt": ids(5, "bystander"), "max_tokens": 24, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
WAITERS = [{"prompt": f"Is {n} prime? As JSON:", "guided_json": SCHEMA, "max_tokens": 24} for n in (7, 9)]
# The bias lifts token 0, which ends a text, level with the digits.
SAMPLED_PROMPT, BIAS, SAMPLED_LENGTH, SAMPLES = [35, 36, 36, 35, 36, 35], {0: 65, 35: 60, 36: 60}, 3, 128


@pytest.fixture(scope="module")
def plain_worker():
    """What the tests compare with, from one unsplit worker with no drafter. It ends before the cluster starts."""
    config = {"context_servers": {"num_instances": 0}, "kv_cache_config": {"enable_block_reuse": False}}
    with Cluster(GRANITE, config) as plain:
        return {
            "batch": one_by_one(plain, BATCH),
            "waiters": one_by_one(plain, WAITERS),
            "bystander": ask(plain, **BYSTANDER),
            "distribution": exact_distribution(plain, SAMPLED_PROMPT, BIAS, SAMPLED_LENGTH),
        }


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    return Traps(tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def split(plain_worker, traps, tmp_path_factory):
    head = make_head(
        tmp_path_factory.mktemp("head"),
        captured=(2, 12, 21),  # from both of ctx's stages
        draft_vocab_size=VOCABULARY,
        layer={"vocab_size": VOCABULARY},
        embedding=True,
        target_hidden_size=HIDDEN,
    )
    drafting = {"eagle3_one_model": False, "use_rejection_sampling": True}
    ctx = {"pipeline_parallel_size": 2, "max_num_tokens": 16} | eagle3(head, CTX_DRAFTS, **drafting)
    gen = {"tensor_parallel_size": 2, "moe_expert_parallel_size": 2} | eagle3(head, GEN_DRAFTS, **drafting)
    config = {"schedule_style": "generation_first", "context_servers": ctx, "generation_servers": gen}
    with Cluster(GRANITE, config, traps.env) as cluster:
        assert [len(worker["pids"]) for worker in cluster.workers()] == [2, 2]
        yield cluster


def test_answers_do_not_depend_on_the_batch_or_the_split(split, plain_worker):
    assert together(split, BATCH) == plain_worker["batch"]
    assert one_by_one(split, BATCH[:2]) == plain_worker["batch"][:2]
    assert_handed_off(split)


def test_transferred_tokens_are_not_cached_tokens(split):
    prompt = cold_ids(37, "usage")
    cold, warm = (ask(split, prompt, max_tokens=3, ignore_eos=True, stream=each) for each in (False, True))
    assert cold == warm
    assert (cold.prompt_tokens, cold.cached, warm.cached) == (37, 0, 36)
    assert_handed_off(split)


def test_requests_with_a_grammar_wait_for_their_kv_and_start_with_only_ctxs_drafts(split, plain_worker, traps):
    sidecar = split.worker("gen-0")["sidecar_pids"][0]
    with ThreadPoolExecutor() as threads:
        _, finish = traps.catch_stream(split, **BYSTANDER)
        arrived = total(split, "handoff_draft_tokens")
        os.kill(sidecar, signal.SIGSTOP)
        try:
            waiting = [threads.submit(ask, split, **each) for each in WAITERS]
            wait_until(lambda: total(split, "requests_waiting") == len(WAITERS))
            traps.release()
            assert finish() == plain_worker["bystander"]  # gen has stepped on while they waited
            assert not any(future.done() for future in waiting)
        finally:
            os.kill(sidecar, signal.SIGCONT)
        replies = [future.result() for future in waiting]

    assert replies == plain_worker["waiters"]
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert total(split, "handoff_draft_tokens") - arrived == CTX_DRAFTS * len(WAITERS)
    assert "the drafter has failed" not in split.log
    assert_handed_off(split)


def test_missing_drafts_do_not_bias_sampling(split, plain_worker):
    expected = plain_worker["distribution"]
    assert 0.05 < sum(p for output, p in expected.items() if output[2] == 0) < 0.8  # where a placeholder would stand
    accepted = total(split, "draft_tokens_accepted")
    options = {"tokens": SAMPLED_PROMPT, "logit_bias": BIAS, "temperature": 1, "top_p": 1, "ignore_eos": True, "n": 32}
    with kvbaton.Client(split.grpc_address) as client:
        results = [
            client.generate(seed=seed, max_tokens=SAMPLED_LENGTH + 1, **options) for seed in range(SAMPLES // 32)
        ]
    counts = Counter(tuple(choice.token_ids[:SAMPLED_LENGTH]) for result in results for choice in result.choices)
    assert p_value(counts, expected) > 0.001
    assert total(split, "draft_tokens_accepted") > accepted
    assert_handed_off(split)


def test_a_requests_fault_ends_only_it_and_an_engines_fault_ends_none(split, plain_worker, traps):
    decoding = stream(split, **BYSTANDER)
    first = next(decoding)
    assert split.http.post("/v1/completions", json=body([UNWELCOME, *ids(5, 0)])).status_code == 400
    assert fold([first, *decoding]) == plain_worker["bystander"]

    pid, finish = traps.catch_stream(split, act="raise", **BYSTANDER)
    assert finish() == plain_worker["bystander"]
    split.wait_whole()
    assert pid not in split.worker("gen-0")["pids"]
    assert one_by_one(split, BATCH[1:2]) == plain_worker["batch"][1:2]
    split.wait_clean()
