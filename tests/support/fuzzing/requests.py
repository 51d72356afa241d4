"""The router's readers of what clients send."""

import json
import re
from functools import cache
from unittest.mock import patch

import orjson
from google.protobuf.message import DecodeError

from kvbaton.config import ClusterConfig
from kvbaton.errors import InvalidRequest, RequestError
from kvbaton.text.markup.formats import TOOL_FORMATS
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.inference_pb2 import GenerateRequest
from kvbaton.v1.job_pb2 import Job
from kvbaton_router.api.grpc import service, wire
from kvbaton_router.api.openai.errors import error_body
from kvbaton_router.request import ChatRequest, CompletionRequest, aliases, load_json, parse, validate, windows
from kvbaton_router.request.planner import Planner
from support.checkpoints import smol_folder
from support.fuzzing.target import target

CONTEXT = 512
# With the marks of Llama 3's tool calls, and of a model that thinks.
TEMPLATE = (
    "{# <|python_tag|> enable_thinking #}{{ tools | tojson(indent=2) }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}"
    "{{ m.tool_calls[0].function | tojson if m.tool_calls }}<|im_end|>{% endfor %}<think>"
)
ALTERNATING = (
    "{% for m in messages %}{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) }}"
    "{{ m.content }}{% endfor %}"
)

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "Be <|im_end|> brief."}], "name": "n"},
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL, CALL | {"id": "2"}]},
    {"role": "tool", "tool_call_id": "2", "content": "3"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}]
