"""The routes of the HTTP APIs."""

import asyncio
import json
import time
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kvbaton.config import ClusterConfig
from kvbaton.errors import InvalidRequest, Unavailable
from kvbaton.net import port_limits
from kvbaton.net.browsers import BrowserPolicy
from kvbaton.net.rpc import Access
from kvbaton.telemetry.scraping import exposition
from kvbaton_router.api.anthropic.messages import MessagesExchange
from kvbaton_router.api.anthropic.request import read_messages
from kvbaton_router.api.exchange import Exchange, Json
from kvbaton_router.api.http.gate import OPEN_PATHS, REQUEST_LOG, TENANT, Gate
from kvbaton_router.api.http.response import Responder
from kvbaton_router.api.openai.completions import ChatExchange, CompletionExchange, spell
from kvbaton_router.api.openai.responses import ResponsesExchange
from kvbaton_router.api.openapi.document import openapi_document
from kvbaton_router.pipeline import Pipeline
from kvbaton_router.request import (
    Conversation,
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeRequest,
    limits,
    load_json,
    validate,
)

_GENERATING: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/messages": MessagesExchange,
    "/v1/responses": ResponsesExchange,
}


def http_app(pipeline: Pipeline, access: Access, config: ClusterConfig) -> web.Application:
    # DNS rebinding gives a page no key or certificate, so a server that requires one can accept any Host header.
    hosts = ["*"] if access.knows_callers else [config.hostname, *config.allowed_hosts]
    gate, api = Gate(access, BrowserPolicy(hosts, config.cors_origins), _GENERATING), _Api(pipeline, access)
    no_last_slash = web.normalize_path_middleware(
        append_slash=False, remove_slash=True, merge_slashes=False, redirect_class=web.HTTPTemporaryRedirect
    )
    app = web.Application(middlewares=[gate.handle, no_last_slash])
    app.on_response_prepare.append(gate.add_headers)
    app.add_routes(
        [
            *(web.post(path, partial(api.generate, kind)) for path, kind in _GENERATING.items()),
            web.post("/v1/messages/count_tokens", api.count_tokens),
            web.get("/v1/models", api.models),
            web.get("/v1/models/{name:.*}", api.model),
            web.post("/tokenize", api.tokenize),
            web.post("/detokenize", api.detokenize),
            web.get("/health", api.health),
            web.get("/health/live", api.live),
            web.get("/cluster_info", api.cluster_info),
            web.get("/metrics", api.metrics),
            web.get("/version", api.version),
            web.get("/openapi.json", api.openapi),
        ]
    )
    return app


class _Api:
    def __init__(self, pipeline: Pipeline, access: Access) -> None:
        self._pipeline = pipeline
        self._planner = pipeline.planner
        self._fleet = pipeline.fleet
        self._dispatcher = pipeline.dispatcher
        self._started = int(time.time())
        self._document = cache(partial(openapi_document, self._planner.model_names, bool(access.keys), OPEN_PATHS))

    async def generate(self, kind: type[Exchange], http: web.Request) -> web.StreamResponse:
        request_log, body = http[REQUEST_LOG], await _read_body(http)
        request_log.size = len(body)
        read = partial(self._read, kind, body, request_log.id)
        exchange = await self._dispatcher.prepare(read, http[TENANT], request_log.size)
        del body, read  # frees the body, since the answer may take minutes
        return await Responder(self._pipeline, exchange, request_log, http[TENANT]).send(http)

    async def models(self, http: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._card(name) for name in self._planner.model_names]})

    async def model(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        self._planner.check_model(name)
        return _json(self._card(name)) if name else await self.models(http)

    async def tokenize(self, http: web.Request) -> web.Response:
        body = await _read_body(http)
        work = partial(self._tokenize, body, self._fleet.max_seq_len)
        return await self._dispatcher.compute(work, http[TENANT], len(body))

    async def count_tokens(self, http: web.Request) -> web.Response:
        body = await _read_body(http)
        return await self._dispatcher.compute(partial(self._count_tokens, body), http[TENANT], len(body))

    async def detokenize(self, http: web.Request) -> web.Response:
        body = await _read_body(http)
        return await self._dispatcher.compute(partial(self._detokenize, body), http[TENANT], len(body))

    async def health(self, http: web.Request) -> web.Response:
        if self._pipeline.dispatcher.draining:
            raise Unavailable("this router is shutting down")
        if not self._fleet.ready:
            raise Unavailable("no gen worker is ready")
        return _json({"status": "ok"})

    async def live(self, http: web.Request) -> web.Response:
        return _json({"status": "ok"})

    async def cluster_info(self, http: web.Request) -> web.Response:
        workers = await self._fleet.describe()
        return _json({"model": self._planner.model_names[0], **self._fleet.describe_config(), "workers": workers})

    async def metrics(self, http: web.Request) -> web.Response:
        return web.Response(body=await exposition(), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    async def version(self, http: web.Request) -> web.Response:
        return _json({"version": version("kvbaton")})

    async def openapi(self, http: web.Request) -> web.Response:
        # orjson cannot write the bound on a seed, which is 2**64.
        return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(self._document())))

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "kvbaton"}
        return card | {"max_model_len": self._fleet.max_seq_len}

    def _read(self, kind: type[Exchange], body: bytes, request_id: str) -> Exchange:
        return kind(load_json(body), request_id, self._planner.vocabulary)

    def _chat_tokens(self, chat: Conversation) -> list[int]:
        prompter = self._planner.prompter
        return prompter.encode_chat(prompter.render(chat), chat.add_special_tokens)

    def _count_tokens(self, body: bytes) -> web.Response:
        request = read_messages(load_json(body))
        self._planner.check_model(request.model)
        return _json({"input_tokens": len(self._chat_tokens(request))})

    def _tokenize(self, body: bytes, context: int) -> web.Response:
        fields, prompter = load_json(body), self._planner.prompter
        request: TokenizeRequest | TokenizeChatRequest
        if isinstance(fields, dict) and fields.get("messages") is not None:
            request = validate(TokenizeChatRequest, fields)
            tokens = self._chat_tokens(request)
        else:
            request = validate(TokenizeRequest, fields)
            tokens = prompter.encode(request.prompt, request.add_special_tokens)
        self._planner.check_model(request.model)
        self._planner.check_tokens(tokens, "prompt")
        spellings = self._planner.vocabulary.token_bytes
        strings = [spell(spellings[token]) for token in tokens] if request.return_token_strs else None
        return _json({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": strings})

    def _detokenize(self, body: bytes) -> web.Response:
        request = validate(DetokenizeRequest, load_json(body))
        self._planner.check_model(request.model)
        self._planner.check_tokens(request.tokens, "tokens")
        return _json({"prompt": self._planner.decode(request.tokens)})


async def _read_body(http: web.Request) -> bytes:
    too_large = web.HTTPRequestEntityTooLarge(
        limits.BODY_BYTES, 0, text=f"the body is over the limit of {limits.BODY_BYTES} bytes"
    )
    if (http.content_length or 0) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(port_limits.BODY_S):
            async for chunk in http.content.iter_any():
                body += chunk
                if len(body) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body did not arrive within {port_limits.BODY_S:g} seconds") from None
    except (web.RequestPayloadError, ConnectionError):
        raise InvalidRequest("the body was cut short, or is not valid HTTP") from None
    return bytes(body)


def _json(value: Any) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")
