"""Both ends of an Offer, for a handoff and a peer read alike: opening blocks to another worker, and reading them."""

import asyncio
from collections.abc import Mapping, Sequence

from kvbaton.v1.handoff_pb2 import KvLayout, Offer
from kvbaton.v1.transfer_pb2 import PullResponse, SidecarAddress
from kvbaton_engine.kv_cache.layout import block_ranges
from kvbaton_engine.kv_cache.transfer import Transfer
from kvbaton_engine.worker.sidecar import Sidecar

Pulls = asyncio.Future[list[PullResponse | BaseException]]


def make_offer(
    sidecars: Sequence[Sidecar], layouts: Sequence[KvLayout], groups: Mapping[str, Offer.Blocks], lease_ms: int
) -> Offer:
    """Opens these blocks in every rank's pool, until the offer is recalled."""
    ids = {name: blocks.ids for name, blocks in groups.items()}
    first, *others = (
        Offer.Rank(sidecar=sidecar.lend(*block_ranges(layout, ids)), layout=layout)
        for sidecar, layout in zip(sidecars, layouts, strict=True)
    )
    return Offer(lease_ms=lease_ms, sidecar=first.sidecar, layout=first.layout, groups=groups, other_ranks=others)


def recall_offer(sidecars: Sequence[Sidecar], offer: Offer) -> None:
    for sidecar, source in zip(sidecars, _sources(offer), strict=True):
        sidecar.recall(source)


def start_pulls(
    sidecars: Sequence[Sidecar], offer: Offer, transfer: Transfer, timeout_ms: int, patience_ms: int = 0
) -> Pulls:
    """Has each rank's sidecar read directly from the other worker's sidecars, all at the same time.

    The result must never be cancelled, since only its completion shows that nothing more will be written to the pool.
    """
    sources = _sources(offer)
    pulls = (sidecars[to].pull(sources[of], ranges, timeout_ms, patience_ms) for (of, to), ranges in transfer.items())
    return asyncio.gather(*pulls, return_exceptions=True)


def first_error(pulls: Pulls) -> BaseException | None:
    return next((each for each in pulls.result() if isinstance(each, BaseException)), None)


def _sources(offer: Offer) -> list[SidecarAddress]:
    return [offer.sidecar, *(rank.sidecar for rank in offer.other_ranks)]
