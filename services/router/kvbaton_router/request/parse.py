"""Parses JSON into a validated request, or raises one error that names the field at fault."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from kvbaton.errors import InvalidRequest
from kvbaton_router.request import limits
from kvbaton_router.request.other_fields import check_other_fields

_PIECE_CHARS = 1 << 16
_LONGEST_PARAM = 200


class Shape(BaseModel):
    """A JSON object in a request. A null is the same as a missing field."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if len(value) > limits.FIELDS:
            raise ValueError(f"an object may have {limits.FIELDS} fields, and this one has {len(value)}")
        return {key: item for key, item in value.items() if item is not None}


@dataclass(frozen=True, eq=False)
class Also:
    """Tells /openapi.json of another form that a field's validator takes. It changes nothing in how a field is read."""

    json_schema: dict[str, Any]

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [handler(schema), self.json_schema]}


OR_A_STRING = Also({"type": "string"})
Off = Annotated[Literal[False], Also({"const": 0})]  # a switch that may not be turned on; to Python, 0 is False


class DocumentBudget:
    """Limits the total size of a request's free-form JSON, including JSON that arrives inside strings."""

    def __init__(self) -> None:
        self._values = self._chars = 0

    def spend(self, document: Any, param: str) -> Any:
        """Counts the document against the limits, and returns it."""
        for level in _levels(document):
            self._values += len(level)
            self._chars += sum(map(len, _strings(level)))
            if self._values > limits.DOCUMENT_VALUES or self._chars > limits.PROMPT_CHARS:
                most = f"together they may have {limits.DOCUMENT_VALUES} values and {limits.PROMPT_CHARS} characters"
                raise InvalidRequest(f"schemas, arguments and template variables are too large: {most}", param=param)
        return document


def _spend(document: Any, info: ValidationInfo) -> Any:
    assert isinstance(info.context, DocumentBudget)
    try:
        return info.context.spend(document, "")
    except InvalidRequest as error:
        raise ValueError(error.message) from None  # pydantic then adds the field's path


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


T = TypeVar("T")
S = TypeVar("S", bound=Shape)
Int = Annotated[int, BeforeValidator(_whole)]  # clients with one number type may write 16.0
List = Annotated[list[T], Field(fail_fast=True)]  # stops at the first bad item, since each error costs memory
Document = Annotated[T, AfterValidator(_spend)]  # free-form JSON, such as a schema


def load_json(text: str | bytes, param: str = "") -> Any:
    """Parses the body, or the JSON that field `param` holds as a string."""
    subject = param or "the body"
    try:
        if isinstance(text, bytes):
            pieces = (text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS))
            text = "".join(codecs.iterdecode(pieces, json.detect_encoding(text), "surrogatepass"))  # as `loads` would
        _check_counts(text, param)
        value = _DECODER.decode(text)
    except RecursionError:
        raise _too_deep(param) from None
    except ValueError as error:
        raise InvalidRequest(f"{subject} is not valid JSON: {error}", param=param) from None
    if isinstance(value, dict) and not param:
        _check_values(dict.fromkeys(value), "")
        for name, field in value.items():
            _check_values(field, name[:_LONGEST_PARAM])
    else:
        _check_values(value, param)
    return value


def validate(shape: type[S], body: Any) -> S:
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    check_other_fields({name: value for name, value in body.items() if name not in shape.model_fields})
    try:
        return shape.model_validate(body, context=DocumentBudget())
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])[1:_LONGEST_PARAM]
        problem = "Input should be an object" if error["type"] == "model_type" else error["msg"]
        raise InvalidRequest(f"{param or 'the body'}: {problem.removeprefix('Value error, ')}", param=param) from None


def _check_counts(text: str, param: str) -> None:
    """Refuses JSON that would be too costly to parse, by counting the punctuation outside its strings."""
    if len(text) <= limits.JSON_STRUCTURES:
        return
    commas = structures = quotes = in_strings = 0
    escape = ""  # a backslash that ended the piece before
    for at in range(0, len(text), _PIECE_CHARS):
        written = text[at : at + _PIECE_CHARS]
        piece = (escape + written).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if piece.endswith("\\") else ""
        parts = piece.split('"')
        outside = "".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += outside.count(",")
        structures += sum(map(outside.count, "[{"))
        in_strings += len(written) - len(outside) - 5 * piece.count("\\u")  # such an escape is one character
        if in_strings > limits.JSON_STRING_CHARS:
            most = f"its strings may come to {limits.JSON_STRING_CHARS} characters"
            code = "" if param else "context_length_exceeded"  # in a body, so much text is all but surely prompts
            raise InvalidRequest(f"{param or 'the body'} has too much text: {most}", param=param, code=code)
        if commas >= limits.JSON_VALUES or structures + quotes // 2 > limits.JSON_STRUCTURES:
            most = f"{limits.JSON_VALUES} values, and {limits.JSON_STRUCTURES} arrays, objects, keys and strings"
            raise InvalidRequest(f"{param or 'the body'} has too many parts: it may have {most}", param=param)


def _check_values(document: Any, param: str) -> None:
    """Refuses what JSON allows but later stages cannot take: deep nesting, huge keys, and text that is not Unicode."""
    for depth, level in enumerate(_levels(document)):
        if depth == limits.JSON_DEPTH:
            raise _too_deep(param)
        if any(len(key) > limits.JSON_KEY_CHARS for value in level if isinstance(value, dict) for key in value):
            raise InvalidRequest(
                f"{param or 'the body'} has a key of over {limits.JSON_KEY_CHARS} characters", param=param
            )
        for text in _strings(level):
            try:
                text.encode()
            except UnicodeEncodeError:
                raise InvalidRequest(f"{param or 'the body'} holds half a surrogate pair", param=param) from None


def _strings(level: list[Any]) -> Iterator[str]:
    """The values that are strings, and the keys of the values that are objects."""
    for value in level:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            yield from value


def _levels(document: Any) -> Iterator[list[Any]]:
    """The document, then the values in it, then the values in those, and so on."""
    level = [document]
    while level:
        yield level
        above, level = level, []
        for value in above:
            if isinstance(value, (list, dict)):
                level += value.values() if isinstance(value, dict) else value


def _too_deep(param: str) -> InvalidRequest:
    return InvalidRequest(f"{param or 'the body'} is nested more than {limits.JSON_DEPTH} levels deep", param=param)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _number(kind: type[int | float], text: str) -> int | float:
    if len(text) > limits.JSON_NUMBER_CHARS:
        raise ValueError(f"a number may have {limits.JSON_NUMBER_CHARS} characters, and one has {len(text)}")
    return kind(text)


# The C parser holds the GIL. The hooks are Python functions, so each call lets the event loop's thread run.
_DECODER = json.JSONDecoder(
    parse_int=partial(_number, int),
    parse_float=partial(_number, float),
    parse_constant=_refuse_constant,
    object_hook=lambda fields: fields,
)
