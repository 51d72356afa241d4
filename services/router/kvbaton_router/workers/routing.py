"""The policies that choose which of the eligible workers gets a job. docs/architecture.md gives the reasons."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary

from kvbaton.kv.block_hash import Name
from kvbaton_router.workers.cache_index import CacheIndex, HashedPrompt

# Load is counted in prompt tokens to compute.
PULLED_TOKEN_LOAD = 1 / 16  # of a token whose KV comes from another worker
CHOICE_LOAD = 256  # of a choice that is being decoded
# Recomputing a cached token delays every later job too, so it counts as this many tokens of a worker's load.
PATIENCE = 8
PREFIXES_REMEMBERED = 4096


class Candidate(Protocol):
    load: int  # work sent and not yet done
    cache: CacheIndex


Worker = TypeVar("Worker", bound=Candidate)


class RoundRobin:
    reads_caches = False

    def __init__(self) -> None:
        self._turns = count()

    def pick(self, workers: Sequence[Worker], prompt: HashedPrompt, token_cost: float = 1) -> Worker:
        """`token_cost` is the work of each token of the prompt that the worker lacks."""
        return workers[next(self._turns) % len(workers)]


class LeastLoaded(RoundRobin):
    """Takes turns among equals, so that a quiet cluster still uses every worker."""

    def pick(self, workers: Sequence[Worker], prompt: HashedPrompt, token_cost: float = 1) -> Worker:
        least = min(worker.load for worker in workers)
        return super().pick([worker for worker in workers if worker.load == least], prompt)


class CacheAware(RoundRobin):
    """Prefers the worker that has the most of the prompt, for as long as that is cheaper than a second copy.

    This is the ski-rental rule. When a job goes to the worker that has its prefix, and not to the least loaded one, its
    extra wait and the work that it adds there count as that prefix's rent. Once the rent reaches the cost of a second
    copy, the job goes to the least loaded worker, which then has the prefix too. A conversation stays where it is,
    since each turn has a new and longer prefix, while a popular system prompt spreads.
    """

    reads_caches = True

    def __init__(self) -> None:
        super().__init__()
        self._last_turn: WeakKeyDictionary[Candidate, int] = WeakKeyDictionary()
        self._rents: OrderedDict[Name, float] = OrderedDict()

    def pick(self, workers: Sequence[Worker], prompt: HashedPrompt, token_cost: float = 1) -> Worker:
        workers = sorted(workers, key=lambda worker: (worker.load, self._last_turn.get(worker, -1)))
        matches = {worker: worker.cache.match(prompt) for worker in workers}
        work = {worker: token_cost * match.uncached for worker, match in matches.items()}
        idlest, best = workers[0], min(workers, key=lambda worker: worker.load + PATIENCE * work[worker])
        if best is not idlest:
            prefix = matches[best].prefix
            rent = self._rents.pop(prefix, 0) + best.load - idlest.load + work[best]
            if rent >= PATIENCE * (work[idlest] - work[best]):
                best = idlest
            else:
                self._rents[prefix] = rent
                if len(self._rents) > PREFIXES_REMEMBERED:
                    self._rents.popitem(last=False)
        self._last_turn[best] = next(self._turns)
        return best


POLICIES = {"round_robin": RoundRobin, "load_balancing": LeastLoaded, "kv_cache_aware": CacheAware}
