"""An answer that is not streamed, and so is held in memory until its end."""

from kvbaton.errors import InvalidRequest
from kvbaton_router import limits
from kvbaton_router.deltas import Delta, fold
from kvbaton_router.pipeline import Generation


async def whole_choices(generation: Generation) -> list[Delta]:
    """Tokens are counted as they come, since most answers end far short of max_tokens."""
    plan, held = generation.plan, 0
    choices: list[list[Delta]] = [[] for _ in range(len(plan.jobs) * plan.n)]
    async for delta in generation:
        held += (len(delta.prompt) + len(delta.tokens)) * (1 + plan.jobs[0].top_logprobs)
        if held > limits.HELD_TOKENS:
            message = f"the answer has passed {limits.HELD_TOKENS} tokens and logprobs: stream it, or ask for less"
            raise InvalidRequest(message, param="stream")
        choices[delta.index].append(delta)
    return [fold(deltas) for deltas in choices]
