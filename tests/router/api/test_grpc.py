"""The public gRPC service, through kvbaton's client."""

import asyncio
import json
import subprocess
import sys

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import kvbaton
from kvbaton.client import Options
from kvbaton.v1.inference_pb2 import GenerateRequest
from support.answers import cut_short
from support.cluster import wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
SERVICE = "kvbaton.v1.InferenceService"


def test_a_prompt_and_its_tokens_get_the_bits_that_http_gets(api, client):
    prompt, ask = "Once upon a time", {"temperature": 0.9, "seed": -5, "max_tokens": 5, "n": 2, "echo": True}
    ask |= {"top_k": 50, "logit_bias": {5: -3}, "stop": "zzz"}
    expected = api.whole("complete", prompt=prompt, logprobs=2, **ask)
    for source in ({"prompt": prompt}, {"tokens": api.tokens(prompt)}):
        result = client.generate(top_logprobs=2, **source, **ask)
        assert (result.seed, result.system_fingerprint) == (2**64 - 5, expected["system_fingerprint"])
        assert result.usage.completion_tokens == expected["usage"]["completion_tokens"]
        for choice, theirs in zip(result.choices, expected["choices"], strict=True):
            scores = [*choice.prompt_logprobs, *choice.logprobs]
            assert choice.text == theirs["text"]
            assert not scores[0].HasField("logprob")
            assert [score.logprob for score in scores[1:]] == theirs["logprobs"]["token_logprobs"][1:]
            assert {len(score.top) for score in scores[1:]} == {2}


def test_a_streamed_chat_joins_up_to_the_whole_one(client):
    whole = client.generate(messages=QUESTION, temperature=0)
    pieces = list(client.stream(messages=QUESTION, temperature=0))
    assert "Paris" in whole.text
    assert len(pieces) > 1
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    assert pieces[-1].usage.completion_tokens == whole.usage.completion_tokens == len(whole.token_ids)


def test_usage_counts_cached_tokens(client, cold_tokens):
    tokens = cold_tokens(17)
    usages = [client.generate(tokens=tokens, max_tokens=2, ignore_eos=True).usage for _ in range(2)]
    assert [(u.prompt_tokens, u.cached_tokens, u.completion_tokens) for u in usages] == [(17, 0, 2), (17, 16, 2)]


@pytest.mark.parametrize(
    "grammar",
    [{"json_schema": {"const": 42}}, {"regex": "42"}, {"ebnf": 'root ::= "42"'}, {"choices": ["42"]}],
    ids=lambda grammar: next(iter(grammar)),
)
def test_each_grammar_constrains_the_answer(client, grammar):
    result = client.generate(prompt="a", **grammar)
    assert (result.text.strip(), result.finish_reason) == ("42", "stop")


def test_a_strict_tool_is_refused_if_its_schema_cannot_be_enforced(client):
    function = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"$ref": "#/missing"}}}}
    ask = {"messages": QUESTION, "tool_choice": "f", "max_tokens": 1}
    assert client.generate(tools=[{"function": function}], **ask).finish_reason == "length"
    with pytest.raises(kvbaton.RequestError, match="missing"):
        client.generate(tools=[{"function": function | {"strict": True}}], **ask)


def test_a_tool_call_makes_the_round_trip(api, client, weather_tool):
    ask = {"tools": [weather_tool], "temperature": 0}
    result = client.generate(messages=QUESTION, tool_choice="weather", **ask)
    [call] = result.tool_calls
    assert (call.name, result.finish_reason, result.text) == ("weather", "tool_calls", "")
    assert json.loads(call.arguments)["city"] in ("Oslo", "Cairo")

    messages = [*QUESTION, result.message, {"role": "tool", "tool_call_id": call.id, "content": "sleet"}]
    reply = client.generate(messages=messages, max_tokens=1, **ask)
    assert reply.usage.prompt_tokens == len(api.tokens(messages=messages, tools=[weather_tool]))


@pytest.mark.parametrize(
    ("options", "status", "param", "code"),
    [
        ({}, StatusCode.INVALID_ARGUMENT, "prompt", ""),
        ({"prompt": "a", "tokens": [1]}, StatusCode.INVALID_ARGUMENT, "prompt", ""),
        ({"prompt": "a", "temperature": float("nan")}, StatusCode.INVALID_ARGUMENT, "temperature", ""),
        ({"prompt": "a", "regex": "("}, StatusCode.INVALID_ARGUMENT, "grammar", ""),
        ({"prompt": "a", "max_tokens": 10**6}, StatusCode.INVALID_ARGUMENT, "prompt", "context_length_exceeded"),
        ({"messages": QUESTION, "echo": True}, StatusCode.INVALID_ARGUMENT, "echo", "unsupported_parameter"),
        ({"prompt": "a", "model": "🙂" * 9000}, StatusCode.NOT_FOUND, "model", "model_not_found"),
    ],
)
def test_a_refusal_has_its_status_and_names_the_field(client, options, status, param, code):
    with pytest.raises(kvbaton.RequestError) as refusal:
        client.generate(**options)
    assert (refusal.value.status, refusal.value.param, refusal.value.code) == (status, param, code)


def test_a_deadline_frees_the_work(cluster, client):
    with cut_short(cluster, 4000), pytest.raises(kvbaton.RequestError) as late:
        client.generate(timeout=0.5, **ENDLESS)
    assert late.value.status is StatusCode.DEADLINE_EXCEEDED


def test_closing_a_stream_frees_the_work(cluster, client):
    with cut_short(cluster, 4000):
        stream = client.stream(**ENDLESS)
        next(stream), next(stream)
        assert cluster.worker("gen-0")["blocks_in_use"]
        stream.close()


async def test_the_async_client_answers_refuses_and_cancels(cluster, client):
    ask = {"messages": QUESTION, "temperature": 0, "max_tokens": 4}
    async with kvbaton.AsyncClient(cluster.grpc_address) as other:
        whole = await other.generate(**ask)
        assert "".join([piece.text async for piece in other.stream(**ask)]) == whole.text == client.generate(**ask).text
        with pytest.raises(kvbaton.RequestError) as refusal:
            await other.generate(prompt="a", top_p=2)
        assert refusal.value.param == "top_p"

        task = asyncio.create_task(other.generate(**ENDLESS))
        await asyncio.to_thread(wait_until, lambda: cluster.worker("gen-0")["requests_running"])
        with cut_short(cluster, 4000):
            task.cancel()
            await asyncio.wait([task])


def test_health_and_reflection_answer(cluster):
    with grpc.insecure_channel(cluster.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=SERVICE))
        assert answer.status == answer.SERVING
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in reflection.get_services()
        assert reflection.FindFileContainingSymbol(SERVICE).service[0].method[0].name == "Generate"


def test_the_client_has_an_option_for_every_field():
    grammars = {"json_schema", "regex", "ebnf", "choices"}
    fields = GenerateRequest.DESCRIPTOR.fields_by_name
    assert Options.__optional_keys__ - grammars == set(fields) - {"stream", "grammar"}


def test_importing_the_package_leaves_grpc_unloaded():
    subprocess.run([sys.executable, "-c", "import sys, kvbaton; assert 'grpc' not in sys.modules"], check=True)


def test_the_client_takes_content_as_parts(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    answers = [client.generate(messages=messages, max_tokens=3, temperature=0) for messages in (QUESTION, parts)]
    assert answers[0].choices == answers[1].choices
    with pytest.raises(TypeError, match="image_url"):
        client.generate(messages=[{"role": "user", "content": [{"type": "image_url"}]}])
