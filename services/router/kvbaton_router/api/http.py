"""The routes of the HTTP API."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from typing import Any

import orjson
from grpc import StatusCode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton.errors import InvalidRequest, RequestError, Unavailable
from kvbaton.rpc import Access
from kvbaton.telemetry.scraping import exposition
from kvbaton_router import limits
from kvbaton_router.api.http_answer import Answer
from kvbaton_router.api.http_errors import error_response, internal_error
from kvbaton_router.api.openai_json import Json, spell
from kvbaton_router.api.request_id import request_id
from kvbaton_router.pipeline import Pipeline
from kvbaton_router.record import Record
from kvbaton_router.request import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeRequest,
    load_json,
    validate,
)

_OPEN_PATHS = ("/health", "/health/live", "/metrics")
_GENERATING: dict[str, type[ChatRequest | CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}


def http_app(pipeline: Pipeline, access: Access) -> ASGIApp:
    api = _Api(pipeline)
    routes = [
        *(Route(path, api.generate(shape), methods=["POST"]) for path, shape in _GENERATING.items()),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/tokenize", api.tokenize, methods=["POST"]),
        Route("/detokenize", api.detokenize, methods=["POST"]),
        Route("/health", api.health),
        Route("/health/live", api.live),
        Route("/cluster_info", api.cluster_info),
        Route("/metrics", api.metrics),
        Route("/version", api.version),
    ]
    handlers = dict.fromkeys((RequestError, HTTPException, ClientDisconnect, Exception), _on_error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    return _with_request_ids(_with_keys(app, access))


class _Api:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._planner = pipeline.planner
        self._fleet = pipeline.fleet
        self._dispatcher = pipeline.dispatcher
        self._started = int(time.time())

    def generate(self, shape: type[ChatRequest | CompletionRequest]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(http: Request) -> Response:
            body, tenant = await _read_body(http), http.scope["tenant"]
            request = await self._dispatcher.prepare(lambda: validate(shape, load_json(body)), tenant)
            return Answer(self._pipeline, request, http.scope["record"], tenant)

        return endpoint

    async def models(self, http: Request) -> Response:
        return _json({"object": "list", "data": [self._card(name) for name in self._planner.model_names]})

    async def model(self, http: Request) -> Response:
        name = http.path_params["name"]
        self._planner.check_model(name)
        return _json(self._card(name)) if name else await self.models(http)

    async def tokenize(self, http: Request) -> Response:
        work = partial(self._tokenize, await _read_body(http), self._fleet.max_seq_len)
        return await self._dispatcher.compute(work, http.scope["tenant"])

    async def detokenize(self, http: Request) -> Response:
        return await self._dispatcher.compute(partial(self._detokenize, await _read_body(http)), http.scope["tenant"])

    async def health(self, http: Request) -> Response:
        if self._pipeline.dispatcher.draining:
            raise Unavailable("this router is shutting down")
        if not self._fleet.ready:
            raise Unavailable("no gen worker is ready")
        return _json({"status": "ok"})

    async def live(self, http: Request) -> Response:
        return _json({"status": "ok"})

    async def cluster_info(self, http: Request) -> Response:
        workers = await self._fleet.describe()
        return _json({"model": self._planner.model_names[0], **self._fleet.describe_config(), "workers": workers})

    async def metrics(self, http: Request) -> Response:
        return Response(await exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def version(self, http: Request) -> Response:
        return _json({"version": version("kvbaton")})

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "kvbaton"}
        return card | {"max_model_len": self._fleet.max_seq_len}

    def _tokenize(self, body: bytes, context: int) -> Response:
        fields, prompter = load_json(body), self._planner.prompter
        request: TokenizeRequest | TokenizeChatRequest
        if isinstance(fields, dict) and fields.get("messages") is not None:
            request = validate(TokenizeChatRequest, fields)
            tokens = prompter.encode_chat(prompter.render(request), request.add_special_tokens)
        else:
            request = validate(TokenizeRequest, fields)
            tokens = prompter.encode(request.prompt, request.add_special_tokens)
        self._planner.check_model(request.model)
        spellings = self._planner.vocabulary.token_bytes
        strings = [spell(spellings[token]) for token in tokens] if request.return_token_strs else None
        return _json({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": strings})

    def _detokenize(self, body: bytes) -> Response:
        request = validate(DetokenizeRequest, load_json(body))
        self._planner.check_model(request.model)
        self._planner.check_tokens(request.tokens, "tokens")
        return _json({"prompt": self._planner.decode(request.tokens)})


async def _read_body(http: Request) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {limits.BODY_BYTES} bytes")
    if int(http.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > limits.BODY_BYTES:
            raise too_large
    return bytes(body)


def _json(value: Any) -> Response:
    return Response(orjson.dumps(value), media_type="application/json")


async def _on_error(http: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return _refuse(http.scope, error)
        case HTTPException():
            message = f"{http.method} {http.scope['path']!r:.200}: {error.detail}"
            response = _refuse(http.scope, InvalidRequest(message), error.status_code)
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return error_response(InvalidRequest("the body was cut short"))
    return _refuse(http.scope, internal_error())  # Starlette raises it again, for uvicorn to log


def _refuse(scope: Scope, error: RequestError, status: int | None = None) -> Response:
    if record := scope.get("record"):
        record.failed(error)
    return error_response(error, status)


def _with_keys(app: ASGIApp, access: Access) -> ASGIApp:
    async def refusal(scope: Scope, receive: Receive, send: Send) -> None:
        response = _refuse(scope, RequestError(StatusCode.UNAUTHENTICATED, access.refusal, code="invalid_api_key"))
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scope["tenant"] = access.keys.identify(Headers(scope=scope).get("authorization", ""))
        admitted = scope["path"] in _OPEN_PATHS or scope["tenant"] is not None
        await (app if admitted else refusal)(scope, receive, send)

    return guarded


def _with_request_ids(app: ASGIApp) -> ASGIApp:
    async def tagged(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        name = request_id(headers.get("x-request-id"))

        def send_tagged(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", name.encode())]
            return send(message)

        recorded = scope["method"] == "POST" and scope["path"] in _GENERATING
        with Record(name, "http", headers) if recorded else nullcontext() as scope["record"]:
            await app(scope, receive, send_tagged)

    return tagged
