"""What this worker's steps cost, as measured: a curve for the rows that decode, plus a price for the work of prompts.

The runner records each step, on the compute thread. The costs decide the lengths of steps and of drafts, and are
reported to routers.
"""

from collections.abc import Sequence

from kvbaton.model.prefill_work import prefill_work
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.cost_curve import CostCurve

PROMPT_STEPS_KEPT = 8
# The price of prompt work is forgotten after this many steps without a prompt. Otherwise a price that was too high
# could keep prompts away, and so never be corrected.
PRICE_LASTS = 1000


class StepCosts:
    def __init__(self, doubling_position: int) -> None:
        self.doubling_position = doubling_position
        self.decodes = CostCurve()  # the cost of a step that has no prompt, by its number of rows
        self.quickest = 0.0  # seconds of the quickest such step, about the time to read the weights; 0 until measured
        self.quickest_of_any = 0.0  # the same, among all steps, for a worker that never decodes
        self.token_seconds = 0.0  # seconds for one unit of `prefill_work`; 0 if it is not known
        self._prompt_steps: list[tuple[float, float]] = []  # recent steps' prompt work, and the seconds that it added
        self._price_age = 0

    def observe(self, chunks: Sequence[Chunk], seconds: float) -> None:
        rows, work = self.weigh(chunks)
        self.quickest_of_any = min(self.quickest_of_any or seconds, seconds)
        if work:
            self._observe_prompts(rows, work, seconds)
        elif rows:
            self.decodes.observe(rows, seconds)
            self.quickest = min(self.quickest or seconds, seconds)
            self._price_age += 1
            if self._price_age > PRICE_LASTS:
                self._prompt_steps, self.token_seconds = [], 0.0

    def weigh(self, chunks: Sequence[Chunk]) -> tuple[int, float]:
        """The rows of a step's decodes, with their drafts, and the work of its prompts."""
        rows = sum(1 + len(chunk.drafts) for chunk in chunks if not chunk.prefills)
        return rows, sum(prefill_work(c.start, c.end, self.doubling_position) for c in chunks if c.prefills)

    def decode_seconds(self, rows: int) -> float:
        """The cost of a step's decodes. It is at least that of one row, since every step reads the weights."""
        return float(self.decodes.at([max(1, rows)])[0])

    def _observe_prompts(self, rows: int, work: float, seconds: float) -> None:
        # A few prompt rows add almost no time to a decode step, which would make the price far too low. So charge them
        # at least half of their proportional share of the step.
        added = max(seconds - self.decode_seconds(rows), seconds * work / (work + rows) / 2)
        self._prompt_steps = steps = [*self._prompt_steps, (work, added)][-PROMPT_STEPS_KEPT:]
        self.token_seconds = sum(added for _, added in steps) / sum(work for work, _ in steps)
        self._price_age = 0
