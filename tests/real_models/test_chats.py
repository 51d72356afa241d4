"""Granite and SmolLM3 through the default cluster and the openai client, with no parser or template configured."""

import json

import pytest

from support.chats import CITY, turn
from support.cluster import Cluster

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = turn("user", "What is the weather in Paris?")
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module", params=[GRANITE, SMOLLM3], ids=["granite", "smollm3"])
def served(request):
    with Cluster(request.param) as cluster:
        yield cluster


def chat(cluster, messages, stream=False, **fields):
    """The finish reason and the message of a greedy answer."""
    fields = {"model": cluster.model, "temperature": 0, "max_tokens": 48, "extra_body": NO_THINKING} | fields
    if stream:
        with cluster.openai.chat.completions.stream(messages=messages, **fields) as events:
            [choice] = events.until_done().current_completion_snapshot.choices
    else:
        [choice] = cluster.openai.chat.completions.create(messages=messages, **fields).choices
    return choice.finish_reason, choice.message


def thought(message):
    return getattr(message, "reasoning_content", None)


def test_an_answer_ends_by_itself_and_holds_no_markup(served):
    messages = [turn("system", "Answer in one sentence."), turn("user", "What is the capital of France?")]
    reason, message = chat(served, messages, stream=True)
    assert (reason, thought(message)) == ("stop", None)
    assert "Paris" in message.content
    assert "<" not in message.content


@pytest.mark.parametrize(
    ("choice", "stream"),
    [("auto", True), ("required", False), ({"type": "function", "function": {"name": "get_weather"}}, True)],
    ids=["auto", "required", "named"],
)
def test_a_tool_is_called(served, choice, stream):
    reason, message = chat(served, [QUESTION], stream, tools=TOOLS, tool_choice=choice)
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert (reason, calls) == ("tool_calls", [("get_weather", {"city": "Paris"})])
    assert not message.content


def test_the_next_turn_uses_the_tools_result(served):
    call = {"id": "call_0", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    result = turn("tool", '{"temperature": 18, "sky": "cloudy"}', tool_call_id="call_0")
    _, message = chat(served, [QUESTION, turn("assistant", None, tool_calls=[call]), result], tools=TOOLS)
    assert "18" in message.content
    assert not message.tool_calls


def test_a_thought_comes_apart_from_an_answer_that_follows_a_schema(served):
    schema = {"name": "city", "schema": CITY | {"additionalProperties": False}}
    _, message = chat(
        served,
        [turn("system", "Think very briefly."), turn("user", "The capital of France, as JSON.")],
        stream=True,
        response_format={"type": "json_schema", "json_schema": schema},
        max_tokens=400,
        extra_body={},
    )
    assert json.loads(message.content) == {"city": "Paris"}
    assert bool(thought(message)) == (served.model == SMOLLM3)
    assert "think>" not in (thought(message) or "")


def test_a_budget_ends_the_thought_and_a_call_follows(served):
    fields = {"tools": TOOLS, "stop": ["a"], "max_tokens": 64, "extra_body": {"thinking_token_budget": 12}}
    reason, message = chat(served, [QUESTION], tool_choice="required", **fields)
    assert (reason, json.loads(message.tool_calls[0].function.arguments)) == ("tool_calls", {"city": "Paris"})
    assert bool(thought(message)) == (served.model == SMOLLM3)
