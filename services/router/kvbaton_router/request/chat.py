"""Messages."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from kvbaton.errors import InvalidRequest
from kvbaton_router.request.parse import Also, Document, List, Shape, load_json
from kvbaton_router.request.tools import CUSTOM_INPUT

_THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")
_PART = {"type": "object", "properties": {"type": {"enum": ["text", "refusal", *_THOUGHT_PARTS]}, "text": {}}}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if not isinstance(kind, str):
            raise ValueError("each part is an object whose type is a string")
        if kind not in ("text", "refusal"):
            raise ValueError(f"only text parts are supported, not {kind[:40]!r}")
        if not isinstance(text := part.get(kind), str):
            raise ValueError(f"a {kind} part needs a string in `{kind}`")
        texts.append(text)
    return "\n".join(texts)


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _THOUGHT_PARTS


def _thought_in(part: dict[str, Any]) -> Any:
    """The text of a thought part, under its type or under `text`. Mistral sends a list, and a redacted one has none."""
    thought = _join_parts(part.get(part["type"]) or part.get("text") or "")
    if not isinstance(thought, str):
        raise ValueError(f"a {part['type']} part needs a string in `{part['type']}`")
    return thought


def _parse_arguments(arguments: Any) -> Any:
    """Templates expect an object. A call that max_tokens cut short is not JSON, and stays the text that it is."""
    if isinstance(arguments, str):
        with suppress(InvalidRequest):
            return load_json(arguments or "{}", "arguments")
    return arguments


class CalledFunction(Shape):
    name: str
    arguments: Document[Annotated[Any, BeforeValidator(_parse_arguments)]] = Field(default_factory=dict)


class CalledCustom(Shape):
    name: str
    input: str = ""


class ToolCall(Shape):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "ToolCall":
        if getattr(self, self.type) is None:
            raise ValueError(f"a {self.type} call needs `{self.type}`")
        return self

    def for_template(self) -> dict[str, Any]:
        if self.custom and self.type == "custom":
            function = {"name": self.custom.name, "arguments": {CUSTOM_INPUT: self.custom.input}}
        else:
            function = dict(self.function or {})
        return {"id": self.id, "type": "function", "function": function}


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts), Also({"type": "array", "items": _PART})] = ""
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: List[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    is_error: bool = False  # the content is a tool's error message
    audio: None = None
    function_call: None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_thoughts(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and value.get("role") == "assistant"):
            return value
        if not (isinstance(parts := value.get("content"), list) and any(map(_is_thought, parts))):
            return value
        thought = "\n".join(filter(None, map(_thought_in, filter(_is_thought, parts))))
        rest = [part for part in parts if not _is_thought(part)]
        return value | {"content": rest} | ({"reasoning_content": thought} if thought else {})

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        """Templates test for a field by its presence, so empty ones are left out."""
        fields = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": f"Error: {self.content}" if self.is_error else self.content,
            **{name: value for name, value in fields.items() if value},
        }
