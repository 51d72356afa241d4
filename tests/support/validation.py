"""Validates an answer with jsonschema, formats and all."""

import json
import re
from fractions import Fraction

import jsonschema
import regex


def _multiple_of(validator, step, value, schema):
    """In decimal, as the standard has it. jsonschema divides floats, to which 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator, pattern, value, schema):
    """With the `regex` package, since `re` has no Unicode properties."""
    pattern = re.sub(r"\\u\{(\w+)}", lambda found: chr(int(found[1], 16)), pattern)
    if validator.is_type(value, "string") and not regex.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def schema_errors(schema, answer, *, formats=True):
    draft = jsonschema.validators.validator_for(schema)
    exact = jsonschema.validators.extend(draft, {"multipleOf": _multiple_of, "pattern": _pattern})
    schema = {key: value for key, value in schema.items() if key != "$schema"}  # or a $ref would go back to `draft`
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER if formats else None
    return [error.message for error in exact(schema, format_checker=checker).iter_errors(json.loads(answer))]
