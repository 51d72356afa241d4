"""One attempt at a job, and the load and expected cache contents that the router counts for it on each worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.kv.block_hash import Name
from kvbaton.v1.job_pb2 import Choice, Job, Update
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_router.workers.cache_index import HashedPrompt
from kvbaton_router.workers.holders import Holder, peers_for
from kvbaton_router.workers.link import CtxLink, GenLink, Link
from kvbaton_router.workers.placement import work_for


class Prefill(NamedTuple):
    """What a prompt adds to the load and the backlog of the worker that computes it."""

    link: Link
    tokens: int
    work: int
    blocks: Sequence[Name]


@dataclass
class Attempt:
    """One try at the unfinished choices, under a new job id, so that late updates of an earlier try are ignored."""

    job: Job
    choices: dict[int, Choice]  # a copy of the journal, from the start of the attempt
    fingerprint: Fingerprint
    holders: Sequence[Holder[Link]] = ()  # the workers that have a prefix of it cached, the best first
    ctx: CtxLink | None = None
    gen: GenLink | None = None
    sent_to_gen: set[int] = field(default_factory=set)
    needing_ctx: set[int] = field(default_factory=set)  # choices that gen has not yet sent tokens for
    decode_load: int = 0  # what its choices add to gen's load
    prefill: Prefill | None = None  # set until the first token arrives
    expected: dict[Link, Sequence[Name]] = field(default_factory=dict)  # the blocks that each worker will cache
    gen_updates: int = 0  # how many updates with tokens gen has sent, over all choices
    alone: bool = False  # its gen is reserved for it, and runs no other job
    moving: bool = False  # its gen is draining, and has been asked to suspend it

    @property
    def gen_steps(self) -> float:
        return self.gen_updates / len(self.choices)

    @property
    def length(self) -> int:
        """The length of the longest sequence that the attempt starts from: the prompt and the output so far."""
        return len(self.job.prompt) + max(len(choice.output) for choice in self.choices.values())

    @property
    def held(self) -> int:
        """The length of the longest prefix that any worker has cached."""
        return self.holders[0].tokens if self.holders else 0

    def set_decode_load(self, load: int) -> None:
        if self.gen:
            self.gen.load += load - self.decode_load
            self.decode_load = load

    def begin_prefill(self, link: Link, prompt: HashedPrompt) -> None:
        """Adds the prefill to the worker's load, and lists in the job the peers from which it can fetch a prefix.

        The load counts only the tokens that neither the worker nor a peer has cached.
        """
        self.job.peers.extend(peer.as_peer(tokens) for peer, tokens in peers_for(link, self.holders, prompt))
        start = min(max(prompt.length - link.cache.match(prompt).uncached, self.held), self.length - 1)
        work, blocks = work_for(link, start, self.length), link.cache.begin_computing(prompt, start)
        self.prefill = Prefill(link, max(1, prompt.length - start), work, blocks)
        link.load += self.prefill.tokens
        link.backlog += self.prefill.work

    def end_prefill(self) -> None:
        if prefill := self.prefill:
            self.prefill = None
            prefill.link.load -= prefill.tokens
            prefill.link.backlog -= prefill.work
            prefill.link.cache.end_computing(prefill.blocks)

    def release(self, link: Link | None, cancel: bool = True) -> None:
        if link:
            if cancel:
                link.cancel(self.job.id)
            link.cache.stop_expecting(self.expected.pop(link, ()))


class SuspendedJob(NamedTuple):
    """A job that is suspended on a draining gen. The gen stays up until `release`, so that its KV can be fetched."""

    gen: GenLink
    job_id: str

    def release(self) -> None:
        self.gen.cancel(self.job_id)

    def on_update(self, link: Link, update: Update) -> None:
        """Ignores the update, since the job's next attempt has taken over."""

    def on_lost(self, link: Link, planned: bool) -> None:
        """Does nothing: the next attempt's worker recomputes any KV that it could not fetch."""
