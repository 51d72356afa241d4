"""A thinking budget, and stop strings that wait for the thought's end, hold across drafts, a handoff and a failover."""

import os
import signal

import pytest

from support.answers import FOUR_LETTERS, assert_handed_off, total
from support.chats import QUESTION, turn
from support.cluster import Cluster
from support.drafts import ngram

BUDGET = 24
REQUEST = {
    "messages": [QUESTION, turn("assistant", "<think>abcd")],
    "continue_final_message": True,
    "thinking_token_budget": BUDGET,
    "stop": ["aa", "bb", "cc", "dd"],
    "logit_bias": FOUR_LETTERS,
    "temperature": 1,
    "max_tokens": 200,
    "logprobs": True,
    "always_draft": True,
}


def chat(cluster, **fields):
    answer = cluster.http.post("/v1/chat/completions", json=REQUEST | fields).raise_for_status().json()
    return answer["choices"], answer["usage"]["completion_tokens_details"]["reasoning_tokens"]


@pytest.fixture(scope="module")
def reference(tiny):
    with Cluster(tiny, {"reasoning_parser": "think", "context_servers": {"num_instances": 0}}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def split(tiny, session_traps):
    config = {"reasoning_parser": "think", "generation_servers": {"num_instances": 2} | ngram()}
    with Cluster(tiny, config, session_traps.env) as cluster:
        yield cluster


def test_the_thought_ends_at_its_budget_with_the_same_bits(reference, split):
    for budget in (1, 2, *range(BUDGET, BUDGET + 5)):
        fields = {"thinking_token_budget": budget, "seed": budget, "n": 2}
        choices, reasoning_tokens = expected = chat(reference, **fields)
        assert reasoning_tokens == 2 * budget
        assert [(len(c["message"]["reasoning_content"]), c["finish_reason"]) for c in choices] == [(budget, "stop")] * 2
        assert chat(split, **fields) == expected
    assert_handed_off(split)
    assert total(split, "draft_tokens_accepted")


def test_a_gen_that_dies_inside_the_thought_changes_nothing(reference, split, traps, background):
    expected = chat(reference, seed=1)
    assert any(stop in expected[0][0]["message"]["reasoning_content"] for stop in REQUEST["stop"])
    prompt = split.http.post("/tokenize", json={key: REQUEST[key] for key in ("messages", "continue_final_message")})
    traps.set("gen", prompt.json()["count"] + BUDGET // 2)
    answer = background(chat, split, seed=1)
    os.kill(traps.sprung("gen"), signal.SIGKILL)
    traps.release()
    assert answer.result() == expected
