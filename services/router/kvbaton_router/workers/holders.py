"""Finds the workers that have a prefix of a prompt cached. A job lists them, so that its worker can fetch the KV."""

from collections.abc import Iterable
from typing import Generic, NamedTuple

from kvbaton_router.workers.cache_index import HashedPrompt
from kvbaton_router.workers.routing import Worker

MOST_PEERS = 3  # the most peers that one job lists


class Holder(NamedTuple, Generic[Worker]):
    worker: Worker
    tokens: int


def find_holders(workers: Iterable[Worker], prompt: HashedPrompt) -> list[Holder[Worker]]:
    """The workers that have or are computing a prefix of the prompt: the longest first, then the least loaded."""
    holders = (Holder(worker, tokens) for worker in workers if (tokens := worker.cache.lendable(prompt)))
    return sorted(holders, key=lambda holder: (-holder.tokens, holder.worker.load))


def peers_for(worker: Worker, holders: Iterable[Holder[Worker]], prompt: HashedPrompt) -> list[Holder[Worker]]:
    """The best few holders among those that have a longer prefix than `worker` has."""
    own = worker.cache.lendable(prompt, computing=False)
    return [holder for holder in holders if holder.tokens > own and holder.worker is not worker][:MOST_PEERS]
