"""Answers in the shapes of OpenAI's Responses API."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import orjson
from pydantic_core import to_json

from kvbaton.errors import RequestError
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvbaton_router.api.blocks import Block, BlockExchange
from kvbaton_router.api.errors import http_status, is_overflow
from kvbaton_router.api.exchange import DONE, Json, named_event
from kvbaton_router.api.openai.errors import error_body
from kvbaton_router.api.openai.responses_request import FIELD_NAMES, Reading, read_responses
from kvbaton_router.api.openai.responses_tools import ChoiceWord
from kvbaton_router.output.deltas import Call, Content, Delta, Thought
from kvbaton_router.pipeline import Generation
from kvbaton_router.request import ChatRequest


@dataclass(frozen=True)
class _Kind:
    """What the API calls one kind of item, and the events that stream it."""

    item: str
    id_prefix: str
    text_events: str
    text_field: str = "text"
    part: str = ""  # the type of the one part that holds its text; a call has none
    part_events: str = "content_part"
    part_index: str = "content_index"


_MESSAGE = _Kind("message", "msg", "output_text", part="output_text")
_REASONING = _Kind("reasoning", "rs", "reasoning_text", part="reasoning_text")
_SUMMARY = replace(
    _REASONING,
    text_events="reasoning_summary_text",
    part="summary_text",
    part_events="reasoning_summary_part",
    part_index="summary_index",
)
_FUNCTION_CALL = _Kind("function_call", "fc", "function_call_arguments", text_field="arguments")
_CUSTOM_CALL = _Kind("custom_tool_call", "ctc", "custom_tool_call_input", text_field="input")


class ResponsesExchange(BlockExchange):
    field_names = FIELD_NAMES

    def _read(self, body: Any) -> ChatRequest:
        reading = read_responses(body)
        self._toolbox = reading.toolbox
        self._thought_kind = _thought_kind(body.get("reasoning"))
        self._head = {"id": f"resp_{self._request_id}", "object": "response", "created_at": int(time.time())}
        self._head |= _settings(reading)
        self._item_stem = secrets.token_hex(12)  # not the request's id, which a client may use at every turn
        self._numbers = count()
        self._opened = False
        return reading.chat

    def begin(self, generation: Generation) -> None:
        super().begin(generation)
        plan = generation.plan
        sampling = plan.jobs[0].sampling
        self._head |= {"model": plan.model, "temperature": sampling.temperature, "top_p": sampling.top_p}
        self._head["seed"] = plan.seed

    def opening(self) -> bytes:
        self._opened = True
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """Sends a real event, since Codex times out on a stream that has only SSE comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def closing(self) -> bytes:
        answer = self._answer()
        return self._event(answer["status"], response=answer) + DONE

    def refuses_in_stream(self, error: RequestError) -> bool:
        """Codex recognises a context overflow only if it arrives as a `response.failed` event."""
        return is_overflow(error)

    def failure(self, error: RequestError) -> bytes:
        """Ends a failed stream. The open item gets no `done` event, or an agent would run half a call."""
        fields = error_body(error, http_status(error))["error"]
        fields["code"] = error.code or ("invalid_prompt" if http_status(error) == 400 else "server_error")
        events = b"" if self._opened else self.opening()
        # OpenAI's types have the fields in the event itself, and its clients raise only if they are under `error`.
        flat = {name: fields[name] for name in ("code", "message", "param")}
        events += named_event("error", sequence_number=next(self._numbers), error=fields, **flat)
        return events + self._event("failed", response=self._response("failed") | {"error": fields}) + DONE

    def _events(self, delta: Delta) -> Iterator[bytes]:
        if delta.finish_reason == FINISH_REASON_STOP:
            pieces = [*(block.first for block in self._blocks), *delta.pieces]
            if all(isinstance(piece, Thought) for piece in pieces):  # with no message, an agent would ask again
                delta = replace(delta, pieces=[*delta.pieces, Content("")])
        return super()._events(delta)

    def _answer(self) -> Json:
        usage = self._generation.usage()
        if self._latest.finish_reason == FINISH_REASON_LENGTH:
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        response["system_fingerprint"] = self._generation.system_fingerprint
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._generation.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return response

    def _response(self, status: str) -> Json:
        output = [self._item(index) for index in range(len(self._blocks))]
        unknown = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))
        return self._head | {"status": status, "output": output} | unknown

    def _block_opened(self, block: Block) -> bytes:
        item = self._item(len(self._blocks) - 1)
        item |= {parts: [] for parts in ("content", "summary") if parts in item}
        return self._item_event("added", item) + self._part_event("added", block)

    def _block_grew(self, block: Block, text: str) -> bytes:
        return self._text_event("delta", block, delta=text)

    def _block_closed(self, block: Block) -> bytes:
        done = self._text_event("done", block, **{self._kind(block).text_field: block.text})
        return done + self._part_event("done", block) + self._item_event("done", self._item(len(self._blocks) - 1))

    def _kind(self, block: Block) -> _Kind:
        match block.first:
            case Call(custom=custom):
                return _CUSTOM_CALL if custom else _FUNCTION_CALL
            case Thought():
                return self._thought_kind
        return _MESSAGE

    def _item(self, index: int) -> Json:
        block = self._blocks[index]
        kind = self._kind(block)
        status = "incomplete" if block.cut_short else "completed" if block.closed else "in_progress"
        item = {"id": self._item_id(index), "type": kind.item, "status": status}
        match block.first:
            case Call(id=call_id, name=name):
                return item | {"call_id": call_id, **self._toolbox.client_name(name), kind.text_field: block.text}
            case Thought():
                summary = [_part(kind, block)] if kind is _SUMMARY else []
                return item | {"summary": summary, "content": [_part(_REASONING, block)]}
        return item | {"role": "assistant", "content": [_part(kind, block)]}

    def _item_id(self, index: int) -> str:
        return f"{self._kind(self._blocks[index]).id_prefix}_{self._item_stem}{index:x}"

    def _item_event(self, step: str, item: Json) -> bytes:
        return self._event(f"output_item.{step}", output_index=len(self._blocks) - 1, item=item)

    def _part_event(self, step: str, block: Block) -> bytes:
        if not (kind := self._kind(block)).part:
            return b""
        return self._event(f"{kind.part_events}.{step}", **self._place(kind), part=_part(kind, block))

    def _text_event(self, step: str, block: Block, **fields: Any) -> bytes:
        if (kind := self._kind(block)) is _MESSAGE:
            fields["logprobs"] = []
        return self._event(f"{kind.text_events}.{step}", **self._place(kind), **fields)

    def _place(self, kind: _Kind) -> Json:
        """Where the open item's text is in the response."""
        index = len(self._blocks) - 1
        place = {"item_id": self._item_id(index), "output_index": index}
        return place | {kind.part_index: 0} if kind.part else place

    def _event(self, name: str, **fields: Any) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)


