import json

import pytest
from jsonschema import Draft202012Validator

from kvbaton.errors import InvalidRequest
from kvbaton_router.output.parsers import tool_grammar


def with_unit(unit):
    return {"properties": {"unit": {"$ref": "#/$defs/Unit"}}, "required": ["unit"], "$defs": {"Unit": {"const": unit}}}


TOOLS = {
    "now": None,
    "ping": {"type": "object", "properties": {}},
    "heat": with_unit("K"),
    "weigh": with_unit("kg"),
    "tree": {"type": "object", "properties": {"child": {"$ref": "#"}, "size": {"type": "integer"}}},
}


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def allows(answer, *, named=None, parallel=False):
    schema = json.loads(tool_grammar(TOOLS, named=named, parallel=parallel).json_schema)
    return Draft202012Validator(schema).is_valid(answer)


def test_required_allows_several_calls_only_if_parallel():
    assert allows([call("now"), call("ping")], parallel=True)
    assert not allows([], parallel=True)
    assert allows(call("now"))
    assert not allows([call("now"), call("ping")])
    assert not allows(call("other"))


def test_a_named_tool_is_called_once():
    assert allows(call("ping"), named="ping", parallel=True)
    assert not allows(call("now"), named="ping", parallel=True)


@pytest.mark.parametrize("name", ["now", "ping"])
def test_a_tool_with_no_parameters_gets_no_arguments(name):
    assert not allows(call(name, zone="UTC"))


def test_each_tool_keeps_its_own_references():
    assert allows(call("heat", unit="K"))
    assert allows(call("weigh", unit="kg"))
    assert not allows(call("weigh", unit="K"))
    assert allows(call("tree", child={"child": {"size": 1}}))
    assert not allows(call("tree", child={"child": {"size": "big"}}))


@pytest.mark.parametrize(
    ("tools", "named", "param"),
    [({}, None, "tool_choice"), (TOOLS, "other", "tool_choice"), ({"f": {"type": "string"}}, None, "tools")],
)
def test_a_choice_that_cannot_be_met_is_refused(tools, named, param):
    with pytest.raises(InvalidRequest) as refusal:
        tool_grammar(tools, named=named, parallel=True)
    assert refusal.value.param == param
