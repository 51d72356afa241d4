"""The sampler against the native one, which tests/engine/backends/native/test_sampler.py holds to the definition."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvbaton_engine.backends.base import Noise, Trial
from kvbaton_engine.backends.cuda.pending import pending_rows
from support import native
from support.cuda import DEVICE, given_logits
from support.distributions import p_value
from support.draws import BAD_DRAWS, EXTREME, ROW, SEEN, SETTINGS, TIED, VOCAB, bitmask
from support.native import assert_same_bits, draw, noise

WIDE = np.round(4 * noise("wide", 9001, scale=2)) / 4  # several slices, with ties across them


def assert_alike(rows, draws):
    ours, theirs = given_logits(rows), native.given_logits(rows)
    assert ours.sample(draws) == theirs.sample(draws)
    for each in draws:
        actual, expected = ours.distribution(each), theirs.distribution(each)
        np.testing.assert_array_equal(actual > 1e-30, expected > 1e-30)
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("row", [ROW, TIED], ids=["distinct", "tied"])
def test_every_control_gives_the_native_distribution_and_token(row):
    assert_alike(row, [draw(position=i, **settings) for i, settings in enumerate(SETTINGS.values())])


def test_filters_and_ties_reach_across_slices():
    peak = np.where(np.isin(np.arange(9001), [4100, 8500]), 30, WIDE)
    controls = [
        {},
        {"top_k": 5000},
        {"top_p": 0.97, "temperature": 4},
        {"top_k": 4500, "top_p": 0.9},
        {"temperature": 0},
    ]
    assert_alike([WIDE, peak], [draw(row, **settings) for settings in controls for row in (0, 1)])


def test_extreme_settings_give_the_native_distribution():
    seen = SEEN | {int(np.argmin(np.abs(TIED))): 2}
    assert_alike(TIED, [draw(seen=seen, **settings) for settings in [*EXTREME, {"temperature": 1e-29}]])


def test_the_noise_is_the_native_hash_of_seed_choice_position_and_stream():
    draws = [
        draw(seed=(2**64 - 1) // (i + 1), choice=i % 3, position=7 ** (i % 11), noise=Noise(i % 4)) for i in range(60)
    ]
    tokens = given_logits(ROW * 0).sample(draws)
    assert tokens == native.given_logits(ROW * 0).sample(draws)
    assert len(set(tokens)) > 50


def test_a_draw_is_the_same_alone_as_in_a_batch_and_changes_no_logit():
    alone, among = given_logits(ROW), given_logits([TIED, ROW])
    together = among.sample([draw(1, position=i, **s) for i, s in enumerate(SETTINGS.values())])
    assert [alone.sample([draw(0, position=i, **s)])[0] for i, s in enumerate(SETTINGS.values())] == together
    assert among.score([0, 1], [3, 5], [40, 20])[1:] == alone.score([0], [5], [20])
    assert_same_bits(among.values, np.stack([TIED, ROW]))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5, "top_k": 9}])
def test_a_row_that_is_not_finite_or_is_all_masked_fails_alone(settings):
    rows = [*(np.r_[ROW[:-1], fault] for fault in (np.nan, np.inf, -np.inf)), ROW]
    hidden = {"banned": [VOCAB - 1], "logit_bias": {VOCAB - 1: 1.0}, "allowed": bitmask([4, 5])}
    draws = [draw(row, **settings, **more) for row in range(4) for more in ({}, hidden)]
    draws += [draw(3, allowed=bitmask([4, VOCAB]), banned=[4], **settings), draw(3, allowed=np.full(1, -1, np.int32))]
    assert_alike(rows, draws)
    assert [token is None for token in given_logits(rows).sample(draws)] == [True] * 6 + [False, False, True, False]
    assert all(math.isnan(t.logprob) and not t.top for t in given_logits(rows).score([0, 1, 2], [1] * 3, [2] * 3))


@pytest.mark.parametrize("row", [TIED, WIDE], ids=["one slice", "three"])
def test_scores_are_the_native_ones_with_ties_to_the_lower_id(row):
    question = [0] * 4, [17, 0, 1002, 5], [0, 5, 300, len(row) + 1]
    for ours, theirs in zip(given_logits(row).score(*question), native.given_logits(row).score(*question), strict=True):
        assert [c.id for c in (ours, *ours.top)] == [c.id for c in (theirs, *theirs.top)]
        np.testing.assert_allclose(*([c.logprob for c in (t, *t.top)] for t in (ours, theirs)), atol=4e-6)


def test_processed_scores_and_prompt_ranks_are_the_native_ones_in_a_mixed_batch():
    def scored(row, processed=True, **settings):
        return Trial(row, [17 + row], 2, [draw(row, **settings)], logprobs=True, top=30, processed=processed)

    names = ["greedy", "cold", "top_k", "min_p", "greedy under a mask", "everything"]
    trials = [scored(0, processed=False), scored(0), *(scored(1, **SETTINGS[name]) for name in names)]
    ours, theirs = given_logits([ROW, TIED]).verify(trials), native.given_logits([ROW, TIED]).verify(trials)
    for ruling, alike in zip(ours, theirs, strict=True):
        for pair in zip([*ruling.prompt, *ruling.tokens], [*alike.prompt, *alike.tokens], strict=True):
            np.testing.assert_array_equal(*([t.rank, t.id, *(c.id for c in t.top)] for t in pair))
            np.testing.assert_allclose(*([c.logprob for c in (t, *t.top)] for t in pair), atol=1e-5)
    assert ours[0] == ours[1]  # a draw that changes nothing gives the model's own bits
    assert given_logits([ROW, TIED]).verify(trials[-1:]) == ours[-1:]


def test_more_rows_than_are_taken_at_once_keep_their_order(monkeypatch):
    trials = [
        trial(
            draw(seed=seed, top_k=2), [int(ROW.argmax())] * 2, ratio_tests=2 * (seed % 2), prompt=[seed], logprobs=True
        )
        for seed in range(5)
    ]
    at_once = given_logits(ROW).verify(trials)
    assert len({ruling.accepted for ruling in at_once}) > 1
    monkeypatch.setattr("kvbaton_engine.backends.cuda.logits._ROWS_AT_ONCE", 3)
    assert given_logits(ROW).verify(trials) == at_once


def pending(values):
    return pending_rows(torch.as_tensor(np.array(values)).to(DEVICE))


def trial(first, drafts, **keys):
    """Every row is `first`'s, at the next position, with the drafts before it counted as output."""
    draws = [replace(first, position=first.position + at, drafts=drafts[:at]) for at in range(1 + len(drafts))]
    return Trial(first.row, draws=draws, drafts=drafts, **keys)


