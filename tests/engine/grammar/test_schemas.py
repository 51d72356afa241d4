import json

import pytest

from kvbaton.errors import InvalidRequest
from kvbaton.text.markup.tool_schema import Tool
from support.pydantic_types import model_of
from support.validation import schema_errors

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
UUID = "23e4567-e89b-12d3-a456-426614174000"  # but for its first digit


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TOOLS = {
    "now": None,
    "heat": record(unit={"$ref": "#/$defs/U"}) | {"$defs": {"U": {"const": "K"}}},
    "weigh": record(unit={"$ref": "#/$defs/U"}) | {"$defs": {"U": {"const": "kg"}}},
    "tree": {"type": "object", "properties": {"child": {"$ref": "#"}}},
}
SCHEMAS = {
    "any object": {"type": "object"},
    "lengths": record(a=STRING | {"minLength": 2, "maxLength": 5}, b=STRING | {"maxLength": 2**31}),
    "patterns": record(a=STRING | {"pattern": r"^[à-ü]+\d$", "maxLength": 4}, b=STRING | {"pattern": '^x|^[^a]"?y$'}),
    "awkward names": record(
        **{'q"\\é\n': {"const": 'x"\n\t\r\b\f'}, "$ref": NULL, "not": {"enum": [1.5, True, {"a": []}]}}
    ),
    "required but not listed": {"type": "object", "required": ["z"], "additionalProperties": INTEGER},
    "forbidden property": {"properties": {"a": False, "b": NULL}, "additionalProperties": NULL},
    "keys by pattern": {"type": "object", "patternProperties": {"^k[0-9]$": NULL}, "additionalProperties": False},
    "enum beside limits": STRING | {"enum": ["ab", "abc", "xy", 3], "maxLength": 2, "pattern": "^a"},
    "allOf": {"allOf": [record(a=INTEGER | {"minimum": 3}), record(a={"maximum": 4.5}, b=NULL)]},
    "anyOf beside keywords": INTEGER | {"minimum": 0, "maximum": 20, "anyOf": [{"multipleOf": 7}, {"maximum": 1}]},
    "tagged oneOf": {"oneOf": [record(kind={"const": "a"}, x=INTEGER), record(kind={"const": "b"}), NULL]},
    "discriminated oneOf": {
        "oneOf": [{"type": "object", "properties": {"kind": {"const": kind, "default": kind}}} for kind in "ab"],
        "discriminator": {"propertyName": "kind"},
    },
    # llguidance's reader refuses the next two as they stand.
    "recursive oneOf": {
        "oneOf": [{"$ref": "#/$defs/leaf"}, {"$ref": "#/$defs/node"}],
        "$defs": {"leaf": record(kind={"const": "leaf"}), "node": record(kind={"const": "node"}, child={"$ref": "#"})},
    },
    "recursive allOf": {"allOf": [{"properties": {"a": {"$ref": "#"}}}, {"properties": {"a": {"required": []}}}]},
    "nothing, as a negation": record(a={"anyOf": [{"not": {}}, NULL]}),
    "tuple": {"type": "array", "prefixItems": [NULL, INTEGER], "items": False, "minItems": 1},
    "recursion": {"type": "array", "items": {"anyOf": [{"$ref": "#"}, NULL]}, "maxItems": 2},
    "escaped pointer and anchor": record(a={"$ref": "#/$defs/a~1b%20c"}, b={"$ref": "#n"})
    | {"$defs": {"a/b c": NULL, "d": {"$anchor": "n", "const": 1}}},
    "draft 4": {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "type": "array",
        "items": [INTEGER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 1}],
        "additionalItems": False,
    },
    "keys by two patterns": {"patternProperties": {"^a": NULL, "b$": INTEGER}, "additionalProperties": STRING},
    "limited keys": {"properties": {"long": NULL}, "propertyNames": {"maxLength": 1}, "additionalProperties": NULL},
    "formats": record(a=STRING | {"format": "date"}, b=STRING | {"format": "our-own"}),
    **{f"tool {name}": json.loads(Tool(name, TOOLS[name], strict=True).json_arguments().json_schema) for name in TOOLS},
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_answer_that_ends_validates(real, name):
    answers = real.answers(SCHEMAS[name], 8)
    assert answers
    assert not [error for answer in answers for error in schema_errors(SCHEMAS[name], answer)]


