"""Shared by the Responses and Messages APIs, which each validate a body and then convert it to a chat request."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, GetJsonSchemaHandler, PlainValidator, ValidationInfo, create_model

from kvbaton.errors import InvalidRequest
from kvbaton_router.api.exchange import Json
from kvbaton_router.request import validate
from kvbaton_router.request.parse import OR_A_STRING, List, Shape

T = TypeVar("T")
S = TypeVar("S", bound=Shape)

_NOT_TEXT = {
    "image": "images",
    "input_image": "images",
    "image_url": "images",
    "document": "documents",
    "input_file": "files",
    "input_audio": "audio",
    "input_video": "video",
}

NO_LOGPROBS = "logprobs are not supported here: ask /v1/chat/completions for them"
_NO_TOKEN_IDS = "token ids are not returned here: ask /v1/chat/completions for them"


@dataclass(frozen=True, eq=False)
class _Refusal(AfterValidator):
    json_schema: Json

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Json:
        return dict(self.json_schema)


def refused(reason: str, unless: Any = None) -> AfterValidator:
    """A validator that refuses a field for a feature we lack. `unless` is the value that leaves the feature off."""

    def check(value: Any) -> Any:
        if value != unless:
            raise ValueError(reason)
        return value

    allowed = [each for each in (False, True, 0, 1) if each == unless] or [unless]  # to Python, False is 0
    return _Refusal(check, {"enum": allowed, "description": f"Any other value is refused: {reason}."})


class OneChoice(Shape):
    """Refuses the chat fields whose results these APIs cannot return: more choices, logprobs and token ids."""

    n: Annotated[Any, refused("an answer has one choice here: ask /v1/chat/completions for more", unless=1)] = None
    logprobs: Annotated[Any, refused(NO_LOGPROBS, unless=False)] = None
    top_logprobs: Annotated[Any, refused(NO_LOGPROBS, unless=0)] = None
    prompt_logprobs: Annotated[Any, refused(NO_LOGPROBS)] = None
    return_token_ids: Annotated[Any, refused(_NO_TOKEN_IDS, unless=False)] = None


class Text(Shape):
    text: str


def split_body(shape: type[S], body: Any) -> tuple[S, Json]:
    """The fields that `shape` has, and the rest, which mean what they do in a chat: sampling, for example."""
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    own = validate(shape, {name: body[name] for name in shape.model_fields if name in body})
    return own, {name: value for name, value in body.items() if name not in shape.model_fields}


def by_type(shapes: Mapping[str, type[Shape]], default: str, others: type[Shape] | None = None) -> PlainValidator:
    """Reads an object as the shape for its `type`. Any other type is read as `others`, or refused by name."""

    def read(value: Any, info: ValidationInfo) -> Shape:
        if not (isinstance(value, dict) and isinstance(value.get("type"), str | None)):
            raise ValueError("give an object whose type is a string")
        kind = value.get("type") or default
        if shape := shapes.get(kind, others):
            return shape.model_validate(value, context=info.context)
        if kind in _NOT_TEXT:
            raise ValueError(f"this server reads only text, and cannot take {_NOT_TEXT[kind]}")
        raise ValueError(f"the type {kind[:40]!r} is not supported here: give {', '.join(shapes)}")

    described = [_with_type(shape, kind, kind == default) for kind, shape in shapes.items() if not _is_refused(shape)]
    return PlainValidator(read, json_schema_input_type=reduce(or_, [*described, *([others] if others else [])]))


def _is_refused(shape: type[Shape]) -> bool:
    field = shape.model_fields.get("type")
    return field is not None and any(isinstance(mark, _Refusal) for mark in field.metadata)


@cache
def _with_type(shape: type[Shape], kind: str, is_default: bool) -> type[Shape]:
    """The shape as /openapi.json shows it, with the `type` that selects it. An empty type selects the default."""
    literal: Any = Literal
    field = (literal[kind, ""], kind) if is_default else (literal[kind], ...)
    name = f"{shape.__name__}_{kind}{'_by_default' * is_default}"
    return create_model(name, __base__=shape, __module__=shape.__module__, type=field)


def _listed(content: Any) -> Any:
    return [{"text": content}] if isinstance(content, str) else content


Parts = Annotated[List[T], BeforeValidator(_listed), OR_A_STRING]  # a string stands for one text part


def text_parts(parts: list[Text]) -> list[Json]:
    return [{"type": "text", "text": part.text} for part in parts]


class History:
    """Builds a chat's messages. The assistant's consecutive thoughts, text and calls are merged into one turn."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add_text(self, role: str, parts: list[Text]) -> None:
        if role == "assistant":
            self._assistant()["content"] += text_parts([part for part in parts if part.text])
        else:
            self.messages.append({"role": role, "content": text_parts(parts)})

    def add_thought(self, text: str) -> None:
        if text:
            self._assistant()["content"].append({"type": "thinking", "thinking": text})

    def add_call(self, call_id: str, kind: Literal["function", "custom"], **call: Any) -> None:
        self._assistant()["tool_calls"].append({"id": call_id, "type": kind, kind: call})

    def add_result(self, call_id: str, parts: list[Text], is_error: bool = False) -> None:
        content = text_parts(parts)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content, "is_error": is_error})

    def _assistant(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return self.messages[-1]
