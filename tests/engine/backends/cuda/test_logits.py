"""The sampler against the native one, which tests/engine/backends/native/test_sampler.py holds to the definition."""

import math

import numpy as np
import pytest

from kvbaton_engine.backends.base import Noise
from support import native
from support.cuda import given_logits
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


def test_more_rows_than_are_scored_at_once_keep_their_order():
    scores = given_logits(ROW).score([0] * 130, range(130), [0] * 130)
    np.testing.assert_allclose([t.logprob for t in scores] - ROW[:130], scores[0].logprob - ROW[0], atol=4e-6)


@pytest.mark.parametrize(("settings", "complaint"), BAD_DRAWS)
def test_a_bad_draw_is_refused(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        given_logits(ROW).sample([draw(**settings)])


@pytest.mark.parametrize(("row", "token", "top"), [(1, 0, 0), (0, VOCAB, 0), (0, 0, -1)])
def test_a_bad_score_is_refused(row, token, top):
    with pytest.raises(ValueError, match="is not in"):
        given_logits(ROW).score([row], [token], [top])
