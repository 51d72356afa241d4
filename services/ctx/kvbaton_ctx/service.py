"""The ctx worker's gRPC services."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import TypeAlias

import grpc
from grpc import StatusCode

from kvbaton.config import ClusterConfig
from kvbaton.kv.fingerprint import differences
from kvbaton.runtime.launch import WorkerLaunch
from kvbaton.v1.context_pb2 import PrefillRequest, PrefillResponse
from kvbaton.v1.context_pb2_grpc import ContextServiceServicer, add_ContextServiceServicer_to_server
from kvbaton.v1.handoff_pb2 import TakeRequest, TakeResponse
from kvbaton.v1.handoff_pb2_grpc import HandoffServiceServicer, add_HandoffServiceServicer_to_server
from kvbaton_ctx.lease import Lease, LeaseLapsed
from kvbaton_ctx.role import CtxRole
from kvbaton_engine.worker.server import Worker

TakeContext: TypeAlias = "grpc.aio.ServicerContext[TakeRequest, TakeResponse]"


class CtxServices(ContextServiceServicer, HandoffServiceServicer):
    def __init__(self, worker: Worker[CtxRole]) -> None:
        self._worker = worker

    async def Prefill(self, requests: AsyncIterator[PrefillRequest], context: object) -> AsyncIterator[PrefillResponse]:
        async for updates, status, cache, outlook in self._worker.converse(requests):
            yield PrefillResponse(updates=updates, status=status, cache=cache, outlook=outlook)

    async def Take(self, requests: AsyncIterator[TakeRequest], context: TakeContext) -> AsyncIterator[TakeResponse]:
        lease = await self._claim((await anext(requests, TakeRequest())).claim, context)
        listener = asyncio.create_task(_listen(requests, lease))
        listener.add_done_callback(lambda _: lease.lapse())
        try:
            async for message in lease.messages():
                yield message
        except LeaseLapsed:
            await context.abort(StatusCode.ABORTED, "the lease has lapsed")
        finally:
            listener.cancel()

    async def _claim(self, claim: TakeRequest.Claim, context: TakeContext) -> Lease:
        if (role := self._worker.role) is None:
            await context.abort(StatusCode.UNAVAILABLE, "the ctx worker is still starting")
        if mismatch := differences(role.core.fingerprint, claim.fingerprint):
            await context.abort(StatusCode.FAILED_PRECONDITION, f"ctx and gen do not pair: {mismatch}")
        try:
            lease = await role.find_lease(claim.job_id, claim.choice)
        except TimeoutError:
            await context.abort(StatusCode.NOT_FOUND, "the job did not reach the ctx worker")
        if lease.claimed:
            await context.abort(StatusCode.ALREADY_EXISTS, "the lease is already claimed")
        lease.claimed = True
        lease.renew()
        return lease


async def _listen(requests: AsyncIterator[TakeRequest], lease: Lease) -> None:
    async for request in requests:
        if request.HasField("release"):
            lease.release()
        else:
            lease.renew()


async def serve(config: ClusterConfig, launch: WorkerLaunch) -> None:
    worker = Worker("ctx", CtxRole, config)
    servicer = CtxServices(worker)
    services = {
        "kvbaton.v1.ContextService": partial(add_ContextServiceServicer_to_server, servicer),
        "kvbaton.v1.HandoffService": partial(add_HandoffServiceServicer_to_server, servicer),
    }
    await worker.serve(launch, services)
