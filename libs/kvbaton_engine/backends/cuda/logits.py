"""Sampling and scoring, on logits that stay on the GPU. Each call waits for the GPU once, for its result."""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from kvbaton.v1.job_pb2 import Sampling, Token
from kvbaton_engine.backends.base import Draw
from kvbaton_engine.backends.cuda.device import current, upload
from kvbaton_engine.backends.cuda.kernels import sampling

_TEMPERATURE_LIMIT = 1e30  # temperatures are taken within this factor of 1; below, a draw is greedy
_SCORED_AT_ONCE = 128  # rows, as sorting one takes several times its memory
_WORD = 2**64 - 1


class CudaLogits:
    def __init__(self, logits: torch.Tensor) -> None:
        self.tensor = logits  # [row, token id]
        self._vocab = logits.shape[1]

    @property
    def values(self) -> NDArray[np.float32]:
        """A copy, as [row, token id]."""
        return self.tensor.to("cpu", copy=True).numpy()

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        if not draws:
            return []
        with current(self.tensor.device):
            prepared = self._prepare(draws)
            keys = self._upload(np.array([_noise_key(draw) for draw in draws], np.uint64).view(np.int64))
            winners = sampling.race(*prepared, keys).cpu().numpy()
        best = winners[np.arange(len(draws)), winners[:, :, 0].argmax(1)]
        return [int(token) if speed > 0 else None for speed, token in best.tolist()]

    def distribution(self, draw: Draw) -> NDArray[np.float32]:
        with current(self.tensor.device):
            weights: NDArray[np.float32] = sampling.weigh(*self._prepare([draw]))[0].cpu().numpy()
        if not weights.any():
            return weights
        if _is_greedy(draw):
            weights[weights.argmax() + 1 :] = 0  # its ties
        return np.asarray(weights / weights.sum(dtype=np.float64), np.float32)

    def score(self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]) -> list[Token]:
        _require_below(rows, len(self.tensor), "row")
        _require_below(tokens, self._vocab, "token id")
        _require_below(top, 2**32, "top")
        parts = [slice(start, start + _SCORED_AT_ONCE) for start in range(0, len(rows), _SCORED_AT_ONCE)]
        with current(self.tensor.device):
            return [token for part in parts for token in self._score(rows[part], tokens[part], top[part])]

    def _score(self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]) -> list[Token]:
        logits = self._copy(rows, [None] * len(rows))
        ids = self._upload(np.array(tokens, np.int64)[:, None])
        if max(top):
            ids = torch.cat([ids, logits.sort(dim=1, descending=True, stable=True).indices[:, : max(top)]], 1)
        peak, log_total = sampling.log_totals(logits).chunk(2, dim=1)
        logprobs = (logits.gather(1, ids).double() - peak - log_total).float()
        scored = []
        for (own, *likeliest), count in zip(
            torch.stack([ids.double(), logprobs.double()], 2).tolist(), top, strict=True
        ):
            candidates = [Token.Candidate(id=int(i), logprob=p) for i, p in likeliest[:count] if not math.isnan(p)]
            scored.append(Token(id=int(own[0]), logprob=own[1], top=candidates))
        return scored

    def _prepare(self, draws: Sequence[Draw]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each draw's edited row, its settings, and the least likely token that it keeps, or -1."""
        for draw in draws:
            self._check(draw)
        logits = self._copy([draw.row for draw in draws], [draw.allowed for draw in draws])
        for kind in (_penalties, _biases, _bans):
            edits = {index: table for index, draw in enumerate(draws) if (table := kind(draw)) is not None}
            for index, table in edits.items():
                table[:, 0] += index * self._vocab
            if edits:
                sampling.edit(logits, self._upload(np.concatenate(list(edits.values()))))

        table = np.array([self._settings(draw) for draw in draws], np.float64)
        settings, last_kept = self._upload(table), torch.full((len(draws),), -1, device=logits.device)
        scale, top_k, top_p, _ = table.T
        if len(filtered := np.flatnonzero((scale > 0) & ((top_k < self._vocab) | (top_p < 1)))):
            sampling.cut(logits, self._upload(filtered), settings, last_kept)
        return logits, settings, last_kept

    def _copy(self, rows: Sequence[int], allowed: Sequence[NDArray[np.int32] | None]) -> torch.Tensor:
        given = {index: mask for index, mask in enumerate(allowed) if mask is not None}
        masks = np.zeros((max(1, len(given)), -(-self._vocab // 32)), np.int32)  # tokens past a mask's end are masked
        mask_rows = np.full(len(rows), -1, np.int64)
        for row, (index, mask) in enumerate(given.items()):
            masks[row, : len(mask)], mask_rows[index] = mask[: masks.shape[1]], row
        sources = self._upload(np.array(rows, np.int64))
        return sampling.masked_copy(self.tensor, sources, self._upload(mask_rows), self._upload(masks))

    def _settings(self, draw: Draw) -> tuple[float, ...]:
        s = draw.sampling
        scale = 0 if _is_greedy(draw) else 1 / min(s.temperature, _TEMPERATURE_LIMIT)
        return scale, min(s.top_k or self._vocab, self._vocab), s.top_p, s.min_p

    def _check(self, draw: Draw) -> None:
        """A bad index would end the GPU's context, and every other request with it."""
        s = draw.sampling
        _require_below([draw.row], len(self.tensor), "row")
        if draw.seen is not None:
            _require_below([draw.seen[:, 0].min(), draw.seen[:, 0].max()], self._vocab, "seen token id")
        _require_below(draw.banned, self._vocab, "banned token id")
        _require_below(s.logit_bias, self._vocab, "logit_bias token id")
        for holds, complaint in [
            (s.temperature >= 0, "temperature must be at least 0"),
            (0 < s.top_p <= 1, "top_p must be in (0, 1]"),
            (0 <= s.min_p <= 1, "min_p must be in [0, 1]"),
            (draw.seen is None or s.repetition_penalty > 0, "repetition_penalty must be above 0"),
            (not math.isnan(s.presence_penalty) and not math.isnan(s.frequency_penalty), "a penalty is NaN"),
            (not any(map(math.isnan, s.logit_bias.values())), "a logit_bias is NaN"),
        ]:
            if not holds:
                raise ValueError(complaint)

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        return upload(array, self.tensor.device)


def warm_up(vocab_size: int, device: torch.device) -> None:
    """Compiles every kernel of the sampler, so that no request waits for that."""
    logits, draw = (
        CudaLogits(torch.zeros(1, vocab_size, device=device)),
        Draw(0, Sampling(temperature=1, top_p=0.5), 0, 0, banned=[0]),
    )
    logits.sample([draw])
    logits.distribution(draw)
    logits.score([0], [0], [1])


def _require_below(values: Collection[int], limit: int, what: str) -> None:
    for value in (min(values), max(values)) if len(values) else ():
        if not 0 <= value < limit:
            raise ValueError(f"{what} {value} is not in [0, {limit})")


def _is_greedy(draw: Draw) -> bool:
    return draw.sampling.temperature < 1 / _TEMPERATURE_LIMIT


def _noise_key(draw: Draw) -> int:
    return reduce(_hash, (draw.sampling.seed, draw.choice, draw.position, int(draw.noise)), 0)


def _hash(key: int, value: int) -> int:
    """SplitMix64's step and finaliser."""
    x = (key + (value + 1) * 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _WORD
    return x ^ x >> 31


def _edits(
    tokens: ArrayLike, repetition: float = 1, addends: Any = 0, ceiling: float = math.inf
) -> NDArray[np.float64]:
    return np.stack(np.broadcast_arrays(np.asarray(tokens, np.float64), repetition, addends, ceiling), 1)


def _penalties(draw: Draw) -> NDArray[np.float64] | None:
    if draw.seen is None:
        return None
    s, (tokens, counts) = draw.sampling, draw.seen.T.astype(np.float64)
    frequency, presence = np.clip([s.frequency_penalty, s.presence_penalty], -1e38, 1e38)
    repetition = min(max(s.repetition_penalty, 1e-200), 1e200)
    return _edits(tokens, repetition, np.where(counts > 0, -(frequency * counts + presence), 0))


def _biases(draw: Draw) -> NDArray[np.float64] | None:
    bias = dict(draw.sampling.logit_bias)
    return _edits(list(bias), addends=list(bias.values())) if bias else None


def _bans(draw: Draw) -> NDArray[np.float64] | None:
    return _edits(draw.banned, ceiling=-math.inf) if draw.banned else None
