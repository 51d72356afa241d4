"""JSON into a validated request, or into one error that names the field."""

import json
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kvbaton.errors import InvalidRequest
from kvbaton_router import limits
from kvbaton_router.request.other_fields import check_other_fields

_PIECE_CHARS = 1 << 16


class Shape(BaseModel):
    """A JSON object in a request. A null is the same as a missing field."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


T = TypeVar("T")
S = TypeVar("S", bound=Shape)
Int = Annotated[int, BeforeValidator(_whole)]  # clients with one number type may write 16.0
List = Annotated[list[T], Field(fail_fast=True)]  # or a long list of mistakes would cost an error object each


def load_json(text: str | bytes, param: str = "") -> Any:
    """Parses the body, or the JSON that field `param` holds as a string."""
    subject = param or "the body"
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), "surrogatepass")  # as `loads` would
        _check_counts(text, param)
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep(param) from None
    except ValueError as error:
        raise InvalidRequest(f"{subject} is not valid JSON: {error}", param=param) from None
    if isinstance(value, dict) and not param:
        _check_values(list(value), "")
        for name, field in value.items():
            _check_values([field], name)
    else:
        _check_values([value], param)
    return value


def validate(shape: type[S], body: Any) -> S:
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    check_other_fields({name: value for name, value in body.items() if name not in shape.model_fields})
    try:
        return shape.model_validate(body)
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])[1:]
        problem = "Input should be an object" if error["type"] == "model_type" else error["msg"]
        raise InvalidRequest(f"{param}: {problem.removeprefix('Value error, ')}", param=param) from None


def _check_counts(text: str, param: str) -> None:
    """`json.loads` holds the GIL to its end, so its work is measured first, by the punctuation outside strings."""
    if len(text) <= limits.JSON_STRUCTURES:
        return
    commas = structures = quotes = 0
    escape = ""  # a backslash that ended the piece before
    for at in range(0, len(text), _PIECE_CHARS):
        piece = (escape + text[at : at + _PIECE_CHARS]).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if piece.endswith("\\") else ""
        parts = piece.split('"')
        outside = "".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += outside.count(",")
        structures += sum(map(outside.count, "[{:"))
        if commas >= limits.JSON_VALUES or structures > limits.JSON_STRUCTURES:
            most = f"{limits.JSON_VALUES} values, and {limits.JSON_STRUCTURES} arrays, objects and keys"
            raise InvalidRequest(f"{param or 'the body'} has too many parts: it may have {most}", param=param)


def _check_values(level: list[Any], param: str) -> None:
    """Refuses what JSON allows but later stages cannot take: deep nesting, and text that is not Unicode."""
    for _ in range(limits.JSON_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                try:
                    value.encode()
                except UnicodeEncodeError:
                    raise InvalidRequest(f"{param or 'the body'} holds half a surrogate pair", param=param) from None
            elif isinstance(value, list):
                below += value
            elif isinstance(value, dict):
                below += value
                below += value.values()
        if not (level := below):
            return
    raise _too_deep(param)


def _too_deep(param: str) -> InvalidRequest:
    return InvalidRequest(f"{param or 'the body'} is nested more than {limits.JSON_DEPTH} levels deep", param=param)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
