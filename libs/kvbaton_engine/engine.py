"""The step loop: schedule, run, retire.

The scheduler and all that calls it live on the event loop, so there are no locks. Only the runner works on the
compute thread, and only on the answers of its step, which nothing else touches until the step retires.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.answer import Answer
from kvbaton_engine.blocks import Table
from kvbaton_engine.proposal import Proposal
from kvbaton_engine.runner import Runner
from kvbaton_engine.scheduler import Chunk, Incoming, Scheduler


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.stepping = False
        self._runner = runner
        self._work = asyncio.Event()  # set by whatever may make a step possible

    async def run(self, on_updates: Callable[[list[Update]], None], on_step: Callable[[list[Chunk]], None]) -> None:
        """Steps until cancelled. A request's fault is an Update; whatever is raised here is the engine's own."""
        loop = asyncio.get_running_loop()
        thread = ThreadPoolExecutor(1, thread_name_prefix="step")  # never joined, since it may be what has hung
        while True:
            self._work.clear()
            self.stepping = bool(chunks := self.scheduler.schedule())
            if not chunks:
                await self._work.wait()
                continue
            await loop.run_in_executor(thread, self._runner.run, chunks)
            on_updates([chunk.update for chunk in chunks if chunk.update])
            # Drafting comes second, so that no token waits for it.
            if speculation := self._runner.speculation:
                await loop.run_in_executor(thread, speculation.draft, chunks)
            on_step(self.scheduler.retire(chunks))

    def add(self, answers: Sequence[Answer]) -> None:
        self.scheduler.add(answers)
        self._work.set()

    def abort(self, answer: Answer) -> None:
        self.scheduler.abort(answer)
        self._work.set()

    async def reserve(self, answer: Answer) -> Incoming:
        """Waits its turn for blocks to pull an answer's KV into."""
        reserved: list[Incoming] = []
        granted = asyncio.Event()

        def grant(incoming: Incoming) -> None:
            reserved.append(incoming)
            granted.set()

        self.scheduler.expect(answer, grant)
        try:
            await granted.wait()
        except asyncio.CancelledError:
            self.abort(answer)
            for incoming in reserved:
                self.abandon(incoming)
            raise
        return reserved[0]

    def start(self, incoming: Incoming, answer: Answer, proposal: Proposal) -> None:
        self.scheduler.start(incoming, answer, proposal)
        self._work.set()

    def abandon(self, incoming: Incoming) -> None:
        self.scheduler.abandon(incoming)
        self._work.set()

    def release(self, table: Table) -> None:
        """Frees a table that was detached from the scheduler."""
        self.scheduler.pool.release(table)
        self._work.set()
