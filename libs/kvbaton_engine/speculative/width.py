"""How many tokens to draft: the count that should give the most tokens a second, from what steps have measured."""

import math
from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MEMORY = 0.99  # the weight that a count keeps from one step to the next
HOPE = 0.3  # of a success, added to every count
RISE = 1.02  # the most that one slow measurement can raise a cost by
FADE = 0.99  # how much cheaper a cost that was measured once looks, for each step that does not measure it again
TRUSTED = 10  # measurements, past which more do not slow that fading
MOST_OVER_PARTS = 1.25  # what a batch may be taken to cost, over what it would in smaller batches
MARGIN = 1.02  # drafting more must look this much better, so that a tie goes to the cheaper step


class _Point(NamedTuple):
    size: int
    seconds: float
    samples: int
    when: int


class CostCurve:
    """Seconds by size of batch. Interference only ever adds time, so it follows the low edge of what it sees.

    It is an optimist about sizes that it has seen seldom, or not lately. So they get tried, and it learns, however
    slow their first runs were.
    """

    def __init__(self, least_share: float = 0.5) -> None:
        """A cost fades to `least_share` of what was measured."""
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


class AdaptiveWidth:
    """One width for a whole step. Where the drafter gives confidences, each proposal is then cut by its own."""

    def __init__(self, most: int, one_pass: bool = False) -> None:
        """`one_pass` is for a drafter whose cost is about the same for any width above 0."""
        self._most = most
        self.width = most  # the last that was chosen
        self._passes = np.minimum(np.arange(most + 1), 1 if one_pass else most)  # of the drafter, for each width
        self._target = CostCurve()  # a step, by its rows
        self._drafter = CostCurve(least_share=0)  # one of its passes, by the count of sequences
        self._warm = False  # its first pass pages its weights in, and says nothing of later ones
        # For each place in a proposal, fading counts of how often it was asked for, filled, verified and accepted.
        self._counts = np.zeros((4, most))
        # Fading counts of the drafts that were accepted, and that the drafter's confidences promised.
        self._calibration = np.zeros(2)
        self._least_chance = 0.0  # of being accepted, at which a draft pays for its row

    def observe_step(self, rows: int, seconds: float) -> None:
        self._target.observe(rows, seconds)

    def observe_verdict(self, proposed: int, accepted: int, confidences: Sequence[float] = ()) -> None:
        self._counts[2, :proposed] += 1
        self._counts[3, :accepted] += 1
        if confidences and math.isfinite(promised := sum(accumulate(confidences, mul))):
            self._calibration += accepted, promised

    def observe_drafting(self, widths: Sequence[int], lengths: Sequence[int], seconds: float) -> None:
        for width, length in zip(widths, lengths, strict=True):
            self._counts[0, :width] += 1
            self._counts[1, :length] += 1
        if self._warm:
            self._drafter.observe(len(widths), seconds / self._passes[max(widths)])
        self._warm = True

    def choose(self, sequences: int) -> int:
        """Called once a step."""
        self._counts *= MEMORY
        self._calibration *= MEMORY
        if not self.width:
            self._drafter.skip()
        # A place that goes unused drifts back to the rate that HOPE alone gives, which is 1, and is tried again.
        asked, filled, verified, accepted = self._counts + HOPE
        fill = filled / asked
        rows = sequences * np.cumsum([1, *fill])
        tokens = np.cumsum([1, *(fill * np.minimum.accumulate(accepted / verified))])
        (drafting,) = self._drafter.at([sequences])
        verifying = self._target.at(rows.tolist())
        seconds = verifying + drafting * self._passes
        if not seconds[0]:
            return self._most
        speeds = tokens / seconds
        # It rises by stages, because one try of the full width can cost a large batch as much as several steps.
        self.width = width = min(int(np.argmax(speeds * MARGIN >= speeds.max())), 2 * self.width + 1)
        # A row costs the tokens that the batch would have made in its time.
        row_seconds = (verifying[width] - verifying[0]) / (rows[width] - rows[0]) if width else 0
        self._least_chance = sequences * speeds[width] * row_seconds
        return width

    def worth_verifying(self, confidences: Sequence[float]) -> int:
        """How many of a proposal's drafts pay for their rows. Whether one does depends on no later confidence."""
        accepted, promised = self._calibration + HOPE
        bar = self._least_chance * promised / accepted
        return sum(1 for _ in takewhile(lambda chance: chance >= bar, accumulate(confidences, mul)))
