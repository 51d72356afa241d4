"""The gen role: an answer is taken over from ctx if the router names one, and otherwise prefilled here."""

import logging
from collections.abc import Sequence

import grpc

from kvbaton.net.rpc import dial
from kvbaton.telemetry import tracing
from kvbaton.v1.generation_pb2 import DecodeRequest
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.role import Role, Submit
from kvbaton_engine.worker.session import Ticket
from kvbaton_engine.worker.sidecar import Sidecar
from kvbaton_gen.handoff_receiver import HandoffBroken, HandoffReceiver

log = logging.getLogger(__name__)

MOST_CHANNELS = 256  # ctx workers come and go, each at a new address, and none says that it has left


class Decoder(Role):
    def __init__(self, core: Core, sidecars: Sequence[Sidecar], timeout_ms: int) -> None:
        super().__init__(core, sidecars, timeout_ms)
        self._ctx_channels: dict[str, grpc.aio.Channel] = {}  # the least recently used first

    def begin(self, ticket: Ticket, answers: Sequence[Answer], submit: Submit) -> None:
        if isinstance(submit, DecodeRequest.Submit) and submit.ctx_address:
            for answer in answers:
                ticket.spawn(self._take_over(ticket, answer, submit.ctx_address), answer.index)
        else:
            super().begin(ticket, answers, submit)

    async def _take_over(self, ticket: Ticket, answer: Answer, address: str) -> None:
        ctx = self._channel_to(address)
        try:
            with tracing.span("handoff", ticket.job.trace):
                update = await HandoffReceiver(self, answer, ctx).run(ticket.turn)
            ticket.send(update)
        except (grpc.aio.AioRpcError, TimeoutError, HandoffBroken) as error:
            reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else str(error) or "it timed out"
            log.warning("a handoff from %s failed, so its prompt is computed here: %s", address, reason)
            self.core.counters.handoffs_failed += 1
            # A channel that has failed backs off, and would fail the first claims on that worker's successor.
            self._ctx_channels.pop(address, None)
            self.core.engine.add([answer])

    def _channel_to(self, address: str) -> grpc.aio.Channel:
        """One that is dropped from here closes when its last user lets go of it."""
        known = self._ctx_channels.pop(address, None)
        channel = self._ctx_channels[address] = known or dial(address)
        if len(self._ctx_channels) > MOST_CHANNELS:
            del self._ctx_channels[next(iter(self._ctx_channels))]
        return channel
