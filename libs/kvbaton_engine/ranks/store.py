"""The store through which ranks on several hosts learn each other's addresses.

torch's own TCPStore serves whoever connects to it. This one is kept by the leader, behind the cluster's secret and TLS.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import TypeVar

import grpc
from torch._C._distributed_c10d import Store

from kvbaton.net.rpc import dial
from kvbaton.v1.ranks_pb2 import GetKeyRequest, GetKeyResponse, SetKeyRequest
from kvbaton.v1.ranks_pb2_grpc import RankServiceStub
from kvbaton_engine.ranks.messages import Meeting

Response = TypeVar("Response")


class LeaderStore(Store):
    """The part of torch's `Store` that gloo and NCCL use.

    Create it on the event loop, and call it from other threads.
    """

    def __init__(self, meeting: Meeting) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._leader = RankServiceStub(dial(meeting.leader))
        # A rank that is left over from the worker's last start cannot touch this start's keys.
        self._prefix = hashlib.sha256(meeting.link_key).hexdigest()

    def set(self, key: str, value: str | bytes) -> None:
        request = SetKeyRequest(key=self._prefix + key, value=value.encode() if isinstance(value, str) else value)
        self._call(partial(self._leader.SetKey, request))

    def get(self, key: str) -> bytes:
        return self._get(key, wait=True).value

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """There is no time-out, since the worker ends when a rank or a host is lost."""
        for key in keys:
            self._get(key, wait=True)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._get(key, wait=False).HasField("value") for key in keys)

    def _get(self, key: str, wait: bool) -> GetKeyResponse:
        return self._call(partial(self._leader.GetKey, GetKeyRequest(key=self._prefix + key, wait=wait)))

    def _call(self, rpc: Callable[[], Awaitable[Response]]) -> Response:
        async def on_loop() -> Response:
            try:
                return await rpc()
            except grpc.aio.AioRpcError as error:
                raise RuntimeError(f"the leader does not answer: {error.details()}") from None

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result()
