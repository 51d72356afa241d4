"""The ctx role: each answer runs to its next token, and then its blocks go on lease."""

import asyncio
from collections.abc import Sequence
from functools import partial

from kvbaton.errors import Unavailable
from kvbaton.v1.handoff_pb2 import ChunkReady, Handoff, Offer
from kvbaton.v1.job_pb2 import Update
from kvbaton_ctx.lease import Lease
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.fetch.fetcher import PrefixFetcher
from kvbaton_engine.worker.offers import make_offer, recall_offer
from kvbaton_engine.worker.role import Role, Submit
from kvbaton_engine.worker.session import Ticket
from kvbaton_engine.worker.sidecar import Sidecar


class CtxRole(Role):
    needs_sidecar = True

    def __init__(self, core: Core, sidecars: Sequence[Sidecar], timeout_ms: int, fetcher: PrefixFetcher) -> None:
        super().__init__(core, sidecars, timeout_ms, fetcher)
        core.engine.hand_off_drafts()
        # By job id and choice. An ended lease stays until its job goes, so that a late claim is answered at once.
        self._leases: dict[tuple[str, int], Lease] = {}
        self._arrival = asyncio.Event()

    def output_length(self, submit: Submit) -> int:
        return min(submit.job.stop.max_tokens, 1 + max(len(choice.output) for choice in submit.choices))

    def begin(self, ticket: Ticket, answers: Sequence[Answer], submit: Submit) -> None:
        recall = partial(recall_offer, self.sidecars)
        for answer in answers:
            lease = Lease(self.timeout_ms / 1000, self.core.engine.free, recall, ticket.job.trace)
            self._leases[ticket.job.id, answer.index] = lease
        self._arrival.set()
        self._arrival.clear()
        super().begin(ticket, answers, submit)

    def after_step(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            answer, allocation, update = chunk.answer, chunk.allocation, chunk.outcome.update
            lease = self._leases[answer.job.id, answer.index]
            if update and (chunk.outcome.failed or answer.finished):
                lease.finish(update)
                continue
            lease.offer(allocation, self._offer)
            ready = ChunkReady(tokens={t.group.name: min(t.computed, allocation.computed) for t in allocation.tables})
            if update is None:
                lease.chunk_ready(ready)
            else:
                (first_token,) = update.tokens
                proposal = chunk.outcome.proposal.to_message()
                handoff = Handoff(ready=ready, first_token=first_token, usage=update.usage, proposal=proposal)
                lease.hand_off(self.core.engine.scheduler.detach(answer), handoff)

    def on_queued(self, answer: Answer) -> None:
        self._leases[answer.job.id, answer.index].withdraw_offer()

    def end(self, ticket: Ticket) -> None:
        super().end(ticket)
        failure = Unavailable("the job was cancelled on its ctx worker").to_failure()
        for answer in ticket.answers:
            update = Update(job_id=ticket.job.id, choice=answer.index, failure=failure)
            self._leases.pop((ticket.job.id, answer.index)).finish(update)

    async def find_lease(self, job_id: str, choice: int) -> Lease:
        """Waits for the lease to exist, since gen's claim may arrive before the router's job. Raises TimeoutError."""
        async with asyncio.timeout(self.timeout_ms / 1000):
            while (job_id, choice) not in self._leases:
                await self._arrival.wait()
        return self._leases[job_id, choice]

    def _offer(self, allocation: Allocation) -> Offer:
        """Offers the blocks that are still needed at the prompt's end. All of them were allocated on admission."""
        groups = {t.group.name: Offer.Blocks(skipped=t.lasting, ids=t.blocks[t.lasting :]) for t in allocation.tables}
        return make_offer(self.sidecars, self.core.layouts, groups, self.timeout_ms)
