"""Queues the sampler's kernels on rows of logits. Every result stays on the GPU."""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton_engine.backends.base import Distribution, Draw, Noise, Pending, ScoreSource, TokenId
from kvbaton_engine.backends.cuda.device import upload
from kvbaton_engine.backends.cuda.kernels import sampling
from kvbaton_engine.backends.cuda.pending import token_ids

NO_TOKEN = -1

_TEMPERATURE_LIMIT = 1e30  # temperatures are taken within this factor of 1; below, a draw is greedy
_MASS = 2.0**39  # of a weight of 1. As integers, weights add up to the same in any order
_WORD = 2**64 - 1


class Question(NamedTuple):
    """Asks for a token's logprob and rank under a distribution, and for its `top` likeliest tokens."""

    source: ScoreSource
    token: TokenId
    top: int


class _Softmax(NamedTuple):
    """A distribution for each row. A token's logprob is (logit - peak) * scale - log_total."""

    logits: Tensor
    peak: Tensor
    scale: Tensor | float
    log_total: Tensor


class Sampler:
    def __init__(self, logits: Tensor) -> None:
        self._logits = logits  # [row, token id]
        self._vocab, self._device = logits.shape[1], logits.device

    def sample(self, draws: Sequence[Draw]) -> Tensor:
        """Each draw's token, or NO_TOKEN."""
        return self._race(*self._prepare(draws), [_noise_key(draw, draw.noise) for draw in draws])

    def probabilities(self, draws: Sequence[Draw]) -> Tensor:
        """[draw, token id]."""
        weights = self._weights(draws, *self._prepare(draws))
        totals = (weights * _MASS).long().sum(1, keepdim=True) / _MASS
        return weights / totals.clamp(min=1)  # the likeliest token weighs 1, unless all weigh 0

    def ratio_test(self, draws: Sequence[Draw], drafts: Tensor, sources: Sequence[Distribution | None]) -> Tensor:
        """Speculative sampling, as `Trial` describes it. A source of None is a point mass."""
        p, at = self.probabilities(draws), drafts.clamp(0, self._vocab - 1)[:, None]
        empty = p.new_zeros(self._vocab)
        q = torch.stack([empty if source is None else self._as_row(source) for source in sources])
        q.scatter_add_(1, at, self._upload(np.array([[source is None] for source in sources], np.float32)))
        p_at, q_at = p.gather(1, at)[:, 0], q.gather(1, at)[:, 0]
        uniform = self._upload(np.array([(_noise_key(draw, Noise.TEST) >> 11) / 2**53 for draw in draws]))
        # A drafter that had no token to give has a q of 0, against which any draft would pass.
        kept = (drafts == at[:, 0]) & (q_at > 0) & (uniform * q_at < p_at)

        residual = (p - q).clamp_(min=0)
        residual = torch.where(residual.any(1, keepdim=True), residual, p)  # else p and q differ by rounding alone
        unfiltered = self._upload(np.tile([1.0, self._vocab, 1, 0], (len(draws), 1)))
        keys = [_noise_key(draw, Noise.RESIDUAL) for draw in draws]
        return torch.where(kept, drafts, self._race(residual.log(), unfiltered, self._keep_all(len(draws)), keys))

    def score(self, questions: Sequence[Question]) -> Tensor:
        """[question, its token and then the likeliest, (id, logprob, rank)]. All sources are rows, or all are draws."""
        sources, tokens, top = zip(*questions, strict=True)
        _require_below([token for token in tokens if isinstance(token, int)], self._vocab, "token id")
        _require_below(top, 2**32, "top")
        logits, peak, scale, log_total = (self._processed if isinstance(sources[0], Draw) else self._raw)(sources)
        ids = token_ids(tokens, self._device).clamp(min=0)[:, None]
        own, lower_id = logits.gather(1, ids), torch.arange(self._vocab, device=self._device) < ids
        ranks = 1 + torch.where(lower_id, logits >= own, logits > own).sum(1, keepdim=True)
        if max(top):
            ids = torch.cat([ids, logits.sort(dim=1, descending=True, stable=True).indices[:, : max(top)]], 1)
            ranks = torch.cat([ranks, torch.arange(1, ids.shape[1], device=self._device).expand(len(ids), -1)], 1)
        logprobs = ((logits.gather(1, ids).double() - peak) * scale - log_total).float()
        return torch.stack([ids.double(), logprobs.double(), ranks.double()], 2)

    def _raw(self, rows: Sequence[int]) -> _Softmax:
        _require_below(rows, len(self._logits), "row")
        logits = self._copy(rows, [None] * len(rows))
        peak, log_total = sampling.log_totals(logits).chunk(2, dim=1)
        return _Softmax(logits, peak, 1.0, log_total)

    def _processed(self, draws: Sequence[Draw]) -> _Softmax:
        """What each draw samples from. If a draw changes nothing, this has the bits that `_raw` gives."""
        logits, settings, last_kept = self._prepare(draws)
        logits.masked_fill_(self._weights(draws, logits, settings, last_kept) == 0, -math.inf)
        peak, scale = logits.amax(1, keepdim=True), settings[:, :1].float()
        scale = torch.where(scale > 0, scale, 1.0)  # a greedy draw has one token left, so any scale will do
        return _Softmax(logits, peak, scale, sampling.log_totals((logits - peak) * scale)[:, 1:])

    def _weights(self, draws: Sequence[Draw], logits: Tensor, settings: Tensor, last_kept: Tensor) -> Tensor:
        """Each token's chance relative to the likeliest, which is 0 if it cannot be sampled."""
        weights = sampling.weigh(logits, settings, last_kept)
        if any(greedy := [_is_greedy(draw) for draw in draws]):  # of tied tokens, those keep only the first
            later = torch.arange(self._vocab, device=self._device) > weights.argmax(1, keepdim=True)
            weights.masked_fill_(later & self._upload(np.array(greedy)[:, None]), 0)
        return weights

    def _race(self, logits: Tensor, settings: Tensor, last_kept: Tensor, keys: Sequence[int]) -> Tensor:
        winners = sampling.race(logits, settings, last_kept, self._upload(np.array(keys, np.uint64).view(np.int64)))
        speeds, slices = winners[:, :, 0].max(1, keepdim=True)  # the first of equals, which has the lowest id
        return torch.where(speeds > 0, winners[:, :, 1].gather(1, slices), NO_TOKEN).long().flatten()

    def _as_row(self, q: Distribution) -> Tensor:
        """A draft's distribution, padded or cut to the target's vocabulary, since the two may differ in size."""
        row: Tensor = q.array[q.index] if isinstance(q, Pending) else self._upload(q)
        missing = self._vocab - len(row)
        return torch.nn.functional.pad(row, (0, missing)) if missing > 0 else row[: self._vocab]

    def _prepare(self, draws: Sequence[Draw]) -> tuple[Tensor, Tensor, Tensor]:
        """Each draw's edited row, its settings, and the least likely token that it keeps, or -1."""
        for draw in draws:
            self._check(draw)
        logits = self._copy([draw.row for draw in draws], [draw.allowed for draw in draws])
        self._penalize(logits, draws)
        for kind in (_biases, _bans):
            edits = {index: table for index, draw in enumerate(draws) if (table := kind(draw)) is not None}
            for index, table in edits.items():
                table[:, 0] += index * self._vocab
            if edits:
                sampling.edit(logits, self._upload(np.concatenate(list(edits.values()))))

        table = np.array([self._settings(draw) for draw in draws], np.float64)
        settings, last_kept = self._upload(table), self._keep_all(len(draws))
        scale, top_k, top_p, _ = table.T
        if len(filtered := np.flatnonzero((scale > 0) & ((top_k < self._vocab) | (top_p < 1)))):
            sampling.cut(logits, self._upload(filtered), settings, last_kept)
        return logits, settings, last_kept

    def _penalize(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        """Applies the penalties. One sequence's draws share a table of counts, and each adds its own drafts to it."""
        penalized = {index: draw for index, draw in enumerate(draws) if draw.seen is not None}
        tables = {id(draw.seen): draw.seen for draw in draws if draw.seen is not None}
        if not tables:
            return
        numbers = {key: number for number, key in enumerate(tables)}
        entries = np.concatenate([seen + np.array([n * self._vocab, 1]) for n, seen in enumerate(tables.values())])
        places, values = self._upload(entries).unbind(1)
        counts = logits.new_zeros(len(tables) * self._vocab, dtype=torch.int32).index_copy_(0, places, values.int())

        most = max(1, *(len(draw.drafts) for draw in penalized.values()))
        drafts = [token for draw in penalized.values() for token in [*draw.drafts, *[NO_TOKEN] * most][:most]]
        rules = np.array([(index, numbers[id(draw.seen)], *_penalties(draw)) for index, draw in penalized.items()])
        sampling.penalize(logits, self._upload(rules), counts, token_ids(drafts, self._device).view(-1, most))

    def _keep_all(self, draws: int) -> Tensor:
        return torch.full((draws,), -1, device=self._device)

    def _copy(self, rows: Sequence[int], allowed: Sequence[NDArray[np.int32] | None]) -> Tensor:
        given = {index: mask for index, mask in enumerate(allowed) if mask is not None}
        masks = np.zeros((max(1, len(given)), -(-self._vocab // 32)), np.int32)  # tokens past a mask's end are masked
        mask_rows = np.full(len(rows), -1, np.int64)
        for row, (index, mask) in enumerate(given.items()):
            masks[row, : len(mask)], mask_rows[index] = mask[: masks.shape[1]], row
        sources = self._upload(np.array(rows, np.int64))
        return sampling.masked_copy(self._logits, sources, self._upload(mask_rows), self._upload(masks))

    def _settings(self, draw: Draw) -> tuple[float, ...]:
        s = draw.sampling
        scale = 0 if _is_greedy(draw) else 1 / min(s.temperature, _TEMPERATURE_LIMIT)
        return scale, min(s.top_k or self._vocab, self._vocab), s.top_p, s.min_p

    def _check(self, draw: Draw) -> None:
        """Validates a draw on the host. A bad index would kill the CUDA context, and every other request with it."""
        s = draw.sampling
        _require_below([draw.row], len(self._logits), "row")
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

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self._device)


def _require_below(values: Collection[int], limit: int, what: str) -> None:
    for value in (min(values), max(values)) if len(values) else ():
        if not 0 <= value < limit:
            raise ValueError(f"{what} {value} is not in [0, {limit})")


def _is_greedy(draw: Draw) -> bool:
    return draw.sampling.temperature < 1 / _TEMPERATURE_LIMIT


def _noise_key(draw: Draw, noise: int) -> int:
    return reduce(_hash, (draw.sampling.seed, draw.choice, draw.position, int(noise)), 0)


def _hash(key: int, value: int) -> int:
    """SplitMix64's step and finaliser."""
    x = (key + (value + 1) * 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _WORD
    return x ^ x >> 31


def _penalties(draw: Draw) -> tuple[float, float, float]:
    s = draw.sampling
    frequency, presence = (min(max(penalty, -1e38), 1e38) for penalty in (s.frequency_penalty, s.presence_penalty))
    return min(max(s.repetition_penalty, 1e-200), 1e200), frequency, presence


def _biases(draw: Draw) -> NDArray[np.float64] | None:
    bias = draw.sampling.logit_bias
    return np.array([(token, addend, math.inf) for token, addend in bias.items()]) if bias else None


def _bans(draw: Draw) -> NDArray[np.float64] | None:
    return np.array([(token, 0, -math.inf) for token in draw.banned]) if draw.banned else None
