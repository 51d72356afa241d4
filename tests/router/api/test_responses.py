"""What only the Responses API has."""

import json

import openai
import pytest
from pydantic import TypeAdapter

from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from support.dialects import RESPONSES, events_in, user
from support.script import Script, updates

PATH = RESPONSES.path
SEARCH = {"type": "function", "name": "search", "parameters": {"type": "object"}}
TOOLS = [
    {"type": "namespace", "name": "mcp__docs__", "description": "The manual.", "tools": [SEARCH]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    {"type": "web_search"},
]
ANSWER = (
    "<think>\nHm.\n</think>\n\nLooking.\n"
    '<tool_call>\n{"name": "mcp__docs__search", "arguments": {"for": "tea"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "patch", "arguments": {"input": "- a\\n+ \\"b\\""}}\n</tool_call>'
)
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


async def streamed(script, **body):
    return list(events_in((await script.post(PATH, **body, stream=True)).text.split("\n")))


@pytest.mark.parametrize("reasoning", [None, {"effort": "low"}])
async def test_every_event_fits_openais_own_type_for_it(planner, reasoning):
    events = await streamed(Script(planner, updates(planner, ANSWER)), input="Hi", tools=TOOLS, reasoning=reasoning)
    RESPONSES.fold(events)
    adapter = TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for event in events:
        adapter.validate_python(event, strict=True)


async def test_namespaced_and_custom_calls_come_in_the_clients_terms_and_go_back_in_the_models(planner):
    script = Script(planner, updates(planner, ANSWER))
    response = RESPONSES.fold(await streamed(script, input="Hi", tools=TOOLS))
    *_, search, patch = output = response["output"]
    assert (search["namespace"], search["name"], search["arguments"]) == ("mcp__docs__", "search", '{"for": "tea"}')
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", '- a\n+ "b"')
    assert [tool["type"] for tool in response["tools"]] == ["namespace", "custom"]

    results = [
        {
            "type": "function_call_output",
            "call_id": search["call_id"],
            "output": [{"type": "input_text", "text": "X1"}],
        },
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "X2"},
    ]
    await script.post(PATH, input=[user("Hi"), *output, *results], tools=TOOLS)
    prompt = planner.decode(list(script.jobs[-1].prompt))
    assert ANSWER[ANSWER.index("Looking") :] in prompt
    assert all(words in prompt for words in ("The manual.", "X1", "X2"))


@pytest.mark.parametrize(
    ("reasoning", "events"),
    [(None, "reasoning_summary_text"), ({"summary": "auto"}, "reasoning_summary_text"), ({}, "reasoning_text")],
)
async def test_a_thought_is_also_a_summary_unless_reasoning_is_set_without_one(planner, reasoning, events):
    stream = await streamed(Script(planner, updates(planner, "<think>Hm.</think>Yes")), input="Hi", reasoning=reasoning)
    assert "".join(event["delta"] for event in stream if event["type"] == f"response.{events}.delta") == "Hm."
    thought, _ = RESPONSES.fold(stream)["output"]
    assert [part["text"] for part in thought["content"]] == ["Hm."]
    assert [part["text"] for part in thought["summary"]] == ["Hm."] * ("summary" in events)


async def test_an_answer_with_no_text_still_has_a_message(planner):
    [message] = (await Script(planner, updates(planner, "")).post(PATH, input="Hi")).json()["output"]
    assert (message["status"], message["content"][0]["text"]) == ("completed", "")


async def test_the_limit_leaves_the_response_and_its_last_item_incomplete(planner):
    steps = updates(planner, ANSWER[: ANSWER.index("tea")], ending=FINISH_REASON_LENGTH)
    response = RESPONSES.fold(await streamed(Script(planner, steps), input="Hi", tools=TOOLS))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["completed", "completed", "incomplete"]


@pytest.mark.parametrize(("end", "status"), [("tea", "incomplete"), ("END", "completed")])
async def test_a_stop_leaves_a_call_incomplete_only_if_it_comes_inside_it(planner, end, status):
    text = ANSWER + "END"
    steps = updates(planner, text[: text.index(end) + 3], ending=FINISH_REASON_STOP if end == "END" else None)
    response = await Script(planner, steps).post(PATH, input="Hi", tools=TOOLS, stop="END")
    assert response.json()["output"][-1]["status"] == status


async def test_what_codex_adds_is_accepted_and_settings_are_echoed(planner):
    echoed = {"instructions": "Be brief.", "prompt_cache_key": "k", "metadata": {"a": "b"}, "temperature": 0.5}
    ignored = {"include": ["reasoning.encrypted_content"], "client_metadata": {"a": 1}, "text": {"verbosity": "low"}}
    items = [{"type": "message", "role": "developer", "content": "Go."}, {"role": "user", "content": "Hi", "id": "1"}]
    script = Script(planner, updates(planner, "Hi"))
    response = (await script.post(PATH, input=items, store=True, truncation="disabled", **echoed, **ignored)).json()
    assert response | echoed | {"status": "completed", "store": False} == response


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole history"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "send the whole history"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type", "send the whole history"),
        ({"input": [user([IMAGE])]}, "input[0].content[0]", "cannot take images"),
        ({"input": [{"type": "function_call_output", "output": [IMAGE]}]}, "input[0].output[0]", "cannot take images"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "'computer_call' is not supported"),
        ({"input": []}, "input", "not empty"),
        ({"messages": [user("Hi")]}, "messages", "in `input`"),
        ({"background": True}, "background", "stream instead"),
        ({"truncation": "auto"}, "truncation", "never shortens"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"prompt_logprobs": 0}, "prompt_logprobs", "/v1/chat/completions"),
        ({"return_token_ids": True}, "return_token_ids", "/v1/chat/completions"),
        ({"n": 2}, "n", "one choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "'web_search' is not supported"),
        ({"tools": [SEARCH], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "other"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs a schema"),
        ({"temperature": 3}, "temperature", "2"),
    ],
)
async def test_a_refusal_names_the_field_as_it_was_sent(planner, fields, param, words):
    response = await Script(planner).post(PATH, **{"input": "Hi", "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


async def test_an_overflow_is_a_400_or_in_a_stream_a_failed_response(planner):
    script, long = Script(planner), "word " * 600
    whole = await script.post(PATH, input=long)
    assert whole.status_code == 400
    assert (whole.json()["error"]["code"], whole.json()["error"]["param"]) == ("context_length_exceeded", "input")
    assert "prompt is too long" in whole.text
    created, *_, error, failed = await streamed(script, input=long)
    assert "exceeds the context window" in error["error"]["message"]
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_a_worker_refuses_a_schema_under_the_name_text_format(cluster):
    schema = {"type": "json_schema", "name": "a", "schema": {"$ref": "#/missing"}}
    response = cluster.http.post(PATH, content=json.dumps({"input": "Hi", "text": {"format": schema}}))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "text.format")
