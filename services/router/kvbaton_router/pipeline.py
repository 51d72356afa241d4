"""The path that every request takes: it becomes a Plan, whose jobs run on workers and yield a stream of Deltas."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property, partial
from typing import Self

from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.kv.fingerprint import short_name
from kvbaton.text.detokenizer import TextRules
from kvbaton.v1.common_pb2 import Usage
from kvbaton.v1.job_pb2 import Token
from kvbaton_router.dispatch.dispatcher import Dispatcher
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_router.dispatch.request_runner import RequestRunner
from kvbaton_router.output.deltas import ChoiceReader, Delta
from kvbaton_router.request import ChatRequest, CompletionRequest
from kvbaton_router.request.planner import Plan, Planner

_NO_USAGE = Usage()
_TOKENS_BETWEEN_YIELDS = 256  # tokens and logprobs to handle before other tasks run: a few milliseconds' work


class Pipeline:
    def __init__(self, planner: Planner, dispatcher: Dispatcher, timeout_ms: int | None = None) -> None:
        self.planner = planner
        self.dispatcher = dispatcher
        self.fleet = dispatcher.fleet
        self._timeout_ms = timeout_ms

    @asynccontextmanager
    async def generate(
        self, request: ChatRequest | CompletionRequest, request_log: RequestLog, tenant: str
    ) -> AsyncIterator["Generation"]:
        """Plans the request and starts it on the workers, or raises RequestError.

        The `with` block is entered once workers have accepted every prompt. Leaving it cancels any unfinished work.
        """
        try:
            async with asyncio.timeout(self._timeout_ms and self._timeout_ms / 1000):
                planning = partial(self.planner.plan, request, self.fleet.max_seq_len, tenant)
                plan = await self.dispatcher.prepare(planning, tenant, request_log.size)
                request_log.planned(
                    plan, "chat" if isinstance(request, ChatRequest) else "text_completion", request.stream
                )
                with _naming_grammar_param(plan.grammar_param):
                    async with self.dispatcher.run(plan.jobs, plan.n, request_log, tenant) as runner:
                        generation = Generation(plan, runner, self.planner, request_log)
                        try:
                            yield generation
                        finally:
                            if generation.has_output:
                                request_log.answered(generation.usage(), generation.system_fingerprint)
        except TimeoutError:
            message = f"the request took longer than request_timeout_ms, which is {self._timeout_ms}"
            raise RequestError(StatusCode.DEADLINE_EXCEEDED, message) from None


@contextmanager
def _naming_grammar_param(grammar_param: str) -> Iterator[None]:
    """Names the request's field in a worker's refusal of a grammar. The worker does not know which field it was."""
    try:
        yield
    except RequestError as error:
        if error.status is StatusCode.INVALID_ARGUMENT and not error.param:
            error.param = grammar_param
        raise


class Generation:
    """Yields Deltas, in order for each choice, until every choice has finished."""

    def __init__(self, plan: Plan, runner: RequestRunner, planner: Planner, request_log: RequestLog) -> None:
        self.plan = plan
        self._runner = runner
        self._updates = aiter(runner)
        self._planner = planner
        self._request_log = request_log
        self._unfinished = len(plan.jobs) * plan.n
        # The jobs' stop rules differ only in max_tokens, so the first job's serve for all.
        self._text_rules = TextRules(planner.vocabulary, plan.jobs[0].stop, plan.tools)
        self._per_token = 1 + plan.jobs[0].top_logprobs
        self._read_since_yield = 0
        self._readers: dict[int, ChoiceReader] = {}
        self._total = Usage()
        self._reasoning_tokens: dict[int, int] = {}
        self._added: dict[int, Usage] = {}  # each choice's usage, as far as the total includes it
        self._unadded: dict[int, Usage] = {}  # each choice's usage that is not in the total yet
        self._prompts_added: set[int] = set()
        self._scored_prompts: dict[int, Sequence[Token]] = {}

    @property
    def has_output(self) -> bool:
        return bool(self._readers)

    @property
    def reasoning_tokens(self) -> int:
        """The number of reasoning tokens so far, over all choices."""
        return sum(self._reasoning_tokens.values())

    @cached_property
    def system_fingerprint(self) -> str:
        """Read it only once `has_output` is true. Before that, the request may move to another fingerprint."""
        return short_name(self._runner.fingerprint, self._planner.settings)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._unfinished:
            raise StopAsyncIteration
        if self._read_since_yield > _TOKENS_BETWEEN_YIELDS:
            self._read_since_yield = 0
            await asyncio.sleep(0)  # while updates are waiting, nothing else would let other requests run
        number, update = await anext(self._updates)
        plan = self.plan
        index = number * plan.n + update.choice
        if (reader := self._readers.get(index)) is None:
            reader = self._readers[index] = ChoiceReader(index, self._text_rules, plan.custom_tools)
        delta = reader.read(update)
        self._read_since_yield += 1 + len(delta.tokens) * self._per_token
        if update.prompt:  # the prompt's logprobs come once for each job, in its first update
            self._scored_prompts[number] = update.prompt
        if delta.first:
            self._add_prompt(delta, number)
        self._unadded[index] = delta.usage
        self._reasoning_tokens[index] = delta.reasoning_tokens
        if delta.finish_reason:
            self._unfinished -= 1
        self._request_log.relayed(delta)
        return delta

    def _add_prompt(self, delta: Delta, number: int) -> None:
        plan, ids = self.plan, self.plan.jobs[number].prompt
        delta.echo = plan.echoes[number] if plan.echoes else ""
        delta.prompt = self._scored_prompts.get(number, ())
        delta.prompt_ids = ids if plan.returns_prompt_ids else ()
        if delta.echo or delta.prompt or delta.prompt_ids:
            self._read_since_yield += len(ids)

    def usage(self) -> Usage:
        """The totals so far. A prompt counts once, however many choices share it."""
        total = self._total
        while self._unadded:  # a gRPC stream asks at every token, so this must not visit every choice
            index, now = self._unadded.popitem()
            before, self._added[index] = self._added.get(index, _NO_USAGE), now
            total.completion_tokens += now.completion_tokens - before.completion_tokens
            total.draft_tokens_proposed += now.draft_tokens_proposed - before.draft_tokens_proposed
            total.draft_tokens_accepted += now.draft_tokens_accepted - before.draft_tokens_accepted
            if (number := index // self.plan.n) not in self._prompts_added:
                self._prompts_added.add(number)
                total.prompt_tokens += now.prompt_tokens
                total.cached_tokens += now.cached_tokens
        return total
