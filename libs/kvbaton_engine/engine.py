"""The step loop: schedule, run, retire.

The scheduler and its callers run on the event loop. The runner runs on the compute thread, and is the only code that
changes an answer while that answer is in a step.

With overlap, the next step is already queued on the compute thread when the current one ends. So planning the next
step, and retiring the previous one and sending its tokens, all happen while the kernels run. Requests that arrive
meanwhile can still join the queued step. With pipeline parallelism, one step is in flight for each stage, and the first
stage starts on a step as soon as it is planned.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kvbaton.v1.job_pb2 import Update
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.kv_cache.loan import Loan
from kvbaton_engine.kv_cache.pool import Fence
from kvbaton_engine.kv_cache.prefault import PagePrefaulter
from kvbaton_engine.runner import Runner
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.pacing import Pacer
from kvbaton_engine.scheduling.phases import Incoming
from kvbaton_engine.scheduling.scheduler import Scheduler
from kvbaton_engine.scheduling.step_timer import StepTimer


@dataclass(eq=False, slots=True)
class _Step:
    chunks: list[Chunk]
    # Until the step has begun, the scheduler may add chunks to it while holding `gate`.
    begun: bool
    gate: threading.Lock = field(default_factory=threading.Lock)
    live: list[Chunk] = field(default_factory=list)  # the chunks as they are run; only the compute thread uses it
    began_at: float = 0.0
    ran: asyncio.Future[None] = field(init=False)
    drafted: asyncio.Future[None] = field(init=False)  # separate from `ran`, so first tokens need not wait
    undrafted: list[Chunk] = field(default_factory=list)  # chunks whose drafting is deferred until after `ran`
    fence: Fence | None = None  # waits for the drafter's KV writes, if they are still queued on a GPU

    @property
    def prefills(self) -> bool:
        return any(chunk.prefills for chunk in self.chunks)


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool = True) -> None:
        self.scheduler = scheduler
        self.costs = runner.costs
        self.timer: StepTimer | None = None  # without one, steps are bounded by their rows alone
        self.pacer: Pacer | None = None
        self.prefaulter: PagePrefaulter | None = None
        self._runner = runner
        self._pipelined = runner.reads_drafts = scheduler.limits.stages > 1
        # One step more than a pipeline has stages would only cut its decodes into smaller groups.
        self._depth = max(scheduler.limits.stages, 1 + overlap)
        self._steps: deque[_Step] = deque()  # in flight
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="step")  # never joined, since it may be what has hung
        self._work = asyncio.Event()  # set when a step has run, or a new one may have become possible

    @property
    def stepping(self) -> bool:
        return bool(self._steps)

    def hand_off_drafts(self) -> None:
        """From now on, a retired chunk's proposal is in the host's memory, ready to be sent."""
        self._runner.reads_drafts = True

    async def run(self, on_updates: Callable[[list[Update]], None], on_step: Callable[[list[Chunk]], None]) -> None:
        """Runs steps until it is cancelled.

        A request's failure is reported as an Update. An exception raised from here means that the engine itself has
        failed.
        """
        while True:
            self._work.clear()
            if not (self._steps and self._steps[0].ran.done()):
                self._plan()
                await self._work.wait()
                continue
            step = self._steps[0]
            await step.ran
            on_updates([update for chunk in step.chunks if (update := chunk.outcome.update)])
            await step.drafted
            if step.fence:  # the compute thread has gone on to the next step
                await asyncio.to_thread(step.fence)
            self._steps.popleft()
            on_step(self.scheduler.retire(step.chunks))
            if self.timer:
                self.timer.retire(step.chunks, self.scheduler.batch.running)
            for chunk in step.chunks:
                if chunk.outcome.late_masks:
                    chunk.outcome.late_masks.add_done_callback(lambda _: self._work.set())
            if not self._steps and (rest := self._rest_after(step)):
                await asyncio.sleep(rest)

    def _plan(self) -> None:
        steps, time_limit = self._steps, self.timer.limit() if self.timer else None
        if steps:
            with steps[-1].gate:
                if not steps[-1].begun:
                    self.scheduler.top_up(steps[-1].chunks, time_limit)
        # If this worker will pause after a step, plan the next one after the pause, to include what arrives during it.
        while len(steps) < self._depth and not (steps and self._gives_way(steps[-1])):
            if not (chunks := self.scheduler.schedule(time_limit)):
                break
            steps.append(self._launch(chunks))
        prefilling = any(step.prefills for step in steps)
        if self.pacer:
            self.pacer.ask_others_to_yield(prefilling)
        if self.prefaulter:
            self.prefaulter.allow(not prefilling)

    def _gives_way(self, step: _Step) -> bool:
        """Whether to pause after this step for another worker's prefill. A worker never pauses in mid-prompt."""
        return self.pacer is not None and self.pacer.another_prefills and all(c.samples for c in step.chunks)

    def _rest_after(self, step: _Step) -> float:
        if not (self.pacer and self.timer and self._gives_way(step)):
            return 0
        return self.pacer.rest(time.monotonic() - step.began_at, self.timer.step_seconds())

    def _launch(self, chunks: list[Chunk]) -> _Step:
        loop, step = asyncio.get_running_loop(), _Step(chunks, begun=self._pipelined)
        if self._pipelined:
            self._runner.announce(chunks)
        step.ran = step.drafted = loop.run_in_executor(self._thread, self._compute, step)
        step.ran.add_done_callback(lambda _: self._work.set())
        if self._runner.speculation:
            step.drafted = loop.run_in_executor(self._thread, self._draft, step, step.undrafted)
        return step

    def _compute(self, step: _Step) -> None:
        with step.gate:
            step.begun, step.began_at = True, time.monotonic()
        step.live += filter(None, map(Chunk.resolve, step.chunks))
        if step.live:
            if not self._pipelined:
                self._runner.announce(step.live)
            self._runner.run(step.live)
        if self._runner.speculation:
            # Draft now, unless the step has a first token, which must be sent at once. Other tokens wait for the
            # drafter, because sending them at the same time would compete with it for the GIL.
            if all(chunk.answer.output_length > 1 + len(chunk.drafts) for chunk in step.live):
                self._draft(step, step.live)
            else:
                step.undrafted += step.live

    def _draft(self, step: _Step, chunks: Sequence[Chunk]) -> None:
        if chunks:
            step.fence = self._runner.draft(chunks)

    def add(self, answers: Sequence[Answer], came: int | None = None) -> None:
        self.scheduler.add(answers, came)
        self._work.set()

    def abort(self, answer: Answer) -> None:
        self.scheduler.abort(answer)
        self._work.set()

    async def reserve(self, answer: Answer, prefix: int | None = None) -> Incoming:
        """Waits in the queue for blocks to pull an answer's KV into, or only the KV of its first `prefix` tokens."""
        reserved: list[Incoming] = []
        granted = asyncio.Event()

        def grant(incoming: Incoming) -> None:
            reserved.append(incoming)
            granted.set()

        self.scheduler.expect(answer, grant, prefix)
        self._work.set()  # wakes the prefaulter, which can work while ctx finishes the prefill
        try:
            await granted.wait()
        except asyncio.CancelledError:
            self.abort(answer)
            for incoming in reserved:
                self.abandon(incoming)
            raise
        return reserved[0]

    def start(self, incoming: Incoming, pulled: Mapping[str, range], proposal: Proposal) -> None:
        if speculation := self._runner.speculation:
            proposal = speculation.cut_handed_off(incoming.answer, proposal)
        self.scheduler.start(incoming, pulled, proposal)
        if self.timer:
            self.timer.start(incoming.answer)
        self._work.set()

    def publish(self, incoming: Incoming, pulled: Mapping[str, range]) -> None:
        self.scheduler.publish(incoming, pulled)
        self._work.set()

    def take_back(self, loan: Loan) -> None:
        self.scheduler.take_back(loan)
        self._work.set()

    def abandon(self, incoming: Incoming) -> None:
        self.scheduler.abandon(incoming)
        self._work.set()

    def free(self, allocation: Allocation) -> None:
        """Frees the blocks that `Scheduler.detach` returned."""
        self.scheduler.free(allocation)
        self._work.set()
