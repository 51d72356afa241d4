"""The gen role: an answer is taken over from ctx if the router names one, and otherwise prefilled here."""

import logging
from collections.abc import Sequence

import grpc

from kvbaton.telemetry import tracing
from kvbaton.v1.generation_pb2 import DecodeRequest
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.worker.channels import ChannelCache
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.fetch.fetcher import PrefixFetcher
from kvbaton_engine.worker.role import Role, Submit
from kvbaton_engine.worker.session import Ticket
from kvbaton_engine.worker.sidecar import Sidecar
from kvbaton_gen.handoff_receiver import HandoffBroken, HandoffReceiver

log = logging.getLogger(__name__)


class GenRole(Role):
    def __init__(self, core: Core, sidecars: Sequence[Sidecar], timeout_ms: int, fetcher: PrefixFetcher) -> None:
        super().__init__(core, sidecars, timeout_ms, fetcher)
        self._ctx_channels = ChannelCache()

    def begin(self, ticket: Ticket, answers: Sequence[Answer], submit: Submit) -> None:
        if isinstance(submit, DecodeRequest.Submit) and submit.ctx_address:
            for answer in answers:
                ticket.spawn(self._take_over(ticket, answer, submit.ctx_address), answer.index)
        else:
            super().begin(ticket, answers, submit)

    async def _take_over(self, ticket: Ticket, answer: Answer, address: str) -> None:
        ctx = self._ctx_channels.get(address)
        try:
            with tracing.span("handoff", ticket.job.trace):
                update = await HandoffReceiver(self, answer, ctx).run(ticket.turn)
            ticket.send(update)
        except (grpc.aio.AioRpcError, TimeoutError, HandoffBroken) as error:
            reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else str(error) or "it timed out"
            log.warning("a handoff from %s failed, so its prompt is computed here: %s", address, reason)
            self.core.counters.handoffs_failed += 1
            self._ctx_channels.forget(address)
            self.prefill(ticket, [answer], retry=True)
