"""The edges of the handoff, in both schedule styles."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from kvbaton.text.vocabulary import Vocabulary
from support.answers import ask, assert_handed_off, body, ids, stream, total
from support.cluster import Cluster, wait_until
from support.tiny_tokenizer import EOS

B = 16
TOKEN_BYTES = 2 * 2 * 2 * 16 * 2  # of the tiny model: layers, K and V, heads, head_dim, bf16


@pytest.fixture(scope="module", params=["context_first", "generation_first"])
def split(request, tiny, session_traps):
    config = {"schedule_style": request.param, "max_num_tokens": 24, "kv_cache_config": {"tokens_per_block": B}}
    with Cluster(tiny, config, session_traps.env) as cluster:
        yield cluster
        assert_handed_off(cluster)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_choice_that_ends_at_its_first_token_is_never_decoded(split, streamed):
    first = ask(split, ids(20, 1), max_tokens=1).text
    decoded = total(split, "tokens_generated")
    for ending in ({"logit_bias": {EOS: 100}}, {"stop": first}):
        reply = ask(split, ids(20, 1), stream=streamed, **ending)
        assert (reply.text, reply.finish_reason, reply.completion_tokens) == ("", "stop", 1)
    assert total(split, "tokens_generated") == decoded
    split.wait_clean()


def test_some_choices_may_end_on_ctx_while_others_go_on(split, tiny_plain):
    request = {"n": 8, "seed": 3, "top_k": 2, "logit_bias": {EOS: 100, 81: 100}, "temperature": 2}
    reply = ask(split, ids(40, 5), **request)
    assert reply == ask(tiny_plain, ids(40, 5), **request)
    assert {choice.text == "" for choice in reply.choices} == {True, False}
    split.wait_clean()


@pytest.mark.parametrize("count", [1, 2, 3])
def test_max_tokens_is_exact_across_the_handoff(split, tiny_plain, count):
    reply = ask(split, ids(9, 2), max_tokens=count, stream=True)
    assert (len(reply.choices[0].tokens), reply.completion_tokens, reply.finish_reason) == (count, count, "length")
    assert reply == ask(tiny_plain, ids(9, 2), max_tokens=count)


def test_a_character_may_span_the_first_two_tokens(split, tiny_plain, tiny):
    halves = [Vocabulary.load(tiny).token_bytes.index(bytes([byte])) for byte in "é".encode()]
    request = {"guided_regex": "é+", "logit_bias": dict.fromkeys(halves, 100), "max_tokens": 2}
    reply = ask(split, ids(9, 3), stream=True, **request)
    assert (reply.text, len(reply.choices[0].logprobs)) == ("é", 2)
    assert reply == ask(tiny_plain, ids(9, 3), **request)


def test_min_tokens_holds_on_both_sides(split):
    reply = ask(split, ids(9, 4), min_tokens=8, max_tokens=20, logit_bias={EOS: 100})
    assert (reply.completion_tokens, reply.finish_reason) == (9, "stop")


@pytest.mark.parametrize("length", [1, B - 1, B, B + 1, 2 * B, 100])
def test_a_prompt_of_any_length_moves_whole(split, tiny_plain, length):
    moved, prompt = total(split, "kv_bytes_received"), ids(length, f"length {length}")
    assert ask(split, prompt) == ask(tiny_plain, prompt)
    assert total(split, "kv_bytes_received") - moved == length * TOKEN_BYTES


def test_gen_pulls_only_the_blocks_that_it_lacks(split, tiny_plain):
    prompt = ids(2 * B, 6)
    expected = ask(tiny_plain, prompt, max_tokens=3)
    assert ask(split, prompt, max_tokens=3) == expected
    moved = total(split, "kv_bytes_received")
    assert all(ask(split, prompt, max_tokens=3) == expected for _ in range(100))
    assert total(split, "kv_bytes_received") == moved
    split.wait_clean()

    longer = prompt + ids(5, 7)
    assert ask(split, longer) == ask(tiny_plain, longer)
    assert total(split, "kv_bytes_received") - moved == 5 * TOKEN_BYTES


def test_choices_share_the_prefill_and_the_whole_blocks_of_the_transfer(split):
    computed, moved = total(split, "prompt_tokens_computed", "ctx"), total(split, "kv_bytes_received")
    ask(split, ids(3 * B + 2, 8), n=4, temperature=1, seed=1)
    assert total(split, "prompt_tokens_computed", "ctx") - computed == 3 * B + 2
    assert total(split, "kv_bytes_received") - moved == (3 * B + 4 * 2) * TOKEN_BYTES


def wait_idle(cluster):
    wait_until(lambda: not any(w["requests_waiting"] + w["requests_running"] for w in cluster.workers()))


def test_a_client_that_hangs_up_frees_its_blocks_on_both_sides(split, traps):
    decoded = total(split, "tokens_generated")
    traps.set("gen", 50)
    chunks = stream(split, ids(40, 9), max_tokens=2000, ignore_eos=True, n=4, temperature=1)
    next(chunks)
    traps.sprung("gen")
    chunks.close()
    wait_idle(split)
    traps.release()
    split.wait_clean()
    assert total(split, "tokens_generated") - decoded < 4 * 20


def test_a_client_that_hangs_up_during_the_prefill_stops_it(split, traps):
    computed = total(split, "prompt_tokens_computed", "ctx")
    request = body([ids(2000, f"long {i}") for i in range(7)])
    traps.set("ctx", 100)
    with closing(HTTPConnection(split.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request))
        traps.sprung("ctx")
    wait_idle(split)
    traps.release()
    split.wait_clean()
    assert total(split, "prompt_tokens_computed", "ctx") - computed < 2000
