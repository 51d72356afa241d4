"""Verification for logits that lie in the host's memory.

A token can be looked at as soon as it is picked, so the rows after a refused draft are never sampled.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvbaton.v1.job_pb2 import Token
from kvbaton_engine.backends.base import Draw, Noise, Ruling, ScoreSource, Trial, at_hand


class HostLogits(ABC):
    """Implements `Logits`, given how to sample and score single rows."""

    @abstractmethod
    def sample(self, draws: Sequence[Draw]) -> list[int | None]: ...

    @abstractmethod
    def distribution(self, draw: Draw) -> NDArray[np.float32]: ...

    @abstractmethod
    def score(self, sources: Sequence[ScoreSource], tokens: Sequence[int], top: Sequence[int]) -> list[Token]:
        """Each token's logprob under its source, with the `top` likeliest."""

    @abstractmethod
    def rank(self, row: int, token: int) -> int:
        """The token's place in its row, where 1 is the likeliest and ties go to the lower id."""

    def distributions(self, draws: Sequence[Draw]) -> list[NDArray[np.float32]]:
        return [self.distribution(draw) for draw in draws]

    def verify(self, trials: Sequence[Trial]) -> list[Ruling]:
        rulings = {trial: Ruling() for trial in trials}
        going, at = [trial for trial in trials if trial.draws], 0
        while going:
            sampled = iter(self.sample([trial.draws[at] for trial in going if at >= trial.ratio_tests]))
            accepted = []
            for trial in going:
                token = self._ratio_test(trial, at) if at < trial.ratio_tests else next(sampled)
                if rulings[trial].add(token, trial.drafts[at] if at < len(trial.drafts) else None):
                    accepted.append(trial)
            at += 1
            going = [trial for trial in accepted if at < len(trial.draws)]
        if scored := {trial: rulings[trial] for trial in trials if trial.prompt or trial.logprobs}:
            self._score_all(scored)
        return list(rulings.values())

    def _score_all(self, rulings: dict[Trial, Ruling]) -> None:
        questions: list[tuple[ScoreSource, int, int]] = []
        for trial, ruling in rulings.items():
            questions += [(row, token, trial.prompt_top) for row, token in enumerate(trial.prompt, trial.first_row)]
            if trial.logprobs:
                questions += [(trial.score_source(at), token.id, trial.top) for at, token in enumerate(ruling.tokens)]
        scores = iter(self.score(*zip(*questions, strict=True)) if questions else ())
        for trial, ruling in rulings.items():
            ruling.prompt = [next(scores) for _ in trial.prompt]
            for row, scored in enumerate(ruling.prompt, trial.first_row):
                scored.rank = self.rank(row, scored.id)
            if trial.logprobs:
                ruling.tokens = [next(scores) for _ in ruling.tokens]

    def _ratio_test(self, trial: Trial, at: int) -> int | None:
        draw, token = trial.draws[at], at_hand(trial.drafts)[at]
        p = self.distribution(draw).astype(np.float64)
        if not p.any():
            return None
        if trial.distributions:
            q = at_hand(trial.distributions)[at]
        else:
            q = np.zeros(len(p), np.float32)
            q[token] = 1
        if _uniform(draw, Noise.TEST) * q[token] < p[token]:
            return token
        residual = np.cumsum(np.maximum(p - q, 0))
        if residual[-1] == 0:  # p and q differ by rounding alone
            residual = np.cumsum(p)
        return int(np.searchsorted(residual, _uniform(draw, Noise.RESIDUAL) * residual[-1], side="right"))


def _uniform(draw: Draw, noise: Noise) -> float:
    """In [0, 1), from a counter-based generator: like the sampler's noise, it has no state."""
    bits = np.random.Philox(key=draw.sampling.seed, counter=[0, draw.position, draw.choice, noise]).random_raw()
    return (int(bits) >> 11) / 2**53
