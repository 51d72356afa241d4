"""The latencies that a worker aims for: those that the config gives, and for the rest, what follows from its steps."""

from typing import NamedTuple

from kvbaton.config import LatencyTargets

# Every step reads all the weights. At this many times that, a step spends most of its time on useful rows.
STEPS_PER_TOKEN = 6
LEAST_TPOT_S = 0.05  # faster than anyone reads, so no throughput is given up to beat it unasked
TOKENS_PER_PAUSE = 4
TOKENS_PER_FIRST_TOKEN = 40


class Targets(NamedTuple):
    """In seconds."""

    ttft: float
    tpot: float
    max_pause: float


def resolve_targets(wanted: LatencyTargets, quickest_step: float) -> Targets:
    def seconds(ms: float | None, otherwise: float) -> float:
        return ms / 1000 if ms else otherwise

    tpot = seconds(wanted.tpot_ms, max(LEAST_TPOT_S, STEPS_PER_TOKEN * quickest_step))
    ttft = seconds(wanted.ttft_ms, TOKENS_PER_FIRST_TOKEN * tpot)
    return Targets(ttft, tpot, seconds(wanted.max_pause_ms, TOKENS_PER_PAUSE * tpot))
