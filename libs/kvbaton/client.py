"""A client of the public gRPC service.

with kvbaton.Client("127.0.0.1:50051") as client:
    print(client.generate(prompt="The capital of France is", max_tokens=8, temperature=0).text)
"""

import json
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from kvbaton.errors import RequestError
from kvbaton.net.credentials import API_KEY, Keys, Tls, client_tls
from kvbaton.v1 import inference_pb2 as pb
from kvbaton.v1.common_pb2 import FinishReason, Grammar, Usage
from kvbaton.v1.inference_pb2_grpc import InferenceServiceStub

__all__ = ["AsyncClient", "Client", "Options", "RequestError", "Result", "Tls"]

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
_TOOL_MODES = {
    "auto": pb.ToolChoice.MODE_AUTO,
    "none": pb.ToolChoice.MODE_NONE,
    "required": pb.ToolChoice.MODE_REQUIRED,
}


class Options(TypedDict, total=False):
    """The fields of GenerateRequest, which inference.proto explains. Messages and tools are in OpenAI's shapes."""

    model: str
    # Exactly one of these three.
    prompt: str
    tokens: Sequence[int]
    messages: Sequence[Mapping[str, Any]]

    add_special_tokens: bool
    truncate_prompt_tokens: int
    echo: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str
    thinking_token_budget: int

    n: int
    seed: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    top_logprobs: int
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"]
    prompt_logprobs: int
    return_token_ids: bool

    # At most one of these four.
    json_schema: Mapping[str, Any] | str
    regex: str
    ebnf: str
    choices: Sequence[str]

    max_tokens: int
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool

    cache_salt: str


@dataclass(frozen=True)
class Result:
    """An answer, or a piece of a streamed one. The properties read its first choice."""

    id: str
    model: str
    system_fingerprint: str
    seed: int
    choices: Sequence[pb.Output]
    usage: Usage  # in a stream, the totals so far
    reasoning_tokens: int = 0  # these are included in usage.completion_tokens

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning_content(self) -> str:
        return self.choices[0].reasoning_content

    @property
    def tool_calls(self) -> Sequence[pb.ToolCall]:
        return self.choices[0].tool_calls

    @property
    def token_ids(self) -> list[int]:
        return list(self.choices[0].token_ids)

    @property
    def logprobs(self) -> Sequence[pb.Logprob]:
        return self.choices[0].logprobs

    @property
    def prompt_token_ids(self) -> list[int]:
        """Empty unless the request set `return_token_ids`."""
        return list(self.choices[0].prompt_token_ids)

    @property
    def prompt_logprobs(self) -> Sequence[pb.Logprob]:
        """One for each token of the prompt, if the request asked for them. The first has no score."""
        return self.choices[0].prompt_logprobs

    @property
    def finish_reason(self) -> str | None:
        """One of "stop", "length" and "tool_calls", once the choice has ended."""
        reason = self.choices[0].finish_reason
        return FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower() if reason else None

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the conversation's next message."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        rest = {"reasoning_content": self.reasoning_content, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in rest.items() if value}


