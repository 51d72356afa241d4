"""Which workers have the start of a prompt, by the index. A job names them, so that its worker can fetch from them."""

from collections.abc import Iterable
from typing import Generic, NamedTuple

from kvbaton_router.workers.cache_index import HashedPrompt
from kvbaton_router.workers.routing import Worker

MOST_PEERS = 3  # that a job names


class Holder(NamedTuple, Generic[Worker]):
    worker: Worker
    tokens: int


def find_holders(workers: Iterable[Worker], prompt: HashedPrompt) -> list[Holder[Worker]]:
    """Those that have a block of it, or are computing one: the longest prefix first, and then the least loaded."""
    holders = (Holder(worker, tokens) for worker in workers if (tokens := worker.cache.lendable(prompt)))
    return sorted(holders, key=lambda holder: (-holder.tokens, holder.worker.load))


def peers_for(worker: Worker, holders: Iterable[Holder[Worker]], prompt: HashedPrompt) -> list[Holder[Worker]]:
    """The best of those that have more than `worker` has."""
    own = worker.cache.lendable(prompt, computing=False)
    return [holder for holder in holders if holder.tokens > own and holder.worker is not worker][:MOST_PEERS]
