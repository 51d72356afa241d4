"""An answer that is not streamed, and so is held in memory until its end."""

from collections.abc import Iterator
from dataclasses import replace

from kvbaton.errors import InvalidRequest
from kvbaton.v1.job_pb2 import Update
from kvbaton_router.api.blocks import Block
from kvbaton_router.output.deltas import Call, Delta
from kvbaton_router.pipeline import Generation
from kvbaton_router.request import limits


async def whole_choices(generation: Generation) -> Iterator[Delta]:
    """Collects each choice into one Delta. The size limits apply to what is generated, and not to max_tokens."""
    job, tokens, chars = generation.plan.jobs[0], 0, 0
    choices: dict[int, _Choice] = {}
    async for delta in generation:
        if delta.first:
            choices[delta.index] = _Choice(delta)
        tokens += len(delta.prompt) * (1 + job.prompt_top_logprobs) + len(delta.tokens) * (1 + job.top_logprobs)
        chars += choices[delta.index].add(delta)
        if tokens > limits.HELD_TOKENS:
            raise _too_long(f"{limits.HELD_TOKENS} tokens and logprobs")
        if chars > limits.HELD_CHARS:
            raise _too_long(f"{limits.HELD_CHARS} characters")
    return (choices.pop(index).folded() for index in sorted(choices))


class _Choice:
    """Accumulates a choice by copying from its deltas. A kept Delta would keep the worker's whole message alive."""

    def __init__(self, first: Delta) -> None:
        self._first = self._last = first
        self._tokens = Update().tokens
        self._blocks: list[Block] = []

    def add(self, delta: Delta) -> int:
        """Adds the delta, and returns how many characters it held."""
        self._last = delta
        self._tokens.extend(delta.tokens)
        chars = 0
        for piece in delta.pieces:
            if not (self._blocks and self._blocks[-1].takes(piece)):
                self._blocks.append(Block(piece))
            chars += len(self._blocks[-1].add(piece)) + (len(piece.name) if isinstance(piece, Call) else 0)
        return chars

    def folded(self) -> Delta:
        return replace(
            self._first,
            tokens=self._tokens,
            usage=self._last.usage,
            finish_reason=self._last.finish_reason,
            pieces=[block.as_one_piece() for block in self._blocks],
            stop_string=self._last.stop_string,
            reasoning_tokens=self._last.reasoning_tokens,
        )


def _too_long(limit: str) -> InvalidRequest:
    return InvalidRequest(f"the answer has passed {limit}: stream it, or ask for less", param="stream")
