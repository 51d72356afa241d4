"""Answers in the shapes of Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from kvbaton.errors import RequestError
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS
from kvbaton_router.api.anthropic.errors import error_body
from kvbaton_router.api.anthropic.request import FIELD_NAMES, SIGNATURE, read_messages
from kvbaton_router.api.blocks import Block, BlockExchange
from kvbaton_router.api.errors import http_status
from kvbaton_router.api.exchange import Json, named_event
from kvbaton_router.output.deltas import Call, Delta, Thought
from kvbaton_router.request import ChatRequest

_REASONS = {FINISH_REASON_LENGTH: "max_tokens", FINISH_REASON_TOOL_CALLS: "tool_use"}


class MessagesExchange(BlockExchange):
    field_names = FIELD_NAMES

    def _read(self, body: Any) -> ChatRequest:
        request, thinking = read_messages(body), body.get("thinking")
        self._hides_thoughts = isinstance(thinking, dict) and thinking.get("display") == "omitted"
        self._started = False
        return request

    def keep_alive(self) -> bytes:
        return self._start() + named_event("ping")

    def closing(self) -> bytes:
        return named_event("message_delta", delta=self._ending(), usage=self._usage()) + named_event("message_stop")

    def failure(self, error: RequestError) -> bytes:
        return named_event("error", error=error_body(error, http_status(error))["error"])

    def _events(self, delta: Delta) -> Iterator[bytes]:
        yield self._start()
        yield from super()._events(delta)

    def _start(self) -> bytes:
        """The first event. It waits for the first token or ping, since only the prefill tells how much was cached."""
        if self._started:
            return b""
        self._started = True
        return named_event("message_start", message=self._message([]))

    def _answer(self) -> Json:
        return self._message([self._content(block) for block in self._blocks]) | self._ending()

    def _block_opened(self, block: Block) -> bytes:
        return self._block_event("start", content_block=self._content(block))

    def _block_grew(self, block: Block, text: str) -> bytes:
        match block.first:
            case Call():
                return self._block_event("delta", delta={"type": "input_json_delta", "partial_json": text})
            case Thought() if self._hides_thoughts:
                return b""
            case Thought():
                return self._block_event("delta", delta={"type": "thinking_delta", "thinking": text})
        return self._block_event("delta", delta={"type": "text_delta", "text": text})

    def _block_closed(self, block: Block) -> bytes:
        if not isinstance(block.first, Thought):
            return self._block_event("stop")
        signature = {"type": "signature_delta", "signature": self._signature(block)}
        return self._block_event("delta", delta=signature) + self._block_event("stop")

    def _block_event(self, step: str, **fields: Any) -> bytes:
        return named_event(f"content_block_{step}", index=len(self._blocks) - 1, **fields)

    def _content(self, block: Block) -> Json:
        match block.first:
            case Call(id=call_id, name=name):
                return {"type": "tool_use", "id": call_id, "name": name, "input": _input(block.text)}
            case Thought():
                shown = "" if self._hides_thoughts else block.text
                return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        return {"type": "text", "text": block.text}

    def _signature(self, block: Block) -> str:
        if not block.closed:
            return ""
        return SIGNATURE + block.text if self._hides_thoughts else SIGNATURE

    def _message(self, content: list[Json]) -> Json:
        generation = self._generation
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": generation.plan.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            "seed": generation.plan.seed,
            "system_fingerprint": generation.system_fingerprint if generation.has_output else None,
        }

    def _ending(self) -> Json:
        last = self._latest
        reason = _REASONS.get(last.finish_reason, "stop_sequence" if last.stop_string else "end_turn")
        return {"stop_reason": reason, "stop_sequence": last.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        usage, prompt = self._generation.usage(), self._generation.plan.jobs[0].prompt
        return {
            "input_tokens": len(prompt) - usage.cached_tokens,  # clients add the three counts up
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._generation.reasoning_tokens},
        }


def _input(arguments: str) -> orjson.Fragment | Json:
    """The object as the model spelled it, so that no number is rounded. A call that was cut short has none."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(orjson.loads(arguments), dict):
            return orjson.Fragment(arguments)
    return {}
