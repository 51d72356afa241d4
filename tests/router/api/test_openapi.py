"""/openapi.json against the routes and their real answers. `make test-openapi` goes much further, with schemathesis."""

from unittest.mock import Mock

import jsonschema
import pytest

from kvbaton.config import ClusterConfig
from kvbaton.errors import InvalidRequest
from kvbaton_router.api.anthropic.request import read_messages
from kvbaton_router.api.http.routes import http_app
from kvbaton_router.api.openapi.document import openapi_document

CHAT = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "max_tokens": 2}
SCORED = {"return_token_ids": True, "prompt_logprobs": 1}
CALL = {"name": "ring", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
BODIES = {
    "/v1/chat/completions": CHAT | SCORED | {"logprobs": True, "top_logprobs": 1, "stop": "x", "seed": None},
    "/v1/completions": SCORED | {"prompt": [[5, 6]], "max_tokens": 2, "echo": True, "logprobs": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2, "tools": [CALL], "tool_choice": "none", "top_k": 1},
    "/v1/messages": CHAT | {"system": "Be brief.", "temperature": 0},
    "/v1/messages/count_tokens": CHAT | {"reasoning": {"exclude": 0}},
    "/tokenize": {"prompt": "Hi", "return_token_strs": True},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def document(api):
    return api.http.get("/openapi.json").raise_for_status().json()


def validator(document, described, closed=False):
    """With `closed`, a field that the document leaves out is a breach too."""
    schemas = document["components"]["schemas"]
    schemas = {name: {"additionalProperties": not closed} | schema for name, schema in schemas.items()}
    schema = described["content"]["application/json"].get("schema", {})
    return jsonschema.Draft202012Validator(schema | {"components": {"schemas": schemas}})


def test_every_route_is_described(document):
    routes = http_app(Mock(), Mock(), ClusterConfig()).router.routes()
    served = {(route.resource.canonical, route.method.lower()) for route in routes if route.method != "HEAD"}
    assert served == {(path, method) for path, methods in document["paths"].items() for method in methods}


def test_each_route_answers_as_it_is_described(document, api, cluster):
    for path, methods in document["paths"].items():
        [(method, operation)] = methods.items()
        response = api.http.request(method, path.format(name=cluster.model), json=BODIES.get(path))
        assert response.status_code == 200, response.text
        if path != "/metrics":
            validator(document, operation["responses"]["200"], closed=True).validate(response.json())
        if method == "post":
            request, bad = validator(document, operation["requestBody"]), BODIES[path] | {"model": 7}
            assert request.is_valid(BODIES[path])
            assert not request.is_valid(bad)
            validator(document, operation["responses"]["400"], closed=True).validate(
                api.http.post(path, json=bad).json()
            )


@pytest.mark.parametrize(("endpoint", "name"), [("chat", "ChatCompletionChunk"), ("complete", "CompletionChunk")])
def test_a_streams_chunks_are_as_described(document, api, endpoint, name):
    described = {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}}
    for chunk in api.chunks(endpoint, max_tokens=2, stream_options={"include_usage": True}, **SCORED):
        validator(document, described, closed=True).validate(chunk)


@pytest.mark.parametrize("kind", [{}, [], 0, False])
def test_a_type_that_is_no_string_does_not_pass_for_a_missing_one(kind):
    with pytest.raises(InvalidRequest, match="type is a string"):
        read_messages(CHAT | {"tools": [{"type": kind, "name": "ring", "input_schema": {}}]})


def test_a_key_is_asked_for_only_where_the_server_needs_one(document):
    assert "securitySchemes" not in document["components"]
    paths = openapi_document(["m"], needs_key=True, open_paths=["/health"])["paths"]
    assert [path for path, methods in paths.items() if "security" not in next(iter(methods.values()))] == ["/health"]