@pytest.mark.parametrize(
    "name",
    [
        *("set[str]", "set[Enum]", "set of few models", "dict[Enum, int]", "counted dict", "Decimal of 2.12", "float"),
        *("pattern: personal name", "pattern: user name", "Customer", "Invoice", "Meeting", "Service"),
    ],
)
def test_answers_to_what_pydantic_writes_pass_pydantic(real, name):
    """A few of the set that `make test-schemas` runs."""
    model = model_of(name)
    schema = model.model_json_schema()
    answers = real.answers(schema, 3)
    assert answers
    for answer in answers:
        assert not schema_errors(schema, answer)
        model.model_validate_json(answer)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
            ["0.5", "0.9", "0.99"],
            ["0", "1", "0." + "9" * 20],
        ),
        (INTEGER | {"exclusiveMinimum": 0.5, "maximum": 1e300}, ["1", "123456"], ["0", "-1"]),
        (STRING | {"maxLength": 3}, ['"é日a"'], ['"abcd"', '"\t"', b'"\xed\xa0\x80"']),
        (STRING | {"pattern": "^/((a|%b)+(/(a|%b)*)*)?$"}, ['"/a//"'], ['"//"']),
        (STRING | {"pattern": "b"}, ['"abc"'], ['"ac"']),
        (STRING | {"pattern": '^a"$'}, ['"a\\""'], ['"a""']),
        (STRING | {"pattern": "^(a\x7fb|c)$"}, ['"c"'], ['"ab"']),
        (STRING | {"pattern": "^a+b+$", "maxLength": 3}, ['"aab"'], ['"aabb"']),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, ['"ba"'], ['"a"', '"b"']),
        (INTEGER | {"multipleOf": 3, "minimum": 0}, ["12"], ["13", "-3"]),
        (
            {"properties": dict.fromkeys("abc", STRING | {"pattern": "^$"}), "minProperties": 2, "maxProperties": 2},
            ['{"a": "", "b": ""}', '{"b": "", "c": ""}'],
            ["{}", '{"b": ""}', '{"a": "", "b": "", "c": ""}'],
        ),
        (
            {"properties": {"a": NULL}, "additionalProperties": NULL, "minProperties": 1, "maxProperties": 2},
            ['{"a": null}', '{"x": null}', '{"a": null, "x": null}', '{"x": null, "y": null}'],
            ["{}", '{"x": null, "a": null}', '{"a": null, "x": null, "y": null}'],
        ),
        (record(a=NULL), ['{"a": null}'], ['{"a":   null}', '{"a": null, "b": 1}', ' {"a": null}']),
        (
            record(a=NULL) | {"additionalProperties": INTEGER},
            ['{"a": null, "ab": 1}'],
            ['{"a": null, "a": 1}', '{"a": null, "\\u0061": 1}'],
        ),
        (
            record(**{"/": NULL}) | {"additionalProperties": INTEGER},
            ['{"/": null, "a": 1}'],
            ['{"/": null, "\\/": 1}', '{"/": null, "\\u002f": 1}'],
        ),
        ({"type": "number"}, ["-1.5e-300", "6E+23"], ["1e999", "01"]),
        ({"multipleOf": 0.01, "exclusiveMinimum": 0}, ["0.07", "19.99", "3", "1.5"], ["0", "0.005", "1.001"]),
        ({"multipleOf": 3600, "minimum": 0}, ["0", "9007199222400000"], ["3601", "4294970896"]),
        ({"const": "a\0b"}, ['"a\\u0000b"'], ['"ab"']),
        ({"prefixItems": [NULL, NULL]}, ["[null, null]"], ["[null]", "[null, null, 1]"]),
        (
            {"properties": dict.fromkeys("abcdefghij", NULL), "required": ["c"], "maxProperties": 2},
            ['{"c": null}', '{"a": null, "c": null}', '{"c": null, "j": null}'],
            ['{"a": null, "b": null}', '{"a": null, "c": null, "j": null}'],
        ),
        (
            {"propertyNames": {"enum": ["a", "b", 1]}},
            ["{}", '{"b": 1, "a": 2}'],
            ['{"c": 1}', '{"1": 1}', '{"a": 1, "a": 2}'],
        ),
        ({"minProperties": 2}, ['{"a": {"a": 1}, "ab": "a"}'], ['{"a": 1}', '{"a": 1, "a": 2}']),
        ({"patternProperties": {"a": NULL, "b": INTEGER}}, ['{"a": null, "b": 1}'], ['{"ab": null}', '{"ab": 1}']),
        ({"pattern": r"^\p{Lu}[\p{Ll}\u{1F642}]\PL\ud83d\ude00\z"}, ['"É🙂1😀"'], ['"éa1😀"', '"Éaß😀"']),
        ({"pattern": r"^(?!.*\d)(?!a$)"}, ['"ab"'], ['"b\u0663"', '"b\\r1"', '"a\\n"']),
        ({"pattern": r"^(?!.*n).*(?<!\\)$"}, [r'"\t\""'], [r'"\\n"', r'"\\"']),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|\d\.\d$)"}, ['"12"', '"1.5"'], ['"123"', '"abc"', '"-"']),
        ({"format": "uuid", "pattern": "^a"}, [f'"a{UUID}"'], ['"a"', f'"b{UUID}"']),
        ({"format": "time", "pattern": r"^\d\d:\d\d$"}, ['"10:30"'], ['"10:30:00Z"']),
        (record(a=NULL) | {"x-guidance": {"whitespace_pattern": "x*"}}, ['{"a": null}'], ['{x"a": null}']),
    ],
)
def test_the_edges_of_a_schema_hold(spelled, schema, good, bad):
    compiled = spelled.compile(schema)
    assert [text for text in good + bad if spelled.accepts(compiled, text)] == good


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (record(a={"prefixItems": [NULL, NULL], "uniqueItems": True}), '"uniqueItems".*tuple .at #/properties/a'),
        ({"items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, '"uniqueItems" ask for 3'),
        ({"not": NULL}, '"not"'),
        ({"if": NULL, "then": False}, '"if"'),
        ({"contains": NULL}, '"contains"'),
        ({"dependentRequired": {"a": ["b"]}}, '"dependentRequired"'),
        ({"format": "date", "maxLength": 9}, '"format"'),
        ({"oneOf": [INTEGER, {"type": "number"}]}, '"oneOf"'),
        ({"oneOf": [STRING | {"format": "date"}, STRING | {"format": "uuid"}]}, '"oneOf"'),
        ({"propertyNames": {"const": "a"}, "minProperties": 2}, '"minProperties"'),
        ({"multipleOf": 86_400, "minimum": 1, "maximum": 1e15}, '"multipleOf".*more work'),
        ({"multipleOf": 1e-9}, '"multipleOf"'),
        ({"const": 2**64 - 1}, '"const"'),
        ({"pattern": "^(a(?!b)|b)*c$"}, '"pattern".*lookaround'),
        ({"pattern": r"\p{Nonsense}"}, '"pattern".*Unicode property'),
        (record(a={"pattern": "^a\x7fb$"}), '"pattern" .at #/properties/a'),
        (record(a={"pattern": "a?(?=b)^b+c*(?=d)^"}), '"pattern".*only at the start.*#/properties/a'),
        ({"type": "text"}, '"type"'),
        ({"properties": {"a": 1}}, "object or a boolean"),
        ({"$ref": "other.json"}, "outside this schema"),
        ({"$ref": "#/$defs/gone"}, "does not exist"),
        ({"$ref": "#"}, "circle"),
        (False, "no value"),
        (record(a={"$ref": "#"}), "no value"),
        (INTEGER | {"minimum": 0.1, "maximum": 0.9}, "no value"),
        (STRING | {"enum": ["a" * 50 + "!"], "pattern": "^(a+)+$"}, "no value"),
        ({"type": "array", "minItems": 10**9}, '"minItems" is over the limit'),
        ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(40)]}, "too large"),
        (json.loads('{"items":' * 200 + "{}" + "}" * 200), "deep"),
        ({"description": "x" * 2**20}, "over the limit"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(spelled, schema, reason):
    with pytest.raises(InvalidRequest, match=reason):
        spelled.compile(schema)


def test_500_optional_properties_beside_others_get_an_answer(real):
    schema = {"type": "object", "properties": {f"p{i}": INTEGER for i in range(500)}, "additionalProperties": True}
    compiled = real.compile(schema)
    assert real.accepts(compiled, '{"p0": 1, "p1": 2, "p499": 3, "other": []}')
    assert not schema_errors(schema, real.text(real.walk(compiled, seed=0)))


def test_a_nested_pattern_beside_an_enum_gets_its_answer(spelled):
    compiled = spelled.compile(STRING | {"enum": ["a" * 30, "b"], "pattern": "^" + "(" * 25 + "a*" + ")+" * 25 + "$"})
    assert spelled.text(spelled.walk(compiled, seed=0)) == json.dumps("a" * 30)


@pytest.mark.parametrize("prefix", ["", "[0-9]{40}"])
def test_a_pattern_whose_masks_are_costly_is_refused_before_any_answer(real, prefix):
    with pytest.raises(InvalidRequest, match=r"more work than one token may take .at #/properties/b"):
        real.compile(record(a=STRING, b=STRING | {"pattern": "^" + prefix + "(.{0,30}e.{0,30}){1,300}$"}))
