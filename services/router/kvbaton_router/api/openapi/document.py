"""The OpenAPI document. A request's schema comes from the model that reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from pydantic import BaseModel

from kvbaton_router.api.anthropic.request import MessagesRequest
from kvbaton_router.api.exchange import Json
from kvbaton_router.api.openai.responses_request import ResponsesRequest
from kvbaton_router.api.openapi import answers
from kvbaton_router.api.openapi.schemas import schemas_of
from kvbaton_router.request import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeRequest,
)

Model = type[BaseModel]


@dataclass(frozen=True)
class Route:
    name: str
    summary: str
    answer: Model | str  # or its media type, if no model describes it
    bodies: tuple[Model, ...] = ()  # a route that has any is a POST, and takes one of them
    stream: Model | str = ""  # the data of each server-sent event, or words for it
    error: Model = answers.OpenAiError


ROUTES = {
    "/v1/chat/completions": Route(
        "createChatCompletion",
        "Answer a conversation, as OpenAI's Chat Completions API does.",
        answers.ChatCompletion,
        (ChatRequest,),
        answers.ChatCompletionChunk,
    ),
    "/v1/completions": Route(
        "createCompletion",
        "Continue one prompt or several, as OpenAI's Completions API does.",
        answers.Completion,
        (CompletionRequest,),
        answers.CompletionChunk,
    ),
    "/v1/responses": Route(
        "createResponse",
        "Answer a conversation, as OpenAI's Responses API does. Nothing is stored between requests.",
        answers.Response,
        (ResponsesRequest,),
        "The named events of the Responses API, from `response.created` on.",
    ),
    "/v1/messages": Route(
        "createMessage",
        "Answer a conversation, as Anthropic's Messages API does.",
        answers.MessagesAnswer,
        (MessagesRequest,),
        "The named events of the Messages API, from `message_start` to `message_stop`.",
        answers.AnthropicError,
    ),
    "/v1/messages/count_tokens": Route(
        "countMessageTokens",
        "Count the prompt tokens of a Messages request.",
        answers.TokenCount,
        (MessagesRequest,),
        error=answers.AnthropicError,
    ),
    "/v1/models": Route("listModels", "List the names of the served model.", answers.ModelList),
    "/v1/models/{name}": Route("getModel", "Describe the model under one of its names.", answers.Model),
    "/tokenize": Route(
        "tokenize",
        "Turn a prompt or a conversation into token ids.",
        answers.Tokenized,
        (TokenizeRequest, TokenizeChatRequest),
    ),
    "/detokenize": Route("detokenize", "Turn token ids into text.", answers.Detokenized, (DetokenizeRequest,)),
    "/health": Route("getHealth", "Succeed if requests can be served now.", answers.Health),
    "/health/live": Route("getLiveness", "Succeed if the router's process is running.", answers.Health),
    "/cluster_info": Route("getClusterInfo", "Show each worker's state and counters.", answers.ClusterInfo),
    "/metrics": Route("getMetrics", "Give the metrics, in Prometheus's text format.", "text/plain"),
    "/version": Route("getVersion", "Give kvbaton's version.", answers.Version),
    "/openapi.json": Route("getOpenApi", "Give this document.", "application/json"),
}

_FAILURES = {
    "400": "The request is at fault, and the message says how. A prompt may be too long, for example.",
    "401": "The API key is missing or wrong.",
    "403": "The request comes from a web page, or names a host, that the server does not allow.",
    "404": "The server has no model of that name.",
    "408": "The body did not arrive in time.",
    "413": "The body is too large.",
    "429": "The server is full. Try again after the time in Retry-After.",
    "500": "The server failed on this request, and its log says why.",
    "503": "No worker is ready, or the router is shutting down.",
    "504": "The request took longer than request_timeout_ms.",
}
_FAILURES_WITHOUT_A_BODY = ("401", "403", "404", "500", "503")
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def openapi_document(model_names: Sequence[str], needs_key: bool, open_paths: Sequence[str]) -> Json:
    """For a server of the model that has these names. `open_paths` need no key, even if the rest do."""
    parts = (part for route in ROUTES.values() for part in (*route.bodies, route.answer, route.stream, route.error))
    references, schemas = schemas_of(part for part in parts if not isinstance(part, str))

    def fields(model: Model) -> Json:
        properties: Json = schemas[references[model]["$ref"].rpartition("/")[2]]["properties"]
        return properties

    # These two APIs pass the fields that they do not know on to a chat, and always set one of them themselves.
    of_a_chat = {name: field for name, field in fields(ChatRequest).items() if name != "clamp_max_tokens"}
    for model in (MessagesRequest, ResponsesRequest):
        fields(model).update(of_a_chat | fields(model))
    for route in ROUTES.values():
        for body in route.bodies:
            fields(body)["model"] = {"type": ["string", "null"], "enum": [*model_names, "", None]}

    paths = {}
    for path, route in ROUTES.items():
        operation = _operation(route, references)
        if "{name}" in path:
            name = {"type": "string", "enum": list(model_names)}
            operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": name}]
        if needs_key and path not in open_paths:
            operation["security"] = [{scheme: []} for scheme in _KEYS]
        paths[path] = {"post" if route.bodies else "get": operation}
    about = "A disaggregated LLM server. In a request, a null is the same as a missing field."
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvbaton", "version": version("kvbaton"), "description": about},
        "paths": paths,
        "components": {"schemas": schemas} | ({"securitySchemes": _KEYS} if needs_key else {}),
    }


def _operation(route: Route, references: dict[Model, Json]) -> Json:
    def as_json(*models: Model) -> Json:
        schemas = [references[model] for model in models]
        return {"application/json": {"schema": {"anyOf": schemas} if schemas[1:] else schemas[0]}}

    description = "The answer."
    content: Json = {route.answer: {}} if isinstance(route.answer, str) else as_json(route.answer)
    if stream := route.stream:
        # OpenAPI 3.1 has no way to give the schema of a stream's events.
        events = stream if isinstance(stream, str) else f"The data of each is a {stream.__name__}, and then `[DONE]`."
        description += f" With `stream`, it is server-sent events. {events}"
        content["text/event-stream"] = {}
    responses = {"200": {"description": description, "content": content}}
    for status in _FAILURES if route.bodies else _FAILURES_WITHOUT_A_BODY:
        responses[status] = {"description": _FAILURES[status], "content": as_json(route.error)}
    body = {"requestBody": {"required": True, "content": as_json(*route.bodies)}} if route.bodies else {}
    return {"operationId": route.name, "summary": route.summary, **body, "responses": responses}
