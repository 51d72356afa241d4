"""Finds out what a chat template supports, by rendering small test conversations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvbaton.errors import InvalidRequest
from kvbaton.text.chat_template import ChatTemplate
from kvbaton_router.request import limits
from kvbaton_router.request.thinking import SWITCHES

Message = dict[str, Any]

EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = "probecall"  # a name, an argument, and an id of the nine characters that Mistral's templates need
_WITH_DEFAULT = {"type": "object", "properties": {"a": {"type": "integer", "enum": [1], "default": 1}}}
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Habits:
    lacks_system_role: bool
    keeps_later_system: bool  # a system message that is not the first is shown, and where it stands
    roles_must_alternate: bool
    shows_tools: bool
    needs_whole_tools: bool  # it fails on one that has no description or no parameters
    needs_text_defaults: bool  # it fails on an enum whose default is not a string
    takes_object_arguments: bool
    takes_text_arguments: bool
    shows_results: bool
    user_may_follow_result: bool  # a user turn may follow a tool result, without changing the prompt before it
    thought_key: str  # the key under which it reads an assistant's reasoning
    unthinking_prompt: str  # a prompt rendered with thinking off, without trailing whitespace

    @property
    def shows_calls(self) -> bool:
        return self.takes_object_arguments or self.takes_text_arguments


def probe(template: ChatTemplate, variables: Mapping[str, Any]) -> Habits:
    def rendered(*messages: Message, function: Mapping[str, Any] | None = None, **more: bool) -> str:
        """Empty if the template refuses."""
        tools = None if function is None else [{"type": "function", "function": {"name": "f", **function}}]
        try:
            return template.render(list(messages), tools, {**variables, **more}, limits.PROMPT_CHARS)
        except InvalidRequest:
            return ""

    def plain(*roles: str) -> str:
        return rendered(*({"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)))

    def with_call(arguments: object, *later: Message, **fields: str) -> str:
        call = {"id": _CALL, "type": "function", "function": {"name": _CALL, "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call], **fields}
        return rendered(user, calling, *later, function=EMPTY_FUNCTION)

    user, result = {"role": "user", "content": "?"}, {"role": "tool", "content": "!", "tool_call_id": _CALL}
    takes_object, takes_text = _CALL in with_call({"a": _CALL}), _CALL in with_call(f'{{"a": "{_CALL}"}}')
    arguments: object = "{}" if takes_text and not takes_object else {}
    shown_keys = (key for key in _THOUGHT_KEYS if "probe" * 2 in with_call(arguments, result, **{key: "probe" * 2}))
    thought = {next(shown_keys, _THOUGHT_KEYS[0]): "Hm."}
    longer = with_call(arguments, result, user, **thought)
    takes_user, takes_tool = "probe0" in plain("user"), bool(rendered(user, function=EMPTY_FUNCTION))
    return Habits(
        lacks_system_role=takes_user and "probe0" not in plain("system", "user"),
        keeps_later_system="probe2" in plain("user", "assistant", "system", "user").partition("probe1")[2],
        roles_must_alternate=takes_user and "probe0" not in plain("user", "user"),
        shows_tools=template.shows_tools,
        needs_whole_tools=takes_tool and not rendered(user, function={}),
        needs_text_defaults=takes_tool and not rendered(user, function=EMPTY_FUNCTION | {"parameters": _WITH_DEFAULT}),
        takes_object_arguments=takes_object,
        takes_text_arguments=takes_text,
        # A template that writes any role's name would write this one too, but its model has never seen it.
        shows_results=template.shows_tools or bool(re.search(r"""['"]tool['"]""", template.source)),
        user_may_follow_result=bool(longer) and longer.startswith(with_call(arguments, result, **thought)),
        thought_key=next(iter(thought)),
        unthinking_prompt=rendered(
            user, function=None, add_generation_prompt=True, **dict.fromkeys(SWITCHES, False)
        ).rstrip(),
    )
