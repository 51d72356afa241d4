"""A lenient schema, as a tool's is, allows what models write from habit, and still nothing that breaks the schema."""

import json
from itertools import permutations

import pytest

STRING, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize("required", ["", "b", "bc"])
def test_an_optional_property_may_come_in_any_place_but_only_once(spelled, required):
    schema = {"properties": dict.fromkeys("abc", NULL), "required": list(required)}
    compiled = spelled.compile(schema, lenient=True)
    for keys in ["aab", "bcb", "bcaa", *(keys for count in range(4) for keys in permutations("abc", count))]:
        text = "{" + ", ".join(f'"{key}": null' for key in keys) + "}"
        fits = len(set(keys)) == len(keys) and [key for key in keys if key in required] == list(required)
        assert spelled.accepts(compiled, text) == fits, text
    assert not spelled.accepts(spelled.compile(schema), '{"b": null, "c": null, "a": null}')


@pytest.mark.parametrize("string", [STRING, STRING | {"minLength": 1, "maxLength": 5}])
def test_a_string_may_have_any_escape_but_half_a_surrogate_pair(spelled, string):
    compiled = spelled.compile(string, lenient=True)
    for text in (json.dumps('ø\x1b🙂\n"'), r'"\/\u00F8"'):
        assert spelled.accepts(compiled, text)
    for text in (r'"\ud83d"', r'"\ude42"', r'"\ud83d\u00f8"', r'"\u00f"'):
        assert not spelled.accepts(compiled, text)
    assert spelled.accepts(compiled, json.dumps("ø" * 6)) == ("maxLength" not in string)


def test_an_escape_cannot_repeat_a_listed_key_or_an_item_of_a_set(spelled):
    for schema, text in (
        ({"properties": {"a": NULL}, "additionalProperties": STRING}, r'{"a": null, "\u0061": ""}'),
        ({"items": STRING, "uniqueItems": True}, r'["a", "\u0061"]'),
    ):
        compiled = spelled.compile(schema, lenient=True)
        assert spelled.accepts(compiled, text.replace(r"\u0061", "b"))
        assert not spelled.accepts(compiled, text)


def test_as_many_values_or_properties_as_a_rule_has_bits_for(spelled):
    names = [f"p{i}" for i in range(64)]
    for schema, value in (
        ({"items": {"enum": names}, "uniqueItems": True, "minItems": 64}, names[::-1]),
        ({"properties": dict.fromkeys(names, NULL)}, dict.fromkeys(names[::-1])),
    ):
        assert spelled.accepts(spelled.compile(schema, lenient=True), json.dumps(value))
