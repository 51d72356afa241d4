"""Rewrites the parts of a conversation that a chat template would drop or refuse: tools, calls, system messages.

A conversation that the template can show whole is left as it is, and so gets the prompt that transformers gives it.
No rewrite depends on later turns, so each prompt of a conversation begins with the one before, and finds it cached.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from kvbaton.text.markup.reader import as_json
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton_router.request.habits import EMPTY_FUNCTION, Habits, Message

Tools = list[dict[str, Any]]

_RESULT_START, _RESULT_END = "<tool_response>", "</tool_response>"
_EMPTY_TURN: Message = {"role": "assistant", "content": ""}


class MessageAdapter:
    def __init__(self, habits: Habits, tool_format: ToolFormat) -> None:
        self._habits = habits
        self._format = tool_format
        # The tags that this adapter may write.
        self.tags = [*tool_format.tags, *(() if habits.shows_results else (_RESULT_START, _RESULT_END))]

    def adapt(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Returns messages and tools that the template can show. It may modify its arguments."""
        habits = self._habits
        self._convert_call_ids(messages)
        for message in messages:
            if "tool_calls" in message:
                (self._fit_calls if habits.shows_calls else self._write_calls_as_content)(message)
            if "reasoning_content" in message:
                message[habits.thought_key] = message.pop("reasoning_content")
        if not habits.keeps_later_system:
            messages = self._later_system_as_user_text(messages)
        if self._format.one_call_a_turn:
            messages = list(_split_parallel_calls(messages))
        if not habits.shows_results:
            messages = [_as_user_turn(message) if message["role"] == "tool" else message for message in messages]
        if habits.roles_must_alternate:
            messages = list(_alternating(messages))
        if tools and not habits.shows_tools:
            messages = _with_instruction(messages, self._describe(tools))
        if habits.needs_whole_tools:
            tools = [tool | {"function": _whole(tool["function"])} for tool in tools]
        if habits.needs_text_defaults:
            for tool in tools:
                _spell_defaults(tool["function"].get("parameters", {}).get("properties"))
        return _system_as_user_text(messages) if habits.lacks_system_role else messages, tools

    def _convert_call_ids(self, messages: list[Message]) -> None:
        numbers, converted = count(), {}
        for message in messages:
            for call in message.get("tool_calls", []):
                given = call["id"]
                call["id"] = self._format.template_call_id(given, call["function"]["name"], next(numbers))
                converted[given] = call["id"]
            if given := message.get("tool_call_id"):
                message["tool_call_id"] = converted.get(given) or self._format.template_call_id(given, "unknown", 0)

    def _fit_calls(self, message: Message) -> None:
        for function in (call["function"] for call in message["tool_calls"]):
            arguments = function["arguments"]
            if not self._habits.takes_object_arguments and not isinstance(arguments, str):
                function["arguments"] = as_json(arguments)
            elif not self._habits.takes_text_arguments and not isinstance(arguments, dict):  # the call was cut short
                function["arguments"] = {}
        if message["content"] and not self._format.text_beside_calls:
            thought = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
            message.update(content="", reasoning_content=thought)

    def _write_calls_as_content(self, message: Message) -> None:
        calls = []
        for call in message.pop("tool_calls"):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            calls.append(EarlierCall(name, arguments if isinstance(arguments, dict) else {}, call["id"]))
        message["content"] = "\n".join(filter(None, [message["content"], self._format.write(calls)]))

    def _later_system_as_user_text(self, messages: list[Message]) -> list[Message]:
        """Turns later system messages into user text where they stand. Moving them up would change the prefix."""
        joins_result = self._habits.shows_results and not self._habits.user_may_follow_result

        def shares_turn(first: str, before: str, role: str) -> bool:
            if role == "system":
                return first in ("system", "user") or (first == "tool" and joins_result)
            return role == "user" and before == "system" and first != "tool"

        opening = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
        turns = _joined(messages[opening:], shares_turn, "\n\n")
        later = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
        return _joined(messages[:opening], shares_turn, "\n\n") + later

    def _describe(self, tools: Tools) -> str:
        listed = "\n".join(as_json(tool["function"]) for tool in tools)
        call_id = self._format.template_call_id("", "function_name", 0)
        example = self._format.write([EarlierCall("function_name", {"parameter_name": "value"}, call_id)])
        return f"These functions are available:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"


def _joined(messages: list[Message], shares_turn: Callable[[str, str, str], bool], gap: str) -> list[Message]:
    """Merges consecutive messages into one, with `gap` between their contents, wherever `shares_turn` says so.

    `shares_turn` is given the roles of a turn's first message, of its last so far, and of the next message.
    """
    turns: list[list[Message]] = []
    for message in messages:
        if turns and shares_turn(turns[-1][0]["role"], turns[-1][-1]["role"], message["role"]):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[0] | {"content": gap.join(message["content"] for message in turn)} for turn in turns]


def _whole(function: dict[str, Any]) -> dict[str, Any]:
    return function | {key: empty for key, empty in EMPTY_FUNCTION.items() if key not in function}


def _spell_defaults(properties: Any) -> None:
    for schema in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        if is_choice and not isinstance(schema.get("default", ""), str):
            schema["default"] = as_json(schema["default"])


def _as_user_turn(result: Message) -> Message:
    return result | {"role": "user", "content": f"{_RESULT_START}\n{result['content']}\n{_RESULT_END}"}


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Makes roles alternate: merges consecutive user turns, and puts an assistant turn between a result and a user."""
    before = ""
    for message in _joined(messages, lambda first, _, role: first == role == "user", "\n\n"):
        if (before, message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": "..."}
        before = message["role"]
        yield message


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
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
    """Makes each of a turn's calls a turn of its own, just before that call's result. The first has its text."""
    later: dict[int, Message] = {}  # the turns that are still to come, by the index of their call
    places: dict[str | None, deque[int]] = {}  # those indices, by call id
    for message in messages:
        if message["role"] != "tool":
            yield from later.values()
            calls = message.get("tool_calls", [])
            later = {i: _EMPTY_TURN | {"tool_calls": [call]} for i, call in enumerate(calls)} if len(calls) > 1 else {}
            places = defaultdict(deque)
            for i in later:
                places[calls[i]["id"]].append(i)
            if later:
                later[0] = message | {"tool_calls": calls[:1]}
                continue
        elif later:
            answered = places.get(message.get("tool_call_id")) or places[calls[next(iter(later))]["id"]]
            yield later.pop(answered.popleft())
        yield message
    yield from later.values()
