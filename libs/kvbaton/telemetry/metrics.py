"""A process's Prometheus metrics. Each service declares its own, in prometheus_client's default registry."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import prometheus_client
from prometheus_client.core import REGISTRY, HistogramMetricFamily, Metric

# From a decode step on a GPU to a long answer on a CPU. Three to a decade, so a quantile is right to within 2.5 times.
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0)

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY.unregister(prometheus_client.GC_COLLECTOR)
REGISTRY.unregister(prometheus_client.PLATFORM_COLLECTOR)


class TokenHistogram:
    """A histogram that is cheap enough to update for every token. It has no lock, so only the event loop may use it."""

    def __init__(self, name: str, meaning: str, bounds: tuple[float, ...]) -> None:
        self._name = name
        self._meaning = meaning
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        REGISTRY.register(self)

    def share(self, seconds: float, tokens: int) -> None:
        """Records `tokens` observations, each an equal part of `seconds`."""
        self._counts[bisect_left(self._bounds, seconds / tokens)] += tokens
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        buckets = zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True)
        yield HistogramMetricFamily(self._name, self._meaning, list(buckets), self._sum)


@dataclass(frozen=True)
class Collector:
    """Wraps a function in the collector interface of prometheus_client."""

    collect: Callable[[], Iterable[Metric]]


@contextmanager
def collecting(read: Callable[[], Iterable[Metric]]) -> Iterator[None]:
    """Calls `read` on the event loop at each scrape, to export figures that are already counted elsewhere."""
    REGISTRY.register(collector := Collector(read))
    try:
        yield
    finally:
        REGISTRY.unregister(collector)