def _part(kind: _Kind, block: Block) -> Json:
    part = {"type": kind.part, "text": block.text}
    return part | {"annotations": [], "logprobs": []} if kind is _MESSAGE else part


def _thought_kind(reasoning: Any) -> _Kind:
    """Reasoning is streamed as a summary, unless the request sets `reasoning` without asking for a summary.

    OpenAI and Open Responses name the events of raw reasoning differently, and agree on those of a summary. A summary
    is also all that Codex and LangChain show.
    """
    return _REASONING if isinstance(reasoning, dict) and not reasoning.get("summary") else _SUMMARY


def _settings(reading: Reading) -> Json:
    """The request's settings, which a response repeats. pydantic serialises them, as orjson refuses huge integers."""
    sent, chat, choice = reading.sent, reading.chat, reading.sent.tool_choice
    text_format = sent.text.format if sent.text.format.type == "json_schema" else {"type": sent.text.format.type}
    settings = {
        "model": chat.model,
        "instructions": sent.instructions,
        "tools": reading.toolbox.shown,
        "tool_choice": choice.type if isinstance(choice, ChoiceWord) else choice.model_dump(exclude_none=True),
        "parallel_tool_calls": chat.parallel_tool_calls,
        "text": {"format": text_format},
        "reasoning": {"effort": chat.wanted_thinking({}, {}).effort, "summary": None},
        "temperature": 1,  # until `begin`, when the model's defaults have been applied
        "top_p": 1,
        "presence_penalty": chat.presence_penalty,
        "frequency_penalty": chat.frequency_penalty,
        "top_logprobs": 0,
        "max_output_tokens": sent.max_output_tokens,
        "max_tool_calls": sent.max_tool_calls,
        "truncation": "disabled",
        "store": False,
        "background": False,
        "previous_response_id": None,
        "service_tier": "default",
        "metadata": sent.metadata,
        "prompt_cache_key": sent.prompt_cache_key,
        "safety_identifier": sent.safety_identifier,
    }
    return {
        name: orjson.Fragment(to_json(value, by_alias=True, inf_nan_mode="null")) for name, value in settings.items()
    }
