"""Messages and tools."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from kvbaton.errors import InvalidRequest
from kvbaton_router.request.parse import Document, List, Shape, load_json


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


def _parse_arguments(arguments: Any) -> Any:
    """Templates expect an object. A call that max_tokens cut short is not JSON, and stays the text that it is."""
    if isinstance(arguments, str):
        with suppress(InvalidRequest):
            return load_json(arguments or "{}", "arguments")
    return arguments


class CalledFunction(Shape):
    name: str
    arguments: Document[Annotated[Any, BeforeValidator(_parse_arguments)]] = Field(default_factory=dict)


class ToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts)] = ""
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: List[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        """Templates test for a field by its presence, so empty ones are left out."""
        fields = {name: value for name, value in self.model_dump().items() if value}
        return fields | {"role": "system" if self.role == "developer" else self.role, "content": self.content}


class Function(Shape):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: Document[dict[str, Any]] | None = None


class Tool(Shape):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.function if value is not None}
        return {"type": self.type, "function": fields}


class ToolChoice(Shape):
    """OpenAI's none, auto and required, and its object that names a function, as one type."""

    type: Literal["none", "auto", "required", "function"]
    function: Function | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in ("none", "auto", "required"):
            raise ValueError("give none, auto, required, or an object that names a function")
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _names_its_function(self) -> "ToolChoice":
        if (self.type == "function") != (self.function is not None):
            raise ValueError('a named choice is {"type": "function", "function": {"name": ...}}')
        return self
