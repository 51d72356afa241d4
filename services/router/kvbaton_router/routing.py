"""Which of several able workers gets a job."""

from collections.abc import Sequence
from itertools import count
from typing import Protocol, TypeVar


class Loaded(Protocol):
    load: int


Worker = TypeVar("Worker", bound=Loaded)


class RoundRobin:
    def __init__(self) -> None:
        self._turns = count()

    def pick(self, workers: Sequence[Worker]) -> Worker:
        return workers[next(self._turns) % len(workers)]


class LeastLoaded(RoundRobin):
    """Takes turns among equals, so that a quiet cluster still uses every worker."""

    def pick(self, workers: Sequence[Worker]) -> Worker:
        least = min(worker.load for worker in workers)
        return super().pick([worker for worker in workers if worker.load == least])


POLICIES = {"round_robin": RoundRobin, "load_balancing": LeastLoaded, "kv_cache_aware": LeastLoaded}
