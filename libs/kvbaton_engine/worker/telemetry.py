"""A worker's telemetry: spans for each job, and metrics that are read from its status at each scrape."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import get_args

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvbaton.config import WorkerConfig
from kvbaton.telemetry import tracing
from kvbaton.telemetry.metrics import SECONDS
from kvbaton.telemetry.span import NO_SPAN, Attributes
from kvbaton.v1.job_pb2 import Job, Update
from kvbaton.v1.transfer_pb2 import Transport
from kvbaton.v1.worker_pb2 import WORKER_STATE_READY, Outlook, WorkerStatus
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.worker.fetch.source import Fetched, Origin

_QUEUE = Histogram("kvbaton_queue_time_seconds", "A job's wait for blocks and a batch.", ["role"], buckets=SECONDS)
_ORIGINS = Counter("kvbaton_prompt_kv_tokens", "Prompt tokens, by where their KV came from.", ["role", "origin"])
_COUNTERS = {  # by the field of `Counters`
    "prompt_tokens_computed": ("computed_prompt_tokens", "Prefill work, recomputation included."),
    "tokens_generated": ("generated_tokens", "Tokens sampled, whether or not they reached a client."),
    "preemptions": ("preemptions", "Answers that lost their blocks to an older one."),
    "handoffs_failed": ("handoff_failures", "Handoffs that failed, so that gen computed the prompt itself."),
    "fetches_failed": ("fetch_failures", "Fetches from a peer or a tier that failed, or were too slow."),
    "tier_bytes_written": ("tier_written_bytes", "KV that was copied to the host's or the disk's tier."),
    "tier_writes_failed": ("tier_write_failures", "Batches of blocks that a tier did not take in full."),
    "handoff_draft_tokens": ("handoff_draft_tokens", "Drafts that arrived from ctx."),
    "draft_tokens_proposed": ("proposed_draft_tokens", "Drafts that were verified."),
    "draft_tokens_accepted": ("accepted_draft_tokens", "Drafts that became part of an answer."),
}


class JobPhaseTracer:
    """Makes a span for each phase of a job on this worker. It follows only the job's first choice here."""

    def __init__(self, job: Job, role: str, answers: Sequence[Answer]) -> None:
        self.awaits_token = True
        self._job = job
        self._role = role
        self._answers = answers  # the ticket's own list, which grows as choices arrive
        self._phase, self._since, self._span = "", 0.0, NO_SPAN
        self._queued_s = 0.0  # queue time that has not yet been reported to the router
        self._fetched: Fetched | None = []  # None once the origins of its prompt's KV have been counted

    def on_move(self, answer: Answer, phase: str) -> None:
        """`phase` is "queue", "prefill" or "pull". A pull gets no span here, since the handoff has its own."""
        if answer is self._answers[0]:
            self.awaits_token = True
            self._enter(phase, traced=phase != "pull")

    def on_fetched(self, answer: Answer, fetched: Fetched) -> None:
        if answer is self._answers[0]:
            self._fetched = fetched

    def on_admitted(self, answer: Answer, start: int) -> None:
        """Counts where the prompt's KV came from, for a prefill that begins at `start`.

        A preempted one is not counted again.
        """
        if answer is not self._answers[0] or self._fetched is None:
            return
        tokens: dict[Origin, int] = dict.fromkeys(get_args(Origin), 0)
        tokens["computed"] = len(answer.tokens) - start
        for origin, positions in reversed(self._fetched):  # some may have been evicted since
            count = len(range(positions.start, min(positions.stop, start)))
            tokens[origin] += count
            start -= count
        tokens["local"], self._fetched = start, None
        for origin, count in tokens.items():
            _ORIGINS.labels(self._role, origin).inc(count)
        self._span.note({f"kvbaton.kv_tokens.{origin}": count for origin, count in tokens.items()})

    def on_update(self, update: Update) -> None:
        """The first token after a wait begins the decode phase, and its update carries the time spent queued."""
        if self._answers and update.choice == self._answers[0].index and update.HasField("usage"):
            self.awaits_token, self._fetched = False, None
            self._enter("decode", traced=self._role == "gen")
            update.queue_seconds, self._queued_s = self._queued_s, 0.0

    def end(self) -> None:
        self._enter("", traced=False)

    def _enter(self, phase: str, traced: bool) -> None:
        now = monotonic()
        if self._phase == "queue":
            self._queued_s += now - self._since
            _QUEUE.labels(self._role).observe(now - self._since)
        if self._span is not NO_SPAN:
            self._span.note(self._attributes())
            self._span.end()
        self._phase, self._since = phase, now
        self._span = tracing.begin(phase, self._job.trace) if traced else NO_SPAN

    def _attributes(self) -> Attributes:
        if self._phase == "decode":
            return {
                "kvbaton.output_tokens": sum(answer.output_length for answer in self._answers),
                "kvbaton.draft_tokens.proposed": sum(answer.drafts_proposed for answer in self._answers),
                "kvbaton.draft_tokens.accepted": sum(answer.drafts_accepted for answer in self._answers),
            }
        first = self._answers[0]
        cached = first.cached_tokens if self._phase == "prefill" else None
        return {"kvbaton.prompt_tokens": first.prompt_length, "kvbaton.cached_tokens": cached}


