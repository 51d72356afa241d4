"""A worker's link to the sidecar of a rank on another host. That host holds the pool, and reports on it."""

import asyncio
from collections.abc import Awaitable, Callable

import grpc

from kvbaton.kv.transports import ANSWERED
from kvbaton.runtime.liveness import Watchdog, race
from kvbaton.setup_error import SetupError
from kvbaton.v1.ranks_pb2 import SidecarState
from kvbaton_engine.worker.sidecar import Response, Sidecar


class RemoteSidecar(Sidecar):
    def __init__(self, first: SidecarState, later: asyncio.Queue[SidecarState]) -> None:
        super().__init__(first.identity)
        self._states = later
        self._gone = asyncio.Event()  # set when the current sidecar process has ended
        # The `_gone` event for each call that broke off.
        self._unanswered: asyncio.Queue[asyncio.Event] = asyncio.Queue()

    async def stay_attached(self, freeze_s: float, on_change: Callable[[], None]) -> None:
        async def follow() -> None:
            while True:
                state = await self._states.get()
                if state.gone:
                    self._gone.set()
                if state.identity.sidecar.incarnation != self.identity.sidecar.incarnation:
                    self._gone = asyncio.Event()
                    self._adopt(state.identity)
                self._report(state.trouble, on_change)

        async def find_broken_link() -> None:
            while True:
                gone = await self._unanswered.get()
                if await race(gone.wait(), Watchdog(freeze_s).expiry()):
                    raise SetupError(f"it lost its link to its sidecar at {self.identity.sidecar.address}")

        await race(follow(), find_broken_link())

    async def until_landed(self, call: Awaitable[Response]) -> Response:
        """Across hosts, a call can break while the sidecar goes on writing, and those blocks must not be used again.

        So a call that the sidecar did not answer ends only when its host says that it has gone, or the worker ends.
        """
        gone = self._gone
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            if ANSWERED not in tuple(error.trailing_metadata() or ()):
                self._unanswered.put_nowait(gone)
                await gone.wait()
            raise
