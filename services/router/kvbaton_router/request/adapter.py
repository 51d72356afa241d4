"""Rewrites the parts of a conversation that a chat template would drop or refuse: tools, calls, a system message.

A conversation that the template can show whole is left as it is, and so gets the prompt that transformers gives it.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

from kvbaton.errors import InvalidRequest
from kvbaton.text.chat_template import ChatTemplate
from kvbaton_router.output.parsers import ToolFormat
from kvbaton_router.request import limits

Message = dict[str, Any]


class MessageAdapter:
    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any], tool_format: ToolFormat) -> None:
        def shows(*roles: str) -> bool:
            """Whether the template takes turns with these roles, and writes the first one's text."""
            messages = [{"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)]
            try:
                return "probe0" in template.render(messages, None, variables, limits.PROMPT_CHARS)
            except InvalidRequest:
                return False

        self._format = tool_format
        self._shows_tools = template.shows_tools
        self._shows_calls = template.shows_tools and "tool_calls" in template.source
        self._lacks_system_role = shows("user") and not shows("system", "user")
        self._roles_must_alternate = shows("user") and not shows("user", "user")

    def adapt(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """It may change the `messages` that it is given."""
        if self._shows_calls:
            self._convert_call_ids(messages)
            if self._format.one_call_a_turn:
                messages = list(_split_parallel_calls(messages))
        else:
            self._write_calls_as_content(messages)
        if not self._shows_tools:
            messages = self._results_as_user_turns(messages)
            if tools:
                messages = _with_instruction(messages, self._describe(tools))
        return _system_as_user_text(messages) if self._lacks_system_role else messages

    def _convert_call_ids(self, messages: list[Message]) -> None:
        for message in messages:
            for call in message.get("tool_calls", []):
                call["id"] = self._format.call_id(call["id"])
            if "tool_call_id" in message:
                message["tool_call_id"] = self._format.call_id(message["tool_call_id"])

    def _write_calls_as_content(self, messages: list[Message]) -> None:
        for message in messages:
            if functions := [call["function"] for call in message.pop("tool_calls", [])]:
                calls = [_json({"name": f["name"], self._format.arguments_key: f["arguments"]}) for f in functions]
                message["content"] = "\n".join(filter(None, [message["content"], self._format.write(calls)]))

    def _results_as_user_turns(self, messages: list[Message]) -> list[Message]:
        """Where roles must alternate, a result shares its turn with the results and the user's message after it."""
        turns: list[tuple[Message, list[str]]] = []
        after_result = False
        for message in messages:
            is_result, text = message["role"] == "tool", message["content"]
            if is_result:
                message["role"], text = "user", f"<tool_response>\n{text}\n</tool_response>"
            if self._roles_must_alternate and after_result and message["role"] == "user":
                turns[-1][1].append(text)
            else:
                turns.append((message, [text]))
            after_result = is_result
        return [message | {"content": "\n".join(texts)} for message, texts in turns]

    def _describe(self, tools: list[dict[str, Any]]) -> str:
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        example = self._format.write([f'{{"name": <its name>, "{self._format.arguments_key}": <a JSON object>}}'])
        return f"These functions are available:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    messages[0]["content"] += f"\n\n{instruction}"
    return messages


def _system_as_user_text(messages: list[Message]) -> list[Message]:
    """Puts an opening system message at the start of the user's first turn, if that comes next."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, user, *rest = messages
    return [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]


def _split_parallel_calls(messages: list[Message]) -> Iterator[Message]:
    """Makes each of a turn's calls a turn of its own, just before that call's result."""
    later: dict[int, Message] = {}  # the turns that are still to come, by the index of their call
    places: dict[str | None, deque[int]] = {}  # those indices, by call id
    for message in messages:
        if message["role"] != "tool":
            yield from later.values()
            calls = message.get("tool_calls", [])
            later = {i: message | {"tool_calls": [call]} for i, call in enumerate(calls)} if len(calls) > 1 else {}
            places = defaultdict(deque)
            for i in later:
                places[calls[i]["id"]].append(i)
            if later:
                continue
        elif later:
            answered = places.get(message.get("tool_call_id")) or places[calls[next(iter(later))]["id"]]
            yield later.pop(answered.popleft())
        yield message
    yield from later.values()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
