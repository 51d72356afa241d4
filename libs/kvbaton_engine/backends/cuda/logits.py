"""Logits that stay on the GPU. Only `verify` waits for the GPU, and it reads all of a step's results at once."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.v1.job_pb2 import Sampling, Token
from kvbaton_engine.backends.base import Draw, Pending, Ruling, TokenId, Trial
from kvbaton_engine.backends.cuda.device import current
from kvbaton_engine.backends.cuda.pending import pending_rows, read, token_ids
from kvbaton_engine.backends.cuda.sampler import NO_TOKEN, Question, Sampler

Place = tuple[Trial, int]  # one of a trial's draws, by its index
Questions = dict[Place, Question]
Item = TypeVar("Item")

_ROWS_AT_ONCE = 128  # sorting or testing a row takes several times its memory


class CudaLogits:
    def __init__(self, logits: Tensor) -> None:
        self.tensor = logits  # [row, token id]
        self._sampler = Sampler(logits)

    @property
    def values(self) -> NDArray[np.float32]:
        """A copy, as [row, token id]."""
        return self.tensor.to("cpu", copy=True).numpy()

    def sample(self, draws: Sequence[Draw]) -> list[Pending]:
        with current(self.tensor.device):
            return pending_rows(self._sampler.sample(draws)) if draws else []

    def distributions(self, draws: Sequence[Draw]) -> list[Pending]:
        with current(self.tensor.device):
            return pending_rows(self._sampler.probabilities(draws)) if draws else []

    def verify(self, trials: Sequence[Trial]) -> list[Ruling]:
        """Samples every row, since the host cannot know which drafts are rejected until it has read the results."""
        places = [(trial, at) for trial in trials for at in range(len(trial.draws))]
        coupled = [(trial, at) for trial, at in places if at >= trial.ratio_tests]
        tested = [(trial, at) for trial, at in places if at < trial.ratio_tests]
        places = coupled + tested
        if not places and not any(trial.prompt for trial in trials):
            return [Ruling() for _ in trials]

        with current(self.tensor.device):
            drafts = token_ids([_draft(*place) for place in places], self.tensor.device)
            picks = self._pick(coupled, tested, drafts)
            raw, processed = _questions(trials, places, picks)
            parts = [*_parts([*raw.values()]), *_parts([*processed.values()])]
            picked, drafted, *scored = read([picks, drafts, *map(self._sampler.score, parts)])
        pairs = dict(zip(places, zip(map(int, picked), map(int, drafted), strict=True), strict=True))
        scores = dict(zip(raw | processed, (row for part in scored for row in part), strict=True))
        return [_ruling(trial, pairs, scores) for trial in trials]

    def _pick(self, coupled: Sequence[Place], tested: Sequence[Place], drafts: Tensor) -> Tensor:
        picks = [self._sampler.sample([trial.draws[at] for trial, at in part]) for part in _parts(coupled)]
        for part, own_drafts in zip(_parts(tested), torch.split(drafts[len(coupled) :], _ROWS_AT_ONCE), strict=False):
            sources = [trial.distributions[at] if trial.distributions else None for trial, at in part]
            picks.append(self._sampler.ratio_test([trial.draws[at] for trial, at in part], own_drafts, sources))
        return torch.cat(picks) if picks else drafts


def warm_up(vocab_size: int, device: torch.device) -> None:
    """Compiles every kernel of the sampler, so that no request waits for that."""
    sampling, seen = Sampling(temperature=1, top_p=0.5, repetition_penalty=1), np.zeros((1, 2), np.int32)
    draws = [Draw(row, sampling, 0, row, seen=seen, banned=[0]) for row in range(2)]
    trial = Trial(0, draws=draws, drafts=[1], ratio_tests=1, logprobs=True, top=1)
    CudaLogits(torch.zeros(2, vocab_size, device=device)).verify([trial])


def _parts(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[start : start + _ROWS_AT_ONCE] for start in range(0, len(items), _ROWS_AT_ONCE))


def _draft(trial: Trial, at: int) -> TokenId:
    return trial.drafts[at] if at < len(trial.drafts) else NO_TOKEN


def _questions(trials: Sequence[Trial], places: Sequence[Place], picks: Tensor) -> tuple[Questions, Questions]:
    """The tokens to score under the raw distribution, and under processed ones. Prompt tokens have negative places."""
    processed: Questions = {}
    raw = {
        (trial, at - len(trial.prompt)): Question(trial.first_row + at, token, trial.prompt_top)
        for trial in trials
        for at, token in enumerate(trial.prompt)
    }
    for index, (trial, at) in enumerate(places):
        if trial.logprobs:
            questions = processed if trial.processed else raw
            questions[trial, at] = Question(trial.score_source(at), Pending(picks, index), trial.top)
    return raw, processed


def _ruling(trial: Trial, pairs: dict[Place, tuple[int, int]], scores: dict[Place, NDArray[np.float64]]) -> Ruling:
    """`pairs` has each place's token and its draft."""
    prompt = [scores[trial, at] for at in range(-len(trial.prompt), 0)]
    ruling = Ruling(prompt=[_scored(score, trial.prompt_top, ranked=True) for score in prompt])
    for at in range(len(trial.draws)):
        token, draft = pairs[trial, at]
        if not ruling.add(None if token == NO_TOKEN else token, draft):
            break
    if trial.logprobs:
        ruling.tokens = [_scored(scores[trial, at], trial.top) for at in range(len(ruling.tokens))]
    return ruling


def _scored(score: NDArray[np.float64], top: int, ranked: bool = False) -> Token:
    (token, logprob, rank), *likeliest = score[: 1 + top].tolist()
    candidates = [Token.Candidate(id=int(other), logprob=p) for other, p, _ in likeliest if math.isfinite(p)]
    return Token(id=int(token), logprob=logprob, top=candidates, rank=int(rank) if ranked else 0)
