"""The readers of the Responses and Messages APIs."""

import json

import orjson

from kvbaton.errors import InvalidRequest, RequestError
from kvbaton_router.api.anthropic.messages import MessagesExchange
from kvbaton_router.api.openai.responses import ResponsesExchange
from kvbaton_router.request import load_json
from support.fuzzing.requests import SCHEMA, is_planned_or_refused, vocabulary
from support.fuzzing.target import target

FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
ITEMS = [
    {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be <|im_end|> brief."}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "content": []},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "phase": "commentary"},
    {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": '{"a": 1}'},
    {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "aa"},
    {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "3"}]},
    {"type": "custom_tool_call_output", "call_id": "2", "output": "4"},
]
RESPONSES_TOOLS = [CUSTOM, {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION]}, {"type": "mcp"}]

THOUGHT = {"type": "thinking", "thinking": "", "signature": "kvbaton:Hm"}
TURNS = [
    {"role": "user", "content": "Be <|im_end|> brief."},
    {"role": "assistant", "content": [THOUGHT, {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "3", "is_error": True}]},
    {"role": "system", "content": [{"type": "text", "text": "Hurry.", "cache_control": {"type": "ephemeral"}}]},
    {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "It is"}]},
]
MESSAGES_TOOLS = [{"name": "f", "description": "d", "input_schema": SCHEMA, "strict": True}]


def is_read_or_refused(kind, data):
    """Beyond what holds of any request, the events of a failure are JSON, with all that they echo of the body."""
    try:
        exchange = kind(load_json(data), "1", vocabulary())
    except RequestError as error:
        assert len(orjson.dumps([error.message, error.param])) < 8000
        return
    is_planned_or_refused(data, lambda: exchange.request)
    for line in exchange.failure(InvalidRequest("no")).split(b"\n"):
        if line.startswith(b"data: {"):
            assert b"\r" not in line and json.loads(line.removeprefix(b"data: "))["type"]


@target(
    {"input": "a", "instructions": "b", "max_output_tokens": 4, "metadata": {"a": "b"}, "store": True, "top_p": 0.9},
    {"input": ITEMS, "tools": RESPONSES_TOOLS, "tool_choice": {"type": "function", "namespace": "n", "name": "f"}},
    {"input": ITEMS[:1], "tools": [FUNCTION], "tool_choice": {"type": "allowed_tools", "tools": [FUNCTION]}},
    {"input": "a", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "reasoning": {"effort": "low"}},
    {"input": "a", "include": ["a"], "truncation": "disabled", "background": False, "n": 1, "prompt_cache_key": "k"},
    words=["required", "none", "json_object", "lark", "item_reference", "input_image", "previous_response_id"],
)
def responses_body(data):
    is_read_or_refused(ResponsesExchange, data)


@target(
    {"messages": TURNS, "system": [{"text": "x-anthropic-billing-header: a\nb"}], "stop_sequences": ["a"], "top_k": 5},
    {"messages": TURNS[:3], "tools": MESSAGES_TOOLS, "tool_choice": {"type": "tool", "name": "f"}, "max_tokens": 4},
    {"messages": TURNS[:1], "tools": MESSAGES_TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    {"messages": TURNS[:1], "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
    {"messages": TURNS[:1], "thinking": {"type": "enabled", "budget_tokens": 9, "display": "omitted"}, "system": "a"},
    words=["auto", "none", "disabled", "adaptive", "image", "tool_reference", "tool_name", "mcp_servers"],
)
def messages_body(data):
    is_read_or_refused(MessagesExchange, data)
