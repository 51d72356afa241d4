"""The public gRPC service."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import grpc

from kvbaton.credentials import Keys
from kvbaton.errors import InvalidRequest, RequestError
from kvbaton.v1 import inference_pb2 as pb
from kvbaton.v1.job_pb2 import Token
from kvbaton_router.api.http_errors import internal_error
from kvbaton_router.api.request_id import request_id
from kvbaton_router.api.whole import whole_choices
from kvbaton_router.api.wire import parse_request
from kvbaton_router.deltas import Delta
from kvbaton_router.pipeline import Generation, Pipeline
from kvbaton_router.record import Record
from kvbaton_router.request import ChatRequest, CompletionRequest, load_json, validate

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

_TOOL_MODES = {
    pb.ToolChoice.MODE_UNSPECIFIED: "auto",
    pb.ToolChoice.MODE_AUTO: "auto",
    pb.ToolChoice.MODE_NONE: "none",
    pb.ToolChoice.MODE_REQUIRED: "required",
}
_LONGEST_DETAILS = 1000  # characters; a status travels in a header, of which clients take 8 KB

Context = grpc.aio.ServicerContext[bytes, pb.GenerateResponse]


class InferenceService:
    def __init__(self, pipeline: Pipeline, keys: Keys) -> None:
        self._pipeline = pipeline
        self._keys = keys
        self._spellings = pipeline.planner.vocabulary.token_bytes

    def add_to(self, server: grpc.aio.Server) -> None:
        """The generated way would parse each request on the event loop, whatever it holds."""
        handler: grpc.RpcMethodHandler[bytes, pb.GenerateResponse]
        handler = grpc.unary_stream_rpc_method_handler(self._generate, None, pb.GenerateResponse.SerializeToString)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, {"Generate": handler})])

    async def _generate(self, data: bytes, context: Context) -> None:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        tenant = self._keys.identify(metadata.get("authorization", ""))
        assert tenant is not None  # the server has let the call in
        with _record(metadata) as record:
            await self._answer(data, context, record, tenant)

    async def _answer(self, data: bytes, context: Context, record: Record, tenant: str) -> None:
        # It writes, and is no generator, so that a cancellation always lands inside the `async with`.
        name = record.id
        try:
            request = await self._pipeline.dispatcher.prepare(lambda: _to_request(parse_request(data)), tenant)
            async with self._pipeline.generate(request, record, tenant) as generation:
                if not request.stream:
                    choices = await whole_choices(generation)
                    await context.write(await asyncio.to_thread(self._response, name, generation, choices))
                    return
                async for delta in generation:
                    await context.write(self._response(name, generation, [delta]))
        except RequestError as error:
            await _abort(context, record, error)
        except Exception:
            if not context.done():  # else a write met the client's hang-up
                log.exception("request %s failed", name)
                await _abort(context, record, internal_error())

    def _response(self, name: str, generation: Generation, deltas: Sequence[Delta]) -> pb.GenerateResponse:
        plan = generation.plan
        response = pb.GenerateResponse(
            id=name,
            model=plan.model,
            system_fingerprint=generation.system_fingerprint,
            seed=plan.seed,
            usage=generation.usage(),
        )
        for delta in deltas:
            output = response.choices.add(
                index=delta.index,
                text=delta.echo + delta.text,
                reasoning_content=delta.reasoning,
                token_ids=[token.id for token in delta.tokens],
                finish_reason=delta.finish_reason,
            )
            for call in delta.calls:
                output.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
            if plan.jobs[0].HasField("top_logprobs"):
                output.logprobs.extend(map(self._logprob, delta.tokens))
                output.prompt_logprobs.extend(map(self._logprob, delta.prompt))
        return response

    def _logprob(self, token: Token) -> pb.Logprob:
        return pb.Logprob(
            token_id=token.id,
            token=self._spellings[token.id],
            logprob=token.logprob if token.HasField("logprob") else None,
            top=[pb.Logprob(token_id=c.id, token=self._spellings[c.id], logprob=c.logprob) for c in token.top],
        )


def record_refusal(method: str, metadata: Mapping[str, Any]) -> None:
    """A call without a key never reaches the service."""
    if method == f"/{SERVICE_NAME}/Generate":
        with _record(metadata) as record:
            record.failed(RequestError(grpc.StatusCode.UNAUTHENTICATED, "", code="invalid_api_key"))


def _record(metadata: Mapping[str, Any]) -> Record:
    return Record(request_id(metadata.get("x-request-id")), "grpc", metadata)


async def _abort(context: Context, record: Record, error: RequestError) -> None:
    record.failed(error)
    trailers = (("kvbaton-param", error.param), ("kvbaton-code", error.code))
    await context.abort(error.status, error.message[:_LONGEST_DETAILS], tuple(pair for pair in trailers if pair[1]))


def _to_request(message: pb.GenerateRequest) -> ChatRequest | CompletionRequest:
    """Spells the message as an HTTP body, so that one validation serves both."""
    body: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    if len(body.keys() & {"prompt", "tokens", "messages"}) != 1:
        raise InvalidRequest("give exactly one of prompt, tokens and messages", param="prompt")
    if message.HasField("grammar") and not message.grammar.WhichOneof("kind"):
        raise InvalidRequest("the grammar is of no kind", param="grammar")

    body.update(
        stop=list(message.stop), stop_token_ids=list(message.stop_token_ids), logit_bias=dict(message.logit_bias)
    )
    body["tools"] = [_tool(tool, f"tools[{i}].parameters") for i, tool in enumerate(message.tools)]
    if message.chat_template_kwargs:
        body["chat_template_kwargs"] = load_json(message.chat_template_kwargs, "chat_template_kwargs")
    if message.tool_choice.HasField("name"):
        body["tool_choice"] = {"type": "function", "function": {"name": message.tool_choice.name}}
    else:
        body["tool_choice"] = _TOOL_MODES.get(message.tool_choice.mode, "unknown")

    if message.messages:
        body.update(messages=[_message(turn) for turn in message.messages], logprobs="top_logprobs" in body)
        return validate(ChatRequest, body)
    body["logprobs"] = body.pop("top_logprobs", None)
    if message.tokens:
        body["prompt"] = list(body.pop("tokens"))
    return validate(CompletionRequest, body)


def _message(turn: pb.ChatMessage) -> dict[str, Any]:
    calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in turn.tool_calls]
    fields = {field.name: value for field, value in turn.ListFields()}
    return fields | {"content": turn.content, "tool_calls": calls}


def _tool(tool: pb.Tool, param: str) -> dict[str, Any]:
    parameters = load_json(tool.parameters, param) if tool.parameters else None
    return {"function": {"name": tool.name, "description": tool.description or None, "parameters": parameters}}
