"""What only the Messages API has."""

import re

import pytest
from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvbaton_router.api.anthropic.request import read_messages
from support.dialects import MESSAGES, events_in, user
from support.script import Script, updates

PATH = MESSAGES.path
HI = {"messages": [user("Hi")], "max_tokens": 99}
TOOLS = [{"name": "pay", "input_schema": {"type": "object"}}]
CALL = '<tool_call>\n{"name": "pay", "arguments": {"sum": 0.10000000000000000001}}\n</tool_call>'
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def result(content, **fields):
    return user([{"type": "tool_result", "tool_use_id": "1", "content": content, **fields}])


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def test_what_claude_code_changes_from_turn_to_turn_does_not_reach_the_prompt():
    marked = {"cache_control": {"type": "ephemeral"}}
    first = {
        "system": [text("x-anthropic-billing-header: cch=1f3a;"), text("Be brief.", **marked)],
        "messages": [user([text("Hi", **marked)])],
        "metadata": {"user_id": "1"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    }
    second = {"system": "x-anthropic-billing-header: cch=77b0;\nBe brief.", "messages": [user("Hi")]}
    assert read_messages(first) == read_messages(second) == read_messages(second | {"system": "Be brief."})


def test_a_final_assistant_message_is_continued(planner):
    request = read_messages({"messages": [user("Pick one."), {"role": "assistant", "content": "I pick ("}]})
    assert planner.decode(list(planner.plan(request, 512).jobs[0].prompt)).endswith("assistant\nI pick (")


def test_a_result_keeps_its_parts_and_its_failure():
    found = [text("Found:"), {"type": "tool_reference", "tool_name": "pay"}]
    [message] = read_messages({"messages": [result(found, is_error=True)]}).messages
    assert (message.role, message.tool_call_id, message.content, message.is_error) == ("tool", "1", "Found:\npay", True)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hidden_thought_comes_back_in_its_signature(planner, stream):
    script = Script(planner, updates(planner, "<think>Hm.</think>Yes"))
    thinking = {"type": "adaptive", "display": "omitted"}
    answer = MESSAGES.read(await script.post(PATH, **HI, thinking=thinking, stream=stream))
    assert (answer.reasoning, answer.text) == ("", "Yes")
    assert read_messages({"messages": [*answer.history, user("Sure?")]}).messages[0].reasoning_content == "Hm."


async def test_each_ending_has_its_stop_reason(planner):
    async def ending(steps, **fields):
        message = (await Script(planner, steps).post(PATH, **HI, tools=TOOLS, **fields)).json()
        return message["stop_reason"], message["stop_sequence"]

    assert await ending(updates(planner, "One. Two")) == ("end_turn", None)
    stopped = updates(planner, "One. Two", ending=FINISH_REASON_STOP)
    assert await ending(stopped, stop_sequences=["!", " Two"]) == ("stop_sequence", " Two")
    assert await ending(updates(planner, CALL)) == ("tool_use", None)
    assert await ending(updates(planner, CALL[:45], ending=FINISH_REASON_LENGTH)) == ("max_tokens", None)


async def test_a_calls_numbers_keep_every_digit(planner):
    response = await Script(planner, updates(planner, CALL)).post(PATH, **HI, tools=TOOLS)
    assert '"input":{"sum": 0.10000000000000000001}' in response.text


async def test_cached_tokens_are_not_input_tokens_from_the_first_event_on(planner):
    script = Script(planner, steps := updates(planner, "Hello"))
    for step in steps:
        step.usage.cached_tokens = 7
    start, *_, ending, _ = events_in((await script.post(f"{PATH}?beta=true", **HI, stream=True)).text.split("\n"))
    for usage in (start["message"]["usage"], ending["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (len(script.jobs[0].prompt) - 7, 7)


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"messages": [user([IMAGE])]}, 400, r"messages\[0\].content\[0\]: .* cannot take images"),
        ({"messages": [result([IMAGE])]}, 400, r"messages\[0\].content\[0\].content\[0\]: .* cannot take images"),
        ({"messages": [user([{"type": "tool_use", "id": "1", "name": "pay"}])]}, 400, ".* are the assistant's"),
        ({"messages": [user("word " * 600)]}, 400, r"prompt is too long: 6\d\d tokens > 511 maximum$"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, r"tools\[0\]: .*'web_search_20250305' is not"),
        ({"tool_choice": {"type": "tool"}}, 400, "tool_choice: .* needs a name"),
        ({"stop_sequences": ["a"] * 65}, 400, "stop_sequences: "),
        ({"mcp_servers": [{"name": "a"}]}, 400, "mcp_servers: this server runs no tools"),
        ({"thread": {"type": "create"}}, 400, "thread: .* send the whole history"),
        ({"model": "other"}, 404, "The model 'other' does not exist"),
    ],
)
async def test_a_refusal_has_anthropics_shape(planner, fields, status, message):
    response = await Script(planner).post(PATH, **HI | fields, stream=True)
    body, kind = response.json(), {400: "invalid_request_error", 404: "not_found_error"}[status]
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert re.match(message, body["error"]["message"])
    assert body["request_id"] == response.headers["request-id"]


async def test_a_thread_is_refused_with_the_code_on_which_the_tool_runner_does_without(planner):
    response = await Script(planner).post(PATH, **HI, thread={"type": "create"})
    assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


@pytest.mark.parametrize(
    ("cause", "status", "kind"),
    [(StatusCode.RESOURCE_EXHAUSTED, 429, "rate_limit_error"), (StatusCode.UNAVAILABLE, 503, "overloaded_error")],
)
async def test_a_busy_server_says_when_to_retry(planner, cause, status, kind):
    response = await Script(planner, refusal=RequestError(cause, "busy")).post(PATH, **HI)
    assert (response.status_code, response.headers["retry-after"]) == (status, "1")
    assert response.json()["error"] == {"type": kind, "message": "busy"}


def test_a_prompt_that_overflows_can_still_be_counted(cluster):
    count = cluster.http.post(f"{PATH}/count_tokens?beta=true", json={"messages": [user("word " * 9000)]}).json()
    assert count["input_tokens"] > 9000 > cluster.worker("gen-0")["max_seq_len"]
