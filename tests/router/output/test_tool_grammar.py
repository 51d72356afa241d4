import json

import pytest
from jsonschema import Draft202012Validator

from kvbaton.errors import InvalidRequest
from kvbaton_router.output.parsers import HERMES, TOOL_FORMATS, parse_forced
from support.fuzzing.answers import parse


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
    schema = json.loads(HERMES.grammar(TOOLS, named=named, parallel=parallel).json_schema)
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


@pytest.mark.parametrize(
    ("name", "one", "several"),
    [
        ("hermes", call("now"), [call("now")] * 2),
        ("llama3", {"name": "now", "parameters": {}}, [{"name": "now", "parameters": {}}] * 2),
        ("granite", [call("now")], [call("now")] * 2),
        ("mistral", [call("now")], [call("now")] * 2),
    ],
)
def test_a_forced_call_has_the_shape_that_its_model_was_trained_on(name, one, several):
    for named, parallel in ((None, True), (None, False), ("now", True)):
        schema = json.loads(TOOL_FORMATS[name].grammar(TOOLS, named=named, parallel=parallel).json_schema)
        is_valid = Draft202012Validator(schema).is_valid
        assert is_valid(several) == (parallel and not named)
        assert is_valid(several if parallel and not named else one)
    assert parse([json.dumps(one)], parse_forced) == ("", "", [("now", "{}")])
    assert parse([json.dumps(several)], parse_forced) == ("", "", [("now", "{}")] * 2)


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
        HERMES.grammar(tools, named=named, parallel=True)
    assert refusal.value.param == param
