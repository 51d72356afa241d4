"""Gives one job the whole worker, so that its router can learn whether that job is what crashes workers."""

import asyncio
from collections.abc import Awaitable, Callable

from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.worker.session import Session

# After a reservation, ordinary jobs get the worker for as long as it lasted, and for at least this long.
MIN_OPEN_S = 1.0


class Reservations:
    """Only one reservation is in force at a time. The others wait in arrival order, and evict nothing meanwhile."""

    def __init__(self, evict_all: Callable[[], Awaitable[None]], on_change: Callable[[], None]) -> None:
        self._evict_all = evict_all
        self._on_change = on_change
        self._turn = asyncio.Lock()
        self._requests: dict[str, tuple[Session, asyncio.Task[None]]] = {}  # by job id, in force or waiting
        self._holder = ""  # the id of the job whose reservation is in force
        self._open_until = 0.0  # by the event loop's clock

    def __bool__(self) -> bool:
        """Whether a reservation is in force."""
        return bool(self._holder)

    def admits(self, job_id: str) -> bool:
        return self._holder in ("", job_id)

    def add(self, job_id: str, session: Session) -> None:
        if job_id not in self._requests:
            self._requests[job_id] = session, asyncio.create_task(self._hold(job_id, session))

    def cancel(self, job_id: str) -> None:
        if job_id in self._requests:
            _, holding = self._requests.pop(job_id)
            holding.cancel()

    def cancel_all(self, session: Session) -> None:
        for job_id in [job_id for job_id, (owner, _) in self._requests.items() if owner is session]:
            self.cancel(job_id)

    async def _hold(self, job_id: str, session: Session) -> None:
        now = asyncio.get_running_loop().time
        async with self._turn:
            await asyncio.sleep(max(0, self._open_until - now()))
            self._holder, began = job_id, now()
            try:
                self._on_change()
                await self._evict_all()
                session.send(Update(job_id=job_id, reserved=True))
                await asyncio.Event().wait()  # until it is cancelled
            finally:
                self._holder, self._open_until = "", now() + max(MIN_OPEN_S, now() - began)
                self._on_change()
