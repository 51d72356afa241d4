"""Too many requests, a client that does not read, and prompts too short to be worth a handoff."""

import json
import socket
from contextlib import ExitStack

import httpx
import pytest
from grpc import StatusCode

from kvbaton.client import Client, RequestError
from kvbaton.net.credentials import API_KEY
from support.answers import ask, body, fold, total
from support.cluster import Cluster, wait_until

LONG = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 1}


@pytest.fixture(scope="module")
def busy(tiny, session_traps):
    config = {
        "max_pending_choices": 8,
        "conditional_disagg_config": {"max_local_prefill_length": 16},
        "served_model_name": "tiny" * 2000,  # it is in every chunk, so few tokens fill a socket's buffers
    }
    with Cluster(tiny, config, session_traps.env) as cluster:
        yield cluster
        cluster.wait_clean()


def test_past_max_pending_choices_a_request_is_told_to_come_back(busy, traps, tiny_plain, background, fresh):
    _, finish = traps.catch_stream(busy, fresh(20), n=7, **LONG)
    response = busy.http.post("/v1/completions", json=body(fresh(9), n=2, stream=True, **LONG))
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    with Client(busy.grpc_address) as client, pytest.raises(RequestError) as refusal:
        client.generate(tokens=fresh(9), n=2)
    assert refusal.value.status is StatusCode.RESOURCE_EXHAUSTED
    assert busy.http.get("/health").status_code == 200
    assert ask(busy, fresh(50, "fits"), max_tokens=1) == ask(tiny_plain, fresh(50, "fits"), max_tokens=1)

    traps.release()
    assert finish() == ask(tiny_plain, fresh(20), n=7, **LONG)
    assert ask(busy, fresh(9), n=9, **LONG) == ask(tiny_plain, fresh(9), n=9, **LONG)  # an idle router takes any


def test_any_request_is_admitted_beside_one_of_8_prompts_with_n_128(pair, traps, fresh):
    traps.set("gen", 0)
    heavy = body([fresh(2, number) for number in range(8)], n=128, stream=True, **LONG)
    with pair.http.stream("POST", "/v1/completions", json=heavy) as first:
        assert pair.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
        for request in (body(fresh(9), stream=True), heavy):
            with pair.http.stream("POST", "/v1/completions", json=request) as beside:
                assert (first.status_code, beside.status_code) == (200, 200)


def test_a_key_that_fills_the_router_leaves_another_its_share_and_anyone_the_tokenizer(pair, traps, fresh):
    def status(key, n):
        """Of a request that then stays pending."""
        request = {"json": body(fresh(20), n=n, stream=True, **LONG), "headers": {"authorization": f"Bearer {key}"}}
        return held.enter_context(router.http.stream("POST", "/v1/completions", **request)).status_code

    with pair.another_router({API_KEY: "a,b"}, max_pending_choices=8) as router, ExitStack() as held:
        router.http.headers["authorization"] = "Bearer a"
        for name in ("ctx-0", "gen-0"):
            pair.wait_up(name, router)
        traps.set("gen", 0)
        assert [status("a", n) for n in (4, 4, 1)] == [200, 200, 429]
        assert [status("b", n) for n in (2, 2, 1)] == [200, 200, 429]
        assert router.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
        assert router.http.post("/detokenize", json={"tokens": [5]}).status_code == 200
        with Client(router.grpc_address, api_key="b") as client, pytest.raises(RequestError, match="overloaded"):
            client.generate(tokens=fresh(9))


def test_a_client_that_stops_reading_is_paused_and_then_gets_the_same_answer(busy, tiny_plain, fresh):
    request, decoded = LONG | {"n": 8, "max_tokens": 500}, total(busy, "tokens_generated")
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    narrow = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)])
    with (
        httpx.Client(base_url=busy.url, transport=narrow, timeout=120, trust_env=False) as client,
        client.stream("POST", "/v1/completions", json=body(fresh(20), **request, **streaming)) as response,
    ):
        wait_until(lambda: total(busy, "tokens_generated") > decoded + 8)
        busy.wait_clean(120)
        assert total(busy, "tokens_generated") - decoded < 8 * 499
        assert ask(busy, fresh(30, "other")) == ask(tiny_plain, fresh(30, "other"))
        reply = fold(json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
    assert reply == ask(tiny_plain, fresh(20), **request)
    assert reply.cached == 0


def test_gen_prefills_a_prompt_of_which_little_is_new_to_it(busy, tiny_plain, fresh):
    def computed(prompt):
        """By ctx, and by gen."""
        before = [total(busy, "prompt_tokens_computed", role) for role in ("ctx", "gen")]
        assert ask(busy, prompt) == ask(tiny_plain, prompt)
        return [total(busy, "prompt_tokens_computed", role) - before[i] for i, role in enumerate(("ctx", "gen"))]

    assert computed(fresh(16, "short")) == [0, 16]
    assert computed(fresh(17, "long")) == [17, 0]
    assert computed(fresh(64)) == [64, 0]
    assert computed(fresh(64) + fresh(16, "short tail")) == [0, 16]
    assert computed(fresh(64) + fresh(17, "long tail")) == [17, 0]
