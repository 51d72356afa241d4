"""A model of how long a batch takes at each size, learned from measurements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RISE = 1.02  # the largest factor by which one slow measurement can raise a cost
FADE = 0.99  # a cost that was measured once is multiplied by this at each step that does not measure it again
TRUSTED = 10  # each measurement of a size slows its fading, up to this many
MOST_OVER_PARTS = 1.25  # a batch's cost is capped at this many times that of the same rows in smaller batches


class _Point(NamedTuple):
    size: int
    seconds: float
    samples: int
    when: int


class CostCurve:
    """Seconds as a function of batch size. It follows the fastest measurements, since interference only adds time.

    It underestimates the sizes that it has measured seldom or not lately. Those sizes then get tried again, so a slow
    first run does not rule one out for good.
    """

    def __init__(self, least_share: float = 0.5) -> None:
        """The estimate for a size that is no longer measured falls to `least_share` of its last measurement."""
        self._least_share = least_share
        self._now = 0
        self._points: dict[int, _Point] = {}  # three to each doubling of the size

    def observe(self, size: int, seconds: float) -> None:
        self._now += 1
        bucket = round(3 * math.log2(size))
        known = self._points.get(bucket, _Point(size, math.inf, 0, 0))
        seconds = min(seconds, known.seconds * size / known.size * RISE)
        self._points[bucket] = _Point(size, seconds, min(known.samples + 1, TRUSTED), self._now)

    def skip(self) -> None:
        """A step has passed with nothing to measure."""
        self._now += 1

    def at(self, sizes: Sequence[float]) -> NDArray[np.float64]:
        points = sorted(self._points.values())
        costs, least_each = [], math.inf
        for p in points:
            least_each = min(least_each, p.seconds / p.size)
            fade = max(self._least_share, FADE ** ((self._now - p.when) / p.samples))
            costs.append(min(p.seconds, MOST_OVER_PARTS * least_each * p.size) * fade)
        known = [p.size for p in points]
        # Past the largest size, cost is taken to rise at the gentlest slope by which any smaller size leads up to it.
        slopes = [(costs[-1] - cost) / (known[-1] - size) for size, cost in zip(known[:-1], costs, strict=False)]
        slope, beyond = max(0, min(slopes, default=0)), np.maximum(np.subtract(sizes, max(known, default=0)), 0)
        return np.asarray(np.interp(sizes, [0, *known], [0, *costs]) + slope * beyond)