class Client:
    """A blocking client. A call that fails raises RequestError, whose `status` is the gRPC code.

    A call's `timeout` is in seconds, and covers the whole answer.

    `api_key` and `tls` default to what the environment sets. `Tls()` trusts the public authorities, and
    `tls=False` uses no TLS whatever the environment sets.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | Literal[False] | None = None
    ) -> None:
        self._keys, credentials = _credentials(api_key, tls)
        self._channel = (
            grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
            if credentials
            else grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        self._stub = InferenceServiceStub(self._channel)

    def generate(self, *, timeout: float | None = None, **options: Unpack[Options]) -> Result:
        [result] = self._call(_request(options, stream=False), timeout)
        return result

    def stream(self, *, timeout: float | None = None, **options: Unpack[Options]) -> Generator[Result, None, None]:
        """Yields the answer in pieces. Closing the generator cancels the work."""
        return self._call(_request(options, stream=True), timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, request: pb.GenerateRequest, timeout: float | None) -> Generator[Result, None, None]:
        call = self._stub.Generate(request, timeout=timeout, metadata=self._keys.headers)
        try:
            yield from map(_result, call)
        except grpc.RpcError as error:
            raise _request_error(error) from None
        finally:
            call.cancel()


class AsyncClient:
    """`Client` for asyncio. Cancelling the calling task cancels the work."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | Literal[False] | None = None
    ) -> None:
        self._keys, credentials = _credentials(api_key, tls)
        self._channel = (
            grpc.aio.secure_channel(address, credentials, _CHANNEL_OPTIONS)
            if credentials
            else grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        self._stub = InferenceServiceStub(self._channel)

    async def generate(self, *, timeout: float | None = None, **options: Unpack[Options]) -> Result:
        [result] = [result async for result in self._call(_request(options, stream=False), timeout)]
        return result

    def stream(self, *, timeout: float | None = None, **options: Unpack[Options]) -> AsyncGenerator[Result, None]:
        """Yields the answer in pieces. Closing the generator cancels the work."""
        return self._call(_request(options, stream=True), timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, request: pb.GenerateRequest, timeout: float | None) -> AsyncGenerator[Result, None]:
        call = self._stub.Generate(request, timeout=timeout, metadata=self._keys.headers)
        try:
            async for response in call:
                yield _result(response)
        except grpc.RpcError as error:
            raise _request_error(error) from None
        finally:
            call.cancel()


def _credentials(api_key: str | None, tls: Tls | Literal[False] | None) -> tuple[Keys, grpc.ChannelCredentials | None]:
    keys = Keys.read(API_KEY) if api_key is None else Keys([api_key], "api_key")
    tls = client_tls() if tls is None else tls
    return keys, grpc.ssl_channel_credentials(*tls.pem()) if tls else None


def _request(options: Options, *, stream: bool) -> pb.GenerateRequest:
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if unknown := fields.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option: {', '.join(sorted(unknown))}")
    fields["messages"] = [_message(message) for message in fields.get("messages", ())]
    fields["tools"] = [_tool(tool["function"]) for tool in fields.get("tools", ())]
    if choice := fields.get("tool_choice"):
        fields["tool_choice"] = _tool_choice(choice)
    if "chat_template_kwargs" in fields:
        fields["chat_template_kwargs"] = _json(fields["chat_template_kwargs"])
    if "seed" in fields and fields["seed"] < 0:
        fields["seed"] += 2**64
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]

    kinds = {kind: fields.pop(kind) for kind in ("json_schema", "regex", "ebnf", "choices") if kind in fields}
    if len(kinds) > 1:
        raise TypeError(f"give only one of {' and '.join(kinds)}")
    for kind, value in kinds.items():
        spelled: Any = Grammar.Choices(texts=value) if kind == "choices" else _json(value)
        fields["grammar"] = Grammar(**{kind: spelled})
    return pb.GenerateRequest(stream=stream, **fields)


def _message(message: Mapping[str, Any]) -> pb.ChatMessage:
    fields = {name: message.get(name) for name in ("role", "content", "name", "reasoning_content", "tool_call_id")}
    if isinstance(parts := fields["content"], list | tuple):
        if others := [part.get("type") for part in parts if "text" not in part]:
            raise TypeError(f"only text parts are supported, not {others[0]!r}")
        fields["content"] = "\n".join(part["text"] for part in parts)
    calls = [
        pb.ToolCall(
            id=call.get("id", ""), name=call["function"]["name"], arguments=_json(call["function"]["arguments"])
        )
        for call in message.get("tool_calls") or ()
    ]
    return pb.ChatMessage(tool_calls=calls, **{name: value for name, value in fields.items() if value is not None})


def _tool(function: Mapping[str, Any]) -> pb.Tool:
    return pb.Tool(
        name=function["name"],
        description=function.get("description") or "",
        parameters=_json(function.get("parameters") or ""),
        strict=bool(function.get("strict")),
    )


def _tool_choice(choice: str | Mapping[str, Any]) -> pb.ToolChoice:
    if not isinstance(choice, str):
        return pb.ToolChoice(name=choice["function"]["name"])
    return pb.ToolChoice(mode=_TOOL_MODES[choice]) if choice in _TOOL_MODES else pb.ToolChoice(name=choice)


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _result(response: pb.GenerateResponse) -> Result:
    return Result(
        response.id,
        response.model,
        response.system_fingerprint,
        response.seed,
        response.choices,
        response.usage,
        response.reasoning_tokens,
    )


def _request_error(error: Any) -> RequestError:
    trailers = {key: value for key, value in error.trailing_metadata() or ()}  # noqa: C416 (aio's is no mapping)
    param, code = trailers.get("kvbaton-param", ""), trailers.get("kvbaton-code", "")
    return RequestError(error.code(), error.details() or "", param=param, code=code)
