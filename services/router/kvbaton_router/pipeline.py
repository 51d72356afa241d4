"""The one path of every request, over HTTP or gRPC: a Plan, its jobs on the workers, a stream of Deltas."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Self

from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.v1.common_pb2 import Usage
from kvbaton.v1.job_pb2 import Job, Token, Update
from kvbaton.vocabulary import Vocabulary
from kvbaton_router.deltas import ChoiceReader, Delta, fold
from kvbaton_router.dispatch import Dispatcher
from kvbaton_router.planner import Plan, Planner
from kvbaton_router.request import ChatRequest, CompletionRequest

# An Update, with the number of its job in the Plan.
Updates = AsyncIterator[tuple[int, Update]]


class Pipeline:
    def __init__(self, planner: Planner, dispatcher: Dispatcher) -> None:
        self.planner = planner
        self.fleet = dispatcher.fleet
        self._dispatcher = dispatcher

    @asynccontextmanager
    async def generate(self, request: ChatRequest | CompletionRequest) -> AsyncIterator["Generation"]:
        """Enters once workers have accepted every prompt, or raises RequestError. Leaving cancels what is left."""
        plan = await asyncio.to_thread(self.planner.plan, request, self.fleet.max_seq_len)
        start = self._run_one if len(plan.jobs) == 1 else self._run_several
        try:
            async with start(plan) as (fingerprint, updates):
                yield Generation(plan, fingerprint, updates, self.planner.vocabulary)
        except RequestError as error:
            # The grammar is the one part of a Job that only a worker can judge, and it does not know the field.
            if error.status is StatusCode.INVALID_ARGUMENT and error.param in ("", "grammar"):
                error.param = plan.grammar_param
            raise

    @asynccontextmanager
    async def _run_one(self, plan: Plan) -> AsyncIterator[tuple[str, Updates]]:
        async with self._dispatcher.run(plan.jobs[0], plan.n) as run:
            yield run.system_fingerprint, ((0, update) async for update in run)

    @asynccontextmanager
    async def _run_several(self, plan: Plan) -> AsyncIterator[tuple[str, Updates]]:
        fingerprints: asyncio.Queue[str | Exception] = asyncio.Queue()
        merged: asyncio.Queue[tuple[int, Update] | Exception] = asyncio.Queue()

        async def relay(number: int, job: Job) -> None:
            try:
                async with self._dispatcher.run(job, plan.n) as run:
                    fingerprints.put_nowait(run.system_fingerprint)
                    async for update in run:
                        merged.put_nowait((number, update))
            except Exception as error:
                fingerprints.put_nowait(error)
                merged.put_nowait(error)

        async def updates() -> Updates:
            while not isinstance(item := await merged.get(), Exception):
                yield item
            raise item

        tasks = [asyncio.create_task(relay(number, job)) for number, job in enumerate(plan.jobs)]
        try:
            seen = set()
            for _ in tasks:
                if isinstance(fingerprint := await fingerprints.get(), Exception):
                    raise fingerprint
                seen.add(fingerprint)
            yield "+".join(sorted(seen)), updates()
        finally:
            for task in tasks:
                task.cancel()


class Generation:
    """Yields Deltas, in order for each choice, until every choice has finished."""

    def __init__(self, plan: Plan, system_fingerprint: str, updates: Updates, vocabulary: Vocabulary) -> None:
        self.plan = plan
        self.system_fingerprint = system_fingerprint
        self._updates = updates
        self._vocabulary = vocabulary
        self._unfinished = len(plan.jobs) * plan.n
        self._readers: dict[int, ChoiceReader] = {}
        self._usage: dict[int, Usage] = {}
        self._scored_prompts: dict[int, Sequence[Token]] = {}

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._unfinished:
            raise StopAsyncIteration
        number, update = await anext(self._updates)
        plan = self.plan
        index = number * plan.n + update.choice
        if (reader := self._readers.get(index)) is None:
            reader = self._readers[index] = ChoiceReader(index, plan, plan.jobs[number].stop, self._vocabulary)
        delta = reader.read(update)
        if delta.first and plan.echoes:
            delta.echo = plan.echoes[number]
            delta.prompt = self._scored_prompts.setdefault(number, update.prompt)
        self._usage[index] = delta.usage
        if delta.finish_reason:
            self._unfinished -= 1
        return delta

    async def folded(self) -> list[Delta]:
        """Waits for the end, and returns each choice whole."""
        choices: list[list[Delta]] = [[] for _ in range(self._unfinished)]
        async for delta in self:
            choices[delta.index].append(delta)
        return [fold(deltas) for deltas in choices]

    def usage(self) -> Usage:
        """The totals so far. A prompt counts once, however many choices share it."""
        prompts = {index // self.plan.n: usage for index, usage in self._usage.items()}.values()
        choices = self._usage.values()
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in prompts),
            cached_tokens=sum(usage.cached_tokens for usage in prompts),
            completion_tokens=sum(usage.completion_tokens for usage in choices),
            draft_tokens_proposed=sum(usage.draft_tokens_proposed for usage in choices),
            draft_tokens_accepted=sum(usage.draft_tokens_accepted for usage in choices),
        )
