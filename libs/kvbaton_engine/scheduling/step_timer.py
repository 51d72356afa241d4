"""How long the next step may take, for the latency targets to hold.

`tpot`, the time per output token, is a mean over an answer. So steps may be longer while every stream is ahead of that
pace, and must be shorter while one is behind. Each stream's lead is measured by the clock, which corrects for errors in
the predicted costs.
"""

from collections.abc import Container, Sequence
from time import monotonic
from typing import NamedTuple

from kvbaton.config import LatencyTargets
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.step_costs import StepCosts
from kvbaton_engine.scheduling.targets import Targets, resolve_targets
from kvbaton_engine.scheduling.time_limit import TimeLimit

AIM = 0.9  # aim for this share of each target, to leave a margin for prediction errors
# A lead is spent, or a lag made up, over this many steps. Fewer would overshoot, as a step is planned one ahead.
SETTLING_STEPS = 4
STEPS_PER_PAUSE = 2  # a new stream waits for the step that is running, and then for its own
STEPS_PER_FIRST_TOKEN = 4  # a short prompt waits for the two steps in flight, and then for its own
# The time limit of a ctx step is at least this many times its quickest step. Every step reads all the weights, so
# shorter steps would only delay first tokens.
READS_PER_PREFILL = 4


class _Stream(NamedTuple):
    last_token: float  # by the clock
    lead: float  # seconds by which it is ahead of `tpot`; negative if it is behind


class StepTimer:
    def __init__(self, wanted: LatencyTargets, costs: StepCosts, decodes: bool, stages: int = 1) -> None:
        """`decodes` is false on a worker whose answers leave it at their first token."""
        self._wanted = wanted
        self._costs = costs
        self._decodes = decodes
        self._stages = stages
        self._streams: dict[Answer, _Stream] = {}

    @property
    def targets(self) -> Targets:
        return resolve_targets(self._wanted, self._costs.quickest)

    def step_seconds(self) -> float:
        ttft, tpot, max_pause = (AIM * target / self._stages for target in self.targets)
        if not self._decodes:
            return max(ttft / STEPS_PER_FIRST_TOKEN, READS_PER_PREFILL * self._costs.quickest_of_any)
        longest = max_pause / STEPS_PER_PAUSE
        if not self._streams:
            return longest
        lead = min(stream.lead for stream in self._streams.values()) / self._stages
        return min(longest, tpot + lead / SETTLING_STEPS)

    def limit(self) -> TimeLimit | None:
        """The time limit for the next step. None until a step has been measured."""
        costs = self._costs
        return TimeLimit(self.step_seconds(), costs) if costs.token_seconds or costs.quickest else None

    def start(self, answer: Answer) -> None:
        """Starts timing a stream whose first token has just come from another worker."""
        self._streams[answer] = _Stream(monotonic(), 0)

    def retire(self, chunks: Sequence[Chunk], running: Container[Answer]) -> None:
        """Updates each stream's lead after a step. `running` has the answers that are still in the batch."""
        now, tpot, streams = monotonic(), AIM * self.targets.tpot, self._streams
        for chunk in chunks:
            if chunk.outcome.late_masks:  # shorter steps would not help it
                streams.pop(chunk.answer, None)
            elif update := chunk.outcome.update:
                last = streams.get(chunk.answer)
                lead = last.lead + len(update.tokens) * tpot - (now - last.last_token) if last else 0
                streams[chunk.answer] = _Stream(now, max(lead, -SETTLING_STEPS * tpot))
        self._streams = {answer: stream for answer, stream in streams.items() if answer in running}