def start_counts(role: str) -> None:
    """Each series starts at 0, since Prometheus sees no increase in one that first appears at 1."""
    for origin in get_args(Origin):
        _ORIGINS.labels(role, origin)


def read_metrics(role: str, config: WorkerConfig, status: WorkerStatus, queued_tokens: int) -> Iterator[Metric]:
    gauge = partial(_gauge, role)
    yield gauge("worker_ready", "Whether the worker takes new jobs.", status.state == WORKER_STATE_READY)
    if not status.blocks_total:  # it is still loading
        return
    yield gauge("requests_waiting", "Choices that wait for blocks, a batch or their KV.", status.requests_waiting)
    yield gauge("requests_running", "Choices that are being computed.", status.requests_running)
    yield gauge("queued_prompt_tokens", "Prompt tokens that are still to be computed here.", queued_tokens)
    yield gauge("kv_blocks", "The size of the KV pool.", status.blocks_total)
    yield gauge("kv_blocks_in_use", "Blocks that are held, not merely cached.", status.blocks_in_use)
    yield gauge("kv_pool_usage_ratio", "The share of blocks in use, in the fullest cache group.", status.fullness)
    transport = Transport.Name(status.transport).removeprefix("TRANSPORT_").lower()
    configured = "grpc" if config.cache_transceiver_config.backend == "GRPC" else "nixl"
    yield gauge("transport_info", "What last carried KV here.", 1, transport=transport, configured=configured)
    for field, (name, meaning) in _COUNTERS.items():
        counter = CounterMetricFamily(f"kvbaton_{name}", meaning, labels=["role"])
        counter.add_metric([role], getattr(status.counters, field))
        yield counter


def outlook_metrics(role: str, outlook: Outlook) -> Iterator[Metric]:
    gauge = partial(_gauge, role)
    yield gauge("ttft_target_seconds", "The target for the time to a first token.", outlook.ttft_seconds)
    yield gauge("tpot_target_seconds", "The target for an answer's mean time for each token.", outlook.tpot_seconds)
    yield gauge("max_pause_target_seconds", "The target for an answer's longest pause.", outlook.max_pause_seconds)
    yield gauge("decode_step_seconds", "The measured cost of a decode step of its batch.", outlook.step_seconds)
    yield gauge("prompt_token_seconds", "The measured cost of a prompt's first token.", outlook.token_seconds)
    yield gauge("slack_ratio", "The share of its time that more prompts could take.", outlook.slack)


def expert_metric(role: str, load: Mapping[int, Sequence[int]]) -> Metric:
    """`load` has, for each layer with experts, the tokens that have been routed to each."""
    labels = ["role", "layer", "expert"]
    counter = CounterMetricFamily("kvbaton_expert_tokens", "Tokens routed to an expert.", labels=labels)
    for layer, counts in sorted(load.items()):
        for expert, tokens in enumerate(counts):
            counter.add_metric([role, str(layer), str(expert)], tokens)
    return counter


def _gauge(role: str, name: str, meaning: str, value: float, **labels: str) -> Metric:
    metric = GaugeMetricFamily(f"kvbaton_{name}", meaning, labels=["role", *labels])
    metric.add_metric([role, *labels.values()], value)
    return metric
