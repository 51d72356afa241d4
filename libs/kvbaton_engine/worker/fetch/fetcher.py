"""Fetches the KV that this worker lacks for a prompt, from its tiers and then from its peers.

For each source, it asks how much is there, compares fetching with computing, reserves blocks, and fills them.

What arrives goes into the prefix cache, and nowhere else. The prompt is then queued like any other, and finds it there.
So a fetch that fails or is given up leaves nothing to undo, and nothing is held while waiting for something else.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from kvbaton.kv.block_hash import Name, chain, pack, root
from kvbaton.model.prefill_work import prefill_work
from kvbaton.runtime.liveness import BEATS_PER_TIMEOUT
from kvbaton.telemetry import tracing
from kvbaton.v1.job_pb2 import Job
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.phases import Incoming
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.fetch.costs import FetchCosts
from kvbaton_engine.worker.fetch.source import Fetched, FetchFailed, Origin, PrefixSource, Wanted

log = logging.getLogger(__name__)

REST_S = 30  # how long a source that was too slow is skipped


class PrefixFetcher:
    def __init__(
        self, core: Core, peers: Callable[[Job], Sequence[PrefixSource]], freeze_s: float, timeout_s: float
    ) -> None:
        self.tiers: list[PrefixSource] = []  # asked in this order, and before a job's peers
        self._engine, self._scheduler, self._counters = core.engine, core.engine.scheduler, core.counters
        self._peers = peers
        self._freeze_s = freeze_s
        self._timeout_s = timeout_s
        self._block = self._scheduler.block_manager.tokens_per_block
        self._costs: dict[Origin, FetchCosts] = defaultdict(FetchCosts)
        self._resting: set[str] = set()  # the ids of the sources that are being skipped
        # By the name of the first missing block; set when the fetch ends.
        self._under_way: dict[Name, asyncio.Event] = {}
        self._fills: set[asyncio.Task[None]] = set()

    def may_help(self, answer: Answer) -> bool:
        """Whether a fetch is worth trying.

        With block reuse off, only an answer that has moved here fetches, for its own KV.
        """
        reuses = self._scheduler.limits.block_reuse or answer.output_length > 0
        return bool(self.tiers or answer.job.peers) and reuses and answer.first_logits >= self._block

    async def fetch(self, answer: Answer, retry: bool) -> Fetched:
        """Fetches from each source that has at least a block more than the pool. Stops at the first that is too slow.

        `retry` says that the job may already have been computed somewhere, which must not count as a cache hit.
        """
        job, fetched = answer.job, Fetched()
        if (wanted := self._wanted(answer)) is None:
            return fetched
        if retry:
            self._scheduler.limit_hits(job, max(wanted.start, job.cached_before))
        lacking = chain(root(wanted.scope), pack(wanted.tokens[: (wanted.start // self._block + 1) * self._block]))
        if another := self._under_way.get(lacking):  # so that a burst with one prefix fetches it once
            with suppress(TimeoutError):
                await asyncio.wait_for(another.wait(), wanted.patience_s)
            wanted = self._wanted(answer)

        with self._announced(lacking):
            for source in (*self.tiers, *self._peers(job)):
                if wanted and source.id not in self._resting:
                    try:
                        positions = await self._fetch_from(source, answer, wanted)
                    except TimeoutError:
                        self._note_failure(source, f"it took more than {wanted.patience_s:.3g} seconds")
                        self._resting.add(source.id)
                        asyncio.get_running_loop().call_later(REST_S, self._resting.discard, source.id)
                        break
                    except FetchFailed as error:
                        self._note_failure(source, str(error))
                        continue
                    if positions:
                        fetched.append((source.origin, positions))
                        wanted = self._wanted(answer)
        return fetched

    async def _fetch_from(self, source: PrefixSource, answer: Answer, wanted: Wanted) -> range:
        async with asyncio.timeout(wanted.patience_s):
            end = await source.find(wanted)
        positions = range(wanted.start, end)
        if len(positions) < self._block:
            return range(0)
        compute_s = self._compute_seconds(wanted.start, end)
        if not (source.always or self._costs[source.origin].favours_fetching(len(positions), compute_s)):
            return range(0)

        with tracing.span("fetch", answer.job.trace) as span:
            span.note({"kvbaton.fetch.origin": source.origin, "kvbaton.fetch.tokens": len(positions)})
            incoming = await self._engine.reserve(answer, end)
            fill = asyncio.create_task(self._fill(source, wanted, end, incoming))
            self._fills.add(fill)
            fill.add_done_callback(self._forget)
            await asyncio.wait([fill], timeout=wanted.patience_s)
            if not fill.done():
                raise TimeoutError
            fill.result()
        return positions

    async def _fill(self, source: PrefixSource, wanted: Wanted, end: int, incoming: Incoming) -> None:
        """Fills the blocks and caches them.

        It may outlive the request, since the blocks stay reserved until writes end.
        """
        now = asyncio.get_running_loop().time
        began = now()
        try:
            filled = await source.fill(wanted, end, incoming.allocation)
        except BaseException:
            self._engine.abandon(incoming)
            raise
        self._engine.publish(incoming, filled)
        self._counters.tokens_fetched += end - wanted.start
        self._costs[source.origin].observe(end - wanted.start, now() - began)

    def _forget(self, fill: asyncio.Task[None]) -> None:
        self._fills.remove(fill)
        if not fill.cancelled() and not isinstance(error := fill.exception(), FetchFailed | TimeoutError | None):
            log.error("a fetch failed with an unexpected error", exc_info=error)

    def _wanted(self, answer: Answer) -> Wanted | None:
        """What to ask the sources for, or None if the pool lacks less than a block.

        Each step of a fetch may take as long as computing would, but at least a heartbeat's interval.
        """
        start, limit = self._scheduler.cached_prefix(answer), answer.first_logits
        if limit - start < self._block:
            return None
        patience_s = max(self._compute_seconds(start, limit) or self._freeze_s, self._freeze_s / BEATS_PER_TIMEOUT)
        scope, whole_blocks = self._scheduler.batch.scope(answer.job), not self._scheduler.limits.partial_reuse
        tokens = answer.tokens[:]  # a copy, since a fill may go on after the answer has begun to grow
        return Wanted(answer.job, tokens, scope, start, limit, whole_blocks, min(patience_s, self._timeout_s))

    def _compute_seconds(self, start: int, end: int) -> float:
        costs = self._engine.costs
        return costs.token_seconds * prefill_work(start, end, costs.doubling_position)

    @contextmanager
    def _announced(self, lacking: Name) -> Iterator[None]:
        ended = self._under_way[lacking] = asyncio.Event()
        try:
            yield
        finally:
            ended.set()
            if self._under_way.get(lacking) is ended:
                del self._under_way[lacking]

    def _note_failure(self, source: PrefixSource, reason: str) -> None:
        log.warning("a fetch from %s failed: %s", source.id, reason)
        self._counters.fetches_failed += 1
