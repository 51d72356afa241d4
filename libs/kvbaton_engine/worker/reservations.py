"""Gives one job the whole worker, so that its router can learn whether that job is what ends workers."""

import asyncio
from collections.abc import Awaitable, Callable

from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.worker.session import Session


class Reservations:
    """One is in force at a time, and the others wait in the order in which they came."""

    def __init__(self, evict_all: Callable[[], Awaitable[None]], on_change: Callable[[], None]) -> None:
        self._evict_all = evict_all
        self._on_change = on_change
        self._turn = asyncio.Lock()
        self._open: dict[str, tuple[Session, asyncio.Task[None]]] = {}  # by job id
        self._granted = ""

    def __bool__(self) -> bool:
        return bool(self._open)

    def admits(self, job_id: str) -> bool:
        return not self._open or job_id == self._granted

    def add(self, job_id: str, session: Session) -> None:
        if job_id not in self._open:
            self._open[job_id] = session, asyncio.create_task(self._hold(job_id, session))
            self._on_change()

    def cancel(self, job_id: str) -> None:
        if job_id in self._open:
            _, holding = self._open.pop(job_id)
            holding.cancel()
            self._on_change()

    def cancel_all(self, session: Session) -> None:
        for job_id in [job_id for job_id, (owner, _) in self._open.items() if owner is session]:
            self.cancel(job_id)

    async def _hold(self, job_id: str, session: Session) -> None:
        async with self._turn:
            await self._evict_all()
            self._granted = job_id
            session.send(Update(job_id=job_id, reserved=True))
            await asyncio.Event().wait()  # until it is cancelled
