"""One conversation in the words of each HTTP API, and each one's answer in a common form.

A dialect folds a stream into the whole answer as a strict client would, and checks the order of its events.
"""

import json
from copy import deepcopy
from dataclasses import dataclass, field

import pytest


@dataclass
class Answer:
    reasoning: str
    text: str
    calls: list  # (name, arguments as JSON text)
    cut_short: bool
    prompt_tokens: int
    output_tokens: int
    reasoning_tokens: int
    # These may differ between answers that are the same.
    cached: int = field(compare=False)
    call_ids: list = field(compare=False)
    history: list = field(compare=False)  # what a client sends back


def events_in(lines):
    """The events of a stream. One that has a name must have that as its type."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: {"):
            event = json.loads(line.removeprefix("data: "))
            assert event.get("type") == name
            yield event


def _respelled(arguments):
    """Messages gives arguments as an object, so the model's spacing cannot be compared."""
    return json.dumps(json.loads(arguments))


class Dialect:
    def read(self, response):
        assert response.status_code == 200, response.text
        if response.headers["content-type"] == "application/json":
            return self.answer(response.json())
        return self.answer(self.fold(events_in(response.text.split("\n"))))

    def ask(self, router, history, **fields):
        return self.read(router.http.post(self.path, json=self.body(history, **fields)))


class Chat(Dialect):
    path = "/v1/chat/completions"

    def body(self, history, system=None, tools=(), force=None, **fields):
        """`tools` are (name, description, schema), and `force` names the one to call."""
        functions = [{"name": name, "description": about, "parameters": schema} for name, about, schema in tools]
        return {
            "messages": [{"role": "system", "content": system}] * bool(system) + history,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": force and {"type": "function", "function": {"name": force}},
            "stream_options": {"include_usage": True},
        } | fields

    def results(self, texts):
        """`texts` are by call id."""
        return [{"role": "tool", "tool_call_id": call_id, "content": text} for call_id, text in texts.items()]

    def fold(self, events):
        *chunks, last = events
        message = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
        for chunk in chunks:
            [choice] = chunk["choices"]
            for name in ("content", "reasoning_content"):
                message[name] += choice["delta"].get(name, "")
            for call in choice["delta"].get("tool_calls", []):
                if "id" in call:
                    message["tool_calls"].append(call)
                else:
                    message["tool_calls"][call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        return {"choices": [{"message": message, "finish_reason": choice["finish_reason"]}], "usage": last["usage"]}

    def answer(self, whole):
        [choice], usage = whole["choices"], whole["usage"]
        message = choice["message"]
        calls = message.get("tool_calls", [])
        return Answer(
            message.get("reasoning_content", ""),
            message["content"] or "",
            [(call["function"]["name"], _respelled(call["function"]["arguments"])) for call in calls],
            choice["finish_reason"] == "length",
            usage["prompt_tokens"],
            usage["completion_tokens"],
            usage["completion_tokens_details"]["reasoning_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            [call["id"] for call in calls],
            [message],
        )


class Responses(Dialect):
    path = "/v1/responses"

    def body(self, history, system=None, tools=(), force=None, max_tokens=None, **fields):
        functions = [{"name": name, "description": about, "parameters": schema} for name, about, schema in tools]
        return {
            "instructions": system,
            "input": history,
            "tools": [{"type": "function"} | function for function in functions],
            "tool_choice": force and {"type": "function", "name": force},
            "max_output_tokens": max_tokens,
        } | fields

    def results(self, texts):
        return [{"type": "function_call_output", "call_id": call_id, "output": text} for call_id, text in texts.items()]

    def fold(self, events):
        events = list(events)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        first, *middle, last = events
        assert (first["type"], middle[0]["type"]) == ("response.created", "response.in_progress")
        assert last["type"] == "response." + last["response"]["status"]
        items, item, holder = [], None, None  # the holder is the part or the call whose text is growing
        for event in middle:
            subject, _, step = event["type"].removeprefix("response.").rpartition(".")
            if step == "in_progress":
                continue
            assert event["output_index"] == len(items)
            if (subject, step) == ("output_item", "added"):
                assert item is None
                item = holder = deepcopy(event["item"])
            elif subject == "output_item":
                if item.get("summary"):
                    item["content"] = [{"type": "reasoning_text", "text": holder["text"]}]
                assert item | {"status": event["item"]["status"]} == event["item"]
                items, item = [*items, event["item"]], None
            else:
                assert event["item_id"] == item["id"]
                name = next((name for name in ("arguments", "input") if name in item), "text")
                if step == "added":
                    item["summary" if "summary_index" in event else "content"].append(holder := dict(event["part"]))
                elif step == "delta":
                    holder[name] += event["delta"]
                else:
                    assert event["part"] == holder if "part" in event else event[name] == holder[name]
        assert last["response"]["output"] == items
        return last["response"]

    def answer(self, whole):
        items, usage = whole["output"], whole["usage"]
        calls = [item for item in items if item["type"] == "function_call"]
        assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
        return Answer(
            "".join(item["content"][0]["text"] for item in items if item["type"] == "reasoning"),
            "".join(item["content"][0]["text"] for item in items if item["type"] == "message"),
            [(call["name"], _respelled(call["arguments"])) for call in calls],
            whole["status"] == "incomplete",
            usage["input_tokens"],
            usage["output_tokens"],
            usage["output_tokens_details"]["reasoning_tokens"],
            usage["input_tokens_details"]["cached_tokens"],
            [call["call_id"] for call in calls],
            items,
        )


class Messages(Dialect):
    path = "/v1/messages"

    def body(self, history, system=None, tools=(), force=None, **fields):
        return {
            "system": system,
            "messages": history,
            "tools": [{"name": name, "description": about, "input_schema": schema} for name, about, schema in tools],
            "tool_choice": force and {"type": "tool", "name": force},
        } | fields

    def results(self, texts):
        blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id, text in texts.items()]
        return [{"role": "user", "content": blocks}]

    def fold(self, events):
        first, *rest = events
        *middle, ending, last = [event for event in rest if event["type"] != "ping"]
        assert [event["type"] for event in (first, ending, last)] == ["message_start", "message_delta", "message_stop"]
        blocks, block = [], None
        for event in middle:
            assert event["index"] == len(blocks)
            assert (block is None) == (event["type"] == "content_block_start")
            if block is None:
                block = dict(event["content_block"])
            elif event["type"] == "content_block_delta":
                [(name, text)] = [pair for pair in event["delta"].items() if pair[0] != "type"]
                block[name] = block.get(name, "") + text
            else:
                if "partial_json" in block:
                    block["input"] = json.loads(block.pop("partial_json"))
                blocks, block = [*blocks, block], None
        assert block is None
        return first["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}

    def answer(self, whole):
        blocks, usage = whole["content"], whole["usage"]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        return Answer(
            "".join(block.get("thinking", "") for block in blocks),
            "".join(block.get("text", "") for block in blocks),
            [(call["name"], json.dumps(call["input"])) for call in calls],
            whole["stop_reason"] == "max_tokens",
            usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"],
            usage["output_tokens"],
            usage["output_tokens_details"]["thinking_tokens"],
            usage["cache_read_input_tokens"],
            [call["id"] for call in calls],
            [{"role": "assistant", "content": blocks}],
        )


CHAT, RESPONSES, MESSAGES = DIALECTS = Chat(), Responses(), Messages()
each_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=["chat", "responses", "messages"])


def user(text):
    """The same in every dialect."""
    return {"role": "user", "content": text}