def test_pending_drafts_are_verified_and_penalised_as_on_the_host():
    """Each run of drafts is right but for one place. Their tokens repeat, and some have not been seen before."""
    row, ours, theirs = np.where(np.arange(VOCAB) < 3, ROW.max() + 8, ROW), [], []
    host = native.given_logits(row)
    for wrong in range(6):
        penalties = {"repetition_penalty": 1.05, "frequency_penalty": 0.7, "presence_penalty": 0.3}
        first, output = draw(seen={0: 0, 1: 1, 500: 2}, seed=wrong, temperature=wrong % 2, **penalties), []
        for at in range(5):
            counts = Counter({1: 1, 500: 2, 0: 0})
            counts.update(output)
            output += host.sample([replace(first, position=at, seen=draw(seen=counts).seen)])
        assert len(set(output)) in range(2, 5)
        drafts = [token + 7 * (at == wrong) for at, token in enumerate(output)]
        scores = {"logprobs": True, "top": wrong, "processed": wrong == 3}
        ours.append(trial(first, pending(drafts), **scores))
        theirs.append((trial(first, drafts, **scores), output))

    expected = host.verify([each for each, _ in theirs])
    for wrong, (ruling, alike) in enumerate(zip(given_logits(row).verify(ours), expected, strict=True)):
        assert ruling.accepted == alike.accepted == wrong
        assert [token.id for token in alike.tokens[:5]] == theirs[wrong][1][: wrong + 1]
        for token, other in zip(ruling.tokens, alike.tokens, strict=True):
            assert [c.id for c in (token, *token.top)] == [c.id for c in (other, *other.top)]
            assert token.logprob == pytest.approx(other.logprob, abs=4e-6)


P, Q = [0.1, 0.1, 0.2, 0.2, 0.4], [0.35, 0.15, 0.1, 0.3, 0.1]
SOURCES = {
    "another distribution": (Q, Q),
    "a wider vocabulary": ([0.15, 0.15, 0.1, 0.1, 0.1, 0.4],) * 2,
    "a narrower one": ([0.5, 0.5],) * 2,
    "a point mass": ([1], None),
    "no token": ([], [0] * 5),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_ratio_test_keeps_the_targets_distribution_whatever_was_drafted(source):
    (chances, q), count = SOURCES[source], 50
    drafts = np.random.default_rng(0).choice(len(chances), count, p=chances) if chances else [-1] * count
    distributions = [] if q is None else pending(np.float32([q]))
    trials = [
        Trial(0, draws=[draw(position=at)], drafts=[draft], ratio_tests=1, distributions=distributions)
        for at, draft in enumerate(pending(drafts))
    ]
    rulings = given_logits(np.log(P)).verify(trials)
    assert p_value(Counter(ruling.tokens[0].id for ruling in rulings), dict(enumerate(P))) > 0.001
    assert sum(r.accepted for r in rulings) / count == pytest.approx(sum(map(min, P, chances)), abs=0.15)
    # A draft that the target likes more than the drafter did is always kept, and only such a token replaces another.
    liked = {token for token, (p, chance) in enumerate(zip(P, [*chances, *[0] * 5], strict=False)) if p > chance}
    assert all(ruling.accepted for ruling, draft in zip(rulings, drafts, strict=True) if draft in liked)
    assert {ruling.tokens[0].id for ruling in rulings if not ruling.accepted} == liked


def test_the_ratio_test_refuses_what_a_mask_forbids_and_fails_only_a_broken_row():
    trials = [
        Trial(0, draws=[each], drafts=[4], ratio_tests=1, distributions=[np.float32([0, 0, 0, 0, 1])])
        for each in (draw(0, allowed=bitmask([9])), draw(0, allowed=bitmask([4])), draw(1))
    ]
    rulings = given_logits([ROW, ROW * np.nan]).verify(trials)
    assert [([t.id for t in r.tokens], r.accepted, r.failed) for r in rulings] == [
        ([9], 0, False),
        ([4], 1, False),
        ([], 0, True),
    ]


@pytest.mark.parametrize(("settings", "complaint"), BAD_DRAWS)
def test_a_bad_draw_is_refused(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        given_logits(ROW).sample([draw(**settings)])


@pytest.mark.parametrize(("row", "token", "top"), [(1, 0, 0), (0, VOCAB, 0), (0, 0, -1)])
def test_a_bad_score_is_refused(row, token, top):
    with pytest.raises(ValueError, match="is not in"):
        given_logits(ROW).score([row], [token], [top])
