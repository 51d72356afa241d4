"""The official client, against a real cluster."""

import asyncio
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def ask(cluster):
    return {"model": cluster.model, "messages": QUESTION, "temperature": 0}


def test_a_chat_with_no_limit_runs_to_its_natural_end(cluster, ask):
    answer = cluster.openai.chat.completions.create(**ask)
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_a_stream_joins_up_to_the_whole_answer(cluster, ask):
    ask |= {"max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    whole = cluster.openai.chat.completions.create(**ask)
    with cluster.openai.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert joined.choices[0].message.content == whole.choices[0].message.content
    assert joined.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1].choices == []
    assert chunks[-1].usage.completion_tokens == len(whole.choices[0].logprobs.content) == 6


async def test_the_async_client_gets_one_answer_from_streams_side_by_side(cluster, ask):
    async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none") as client:

        async def streamed():
            stream = await client.chat.completions.create(**ask, max_tokens=5, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

        whole = await client.chat.completions.create(**ask, max_tokens=5)
        assert await asyncio.gather(*(streamed() for _ in range(4))) == [whole.choices[0].message.content] * 4


def test_parse_fills_a_pydantic_model_in_the_order_of_its_fields(cluster, ask):
    class Place(BaseModel):
        name: Literal["Paris", "Rome"]

    class Verdict(BaseModel):
        sure: bool
        place: Place

    message = cluster.openai.chat.completions.parse(**ask, response_format=Verdict).choices[0].message
    assert isinstance(message.parsed.place, Place)
    assert list(json.loads(message.content)) == ["sure", "place"]


def test_a_tool_call_makes_the_round_trip(cluster, api, ask, weather_tool):
    ask |= {"tools": [weather_tool], "messages": [{"role": "user", "content": "Weather in Oslo?"}]}
    named = {"type": "function", "function": {"name": "weather"}}
    choice = cluster.openai.chat.completions.create(**ask, tool_choice=named).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Cairo")

    ask["messages"] += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "sleet"}]
    seen = api.rendered(messages=ask["messages"], tools=ask["tools"])
    assert json.dumps({"name": "weather", "arguments": json.loads(call.function.arguments)}) in seen
    assert "sleet" in seen
    assert cluster.openai.chat.completions.create(**ask, max_tokens=3).usage.completion_tokens > 0


def test_a_streamed_call_joins_up_to_the_whole_one(cluster, ask, weather_tool):
    ask |= {"tools": [weather_tool], "tool_choice": "required", "parallel_tool_calls": False}
    [whole] = cluster.openai.chat.completions.create(**ask).choices[0].message.tool_calls
    with cluster.openai.chat.completions.stream(**ask) as stream:
        choice = stream.get_final_completion().choices[0]
    [joined] = choice.message.tool_calls
    assert (joined.function.name, joined.function.arguments) == (whole.function.name, whole.function.arguments)
    assert joined.id.startswith("call_")
    assert choice.finish_reason == "tool_calls"


def test_models_are_listed_with_their_context(cluster):
    [model] = cluster.openai.models.list().data
    assert model.id == cluster.model
    assert model.max_model_len == cluster.worker("gen-0")["max_seq_len"]
    assert cluster.openai.models.retrieve(cluster.model) == model


def test_errors_become_the_clients_own_exceptions(cluster, ask):
    with pytest.raises(openai.NotFoundError) as missing:
        cluster.openai.chat.completions.create(**ask | {"model": "gpt-4"})
    assert (missing.value.param, missing.value.code) == ("model", "model_not_found")
    with pytest.raises(openai.NotFoundError):
        cluster.openai.models.retrieve("gpt-4")
    with pytest.raises(openai.BadRequestError) as bad:
        cluster.openai.chat.completions.create(**ask, top_p=7, stream=True)
    assert bad.value.param == "top_p"
    assert bad.value.request_id
