"""How many rows of prompts fit in a step that should last a given time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.model.prefill_work import tokens_within
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.step_costs import StepCosts

# Even if the decodes alone miss their targets, prompts get this share of the decodes' time, and at least this many
# rows.
LEAST_SHARE, LEAST_ROWS = 0.25, 16
# Until a prompt has been timed, this many of its tokens are taken to cost as much as a decode step, as on a CPU.
TOKENS_PER_STEP = 16


@dataclass(frozen=True)
class TimeLimit:
    seconds: float
    costs: StepCosts

    def prompt_rows(self, chunks: Sequence[Chunk], start: int) -> int:
        """How many tokens of a prompt, from `start` on, may join these chunks. 0 if the step is full."""
        costs = self.costs
        rows, work = costs.weigh(chunks)
        decodes = costs.decode_seconds(rows)
        price = costs.token_seconds or costs.quickest / TOKENS_PER_STEP
        spare = max(self.seconds - decodes, LEAST_SHARE * decodes) / price - work
        return max(LEAST_ROWS, math.ceil(tokens_within(spare, start, costs.doubling_position))) if spare > 0 else 0
