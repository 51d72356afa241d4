"""JSON Schemas of the models that read requests, and of the answers."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from kvbaton_router.api.exchange import Json
from kvbaton_router.request.parse import Shape

_NULL = {"type": "null"}
# pydantic leaves a bound under its own name when that follows a validator.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def schemas_of(models: Iterable[type[BaseModel]]) -> tuple[dict[type[BaseModel], Json], Json]:
    """A reference to each model's schema, and the schemas by name, with all those that they refer to."""
    unique = dict.fromkeys(models)
    references, schemas = models_json_schema(
        [(model, "validation") for model in unique],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    return {model: references[model, "validation"] for model in unique}, schemas["$defs"]


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        generated = super().generate_inner(schema)
        for ours in _BOUNDS.keys() & generated.keys():
            generated[_BOUNDS[ours]] = generated.pop(ours)
        return generated

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """Most defaults only mark a field as missing, and some are values that a client may not send."""
        return self.generate_inner(schema["schema"])

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        if issubclass(schema["cls"], Shape):  # in a request, a null is the same as a missing field
            generated.pop("description", None)  # the docstring, which is about the code
            fields = generated["properties"]
            for name in fields.keys() - generated.get("required", ()):
                fields[name] = _or_null(fields[name])
        return generated

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        """Models of one name are told apart by their modules."""
        return super().normalize_name(name).removeprefix("kvbaton_router__").removeprefix("api__")


def _or_null(schema: Json) -> Json:
    return {"anyOf": [*(form for form in _forms(schema) if form != _NULL), _NULL]} if schema else schema


def _forms(schema: Json) -> list[Json]:
    return [form for inner in schema["anyOf"] for form in _forms(inner)] if schema.keys() == {"anyOf"} else [schema]
