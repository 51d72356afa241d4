"""Computes the figures for one load from its responses."""

import re
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kvbaton.bench.load import Load
from kvbaton.bench.stream import TimedResponse


@dataclass(frozen=True)
class Limits:
    """What a request must stay within to count towards goodput."""

    ttft_ms: float
    tpot_ms: float
    pause_ms: float
    share: float  # the share of a load's requests that must meet the limits for it to count as sustained

    def admit(self, response: TimedResponse) -> bool:
        return (
            not response.failure
            and response.first_token * 1000 <= self.ttft_ms
            and (response.per_token or 0) * 1000 <= self.tpot_ms
            and (response.longest_pause or 0) * 1000 <= self.pause_ms
        )


@dataclass(frozen=True)
class Result:
    load: Load
    responses: list[TimedResponse]
    limits: Limits

    @cached_property
    def whole(self) -> list[TimedResponse]:
        return [response for response in self.responses if not response.failure]

    @cached_property
    def samples_ms(self) -> dict[str, list[float]]:
        seconds: dict[str, list[float | None]] = {
            "ttft_ms": [response.first_token for response in self.whole],
            "itl_ms": [gap for response in self.whole for gap in response.gaps],
            "tpot_ms": [response.per_token for response in self.whole],
            "pause_ms": [response.longest_pause for response in self.whole],
            "latency_ms": [response.latency for response in self.whole],
        }
        return {name: [s * 1000 for s in values if s is not None] for name, values in seconds.items()}

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The figures, as they go into the JSON report. One that could not be measured is None."""
        seconds = max(response.ended for response in self.responses)
        kept = sum(map(self.limits.admit, self.responses))
        prompt_tokens = _total([response.prompt_tokens for response in self.whole])
        output_tokens = sum(response.tokens for response in self.whole)
        return asdict(self.load) | {
            "requests": len(self.responses),
            "failed": len(self.responses) - len(self.whole),
            "seconds": seconds,
            "prompt_tokens": prompt_tokens,
            "cached_tokens": _total([response.cached_tokens for response in self.whole]),
            "output_tokens": output_tokens,
            "requests_per_s": len(self.whole) / seconds,
            "prompt_tokens_per_s": None if prompt_tokens is None else prompt_tokens / seconds,
            "output_tokens_per_s": output_tokens / seconds,
            "share_within_limits": kept / len(self.responses),
            "goodput_per_s": kept / seconds,
            **{name: _spread(values) for name, values in self.samples_ms.items()},
            "worst_send_delay_ms": max(response.sent - response.due for response in self.responses) * 1000,
            "failures": self._failures(),
        }

    def _failures(self) -> list[dict[str, Any]]:
        """The causes of failure, the commonest first. Those that differ only in a count or an id are grouped."""
        kinds: dict[tuple[str, str], list[str]] = {}
        for response in self.responses:
            if response.failure:
                kind, _, detail = response.failure.partition(":")
                kinds.setdefault((kind, re.sub(r"\w*\d\w*", "", detail)), []).append(response.failure)
        return [{"count": len(cases), "cause": cases[0]} for cases in sorted(kinds.values(), key=len, reverse=True)]


def sustained_rate(results: list[Result]) -> float | None:
    """The highest rate at which enough requests stayed within the limits, as they did at every lower one."""
    best = None
    for result in sorted(results, key=lambda result: result.load.rate or 0):
        if result.figures["share_within_limits"] < result.limits.share:
            break
        best = result.load.rate
    return best


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    return {"mean": sum(values) / len(values), "p50": p50, "p90": p90, "p99": p99, "max": max(values)}
