"""How many tokens to draft: the count that should give the most tokens a second, from what steps have measured."""

import math
from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import mul

import numpy as np

from kvbaton_engine.scheduling.cost_curve import CostCurve

MEMORY = 0.99  # the decay of the running counts at each step
HOPE = 0.3  # an optimistic prior: this fraction of a success is added to every count
MARGIN = 1.02  # drafting more must look this much better, so that a tie goes to the cheaper step


class AdaptiveWidth:
    """Chooses one draft length (width) for a whole step. A proposal that has confidences is then trimmed by those."""

    def __init__(self, most: int, steps: CostCurve, one_pass: bool = False) -> None:
        """`steps` has the target's costs. `one_pass` is for a drafter that costs the same at any width above 0."""
        self._most = most
        self.width = most  # the last that was chosen
        self._passes = np.minimum(np.arange(most + 1), 1 if one_pass else most)  # the drafter's passes at each width
        self.steps = steps
        self._drafter = CostCurve(least_share=0)  # the cost of one drafter pass, by the number of sequences
        self._warm = False  # the first pass pages the drafter's weights in, so its time is ignored
        # For each place in a proposal, fading counts of how often it was asked for, filled, verified and accepted.
        self._counts = np.zeros((4, most))
        # Fading counts of the drafts that were accepted, and that the drafter's confidences promised.
        self._calibration = np.zeros(2)
        self._least_chance = 0.0  # the lowest chance of acceptance at which a draft is worth its row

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
        """Returns the width for a step with this many sequences.

        Call it once a step, since it also decays the counts.
        """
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
        verifying = self.steps.at(rows.tolist())
        seconds = verifying + drafting * self._passes
        if not seconds[0]:
            return self._most
        speeds = tokens / seconds
        # The width rises gradually, because one try of the full width can cost a large batch as much as several steps.
        self.width = width = min(int(np.argmax(speeds * MARGIN >= speeds.max())), 2 * self.width + 1)
        # A row costs the tokens that the batch would have made in its time.
        row_seconds = (verifying[width] - verifying[0]) / (rows[width] - rows[0]) if width else 0
        self._least_chance = sequences * speeds[width] * row_seconds
        return width

    def worth_verifying(self, confidences: Sequence[float]) -> int:
        """How many of a proposal's drafts are worth their rows.

        The decision for a draft depends on no later confidence.
        """
        accepted, promised = self._calibration + HOPE
        bar = self._least_chance * promised / accepted
        return sum(1 for _ in takewhile(lambda chance: chance >= bar, accumulate(confidences, mul)))
