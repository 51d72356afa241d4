"""Lets other workers read this one's prefix cache. It never waits for blocks, so no two pools wait on each other."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TypeAlias

import grpc
from grpc import StatusCode

from kvbaton.v1.handoff_pb2 import ChunkReady, Offer
from kvbaton.v1.job_pb2 import Job
from kvbaton.v1.peer_pb2 import BorrowRequest, BorrowResponse, FindRequest, FindResponse, Prefix
from kvbaton.v1.peer_pb2_grpc import PeerServiceServicer
from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.kv_cache.loan import Loan
from kvbaton_engine.worker.offers import make_offer, recall_offer
from kvbaton_engine.worker.role import Role

BorrowContext: TypeAlias = "grpc.aio.ServicerContext[BorrowRequest, BorrowResponse]"


class Lender(PeerServiceServicer):
    def __init__(self, role: Callable[[], Role | None], stepped: asyncio.Event) -> None:
        """`role` gives None while the worker loads. `stepped` wakes its waiters after each step."""
        self._role = role
        self._stepped = stepped

    async def Find(self, request: FindRequest, context: object) -> FindResponse:
        if (role := self._able_role(request.prefix)) is None:
            return FindResponse()
        lookup = _lookup(role, request.prefix)
        with suppress(TimeoutError):
            async with asyncio.timeout(request.wait_ms / 1000):
                while role.core.engine.scheduler.is_computing(lookup):
                    await self._stepped.wait()
        loan = _find_loan(role, request.prefix)
        return FindResponse(tokens=loan.end if loan else 0)

    async def Borrow(
        self, requests: AsyncIterator[BorrowRequest], context: BorrowContext
    ) -> AsyncIterator[BorrowResponse]:
        opening = (await anext(requests, BorrowRequest())).open
        role = self._able_role(opening.prefix)
        loan = _find_loan(role, opening.prefix) if role else None
        if role is None or loan is None or loan.end != opening.prefix.limit:
            await context.abort(StatusCode.NOT_FOUND, "it no longer has the blocks")
        engine, lease_ms = role.core.engine, min(opening.lease_ms, role.timeout_ms)
        if not engine.scheduler.lend(loan):
            await context.abort(StatusCode.NOT_FOUND, "it has too few free blocks to lend any")
        groups = {run.group.name: Offer.Blocks(skipped=run.skipped, ids=run.blocks) for run in loan.runs}
        offer = make_offer(role.sidecars, role.core.layouts, groups, lease_ms)

        # A task of its own, so that the lease ends on time even if the reader has stopped reading this stream.
        released = asyncio.create_task(_is_released(requests, lease_ms / 1000))
        released.add_done_callback(lambda _: recall_offer(role.sidecars, offer))
        released.add_done_callback(lambda _: engine.take_back(loan))
        try:
            ready = ChunkReady(tokens={run.group.name: run.end for run in loan.runs})
            yield BorrowResponse(loan=BorrowResponse.Loan(offer=offer, ready=ready))
            if not await released:
                await context.abort(StatusCode.ABORTED, "the lease has lapsed")
            yield BorrowResponse(released=BorrowResponse.Released())
        finally:
            released.cancel()

    def _able_role(self, prefix: Prefix) -> Role | None:
        role = self._role()
        if role is None or role.core.fingerprint != prefix.fingerprint:
            return None
        well_formed = prefix.tokens_per_block and prefix.limit < len(prefix.tokens)
        return role if well_formed and not any(sidecar.trouble.done() for sidecar in role.sidecars) else None


def _lookup(role: Role, prefix: Prefix) -> BlockRequest:
    scope = role.core.engine.scheduler.batch.scope(Job(cache_salt=prefix.cache_salt, lineage=prefix.lineage))
    return BlockRequest(prefix.tokens[:], scope, prefix.limit, partial=True)


def _find_loan(role: Role, prefix: Prefix) -> Loan | None:
    return role.core.engine.scheduler.find_loan(_lookup(role, prefix), prefix.tokens_per_block, prefix.whole_blocks)


async def _is_released(requests: AsyncIterator[BorrowRequest], seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return (await anext(requests, BorrowRequest())).HasField("release")
    return False
