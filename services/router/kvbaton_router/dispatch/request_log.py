"""All that the router reports about one request: its spans, its part of the metrics, and one line in the log.

Tokens are counted after the journal has dropped repeats, so a token that two workers made counts once.
"""

import logging
import math
import re
from collections import defaultdict
from itertools import product
from time import monotonic
from typing import Any, Literal, Self

from grpc import StatusCode
from prometheus_client import Counter, Gauge, Histogram

from kvbaton.errors import RequestError
from kvbaton.telemetry import tracing
from kvbaton.telemetry.metrics import SECONDS, TokenHistogram
from kvbaton.telemetry.span import NO_SPAN, Carrier, Span
from kvbaton.v1.common_pb2 import FinishReason, Usage
from kvbaton.v1.job_pb2 import Job, Update
from kvbaton_router.output.deltas import Delta
from kvbaton_router.request.planner import Plan
from kvbaton_router.workers.fleet import Fleet
from kvbaton_router.workers.link import Link
from kvbaton_router.workers.placement import REASONS, Placement

log = logging.getLogger(__name__)

# Why a job moved: an error, its worker's drain, or a trial (its own has ended, or another job's has evicted it).
FailoverCause = RequestError | Literal["drain", "trial"]

PHASES = ("prepare", "route", "queue", "prefill", "handoff", "decode", "failover")
_OWN_PHASES = ("prepare", "route", "failover")  # the workers make the spans of the other phases
_OUTCOMES = {  # by an error's status; any other status is "failed"
    StatusCode.INVALID_ARGUMENT: "refused",
    StatusCode.NOT_FOUND: "refused",
    StatusCode.UNAUTHENTICATED: "refused",
    StatusCode.PERMISSION_DENIED: "refused",
    StatusCode.RESOURCE_EXHAUSTED: "overloaded",
}

_REQUESTS = Counter("kvbaton_requests", "Requests that have ended.", ["api", "outcome"])
_IN_FLIGHT = Gauge("kvbaton_requests_in_flight", "Requests that have not ended.")
_DURATION = Histogram("kvbaton_request_duration_seconds", "The whole of a completed request.", buckets=SECONDS)
_PHASE = Histogram("kvbaton_request_phase_seconds", "A request's time in one phase.", ["phase"], buckets=SECONDS)
_FIRST_TOKEN = Histogram("kvbaton_time_to_first_token_seconds", "From arrival to the first token.", buckets=SECONDS)
_NEXT_TOKEN = TokenHistogram(
    "kvbaton_inter_token_latency_seconds",
    "The time that each later token took. Tokens that come together share it.",
    (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0),
)
_PROMPT_TOKENS = Counter("kvbaton_prompt_tokens", "Prompt tokens, as in the usage of ended requests.")
_CACHED_TOKENS = Counter("kvbaton_cached_tokens", "Prompt tokens that the prefilling worker had cached.")
_COMPLETION_TOKENS = Counter("kvbaton_completion_tokens", "Output tokens, as in the usage of ended requests.")
_FAILOVERS = Counter("kvbaton_failovers", "Times that a prompt was moved to other workers.", ["reason"])
_PREFILLS = Counter("kvbaton_prefills", "Prompts sent to be prefilled: where, and why there.", ["place", "reason"])
_READY = Gauge("kvbaton_ready_workers", "Workers that this router would give a job to.", ["role"])

# Each series starts at 0, since Prometheus sees no increase in one that first appears at 1.
for _labels in product(("http", "grpc"), ("completed", "aborted", "refused", "overloaded", "failed")):
    _REQUESTS.labels(*_labels)
for _reason in ("fault", "drain", "trial"):
    _FAILOVERS.labels(_reason)
for _place, _reasons in REASONS.items():
    for _reason in _reasons:
        _PREFILLS.labels(_place, _reason)


def count_workers(fleet: Fleet) -> None:
    _READY.labels("ctx").set_function(lambda: len(fleet.ctxs()))
    _READY.labels("gen").set_function(lambda: len(fleet.gens()))


