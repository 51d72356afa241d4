"""The one interface of all drafters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from kvbaton_engine.backends.base import DeviceStates, Distribution, Logits, Noise, TokenId
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import Proposal

NO_STATES: DeviceStates = np.empty((0, 0), np.float32)


@dataclass(frozen=True, eq=False, slots=True)
class Ask:
    """A request for one sequence's drafts, made just after a step of the target."""

    answer: Answer
    # A drafter keeps its KV in `allocation.draft_blocks`, and updates `allocation.drafted`. It keeps any other state in
    # a weak dictionary keyed by the allocation. A resumed answer has a new allocation, so that state is then rebuilt.
    allocation: Allocation
    start: int  # the step computed the committed tokens from here
    end: int  # to here
    width: int  # the most tokens to propose; 0 in the middle of a prompt, and at an answer's end
    # The target's hidden states from `start` to `end`, with the captured layers side by side.
    hidden: DeviceStates = field(default_factory=lambda: NO_STATES)


class Drafter(Protocol):
    def propose(self, asks: Sequence[Ask], active: bool) -> Sequence[Proposal]:
        """A proposal for each ask, made token by token or all at once. It is called after every step.

        While speculation is not `active`, the drafter should put off any work that it can do later, except for asks
        whose `width` is not 0. It should not read from the device: tokens sampled there can go into its next pass and
        its proposal as `Pending` values.
        """


@dataclass(eq=False, slots=True)
class Guesses:
    """A proposal that a draft model is building, a token at a time."""

    ask: Ask
    tokens: list[TokenId] = field(default_factory=list)
    distributions: list[Distribution] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    def proposal(self) -> Proposal:
        return Proposal(self.tokens, self.distributions, self.confidences)


def guess_next(logits: Logits, rows: Sequence[Guesses], rejection_sampling: bool) -> list[Guesses]:
    """Samples one more token for each of `rows`, and returns those that still want more.

    By default, drafts are sampled with the target's noise, so they agree with its samples as often as the two models
    allow. Rejection sampling instead needs independent noise, and the distributions that the drafts came from. There, a
    position that is drafted again gets new noise, because its discarded draft may have influenced the lengths of later
    proposals.
    """
    draws = []
    for row, guesses in enumerate(rows):
        ahead = len(guesses.tokens)
        noise = Noise.DRAFT + ahead * len(Noise) if rejection_sampling else Noise.SAMPLE
        draws.append(guesses.ask.answer.draft_draw(row, ahead, noise))
    drawn = {}
    for guesses, draw, token in zip(rows, draws, logits.sample(draws), strict=True):
        if token is not None:
            guesses.tokens.append(token)
            drawn[guesses] = draw
    if rejection_sampling:
        tested = {guesses: draw for guesses, draw in drawn.items() if draw.sampling.temperature > 0}
        for guesses, distribution in zip(tested, logits.distributions(list(tested.values())), strict=True):
            guesses.distributions.append(distribution)
    return [guesses for guesses in drawn if len(guesses.tokens) < guesses.ask.width]
