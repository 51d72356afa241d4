"""The workers that a router knows, and which of them may share a request."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Self, TypeVar

from kvbaton.config import ClusterConfig
from kvbaton.errors import Unavailable
from kvbaton.kv.block_hash import Blocking
from kvbaton.kv.fingerprint import PROTOCOL, differences, short_name
from kvbaton.setup_error import SetupError
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.transfer_pb2 import Transport
from kvbaton.v1.worker_pb2 import Counters, Fingerprint, WorkerState, WorkerStatus
from kvbaton_router.workers.cache_index import HashedPrompt
from kvbaton_router.workers.culprits import Culprits
from kvbaton_router.workers.holders import Holder, find_holders
from kvbaton_router.workers.link import CtxLink, GenLink, Link
from kvbaton_router.workers.routing import POLICIES

log = logging.getLogger(__name__)

SomeLink = TypeVar("SomeLink", CtxLink, GenLink)


class Fleet:
    def __init__(self, config: ClusterConfig, vocabulary: Vocabulary) -> None:
        ctx, gen = config.context_servers, config.generation_servers
        if not gen.urls and not gen.dns:
            raise SetupError("a router needs generation_servers.urls or .dns, to know where its workers are")
        self._required = Fingerprint(tokenizer=vocabulary.digest, protocol=PROTOCOL)
        self.ctx_policy, self.gen_policy = POLICIES[ctx.router.type](), POLICIES[gen.router.type]()
        self.culprits = Culprits()
        self._config = config
        self._ctx: list[CtxLink] = []
        self._gen: list[GenLink] = []
        self._numbers = {CtxLink: count(), GenLink: count()}
        self._refusals: dict[Link, str] = {}  # ready workers that cannot be used, and why
        self._max_seq_len = 0
        self._callbacks: list[Callable[[], None]] = []
        self._change = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self.relist(self._config.context_servers.urls, self._config.generation_servers.urls)
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def relist(self, ctx_addresses: Sequence[str], gen_addresses: Sequence[str]) -> None:
        """Dials the workers that are new. Those that are no longer listed finish the jobs that they have."""
        self._ctx = self._relist(CtxLink, self._ctx, ctx_addresses)
        self._gen = self._relist(GenLink, self._gen, gen_addresses)
        self._changed()

    @property
    def ready(self) -> bool:
        """Whether a request would be served. gen can prefill, so it needs no ctx."""
        return bool(self.gens())

    @property
    def max_seq_len(self) -> int:
        """The longest sequence that every ready gen can hold. While none is ready, the last known value."""
        if not self._max_seq_len:
            raise Unavailable("no gen worker is ready yet")
        return self._max_seq_len

    def gens(self, fingerprint: Fingerprint | None = None) -> list[GenLink]:
        return [link for link in self._gen if self._serves(link, fingerprint)]

    def open_gens(self, fingerprint: Fingerprint) -> list[GenLink]:
        """The gens that are not reserved for a job on trial."""
        return [link for link in self.gens(fingerprint) if not link.status.reserved]

    def ctxs(self, fingerprint: Fingerprint | None = None) -> list[CtxLink]:
        return [link for link in self._ctx if self._serves(link, fingerprint)]

    def holders(self, prompt: HashedPrompt, fingerprint: Fingerprint) -> list[Holder[Link]]:
        """The workers of either role from which the start of a prompt could be fetched."""
        if self._config.peer_reads == "never":
            return []
        holders: list[Holder[Link]] = find_holders((*self._ctx, *self._gen), prompt)
        return [holder for holder in holders if self._serves(holder.worker, fingerprint)]

    def blockings(self) -> set[Blocking]:
        """The blockings by which a prompt must be hashed, to be looked up in every cache that is watched."""
        return {link.cache.blocking for link in (*self._ctx, *self._gen) if link.cache.blocking}

    def is_connected(self, address: str) -> bool:
        return any(link.address == address and link.status.pids for link in (*self._ctx, *self._gen))

    def on_change(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    async def next_change(self) -> None:
        await self._change.wait()

    async def describe(self) -> list[dict[str, Any]]:
        links = [*self._ctx, *self._gen]
        statuses = await asyncio.gather(*(link.current_status() for link in links))
        return [self._describe(link, status) for link, status in zip(links, statuses, strict=True)]

    def describe_config(self) -> dict[str, Any]:
        """The configured roles and features, whether or not they are up. `kvbaton verify` checks that it used each."""
        sections = {role: self._config.section(role) for role in ("ctx", "gen")}
        conditional = self._config.conditional_disagg_config
        return {
            "roles": {
                role: {
                    "drafter": section.speculative_config and section.speculative_config.decoding_type,
                    "block_reuse": section.kv_cache_config.enable_block_reuse,
                }
                for role, section in sections.items()
                if section.urls or section.dns
            },
            "max_local_prefill_length": conditional and conditional.max_local_prefill_length,
        }

    def _relist(self, kind: type[SomeLink], links: list[SomeLink], addresses: Sequence[str]) -> list[SomeLink]:
        known = {link.address: link for link in links}
        for link in links:
            link.listed = link.address in addresses
        for address in addresses:
            if address not in known:
                freeze_s = self._config.freeze_timeout_ms / 1000
                link = known[address] = kind(next(self._numbers[kind]), address, freeze_s, self._changed)
                # Other routers may give this worker a different id.
                if address not in self._config.section(kind.role).urls:
                    log.info("found %s at %s", link.id, address)
                task = asyncio.create_task(link.keep_open())
                self._tasks.add(task)
                task.add_done_callback(self._tasks.remove)
        return [link for link in known.values() if link.listed]

    def _serves(self, link: Link, fingerprint: Fingerprint | None) -> bool:
        return link.ready and link not in self._refusals and fingerprint in (None, link.status.fingerprint)

    def _changed(self) -> None:
        before, self._refusals = self._refusals, {}
        for link in (*self._gen, *self._ctx):  # gens first: a ctx must match a gen that was not refused
            if link.ready and (reason := self._refusal(link)):
                self._refusals[link] = reason
                if before.get(link) != reason:
                    log.error("%s at %s is refused: %s", link.id, link.address, reason)
        self._max_seq_len = min((link.status.max_seq_len for link in self.gens()), default=self._max_seq_len)
        placing = self._config.places_by_time and bool(self._ctx)
        fetching = self._config.peer_reads != "never" and len(self._ctx) + len(self._gen) > 1
        for links, policy in ((self._ctx, self.ctx_policy), (self._gen, self.gen_policy)):
            for link in links:
                link.watch_cache(fetching or placing or (policy.reads_caches and len(links) > 1))
        self._change.set()
        self._change.clear()
        for callback in self._callbacks:
            callback()

    def _refusal(self, link: Link) -> str:
        theirs = link.status.fingerprint
        if reason := differences(self._required, Fingerprint(tokenizer=theirs.tokenizer, protocol=theirs.protocol)):
            return f"it does not match this router: {reason}"
        if isinstance(link, CtxLink) and (gens := self.gens()) and not self.gens(theirs):
            return f"it does not pair with {gens[0].id}: {differences(theirs, gens[0].status.fingerprint)}"
        return ""

    def _describe(self, link: Link, status: WorkerStatus) -> dict[str, Any]:
        state = WorkerState.Name(status.state).removeprefix("WORKER_STATE_").lower()
        if link in self._refusals:
            state = "down"
        elif state == "ready" and not link.ready:
            state = "starting"  # it would get no job from this router yet
        return {
            "id": link.id,
            "role": link.role,
            "address": link.address,
            "state": state,
            "detail": self._refusals.get(link, status.detail),
            "fingerprint": short_name(status.fingerprint) if status.HasField("fingerprint") else None,
            "pids": list(status.pids),
            "sidecar_pids": list(status.sidecar_pids),
            "transport": Transport.Name(status.transport).removeprefix("TRANSPORT_").lower()
            if status.transport
            else None,
            "max_seq_len": status.max_seq_len,
            "blocks_total": status.blocks_total,
            "blocks_in_use": status.blocks_in_use,
            "blocks_indexed": len(link.cache.stored) if link.cache.blocking else None,
            "requests_waiting": status.requests_waiting,
            "requests_running": status.requests_running,
            **{name: getattr(status.counters, name) for name in Counters.DESCRIPTOR.fields_by_name},
        }
