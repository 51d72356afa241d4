"""The public gRPC service."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import grpc

from kvbaton.errors import InvalidRequest, RequestError
from kvbaton.net.credentials import Keys
from kvbaton.v1 import inference_pb2 as pb
from kvbaton.v1.job_pb2 import Token
from kvbaton_router.api.buffer import ResponseBuffer, batches, joined
from kvbaton_router.api.errors import internal_error
from kvbaton_router.api.grpc.wire import field_header, parse_request
from kvbaton_router.api.request_id import request_id
from kvbaton_router.api.whole import whole_choices
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_router.output.deltas import Delta
from kvbaton_router.pipeline import Generation, Pipeline
from kvbaton_router.request import ChatRequest, CompletionRequest, DocumentBudget, load_json, validate

log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

_TOOL_MODES = {
    pb.ToolChoice.MODE_UNSPECIFIED: "auto",
    pb.ToolChoice.MODE_AUTO: "auto",
    pb.ToolChoice.MODE_NONE: "none",
    pb.ToolChoice.MODE_REQUIRED: "required",
}
_LONGEST_DETAILS = 1000  # characters; a status travels in a header, of which clients take 8 KB

Context = grpc.aio.ServicerContext[bytes, bytes]


class InferenceService:
    def __init__(self, pipeline: Pipeline, keys: Keys) -> None:
        self._pipeline = pipeline
        self._keys = keys
        self._spellings = pipeline.planner.vocabulary.token_bytes

    def add_to(self, server: grpc.aio.Server) -> None:
        """Registers a handler that takes and returns raw bytes. The generated one would parse on the event loop."""
        handler: grpc.RpcMethodHandler[bytes, bytes]
        handler = grpc.unary_stream_rpc_method_handler(self._generate)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, {"Generate": handler})])

    async def _generate(self, data: bytes, context: Context) -> None:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        tenant = self._keys.identify(metadata.get("authorization", ""))
        assert tenant is not None  # the server's interceptor has already checked the key
        with _new_log(metadata) as request_log:
            await self._respond(data, context, request_log, tenant)

    async def _respond(self, data: bytes, context: Context, request_log: RequestLog, tenant: str) -> None:
        # Responses are written, not yielded, so that a cancellation is always raised inside the `async with`.
        name = request_log.id
        try:
            request_log.size = len(data)
            request = await self._pipeline.dispatcher.prepare(
                lambda: _to_request(parse_request(data)), tenant, len(data)
            )
            async with self._pipeline.generate(request, request_log, tenant) as generation:
                if not request.stream:
                    await context.write(await self._response(name, generation, await whole_choices(generation)))
                    return
                async for delta in generation:
                    await context.write(await self._response(name, generation, [delta]))
        except RequestError as error:
            await _abort(context, request_log, error)
        except Exception:
            if not context.done():  # if it is done, the error came from writing to a client that had hung up
                log.exception("request %s failed", name)
                await _abort(context, request_log, internal_error())

    async def _response(self, name: str, generation: Generation, deltas: Iterable[Delta]) -> bytes:
        """Serialises a GenerateResponse in parts. Protobuf merges concatenated messages, and joins their lists."""
        plan, buffer = generation.plan, ResponseBuffer()
        head = pb.GenerateResponse(
            id=name,
            model=plan.model,
            system_fingerprint=generation.system_fingerprint,
            seed=plan.seed,
            usage=generation.usage(),
            reasoning_tokens=generation.reasoning_tokens,
        )
        await buffer.add([head.SerializeToString()])
        for delta in deltas:
            parts = self._output_parts(delta, scored=plan.jobs[0].HasField("top_logprobs"))
            output = await joined(part.SerializeToString() for part in parts)
            await buffer.add([field_header(pb.GenerateResponse.CHOICES_FIELD_NUMBER, len(output)), output])
        return buffer.getvalue()

    def _output_parts(self, delta: Delta, scored: bool) -> Iterator[pb.Output]:
        yield pb.Output(
            index=delta.index,
            text=delta.echo + delta.text,
            reasoning_content=delta.reasoning,
            tool_calls=[pb.ToolCall(index=c.index, id=c.id, name=c.name, arguments=c.arguments) for c in delta.calls],
            finish_reason=delta.finish_reason,
        )
        for tokens in batches(delta.tokens):
            yield pb.Output(token_ids=[t.id for t in tokens], logprobs=map(self._logprob, tokens) if scored else None)
        for tokens in batches(delta.prompt):
            yield pb.Output(prompt_logprobs=map(self._logprob, tokens))
        for ids in batches(delta.prompt_ids):
            yield pb.Output(prompt_token_ids=ids)

    def _logprob(self, token: Token) -> pb.Logprob:
        return pb.Logprob(
            token_id=token.id,
            token=self._spellings[token.id],
            logprob=token.logprob if token.HasField("logprob") else None,
            top=[pb.Logprob(token_id=c.id, token=self._spellings[c.id], logprob=c.logprob) for c in token.top],
            rank=token.rank,
        )


def log_refusal(method: str, metadata: Mapping[str, Any]) -> None:
    """Logs and counts a call that was refused for its key, since such a call never reaches the service."""
    if method == f"/{SERVICE_NAME}/Generate":
        with _new_log(metadata) as request_log:
            request_log.failed(RequestError(grpc.StatusCode.UNAUTHENTICATED, "", code="invalid_api_key"))


def _new_log(metadata: Mapping[str, Any]) -> RequestLog:
    return RequestLog(request_id(metadata.get("x-request-id")), "grpc", metadata)


async def _abort(context: Context, request_log: RequestLog, error: RequestError) -> None:
    request_log.failed(error)
    trailers = (("kvbaton-param", error.param), ("kvbaton-code", error.code))
    await context.abort(error.status, error.message[:_LONGEST_DETAILS], tuple(pair for pair in trailers if pair[1]))


def _to_request(message: pb.GenerateRequest) -> ChatRequest | CompletionRequest:
    """Converts the message to the shape of an HTTP body, so that both share one validation."""
    body: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    if len(body.keys() & {"prompt", "tokens", "messages"}) != 1:
        raise InvalidRequest("give exactly one of prompt, tokens and messages", param="prompt")
    if message.HasField("grammar") and not message.grammar.WhichOneof("kind"):
        raise InvalidRequest("grammar is set, but none of its fields is", param="grammar")

    body.update(
        stop=list(message.stop), stop_token_ids=list(message.stop_token_ids), logit_bias=dict(message.logit_bias)
    )
    documents = DocumentBudget()
    body["tools"] = [_tool(tool, f"tools[{i}].parameters", documents) for i, tool in enumerate(message.tools)]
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


def _tool(tool: pb.Tool, param: str, documents: DocumentBudget) -> dict[str, Any]:
    parameters = documents.spend(load_json(tool.parameters, param), param) if tool.parameters else None
    function = {"name": tool.name, "description": tool.description or None, "parameters": parameters}
    return {"function": function | {"strict": tool.strict}}
