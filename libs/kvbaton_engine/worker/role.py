"""The base class of the ctx and gen roles."""

from collections.abc import Sequence

from kvbaton.v1.context_pb2 import PrefillRequest
from kvbaton.v1.generation_pb2 import DecodeRequest
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.fetch.fetcher import PrefixFetcher
from kvbaton_engine.worker.session import Ticket
from kvbaton_engine.worker.sidecar import Sidecar

Submit = PrefillRequest.Submit | DecodeRequest.Submit


class Role:
    """Decides what a worker does with a job's answers. This base class computes them from start to end."""

    needs_sidecar = False  # if true, the worker reports itself down while a sidecar is dead or frozen

    def __init__(self, core: Core, sidecars: Sequence[Sidecar], timeout_ms: int, fetcher: PrefixFetcher) -> None:
        self.core = core
        self.sidecars = sidecars  # by rank
        self.timeout_ms = timeout_ms  # the timeout of a transfer, and the duration of a lease
        self._fetcher = fetcher

    def output_length(self, submit: Submit) -> int:
        """The longest that an output will grow on this worker."""
        return submit.job.stop.max_tokens

    def begin(self, ticket: Ticket, answers: Sequence[Answer], submit: Submit) -> None:
        self.prefill(ticket, answers, ticket.job.retry)

    def prefill(self, ticket: Ticket, answers: Sequence[Answer], retry: bool) -> None:
        """Queues the answers to be computed here, once what is quicker to fetch has been fetched."""

        async def fetch_first() -> None:
            first, *others = answers
            came = self.core.engine.scheduler.batch.rows_planned
            async with ticket.turn:
                ticket.phases.on_fetched(first, await self._fetcher.fetch(first, retry))
                for answer in others:
                    if answer.output_length:  # else it is only the prompt again
                        await self._fetcher.fetch(answer, retry)
            self.core.engine.add(answers, came)

        if self._fetcher.may_help(answers[0]):
            ticket.spawn(fetch_first(), answers[0].index)
        else:
            self.core.engine.add(answers)

    def after_step(self, chunks: Sequence[Chunk]) -> None:
        pass

    def on_queued(self, answer: Answer) -> None:
        """Called when an answer joins the queue, because it is new or has been preempted. It holds no blocks."""

    def end(self, ticket: Ticket) -> None:
        for answer in ticket.answers:
            self.core.engine.abort(answer)
