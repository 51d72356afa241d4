"""The step loop: schedule, run, retire.

The scheduler and all that calls it live on the event loop, so there are no locks. Only the runner works on the
compute thread, and only it changes the answers that are in flight.

With overlap, the next step is already queued on that thread when one ends. So its planning, and the retiring and
sending of the last, all happen while the kernels run. A pipeline has one more step in flight for each of its
other stages, which start on a step as soon as it is planned.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.answer import Answer
from kvbaton_engine.blocks import Table
from kvbaton_engine.chunk import Chunk
from kvbaton_engine.proposal import Proposal
from kvbaton_engine.runner import Runner
from kvbaton_engine.scheduler import Incoming, Scheduler


@dataclass(frozen=True, slots=True)
class _Step:
    chunks: list[Chunk]
    ran: asyncio.Future[None]
    drafted: asyncio.Future[None]  # comes second, so that no token waits for it


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool = True) -> None:
        self.scheduler = scheduler
        self.stepping = False
        self._runner = runner
        self._pipelined = scheduler.limits.stages > 1
        self._depth = scheduler.limits.stages + overlap  # steps in flight
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="step")  # never joined, since it may be what has hung
        self._work = asyncio.Event()  # set by whatever may make a step possible

    async def run(self, on_updates: Callable[[list[Update]], None], on_step: Callable[[list[Chunk]], None]) -> None:
        """Steps until cancelled. A request's fault is an Update; whatever is raised here is the engine's own."""
        steps: deque[_Step] = deque()
        while True:
            self._work.clear()
            while len(steps) < self._depth and (chunks := self.scheduler.schedule()):
                steps.append(self._launch(chunks))
            self.stepping = bool(steps)
            # While a stage has nothing to do, new work does not wait for the oldest step.
            if not steps or (self._pipelined and len(steps) < self._depth and not steps[0].ran.done()):
                await self._work.wait()
                continue
            step = steps.popleft()
            await step.ran
            on_updates([chunk.update for chunk in step.chunks if chunk.update])
            await step.drafted
            on_step(self.scheduler.retire(step.chunks))

    def _launch(self, chunks: list[Chunk]) -> _Step:
        loop = asyncio.get_running_loop()
        live: list[Chunk] = []

        def run() -> None:
            live.extend(chunk for chunk in chunks if chunk.settle())
            if live:
                if not self._pipelined:
                    self._runner.announce(live)
                self._runner.run(live)

        if self._pipelined:
            self._runner.announce(chunks)
        ran = loop.run_in_executor(self._thread, run)
        if self._pipelined:
            ran.add_done_callback(lambda _: self._work.set())
        drafted = loop.run_in_executor(self._thread, self._runner.draft, live) if self._runner.speculation else ran
        return _Step(chunks, ran, drafted)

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
