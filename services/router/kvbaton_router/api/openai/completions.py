"""Writes answers for Completions and Chat Completions. It runs for every token, so it uses plain dicts and orjson."""

import codecs
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any

import orjson

from kvbaton.errors import RequestError
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, Usage
from kvbaton.v1.job_pb2 import Token
from kvbaton_router.api.buffer import joined, json_pieces
from kvbaton_router.api.errors import http_status
from kvbaton_router.api.exchange import DONE, Exchange, Json
from kvbaton_router.api.openai.errors import error_body
from kvbaton_router.output.deltas import Call, Delta
from kvbaton_router.pipeline import Generation
from kvbaton_router.request import ChatRequest, CompletionRequest, validate

_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length", FINISH_REASON_TOOL_CALLS: "tool_calls"}


def spell(token: bytes) -> str:
    """A token's text. One that holds part of a character is written as OpenAI writes it."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


class _ChoicesExchange(Exchange):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def begin(self, generation: Generation) -> None:
        super().begin(generation)
        self._options = self.request.stream_options
        self._scored = generation.plan.jobs[0].HasField("top_logprobs")
        self._event_end = b'],"usage":null}\n\n' if self._options.include_usage else b"]}\n\n"

    @cached_property
    def _head(self) -> Json:
        """The fields that every chunk repeats. They are built at the first delta, when the fingerprint is final."""
        generation = self._generation
        return {
            "id": f"{self.id_prefix}-{self._request_id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": generation.plan.model,
            "system_fingerprint": generation.system_fingerprint,
            "seed": generation.plan.seed,
        }

    @cached_property
    def _event_start(self) -> bytes:
        return b"data: " + orjson.dumps(self._head)[:-1] + b',"choices":['

    async def whole(self, choices: Iterable[Delta]) -> bytes:
        return await joined(self._whole_pieces(choices))

    def _whole_pieces(self, choices: Iterable[Delta]) -> Iterator[bytes]:
        for choice in choices:
            yield from [b","] if choice.index else self._start(self._head | {"object": self.whole_object}, choice)
            yield from json_pieces(self._choice(choice, whole=True))
        yield b'],"usage":%b}' % self._total_usage()

    def _start(self, head: Json, delta: Delta) -> Iterator[bytes]:
        """An answer or a chunk, up to its first choice."""
        yield orjson.dumps(head)[:-1]
        for name, value in self._beside_choices(delta).items():
            yield b",%b:" % orjson.dumps(name)
            yield from json_pieces(value)
        yield b',"choices":['

    async def events(self, delta: Delta) -> bytes:
        if self._options.continuous_usage_stats:
            end = b'],"usage":%b}\n\n' % orjson.dumps(_usage(delta.usage, delta.reasoning_tokens))
        elif delta.pieces or delta.first or delta.finish_reason or self._scored or self.request.return_token_ids:
            end = self._event_end
        else:
            return b""
        choice = self._choice(delta, whole=False)
        if delta.prompt or delta.prompt_ids:
            return await joined(chain([b"data: "], self._start(self._head, delta), json_pieces(choice), [end]))
        return self._event_start + orjson.dumps(choice, default=list) + end

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return DONE
        return self._event_start + b'],"usage":%b}\n\n' % self._total_usage() + DONE

    def failure(self, error: RequestError) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(error_body(error, http_status(error))) + DONE

    def _total_usage(self) -> bytes:
        return orjson.dumps(_usage(self._generation.usage(), self._generation.reasoning_tokens))

    def _token_ids(self, delta: Delta) -> Json:
        return {"token_ids": (token.id for token in delta.tokens)} if self.request.return_token_ids else {}

    def _prompt_fields(self, delta: Delta) -> Json:
        """vLLM's fields about the prompt, if they are asked for. They are null after a choice's first delta."""
        fields: Json = {}
        if self.request.return_token_ids:
            fields["prompt_token_ids"] = iter(delta.prompt_ids) if delta.first else None
        if self.request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = map(self._prompt_entry, delta.prompt) if delta.first else None
        return fields

    def _prompt_entry(self, token: Token) -> Json | None:
        """The prompt's own token and then the likeliest, by token id. Nothing predicts a prompt's first token."""
        if not token.HasField("logprob"):
            return None
        ranked: list[tuple[int, Token | Token.Candidate]]
        ranked = [(token.rank, token), *enumerate(token.top[: self.request.prompt_logprobs], 1)]
        spellings = self._vocabulary.token_bytes
        return {
            str(each.id): {"logprob": each.logprob, "rank": rank, "decoded_token": spell(spellings[each.id])}
            for rank, each in ranked
        }

    def _beside_choices(self, delta: Delta) -> Json:
        """More fields for the top level of the answer or chunk that begins with this delta."""
        return {}

    @abstractmethod
    def _choice(self, delta: Delta, *, whole: bool) -> Json:
        """One choice as JSON. Arrays with an entry for each token are iterators, so that they are written lazily."""


class ChatExchange(_ChoicesExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _read(self, body: Any) -> ChatRequest:
        return validate(ChatRequest, body)

    def _beside_choices(self, delta: Delta) -> Json:
        """A chat's choices share one prompt, so the prompt's fields go at the top level."""
        return self._prompt_fields(delta)

    def _choice(self, delta: Delta, *, whole: bool) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None} if delta.first else {}
        if text := delta.text:
            message["content"] = text
        if reasoning := delta.reasoning:
            message["reasoning_content"] = reasoning
        if calls := delta.calls:
            message["tool_calls"] = (_call(call, whole) for call in calls)
            if whole:
                message["content"] = text or None
        return {
            "index": delta.index,
            "message" if whole else "delta": message,
            "logprobs": {"content": map(self._entry, delta.tokens), "refusal": None} if self._scored else None,
            "finish_reason": _REASONS.get(delta.finish_reason),
            **self._token_ids(delta),
        }

    def _entry(self, token: Token) -> Json:
        return self._score(token) | {"top_logprobs": [self._score(candidate) for candidate in token.top]}

    def _score(self, token: Token | Token.Candidate) -> Json:
        spelling = self._vocabulary.token_bytes[token.id]
        return {"token": spell(spelling), "logprob": token.logprob, "bytes": list(spelling)}


class CompletionExchange(_ChoicesExchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _read(self, body: Any) -> CompletionRequest:
        return validate(CompletionRequest, body)

    def begin(self, generation: Generation) -> None:
        super().begin(generation)
        self._offsets: dict[int, _TextOffsets] = {}
        self._top_count = generation.plan.jobs[0].top_logprobs  # prompt_logprobs may have asked for more
        skips_special = generation.plan.jobs[0].stop.skip_special_tokens
        self._hidden = self._vocabulary.special_ids if skips_special else frozenset()

    def _choice(self, delta: Delta, *, whole: bool) -> Json:
        return {
            "index": delta.index,
            "text": delta.echo + delta.text,
            "logprobs": self._logprobs(delta) if self._scored else None,
            "finish_reason": _REASONS.get(delta.finish_reason),
            **self._token_ids(delta),
            **self._prompt_fields(delta),
        }

    def _logprobs(self, delta: Delta) -> Json:
        spellings = self._vocabulary.token_bytes
        if delta.first:
            self._offsets[delta.index] = _TextOffsets(len(delta.echo))
        shown = (b"" if token.id in self._hidden else spellings[token.id] for token in delta.tokens)
        echoed = delta.prompt if self._generation.plan.echoes else ()
        tokens = partial(chain, echoed, delta.tokens)
        return {
            "tokens": (spell(spellings[token.id]) for token in tokens()),
            "token_logprobs": (token.logprob if token.HasField("logprob") else None for token in tokens()),
            "top_logprobs": (self._top(token) if token.HasField("logprob") else None for token in tokens()),
            "text_offset": chain(self._prompt_offsets(delta), self._offsets[delta.index].measure(shown)),
        }

    def _prompt_offsets(self, delta: Delta) -> Iterator[int]:
        """The text offset of each echoed token, counted back from the end, since the tokenizer may have added a BOS."""
        plan = self._generation.plan
        if delta.prompt and plan.echoes:
            prompt = [self._vocabulary.token_bytes[token] for token in plan.jobs[delta.index // plan.n].prompt]
            text, _ = codecs.utf_8_decode(b"".join(prompt), "replace")  # less a last character that is not whole
            yield from (max(0, start) for start in _TextOffsets(len(delta.echo) - len(text)).measure(prompt))

    def _top(self, token: Token) -> dict[str, float]:
        """The likeliest tokens and the one chosen, by their text. If two have the same text, the likelier is kept."""
        top: dict[str, float] = {}
        scored: list[Token | Token.Candidate] = [*token.top[: self._top_count], token]
        for candidate in scored:
            top.setdefault(spell(self._vocabulary.token_bytes[candidate.id]), candidate.logprob)
        return top


class _TextOffsets:
    """Counts characters in bytes that arrive a token at a time."""

    def __init__(self, at: int) -> None:
        self._at = at
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def measure(self, tokens: Iterable[bytes]) -> Iterator[int]:
        """Where each token begins."""
        for token in tokens:
            yield self._at
            self._at += len(self._decoder.decode(token))


def _call(call: Call, whole: bool) -> Json:
    kind, text = ("custom", {"input": call.arguments}) if call.custom else ("function", {"arguments": call.arguments})
    if not call.id:
        return {"index": call.index, kind: text}
    fields = {"id": call.id, "type": kind, kind: {"name": call.name} | text}
    return fields if whole else {"index": call.index, **fields}


def _usage(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": reasoning_tokens,
            "draft_tokens_proposed": usage.draft_tokens_proposed,
            "draft_tokens_accepted": usage.draft_tokens_accepted,
        },
    }
