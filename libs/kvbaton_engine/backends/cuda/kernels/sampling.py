"""The sampler's kernels. They follow csrc/sampler.cpp, and draw the same noise.

They work on a copy of each draw's row, in which a masked token is -inf and a logit that was not finite is NaN.
"""

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT

SLICE = 4096  # token ids for each program, or for each turn of its loop
_SLICE = tl.constexpr(SLICE)
_LOGIT_LIMIT = tl.constexpr(1e38)  # edited logits stay within this, so that their differences are finite
_NAN = tl.constexpr(0x7FC00000)
_LAUNCH = {"num_warps": 8, **STRICT}


def masked_copy(logits: torch.Tensor, rows: torch.Tensor, mask_rows: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """Copies these rows of the logits, each masked by its row of `masks`, or unmasked if `mask_rows` has -1 for it."""
    out = logits.new_empty(len(rows), logits.shape[1])
    _masked_copy[_grid(out)](logits, rows, mask_rows, masks, out, VOCAB=out.shape[1], **_LAUNCH)
    return out


def penalize(logits: torch.Tensor, rules: torch.Tensor, counts: torch.Tensor, drafts: torch.Tensor) -> None:
    """Applies penalties in place. A rule is (draw, its table, repetition, frequency and presence penalties), as fp64.

    `counts` is [table, token id]: 0 for a token that has not been seen, or else 1 more than its count in the output.
    Each rule also has a row of `drafts`, which count as output too.
    """
    grid = (len(rules), _grid(logits)[1])
    _penalize[grid](logits, rules, counts, drafts, drafts.shape[1], VOCAB=logits.shape[1], **_LAUNCH)


def edit(logits: torch.Tensor, edits: torch.Tensor) -> None:
    """Edits logits in place. An edit is (flat index, addend, ceiling), as fp64. Edits of one index must be equal."""
    _edit[(triton.cdiv(len(edits), SLICE),)](logits, edits, len(edits), **_LAUNCH)


def cut(logits: torch.Tensor, draws: torch.Tensor, settings: torch.Tensor, last_kept: torch.Tensor) -> None:
    """For each of `draws`, sets `last_kept` to the least likely token that its top_k and top_p keep."""
    ranked, tokens = logits[draws].sort(dim=1, descending=True, stable=True)
    _cut[(len(draws),)](ranked, tokens, draws, settings, last_kept, VOCAB=logits.shape[1], **_LAUNCH)


def race(logits: torch.Tensor, settings: torch.Tensor, last_kept: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Gumbel-max sampling in each slice of the vocabulary. Returns [draw, slice, (score, token)] of the winners.

    A score, which the kernel calls a speed, is 0 if the slice has no token to give. A draw's settings are (1 /
    temperature, or 0 if greedy; top_k; top_p; min_p), as fp64.
    """
    out = settings.new_empty(*_grid(logits), 2)
    _race[_grid(logits)](logits, logits.amax(1), settings, last_kept, keys, out, VOCAB=logits.shape[1], **_LAUNCH)
    return out


def weigh(logits: torch.Tensor, settings: torch.Tensor, last_kept: torch.Tensor) -> torch.Tensor:
    """The unnormalised probabilities that `race` samples from."""
    out = torch.empty_like(logits)
    _weigh[_grid(logits)](logits, logits.amax(1), settings, last_kept, out, VOCAB=logits.shape[1], **_LAUNCH)
    return out


def log_totals(logits: torch.Tensor) -> torch.Tensor:
    """[row, (its peak, the log of its sum of exp(logit - peak))], as fp64."""
    out = logits.new_empty(len(logits), 2, dtype=torch.float64)
    _log_totals[(len(logits),)](logits, logits.amax(1), out, VOCAB=logits.shape[1], **_LAUNCH)
    return out


def _grid(logits: torch.Tensor) -> tuple[int, int]:
    return len(logits), triton.cdiv(logits.shape[1], SLICE)


@triton.jit
def _masked_copy(
    logits: tl.tensor, rows: tl.tensor, mask_rows: tl.tensor, masks: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr
) -> None:
    draw, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SLICE + tl.arange(0, _SLICE)
    logit = tl.load(logits + tl.load(rows + draw) * VOCAB + token, token < VOCAB, 0.0)
    mask = tl.load(mask_rows + draw)
    words = tl.load(masks + mask * ((VOCAB + 31) // 32) + token // 32, (token < VOCAB) & (mask >= 0), -1)
    allowed = tl.where(((words >> (token % 32)) & 1) != 0, _unsigned_zero(logit), -float("inf"))
    nan = tl.full((_SLICE,), _NAN, tl.int32).to(tl.float32, bitcast=True)
    tl.store(out + draw * VOCAB + token, tl.where(tl.abs(logit) < float("inf"), allowed, nan), token < VOCAB)


@triton.jit(do_not_specialize=["width"])
def _penalize(
    logits: tl.tensor, rules: tl.tensor, counts: tl.tensor, drafts: tl.tensor, width: tl.tensor, VOCAB: tl.constexpr
) -> None:
    rule, token = rules + 5 * tl.program_id(0), tl.program_id(1) * _SLICE + tl.arange(0, _SLICE)
    at = logits + tl.load(rule).to(tl.int64) * VOCAB + token
    seen = tl.load(counts + tl.load(rule + 1).to(tl.int64) * VOCAB + token, token < VOCAB, 0)
    count = tl.maximum(seen - 1, 0)
    for place in range(width):
        count += (token == tl.load(drafts + tl.program_id(0) * width + place).to(tl.int32)).to(tl.int32)
    live = (token < VOCAB) & (seen + count > 0)
    logit, repetition = tl.load(at, live, 0.0).to(tl.float64), tl.load(rule + 2)
    edited = _limited(tl.where(logit > 0, logit / repetition, logit * repetition))
    edited = _limited(edited - tl.where(count > 0, tl.load(rule + 3) * count.to(tl.float64) + tl.load(rule + 4), 0.0))
    tl.store(at, _unsigned_zero(edited.to(tl.float32)), live & (tl.abs(logit) < float("inf")))


@triton.jit(do_not_specialize=["count"])
def _edit(logits: tl.tensor, edits: tl.tensor, count: tl.tensor) -> None:
    index = tl.program_id(0) * _SLICE + tl.arange(0, _SLICE)
    entry, live = edits + 3 * index, index < count
    at = logits + tl.load(entry, live, 0.0).to(tl.int64)
    logit = tl.load(at, live, 0.0).to(tl.float64)
    edited = tl.minimum(_limited(logit + tl.load(entry + 1, live, 0.0)), tl.load(entry + 2, live, 0.0))
    tl.store(at, _unsigned_zero(edited.to(tl.float32)), live & (tl.abs(logit) < float("inf")))


@triton.jit
def _cut(
    ranked: tl.tensor,
    tokens: tl.tensor,
    draws: tl.tensor,
    settings: tl.tensor,
    last_kept: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    row, draw = tl.program_id(0).to(tl.int64) * VOCAB, tl.load(draws + tl.program_id(0))
    scale, top_p = tl.load(settings + 4 * draw).to(tl.float32), tl.load(settings + 4 * draw + 2)
    kept, peak = tl.load(settings + 4 * draw + 1).to(tl.int32), tl.load(ranked + row)
    if top_p < 1:
        total = tl.zeros((), tl.int64)
        for start in range(0, kept, _SLICE):
            total += tl.sum(_masses(ranked + row, start, kept, peak, scale))
        wanted = tl.maximum(tl.ceil(top_p * total.to(tl.float64)).to(tl.int64), 1)
        # A token is in the nucleus if those before it hold less than is wanted.
        before, needed = tl.zeros((), tl.int64), tl.zeros((), tl.int32)
        for start in range(0, kept, _SLICE):
            masses = _masses(ranked + row, start, kept, peak, scale)
            needed += tl.sum((before + tl.cumsum(masses, 0) - masses < wanted).to(tl.int32))
            before += tl.sum(masses)
        kept = tl.minimum(kept, needed)
    tl.store(last_kept + draw, tl.load(tokens + row + kept - 1))


@triton.jit
def _masses(ranked: tl.tensor, start: tl.tensor, end: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Weights are at most 1. As integers, they add up to the same in any order."""
    at = start + tl.arange(0, _SLICE)
    weight = tl.exp((tl.load(ranked + at, at < end, -float("inf")) - peak) * scale)
    return (tl.where(weight > 0, weight, 0.0) * 549755813888.0).to(tl.int64)  # 2**39


@triton.jit
def _race(
    logits: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    last_kept: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """The argmax of logit plus Gumbel noise is that of weight / -ln(1 - u), for u uniform."""
    draw, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SLICE + tl.arange(0, _SLICE)
    speed = _weights(logits, peaks, settings, last_kept, draw, token, VOCAB).to(tl.float64)
    if (tl.load(settings + 4 * draw) > 0) & (tl.max(speed) > 0):
        # SplitMix64's step and finaliser.
        x = tl.load(keys + draw).to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        uniform = (((x ^ (x >> 31)) >> 11) | 1).to(tl.float64) * 2.0**-53
        speed = speed / -tl.log(1 - uniform)
    best = tl.max(speed)
    winner = out + 2 * (draw * tl.num_programs(1) + tl.program_id(1))
    tl.store(winner, best)
    tl.store(winner + 1, tl.min(tl.where(speed == best, token, VOCAB)).to(tl.float64))


@triton.jit
def _weigh(
    logits: tl.tensor, peaks: tl.tensor, settings: tl.tensor, last_kept: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr
) -> None:
    draw, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SLICE + tl.arange(0, _SLICE)
    weights = _weights(logits, peaks, settings, last_kept, draw, token, VOCAB)
    tl.store(out + draw * VOCAB + token, weights, token < VOCAB)


@triton.jit
def _weights(
    logits: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    last_kept: tl.tensor,
    draw: tl.tensor,
    token: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Relative to the likeliest token, and 0 for those that a filter drops. A peak of NaN or -inf leaves all 0."""
    logit, peak = tl.load(logits + draw * VOCAB + token, token < VOCAB, -float("inf")), tl.load(peaks + draw)
    scale, min_p = tl.load(settings + 4 * draw).to(tl.float32), tl.load(settings + 4 * draw + 3).to(tl.float32)
    weight = tl.where(scale > 0, tl.exp((logit - peak) * scale), (logit == peak).to(tl.float32))
    last = tl.load(last_kept + draw)  # -1 keeps all
    bar = tl.load(logits + draw * VOCAB + last, last >= 0, -float("inf"))
    kept = (logit > bar) | ((logit == bar) & (token <= last))
    return tl.where(kept & (weight >= min_p) & (peak > -float("inf")), weight, 0.0)


@triton.jit
def _log_totals(logits: tl.tensor, peaks: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak, sums = tl.load(peaks + row), tl.zeros((_SLICE,), tl.float32)
    for start in range(0, VOCAB, _SLICE):
        token = start + tl.arange(0, _SLICE)
        sums += tl.exp(tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf")) - peak)
    tl.store(out + 2 * row, peak.to(tl.float64))
    tl.store(out + 2 * row + 1, tl.log(tl.sum(sums.to(tl.float64))))


@triton.jit
def _limited(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -_LOGIT_LIMIT), _LOGIT_LIMIT)


@triton.jit
def _unsigned_zero(x: tl.tensor) -> tl.tensor:
    """-0 ties with 0, however a sort would place it."""
    return x + 0.0
