"""`uniqueItems`: no repeat can be written, no start of one is a dead end, and all else stays open."""

import json

import pytest

from support.validation import schema_errors

STRING, BOOLEAN = {"type": "string"}, {"type": "boolean"}


def set_of(items, **limits):
    return {"type": "array", "items": items, "uniqueItems": True} | limits


def tagged(tag, values):
    return {"properties": {"kind": {"const": tag}, "values": values}, "required": ["kind", "values"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (set_of({"enum": ["a", "ab", [1]]}), ["[]", '["ab", [1],"a"]'], ['["a", "ab", "a"]', "[[1], [1]]"]),
        (set_of(STRING), ['["a", "ab", "", "a,", "a\\""]'], ['["a", "b","a"]', '["\\"]", "\\"]"]', '["é", "é"]']),
        (set_of({"type": "number"}), ["[1, 10, 1.05, -1, 0, -0.5]"], ["[1, 1.0]", "[0, -0]", "[100, 1e2]"]),
        (set_of({}), ['[1, true, "1", [1, 1], {"a": 1}]'], ['[{"a": 1, "b": 2}, {"b":2,"a":1}]', "[[], []]"]),
        (set_of(set_of(STRING)), ['[["a", "b"], ["b", "a"], ["a"]]'], ['[["a", "a"]]', '[["a"], ["a"]]']),
        (
            {"anyOf": [tagged("set", set_of(STRING)), tagged("list", {"items": STRING})]},
            ['{"kind": "list", "values": ["a", "a"]}'],
            ['{"kind": "set", "values": ["a", "a"]}'],
        ),
    ],
)
def test_only_repeats_are_barred(spelled, schema, good, bad):
    compiled = spelled.compile(schema)
    assert [text for text in good + bad if spelled.accepts(compiled, text)] == good


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ({"pattern": "^(ab?c?|é)$"}, 5),
        ({"multipleOf": 0.25, "minimum": -0.5, "maximum": 1}, 7),
        ({"enum": [1, 10, 100, *(f"v{i}" for i in range(62))]}, 65),
        ({"properties": {"a": BOOLEAN, "b": {"const": "x"}}}, 6),
        (set_of({"pattern": "^[ab]$"}), 5),
    ],
)
def test_a_set_can_take_every_value_that_there_is_and_then_ends(real, items, count):
    schema = set_of(items, minItems=count)
    compiled = real.compile(schema)
    for seed in range(2):
        answer = real.text(real.walk(compiled, seed, limit=1_000))
        assert len(json.loads(answer)) == count and not schema_errors(schema, answer)


def test_a_fork_has_its_own_items(spelled):
    first = spelled.compile(set_of(STRING)).matcher()
    for byte in b'["a","':
        first.advance(byte)
    second = first.fork()
    for matcher, text in ((first, b'b","b'), (second, b'c","b')):
        for byte in text:
            matcher.advance(byte)
    assert ord('"') not in spelled.ids(first) and ord('"') in spelled.ids(second)


def test_a_set_in_a_call_is_kept_by_tokens_that_leave_it(real):
    parts = [{"text": "f("}, {"json_schema": json.dumps(set_of(STRING))}, {"text": ")"}]
    matcher = real.compile(sequence={"parts": parts}).matcher()
    for byte in b'f(["a", "a':
        matcher.advance(real.id_of[bytes([byte])])
    assert real.id_of[b'"])'] not in real.ids(matcher)
    matcher.advance(real.id_of[b"b"])
    assert real.id_of[b'"])'] in real.ids(matcher)
