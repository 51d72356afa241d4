"""Measures a written head on the engine that will serve it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvbaton.config import SpeculativeConfig
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.training.heads.base import DRAFTS
from kvbaton_engine.training.target import Target

ANSWER_TOKENS = 128


@dataclass
class Acceptance:
    prompts: int
    gains: list[int] = field(default_factory=list)  # the tokens from each step of an answer, after its first

    def __str__(self) -> str:
        if not (steps := len(self.gains)):
            return "Acceptance is unknown: each held-out prompt was answered in one token."
        reached = ", ".join(f"{sum(gain > count for gain in self.gains) / steps:.0%}" for count in range(1, DRAFTS + 1))
        prompts = f"{self.prompts} held-out prompt{'s' * (self.prompts > 1)}"
        return (
            f"On {prompts}, greedy, with {DRAFTS} drafts: {sum(self.gains) / steps:.2f} tokens a "
            f"step over {steps} steps. At least 1, 2, 3 drafts were accepted in {reached} of them."
        )


def measure(
    model: Path, decoding_type: str, head: Path, prompts: Sequence[list[int]], keep_going: Callable[[], bool]
) -> Acceptance:
    config = SpeculativeConfig.model_validate(
        {"decoding_type": decoding_type, "speculative_model": str(head), "max_draft_len": DRAFTS, "adaptive": False}
    )
    target, result = Target(model, config), Acceptance(len(prompts))

    async def ask(prompt: list[int]) -> None:
        await target.complete(prompt, ANSWER_TOKENS)

    def count(chunks: list[Chunk]) -> bool:
        result.gains += [len(update.tokens) for chunk in chunks if (update := chunk.outcome.update) and update.offset]
        return keep_going() or not result.gains

    target.run([ask(prompt) for prompt in prompts], count)
    return result
