"""A worker's latency targets. Those that the config leaves out are derived from the worker's quickest step."""

from typing import NamedTuple

from kvbaton.config import LatencyTargets

# The default `tpot`, as a multiple of the quickest step. That step is mostly the time to read the weights, so one this
# much longer spends most of its time on useful rows.
STEPS_PER_TOKEN = 6
LEAST_TPOT_S = 0.05  # the lowest default: it is faster than anyone reads, so less would only cost throughput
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