class RequestLog:
    """Records one request's progress, and reports it when the `with` block ends.

    A request is in one phase at a time, so the phases add up to its duration.
    """

    def __init__(self, request_id: str = "", api: str = "", caller: Carrier | None = None, route: str = "") -> None:
        self.id = request_id
        self._api = api
        self._route = route  # the HTTP route; empty for gRPC
        self._span = tracing.root("generate", caller or {})
        self._trace_id = _trace_id(self._span.carrier() or caller or {})
        self._began = self._since = monotonic()
        self._phase, self._phase_span = "prepare", self._span.child("prepare")
        self._seconds: dict[str, float] = defaultdict(float)
        self.size = 0  # of the body, in bytes, once it has been read
        self._plan: Plan | None = None
        self._attempts: dict[str, Span] = {}  # by job id
        self._workers: dict[str, None] = {}  # the ids of the workers that it ran on, in order
        self._prefills: dict[str, None] = {}  # where each prompt was prefilled, and why, in order
        self._failovers = 0
        self._first_token_s: float | None = None
        self._last_tokens: dict[int, float] = {}  # the time of each choice's last token
        self._finish_reasons: list[str] = []
        self._usage = Usage()
        self._fingerprint: str | None = None
        self._error: RequestError | None = None

    def __enter__(self) -> Self:
        _IN_FLIGHT.inc()
        return self

    def __exit__(self, *exception: object) -> None:
        _IN_FLIGHT.dec()
        self._enter_phase("")
        outcome = self._outcome()
        self._count(outcome)
        self._end_span(outcome)
        log.info("request", extra={"fields": _without_empty(self._fields(outcome))})

    def planned(self, plan: Plan, operation: str, stream: bool) -> None:
        self._plan = plan
        self._enter_phase("route")
        sampling = plan.jobs[0].sampling
        self._span.rename(f"{operation} {plan.model}")
        self._span.note(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.request.model": plan.model,
                "gen_ai.request.stream": stream,
                "gen_ai.request.choice.count": plan.n,
                "gen_ai.request.max_tokens": plan.jobs[0].stop.max_tokens,
                "gen_ai.request.temperature": sampling.temperature,
                "gen_ai.request.top_p": sampling.top_p,
                "gen_ai.request.seed": (plan.seed + 2**63) % 2**64 - 2**63,  # the same seed, as an int64
            }
        )

    def attempt_started(self, job: Job) -> None:
        """Starts the attempt's span, and writes its trace context into the job."""
        if self._phase == "route":
            self._enter_phase("prefill")
        span = self._attempts[job.id] = self._span.child("attempt", "client")
        job.trace.update(span.carrier())

    def placed(self, job: Job, place: str, placement: Placement) -> None:
        """Records where the attempt is prefilled, and why. `place` is "ctx" or "gen"."""
        _PREFILLS.labels(place, placement.reason).inc()
        self._prefills[f"{place}:{placement.reason}"] = None
        self._attempts[job.id].note(
            {
                "kvbaton.prefill.place": place,
                "kvbaton.prefill.reason": placement.reason,
                "kvbaton.prefill.ctx_seconds": placement.ctx_seconds,
                "kvbaton.prefill.gen_seconds": None if placement.gen_seconds == math.inf else placement.gen_seconds,
            }
        )

    def tokens_received(self, link: Link, update: Update) -> None:
        """Moves to the handoff or the decode phase when a worker sends tokens, even ones that repeat another's."""
        if self._phase != "decode":
            phase = "handoff" if link.role == "ctx" and not update.finish_reason else "decode"
            if phase != self._phase:
                self._enter_phase(phase, update.queue_seconds)

    def failed_over(self, job: Job, cause: FailoverCause) -> None:
        """The job's attempt is about to be stopped, and another started."""
        self._failovers += 1
        reason = "fault" if isinstance(cause, RequestError) else cause
        _FAILOVERS.labels(reason).inc()
        if self._phase != "failover":
            self._enter_phase("failover")
        self._phase_span.note({"kvbaton.failover.reason": reason})
        if isinstance(cause, RequestError):
            self._attempts[job.id].fail(cause.status.name, cause.message)

    def attempt_ended(self, job: Job, *links: Link | None) -> None:
        span = self._attempts.pop(job.id)
        for link in filter(None, links):
            self._workers[link.id] = None
            span.note({f"kvbaton.{link.role}.id": link.id, f"kvbaton.{link.role}.address": link.address})
        span.end()

    def relayed(self, delta: Delta) -> None:
        """Records the latency and the finish reason of a delta that goes to the client. This runs for every token."""
        now, last = monotonic(), self._last_tokens.get(delta.index)
        self._last_tokens[delta.index] = now
        if last is not None:
            _NEXT_TOKEN.share(now - last, len(delta.tokens) or 1)
        elif self._first_token_s is None:
            self._first_token_s = now - self._began
            _FIRST_TOKEN.observe(self._first_token_s)
        if delta.finish_reason:
            self._finish_reasons.append(FinishReason.Name(delta.finish_reason).removeprefix("FINISH_REASON_").lower())

    def answered(self, usage: Usage, fingerprint: str) -> None:
        """Called when a request that has produced output ends, whether or not it was completed."""
        self._usage, self._fingerprint = usage, fingerprint

    def failed(self, error: RequestError) -> None:
        self._error = error

    def _enter_phase(self, phase: str, queued_s: float = 0.0) -> None:
        """Ends the current phase and begins `phase`. `queued_s` of the ending phase is counted as time in a queue."""
        now = monotonic()
        queued_s = min(queued_s, now - self._since)
        if queued_s:
            self._seconds["queue"] += queued_s
        self._seconds[self._phase] += now - self._since - queued_s
        self._phase_span.end()
        self._phase, self._since = phase, now
        self._phase_span = self._span.child(phase) if phase in _OWN_PHASES else NO_SPAN

    def _outcome(self) -> str:
        if self._error:
            return _OUTCOMES.get(self._error.status, "failed")
        whole = self._plan and len(self._finish_reasons) == len(self._plan.jobs) * self._plan.n
        return "completed" if whole else "aborted"

    def _count(self, outcome: str) -> None:
        _REQUESTS.labels(self._api, outcome).inc()
        _PROMPT_TOKENS.inc(self._usage.prompt_tokens)
        _CACHED_TOKENS.inc(self._usage.cached_tokens)
        _COMPLETION_TOKENS.inc(self._usage.completion_tokens)
        if outcome == "completed":
            _DURATION.observe(self._since - self._began)
        for phase, seconds in self._seconds.items():
            _PHASE.labels(phase).observe(seconds)

    def _end_span(self, outcome: str) -> None:
        if error := self._error:
            self._span.fail(error.status.name, _message(error) or error.code)
        if self._plan and self._fingerprint:
            self._span.note(
                {
                    "gen_ai.response.model": self._plan.model,
                    "gen_ai.response.finish_reasons": self._finish_reasons,
                    "gen_ai.response.time_to_first_chunk": self._first_token_s,
                    "gen_ai.usage.input_tokens": self._usage.prompt_tokens,
                    "gen_ai.usage.cache_read.input_tokens": self._usage.cached_tokens,
                    "gen_ai.usage.output_tokens": self._usage.completion_tokens,
                    "kvbaton.draft_tokens.proposed": self._usage.draft_tokens_proposed,
                    "kvbaton.draft_tokens.accepted": self._usage.draft_tokens_accepted,
                    "kvbaton.fingerprint": self._fingerprint,
                }
            )
        self._span.note(
            {
                "gen_ai.provider.name": "kvbaton",
                "kvbaton.request.id": self.id,
                "kvbaton.api": self._api,
                "http.route": self._route or None,
                "kvbaton.outcome": outcome,
            }
        )
        self._span.end()

    def _fields(self, outcome: str) -> dict[str, Any]:
        fields: dict[str, Any] = {"request_id": self.id, "trace_id": self._trace_id, "api": self._api}
        fields |= {"route": self._route, "outcome": outcome}
        if error := self._error:
            fields |= {"status": error.status.name, "code": error.code, "param": error.param[:200]}
            fields["error"] = _message(error)
        if plan := self._plan:
            fields |= {
                "model": plan.model,
                "prompt_tokens": sum(len(job.prompt) for job in plan.jobs),
                "cached_tokens": self._usage.cached_tokens,
                "completion_tokens": self._usage.completion_tokens,
                "draft_tokens_proposed": self._usage.draft_tokens_proposed,
                "draft_tokens_accepted": self._usage.draft_tokens_accepted,
                "finish_reasons": sorted(set(self._finish_reasons)),
                "workers": list(self._workers),
                "prefill": list(self._prefills),
                "failovers": self._failovers,
                "seed": plan.seed,
                "fingerprint": self._fingerprint,
            }
        times = {"total": self._since - self._began, "first_token": self._first_token_s}
        times |= {phase: self._seconds.get(phase) for phase in PHASES}
        return fields | {f"{name}_ms": round(1000 * seconds, 1) for name, seconds in _without_empty(times).items()}


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, "", [])}


def _message(error: RequestError) -> str:
    """The error's message for logs and traces. It is empty for a refusal, which may quote the client's prompt."""
    return "" if _OUTCOMES.get(error.status) == "refused" else error.message


def _trace_id(carrier: Carrier) -> str:
    found = re.match(r"[0-9a-f]{2}-([0-9a-f]{32})-", carrier.get("traceparent", ""))
    return found[1] if found else ""
