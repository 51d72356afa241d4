"""Sampling and scoring, on logits that stay where the kernels left them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvbaton.v1.job_pb2 import Token
from kvbaton_engine import _native
from kvbaton_engine.backends.base import Draw, ScoreSource, at_hand
from kvbaton_engine.backends.host_logits import HostLogits


class NativeLogits(HostLogits):
    def __init__(self, pool: _native.Pool, buffer: _native.Buffer, rows: int) -> None:
        self._sampler = _native.Sampler(pool, buffer, rows)
        self._buffer = buffer
        self._rows = rows

    @property
    def values(self) -> NDArray[np.float32]:
        """A view, as [row, token id]."""
        return self._buffer.array()[: self._rows]

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        return self._sampler.sample([_native_draw(draw) for draw in draws])

    def distribution(self, draw: Draw) -> NDArray[np.float32]:
        probabilities = np.empty(self.values.shape[1], np.float32)
        self._sampler.distribution(_native_draw(draw), probabilities)
        return probabilities

    def score(self, sources: Sequence[ScoreSource], tokens: Sequence[int], top: Sequence[int]) -> list[Token]:
        rows = [source.row if isinstance(source, Draw) else source for source in sources]
        draws = [_native_draw(source) if isinstance(source, Draw) else None for source in sources]
        scores = self._sampler.score(list(zip(rows, tokens, top, draws, strict=True)))
        return [
            Token(id=token, logprob=logprob, top=[Token.Candidate(id=i, logprob=p) for i, p in likeliest])
            for token, (logprob, likeliest) in zip(tokens, scores, strict=True)
        ]

    def rank(self, row: int, token: int) -> int:
        logits = self.values[row]
        own = logits[token]
        return int(1 + np.count_nonzero(logits[:token] >= own) + np.count_nonzero(logits[token:] > own))


def _counting(seen: NDArray[np.int32], drafts: Sequence[int]) -> NDArray[np.int32]:
    """The penalty table `seen`, with the drafts counted as output."""
    for token in drafts:
        found = seen[:, 0] == token
        seen = seen.copy() if found.any() else np.vstack([seen, np.array([token, 1], np.int32)])
        seen[: len(found)][found, 1] += 1
    return seen


def _native_draw(draw: Draw) -> _native.Draw:
    sampling = draw.sampling
    return _native.Draw(
        draw.row,
        sampling.seed,
        draw.choice,
        draw.position,
        int(draw.noise),
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        draw.seen if draw.seen is None else _counting(draw.seen, at_hand(draw.drafts)),
        list(sampling.logit_bias.items()) if sampling.logit_bias else (),
        draw.allowed,
        draw.banned,
    )
