"""gen's side of the handoff: claim a choice from ctx, pull the KV that is missing here, and start decoding.

Nothing is committed, cached or decoded until ctx confirms that its lease was still valid when the reads ended. So after
any earlier failure, the answer is still as the router sent it, and can simply be prefilled here.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from kvbaton.v1.handoff_pb2 import Handoff, Offer, TakeRequest, TakeResponse
from kvbaton.v1.handoff_pb2_grpc import HandoffServiceStub
from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.kv_cache.pull_plan import PullPlan
from kvbaton_engine.kv_cache.transfer import Transfer, transfer_bytes
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.worker.offers import Pulls, first_error, start_pulls
from kvbaton_engine.worker.role import Role

RENEWALS_PER_LEASE = 3
_NOT_LEASED = grpc.StatusCode.PERMISSION_DENIED


class HandoffBroken(Exception):
    """The KV did not arrive."""


class _Ended(Exception):
    """ctx has ended the choice, so there is nothing to hand off."""

    def __init__(self, update: Update) -> None:
        self.update = update


class HandoffReceiver:
    def __init__(self, role: Role, answer: Answer, ctx: grpc.aio.Channel) -> None:
        self._core, self._sidecars, self._timeout_ms = role.core, role.sidecars, role.timeout_ms
        self._answer = answer
        self._call = HandoffServiceStub(ctx).Take()
        self._writing = asyncio.Lock()
        self._pulls: Pulls | None = None  # the most recently started pulls

    async def run(self, turn: asyncio.Lock) -> Update:
        """Runs the handoff, and returns the first token's update.

        Unless that ends the choice, the engine is decoding it.

        The choices of one job hold `turn` one at a time, so that the later ones find the prompt's blocks cached here.
        """
        answer = self._answer
        claim = TakeRequest.Claim(job_id=answer.job.id, choice=answer.index, fingerprint=self._core.fingerprint)
        renewing = None
        try:
            await self._write(TakeRequest(claim=claim))
            offer = (await self._read("offer")).offer
            renewing = asyncio.create_task(self._renew(offer.lease_ms / 1000 / RENEWALS_PER_LEASE))
            async with turn:
                return await self._take(offer)
        except _Ended as ended:
            return ended.update
        finally:
            self._call.cancel()
            if renewing:
                renewing.cancel()

    async def _take(self, offer: Offer) -> Update:
        engine, answer = self._core.engine, self._answer
        incoming = await engine.reserve(answer)
        try:
            plan = PullPlan(offer, self._core.layouts, incoming.allocation)
            handoff = await self._receive(offer, plan)
            answer.inherit(handoff.usage)
            answer.commit(handoff.first_token.id)
        except BaseException:
            self._after_transfers_end(lambda: engine.abandon(incoming))
            raise
        self._core.counters.handoff_draft_tokens += len(handoff.proposal.tokens)
        news = answer.report([handoff.first_token])
        proposal = Proposal.from_message(handoff.proposal).checked(len(self._core.vocabulary))
        engine.start(incoming, plan.pulled, proposal)
        await asyncio.sleep(0)  # let the engine launch the answer's first step before this stream is closed
        return news

    async def _receive(self, offer: Offer, plan: PullPlan) -> Handoff:
        while (message := await self._read("chunk_ready", "handoff")).HasField("chunk_ready"):
            await self._pull(offer, plan.advance(message.chunk_ready.tokens, whole_blocks=True))
        await self._pull(offer, plan.advance(message.handoff.ready.tokens, whole_blocks=False))
        if not plan.completes(len(self._answer.tokens)):
            raise HandoffBroken(f"ctx did not hand over all the KV of {len(self._answer.tokens)} tokens")

        async with asyncio.timeout(self._timeout_ms / 1000):
            await self._write(TakeRequest(release=TakeRequest.Release()))
            await self._read("released")
        return message.handoff

    async def _pull(self, offer: Offer, transfer: Transfer) -> None:
        if not transfer:
            return
        troubles = [sidecar.trouble for sidecar in self._sidecars]
        _raise_trouble(troubles)
        self._pulls = pulls = start_pulls(self._sidecars, offer, transfer, self._timeout_ms)
        either: list[asyncio.Future[Any]] = [pulls, *troubles]
        await asyncio.wait(either, timeout=self._timeout_ms / 1000, return_when=asyncio.FIRST_COMPLETED)
        if not pulls.done():
            _raise_trouble(troubles)
            raise HandoffBroken("the transfer timed out")
        error = first_error(pulls)
        if isinstance(error, grpc.aio.AioRpcError) and error.code() is _NOT_LEASED:
            # The lease has ended, and the stream is about to say why: the choice may simply be over.
            async with asyncio.timeout(self._timeout_ms / 1000):
                while True:
                    await self._read("chunk_ready", "handoff")
        if error:
            raise error
        self._core.counters.kv_bytes_received += transfer_bytes(transfer)

    def _after_transfers_end(self, action: Callable[[], None]) -> None:
        """Calls `action` once no pull is in flight.

        An abandoned pull keeps writing, so its blocks cannot be freed sooner.
        """
        if self._pulls:
            self._pulls.add_done_callback(lambda _: action())
        else:
            action()

    async def _renew(self, period: float) -> None:
        while not self._call.done():
            await asyncio.sleep(period)
            await self._write(TakeRequest(renew=TakeRequest.Renew()))

    async def _write(self, request: TakeRequest) -> None:
        """Sends a request to ctx. Errors are ignored here, since the next read reports why the stream ended."""
        async with self._writing:
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                await self._call.write(request)

    async def _read(self, *expected: str) -> TakeResponse:
        message = await self._call.read()
        if not isinstance(message, TakeResponse):
            raise HandoffBroken("ctx ended the stream early")
        if message.HasField("ended"):
            raise _Ended(message.ended.update)
        if (step := message.WhichOneof("step")) not in expected:
            raise HandoffBroken(f"ctx sent {step} in place of {' or '.join(expected)}")
        return message


def _raise_trouble(troubles: list[asyncio.Future[str]]) -> None:
    for trouble in troubles:
        if trouble.done():
            raise HandoffBroken(trouble.result())
