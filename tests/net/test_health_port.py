import asyncio

import grpc
import pytest

from kvbaton.net import rpc
from kvbaton.net.credentials import Keys
from kvbaton.v1.worker_pb2 import GetStatusRequest
from kvbaton.v1.worker_pb2_grpc import WorkerServiceServicer, WorkerServiceStub, add_WorkerServiceServicer_to_server
from support.cluster import free_port
from support.traps import grpc_health


async def test_the_health_port_needs_no_certificate_and_serves_nothing_else(certificates):
    access, port = rpc.Access("SECRET", Keys(["hush"]), certificates["cluster"], "no"), free_port()
    services = {"worker": lambda server: add_WorkerServiceServicer_to_server(WorkerServiceServicer(), server)}

    async def health(port):
        return [await asyncio.to_thread(grpc_health, f"127.0.0.1:{port}", name) for name in ("", rpc.LIVENESS)]

    async with rpc.listen("127.0.0.1:0", services, access, port) as listener:
        assert await health(listener.port) == ["UNAVAILABLE", "UNAVAILABLE"]
        assert await health(port) == ["NOT_SERVING", "SERVING"]
        await listener.set_serving(True)
        assert await health(port) == ["SERVING", "SERVING"]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            with pytest.raises(grpc.aio.AioRpcError, match="Method not found"):
                await WorkerServiceStub(channel).GetStatus(GetStatusRequest())
