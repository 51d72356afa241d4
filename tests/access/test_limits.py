"""Within the limits the answer, and past them the refusal, comes in bounded memory."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st

import kvbaton
from kvbaton.errors import InvalidRequest
from kvbaton.v1.common_pb2 import Usage
from kvbaton.v1.inference_pb2 import GenerateRequest
from kvbaton.v1.job_pb2 import Job, Token
from kvbaton_router.api.buffer import joined
from kvbaton_router.api.grpc.wire import parse_request
from kvbaton_router.api.whole import whole_choices
from kvbaton_router.output.deltas import Content, Delta
from kvbaton_router.request import limits, load_json, parse
from support.answers import ask, ids
from support.cluster import wait_until
from support.costs import added_memory
from support.heavy import EMOJI, HEAVY, chat, cjk

MB = 1 << 20
HEADROOM = 200 * MB
TIMEOUT_S = 30
LONGEST_TOKEN = 46778  # 81 bytes


@pytest.fixture(scope="module")
def router(default):
    return default.child("router")


@pytest.fixture
def capped(default, router):
    """The cluster, whose router must not grow by more than HEADROOM at any moment, and must go on serving."""
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    with added_memory(lambda: [router]) as added:
        yield default
    assert added[router] < HEADROOM
    assert ask(default, [5], max_tokens=1).completion_tokens == 1


def fields(**given):
    return json.dumps({"prompt": "a"} | given).encode()


def repeated(value):
    return b'{"prompt":"a","metadata":[%b0]}' % (value * (15 * MB // len(value)))


PAST_A_LIMIT = {
    "body": (lambda: (b" " * MB for _ in range(300)), "over the limit"),
    "nesting": (lambda: b"[" * 100_000, "nested"),
    "brackets": (lambda: b"[" * (15 * MB), "too many parts"),
    "numbers": (lambda: repeated(b"0,"), "too many parts"),
    "objects": (lambda: repeated(b"{},"), "too many parts"),
    "strings": (lambda: repeated(b'"\\"",'), "too many parts"),
    "prompts": (lambda: fields(prompt=["a"] * 100_000), f"{limits.PROMPTS} prompts"),
    "prompt": (lambda: fields(prompt="a" * 5 * MB, truncate_prompt_tokens=1), "characters"),
    "n": (lambda: fields(n=10**9), str(limits.N)),
    "stops": (lambda: fields(stop=["a"] * 100_000), str(limits.STOP_STRINGS)),
    "stop": (lambda: fields(stop="a" * 5 * MB), str(limits.STOP_STRING_CHARS)),
    "schema": (lambda: fields(guided_json={"enum": ["a" * 100] * 30_000}), "too large"),
    "text": (lambda: fields(metadata=[EMOJI + "a\n" * MB] * 5), str(limits.JSON_STRING_CHARS)),
    "number": (lambda: repeated(b"9" * 4000 + b","), str(limits.JSON_NUMBER_CHARS)),
    "fields": (lambda: fields(structured_outputs=dict.fromkeys(range(100_000), 1)), str(limits.FIELDS)),
    "key": (lambda: fields(structured_outputs={EMOJI + "a" * 5 * MB: 1}), str(limits.JSON_KEY_CHARS)),
    "tokens": (lambda: fields(prompt=["1" * 2000] * 600), f"{limits.PROMPT_TOKENS} tokens"),
    "biases": (lambda: fields(prompt=["a"] * 1000, logit_bias=dict.fromkeys(range(1000), 1)), "too many prompts"),
    "echoed text": (lambda: fields(prompt=[LONGEST_TOKEN] * 2000, n=128, echo=True), str(limits.HELD_CHARS)),
    "echo": (lambda: fields(prompt=[[5] * 2000] * 32, n=128, echo=True, logprobs=20), str(limits.HELD_TOKENS)),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_http_refuses_in_bounded_memory(capped, limit):
    body, words = PAST_A_LIMIT[limit]
    response = capped.http.post("/v1/completions", content=body(), timeout=TIMEOUT_S)
    assert response.status_code == (413 if limit == "body" else 400)
    assert words in response.json()["error"]["message"]


def calling(arguments, count):
    return chat([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * count}])


PAST_A_LIMIT_ELSEWHERE = {
    "JSON in strings": (lambda: calling(json.dumps([[]] * 30_000), 50), str(limits.DOCUMENT_VALUES)),
    "spelled tokens": (lambda: chat([{"role": "user", "content": EMOJI + "<|im_end|>" * 400_000}]), "and tools"),
    "escapes": (lambda: calling({"a": EMOJI + "\1" * 2 * MB}, 1), "messages and tools"),
    "detokenize": (lambda: ("/detokenize", {"tokens": [LONGEST_TOKEN] * 300_000}), str(limits.HELD_CHARS)),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT_ELSEWHERE)
def test_what_is_small_until_it_is_unpacked_is_refused_in_bounded_memory(capped, limit):
    request, words = PAST_A_LIMIT_ELSEWHERE[limit]
    path, body = request()
    response = capped.http.post(path, json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_four_million_ideographs_are_truncated_in_bounded_memory(capped):
    path, body = HEAVY["truncated cjk"](1)
    answer = capped.http.post(path, json=body | {"echo": True}).raise_for_status().json()
    short = capped.http.post(path, json=body | {"echo": True, "prompt": cjk(1000)}).json()
    assert (answer["choices"], answer["usage"]["prompt_tokens"]) == (short["choices"], 8)


def test_a_million_logprobs_are_written_in_bounded_memory(capped):
    path, body = HEAVY["scored echo"](1)
    content = capped.http.post(path, json=body).raise_for_status().content
    assert content.count(b'"text_offset":[0,') == body["n"]
    assert content.count(b'":-') > 0.9 * limits.HELD_TOKENS


def test_grpc_refuses_in_bounded_memory(capped):
    with kvbaton.Client(capped.grpc_address) as client:
        with pytest.raises(kvbaton.RequestError, match=str(limits.BODY_BYTES)) as refusal:
            client.generate(prompt="a" * 120 * MB, timeout=TIMEOUT_S)
        assert refusal.value.status is StatusCode.RESOURCE_EXHAUSTED
        with pytest.raises(kvbaton.RequestError, match=f"of {limits.JSON_VALUES} allowed"):
            client.generate(tokens=[300] * 4 * MB, timeout=TIMEOUT_S)


def test_grpc_counts_fields_before_it_parses_them(capped):
    empty = GenerateRequest(messages=[{}]).SerializeToString()
    calls = GenerateRequest(messages=[{"tool_calls": [{}] * 1000}]).SerializeToString()
    tools = GenerateRequest(prompt="a", tools=[{"parameters": json.dumps([[]] * 30_000)}]).SerializeToString()
    with grpc.insecure_channel(capped.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        generate = channel.unary_stream("/kvbaton.v1.InferenceService/Generate")
        for data, words in [
            (empty * 7 * MB, "too many parts"),
            (calls * 7000, "too many parts"),
            (tools * 120, str(limits.DOCUMENT_VALUES)),
            (b"\xff" * MB, "is not a"),
        ]:
            with pytest.raises(grpc.RpcError, match=words) as refusal:
                next(generate(data, timeout=TIMEOUT_S))
            assert refusal.value.code() is StatusCode.INVALID_ARGUMENT


def test_a_large_request_within_the_limits_is_parsed_whole():
    request = GenerateRequest(
        messages=[{"role": "user", "content": "*\0" * MB}], seed=2**63, top_p=0.5, logit_bias={1: 2}
    )
    assert parse_request(request.SerializeToString()) == request


def test_other_streams_go_on_while_a_huge_prompt_is_tokenised(default, router):
    def busiest_thread_s():
        return max((t.user_time - began.get(t.id, 0) for t in router.threads() if t.id != router.pid), default=0)

    began = {thread.id: thread.user_time for thread in router.threads()}
    with ThreadPoolExecutor() as threads:
        prompt = "a b " * (limits.PROMPT_CHARS // 8)
        huge = threads.submit(ask, default, prompt, truncate_prompt_tokens=8)
        wait_until(lambda: busiest_thread_s() > 0.1)  # parsing is long over, so this is the tokenizer
        assert ask(default, ids(8, "beside"), stream=True, max_tokens=4, ignore_eos=True).completion_tokens == 4
        so_far = busiest_thread_s()
        assert huge.result().prompt_tokens == 8
    assert so_far < busiest_thread_s() * 0.75  # the stream ended with much of the tokenising still to do


@pytest.mark.parametrize(
    ("text", "most"), [("", limits.HELD_TOKENS / 21), ("a" * MB, 100 * limits.HELD_CHARS / MB)], ids=["tokens", "text"]
)
async def test_an_answer_that_is_not_streamed_stops_growing_at_the_limit(text, most):
    class Endless:
        plan = SimpleNamespace(jobs=[Job(top_logprobs=20)], n=1)
        tokens = 0

        async def __aiter__(self):
            while self.tokens < limits.HELD_TOKENS:
                self.tokens += 100
                yield Delta(0, self.tokens == 100, [Token()] * 100, Usage(), 0, [Content(text)])

    with pytest.raises(InvalidRequest, match="stream it"):
        await whole_choices(generation := Endless())
    assert 0 < generation.tokens - most <= 100


async def test_others_run_while_an_answer_is_written_until_it_passes_the_limit():
    writing, turns = asyncio.create_task(joined(repeat(bytes(MB)))), 0
    while not writing.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns >= limits.ANSWER_BYTES / MB
    with pytest.raises(InvalidRequest, match=str(limits.ANSWER_BYTES)):
        writing.result()


@given(st.lists(st.text('\\",:[{a', min_size=2), min_size=1, max_size=8), st.integers(1, 9))
def test_punctuation_in_strings_counts_for_nothing_wherever_the_text_is_cut(strings, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parse, "_PIECE_CHARS", piece)
        patch.setattr(limits, "JSON_STRUCTURES", 1 + len(strings))
        patch.setattr(limits, "JSON_VALUES", len(strings))
        assert load_json(json.dumps(strings)) == strings
        with pytest.raises(InvalidRequest, match="too many parts"):
            load_json(json.dumps([*strings, 0]))
