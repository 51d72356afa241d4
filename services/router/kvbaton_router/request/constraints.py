"""The fields in which different APIs ask for structured output, and their conversion to one Grammar."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from kvbaton.errors import InvalidRequest
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_router.request.parse import OR_A_STRING, Also, Document, List, Off, Shape, load_json


def _parse_schema(schema: Any) -> Any:
    try:
        return load_json(schema, "the schema") if isinstance(schema, str) else schema
    except InvalidRequest as error:
        raise ValueError(error.message) from None


def _grammar(value: Any) -> Grammar:
    """Reads `grammar`: a Grammar message over gRPC, or over HTTP the EBNF string that llama.cpp's clients send."""
    if not isinstance(value, str | Grammar):
        raise ValueError("give an EBNF grammar as a string")
    return Grammar(ebnf=value) if isinstance(value, str) else value


Schema = Annotated[Document[dict[str, Any]], BeforeValidator(_parse_schema), OR_A_STRING]
Choices = Annotated[List[str], Field(min_length=1)]
_ANY_OBJECT = {"type": "object"}
_BARE_SCHEMA = _ANY_OBJECT | {"description": "The schema itself."}


class NamedSchema(Shape):
    document: Schema = Field(alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _from_bare_schema(cls, value: Any) -> Any:
        bare = isinstance(value, dict) and value and not value.keys() & {"name", "schema"}
        return {"schema": value} if bare else value


class ResponseFormat(Shape):
    """OpenAI's three types, then those that TensorRT-LLM adds."""

    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf"]
    json_schema: Annotated[NamedSchema, Also(_BARE_SCHEMA)] | None = None
    # llama.cpp and TensorRT-LLM clients put the schema here.
    document: Schema | None = Field(default=None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "ResponseFormat":
        if self.type != "text" and self.wanted()[1] is None:
            needed = {"json_schema": "json_schema.schema", "json": "schema"}.get(self.type, self.type)
            raise ValueError(f"type {self.type} needs {needed}")
        return self

    def wanted(self) -> tuple[str, Any]:
        """The kind of Grammar, and its content."""
        if self.type in ("text", "regex", "ebnf"):
            return self.type, getattr(self, self.type, None)
        schema = self.json_schema.document if self.json_schema else self.document
        return "json_schema", _ANY_OBJECT if schema is None and self.type == "json_object" else schema


class StructuredOutputs(Shape):
    model_config = ConfigDict(extra="forbid")

    document: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    disable_fallback: bool = False  # there is no second engine to fall back to
    disable_any_whitespace: Off = False
    disable_additional_properties: Off = False


class Constraints(Shape):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    grammar: Annotated[Grammar, PlainValidator(_grammar, json_schema_input_type=str)] | None = None

    def constraint(self) -> tuple[str, Grammar] | None:
        """The grammar that was asked for, if any, and the field that asked."""
        outputs = self.structured_outputs
        spellings: list[tuple[str, str, Any]] = [
            ("response_format", *self.response_format.wanted()),
            ("structured_outputs.json", "json_schema", outputs.document),
            ("structured_outputs.json_object", "json_schema", _ANY_OBJECT if outputs.json_object else None),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choices", outputs.choice),
            ("structured_outputs.grammar", "ebnf", outputs.grammar),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
            ("guided_grammar", "ebnf", self.guided_grammar),
            ("grammar", "", self.grammar),
        ]
        given = [spelling for spelling in spellings if spelling[2] is not None]
        if not given:
            return None
        param, kind, value = given[-1]
        if len(given) > 1:
            raise InvalidRequest(f"{given[0][0]} and {param} both constrain the answer; give one", param=param)
        if kind == "json_schema":
            value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        elif kind == "choices":
            value = Grammar.Choices(texts=value)
        return param, Grammar(**{kind: value}) if kind else value
