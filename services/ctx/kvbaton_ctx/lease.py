"""A lease: ctx's promise to keep one choice's KV where it is, until gen has read it."""

import asyncio
from collections.abc import AsyncIterator, Callable

from prometheus_client import Counter, Gauge

from kvbaton.telemetry import tracing
from kvbaton.telemetry.span import NO_SPAN, Carrier
from kvbaton.v1.handoff_pb2 import ChunkReady, Ended, Handoff, Offer, TakeResponse
from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.kv_cache.block_table import Allocation

_HELD = Gauge("kvbaton_leases", "Prefilled choices whose blocks wait to be read.")
_ENDED = Counter("kvbaton_leases_ended", "Leases on prefilled choices that have ended.", ["outcome"])
_OUTCOMES = {outcome: _ENDED.labels(outcome) for outcome in ("released", "cancelled", "expired")}


class LeaseLapsed(Exception):
    """The blocks may have been reused, so whatever gen has read of them is not to be trusted."""


class Lease:
    """During the prefill the scheduler owns the blocks. After it the lease does, and only its end frees them."""

    def __init__(
        self,
        seconds: float,
        free: Callable[[Allocation], None],
        recall: Callable[[Offer], None],
        trace: Carrier,
    ) -> None:
        self.claimed = False
        self._seconds = seconds
        self._free = free
        self._recall = recall
        self._trace = trace
        self._span = NO_SPAN
        self._offer: Offer | None = None
        self._ended = False
        self._allocation: Allocation | None = None
        self._expiry: asyncio.TimerHandle | None = None
        # Messages for gen, which wait here until it claims the lease. None means that the lease has lapsed.
        self._outbox: asyncio.Queue[TakeResponse | None] = asyncio.Queue()

    def offer(self, allocation: Allocation, describe: Callable[[Allocation], Offer]) -> None:
        """Offers the blocks to gen. It is called after each chunk, but only the first call makes an offer."""
        if self._offer is None and not self._ended:
            self._offer = describe(allocation)
            self._say(TakeResponse(offer=self._offer))

    def withdraw_offer(self) -> None:
        """Ends the lease if its prefill is preempted after the offer.

        gen must hear at once, since it may be holding blocks that the prefill is waiting on.
        """
        if self._offer is not None:
            self.lapse()

    def chunk_ready(self, ready: ChunkReady) -> None:
        self._say(TakeResponse(chunk_ready=ready))

    def hand_off(self, allocation: Allocation, handoff: Handoff) -> None:
        if self._ended:
            self._free(allocation)
            return
        self._allocation = allocation
        _HELD.inc()
        self._span = tracing.begin("lease", self._trace)
        self._say(TakeResponse(handoff=handoff))
        self.renew()

    def renew(self) -> None:
        if self._allocation:
            if self._expiry:
                self._expiry.cancel()
            self._expiry = asyncio.get_running_loop().call_later(self._seconds, self._end, None, "expired")

    def release(self) -> None:
        """Ends the lease when gen has finished reading.

        If the blocks were still held, confirms that the reads are valid.
        """
        self._end(TakeResponse(released=TakeResponse.Released()) if self._allocation else None, "released")

    def finish(self, update: Update) -> None:
        """Ends the lease because the answer has finished or failed on ctx, and passes its last update to gen."""
        self._end(TakeResponse(ended=Ended(update=update)))

    def lapse(self) -> None:
        self._end(None)

    async def messages(self) -> AsyncIterator[TakeResponse]:
        while message := await self._outbox.get():
            if message.HasField("chunk_ready") and not self._outbox.empty():
                continue  # a later message supersedes this one
            yield message
            if self._ended and self._outbox.empty():
                return
        raise LeaseLapsed

    def _say(self, message: TakeResponse) -> None:
        if not self._ended:
            self._outbox.put_nowait(message)

    def _end(self, last: TakeResponse | None, outcome: str = "cancelled") -> None:
        if self._ended:
            return
        self._ended = True
        while not self._outbox.empty():  # unsent messages are no longer valid
            self._outbox.get_nowait()
        self._outbox.put_nowait(last)
        if self._expiry:
            self._expiry.cancel()
        if self._offer is not None:
            self._recall(self._offer)
        if allocation := self._allocation:
            self._allocation = None
            self._free(allocation)
            _HELD.dec()
            _OUTCOMES[outcome].inc()
            self._span.note({"kvbaton.lease.outcome": outcome})
            self._span.end()