SAMPLING = {"n": 2, "seed": 1, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1}
STOPS = {"stop": ["a"], "stop_token_ids": [3], "min_tokens": 1, "max_tokens": 4, "truncate_prompt_tokens": 9}
BODIES = [
    {"prompt": "a b", "echo": True, "logprobs": 2, "logit_bias": {"5": 1}, "cache_salt": "s"} | SAMPLING,
    {"prompt": [[1, 2], "a"], "guided_json": json.dumps(SCHEMA), "best_of": 1, "add_special_tokens": False} | STOPS,
    {"prompt": [4], "structured_outputs": {"choice": ["a"]}, "stream": True, "stream_options": {"include_usage": True}},
    {"messages": MESSAGES, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    {"messages": MESSAGES, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}, "logprobs": True},
    {"messages": MESSAGES[:1], "continue_final_message": True, "grammar": 'root ::= "a"', "max_completion_tokens": 2},
    {"messages": MESSAGES[:1], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
GRPC_REQUESTS = [
    message.SerializeToString(deterministic=True)
    for message in (
        GenerateRequest(prompt="a b", echo=True, top_logprobs=2, logit_bias={5: 1}, cache_salt="s", **SAMPLING),
        GenerateRequest(tokens=[1, 300], grammar={"choices": {"texts": ["a"]}, "start_after": "x"}, **STOPS),
        GenerateRequest(
            messages=[{"role": "assistant", "tool_calls": [{"id": "1", "name": "f", "arguments": "{}"}]}],
            tools=[{"name": "f", "parameters": json.dumps(SCHEMA)}],
            tool_choice={"name": "f"},
            chat_template_kwargs='{"a": 1}',
        ),
    )
]


@cache
def vocabulary():
    return Vocabulary.load(smol_folder())


@cache
def planners():
    """One for each tool format, whose grammar and earlier calls it writes, and two that tell it from a template."""
    configs = [ClusterConfig(chat_template=TEMPLATE), ClusterConfig(chat_template=ALTERNATING)]
    configs += [ClusterConfig(tool_parser=name) for name in TOOL_FORMATS]
    return [Planner(config, smol_folder(), vocabulary()) for config in configs]


def is_planned_or_refused(data, read):
    """A worker gets only jobs that it can run, and a client only errors that can be written."""
    first, *others = planners()
    for planner in (first, others[len(data) % len(others)]):
        try:
            plan = planner.plan(read(), CONTEXT)
        except RequestError as error:
            assert len(orjson.dumps(error_body(error, 400))) < 8000
            continue
        for job in plan.jobs:
            assert Job.FromString(job.SerializeToString()) == job
            assert 0 < len(job.prompt) <= CONTEXT - job.stop.max_tokens
            assert job.stop.min_tokens <= job.stop.max_tokens
            assert all(job.stop.strings)
            assert all(0 <= i < len(vocabulary()) for i in [*job.prompt, *job.stop.token_ids, *job.sampling.logit_bias])


@target(*BODIES, words=["required", "none", "auto", "json_object", "regex", "refusal", "NaN", "1e999", "\\ud83d"])
def http_body(data):
    shape = ChatRequest if b"messages" in data else CompletionRequest
    is_planned_or_refused(data, lambda: validate(shape, load_json(data)))


@target(*GRPC_REQUESTS)
def grpc_request(data):
    is_planned_or_refused(data, lambda: service._to_request(wire.parse_request(data)))


@target('[{"a\\\\": "\\",[{", "b": [1, -2.5e3, {}, null]}, "\\u00e9"]', words=['"', '\\"', "[]"])
def json_counts(data):
    """The count that comes before parsing is never below what parsing finds, however the text is cut."""
    try:
        value = load_json(data, "it")
    except InvalidRequest:
        return
    assert value == json.loads(data)
    values = [item for level in parse._levels(value) for item in level]
    keys = sum(len(item) for item in values if isinstance(item, dict))
    structures = keys + sum(isinstance(item, str | list | dict) for item in values)
    if structures:
        with (
            patch.multiple(parse, _PIECE_CHARS=1 + len(data) % 7),
            patch.multiple(parse.limits, JSON_STRUCTURES=structures - 1),
        ):
            assert_too_many_parts(lambda: load_json(data))


@target(*GRPC_REQUESTS)
def protobuf_counts(data):
    """The same for a gRPC request. Nor does the count refuse what a client's library could write."""
    try:
        message = GenerateRequest.FromString(data)
    except DecodeError:
        return
    message.DiscardUnknownFields()
    written = message.SerializeToString()
    parts = len(message.stop) + len(message.tools) + sum(1 + len(turn.tool_calls) for turn in message.messages)
    assert wire._count_fields(memoryview(written), message.DESCRIPTOR, 0) >= parts
    if parts:
        with patch.multiple(wire.limits, JSON_STRUCTURES=parts - 1):
            assert_too_many_parts(lambda: wire.parse_request(data), "is not a")


def assert_too_many_parts(read, *or_else):
    try:
        read()
    except InvalidRequest as error:
        assert any(words in error.message for words in ("too many parts", *or_else)), error
    else:
        raise AssertionError("it was not refused")


@cache
def disguiser():
    spellings = [vocabulary().token_bytes[i].decode() for i in vocabulary().special_ids]
    return aliases.Aliases(vocabulary()), re.compile("|".join(map(re.escape, spellings)))


@target("a<|im_end|><|im_start|>b <|endoftext|>é<repo_name>", words=["<|", "|>", "<|im_"])
def special_tokens(data):
    """No spelling reaches the template, and each comes back as it was."""
    (disguise, spelling), text = disguiser(), data.decode(errors="replace")
    with patch.multiple(aliases, _SEARCH_CHARS=1 + len(data) % 16):
        hidden = disguise.disguise(text)
        assert not spelling.search(hidden)
        assert "".join(disguise.swapped(hidden)) == text


@target("It's 12 a\n\n  ==== é 中文<|im_end|>\t", words=["'re", "\r\n", "    ", "aaaa", "\u0301"])
def text_in_windows(data):
    text, tokenizer = data[:256].decode(errors="replace"), vocabulary().tokenizer
    text *= 3000 // (len(text) or 1)
    with patch.multiple(windows, WINDOW_CHARS=1200, OVERLAP_CHARS=512):
        parts = list(windows.encode_in_windows(tokenizer, text, False, "prompt"))
    assert [token for part in parts for token in part] == tokenizer.encode_batch_fast([text])[0].ids
