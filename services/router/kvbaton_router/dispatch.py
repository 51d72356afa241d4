"""Runs a job on the workers: one attempt after another, until every choice has ended.

The router journals each choice's committed tokens. An attempt starts from the journal, so a first try and a
resume are the same call, and the workers' exactness makes the seam invisible.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Self

from grpc import StatusCode
from kvbaton.config import ClusterConfig

from kvbaton.errors import RequestError, Unavailable
from kvbaton.fingerprint import short_name
from kvbaton.v1.job_pb2 import Choice, Job, Update
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_router.fleet import Fleet
from kvbaton_router.link import CtxLink, GenLink, Link
from kvbaton_router.routing import POLICIES

log = logging.getLogger(__name__)

WORKER_WAIT_S = 15.0


class Dispatcher:
    def __init__(self, fleet: Fleet, config: ClusterConfig) -> None:
        self.fleet = fleet
        self.config = config
        self.ctx_policy = POLICIES[config.context_servers.router.type]()
        self.gen_policy = POLICIES[config.generation_servers.router.type]()

    @asynccontextmanager
    async def run(self, job: Job, n: int) -> AsyncIterator["Run"]:
        """Enters once a worker has accepted the job, or raises RequestError. Leaving cancels what is left of it."""
        run = Run(self, job, n)
        try:
            await run.start()
            yield run
        finally:
            run.stop()


@dataclass
class Attempt:
    """One try at the unfinished choices, under a job id of its own so that a late update is never mistaken."""

    job: Job
    choices: dict[int, Choice]  # as they stood when it began
    ctx: CtxLink | None = None
    gen: GenLink | None = None
    sent_to_gen: set[int] = field(default_factory=set)
    decoding: set[int] = field(default_factory=set)  # gen has spoken for these, so they no longer need ctx
    loads: dict[Link, int] = field(default_factory=dict)

    def weigh(self, link: Link, load: int) -> None:
        link.load += load - self.loads.get(link, 0)
        self.loads[link] = load

    def end(self) -> None:
        for link in (self.gen, self.ctx):  # gen first, or it may take the end of its lease for a fault
            if link:
                link.cancel(self.job.id)
                self.weigh(link, 0)


class Run:
    """Yields each choice's Updates, in order and without repeats, until all have finished."""

    def __init__(self, dispatcher: Dispatcher, job: Job, n: int) -> None:
        self._dispatcher = dispatcher
        self._job = job
        self._journal = {index: Choice(index=index) for index in range(n)}  # the unfinished choices
        self._fingerprint: Fingerprint | None = None  # set once a worker accepts, and kept from then on
        self._attempt: Attempt | None = None
        self._retries = 0
        # None marks the first acceptance.
        self._inbox: asyncio.Queue[Update | RequestError | None] = asyncio.Queue()

    @property
    def system_fingerprint(self) -> str:
        assert self._fingerprint is not None
        return short_name(self._fingerprint)

    async def start(self) -> None:
        await self._begin_attempt()
        await self._next()

    def stop(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.end()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        if not self._journal and self._inbox.empty():
            raise StopAsyncIteration
        update = await self._next()
        assert update is not None
        return update

    async def _next(self) -> Update | None:
        while isinstance(item := await self._inbox.get(), RequestError):
            if item.status is not StatusCode.UNAVAILABLE or self._retries >= self._dispatcher.config.max_retries:
                raise item
            self._retries += 1
            log.warning("resuming a request: %s", item.message)
            await self._begin_attempt()
        return item

    async def _begin_attempt(self) -> None:
        fleet, config = self._dispatcher.fleet, self._dispatcher.config
        try:
            async with asyncio.timeout(WORKER_WAIT_S):
                while not fleet.gens(self._fingerprint):
                    await fleet.next_change()
        except TimeoutError:
            raise Unavailable(f"no gen worker has been ready for {WORKER_WAIT_S:g} seconds") from None

        job = Job()
        job.CopyFrom(self._job)
        job.id = secrets.token_hex(16)
        choices = {i: Choice.FromString(choice.SerializeToString()) for i, choice in self._journal.items()}
        self._attempt = attempt = Attempt(job, choices)

        ctxs = fleet.ctxs(self._fingerprint)
        local = config.conditional_disagg_config
        if not ctxs or (local and len(job.prompt) <= local.max_local_prefill_length):
            self._send_to_gen(attempt, list(choices))
            return
        attempt.ctx = self._dispatcher.ctx_policy.pick(ctxs)
        attempt.weigh(attempt.ctx, len(job.prompt))
        attempt.ctx.prefill(self, job, list(choices.values()))
        # One token needs no gen. A prompt's scores come only from ctx, and must come before any of gen's tokens.
        if config.schedule_style == "generation_first" and job.stop.max_tokens > 1 and not job.score_prompt:
            self._send_to_gen(attempt, list(choices))

    def _send_to_gen(self, attempt: Attempt, indices: list[int]) -> None:
        if attempt.gen is None:
            gens = self._dispatcher.fleet.gens(attempt.ctx.status.fingerprint if attempt.ctx else self._fingerprint)
            if not gens:
                self._fail(Unavailable("no gen worker is ready"))
                return
            attempt.gen = self._dispatcher.gen_policy.pick(gens)
        attempt.sent_to_gen.update(indices)
        attempt.weigh(attempt.gen, len(attempt.sent_to_gen))
        choices = [attempt.choices[index] for index in indices]
        attempt.gen.decode(self, attempt.job, choices, attempt.ctx.address if attempt.ctx else "")

    def on_update(self, link: Link, update: Update) -> None:
        attempt, choice = self._attempt, self._journal.get(update.choice)
        if attempt is None or choice is None:
            return
        if update.HasField("failure"):
            self._fail(RequestError.from_failure(update.failure))
            return
        if self._fingerprint is None:
            self._fingerprint = link.status.fingerprint
            self._inbox.put_nowait(None)
        if not update.tokens and not update.finish_reason:
            return

        if link is attempt.gen:
            attempt.decoding.add(choice.index)
        else:
            attempt.weigh(link, 0)
        if update.prompt:
            self._job.score_prompt = attempt.job.score_prompt = False
        self._record(choice, update)
        if not self._journal:
            self.stop()
        elif not update.finish_reason and choice.index not in attempt.sent_to_gen:
            # Should the handoff fail, gen still reports the usage of the prefill that gave the first token.
            attempt.choices[choice.index].usage.CopyFrom(update.usage)
            self._send_to_gen(attempt, [choice.index])

    def on_lost(self, link: Link) -> None:
        attempt = self._attempt
        if attempt and (link is attempt.gen or not attempt.decoding.issuperset(self._journal)):
            self._fail(Unavailable(f"{link.id} was lost"))

    def _record(self, choice: Choice, update: Update) -> None:
        """ctx and gen both report the first token; whichever comes first is passed on."""
        if repeated := len(choice.output) - update.offset:
            del update.tokens[:repeated]
            update.offset += repeated
        if not update.tokens and not update.finish_reason:
            return
        choice.output.extend(token.id for token in update.tokens)
        choice.usage.CopyFrom(update.usage)
        if update.finish_reason:
            del self._journal[choice.index]
        self._inbox.put_nowait(update)

    def _fail(self, error: RequestError) -> None:
        self.stop()
        self._inbox.put_nowait(error)
